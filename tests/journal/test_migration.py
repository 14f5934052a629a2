import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from mskacnn.journal.audit import read_attempts
from mskacnn.journal.database import Journal
from support import REPOSITORY

# Exits without any cleanup before the statement that starts with the second argument. The small cache makes SQLite
# write the unfinished transaction to the disk.
_KILL_SCRIPT = """
import os, pathlib, sys
from mskacnn.journal import database

def open_database(*arguments, open_database=database._open_database):
    connection = open_database(*arguments)
    connection.execute("PRAGMA cache_size = 1")
    connection.set_trace_callback(lambda statement: statement.startswith(sys.argv[2]) and os._exit(9))
    return connection

database._open_database = open_database
database.Journal(pathlib.Path(sys.argv[1]))
"""


def query(directory, statement):
    with closing(sqlite3.connect(directory / "journal.sqlite")) as database:
        return database.execute(statement).fetchall()


@pytest.mark.platform
@pytest.mark.parametrize(("release", "version"), [("0.1.0", 1), ("0.2.0", 2)])
def test_a_released_journal_migrates_whole_even_after_kills(tmp_path, release, version):
    directory = shutil.copytree(REPOSITORY / "tests" / "released" / release / "journal", tmp_path / "journal")
    stored_sql = "SELECT part_id, serial, verdict, reason, channels FROM parts ORDER BY number"
    attempts, stored = read_attempts(directory), query(directory, stored_sql)
    for statement in ("INSERT OR IGNORE INTO digests", "COMMIT"):
        assert subprocess.run([sys.executable, "-c", _KILL_SCRIPT, directory, statement]).returncode == 9
        assert (read_attempts(directory), query(directory, "PRAGMA user_version")) == (attempts, [(version,)])
    with closing(Journal(directory)) as journal:
        outcomes = [record.read_outcome() for record in journal.read_latest(99)]
    assert (read_attempts(directory), query(directory, stored_sql)) == (attempts, stored)
    assert query(directory, "SELECT * FROM pragma_user_version, pragma_integrity_check") == [(3, "ok")]
    assert [outcome.attempt for outcome in outcomes] == [attempt.attempt for attempt in attempts]
    rejected = [attempt.verdict for attempt, outcome in zip(attempts, outcomes, strict=True) if outcome.is_rejection]
    assert rejected.count("fail") == [attempt.verdict for attempt in attempts].count("fail") > 0
    assert not {"pass", "error"} & set(rejected)
