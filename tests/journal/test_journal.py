import json
import multiprocessing
import random
import shutil
import sqlite3
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from datetime import datetime, timedelta, timezone
from itertools import count
from pathlib import Path

import numpy as np
import pytest

from bridge_support import ONE_CHANNEL, expect_error, read_yield, serve_until_killed, wait_until
from mskacnn import Client, Verdict, load_recording
from mskacnn.bridge.protocol.errors import LinkError, RefusedError
from mskacnn.bridge.protocol.messages import Command
from mskacnn.bridge.server import ANY_FREE_PORT, Server
from mskacnn.journal.audit import read_attempts, rescore_attempts
from mskacnn.journal.database import Journal
from mskacnn.journal.queries import Selection
from mskacnn.journal.records import Record, get_utc_timestamp
from support import ON_WINDOWS, run_cli
from toy import RATE_HZ, build_toy_model, make_faulty_signal, make_good_signal, write_toy_model

pytestmark = pytest.mark.platform


@contextmanager
def connect_with_journal(directory, **options):
    with (
        Server([build_toy_model()], ANY_FREE_PORT, journal=directory, **options) as server,
        Client(server.endpoints[0]) as client,
    ):
        yield client


def execute_sql(directory, statement):
    with closing(sqlite3.connect(directory / "journal.sqlite")) as database:
        return database.execute(statement).fetchall()


def test_the_record_and_the_samples_are_there_when_the_verdict_comes(tmp_path):
    samples = make_good_signal(30).astype(np.float64) * 9.80665
    with connect_with_journal(tmp_path) as client:
        part = client.start("SN'1", [Client.channel("de/x'", sample_rate_hz=RATE_HZ, unit="m/s^2")], rpm=1790)
        for chunk in np.array_split(samples, 7):
            part.push(chunk)
        reply = part.end()
        (attempt,) = read_attempts(tmp_path)
        stored = load_recording(tmp_path / attempt.samples_file)
    assert attempt[:4] == (part.id, "SN'1", 1, "python")
    assert (attempt.verdict, attempt.reason, attempt.model_sha256) == ("pass", reply.reason, build_toy_model().sha256)
    assert json.loads(execute_sql(tmp_path, "SELECT limits FROM parts")[0][0])["reference"]["min_duration_s"] == 1.6
    assert (stored.sample_rate_hz, stored.unit, stored.rpm, stored.defect) == (RATE_HZ, "m/s^2", 1790, None)
    np.testing.assert_array_equal(stored.read(), samples)


def test_only_the_samples_of_parts_that_did_not_pass_can_be_kept(tmp_path):
    with connect_with_journal(tmp_path, keep_passed=False) as client:
        replies = [
            client.score("SN1", ONE_CHANNEL, signal)
            for signal in (make_good_signal(30), make_good_signal(2), make_faulty_signal(2))
        ]
    assert [path.stem for path in tmp_path.rglob("*.tdms")] == [replies[2].part_id]
    assert [row["new_verdict"] for row in rescore_attempts(tmp_path, read_attempts(tmp_path), build_toy_model())] == [
        "error",
        "error",
        "fail",
    ]


@pytest.mark.parametrize("damage", ["samples", "table", "gone"])
def test_a_journal_that_cannot_be_written_gives_error(tmp_path, damage):
    directory = tmp_path / "journal"
    with connect_with_journal(directory) as client:
        part = client.start("SN1", ONE_CHANNEL)
        part.push(make_good_signal(2))
        if damage == "samples":
            (directory / "samples").write_text("in the way")
        elif damage == "table":
            execute_sql(directory, "ALTER TABLE parts RENAME TO moved")
        else:
            try:
                shutil.rmtree(directory)
            except PermissionError:
                pytest.skip("this system does not delete open files")
        with expect_error(5107, "cannot be written"):
            part.end()
        with expect_error(5107):
            client.score("SN2", ONE_CHANNEL, make_good_signal(30))
    if damage == "samples":
        assert [attempt.verdict for attempt in read_attempts(directory)] == ["error", "error"]


def test_a_slow_disk_blocks_no_other_station(tmp_path, monkeypatch):
    write, entered, released = Journal.write, threading.Event(), threading.Event()

    def write_slowly(journal, *arguments):
        with journal._lock:
            entered.set()
            released.wait(30)
        write(journal, *arguments)

    with connect_with_journal(tmp_path) as client, Client(client.endpoint, timeout_s=30) as other:
        streaming, ending = client.start("SN1", ONE_CHANNEL), other.start("SN2", ONE_CHANNEL)
        monkeypatch.setattr(Journal, "write", write_slowly)
        waiting = threading.Thread(target=ending.end)
        waiting.start()
        assert entered.wait(30)
        assert len(streaming.push(make_good_signal(30)).windows) == 87
        assert waiting.is_alive()
        released.set()
        waiting.join()


@pytest.mark.parametrize("is_one_refused", [False, True])
def test_records_that_wait_together_are_written_together_and_each_gets_its_own_result(tmp_path, is_one_refused):
    fields = {
        "station": "s",
        "started_utc": get_utc_timestamp(),
        "ended_utc": get_utc_timestamp(),
        "model": "m",
        "model_sha256": "0",
    }
    records = [Record(part_id=str(number), serial=f"SN{number}", **fields) for number in range(8)]
    with closing(Journal(tmp_path)) as journal, ThreadPoolExecutor(len(records)) as executor:
        if is_one_refused:
            execute_sql(
                tmp_path,
                "CREATE TRIGGER t BEFORE INSERT ON parts WHEN new.serial = 'SN3' BEGIN SELECT RAISE(ABORT, 'no'); END",
            )
        statements = []
        journal._database.set_trace_callback(statements.append)
        with journal._lock:
            writes = [executor.submit(journal.write, record) for record in records]
            wait_until(lambda: len(journal._pending_writes) == len(records))
        written = [record for record, write in zip(records, writes, strict=True) if not write.exception()]
        assert written == [record for record in records if not (is_one_refused and record.serial == "SN3")]
        assert is_one_refused or statements.count("COMMIT") == 1
        assert sorted(journal.read_latest(99), key=lambda record: record.part_id) == written


def test_memory_stays_flat_through_a_long_part(tmp_path):
    with connect_with_journal(tmp_path) as client:
        part, traced_bytes = client.start("SN1", ONE_CHANNEL), []
        tracemalloc.start()
        for seed in range(600):
            part.push(make_good_signal(1, seed))
            traced_bytes.append(tracemalloc.get_traced_memory()[0])
        tracemalloc.stop()
        assert part.end().verdict == Verdict.PASS
    assert max(traced_bytes[450:]) - max(traced_bytes[300:450]) < 500_000  # the samples between them are 7 MB


def test_after_a_restart_an_end_gets_the_journalled_answer_or_error(tmp_path):
    with connect_with_journal(tmp_path) as client:
        ended, interrupted = client.start("SN1", ONE_CHANNEL), client.start("SN2", ONE_CHANNEL)
        client.start("never sent a sample", ONE_CHANNEL)
        ended.push(make_good_signal(2))
        interrupted.push(make_good_signal(2))
        reply = ended.end()
    with connect_with_journal(tmp_path) as client:
        client._request_id = reply.request_id - 1
        assert client.call(Command.END, part_id=ended.id, sample_counts=(24_000,), extras="") == reply
        for part in (ended, interrupted):
            with expect_error(5105):
                client.call(Command.END, part_id=part.id, sample_counts=(24_000,))
    attempts = read_attempts(tmp_path)
    assert [(attempt.serial, attempt.verdict) for attempt in attempts] == [("SN1", "pass"), ("SN2", "error")]
    assert "stopped" in load_recording(tmp_path / attempts[1].samples_file).defect


def test_twenty_kills_in_mid_stream_lose_no_verdict_and_pass_no_interrupted_part(tmp_path, toy_directory):
    # Each server is forked from one that has done its imports, which makes twenty starts affordable.
    method = "forkserver" if "forkserver" in multiprocessing.get_all_start_methods() else "spawn"
    processes = multiprocessing.get_context(method)
    if method == "forkserver":
        processes.set_forkserver_preload(
            ["mskacnn.bridge.server", "mskacnn.journal.sample_file", "numba", "scipy.signal"]
        )
    received, unanswered_ends, interrupted = {}, [], set()
    signal_seeds = count()

    def stream_until_killed(endpoint, seed):
        with Client(endpoint, station=seed, timeout_s=1, retries=0) as client, suppress(LinkError):
            for number in range(10**6):
                part = client.start(f"SN{seed}-{number}", ONE_CHANNEL)
                interrupted.add(part.id)
                for chunk in np.array_split(
                    (make_faulty_signal if number % 2 == 1 else make_good_signal)(2, next(signal_seeds)), 4
                ):
                    part.push(chunk)
                interrupted.remove(part.id)
                unanswered_ends.append(ending := (part.id, client._request_id))
                received[part.id] = part.end().verdict_word
                unanswered_ends.remove(ending)

    stations, delay_rng = [], random.Random(0)
    for round_number in range(4 if ON_WINDOWS else 20):  # Windows cannot fork
        parent_pipe, child_pipe = processes.Pipe()
        server = processes.Process(target=serve_until_killed, args=(toy_directory, tmp_path, child_pipe))
        server.start()
        try:
            assert parent_pipe.poll(120)
            endpoints, received_before = parent_pipe.recv(), len(received)
            for index, endpoint in enumerate(endpoints * 2):
                stations.append(
                    threading.Thread(target=stream_until_killed, args=(endpoint, f"{round_number}.{index}"))
                )
                stations[-1].start()
            wait_until(lambda: len(received) > received_before + 4)  # noqa: B023
            time.sleep(delay_rng.uniform(0, 0.03))
        finally:
            server.kill()
            server.join()
    for station in stations:
        station.join()

    journalled = {attempt.part_id: attempt.verdict for attempt in read_attempts(tmp_path)}
    assert received.items() <= journalled.items()
    assert set(received.values()) == {"pass", "fail"}
    assert {journalled[part_id] for part_id in interrupted} == {"error"}
    with connect_with_journal(tmp_path) as client:
        for part_id, request_id in unanswered_ends + [(part_id, 0) for part_id in interrupted]:
            client._request_id, verdict = request_id, "error"
            with suppress(RefusedError):
                verdict = client.call(Command.END, part_id=part_id, sample_counts=(24_000,)).verdict_word
            assert verdict == journalled[part_id]


@pytest.fixture(scope="module")
def shift_journal(tmp_path_factory):
    directory = tmp_path_factory.mktemp("journal")
    with connect_with_journal(directory) as client:
        client.score("A1", ONE_CHANNEL, make_good_signal(2))
        client.score("A2", ONE_CHANNEL, make_good_signal(1, 1))
        client.score("A2", ONE_CHANNEL, make_good_signal(2, 2))
        client.score("=B[1]", ONE_CHANNEL, make_faulty_signal(2))
        part = client.start("C1", [*ONE_CHANNEL, Client.channel("fe", sample_rate_hz=RATE_HZ)])
        for seed in range(6):
            (part.lose if seed in (0, 3, 5) else part.push)([make_good_signal(9, seed), make_good_signal(9, seed + 10)])
        part.end()
        part = client.start("C2", ONE_CHANNEL)
        part.push(make_good_signal(2, 3))
        part.end(doubt="DAQmx overflow")
    return directory


def test_attempts_are_found_and_their_yield_counted(shift_journal):
    def find_serials(**selection):
        return [(attempt.serial, attempt.attempt) for attempt in read_attempts(shift_journal, Selection(**selection))]

    attempts, soon = read_attempts(shift_journal), datetime.now(timezone(timedelta(hours=-9))) + timedelta(minutes=1)
    assert read_yield(shift_journal)[:6] == ({"pass": 2, "fail": 1, "retest": 3}, 5, 1, 2, (), {"outer_race": 1})
    assert find_serials(serial="A*") == [("A1", 1), ("A2", 1), ("A2", 2)]
    assert find_serials(serial="=B[1]") == [("=B[1]", 1)]
    assert find_serials(part_id=attempts[2].part_id) == [("A2", 2)]
    assert (len(find_serials(before=soon)), find_serials(since=soon), find_serials(station="other")) == (6, [], [])


def test_scoring_again_gives_the_same_answers_with_gaps_and_doubts(shift_journal):
    rows = rescore_attempts(shift_journal, read_attempts(shift_journal), build_toy_model())
    assert len(rows) == 6
    for row in rows:
        assert (row["new_verdict"], row["new_label"], row["new_reason"]) == (
            row["verdict"],
            row["label"],
            row["reason"],
        )


def test_score_passes_no_stored_part_that_had_a_gap_or_a_doubt(shift_journal, toy_directory):
    rows = json.loads(run_cli("score", shift_journal / "samples", "--model", toy_directory, "--format", "json").stdout)
    verdict_by_file = {
        (shift_journal / attempt.samples_file): attempt.verdict for attempt in read_attempts(shift_journal)
    }
    assert {Path(row["file"]): row["part_verdict"] for row in rows} == verdict_by_file


def test_a_part_is_scored_again_by_its_own_model_after_that_is_gone(tmp_path):
    model, directory = write_toy_model(tmp_path / "model"), tmp_path / "journal"
    with Server([model], ANY_FREE_PORT, journal=directory) as server, Client(server.endpoints[1]) as client:
        client.score("SN1", ONE_CHANNEL, make_good_signal(2))
        client.start("no samples", ONE_CHANNEL).end()
        client.score("cut", ONE_CHANNEL, make_good_signal(3))
    shutil.rmtree(model)
    cut = directory / read_attempts(directory)[2].samples_file
    cut.write_bytes(cut.read_bytes()[:-400])
    rows = json.loads(run_cli("audit", directory, "--rescore", "--format", "json").stdout)
    assert [row["new_verdict"] for row in rows] == ["pass", "retest", "retest"]


def test_audit_command(shift_journal, tmp_path):
    assert (
        "First-pass yield 20.0% (1), final yield 40.0% (2)"
        in run_cli("audit", shift_journal, "--since", "2020-01-01T06:00Z").stdout
    )
    assert ",'=B[1]," in run_cli("audit", shift_journal, "--format", "csv").stdout
    other = write_toy_model(tmp_path / "other", simulated=True)
    (row,) = json.loads(run_cli("audit", shift_journal, "--serial", "A1", "--model", other, "--format", "json").stdout)
    assert (row["verdict"], row["new_verdict"], row["new_model"]) == ("pass", "retest", "other")
    assert "serve --journal" in run_cli("audit", tmp_path, status=1).stderr


def test_a_newer_or_damaged_journal_is_refused(tmp_path):
    execute_sql(tmp_path, "PRAGMA user_version = 4")
    with expect_error(5107, "Upgrade"):
        Journal(tmp_path)
    (tmp_path / "journal.sqlite").write_text("not a database" * 100)
    with expect_error(5107, "not a database"):
        read_attempts(tmp_path)
