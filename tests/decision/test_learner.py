"""The learner of limits, and the bounds on limits that are learned again. All signals are simulated."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from msgspec import structs

import mskacnn
from mskacnn import Bearing, Scorer, Verdict
from mskacnn.decision.learner import MIN_CALIBRATION_PARTS, GoodPart, GoodRecording, learn_limits
from mskacnn.decision.limit_bounds import clamp_relearned_limits, list_limit_changes
from mskacnn.decision.window_limits import WindowMeasures
from mskacnn.engine import Model
from mskacnn.errors import UsageError
from mskacnn.frozen.trained import build_limits_only_model
from mskacnn.scoring.point_values import decide_point
from mskacnn.simulation import Part, Rig, simulate
from toy import RATE_HZ, build_toy_trained_model

RIG = Rig.draw(Bearing.named("6205"), rpm=1775, sample_rate_hz=RATE_HZ, seed=5)
TOY = build_toy_trained_model()
WITH_LINES = build_limits_only_model(TOY.metadata, TOY.front_end)
BARE = replace(WITH_LINES, metadata=structs.replace(WITH_LINES.metadata, bearing=None, rpm_range=None))


def measure_samples(samples, trained=BARE):
    scorer = Scorer(model := get_model(trained is BARE))
    scorer.push(samples)
    scorer.finish()
    return scorer, GoodRecording(WindowMeasures.from_samples(model, samples, duration_s=1.0), *scorer.capture)


@cache
def get_model(is_bare):
    return Model.from_trained(BARE if is_bare else WITH_LINES)


@cache
def measure_part(seed):
    return measure_samples(simulate(RIG, Part(), duration_s=1.0, seed=seed))


def learn(recordings, serials=None, trained=BARE, **options):
    serials = serials or range(len(recordings))
    parts = [GoodPart(str(serial), {"": recording}) for serial, recording in zip(serials, recordings, strict=True)]
    return learn_limits({"": trained.metadata}, parts, simulated=False, **options)[""]


def learn_from_seeds(count, serials=None, **options):
    return learn([measure_part(seed)[1] for seed in range(count)], serials, **options)


def get_limits(metadata):
    return metadata.value_reference.groups[0].limits


def decide_again(scorer, metadata):
    """Return the result of a finished `scorer` under the limits of `metadata`, apart from its window checks."""
    measurement = scorer.capture.measurement.compare_with_reference(metadata.value_reference)
    capture = scorer.capture._replace(measurement=measurement)
    return decide_point(replace(scorer.conditions, metadata=metadata), scorer.statistics, capture, None)


def test_limits_tighten_as_distinct_parts_are_added():
    baselines = [get_limits(learn_from_seeds(count))["velocity_mid_um_s"] for count in (3, 20, 50, 200)]
    margins_db = [20 * np.log10(baseline.limit / baseline.typical) for baseline in baselines]
    assert margins_db == sorted(margins_db, reverse=True)
    assert margins_db[-1] < 0.75 * margins_db[0]


def test_many_recordings_of_few_parts_keep_wide_margins_and_no_distance():
    few, many = learn_from_seeds(200, [seed % 2 for seed in range(200)]), learn_from_seeds(200)
    assert "spectral_distance" not in get_limits(few) and few.value_reference.part_count == 2
    assert all(baseline.limit >= get_limits(many)[name].limit for name, baseline in get_limits(few).items())
    assert "spectral_distance" in get_limits(learn_from_seeds(MIN_CALIBRATION_PARTS))


@pytest.mark.parametrize("percent", [5, 15])
def test_the_target_for_false_rejects_is_met_within_a_factor_of_two(percent):
    metadata = learn_from_seeds(200, false_reject_percent=percent)
    verdicts = [decide_again(measure_part(seed)[0], metadata).verdict for seed in range(200, 700)]
    assert percent / 2 <= 100 * np.mean(np.array(verdicts) != Verdict.PASS) <= 2 * percent


@pytest.mark.parametrize("percent", [0, -1, 50, np.nan])
def test_an_impossible_target_is_refused(percent, tmp_path):
    with pytest.raises(UsageError, match="false_reject_percent"):
        mskacnn.commission(tmp_path, sample_rate_hz=RATE_HZ, healthy="none", faults=(), false_reject_percent=percent)


def test_the_spectral_distance_finds_a_band_that_has_weakened():
    samples = simulate(RIG, Part(), duration_s=1.0, seed=999)
    spectrum, frequencies_hz = np.fft.rfft(samples), np.fft.rfftfreq(len(samples), 1 / RATE_HZ)
    spectrum[(frequencies_hz > 900) & (frequencies_hz < 1200)] /= 10
    result = decide_again(measure_samples(np.fft.irfft(spectrum).astype(np.float32))[0], learn_from_seeds(200))
    assert [value.name for value in result.values if not value.met] == ["spectral_distance"]
    assert 900 < result.value("spectral_distance_hz") < 1200


def test_identical_parts_give_usable_limits():
    metadata = learn([measure_part(0)[1]] * 30)
    assert decide_again(measure_part(0)[0], metadata).verdict == Verdict.PASS


def test_a_short_quiet_block_gets_a_wider_margin_than_a_long_one():
    recordings = [measure_part(seed)[1] for seed in range(5)]
    fast = replace(BARE, metadata=structs.replace(BARE.metadata, sample_rate_hz=51_200))
    slow_db, fast_db = (learn(recordings, trained=trained).reference.limits_db for trained in (BARE, fast))
    assert (fast_db["quietest"][0], fast_db["level"]) == (pytest.approx(slow_db["quietest"][0] - 20), slow_db["level"])


@pytest.mark.parametrize("served_unit", ["g", None, "m/s^2"])
def test_wrong_confirmations_move_a_line_limit_only_by_the_accepted_amount_and_visibly(served_unit):
    def measure_parts(part, seeds):
        return [measure_samples(simulate(RIG, part, duration_s=2, seed=seed), WITH_LINES)[1] for seed in seeds]

    good, light = measure_parts(Part(), range(12)), measure_parts(Part("outer_race", fault_db=-6), range(20, 28))
    served = structs.replace(learn(good, trained=WITH_LINES), unit=served_unit)
    unbounded = learn(good + light, trained=WITH_LINES)
    bounded = clamp_relearned_limits(unbounded, served, learn(light, trained=WITH_LINES))
    bounded = clamp_relearned_limits(unbounded, bounded, unbounded)  # a second round adds nothing
    first, free, held = (m.line_reference.limits["outer_race_line_score"].limit for m in (served, unbounded, bounded))
    assert free > 1.4 * first
    assert held == pytest.approx(first * 10 ** (2 / 20), rel=1e-3)
    (change,) = (change for change in list_limit_changes(bounded) if change.limit == "outer_race_line_score")
    assert change[1:] == (first, held, pytest.approx(2, abs=0.01))


def test_wrong_confirmations_do_not_teach_a_spectral_shape():
    def measure_whining_part(seed):
        whine = 0.02 * np.sin(2 * np.pi * 700 / RATE_HZ * np.arange(12_000), dtype=np.float32)
        return measure_samples(simulate(RIG, Part(), duration_s=1.0, seed=seed) + whine)

    good, whining = (
        [measure_part(seed)[1] for seed in range(60)],
        [measure_whining_part(seed)[1] for seed in range(60, 90)],
    )
    served, unbounded = learn(good), learn(good + whining)
    bounded = clamp_relearned_limits(unbounded, served, learn(whining))
    scorer = measure_whining_part(999)[0]
    assert decide_again(scorer, unbounded).verdict == Verdict.PASS
    assert "spectral_distance" in [value.name for value in decide_again(scorer, bounded).values if not value.met]
