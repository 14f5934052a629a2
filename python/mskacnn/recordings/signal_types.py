"""Classify a channel's samples as vibration, pulses, a trend, a sine and so on.

Each test for another type rejects bearing impacts, however small they are relative to an offset, a drift or a tone.
"""

from collections.abc import Iterator
from enum import Enum
from typing import NamedTuple

import numpy as np

from mskacnn.recordings.contents import StoredChannel

MIN_SIGNAL_VALUES = 32
_BLOCK_SAMPLES = 2**14
_MAX_BLOCKS = 32
_SCREENING_SAMPLES = 2**15
_SMOOTHING_SAMPLES = 15
_FRAME_SAMPLES = 256
_IMPACT_FRAME_SAMPLES = 2048


class SignalType(Enum):
    FLAT = "one value"
    TREND = "a slow trend"
    PULSES = "pulses"
    SINE = "a pure sine"
    TONES = "a few tones"  # such as a motor's current, with its harmonics
    BROADBAND = "a broadband signal"


class PulseLevels(NamedTuple):
    """The two levels between which a pulse train switches."""

    low: float
    high: float


def read_blocks(channel: StoredChannel) -> list[np.ndarray]:
    """Return the finite samples in blocks: all of a short channel, or 524,288 spread evenly over a long one."""
    if channel.count <= _BLOCK_SAMPLES * _MAX_BLOCKS:
        blocks = np.array_split(channel.read_values(0, channel.count), -(-channel.count // _BLOCK_SAMPLES))
    else:
        starts = np.linspace(0, channel.count - _BLOCK_SAMPLES, _MAX_BLOCKS).astype(int).tolist()
        blocks = [channel.read_values(start, start + _BLOCK_SAMPLES) for start in starts]
    return [finite for block in blocks if len(finite := block[np.isfinite(block)].astype(float))]


def infer_epoch_unit(timestamp: float, step: float) -> str:
    """Return the unit in which `timestamp` is a present-day date in a signal's steps of `step`, or ""."""
    if step < 1e-7 and (36_000 < timestamp < 74_000 or 730_000 < timestamp < 768_000):  # as Excel and MATLAB count
        return "days"
    per_second = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}
    return next((unit for unit, count in per_second.items() if 9e8 < timestamp / count < 5e9), "")  # since 1970 or 1904


@np.errstate(all="ignore")
def is_rising(channel: StoredChannel) -> bool:
    """Return whether the first samples increase like a time axis, allowing for gaps and restarts."""
    steps = np.diff(channel.read_values(0, 2048).astype(float))
    return bool(len(steps) and np.mean(steps < 0) < 0.02 and (steps > 0).any())


def is_timestamp(channel: StoredChannel) -> bool:
    return bool(infer_epoch_unit(float(channel.read_values(0, 1)[0]), 0)) and is_rising(channel)


def _sample_differences(channel: StoredChannel) -> Iterator[np.ndarray]:
    """Yield the first differences of 512 samples at the start, the middle and the end of the channel."""
    for start in (0, max(0, channel.count // 2 - 256), max(0, channel.count - 512)):
        yield np.diff(channel.read_values(start, start + 512).astype(float))


@np.errstate(all="ignore")
def is_rising_throughout(channel: StoredChannel) -> bool:
    """Return whether the channel increases like a time axis, even a coarse one. A dead sensor's noise does not."""
    if channel.count <= MIN_SIGNAL_VALUES:
        return False
    min_rises = 0 if is_timestamp(channel) else 4
    return all(np.sum(steps < 0) <= 1 and np.sum(steps > 0) >= min_rises for steps in _sample_differences(channel))


@np.errstate(all="ignore")
def is_even_ramp(channel: StoredChannel) -> bool:
    """Return whether the channel increases in nearly equal steps, like a counter."""
    if channel.count <= MIN_SIGNAL_VALUES:
        return False
    for steps in _sample_differences(channel):
        median = np.median(steps) if steps.min() > 0 else np.nan
        if not np.mean(np.abs(steps - median) < 0.4 * median) > 0.99:
            return False
    return True


@np.errstate(all="ignore")
def is_clearly_vibration(channel: StoredChannel) -> bool:
    """Return whether the middle block stays mostly near the midpoint of its range, unlike pulses and sines."""
    start = max(0, (channel.count - _SCREENING_SAMPLES) // 2)
    values = channel.read_values(start, start + _SCREENING_SAMPLES)
    low, high = float(values.min()), float(values.max())
    centred = values - np.float32((low + high) / 2)
    return bool(np.einsum("i,i", centred, centred) < len(values) * np.square(0.24 * (high - low)))


@np.errstate(all="ignore")
def classify_signal(blocks: list[np.ndarray]) -> SignalType:
    """Return the type of `blocks`. One broadband block decides; idle blocks, as before a run-up, are ignored."""
    low = min((block.min() for block in blocks), default=0.0)
    high = max((block.max() for block in blocks), default=0.0)
    if low == high:
        return SignalType.FLAT
    if sum(map(len, blocks)) < MIN_SIGNAL_VALUES:
        return SignalType.TREND
    if edge_count := _count_pulses(blocks, estimate_levels(blocks)):
        return SignalType.PULSES if edge_count > 3 else SignalType.TREND
    types = set()
    for block in blocks:
        types.add(_classify_block(block, low, high) if len(block) >= MIN_SIGNAL_VALUES else SignalType.TREND)
        if SignalType.BROADBAND in types:
            return SignalType.BROADBAND
    return next((tonal for tonal in (SignalType.TONES, SignalType.SINE) if tonal in types), SignalType.TREND)


def estimate_levels(blocks: list[np.ndarray]) -> PulseLevels:
    """Return the medians below and above the midpoint, which are robust to overshoot and isolated spikes."""
    values = np.concatenate(blocks)
    outliers = min(2, len(values) // 1000)
    low, high = np.partition(values, [outliers, -1 - outliers])[[outliers, -1 - outliers]]
    if low == high:
        low, high = values.min(), values.max()
    baseline = np.median(values[:: 1 + len(values) // 4096])
    if np.mean(np.abs(values - baseline) < 0.1 * (high - low)) > 0.6 and 0.3 < (baseline - low) / (high - low) < 0.7:
        low = baseline  # a magnetic pickup swings both ways from its baseline
    is_high = values > (low + high) / 2
    if is_high.all() or not is_high.any():
        return PulseLevels(float(low), float(high))
    return PulseLevels(float(np.median(values[~is_high])), float(np.median(values[is_high])))


def find_rising_edges(values: np.ndarray, levels: PulseLevels, was_high: bool = True) -> tuple[np.ndarray, bool]:
    """Return the fractional indices of the rising edges, and the final state. Hysteresis suppresses ringing."""
    lower, upper = (levels.low + fraction * (levels.high - levels.low) for fraction in (0.3, 0.65))
    outside = np.flatnonzero((values < lower) | (values > upper))
    is_high = np.concatenate([[was_high], values[outside] > upper])
    indices = outside[is_high[1:] & ~is_high[:-1]]
    indices = indices[indices > 0]
    overshoot = (values[indices] - upper) / (values[indices] - values[indices - 1])
    return indices - np.nan_to_num(overshoot), bool(is_high[-1])


def _count_pulses(blocks: list[np.ndarray], levels: PulseLevels) -> int:
    """Return the edge count (at least 1) of a two-level signal or a train of uniform, periodic pulses; else 0."""
    span = levels.high - levels.low
    normalized = [(block - levels.low) / span for block in blocks]
    edges = [find_rising_edges(block, levels)[0] for block in blocks]
    count, values = sum(map(len, edges)), np.concatenate(normalized)
    is_high, is_near = values > 0.5, np.minimum(np.abs(values), np.abs(values - 1)) < 0.2
    if len(np.unique(values[:64])) <= 2 and np.isin(values, (0, 1)).all():
        return max(count, 1)
    if not is_near.mean() > 0.7 or np.mean(np.abs(values - 0.5) < 0.2) > 0.19:
        return 0
    if any(_has_vibration_between_steps(signal) for signal in normalized):
        return 0
    periods = [np.diff(positions) for positions in edges]
    earlier, later = (np.concatenate([period[part] for period in periods]) for part in (np.s_[:-1], np.s_[1:]))
    is_periodic = len(later) > 1 and np.mean(np.abs(later - earlier) <= 0.25 * earlier + 1) > 0.8
    if is_periodic:
        peaks = [np.maximum.reduceat(s, e.astype(int))[:-1] for s, e in zip(normalized, edges, strict=True) if len(e)]
        lowest, highest = np.quantile(np.concatenate(peaks), [0.1, 0.9])
        # Fault impacts are narrow too, but they vary in height and are superimposed on noise.
        is_narrow = is_high.sum() < min(3 * count, 0.15 * len(values))
        if is_narrow and (highest > 1.25 * lowest or np.quantile(np.abs(values[~is_high]), 0.68) > 0.025):
            return 0
        return count if highest < 1.6 * lowest else 0
    is_slow = is_high.sum() > 20 * count and (~is_high).sum() > 20 * count  # excludes clipped vibration
    return max(count, 1) if is_slow and is_near[is_high].mean() > 0.85 and is_near[~is_high].mean() > 0.95 else 0


def _has_vibration_between_steps(normalized: np.ndarray) -> bool:
    """Return whether the longest run between two level changes holds vibration, as when a sensor's bias jumps."""
    steps = np.flatnonzero(np.diff(normalized > 0.5, prepend=normalized[0] <= 0.5, append=normalized[-1] <= 0.5))
    longest = int(np.diff(steps).argmax())
    start, stop = steps[longest : longest + 2]
    if stop - start < _BLOCK_SAMPLES // 4:
        return False
    settled = normalized[start + 512 : stop - 512]
    return not _is_sample_and_hold(settled) and _has_resonances(settled, tone_count=2)


def _classify_block(block: np.ndarray, low: float, high: float) -> SignalType:
    """Classify one block by its high-passed signal and spectrum. `low` and `high` are the channel's extremes."""
    scale, residual, centred = max(-low, high), _apply_high_pass(block), block - block.mean()
    if _is_sample_and_hold(block) and np.abs(np.diff(block)).max() < 0.2 * scale:
        return SignalType.TREND
    has_impacts = _has_impacts(residual)
    oscillates = np.count_nonzero(np.diff(np.sign(centred[np.abs(centred) > 0.5 * centred.std()]))) > 4
    if residual.std() < 0.1 * scale and not (oscillates and centred.std() > 0.15 * scale):
        # A biased sensor's vibration is also small relative to its offset, so a trend may hold only noise.
        tone_count = 4 if residual.std() < 0.01 * (high - low) else 1
        if residual.std() < 1e-5 * scale or not (has_impacts or _has_resonances(block, tone_count)):
            return SignalType.TREND
    power = np.sort(np.abs(np.fft.rfft(centred * np.blackman(len(block)))) ** 2)
    if has_impacts or power[-max(9, len(power) // 50) :].sum() < 0.9 * power.sum():
        return SignalType.BROADBAND
    if power[-7:].sum() > 0.995 * power.sum():
        return SignalType.SINE
    return SignalType.BROADBAND if _has_resonances(block, tone_count=4) else SignalType.TONES


def _is_sample_and_hold(block: np.ndarray) -> bool:
    """Return whether each reading is repeated until the next one arrives."""
    return bool(np.mean(np.diff(block) == 0) > 0.9)


def _apply_high_pass(block: np.ndarray) -> np.ndarray:
    """Return `block` minus its moving average."""
    half = _SMOOTHING_SAMPLES // 2
    return block[half:-half] - np.convolve(block, np.full(_SMOOTHING_SAMPLES, 1 / _SMOOTHING_SAMPLES), "valid")


def _has_impacts(residual: np.ndarray) -> bool:
    """Return whether over 30% of the frames have a kurtosis above 4.5, which one spike or step cannot cause."""
    frame_count = max(1, len(residual) // _IMPACT_FRAME_SAMPLES)
    frames = residual[: len(residual) // frame_count * frame_count].reshape(frame_count, -1)
    squares = (frames - frames.mean(axis=1, keepdims=True)) ** 2
    return bool(np.mean(np.mean(squares**2, axis=1) > 4.5 * squares.mean(axis=1) ** 2) > 0.3)


def _has_resonances(block: np.ndarray, tone_count: int) -> bool:
    """Return whether the spectrum has peaks beyond `tone_count` tones. Instrument noise is flat or falling."""
    frames = block[: len(block) // _FRAME_SAMPLES * _FRAME_SAMPLES].reshape(-1, _FRAME_SAMPLES)
    if len(frames) < 4:
        return False
    frames = frames - frames.mean(axis=1, keepdims=True)
    power = np.mean(np.abs(np.fft.rfft(frames * np.blackman(_FRAME_SAMPLES))) ** 2, axis=0)[2:-1]
    threshold = 3 + 50 / len(frames)
    return bool(np.count_nonzero(power > threshold * np.minimum.accumulate(power)) > 7 * tone_count)
