"""Doubts from a station's errors between the requests of a part, and between parts."""

import json
from contextlib import contextmanager

import numpy as np
import pytest

from bridge_support import ONE_CHANNEL, expect_error, read_yield
from mskacnn import Client, Server, Verdict, score_files
from mskacnn.bridge.protocol.messages import Command
from mskacnn.bridge.replay.run import replay_files
from mskacnn.bridge.server import ANY_FREE_PORT
from mskacnn.journal.audit import read_attempts, rescore_attempts
from mskacnn.journal.queries import Selection
from support import run_cli
from toy import RATE_HZ, make_faulty_signal, make_good_signal, write_part

DE, NDE = (Client.channel(name, sample_rate_hz=RATE_HZ) for name in ("DE", "NDE"))


@pytest.fixture
def connect(toy_directory, tmp_path):
    @contextmanager
    def connect():
        with (
            Server([toy_directory], ANY_FREE_PORT, journal=tmp_path / "j") as server,
            Client(server.endpoints[1]) as client,
        ):
            yield client

    return connect


@pytest.fixture
def client(connect):
    with connect() as client:
        yield client


@pytest.mark.parametrize("seconds", [0, 1])
def test_a_doubt_may_come_with_samples(client, seconds):
    part = client.start("SN1", ONE_CHANNEL)
    part.push(make_good_signal(2))
    part.push(make_good_signal(seconds, 1), doubt="DAQmx overflow")
    reply = part.end()
    assert (reply.verdict, reply.reason) == (Verdict.RETEST, "DAQmx overflow.")
    monitor = client.monitor(ONE_CHANNEL)
    monitor.push(make_good_signal(5))
    assert monitor.push(make_good_signal(1, 1)).verdict == Verdict.PASS
    assert monitor.push(make_good_signal(seconds, 2), doubt="DAQmx overflow").verdict == Verdict.RETEST


@pytest.mark.parametrize(("counts", "verdict"), [((), "pass"), ((24_000,), "pass"), ((36_000,), "retest")])
def test_a_whole_capture_is_checked_against_its_sample_count(client, counts, verdict):
    members = {"station": "L1", "channels": ONE_CHANNEL, "dt": 1 / RATE_HZ, "samples_sgl": make_good_signal(2)[None]}
    assert client.call(Command.SCORE, sample_counts=counts, **members).verdict_word == verdict


def test_the_samples_of_an_earlier_part_neither_pass_nor_fail_another(connect, tmp_path, toy_directory):
    first, bad = [make_good_signal(2), make_good_signal(2, 1)], [make_faulty_signal(2, 2), make_good_signal(2, 3)]
    attempts = [
        ("A", first, "pass"),
        ("A", first, "pass"),  # a self-test
        ("B", first, "retest"),
        ("B", first, "retest"),  # testing B again does not make B their owner
        ("C", [make_good_signal(2, 4), first[1]], "retest"),  # one sensor's buffer is stale
        ("D", bad, "fail"),
        ("E", bad, "retest"),
        ("", [make_good_signal(2, 5), make_good_signal(2, 6)], "pass"),
        ("", [make_good_signal(2, 5), make_good_signal(2, 6)], "retest"),
    ]
    for batch in (attempts[:3], attempts[3:]):  # the server restarts between them
        with connect() as client:
            verdicts = [client.score(serial, [DE, NDE], samples).verdict_word for serial, samples, _ in batch]
        assert verdicts == [verdict for *_, verdict in batch]
    rows = rescore_attempts(tmp_path / "j", read_attempts(tmp_path / "j"))
    assert [row["new_verdict"] for row in rows] == [verdict for *_, verdict in attempts]
    assert "samples of part A again" in rows[2]["reason"]
    assert score_files(tmp_path / "j" / rows[2]["samples_file"], toy_directory)[0]["part_verdict"] == "retest"


def test_a_replay_may_hold_the_same_samples_under_two_names(client, tmp_path):
    paths = [write_part(tmp_path / f"{name}.tdms", {"DE": make_good_signal(2)}) for name in "ab"]
    assert [row["verdict"] for row in replay_files(paths, client.endpoint).rows] == ["pass", "pass"]


def test_sensors_are_compared_with_each_other_and_with_a_speed_channel(client):
    speed = Client.channel("speed", sample_rate_hz=RATE_HZ, unit="rpm")
    assert "same signal" in client.score("A", [DE, NDE], [make_good_signal(2), make_good_signal(2)]).reason
    assert client.score("B", [DE, speed], [make_good_signal(2, 1), np.full(24_000, 1790)]).verdict == Verdict.PASS
    assert "900 rpm" in client.score("C", [DE, speed], [make_good_signal(2, 2), np.full(24_000, 900)]).reason
    assert "shows no speed" in client.score("E", [DE, speed], [make_good_signal(2, 5), np.full(24_000, np.nan)]).reason
    part = client.start("D", [Client.channel(f"cDAQ1Mod{slot}/ai0", sample_rate_hz=RATE_HZ) for slot in (1, 2)])
    part.push(make_good_signal(4, 3))
    part.push(make_good_signal(2, 4), first_channel=1)
    assert "stops after 2 s" in part.end().reason


def test_a_reply_has_extras_only_if_its_request_did(client):
    assert client.call(Command.STATUS).extras is None
    assert json.loads(client.call(Command.STATUS, extras="").extras)["plans"][0]["name"] == "toy"
    part = client.start("A", [DE])
    assert part.push(make_good_signal(2)).extras is None
    assert part.end().answer["points"][0]["verdict"] == "pass"
    with expect_error(5101, "purpos"):
        client.call(Command.START, station="L1", channels=(DE,), extras='{"purpos": "replay"}')


def test_a_motor_is_good_only_once_every_sensor_has_passed(client, tmp_path):
    journal = tmp_path / "j"
    client.score("M1", [DE], make_faulty_signal(2))
    latest = client.score("M1", [NDE], make_good_signal(2, 1))
    client.score("M2", [DE], make_good_signal(2, 2))
    client.score("M2", [NDE], make_good_signal(1, 3))
    client.score("M2", [NDE], make_good_signal(2, 4))
    assert [attempt.part_verdict for attempt in read_attempts(journal)] == ["fail", "fail", "pass", "retest", "pass"]
    assert read_yield(journal)[1:5] == (2, 0, 1, ("M1",))
    assert read_yield(journal, Selection(part_id=latest.part_id)).passed_last == 0
    assert "was not tested again: 'M1'" in run_cli("audit", journal).stdout
