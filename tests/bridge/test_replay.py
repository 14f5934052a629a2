import json
import os
import threading
import time

import numpy as np
import pytest

from bridge_support import HTTP_ENDPOINT
from mskacnn import Scorer, load_recording
from mskacnn.bridge.replay.expectations import Expectations
from mskacnn.bridge.replay.run import replay_files, replay_locally
from mskacnn.bridge.replay.stations import NetworkFaults, Pace
from mskacnn.bridge.server import ANY_FREE_PORT, Server
from mskacnn.journal.audit import read_attempts
from mskacnn.recordings import Recording, write_manifest, write_tdms
from support import run_cli
from toy import RATE_HZ, build_toy_model, make_faulty_signal, make_good_signal, make_tachometer_pulses


def make_channel(name, samples, rate_hz=RATE_HZ, **metadata):
    return Recording.from_samples(samples, rate_hz, channel=name, **{"unit": "g"} | metadata)


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    directory = tmp_path_factory.mktemp("parts")
    write_tdms(
        directory / "good.tdms", [make_channel("de", make_good_signal(3)), make_channel("fe", make_good_signal(3, 1))]
    )
    write_tdms(directory / "bad.tdms", [make_channel("de", make_faulty_signal(3))])
    return directory


@pytest.fixture(scope="module")
def irregular_files(tmp_path_factory):
    directory = tmp_path_factory.mktemp("odd")
    mixed = [
        make_channel("de", make_good_signal(3)),
        make_channel("wrong unit", make_good_signal(3), unit="mm/s"),
        make_channel("volts", make_good_signal(3) / 10, unit="V"),
        make_channel("fast", make_faulty_signal(6), 25_600.0),
        make_channel("counts", (1000 * make_good_signal(3)).astype(np.int16)),
        make_channel("tacho", make_good_signal(3)),
        make_channel("empty", make_good_signal(0)),
    ]
    write_tdms(directory / "mixed.tdms", mixed)
    write_tdms(
        directory / "groups.tdms",
        [make_channel("de", make_good_signal(3), group=f"p{rpm}", rpm=rpm) for rpm in (900, 1790)],
    )
    write_tdms(
        directory / "rates.tdms",
        [make_channel("de", make_good_signal(3)), make_channel("fe", make_good_signal(4), 12_800.0)],
    )
    write_tdms(
        directory / "good.tdms",
        [make_channel("de", make_good_signal(3)), make_channel("Tacho", make_tachometer_pulses(3))],
    )
    write_tdms(directory / "cut.tdms", [make_channel("de", make_good_signal(4))])
    (directory / "cut.tdms").write_bytes((directory / "cut.tdms").read_bytes()[:-999])
    (directory / "damaged.tdms").write_bytes(b"no TDMS at all" * 9)
    np.save(directory / "no rate.npy", make_good_signal(3))
    return directory


def run_for_rows(*arguments, status=0):
    return json.loads(run_cli(*arguments, "--format", "json", status=status).stdout)


@pytest.mark.parametrize(
    "options",
    [(), ("--sample-rate", 12000, "--start-s", 0.2, "--stop-s", 2.5, "--sensitivity-mv-per-g", 100, "--rpm", 1790)],
)
def test_irregular_files_get_the_results_of_score(irregular_files, toy_directory, options):
    arguments = (irregular_files, irregular_files / "missing.tdms", "--model", toy_directory, *options)
    rows = run_for_rows("replay", *arguments, "--chunk", 777, "--stations", 2, status=1)
    assert rows == run_for_rows("score", *arguments, status=1)
    assert run_for_rows("replay", *arguments, "--transport", "http", status=1) == rows
    assert {row["verdict"] for row in rows} >= {"pass", "retest", "error"}


def test_cwru_recordings_get_the_results_of_score_at_any_chunk_size(data, cwru_model, tmp_path):
    for name in ("12k/100_12k", "12k/105", "12k/236", "48k/97"):
        write_tdms(
            tmp_path / f"{name[4:]}.tdms", [load_recording(data / "cwru" / f"{name}.mat", sample_rate_hz=12_000)]
        )
    expected = run_for_rows("score", tmp_path, "--model", "cwru-drive-end")
    assert len({row["label"] for row in expected}) > 1
    for index, chunk in enumerate((97, 4096, 4097, 10**9)):
        pace = Pace(chunk_samples=chunk)
        assert (
            replay_locally([tmp_path], cwru_model, transport=("plain", "zeromq")[index % 2], pace=pace).rows == expected
        )


def test_a_chunk_may_be_one_sample(shared_server, tmp_path):
    write_tdms(tmp_path / "short.tdms", [make_channel("de", make_faulty_signal(0.4), 12_800.0)])
    one, whole = (
        replay_files([tmp_path], shared_server.endpoints[1], pace=Pace(chunk_samples=chunk)) for chunk in (1, 4800)
    )
    assert (one.rows, len(one.latencies_s), one.rows[0]["windows"]) == (whole.rows, 4802, 2)


def test_duplicates_delays_and_disconnects_change_nothing_and_drops_rule_out_a_pass(parts, endpoint):
    clean = replay_files([parts], endpoint)
    assert [row["verdict"] for row in clean.rows] == ["fail", "pass", "pass"]
    faults = NetworkFaults(duplicate_probability=0.3, disconnect_probability=0.3, max_delay_s=0.001)
    assert replay_files([parts], endpoint, faults=faults, stations=5).rows == clean.rows
    assert {
        row["verdict"] for row in replay_files([parts], endpoint, faults=NetworkFaults(drop_probability=0.2)).rows
    } <= {
        "fail",
        "retest",
    }


def test_over_http_repeated_uploads_count_once_and_truncated_ones_get_error(parts, tmp_path):
    with Server([build_toy_model()], [HTTP_ENDPOINT], journal=tmp_path) as server:
        faults = NetworkFaults(duplicate_probability=1, disconnect_probability=1)
        result = replay_files([parts], server.endpoints[0], faults=faults)
        assert [row["verdict"] for row in result.rows] == ["fail", "pass", "pass"]
        cut = replay_files([parts], server.endpoints[0], faults=NetworkFaults(drop_probability=1))
        assert {row["verdict"] for row in cut.rows} == {"error"}
        run_cli("replay", parts / "bad.tdms", "--connect", server.endpoints[0], "--station", "L1", "--lot", "7")
    assert [(attempt.serial, attempt.station, attempt.lot, attempt.purpose) for attempt in read_attempts(tmp_path)] == [
        ("bad", "replay-1", "", "replay"),
        ("good", "replay-1", "", "replay"),
        ("bad", "L1", "7", "replay"),
    ]


def test_speed_paces_the_chunks(parts, shared_server):
    started_s = time.monotonic()
    replay_files([parts / "bad.tdms"], shared_server.endpoints[0], pace=Pace(speed=10))
    assert time.monotonic() - started_s > 0.28


def test_a_file_that_changes_while_it_is_played_gets_error(shared_server, tmp_path, monkeypatch):
    write_tdms(path := tmp_path / "growing.tdms", [make_channel("de", make_good_signal(3))])
    push = Scorer.push
    monkeypatch.setattr(Scorer, "push", lambda *arguments: (os.utime(path, (1, 1)), push(*arguments))[1])
    (row,) = replay_files([path], shared_server.endpoints[0]).rows
    assert (row["verdict"], "changed" in row["reason"]) == ("error", True)


def test_a_lost_server_ends_every_remaining_file_in_error(parts, monkeypatch):
    push, pushed = Scorer.push, threading.Event()
    with Server([build_toy_model()], ANY_FREE_PORT[1:]) as server:
        monkeypatch.setattr(Scorer, "push", lambda *arguments: (server.stop(), pushed.set(), push(*arguments))[2])
        result = replay_files([parts], server.endpoints[0], pace=Pace(speed=1), timeout_s=1, retries=0)
    assert pushed.is_set()
    assert [row["verdict"] for row in result.rows] == ["error"] * 3


def test_verdicts_are_compared_with_a_manifest_or_an_earlier_run(parts, shared_server, tmp_path):
    connect = ("replay", parts, "--connect", shared_server.endpoints[0])
    first = run_cli(*connect, "--format", "json")
    assert "p99" in first.stderr
    (tmp_path / "earlier.json").write_text(first.stdout, "utf-16")
    assert "json: 0." in run_cli(*connect, "--expect", tmp_path / "earlier.json").stderr
    assert (
        "expected pass, got retest"
        in run_cli(*connect, "--expect", tmp_path / "earlier.json", "--drop", 1, status=1).stderr
    )

    files = replay_files([parts], shared_server.endpoints[0]).files

    def count_mismatches(*labels):
        names = ("good.tdms", "bad.tdms")
        write_manifest(
            tmp_path / "m.csv", [{"path": parts / n, "label": label} for n, label in zip(names, labels, strict=False)]
        )
        return len(list(Expectations(tmp_path / "m.csv").find_mismatches(files, "normal")))

    assert [
        count_mismatches("normal", "ball"),
        count_mismatches("normal", "normal"),
        count_mismatches("ball", "ball"),
    ] == [0, 1, 1]
    assert count_mismatches("normal") == 1


def test_invalid_arguments_are_refused(parts, shared_server):
    assert "either --connect" in run_cli("replay", parts, status=2).stderr
    assert "is not an endpoint" in run_cli("replay", parts, "--connect", "5555", status=2).stderr
    connect = ("replay", parts, "--connect", shared_server.endpoints[1])
    assert "cannot start" in run_cli(*connect, "--start-s", 2, "--stop-s", 1, status=2).stderr
