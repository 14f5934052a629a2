"""Classify channels as vibration or not, and match them with `--channel` arguments and plan points.

A flat or empty channel is not skipped for that alone: it may be a dead sensor, and its part must not pass without it.
"""

import re
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

import numpy as np

from mskacnn.recordings import channel_metadata, channel_names, signal_types
from mskacnn.recordings.channel_metadata import MIN_VIBRATION_RATE_HZ, get_increment_rate, get_own_unit, get_unit
from mskacnn.recordings.channel_names import COUNTER, REMARK, TACHOMETER, TIME, VIBRATION, ChannelRole, parse_name
from mskacnn.recordings.contents import StoredChannel, UnreadableError
from mskacnn.recordings.conventions import Field, find_text
from mskacnn.recordings.numbers import is_failed_reading, parse_number, to_number
from mskacnn.recordings.signal_types import MIN_SIGNAL_VALUES, SignalType, classify_signal, is_even_ramp, read_blocks
from mskacnn.signals import is_signal_unit
from mskacnn.text_format import format_list

_KINDS_BY_SIGNAL_TYPE = {
    SignalType.PULSES: (TACHOMETER, "digital", COUNTER, "current", "supply", "angle", "flow", REMARK),
    SignalType.SINE: (TACHOMETER, "digital", "current", "supply", "angle", "torque"),
    SignalType.TONES: (TACHOMETER, "current", "supply", "angle", "torque"),
}
UNNAMED_TIME = "time or counter"  # increases like a time axis, but neither its name nor its unit indicates time
PREVIEW, _COMPUTED = "preview", "computed or bus"
_MAX_LEVEL_RATE_HZ = 10
_LOGIC_LINE = re.compile(r"(?i)(d|d[io]|dio|bit|line)[ _]?\d+")
_MAX_SCREENED_CHANNELS = 256  # with more channels, screening each one would take longer than scoring them


class ChannelUse(NamedTuple):
    """The classification of a channel. The default values mean vibration."""

    kind: str | None = None  # `TIME`, `TACHOMETER`, "text" and so on
    skip_reason: str | None = None
    dispute: str | None = None  # the reason that it is uncertain whether the channel is vibration
    is_silent: bool = False  # skipped, but its samples could also come from a dead sensor


class ChannelContext(NamedTuple):
    has_long_channel: bool  # the file has a long channel, and is not truncated
    is_settings: bool  # the channel's group has no signal, and has a name such as `Limits`
    has_many_channels: bool
    preceding_kinds: set[str | None]  # of the earlier channels in its group that hold samples


def _skip_as(kind: str, *, is_silent: bool = False) -> ChannelUse:
    return ChannelUse(kind, f"{kind} channel", is_silent=is_silent)


def classify_channels(channels: Sequence[StoredChannel], is_truncated: bool) -> dict[StoredChannel, ChannelUse]:
    """Classify each channel by its own metadata and samples."""
    signal_groups = {channel.group for channel in channels if channel.count >= 8 * MIN_SIGNAL_VALUES}
    kinds_by_group: dict[str, set[str | None]] = {}
    uses = {}
    for channel in channels:
        context = ChannelContext(
            has_long_channel=bool(signal_groups) and not is_truncated,
            is_settings=channel.group not in signal_groups and parse_name(channel.group).names_setting,
            has_many_channels=len(channels) > _MAX_SCREENED_CHANNELS,
            preceding_kinds=kinds_by_group.setdefault(channel.group, set()),
        )
        uses[channel] = _classify_channel(channel, context)
        if channel.dtype.kind in "iuf" and channel.count > MIN_SIGNAL_VALUES:
            context.preceding_kinds.add(uses[channel].kind)
    return uses


def compare_with_sensors(
    uses: dict[StoredChannel, ChannelUse], find_rate: Callable[[StoredChannel], float | None]
) -> dict[StoredChannel, ChannelUse]:
    """Skip the levels, computed channels and bus signals that a logger stores beside its sensors.

    A silent channel is kept if a channel of the same name family is vibration.
    """
    rates_hz = {channel: find_rate(channel) or np.inf for channel, use in uses.items() if not use.skip_reason}
    fast = [c for c in _list_signals(uses) if rates_hz[c] >= MIN_VIBRATION_RATE_HZ]
    if sensors := [c for c in fast if _is_stated_vibration(c) or not parse_name(c.name).names_computed]:
        has_types = any(_get_stated_kind(sensor) == VIBRATION for sensor in sensors)
        max_count = max(sensor.count for sensor in sensors)
        uses = uses | {c: _compare_channel(c, hz, max_count, has_types) or uses[c] for c, hz in rates_hz.items()}
    get_family = channel_names.get_name_family
    families = {get_family(channel.name) for channel in _list_signals(uses)}
    return uses | {c: ChannelUse() for c, use in uses.items() if use.is_silent and get_family(c.name) in families}


def _list_signals(uses: dict[StoredChannel, ChannelUse]) -> list[StoredChannel]:
    return [channel for channel, use in uses.items() if use == ChannelUse() and channel.count >= MIN_SIGNAL_VALUES]


def _compare_channel(channel: StoredChannel, rate_hz: float, max_count: int, has_types: bool) -> ChannelUse | None:
    """Return the channel's use, if it changes beside sensors of up to `max_count` samples that may state a QUANTITY."""
    role, unit = parse_name(channel.name), get_own_unit(channel)
    is_slow, is_short = rate_hz < MIN_VIBRATION_RATE_HZ, 0 < 4 * channel.count < max_count
    is_untyped = has_types and not find_text(channel.properties, Field.QUANTITY)
    if _is_stated_vibration(channel) and not (role.names_computed and is_slow):
        return None
    if role.names_computed and (is_slow or is_short or is_untyped):
        return _skip_as(_COMPUTED, is_silent=True)
    if is_slow:
        is_level = rate_hz <= _MAX_LEVEL_RATE_HZ or channel_names.classify_unit(unit) != VIBRATION
        if has_types or (channel.count and is_level and not role.suggests_sensor):
            return _skip_as("slow", is_silent=not has_types)
        return ChannelUse(dispute=f"it is logged at only {rate_hz:g} Hz")
    if is_untyped and not (role.suggests_sensor or is_signal_unit(unit)) and (is_short or rate_hz == np.inf):
        return _skip_as(_COMPUTED, is_silent=True)
    return ChannelUse(dispute="it may be computed from another channel") if is_untyped or role.names_computed else None


def _get_stated_kind(channel: StoredChannel) -> str | None:
    """Return the kind of the channel's QUANTITY property, or None if that is absent or inconclusive, like `Voltage`."""
    role = parse_name(find_text(channel.properties, Field.QUANTITY) or "")
    if role.names_computed or {"can", "lin", "bus"} & {*role.words}:
        return _COMPUTED
    return VIBRATION if role.names_vibration else role.kind


def _is_stated_vibration(channel: StoredChannel) -> bool:
    return bool(channel.properties.get("mskacnnisvibration")) or _get_stated_kind(channel) == VIBRATION


def format_channel_options(names: Sequence[str]) -> str:
    """Return `--channel` options that select `names`. The wildcard `?` replaces characters that a shell interprets."""
    patterns = (re.sub(r"[^\w /:+.,()-]", "?", name) if re.search(r'["$`%!\\\n]', name) else name for name in names)
    return " ".join(f'--channel "{pattern}"' for pattern in patterns)


def _classify_channel(channel: StoredChannel, context: ChannelContext) -> ChannelUse:
    """Classify by data type and unit first, and by name and samples only if those are inconclusive."""
    if to_number(channel.properties.get("decimationlevel")):  # SignalExpress's decimated copy of another group
        return _skip_as(PREVIEW)
    if kind := {"M": TIME, "m": TIME, "b": "digital", "c": "complex"}.get(channel.dtype.kind):
        return _skip_as(kind)
    if channel_metadata.get_axis_unit(channel) in ("hz", "khz", "order", "orders"):
        return _skip_as("spectrum")
    if dispute := channel.properties.get("mskacnndispute"):
        return ChannelUse(dispute=str(dispute))
    role, unit_kind = parse_name(channel.name), channel_names.classify_unit(get_own_unit(channel))
    is_readable = channel.dtype.kind in "iuf" and channel.count > 0 and not channel.error
    if is_readable and channel.name.endswith(":1") and not role.kind and is_even_ramp(channel):
        return _skip_as(UNNAMED_TIME)  # the first column of a matrix, which is named for the other columns
    if (stated_kind := _get_stated_kind(channel)) == _COMPUTED:
        return _skip_as(_COMPUTED)
    if unit_kind == VIBRATION or _is_stated_vibration(channel):
        return ChannelUse()
    if is_readable and not unit_kind and _is_time(channel, role):
        return _skip_as(TIME)
    if is_readable and role.kind == COUNTER and role.is_unambiguous and signal_types.is_rising(channel):
        return _skip_as(COUNTER)
    if unit_kind := unit_kind or stated_kind:  # an accelerometer with a wrong unit must be reported, not skipped
        is_time = unit_kind == TIME and is_readable and signal_types.is_rising(channel)
        return ChannelUse() if role.names_vibration and not role.kind and not is_time else _skip_as(unit_kind)
    if channel.dtype.kind not in "iuf":
        return _classify_text_channel(channel, role, context)
    if not channel.count or (context.has_long_channel and channel.count < MIN_SIGNAL_VALUES):
        return _classify_short_channel(channel, role, context)
    if not is_readable:
        return ChannelUse()
    shared_kind = channel_names.classify_unit(get_unit(channel)) if channel.shares_unit else None
    if role.names_vibration and not role.is_unambiguous:
        return ChannelUse()
    if role.kind or shared_kind not in (None, VIBRATION):
        return _classify_by_name_and_samples(channel, role, shared_kind)
    return _classify_by_samples(channel, role, context)


def _is_time(channel: StoredChannel, role: ChannelRole) -> bool:
    """Return whether the channel is a time axis. A dead sensor named `DE_time` may drift upwards, but not evenly."""
    if not channel_names.can_name_time(channel.name):
        return False
    is_sensor = role.kind != TIME and (role.is_location or role.names_vibration)
    return is_even_ramp(channel) or signal_types.is_timestamp(channel) if is_sensor else signal_types.is_rising(channel)


def _classify_text_channel(channel: StoredChannel, role: ChannelRole, context: ChannelContext) -> ChannelUse:
    """Classify a text channel. Text in a sensor's channel is selected, so that it is later refused."""
    if role.names_setting or role.is_unambiguous:
        return _skip_as("text", is_silent=not role.names_setting)
    texts = [text.strip() for text in channel.read_first_texts()]
    are_readings = [parse_number(text) is not None or is_failed_reading(text) for text in texts]
    if len(texts) < MIN_SIGNAL_VALUES:
        can_be_sensor = all(are_readings) and not context.is_settings
        return ChannelUse() if can_be_sensor and role.names_sensor else _skip_as("text", is_silent=can_be_sensor)
    nonempty = [is_reading for text, is_reading in zip(texts, are_readings, strict=True) if text]
    is_sensor = role.names_sensor or role.names_vibration or is_signal_unit(get_own_unit(channel))
    if is_sensor or 2 * sum(nonempty) > len(nonempty) or (texts and parse_number(texts[0]) is not None):
        return ChannelUse()
    return _skip_as("text", is_silent=True)


def _classify_short_channel(channel: StoredChannel, role: ChannelRole, context: ChannelContext) -> ChannelUse:
    """Classify an empty or very short channel, which may be a setting or a failed sensor."""
    unit = get_unit(channel)
    # The name alone is insufficient if a fast signal was truncated, or never started.
    has_stopped = not channel.count or (get_increment_rate(channel) or 0) >= MIN_VIBRATION_RATE_HZ
    if role.kind and role.is_unambiguous and (role.kind == REMARK or not has_stopped):
        return _skip_as(role.kind, is_silent=True)
    reason = "a few values, not a signal" if channel.count else "empty, and named as a setting"
    if role.names_setting or (context.is_settings and not get_own_unit(channel)):
        return ChannelUse() if role.names_vibration and not channel.count else ChannelUse(skip_reason=reason)
    is_marked = get_increment_rate(channel) or (unit and channel_names.classify_unit(unit) in (None, VIBRATION))
    is_sensor = role.names_sensor or role.names_vibration or (role.is_location and len(role.words) > 1)
    if is_marked or is_sensor or not channel.count:
        return ChannelUse()
    return ChannelUse(role.kind, reason, is_silent=True)


def _classify_by_name_and_samples(channel: StoredChannel, role: ChannelRole, shared_kind: str | None) -> ChannelUse:
    """Skip a channel whose name or inherited unit indicates another quantity if the samples agree; else dispute it."""
    kind = role.kind or str(shared_kind)
    blocks = read_blocks(channel)
    signal_type = classify_signal(blocks)
    is_slow = (get_increment_rate(channel) or np.inf) < MIN_VIBRATION_RATE_HZ
    can_be_dead = role.is_location or role.is_condition or (role.names_sensor and not role.kind)
    fits_kind = kind in _KINDS_BY_SIGNAL_TYPE.get(signal_type, ())
    if signal_type is SignalType.FLAT:
        is_zero = not any(block[0] for block in blocks)
        if role.is_unambiguous and not (is_zero and (shared_kind == VIBRATION or role.names_vibration)):
            return _skip_as(kind, is_silent=True)
        if not role.kind and not can_be_dead and not is_zero:
            return _skip_as(kind, is_silent=True)
    elif signal_type is SignalType.TREND or is_slow:
        if role.is_unambiguous or not can_be_dead:
            return _skip_as(kind, is_silent=True)
    elif fits_kind and (role.is_unambiguous or not can_be_dead):
        return _skip_as(kind, is_silent=signal_type is SignalType.SINE)  # a loose cable picks up mains hum
    elif signal_type is SignalType.BROADBAND or (signal_type is SignalType.TONES and not fits_kind):
        # A letter in brackets, as in `Pump (A)`, is insufficient evidence for a dispute.
        bare_kind = parse_name(channel_names.strip_unit(channel.name)).kind
        is_only_label = role.kind and not bare_kind and not role.is_unambiguous
        is_settled_by_unit = shared_kind == VIBRATION and kind != "sound"  # sound is broadband too
        if is_settled_by_unit or (role.kind and (role.is_location or role.names_vibration)) or is_only_label:
            return ChannelUse()
    if can_be_dead and signal_type in (SignalType.FLAT, SignalType.TREND):
        return ChannelUse(dispute=f"it holds {signal_type.value}, as a dead sensor would")
    evidence = "its name" if role.kind else "the unit that it shares with others"
    return ChannelUse(dispute=f"{evidence} suggests something else ({kind}), but it holds {signal_type.value}")


def _classify_by_samples(channel: StoredChannel, role: ChannelRole, context: ChannelContext) -> ChannelUse:
    """Classify a channel whose name and unit are inconclusive."""
    is_sensor = role.is_location or role.names_sensor or is_signal_unit(get_own_unit(channel))
    is_generic = channel_names.is_generic_name(channel.name)
    follows_counters = context.preceding_kinds <= {UNNAMED_TIME, COUNTER} and is_generic
    is_axis = (not context.preceding_kinds or follows_counters) and not is_sensor and not get_own_unit(channel)
    if not get_increment_rate(channel) and (signal_types.is_rising_throughout if is_axis else is_even_ramp)(channel):
        if is_sensor:
            return ChannelUse(dispute="it counts up evenly, but is marked as a sensor")
        return _skip_as(UNNAMED_TIME if is_axis or is_generic else COUNTER)
    if not is_sensor and _is_logic_line(channel):
        return _skip_as("digital", is_silent=True)
    if context.has_many_channels or channel.count < MIN_SIGNAL_VALUES or signal_types.is_clearly_vibration(channel):
        return ChannelUse()
    if (signal_type := classify_signal(read_blocks(channel))) in (SignalType.PULSES, SignalType.SINE):
        return ChannelUse(dispute=f"it holds {signal_type.value}, and neither its name nor its unit says what it is")
    return ChannelUse()


def _is_logic_line(channel: StoredChannel) -> bool:
    """Return whether the channel holds only 0 and 1, and unlike a dead sensor switches slowly or is named as a line."""
    if not np.isin(channel.read_values(0, MIN_SIGNAL_VALUES), (0, 1)).all():
        return False
    values = np.concatenate(read_blocks(channel))
    is_boolean = channel.dtype == np.uint8 and values.any()  # as LabVIEW stores Booleans
    is_marked = is_boolean or _LOGIC_LINE.fullmatch(channel.name) or 0 < np.mean(np.diff(values) != 0) < 0.25
    return bool(is_marked and np.isin(values, (0, 1)).all())


def _normalize_name(name: str) -> str:
    return "/".join(" ".join(part.split()) for part in name.casefold().split("/"))


def is_point(full_name: str, point: str) -> bool:
    """Return whether `full_name` (`group/channel`) matches a plan's `point` (`channel` or `step/channel`)."""
    suffix = f"/{_normalize_name(point)}"
    names = (full_name, channel_names.strip_unit(full_name))
    return any(f"/{_normalize_name(name)}".endswith(suffix) for name in names)


def match_channels(channels: Sequence[StoredChannel], requested: str) -> tuple[list[StoredChannel], bool]:
    """Return the channels that match a name, `group/name` or glob pattern, and whether it matched as a pattern."""
    normalized = _normalize_name(requested)
    matchers = (
        lambda name: name == requested,
        lambda name: _normalize_name(name) == normalized,
        lambda name: _normalize_name(channel_names.strip_unit(name)) == normalized,
        lambda name: fnmatchcase(_normalize_name(name), normalized),
    )
    for matches in matchers:
        if matched := [channel for channel in channels if matches(channel.full_name) or matches(channel.name)]:
            return matched, matches is matchers[-1]
    available = format_list([channel.full_name for channel in channels]) or "no channels"
    raise UnreadableError(f"has no channel {requested!r}. It has {available}.")
