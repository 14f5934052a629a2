"""The rule table, the value definitions and a model's limits as rows, for `inspect` and for the manual."""

from typing import Any

from mskacnn.decision import limits
from mskacnn.decision.faults import get_fault_baselines
from mskacnn.decision.rules import RULES, UNDECIDED
from mskacnn.decision.values import DEFINITIONS, get_definition
from mskacnn.frozen import ModelMetadata
from mskacnn.frozen.references import Baseline, Limit
from mskacnn.scoring.windows import get_fraction_baselines


def describe_rules() -> list[dict[str, str]]:
    """Return a row for each rule, in the order in which they apply."""
    return [
        {"rule": rule.name, "verdict": rule.verdict.word, "cause": rule.cause, "condition": str(rule.condition)}
        for rule in (*RULES, UNDECIDED)
    ]


def list_limits(metadata: ModelMetadata, set_limits: limits.SetLimits, rpm: float | None) -> list[dict[str, Any]]:
    """Return a row for each limit of a point with `set_limits`, at `rpm` or else at each speed of its good parts."""
    groups = metadata.value_reference.groups if metadata.value_reference else ()
    speeds = (
        [group.rpm for group in groups] if len(groups) > 1 and not rpm else [rpm or (groups[0].rpm if groups else None)]
    )
    common = get_fault_baselines(metadata) | get_fraction_baselines(metadata)
    checks = {"invalid_window_count": Limit(max=0.0)}
    if metadata.reference:
        checks |= {"quiet_window_count": Limit(max=0.0), "duration_s": Limit(min=metadata.reference.min_duration_s)}
    replaced, rows = limits.find_replaced_names(set_limits), []
    for speed in speeds:
        baselines: dict[str, Baseline] = limits.get_value_baselines(metadata, speed) | common
        for name in dict.fromkeys((*DEFINITIONS, *set_limits)):
            baseline, set_limit = baselines.get(name), limits.get_set_limit(set_limits, name)
            value = limits.build_value(
                name, 0.0, "", set_limit or checks.get(name), baseline, is_replaced=name in replaced
            )
            if value.limit or baseline:
                sources = [source for source, applies in (("set", set_limit), ("learned", value.learned)) if applies]
                unit = get_definition(name).unit if name in DEFINITIONS else ""
                row = {
                    "name": name,
                    "group": "set_limit"
                    if set_limit and not value.learned and name not in checks
                    else get_definition(name).group,
                    "typical": baseline.typical if baseline else None,
                    "min": value.limit.min if value.limit else None,
                    "max": value.limit.max if value.limit else None,
                    "unit": (metadata.unit or "") if unit is None else unit,
                    "source": " and ".join(sources) or ("check" if name in checks else "off"),
                }
                rows.append(row | {"rpm": speed} if len(speeds) > 1 else row)
    return rows
