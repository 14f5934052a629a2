"""The runs of a gauge study, the design that they form, and their values as one array per value and point."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from mskacnn.decision.values import Value, get_definition
from mskacnn.errors import MskacnnError
from mskacnn.recordings.manifest import normalize_spelling
from mskacnn.scoring import PlanMetadata
from mskacnn.text_format import format_count, format_list, join_truncated

_MAX_PROBLEMS_SHOWN = 12
_MAX_RUNS_NAMED = 4
_RELATIVE_ROUNDING = 1e-6  # samples are float32, so a smaller relative difference is not variation
_TITLE_BY_KIND = {"crossed": "Crossed R&R study", "repeatability": "Repeatability study", "type_1": "Type 1 study"}
_RECOMMENDED_COUNTS = {
    "crossed": {"part": 10, "operator": 3, "repeat": 3},
    "repeatability": {"part": 10, "repeat": 3},
    "type_1": {"repeat": 25},
}
SAME_SAMPLES = "the same samples are listed as more than one run, which would make the gauge look better than it is."

type RunValues = Mapping[str, Sequence[Value]]  # by point name
type _Cells = dict[tuple[str, str], list[int]]  # run indices by part and operator


class GaugeRun(NamedTuple):
    """One test of one part by one operator."""

    part: str
    operator: str
    origin: str  # the manifest's line or the attempt's id
    detail: str  # the file or the time


class RunSource(NamedTuple):
    """The manifest or journal that lists the runs, with the wording of its error messages."""

    path: Path
    error_class: type[MskacnnError]
    exclude_hint: str  # how to exclude runs
    operator_option: str  # how to select one operator

    def build_error(self, cause: str, remedy: str, problems: Sequence[str] = ()) -> MskacnnError:
        """Return an error that names `path`, the `cause`, the first few `problems` on a line each, and the `remedy`."""
        lines = [f"  {problem}" for problem in problems[:_MAX_PROBLEMS_SHOWN]]
        if (omitted_count := len(problems) - len(lines)) > 0:
            lines.append(f"  And {omitted_count:,} more.")
        return self.error_class(("\n" if lines else " ").join([f"{self.path}: {cause}", *lines, remedy]))


def format_runs(runs: Sequence[GaugeRun]) -> str:
    """Return the origins of the first few `runs`, for a message."""
    return join_truncated([run.origin for run in runs], _MAX_RUNS_NAMED)


def _map_to_first_spelling(names: Iterable[str]) -> dict[str, str]:
    """Map each name to the first of `names` that has the same normalized spelling."""
    first: dict[str, str] = {}
    return {name: first.setdefault(normalize_spelling(name), name.strip()) for name in names}


@dataclass(frozen=True, kw_only=True, eq=False)
class Design:
    """A balanced design: every operator has tested every part equally often, and at least twice."""

    runs: tuple[GaugeRun, ...]
    parts: tuple[str, ...]
    operators: tuple[str, ...]
    run_indices: np.ndarray  # parts x operators x repeats

    @property
    def repeats(self) -> int:
        return self.run_indices.shape[2]

    @property
    def kind(self) -> Literal["crossed", "repeatability", "type_1"]:
        return "type_1" if len(self.parts) == 1 else "repeatability" if len(self.operators) == 1 else "crossed"

    @property
    def title(self) -> str:
        sizes = " x ".join(format_count(count, noun) for noun, count in self._counts.items())
        return f"{_TITLE_BY_KIND[self.kind]} of {sizes}"

    @property
    def remarks(self) -> list[str]:
        remarks = []
        if sizes := ", and ".join(
            f"{format_count(self._counts[noun], noun)} where at least {recommended} are usual"
            for noun, recommended in _RECOMMENDED_COUNTS[self.kind].items()
            if self._counts[noun] < recommended
        ):
            remarks.append(f"This study is smaller than the usual one, so its figures are less sure. It has {sizes}.")
        if self.operators == ("",):
            remarks.append("No run names an operator, so all runs count as those of one operator.")
        if self.kind == "repeatability":
            remarks.append("With one operator, the study shows repeatability alone, and no reproducibility.")
        return remarks

    @property
    def _counts(self) -> dict[str, int]:
        return dict(zip(("part", "operator", "repeat"), self.run_indices.shape, strict=True))


def build_design(runs: Sequence[GaugeRun], source: RunSource) -> Design:
    """Arrange `runs` by part and operator. Raises `source.error_class` with the gaps if they are not balanced."""
    spelling = _map_to_first_spelling(run.operator for run in runs)
    runs = [run._replace(operator=spelling[run.operator]) for run in runs]
    parts = tuple(dict.fromkeys(run.part for run in runs))
    operators = tuple(dict.fromkeys(run.operator for run in runs))
    if "" in operators and len(operators) > 1:
        unnamed = format_runs([run for run in runs if not run.operator])
        raise source.build_error(
            f"some runs name their operator, and these do not: {unnamed}.",
            f"Name the operator of every run, or {source.exclude_hint}.",
        )
    if len(parts) == 1 and len(operators) > 1:
        raise source.build_error(
            f"has only the part {parts[0]!r}, which {format_list(operators)} tested. An R&R study needs several parts, "
            "and a type 1 study has one operator.",
            f"Test more parts, or select one operator with {source.operator_option}.",
        )
    cells: _Cells = defaultdict(list)
    for index, run in enumerate(runs):
        cells[run.part, run.operator].append(index)
    if problems := _describe_missing_parts(cells, parts, operators) + _describe_unequal_repeats(cells, runs):
        raise source.build_error(
            "every operator must test every part equally often, and at least twice.",
            f"Add the runs that are missing, or {source.exclude_hint}.",
            problems,
        )
    run_indices = np.array([[cells[part, operator] for operator in operators] for part in parts])
    return Design(runs=tuple(runs), parts=parts, operators=operators, run_indices=run_indices)


def _describe_missing_parts(cells: _Cells, parts: Sequence[str], operators: Sequence[str]) -> list[str]:
    missing = {operator: [part for part in parts if (part, operator) not in cells] for operator in operators}
    return [
        f"Operator {operator!r} lacks the part{'s' if len(names) > 1 else ''} {format_list(names, 10)}."
        for operator, names in missing.items()
        if names
    ]


def _describe_unequal_repeats(cells: _Cells, runs: Sequence[GaugeRun]) -> list[str]:
    histogram = Counter(map(len, cells.values()))
    if set(histogram) == {1}:
        return ["There are no repeats: no operator has tested a part more than once."]
    expected = max(histogram.keys() - {1}, key=lambda count: (histogram[count], count))
    return [
        f"Part {part!r} has {format_count(len(indices), 'run')}{f' by operator {operator!r}' if operator else ''} "
        f"({format_runs([runs[index] for index in indices])}), where others have {expected}."
        for (part, operator), indices in cells.items()
        if len(indices) != expected
    ]


@dataclass(frozen=True, kw_only=True)
class Readings:
    """The input of a study: its design, and the values of every run."""

    source: RunSource
    plan: PlanMetadata
    design: Design
    values: Sequence[RunValues]  # one per run of `design`
    remarks: Sequence[str] = ()


class GaugedValue(NamedTuple):
    """One value of one point in all runs."""

    channel: str
    first: Value  # for its name, its unit and its limit
    measured: np.ndarray  # parts x operators x repeats


def select_usable_series(readings: Readings) -> tuple[list[GaugedValue], list[str]]:
    """Return the values that vary and are in every run with one unit, and remarks on the others.

    Raises `readings.source.error_class` if there is no such value, or if two runs have the same samples.
    """
    runs, run_values = readings.design.runs, _unify_point_names(readings)
    _check_no_duplicates(readings)
    series_by_key: dict[tuple[str, str], dict[int, Value]] = defaultdict(dict)
    for index, points in enumerate(run_values):
        for channel, values in points.items():
            for value in values:
                if get_definition(value.name).is_measurement:
                    series_by_key[channel, value.name][index] = value
    usable: list[GaugedValue] = []
    excluded: dict[tuple[str, str], list[str]] = defaultdict(list)  # value names by point and cause
    for (channel, name), by_run in series_by_key.items():
        if absent := [run for index, run in enumerate(runs) if index not in by_run]:
            cause = f"Not measured in {len(absent):,} of {len(runs):,} runs ({format_runs(absent)})"
        elif len(units := list(dict.fromkeys(value.unit for value in by_run.values()))) > 1:
            cause = f"The runs have different units ({format_list(units)})"
        else:
            measured = np.array([value.value for value in by_run.values()])[readings.design.run_indices]
            if not (cause := _describe_missing_variation(measured)):
                usable.append(GaugedValue(channel, by_run[0], measured))
                continue
        excluded[channel, cause].append(name)
    remarks = [
        f"Left out of {channel}: {', '.join(names)}. {cause}." for (channel, cause), names in sorted(excluded.items())
    ]
    if not usable:
        raise readings.source.build_error(
            "no value can be studied.",
            "Record the same channels under the same names in every run, and mount the part anew for each.",
            remarks,
        )
    return usable, remarks


def _describe_missing_variation(measured: np.ndarray) -> str:
    """Return why `measured[part, operator, repeat]` varies too little to be studied, or an empty string."""
    rounding = _RELATIVE_ROUNDING * np.abs(measured).max()
    if np.ptp(measured) <= rounding:
        return "It does not vary at all"
    if np.ptp(measured, axis=2).max() <= rounding:
        return "It does not vary between repeats, so its steps are too coarse to show the gauge's scatter"
    return ""


def _unify_point_names(readings: Readings) -> list[RunValues]:
    """Return the runs' values with `de` renamed to `DE`, and `SN-17/DE` too if each part has its own channel group."""
    run_values, design = readings.values, readings.design
    spelling = _map_to_first_spelling(name for points in run_values for name in points)
    sensors = {name.rpartition("/")[2] for name in spelling.values()}
    part_points = {(run.part, name) for run, points in zip(design.runs, run_values, strict=True) for name in points}
    if len(sensors) == 1 and 1 < len(spelling) == len(part_points) == len(design.parts):
        spelling = dict.fromkeys(spelling, sensors.pop())
    renamed: list[RunValues] = [{spelling[name]: values for name, values in points.items()} for points in run_values]
    return renamed if list(map(len, renamed)) == list(map(len, run_values)) else list(run_values)


def _check_no_duplicates(readings: Readings) -> None:
    """Raise if two runs have bit-identical values, which only the same samples give, whatever the file names."""
    runs = readings.design.runs
    first_by_values: dict[tuple[float, ...], int] = {}
    copies: dict[tuple[int, int], list[str]] = defaultdict(list)
    for index, points in enumerate(readings.values):
        for channel, values in points.items():
            if (first := first_by_values.setdefault(tuple(value.value for value in values), index)) != index:
                copies[index, first].append(channel)
    if copies:
        raise readings.source.build_error(
            SAME_SAMPLES,
            f"Test the part again for each repeat, and {readings.source.exclude_hint}.",
            [
                f"{runs[index].origin} ({runs[index].detail}) has the samples of {runs[first].origin} "
                f"({runs[first].detail}) in {', '.join(channels)}."
                for (index, first), channels in copies.items()
            ],
        )
