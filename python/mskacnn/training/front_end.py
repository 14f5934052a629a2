"""Preprocessing for training: the paper's design rule, the front end's filters, the z-score and vibration images."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from mskacnn.errors import UsageError
from mskacnn.frozen import FrontEnd
from mskacnn.frozen.layers import POOL_WIDTH, TINY_POWER
from mskacnn.signals import design_band_pass, design_low_pass
from mskacnn.training.examples import Example

# Recorders differ above this fraction of their sample rate, and a network would learn that instead of the bearing.
BAND_FRACTION = 0.45
# At least two cage revolutions, so that a damaged ball passes through the load zone in every window.
REVOLUTIONS_PER_WINDOW = 6
IMAGE_WINDOW_SAMPLES = 400
_MIN_IMAGE_SIDE = 12  # two convolutions and pools reduce it to one pixel


def compute_revolution_samples(sample_rate_hz: float, rpm: float) -> float:
    """Return the samples per shaft revolution (the paper's equation 16)."""
    return 60 * sample_rate_hz / rpm


def compute_receptive_field(*, layers: int, first_stride: int, first_width: int) -> int:
    """Return the number of input samples that reach one unit of the last pooling layer (equations 11 to 14)."""
    field = 1
    for stride, width in [(1, 3)] * (layers - 1) + [(first_stride, first_width)]:
        field = stride * (POOL_WIDTH * field - 1) + width
    return field


def find_design_rule_violation(
    *, layers: int, first_stride: int, first_width: int, window_samples: int, sample_rate_hz: float, rpm: float
) -> str | None:
    """Return a warning unless revolution <= receptive field <= window, a multiple of the stride (equation 15)."""
    field = compute_receptive_field(layers=layers, first_stride=first_stride, first_width=first_width)
    revolution, visible = compute_revolution_samples(sample_rate_hz, rpm), min(field, window_samples)
    if revolution > visible:
        return (
            f"One turn at {rpm:g} rpm is {revolution:.0f} samples, and the network sees only {visible}. Train with "
            f"--model-rate {sample_rate_hz * visible / revolution:.0f} or less, or use `mskacnn commission`."
        )
    if field > window_samples:
        return f"The window of {window_samples} samples is shorter than the receptive field of {field}."
    if window_samples % first_stride:
        return f"The window of {window_samples} samples is not a multiple of the first stride, {first_stride}."
    return None


def choose_decimation(sample_rate_hz: float, min_rpm: float, input_length: int) -> int:
    """Return the lowest decimation at which `input_length` network inputs span `REVOLUTIONS_PER_WINDOW`."""
    return math.ceil(REVOLUTIONS_PER_WINDOW * compute_revolution_samples(sample_rate_hz, min_rpm) / input_length)


def design_front_end(*, decimation: int, band_fraction: float) -> FrontEnd:
    """Return filters for the band up to `band_fraction` of the rate. What decimation removes becomes an envelope."""
    low_stop = min(band_fraction, BAND_FRACTION / decimation)
    envelope = design_band_pass(low=0.8 * low_stop, stop=band_fraction) if low_stop < 0.75 * band_fraction else None
    return FrontEnd(decimation, design_low_pass(stop=low_stop), envelope)


def apply_front_end(front_end: FrontEnd, samples: np.ndarray) -> np.ndarray:
    """Filter `samples[..., time]` into float32 `[..., channels, time // decimation]`, without the z-score."""
    from scipy.signal import oaconvolve

    def apply_fir(taps: np.ndarray | None) -> np.ndarray:
        if taps is None:
            return signal
        return oaconvolve(signal, taps.reshape((1,) * (signal.ndim - 1) + (-1,)), mode="same", axes=-1)

    signal = np.asarray(samples, np.float32)
    signal = signal - signal[..., :1]
    signal -= signal.mean(axis=-1, keepdims=True)
    step = front_end.decimation
    stop = signal.shape[-1] // step * step
    channels = [apply_fir(front_end.low_pass)[..., :stop:step]]
    if front_end.envelope_band_pass is not None:
        blocks = apply_fir(front_end.envelope_band_pass)[..., :stop].reshape(*signal.shape[:-1], -1, step)
        channels.append(np.sqrt(np.einsum("...i,...i", blocks, blocks) / np.float32(step)))
    return np.stack(channels, axis=-2)


def standardize_windows(windows: np.ndarray) -> np.ndarray:
    """Return the z-scores of `windows[n, channels, time]`, in the network's layout `[n, time, channels]`."""
    centred = windows - windows.mean(axis=-1, keepdims=True)
    power = np.einsum("nct,nct->nc", centred, centred)[..., None] / np.float32(windows.shape[-1])
    return (centred / np.sqrt(power + np.float32(TINY_POWER))).transpose(0, 2, 1)


def check_image_size(window_samples: int) -> None:
    """Raise `UsageError` unless `window_samples` is a square number that is large enough for the image CNN."""
    side = math.isqrt(window_samples)
    if side < _MIN_IMAGE_SIDE or side * side != window_samples:
        raise UsageError(
            f"A vibration image is a square of at least {_MIN_IMAGE_SIDE} x {_MIN_IMAGE_SIDE} samples, which "
            f"{window_samples} samples do not make. Try --window-samples {max(side, _MIN_IMAGE_SIDE) ** 2}."
        )


def count_balancing_orientations(examples: Sequence[Example], label: str) -> int:
    """Return how many of 4 rotations give class `label` about as many images as the largest class has."""
    sample_counts: Counter[str] = Counter()
    for example in examples:
        sample_counts[example.label] += len(example.samples)
    return min(round(max(sample_counts.values()) / sample_counts[label]), 4) if sample_counts[label] else 1


def rotate_images(windows: np.ndarray, quarter_turns: np.ndarray) -> np.ndarray:
    """Rotate the image of each of `windows[n, channels, time]` by its entry in `quarter_turns`."""
    side = math.isqrt(windows.shape[-1])
    pixels = np.arange(side * side).reshape(side, side)
    permutations = np.stack([np.rot90(pixels, turns).ravel() for turns in range(4)])
    return np.take_along_axis(windows, permutations[quarter_turns, None], axis=-1)
