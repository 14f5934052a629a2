import math

import msgspec
import pytest

from decision_support import decide_values, derive_value_reference, make_measurement
from mskacnn.decision.values import Value
from mskacnn.frozen import Verdict
from mskacnn.frozen.references import Limit

HIGH = "velocity_high_um_s"


def apply_limits(values, **set_limits):
    """Return the values named in `values`, the verdict and the reason. The learned limit on `rms` is 0.25 g."""
    units = {name: "um/s" if "velocity" in name else "g" for name in values}
    measurement = make_measurement({"rms": 0.1, "loudest_rms": 0.1, "peak": 0.3} | values, units)
    result = decide_values(measurement, derive_value_reference(0.1), set_limits)
    reason = "" if result.verdict == Verdict.PASS else result.reason
    return tuple(value for value in result.values if value.name in values), result.verdict, reason


@pytest.mark.parametrize(
    ("rms", "limit", "verdict", "reason"),
    [
        (0.25, None, Verdict.PASS, ""),
        (0.3, None, Verdict.RETEST, "The RMS level (rms) is 0.3 g, over the learned limit of 0.25 g."),
        (0.3, Limit(max=0.4), Verdict.PASS, ""),
        (0.20001, Limit(max=0.2), Verdict.FAIL, "The RMS level (rms) is 0.20001 g, over the set limit of 0.2 g."),
        (0.3, Limit(min=0.1), Verdict.RETEST, "The RMS level (rms) is 0.3 g, over the learned limit of 0.25 g."),
        (0.05, Limit(min=0.1), Verdict.FAIL, "The RMS level (rms) is 0.05 g, under the set limit of 0.1 g."),
        (0.6, Limit(min=0.5), Verdict.PASS, ""),
    ],
)
def test_set_limits_fail_and_learned_ones_ask_for_a_retest(rms, limit, verdict, reason):
    values, *outcome = apply_limits({"rms": rms}, **({"rms": limit} if limit else {}))
    assert outcome == [verdict, reason]
    assert values[0].met == (verdict == Verdict.PASS)
    text = msgspec.json.encode(values)
    assert b"null" not in text
    assert msgspec.json.decode(text, type=tuple[Value, ...]) == values


@pytest.mark.parametrize("values", [{}, {HIGH: math.nan}])
def test_a_set_limit_is_not_met_by_a_value_that_is_missing(values):
    checked_values, verdict, reason = apply_limits(values, **{HIGH: Limit(max=50)})
    assert (checked_values, verdict) == ((), Verdict.RETEST)
    assert "could not be measured" in reason


def test_part_of_a_band_can_fail_a_limit_and_never_meet_it():
    _, verdict, reason = apply_limits({"partial_" + HIGH: 20}, **{HIGH: Limit(30, 50)})
    assert verdict == Verdict.RETEST
    assert "Record at a higher sample rate" in reason
    _, verdict, reason = apply_limits({"partial_" + HIGH: 1234.5}, **{HIGH: Limit(30, 50)})
    assert verdict == Verdict.FAIL
    assert "at least 1234 um/s, over the set limit of 50 um/s" in reason


def test_a_value_far_past_its_learned_limit_fails():
    assert apply_limits({"rms": 9})[1:] == (
        Verdict.FAIL,
        "The RMS level (rms) is 9 g, over the learned limit of 0.25 g.",
    )


def test_a_failure_outranks_a_retest():
    _, verdict, reason = apply_limits({"rms": 0.3, "mine": 2}, mine=Limit(max=1), other=Limit(max=1))
    assert (verdict, reason) == (Verdict.FAIL, "The value mine is 2 g, over the set limit of 1 g.")


@pytest.mark.parametrize("fields", [{}, {"min": 2, "max": 1}, {"max": math.nan}, {"max": math.inf}, {"maximum": 1}])
def test_an_impossible_limit_is_refused(fields):
    with pytest.raises(msgspec.ValidationError):
        msgspec.convert(fields, Limit)
