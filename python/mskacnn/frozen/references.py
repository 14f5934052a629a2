"""Limits on values, and the statistics of good parts (values, fault lines, log-odds) that a model stores."""

import math
from functools import cached_property
from typing import Annotated

import msgspec
import numpy as np

_Positive = Annotated[float, msgspec.Meta(gt=0)]


class Baseline(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The typical value and the upper limit of one statistic among good parts."""

    typical: float
    limit: float  # good parts seldom exceed it

    def __post_init__(self) -> None:
        if not self.limit > self.typical:
            raise ValueError(f"the limit {self.limit:g} must lie above the typical value {self.typical:g}")

    def compute_limit_ratio(self, value: float) -> float:
        """Return `value` on a linear scale that is 0 at `typical` and 1 at `limit`."""
        return (value - self.typical) / (self.limit - self.typical)

    def shift(self, offset: float) -> Baseline:
        return Baseline(round(self.typical + offset, 6), round(self.limit + offset, 6))


class LineReference(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """What good parts show in their fault lines and to the network, at any of their speeds."""

    span_s: float  # the median duration of the spans that were searched for lines
    has_measurable_speed: bool = msgspec.field(name="shows_speed")  # from the vibration, in most good parts
    levels_db: dict[str, float] = {}  # the median height of each fault's strongest line
    limits: dict[str, Baseline] = {}  # by the value's name


class Limit(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """Bounds on a value, in the value's unit. A value that equals a bound meets it."""

    min: float | None = None
    max: float | None = None

    def __post_init__(self) -> None:
        bounds = [bound for bound in (self.min, self.max) if bound is not None]
        if not bounds:
            raise ValueError("a limit needs a min, a max or both")
        if not all(map(math.isfinite, bounds)):
            raise ValueError("a limit's min and max must be finite numbers")
        if bounds[0] > bounds[-1]:
            raise ValueError(f"a limit's min of {self.min:g} is above its max of {self.max:g}")

    def contains(self, value: float) -> bool:
        return (self.min is None or value >= self.min) and (self.max is None or value <= self.max)


class ReferenceSpectrum(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The upper range of good parts around each cell of `analysis.values.grid`, in dB of the model's unit."""

    sample_rate_hz: _Positive  # of the fastest recording
    first_cell: Annotated[int, msgspec.Meta(ge=0)]
    tone_db: tuple[float, ...]
    band_db: tuple[float, ...]
    beyond_db: float  # used for both above the last cell, which a faster recording reaches

    def __post_init__(self) -> None:
        if not 0 < len(self.tone_db) == len(self.band_db):
            raise ValueError("tone_db and band_db must be equally long, and not empty")


class ReferenceShape(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, dict=True):
    """The distribution of good parts' band levels, as `analysis.values.grid.compute_shape_db` gives them."""

    first_cell: Annotated[int, msgspec.Meta(ge=0)]
    mean_db: tuple[float, ...]
    precision: tuple[tuple[float, ...], ...]  # the inverse of their covariance, in 1/dB^2
    span_s: float = 0.0  # the shortest span that they were measured in

    def __post_init__(self) -> None:
        if {len(row) for row in self.precision} | {len(self.precision)} != {len(self.mean_db)} or not self.mean_db:
            raise ValueError("precision must have a row and a column for each item of mean_db")

    @cached_property
    def precision_matrix(self) -> np.ndarray:
        return np.array(self.precision)


class SpeedGroup(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    """The limits learned from the good parts that ran at about one speed."""

    rpm: _Positive | None = None
    limits: dict[str, Baseline]  # by the value's name
    spectrum: ReferenceSpectrum | None = None
    shape: ReferenceShape | None = None


class ValueReference(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    groups: Annotated[tuple[SpeedGroup, ...], msgspec.Meta(min_length=1)]  # the slowest first
    part_count: int = msgspec.field(default=0, name="parts")  # distinct ones; 0 if unknown
    false_reject_percent: float | None = None  # the target that the limits were learned for

    def find_nearest_group(self, rpm: float | None) -> SpeedGroup:
        """Return the group nearest to `rpm`. Without a speed it is the fastest, whose limits good parts always meet."""
        if not rpm:
            return self.groups[-1]
        return min(self.groups, key=lambda group: abs(math.log((group.rpm or rpm) / rpm)))


def remove_learned_bound(limit: Limit | None, is_learned: bool) -> Limit | None:
    """Return the part of `limit` that the user set, which drift and gauge studies use. Only a max is ever learned."""
    if limit and is_learned:
        return None if limit.min is None else Limit(min=limit.min)
    return limit
