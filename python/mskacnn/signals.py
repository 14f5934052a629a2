"""Basic signal processing: units, FIR design, resampling, windows, the envelope spectrum and decimation for plots."""

import math
import re
from functools import lru_cache

import numpy as np

from mskacnn.errors import SignalError

_STOP_BAND_DB = 70.0
_STANDARD_GRAVITY = 9.80665
_PER_SECOND_SQUARED = r"(/s(ec)?(\^|\*\*)?2|/s/s|[*.·]?s\^?-2)"
_PER_SECOND = r"(/s(ec)?|[*.·]?s\^?-1|persec(ond)?)"
_MICRO = "[u\u00b5\u03bc\ufffd]"  # the micro sign, the Greek letter, and a code page's micro sign read as UTF-8
_PATTERN_BY_UNIT = {
    "g": r"g|gs|g's|gn",
    "mg": r"mg",
    "m/s^2": rf"m{_PER_SECOND_SQUARED}|met(er|re)s?persecondsquared",
    "mm/s^2": rf"mm{_PER_SECOND_SQUARED}",
    "in/s^2": rf"in{_PER_SECOND_SQUARED}|inchespersecondsquared",
    "m/s": rf"(m|met(er|re)s?){_PER_SECOND}",
    "mm/s": rf"(mm|millimet(er|re)s?){_PER_SECOND}",
    "um/s": rf"({_MICRO}m|microns?|micromet(er|re)s?){_PER_SECOND}",
    "in/s": rf"(in|inch|inches){_PER_SECOND}|ips",
    "V": r"v|volts?",
    "mV": r"mv|millivolts?",
    "uV": rf"{_MICRO}v|microvolts?",
}
_G_PER_UNIT = {
    "g": 1.0,
    "mg": 1e-3,
    "m/s^2": 1 / _STANDARD_GRAVITY,
    "mm/s^2": 1e-3 / _STANDARD_GRAVITY,
    "in/s^2": 0.0254 / _STANDARD_GRAVITY,
}
_UM_S_PER_UNIT = {"m/s": 1e6, "mm/s": 1e3, "um/s": 1.0, "in/s": 25_400.0}
_MV_PER_UNIT = {"V": 1e3, "mV": 1.0, "uV": 1e-3}
ACCELERATION_UNITS = frozenset(_G_PER_UNIT)
VELOCITY_UNITS = frozenset(_UM_S_PER_UNIT)
VOLTAGE_UNITS = frozenset(_MV_PER_UNIT)
_PLACEHOLDERS = {"", "-", "?", "unknown", "none", "n/a", "a.u.", "au", "eu", "unitless", "custom", "fromcustomscale"}


def _design_kaiser_filter(edges: list[float], transition: float, *, pass_zero: bool) -> np.ndarray:
    from scipy.signal import firwin, kaiserord

    length, beta = kaiserord(_STOP_BAND_DB, 2 * transition)
    return firwin(length | 1, edges, window=("kaiser", beta), pass_zero=pass_zero, fs=1.0).astype(np.float32)


def design_low_pass(*, stop: float) -> np.ndarray:
    """Return linear-phase taps: flat to 5/6 of `stop` and 70 dB down from `stop`, a fraction of the sample rate."""
    transition = stop / 6
    return _design_kaiser_filter([stop - transition / 2], transition, pass_zero=True)


def design_band_pass(*, low: float, stop: float) -> np.ndarray:
    """Return linear-phase taps: -6 dB at `low`, -70 dB under `low / 2` and over `stop` (fractions of the rate)."""
    transition = min(low, stop / 6)
    return _design_kaiser_filter([low, stop - transition / 2], transition, pass_zero=False)


def is_same_rate(first_hz: float, second_hz: float) -> bool:
    """Compare within 0.01%: stored sample intervals are rounded, and any shaft's speed varies far more."""
    return math.isclose(first_hz, second_hz, rel_tol=1e-4)


class StreamResampler:
    """A resampler for float32 chunks. It subtracts the first sample, and its output is finite for any input."""

    def __init__(self, from_hz: float, to_hz: float) -> None:
        import soxr

        self._stream = soxr.ResampleStream(from_hz, to_hz, 1, dtype="float32")
        self._offset: np.float32 | None = None

    def push(self, samples: np.ndarray, *, last: bool = False) -> np.ndarray:
        # One non-finite or huge sample would corrupt the filter's state. The checks on raw samples report it.
        if len(samples) and not -1e18 < samples.min() <= samples.max() < 1e18:
            samples = np.where(np.abs(samples) < 1e18, samples, np.float32(0))
        if self._offset is None and len(samples):
            self._offset = samples[0]  # the filter starts from zero, and would ring on a step up to the offset
        return self._stream.resample_chunk(samples - (self._offset or np.float32(0)), last=last)


def resample(samples: np.ndarray, from_hz: float, to_hz: float) -> np.ndarray:
    samples = np.asarray(samples, np.float32)
    return samples if is_same_rate(from_hz, to_hz) else StreamResampler(from_hz, to_hz).push(samples, last=True)


def compute_envelope_spectrum(
    samples: np.ndarray, rate_hz: float, *, band_hz: tuple[float, float] | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Return `(frequencies in Hz, amplitudes)` of the envelope of the band `band_hz`, along the last axis.

    The default band leaves out the lowest tenth of the spectrum, where shaft and mains tones lie.
    """
    from scipy import fft

    length = samples.shape[-1]
    low_hz, high_hz = band_hz or (0.05 * rate_hz, 0.45 * rate_hz)
    band = fft.rfft(samples)[..., round(low_hz / rate_hz * length) : round(high_hz / rate_hz * length) + 1]
    fft_length = fft.next_fast_len(2 * band.shape[-1])
    envelope = np.abs(fft.ifft(band, fft_length)) * (2 * fft_length / length)
    taper = np.hanning(fft_length + 2)[1:-1]
    amplitude = np.abs(fft.rfft((envelope - envelope.mean(axis=-1, keepdims=True)) * taper)) * (2 / taper.sum())
    return np.arange(amplitude.shape[-1]) * (rate_hz / length), amplitude


@lru_cache(maxsize=256)
def normalize_unit(text: str | None) -> str | None:
    """Return the standard spelling of an acceleration, velocity or voltage unit, any other stripped, None for none."""
    compact = re.sub(r"[\s\[\]()]", "", text or "").lower().replace("²", "2").replace("⁻", "-").replace("¹", "1")
    if text is None or compact in _PLACEHOLDERS:
        return None
    return next((unit for unit, pattern in _PATTERN_BY_UNIT.items() if re.fullmatch(pattern, compact)), text.strip())


def is_signal_unit(text: str | None) -> bool:
    """Return whether `text` is a unit of acceleration, velocity or voltage."""
    return normalize_unit(text) in _PATTERN_BY_UNIT


def describe_unusable_sensitivity(unit: str | None, sensitivity_mv_per_g: float | None) -> str | None:
    """Return the cause and the remedy if a sensitivity is given, but `unit` does not show whether it applies."""
    if not sensitivity_mv_per_g or is_signal_unit(unit):
        return None
    return (
        f"has {f'the unit {unit!r}' if normalize_unit(unit) else 'no unit'}, so the sensitivity of "
        f"{sensitivity_mv_per_g:g} mV/g cannot be applied. State its unit (V, mV or g) in the request or the file, "
        "for example with `mskacnn convert --unit V`."
    )


def get_unit_factor(from_unit: str | None, to_unit: str | None, sensitivity_mv_per_g: float | None = None) -> float:
    """Return the factor from `from_unit` to `to_unit`. Raise `SignalError` if they are incompatible.

    It is 1 if either unit is unknown. The limits on the level then catch a wrong scale.
    """
    source, target = normalize_unit(from_unit), normalize_unit(to_unit)
    g_per_unit = dict(_G_PER_UNIT)
    if sensitivity_mv_per_g:
        g_per_unit |= {unit: millivolts / sensitivity_mv_per_g for unit, millivolts in _MV_PER_UNIT.items()}
    if source is None or target is None or source.casefold() == target.casefold():
        return 1.0
    for scale in (g_per_unit, _UM_S_PER_UNIT, _MV_PER_UNIT):
        if source in scale and target in scale:
            return scale[source] / scale[target]
    if {source, target} <= ACCELERATION_UNITS | VOLTAGE_UNITS:
        remedy = "Give the sensor's sensitivity with --sensitivity-mv-per-g."
    else:
        quantity = "a velocity" if target in VELOCITY_UNITS else "an acceleration"
        remedy = f"Choose {quantity} channel with --channel, or correct the unit."
    raise SignalError(f"The signal is in {source} and the model needs {target}. {remedy}")


def cut_windows(samples: np.ndarray, *, window_samples: int, hop_samples: int | None = None) -> np.ndarray:
    """Return a read-only view `[windows, window_samples]` of the complete windows, by default without overlap."""
    if len(samples) < window_samples:
        return np.empty((0, window_samples), samples.dtype)
    return np.lib.stride_tricks.sliding_window_view(samples, window_samples)[:: hop_samples or window_samples]


def add_white_noise(samples: np.ndarray, *, snr_db: float, rng: np.random.Generator) -> np.ndarray:
    """Add Gaussian noise at `snr_db`, relative to the variance of `samples` along the last axis."""
    noise_rms = samples.std(axis=-1, keepdims=True) * 10 ** (-snr_db / 20)
    return (samples + noise_rms * rng.standard_normal(samples.shape, np.float32)).astype(np.float32)


class MinMaxDecimator:
    """The minimum and maximum sample in each column of a plot, so that no impact is lost. NaN for an empty column."""

    def __init__(self, sample_count: int, max_columns: int) -> None:
        self.column_samples = max(-(-sample_count // max_columns), 1)
        self.minima, self.maxima = np.full((2, -(-sample_count // self.column_samples)), np.nan)

    def add(self, first_sample: int, chunk: np.ndarray) -> None:
        first, last = first_sample // self.column_samples, (first_sample + len(chunk) - 1) // self.column_samples
        edges = np.maximum(np.arange(first, last + 1) * self.column_samples - first_sample, 0)
        for reducer, extrema in ((np.fmin, self.minima), (np.fmax, self.maxima)):
            extrema[first : last + 1] = reducer(extrema[first : last + 1], reducer.reduceat(chunk, edges))
