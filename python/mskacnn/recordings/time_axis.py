"""Derive sample rates from time channels, and detect missing samples in times, counters and segment start times."""

import math
import re
from collections.abc import Iterator, Mapping
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from mskacnn.recordings.channel_metadata import MAX_RATE_HZ, MIN_VIBRATION_RATE_HZ, get_unit
from mskacnn.recordings.channel_names import COUNTER, SECONDS_BY_UNIT, TIME, find_unit_in_name
from mskacnn.recordings.channel_selection import UNNAMED_TIME, ChannelUse
from mskacnn.recordings.contents import StoredChannel, UnreadableError
from mskacnn.recordings.numbers import round_rate
from mskacnn.recordings.signal_types import MIN_SIGNAL_VALUES, infer_epoch_unit
from mskacnn.signals import is_signal_unit

_PC_JITTER_S = 0.05
_CLOCK_TICK_S = 0.02  # Windows' clock moves in steps of 15.6 ms
_MAX_JITTER_S = 1.0
_MAX_CLOCK_DRIFT = 1e-3  # relative, between the PC's clock and the ADC's
_MAX_NOMINAL_RATE_ERROR = 0.01  # relative, between a stated rate and the rate at which packets arrive
_MAX_INFERRED_RATE_HZ = 40_000  # a unitless step under 25 may be in ms as well as in us
_NEIGHBOUR_COUNT = 8
_SECTION_COUNT = 16
_AVERAGED_TIMES = 64
_YEAR_S = 365 * 86_400


def describe_gap(channel: StoredChannel, rate_hz: float) -> str | None:
    """Return a defect if the segment start times show a gap."""
    if len(channel.segment_starts) < 4:
        return None
    starts = np.reshape(channel.segment_starts, (-1, 2))
    if starts[:, 1].max() > _YEAR_S:
        starts = starts[starts[:, 1] != 0]  # LabVIEW's zero, before the time was known
    counts, times_s = starts.T
    if counts[0] > 0 and counts[-1] == channel.count:  # DAQmx states a start after the samples that it is for
        counts = np.append(0, counts[:-1])
    is_used = np.diff(counts, append=channel.count) > 0  # samples follow this start time
    cause = _find_lag(counts[is_used], times_s[is_used], rate_hz, _MAX_CLOCK_DRIFT, _PC_JITTER_S)
    return cause and (
        f"its wf_start_time shows {cause}, so samples were lost or another acquisition was appended; "
        "log each acquisition to its own file"
    )


@np.errstate(all="ignore")
def _find_lag(indices: np.ndarray, times_s: np.ndarray, rate_hz: float, drift: float, jitter_s: float) -> str | None:
    """Describe a lag of `times_s` behind their sample `indices` that persists, unlike jitter of at least `jitter_s`."""
    if len(times_s) < 2:
        return None
    elapsed_s = indices / rate_hz
    lags_s = times_s - times_s[0] - (elapsed_s - elapsed_s[0])
    is_computed = np.mean(np.abs(np.diff(lags_s)) < 1e-5) >= 0.5  # derived from the sample count, not from a clock
    min_s = max(min(_CLOCK_TICK_S, np.median(np.diff(elapsed_s)) / 2), 0 if is_computed else jitter_s)
    # Jitter shows in the negative steps of the lag, since gaps cause only positive ones.
    tolerance_s = np.clip(-2.5 * np.quantile(np.diff(lags_s), 0.05, method="lower"), min_s, _MAX_JITTER_S) + 2 / rate_hz
    excess_s = lags_s - drift * (elapsed_s - elapsed_s[0])
    windows = sliding_window_view(np.pad(excess_s, _NEIGHBOUR_COUNT - 1, "edge"), _NEIGHBOUR_COUNT)
    jumps_s = windows[_NEIGHBOUR_COUNT:].min(axis=1) - windows[:-_NEIGHBOUR_COUNT].max(axis=1)
    if jumps_s.max() > tolerance_s:
        index = int(jumps_s.argmax())
        return f"a hole of {lags_s[index + 1] - lags_s[index]:.3g} s after {elapsed_s[index + 1]:.6g} s of samples"
    if excess_s[-1] > 2 * tolerance_s:
        return f"holes of {lags_s[-1]:.3g} s in all"
    return "a step back in time" if times_s.min() < times_s[0] - _MAX_JITTER_S else None


class MeasuredRate(NamedTuple):
    hz: float
    is_named: bool  # the name, unit or type of its channel identifies it as time
    has_unit: bool  # False if the unit was inferred from the size of the steps alone


class TimeChannels:
    """The time channels and counters of a file."""

    def __init__(self, uses: Mapping[StoredChannel, ChannelUse], is_truncated: bool) -> None:
        self._is_truncated = is_truncated
        self._index_by_channel = {channel: index for index, channel in enumerate(uses)}
        self._measure_rate, self._check_counter = cache(_measure_rate), cache(_check_counter)
        self._by_kind_and_group: dict[tuple[str | None, str], list[StoredChannel]] = {}
        self._separate_by_count: dict[int, list[StoredChannel]] = {}  # those in groups without a signal
        times = {channel: use.kind for channel, use in uses.items() if use.kind in (TIME, UNNAMED_TIME, COUNTER)}
        signal_groups = {c.group for c in uses if c not in times and c.count >= MIN_SIGNAL_VALUES}
        for time, kind in times.items():
            if time.count > 1 and not time.error and time.dtype.kind in "iufM":
                self._by_kind_and_group.setdefault((kind, time.group), []).append(time)
                if time.group not in signal_groups and kind != COUNTER:
                    self._separate_by_count.setdefault(time.count, []).append(time)

    def measure_rates(self, channel: StoredChannel, nominal_hz: float | None) -> Iterator[MeasuredRate]:
        """Yield the rates of named time channels nearby; then of unnamed ones, or else of those in separate groups.

        Arrival times yield none, but are checked against `nominal_hz`. Raise `UnreadableError` for missing samples.
        """
        for counter in self._find_nearby(channel, COUNTER):
            self._check_counter(counter)
        named, unnamed = self._find_nearby(channel, TIME), self._find_nearby(channel, UNNAMED_TIME)
        separate = [] if named or unnamed else self._separate_by_count.get(channel.count, [])
        raster = channel.properties.get("raster")  # dSPACE's name for a clock
        for time in named + unnamed + ([t for t in separate if t.properties.get("raster") == raster] or separate):
            if measured := self._measure_rate(time, nominal_hz):
                yield MeasuredRate(measured[0], time in named, measured[1])

    def _find_nearby(self, channel: StoredChannel, kind: str) -> list[StoredChannel]:
        """Return the equally long time channels of the same group, or else its parent; the nearest preceding first."""
        key, parent_key = ((kind, group) for group in (channel.group, channel.group.rpartition("/")[0]))
        nearby = self._by_kind_and_group.get(key) or self._by_kind_and_group.get(parent_key, [])
        times = [time for time in nearby if time.count == channel.count or self._is_truncated]  # truncation is uneven
        index = self._index_by_channel[channel]
        return [time for time in reversed(times) if self._index_by_channel[time] < index] or times


def _iter_steps(time: StoredChannel) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """Yield each chunk's first index, its times since the first sample, and the step that leads to each of them."""
    origin, offset, previous = time.read_values(0, 1)[0], 1, 0.0
    for chunk in time.source(1, time.count):
        elapsed = _to_elapsed(chunk, origin)
        yield offset, elapsed, np.diff(elapsed, prepend=previous)
        offset, previous = offset + len(chunk), elapsed[-1]


def _to_elapsed(values: np.ndarray, origin: np.generic) -> np.ndarray:
    if values.dtype.kind == "M":
        return (values - origin) / np.timedelta64(1, "s")
    return values.astype(float) - origin if values.dtype.kind == "f" else (values.astype(int) - int(origin)) * 1.0


@np.errstate(all="ignore")
def _check_counter(counter: StoredChannel) -> None:
    """Raise `UnreadableError` if a channel that numbers rows or packets skips a value. It may wrap around to 0 or 1."""
    head = counter.read_values(0, 2048).astype(float)
    if np.isin(np.diff(head), (0, 1)).mean() > 0.9:
        for _, elapsed, steps in _iter_steps(counter):
            if ((steps > 1.5) | ((steps < 0) & (elapsed + head[0] > 1))).any():
                raise _build_uneven_error(counter)


@np.errstate(all="ignore")
def _measure_rate(time: StoredChannel, nominal_hz: float | None) -> tuple[float, bool] | None:
    """Return the rate in Hz and whether its unit is known, or None. Raise `UnreadableError` for uneven times."""
    head, tail = time.read_values(0, 2048), time.read_values(max(0, time.count - 2048), time.count)
    unit = "s" if head.dtype.kind == "M" else _get_time_unit(time)
    head_steps, span = np.diff(_to_elapsed(head, head[0])), float(_to_elapsed(tail, head[0])[-1])
    if unit == "" and np.median(head_steps) == 1 and not infer_epoch_unit(float(head[0]), 1):
        return _check_counter(time)
    if unit is None or span == 0:
        return None
    step = span / (time.count - 1)
    unit = unit or infer_epoch_unit(float(head[0]), step)
    precision = max(_estimate_precision(times, _to_elapsed(times, head[0])) for times in (head, tail))
    is_coarse = precision > 0.002 * abs(span)
    has_shared_times = np.median(head_steps) == 0 and (is_coarse or precision // step == 0)
    jitter = None if has_shared_times else _measure_jitter(time, step, precision)
    if jitter is None and not (nominal_hz and _are_arrival_times(time, unit, step, head_steps, nominal_hz)):
        if has_shared_times:
            return None
        raise _build_uneven_error(time, may_be_packets=not nominal_hz and bool(np.mean(head_steps < step / 2) > 0.05))
    if jitter is None or is_coarse:
        return None
    has_unit = bool(unit) or step < 1
    rate_hz = 1 / step / SECONDS_BY_UNIT[unit or ("s" if has_unit else "us" if step <= 5000 else "ns")]
    if not unit and not MIN_VIBRATION_RATE_HZ <= rate_hz <= (MAX_RATE_HZ if has_unit else _MAX_INFERRED_RATE_HZ):
        return None
    return round_rate(rate_hz, max(precision / span, min(jitter / span, 1e-3), 1e-9)), has_unit


def _measure_jitter(time: StoredChannel, step: float, precision: float) -> float | None:
    """Return the largest distance of the times from even steps, or None for a hole, a step back or a change of rate."""
    jitter, shortest, longest, typical_count = 0.0, math.inf, 0.0, 0
    indices = np.linspace(0, time.count - 1, _SECTION_COUNT + 1).astype(int)
    boundaries, mean_lags = [np.zeros(1)], []
    for offset, elapsed, steps in _iter_steps(time):
        lags = elapsed - step * np.arange(offset, offset + len(elapsed))
        jitter = np.maximum(jitter, np.abs(lags).max())
        typical_count += int(np.count_nonzero(np.abs(steps - step) < 0.2 * step))
        shortest, longest = np.minimum(shortest, steps.min()), np.maximum(longest, steps.max())
        boundaries.append(elapsed[indices[(offset <= indices) & (indices < offset + len(elapsed))] - offset])
        mean_lags += lags[len(lags) % _AVERAGED_TIMES :].reshape(-1, _AVERAGED_TIMES).mean(axis=1).tolist()
    if step > 0 and jitter <= 0.25 * step + precision:
        return 0.0
    # Noise on each time can nearly double a step too, but a missing sample also shifts the mean of the later times.
    has_shift = np.abs(np.subtract(mean_lags[2:], mean_lags[:-2])).max(initial=0) > 0.5 * step
    is_noise = shortest < 0.75 * step and longest < 2 * step and typical_count > time.count / 4 and not has_shift
    if not (shortest > 0 and (longest < 1.5 * shortest or is_noise) and time.count > 2 * _AVERAGED_TIMES):
        return None
    # Jitter lengthens and shortens the steps in turn, whereas a change of rate gives them a trend.
    ratios = np.diff(np.concatenate(boundaries)) / np.diff(indices) / step
    has_trend = np.ptp(ratios) > 0.01 and abs(np.corrcoef(ratios, indices[1:])[0, 1]) > 0.75
    return None if has_trend or np.abs(ratios - 1).max() > 0.2 else float(jitter)


def _are_arrival_times(time: StoredChannel, unit: str, step: float, head_steps: np.ndarray, rate_hz: float) -> bool:
    """Return whether the times are those of packets: many steps are too short for `rate_hz`, which no gap can cause.

    Raise `UnreadableError` if they fall behind the samples.
    """
    seconds_per_unit = SECONDS_BY_UNIT.get(unit) or min(1000 ** np.rint(np.log10(abs(step) * rate_hz) / -3), 1)
    nominal_step = 1 / rate_hz / seconds_per_unit
    if not (step > (1 - _MAX_NOMINAL_RATE_ERROR) * nominal_step and np.mean(head_steps < 0.5 * nominal_step) > 0.05):
        return False
    indices, times = [], []  # of each packet's first sample
    for offset, elapsed, steps in _iter_steps(time):
        starts = np.flatnonzero(np.abs(steps) > nominal_step)
        indices.append(offset + starts)
        times.append(elapsed[starts] * seconds_per_unit)
    if sum(map(len, indices)) < 3:
        return False
    if _find_lag(np.concatenate(indices), np.concatenate(times), rate_hz, _MAX_NOMINAL_RATE_ERROR, 0):
        raise _build_uneven_error(time)
    return True


def _build_uneven_error(time: StoredChannel, may_be_packets: bool = False) -> UnreadableError:
    return UnreadableError(
        f"its time channel {time.name!r} has a hole or does not advance in even steps, so samples are "
        "missing or were not taken at one rate. Record with a hardware clock, one acquisition to a file."
        + (" If it holds the arrival times of packets, give the rate with --sample-rate HZ." if may_be_packets else "")
    )


def _get_time_unit(time: StoredChannel) -> str | None:
    """Return a key of `SECONDS_BY_UNIT`, an empty string if no unit is stated, or None if it is not a time unit."""
    unit = get_unit(time)
    if is_signal_unit(unit) or (time.shares_unit and (unit or "").casefold() not in SECONDS_BY_UNIT):
        unit = None  # it belongs to the signals
    stated = (unit or find_unit_in_name(time.name) or "").casefold()
    if stated:
        return stated if stated in SECONDS_BY_UNIT else None
    last_word = re.split(r"[\W_]+", time.name.casefold())[-1]
    return last_word if last_word in SECONDS_BY_UNIT else ""


def _estimate_precision(times: np.ndarray, elapsed: np.ndarray) -> float:
    """Return the rounding error of `times`, due to their data type or to the digits they were printed with.

    Rounding gives many steps of two adjacent lengths, whereas missing samples give a few long steps. Steps of one and
    two units fit both causes, and count as rounding only if that unit is a power of ten.
    """
    resolution = 2 * float(np.spacing(np.abs(times).max())) if times.dtype.kind == "f" else 1e-9
    short, long = np.quantile(np.diff(elapsed), [0.005, 0.995])
    is_power_of_ten = 0 < short < math.inf and abs(math.log10(short) - round(math.log10(short))) < 0.01
    is_rounding = short == 0 or long <= (2.01 if is_power_of_ten else 1.6) * short + resolution
    return resolution + (float(long - short) if is_rounding else 0)
