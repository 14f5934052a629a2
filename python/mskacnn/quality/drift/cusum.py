"""A two-sided CUSUM of normal scores: each part is scored by its rank in a fixed baseline.

Ranks give every value about the same false alarm rate, however skewed it is, and bound the effect of one outlier.
"""

from functools import cache
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

BASELINE_SIZES = (30, 60, 100)
VALIDATION_PARTS = 20  # a larger baseline is used only if no alarm is open this many parts after its end
ALARM_SUM = 8.5  # the decision interval h: an alarm opens here, and closes when the sum returns to 0
MAX_SUM = 11.5  # caps the sum, so that an alarm closes soon after its cause is gone
_ALLOWANCE = 0.8  # k, subtracted from each score; about half the score of a 3 dB shift in simulated parts
_MAX_SCORE = 2.5


class CusumState(NamedTuple):
    """The CUSUM of one value after its latest part."""

    baseline_parts: int
    sums: np.ndarray  # per part, the larger of the upper and the lower sum
    direction: int  # of the open alarm: 1, -1, or 0 without one
    onset: int  # the estimated index of the first part after the change


def run_cusum(levels_db: np.ndarray, min_scatter_db: float) -> CusumState:
    """Run the CUSUM over `levels_db` (one per part, oldest first) with the largest baseline that is free of alarms.

    Scores are capped at deviation / `min_scatter_db`, so a negligible change in a very steady value raises no alarm.
    """
    size = min(BASELINE_SIZES[0], len(levels_db))
    for next_size in BASELINE_SIZES[1:]:
        stop = next_size + VALIDATION_PARTS
        if len(levels_db) < stop or _run_with_baseline(levels_db[:stop], size, min_scatter_db).direction:
            break
        size = next_size
    return _run_with_baseline(levels_db, size, min_scatter_db)


def _run_with_baseline(levels_db: np.ndarray, size: int, min_scatter_db: float) -> CusumState:
    """Run the CUSUM with the first `size` parts as the baseline."""
    baseline, monitored = np.sort(levels_db[:size]), levels_db[size:]
    deviations_db = monitored - baseline[size // 2]
    max_scores = np.abs(deviations_db) / min_scatter_db
    half_ranks = baseline.searchsorted(monitored, "left") + baseline.searchsorted(monitored, "right")
    scores = np.maximum(np.minimum(_compute_normal_scores(size)[half_ranks], max_scores), -max_scores)
    steps = np.zeros((2, len(levels_db)))
    steps[0, size:], steps[1, size:] = scores - _ALLOWANCE, -_ALLOWANCE - scores
    totals = steps.cumsum(axis=1)
    sums = totals - np.minimum.accumulate(totals, axis=1)
    direction, start = 0, 0
    for side in np.flatnonzero(sums.max(axis=1) >= ALARM_SUM):
        sums[side] = _accumulate_capped(steps[side])
        run_start = int(np.flatnonzero(sums[side] == 0)[-1]) + 1
        if (sums[side, run_start:] >= ALARM_SUM).any() and run_start > start:  # the later of two open alarms wins
            direction, start = (1, -1)[side], run_start
    onset = start + _find_change_point(direction * deviations_db[start - size :]) if direction else 0
    return CusumState(size, np.maximum(*sums), direction, onset)


@cache
def _compute_normal_scores(size: int) -> np.ndarray:
    """Return the clipped standard normal quantile of each half rank (0 to `2 * size`) in a baseline of `size` parts."""
    scores = [NormalDist().inv_cdf((half_rank + 1) / (2 * size + 2)) for half_rank in range(2 * size + 1)]
    return np.clip(scores, -_MAX_SCORE, _MAX_SCORE)


def _accumulate_capped(steps: np.ndarray) -> np.ndarray:
    """Return the running sum of `steps`, clamped to [0, `MAX_SUM`]. It needs a loop, so steady values skip it."""
    total, capped = 0.0, []
    for step in steps.tolist():
        total += step
        total = 0.0 if total < 0 else MAX_SUM if total > MAX_SUM else total
        capped.append(total)
    return np.array(capped)


def _find_change_point(deviations_db: np.ndarray) -> int:
    """Return the index from which parts are nearer the new level than the old. By chance, a sum often rises earlier."""
    shift_db = abs(float(np.median(deviations_db)))
    return int((deviations_db.clip(-shift_db, 2 * shift_db) - shift_db / 2)[::-1].cumsum()[::-1].argmax())
