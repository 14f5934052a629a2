"""Bands whose RMS level is a value: the three velocity bands, and the user's own."""

import math
import re
from typing import Literal

import msgspec

PARTIAL_PREFIX = "partial_"  # of a band that the sample rate cuts short, so that nobody takes it for the whole
NOMINAL_RPM = 1800.0
# As in ISO 15242. At other speeds than the nominal one, the edges move in proportion.
VELOCITY_BANDS_HZ = {
    "velocity_low_um_s": (50.0, 300.0),
    "velocity_mid_um_s": (300.0, 1800.0),
    "velocity_high_um_s": (1800.0, 10_000.0),
}
_ORDER_TOLERANCE = 0.05  # the speed may be a little off, and drift
_LINE_HALF_WIDTH_BINS = 2.5


class Band(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """A value of the user's own: the RMS level in a range of `hz`, in a range of `orders`, or at one `order`.

    Velocity is in um/s. Acceleration is in the model's unit, or in g where the model is for a velocity pickup.
    """

    name: str
    hz: tuple[float, float] | None = None
    orders: tuple[float, float] | None = None
    order: float | None = None
    quantity: Literal["acceleration", "velocity"] = "acceleration"

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,63}", self.name):
            raise ValueError(
                f"a band's name is a letter and then up to 63 letters, digits or underscores, not {self.name!r}"
            )
        if self.name.startswith(PARTIAL_PREFIX):
            raise ValueError(f"the name {self.name} is kept for a built-in value; give the band another")
        if [self.hz, self.orders, self.order].count(None) != 2:
            raise ValueError(f"band {self.name} needs exactly one of hz, orders and order")
        if (edges := self.hz or self.orders) and not 0 < edges[0] < edges[1] < math.inf:
            raise ValueError(
                f"band {self.name} must go from a number above 0 to a higher one, not from {edges[0]:g} to {edges[1]:g}"
            )
        if self.order is not None and not 0 < self.order < math.inf:
            raise ValueError(f"the order of band {self.name} must be a number above 0, not {self.order:g}")
        if self.quantity not in ("acceleration", "velocity"):
            raise ValueError(f"the quantity of band {self.name} is acceleration or velocity, not {self.quantity!r}")

    def edges_hz(self, rpm: float | None, duration_s: float) -> tuple[float, float] | None:
        """None where the band follows a speed that is not known."""
        if rpm and self.orders:
            return self.orders[0] * rpm / 60, self.orders[1] * rpm / 60
        if rpm and self.order:
            line_hz = self.order * rpm / 60
            reach_hz = _ORDER_TOLERANCE * line_hz + _LINE_HALF_WIDTH_BINS / duration_s
            return line_hz - reach_hz, line_hz + reach_hz
        return self.hz
