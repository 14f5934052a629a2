"""Storage of one attempt in the journal: its record and its samples."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from mskacnn.errors import JournalError
from mskacnn.frozen import Verdict
from mskacnn.journal.database import Journal
from mskacnn.journal.records import AttemptDetails, Record, encode_json
from mskacnn.scoring import PartSetup, Plan, Point
from mskacnn.scoring.setup import UNTRIMMED_STOP_S


class JournalEntry:
    """One attempt in progress. The constructor writes its unfinished `record`, or raises `JournalError`."""

    def __init__(self, journal: Journal, record: Record, plan: Plan, details: AttemptDetails) -> None:
        self._journal, self._record, self._details, self._samples = journal, record, details, None
        self._size_bytes = 0
        record.point_verdicts, record.details = encode_json(details.build_error_verdicts()), encode_json(details)
        if journal.directory:
            limits = {point.name: _collect_limits(point, details.setup) for point in plan.points}
            plan_limits = {"part_number": plan.part_number, "points": limits} if plan.part_number else limits[""]
            record.limits = encode_json(plan_limits)
        if journal.directory and journal.keep_samples:
            from mskacnn.journal.sample_file import SampleFile  # npTDMS is needed only here

            record.samples_file = f"samples/{record.started_utc[:10]}/{record.part_id}.tdms"
            self._samples = SampleFile(journal.directory / record.samples_file, details.setup, record)
        journal.write(record)

    def append(self, channel: int, samples: np.ndarray) -> None:
        if self._samples:
            self._samples.append(channel, samples)

    def store_samples(self, defect: str) -> None:
        """Sync the samples to disk with their `defect`."""
        if self._samples:
            try:
                self._size_bytes = self._samples.finish(defect)
            finally:
                self._samples.close()

    def write_record(self, set_result: Callable[[], None]) -> None:
        """Call `set_result` and write the record in one transaction. Delete the samples if they are not to be kept."""
        record, samples_file = self._record, self._record.samples_file

        def finalize() -> None:
            set_result()
            record.details = encode_json(self._details)
            is_kept = self._journal.keep_passed or record.verdict != Verdict.PASS.word
            record.samples_file = samples_file if is_kept else ""

        self._journal.write(record, finalize)
        if record.samples_file:
            self._journal.stored_bytes += self._size_bytes
        elif self._samples:
            with suppress(OSError):  # a leftover file only wastes space
                self._samples.path.unlink()

    def delete_record(self) -> None:
        with suppress(JournalError):  # if the record remains, its verdict is `error`
            self._journal.delete_record(self._record.part_id)


def _collect_limits(point: Point, setup: PartSetup) -> dict[str, Any]:
    """Return the reference, rule, speed range and trim that apply to `point`, for the column `limits`."""
    metadata = point.model.metadata
    start_s = next((time_s for time_s in (setup.start_s, point.start_s) if time_s is not None), metadata.start_s)
    stop_s = next((time_s for time_s in (setup.stop_s, point.stop_s) if time_s is not None), metadata.stop_s)
    return {
        "reference": metadata.reference,
        "rule": metadata.rule,
        "rpm_range": (point.rpm, point.rpm) if point.rpm else metadata.rpm_range,
        "start_s": -1.0 if setup.start_s == 0 else start_s,  # -1 means no trim, as in the protocol
        "stop_s": -1.0 if stop_s == UNTRIMMED_STOP_S else stop_s,
    }
