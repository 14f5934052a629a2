"""The values that come from the samples themselves. Every sample counts, up to the very first and last."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mskacnn.analysis.kernels import Doubles, Doubles2, Floats, inner, kernel
from mskacnn.analysis.kernels.arithmetic import ONE, ZERO, add_in_any_order, larger, smaller
from mskacnn.frozen.checks import MAX_MAGNITUDE

# A moment is short beside a window, yet long enough that a rig's stray knock hardly lifts it.
_MOMENT_S = 0.05
_MIN_MOMENT_SAMPLES = 512
_STEPS_PER_MOMENT = 4
_TINY_POWER = 1e-12  # of the span's peak, so that silence has a level in dB


def moment_samples(sample_rate_hz: float) -> float:
    return max(_MOMENT_S * sample_rate_hz, _MIN_MOMENT_SAMPLES)


class BlockLevels(NamedTuple):
    """Sums about a block's own offset, since the mean of its span is not known yet."""

    samples: int
    offset: float
    lowest: float
    highest: float
    power_sums: tuple[float, float, float, float]  # of the first to the fourth power
    steps: np.ndarray  # [3, steps]: the mean, the mean square, and the mean square of the slope


def block_levels(samples: np.ndarray, sample_before: float | None, sample_rate_hz: float) -> BlockLevels | None:
    """None where a sample is not finite, or too large to be vibration."""
    count = len(samples)
    steps, totals = (
        np.empty((3, max(round(count * _STEPS_PER_MOMENT / moment_samples(sample_rate_hz)), 1))),
        np.zeros(7),
    )
    if not _sum_block(samples, samples.item(0) if sample_before is None else sample_before, totals, steps):
        return None
    offset, lowest, highest, first, second, third, fourth = totals.tolist()
    return BlockLevels(count, offset, lowest, highest, (first, second, third, fourth), steps)


@kernel
def _sum_block(samples: Floats, sample_before: float, totals: Doubles, steps: Doubles2) -> int:
    """Fills `totals` in the order of `BlockLevels`. Returns whether the samples are sound."""
    lowest = highest = samples[0]
    total = spoiled = ZERO
    for index in range(len(samples)):
        sample = samples[index]
        lowest, highest, total = smaller(lowest, sample), larger(highest, sample), add_in_any_order(total, sample)
        spoiled = add_in_any_order(spoiled, ZERO if abs(sample) < np.float32(MAX_MAGNITUDE) else ONE)
    if spoiled:
        return 0
    offset, count = total / np.float32(len(samples)), steps.shape[1]
    totals[0], totals[1], totals[2] = offset, lowest, highest
    # At this scale, sums of fourth powers stay in the range of float32.
    gain = ONE / max(highest - offset, offset - lowest, np.float32(1e-37))
    scale, per_sample = 1 / np.float64(gain), count / len(samples)
    for step in range(count):
        start, stop = step * len(samples) // count, (step + 1) * len(samples) // count
        sums = _power_sums(samples[start:stop], offset, gain)
        totals[3], totals[4] = totals[3] + sums[0] * scale, totals[4] + sums[1] * scale**2
        totals[5], totals[6] = totals[5] + sums[2] * scale**3, totals[6] + sums[3] * scale**4
        slopes = _squared_slopes(samples[max(start - 1, 0) : stop], gain) * scale**2
        slopes += 0.0 if step else (samples[0] - sample_before) ** 2
        steps[0, step], steps[1, step] = sums[0] * scale * per_sample, sums[1] * scale**2 * per_sample
        steps[2, step] = slopes * per_sample
    return 1


@inner
def _power_sums(samples: Floats, offset: np.float32, gain: np.float32) -> tuple[np.float32, ...]:
    first = second = third = fourth = ZERO
    for index in range(len(samples)):
        value = (samples[index] - offset) * gain
        square = value * value
        first, second = add_in_any_order(first, value), add_in_any_order(second, square)
        third, fourth = add_in_any_order(third, square * value), add_in_any_order(fourth, square * square)
    return first, second, third, fourth


@inner
def _squared_slopes(samples: Floats, gain: np.float32) -> np.float32:
    total, later = ZERO, samples[1:]
    for index in range(len(later)):
        total = add_in_any_order(total, np.square((later[index] - samples[index]) * gain))
    return total


def mean_of(blocks: Sequence[BlockLevels]) -> float:
    total = sum(block.offset * block.samples + block.power_sums[0] for block in blocks)
    return total / sum(block.samples for block in blocks)


class LevelSums:
    def __init__(self) -> None:
        self._samples = self._spans = 0
        self._peak = self._squares = self._fourth_powers = 0.0
        # For the signal, and for its slope, in which a burst shows even under a strong low tone.
        self._loudest_db = np.full(2, -np.inf)
        self._sum_of_medians_db = np.zeros(2)

    def add(self, blocks: Sequence[BlockLevels], mean: float, overlap_blocks: int) -> None:
        """The blocks of one span. The first `overlap_blocks` were in the span before."""
        for samples, offset, _, _, (first, second, third, fourth), _ in blocks[overlap_blocks:]:
            shift = offset - mean
            self._samples += samples
            self._squares += second + shift * (2 * first + shift * samples)
            self._fourth_powers += fourth + shift * (
                4 * third + shift * (6 * second + shift * (4 * first + shift * samples))
            )
        if (peak := max(max(block.highest - mean, mean - block.lowest) for block in blocks)) > 0:
            self._peak = max(self._peak, peak)
            powers = np.sort(_moment_powers(blocks, mean))
            medians_db, loudest_db = 10 * np.log10(
                np.maximum(powers.T[[(powers.shape[1] - 1) // 2, -1]], 0) + _TINY_POWER * peak**2
            )
            self._loudest_db = np.maximum(self._loudest_db, loudest_db)
            self._sum_of_medians_db += medians_db
            self._spans += 1

    def values(self) -> dict[str, float]:
        if self._squares <= 0 or not self._spans:
            return {"rms": 0.0, "peak": 0.0, "loudest_rms": 0.0} if self._samples else {}
        power = self._squares / self._samples
        return {
            "rms": math.sqrt(power),
            "peak": self._peak,
            "crest_factor": self._peak / math.sqrt(power),
            "kurtosis": self._fourth_powers / self._samples / power**2,
            "loudest_rms": float(10 ** (self._loudest_db[0] / 20)),
            "burst_db": float((self._loudest_db - self._sum_of_medians_db / self._spans).max()),
        }


def _moment_powers(blocks: Sequence[BlockLevels], mean: float) -> list[np.ndarray]:
    """Of the signal less `mean`, and of its slope."""
    means, squares, slopes = np.concatenate([block.steps for block in blocks], axis=1)
    shifts = np.array([block.offset - mean for block in blocks]).repeat([block.steps.shape[1] for block in blocks])
    width = min(_STEPS_PER_MOMENT, len(means))
    weights = np.full(width, 1 / width)
    return [np.correlate(row, weights) for row in (squares + shifts * (2 * means + shifts), slopes)]
