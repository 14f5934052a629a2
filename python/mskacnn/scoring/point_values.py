"""Collects all values of one point with their limits, as the input of the rule table."""

import math
from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from mskacnn.analysis.values.bands import PARTIAL_PREFIX
from mskacnn.decision import limits
from mskacnn.decision.faults import FaultEvidence, get_covered_faults
from mskacnn.decision.values import DEFINITIONS, Value, get_definition
from mskacnn.frozen import Reason
from mskacnn.frozen.references import Limit
from mskacnn.scoring.capture import CaptureAnalysis
from mskacnn.scoring.results import PointResult
from mskacnn.scoring.setup import Conditions
from mskacnn.scoring.windows import WindowStatistics

_ORDER = {name: index for index, name in enumerate(DEFINITIONS)}


def decide_point(
    conditions: Conditions, statistics: WindowStatistics, capture: CaptureAnalysis, duration_s: float | None
) -> PointResult:
    """Return a point's result. `duration_s` is None for an endless stream, to which no minimum duration applies."""
    metadata, (lines, measurement) = conditions.metadata, capture
    checks = list(_check_windows(conditions, statistics, duration_s))
    is_valid = statistics.window_count and max(statistics.count_by_reason) < Reason.QUIET
    measured_rpm = lines.speed_rpm if is_valid else None

    numbers = ({"speed_rpm": lines.speed_rpm} if lines.speed_rpm else {}) | measurement.values
    baselines = limits.get_value_baselines(metadata, measurement.rpm)
    if (gain := limits.compute_allowed_gain(numbers.get("rms"), baselines.get("rms"), conditions.limits)) > 1:
        baselines = limits.get_value_baselines(metadata, measurement.rpm, gain) | {"rms": baselines["rms"]}
    evidence = FaultEvidence(metadata, lines, statistics.evidence if metadata.faults else None)
    fractions, fraction_baselines, reasons = statistics.collect_fractions(allow_outlier="burst_db" in baselines)
    numbers = {name: float(n) for name, n in (numbers | evidence.numbers | fractions).items() if math.isfinite(n)}
    baselines |= evidence.baselines | fraction_baselines
    replaced, values = limits.find_replaced_names(conditions.limits), {}
    for name, number in numbers.items():
        whole_name, unit = name.removeprefix(PARTIAL_PREFIX), get_definition(name).unit
        unit = measurement.band_units.get(name, measurement.unit if unit is None else unit)
        set_limit, baseline = limits.get_set_limit(conditions.limits, whole_name), baselines.get(whole_name)
        values[name] = limits.build_value(name, number, unit, set_limit, baseline, is_replaced=whole_name in replaced)

    fault_reasons, side_effects, fault = evidence.attribute(values)
    for name, value in values.items():
        if name in side_effects and value.learned:
            values[name] = Value(name, value.value, value.unit)
        elif not value.met or name in fault_reasons:
            own_reason = fault_reasons.get(name, reasons.get(name)) if value.learned else None
            reason = limits.describe_excess(value, numbers) if own_reason is None and not value.met else own_reason
            values[name] = replace(value, reason=reason or "")
    if is_valid:
        checks += _check_values(conditions, values, baselines.keys() - replaced)
    probabilities = statistics.probabilities if metadata.faults else {}  # empty for a model without a network
    label = max(probabilities, key=probabilities.__getitem__, default="")
    result = PointResult.from_values(
        (*values.values(), *checks),
        fault,
        label=label,
        confidence=probabilities.get(label, 0.0),
        windows=statistics.window_count,
        fault_windows=statistics.count_by_reason[Reason.FAULT],
        rms=statistics.rms,
        duration_s=duration_s or 0.0,
        probabilities=probabilities,
        faults_covered=get_covered_faults(metadata),
        note="The speed could not be measured." if is_valid and conditions.rpm_range and not measured_rpm else "",
    )
    mismatch = conditions.mismatch_reason or conditions.get_speed_error(measured_rpm, "The measured speed")
    return result.with_flag("wrong_rate_or_speed", mismatch) if mismatch else result


def _check_windows(conditions: Conditions, statistics: WindowStatistics, duration_s: float | None) -> Iterator[Value]:
    """Yield `invalid_window_count`, and each other check on the signal and its length that is not met."""
    metadata, counts = conditions.metadata, statistics.count_by_reason
    invalid_count = sum(count for reason, count in counts.items() if reason > Reason.QUIET)
    value = limits.build_value("invalid_window_count", float(invalid_count), "", Limit(max=0.0), None)
    yield replace(value, reason=statistics.describe_windows(Reason(max(counts)))) if invalid_count else value
    if Reason.QUIET in counts and not invalid_count:
        value = limits.build_value("quiet_window_count", float(counts[Reason.QUIET]), "", Limit(max=0.0), None)
        yield replace(value, reason=statistics.describe_windows(Reason.QUIET))
    learned_s = metadata.reference.min_duration_s if metadata.reference else 0.0
    set_limit = limits.get_set_limit(conditions.limits, "duration_s")
    limit = Limit(
        learned_s if set_limit is None or set_limit.min is None else set_limit.min, set_limit.max if set_limit else None
    )
    needed_s = max(metadata.window_samples / metadata.sample_rate_hz, limit.min or 0.0)
    too_short = (
        f"Too short: {duration_s or 0:.3g} s, but the model needs {needed_s:.3g} s without a gap. Record for longer."
    )
    if not statistics.window_count:
        yield Value.from_flag("too_few_samples", too_short)
    elif duration_s is not None and not limit.contains(duration_s):
        value = limits.build_value("duration_s", duration_s, "s", limit, None)
        yield replace(value, reason=too_short if duration_s < needed_s else limits.describe_excess(value, {}))
    if not conditions.can_pass:
        known_parts = "only simulated good parts" if metadata.reference else "no good parts"
        remedy = "Commission it with --healthy recordings from this rig."
        yield Value.from_flag("no_good_parts", f"The model knows {known_parts}, so it cannot pass this one. {remedy}")


def _check_values(conditions: Conditions, values: Mapping[str, Value], learned_names: set[str]) -> Iterator[Value]:
    """Yield the flags for a limit whose value is missing, and for a weak signal at a point without a model."""
    set_names = [name for name, limit in conditions.limits.items() if limit != "off" and name != "duration_s"]
    # The covered part of a band is held to the learned limit of the whole band.
    learned = sorted((n for n in learned_names if PARTIAL_PREFIX + n not in values), key=lambda n: _ORDER.get(n, 0))
    if missing := [name for name in dict.fromkeys((*set_names, *learned)) if name not in values]:
        numbers = {name: value.value for name, value in values.items()}
        texts = (limits.describe_unmeasured(name, numbers, is_set=name in set_names) for name in missing[:3])
        yield Value.from_flag("unmeasured_value", " ".join(texts))
    for name, value in values.items() if not conditions.has_model else ():
        if get_definition(name).is_level and value.limit and value.value < (value.limit.min or 0):
            yield Value.from_flag("weak_signal", f"{value.reason} Check that the sensor is fixed and the shaft turns.")
            return
