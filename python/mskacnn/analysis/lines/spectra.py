"""Spectra in units of their own noise floor, and the peaks in them. Frequencies are cycles in the span."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from mskacnn.analysis.kernels import Doubles, Doubles2, Floats, Floats2, Floats3, Ints, inner, kernel, long_kernel
from mskacnn.analysis.kernels.arithmetic import ONE, ZERO, add_in_any_order, bits_of, larger, of_bits
from mskacnn.analysis.kernels.fourier import Fourier, aligned, fast_length, forward, fourier_of
from mskacnn.analysis.lines.envelopes import POINTS_PER_CYCLE, sine_taper

_FLOOR_CYCLES = 128  # the floor is a median over this many, and over fewer near zero, where it is steep
_FIRST_FLOOR_CYCLES = 16
_LAST_MEDIAN_BIT = 15  # of a float32
_SKIRT = 0.5  # the share of a line's power that may lie one cycle away; it falls with the square of the distance
_BEST_PRECISION_CYCLES = 0.04


class Spectra(NamedTuple):
    """Power over the floor, so that noise is exponential with a mean of 1."""

    ratios: np.ndarray  # [rows, bins]
    bins_per_cycle: float


class Peaks(NamedTuple):
    """Strongest first."""

    cycles: np.ndarray
    ratio: np.ndarray
    error_cycles: np.ndarray  # a standard deviation

    def chosen(self, which: np.ndarray | slice) -> Peaks:
        return Peaks(*(column[which] for column in self))


class _FloorBlocks(NamedTuple):
    picks: Ints  # so many bins evenly from each block, as _FLOOR_CYCLES
    middles: Ints  # of each block; the first is 0, and the number of bins follows the last
    shares: Floats  # how far each bin is on from one middle to the next


def ratio_spectra(signals: np.ndarray, *, join_bands: bool = False) -> Spectra:
    """Of each row. `join_bands` takes the rows of `slow_signals`, and adds wider bands, the widest last."""
    rows, points = signals.shape
    length = fast_length(2 * points)
    bins, bands = int(length / POINTS_PER_CYCLE), (rows - 1) * join_bands
    joined = sum(bands // 2**level - 1 for level in range(bands.bit_length()))
    spectra, ratios = aligned(2 * rows, bins).reshape(rows, 2, bins), aligned(rows + joined, bins)
    blocks = _floor_blocks(bins)
    picked = aligned(1, len(blocks.picks) + len(blocks.middles) - 1)[0]  # the picks, and then the medians
    _fill_ratios(signals, sine_taper(points), fourier_of(length // 2), blocks, picked, spectra, ratios)
    return Spectra(ratios, length / points)


@long_kernel
def _fill_ratios(
    signals: Floats2,
    taper: Floats,
    fourier: Fourier,
    blocks: _FloorBlocks,
    picked: Floats,
    spectra: Floats3,
    ratios: Floats2,
) -> None:
    for row in range(len(signals)):
        signal, samples = signals[row], fourier.samples
        for index in range(len(taper)):
            samples[index] = signal[index] * taper[index]
        forward(fourier, len(taper), spectra[row, 0], spectra[row, 1])
        _over_floor(spectra[row, 0], spectra[row, 1], blocks, picked, ratios[row])
    filled, spacing, last = len(signals), 1, len(signals) - 1
    while filled < len(ratios):  # each band is joined with the next that it half overlaps
        last -= spacing
        for band in range((last - 1) // spacing + 1):
            row = 1 + band * spacing
            for part in range(2):
                wider, other = spectra[row, part], spectra[row + spacing, part]
                for line in range(len(wider)):
                    wider[line] += other[line]
            _over_floor(spectra[row, 0], spectra[row, 1], blocks, picked, ratios[filled])
            filled += 1
        spacing *= 2


@inner
def _over_floor(real: Floats, imaginary: Floats, blocks: _FloorBlocks, picked: Floats, ratios: Floats) -> None:
    """The floor is straight lines between the medians of blocks."""
    for line in range(len(ratios)):
        ratios[line] = real[line] * real[line] + imaginary[line] * imaginary[line]
    count, picks = len(blocks.middles) - 1, blocks.picks
    for index in range(len(picks)):
        picked[index] = ratios[np.uint64(picks[index])]
    medians = picked[len(picks) :]
    _find_medians(picked, medians)
    for block in range(count):
        medians[block] = medians[block] * np.float32(1 / math.log(2)) + np.float32(1e-30)
    for block in range(count):
        first, stop = blocks.middles[block], blocks.middles[block + 1]
        floor, rise = medians[block], medians[min(block + 1, count - 1)] - medians[block]
        powers, shares = ratios[first:stop], blocks.shares[first:stop]
        for line in range(len(powers)):
            powers[line] /= floor + rise * shares[line]


@inner
def _find_medians(values: Floats, medians: Floats) -> None:
    """Of each block, within 0.2%. Bit after bit is set if no more than half lie under it, which needs no sorting."""
    medians[:] = 0
    for bit in range(30, _LAST_MEDIAN_BIT - 1, -1):
        for block in range(len(medians)):
            own, bits, under = values[block * _FLOOR_CYCLES :], bits_of(medians[block]), ZERO
            trial = of_bits(bits | 1 << bit)
            for index in range(_FLOOR_CYCLES):
                under = add_in_any_order(under, ZERO if own[index] >= trial else ONE)
            medians[block] = of_bits(bits | (under <= np.float32(_FLOOR_CYCLES // 2)) << bit)
    for block in range(len(medians)):
        medians[block] = of_bits(bits_of(medians[block]) | 1 << _LAST_MEDIAN_BIT - 1)


@lru_cache(maxsize=8)
def _floor_blocks(bins: int) -> _FloorBlocks:
    starts = [0]
    while (width := min(max(starts[-1], 2 * _FIRST_FLOOR_CYCLES), 2 * _FLOOR_CYCLES)) * 2 <= bins - starts[-1]:
        starts.append(starts[-1] + width)
    picks = np.linspace(starts, [*starts[1:], bins], _FLOOR_CYCLES, endpoint=False, axis=1).astype(np.int64)
    place = np.interp(np.arange(bins), picks.mean(axis=1), np.arange(len(picks)))
    middles = place.searchsorted(np.arange(len(picks) + 1)).astype(np.int64)
    return _FloorBlocks(picks.ravel(), middles, (place % 1).astype(np.float32))


def summits(ratios: np.ndarray, bins_per_cycle: float, min_ratio: float) -> tuple[np.ndarray, Peaks]:
    """Every local maximum of every row, in no order, and its row."""
    found = np.empty((np.count_nonzero(ratios > min_ratio), 4))
    rows, *columns = found[: _find_summits(ratios, bins_per_cycle, min_ratio, found)].T
    return rows.astype(int), Peaks(*columns)


@kernel
def _find_summits(ratios: Floats2, bins_per_cycle: float, min_ratio: float, found: Doubles2) -> int:
    count = 0
    for row in range(len(ratios)):
        lefts, tops, rights = ratios[row][1:], ratios[row][2:-1], ratios[row][3:]
        for line in range(len(tops)):
            if tops[line] > min_ratio and lefts[line] < tops[line] >= rights[line] and count < len(found):
                ratio = np.float64(tops[line])
                rise, fall = math.log(ratio / (lefts[line] + 1e-30)), math.log(ratio / (rights[line] + 1e-30))
                found[count, 0], found[count, 1] = (
                    row,
                    (line + 2 + 0.5 * (rise - fall) / (rise + fall)) / bins_per_cycle,
                )
                found[count, 2], found[count, 3] = ratio, math.sqrt(0.4 / ratio + _BEST_PRECISION_CYCLES**2)
                count += 1
    return count


def find_peaks(ratios: np.ndarray, bins_per_cycle: float, min_ratio: float, most: int) -> Peaks:
    """The lines of one spectrum, without the ripples on the skirts of stronger ones."""
    peaks = summits(ratios[None], bins_per_cycle, min_ratio)[1]
    peaks = peaks.chosen(np.argsort(-peaks.ratio)[: 3 * most])
    return peaks.chosen(np.flatnonzero(np.sqrt(peaks.ratio) > np.sqrt(skirts(peaks)) + math.sqrt(min_ratio) / 2)[:most])


def skirts(peaks: Peaks) -> np.ndarray:
    """For each peak, the most that a stronger one may put there."""
    _fill_skirts(peaks.cycles, peaks.ratio, heights := np.zeros(len(peaks.ratio)))
    return heights


@kernel
def _fill_skirts(cycles: Doubles, ratios: Doubles, heights: Doubles) -> None:
    for peak in range(len(cycles)):
        height = 0.0
        for stronger in range(peak):
            height = larger(height, _SKIRT * ratios[stronger] / ((cycles[peak] - cycles[stronger]) ** 2 + 1e-9))
        heights[peak] = height
