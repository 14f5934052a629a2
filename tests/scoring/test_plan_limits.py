"""What a plan can set about the decision, and what a result says about it. All signals are simulated."""

import json
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mskacnn
from mskacnn import Bearing, Client, Server, Verdict
from mskacnn.bearings import IMPACT_FAULTS
from mskacnn.bridge.server import ANY_FREE_PORT
from mskacnn.decision.rules import RULES
from mskacnn.errors import PlanError
from mskacnn.scoring.point_values import decide_point
from mskacnn.simulation import Part, Rig, simulate
from mskacnn.version import VERSION
from support import run_cli
from toy import RATE_HZ, write_part

RIG = Rig.draw(Bearing.named("6205"), rpm=1800, sample_rate_hz=RATE_HZ, seed=3)
HEAD = 'part_number = "M"\n[[point]]\nchannel = "DE"\n'
WITHOUT_MODEL = "limits.rms = { min = 0.01, max = 0.5 }\n"


def simulate_part(seed=100, label="normal", rms=None, rig=RIG):
    samples = simulate(rig, Part(label, fault_db=18), duration_s=2, seed=seed, scatter_db=1)
    return samples if rms is None else samples * np.float32(rms / samples.std())


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    """A model of limits and fault lines, from 20 good parts of about 0.07 g."""
    directory = tmp_path_factory.mktemp("limits")
    for seed in range(20):
        write_part(directory / "good" / f"{seed}.tdms", {"DE": simulate_part(seed, rms=0.07 * 1.01 ** (seed - 10))})
    settings = {"bearing": RIG.bearing, "rpm": 1800, "healthy": directory / "good", "faults": ()}
    mskacnn.commission(directory / "model", sample_rate_hz=RATE_HZ, **settings)
    return directory / "model"


@pytest.fixture
def write_plan(model_directory, tmp_path):
    def write(lines="", *, has_model=True):
        model_line = f"model = {json.dumps(model_directory.as_posix())}\n" if has_model else ""
        (path := tmp_path / "plan.toml").write_text(HEAD + model_line + lines, "utf-8")
        return path

    return write


@pytest.fixture
def score(write_plan, tmp_path):
    def score_samples(samples, lines="", rate_hz=RATE_HZ, **options):
        path = write_part(tmp_path / "part.tdms", {"DE": samples}, rate_hz)
        return mskacnn.score_part(path, write_plan(lines, **options)).points[0]

    return score_samples


def list_unmet(point):
    return [value.name for value in point.values if not value.met]


@pytest.mark.parametrize(
    ("rms", "lines", "verdict", "rule"),
    [
        (0.07, "", "pass", "within_limits"),
        (0.16, "", "retest", "learned_limit"),
        (0.7, "", "fail", "far_past_limit"),
        (0.2, "limits.rms = { max = 1 }", "pass", "within_limits"),
        (0.9, "limits.rms = { max = 1 }", "pass", "within_limits"),
        (1.1, "limits.rms = { max = 1 }", "fail", "set_limit"),
        (0.01, "", "retest", "invalid_signal"),
        (0.01, "limits.rms = { min = 0.008 }", "pass", "within_limits"),
        (0.007, "limits.rms = { min = 0.008 }", "fail", "set_limit"),
        (0.0005, "limits.rms = { min = 0.008 }", "retest", "invalid_signal"),
        (0.0005, "limits.rms = { min = 0 }", "retest", "invalid_signal"),
    ],
)
def test_a_set_limit_on_the_level_replaces_every_learned_one(score, rms, lines, verdict, rule):
    point = score(simulate_part(rms=rms), lines)
    assert (point.verdict.word, point.decided_by) == (verdict, rule)
    assert bool(list_unmet(point)) == (point.limit_ratio > 1) == (verdict != "pass")
    assert verdict == "pass" or any(value.reason in point.reason for value in point.values if not value.met)


def test_a_wide_limit_on_the_level_does_not_hide_a_whine(score):
    whine = 0.1 * np.sin(2 * np.pi * 2200 / RATE_HZ * np.arange(24_000), dtype=np.float32)
    point = score(simulate_part(rms=0.07) + whine, "limits.rms = { max = 1 }")
    assert point.verdict != Verdict.PASS and "rms" not in list_unmet(point)
    assert point.value("spectral_distance_hz") == pytest.approx(2200, rel=0.1)


def test_learned_limits_are_switched_off_by_name(score):
    samples = simulate_part(rms=0.07)
    samples[12_000] += 5
    unmet = list_unmet(score(samples))
    assert "peak" in unmet
    assert list_unmet(score(samples, 'limits.peak = "off"')) == [name for name in unmet if name != "peak"]
    assert score(samples, "".join(f'limits.{name} = "off"\n' for name in unmet)).verdict == Verdict.PASS


@pytest.mark.parametrize("fault", IMPACT_FAULTS)
def test_a_fault_marks_only_its_own_values(score, fault):
    point = score(simulate_part(label=fault))
    assert (point.fault, point.decided_by, point.cause) == (fault, "fault_lines", "part")
    assert {other for other in IMPACT_FAULTS for name in list_unmet(point) if name.startswith(other)} == {fault}


def test_a_set_limit_on_a_line_replaces_the_learned_limits_of_that_fault(score):
    samples = simulate_part(label="outer_race")
    height_db = score(samples).value("outer_race_line_db")
    point = score(samples, f"limits.outer_race_line_db = {{ max = {height_db + 1} }}")
    assert not [name for name in list_unmet(point) if name.startswith(IMPACT_FAULTS)]
    assert point.fault == "" and point.decided_by != "fault_lines"
    point = score(samples, f"limits.outer_race_line_db = {{ max = {height_db - 1} }}")
    assert (point.decided_by, point.fault) == ("set_limit", "outer_race")


def test_a_clipped_sensor_over_a_set_limit_is_a_fault_of_the_rig(score):
    point = score(np.clip(simulate_part(rms=1.0), -1.5, 1.5), "limits.rms = { max = 0.1 }")
    assert (point.verdict, point.cause, point.decided_by) == (Verdict.RETEST, "rig", "invalid_signal")
    assert point.reason.startswith("The signal clips") and "invalid_window_count" in list_unmet(point)


@settings(max_examples=30)
@given(st.data())
def test_a_part_cannot_pass_if_a_limited_value_is_missing_or_nan(model_directory, data):
    scorer = mskacnn.Scorer(mskacnn.load_model(model_directory))
    scorer.push(simulate_part(rms=0.07))
    point, capture = scorer.finish()[1], scorer.capture
    assert point.verdict == Verdict.PASS
    limited = [value.name for value in point.values if value.limit and value.name in capture.measurement.values]
    name, values = data.draw(st.sampled_from(limited)), dict(capture.measurement.values)
    values[name] = data.draw(st.sampled_from([np.nan, np.inf, None]))
    damaged = replace(capture.measurement, values={key: value for key, value in values.items() if value is not None})
    for analysis in (capture._replace(measurement=damaged), capture._replace(lines=type(capture.lines)())):
        result = decide_point(scorer.conditions, scorer.statistics, analysis, 2.0)
        assert (result.verdict, result.cause, list_unmet(result)) == (Verdict.RETEST, "rig", ["unmeasured_value"])


@pytest.mark.parametrize("rate_hz", [2000, 12_000, 51_200])
@pytest.mark.parametrize(
    ("transform", "verdict", "cause"),
    [
        (lambda samples: samples, "pass", ""),
        (lambda samples: samples * 10, "fail", "part"),
        (lambda samples: samples / 100, "retest", "rig"),
        (lambda samples: np.clip(samples, -0.1, 0.1), "retest", "rig"),
        (lambda samples: np.where(np.arange(len(samples)) == 1000, np.nan, samples), "retest", "rig"),
        (lambda samples: samples[:100], "retest", "rig"),
    ],
)
def test_a_point_needs_no_model(score, rate_hz, transform, verdict, cause):
    samples = np.random.default_rng(0).normal(0, 0.1, 2 * rate_hz).astype(np.float32)
    point = score(transform(samples), WITHOUT_MODEL, rate_hz, has_model=False)
    assert (point.verdict.word, point.cause) == (verdict, cause)


def test_a_point_without_a_model_has_its_limits_in_its_unit(score):
    point = score(simulate_part(rms=0.1), 'unit = "m/s^2"\n' + WITHOUT_MODEL, has_model=False)
    assert (point.verdict, point.value("rms")) == (Verdict.FAIL, pytest.approx(0.981, abs=0.01))


GRADES = """
[[grade]]
name = "Z3"
limits.rms = { max = 0.05 }
[[grade]]
name = "Z2"
limits.rms = { max = 0.05 }
point_limits.DE.rms = { max = 0.1 }
"""


@pytest.mark.parametrize(("rms", "grade"), [(0.04, "Z3"), (0.08, "Z2"), (0.2, ""), (0.001, "")])
def test_a_part_that_passes_gets_the_best_grade_that_it_meets(score, rms, grade):
    point = score(simulate_part(rms=rms), WITHOUT_MODEL + GRADES, has_model=False)
    assert (point.grade, point.verdict == Verdict.PASS) == (grade, rms > 0.01)


def test_every_route_and_the_journal_give_the_decision_of_a_plan_without_a_model(write_plan, node, tmp_path):
    plan, samples = write_plan(WITHOUT_MODEL + GRADES, has_model=False), simulate_part(rms=0.08)
    path, journal = write_part(tmp_path / "part.tdms", {"DE": samples}), tmp_path / "journal"
    (row,) = json.loads(run_cli("score", path, "--model", plan, "--format", "json").stdout)
    expected = {"decided_by": "within_limits", "cause": "", "grade": "Z2", "software_version": VERSION}
    expected["limit_ratio"] = row["limit_ratio"]
    with Server([plan], ANY_FREE_PORT, journal=journal) as server, Client(server.endpoints[1]) as client:
        answer = client.score("SN1", [client.channel("DE", sample_rate_hz=RATE_HZ)], samples).answer
    for result in (row, answer, json.loads(node.score_json(str(plan), samples, 1 / RATE_HZ)[2])):
        assert result.items() >= expected.items()
    plan.unlink()
    (attempt,) = json.loads(run_cli("audit", journal, "--rescore", "--format", "json").stdout)
    assert attempt["new_verdict"] == "pass"


@pytest.mark.parametrize(
    ("lines", "has_model", "message"),
    [
        ('limits.invalid_window_count = "off"', True, r"line 5 .* check for an invalid test"),
        ("limits.quiet_window_count = { max = 99 }", True, "check for an invalid test"),
        ('limits.acquisition_doubt = "off"', True, "check for an invalid test"),
        ('limits.rms = "none"', True, r"line 5 .*rms cannot have this value"),
        ('limits.loudness = "off"', True, "no value is named 'loudness'"),
        ('unit = "g"', True, "has the model's unit"),
        ("limits.rms = { max = 1 }", False, "needs a min on a level"),
        ("limits.rms = { min = 0 }\nlimits.kurtosis = { min = 1 }", False, "needs a min on a level"),
        (GRADES.replace("Z2", "Z3"), True, r"\(grade 2\): another grade"),
        (GRADES.replace("point_limits.DE", "point_limits.NDE"), True, "no point 'NDE'"),
        (GRADES.replace("max = 0.05", "maximum = 1"), True, r"\(grade 1\): the key 'maximum'"),
    ],
)
def test_a_setting_that_cannot_work_is_refused(write_plan, lines, has_model, message):
    with pytest.raises(PlanError, match=message):
        mskacnn.load_plan(write_plan(lines, has_model=has_model))


def test_inspect_prints_the_rules_and_each_limit_that_a_result_has(write_plan, score):
    lines = 'limits.rms = { max = 1 }\nlimits.peak = "off"\n'
    point = score(simulate_part(rms=0.06), lines)
    (description,) = json.loads(run_cli("inspect", write_plan(lines), "--format", "json").stdout)
    listed = {row["name"]: row for row in description["limits"]}
    assert (listed["rms"]["source"], listed["peak"]["source"], listed["kurtosis"]["source"]) == (
        "set",
        "off",
        "learned",
    )
    for value in (value for value in point.values if value.limit and not value.name.endswith("fraction")):
        assert listed[value.name]["max"] == pytest.approx(value.limit.max, rel=0.02)
    stdout = run_cli("inspect", write_plan(WITHOUT_MODEL, has_model=False)).stdout
    assert all(rule.name in stdout and str(rule.condition) in stdout for rule in RULES)


def test_relearn_keeps_a_point_without_a_model_and_takes_a_target(write_plan, model_directory, tmp_path):
    plan = write_plan('[[point]]\nchannel = "NDE"\n' + WITHOUT_MODEL)
    for seed in range(20):
        channels = {"DE": simulate_part(200 + seed, rms=0.07), "NDE": simulate_part(300 + seed, rms=0.1)}
        write_part(tmp_path / "good" / f"{seed}.tdms", channels)
    stdout = run_cli(
        "relearn", tmp_path / "good", "--model", plan, "-o", tmp_path / "new", "--false-reject-percent", 5
    ).stdout
    assert "20 distinct parts, and aim at 5% false rejects. So few parts cannot prove a rate under 16.8%" in stdout
    with_model, without_model = mskacnn.load_plan(tmp_path / "new").points
    assert (with_model.has_model, without_model.has_model) == (True, False)
    limits = (
        model.metadata.value_reference.groups[0].limits
        for model in (with_model.model, mskacnn.load_model(model_directory))
    )
    assert next(limits)["rms"].limit < next(limits)["rms"].limit
