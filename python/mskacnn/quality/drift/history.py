"""The input of the drift charts: accepted levels, streams of parts, and series of comparable values."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from itertools import batched
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Self

import msgspec
import numpy as np

from mskacnn.analysis.values.bands import PARTIAL_PREFIX, VELOCITY_BANDS_HZ
from mskacnn.decision.values import get_definition
from mskacnn.errors import JournalError, SignalError, UsageError
from mskacnn.files import write_file_atomically
from mskacnn.frozen.references import Limit, remove_learned_bound
from mskacnn.journal.database import Journal
from mskacnn.journal.queries import Selection
from mskacnn.journal.records import MASTER, encode_json, format_utc, get_utc_timestamp
from mskacnn.signals import get_unit_factor
from mskacnn.text_format import format_list

_FILE_NAME = "accepted-levels.json"  # beside the journal, so that the command and the live page both use it
_FORMAT_VERSION = 1
_BATCH_PARTS = 25  # about a millisecond between two calls of `pause`
_MAX_SPEED_RATIO = 1.01  # up to which two speed ranges count as overlapping
# Every other value depends on the model's good parts, on its bearing, or on a band that the plan defines.
_MODEL_INDEPENDENT_VALUES = {"rms", "peak", "crest_factor", "kurtosis", "loudest_rms", "burst_db"}
_MODEL_INDEPENDENT_VALUES |= {"speed_rpm", *VELOCITY_BANDS_HZ}

# A part with a fault is excluded entirely, even if another attempt missed the fault.
# A part that fails only by a limit is not charted either, but capability would be overestimated without it.
_STREAMS_SQL = """
    WITH accepted (accepted_station, accepted_model, since_utc) AS MATERIALIZED (
        SELECT json_extract(value, '$[0]'), json_extract(value, '$[1]'), json_extract(value, '$[2]')
        FROM json_each(:accepted)
    )
    SELECT station, model, json_group_array(first), json_group_array(last) FROM (
        SELECT station, model, MIN(number) AS first, MAX(number) AS last
        FROM parts LEFT JOIN accepted ON accepted_station = station AND accepted_model = model
        WHERE {condition} AND started_utc >= ifnull(since_utc, '') AND verdict != 'error'
        GROUP BY station, model, {part} HAVING NOT MAX(verdict = 'fail' AND fault != '')
    ) GROUP BY station, model ORDER BY station, model
"""
_ATTEMPTS_SQL = """SELECT number, started_utc, serial, part_id, model_sha256, verdict = 'fail', CAST(channels AS BLOB)
    FROM parts WHERE number IN (SELECT value FROM json_each(:numbers)) AND doubt = ''"""


class AcceptedLevel(msgspec.Struct, frozen=True):
    """A restart of the charts of one station and served name at `since_utc`."""

    station: str
    model: str
    since_utc: Annotated[str, msgspec.Meta(pattern=r"^\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}Z$")]
    accepted_utc: str


class _AcceptedLevels(msgspec.Struct):
    format_version: int
    levels: list[AcceptedLevel]  # append-only; the last entry of each station and served name applies


def _read_accepted_levels(directory: Path) -> list[AcceptedLevel]:
    path = directory / _FILE_NAME
    try:
        stored = msgspec.json.decode(path.read_text("utf-8-sig"), type=_AcceptedLevels)
    except FileNotFoundError:
        return []
    except (OSError, ValueError, msgspec.DecodeError) as error:
        raise JournalError(
            f"{path}: cannot be read ({getattr(error, 'strerror', None) or error}). "
            "Correct it, or move it away and accept the levels again."
        ) from error
    if stored.format_version > _FORMAT_VERSION:
        raise JournalError(f"{path}: was written by a later release. Upgrade mskacnn.")
    return stored.levels


def accept_level(directory: Path, selection: Selection) -> list[AcceptedLevel]:
    """Restart the selected charts at `selection.since` (by default now), and return the entries that were added.

    Raises `UsageError` for another filter, a future time, no match, or several stations without `selection.model`.
    """
    if replace(selection, since=None, station=None, model=None) != Selection():
        raise UsageError("--accept takes only --since, --station and --served-model. Leave the other options out.")
    now_utc = get_utc_timestamp()
    if (since_utc := format_utc(selection.since) if selection.since else now_utc) > now_utc:
        raise UsageError(
            f"--since {since_utc} is in the future, and no part would be monitored until then. "
            "A time without a zone is UTC. Add your zone, as in 2026-10-12T06:00+02:00."
        )
    condition, parameters = replace(selection, since=None).to_sql()
    with closing(Journal(directory, read_only=True)) as journal:
        streams = journal.query(
            f"SELECT DISTINCT station, model FROM parts WHERE {condition} ORDER BY 1, 2", parameters
        )
    if not streams:
        raise UsageError(f"{directory}: no attempt matches --station and --served-model, so nothing was accepted.")
    if len(stations := sorted({station for station, _ in streams})) > 1 and not selection.model:
        raise UsageError(
            f"{directory}: has the stations {format_list(stations)}, and this would close the alarms of all. "
            "Name one with --station, or give --served-model for a change at every station."
        )
    added = [AcceptedLevel(station, model, since_utc, now_utc) for station, model in streams]
    stored = _AcceptedLevels(_FORMAT_VERSION, _read_accepted_levels(directory) + added)
    with write_file_atomically(directory / _FILE_NAME) as temporary_path:
        temporary_path.write_bytes(msgspec.json.format(msgspec.json.encode(stored)) + b"\n")
    return added


class PartStream(NamedTuple):
    """The parts of one station and served name, as the row numbers of each part's first and last attempt."""

    station: str
    model: str
    first_numbers: list[int]  # in no order
    last_numbers: list[int]


def find_accepted_starts(journal: Journal, selection: Selection) -> dict[tuple[str, str], str]:
    """Return the accepted starts before `selection.before`, by station and served name. `selection.since` overrides."""
    if selection.since or not journal.directory:
        return {}
    before_utc = selection.to_sql()[1].get("before")
    return {
        (level.station, level.model): level.since_utc
        for level in _read_accepted_levels(journal.directory)
        if before_utc is None or level.since_utc < str(before_utc)
    }


def find_streams(journal: Journal, selection: Selection, starts_utc: dict[tuple[str, str], str]) -> list[PartStream]:
    """Return the selected parts from each stream's time in `starts_utc`. The query reads only an index, and no row."""
    condition, parameters = selection.to_sql()
    # A master is meant to be tested repeatedly, so each of its attempts counts as a part.
    part = "number" if selection.purpose == MASTER else "iif(serial = '', number, serial)"
    accepted = encode_json([(*stream, since_utc) for stream, since_utc in starts_utc.items()])
    rows = journal.query(_STREAMS_SQL.format(condition=condition, part=part), parameters | {"accepted": accepted})
    return [PartStream(*row[:2], *map(msgspec.json.decode, row[2:])) for row in rows]


class _StoredLimits(msgspec.Struct):
    rpm_range: tuple[float, float] | None = None
    start_s: float | None = None
    stop_s: float | None = None


class _StoredPlan(_StoredLimits):
    """The journal column `limits`, of a plan or of one point. It is empty in a journal without a directory."""

    part_number: str = ""
    points: dict[str, _StoredLimits] = {}


class PointSetup(NamedTuple):
    """The settings with which a model or a plan measured one point."""

    model_sha256: str
    is_window_level: bool = False  # 0.1.0 stored only the level of the model's filtered windows
    part_number: str = ""
    trim_s: tuple[float, float] | None = None  # None if it is not known
    rpm_range: tuple[float, float] | None = None

    @classmethod
    def from_stored(cls, model_sha256: str, stored_limits: str, point: str) -> Self:
        plan = msgspec.json.decode(stored_limits, type=_StoredPlan)
        limits = _find_point_limits(plan, point) if plan.points else plan
        if limits is None or stored_limits == "{}":
            return cls(model_sha256)
        stop_s = limits.stop_s if limits.stop_s and limits.stop_s > 0 else math.inf
        return cls(model_sha256, False, plan.part_number, (max(limits.start_s or 0, 0), stop_s), limits.rpm_range)

    def is_comparable(self, other: PointSetup, value_name: str) -> bool:
        """Return whether `value_name` means the same in both setups, so that one chart may show both."""
        if self == other:
            return True
        name, part_numbers = value_name.removeprefix(PARTIAL_PREFIX), {self.part_number, other.part_number} - {""}
        has_same_trim = self.trim_s is not None and self.trim_s == other.trim_s
        if name not in _MODEL_INDEPENDENT_VALUES or not has_same_trim or len(part_numbers) > 1:
            return False
        if self.rpm_range and other.rpm_range:
            min_rpms, max_rpms = zip(self.rpm_range, other.rpm_range, strict=True)
            return max(min_rpms) <= _MAX_SPEED_RATIO * min(max_rpms)
        return self.rpm_range == other.rpm_range or name not in VELOCITY_BANDS_HZ  # their edges scale with speed


def _find_point_limits(plan: _StoredPlan, point: str) -> _StoredLimits | None:
    """Return the limits of `point`, ignoring case and, if the match is unique, a step or device prefix."""
    by_name = {name.casefold(): limits for name, limits in plan.points.items()}
    matches = [limits for name, limits in by_name.items() if name.split("/")[-1] == point.casefold().split("/")[-1]]
    return by_name.get(point.casefold()) or (matches[0] if len(matches) == 1 else None)


def _get_conversion_factor(from_unit: str, to_unit: str) -> float:
    """Return the factor from `from_unit` to `to_unit`, or NaN if they are incompatible."""
    if bool(from_unit) != bool(to_unit):
        return math.nan
    try:
        return get_unit_factor(from_unit, to_unit)
    except SignalError:
        return math.nan


class _StoredValue(msgspec.Struct, gc=False):
    """A `Value` whose limit is left undecoded, which halves the decoding time."""

    name: str
    value: float
    unit: str
    limit: msgspec.Raw = msgspec.Raw(b"null")
    learned: bool = False


class _StoredPoint(msgspec.Struct, gc=False):
    name: str
    doubt: str = ""
    rms: float | None = None
    values: tuple[_StoredValue, ...] = ()


_decode_points = msgspec.json.Decoder(list[_StoredPoint]).decode


class AttemptStamp(NamedTuple):
    """The identity of the attempt that a value comes from."""

    started_utc: str
    serial: str
    part_id: str


class _MeasuredPoint(NamedTuple):
    """One point of one part."""

    stamp: AttemptStamp
    has_failed: bool
    setup: PointSetup
    values: tuple[_StoredValue, ...]


class ValueSeries(NamedTuple):
    """One value of one point, oldest first, in the parts whose setup is comparable with the latest."""

    point: str
    name: str
    unit: str
    limit: Limit | None  # as set for the latest part
    positions: np.ndarray  # of the parts in their stream
    values: np.ndarray
    has_failed: np.ndarray
    stamp_indexes: np.ndarray  # into `all_stamps`
    all_stamps: list[AttemptStamp]


class StreamHistory:
    """The parts of a stream that have been read so far. A position is a part's index in the order of first attempts."""

    def __init__(self, journal: Journal, stream: PartStream, pause: Callable[[], None]) -> None:
        self._journal, self._pause = journal, pause
        self.stream, self.part_count = stream, len(stream.first_numbers)
        numbers = np.array([stream.first_numbers, stream.last_numbers])
        self._numbers = numbers[:, numbers[0].argsort()].T  # [position, first or last attempt]
        self._requested: set[int] = set()
        self._charted_positions: set[int] = set()
        self._parts_by_point: dict[str, dict[int, _MeasuredPoint]] = defaultdict(dict)
        self._setups: dict[tuple[str, str], PointSetup] = {}

    def read(self, positions: Iterable[int]) -> bool:
        """Read the parts at `positions`, and return whether any had not been read."""
        unread = sorted(position for position in set(positions) - self._requested if 0 <= position < self.part_count)
        self._requested.update(unread)
        for batch in batched(unread, _BATCH_PARTS, strict=False):
            self._pause()
            pairs = zip(batch, self._numbers[list(batch)].tolist(), strict=True)
            position_by_number = {number: position for position, numbers in pairs for number in numbers}
            for row in sorted(self._journal.query(_ATTEMPTS_SQL, {"numbers": encode_json(list(position_by_number))})):
                try:
                    self._add_attempt(position_by_number[row[0]], row)
                except msgspec.DecodeError as error:
                    raise JournalError(
                        f"{self._journal.directory}: the attempt {row[3]} is damaged ({error}). "
                        "Leave it out with --since or --before, or restore the journal from a copy."
                    ) from error
        return bool(unread)

    def count_charted(self, positions: range) -> int:
        """Count the parts at `positions` that were read, have values and did not fail."""
        return len(self._charted_positions.intersection(positions))

    def build_series(self, recent_start: int) -> Iterator[ValueSeries]:
        """Yield a series for each value that occurs at or after the position `recent_start`."""
        for point, parts_by_position in sorted(self._parts_by_point.items()):
            if max(parts_by_position) >= recent_start:
                for series in _build_point_series(point, parts_by_position, recent_start):
                    self._pause()
                    yield series

    def _add_attempt(self, position: int, row: tuple[Any, ...]) -> None:
        """Store the points of a row of `_ATTEMPTS_SQL`, except those that the part's first attempt already measured."""
        number, started_utc, serial, part_id, sha256, has_failed, points_json = row
        stamp = AttemptStamp(started_utc, serial, part_id)
        for point in _decode_points(points_json):
            if point.doubt or not (point.values or point.rms) or position in self._parts_by_point[point.name]:
                continue
            setup = self._get_setup(number, sha256, point.name) if point.values else PointSetup(sha256, True)
            values = point.values or (_StoredValue("rms", point.rms or 0.0, ""),)
            self._parts_by_point[point.name][position] = _MeasuredPoint(stamp, bool(has_failed), setup, values)
            if not has_failed:
                self._charted_positions.add(position)

    def _get_setup(self, number: int, sha256: str, point: str) -> PointSetup:
        if (sha256, point) not in self._setups:
            rows = self._journal.query("SELECT limits FROM parts WHERE number = :number", {"number": number})
            self._setups[sha256, point] = PointSetup.from_stored(sha256, rows[0][0] if rows else "{}", point)
        return self._setups[sha256, point]


def _build_point_series(point: str, by_position: dict[int, _MeasuredPoint], recent_start: int) -> Iterator[ValueSeries]:
    """Transpose one point's parts into a series per value, converted to the latest unit."""
    positions = np.array(sorted(by_position))
    parts = [by_position[position] for position in positions.tolist()]
    stamps, has_failed = [part.stamp for part in parts], np.array([part.has_failed for part in parts])
    index_by_setup = {setup: index for index, setup in enumerate({part.setup for part in parts})}
    setup_indexes = np.array([index_by_setup[part.setup] for part in parts])
    columns: dict[str, list[_StoredValue | None]] = defaultdict(lambda: [None] * len(parts))
    for index, part in enumerate(parts):
        for value in part.values:
            columns[value.name][index] = value
    for name in dict.fromkeys([*(value.name for value in parts[-1].values), *columns]):
        column = columns[name]
        is_comparable = np.array([parts[-1].setup.is_comparable(setup, name) for setup in index_by_setup])
        values = np.array([np.nan if cell is None else cell.value for cell in column])
        rows = np.flatnonzero(is_comparable[setup_indexes] & np.isfinite(values))
        is_recent = len(rows) > 0 and positions[rows[-1]] >= recent_start
        if not get_definition(name).is_measurement or not is_recent or not (last := column[rows[-1]]):
            continue
        if len({cell.unit for cell in column if cell is not None}) > 1:
            values *= [1 if cell is None else _get_conversion_factor(cell.unit, last.unit) for cell in column]
            rows = rows[np.isfinite(values[rows])]
        limit = remove_learned_bound(msgspec.json.decode(last.limit, type=Limit | None), last.learned)
        yield ValueSeries(point, name, last.unit, limit, positions[rows], values[rows], has_failed[rows], rows, stamps)
