"""The shaft's speed, from the peaks of the plain and the envelope spectrum.

A fault at 3.05 orders looks like the third harmonic of a shaft that runs 2% faster, so speed and fault are sought
together. A guess at both takes each peak for one of three things: a harmonic of the shaft, a line of that fault, or a
stray. Expectation-maximisation refines every guess, and its score is the log of its odds against strays alone.
"""

import math
from typing import NamedTuple

import numpy as np

from mskacnn.analysis.kernels import Doubles2, Floats, Floats2, inner, kernel
from mskacnn.analysis.kernels.arithmetic import HALF, ONE, ZERO, add_in_any_order, exp, larger, log, smaller, total_of
from mskacnn.analysis.lines.combs import MAX_SLIP, sideband_order
from mskacnn.analysis.lines.spectra import Peaks
from mskacnn.bearings import Bearing

_SURE_RATIO = 13.0  # a peak of this height is as likely a line as noise
_LINE_WIDTH = 2e-4  # of its frequency: what tracking leaves of the speed's wander
_SLIP_SPREAD = 0.008
_SLACKS = (0.003, 0.0005, 0.0)  # of a peak's frequency, in each round, since a first guess is rough
_MAINS_ODDS = 0.02  # the mains explain a peak on their harmonics better than chance does
_FAR_SPEEDS = (0.4, 2.5)  # times the range, tried in case the stated speed is wrong
_FAR_LEAD = 1.5  # how many times the score of any near speed a far one needs
_PLAIN_RATIO = 300.0  # unbalance that shows this plainly needs no harmonics
_MIN_SUPPORT = 5.0
_SURE_LEAD = 5.0  # over every other speed
_SAME_SPEED = 0.005
_MAX_ERROR = 0.003
_SEEDS = 10


class Speed(NamedTuple):
    turns: float  # in the span, by the likeliest guess
    is_sure: bool
    score: float = 0.0


class Fits(NamedTuple):
    turns: np.ndarray
    score: np.ndarray
    is_supported: np.ndarray  # by enough peaks, a low harmonic among them, and precisely
    first_ratio: np.ndarray  # the height of the shaft's own peak in the plain spectrum


class WeighedPeaks(NamedTuple):
    """The peaks of both spectra, side by side."""

    plain_peaks: int  # so many of the first
    range_variance: float
    cycles: Floats
    variance: Floats
    is_real: Floats  # from 0 to 1
    own_ratio: Floats  # 0 for a line of the mains
    weight: Floats
    odds: Floats  # against a stray, of a peak that lies right on a line

    @staticmethod
    def of(spectra: tuple[Peaks, Peaks], is_mains: np.ndarray, turns_range: tuple[float, float]) -> WeighedPeaks:
        cycles, ratio, error = np.concatenate(spectra, axis=1, dtype=np.float32)
        variance = error**2 + (_LINE_WIDTH * cycles) ** 2
        # Peaks count by their amplitude, so that the strongest must be well explained.
        tops = np.concatenate([np.full(len(each.ratio), each.ratio.max(initial=10), np.float32) for each in spectra])
        is_real = 1 / (1 + np.exp(np.maximum(_SURE_RATIO - ratio, -20)))
        weight = is_real * np.maximum(np.sqrt(ratio / tops) * np.log10(tops) ** 1.5, 0.3)
        knee = 4 * float(turns_range[1])  # strays thin out above a few orders
        strays = 1 / (cycles + knee) / math.log1p(max(cycles.max(), 5 * knee) / knee)
        odds = np.where(is_mains, _MAINS_ODDS, 1).astype(np.float32) / (strays * np.sqrt(2 * np.pi * variance))
        range_variance = (turns_range[1] - turns_range[0]) ** 2 / (2 * np.pi)
        return WeighedPeaks(
            len(spectra[0].cycles), range_variance, cycles, variance, is_real, ratio * ~is_mains, weight, odds
        )


def refine(weighed: WeighedPeaks, guesses: np.ndarray) -> Fits:
    """Each guess is a row: its turns, the fault's cycles, its order (0 for no fault) and that of its sidebands."""
    fits = np.empty((4, len(guesses)))
    _refine_all(weighed, np.ascontiguousarray(guesses, np.float32), fits)
    return Fits(fits[0], fits[1], fits[2] > 0, fits[3])


class _Guess(NamedTuple):
    first_turns: np.float32  # this and the next decide which line each peak would be
    first_fault_cycles: np.float32
    sideband_order: np.float32
    turns: np.float32
    fault_cycles: np.float32


class _Mixture(NamedTuple):
    """What a guess expects of the peaks of one spectrum."""

    shaft_share: float
    fault_share: float
    mean_number: float  # of the shaft's harmonic
    mean_harmonic: float  # of the fault's
    mean_side: float


@kernel
def _refine_all(weighed: WeighedPeaks, guesses: Floats2, fits: Doubles2) -> None:
    for index in range(len(guesses)):
        turns, fault_cycles, order, spacing = guesses[index, 0], guesses[index, 1], guesses[index, 2], guesses[index, 3]
        guess, has_fault = _Guess(turns, fault_cycles, spacing, turns, fault_cycles), 1.0 if order > 0 else 0.0
        slip_precision = has_fault / (_SLIP_SPREAD * fault_cycles) ** 2
        plain = envelope = _Mixture(1 / 3, has_fault / 3, 8.0, 3.0, 0.5)
        for slack in _SLACKS:
            plain, one, found = _weigh(weighed, 0, weighed.plain_peaks, guess, plain, slack)
            envelope, other, more = _weigh(weighed, weighed.plain_peaks, len(weighed.cycles), guess, envelope, slack)

            # Weighted least squares in both frequencies, which the slip's spread ties together.
            slip = guess.fault_cycles - order * guess.turns
            tt = one[0] + other[0] + slip_precision * order**2 + 1 / weighed.range_variance
            tf = one[1] + other[1] - slip_precision * order
            ff = one[2] + other[2] + slip_precision + 1 - has_fault
            t, f = one[3] + other[3] + slip_precision * order * slip, one[4] + other[4] - slip_precision * slip
            determinant = tt * ff - tf**2
            new_turns = guess.turns + np.float32((t * ff - f * tf) / determinant)
            new_cycles = guess.fault_cycles + np.float32((f * tt - t * tf) / determinant)
            guess = _Guess(turns, fault_cycles, spacing, new_turns, new_cycles)
        # A guess pays for its slip, and for how finely its frequencies had to be chosen.
        fineness = determinant * weighed.range_variance / (slip_precision + 1 - has_fault)
        cost = (slip_precision * slip**2 + math.log(fineness)) / 2
        # High harmonics alone fit too many speeds, and the weights would let a strong stray vouch for a guess.
        is_supported = (
            found.support + more.support - cost > _MIN_SUPPORT
            and max(found.low_ratio, more.low_ratio) > _SURE_RATIO
            and math.sqrt(ff / determinant) < _MAX_ERROR * guess.turns
        )
        fits[0, index], fits[1, index] = guess.turns, found.score + more.score - cost
        fits[2, index], fits[3, index] = is_supported or found.first_ratio > _PLAIN_RATIO, found.first_ratio


class _Found(NamedTuple):
    score: np.float32
    support: np.float32  # as the score, but all real peaks count alike
    low_ratio: np.float32  # the height of the shaft's first two harmonics
    first_ratio: np.float32


@inner
def _weigh(
    weighed: WeighedPeaks, first: int, stop: int, guess: _Guess, mixture: _Mixture, slack: float
) -> tuple[_Mixture, tuple[np.float32, ...], _Found]:
    """Shares out the peaks of one spectrum. Returns the mixture that they suggest, and the sums of least squares."""
    shaft_share, fault_share, mean_number, mean_harmonic, mean_side = mixture
    stray_share = np.float32(1 - shaft_share - fault_share)
    # Harmonics and sidebands grow rarer geometrically.
    side_fade = mean_side / (math.sqrt(1 + mean_side**2) + 1)
    number_fall, harmonic_fall = log(np.float32(1 - 1 / mean_number)), log(np.float32(1 - 1 / mean_harmonic))
    side_fall, shaft_odds = log(np.float32(side_fade)), np.float32(shaft_share / mean_number)
    fault_odds = np.float32(fault_share / mean_harmonic * (1 - side_fade) / (1 + side_fade))
    shafts = faults = numbers = harmonics = sides = tt = tf = ff = t = f = ZERO
    score = support = low_ratio = first_ratio = ZERO
    for index in range(stop - first):
        peak = np.uint64(first + index)
        cycles, variance, weight = weighed.cycles[peak], weighed.variance[peak], weighed.weight[peak]
        number = larger(np.rint(cycles / guess.first_turns), ONE)
        harmonic = larger(np.rint(cycles / guess.first_fault_cycles), ONE)
        side = np.rint((cycles - harmonic * guess.first_fault_cycles) / (guess.first_turns * guess.sideband_order))
        side_turns = side * guess.sideband_order
        shaft_miss = cycles - number * guess.turns
        fault_miss = cycles - harmonic * guess.fault_cycles - side_turns * guess.turns
        spread = np.float32(5) * variance + np.square(np.float32(slack) * cycles)
        shaft = shaft_odds * weighed.odds[peak] * _on_line((number - ONE) * number_fall, shaft_miss, spread)
        rarity = (harmonic - ONE) * harmonic_fall + abs(side) * side_fall
        fault = fault_odds * weighed.odds[peak] * _on_line(rarity, fault_miss, spread)
        odds = stray_share + shaft + fault
        shaft, fault = shaft / odds, fault / odds

        shafts, numbers = add_in_any_order(shafts, weight * shaft), add_in_any_order(numbers, weight * shaft * number)
        faults, sides = add_in_any_order(faults, weight * fault), add_in_any_order(sides, weight * fault * abs(side))
        harmonics = add_in_any_order(harmonics, weight * fault * harmonic)
        precision = smaller(weight, ONE) / variance
        of_shaft, of_side, of_fault = (
            precision * shaft * number,
            precision * fault * side_turns,
            precision * fault * harmonic,
        )
        tt, tf = (
            add_in_any_order(tt, of_shaft * number + of_side * side_turns),
            add_in_any_order(tf, of_side * harmonic),
        )
        ff, f = add_in_any_order(ff, of_fault * harmonic), add_in_any_order(f, of_fault * fault_miss)
        t = add_in_any_order(t, of_shaft * shaft_miss + of_side * fault_miss)

        gain, height = log(odds), weighed.own_ratio[peak] * np.float32(shaft > HALF)
        score, support = (
            add_in_any_order(score, gain * weight),
            add_in_any_order(support, gain * weighed.is_real[peak]),
        )
        low_ratio = larger(low_ratio, height * np.float32(number <= np.float32(2)))
        first_ratio = larger(first_ratio, height * np.float32(number == ONE))
    # Each prior counts as one peak.
    weights = np.float64(total_of(weighed.weight[first:stop])) + 2
    suggested = _Mixture(
        (np.float64(shafts) + 0.5) / weights,
        (np.float64(faults) + 0.5) / weights if fault_share else 0.0,
        (np.float64(numbers) + 4) / (np.float64(shafts) + 1),
        (np.float64(harmonics) + 3) / (np.float64(faults) + 1),
        (np.float64(sides) + 0.5) / (np.float64(faults) + 1),
    )
    return suggested, (tt, tf, ff, t, f), _Found(score, support, low_ratio, first_ratio)


@inner
def _on_line(log_rarity: np.float32, miss: np.float32, spread: np.float32) -> np.float32:
    """The tails are heavy, since neighbours pull a peak aside."""
    nearness = spread / (spread + miss * miss)
    return larger(exp(log_rarity) * nearness * nearness * nearness, np.float32(1e-20))


def find_speed(
    plain: Peaks,
    envelope: Peaks,
    is_mains: np.ndarray,
    *,
    turns_range: tuple[float, float],
    bearing: Bearing | None,
    look_far: bool,
) -> Speed:
    """`is_mains` marks the plain peaks and then the envelope's. `look_far` also tries speeds outside the range."""
    fewest, most = turns_range
    middle = (fewest + most) / 2
    if not len(is_mains):
        return Speed(middle, False)
    weighed = WeighedPeaks.of((plain, envelope), is_mains, turns_range)

    def is_near(turns: np.ndarray) -> np.ndarray:
        return (turns >= fewest) & (turns <= most)

    # Near speeds may show in any harmonic. Far ones must show in one of the first two.
    strongest = np.concatenate([plain.cycles[:_SEEDS], envelope.cycles[:_SEEDS]])
    high = (strongest[:, None] / np.arange(1, 13)).ravel()
    low = (np.concatenate([plain.cycles, envelope.cycles]) / np.arange(1, 3)[:, None]).ravel()
    slowest, fastest = np.multiply(turns_range, _FAR_SPEEDS if look_far else 1)
    seeds = _distinct(np.concatenate([low[(low > slowest) & (low < fastest)], high[is_near(high)], [middle]]))
    fits = refine(weighed, seeds[:, None] * (1, 100, 0, 0) + (0, 0, 0, 1))
    if bearing is not None:
        ranked = fits.turns[np.argsort(-fits.score)]
        likely = np.append(_distinct(ranked[is_near(ranked)])[:_SEEDS], _distinct(ranked[~is_near(ranked)])[:3])
        if rows := _fault_guesses(bearing, envelope, likely, turns_range):
            fits = Fits(*map(np.concatenate, zip(fits, refine(weighed, np.array(rows)), strict=True)))

    def best_of(chosen: np.ndarray) -> tuple[int, float, bool]:
        scores = np.where(chosen, fits.score, -np.inf)
        best = int(scores.argmax())
        rival = scores[np.abs(fits.turns / fits.turns[best] - 1) > _SAME_SPEED].max(initial=0)
        return best, scores[best], bool(scores[best] > rival + _SURE_LEAD and fits.is_supported[best])

    near, near_score, near_is_sure = best_of(is_near(fits.turns))
    far, far_score, far_is_sure = best_of(~is_near(fits.turns) & look_far)
    if far_score > _FAR_LEAD * max(near_score, 0) + _SURE_LEAD and fits.first_ratio[near] < _PLAIN_RATIO:
        # To send a part back for its speed takes the shaft's own peak, stronger than any other that could be it.
        rivals = plain.ratio[(plain.cycles < 1.5 * max(most, fits.turns[far])) & ~is_mains[: len(plain.ratio)]]
        may_be_harmonic = is_near(fits.turns[far] / 2)
        if (
            far_is_sure
            and not may_be_harmonic
            and fits.first_ratio[far] > max(0.9 * rivals.max(initial=0), _PLAIN_RATIO)
        ):
            return Speed(float(fits.turns[far]), True, far_score)
        if not (near_is_sure and fits.first_ratio[near]):
            return Speed(float(fits.turns[far]), False)
    return Speed(float(fits.turns[near]) if np.isfinite(near_score) else middle, near_is_sure, near_score)


def _fault_guesses(
    bearing: Bearing, envelope: Peaks, likely_turns: np.ndarray, turns_range: tuple[float, float]
) -> list[tuple[float, float, float, float]]:
    """Each strong peak as a fault's low harmonic, at every likely speed that fits and at the speed that it implies."""
    rows = []
    rates = _distinct((envelope.cycles[:_SEEDS, None] / np.arange(1, 4)).ravel()).tolist()
    speeds = likely_turns.tolist()
    slowest, fastest = min([*speeds, turns_range[0]]) * (1 - MAX_SLIP), max([*speeds, turns_range[1]]) * (1 + MAX_SLIP)
    for fault, order in bearing.fault_orders.items():
        spacing = sideband_order(bearing, fault)
        for cycles in rates:
            if not slowest < (implied := cycles / order) < fastest:
                continue
            fitting = [turns for turns in speeds if abs(implied - turns) < MAX_SLIP * turns][:3]
            rows += [(turns, cycles, order, spacing) for turns in fitting]
            if turns_range[0] < implied < turns_range[1]:
                rows.append((implied, cycles, order, spacing))
    return rows


def _distinct(values: np.ndarray) -> np.ndarray:
    """The first of those within about 0.2% of each other, in their order."""
    firsts: dict[float, float] = {}
    for step, value in zip(np.rint(np.log(values) / 0.002).tolist(), values.tolist(), strict=True):
        firsts.setdefault(step, value)
    return np.array(list(firsts.values()))
