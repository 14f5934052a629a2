"""How plainly a fault's harmonics and sidebands stand in the envelope spectra."""

import math
from typing import NamedTuple

import numpy as np

from mskacnn.analysis.kernels import Doubles, Floats, Floats2, Ints, inner, kernel, long_kernel
from mskacnn.analysis.kernels.arithmetic import ONE, ZERO, larger, log, smaller
from mskacnn.analysis.kernels.fourier import LANES, aligned, transpose
from mskacnn.analysis.lines.results import Line
from mskacnn.analysis.lines.spectra import Spectra
from mskacnn.bearings import Bearing

MAX_SLIP = 0.02  # how far a fault's order may lie from the geometry's
HARMONICS = 6
_SLIP_COST = 0.15  # of the score, at the greatest slip
_SIDEBAND_WEIGHT = 0.5
_CAGE_WEIGHTS = (1.0, 0.5)
_CAGE_NORM = math.hypot(*_CAGE_WEIGHTS)
_NOISE_MEAN, _NOISE_DEVIATION = 0.596, 0.42  # of log(1 + ratio) where there is no line
_NO_LINE = math.expm1(_NOISE_MEAN)
_MAINS_LOBE_CYCLES = 1.5


def sideband_order(bearing: Bearing, fault: str) -> float:
    """Damage that moves through the load is struck harder once in each of its rounds."""
    return bearing.cage_order if fault == "ball" else 1.0


class Trials(NamedTuple):
    """Combs to choose from."""

    harmonics: int
    cycles: Doubles  # of the first line of each
    spacings: Doubles  # of its sidebands; empty where there are none
    weights: Doubles  # of its score


class Combs:
    """Scores sets of lines in the envelope spectra of all bands, apart from what the shaft and the mains put there."""

    def __init__(self, envelopes: Spectra, shaft_turns: float, buzz_cycles: np.ndarray) -> None:
        self._bins_per_cycle, self._ratios = envelopes.bins_per_cycle, envelopes.ratios
        bins = self._ratios.shape[1]
        self._ceiling = np.full(bins, np.inf, np.float32)
        self._ceiling[0] = self._ceiling[-1] = _NO_LINE  # lines outside the spectrum land here
        if len(buzz_cycles):
            self._ceiling[self._bins(buzz_cycles[:, None] + np.linspace(-1, 1, 9) * _MAINS_LOBE_CYCLES)] = _NO_LINE

        # A knock in each turn gives a smooth row of harmonics. So each is expected as high as its neighbours, and a
        # fault that falls on it counts only by what it adds.
        numbers = np.arange(-2, int(bins / self._bins_per_cycle / shaft_turns) + 4)
        heights = self._ratios.take(self._bins(np.maximum(np.abs(numbers), 1) * shaft_turns), axis=1)
        beside = np.maximum(heights[:, 1:-3] * heights[:, 3:-1], heights[:, :-4] * heights[:, 4:])
        own = (np.log1p(heights[:, 3:15]) - _NOISE_MEAN) / _NOISE_DEVIATION
        self.shaft_score = float(own.sum(axis=1).max() / math.sqrt(12))
        self._heights = heights_beside_shaft(envelopes, self._ceiling, np.maximum(np.sqrt(beside) - 2, 0), shaft_turns)

    def _bins(self, cycles: np.ndarray) -> np.ndarray:
        return np.minimum(np.maximum(np.rint(cycles * self._bins_per_cycle), 0), len(self._ceiling) - 1).astype(int)

    def _best(self, trials: Trials) -> tuple[float, float, int, np.ndarray]:
        """The score of the best comb in any band, its cycles, its band and the bins of its harmonics."""
        score, place, band = best_comb(self._heights, len(self._ratios), self._bins_per_cycle, trials)
        cycles = trials.cycles.item(place)
        return score, cycles, band, self._bins(np.arange(1, trials.harmonics + 1) * cycles)

    def fault_line(self, bearing: Bearing, fault: str, turns_range: tuple[float, float], turns: float | None) -> Line:
        """The best comb in any band, at any slip and at any speed in the range. `turns` gives its order."""
        order, harmonics = bearing.fault_orders[fault], len(_CAGE_WEIGHTS) if fault == "ball_mixing" else HARMONICS
        low, high = order * turns_range[0] * (1 - MAX_SLIP), order * turns_range[1] * (1 + MAX_SLIP)
        steps = math.ceil(2 * harmonics * (high - low)) + 1
        cycles = low + np.arange(steps + 1) * ((high - low) / steps)
        likeliest_turns = np.minimum(np.maximum(cycles / order, turns_range[0]), turns_range[1])
        has_sides = fault in (bearing.rotating_race, "ball")
        spacings = sideband_order(bearing, fault) * likeliest_turns if has_sides else cycles[:0]
        # One race's sidebands can pose as the other race with much slip, so much slip counts against a comb.
        weights = 1 - _SLIP_COST / MAX_SLIP**2 * np.square(cycles / (order * likeliest_turns) - 1)
        score, best_cycles, band, bins = self._best(Trials(harmonics, cycles, spacings, weights))
        level_db = _db(np.minimum(self._ratios[band].take(bins), self._ceiling.take(bins)).max())
        return Line(best_cycles / turns if turns else order, level_db, score)

    def any_rhythm(self, peak_cycles: np.ndarray, turns: float) -> Line:
        """The best comb that has one of these peaks among its first three lines, whatever it may come from."""
        seeds = np.append(peak_cycles[:, None] / np.arange(1, 4), turns)
        seeds = seeds[seeds >= turns]  # slower ones are the cage's, or too close together to tell
        cycles = (seeds[:, None] + np.arange(-2, 3) / 8).ravel()
        score, best_cycles, band, bins = self._best(Trials(HARMONICS, cycles, cycles[:0], np.ones_like(cycles)))
        level_db = _db(math.expm1(self._heights[bins, band].max() * _NOISE_DEVIATION + _NOISE_MEAN))
        return Line(best_cycles / turns, level_db, score)


def heights_beside_shaft(envelopes: Spectra, ceiling: np.ndarray, shaft: np.ndarray, turns: float) -> np.ndarray:
    """In standard deviations of noise. `shaft` is `[bands, harmonics]`, the ratio that the shaft is expected to add.

    Combs read each bin many times, and all bands at once. So these are `[bins, bands]`, with silent bands after them.
    """
    bands, bins = envelopes.ratios.shape
    width, order_bins = -(-bands // LANES) * LANES, min(math.ceil(turns * envelopes.bins_per_cycle), bins)
    heights, one_order = aligned(bins + 2 * LANES, width), aligned(width + 1, (order_bins // LANES + 2) * LANES)
    one_order[bands:] = -_NOISE_MEAN / _NOISE_DEVIATION
    _fill_heights(*envelopes, ceiling, shaft, turns, one_order, heights)
    return heights[:bins]


@long_kernel
def _fill_heights(
    ratios: Floats2,
    bins_per_cycle: float,
    ceiling: Floats,
    shaft: Floats2,
    turns: float,
    one_order: Floats2,
    heights: Floats2,
) -> None:
    """An order of the shaft at a time. The logarithm lets no single line rule."""
    first, width = 0, heights.shape[1]
    for number in range(shaft.shape[1]):
        stop = min(math.ceil((number + 0.5) * turns * bins_per_cycle), len(ceiling))
        ceilings = ceiling[first : first + (stop - first + LANES - 1) // LANES * LANES]
        nearness, off_bins = one_order[width], np.float32(first - number * turns * bins_per_cycle)
        for line in range(len(ceilings)):
            blur_bins = np.float32(bins_per_cycle + 3e-4 * first) + np.float32(3e-4) * np.float32(line)
            away = np.square((off_bins + np.float32(line)) / blur_bins)
            nearness[line] = ONE / (ONE + np.square(away / np.float32(0.7**2))) + np.float32(0.02) / (ONE + away)
        for band in range(len(ratios)):
            own, level, row = ratios[band][first:], shaft[band, number], one_order[band]
            for line in range(len(ceilings)):
                height = log(ONE + smaller(own[line], ceilings[line]) / (ONE + level * nearness[line]))
                row[line] = (height - np.float32(_NOISE_MEAN)) * np.float32(1 / _NOISE_DEVIATION)
        for line in range(0, stop - first, LANES):
            for band in range(0, width, LANES):
                transpose(one_order[band][line:], one_order.shape[1], heights[first + line][band:], width)
        first = stop


def best_comb(heights: np.ndarray, bands: int, bins_per_cycle: float, trials: Trials) -> tuple[float, int, int]:
    """Its score, its place among the trials and its band."""
    best, starts = np.zeros(2, np.int64), np.zeros(3 * HARMONICS, np.int64)
    score = _find_best_comb(heights.ravel(), heights.shape[1], bands, bins_per_cycle, trials, starts, best)
    return score, best.item(0), best.item(1)


@kernel
def _find_best_comb(
    heights: Floats, width: int, bands: int, bins_per_cycle: float, trials: Trials, starts: Ints, best: Ints
) -> float:
    best_score, has_sides = -math.inf, len(trials.spacings) > 0
    for place in range(len(trials.cycles)):
        _find_starts(trials, place, bins_per_cycle, len(heights) // width, width, starts)
        # Each case gets a loop of its own, with no branch in it.
        if trials.harmonics < HARMONICS:
            score = _highest_score(heights, starts, width, True, False)
        elif has_sides:
            score = _highest_score(heights, starts, width, False, True)
        else:
            score = _highest_score(heights, starts, width, False, False)
        if score * trials.weights[place] > best_score:
            best_score, best[0] = score * trials.weights[place], place
    _find_starts(trials, best[0], bins_per_cycle, len(heights) // width, width, starts)
    highest = np.float32(-math.inf)
    for band in range(bands):
        score = _score(heights, starts, band, trials.harmonics < HARMONICS, has_sides)
        if score > highest:
            highest, best[1] = score, band
    return best_score


@inner
def _find_starts(trials: Trials, place: int, bins_per_cycle: float, bins: int, width: int, starts: Ints) -> None:
    """Where the heights of a comb's harmonics are, and then those of their sidebands."""
    for side in range(3 if len(trials.spacings) else 1):
        shift = (2 * side - 3) * trials.spacings[place] if side else 0.0
        for harmonic in range(HARMONICS):
            line = np.rint(((harmonic + 1) * trials.cycles[place] + shift) * bins_per_cycle)
            starts[side * HARMONICS + harmonic] = width * int(smaller(larger(line, 0.0), bins - 1.0))


@inner
def _highest_score(heights: Floats, starts: Ints, width: int, is_cage: bool, has_sides: bool) -> np.float32:
    highest = np.float32(-1e9)
    for band in range(width):
        highest = larger(highest, _score(heights, starts, band, is_cage, has_sides))
    return highest


@inner
def _score(heights: Floats, starts: Ints, band: int, is_cage: bool, has_sides: bool) -> np.float32:
    def height(line: int) -> np.float32:
        return heights[np.uint64(starts[line] + band)]

    if is_cage:
        both = np.float32(_CAGE_WEIGHTS[0]) * height(0) + np.float32(_CAGE_WEIGHTS[1]) * height(1)
        return both * np.float32(1 / _CAGE_NORM)
    # A good bearing swells gently as each ball passes, and any machine has a stray line. Only impacts give many
    # harmonics, so the strongest does not count.
    whole, strongest = ZERO, height(0)
    for line in range(HARMONICS):
        whole, strongest = whole + height(line), larger(strongest, height(line))
    # Every second or third harmonic alone is another, faster rhythm.
    apart = whole - larger(height(1) + height(3) + height(5), height(2) + height(5))
    total = smaller(whole - strongest, apart + apart)
    score = total * np.float32(1 / math.sqrt(HARMONICS - 1))
    if not has_sides:
        return score
    beside = ZERO
    for line in range(HARMONICS, 3 * HARMONICS):
        beside += height(line)
    total += smaller(np.float32(_SIDEBAND_WEIGHT) * beside, total)  # sidebands alone are no fault
    return larger(score, total * np.float32(1 / math.sqrt(HARMONICS - 1 + 2 * HARMONICS * _SIDEBAND_WEIGHT**2)))


def _db(ratio: float) -> float:
    return 10 * math.log10(max(ratio, 1))
