"""Parse the metadata that a file states for a channel: unit, sample rate and start time. Nothing is estimated."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any

import numpy as np

from mskacnn.recordings.channel_names import SECONDS_BY_UNIT, find_unit_in_name, parse_name
from mskacnn.recordings.contents import StoredChannel
from mskacnn.recordings.conventions import Field, find_keys, find_text, find_values
from mskacnn.recordings.numbers import infer_rates, is_ambiguous, parse_number, round_rate, split_unit, to_number
from mskacnn.signals import is_signal_unit

MAX_RATE_HZ = 1e8
MIN_VIBRATION_RATE_HZ = 200  # a lower rate suggests that a unitless time axis is in ms, or holds row numbers
_HZ_FACTOR_BY_UNIT = {"hz": 1, "s/s": 1, "sps": 1, "samples/s": 1, "khz": 1000, "ks/s": 1000, "ksps": 1000}
_UNIT_SUFFIX = re.compile(r"(?i)^(?:acc|vib)\w*_(m?g)$|_(mV|volts?)$")


def inherit_properties(parent: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """Merge `own` over `parent`. A unit, rate or nonzero speed in `own` replaces the parent's under any of its keys."""
    replaced = [field for field in (Field.UNIT, Field.RATE) if find_keys(own, field)]
    replaced += [Field.SPEED] if any(find_values(own, Field.SPEED)) else []
    kept = dict(parent)
    for match in (match for field in replaced for match in find_keys(parent, field)):
        del kept[match.key]
    return {**kept, **own} | {match.key: kept[match.key] for match in find_keys(kept, Field.SPEED)}


def find_serial(properties: Mapping[str, Any]) -> str | None:
    """Return the part's serial number from file-level `properties`. A channel's serial is its sensor's."""
    values = find_values(properties, Field.PART_SERIAL)
    if not find_keys(properties, Field.INSTRUMENT):
        values = [properties.get("serial", ""), *values, *find_values(properties, Field.SERIAL)]
    for value in values:
        is_float = isinstance(value, float | np.floating)
        text = (str(int(value)) if value.is_integer() else "") if is_float else str(value).strip(" \t\r\n\0")
        if text and not isinstance(value, bool):
            return text
    return None


def assign_units_from_names(channels: Sequence[StoredChannel]) -> None:
    """Give each channel without a unit of its own the unit in its name, as in `Accel (g)` or `accel_g`."""
    has_horizontal = any(channel.name.endswith("(H)") for channel in channels)
    for channel in channels:
        inherited_unit, suffix = get_unit(channel), _UNIT_SUFFIX.search(channel.name)
        unit = (suffix[1] or suffix[2]) if suffix else parse_name(channel.name).unit
        means_vertical = channel.name.endswith("(V)") and (has_horizontal or is_signal_unit(inherited_unit))
        if unit and not means_vertical and not get_own_unit(channel):
            channel.properties, channel.shares_unit = inherit_properties(channel.properties, {"unit": unit}), False


def get_unit(channel: StoredChannel) -> str | None:
    """Return the channel's own unit, or else that of its group or file."""
    unit = find_text(channel.properties, Field.UNIT)
    return unit and unit.replace("/s\ufffd", "/s²")  # LabVIEW writes a code page; npTDMS decodes UTF-8


def get_own_unit(channel: StoredChannel) -> str | None:
    return None if channel.shares_unit else get_unit(channel)


def is_simulated(channel: StoredChannel) -> bool:
    return str(channel.properties.get("simulated")).casefold() in ("true", "1", "1.0", "yes")


def get_start_time(channel: StoredChannel) -> datetime | None:
    """Return the UTC time of the first sample, from `wf_start_time` and `wf_start_offset`, or None."""
    start = channel.properties.get("wfstarttime")
    if isinstance(start, datetime) and start.year > 1904:  # LabVIEW's zero means that the time is relative
        with suppress(OverflowError):
            offset = timedelta(seconds=max(to_number(channel.properties.get("wfstartoffset")) or 0, 0))
            return start.replace(tzinfo=UTC) + offset
    return None


def get_axis_unit(channel: StoredChannel) -> str:
    """Return the unit of the channel's x axis in lowercase, `s` by default. `x_unit` may be that of a sensor `x`."""
    label = find_text(channel.properties, Field.AXIS_UNIT)
    return "s" if not label or is_signal_unit(label) else (find_unit_in_name(label) or label).casefold()


def get_increment_rate(channel: StoredChannel) -> float | None:
    """Return the sample rate in Hz that an INCREMENT property implies, or None."""
    value = next((v for v in find_values(channel.properties, Field.INCREMENT) if (to_number(v) or 0) > 0), None)
    increment, seconds_per_unit = to_number(value), SECONDS_BY_UNIT.get(get_axis_unit(channel))
    if increment is None or increment == 1.0 or seconds_per_unit is None:  # 1.0 is LabVIEW's placeholder
        return None
    if isinstance(value, str) and len(rates_hz := infer_rates(value, seconds_per_unit)) == 1:
        return min(rates_hz)
    is_float32 = increment < 1e30 and float(np.float32(increment)) == increment
    return round_rate(1 / increment / seconds_per_unit, 1e-7 if is_float32 else 1e-12)


def find_property_rates(channel: StoredChannel) -> set[float]:
    """Return the sample rates in Hz that properties state: several if they conflict or are ambiguous (`12.000`)."""
    rates_hz = set()
    for match in find_keys(channel.properties, Field.RATE):
        numbers, unit = [to_number(value := channel.properties[match.key])], ""
        if isinstance(value, str):
            text, unit = split_unit(value)
            numbers = [parse_number(text), parse_number(re.sub("[.,]", "", text)) if is_ambiguous(text) else None]
        factor = _HZ_FACTOR_BY_UNIT.get((unit.partition(" (")[0] or match.unit or "hz").casefold())
        rates_hz |= {n * f for n in numbers if n and n > 0 for f in ([factor] if factor else [1, 1000])}
    return rates_hz or _find_interval_rates(channel)


def _find_interval_rates(channel: StoredChannel) -> set[float]:
    """Return the rates that INTERVAL properties imply, except slow ones: likely the recording period."""
    rates_hz: set[float] = set()
    for match in find_keys(channel.properties, Field.INTERVAL):
        value = channel.properties[match.key]
        text, unit = split_unit(value) if isinstance(value, str) else (f"{to_number(value) or 0:.7e}", "")
        if seconds_per_unit := SECONDS_BY_UNIT.get(unit.casefold() or match.unit or get_axis_unit(channel)):
            rates_hz |= infer_rates(text, seconds_per_unit)
    return {rate_hz for rate_hz in rates_hz if rate_hz >= MIN_VIBRATION_RATE_HZ}
