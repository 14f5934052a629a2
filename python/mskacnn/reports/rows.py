"""Scored files, in a form that can be stored and sent between processes, and the rows that commands print for them.

All rows have the same keys and types, and no null or NaN, because LabVIEW's Unflatten From JSON needs that.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import msgspec
import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from mskacnn.analysis.values.bands import PARTIAL_PREFIX, VELOCITY_BANDS_HZ
from mskacnn.decision.rules import Cause
from mskacnn.decision.values import DEFINITIONS, FLAGS, Value
from mskacnn.frozen import Verdict
from mskacnn.frozen.checks import VerdictWord
from mskacnn.frozen.references import Limit
from mskacnn.scoring import PartResult, PlanMetadata, PointResult, WindowResult

Row = dict[str, Any]

# After the part's columns, so that a row's older columns keep their order.
_LAST_KEYS = ("fault", "values", "decided_by", "cause", "limit_ratio", "grade", "software_version")
MAX_REPEATED_SKIPPED = 32  # repeating more in each row would make an output quadratic in the channel count


def build_window_dtype(class_count: int) -> np.dtype:
    """Return a window's record type. Times count from the first sample; `verdict` and `reason` are enum codes."""
    return np.dtype(
        [
            ("start_s", "<f8"),
            ("stop_s", "<f8"),
            ("verdict", "u1"),
            ("reason", "u1"),
            ("rms", "<f4"),
            ("probabilities", "<f4", (class_count,)),
        ]
    )


def pack_windows(windows: Sequence[WindowResult], sample_rate_hz: float) -> bytes:
    """Serialize `windows` as records of about 40 bytes. The results for one channel can be concatenated."""
    if not windows:
        return b""
    records = np.array([tuple(window) for window in windows], build_window_dtype(len(windows[0].probabilities)))
    records["start_s"] /= sample_rate_hz
    records["stop_s"] /= sample_rate_hz
    return records.tobytes()


class PointTrace(Struct):
    """The time series of one point, for the outputs that show more than its verdict."""

    packed_windows: bytes = b""
    start_time: str = ""  # of the recording's first sample, in ISO 8601 and UTC, where the file states it
    evidence: dict[str, Any] | None = None  # the plot data for the HTML report

    def unpack_windows(self, class_count: int) -> np.ndarray:
        return np.frombuffer(self.packed_windows, build_window_dtype(class_count))


class ScoredFile(Struct):
    file: str
    part: PartResult
    skipped: dict[str, str] = {}  # the channels that were not scored, each with the reason
    traces: dict[str, PointTrace] = {}  # by the name of their point

    @staticmethod
    def from_part(path: Path | str, part: PartResult, skipped: Mapping[str, str] | None = None) -> ScoredFile:
        file = escape_surrogates(path)
        if file != str(path):
            points = tuple(replace(point, reason=escape_surrogates(point.reason)) for point in part.points)
            part = PartResult(escape_surrogates(part.serial), points)
        return ScoredFile(file, part, dict(skipped or {}))

    @staticmethod
    def from_error(path: Path | str, message: str) -> ScoredFile:
        return ScoredFile.from_part(path, PartResult.from_error(Path(path).stem, message))


def escape_surrogates(name: Path | str) -> str:
    """Escape the surrogates of a file name that is not UTF-8, which no output can store."""
    return str(name).encode(errors="backslashreplace").decode()


class ValueRow(TypedDict):
    """A measured number and its limits. A value that could not be measured has no row."""

    name: str
    value: float
    unit: str
    has_min: bool
    min: float
    has_max: bool
    max: float
    met: bool
    learned: bool
    limit_ratio: float


class PointRow(TypedDict):
    """One sensor in one step."""

    channel: str
    verdict: VerdictWord
    label: str
    confidence: float
    windows: int
    reason: str
    fault_windows: int
    duration_s: float
    rms: float
    probabilities: dict[str, float]
    faults_covered: list[str]
    fault: str
    values: list[ValueRow]
    decided_by: str
    cause: Cause
    limit_ratio: float
    grade: str
    software_version: str


class ResultEntry(NamedTuple):
    """A row, with the result and the trace of its point."""

    row: Row
    point: PointResult
    trace: PointTrace

    @property
    def windows(self) -> np.ndarray:
        return self.trace.unpack_windows(len(self.row["probabilities"]))


def iter_entries(files: Iterable[ScoredFile], plan: PlanMetadata) -> Iterator[ResultEntry]:
    model, empty_trace = escape_surrogates(plan.name), PointTrace()
    for scored in files:
        part_columns = {
            "model": model,
            "model_sha256": plan.sha256,
            "part_verdict": scored.part.verdict.word,
            "skipped_channels": [],
            "serial": scored.part.serial,
            "part_number": plan.part_number,
        }
        for point, skipped in zip(scored.part.points, _distribute_skipped(scored), strict=True):
            row: Row = {
                "file": scored.file,
                **build_point_row(point, plan),
                **part_columns,
                "skipped_channels": skipped,
            }
            row |= {key: row.pop(key) for key in _LAST_KEYS}
            if point.verdict == Verdict.ERROR and point.name:
                row["reason"] = f"{scored.file}: channel {point.name!r}: {point.reason}"
            yield ResultEntry(row, point, scored.traces.get(point.name, empty_trace))


def _distribute_skipped(scored: ScoredFile) -> list[list[str]]:
    """List the skipped channels for each point: all, or if many, each at its group's or the file's first point."""
    points, descriptions = scored.part.points, format_skipped(scored.skipped)
    if len(descriptions) <= MAX_REPEATED_SKIPPED or not points:
        return [descriptions] * len(points)
    first_index_by_group: dict[str, int] = {}
    for index, point in enumerate(points):
        first_index_by_group.setdefault(point.name.partition("/")[0], index)
    listed: list[list[str]] = [[] for _ in points]
    for channel, text in zip(scored.skipped, descriptions, strict=True):
        listed[first_index_by_group.get(channel.partition("/")[0], 0)].append(text)
    return listed


def build_rows(files: Iterable[ScoredFile], plan: PlanMetadata) -> list[Row]:
    return [entry.row for entry in iter_entries(files, plan)]


def build_point_row(point: PointResult, plan: PlanMetadata) -> PointRow:
    return {
        "channel": point.name,
        "verdict": point.verdict.word,
        "label": point.label,
        "confidence": round_for_output(point.confidence),
        "windows": point.windows,
        "reason": point.reason,
        "fault_windows": point.fault_windows,
        "duration_s": round_for_output(point.duration_s, digits=10),
        "rms": round_for_output(point.rms),
        "probabilities": {name: round_for_output(point.probabilities.get(name)) for name in plan.classes},
        "faults_covered": list(point.faults_covered or plan.faults),
        "fault": point.fault,
        "values": [build_value_row(value) for value in point.values],
        "decided_by": point.decided_by,
        "cause": point.cause,
        "limit_ratio": round_for_output(point.limit_ratio),
        "grade": point.grade,
        "software_version": point.software_version,
    }


def parse_point_row(row: PointRow) -> PointResult:
    fields = {
        "name": row["channel"],
        "verdict": Verdict[row["verdict"].upper()],
        "values": [_parse_value_row(value) for value in row["values"]],
    }
    return msgspec.convert({**row, **fields}, PointResult)


def _parse_value_row(row: ValueRow) -> Value:
    low, high = row["min"] if row["has_min"] else None, row["max"] if row["has_max"] else None
    limit = None if low is None and high is None else Limit(low, high)
    return Value(row["name"], row["value"], row["unit"], limit, row["learned"], row["limit_ratio"])


def describe_fault(fault: str) -> str:
    """Return the label for a failed point or part, whose `fault` is empty if only a limit failed it."""
    return fault or "past a limit"


def build_value_row(value: Value) -> ValueRow:
    low, high = (value.limit.min, value.limit.max) if value.limit else (None, None)
    return {
        "name": value.name,
        "value": round_for_output(value.value),
        "unit": value.unit,
        "has_min": low is not None,
        "min": round_for_output(low, digits=15),
        "has_max": high is not None,
        "max": round_for_output(high, digits=15),
        "met": value.met,
        "learned": value.learned,
        "limit_ratio": round_for_output(value.limit_ratio),
    }


def format_skipped(skipped: Mapping[str, str]) -> list[str]:
    return [f"{channel} ({reason})" for channel, reason in skipped.items()]


def list_value_names(plan: PlanMetadata) -> list[str]:
    """Return every value name that a row of `plan` can have, for outputs with fixed columns."""
    partial_names = (PARTIAL_PREFIX + name for name in (*VELOCITY_BANDS_HZ, *plan.bands))
    return [*DEFINITIONS, *plan.bands, *partial_names, *FLAGS]


def round_for_output(value: float | None, digits: int = 6) -> float:
    """Round `value` to `digits` significant digits. None, NaN and infinity become 0."""
    return float(f"{value:.{digits}g}") if value is not None and math.isfinite(value) else 0.0
