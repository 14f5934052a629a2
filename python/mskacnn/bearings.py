"""Bearing geometry, and the characteristic frequency of each fault as a shaft order."""

import math
from dataclasses import KW_ONLY, dataclass

from mskacnn.errors import UsageError

NORMAL = "normal"
CLASSES = ("ball", "inner_race", NORMAL, "outer_race", "ball_mixing")
IMPACT_FAULTS = ("ball", "inner_race", "outer_race")
RACES = ("inner_race", "outer_race")

_DATA_SHEET_TOLERANCE = 0.01  # data sheets round their orders


@dataclass(frozen=True)
class Bearing:
    """A rolling bearing with one rotating ring. Orders are multiples of that ring's speed.

    `balls` counts the balls or rollers in one row, `ball_mm` is their diameter and `pitch_mm` the pitch diameter.
    Both are None after `from_orders`. An impossible geometry raises `UsageError`.
    """

    balls: int
    ball_mm: float | None = None
    pitch_mm: float | None = None
    contact_angle_deg: float = 0.0
    _: KW_ONLY
    rollers: bool = False
    outer_ring_turns: bool = False
    sheet_orders: tuple[float, float, float] | None = None  # BPFO, BPFI and twice the BSF

    def __post_init__(self) -> None:
        if self.sheet_orders is not None:
            _check_orders(self.balls, *self.sheet_orders)
            return
        ball_mm, pitch_mm = self.ball_mm or 0.0, self.pitch_mm or 0.0
        is_feasible = 0 < ball_mm < pitch_mm < math.inf and self.balls * ball_mm < math.pi * pitch_mm
        if not (is_feasible and 3 <= self.balls <= 200 and 0 <= self.contact_angle_deg <= 90):
            raise UsageError(
                f"{self.balls} balls of {ball_mm:g} mm on a pitch diameter of {pitch_mm:g} mm at "
                f"{self.contact_angle_deg:g} degrees is not a bearing. Give BALLS,BALL_MM,PITCH_MM[,ANGLE_DEG] with "
                "3 to 200 balls that fit on the pitch circle, such as 9,7.94,39.04."
            )

    @staticmethod
    def named(name: str) -> Bearing:
        """Return the built-in bearing `name`, such as "6205". Raise `UsageError` if there is none."""
        if name not in _CATALOGUE:
            raise UsageError(
                f"Bearing {name!r} is not built in ({', '.join(_CATALOGUE)} are). "
                "Give --geometry BALLS,BALL_MM,PITCH_MM[,ANGLE_DEG] from its data sheet."
            )
        return _CATALOGUE[name]

    @staticmethod
    def from_orders(
        outer_race: float,
        inner_race: float,
        ball: float | None = None,
        *,
        rollers: bool = False,
        outer_ring_turns: bool = False,
    ) -> Bearing:
        """Build a bearing from a data sheet's BPFO, BPFI and BSF in orders. Raise `UsageError` if they are impossible.

        `ball` may be the ball spin order or twice that, as makers differ. Without it the contact angle is taken as 0.
        """
        total = outer_race + inner_race
        balls = round(total) if math.isfinite(total) else 0
        _check_orders(balls, outer_race, inner_race, 1.0 if ball is None else ball)
        ratio = (inner_race - outer_race) / total
        # A thrust bearing's orders do not determine the ball size, so the balls are assumed to fill 70% of the circle.
        max_ball_order = (1 - ratio**2) / ratio if ratio > 0.01 else balls / (0.7 * math.pi)
        if ball is None:
            ball = max_ball_order
        elif ball < 0.55 * max_ball_order:
            ball *= 2
        orders = (outer_race, inner_race, ball)
        return Bearing(balls, rollers=rollers, outer_ring_turns=outer_ring_turns, sheet_orders=orders)

    @property
    def _orders(self) -> tuple[float, float, float]:
        if self.sheet_orders is not None:
            return self.sheet_orders
        assert self.ball_mm and self.pitch_mm
        ratio = self.ball_mm / self.pitch_mm * math.cos(math.radians(self.contact_angle_deg))
        cage = (1 - ratio) / 2
        return self.balls * cage, self.balls * (1 - cage), (1 - ratio**2) * self.pitch_mm / self.ball_mm

    @property
    def cage_order(self) -> float:
        """The cage's speed relative to the stationary ring, in orders."""
        return self.fault_orders[self.stationary_race] / self.balls

    @property
    def rotating_race(self) -> str:
        return "outer_race" if self.outer_ring_turns else "inner_race"

    @property
    def stationary_race(self) -> str:
        return "inner_race" if self.outer_ring_turns else "outer_race"

    @property
    def fault_orders(self) -> dict[str, float]:
        """The order at which each fault repeats. A damaged ball strikes both races, so twice per spin."""
        outer, inner, ball = self._orders
        cage = (inner if self.outer_ring_turns else outer) / self.balls
        return {"ball": ball, "inner_race": inner, "outer_race": outer, "ball_mixing": cage}

    def describe(self) -> str:
        text = f"{self.balls} {'rollers' if self.rollers else 'balls'}"
        if self.sheet_orders is not None:
            outer, inner, ball = self.sheet_orders
            text += f", with the outer race at {outer:.4g} orders, the inner at {inner:.4g} and a ball at {ball:.4g}"
        else:
            text += f" of {self.ball_mm:g} mm on a pitch diameter of {self.pitch_mm:g} mm"
            text += f" at {self.contact_angle_deg:g} degrees" if self.contact_angle_deg else ""
        return f"{text}; the outer ring turns" if self.outer_ring_turns else text


def _check_orders(balls: int, outer_race: float, inner_race: float, ball: float) -> None:
    sums_to_balls = abs(outer_race + inner_race - balls) <= _DATA_SHEET_TOLERANCE * balls
    if not (sums_to_balls and 3 <= balls <= 200 and 0 < outer_race <= inner_race and 0 < ball <= 200):
        raise UsageError(
            f"An outer race at {outer_race:g} orders and an inner race at {inner_race:g} fit no bearing. Give the "
            "data sheet's BPFO, BPFI and BSF in that order, as positive multiples of the speed and not in Hz. The "
            "first two add up to the number of balls, as 3.585 and 5.415 do."
        )


_CATALOGUE = {
    "6202": Bearing(7, 6.35, 25.0),  # the pitch diameter is assumed
    "6203": Bearing(8, 6.746, 28.5),
    "6205": Bearing(9, 7.94, 39.04),
}
