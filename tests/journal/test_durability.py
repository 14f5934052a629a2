"""The journal's behaviour when its files are deleted or damaged, or its disk fills up."""

import gc
import os
import shutil
import sqlite3
import subprocess
import sys
import tracemalloc
from contextlib import closing, redirect_stdout
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest

from bridge_support import HTTP_ENDPOINT, ONE_CHANNEL, expect_error, send_http_request, spawn_server, wait_until
from mskacnn import Client, Server
from mskacnn.bridge.server import ANY_FREE_PORT, attempts
from mskacnn.bridge.server import server as server_module
from mskacnn.cli.journal import audit
from mskacnn.journal import retention
from mskacnn.journal.audit import read_attempts, rescore_attempts
from mskacnn.journal.database import Journal
from mskacnn.journal.records import Record, format_utc
from support import run_cli
from toy import make_good_signal, write_toy_model

deletes_open_files = pytest.mark.skipif(sys.platform == "win32", reason="Windows does not delete open files")


@deletes_open_files
@pytest.mark.parametrize("suffixes", [["-wal"], ["-shm"], ["-wal", "-shm"]], ids="".join)
def test_no_verdict_is_lost_to_a_kill_after_the_write_ahead_log_was_deleted(toy_directory, tmp_path, suffixes):
    with spawn_server(toy_directory, "--journal", tmp_path) as (_, endpoints), Client(endpoints[1]) as client:
        replies = [client.score("before", ONE_CHANNEL, make_good_signal(2))]
        for suffix in suffixes:
            (tmp_path / f"journal.sqlite{suffix}").unlink()
        replies += [client.score(f"after {seed}", ONE_CHANNEL, make_good_signal(2, seed)) for seed in (1, 2)]
    stored = [(attempt.part_id, attempt.verdict) for attempt in read_attempts(tmp_path)]
    assert stored == [(reply.part_id, "pass") for reply in replies]


@deletes_open_files
def test_a_part_whose_stored_samples_were_deleted_meanwhile_does_not_pass(toy_directory, tmp_path):
    with Server([toy_directory], ANY_FREE_PORT, journal=tmp_path) as server, Client(server.endpoints[1]) as client:
        part = client.start("SN1", ONE_CHANNEL)
        part.push(make_good_signal(30))
        shutil.rmtree(tmp_path / "samples")
        with expect_error(5107, "deleted or moved"):
            part.end()
        assert client.score("SN1", ONE_CHANNEL, make_good_signal(2, 1)).verdict_word == "pass"
    assert [attempt.verdict for attempt in read_attempts(tmp_path)] == ["error", "pass"]


def test_a_damaged_copy_of_a_plan_is_written_again_at_the_start_and_while_serving(tmp_path, monkeypatch):
    write_toy_model(tmp_path / "motor" / "toy")
    (tmp_path / "motor" / "plan.toml").write_text('part_number = 1\n[[point]]\nchannel = "de"\nmodel = "toy"\n')
    journal = tmp_path / "journal"

    def damage_archive():
        for name in ("layers.npz", "plan.toml"):
            next(journal.glob(f"models/[!.]*/{name}")).write_text("damaged")

    def is_intact():
        return rescore_attempts(journal, read_attempts(journal))[0]["new_verdict"] == "pass"

    with Server([tmp_path / "motor"], ANY_FREE_PORT, journal=journal) as server, Client(server.endpoints[1]) as client:
        client.score("SN1", ONE_CHANNEL, make_good_signal(2))
    damage_archive()
    assert not is_intact()
    monkeypatch.setattr(server_module, "_ARCHIVE_REPAIR_PERIOD_S", 0.2)
    with Server([tmp_path / "motor"], ANY_FREE_PORT, journal=journal):
        assert is_intact()
        damage_archive()
        wait_until(is_intact)


def test_a_disk_that_is_nearly_full_shows_in_the_log_and_on_the_page(toy_directory, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(server_module, "_RETENTION_PERIOD_S", 0.02)
    monkeypatch.setattr(retention, "MIN_FREE_BYTES", 0)
    with Server([toy_directory], [HTTP_ENDPOINT], journal=tmp_path) as server:
        assert "GB left" not in send_http_request(server.endpoints[0], "/")[1]
        server._handler.journal.stored_bytes = shutil.disk_usage(tmp_path).free // 10  # in its first hour
        wait_until(lambda: "GB left" in caplog.text)
        assert all("GB left" in send_http_request(server.endpoints[0], view)[1] for view in ("/", "/operator"))
    assert caplog.text.count("GB left") == 1


@pytest.mark.platform
def test_old_samples_are_deleted_only_on_request_and_never_a_record_a_confirmed_part_or_a_users_file(
    toy_directory, tmp_path
):
    with Server([toy_directory], ANY_FREE_PORT, journal=tmp_path) as server, Client(server.endpoints[1]) as client:
        for seed, serial in enumerate(("old", "confirmed", "recent")):
            client.score(serial, ONE_CHANNEL, make_good_signal(2, seed))
    run_cli("confirm", tmp_path, "bad", "confirmed", "--by", "Anna")
    with closing(sqlite3.connect(tmp_path / "journal.sqlite")) as database, database:
        for attempt, days in zip(read_attempts(tmp_path), (31, 31, 29), strict=True):
            moved = f"samples/{datetime.now(UTC) - timedelta(days):%Y-%m-%d}/{attempt.part_id}.tdms"
            (tmp_path / moved).parent.mkdir(exist_ok=True)
            (tmp_path / attempt.samples_file).rename(tmp_path / moved)
            database.execute("UPDATE parts SET samples_file = ? WHERE part_id = ?", (moved, attempt.part_id))
    before = read_attempts(tmp_path)
    old, *kept = [tmp_path / attempt.samples_file for attempt in before]
    kept.append(shutil.copy(old, old.with_name("my copy.tdms")))
    with Server([toy_directory], ANY_FREE_PORT, journal=tmp_path):
        pass
    assert old.exists()
    with spawn_server(toy_directory, "--journal", tmp_path, "--keep-days", 30):
        wait_until(lambda: not old.exists())
    assert all(path.exists() for path in kept) and read_attempts(tmp_path) == before
    assert "--keep-days" in rescore_attempts(tmp_path, before)[0]["new_reason"]


def test_a_clock_jump_deletes_no_samples(toy_directory, tmp_path, monkeypatch):
    def remove_samples(days_ahead):
        monkeypatch.setattr(retention, "datetime", SimpleNamespace(now=lambda zone: now + timedelta(days_ahead)))
        with closing(Journal(tmp_path)) as journal:
            retention.RetentionManager(journal, tmp_path, keep_days=2).check_disk()
        return [(tmp_path / attempt.samples_file).exists() for attempt in read_attempts(tmp_path)]

    now, offsets_days = datetime.now(UTC), (-4, -3, -2, -1, -9000, 400)  # the last two with a wrong clock
    with Server([toy_directory], ANY_FREE_PORT, journal=tmp_path) as server, Client(server.endpoints[1]) as client:
        for seed, days in enumerate(offsets_days):
            monkeypatch.setattr(attempts, "get_utc_timestamp", partial(format_utc, now + timedelta(days)))
            client.score(f"SN{seed}", ONE_CHANNEL, make_good_signal(2, seed))
    assert remove_samples(days_ahead=-2) == [True] * 6
    assert remove_samples(days_ahead=0) == remove_samples(days_ahead=400) == [False] + [True] * 5


@pytest.mark.platform
def test_a_backup_of_a_journal_in_use_is_complete(toy_directory, tmp_path):
    journal, copy = tmp_path / "journal", tmp_path / "copy"
    with Server([toy_directory], ANY_FREE_PORT, journal=journal) as server, Client(server.endpoints[1]) as client:
        client.score("SN1", ONE_CHANNEL, make_good_signal(2))
        run_cli("backup", journal, copy)
        for refused in (copy, journal / "inside"):
            assert "new directory" in run_cli("backup", journal, refused, status=1).stderr
    assert [path.name for path in copy.glob("journal.*")] == ["journal.sqlite"]
    assert [row["new_verdict"] for row in rescore_attempts(copy, read_attempts(copy))] == ["pass"]


@pytest.mark.skipif(sys.platform != "linux", reason="needs file modes, and for root also setpriv")
@pytest.mark.parametrize("is_killed", [False, True])
def test_audit_reads_an_archive_in_a_read_only_directory(toy_directory, tmp_path, is_killed):
    journal, archive = tmp_path / "journal", tmp_path / "archive #1"
    with Server([toy_directory], ANY_FREE_PORT, journal=journal) as server, Client(server.endpoints[1]) as client:
        client.score("SN1", ONE_CHANNEL, make_good_signal(2))
        if is_killed:
            shutil.copytree(journal, archive, ignore=shutil.ignore_patterns("*-shm"))
    if not is_killed:
        shutil.copytree(journal, archive)
    files = sorted(archive.iterdir())
    for path in (*files, archive):
        path.chmod(0o555)
    as_user = ["setpriv", "--bounding-set", "-dac_override"] if os.geteuid() == 0 else []  # root ignores file modes
    command = [*as_user, sys.executable, "-m", "mskacnn", "audit", archive]
    assert "1 pass" in subprocess.run(command, capture_output=True, text=True).stdout
    assert sorted(archive.iterdir()) == files


def test_no_writer_commits_while_another_may_checkpoint(tmp_path, monkeypatch):
    """That is the condition of SQLite's write-ahead log fault, and SQLite's own write lock is free at that time."""
    monkeypatch.setattr("mskacnn.journal.database._BUSY_TIMEOUT_S", 0.05)
    record = Record(part_id="1", serial="A", station="s", started_utc="", model="m", model_sha256="0")
    with closing(Journal(tmp_path)) as first, closing(Journal(tmp_path)) as second:
        with first._lock_writers():
            for write in (
                lambda: second.write(record),
                lambda: second.add_confirmations([]),
                lambda: Journal(tmp_path),
            ):
                with expect_error(5107, "locked"):
                    write()
        second.write(record)


def test_audit_streams_its_json(toy_directory, tmp_path, monkeypatch):
    for module in ("audit", "queries"):
        monkeypatch.setattr(f"mskacnn.journal.{module}._BATCH_SIZE", 20)

    def measure_peak_bytes(attempt_count):
        with closing(sqlite3.connect(tmp_path / "journal.sqlite")) as database, database:
            columns = ", ".join(Record.__struct_fields__[1:]).replace("serial_key", "?1")
            statement = f"INSERT OR IGNORE INTO parts SELECT NULL, ?1, {columns} FROM parts WHERE number = 1"
            database.executemany(statement, ((str(number),) for number in range(attempt_count)))
        with Path(os.devnull).open("w") as output, redirect_stdout(output), pytest.raises(SystemExit, match="False"):
            tracemalloc.start()
            audit.main([str(tmp_path), "--format", "json"])
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak_bytes

    with Server([toy_directory], ANY_FREE_PORT, journal=tmp_path) as server, Client(server.endpoints[1]) as client:
        client.score("SN1", ONE_CHANNEL, make_good_signal(2))
    thresholds = gc.get_threshold()
    small_bytes, large_bytes = measure_peak_bytes(40), measure_peak_bytes(200)
    gc.set_threshold(*thresholds)
    assert large_bytes < 1.5 * small_bytes
