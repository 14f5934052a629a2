"""The one learner of limits, behind `commission`, `train`, `adapt` and `relearn`.

Every limit starts at a wide prior margin, which suits a few good parts. As distinct parts are added, it moves to where
the parts that were left out of the fit meet the target rate of false rejects, for all values and points together.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import NormalDist, median
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from mskacnn.analysis.lines import Lines, WindowEvidence
from mskacnn.analysis.values import Measurement, grid
from mskacnn.analysis.values.bands import VELOCITY_BANDS_HZ
from mskacnn.analysis.values.measurement import FLAT_SHARE, SAME_RATE, SAME_SPEED_RATIO
from mskacnn.decision.faults import collect_fault_numbers, get_covered_faults
from mskacnn.decision.values import DEFINITIONS, Group
from mskacnn.decision.window_limits import WindowMeasures, fit_window_reference
from mskacnn.errors import UsageError
from mskacnn.frozen import CountingRule, ModelMetadata
from mskacnn.frozen.references import (
    Baseline,
    LineReference,
    ReferenceShape,
    ReferenceSpectrum,
    SpeedGroup,
    ValueReference,
)

FALSE_REJECT_PERCENT = 1.0
FALSE_REJECT_PERCENT_RANGE = (0.01, 20.0)
MIN_CALIBRATION_PARTS = 10  # distinct ones; with fewer, only the prior margins decide, and no spectral distance
_EVEN_WEIGHT_PARTS = 30  # the number of distinct parts at which the prior and the data count equally
_FOLD_COUNT = 10
_DISTANCE_BUDGET = 0.75  # of the target, plus what the other values leave; it is the most sensitive value
_TAIL_FRACTION, _JOINT_TAIL_FRACTION = 0.25, 0.4  # of the parts, to which the upper tail of one value or all is fitted
_MIN_TAIL_SLOPE = 0.1
_SHAPE_FLOOR_DB = 1.0  # the scatter of each band that is always assumed, as after mounting the sensor again
_SHAPE_PRIOR_DEVIATIONS, _MIN_DISTANCE_SPREAD_DB = 4.5, 0.8
_NORMAL = NormalDist()


class _Margin(NamedTuple):
    """The prior margin of a value above the typical good part. Data can narrow it to half of `min_db`."""

    min_db: float
    max_db: float
    past_extreme_db: float = 3.0


# The narrower the band, the more good parts differ in it. And a part has hundreds of cells in which to be unusual.
_SPECTRUM_MARGINS = {"tone_over_good_db": _Margin(12.0, 18.0, 12.0), "band_over_good_db": _Margin(9.0, 15.0, 9.0)}
_MARGINS = {
    "rms": _Margin(6.0, 12.0),
    "loudest_rms": _Margin(6.0, 12.0),
    "peak": _Margin(14.0, 20.0),  # a stray knock on the rig is no fault of the part
    "kurtosis": _Margin(9.0, 15.0),
    "burst_db": _Margin(6.0, 8.0),
    **dict.fromkeys(VELOCITY_BANDS_HZ, _Margin(6.0, 9.0)),  # five times a quiet part's level stays outside
}
_STANDARD_DEVIATIONS = 4.0
_OUTLIER_DB = 6.0  # past the widest margin, a good part is a mishap and teaches nothing
_EXTREME_FRACTION = 0.01  # left out of the highest level, which would otherwise grow with the number of parts

_MIN_SCORE_LIMIT = 6.5  # noise alone seldom reaches it, in any band and at any slip
_MIN_SCORE_SPREAD = 0.25  # of the typical score: where good parts have lines, they differ widely in them
_UNSUPPORTED_FACTOR = 1.25  # widens the limits of evidence that machines mimic: tonal lines, any impacts, the network
_LOG_ODDS_MARGIN = 2.0  # the network trained on these parts, and will rate new ones worse
_MIN_LOG_ODDS_LIMIT = -2.0  # odds of 1 to 7 are no evidence of a fault, however much lower they were in training
_FALSE_WINDOW_RATE = 0.005


class GoodRecording(NamedTuple):
    """One point of one recording of a good part, in a few kilobytes."""

    windows: WindowMeasures
    lines: Lines
    measurement: Measurement
    network: WindowEvidence | None = None


class GoodPart(NamedTuple):
    """One test of a good part. Tests with one `serial` count as one part."""

    serial: str
    recordings: dict[str, GoodRecording]  # by point


@dataclass
class _Column:
    """One value of one point, in dB or on its own linear scale."""

    name: str
    numbers: np.ndarray  # for each test, as measured against the other parts; NaN where it was not measured
    typical: float
    prior_width: float
    min_width: float
    width: float = math.nan  # from the typical value to the limit

    @property
    def baseline(self) -> Baseline:
        bounds = np.array([self.typical, self.typical + self.width])
        bounds = 10 ** (bounds / 20) if DEFINITIONS[self.name].is_logarithmic else bounds
        return Baseline(*(float(f"{bound:.4g}") for bound in bounds))


def check_false_reject_percent(percent: float) -> None:
    low, high = FALSE_REJECT_PERCENT_RANGE
    if not low <= percent <= high:
        raise UsageError(f"`false_reject_percent` is {percent:g}. Give a percentage from {low:g} to {high:g}.")


def learn_limits(
    models: Mapping[str, ModelMetadata],
    parts: Sequence[GoodPart],
    *,
    simulated: bool,
    false_reject_percent: float = FALSE_REJECT_PERCENT,
) -> dict[str, ModelMetadata]:
    """Return the metadata of `models`, by point, with all limits learned from `parts`, or with none if it has no part.

    `false_reject_percent` is the target for a whole part. `simulated` marks the reference as such. Raise `UsageError`
    for a target outside `FALSE_REJECT_PERCENT_RANGE`.
    """
    check_false_reject_percent(false_reject_percent)
    serials = np.unique([part.serial for part in parts], return_inverse=True)[1]
    folds, rate = serials % _FOLD_COUNT, false_reject_percent / 100
    line_columns, groups = {}, {}
    for point, metadata in models.items():
        recordings = {row: part.recordings[point] for row, part in enumerate(parts) if point in part.recordings}
        if recordings and metadata.good_index is not None:
            line_columns[point] = _build_fault_columns(metadata, recordings, serials)
            measurements = {row: recording.measurement for row, recording in recordings.items()}
            groups[point] = [_fit_group(metadata, group, serials, folds) for group in _group_by_speed(measurements)]
    columns = [column for point in groups for column in line_columns[point]]
    columns += [column for point in groups for _, group_columns in groups[point] for column in group_columns]
    _calibrate_widths(columns, serials, folds, rate)

    learned = {}
    for point, metadata in models.items():
        metadata = replace(metadata, first_limits=None, reference=None, line_reference=None, value_reference=None)
        if point in groups:
            own_parts = [part for part in parts if point in part.recordings]
            tests, part_count = [part.recordings[point] for part in own_parts], len({p.serial for p in own_parts})
            windows = [test.windows for test in tests]
            speed_groups = (_apply_limits(group, own_columns) for group, own_columns in groups[point])
            metadata = replace(
                metadata,
                reference=fit_window_reference(windows, metadata, part_count=part_count, simulated=simulated),
                line_reference=_build_line_reference([test.lines for test in tests], line_columns[point]),
                value_reference=ValueReference(
                    groups=tuple(speed_groups), part_count=part_count, false_reject_percent=false_reject_percent
                ),
            )
        learned[point] = metadata
    return learned


def _apply_limits(group: SpeedGroup, columns: Sequence[_Column]) -> SpeedGroup:
    """Return `group` with the limits of `columns`. A band above its range may still be only as loud as a good part."""
    limits = {column.name: column.baseline for column in columns}
    if spectrum := group.spectrum:
        widening_db = limits["band_over_good_db"].limit - _SPECTRUM_MARGINS["band_over_good_db"].min_db
        spectrum = replace(spectrum, beyond_db=round(spectrum.beyond_db - widening_db, 1))
    return replace(group, limits=limits, spectrum=spectrum)


def _calibrate_widths(columns: list[_Column], serials: np.ndarray, folds: np.ndarray, rate: float) -> None:
    """Set each column's `width`, so that a fraction `rate` of new parts exceeds any of them."""
    # Priors suit a target of 1% that is shared by about 20 values.
    prior_factor = _NORMAL.inv_cdf(rate / 20) / _NORMAL.inv_cdf(FALSE_REJECT_PERCENT / 100 / 20)
    part_counts = {id(column): len(set(serials[np.isfinite(column.numbers)])) for column in columns}
    for column in columns:
        column.width = column.prior_width = column.prior_width * prior_factor
    budget = rate * (1 - _DISTANCE_BUDGET)
    # The distances are calibrated apart, or the heavy tails of the other values would blunt them.
    for is_distance in (False, True):
        selected = [column for column in columns if (column.name == "spectral_distance") == is_distance]
        selected = [column for column in selected if part_counts[id(column)] >= MIN_CALIBRATION_PARTS]
        is_rejected = np.zeros(len(serials), bool)
        threshold = _find_joint_threshold(selected, folds, budget) if selected else 0.0
        for column in selected:
            origin, slope = _fit_tail(column.numbers, _TAIL_FRACTION)
            width = max(origin + threshold * slope - column.typical, column.min_width)
            prior_weight = 1 / (1 + (part_counts[id(column)] / _EVEN_WEIGHT_PARTS) ** 3)
            column.width = column.prior_width**prior_weight * width ** (1 - prior_weight)
            is_rejected |= column.numbers > column.typical + column.width
        budget = rate - min(float(is_rejected.mean()) if len(serials) else 0.0, budget)


def _find_joint_threshold(columns: list[_Column], folds: np.ndarray, rate: float) -> float:
    """Return the z-score that a fraction `rate` of parts exceeds in any of `columns`, each scaled without its fold."""
    max_scores = np.full(len(folds), np.nan)
    for column in columns:
        for fold in np.unique(folds):
            origin, slope = _fit_tail(column.numbers[folds != fold], _TAIL_FRACTION)
            rows = folds == fold
            max_scores[rows] = np.fmax(max_scores[rows], (column.numbers[rows] - origin) / slope)
    origin, slope = _fit_tail(max_scores, _JOINT_TAIL_FRACTION)
    return origin + slope * _NORMAL.inv_cdf(1 - rate)


def _fit_tail(numbers: np.ndarray, fraction: float) -> tuple[float, float]:
    """Return the origin and slope of the line that the highest `fraction` of `numbers` forms in a normal Q-Q plot."""
    from scipy.special import ndtri

    numbers = np.sort(numbers[np.isfinite(numbers)])
    if len(numbers) < 3:
        return math.nan, math.nan
    ranks = np.arange(len(numbers))[-max(int(fraction * len(numbers)), 3) :]
    quantiles = ndtri((ranks + 0.625) / (len(numbers) + 0.25))  # Blom's plotting positions
    centred = quantiles - quantiles.mean()
    slope = max(float(centred @ numbers[ranks] / (centred @ centred)), _MIN_TAIL_SLOPE)
    return float(numbers[ranks].mean() - slope * quantiles.mean()), slope


def _collect_columns(numbers: Mapping[int, Mapping[str, float]], row_count: int) -> dict[str, np.ndarray]:
    """Return the values that all of the rows in `numbers` have, each as an array of `row_count` with NaN elsewhere."""
    columns = {}
    for name, definition in DEFINITIONS.items():
        if all(name in row for row in numbers.values()):
            column = np.full(row_count, np.nan)
            column[list(numbers)] = [row[name] for row in numbers.values()]
            columns[name] = grid.decibels(column**2) if definition.is_logarithmic else column
    return columns


def _build_fault_columns(
    metadata: ModelMetadata, recordings: Mapping[int, GoodRecording], serials: np.ndarray
) -> list[_Column]:
    """Return the columns of the fault lines and the network. Data can widen their limits, but never narrow them."""
    faults, part_count = get_covered_faults(metadata), len(set(serials[list(recordings)]))
    numbers = {row: collect_fault_numbers(test.lines, test.network, faults) for row, test in recordings.items()}
    columns = []
    for name, column in _collect_columns(numbers, len(serials)).items():
        seen, group = column[np.isfinite(column)], DEFINITIONS[name].group
        if name == "network_log_odds":
            typical, limit = _compute_log_odds_prior(seen, part_count)
        elif name == "network_burst_log_odds":
            # Single windows scatter far more than their mean, so the margin doubles until a window is plainly a fault.
            typical, high = np.quantile(seen, [0.5, 0.8]).tolist()
            limit = float(np.clip(_LOG_ODDS_MARGIN, high + _LOG_ODDS_MARGIN, high + 2 * _LOG_ODDS_MARGIN))
        elif group in (Group.LINE, Group.TONAL_LINE) or name == "periodic_impact_score":
            typical, limit = _compute_score_prior(seen, part_count)
        else:
            continue
        is_supported = group == Group.LINE or name == "network_burst_log_odds"
        width = (limit - typical) * (1 if is_supported else _UNSUPPORTED_FACTOR)
        columns.append(_Column(name, column, typical, width, width))
    return columns


def _compute_score_prior(scores: np.ndarray, part_count: int) -> tuple[float, float]:
    """Return the typical line score and its limit. A score counts as at most twice the median, in case it is bad."""
    scores = np.minimum(scores, max(2 * float(np.median(scores)), _MIN_SCORE_LIMIT))
    typical = float(scores.mean())
    spread = max(float(scores.std(ddof=1)) if len(scores) > 1 else 0.0, _MIN_SCORE_SPREAD * typical)
    uncertainty = math.sqrt(1 + 1 / part_count + min(4 / part_count**2, 1.5))  # of the mean and the spread
    return typical, max(typical + 3 * spread * uncertainty, _MIN_SCORE_LIMIT)


def _compute_log_odds_prior(log_odds: np.ndarray, part_count: int) -> tuple[float, float]:
    """Return the typical mean log-odds and their limit, from quantiles, which one rattling good part cannot move."""
    typical, high = np.quantile(log_odds, [0.5, 0.8]).tolist()
    return typical, max(typical + _LOG_ODDS_MARGIN * math.sqrt(1 + 1 / part_count), high + _LOG_ODDS_MARGIN * 2 / 3)


def _build_line_reference(spans: Sequence[Lines], columns: Sequence[_Column]) -> LineReference:
    searched = [lines for lines in spans if lines.duration_s]
    faults = sorted({fault for lines in searched for fault in lines.faults})
    return LineReference(
        span_s=round(median([lines.duration_s for lines in searched] or [0.0]), 3),
        has_measurable_speed=sum(lines.speed_rpm is not None for lines in searched) > len(spans) / 2,
        levels_db={f: round(median(s.faults[f].level_db for s in searched if f in s.faults), 1) for f in faults},
        limits={column.name: column.baseline for column in columns},
    )


def calibrate_window_threshold(tests: Sequence[WindowEvidence]) -> tuple[float, CountingRule]:
    """Return what to add to the good class's last bias, and the counting rule, for the windows of good `tests`.

    After that, under one good window in 200 is a fault, so the rule can be tightened as far as lets one such window
    through. In a test that is too short for that, one window decides, and the threshold is set higher.
    """
    if not (tests := [test for test in tests if test.windows]):
        return 0.0, CountingRule()
    limit = _compute_log_odds_prior(np.array([test.mean_odds for test in tests]), len(tests))[1]
    log_odds = np.concatenate([test.odds for test in tests if test.mean_odds <= limit])
    window_fraction, default = 1 / median(test.windows for test in tests), CountingRule().max_fraction
    bias = float(np.quantile(log_odds, 1 - _FALSE_WINDOW_RATE)) + (1.0 if window_fraction > default else 0.5)
    return round(max(bias, 0.0), 2), CountingRule(max_fraction=round(min(max(1.5 * window_fraction, 0.08), default), 3))


def shift_log_odds_limits(lines: LineReference, bias: float) -> LineReference:
    """Return `lines` for a network whose good class has gained `bias` since their limits were learned."""
    limits = {name: item.shift(-bias) if name.endswith("log_odds") else item for name, item in lines.limits.items()}
    if (mean := limits.get("network_log_odds")) and mean.limit < _MIN_LOG_ODDS_LIMIT:
        limits["network_log_odds"] = Baseline(mean.typical, _MIN_LOG_ODDS_LIMIT)
    return replace(lines, limits=limits)


def _group_by_speed(measurements: Mapping[int, Measurement]) -> list[dict[int, Measurement]]:
    """Split `measurements`, by row, into groups that ran at about one speed, the slowest first."""
    default_rpm = median([measurement.rpm for measurement in measurements.values() if measurement.rpm] or [1.0])
    groups: list[dict[int, Measurement]] = []
    first_rpm = 0.0
    for rpm, row in sorted((measurement.rpm or default_rpm, row) for row, measurement in measurements.items()):
        if rpm > SAME_SPEED_RATIO**2 * first_rpm:
            first_rpm = rpm
            groups.append({})
        groups[-1][row] = measurements[row]
    return groups


def _fit_group(
    metadata: ModelMetadata, measurements: Mapping[int, Measurement], serials: np.ndarray, folds: np.ndarray
) -> tuple[SpeedGroup, list[_Column]]:
    """Return the spectra of the `measurements` of one speed, still without limits, and the columns of their values."""
    part_count = len(set(serials[list(measurements)]))
    is_calibrated = part_count >= MIN_CALIBRATION_PARTS
    speeds = [measurement.rpm for measurement in measurements.values() if measurement.rpm]
    rpm = float(f"{math.sqrt(min(speeds) * max(speeds)):.4g}") if speeds else None
    fitter = _SpectrumFitter(list(measurements.values()), metadata.sample_rate_hz, part_count)

    def fit_spectra(is_used: np.ndarray) -> SpeedGroup:
        shape = fitter.fit_shape(is_used) if is_calibrated else None
        return SpeedGroup(rpm=rpm, limits={}, spectrum=fitter.fit_envelope(is_used), shape=shape)

    own_folds = folds[list(measurements)]
    group = fit_spectra(own_folds >= 0)
    # A part always lies within the spectra that were fitted to it, so it is compared with those of the other folds.
    is_split = is_calibrated and len(set(own_folds)) > 1
    references = {fold: ValueReference(groups=(fit_spectra(own_folds != fold),)) for fold in set(own_folds) if is_split}
    numbers = {
        row: measurement.compare_with_reference(references.get(folds[row])).values | measurement.wide_velocities_um_s
        for row, measurement in measurements.items()
    }
    measured, columns = _collect_columns(numbers, len(serials)), []
    for name, margin in _MARGINS.items():
        if name in measured:
            seen = measured[name][list(measurements)]
            typical = float(np.median(seen))
            width = max(float(_compute_prior_limit_db(seen, margin, part_count)) - typical, margin.min_db)
            columns.append(_Column(name, measured[name], typical, width, margin.min_db / 2))
    for name, margin in _SPECTRUM_MARGINS.items() if group.spectrum else ():
        column = measured.get(name, np.full(len(serials), np.nan))
        columns.append(_Column(name, column, 0.0, margin.min_db, margin.min_db / 2))
    if "spectral_distance" in measured:
        seen = measured["spectral_distance"][list(measurements)]
        typical = float(np.median(seen))
        spread_db = max(1.4826 * float(np.median(np.abs(seen - typical))), _MIN_DISTANCE_SPREAD_DB)
        width = _SHAPE_PRIOR_DEVIATIONS * (1 + 2 / part_count) * spread_db
        columns.append(_Column("spectral_distance", measured["spectral_distance"], typical, width, 1.0))
    return group, columns


class _SpectrumFitter:
    """Fits the reference spectra to any subset of `measurements`, whose rates and durations may differ."""

    def __init__(self, measurements: Sequence[Measurement], model_rate_hz: float, part_count: int) -> None:
        self._part_count, rates_hz = part_count, [measurement.sample_rate_hz for measurement in measurements]
        self._rate_hz, self._typical_rms = max(rates_hz), median(item.values["rms"] for item in measurements)
        if not self._typical_rms:
            raise UsageError("Limits cannot be learned from good parts that do not vibrate. Check the recordings.")
        powers = np.zeros((len(measurements), max(len(measurement.cell_powers) for measurement in measurements)))
        is_known = np.zeros(powers.shape, bool)
        for row, measurement in enumerate(measurements):
            powers[row, : len(measurement.cell_powers)] = measurement.cell_powers
            is_slower = SAME_RATE * rates_hz[row] < self._rate_hz
            is_known[row, measurement.first_cell : grid.cell_at(FLAT_SHARE * rates_hz[row]) if is_slower else None] = (
                True
            )
        self._is_known, self._levels_db = is_known, []
        for cell_count in (grid.TONE_CELLS, grid.BAND_CELLS):
            nearby = grid.highest_nearby(grid.summed(powers, cell_count), 1 / SAME_SPEED_RATIO, SAME_SPEED_RATIO)
            self._levels_db.append(np.where(is_known, grid.decibels(nearby), np.nan))
        stop_cell = int(grid.cell_at(FLAT_SHARE * min(model_rate_hz, *rates_hz)))
        band_count = max((stop_cell - max(item.first_cell for item in measurements)) // grid.SHAPE_CELLS, 0)
        self._span_s = round(min(item.span_s for item in measurements), 3)
        self._shape_cell = stop_cell - band_count * grid.SHAPE_CELLS
        self._shapes_db = grid.compute_shape_db(powers, self._shape_cell, band_count) if band_count > 2 else None

    def fit_envelope(self, is_used: np.ndarray) -> ReferenceSpectrum | None:
        """Return each cell's prior limit less the smallest margin, so that one limit in dB serves all cells."""
        first_cell = int(np.flatnonzero(~self._is_known[is_used].any(axis=0)).max(initial=-1)) + 1
        if first_cell == self._is_known.shape[1]:
            return None
        tone_db, band_db = (
            np.round(_compute_prior_limit_db(levels[is_used, first_cell:], margin, self._part_count) - margin.min_db, 1)
            for levels, margin in zip(self._levels_db, _SPECTRUM_MARGINS.values(), strict=True)
        )
        return ReferenceSpectrum(
            sample_rate_hz=self._rate_hz,
            first_cell=first_cell,
            tone_db=tuple(tone_db.tolist()),
            band_db=tuple(band_db.tolist()),
            # No band above the good parts' range may be as loud as a whole good part.
            beyond_db=round(20 * math.log10(self._typical_rms) - _SPECTRUM_MARGINS["band_over_good_db"].min_db, 1),
        )

    def fit_shape(self, is_used: np.ndarray) -> ReferenceShape | None:
        """Return the mean and the inverse covariance of the band levels, shrunk as in Ledoit and Wolf (2004)."""
        if self._shapes_db is None:
            return None
        mean_db = self._shapes_db[is_used].mean(axis=0)
        deviations = self._shapes_db[is_used] - mean_db
        count, identity = len(deviations), np.eye(len(mean_db))
        covariance = deviations.T @ deviations / count
        target = np.trace(covariance) / len(mean_db) * identity
        sampling_error = (((deviations**2).sum(axis=1) ** 2).mean() - (covariance**2).sum()) / count
        shrinkage = np.clip(sampling_error / (((covariance - target) ** 2).sum() + 1e-12), 0, 1)
        precision = np.linalg.inv((1 - shrinkage) * covariance + shrinkage * target + _SHAPE_FLOOR_DB**2 * identity)
        return ReferenceShape(
            first_cell=self._shape_cell,
            span_s=self._span_s,
            mean_db=tuple(np.round(mean_db, 2).tolist()),
            precision=tuple(map(tuple, np.round(precision, 7).tolist())),
        )


def _compute_prior_limit_db(levels_db: np.ndarray, margin: _Margin, part_count: int) -> np.ndarray:
    """Return the prior limit along the first axis of `levels_db`, which counts tests. NaN stands for not measured."""
    levels_db = np.sort(levels_db, axis=0)
    median_db = _get_order_statistic(levels_db, 0.5)
    levels_db = np.where(levels_db <= median_db + margin.max_db + _OUTLIER_DB, levels_db, np.nan)
    bounded_db = np.maximum(levels_db, median_db - margin.max_db)  # nor may a far too quiet part widen the margin
    count = np.isfinite(levels_db).sum(axis=0)
    mean_db = np.nansum(bounded_db, axis=0) / count
    spread_db = np.sqrt(np.nansum((bounded_db - mean_db) ** 2, axis=0) / np.maximum(count - 1, 1))
    margin_db = np.maximum(_STANDARD_DEVIATIONS * spread_db, margin.min_db) * (1 + 1 / np.minimum(count, part_count))
    extreme_db = _get_order_statistic(levels_db, _EXTREME_FRACTION)
    return np.maximum(mean_db + np.minimum(margin_db, margin.max_db), extreme_db + margin.past_extreme_db)


def _get_order_statistic(sorted_db: np.ndarray, fraction_above: float) -> np.ndarray:
    count = np.isfinite(sorted_db).sum(axis=0, keepdims=True)
    return np.take_along_axis(sorted_db, count - 1 - (fraction_above * count).astype(int), axis=0)[0]
