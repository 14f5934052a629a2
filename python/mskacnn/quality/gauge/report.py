"""A gauge study as a table, JSON, CSV or a printable page, whose hundreds of charts are inline SVG for speed."""

import logging
import math
import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

import numpy as np

from mskacnn.journal.records import get_utc_timestamp
from mskacnn.logs import escape_unprintable
from mskacnn.quality.gauge import statistics
from mskacnn.quality.gauge.statistics import ControlLimits
from mskacnn.quality.gauge.study import ACCEPTABLE_PERCENT, MARGINAL_PERCENT, MIN_CG, MIN_NDC, GaugeStudy, ValueStudy
from mskacnn.reports import Row, print_table, write_page
from mskacnn.reports.result_files import check_page_path
from mskacnn.reports.rows import round_for_output
from mskacnn.reports.tables import flatten_row, print_lines, write_csv, write_json

_log = logging.getLogger(__name__)

_TEMPLATE = Path(__file__).with_name("templates") / "gauge.html"
_STYLE_COUNT = 6  # operator styles in gauge.css
_CHARACTER_WIDTH_PX = 5.6
# Each optional figure has a flag that says whether it is present, like the limits in the rows of other commands.
_KEYS_BY_FLAG = {
    "has_grr": ("grr_percent", "ndc", "repeatability_percent", "part_percent", "part_sd", "total_sd"),
    "has_reproducibility": (
        *("reproducibility_percent", "reproducibility_sd", "operator_sd"),
        *("interaction_sd", "interaction_p_value", "interaction_pooled"),
    ),
    "has_min": ("min",),
    "has_max": ("max",),
    "has_tolerance": ("tolerance", "tolerance_percent"),
    "has_reference": ("reference", "bias", "bias_p_value"),
    "has_cg": ("cg",),
    "has_cgk": ("cgk",),
}
_GRR_HEADERS = {
    "repeatability_percent": "%repeat",
    "reproducibility_percent": "%reprod",
    "grr_percent": "%GRR",
    "tolerance_percent": "%tolerance",
    "ndc": "ndc",
}
_TYPE_1_HEADERS = {"grr_sd": "sd", "tolerance": "tolerance", "bias": "bias", "cg": "Cg", "cgk": "Cgk"}


def build_study_rows(study: GaugeStudy) -> list[Row]:
    """Return one row per value. Every kind of study has the same keys."""
    return [_build_row(study, value) for value in study.values]


def _build_row(study: GaugeStudy, value: ValueStudy) -> Row:
    design, plan, variances, anova = study.design, study.readings.plan, value.variances, value.anova
    to_percent = variances.to_percent_of_total
    figures = {
        "mean": value.mean,
        "repeatability_percent": to_percent(variances.repeatability),
        "reproducibility_percent": to_percent(variances.reproducibility),
        "part_percent": to_percent(variances.part),
        **{
            f"{name}_sd": math.sqrt(getattr(variances, name))
            for name in ("grr", "repeatability", "reproducibility", "operator", "interaction", "part", "total")
        },
        "interaction_p_value": anova and anova.interaction_p_value,
        "min": value.limit and value.limit.min,
        "max": value.limit and value.limit.max,
        "tolerance": value.tolerance.width,
        "tolerance_percent": value.to_percent_of_tolerance(variances.grr),
        "reference": value.reference,
        **value.capability._asdict(),
    }
    return {
        "channel": value.channel,
        "name": value.name,
        "unit": value.unit,
        "grr_percent": round_for_output(value.grr_percent),
        "ndc": variances.ndc,
        "rating": value.rating,
        **{key: round_for_output(figure) for key, figure in figures.items()},
        "interaction_pooled": bool(anova and anova.pooled_lines),
        "has_grr": anova is not None,
        "has_reproducibility": design.kind == "crossed",
        **{f"has_{key}": figures[key] is not None for key in ("min", "max", "tolerance", "reference", "cg", "cgk")},
        "study": design.kind,
        "parts": len(design.parts),
        "operators": len(design.operators),
        "repeats": design.repeats,
        "model": plan.name,
        "model_sha256": plan.sha256,
        "remarks": value.list_remarks(design),
    }


def _blank_absent_figures(row: Row) -> Row:
    return row | {key: None for flag, keys in _KEYS_BY_FLAG.items() if not row[flag] for key in keys}


def _build_summary(study: GaugeStudy) -> tuple[list[str], list[list[Any]]]:
    """Return the headers and the rows of the summary table."""
    figures = _TYPE_1_HEADERS if study.design.kind == "type_1" else _GRR_HEADERS
    headers = {key: key for key in ("channel", "name", "mean", "unit")} | figures | {"rating": "rating"}
    if study.design.kind == "repeatability":
        del headers["repeatability_percent"], headers["reproducibility_percent"]
    rows = map(_blank_absent_figures, build_study_rows(study))
    return list(headers.values()), [[_round_cell(key, row[key]) for key in headers] for row in rows]


def _round_cell(key: str, cell: Any) -> Any:
    if not isinstance(cell, float):
        return cell
    return round(cell, 2) if key.endswith("_percent") or key in ("cg", "cgk") else round_for_output(cell, 5)


def _describe_tolerances(study: GaugeStudy) -> list[str]:
    names_by_remark = defaultdict(list)
    for value in study.values:
        names_by_remark[value.tolerance.remark].append(f"{value.channel} {value.name}")
    return [f"{', '.join(names)}: {remark}" for remark, names in names_by_remark.items() if remark]


def print_study(study: GaugeStudy, output_format: str) -> None:
    """Print `study` as `table`, `json` or `csv`. With the last two, the study's remarks go to standard error."""
    if output_format == "table":
        plan = study.readings.plan
        title = f"{study.design.title}, scored with {plan.name} ({plan.sha256[:12]})."
        print_table(*_build_summary(study), title=title)
        if remarks := [*study.remarks, *_describe_tolerances(study)]:
            print_lines(["", *remarks])
        return
    rows = build_study_rows(study)
    if output_format == "json":
        write_json(sys.stdout, rows)
    else:
        write_csv(sys.stdout, (flatten_row(_blank_absent_figures(row)) for row in rows), list(rows[0]))
    sys.stdout.flush()
    for remark in study.remarks:
        _log.info(remark)


@dataclass
class Chart:
    """An SVG chart, drawn without a plotting library. x runs from 0 to `slots`, and y from `low` to `high`."""

    title: str
    slots: int
    low: float
    high: float
    width_px: int
    height_px: int
    paths: list[tuple[str, str]] = field(default_factory=list)  # CSS classes and path data
    texts: list[tuple[str, float, float, str]] = field(default_factory=list)  # class, x, y and text
    legend: list[tuple[str, str]] = field(default_factory=list)  # class and text

    def __post_init__(self) -> None:
        self._left_px, self._right_px, self._top_px, self._bottom_px = 46, self.width_px - 34, 6, self.height_px - 18
        margin = 0.06 * (self.high - self.low or abs(self.high) or 1.0)
        self.low, self.high = self.low - margin * (self.low != 0), self.high + margin
        power = 10 ** math.floor(math.log10((self.high - self.low) / 5))
        step = next(power * factor for factor in (1, 2, 5, 10, 20) if (self.high - self.low) / (power * factor) <= 6)
        for tick in range(math.ceil(self.low / step), math.floor(self.high / step) + 1):
            y = tick * step
            self.add_line("grid", [0, self.slots], [y, y])
            self.texts.append(("end", self._left_px - 4, round(self._to_y_px(y) + 3, 1), f"{y:.7g}"))

    @classmethod
    def from_data(cls, title: str, slots: int, *series: Iterable[float], size_px: tuple[int, int] = (340, 122)) -> Self:
        """Create an empty chart whose y axis spans all numbers in `series`."""
        numbers = [float(number) for values in series for number in values]
        return cls(title, slots, min(numbers), max(numbers), *size_px)

    def add_line(self, style: str, xs: Iterable[float], ys: Iterable[float]) -> None:
        self.paths.append((style, "M" + " ".join(self._format_points(xs, ys))))

    def add_dots(self, style: str, xs: Iterable[float], ys: Iterable[float]) -> None:
        """Draw each dot as a zero-length line with round caps, which is much shorter in SVG than a circle."""
        if outline := "".join(f"M{point}h0" for point in self._format_points(xs, ys)):
            self.paths.append((f"dots {style}", outline))

    def add_trace(self, style: str, xs: Sequence[float] | np.ndarray, ys: np.ndarray) -> None:
        """Draw a line through the points, with a dot on each."""
        self.add_line(style, xs, ys)
        self.add_dots(style, xs, ys)

    def add_bar(self, style: str, left: float, right: float, height: float) -> None:
        self.add_line(f"bar {style}", [left, left, right, right], [0, height, height, 0])

    def add_levels(self, levels: Iterable[tuple[str, str, float]]) -> None:
        """Draw a horizontal line for each `(style, label, y)`, and separate the labels that would overlap."""
        label_px = math.inf
        for style, label, height in sorted(levels, key=lambda level: level[2]):
            self.add_line(style, [0, self.slots], [height] * 2)
            label_px = min(self._to_y_px(height) + 3, label_px - 9)
            self.texts.append(("start", self._right_px + 3, round(max(label_px, 8), 1), label))

    def label_x_axis(self, names: Sequence[str], max_labels: int = 13) -> None:
        """Distribute `names` evenly along the x axis, skipping or truncating those that do not fit."""
        stride = math.ceil(len(names) / max_labels)
        max_length = max(4, int((self._right_px - self._left_px) * stride / len(names) / _CHARACTER_WIDTH_PX))
        for index in range(stride - 1, len(names), stride):
            name = names[index] if len(names[index]) <= max_length else f"{names[index][: max_length - 1]}\u2026"
            x_px = round(self._to_x_px((index + 0.5) * self.slots / len(names)), 1)
            self.texts.append(("middle", x_px, self.height_px - 5, name))

    def _format_points(self, xs: Iterable[float], ys: Iterable[float]) -> list[str]:
        """Return each data point as `x,y` in pixels."""
        return [f"{self._to_x_px(float(x)):.1f},{self._to_y_px(float(y)):.1f}" for x, y in zip(xs, ys, strict=True)]

    def _to_x_px(self, x: float) -> float:
        return self._left_px + x / self.slots * (self._right_px - self._left_px)

    def _to_y_px(self, y: float) -> float:
        return self._bottom_px - (y - self.low) / (self.high - self.low) * (self._bottom_px - self._top_px)


def _build_charts(value: ValueStudy, operators: Sequence[str]) -> list[Chart]:
    """Return the standard charts of a gauge R&R study, or the run chart of a type 1 study."""
    if value.anova is None:
        return [_build_run_chart(value)]
    measured = value.measured
    range_limits, mean_limits = statistics.compute_control_limits(measured)
    cell_ranges, cell_means = np.ptp(measured, axis=2), measured.mean(axis=2)
    ranges = _build_control_chart("R chart by operator", cell_ranges, range_limits, operators)
    alarm_xs = [operator * len(measured) + part + 0.5 for part, operator in value.wide_ranges]
    ranges.add_dots("alarm", alarm_xs, [cell_ranges[cell] for cell in value.wide_ranges])
    means = _build_control_chart("X-bar chart by operator", cell_means, mean_limits, operators)
    by_part = _build_scatter_chart("By part number", measured, _list_numbers(len(measured)))
    charts = [_build_components_chart(value), by_part, ranges]
    if len(operators) == 1:
        return [*charts, means]
    by_operator = _build_scatter_chart("By operator", measured.swapaxes(0, 1), operators)
    return [*charts, by_operator, means, _build_interaction_chart(cell_means, operators)]


def _list_numbers(count: int) -> list[str]:
    return [str(number) for number in range(1, count + 1)]


def _build_components_chart(value: ValueStudy) -> Chart:
    variances = value.variances
    components = {"GRR": variances.grr, "Repeat": variances.repeatability}
    components |= {"Reprod": variances.reproducibility} if value.measured.shape[1] > 1 else {}
    components |= {"Part": variances.part}
    bars = {
        "%contribution": [100 * variance / variances.total for variance in components.values()],
        "%study variation": [variances.to_percent_of_total(variance) for variance in components.values()],
    }
    if value.tolerance.width:
        bars["%tolerance"] = [value.to_percent_of_tolerance(variance) or 0.0 for variance in components.values()]
    chart = Chart.from_data("Components of variation", len(components), [0, 100], *bars.values())
    width = 0.75 / len(bars)
    for index, (name, percents) in enumerate(bars.items()):
        chart.legend.append((f"bar b{index}", name))
        for slot, percent in enumerate(percents):
            chart.add_bar(f"b{index}", slot + 0.125 + index * width, slot + 0.125 + (index + 1) * width, percent)
    chart.label_x_axis(list(components))
    return chart


def _build_control_chart(title: str, cells: np.ndarray, limits: ControlLimits, operators: Sequence[str]) -> Chart:
    """Plot `cells[part, operator]` against `limits`, with one section per operator."""
    parts = len(cells)
    chart = Chart.from_data(title, cells.size, cells.flat, limits)
    chart.add_levels(zip(("limit", "centre", "limit"), ("LCL", "mean", "UCL"), limits, strict=True))
    for index, column in enumerate(cells.T):
        if index:
            chart.add_line("grid", [index * parts] * 2, [chart.low, chart.high])
        chart.add_trace(f"s{index % _STYLE_COUNT}", index * parts + np.arange(parts) + 0.5, column)
    chart.label_x_axis(operators)
    return chart


def _build_scatter_chart(title: str, measured: np.ndarray, names: Sequence[str]) -> Chart:
    """Plot every run against the first axis of `measured`, with a line through the means."""
    runs, xs = measured.reshape(len(names), -1), np.arange(len(names)) + 0.5
    chart = Chart.from_data(title, len(names), runs.flat)
    chart.add_dots("run", xs.repeat(runs.shape[1]), runs.flat)
    chart.add_trace("s0", xs, runs.mean(axis=1))
    chart.label_x_axis(names)
    return chart


def _build_interaction_chart(means: np.ndarray, operators: Sequence[str]) -> Chart:
    chart = Chart.from_data("Part x operator interaction", len(means), means.flat)
    for index, (operator, column) in enumerate(zip(operators, means.T, strict=True)):
        chart.add_trace(f"s{index % _STYLE_COUNT}", np.arange(len(means)) + 0.5, column)
        chart.legend.append((f"s{index % _STYLE_COUNT}", operator))
    chart.label_x_axis(_list_numbers(len(means)))
    return chart


def _build_run_chart(value: ValueStudy) -> Chart:
    repeats, levels = value.measured.ravel(), [("centre", "mean", value.mean)]
    middle = value.mean if value.reference is None else value.reference
    if value.reference is not None:
        levels.append(("reference", "ref.", middle))
    if value.tolerance.width:
        offsets = (-statistics.TOLERANCE_FRACTION / 2, statistics.TOLERANCE_FRACTION / 2)
        levels += [("limit", f"{offset:+g} T", middle + offset * value.tolerance.width) for offset in offsets]
    chart = Chart.from_data("Run chart", len(repeats), repeats, (level[2] for level in levels), size_px=(700, 150))
    chart.add_levels(levels)
    chart.add_trace("s0", np.arange(len(repeats)) + 0.5, repeats)
    chart.label_x_axis(_list_numbers(len(repeats)), max_labels=25)
    return chart


def write_study_page(path: Path, study: GaugeStudy) -> None:
    """Write `study` as a self-contained HTML page. Raises `OutputError` if `path` holds a file that is not ours."""
    check_page_path(path)  # another file may have taken the name during the scoring
    operators = [escape_unprintable(name) for name in study.design.operators]
    write_page(
        path,
        _TEMPLATE,
        study=study,
        design=study.design,
        plan=study.readings.plan,
        source=str(study.readings.source.path.absolute()),
        summary=_build_summary(study),
        build_charts=lambda value: _build_charts(value, operators),
        escape_text=escape_unprintable,
        written_utc=get_utc_timestamp(),
        version=version("mskacnn"),
        statistics=statistics,
        criteria={"acceptable": ACCEPTABLE_PERCENT, "marginal": MARGINAL_PERCENT, "min_ndc": MIN_NDC, "min_cg": MIN_CG},
    )
