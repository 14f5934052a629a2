"""The journal's SQLite database, with one row for each attempt at a part.

A row is inserted with the verdict `error` when its part starts, and updated before the verdict is sent. A crash
therefore leaves a correct record, and no recovery is needed.
"""

import os
import shutil
import sqlite3
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from itertools import batched
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from urllib.parse import quote

import msgspec
from platformdirs import user_data_path

from mskacnn.errors import JournalError, MskacnnError, OutputError
from mskacnn.files import exists, is_file, resolve_path, write_directory_atomically
from mskacnn.frozen.directory import METADATA_FILE, PLAN_FILE
from mskacnn.journal.migration import convert_tables, create_converting_view
from mskacnn.journal.records import FORMAT_VERSION, Confirmation, PointValues, Record, encode_json
from mskacnn.scoring import Plan, load_plan
from mskacnn.scoring.plan_file import format_plan, to_point_entry

DATABASE_NAME = "journal.sqlite"
_LOCK_NAME = "journal.lock"
_BUSY_TIMEOUT_S = 2.0
_READ_BATCH_SIZE = 1000
_COLUMNS = Record.__struct_fields__
_CONFIRMATION_COLUMNS = Confirmation.__struct_fields__
_PARTS_SCHEMA, _CONFIRMATIONS_SCHEMA = (
    f"number INTEGER PRIMARY KEY, {', '.join(f'{name} TEXT NOT NULL' for name in columns)}"
    for columns in (_COLUMNS, _CONFIRMATION_COLUMNS)
)
_CREATE_CONFIRMATIONS = (
    f"CREATE TABLE IF NOT EXISTS confirmations ({_CONFIRMATIONS_SCHEMA})",
    "CREATE INDEX IF NOT EXISTS confirmations_by_attempt ON confirmations (part_id, number, truth)",
)
# The first attempt that had each channel's samples, and each upload.
_CREATE_DIGESTS = "CREATE TABLE IF NOT EXISTS digests (digest TEXT PRIMARY KEY, part_id TEXT NOT NULL) WITHOUT ROWID"
_CREATE_PARTS = (
    f"CREATE TABLE IF NOT EXISTS parts ({_PARTS_SCHEMA}, UNIQUE (part_id))",
    "CREATE INDEX IF NOT EXISTS parts_by_serial ON parts (serial)",
    "CREATE INDEX IF NOT EXISTS parts_by_serial_key ON parts (serial_key)",
    "CREATE INDEX IF NOT EXISTS checks_by_station ON parts (station) WHERE master_sha256 != ''",
    "CREATE INDEX IF NOT EXISTS checks_by_serial_key ON parts (serial_key) WHERE master_sha256 != ''",
    # A covering index for a shift's counts and its search.
    """CREATE INDEX IF NOT EXISTS parts_in_brief
    ON parts (started_utc, station, purpose, verdict, fault, serial, serial_key, lot, operator, model, part_id)""",
    f"PRAGMA user_version = {FORMAT_VERSION}",
)
_SELECT = f"SELECT {', '.join(_COLUMNS)} FROM parts"
_UPSERT = f"""INSERT INTO parts ({", ".join(_COLUMNS)}) VALUES ({", ".join("?" * len(_COLUMNS))})
    ON CONFLICT (part_id) DO UPDATE SET {", ".join(f"{name} = excluded.{name}" for name in _COLUMNS[1:])}"""

type _PendingWrite = tuple[Record, Callable[[], None] | None]


def get_default_directory() -> Path:
    """Return the journal of the Python Node, and of `serve` without `--journal`."""
    return Path(os.environ.get("MSKACNN_DEFAULT_JOURNAL") or user_data_path("mskacnn", appauthor=False) / "journal")


def is_journal(path: Path) -> bool:
    return is_file(path / DATABASE_NAME)


class Journal:
    """A thread-safe journal, which several processes can write and read. I/O failures raise `JournalError`.

    Without a `directory` it is a temporary database without samples, which `close` deletes. A `read_only` journal
    accepts confirmations if `may_confirm`. `keep_samples` stores samples, and `keep_passed` those of passed parts too.
    """

    def __init__(
        self,
        directory: Path | None,
        *,
        read_only: bool = False,
        may_confirm: bool = False,
        keep_samples: bool = True,
        keep_passed: bool = True,
    ) -> None:
        self.directory, self.keep_samples, self.keep_passed = directory, keep_samples and bool(directory), keep_passed
        self._path, self._read_only = (directory or Path()) / DATABASE_NAME, read_only
        self._may_confirm = may_confirm or not read_only
        self.stored_bytes = self.write_count = 0  # sample bytes and records written since it was opened
        self.warning = ""  # set while the disk is nearly full
        self._lock = threading.RLock()
        self._pending_writes: dict[int, _PendingWrite] = {}  # by the thread that waits for it
        self._files = [Path(f"{self._path}{suffix}") for suffix in ("", "-wal", "-shm") if directory]
        if read_only and not (directory and is_journal(directory)):
            raise JournalError(f"{directory}: holds no {DATABASE_NAME}. Give the directory of `serve --journal`.")
        with self._lock_database(is_writing=may_confirm), ExitStack() as resources:
            self._resources = resources
            if directory and not read_only:
                directory.mkdir(parents=True, exist_ok=True)
            if self._may_confirm:
                lock_file = _open_database(directory / _LOCK_NAME if directory else "")
                self._lock_file = self._resources.enter_context(closing(lock_file))
                self._lock_file.execute("PRAGMA journal_mode = MEMORY")
            self._connect()
            self._resources = resources.pop_all()

    def close(self) -> None:
        with self._lock:
            self._database.close()
            self._resources.close()

    @contextmanager
    def open_snapshot(self) -> Iterator[Journal]:
        """Yield a consistent read-only view with its own connection, so that a long query delays no verdict."""
        if self.directory is None:
            with self._lock:
                yield self
            return
        with closing(Journal(self.directory, read_only=True)) as reader:
            reader.query("BEGIN", {})
            yield reader

    def write(self, record: Record, finalize: Callable[[], None] | None = None) -> None:
        """Insert or update `record`. A finished record is durable on return; a power cut may lose an unfinished one.

        `finalize` is called in the transaction to complete `record` from the journal, which no other thread or process
        can then change. It may be called again, and on another thread: this is a group commit, in which the lock's
        holder also writes the waiting threads' records, with one disk sync.
        """
        self._pending_writes[thread_id := threading.get_ident()] = record, finalize
        with self._lock_database():
            if thread_id not in self._pending_writes:
                return
            try:
                self._write_batch(self._pending_writes.copy())
            except sqlite3.IntegrityError, ValueError:  # another part's record may be the cause
                self._write_batch({thread_id: (record, finalize)})
            finally:
                self._pending_writes.pop(thread_id, None)

    def _write_batch(self, write_by_thread: dict[int, _PendingWrite]) -> None:
        writes = write_by_thread.values()
        with self._open_transaction(is_durable=any(record.ended_utc or finalize for record, finalize in writes)):
            for record, finalize in writes:
                if finalize:
                    finalize()
                self._database.execute(_UPSERT, msgspec.structs.astuple(record))
        self.write_count += len(writes)
        self.verify_files()
        for thread in write_by_thread:
            del self._pending_writes[thread]

    @contextmanager
    def _lock_writers(self) -> Iterator[None]:
        """Exclude all other writers until a commit's checkpoint has ended, which SQLite's own write lock does not.

        SQLite up to 3.51.2 can corrupt a write-ahead log if one connection commits while another one checkpoints.
        The lock is a transaction on an empty database, so it is portable and ends with its process.
        """
        self._lock_file.execute("BEGIN IMMEDIATE")
        try:
            yield
        finally:
            self._lock_file.execute("ROLLBACK")

    @contextmanager
    def _open_transaction(self, *, is_durable: bool = True) -> Iterator[None]:
        with self._lock_writers(), self._database:
            self._database.execute(f"PRAGMA synchronous = {'FULL' if is_durable else 'NORMAL'}")
            self._database.execute("BEGIN IMMEDIATE")
            yield

    def verify_files(self) -> None:
        """Detect deleted database files, to which SQLite would keep writing. Recover a lost log by a checkpoint."""
        with self._lock_database():
            if (inodes := self._read_inodes()) == self._opened_inodes:
                return
            if inodes[0] != self._opened_inodes[0]:
                raise OSError("it was deleted or replaced while the server ran")
            with self._lock_writers():
                if self._database.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
                    raise OSError("its write-ahead log was deleted, and cannot be saved just now")
            self._database.close()
            self._connect()

    def add_confirmations(self, confirmations: Sequence[Confirmation]) -> None:
        """Insert `confirmations` in one transaction, which is durable on return."""
        columns = _CONFIRMATION_COLUMNS
        insert = f"INSERT INTO confirmations ({', '.join(columns)}) VALUES ({', '.join('?' * len(columns))})"
        with self._lock_database(is_writing=True), self._open_transaction():
            self._database.executemany(insert, map(msgspec.structs.astuple, confirmations))

    def read_confirmations(self, part_ids: Sequence[str]) -> list[Confirmation]:
        """Return the confirmations of `part_ids`, in the order in which they were found."""
        statement = f"""SELECT {", ".join(_CONFIRMATION_COLUMNS)} FROM confirmations
            WHERE part_id IN (SELECT value FROM json_each(:ids)) ORDER BY confirmed_utc, number"""
        return [Confirmation(*row) for row in self.query(statement, {"ids": encode_json(part_ids)})]

    def get_model_directory(self, sha256: str) -> Path:
        return self._path.parent / "models" / sha256

    def archive_plan(self, plan: Plan) -> None:
        """Copy `plan` and its models into the journal, so that parts can be rescored after the originals change."""
        if not self.keep_samples or not plan.has_model_directories:
            return
        for model in plan.models:
            if model.directory and not self._has_intact_copy(model.sha256):
                with write_directory_atomically(self.get_model_directory(model.sha256)) as temporary:
                    for name in (METADATA_FILE, *model.metadata.files):
                        shutil.copyfile(model.directory / name, temporary / name)
                    if load_plan(temporary).sha256 != model.sha256:
                        raise JournalError(f"{model.directory}: changed while it was loaded. Retry once it is written.")
        if not self._has_intact_copy(plan.sha256):
            entries = [to_point_entry(point, f"../{point.model.sha256}") for point in plan.points]
            with write_directory_atomically(self.get_model_directory(plan.sha256)) as temporary:
                (temporary / PLAN_FILE).write_text(
                    format_plan(plan.part_number, entries, plan.masters, plan.grades, plan.retest), "utf-8"
                )

    def _has_intact_copy(self, sha256: str) -> bool:
        try:
            return load_plan(self.get_model_directory(sha256)).sha256 == sha256
        except MskacnnError:
            return False

    def delete_record(self, part_id: str) -> None:
        with self._lock_database(), self._open_transaction(is_durable=False):
            self._database.execute("DELETE FROM parts WHERE part_id = ?", (part_id,))

    def find_record(self, part_id: str) -> Record | None:
        return next(iter(self.read_records("WHERE part_id = :id", {"id": part_id})), None)

    def read_latest(self, count: int) -> list[Record]:
        """Return the last `count` records, oldest first."""
        return self.read_records("ORDER BY number DESC LIMIT :count", {"count": count})[::-1]

    def find_first_use(self, digest: str) -> Record | None:
        """Return the first attempt that had the samples or the upload with `digest`, if any."""
        clause = "WHERE part_id = (SELECT part_id FROM digests WHERE digest = :digest)"
        return next(iter(self.read_records(clause, {"digest": digest})), None)

    def add_digests(self, part_id: str, digests: Iterable[str]) -> None:
        """Store those of `digests` that are new. Call it from the `finalize` of `write`."""
        self._database.executemany("INSERT OR IGNORE INTO digests VALUES (?, ?)", ((key, part_id) for key in digests))

    def write_backup(self, output_directory: Path) -> None:
        """Copy a consistent state of the journal to the new `output_directory`, while servers may be writing."""

        def copy_file(source: str, target: str) -> None:
            with suppress(FileNotFoundError):  # a server has deleted it since it was listed
                shutil.copy2(source, target)

        directory = self._path.parent
        if exists(output_directory) or resolve_path(output_directory).is_relative_to(resolve_path(directory)):
            raise OutputError(f"{output_directory}: exists, or is inside the journal. Name a new directory elsewhere.")
        with write_directory_atomically(output_directory) as temporary:
            try:
                with self._lock, closing(sqlite3.connect(temporary / DATABASE_NAME)) as copy:
                    self._database.backup(copy)
                    copy.execute("PRAGMA journal_mode = DELETE")  # so that it is one file
            except sqlite3.Error as error:
                raise OSError(str(error)) from error
            # After the database, since a row's samples are written before its verdict.
            skipped = shutil.ignore_patterns(f"{DATABASE_NAME}*", _LOCK_NAME, ".*")
            shutil.copytree(directory, temporary, ignore=skipped, copy_function=copy_file, dirs_exist_ok=True)

    def read_values(
        self, part_ids: Sequence[str], point_type: Any = PointValues
    ) -> Iterator[tuple[str, list[PointValues]]]:
        """Yield each id with its points. Faster than whole records, the more so the fewer fields `point_type` has."""
        decode = msgspec.json.Decoder(list[point_type]).decode
        statement = "SELECT part_id, channels FROM parts WHERE part_id IN (SELECT value FROM json_each(:ids))"
        for batch in batched(part_ids, _READ_BATCH_SIZE, strict=False):
            for part_id, points in self.query(statement, {"ids": encode_json(batch)}):
                yield part_id, decode(points)

    def read_records(self, clause: str, parameters: dict[str, Any]) -> list[Record]:
        """Return the records that the SQL `clause` selects. It follows `FROM parts`, and uses named `parameters`."""
        rows = self.query(f"{_SELECT} {clause}", parameters)
        return [Record(**dict(zip(_COLUMNS, row, strict=True))) for row in rows]

    def query(self, statement: str, parameters: dict[str, Any]) -> list[tuple[Any, ...]]:
        with self._lock_database():
            return self._database.execute(statement, parameters).fetchall()

    def _connect(self) -> None:
        """Open the database, create or convert its schema, and record the inodes for `verify_files`."""
        self._database = _open_database(self._path if self.directory else "")
        try:
            if not self._may_confirm:
                self._reopen_if_unwritable()
            self._prepare_schema()
        except BaseException:
            self._database.close()
            raise
        self._opened_inodes = self._read_inodes()

    def _reopen_if_unwritable(self) -> None:
        """Open an archived journal in a read-only directory, where SQLite cannot create the log's index file."""
        try:
            self._database.execute("PRAGMA user_version")
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode & 0xFF not in (sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_READONLY):
                raise
            self._database.close()
            if logs := list(self._path.parent.glob(f"{DATABASE_NAME}-[wj]*")):  # SQLite must apply a log to a copy
                copy = Path(self._resources.enter_context(TemporaryDirectory(prefix="mskacnn-journal-")))
                for file in (self._path, *logs):
                    shutil.copyfile(file, copy / file.name)
                self._database = _open_database(copy / DATABASE_NAME)
            else:
                self._database = _open_database(f"file:{quote(bytes(self._path.absolute()))}?immutable=1", uri=True)

    def _read_inodes(self) -> list[int | None]:
        inodes: list[int | None] = []
        for file in self._files:
            try:
                inodes.append(file.stat().st_ino)
            except FileNotFoundError:
                inodes.append(None)
        return inodes

    def _read_version(self) -> int:
        (version,) = self._database.execute("PRAGMA user_version").fetchone()
        if version > FORMAT_VERSION:
            raise JournalError(
                f"{self._path}: is in journal format {version}, and this release reads up to {FORMAT_VERSION}. "
                "Upgrade mskacnn."
            )
        return version

    def _prepare_schema(self) -> None:
        """Create or convert the tables in one transaction, so that a kill leaves the old format whole."""
        if 0 < (version := self._read_version()) < FORMAT_VERSION and self._read_only:
            create_converting_view(self._database, version)
        if not self._read_only:
            with self._lock_writers():
                self._database.execute("PRAGMA journal_mode = WAL")
            with self._open_transaction():
                self._database.execute(_CREATE_DIGESTS)
                if 0 < (version := self._read_version()) < FORMAT_VERSION:  # again: another server may have done it
                    convert_tables(self._database, version)
                for statement in _CREATE_PARTS:
                    self._database.execute(statement)
        if self._may_confirm:
            with self._open_transaction():
                for statement in _CREATE_CONFIRMATIONS:
                    self._database.execute(statement)
            return
        if not self._database.execute("PRAGMA table_info(confirmations)").fetchall():
            self._database.execute(f"CREATE TEMP TABLE confirmations ({_CONFIRMATIONS_SCHEMA})")
        self._database.execute("PRAGMA query_only = ON")

    @contextmanager
    def _lock_database(self, *, is_writing: bool = False) -> Iterator[None]:
        """Hold the lock, and convert SQLite and OS errors to `JournalError`."""
        try:
            with self._lock:
                yield
        except (sqlite3.Error, OSError) as error:
            if self._read_only and not is_writing:
                raise JournalError(f"{self._path}: cannot be read ({error}). Check its permissions.") from error
            raise build_write_error(self._path, error) from error


def _open_database(name: Path | str, *, uri: bool = False) -> sqlite3.Connection:
    """Connect in autocommit mode, for use from any thread. An empty `name` gives a temporary database."""
    return sqlite3.connect(name, timeout=_BUSY_TIMEOUT_S, isolation_level=None, check_same_thread=False, uri=uri)


def build_write_error(path: Path, error: Exception) -> JournalError:
    return JournalError(
        f"{path}: cannot be written ({getattr(error, 'strerror', None) or error}). "
        "Free some space, check the directory's permissions, and close any program that is changing the journal."
    )
