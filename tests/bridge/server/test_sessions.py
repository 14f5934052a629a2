"""A part's verdict when requests are split, lost, repeated or invalid."""

import math
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from bridge_support import ONE_CHANNEL, expect_error
from mskacnn import Client, Scorer, Verdict
from mskacnn.bridge.protocol import limits
from mskacnn.bridge.protocol.messages import Channel, Command, MessageCodec, Request
from mskacnn.bridge.server.handler import Handler
from mskacnn.bridge.server.model_registry import ModelRegistry
from mskacnn.signals import resample
from toy import RATE_HZ, build_toy_model, make_faulty_signal, make_good_signal

CODEC = MessageCodec()
DT = 1 / RATE_HZ
START = Request(request_id=1, command=Command.START, station="L1", serial="SN1", channels=ONE_CHANNEL)
span_lists = st.sets(st.integers(1, 35_999), max_size=12).map(lambda inner: list(pairwise([0, *sorted(inner), 36_000])))


class RawStation:
    """A sender of raw requests to a handler, including those that a faulty VI could send."""

    def __init__(self, **options):
        self.handler = Handler(ModelRegistry([build_toy_model()]), **options)

    def send(self, request):
        return CODEC.unflatten_reply(self.handler.handle_message(CODEC.flatten_request(request)))

    def send_chunk(self, part_id, first, samples, **changes):
        request = Request(command=Command.SAMPLES, part_id=part_id, first_sample=first, dt=DT)
        return self.send(replace(request, **{"samples_sgl": np.atleast_2d(samples)} | changes))

    def send_end(self, part_id, *counts, **changes):
        return self.send(Request(command=Command.END, part_id=part_id, sample_counts=counts, **changes))


@given(
    spans=span_lists,
    make_signal=st.sampled_from([make_good_signal, make_faulty_signal]),
    rate_hz=st.sampled_from([RATE_HZ, 12_800.0]),
    origin=st.sampled_from([0, 2**40]),
    data=st.data(),
)
def test_any_chunking_retries_and_duplicates_give_the_batch_result(spans, make_signal, rate_hz, origin, data):
    samples, scorer = make_signal(3), Scorer(build_toy_model(), sample_rate_hz=rate_hz)
    expected_windows = scorer.push(samples)
    last_windows, expected = scorer.finish()

    station, start = RawStation(), replace(START, channels=(Channel("de", 1 / rate_hz),), first_sample=origin)
    part_id = station.send(start).part_id
    assert station.send(start).part_id == part_id
    sent = []
    for first, stop in spans:
        member = data.draw(st.sampled_from(["samples_sgl", "samples_dbl"]))
        request = Request(command=Command.SAMPLES, part_id=part_id, first_sample=origin + first, dt=1 / rate_hz)
        request = replace(request, request_id=first, **{member: samples[None, first:stop]})
        sent.append((request, station.send(request)))
        for earlier in data.draw(st.lists(st.integers(0, len(sent) - 1), max_size=2)):
            assert station.send(sent[earlier][0]) == sent[earlier][1]
    reply = station.send_end(part_id, len(samples))

    assert station.send_end(part_id, len(samples)) == reply
    assert (reply.verdict, reply.reason, reply.label) == (expected.verdict, expected.reason, expected.label)
    assert reply.channels[0].probabilities == tuple(expected.probabilities.values())
    windows = [window for _, earlier in sent for window in earlier.windows] + list(reply.windows)
    assert [
        (
            window.start_sample - origin,
            window.stop_sample - origin,
            window.verdict,
            window.reason,
            window.rms,
            window.probabilities,
        )
        for window in windows
    ] == (expected_windows + last_windows)


@given(spans=span_lists, data=st.data(), arrives_late=st.booleans())
def test_any_lost_chunk_blocks_a_pass_and_no_window_spans_it(spans, data, arrives_late):
    station, samples = RawStation(), make_good_signal(3)
    lost = data.draw(st.sets(st.sampled_from(spans), min_size=1))
    part_id = station.send(START).part_id
    replies = [
        station.send_chunk(part_id, first, samples[first:stop]) for first, stop in spans if (first, stop) not in lost
    ]
    first, stop = min(lost)
    if arrives_late and any(span > (first, stop) for span in set(spans) - lost):
        assert station.send_chunk(part_id, first, samples[first:stop]).error.code == 5106
    replies.append(station.send_end(part_id, len(samples)))
    assert replies[-1].verdict == Verdict.RETEST
    assert "never arrived" in replies[-1].reason
    for window in (window for reply in replies for window in reply.windows):
        assert all(window.stop_sample <= first or window.start_sample >= stop for first, stop in lost)


def test_a_gap_is_a_warning_and_a_fault_still_fails():
    station, samples = RawStation(), make_faulty_signal(3)
    part_id = station.send(START).part_id
    error = station.send_chunk(part_id, 10, samples[10:]).error
    assert (error.status, error.code) == (False, 5110)
    assert station.send_end(part_id, len(samples)).verdict == Verdict.FAIL


@pytest.mark.parametrize(
    ("first", "changes", "code", "verdict"),
    [
        (24_000, {"dt": 2 * DT}, 5106, Verdict.RETEST),
        (24_000, {"dt": math.nan}, 5106, Verdict.RETEST),
        (0, {}, 5106, Verdict.RETEST),
        (2**50, {}, 5103, Verdict.ERROR),
    ],
)
def test_a_sequence_error_permanently_blocks_a_pass(first, changes, code, verdict):
    station = RawStation()
    part_id = station.send(START).part_id
    station.send_chunk(part_id, 0, make_good_signal(2))
    assert station.send_chunk(part_id, first, make_good_signal(1, 1), **changes).error.code == code
    station.send_chunk(part_id, 24_000, make_good_signal(1, 1))
    assert station.send_end(part_id, 36_000).verdict == verdict


@pytest.mark.parametrize(
    ("count", "doubt", "verdict"),
    [
        (24_000, "", 1),
        (23_999, "", 3),
        (24_001, "", 3),
        (0, "", 3),
        (-1, "", 3),
        (2**62, "", 4),
        (24_000, "overflow", 3),
    ],
)
def test_the_end_must_confirm_the_samples(count, doubt, verdict):
    station = RawStation()
    part_id = station.send(START).part_id
    station.send_chunk(part_id, 0, make_good_signal(2))
    assert station.send_end(part_id).error.code == 5101
    assert station.send_end(part_id, count, doubt=doubt).verdict == verdict


def test_a_restarted_vi_or_an_old_part_id_gets_no_earlier_answer():
    station = RawStation()
    first = station.send(START).part_id
    station.send_chunk(first, 0, make_good_signal(2))
    second = station.send(START).part_id
    assert station.send_end(first, 24_000).verdict == Verdict.PASS
    assert len({first, second, station.send(replace(START, request_id=2)).part_id}) == 3
    assert station.send_chunk(first, 0, make_faulty_signal(2)).error.code == 5105
    assert station.send_end(first, 24_000, request_id=9).error.code == 5105
    assert station.send_end(second, 24_000).verdict == Verdict.RETEST


def test_concurrent_copies_of_a_capture_count_once(caplog):
    caplog.set_level("INFO", "mskacnn")
    station = RawStation()
    request = replace(START, command=Command.SCORE, dt=DT, samples_sgl=make_good_signal(20)[None])
    with ThreadPoolExecutor(8) as executor:
        replies = list(executor.map(station.send, [request] * 8))
    assert replies == replies[:1] * 8
    assert (replies[0].verdict, len(caplog.records)) == (Verdict.PASS, 1)
    assert station.send(replace(request, samples_sgl=make_faulty_signal(2)[None])).verdict == Verdict.FAIL


def test_an_exception_in_the_server_ends_the_part_in_error(monkeypatch):
    station = RawStation()
    part_id = station.send(START).part_id
    station.send_chunk(part_id, 0, make_good_signal(2))
    with monkeypatch.context() as patch:
        patch.setattr(Scorer, "push", lambda *_: 1 / 0)
        assert station.send_chunk(part_id, 24_000, make_good_signal(1)).error.code == 5100
    assert station.send_end(part_id, 24_000).verdict == Verdict.ERROR


def test_idle_parts_end_in_error_and_free_their_channels():
    station = RawStation(idle_s=-1)
    wide_start = replace(START, channels=tuple(Channel(str(index), DT) for index in range(64)))
    replies = [station.send(replace(wide_start, request_id=number)) for number in range(17)]
    assert [reply.error.code for reply in replies] == [0] * 16 + [5103]
    station.handler.expire_sessions()
    assert "without a request" in station.send_end(replies[0].part_id, *[0] * 64).error.source
    assert station.send(wide_start).error.code == 0


def test_old_replies_are_evicted_and_then_come_from_the_journal(monkeypatch):
    monkeypatch.setattr(limits, "RETRY_CACHE_PARTS", 2)
    station, part_ids = RawStation(), []
    for _ in range(3):
        part_ids.append(station.send(START).part_id)
        station.send_end(part_ids[-1], 0)
    assert [station.send_end(part_id, 0).error.code for part_id in part_ids] == [0, 0, 0]
    assert [bool(station.handler.sessions.find(part_id)) for part_id in part_ids] == [False, True, True]


@pytest.mark.parametrize(
    ("changes", "code", "text"),
    [
        ({"version": 2}, 5102, "version 2"),
        ({"station": ""}, 5101, "station"),
        ({"serial": "x" * 3000}, 5101, "serial"),
        ({"channels": ()}, 5101, "at least one"),
        ({"channels": ONE_CHANNEL * 2}, 5101, "name of its own"),
        ({"channels": ONE_CHANNEL * 65}, 5101, "at most 64"),
        ({"channels": (Channel("de", RATE_HZ),)}, 5101, "time between samples"),
        ({"channels": (Channel("de", DT, "V"),)}, 5012, "sensitivity"),
        ({"rpm": math.nan}, 5101, "rpm"),
        ({"start_s": 2.0, "stop_s": 1.0}, 5001, "start"),
        ({"model": "other"}, 5104, "one of: mskacnn"),
        ({"command": Command.SCORE, "dt": DT, "samples_sgl": np.ones((9, 1))}, 5101, "one row for each channel"),
        ({"command": Command.SCORE, "samples_sgl": np.ones((1, 1)), "samples_dbl": np.ones((1, 1))}, 5101, "Both"),
    ],
)
def test_an_invalid_request_gets_a_descriptive_error(changes, code, text):
    reply = RawStation().send(replace(START, **changes))
    assert (reply.request_id, reply.verdict, reply.error.status, reply.error.code) == (1, Verdict.ERROR, True, code)
    assert text in reply.error.source


def test_strings_in_a_windows_code_page(caplog):
    caplog.set_level("INFO", "mskacnn")
    message = MessageCodec("cp1252").flatten_request(replace(START, command=Command.SCORE, serial="Lagerä"))
    RawStation(encoding="cp1252").handler.handle_message(message)
    assert "  Lagerä  " in caplog.messages[-1]
    assert "--encoding" in CODEC.unflatten_reply(RawStation().handler.handle_message(message)).error.source


def test_channels_at_their_own_rates_units_and_trim(client):
    channels = [*ONE_CHANNEL, Client.channel("fe", sample_rate_hz=24_000, unit="mV", sensitivity_mv_per_g=100)]
    run_up = np.zeros(12_000, np.float32)
    part = client.start("SN1", channels, rpm=1790, start_s=1.1)
    part.push(np.concatenate([run_up, make_good_signal(2)]))
    part.push(100 * resample(np.concatenate([run_up, make_good_signal(2, 1)]), RATE_HZ, 24_000), first_channel=1)
    assert part.end().verdict == Verdict.PASS


def test_a_channel_without_samples_or_a_wrong_speed_blocks_a_pass(client):
    part = client.start("SN1", [*ONE_CHANNEL, Client.channel("fe", sample_rate_hz=RATE_HZ)])
    part.push(make_good_signal(2))
    reply = part.end()
    assert (reply.verdict, reply.reason[:3]) == (Verdict.RETEST, "fe:")
    assert client.score("SN1", ONE_CHANNEL, make_good_signal(2), rpm=900).verdict == Verdict.RETEST
    with expect_error(5105):
        part.push(make_good_signal(1))


def test_a_simulated_reference_passes_only_simulated_signals():
    station = RawStation()
    station.handler = Handler(ModelRegistry([build_toy_model(simulated=True)]))
    for flag, expected in ((False, Verdict.RETEST), (True, Verdict.PASS)):
        members = {"simulated": flag, "samples_sgl": make_good_signal(2, int(flag))[None]}
        assert station.send(replace(START, command=Command.SCORE, dt=DT, **members)).verdict == expected
