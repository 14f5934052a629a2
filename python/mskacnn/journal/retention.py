"""Disk management for a journal: a low-space warning, and optional deletion of old samples, but never of records."""

import logging
import shutil
import time
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta
from pathlib import Path

from mskacnn.journal.database import Journal
from mskacnn.journal.queries import TRUTH_SQL
from mskacnn.journal.records import encode_json
from mskacnn.logs import SERVER_LOGGER

_log = logging.getLogger(SERVER_LOGGER)

MIN_FREE_BYTES = 2 * 10**9
_WARNING_LEAD_H = 24  # before the disk is full, at the server's mean rate
_HOUR_S = 3600


class RetentionManager:
    def __init__(self, journal: Journal, directory: Path, keep_days: int | None) -> None:
        self._journal, self._directory, self._keep_days = journal, directory, keep_days
        self._started_s = self._next_removal_s = self._next_warning_s = time.monotonic()

    def check_disk(self) -> None:
        """Update the journal's `warning`, and hourly delete samples older than `keep_days`. Call every few seconds."""
        now_s = time.monotonic()
        if self._keep_days is not None and now_s >= self._next_removal_s:
            self._next_removal_s = now_s + _HOUR_S
            self._remove_samples(self._keep_days)
        free_bytes = shutil.disk_usage(self._directory).free
        bytes_per_hour = self._journal.stored_bytes / max((now_s - self._started_s) / _HOUR_S, 1)
        if free_bytes >= max(MIN_FREE_BYTES, _WARNING_LEAD_H * bytes_per_hour):
            self._journal.warning = ""
            return
        self._journal.warning = (
            f"The journal's disk has {free_bytes / 1e9:.1f} GB left. When it is full, every part gets error."
        )
        if now_s >= self._next_warning_s:
            self._next_warning_s = now_s + _HOUR_S
            _log.warning(f"{self._journal.warning} Free some space in {self._directory}, or serve with --keep-days.")

    def _remove_samples(self, keep_days: int) -> None:
        """Delete old sample files, except foreign ones and confirmed parts', which `compare` and `relearn` need."""
        # An attempt that was added after a kept one is not old, whatever the clock said.
        statement = f"""SELECT samples_file FROM parts
            WHERE part_id IN (SELECT value FROM json_each(:ids)) AND {TRUTH_SQL} = ''
            AND (started_utc >= :before OR number < :first_kept)"""
        today = datetime.now(UTC).date()
        with self._journal.open_snapshot() as journal:
            before = _find_first_kept_day(journal, today, keep_days)
            ((first_kept,),) = journal.query(
                "SELECT MIN(+number) FROM parts WHERE started_utc >= :before AND started_utc < :tomorrow",
                {"before": before.isoformat(), "tomorrow": (today + timedelta(days=1)).isoformat()},
            )
        parameters = {"before": before.isoformat(), "first_kept": first_kept}
        removed_count = 0
        for day_directory in sorted(self._directory.glob("samples/????-??-??")):
            if day_directory.name >= before.isoformat():
                break
            path_by_name = {path.relative_to(self._directory).as_posix(): path for path in day_directory.glob("*.tdms")}
            with self._journal.open_snapshot() as journal:
                ids = encode_json([path.stem for path in path_by_name.values()])
                names = journal.query(statement, parameters | {"ids": ids})
            for path in (path_by_name[name] for (name,) in names if name in path_by_name):
                with suppress(OSError):  # a viewer may have it open; the next run tries again
                    path.unlink()
                    removed_count += 1
            with suppress(OSError):
                day_directory.rmdir()
        if removed_count:
            _log.info(f"Removed the samples of {removed_count:,} attempts from before {before}. Their records stay.")


def _find_first_kept_day(journal: Journal, today: date, keep_days: int) -> date:
    """Return the day that lies `keep_days` days with attempts before the last such day before `today`.

    A pause cannot be told from a jump of the clock, so days without attempts do not count, and neither does `today`.
    """
    day = today
    for remaining_days in range(keep_days, -1, -1):
        statement = "SELECT MAX(started_utc) FROM parts WHERE started_utc < :day"
        if (previous_utc := journal.query(statement, {"day": day.isoformat()})[0][0]) is None:
            return day - timedelta(days=remaining_days)
        day = date.fromisoformat(previous_utc[:10])
    return day
