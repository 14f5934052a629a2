import re
import time
from itertools import count

import numpy as np
import pytest

from bridge_support import ONE_CHANNEL, expect_error
from mskacnn import Verdict
from mskacnn.bridge.protocol.messages import Command
from mskacnn.bridge.server import sessions
from toy import RATE_HZ, make_faulty_signal, make_good_signal

WINDOW_S = 4096 / RATE_HZ
SPAN_WINDOWS = int(6 / WINDOW_S)
seeds = count()


def push_windows(stream, make_signal, window_count):
    """Push `window_count` windows, and return the first letter of the verdict after each."""
    return "".join(stream.push(make_signal(WINDOW_S, next(seeds))).verdict_word[0] for _ in range(window_count))


def make_flat_signal(seconds, seed):
    return np.zeros(4096)


@pytest.fixture
def clock(monkeypatch):
    class Clock:
        now_s = time.monotonic()

        def monotonic(self):
            return self.now_s

    monkeypatch.setattr(sessions, "time", clock := Clock())
    return clock


@pytest.fixture
def passing_monitor(client, clock):
    stream = client.monitor(ONE_CHANNEL)
    assert push_windows(stream, make_good_signal, 20) == "r" * 9 + "p" * 11
    yield stream
    assert stream.end().verdict is None


def test_a_fault_revokes_pass_until_it_has_left_the_span(passing_monitor):
    assert re.fullmatch("p?r*f+", push_windows(passing_monitor, make_faulty_signal, 9))
    assert (
        push_windows(passing_monitor, make_flat_signal, 1)
        + push_windows(passing_monitor, make_good_signal, SPAN_WINDOWS)
        == "f" * SPAN_WINDOWS + "p"
    )


def test_a_signal_fault_revokes_pass_immediately(passing_monitor):
    assert (
        push_windows(passing_monitor, make_flat_signal, 1)
        + push_windows(passing_monitor, make_good_signal, SPAN_WINDOWS)
        == "r" * SPAN_WINDOWS + "p"
    )


def test_a_long_chunk_reports_its_worst_verdict(passing_monitor):
    reply = passing_monitor.push(np.concatenate([make_flat_signal(0, 0), make_good_signal(30 * WINDOW_S)]))
    assert (reply.verdict, "flat" in reply.reason) == (Verdict.RETEST, True)
    assert push_windows(passing_monitor, make_good_signal, 1) == "p"


def test_a_gap_revokes_pass_until_enough_good_windows_follow(passing_monitor):
    passing_monitor.lose([0.0])
    reply = passing_monitor.push([0.01])
    assert (reply.verdict, reply.error.code) == (Verdict.RETEST, 5110)
    assert passing_monitor.push(make_good_signal(WINDOW_S)).windows[0].start_sample == 20 * 4096 + 1
    assert push_windows(passing_monitor, make_good_signal, 9) == "r" * 8 + "p"


def test_neither_a_retry_nor_a_single_sample_hides_a_stall(passing_monitor, client, clock):
    chunk = {
        "part_id": passing_monitor.id,
        "first_sample": passing_monitor.lose(make_flat_signal(0, 0)),
        "dt": 1 / RATE_HZ,
    }
    chunk["samples_sgl"] = make_good_signal(WINDOW_S, next(seeds))[None]
    assert client.call(Command.SAMPLES, **chunk).verdict == Verdict.PASS
    clock.now_s += 1.5
    assert passing_monitor.push([0.01]).verdict == Verdict.PASS
    clock.now_s += 0.5
    for reply in (client.call(Command.SAMPLES, **chunk), passing_monitor.push([]), passing_monitor.push([0.02])):
        assert (reply.verdict, "stalled" in reply.reason) == (Verdict.RETEST, True)
    assert push_windows(passing_monitor, make_good_signal, 10) == "r" * 9 + "p"


def test_a_changed_rate_stops_a_monitor(passing_monitor, client):
    with expect_error(5106):
        client.call(
            Command.SAMPLES,
            part_id=passing_monitor.id,
            first_sample=20 * 4096,
            dt=1.0,
            samples_sgl=make_good_signal(1)[None],
        )
    with expect_error(5106, "Open a new one"):
        passing_monitor.push(make_good_signal(1))


def test_a_wrong_speed_never_passes(client):
    stream = client.monitor(ONE_CHANNEL, rpm=900)
    assert push_windows(stream, make_good_signal, 25) == "r" * 25
    assert "900 rpm" in stream.push([]).reason
