"""Rescoring of a journal's attempts from their stored samples."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from mskacnn.errors import JournalError, MskacnnError
from mskacnn.files import exists
from mskacnn.journal.database import Journal
from mskacnn.journal.records import UNKNOWN_POINTS, Record, describe_gap
from mskacnn.journal.sample_file import read_samples
from mskacnn.reports.evidence import EvidenceCollector
from mskacnn.reports.rows import PointTrace, pack_windows
from mskacnn.scoring import PartResult, PartScorer, Plan, WindowResult, load_plan


class Rescorer:
    """Rescores attempts with `plan`, or if it is None with the archived copy of each attempt's original plan."""

    def __init__(self, journal: Journal, plan: Plan | None) -> None:
        self._journal, self._plan = journal, plan
        self._archived_plans: dict[str, Plan] = {}

    def score_attempt(self, part_id: str, *, with_hold: bool = True) -> PartResult:
        """Return the new result, or `error` with the cause. `with_hold` applies the hold and the record of then."""
        try:
            path, record, plan = self._load_attempt(part_id)
            result, hold = _score_samples(path, record, plan)[0], record.read_details().hold
            result = result.with_flag("station_hold", hold) if hold and with_hold else result
            flag = record.read_outcome().flag  # another plan would have given the part another record
            return result.with_flag(*flag) if flag and with_hold and plan.sha256 == record.model_sha256 else result
        except MskacnnError as error:
            return PartResult.from_error("", str(error))

    def collect_evidence(self, part_id: str) -> dict[str, dict[str, Any]]:
        """Return the plot data by point name. Raise `JournalError` if the samples or the plan are missing."""
        path, record, plan = self._load_attempt(part_id)
        result, windows, counts = _score_samples(path, record, plan)
        collectors = {}
        for index, signal in enumerate(signals := record.read_details().setup.signals):
            if counts[index] and (point := plan.find_point(signal)):
                trace = PointTrace(pack_windows(windows[index], signal.sample_rate_hz))
                window_array = trace.unpack_windows(len(plan.metadata.classes))
                collectors[index] = EvidenceCollector(signal, counts[index], window_array, point, result)
        for index, _, segment in _iter_segments(path, record):
            if collector := collectors.get(index):
                collector.skip(segment) if isinstance(segment, int) else collector.add(segment)
        return {signals[index].name: collector.finish() for index, collector in collectors.items()}

    def _load_attempt(self, part_id: str) -> tuple[Path, Record, Plan]:
        record, directory = self._journal.find_record(part_id), self._journal.directory
        if record and record.ended_utc and UNKNOWN_POINTS in record.read_outcome().points:
            raise JournalError("It was refused, so it has no samples. Test the part again.")
        if directory is None or record is None or not record.samples_file:
            raise JournalError("Its samples were not kept. To keep them, serve with --journal DIR --keep all.")
        path = directory / record.samples_file
        if not record.ended_utc and not exists(path):
            raise JournalError("It was not ended, and none of its samples had been stored. Test the part again.")
        if not exists(path):
            raise JournalError(f"{path}: was moved away, or removed by --keep-days. Restore it from a backup.")
        return path, record, self._plan or self._load_archived_plan(record.model_sha256)

    def _load_archived_plan(self, sha256: str) -> Plan:
        if sha256 not in self._archived_plans:
            if not exists(directory := self._journal.get_model_directory(sha256)):
                raise JournalError(f"The journal has no copy of the model {sha256[:12]}. Name one with --model.")
            self._archived_plans[sha256] = load_plan(directory)
        return self._archived_plans[sha256]


def _score_samples(
    path: Path, record: Record, plan: Plan
) -> tuple[PartResult, dict[int, list[WindowResult]], Counter[int]]:
    """Score the samples in `path` with their gaps and doubt. Also return the windows and sample count by channel."""
    details = record.read_details()
    scorer = PartScorer(plan, details.setup)
    windows: dict[int, list[WindowResult]] = defaultdict(list)
    counts = Counter[int]()
    for index, position, segment in _iter_segments(path, record):
        if isinstance(segment, int):
            scorer.skip(index, segment, describe_gap(position, segment))
        else:
            windows[index] += scorer.push(index, segment)
        counts[index] += segment if isinstance(segment, int) else len(segment)
    if record.doubt:
        scorer.block_pass(record.doubt)
    last_windows, result = scorer.finish()
    for index, channel_windows in last_windows.items():
        windows[index] += channel_windows
    return result, windows, counts


def _iter_segments(path: Path, record: Record) -> Iterator[tuple[int, int, np.ndarray | int]]:
    """Yield a channel's index, a position, and either the contiguous samples from there or the length of a gap."""
    details = record.read_details()
    signals = details.setup.signals
    positions = [details.first_sample] * len(signals)
    gaps = [dict(pairs) for pairs in msgspec.json.decode(record.gaps)] or [{} for _ in signals]
    for index, samples in read_samples(path, signals):
        while len(samples):
            if count := gaps[index].pop(positions[index], 0):
                yield index, positions[index], count
                positions[index] += count
            run_length = min(gaps[index], default=positions[index] + len(samples)) - positions[index]
            segment, samples = samples[:run_length], samples[run_length:]
            yield index, positions[index], segment
            positions[index] += len(segment)
    for index, count in enumerate(details.sample_counts):  # a gap at the end, or a stored file that was truncated
        if (missing := details.first_sample + count - positions[index]) > 0:
            yield index, positions[index], missing
