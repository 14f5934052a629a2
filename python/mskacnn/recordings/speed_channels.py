"""Read the shaft speed from a file's properties, speed channels and tachometers."""

import math
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from mskacnn.recordings import channel_metadata, signal_types
from mskacnn.recordings.channel_metadata import MIN_VIBRATION_RATE_HZ, get_own_unit, get_unit
from mskacnn.recordings.channel_names import TACHOMETER, can_name_speed, get_rpm_factor, parse_name
from mskacnn.recordings.contents import StoredChannel
from mskacnn.recordings.conventions import Field, get_field, match_key, normalize_key
from mskacnn.recordings.numbers import split_unit, to_number
from mskacnn.recordings.recording import PULSES_PER_MINUTE, RPM
from mskacnn.recordings.signal_types import MIN_SIGNAL_VALUES, PulseLevels, SignalType

SPEED_RATE_HZ = 100.0
_SPEED_TOLERANCE = 0.03  # a set speed and a measured one differ by a motor's slip
_MIN_UNITLESS_RPM = 100  # a smaller unitless `speed` may be in Hz, percent or volts
_PULSES_PER_REVOLUTION = re.compile(r"(tacho?|encoder)?(ppr|pulsesper(rev|revolution|turn)|pulsesrev)")
_AVERAGED_SAMPLES = 2500  # an edge is accurate to one sample, so this gives a resolution of 0.04%
_STANDSTILL_PERIODS = 4


class StatedSpeed(NamedTuple):
    rpm: float | None
    defect: str | None = None


def get_stated_speed(
    channel: StoredChannel, listed: Iterable[tuple[str, Any]], default_rpm: float | None
) -> StatedSpeed:
    """Return the speed in the channel's properties and in `listed` (name, value) pairs, or else `default_rpm`."""
    rpms, unreadable = [], None
    for name, value in (*channel.properties.items(), *listed):
        if (match := match_key(name)).field is Field.SPEED:
            unit = channel.properties.get(f"{name}unit") if match.unit in ("", RPM) else None
            unit = unit or match.unit or (RPM if name.endswith("nicmspeed") else "")
            if (rpm := _parse_rpm(value, str(unit))) is None:
                unreadable = value
            elif rpm:
                rpms.append(rpm)
    defect = None
    if rpms and not _are_consistent(rpms):
        defect = f"the file states two speeds, {min(rpms):g} and {max(rpms):g} rpm; have it state only the right one"
    elif unreadable is not None and not default_rpm:
        defect = (
            f"the file's speed {str(unreadable)[:40]!r} cannot be read, or could be read two ways; "
            "write it as in '3600 rpm', or give it with --rpm"
        )
    return StatedSpeed(rpms[0] if rpms else default_rpm, defect)


def _are_consistent(rpms: list[float]) -> bool:
    return max(rpms) <= (1 + _SPEED_TOLERANCE) * min(rpms)


def _parse_rpm(value: Any, unit: str) -> float | None:
    """Convert `value` in `unit` to rpm. Return 0 for an unknown speed, and None for an unparsable one."""
    if isinstance(value, str):
        if not value.strip():
            return 0.0
        value, written_unit = split_unit(value)
        unit = written_unit or unit
    if (number := to_number(value)) is None:
        return None
    factor = get_rpm_factor(unit) if unit else 1.0 if abs(number) >= _MIN_UNITLESS_RPM or not number else None
    return factor and abs(number) * factor


class SpeedChannel(NamedTuple):
    channel: StoredChannel
    unit: str  # `RPM` or `PULSES_PER_MINUTE`
    factor: float  # converts its values, or its pulses per minute, to `unit`
    levels: PulseLevels | None = None  # set for a pulse train

    @np.errstate(all="ignore")
    def compute_speed_profile(self, rate_hz: float, delay_s: float, max_s: float) -> np.ndarray:
        """Return up to `max_s` of speeds in `unit` at `SPEED_RATE_HZ`, from `delay_s` before the first sample."""
        duration_s = min(self.channel.count / rate_hz + delay_s, max_s)
        times_s = np.arange(max(1, math.ceil(duration_s * SPEED_RATE_HZ - 1e-6))) / SPEED_RATE_HZ - delay_s
        chunks = self.channel.source(0, min(self.channel.count, math.ceil((times_s[-1] + 1) * rate_hz) + 1))
        if self.levels:
            edges, ordinals = _find_numbered_edges(chunks, self.levels, rate_hz / SPEED_RATE_HZ)
            return self.factor * 60 * rate_hz * _compute_pulse_rates(edges, ordinals, times_s * rate_hz)
        centres, means = _compute_block_means(chunks, max(1, round(rate_hz / SPEED_RATE_HZ)))
        return self.factor * np.interp(times_s * rate_hz, centres, means)


def detect_speed_channel(channel: StoredChannel, kind: str | None) -> SpeedChannel | None:
    """Return how to convert `channel` to a speed, or None, as for a dead tachometer or an unscaled voltage."""
    if kind not in (TACHOMETER, "digital", "frequency") or channel.dtype.kind not in "iufb" or channel.error:
        return None
    role, unit = parse_name(channel.name), get_own_unit(channel) or ""
    is_limit = role.names_setting or "limit" in channel.group.casefold()
    if not channel.count or is_limit or (kind != TACHOMETER and not can_name_speed(channel.name)):
        return None
    blocks = signal_types.read_blocks(channel)
    if not (peak := max((np.abs(block).max() for block in blocks), default=0)):
        return None
    if unit == PULSES_PER_MINUTE:
        return SpeedChannel(channel, PULSES_PER_MINUTE, 1.0)
    named_unit = next((word for word in role.words if get_rpm_factor(word)), "")
    if factor := get_rpm_factor(unit or (get_unit(channel) or "")):
        return SpeedChannel(channel, RPM, factor)
    if signal_types.classify_signal(blocks) in (SignalType.PULSES, SignalType.SINE, SignalType.TONES):
        stated = (to_number(v) or 0 for key, v in channel.properties.items() if _PULSES_PER_REVOLUTION.fullmatch(key))
        ppr = next((number for number in stated if number > 0), None)
        levels = signal_types.estimate_levels(blocks)
        return SpeedChannel(channel, RPM if ppr else PULSES_PER_MINUTE, 1 / (ppr or 1), levels)
    implies_rpm = {"speed", "drehzahl"} & {*role.words} and peak >= _MIN_UNITLESS_RPM
    if unit or not (named_unit or implies_rpm):
        return None
    return SpeedChannel(channel, RPM, get_rpm_factor(named_unit) or 1.0)


def read_listed_speeds(channel: StoredChannel, kind: str | None) -> list[tuple[str, Any]]:
    """Return the speeds in a text channel, or in a few consistent values without a rate, as (name, value) pairs."""
    if channel.dtype.kind in "OSU":
        name = "rpm" if get_rpm_factor(get_own_unit(channel) or "") == 1 else normalize_key(channel.name)
        texts = channel.read_first_texts() if get_field(name) is Field.SPEED else ()
        return [(name, text) for text in dict.fromkeys(texts)]
    has_rate = channel.count > 1 and (channel_metadata.get_increment_rate(channel) or math.inf) < MIN_VIBRATION_RATE_HZ
    speed = None if has_rate or channel.count >= MIN_SIGNAL_VALUES else detect_speed_channel(channel, kind)
    if not speed or speed.unit != RPM:
        return []
    rpms = [abs(value) * speed.factor for value in channel.read_values(0, channel.count).tolist() if value]
    return [("rpm", float(np.median(rpms)))] if np.isfinite(rpms).all() and _are_consistent(rpms) else []


def _compute_block_means(chunks: Iterator[np.ndarray], length: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the centre index and the mean magnitude of each block of `length` samples."""
    centres, means, offset = [], [], 0
    for chunk in chunks:
        starts = np.arange(0, len(chunk), length)
        lengths = np.diff(starts, append=len(chunk))
        magnitudes = np.abs(chunk.astype(float))
        is_finite = np.isfinite(magnitudes)
        counts = np.add.reduceat(is_finite, starts, dtype=int)
        keep = (counts > 0) | ~is_finite.any()  # a logger may fill only some cells of a slow channel
        means.append((np.add.reduceat(np.where(is_finite, magnitudes, 0), starts) / np.maximum(counts, 1))[keep])
        centres.append((offset + starts + (lengths - 1) / 2)[keep])
        offset += len(chunk)
    return np.concatenate(centres), np.concatenate(means)


def _find_numbered_edges(
    chunks: Iterator[np.ndarray], levels: PulseLevels, tick_samples: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the positions and ordinals of each tick's first and last rising edge, which bounds memory use."""
    positions, ordinals = [], []
    last, is_high, offset, total = np.empty(0), True, 0, 0
    for chunk in chunks:
        edges, is_high = signal_types.find_rising_edges(np.concatenate([last, chunk]), levels, is_high)
        edges += offset - len(last)
        ticks = edges // tick_samples
        indices = np.flatnonzero((np.diff(ticks, prepend=-1) != 0) | (np.diff(ticks, append=-1) != 0))
        positions.append(edges[indices])
        ordinals.append(total + indices)
        last, offset, total = chunk[-1:].astype(float), offset + len(chunk), total + len(edges)
    return np.concatenate(positions), np.concatenate(ordinals)


def _compute_pulse_rates(edges: np.ndarray, ordinals: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Return pulses per sample at `positions`, averaged over the surrounding `edges`; 0 during a standstill."""
    rates = np.zeros(len(positions))
    if len(edges) < 2:
        return rates
    periods = np.diff(edges) / np.diff(ordinals)
    adjacent = np.minimum(np.append(periods[1:], np.inf), np.append(np.inf, periods[:-1]))
    for run in np.split(np.arange(len(edges)), np.flatnonzero(periods > _STANDSTILL_PERIODS * adjacent) + 1):
        if len(run) < 2:
            continue
        times, numbers = edges[run], ordinals[run]
        bounds = [times[0] - 1.5 * periods[run[0]], times[-1] + 1.5 * periods[run[-2]]]
        span = slice(*np.searchsorted(positions, bounds))
        start = np.maximum(np.minimum(positions[span] - _AVERAGED_SAMPLES / 2, times[-1] - _AVERAGED_SAMPLES), times[0])
        first = np.minimum(np.searchsorted(times, start, "right") - 1, len(times) - 2)
        last = np.clip(np.searchsorted(times, start + _AVERAGED_SAMPLES), first + 1, len(times) - 1)
        rates[span] = (numbers[last] - numbers[first]) / (times[last] - times[first])
    return rates
