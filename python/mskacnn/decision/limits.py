"""Which limit applies to each value, set or learned, and how far the value is from it."""

import math
from collections.abc import Mapping
from typing import Literal

import numpy as np

from mskacnn.analysis.values.bands import NOMINAL_RPM, PARTIAL_PREFIX, VELOCITY_BANDS_HZ
from mskacnn.analysis.values.measurement import is_same_speed, speed_gain, speed_ratio
from mskacnn.decision.values import DEFINITIONS, Value, get_definition
from mskacnn.frozen import ModelMetadata
from mskacnn.frozen.references import Baseline, Limit

type SetLimits = Mapping[str, Limit | Literal["off"]]  # by the value's name; "off" removes its learned limit


def get_set_limit(set_limits: SetLimits, name: str) -> Limit | None:
    return limit if isinstance(limit := set_limits.get(name), Limit) else None


def find_replaced_names(set_limits: SetLimits) -> set[str]:
    """Return the values whose learned limits are switched off, or replaced by a set `max` on them or on a relative."""
    names = {name for name, limit in set_limits.items() if limit == "off"}
    for name in set_limits:
        if (limit := get_set_limit(set_limits, name)) and limit.max is not None:
            names.update((name, *get_definition(name).replaces))
    return names


def get_value_baselines(metadata: ModelMetadata, rpm: float | None, gain: float = 1.0) -> dict[str, Baseline]:
    """Return the learned limits on the measurements of a part that runs at `rpm`, with the levels times `gain`."""
    if metadata.value_reference is None:
        return {}
    group = metadata.value_reference.find_nearest_group(rpm)
    speed_factor, baselines = speed_gain(speed_ratio(group, rpm)), {}
    for name, baseline in group.limits.items():
        definition = get_definition(name)
        # At another speed the velocity bands hold other tones, and the spectrum has another shape.
        if name in VELOCITY_BANDS_HZ and not is_same_speed(rpm or NOMINAL_RPM, group.rpm or NOMINAL_RPM):
            continue
        if name == "spectral_distance" and not is_same_speed(rpm, group.rpm):
            continue
        if definition.is_level and definition.is_logarithmic:
            baseline = Baseline(baseline.typical * speed_factor * gain, baseline.limit * speed_factor * gain)
        elif definition.is_level:  # the measurement of a rise over good parts allows for the speed itself
            baseline = baseline.shift(20 * math.log10(gain))
        baselines[name] = baseline
    return baselines


def compute_allowed_gain(rms: float | None, baseline: Baseline | None, set_limits: SetLimits) -> float:
    """Return by how much a part is louder than good parts, as far as a set `max` on `rms` allows it.

    The learned limits on the other levels rise by this factor. They then judge the signal's shape, and not its level.
    """
    limit = get_set_limit(set_limits, "rms")
    if not (rms and baseline and limit and limit.max is not None):
        return 1.0
    return max(min(rms, limit.max) / baseline.typical, 1.0)


def compute_limit_ratio(value: float, typical: float, bound: float, *, is_logarithmic: bool = False) -> float:
    """Return `(value - typical) / (bound - typical)`, on a dB scale if `is_logarithmic` and all are positive."""
    if is_logarithmic and min(value, typical, bound) > 0:
        value, typical, bound = map(math.log, (value, typical, bound))
    return (value - typical) / (bound - typical) if bound != typical else 2.0 * (value != typical)


def build_value(
    name: str,
    number: float,
    unit: str,
    set_limit: Limit | None,
    baseline: Baseline | None,
    *,
    is_replaced: bool = False,
) -> Value:
    """Return the value `name` under `set_limit`, and under the learned `baseline` unless that `is_replaced`."""
    low, high = (set_limit.min, set_limit.max) if set_limit else (None, None)
    if name.startswith(PARTIAL_PREFIX):  # part of a band can show that the whole is too loud, and nothing else
        low = None
    is_learned = bool(baseline and not is_replaced and (low is None or low <= baseline.limit))
    high = baseline.limit if baseline and is_learned else high
    if low is None and high is None:
        return Value(name, number, unit)
    ratios = []
    for bound, sign in ((low, -1), (high, 1)):
        if bound is None:
            continue
        is_logarithmic = False
        if baseline and (sign * (bound - baseline.typical) > 0 or (is_learned and sign > 0)):
            typical, is_logarithmic = baseline.typical, get_definition(name).is_logarithmic
        elif low is not None and high is not None:
            typical = (low + high) / 2
        else:
            typical = bound - sign * abs(bound)
        if sign * (number - bound) > 0:  # rounding must not take a ratio to the other side of 1
            ratio = compute_limit_ratio(number, typical, bound, is_logarithmic=is_logarithmic)
            ratios.append(max(ratio, math.nextafter(1, 2)))
        elif typical == bound:
            ratios.append(0.0)
        else:
            ratios.append(min(compute_limit_ratio(number, typical, bound, is_logarithmic=is_logarithmic), 1.0))
    return Value(name, number, unit, Limit(low, high), is_learned, max(ratios))


def describe_excess(value: Value, numbers: Mapping[str, float]) -> str:
    """Say that `value` is past its limit. `numbers` are the point's other values, for the frequency."""
    assert value.limit is not None
    is_under = value.limit.min is not None and value.value < value.limit.min
    bound = value.limit.min if is_under else value.limit.max
    assert bound is not None
    subject = _format_subject(value.name.removeprefix(PARTIAL_PREFIX))
    if frequency_hz := numbers.get(get_definition(value.name).frequency):
        subject += f", at {_format_number(frequency_hz, 4)} Hz,"
    digits = next((n for n in range(3, 17) if _format_number(value.value, n) != _format_number(bound, n)), 17)
    actual, limit = (f"{_format_number(number, digits)} {value.unit}".rstrip() for number in (value.value, bound))
    qualifier = "at least " if value.name.startswith(PARTIAL_PREFIX) else ""
    side, source = "under" if is_under else "over", "learned" if value.learned and not is_under else "set"
    return f"{subject} is {qualifier}{actual}, {side} the {source} limit of {limit}."


def describe_unmeasured(name: str, numbers: Mapping[str, float], *, is_set: bool) -> str:
    """Say that the value `name` has a limit, and is not among `numbers`."""
    subject = f"{_format_subject(name)} has a {'set' if is_set else 'learned'} limit"
    if PARTIAL_PREFIX + name in numbers:
        return f"{subject}, and the sample rate covers only part of its band. Record at a higher sample rate."
    if is_set and any(name in (other.name, other.frequency) for other in DEFINITIONS.values() if other.frequency):
        return f"{subject} and could not be measured. Commission the model on good parts."
    return f"{subject} and could not be measured. Check the signal's unit, sample rate, length and speed."


def _format_subject(name: str) -> str:
    description = get_definition(name).description
    return f"The {description}" if description.split()[-1] == name else f"The {description} ({name})"


def _format_number(number: float, digits: int) -> str:
    """Format `number` with at least `digits` significant digits, no exponent, and no rounding of its integer part."""
    return np.format_float_positional(number, max(digits, len(f"{abs(number):.0f}")), fractional=False, trim="-")
