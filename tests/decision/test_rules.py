"""The rule table, on values that are made up."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from mskacnn.decision.limits import build_value
from mskacnn.decision.rules import RULES, UNDECIDED, collect_inputs
from mskacnn.decision.values import CHECK_GROUPS, DEFINITIONS, FLAGS, Value
from mskacnn.frozen import Verdict
from mskacnn.frozen.references import Baseline, Limit
from mskacnn.scoring import PartResult, PointResult

LIMITED_NAMES = [name for name, definition in DEFINITIONS.items() if definition.group not in CHECK_GROUPS]
POSITIVE = st.floats(0.01, 100)


def make_value(name, ratio):
    """Return the value `name` at `ratio` of a learned limit."""
    number = 10**ratio if DEFINITIONS[name].is_logarithmic else 1 + 9 * ratio
    return replace(build_value(name, number, "", None, Baseline(1, 10)), reason=f"{name}.")


def decide(*flags, **ratios):
    values = [make_value(name, ratio) for name, ratio in ({"peak": 0} | ratios).items()]
    return PointResult.from_values((*values, *(Value.from_flag(flag, f"{flag}.") for flag in flags)), "outer_race")


@pytest.mark.parametrize(
    ("flags", "ratios", "expected"),
    [
        ([], {"rms": 1}, ("pass", "within_limits", "", "")),
        ([], {"rms": 1.1}, ("retest", "learned_limit", "part", "")),
        ([], {"rms": 2.1}, ("fail", "far_past_limit", "part", "")),
        ([], {"kurtosis": 9}, ("retest", "learned_limit", "part", "")),
        ([], {"outer_race_line_score": 1.5}, ("retest", "learned_limit", "part", "")),
        ([], {"outer_race_line_score": 2, "rms": 3}, ("fail", "fault_lines", "part", "outer_race")),
        ([], {"outer_race_line_score": 1.2, "network_log_odds": 0.9}, ("fail", "fault_lines", "part", "outer_race")),
        ([], {"outer_race_line_score": 1, "network_log_odds": 1}, ("pass", "within_limits", "", "")),
        ([], {"network_log_odds": 2}, ("fail", "network", "part", "outer_race")),
        (["acquisition_doubt"], {"rms": 2.1}, ("retest", "incomplete_test", "rig", "")),
        (["acquisition_doubt"], {"rms": 1.1}, ("retest", "incomplete_test", "rig", "")),
        (["acquisition_doubt"], {"outer_race_line_score": 3}, ("fail", "fault_lines", "part", "outer_race")),
        (["disputed_samples"], {"outer_race_line_score": 3}, ("retest", "wrong_conditions", "rig", "")),
        (["weak_signal", "disputed_samples"], {"rms": 9}, ("retest", "invalid_signal", "rig", "")),
        (["not_scored"], {}, ("error", "not_scored", "rig", "")),
    ],
)
def test_the_first_matching_rule_decides(flags, ratios, expected):
    result = decide(*flags, **ratios)
    assert (result.verdict.word, result.decided_by, result.cause, result.fault) == expected


@st.composite
def draw_limited_values(draw):
    """Draw rows of a name, a number, a set limit and a learned one. Most numbers lie near their limits."""
    rows = []
    for name in draw(st.lists(st.sampled_from(LIMITED_NAMES), min_size=1, max_size=5, unique=True)):
        typical, width = draw(POSITIVE), draw(POSITIVE)
        number = typical + width * draw(st.sampled_from([0, 0.5, 0.99, 1]) | st.floats(0, 1.2) | st.floats(-1, 3))
        set_limit = draw(st.sampled_from([None, Limit(max=typical + width), Limit(min=typical / 2)]))
        baseline = Baseline(typical, typical + width) if set_limit is None or draw(st.booleans()) else None
        rows.append((name, number, set_limit, baseline))
    return rows


def decide_rows(rows):
    values = (
        build_value(name, number, "", limit, baseline, is_replaced=bool(limit and limit.max is not None))
        for name, number, limit, baseline in rows
    )
    return PointResult.from_values(tuple(values))


@settings(max_examples=400)
@given(draw_limited_values())
def test_a_point_passes_exactly_if_every_value_is_met(rows):
    result = decide_rows(rows)
    assert (result.verdict == Verdict.PASS) == all(value.met for value in result.values) == (result.limit_ratio <= 1)


@settings(max_examples=400)
@given(draw_limited_values(), st.data(), POSITIVE)
def test_raising_a_limit_never_rejects_a_part_that_passed(rows, data, rise):
    index = data.draw(st.integers(0, len(rows) - 1))
    name, number, limit, baseline = rows[index]
    if limit and limit.max is not None:
        limit = Limit(max=limit.max + rise)
    elif baseline:
        baseline = Baseline(baseline.typical, baseline.limit + rise)
    raised = [*rows[:index], (name, number, limit, baseline), *rows[index + 1 :]]
    assert decide_rows(rows).verdict != Verdict.PASS or decide_rows(raised).verdict == Verdict.PASS


@settings(max_examples=200)
@given(draw_limited_values(), st.data())
def test_a_nan_cannot_pass(rows, data):
    index = data.draw(st.integers(0, len(rows) - 1))
    rows[index] = (rows[index][0], math.nan, *rows[index][2:])
    assert decide_rows(rows).verdict != Verdict.PASS


def test_a_point_without_any_limit_cannot_pass():
    result = PointResult.from_values((Value("rms", 1.0, "g"),))
    assert (result.verdict, result.decided_by, result.cause) == (Verdict.RETEST, UNDECIDED.name, "rig")


@pytest.mark.parametrize("flag", FLAGS)
def test_no_flag_lets_a_part_pass_and_each_is_named_in_the_reason(flag):
    result = decide(rms=0.5).with_flag(flag, "The cause")
    assert result.verdict != Verdict.PASS
    assert (result.reason, [value.name for value in result.values if not value.met]) == ("The cause.", [flag])


def test_conditions_evaluate_on_arrays_as_on_numbers():
    points = [decide(rms=ratio, outer_race_line_score=2.5 - ratio) for ratio in np.linspace(0, 2.5, 11)]
    inputs = [collect_inputs(point.values) for point in points]
    arrays = {name: np.array([row[name] for row in inputs]) for name in inputs[0]}
    first_matches = np.argmax([rule.condition.evaluate(arrays) for rule in RULES], axis=0)
    assert [RULES[index].name for index in first_matches] == [point.decided_by for point in points]


def test_a_part_names_an_invalid_signal_beside_the_point_that_fails():
    failed, invalid = replace(decide(rms=3), name="DE"), replace(decide("weak_signal"), name="NDE")
    assert PartResult("", (failed, invalid)).reason == "DE: rms. NDE: weak_signal."
    doubtful = replace(decide(rms=1.5), name="DE")
    assert PartResult("", (doubtful, invalid)).cause == "rig"
