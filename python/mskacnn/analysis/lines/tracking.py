"""Order tracking: follows the speed through a span, and resamples to even angles so that lines stay sharp."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from mskacnn.analysis.kernels import Doubles, Doubles2, Floats, Floats2, Ints, inner, kernel, long_kernel
from mskacnn.analysis.kernels.arithmetic import ONE, ZERO, add_in_any_order, copy, exp
from mskacnn.analysis.kernels.fourier import Fourier, backward, fast_length, forward, fourier_of
from mskacnn.analysis.lines.mains import is_hum
from mskacnn.analysis.lines.spectra import Peaks, ratio_spectra, summits

MAX_DRIFT = 0.12  # of the speed, from one end of a span to the other
_MIN_SEGMENT_TURNS = 7
_MIN_RATIO = 7.0
_PEAKS_PER_SEGMENT = 8
_WANDER = 0.003  # the usual departure from an even drift
_HARMLESS_TURNS = 0.004  # an error of angle that blurs no line
_MIN_SHARPENING = 1.5  # summed over the lines, in natural logarithms of power; chance gives less
_PASSES = 2
_COURSE_POINTS = 4096
_DRIFT_STEPS = 30  # to either side
_SLACKS = (_WANDER, _WANDER / 2, _WANDER / 4, 0.0)  # in each round of the fit


class Sightings(NamedTuple):
    """The peaks of all segments, the plain signal's and the envelopes' each in the order of their segments."""

    segment: Ints
    is_plain: Ints
    place: Doubles  # the logarithm of the frequency
    variance: Doubles  # of the place
    strength: Doubles


def even_angle_times(speeds: np.ndarray, points: int) -> np.ndarray:
    """When the shaft passes each of so many even angles, as shares of the span.

    `speeds` are in any unit, at evenly spaced times from the span's start to its end.
    """
    times = np.empty(points)
    _fill_times(np.ascontiguousarray(speeds, float), np.empty(min(points, _COURSE_POINTS) + 1), times)
    return times


@kernel
def _fill_times(speeds: Doubles, angles: Doubles, times: Doubles) -> None:
    steps, last = len(angles) - 1, len(speeds) - 1
    angles[0] = 0
    for step in range(steps):
        place = (step + 0.5) * (last / steps)
        before = int(place)
        speed = speeds[before] + (place - before) * (speeds[min(before + 1, last)] - speeds[before])
        angles[step + 1] = angles[step] + speed
    point, spacing = 0, angles[steps] / len(times)
    for step in range(steps):
        slope = 1 / (steps * (angles[step + 1] - angles[step]))
        while point < len(times) and (point * spacing < angles[step + 1] or step == steps - 1):
            times[point] = step / steps + (point * spacing - angles[step]) * slope
            point += 1


def resample_to_angle(signals: np.ndarray, speeds: np.ndarray, *, oversampling: int = 2) -> np.ndarray:
    """Resample `signals` along the last axis to as many points at equal shaft angles, given the profile `speeds`.

    The interpolation is cubic, so without `oversampling` it keeps only what lies under a third of the sample rate.
    """
    points = signals.shape[-1]
    rows = np.ascontiguousarray(signals, np.float32).reshape(-1, points)
    if oversampling > 1:
        half = fast_length(points) // 2
        finer, lines = np.empty((len(rows), 2 * oversampling * half), np.float32), np.empty((2, half + 1), np.float32)
        _oversample(rows, fourier_of(half), fourier_of(oversampling * half), lines, finer)
        rows = finer
    result = np.empty((len(rows), points), np.float32)
    _interpolate(rows, even_angle_times(speeds, points), oversampling * points, result)
    return result.reshape(signals.shape)


@long_kernel
def _oversample(rows: Floats2, coarse: Fourier, fine: Fourier, lines: Floats2, finer: Floats2) -> None:
    for row in range(len(rows)):
        copy(rows[row], coarse.samples[: rows.shape[1]])
        forward(coarse, rows.shape[1], lines[0], lines[1])
        for part in range(2):
            scaled = lines[part]
            for line in range(len(scaled)):
                scaled[line] *= np.float32(1 / coarse.points)
        backward(fine, lines[0], lines[1], finer[row])


@long_kernel
def _interpolate(rows: Floats2, times: Doubles, span_points: int, result: Floats2) -> None:
    last = rows.shape[1] - 1
    for point in range(len(times)):
        place = times[point] * span_points
        before = min(int(place), last) if 0 < place < span_points else 0
        part = np.float32(place - before)
        rest, half = ONE - part, np.float32(0.5)
        weights = (-half * part * rest * rest, _near_weight(part), _near_weight(rest), -half * rest * part * part)
        places = (max(before - 1, 0), before, min(before + 1, last), min(before + 2, last))
        for row in range(len(rows)):
            total = ZERO
            for tap in range(4):
                total += weights[tap] * rows[row, np.uint64(places[tap])]
            result[row, point] = total


@inner
def _near_weight(distance: np.float32) -> np.float32:
    return ONE + distance * distance * (np.float32(1.5) * distance - np.float32(2.5))


def follow_speed(signals: np.ndarray, turns: float, duration_s: float) -> np.ndarray | None:
    """The speed over its mean at evenly spaced times, or None where no course beats a steady one.

    Row 0 is the plain signal, the others are envelopes, and `turns` need only be rough. All lines move with the
    shaft, so it does not matter whose they are.
    """
    found, sharpness, tracked = None, None, signals
    for _ in range(_PASSES):
        speeds = _fit_course(tracked, turns, duration_s)
        if np.std(np.cumsum(speeds - 1)) * turns / len(speeds) < _HARMLESS_TURNS:
            break
        speeds = speeds if found is None else speeds * found
        sharpness = _sharpness(signals, turns) if sharpness is None else sharpness
        tracked = resample_to_angle(signals, speeds, oversampling=1)
        sharpened = _sharpness(tracked, turns)
        if sharpened < sharpness + _MIN_SHARPENING:
            break
        found, sharpness = speeds, sharpened
    return found


def _sharpness(signals: np.ndarray, turns: float) -> float:
    """The height of the strongest line in each order, summed."""
    ratios, bins_per_cycle = ratio_spectra(signals)
    starts = np.arange(0.5 * turns * bins_per_cycle, ratios.shape[1] - 1, turns * bins_per_cycle).astype(int)
    tops = np.maximum.reduceat(ratios, starts, axis=1)
    return float(np.log(np.maximum([tops[0], tops[1:].max(axis=0)], 10)).sum())


def _fit_course(signals: np.ndarray, turns: float, duration_s: float) -> np.ndarray:
    """Each pair of like peaks in two segments says how much the speed changed between them."""
    hops = max(round(2 * turns / max(_MIN_SEGMENT_TURNS, 1.8 * math.sqrt(turns))), 3)
    segment, is_plain, peaks = _segment_peaks(signals, hops, turns, duration_s)
    variance, strength = np.square(peaks.error_cycles / peaks.cycles), np.log(peaks.ratio / (_MIN_RATIO / 1.5))
    kinds = (segment.astype(np.int64), is_plain.astype(np.int64))
    course = fit_course(Sightings(*kinds, np.log(peaks.cycles), variance, strength), hops)
    times = course_times(hops)
    slope = (times @ course) / (times @ times) / hops
    speeds = np.exp(np.concatenate([[course[0] - slope], course, [course[-1] + slope]]))
    return speeds / speeds.mean()


def course_times(hops: int) -> np.ndarray:
    """The middles of the segments, as shares of the span from its middle."""
    return np.arange(1, hops) / hops - 0.5


@lru_cache(maxsize=8)
def course_pull(hops: int) -> np.ndarray:
    """Towards an even drift, where the peaks say little."""
    even = np.stack([np.ones(hops - 1), course_times(hops)], axis=1)
    return (np.eye(hops - 1) - even @ np.linalg.pinv(even)) / _WANDER**2 + np.eye(hops - 1) / MAX_DRIFT**2


def fit_course(seen: Sightings, hops: int) -> np.ndarray:
    """The logarithm of the speed in each segment. The pairs vote for an even drift, and robust least squares follow."""
    most = len(seen.place) ** 2 // 2
    pairs = _Pairs(*np.empty((2, most), np.int64), *np.empty((4, most), np.float32))
    course, system = course_times(hops), np.empty((hops - 1, hops))
    _fit_pairs(seen, pairs, course_pull(hops), system, course)
    return course


class _Pairs(NamedTuple):
    later: Ints  # this and the next are segments
    earlier: Ints
    apart: Floats  # as a share of the span
    change: Floats
    variance: Floats
    strength: Floats


@long_kernel
def _fit_pairs(seen: Sightings, pairs: _Pairs, pull: Doubles2, system: Doubles2, course: Doubles) -> None:
    """`course` comes as the times of the segments."""
    segments = len(course)
    count = _find_pairs(seen, segments + 1, pairs)
    drift = _likeliest_drift(pairs, count)
    for segment in range(segments):
        course[segment] *= drift
    for slack in _SLACKS:
        for segment in range(segments):
            copy(pull[segment], system[segment][:segments])
            system[segment, segments] = 0
        for pair in range(count):
            later, earlier, change = pairs.later[pair], pairs.earlier[pair], pairs.change[pair]
            miss, variance = change - (course[later] - course[earlier]), pairs.variance[pair]
            weight = exp(np.float32(-(miss**2) / (8 * (variance + slack**2)))) * min(pairs.strength[pair], 1)
            weight *= 2 / (variance * (segments + 1))
            for one, other, push in ((later, earlier, change), (earlier, later, -change)):
                system[one, one] += weight
                system[one, other] -= weight
                system[one, segments] += weight * push
        _solve(system, course)


@inner
def _find_pairs(seen: Sightings, hops: int, pairs: _Pairs) -> int:
    count = 0
    for later in range(len(seen.place)):
        for earlier in range(later):
            apart, change = (
                (seen.segment[later] - seen.segment[earlier]) / hops,
                seen.place[later] - seen.place[earlier],
            )
            if (
                (abs(change) < MAX_DRIFT * apart + _WANDER)
                & (apart > 0)
                & (seen.is_plain[later] == seen.is_plain[earlier])
            ):
                pairs.later[count], pairs.earlier[count] = seen.segment[later], seen.segment[earlier]
                pairs.apart[count], pairs.change[count] = apart, change
                pairs.variance[count] = seen.variance[later] + seen.variance[earlier]
                pairs.strength[count] = min(seen.strength[later], seen.strength[earlier])
                count += 1
    return count


@inner
def _likeliest_drift(pairs: _Pairs, count: int) -> np.float32:
    best_drift = most_votes = ZERO
    for step in range(-_DRIFT_STEPS, _DRIFT_STEPS + 1):
        drift, votes = np.float32(step * MAX_DRIFT / _DRIFT_STEPS), ZERO
        for pair in range(count):
            spread = np.float32(2) * pairs.variance[pair] + np.float32(_WANDER**2)
            nearness = spread / (spread + np.square(pairs.change[pair] - drift * pairs.apart[pair]))
            votes = add_in_any_order(votes, nearness * nearness * pairs.strength[pair])
        if votes > most_votes:
            best_drift, most_votes = drift, votes
    return best_drift


@inner
def _solve(system: Doubles2, unknowns: Doubles) -> None:
    """The last column is the right side. The rest is positive definite, so it needs no pivots."""
    count = len(unknowns)
    for pivot in range(count):
        for row in range(count):
            factor = system[row, pivot] / system[pivot, pivot] if row != pivot else 0.0
            for column in range(pivot, count + 1):
                system[row, column] -= factor * system[pivot, column]
    for row in range(count):
        unknowns[row] = system[row, count] / system[row, row]


def _segment_peaks(
    signals: np.ndarray, hops: int, turns: float, duration_s: float
) -> tuple[np.ndarray, np.ndarray, Peaks]:
    """The strongest peaks of half-overlapping segments: their segment, whether they are row 0's, and themselves."""
    hop = signals.shape[1] // hops
    halves = signals[:, : hops * hop].reshape(len(signals), hops, hop)
    segments = np.concatenate([halves[:, :-1], halves[:, 1:]], axis=2)
    ratios, bins_per_cycle = ratio_spectra(segments.reshape(-1, 2 * hop))
    ratios = ratios.reshape(len(signals), hops - 1, -1)
    rows, peaks = summits(np.vstack([ratios[0], ratios[1:].max(axis=0)]), bins_per_cycle, _MIN_RATIO)
    usable = (peaks.cycles > 1.5 * turns / hops) & ~((rows < hops - 1) & is_hum(peaks, 2 * duration_s / hops))
    rows, peaks = rows[usable], peaks.chosen(usable)
    order = np.lexsort((-peaks.ratio, rows))
    order = order[np.arange(len(order)) - np.searchsorted(rows[order], rows[order]) < _PEAKS_PER_SEGMENT]
    return rows[order] % (hops - 1), rows[order] < hops - 1, peaks.chosen(order)
