import msgspec
import numpy as np
import pytest
from msgspec.structs import replace

from decision_support import (
    LIMITS_ONLY_METADATA,
    decide_capture,
    make_good_part,
    make_measurement,
    make_window,
)
from mskacnn.analysis.lines import Line, Lines, WindowEvidence
from mskacnn.bearings import CLASSES, Bearing
from mskacnn.decision.faults import describe_evident_fault
from mskacnn.decision.learner import calibrate_window_threshold, learn_limits
from mskacnn.frozen import CountingRule, Reason, Verdict
from mskacnn.frozen.references import Baseline, LineReference, SpeedGroup, ValueReference
from mskacnn.workflows.building.calibration import calibrate_models
from random_models import make_paper_model, replace_metadata

METADATA = replace(LIMITS_ONLY_METADATA, architecture="mskacnn", classes=CLASSES, bearing=Bearing.named("6202"))
ORDERS = {"ball": 3.98, "inner_race": 4.95, "outer_race": 3.05, "ball_mixing": 0.38}
PASS, RETEST, FAIL = Verdict.PASS, Verdict.RETEST, Verdict.FAIL


def make_lines(*, shaft_score=0.0, speed_rpm=1800.0, tonal=3.5, **scores):
    faults = {name: Line(order, 5 + scores.get(name, 4), scores.get(name, 3.5)) for name, order in ORDERS.items()}
    return Lines(speed_rpm, faults, {"outer_race": Line(3.05, 9, tonal)}, duration_s=5, shaft_score=shaft_score)


def make_evidence(odds, fault="outer_race", reason=Reason.GOOD):
    """Return at least 20 windows whose log-odds of `fault` repeat `odds`."""
    good_probabilities = 1 / (1 + np.exp(np.resize(odds, max(np.size(odds), 20))))
    return [
        make_window(reason, [{"normal": good, fault: 1 - good}.get(name, 0.0) for name in CLASSES])
        for good in good_probabilities.tolist()
    ]


def summarize_windows(windows):
    evidence = WindowEvidence(CLASSES, "normal")
    for window in windows:
        evidence.add(window.reason, window.probabilities)
    return evidence


def make_good_parts(tests):
    return [
        make_good_part(serial, lines=lines, network=summarize_windows(windows))
        for serial, (lines, windows) in enumerate(tests)
    ]


def learn_line_reference(tests, classes=CLASSES):
    """Return the `LineReference` of `tests`, each the lines and the windows of a distinct part."""
    return learn_limits({"": replace(METADATA, classes=classes)}, make_good_parts(tests), simulated=False)[
        ""
    ].line_reference


def decide_fault(lines, windows, reference, classes=CLASSES, recorded=()):
    """Return the `PointResult`. If `windows` is None, the network's output is typical of good parts."""
    metadata = replace(METADATA, classes=classes, line_reference=reference, trained_on={"recordings": recorded})
    windows = [
        window._replace(probabilities=tuple(window.probabilities[CLASSES.index(name)] for name in classes))
        for window in windows or make_evidence(-3.5)
    ]
    return decide_capture(metadata, lines=lines, windows=windows)


def get_outcome(result):
    return result.verdict, result.fault


REFERENCE = learn_line_reference([(make_lines(), make_evidence(-3.5))] * 10)


@pytest.mark.parametrize(
    ("lines", "evidence", "verdict", "fault"),
    [
        (make_lines(), make_evidence(-3), PASS, ""),
        (make_lines(outer_race=7), make_evidence(-3.5), RETEST, ""),
        (make_lines(), make_evidence(0), RETEST, ""),
        (make_lines(outer_race=8.5), make_evidence(-1), FAIL, "outer_race"),
        (make_lines(inner_race=7), make_evidence(0), FAIL, "unknown"),
        (make_lines(inner_race=25, ball=12), make_evidence(5), FAIL, "inner_race"),
        (make_lines(inner_race=25), None, FAIL, "inner_race"),
        (make_lines(inner_race=25, outer_race=24), make_evidence(5), FAIL, "unknown"),
        (make_lines(ball=15, ball_mixing=20), make_evidence(5), FAIL, "ball"),
        (make_lines(ball_mixing=12), make_evidence(-3.5), FAIL, "ball_mixing"),
        (make_lines(), make_evidence(5), FAIL, "unknown"),
        (make_lines(), make_evidence(5, "ball"), FAIL, "ball"),
        (None, make_evidence(5), FAIL, "outer_race"),
        (make_lines(shaft_score=25), make_evidence(5), RETEST, ""),
        (make_lines(tonal=25), make_evidence(-3.5), RETEST, ""),
        (make_lines(tonal=12), make_evidence(-1), FAIL, "outer_race"),
        (make_lines(inner_race=25, speed_rpm=None), make_evidence(-3.5), RETEST, ""),
        (make_lines(), make_evidence([-3.5] * 98 + [5, 5]), RETEST, ""),
        (make_lines(), make_evidence([-3.5] * 9 + [5]), RETEST, ""),
        (make_lines(), make_evidence([-3.5] * 99 + [3]), PASS, ""),
    ],
)
def test_the_decision(lines, evidence, verdict, fault):
    result = decide_fault(lines, evidence, REFERENCE)
    assert get_outcome(result) == (verdict, fault)
    assert result.cause == ("" if verdict == PASS else "part")


@pytest.mark.parametrize("reason", [Reason.QUIET, Reason.CLIPPED])
def test_an_invalid_signal_gets_retest_whatever_the_network_finds(reason):
    result = decide_fault(make_lines(), make_evidence(5, "ball", reason), REFERENCE)
    assert (result.verdict, result.fault, result.cause, result.decided_by) == (RETEST, "", "rig", "invalid_signal")


def test_the_reason_is_in_an_engineers_terms():
    reason = decide_fault(make_lines(inner_race=25), None, REFERENCE).reason
    assert reason == "Inner race: 4.95 orders, 21 dB over good parts."


def test_a_fault_that_the_model_does_not_know_fails_without_a_name():
    classes = ("normal", "outer_race")
    reference = learn_line_reference([(make_lines(), make_evidence(-3.5))] * 10, classes)
    assert get_outcome(decide_fault(make_lines(inner_race=25), None, reference, classes)) == (FAIL, "unknown")
    assert decide_fault(make_lines(ball_mixing=25), None, reference, classes).verdict == PASS


def test_what_good_parts_show_is_no_fault_and_one_bad_part_among_them_hides_none():
    reference = learn_line_reference([(make_lines(inner_race=score), make_evidence(1)) for score in (10, 12, 14)])
    assert decide_fault(make_lines(inner_race=15), make_evidence(2), reference).verdict == PASS
    contaminated = learn_line_reference(
        [(make_lines(), make_evidence(-3.5))] * 7 + [(make_lines(ball=40), make_evidence(6))]
    )
    assert decide_fault(make_lines(ball=15), None, contaminated).verdict == FAIL
    assert decide_fault(make_lines(), make_evidence(0), contaminated).verdict == RETEST


def test_a_network_that_learned_a_fault_on_the_rig_outweighs_faint_lines_of_another():
    def get_fault(score, evidence, classes=CLASSES, recorded=("ball",)):
        return decide_fault(make_lines(inner_race=score), evidence, REFERENCE, classes, recorded).fault

    assert get_fault(14, make_evidence(5, "ball")) == "unknown"
    assert get_fault(14, make_evidence(5, "ball"), recorded=()) == "inner_race"
    assert get_fault(14, make_evidence(-1, "ball")) == get_fault(25, make_evidence(5, "ball")) == "inner_race"
    assert get_fault(25, make_evidence(5, "ball"), classes=("normal", "ball")) == "ball"


def test_without_good_parts_lines_fail_a_part_only_if_the_network_does_not_deny_them():
    assert get_outcome(decide_fault(make_lines(inner_race=25), make_evidence(4), None)) == (FAIL, "inner_race")
    assert decide_fault(make_lines(inner_race=25), make_evidence(-4), None).verdict == RETEST
    assert decide_fault(make_lines(inner_race=10), make_evidence(-4), None).verdict == PASS


def test_an_evident_fault_needs_the_speed_or_impacts():
    assert "(inner_race) at 4.95 orders" in describe_evident_fault(make_lines(inner_race=25), is_impulsive=False)
    assert describe_evident_fault(make_lines(inner_race=25, speed_rpm=None), is_impulsive=True)
    assert not describe_evident_fault(make_lines(inner_race=25, speed_rpm=None), is_impulsive=False)
    assert not describe_evident_fault(make_lines(inner_race=14), is_impulsive=True)


def test_calibrating_the_windows_leaves_the_decision_as_it_was():
    odds = np.random.default_rng(0).normal(0, 1, (20, 50))
    parts = make_good_parts([(None, make_evidence(log_odds)) for log_odds in odds])
    good_bias, rule = calibrate_window_threshold([part.recordings[""].network for part in parts])
    assert np.mean(odds > good_bias) < 0.005 < np.mean(odds > good_bias - 1)
    assert rule == CountingRule(max_fraction=0.08)
    before = learn_limits({"": METADATA}, parts, simulated=False)[""].line_reference
    trained = replace_metadata(make_paper_model(), classes=CLASSES)
    calibrated = calibrate_models({"": trained}, parts, simulated=False, false_reject_percent=1)[""]
    bias_change = calibrated.weights["dense1/bias"] - trained.weights["dense1/bias"]
    assert bias_change == pytest.approx([good_bias * (name == "normal") for name in CLASSES])
    after = calibrated.metadata.line_reference
    verdicts = [decide_fault(None, make_evidence(log_odds), before).verdict for log_odds in (0, 3, 6)]
    assert verdicts == [PASS, RETEST, FAIL]
    assert verdicts == [
        decide_fault(None, make_evidence(log_odds - good_bias), after).verdict for log_odds in (0, 3, 6)
    ]


def test_the_reference_is_small_and_round_trips_through_json():
    text = msgspec.json.encode(REFERENCE)
    assert len(text) < 1000
    assert msgspec.json.decode(text, type=LineReference) == REFERENCE
    with pytest.raises(msgspec.ValidationError):
        msgspec.json.decode(text.replace(b'"limit":6.5', b'"limit":0'), type=LineReference)


def passes_window_checks(reasons, *, has_burst_limit):
    """Return whether windows with `reasons` pass, if the lines, log-odds and values are typical of good parts."""
    group = SpeedGroup(limits={"burst_db": Baseline(1.0, 7.0)} if has_burst_limit else {})
    metadata = replace(METADATA, line_reference=REFERENCE, value_reference=ValueReference(groups=(group,)))
    windows = [make_evidence(-3.5, reason=reason)[0] for reason in reasons]
    measurement = make_measurement({"burst_db": 1.0})
    return decide_capture(metadata, measurement=measurement, lines=make_lines(), windows=windows).verdict == PASS


@pytest.mark.parametrize(
    ("reasons", "expected"),
    [
        ([Reason.GOOD] * 6 + [Reason.FAULT] * 4, True),
        ([Reason.GOOD] * 4 + [Reason.FAULT] * 6, False),
        ([Reason.GOOD] * 19 + [Reason.LOUD], True),
        ([Reason.GOOD] * 50 + [Reason.LOUD, Reason.FAULT] * 3, False),
        ([Reason.GOOD] * 50 + [Reason.DROPOUT], False),
        ([], False),
    ],
)
def test_the_checks_are_counted_apart_from_the_network(reasons, expected):
    assert passes_window_checks(reasons, has_burst_limit=False) == expected
    assert passes_window_checks(reasons, has_burst_limit=True) == expected


def test_windows_without_a_reference_cannot_pass():
    result = decide_capture(
        replace(LIMITS_ONLY_METADATA, reference=None), windows=[make_window(Reason.NO_REFERENCE)] * 5
    )
    assert (result.verdict, result.value("no_good_parts")) == (RETEST, 1)


def test_in_a_short_test_one_outlier_window_can_be_left_to_the_values():
    reasons = [Reason.GOOD] * 4 + [Reason.SPECTRUM]
    assert not passes_window_checks(reasons, has_burst_limit=False)
    assert passes_window_checks(reasons, has_burst_limit=True)
