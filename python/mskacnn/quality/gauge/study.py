"""A gauge study: each value's tolerance, figures and rating."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple, Self

import numpy as np

from mskacnn.analysis.values.bands import PARTIAL_PREFIX
from mskacnn.decision.values import Value
from mskacnn.errors import UsageError
from mskacnn.frozen.references import Limit, remove_learned_bound
from mskacnn.quality.gauge import statistics
from mskacnn.quality.gauge.runs import Design, GaugedValue, Readings, select_usable_series
from mskacnn.quality.gauge.statistics import SPREAD_SDS, Anova, GaugeCapability, Variances
from mskacnn.recordings.channel_selection import is_point
from mskacnn.recordings.numbers import is_ambiguous, parse_number
from mskacnn.text_format import format_count, format_list

ACCEPTABLE_PERCENT, MARGINAL_PERCENT = 10, 30
MIN_NDC = 5
MIN_CG = 1.33
_MAX_MAGNITUDE = 1e12  # larger than any real value, and far from an overflow
_NOT_LEVELS = ("speed_rpm", "crest_factor", "kurtosis")


class Tolerance(NamedTuple):
    width: float | None = None
    remark: str = ""  # how one limit gave a width, or why the limits gave none


def _get_set_limit(value: Value) -> Limit | None:
    """Return the user's limit, or None. A learned limit is no specification, and a partial band's is for the whole."""
    return None if value.name.startswith(PARTIAL_PREFIX) else remove_learned_bound(value.limit, value.learned)


def _derive_tolerance(value: Value, mean: float, *, is_type_1: bool) -> Tolerance:
    """Return the tolerance width that the set limit of `value` gives. `mean` is the mean of all runs."""
    if (limit := _get_set_limit(value)) is None:
        return Tolerance()
    if max(abs(limit.min or 0), abs(limit.max or 0)) > _MAX_MAGNITUDE:
        return Tolerance(None, "Its limit is too large to be meant as one, so it has no tolerance.")
    if limit.min is not None and limit.max is not None:
        if limit.min == limit.max:
            return Tolerance(None, "Its min equals its max, so it has no tolerance.")
        return Tolerance(limit.max - limit.min)
    if is_type_1:  # one part's distance from the limit says nothing about the process
        is_level = value.name not in _NOT_LEVELS and value.unit not in ("dB", "Hz")
        if is_level and limit.max is not None and limit.max > 0:
            return Tolerance(limit.max, "It has only a max, so its tolerance reaches from 0 to that max.")
        return Tolerance(None, "Cg needs a tolerance, and one limit gives none for this value. Set a min and a max.")
    margin = limit.max - mean if limit.max is not None else mean - (limit.min or 0.0)
    if margin <= 0:
        return Tolerance(None, "The mean of the study does not meet its only limit, so it has no %tolerance.")
    return Tolerance(2 * margin, "It has one limit, so its tolerance is twice the distance from the mean to the limit.")


class KnownValue(NamedTuple):
    """A reference value of the part in a type 1 study, as given with `--reference`."""

    point: str  # may be empty where only one point has the value
    name: str
    value: float

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parse a `--reference` of the form `[POINT:]NAME=NUMBER`, or raise `UsageError`."""
        subject, _, number = text.rpartition("=")
        point, _, name = subject.rpartition(":")
        if "," in number and is_ambiguous(number):
            raise UsageError(f"--reference {text!r}: the comma may group thousands. Write a decimal point, or none.")
        if (value := parse_number(number)) is None or abs(value) > _MAX_MAGNITUDE or not name.strip():
            raise UsageError(f"--reference {text!r} is not NAME=NUMBER or POINT:NAME=NUMBER. Write it as in rms=0.25.")
        return cls(point.strip(), name.strip(), value)


def check_references_allowed(design: Design, known_values: Sequence[KnownValue]) -> None:
    """Raise `UsageError` if there are `known_values` and the study is not of type 1."""
    if known_values and design.kind != "type_1":
        raise UsageError(
            f"--reference is for the repeats of one part, and this study has {len(design.parts):,} parts. "
            "Drop it, or select one part."
        )


def _match_references(series: Sequence[GaugedValue], known: Sequence[KnownValue]) -> dict[tuple[str, str], float]:
    """Return the `known` values by point and value name. Raise `UsageError` unless each matches exactly one series."""
    references = {}
    for point, name, value in known:
        named = [item for item in series if item.first.name.casefold() == name.casefold()]
        if not named:
            names = list(dict.fromkeys(item.first.name for item in series))
            raise UsageError(f"--reference: the study has no value {name!r}. Choose from {format_list(names, 40)}.")
        matches = [item for item in named if not point or is_point(item.channel, point)]
        if len(matches) != 1:
            raise UsageError(
                f"--reference: {name} is measured at {format_list([item.channel for item in named])}. "
                f'Name one of these points, as in --reference "{named[0].channel}:{name}={value:g}".'
            )
        if (key := (matches[0].channel, matches[0].first.name)) in references:
            raise UsageError(f"--reference: {name} of {key[0]} is given twice. Drop one.")
        references[key] = value
    return references


@dataclass(frozen=True, kw_only=True, eq=False)
class ValueStudy:
    """The figures of one value of one point."""

    channel: str
    name: str
    unit: str
    measured: np.ndarray  # parts x operators x repeats
    limit: Limit | None
    tolerance: Tolerance
    reference: float | None

    @property
    def mean(self) -> float:
        return float(self.measured.mean())

    @cached_property
    def anova(self) -> Anova | None:
        """The analysis of variance, or None for a type 1 study."""
        return statistics.analyse_variance(self.measured) if len(self.measured) > 1 else None

    @cached_property
    def capability(self) -> GaugeCapability:
        if self.anova:
            return GaugeCapability()
        return statistics.compute_gauge_capability(self.measured, self.tolerance.width, self.reference)

    @cached_property
    def variances(self) -> Variances:
        return self.anova.variances if self.anova else Variances(repeatability=float(self.measured.var(ddof=1)))

    @property
    def grr_percent(self) -> float:
        return self.variances.to_percent_of_total(self.variances.grr)

    def to_percent_of_tolerance(self, variance: float) -> float | None:
        """Return the study variation of `variance` as a percentage of the tolerance, or None without a tolerance."""
        return self.tolerance.width and 100 * SPREAD_SDS * math.sqrt(variance) / self.tolerance.width

    @property
    def rating(self) -> Literal["acceptable", "marginal", "unacceptable", "not rated"]:
        """The rating by %tolerance, or by %GRR without a tolerance. A type 1 study is rated by Cg and Cgk."""
        if self.anova:
            percent = self.to_percent_of_tolerance(self.variances.grr) or self.grr_percent
            if percent > MARGINAL_PERCENT:
                return "unacceptable"
            return "acceptable" if percent < ACCEPTABLE_PERCENT else "marginal"
        cg, cgk = self.capability.cg, self.capability.cgk
        if any(index is not None and index < MIN_CG for index in (cg, cgk)):
            return "unacceptable"
        return "not rated" if cgk is None else "acceptable"

    @cached_property
    def wide_ranges(self) -> list[tuple[int, int]]:
        """The part index and operator index of each range above the R chart's upper control limit."""
        is_wide = np.ptp(self.measured, axis=2) > statistics.compute_control_limits(self.measured)[0].upper
        return [(part, operator) for part, operator in np.argwhere(is_wide).tolist()]

    def list_remarks(self, design: Design) -> list[str]:
        remarks = [self.tolerance.remark]
        if self.anova and not self.variances.part:
            remarks.append("The parts differ no more than the gauge scatters. Choose parts that span the process.")
        elif self.anova and self.variances.ndc < MIN_NDC:
            remarks.append(f"Its ndc is under {MIN_NDC}, so the gauge tells these parts apart only roughly.")
        if self.wide_ranges:
            cells = [" by ".join(filter(None, (design.parts[p], design.operators[o]))) for p, o in self.wide_ranges]
            count = format_count(len(cells), "range")
            remarks.append(f"The range chart has {count} over its limit: {format_list(cells, 5)}.")
        return list(filter(None, remarks))


@dataclass(frozen=True, kw_only=True)
class GaugeStudy:
    readings: Readings
    values: Sequence[ValueStudy]
    remarks: Sequence[str]  # about the whole study

    @property
    def design(self) -> Design:
        return self.readings.design


def build_study(readings: Readings, known_values: Sequence[KnownValue] = ()) -> GaugeStudy:
    """Analyse each usable value in `readings`. `known_values` are the reference values of a type 1 study's part."""
    design = readings.design
    check_references_allowed(design, known_values)
    series, exclusions = select_usable_series(readings)
    references = _match_references(series, known_values)
    values = [
        ValueStudy(
            channel=channel,
            name=first.name,
            unit=first.unit,
            measured=measured,
            limit=_get_set_limit(first),
            tolerance=_derive_tolerance(first, float(measured.mean()), is_type_1=len(measured) == 1),
            reference=references.get((channel, first.name)),
        )
        for channel, first, measured in series
    ]
    values.sort(key=lambda value: value.limit is None)  # values with a set limit come first
    remarks = [*design.remarks, *readings.remarks, *exclusions]
    if design.kind == "type_1":
        if any(value.limit is None for value in values):
            remarks.append("A value without a set limit has no tolerance, and so no Cg or Cgk. Set limits in a plan.")
        if any(value.tolerance.width and value.reference is None for value in values):
            remarks.append("Cgk and a rating of acceptable need the part's known value. Give it with --reference.")
    elif not any(value.limit for value in values):
        remarks.append("No value has a set limit, so there is no %tolerance. Set limits in a plan.")
    return GaugeStudy(readings=readings, values=values, remarks=remarks)
