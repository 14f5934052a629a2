"""The values that `score` gives, as a careful user would compute them with SciPy: float32, a span at a time."""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from scipy import fft

SPAN_S = 6.0
_BANDS_HZ = {"velocity_low_um_s": (50, 300), "velocity_mid_um_s": (300, 1800), "velocity_high_um_s": (1800, 10_000)}
_BANDS_RPM = 1800
_UM_S2_PER_G = 9.80665e6
_CELLS_PER_OCTAVE, _KNEE_HZ = 36, 100
_FADE_REVOLUTIONS, _FRAME_S, _FRAME_STEPS = 5, 0.05, 4


class BaselineSpectrum(NamedTuple):
    """The spectrum of good parts, from the model."""

    rpm: float | None
    first_cell: int
    levels_db: dict[str, tuple[float, ...]]  # of tones and of bands


class SpanSums(NamedTuple):
    """The statistics that the values are derived from. Each field has one row per span."""

    samples: np.ndarray
    squares: np.ndarray
    fourth_powers: np.ndarray
    peak: np.ndarray
    loudest: np.ndarray  # this and the next are frame powers of the signal and of its first difference
    median: np.ndarray
    velocities: np.ndarray  # squared
    cells: np.ndarray
    cell_hz: np.ndarray  # each cell's spectral centroid


def _to_cell(frequency_hz: Any) -> np.ndarray:
    return (_CELLS_PER_OCTAVE * np.log2(1 + np.maximum(frequency_hz, 0) / _KNEE_HZ)).astype(int)


@lru_cache
def _build_frequency_axis(length: int, rate_hz: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each bin's frequency, its gain from acceleration power to velocity power, and each cell's first bin."""
    frequencies_hz = fft.rfftfreq(length, 1 / rate_hz)
    cells = _to_cell(frequencies_hz)
    gains = np.square(_UM_S2_PER_G / (2 * np.pi * np.maximum(frequencies_hz, 1)))
    return frequencies_hz.astype(np.float32), gains.astype(np.float32), cells.searchsorted(np.arange(cells[-1] + 1))


def compute_span_sums(spans: np.ndarray, rate_hz: float, rpm: float | None) -> SpanSums:
    """Return the statistics of `spans[span, sample]`, which is in g."""
    count, rpm = spans.shape[1], rpm or _BANDS_RPM
    centred = spans - spans.mean(axis=1, keepdims=True)
    squares = np.square(centred)
    step = round(_FRAME_S * rate_hz / _FRAME_STEPS)
    starts = np.arange(0, count - 1, step)
    steps = np.stack(
        [np.add.reduceat(series, starts, axis=1) for series in (squares, np.square(np.diff(centred)))], axis=1
    )
    frame_powers = sum(steps[..., first : first - _FRAME_STEPS] for first in range(_FRAME_STEPS)) / (
        _FRAME_STEPS * step
    )
    frame_powers.sort()
    levels = steps[:, 0].sum(axis=1, dtype=float), np.einsum("ij,ij->i", squares, squares), np.sqrt(squares.max(axis=1))

    fade = math.ceil(_FADE_REVOLUTIONS * 60 / rpm * rate_hz)
    ramp = np.square(np.sin(np.linspace(0, np.pi / 2, fade, dtype=np.float32)))
    centred[:, :fade] *= ramp
    centred[:, -fade:] *= ramp[::-1]
    length = fft.next_fast_len(count, real=True)
    powers = np.square(np.abs(fft.rfft(centred, length)))
    factor = 2 / (length * (count - 1.25 * fade))
    frequencies_hz, gains, first_bins = _build_frequency_axis(length, rate_hz)
    velocities = np.empty((len(spans), len(_BANDS_HZ)))
    for column, edges_hz in enumerate(_BANDS_HZ.values()):
        low, high = (min(edge_hz * rpm / _BANDS_RPM * length / rate_hz + 0.5, len(gains)) for edge_hz in edges_hz)
        band = slice(int(low), math.ceil(high))
        weights = gains[band].copy()
        weights[[0, -1]] *= band.start + 1 - low, high + 1 - band.stop  # a harmonic of the shaft lies on each edge
        velocities[:, column] = np.einsum("ij,j->i", powers[:, band], weights) * factor
    cells = np.add.reduceat(powers, first_bins, axis=1)
    cell_hz = np.add.reduceat(powers * frequencies_hz, first_bins, axis=1) / cells
    median_powers = frame_powers[..., (frame_powers.shape[-1] - 1) // 2]
    return SpanSums(
        np.full(len(spans), count), *levels, frame_powers[..., -1], median_powers, velocities, cells * factor, cell_hz
    )


def concatenate_sums(parts: list[SpanSums]) -> SpanSums:
    return SpanSums(*map(np.concatenate, zip(*parts, strict=True)))


def compute_values(sums: SpanSums, rate_hz: float, rpm: float | None, baseline: BaselineSpectrum) -> dict[str, float]:
    power, peak = sums.squares.sum() / sums.samples.sum(), sums.peak.max()
    loudest_db, median_db = 10 * np.log10(sums.loudest.max(axis=0)), 10 * np.log10(sums.median).mean(axis=0)
    values = {
        "rms": math.sqrt(power),
        "peak": peak,
        "crest_factor": peak / math.sqrt(power),
        "kurtosis": sums.fourth_powers.sum(dtype=float) / sums.samples.sum() / power**2,
        "loudest_rms": 10 ** (loudest_db[0] / 20),
        "burst_db": (loudest_db - median_db).max(),
        **dict(zip(_BANDS_HZ, np.sqrt(sums.velocities.mean(axis=0)), strict=True)),
    }
    cells, span_s = sums.cells.max(axis=0), sums.samples.min() / rate_hz
    ratio = rpm / baseline.rpm if rpm and baseline.rpm else 1
    centres_hz = _KNEE_HZ * (np.exp2((np.arange(len(cells)) + 0.5) / _CELLS_PER_OCTAVE) - 1)
    lowest = _to_cell(centres_hz * min(ratio, 1 / ratio) - 3 / span_s)
    highest = _to_cell(centres_hz * max(ratio, 1 / ratio) + 3 / span_s)
    first = max(baseline.first_cell, _to_cell(5 / span_s) + 2)
    for name, width in (("tone", 2), ("band", 12)):
        levels_db = np.array(baseline.levels_db[name])
        nearby = [
            levels_db.take(cell_indexes - baseline.first_cell, mode="clip")
            for cell_indexes in (lowest, (lowest + highest) // 2, highest)
        ]
        expected_db = np.max(nearby, axis=0) + 40 * math.log10(max(ratio, 1))
        over_db = 10 * np.log10(np.convolve(cells, np.ones(width), "same")) - expected_db
        best = first + over_db[first:].argmax()
        cell = max(best - width // 2, 0) + cells[max(best - width // 2, 0) : best + width // 2].argmax()
        values[f"{name}_over_good_db"] = over_db[best]
        values[f"{name}_over_good_hz"] = sums.cell_hz[sums.cells[:, cell].argmax(), cell]
    return {name: float(value) for name, value in values.items()}
