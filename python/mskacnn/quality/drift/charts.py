"""Control charts, drift alarms and process capability of a journal's values, computed from a subset of its rows."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from mskacnn.frozen.references import Limit
from mskacnn.journal.database import Journal
from mskacnn.journal.queries import Selection, select_purpose
from mskacnn.journal.records import Purpose
from mskacnn.quality.drift.cusum import BASELINE_SIZES, VALIDATION_PARTS, CusumState, run_cusum
from mskacnn.quality.drift.history import AttemptStamp, StreamHistory, ValueSeries, find_accepted_starts, find_streams

RECENT_PARTS = 150
STRIDE_PARTS = 50  # between the baseline and the recent parts, one part in this many is read
_MAX_SCAN_PARTS = 2400  # the longest contiguous range that is read to find enough charted parts
_LEVEL_PARTS = 50  # averaged for the current level
_TRIM_FRACTION = 0.1  # at each end of a trimmed mean
_MIN_SCATTER_DB = 0.5
_MIN_SPEED_SCATTER_DB = 0.02  # 0.23%
_MIN_AMPLITUDE = 1e-12  # gives a flat signal a finite level in dB
_MIN_CAPABILITY_PARTS = 30
_D2 = 1.128  # the expected range of two normal samples, in standard deviations


class Capability(NamedTuple):
    cpk: float  # from the mean moving range
    ppk: float  # from the overall standard deviation, which includes any drift
    part_count: int


def _compute_capability(values: np.ndarray, limit: Limit) -> Capability | None:
    """Return Cpk and Ppk of `values` (in test order) against `limit`, or None if they are too few or all equal."""
    if len(values) < _MIN_CAPABILITY_PARTS or not (mean_range := float(np.abs(np.diff(values)).mean())):
        return None
    mean = float(values.mean())
    margin = min(sign * (bound - mean) for sign, bound in ((-1, limit.min), (1, limit.max)) if bound is not None)
    within_sd, overall_sd = mean_range / _D2, float(values.std(ddof=1))
    return Capability(margin / (3 * within_sd), margin / (3 * overall_sd), len(values))


@dataclass(frozen=True, kw_only=True, eq=False)
class ControlChart:
    """One value's chart. It has the parts that did not fail: all of the first and the latest, and a sample between."""

    station: str
    model: str
    point: str
    name: str
    unit: str
    positions: np.ndarray  # of the charted parts in their stream
    levels_db: np.ndarray
    cusum: CusumState
    baseline_db: float
    level_db: float  # the trimmed mean of the latest parts, excluding those before an open alarm's onset
    first: AttemptStamp
    since: AttemptStamp | None  # the open alarm's first part
    last: AttemptStamp
    limit: Limit | None  # set by the user, never learned
    capability: Capability | None

    @property
    def state(self) -> str:
        return "alarm" if self.since else "learning" if len(self.levels_db) <= BASELINE_SIZES[0] else "steady"

    @property
    def direction(self) -> str:
        return {1: "up", -1: "down", 0: ""}[self.cusum.direction]

    @property
    def change_db(self) -> float:
        return self.level_db - self.baseline_db

    def to_unit(self, level_db: float) -> float:
        """Convert `level_db` to the chart's `unit`."""
        if self.unit == "dB":
            return level_db
        return 0.0 if (value := 10 ** (level_db / 20)) < 2 * _MIN_AMPLITUDE else value


def get_min_scatter_db(value_name: str) -> float:
    return _MIN_SPEED_SCATTER_DB if value_name == "speed_rpm" else _MIN_SCATTER_DB


def to_db(values: np.ndarray, unit: str) -> np.ndarray:
    """Convert amplitudes to dB, unless `unit` is dB already."""
    return values if unit == "dB" else 20 * np.log10(np.maximum(values, _MIN_AMPLITUDE))


def _build_chart(series: ValueSeries, station: str, model: str, recent_start: int) -> ControlChart:
    """Chart the parts of `series` that did not fail. If all failed, chart the last, so that capability is reported."""
    indexes = np.flatnonzero(~series.has_failed)
    if not len(indexes):
        indexes = np.array([len(series.values) - 1])
    levels_db = to_db(series.values[indexes], series.unit)
    cusum = run_cusum(levels_db, get_min_scatter_db(series.name))
    first, since, last = (series.all_stamps[series.stamp_indexes[indexes[index]]] for index in (0, cusum.onset, -1))
    recent = series.values[series.positions >= recent_start][-RECENT_PARTS:]
    return ControlChart(
        station=station,
        model=model,
        point=series.point,
        name=series.name,
        unit=series.unit,
        positions=series.positions[indexes],
        levels_db=levels_db,
        cusum=cusum,
        baseline_db=_compute_trimmed_mean(levels_db[: cusum.baseline_parts]),
        level_db=_compute_trimmed_mean(levels_db[cusum.onset :][-_LEVEL_PARTS:]),
        first=first,
        since=since if cusum.direction else None,
        last=last,
        limit=series.limit,
        capability=_compute_capability(recent, series.limit) if series.limit else None,
    )


def _compute_trimmed_mean(levels_db: np.ndarray) -> float:
    trim_count = round(_TRIM_FRACTION * len(levels_db) + 0.1)
    trimmed = np.sort(levels_db)[trim_count : len(levels_db) - trim_count]
    return float(trimmed.sum()) / len(trimmed)


class DriftAlarm(NamedTuple):
    """One point's alarm. One cause moves many values: `lead` is `rms` if it moved, or else the largest change."""

    lead: ControlChart
    since: AttemptStamp
    others: tuple[ControlChart, ...]


class DriftReport(NamedTuple):
    charts: list[ControlChart]
    purpose: Purpose
    starts_utc: dict[tuple[str, str], str]  # of accepted levels, by station and served name

    @property
    def alarms(self) -> list[DriftAlarm]:
        by_point = defaultdict(list)
        for chart in self.charts:
            if chart.since:
                by_point[chart.station, chart.model, chart.point].append(chart)
        ranked = (
            sorted(charts, key=lambda chart: (chart.name != "rms", -abs(chart.change_db)))
            for charts in by_point.values()
        )
        return [DriftAlarm(lead, lead.since, tuple(others)) for lead, *others in ranked if lead.since]


def find_drift(journal: Journal, selection: Selection, pause: Callable[[], None] = lambda: None) -> DriftReport:
    """Chart each value of each selected station and served name. Raises `JournalError` for a damaged attempt.

    `pause` is called very often, so that a server can yield to more urgent work.
    """
    purpose, starts_utc = select_purpose(journal, selection), find_accepted_starts(journal, selection)
    streams = find_streams(journal, replace(selection, purpose=purpose), starts_utc)
    charts = [chart for stream in streams for chart in _build_stream_charts(StreamHistory(journal, stream, pause))]
    selected_starts_utc = {
        (station, model): since_utc
        for (station, model), since_utc in starts_utc.items()
        if selection.station in (None, station) and selection.model in (None, model)
    }
    return DriftReport(charts, purpose, selected_starts_utc)


def _build_stream_charts(history: StreamHistory) -> list[ControlChart]:
    """Read the recent parts, the baselines, a strided sample between them and the alarm onsets, and chart them."""
    recent_start, (station, model, *_) = _read_recent(history), history.stream

    def build_charts() -> list[ControlChart]:
        return [_build_chart(series, station, model, recent_start) for series in history.build_series(recent_start)]

    # The stride counts from the stream's start, so that a baseline keeps its position as the stream grows.
    history.read(range(0, history.part_count, STRIDE_PARTS))
    _read_baseline(history, 0)
    charts = build_charts()
    # A value that appeared later, as with a new model, began at most one stride before its first sampled part.
    starts = {int(chart.positions[0]) for chart in charts}
    if sum(_read_baseline(history, start - STRIDE_PARTS) for start in starts if start >= STRIDE_PARTS):
        charts = build_charts()
    return build_charts() if history.read(_list_onset_positions(charts, recent_start)) else charts


def _read_recent(history: StreamHistory) -> int:
    """Read the latest parts and return their start, extended so that failed attempts cannot hide an open alarm."""
    count = RECENT_PARTS
    while True:
        history.read(recent := range(max(history.part_count - count, 0), history.part_count))
        if not recent.start or count >= _MAX_SCAN_PARTS or history.count_charted(recent) >= RECENT_PARTS // 2:
            return recent.start
        count *= 2


def _read_baseline(history: StreamHistory, start: int) -> bool:
    """Read enough parts from `start` for the largest baseline, and return whether any had not been read."""
    required = BASELINE_SIZES[-1] + VALIDATION_PARTS + (STRIDE_PARTS if start else 0)
    stop, has_new_parts = start, False
    while (missing := required - history.count_charted(range(start, stop))) > 0 and stop - start < _MAX_SCAN_PARTS:
        has_new_parts |= history.read(range(stop, stop := stop + max(missing, VALIDATION_PARTS)))
    return has_new_parts


def _list_onset_positions(charts: list[ControlChart], recent_start: int) -> Iterator[int]:
    """Yield the positions around each old alarm's onset, which the stride alone would locate only roughly."""
    for onset in {int(chart.positions[chart.cusum.onset]) for chart in charts if chart.since}:
        if onset < recent_start + VALIDATION_PARTS:
            yield from range(onset - 2 * STRIDE_PARTS, onset + STRIDE_PARTS)
