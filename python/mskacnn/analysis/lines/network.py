"""What the network says about a whole capture."""

import math
from collections.abc import Sequence
from operator import add

import numpy as np

from mskacnn.frozen import Reason

_MAX_ODDS = 12.0
_STEP = 0.1  # of the histogram
_BURST_ONE_IN = 16
_LONE_WINDOW_COST = 1.0  # one window alone is weaker evidence than two
_HEARD = frozenset(reason for reason in Reason if reason <= Reason.CLIPPED and reason != Reason.QUIET)


class WindowEvidence:
    """Gathers the windows' log-odds of a fault, in constant memory."""

    def __init__(self, classes: Sequence[str], good_class: str | None) -> None:
        self._classes = tuple(classes)
        self._good_index = None if good_class is None else self._classes.index(good_class)
        self.windows = 0
        self.histogram: dict[int, int] = {}  # windows by their log-odds, in steps
        self._sums = [0.0] * len(classes)
        self._odds_sum = 0.0
        self._two_highest = [-_MAX_ODDS, -_MAX_ODDS]
        self._last_odds = self._highest_pair = -_MAX_ODDS

    def add(self, reason: int, probabilities: Sequence[float]) -> None:
        """A clipped window still shows its class. One that is too quiet or garbled does not count."""
        if reason not in _HEARD or not math.isfinite(sum(probabilities)):
            return
        good = 0.0 if self._good_index is None else probabilities[self._good_index]
        odds = min(max(math.log((max(1 - good, 0) + 1e-9) / (good + 1e-9)), -_MAX_ODDS), _MAX_ODDS)
        step = round(odds / _STEP)
        self.histogram[step] = self.histogram.get(step, 0) + 1
        self.windows += 1
        self._odds_sum += odds
        if odds > self._two_highest[0]:
            self._two_highest = sorted([odds, self._two_highest[1]])
        self._sums = list(map(add, self._sums, probabilities, strict=False))
        self._highest_pair, self._last_odds = max(self._highest_pair, min(odds, self._last_odds)), odds

    @property
    def odds(self) -> np.ndarray:
        """Of every window, rounded, and highest first."""
        steps = sorted(self.histogram, reverse=True)
        return np.repeat(np.array(steps) * _STEP, [self.histogram[step] for step in steps])

    @property
    def mean_odds(self) -> float:
        """The worst window counts only as much as the second worst, so that one knock cannot carry a short test."""
        lone = self._two_highest[1] - self._two_highest[0] if self.windows > 2 else 0.0
        return (self._odds_sum - lone) / self.windows

    @property
    def burst_odds(self) -> float:
        """What two windows in a row reach, or one in 16 anywhere: a fault that shows only now and then."""
        rank = self.windows // _BURST_ONE_IN
        for step in sorted(self.histogram, reverse=True):
            rank -= self.histogram[step]
            if rank < 0:
                break
        return max(self._highest_pair, step * _STEP - _LONE_WINDOW_COST * (self.windows < _BURST_ONE_IN))

    @property
    def most_likely_fault(self) -> tuple[str, float]:
        """The fault class with the highest summed probability, and its fraction of the sum over all fault classes."""
        sums = {
            name: total
            for index, (name, total) in enumerate(zip(self._classes, self._sums, strict=True))
            if index != self._good_index
        }
        name = max(sums, key=sums.__getitem__, default="")
        return name, sums.get(name, 0.0) / (sum(sums.values()) or 1)
