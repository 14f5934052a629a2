"""The compiled loops of `analysis.lines` in NumPy and SciPy: float32, batched, and with quick lengths.

Tests hold the kernels against these, and the benchmarks' scripts seek their lines with them.
"""

import math
import sys
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import numpy as np
from scipy import fft

from mskacnn.analysis.kernels.fourier import fast_length
from mskacnn.analysis.lines import combs, envelopes, spectra, speed, tracking
from mskacnn.analysis.lines.envelopes import sine_taper


def centred(span):
    samples = span / (max(span.max(), -span.min()) or np.float32(1))
    samples -= samples.mean()
    return samples


def transformed(span):
    samples, points = centred(span), math.ceil(envelopes._FADE_SHARE * len(span))
    fade = sine_taper(2 * points)[:points] ** 2
    samples[:points] *= fade
    samples[-points:] *= fade[::-1]
    return envelopes.Transformed(fft.rfft(samples, length := fast_length(len(span))), length, len(span))


def slow_signals(span, top_cycles, whitening):
    bands, step, kept, envelope_points, slow_points, span_points = envelopes.SlowSizes.of(span, top_cycles)
    spectrum, block_bins = span.spectrum, whitening.block_bins
    blocks = np.pad(spectrum, (0, -len(spectrum) % block_bins), "reflect").reshape(-1, block_bins)
    amplitude = np.abs(blocks)
    noise = np.sqrt(amplitude).mean(axis=1, keepdims=True) ** 2 + np.float32(1e-20)
    whitened = (blocks * (1 / np.maximum(noise, amplitude / np.float32(whitening.tone_ceiling)))).ravel()
    pieces = np.lib.stride_tricks.sliding_window_view(whitened, 2 * step)[::step][:bands]
    power = np.abs(fft.ifft(pieces * sine_taper(2 * step), envelope_points))
    power /= power.mean(axis=1, keepdims=True) + np.float32(1e-30)
    power *= power
    power /= 1 + power / np.float32(envelopes._KNOCK_CEILING)
    rhythms = np.vstack([spectrum[:kept], fft.rfft(power)[:, :kept]])
    rhythms[:, 0] = 0
    return fft.irfft(rhythms, slow_points)[:, :span_points]


def ratio_spectra(signals, *, join_bands=False):
    points = signals.shape[-1]
    length = fast_length(2 * points)
    lines = fft.rfft(signals * sine_taper(points), length)[:, : int(length / envelopes.POINTS_PER_CYCLE)]
    if join_bands:
        levels = [lines, lines[1:-1] + lines[2:]]
        while len(levels[-1]) > 1:
            levels.append(levels[-1][:-2:2] + levels[-1][2::2])
        lines = np.vstack(levels)
    power = np.abs(lines)
    power *= power
    picks, middles, shares = spectra._floor_blocks(power.shape[1])
    blocks = power.take(picks.reshape(len(middles) - 1, -1), axis=1)
    blocks.sort()
    medians = blocks[..., blocks.shape[-1] // 2] / np.float32(np.log(2)) + np.float32(1e-30)
    floor = np.repeat(np.diff(medians, append=medians[:, -1:]), np.diff(middles), axis=1)
    floor *= shares
    floor += np.repeat(medians, np.diff(middles), axis=1)
    power /= floor
    return spectra.Spectra(power, length / points)


def summits(ratios, bins_per_cycle, min_ratio):
    rows, bins = np.divmod(np.flatnonzero(ratios[:, 2:-1] > min_ratio), ratios.shape[1] - 3)
    left, top, right = np.log(ratios[rows, bins + np.arange(1, 4)[:, None]] + 1e-30, dtype=float)
    is_summit = (top > left) & (top >= right)
    left, top, right = left[is_summit], top[is_summit], right[is_summit]
    cycles, ratio = (
        (bins[is_summit] + 2 + 0.5 * (right - left) / (2 * top - left - right)) / bins_per_cycle,
        np.exp(top),
    )
    return rows[is_summit], spectra.Peaks(cycles, ratio, np.sqrt(0.4 / ratio + spectra._BEST_PRECISION_CYCLES**2))


def skirts(peaks):
    distance = peaks.cycles[:, None] - peaks.cycles
    return np.tril(spectra._SKIRT * peaks.ratio / (distance**2 + 1e-9), -1).max(axis=1, initial=0)


def heights_beside_shaft(envelope_spectra, ceiling, shaft, turns):
    cycles = np.arange(len(ceiling)) / envelope_spectra.bins_per_cycle
    number = np.rint(cycles / turns).astype(int)
    away = np.square((cycles - number * turns) / (1 + 3e-4 * cycles)).astype(np.float32)
    heights = shaft.T.take(number, axis=0)
    heights *= (1 / (1 + np.square(away / 0.7**2)) + 0.02 / (1 + away))[:, None]
    heights += 1
    np.divide(np.minimum(envelope_spectra.ratios, ceiling).T, heights, out=heights)
    heights += 1
    np.log(heights, out=heights)
    heights -= np.float32(combs._NOISE_MEAN)
    heights /= np.float32(combs._NOISE_DEVIATION)
    return heights


def best_comb(heights, _bands, bins_per_cycle, trials):
    def bins_of(cycles):
        return np.clip(np.rint(cycles * bins_per_cycle).astype(int), 0, len(heights) - 1)

    harmonics, weight = trials.harmonics, combs._SIDEBAND_WEIGHT
    centres = np.arange(1, harmonics + 1)[:, None] * trials.cycles
    own = heights.take(bins_of(centres), axis=0)
    if harmonics < combs.HARMONICS:
        scores = np.einsum("i,ijk", np.float32(combs._CAGE_WEIGHTS), own) / math.hypot(*combs._CAGE_WEIGHTS)
    else:
        whole = own.sum(axis=0)
        total = whole - own.max(axis=0)
        for step in (2, 3):
            np.minimum(total, 2 * (whole - own[step - 1 :: step].sum(axis=0)), out=total)
        scores = total / math.sqrt(harmonics - 1)
    if len(trials.spacings):
        beside = np.zeros_like(total)
        for bins in bins_of(np.vstack([centres - trials.spacings, centres + trials.spacings])):
            beside += heights.take(bins, axis=0)
        total += np.minimum(weight * beside, total)
        scores = np.maximum(scores, total / math.sqrt(harmonics - 1 + 2 * harmonics * weight**2))
    scores *= trials.weights.astype(np.float32)[:, None]
    place, band = np.unravel_index(scores.argmax(), scores.shape)
    return float(scores[place, band]), int(place), int(band)


def even_angle_times(speeds, points):
    times = np.linspace(0, 1, min(points, tracking._COURSE_POINTS) + 1)
    angles = np.append(0, np.cumsum(np.interp((times[1:] + times[:-1]) / 2, np.linspace(0, 1, len(speeds)), speeds)))
    return np.interp(np.arange(points) * (angles[-1] / points), angles, times)


def resample_to_angle(signals, speeds, *, oversampling=2):
    points = signals.shape[-1]
    if oversampling > 1:
        signals = fft.irfft(fft.rfft(signals, length := fast_length(points)), oversampling * length) * oversampling
    place = even_angle_times(speeds, points) * (oversampling * points)
    before = place.astype(int)
    part = (place - before).astype(np.float32)
    rest = 1 - part
    weights = (-part * rest**2, 2 + part**2 * (3 * part - 5), 2 + rest**2 * (3 * rest - 5), -rest * part**2)
    result = np.zeros((*signals.shape[:-1], points), signals.dtype)
    for offset, weight in enumerate(weights, -1):
        result += signals.take(before + offset, axis=-1, mode="clip") * (weight / 2)
    return result


def fit_course(seen, hops):
    segment, is_plain, place, variance, strength = seen
    most, wander, count = tracking.MAX_DRIFT, tracking._WANDER, hops - 1
    apart = segment[:, None] - segment
    alike = (is_plain[:, None] == is_plain) & (np.abs(place[:, None] - place) < most * apart / hops + wander)
    later, earlier = np.nonzero((apart > 0) & alike)
    change, variance = place[later] - place[earlier], variance[later] + variance[earlier]
    strength = np.minimum(strength[later], strength[earlier])
    drifts = np.linspace(-most, most, 2 * tracking._DRIFT_STEPS + 1, dtype=np.float32)
    misses = change.astype(np.float32) - np.outer(drifts, (apart[later, earlier] / hops).astype(np.float32))
    votes = 1 / (1 + misses**2 / (2 * variance + wander**2).astype(np.float32)) ** 2 @ strength
    course = drifts[votes.argmax()] * tracking.course_times(hops) * bool(len(later))
    cells = segment[later] * count + segment[earlier]
    for slack in tracking._SLACKS:
        misses = change - (course[segment[later]] - course[segment[earlier]])
        weight = np.exp(-(misses**2) / (8 * (variance + slack**2))) * np.minimum(strength, 1) / variance * 2 / hops
        links, pushes = (np.bincount(cells, each, count**2).reshape(count, -1) for each in (weight, weight * change))
        links = links + links.T
        system = np.diag(links.sum(axis=1)) - links + tracking.course_pull(hops)
        course = np.linalg.solve(system, pushes.sum(axis=1) - pushes.sum(axis=0))
    return course


def refine(evidence, guesses):
    plain_peaks, range_variance, cycles, variance, is_real, own_ratio, weight, line_odds = evidence
    spectrum = (np.arange(len(cycles)) >= plain_peaks).astype(int)
    sums = (spectrum[:, None] == np.arange(2)) * weight[:, None]

    def on_line(miss):
        nearness = 1 / (1 + miss**2 / (5 * variance + (slack * cycles) ** 2))
        return line_odds * nearness * nearness * nearness

    def mean(shares, values, prior):
        return (((shares * values) @ sums + prior) / (shares @ sums + 1))[:, spectrum]

    def geometric(steps, mean):
        return np.exp(steps * np.log(mean / (mean + 1))) / (mean + 1)

    turns, fault_cycles, order, spacing = guesses.T.astype(np.float32)[:, :, None]
    number, harmonic = np.maximum(np.rint(cycles / turns), 1), np.maximum(np.rint(cycles / fault_cycles), 1)
    side, has_fault = np.rint((cycles - harmonic * fault_cycles) / (turns * spacing)), order > 0
    side_turns, side = side * spacing, np.abs(side)
    slip_precision = has_fault / (speed._SLIP_SPREAD * fault_cycles) ** 2
    shaft_share, fault_share, mean_number, mean_harmonic, mean_side = np.float32([1 / 3, 1 / 3, 8, 3, 0.5])
    for slack in speed._SLACKS:  # noqa: B007
        shaft_miss, fault_miss = cycles - number * turns, cycles - harmonic * fault_cycles - side_turns * turns
        shaft = shaft_share * geometric(number - 1, mean_number - 1) * on_line(shaft_miss)
        fade = mean_side / (np.sqrt(1 + mean_side**2) + 1)
        fault = fault_share * has_fault * geometric(harmonic - 1, mean_harmonic - 1) * on_line(fault_miss)
        fault *= np.exp(side * np.log(fade)) * (1 - fade) / (1 + fade)
        odds = 1 - shaft_share - fault_share * has_fault + shaft + fault
        shaft, fault = shaft / odds, fault / odds
        shaft_share, fault_share = (((x @ sums + 0.5) / (sums.sum(axis=0) + 2))[:, spectrum] for x in (shaft, fault))
        mean_number, mean_harmonic, mean_side = mean(shaft, number, 4), mean(fault, harmonic, 3), mean(fault, side, 0.5)
        precision, slip = np.minimum(weight, 1) / variance, fault_cycles - order * turns
        tt, tf, ff, t, f = (
            (terms @ precision).astype(float)[:, None]
            for terms in (
                shaft * number**2 + fault * side_turns**2,
                fault * harmonic * side_turns,
                fault * harmonic**2,
                shaft * number * shaft_miss + fault * side_turns * fault_miss,
                fault * harmonic * fault_miss,
            )
        )
        tt, tf = tt + slip_precision * order**2 + 1 / range_variance, tf - slip_precision * order
        ff, t, f = ff + slip_precision + ~has_fault, t + slip_precision * order * slip, f - slip_precision * slip
        determinant = tt * ff - tf**2
        turns = turns + ((t * ff - f * tf) / determinant).astype(np.float32)
        fault_cycles = fault_cycles + ((f * tt - t * tf) / determinant).astype(np.float32)
    cost = (slip_precision * slip**2 + np.log(determinant * range_variance / (slip_precision + ~has_fault)))[:, 0] / 2
    gains, heights = np.log(odds), (shaft > 0.5) * own_ratio
    is_supported = (
        (gains @ is_real - cost > speed._MIN_SUPPORT)
        & ((heights * (number <= 2)).max(axis=1) > speed._SURE_RATIO)
        & (np.sqrt(ff / determinant) < speed._MAX_ERROR * turns)[:, 0]
    )
    first_ratio = (heights * (number == 1) * (spectrum == 0)).max(axis=1)
    return speed.Fits(
        turns[:, 0], gains @ weight - cost, is_supported | (first_ratio > speed._PLAIN_RATIO), first_ratio
    )


_STAND_INS = (
    *(centred, transformed, slow_signals, ratio_spectra, summits, skirts),
    *(heights_beside_shaft, best_comb, even_angle_times, resample_to_angle, fit_course, refine),
)


@contextmanager
def use_reference_functions():
    """Meanwhile `find_lines` uses the functions above, and no kernel."""
    with ExitStack() as stack:
        for name, module in list(sys.modules.items()):
            for function in _STAND_INS if name.startswith("mskacnn.analysis.lines.") else ():
                if hasattr(module, function.__name__):
                    stack.enter_context(patch.object(module, function.__name__, function))
        yield
