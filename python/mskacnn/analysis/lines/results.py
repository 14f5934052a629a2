"""What the lines of a span say, and of many spans together."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple


class Line(NamedTuple):
    order: float  # as found; the geometry's where the speed is unknown
    level_db: float  # of the strongest harmonic over the floor of the envelope spectrum; noise gives about 9
    score: float  # of all harmonics and sidebands, in standard deviations of noise; noise gives about 3


@dataclass(frozen=True)
class Lines:
    """Empty where a span is too short to hold lines."""

    speed_rpm: float | None = None  # the mean; None where it cannot be measured
    faults: Mapping[str, Line] = field(default_factory=dict)
    tonal_faults: Mapping[str, Line] = field(default_factory=dict)  # the races, with the signal's tones left in
    periodicity: Line | None = None  # the plainest row of impacts at any rate; its order is rough without the speed
    duration_s: float = 0.0  # of one span
    drift: float = 0.0  # the highest speed less the lowest, over the mean
    shaft_score: float = 0.0  # how plainly something strikes in step with the shaft


class _Strongest:
    """Each line's strongest span counts, less what chance gives the best of so many, and at least the mean."""

    def __init__(self) -> None:
        self._lines: dict[str, Line] = {}
        self._score_sums: dict[str, float] = {}

    def add(self, lines: Mapping[str, Line]) -> None:
        for key, line in lines.items():
            self._lines[key] = max(self._lines.get(key, line), line, key=lambda each: each.score)
            self._score_sums[key] = self._score_sums.get(key, 0.0) + line.score

    def of(self, spans: int) -> dict[str, Line]:
        chance = math.sqrt(2 * math.log(max(spans, 1)))
        return {
            key: line._replace(score=max(line.score - chance, self._score_sums[key] / spans))
            for key, line in self._lines.items()
        }


class LineAccumulator:
    """The combined `Lines` of all spans of one capture, in constant memory."""

    def __init__(self) -> None:
        self._spans = self._speeds = 0
        self._faults, self._tonal_faults, self._rhythm = _Strongest(), _Strongest(), _Strongest()
        self._speed_sum_rpm = self._duration_s = self._drift = self._shaft_score = 0.0

    def add(self, lines: Lines) -> None:
        self._spans += 1
        if lines.speed_rpm is not None:
            self._speeds += 1
            self._speed_sum_rpm += lines.speed_rpm
        self._faults.add(lines.faults)
        self._tonal_faults.add(lines.tonal_faults)
        self._rhythm.add({"": lines.periodicity} if lines.periodicity else {})
        self._duration_s = max(self._duration_s, lines.duration_s)
        self._drift = max(self._drift, lines.drift)
        self._shaft_score = max(self._shaft_score, lines.shaft_score)

    @property
    def lines(self) -> Lines:
        """The speed is the mean over the spans, if at least half of them gave one."""
        return Lines(
            speed_rpm=self._speed_sum_rpm / self._speeds if 2 * self._speeds >= max(self._spans, 1) else None,
            faults=self._faults.of(self._spans),
            tonal_faults=self._tonal_faults.of(self._spans),
            periodicity=self._rhythm.of(self._spans).get(""),
            duration_s=self._duration_s,
            drift=self._drift,
            shaft_score=self._shaft_score,
        )
