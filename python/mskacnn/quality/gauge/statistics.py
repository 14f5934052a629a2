"""The statistics of gauge studies: random-effects ANOVA, type 1 capability, and X-bar and R control limits."""

import math
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
from scipy.special import fdtrc, ndtr, stdtr

POOLING_P_VALUE = 0.05  # at or above this, the interaction is pooled with repeatability
SPREAD_SDS = 6  # the study variation, in standard deviations
TOLERANCE_FRACTION = 0.2  # of the tolerance, which the study variation equals at a Cg of 1
PART, OPERATOR, INTERACTION, REPEATABILITY = "Part", "Operator", "Part x operator", "Repeatability"
_CATEGORIES_PER_RATIO = 1.41  # the square root of 2, rounded as in the AIAG manual


class AnovaLine(NamedTuple):
    """One row of an ANOVA table."""

    source: str
    degrees_of_freedom: int
    sum_of_squares: float
    f_ratio: float | None = None
    p_value: float | None = None

    @property
    def mean_square(self) -> float:
        return self.sum_of_squares / self.degrees_of_freedom

    def with_f_test(self, error: AnovaLine) -> AnovaLine:
        """Return this line with its F ratio and p-value against `error`, unless the mean square of `error` is 0."""
        if not error.mean_square:
            return self
        f_ratio = self.mean_square / error.mean_square
        p_value = float(fdtrc(self.degrees_of_freedom, error.degrees_of_freedom, f_ratio))
        return self._replace(f_ratio=f_ratio, p_value=p_value)


@dataclass(frozen=True, kw_only=True)
class Variances:
    """Variance components, none of which is negative."""

    repeatability: float
    operator: float = 0.0
    interaction: float = 0.0
    part: float = 0.0

    @property
    def reproducibility(self) -> float:
        return self.operator + self.interaction

    @property
    def grr(self) -> float:
        return self.repeatability + self.reproducibility

    @property
    def total(self) -> float:
        return self.grr + self.part

    @property
    def ndc(self) -> int:
        """The number of distinct categories."""
        return max(1, int(_CATEGORIES_PER_RATIO * math.sqrt(self.part / self.grr)))

    def to_percent_of_total(self, variance: float) -> float:
        """Return the %study variation of `variance`. It is a ratio of standard deviations, so the sum is not 100."""
        return 100 * math.sqrt(variance / self.total)


class Anova(NamedTuple):
    variances: Variances
    lines: tuple[AnovaLine, ...]
    pooled_lines: tuple[AnovaLine, ...] = ()  # the variances come from these, if there are any

    @property
    def interaction_p_value(self) -> float | None:
        return next((line.p_value for line in self.lines if line.source == INTERACTION), None)


def analyse_variance(measured: np.ndarray) -> Anova:
    """Run a balanced, crossed ANOVA on `measured[part, operator, repeat]`. It needs two parts, and unequal repeats."""
    parts, operators, repeats = measured.shape
    centred = measured - measured.mean()
    cell_means = centred.mean(axis=2, keepdims=True)
    part_means, operator_means = cell_means.mean(axis=1, keepdims=True), cell_means.mean(axis=0, keepdims=True)

    def build_line(source: str, degrees_of_freedom: int, effects: np.ndarray) -> AnovaLine:
        return AnovaLine(source, degrees_of_freedom, float(np.mean(effects**2)) * measured.size)

    def estimate_variance(effect: AnovaLine, error: AnovaLine, runs_per_level: int) -> float:
        return max(0.0, (effect.mean_square - error.mean_square) / runs_per_level)

    part = build_line(PART, parts - 1, part_means)
    within = build_line(REPEATABILITY, parts * operators * (repeats - 1), centred - cell_means)
    if operators == 1:
        variances = Variances(repeatability=within.mean_square, part=estimate_variance(part, within, repeats))
        return Anova(variances, (part.with_f_test(within), within))

    operator = build_line(OPERATOR, operators - 1, operator_means)
    interaction = build_line(INTERACTION, (parts - 1) * (operators - 1), cell_means - part_means - operator_means)
    interaction = interaction.with_f_test(within)
    lines = (part.with_f_test(interaction), operator.with_f_test(interaction), interaction, within)
    error, pooled_lines = interaction, tuple[AnovaLine, ...]()
    if (interaction.p_value or 0.0) >= POOLING_P_VALUE:
        error = within = AnovaLine(
            REPEATABILITY,
            within.degrees_of_freedom + interaction.degrees_of_freedom,
            within.sum_of_squares + interaction.sum_of_squares,
        )
        pooled_lines = (part.with_f_test(error), operator.with_f_test(error), error)
    variances = Variances(
        repeatability=within.mean_square,
        operator=estimate_variance(operator, error, parts * repeats),
        interaction=estimate_variance(error, within, repeats),
        part=estimate_variance(part, error, operators * repeats),
    )
    return Anova(variances, lines, pooled_lines)


class GaugeCapability(NamedTuple):
    """The indices of a type 1 study. One that needs a missing tolerance or reference value is None."""

    cg: float | None = None
    cgk: float | None = None
    bias: float | None = None
    bias_p_value: float | None = None


def compute_gauge_capability(repeats: np.ndarray, tolerance: float | None, reference: float | None) -> GaugeCapability:
    """Return Cg, Cgk, and the bias from `reference` with its two-sided t test, for the `repeats` of one part."""
    sd = float(repeats.std(ddof=1))
    cg = None if tolerance is None else TOLERANCE_FRACTION * tolerance / (SPREAD_SDS * sd)
    if reference is None:
        return GaugeCapability(cg)
    bias = float(repeats.mean()) - reference
    p_value = 2 * float(stdtr(repeats.size - 1, -abs(bias) / sd * math.sqrt(repeats.size)))
    return GaugeCapability(cg, None if cg is None else cg - abs(bias) / (SPREAD_SDS / 2 * sd), bias, p_value)


class ControlLimits(NamedTuple):
    lower: float
    centre: float
    upper: float


def compute_control_limits(measured: np.ndarray) -> tuple[ControlLimits, ControlLimits]:
    """Return the limits of the R chart and of the X-bar chart. The repeats are the last axis of `measured`."""
    repeats = measured.shape[-1]
    d2, d3 = compute_range_constants(repeats)
    mean, mean_range = float(measured.mean()), float(np.ptp(measured, axis=-1).mean())
    range_margin, mean_margin = 3 * d3 * mean_range / d2, 3 * mean_range / d2 / math.sqrt(repeats)
    return (
        ControlLimits(max(0.0, mean_range - range_margin), mean_range, mean_range + range_margin),
        ControlLimits(mean - mean_margin, mean, mean + mean_margin),
    )


@cache
def compute_range_constants(repeats: int) -> tuple[float, float]:
    """Return d2 and d3: the mean and standard deviation of the range of `repeats` normal samples. Tables end at 25."""
    grid = np.linspace(-7, 7, 561)
    lowest, highest = np.triu_indices(len(grid), 1)
    density, cdf = np.exp(-(grid**2) / 2), ndtr(grid)
    ranges = grid[highest] - grid[lowest]
    weights = density[lowest] * density[highest] * (cdf[highest] - cdf[lowest]) ** (repeats - 2)
    # Ranges of 0 lie on the edge of the grid, so they count half. Only two repeats can have one.
    total = weights.sum() + (repeats == 2) * (density @ density) / 2
    d2 = float(weights @ ranges / total)
    return d2, math.sqrt(weights @ ranges**2 / total - d2**2)
