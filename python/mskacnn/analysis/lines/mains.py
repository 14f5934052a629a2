"""The mains' lines, which keep their frequency whatever the shaft does."""

import numpy as np

from mskacnn.analysis.lines.envelopes import sine_taper
from mskacnn.analysis.lines.spectra import Peaks

MAINS_HZ = (50.0, 60.0)
_TOLERANCE = 0.001  # grids hold their frequency this well nearly all the time
_MOST_LINES = 16


def _harmonics(peaks: Peaks, cycles_per_hz: float) -> np.ndarray:
    """For each of the mains, which harmonic each peak is, or 0."""
    cycles = np.multiply(MAINS_HZ, cycles_per_hz)[:, None]
    number = np.rint(peaks.cycles / cycles)
    return number * (np.abs(peaks.cycles - number * cycles) < _TOLERANCE * peaks.cycles + 2 * peaks.error_cycles)


def is_hum(peaks: Peaks, duration_s: float) -> np.ndarray:
    """Of peaks in the plain spectrum."""
    return _harmonics(peaks, duration_s).max(axis=0) > 0


def is_buzz(peaks: Peaks, duration_s: float) -> np.ndarray:
    """Which of the envelope's peaks come from magnetic forces (twice the mains) or a rectifier (six times)."""
    found = np.zeros(len(peaks.cycles), bool)
    for number in _harmonics(peaks, 2 * duration_s):
        for first in (1, 3):
            if first in number.tolist():
                found |= (number > 0) & (number % first == 0)
    return found


def without_lines(envelopes: np.ndarray, cycles: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Subtracts the sines that fit best, which spares a fault's line close beside one.

    `times` are those of the points, as shares of the span.
    """
    rounds = np.outer(cycles[:_MOST_LINES], times)
    phase = (rounds - np.rint(rounds)).astype(np.float32) * np.float32(2 * np.pi)
    waves, weight = np.vstack([np.cos(phase), np.sin(phase)]), sine_taper(len(times))
    return envelopes - (envelopes * (2 * weight / weight.sum())) @ waves.T @ waves
