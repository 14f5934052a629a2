"""A drift report as rows, sentences and HTML, for the `drift` command and the live page."""

from collections.abc import Callable, Iterable
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mskacnn.journal.records import LABEL_BY_PURPOSE, PRODUCTION
from mskacnn.quality.drift.charts import STRIDE_PARTS, ControlChart, DriftAlarm, DriftReport, to_db
from mskacnn.quality.drift.cusum import ALARM_SUM, BASELINE_SIZES, MAX_SUM
from mskacnn.quality.drift.history import AttemptStamp
from mskacnn.reports.pages import get_template_environment, write_page
from mskacnn.reports.result_files import check_page_path
from mskacnn.reports.rows import Row, round_for_output

COLUMNS = (
    *("station", "model", "point", "name", "unit", "state", "alarm", "direction", "baseline", "level", "change_db"),
    *("since_utc", "since_serial", "since_part_id", "baseline_utc", "baseline_parts", "latest_utc", "purpose"),
    *("has_min", "min", "has_max", "max", "has_capability", "cpk", "ppk", "capability_parts"),
)
_TEMPLATES = Path(__file__).with_name("templates")
_LEFT, _RIGHT, _TOP, _BOTTOM, _SUM_TOP, _SUM_BOTTOM = 54, 354, 8, 100, 108, 134  # in an SVG of 360 by 138
_MAX_THINNED_DOTS = 80
_CLIPPED_OUTLIERS = 2  # at each end of the y axis; they are drawn at the edge so that they do not flatten the rest


def build_chart_row(chart: ControlChart, purpose: str) -> Row:
    """Return the output row of `chart`, with the keys in `COLUMNS`. An absent number is 0, with a false `has_` flag."""
    low, high = (chart.limit.min, chart.limit.max) if chart.limit else (None, None)
    cpk, ppk, capability_parts = chart.capability or (0.0, 0.0, 0)
    cells = (
        *(chart.station, chart.model, chart.point, chart.name, chart.unit),
        *(chart.state, chart.since is not None, chart.direction),
        *(round_for_output(chart.to_unit(level_db)) for level_db in (chart.baseline_db, chart.level_db)),
        round(chart.change_db, 3) + 0.0,
        *(chart.since or AttemptStamp("", "", "")),
        *(chart.first.started_utc, chart.cusum.baseline_parts, chart.last.started_utc, purpose),
        *(low is not None, round_for_output(low, digits=15), high is not None, round_for_output(high, digits=15)),
        *(chart.capability is not None, round(cpk, 3), round(ppk, 3), capability_parts),
    )
    return dict(zip(COLUMNS, cells, strict=True))


def _format_quantity(value: float, unit: str = "") -> str:
    """Format `value` with three significant digits (as an integer from 100 up), followed by `unit`."""
    return f"{value:{'.3g' if abs(value) < 100 else '.0f'}} {unit}".rstrip()


def _describe_change(chart: ControlChart) -> str:
    """Return a phrase such as `fell by 3.1 dB, from 0.1 g to 0.07 g`."""
    before, now = chart.to_unit(chart.baseline_db), chart.to_unit(chart.level_db)
    change = _get_verb(chart)
    if before and now:
        is_speed = chart.name == "speed_rpm"
        change += f" by {abs(now / before - 1):.1%}," if is_speed else f" by {abs(chart.change_db):.1f} dB,"
    return f"{change} from {_format_quantity(before, chart.unit)} to {_format_quantity(now, chart.unit)}"


def _get_verb(chart: ControlChart) -> str:
    return "rose" if chart.cusum.direction > 0 else "fell"


def _describe_point(chart: ControlChart) -> str:
    return f"Station {chart.station}, model {chart.model}, point {chart.point}"


def _describe_other_values(alarm: DriftAlarm) -> str:
    by_verb = {verb: [chart.name for chart in alarm.others if _get_verb(chart) == verb] for verb in ("fell", "rose")}
    return " ".join(f"These {verb} with it: {', '.join(names)}." for verb, names in by_verb.items() if names)


def describe_alarm(alarm: DriftAlarm) -> str:
    """Return a sentence that says which value moved, how far, and since which part."""
    lead, since = alarm.lead, alarm.since
    part = f"serial {since.serial}" if since.serial else f"attempt {since.part_id}"
    summary = f"{_describe_point(lead)}: {lead.name} {_describe_change(lead)}, since {since.started_utc} ({part})."
    return f"{summary} {_describe_other_values(alarm)}".rstrip()


def format_warnings(report: DriftReport) -> list[str]:
    """Return the alarm count and the caveats that apply, such as charts that cannot raise an alarm yet."""
    alarm_count, learning_count = len(report.alarms), sum(chart.state == "learning" for chart in report.charts)
    is_monitoring = learning_count < len(report.charts)
    starts = sorted(report.starts_utc.values())
    conditions = {
        "No part counts yet. Failed and doubted attempts, and master checks, are left out.": not report.charts,
        "No alarm is open.": is_monitoring and not alarm_count,
        f"{alarm_count:,} {'alarm is' if alarm_count == 1 else 'alarms are'} open.": alarm_count,
        f"Still learning: {learning_count:,} of {len(report.charts):,} charts. "
        f"A chart needs more than {BASELINE_SIZES[0]} parts before it can raise an alarm.": learning_count,
        f"These are {LABEL_BY_PURPOSE[report.purpose]}, not production.": report.purpose != PRODUCTION,
        f"The newest accepted level counts from {starts[-1] if starts else ''}.": starts,
    }
    return [message for message, applies in conditions.items() if applies]


class _ChartGeometry(NamedTuple):
    """The shapes of one control chart, in SVG coordinates."""

    baseline_right: int
    baseline_y: int
    level_y: int
    onset_x: int
    thinned: list[tuple[int, int]]  # the left and right x of each range in which only some parts are drawn
    dots: str
    moved_dots: str
    sums: str
    labels: list[tuple[int, str]]
    limits: list[tuple[int, str]]


def _compute_geometry(chart: ControlChart) -> _ChartGeometry:
    shown, thinned_ranges = _select_shown_parts(chart)
    levels_db, cusum = chart.levels_db[shown], chart.cusum
    ordered = np.sort(levels_db)
    outliers = _CLIPPED_OUTLIERS if len(ordered) > 10 * _CLIPPED_OUTLIERS else 0
    low_db, high_db = min(ordered[outliers], chart.level_db), max(ordered[-1 - outliers], chart.level_db)
    span_db = max(high_db - low_db, 0.05)
    bounds = {"min": chart.limit.min, "max": chart.limit.max} if chart.limit else {}
    bounds_db = {side: float(to_db(np.array(bound), chart.unit)) for side, bound in bounds.items() if bound is not None}
    visible_db = {side: bound for side, bound in bounds_db.items() if low_db - span_db < bound < high_db + span_db}
    low_db = min([low_db, *visible_db.values()]) - span_db / 8
    high_db = max([high_db, *visible_db.values()]) + span_db / 8

    def to_y(level_db: Any) -> Any:
        return np.interp(level_db, (low_db, high_db), (_BOTTOM, _TOP)).round().astype(int).tolist()

    def to_x(index: Any) -> Any:
        return np.interp(index, shown, np.linspace(_LEFT + 2, _RIGHT - 2, len(shown))).round().astype(int).tolist()

    xs, baseline_y = to_x(shown), to_y(chart.baseline_db)
    dots = [f"M{x} {y}h0" for x, y in zip(xs, to_y(levels_db), strict=True)]
    onset = int(shown.searchsorted(cusum.onset)) if chart.since else len(dots)
    sum_ys = np.interp(cusum.sums[shown], (0, MAX_SUM), (_SUM_BOTTOM, _SUM_TOP)).round().astype(int).tolist()
    edges = [(y, level_db) for y, level_db in ((_TOP, high_db), (_BOTTOM, low_db)) if abs(y - baseline_y) > 11]
    return _ChartGeometry(
        baseline_right=to_x(cusum.baseline_parts - 1) + 2,
        baseline_y=baseline_y,
        level_y=to_y(chart.level_db),
        onset_x=to_x(cusum.onset),
        thinned=[(to_x(first), to_x(last)) for first, last in thinned_ranges],
        dots="".join(dots[:onset]),
        moved_dots="".join(dots[onset:]),
        sums=" ".join(f"{x},{y}" for x, y in zip(xs, sum_ys, strict=True)),
        labels=[(y, _format_quantity(chart.to_unit(db))) for y, db in [*edges, (baseline_y, chart.baseline_db)]],
        limits=[(to_y(bound), side) for side, bound in visible_db.items()],
    )


def _select_shown_parts(chart: ControlChart) -> tuple[np.ndarray, list[tuple[int, int]]]:
    """Return the indexes to draw, and the first and last index of each range that was read with a stride."""
    is_thinned = np.diff(chart.positions, prepend=chart.positions[0]) > STRIDE_PARTS // 2
    edges = np.flatnonzero(np.diff(is_thinned, append=False)).reshape(-1, 2)
    thinned = np.flatnonzero(is_thinned)
    shown = np.union1d(np.flatnonzero(~is_thinned), thinned[:: len(thinned) // _MAX_THINNED_DOTS + 1])
    return shown, [(first, last + 1) for first, last in edges.tolist()]


def _load_macros() -> Any:
    frame = {"left": _LEFT, "right": _RIGHT, "top": _TOP, "bottom": _BOTTOM, "sum_bottom": _SUM_BOTTOM}
    frame["alarm_y"] = round(_SUM_BOTTOM + (_SUM_TOP - _SUM_BOTTOM) * ALARM_SUM / MAX_SUM)
    variables = {"frame": frame, "stride_parts": STRIDE_PARTS, "format_quantity": _format_quantity}
    variables |= {"describe_point": _describe_point, "describe_change": _describe_change}
    variables |= {"describe_other_values": _describe_other_values}
    return get_template_environment(_TEMPLATES).get_template("charts.html").make_module(variables)


def render_style() -> str:
    return _load_macros().render_style()


def render_alarms(alarms: Iterable[DriftAlarm], *, with_links: bool = False) -> str:
    """Return one HTML paragraph per alarm. `with_links` adds links to the views of the live page."""
    return _load_macros().render_alarms(list(alarms), with_links)


def render_charts(report: DriftReport, pause: Callable[[], None] = lambda: None) -> str:
    """Return the HTML of all charts, grouped by point. `pause` is called before each chart."""

    def compute_geometry(chart: ControlChart) -> _ChartGeometry:
        pause()
        return _compute_geometry(chart)

    points = [list(charts) for _, charts in groupby(report.charts, attrgetter("station", "model", "point"))]
    return _load_macros().render_charts(points, compute_geometry)


def write_drift_page(path: Path, report: DriftReport, journal_name: str) -> None:
    """Write `report` as a self-contained HTML page. Raises `OutputError` if `path` holds a file that is not ours."""
    html = {"style": render_style(), "alarms": render_alarms(report.alarms), "charts": render_charts(report)}
    check_page_path(path)
    write_page(path, _TEMPLATES / "page.html", journal_name=journal_name, warnings=format_warnings(report), **html)
