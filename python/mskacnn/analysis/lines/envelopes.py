"""A span, reduced to the slow signals that hold its rhythms."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from mskacnn.analysis.kernels import Floats, Floats2, inner, kernel, long_kernel
from mskacnn.analysis.kernels.arithmetic import ONE, add_in_any_order, copy, larger, total_of
from mskacnn.analysis.kernels.fourier import Fourier, aligned, backward, fast_length, forward, fourier_of, transform

_BAND_COUNTS = (16, 8, 4, 2)
_MIN_BAND_STEP = 0.6  # of the highest rhythm, which a narrower band could not carry
_USABLE_SHARE = 0.96  # of the spectrum; the rest is the anti-alias filter's
_KNOCK_CEILING = 16.0  # times the usual power
_FADE_SHARE = 0.02
POINTS_PER_CYCLE = 2.5  # of the highest rhythm


class Whitening(NamedTuple):
    """Resonances and tones would drown the quiet bands, so each block of the spectrum is set to one level."""

    block_bins: int
    tone_ceiling: float  # times the amplitude of the noise in the block


# Two tones beat like a fault. But a fault that strikes with no slip at all is a row of tones itself.
WITHOUT_TONES = Whitening(32, 2.0)
WITH_TONES = Whitening(256, 8.0)


class Transformed(NamedTuple):
    spectrum: np.ndarray  # [2, bins]: the real and the imaginary parts
    length: int  # of the transform
    samples: int


class SlowSizes(NamedTuple):
    bands: int
    step_bins: int  # from one band to the next, and half the width of each
    kept_bins: int  # of the rhythms
    envelope_points: int  # this and the next cover the span and the zeros after it
    slow_points: int
    span_points: int

    @staticmethod
    def of(span: Transformed, top_cycles: int) -> SlowSizes:
        _, length, samples = span
        points = fast_length(math.ceil(POINTS_PER_CYCLE * top_cycles * length / samples))
        kept, usable = math.ceil(points / POINTS_PER_CYCLE), int(_USABLE_SHARE * (length // 2 + 1))
        bands = next((count for count in _BAND_COUNTS if usable / (count + 1) >= _MIN_BAND_STEP * top_cycles), 2)
        step = usable // (bands + 1)
        return SlowSizes(bands, step, kept, fast_length(2 * max(step, kept)), points, round(points * samples / length))


def transformed(span: np.ndarray) -> Transformed:
    """Without fades the two ends would meet in a click."""
    length = fast_length(len(span))
    spectrum, fade = aligned(2, length // 2 + 1), sine_taper(2 * math.ceil(_FADE_SHARE * len(span)))
    _transform_faded(fourier_of(length // 2), span, fade[: len(fade) // 2], spectrum)
    return Transformed(spectrum, length, len(span))


def slow_signals(span: Transformed, top_cycles: int, whitening: Whitening) -> np.ndarray:
    """Row 0 is the signal itself, and the others are the squared envelopes of overlapping bands.

    All cover the whole span, and keep the rhythms of up to `top_cycles` in it. Their scale has no meaning.
    """
    bands, step, kept, envelope_points, slow_points, span_points = SlowSizes.of(span, top_cycles)
    gains, signals = aligned(1, span.spectrum.shape[1])[0], aligned(1 + bands, span_points)
    _whiten(span.spectrum, whitening, gains)
    fouriers = fourier_of(envelope_points), fourier_of(envelope_points // 2), fourier_of(slow_points // 2)
    # The squares of these tapers add up to 1, so the envelopes of neighbours add up to that of a wider band.
    _fill_slow_signals(span.spectrum, gains, sine_taper(2 * step), *fouriers, aligned(2, kept), signals)
    return signals


@lru_cache(maxsize=16)
def sine_taper(points: int) -> np.ndarray:
    return np.sin((np.arange(points, dtype=np.float32) + 0.5) * np.float32(np.pi / points))


def centred(span: np.ndarray) -> np.ndarray:
    """A copy without its offset, at a scale where no square overflows."""
    _copy_centred(span, samples := np.empty_like(span))
    return samples


@kernel
def _copy_centred(span: Floats, samples: Floats) -> None:
    _centre(span, samples)


@inner
def _centre(span: Floats, samples: Floats) -> None:
    total, largest = 0.0, np.float32(1e-37)
    for index in range(len(span)):
        total, largest = add_in_any_order(total, np.float64(span[index])), larger(largest, abs(span[index]))
    mean, gain = np.float32(total / len(span)), ONE / largest
    for index in range(len(span)):
        samples[index] = (span[index] - mean) * gain


@long_kernel
def _transform_faded(fourier: Fourier, span: Floats, taper: Floats, spectrum: Floats2) -> None:
    samples = fourier.samples
    _centre(span, samples)
    for index in range(len(taper)):
        samples[index] *= taper[index] * taper[index]
        samples[len(span) - 1 - index] *= taper[index] * taper[index]
    forward(fourier, len(span), spectrum[0], spectrum[1])


@kernel
def _whiten(spectrum: Floats2, whitening: Whitening, gains: Floats) -> None:
    real, imaginary, over_ceiling = spectrum[0], spectrum[1], np.float32(1 / whitening.tone_ceiling)
    for line in range(len(gains)):
        gains[line] = np.sqrt(np.sqrt(real[line] * real[line] + imaginary[line] * imaginary[line]))
    for block in range(-(-len(gains) // whitening.block_bins)):
        roots = gains[block * whitening.block_bins : (block + 1) * whitening.block_bins]
        noise = np.square(total_of(roots) / np.float32(len(roots))) + np.float32(1e-20)
        for line in range(len(roots)):
            roots[line] = ONE / larger(noise, roots[line] * roots[line] * over_ceiling)


@long_kernel
def _fill_slow_signals(
    spectrum: Floats2,
    gains: Floats,
    taper: Floats,
    of_band: Fourier,
    of_envelope: Fourier,
    of_rhythms: Fourier,
    rhythms: Floats2,
    signals: Floats2,
) -> None:
    for row in range(len(signals)):
        if row:
            _analyse_band(spectrum, gains, taper, (row - 1) * (len(taper) // 2), of_band)
            _square_envelope(of_band.work[0], of_band.work[1], of_envelope.samples[: of_band.points])
            forward(of_envelope, of_band.points, rhythms[0], rhythms[1])
        else:
            copy(spectrum[0], rhythms[0])
            copy(spectrum[1], rhythms[1])
        rhythms[0, 0] = 0
        backward(of_rhythms, rhythms[0], rhythms[1], signals[row])


@inner
def _analyse_band(spectrum: Floats2, gains: Floats, taper: Floats, first: int, fourier: Fourier) -> None:
    """With the real and the imaginary parts swapped, the transform is the inverse one."""
    band_gains = gains[first:]
    for part in range(2):
        lines, tapered = spectrum[part][first:], fourier.work[1 - part]
        for line in range(len(taper)):
            tapered[line] = lines[line] * band_gains[line] * taper[line]
        tapered[len(taper) :] = 0
    transform(fourier)


@inner
def _square_envelope(real: Floats, imaginary: Floats, powers: Floats) -> None:
    total = np.float32(1e-15)
    for index in range(len(powers)):
        powers[index] = real[index] * real[index] + imaginary[index] * imaginary[index]
        total = add_in_any_order(total, np.sqrt(powers[index]))
    usual = np.square(total / np.float32(len(powers))) + np.float32(1e-30)
    for index in range(len(powers)):
        powers[index] /= usual + powers[index] * np.float32(1 / _KNOCK_CEILING)
