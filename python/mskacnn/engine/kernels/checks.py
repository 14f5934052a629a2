"""Kernels for the window checks that `frozen.checks` defines."""

import math

import numpy as np

from mskacnn.engine.kernels.intrinsics import (
    ZERO,
    add_in_any_order,
    compute_mean_square,
    fast_max,
    fold_frame,
    kernel,
    offset_pointer,
    sum_squares,
)
from mskacnn.engine.kernels.network import compute_z_scale, multiply_matrices
from mskacnn.engine.machine_code import LANES
from mskacnn.engine.stages import ChecksStage, Floats, FrontEndStage
from mskacnn.frozen.checks import (
    BAND_EDGE_BINS,
    CLIPPING_NEAR_RATIO,
    CLIPPING_NEAR_STEPS,
    CLIPPING_STEP_WEIGHT,
    COLOUR_FLOOR,
    DROPOUT_SAMPLES,
    FRAME_SAMPLES,
    LEVEL_BLOCKS,
    MAX_MAGNITUDE,
    MIN_GOOD_PROBABILITY,
    REPEAT_PROBES,
    WHITE_BANDS_DB,
    Reason,
    get_reasons_by_measure,
)
from mskacnn.frozen.layers import TINY_POWER

_ONE = np.float32(1)
_SPECTRUM_BANDS = len(BAND_EDGE_BINS) - 1
# Indices of the measures that precede the bands.
_LEVEL, _QUIETEST, _BROADBAND, _KURTOSIS, _COLOUR, _ENVELOPE_KURTOSIS = map(
    list(get_reasons_by_measure(channels=2)).index,
    ("level", "quietest", "broadband", "kurtosis", "colour", "envelope_kurtosis"),
)


@kernel
def _is_clipped(raw: Floats, count: int, extreme: np.float32, span: np.float32, clipped_count: int) -> bool:
    """Return whether more samples equal `extreme` than quantisation explains. See `get_clipping_threshold`."""
    step = span
    for index in range(1, count):
        rise = raw[index] - raw[index - 1]
        step = rise if 0 < rise < step else step
    equal_count = near_count = 0
    for index in range(count):
        equal_count += raw[index] == extreme
        near_count += abs(raw[index] - extreme) <= np.float32(CLIPPING_NEAR_STEPS) * step
    exceeds_threshold = equal_count - clipped_count + 1 > CLIPPING_STEP_WEIGHT * step / span
    return bool(exceeds_threshold) and CLIPPING_NEAR_RATIO * equal_count > near_count


@kernel
def check_samples(raw: Floats, count: int, clipped_count: int) -> int:
    """Return the `Reason` code of the raw-sample checks. `clipped_count` is from `get_clipping_threshold`."""
    # Counters are float32, so that a vector holds as many of them as samples.
    first = raw[0]
    largest, largest_negated, out_of_range = first, -first, ZERO
    for index in range(count):
        sample = raw[index]
        largest, largest_negated = fast_max(largest, sample), fast_max(largest_negated, -sample)
        out_of_range = add_in_any_order(out_of_range, ZERO if abs(sample) <= np.float32(MAX_MAGNITUDE) else _ONE)
    if out_of_range:
        return Reason.NON_FINITE.value
    if largest == -largest_negated:
        return Reason.FLAT.value

    for block in range(count // DROPOUT_SAMPLES):
        samples = offset_pointer(raw, block * DROPOUT_SAMPLES)
        if samples[0] == samples[DROPOUT_SAMPLES - 1]:
            is_constant = True
            for index in range(DROPOUT_SAMPLES):
                is_constant &= samples[index] == samples[0]
            if is_constant:
                return Reason.DROPOUT.value

    max_count = min_count = probe_count = ZERO
    for index in range(count):
        sample = raw[index]
        max_count = add_in_any_order(max_count, _ONE if sample == largest else ZERO)
        min_count = add_in_any_order(min_count, _ONE if sample == -largest_negated else ZERO)
        probe_count = add_in_any_order(probe_count, _ONE if sample == raw[REPEAT_PROBES[0]] else ZERO)
    if probe_count > 1:  # a repeat needs the first probe to recur
        has_repeat = False
        for shift in range(1, count - REPEAT_PROBES[-1]):
            is_match = True
            for probe in REPEAT_PROBES:
                is_match &= raw[shift + probe] == raw[probe]
            has_repeat |= is_match
        if has_repeat:
            return Reason.REPEATED.value
    span = largest + largest_negated
    if max_count >= clipped_count and _is_clipped(raw, count, largest, span, clipped_count):
        return Reason.CLIPPED.value
    if min_count >= clipped_count and _is_clipped(raw, count, -largest_negated, span, clipped_count):
        return Reason.CLIPPED.value
    return Reason.GOOD.value


@kernel
def _to_decibels(power: float) -> float:
    return 10 * math.log10(power + TINY_POWER)


@kernel
def _compute_variance(values: Floats, count: int) -> np.float32:
    """Return the variance in one pass. Subtracting the first value keeps a large mean from costing precision."""
    total = squares = ZERO
    for index in range(count):
        deviation = values[index] - values[0]
        total, squares = add_in_any_order(total, deviation), add_in_any_order(squares, deviation * deviation)
    mean = total / np.float32(count)
    return squares / np.float32(count) - mean * mean


@kernel
def _compute_kurtosis_db(values: Floats, lagged: Floats, weight: np.float32, count: int, scale: np.float32) -> float:
    """Return the kurtosis of `values - weight * lagged`. `scale` brings it near 1, to keep fourth powers in range."""
    squares = fourth_powers = ZERO
    for index in range(count):
        value = (values[index] - weight * lagged[index]) * scale
        squares = add_in_any_order(squares, value * value)
        fourth_powers = add_in_any_order(fourth_powers, (value * value) * (value * value))
    power = squares / count + TINY_POWER
    return _to_decibels(fourth_powers / count / (power * power))


@kernel
def _sum_band_energies(signal: Floats, frame_count: int, checks: ChecksStage) -> None:
    """Write the band energies of `signal`, summed over its frames, to `checks.to_bands.target`. See `transforms`."""
    spectrum, to_bands = checks.spectrum, checks.to_bands
    for frame in range(frame_count):
        folds = offset_pointer(spectrum.source, frame * spectrum.row_stride)
        fold_frame(offset_pointer(signal, frame * FRAME_SAMPLES), checks.taper, folds, spectrum.source_stride)
    multiply_matrices(spectrum)
    for index in range(spectrum.matrices):
        for column in range(0, spectrum.columns, LANES):
            amplitudes = offset_pointer(spectrum.target, index * spectrum.rows * spectrum.columns + column)
            energies = offset_pointer(to_bands.source, index * spectrum.columns + column)
            sum_squares(amplitudes, spectrum.columns, frame_count, energies)
    multiply_matrices(to_bands)


@kernel
def _compute_colour_db(bands_db: Floats) -> float:
    """Return the variance of `bands_db` about the spectrum of white noise, in dB."""
    total = squares = 0.0
    for band, white_db in enumerate(WHITE_BANDS_DB):
        over_white_db = bands_db[band] - white_db
        total, squares = total + over_white_db, squares + over_white_db * over_white_db
    return _to_decibels(squares / _SPECTRUM_BANDS - (total / _SPECTRUM_BANDS) ** 2 + COLOUR_FLOOR)


@kernel
def compute_measures(front_end: FrontEndStage, checks: ChecksStage, variance: np.float32, measures: Floats) -> None:
    """Fill `measures` in the order of `get_reasons_by_measure`. `run_front_end` must have run, giving `variance`."""
    signal, length, scale = front_end.signal, front_end.length, compute_z_scale(variance)
    block_size, min_variance = length // LEVEL_BLOCKS, np.float32(np.inf)
    for block in range(LEVEL_BLOCKS):
        block_variance = _compute_variance(offset_pointer(signal, block * block_size), block_size)
        min_variance = block_variance if block_variance < min_variance else min_variance
    measures[_LEVEL] = _to_decibels(np.float64(variance))
    measures[_QUIETEST] = _to_decibels(np.float64(min_variance))
    measures[_KURTOSIS] = _compute_kurtosis_db(offset_pointer(signal, 1), signal, _ONE, length - 1, scale)

    frame_count = length // FRAME_SAMPLES
    _sum_band_energies(signal, frame_count, checks)
    band_count = _SPECTRUM_BANDS + (1 if front_end.band_pass.step_count else 0)
    bands, total_db = offset_pointer(measures, checks.measure_count - band_count), 0.0
    for band in range(_SPECTRUM_BANDS):
        bands[band] = _to_decibels(checks.to_bands.target[band] / frame_count)
        total_db += bands[band]
    measures[_COLOUR] = _compute_colour_db(bands)
    if front_end.band_pass.step_count:
        envelope = front_end.block_mean.target
        power = compute_mean_square(ZERO, envelope, length)
        measures[_ENVELOPE_KURTOSIS] = _compute_kurtosis_db(envelope, envelope, ZERO, length, compute_z_scale(power))
        bands[_SPECTRUM_BANDS] = _to_decibels(np.float64(power))
        total_db += bands[_SPECTRUM_BANDS]
    measures[_BROADBAND] = total_db / band_count
    for band in range(band_count):
        bands[band] -= measures[_BROADBAND]


@kernel
def find_highest_reason(checks: ChecksStage, reason: int, probabilities: Floats) -> np.float32:
    """Return the highest code among `reason`, the good-class check and the limits on `checks.measures`."""
    highest = fast_max(np.float32(reason), np.float32(checks.default_reason))
    if checks.good_index >= 0 and not probabilities[checks.good_index] >= MIN_GOOD_PROBABILITY:
        highest = fast_max(highest, np.float32(Reason.FAULT.value))
    for index in range(checks.limit_count):
        if not checks.measures[index] >= checks.low_db[index]:
            highest = fast_max(highest, checks.low_reasons[index])
        if not checks.measures[index] <= checks.high_db[index]:
            highest = fast_max(highest, checks.high_reasons[index])
    return highest
