from dataclasses import replace
from itertools import pairwise

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from counting_rule import apply_counting_rule
from mskacnn.analysis.values import Band
from mskacnn.engine import Model
from mskacnn.errors import SignalError, UsageError
from mskacnn.frozen import CountingRule, Reason, Verdict
from mskacnn.scoring import Scorer, combine_verdicts
from mskacnn.signals import resample
from toy import RATE_HZ, WINDOW_SAMPLES, build_toy_model, build_toy_trained_model, make_faulty_signal, make_good_signal

MODEL = build_toy_model()
RATES_HZ = st.sampled_from([RATE_HZ, 11_900.0, 25_600.0, 51_200.0])


def score_samples(samples, cuts=(), model=MODEL, **options):
    scorer = Scorer(model, **options)
    edges = [0, *sorted(round(cut * len(samples)) for cut in cuts), len(samples)]
    windows = []
    for start, stop in pairwise(edges):
        buffer = np.array(samples[start:stop])
        windows += scorer.push(buffer)
        buffer[:] = 0  # an acquisition reuses its buffer
    last_windows, result = scorer.finish()
    return windows + last_windows, result


def build_model_with(**changes):
    trained = build_toy_trained_model()
    return Model.from_trained(replace(trained, metadata=msgspec.structs.replace(trained.metadata, **changes)))


def test_a_good_part_passes_and_a_faulty_one_fails():
    passed, failed = score_samples(make_good_signal(3))[1], score_samples(make_faulty_signal(3))[1]
    assert (passed.verdict, passed.label, passed.windows) == (Verdict.PASS, "normal", 9)
    assert (failed.verdict, failed.label) == (Verdict.FAIL, "outer_race")
    assert (failed.fault, failed.reason[:23]) == ("outer_race", "Outer race: 3.58 orders")


@given(st.lists(st.floats(0, 1), max_size=12), RATES_HZ, st.floats(0.1, 3), st.floats(0, 0.5))
def test_any_chunking_gives_the_same_results(cuts, rate_hz, seconds, start_s):
    samples = resample(np.concatenate([make_good_signal(seconds), make_faulty_signal(0.4)]), RATE_HZ, rate_hz)
    options = {"sample_rate_hz": rate_hz, "start_s": start_s, "stop_s": 2.9}
    assert score_samples(samples, cuts, **options) == score_samples(samples, **options)


@settings(max_examples=25)
@given(st.lists(st.floats(0, 1), max_size=40), RATES_HZ, st.floats(6, 20), st.booleans())
def test_any_chunking_gives_the_same_values_over_several_spans(cuts, rate_hz, seconds, knows_speed):
    samples = resample(make_good_signal(seconds), RATE_HZ, rate_hz)
    options = {
        "model": MODEL if knows_speed else build_model_with(rpm_range=None),
        "sample_rate_hz": rate_hz,
        "bands": [Band("whine", hz=(2000, 2100))],
    }
    result = score_samples(samples, cuts, **options)[1]
    assert result == score_samples(samples, **options)[1]
    assert {"whine", "velocity_low_um_s"} < {value.name for value in result.values}


@given(RATES_HZ, st.floats(0.35, 3))
def test_windows_cover_every_sample_to_the_end(rate_hz, seconds):
    samples = resample(make_good_signal(seconds), RATE_HZ, rate_hz)
    windows, _ = score_samples(samples, sample_rate_hz=rate_hz)
    assert windows[0].start_sample == 0
    assert windows[-1].stop_sample == len(samples)
    assert all(later.start_sample <= earlier.stop_sample for earlier, later in pairwise(windows))


CORRUPTIONS = {
    "NaN": lambda samples: samples.__setitem__(0, np.nan),
    "infinite": lambda samples: samples.__setitem__(0, -np.inf),
    "drops out": lambda samples: samples.__setitem__(slice(0, 64), 0),
    "clips": lambda samples: samples.__setitem__(slice(0, 120, 3), 0.35),
}


@given(st.sampled_from(sorted(CORRUPTIONS)), st.floats(0, 1), RATES_HZ)
def test_a_brief_signal_fault_anywhere_never_passes(expected_text, position, rate_hz):
    samples = resample(make_good_signal(6), RATE_HZ, rate_hz)
    assert score_samples(samples, sample_rate_hz=rate_hz)[1].verdict == Verdict.PASS
    CORRUPTIONS[expected_text](samples[round(position * (len(samples) - 120)) :])
    result = score_samples(samples, sample_rate_hz=rate_hz)[1]
    assert result.verdict == Verdict.RETEST
    assert expected_text in result.reason


@pytest.mark.parametrize("rate_hz", [RATE_HZ, 25_600.0])
def test_the_very_last_sample_is_checked(rate_hz):
    for length in range(60_000, 60_005):
        samples = resample(make_good_signal(6), RATE_HZ, rate_hz)[:length]
        samples[-1] = np.nan
        assert score_samples(samples, sample_rate_hz=rate_hz)[1].verdict == Verdict.RETEST


@given(st.integers(50, 24_000), RATES_HZ)
def test_a_stuck_buffer_of_any_length_never_passes(period, rate_hz):
    samples = np.resize(resample(make_good_signal(3), RATE_HZ, rate_hz)[:period], round(5 * rate_hz))
    assert score_samples(samples, sample_rate_hz=rate_hz)[1].verdict != Verdict.PASS


@given(st.floats(0, 1), st.floats(2, 10))
def test_a_fault_in_a_fifth_of_a_part_never_passes(position, seconds):
    samples, fault = make_good_signal(seconds), make_faulty_signal(seconds / 5, seed=1)
    start = round(position * (len(samples) - len(fault)))
    samples[start : start + len(fault)] = fault
    assert score_samples(samples)[1].verdict in (Verdict.FAIL, Verdict.RETEST)


def test_a_fault_stays_a_failure_when_other_windows_clip():
    samples = make_faulty_signal(3)
    samples[WINDOW_SAMPLES:] = samples[WINDOW_SAMPLES:].clip(-0.5, 0.5)
    assert score_samples(samples)[1].verdict == Verdict.FAIL


@pytest.mark.parametrize(
    ("samples", "options", "expected_text"),
    [
        (np.zeros(36_000), {}, "flat"),
        (make_good_signal(3) * 0.1, {}, "too weak"),
        (make_good_signal(3) * 9.81, {}, "level is above"),
        (np.random.default_rng(0).normal(0, 0.07, 36_000), {}, "unlike"),
        (make_good_signal(1), {}, "Too short"),
        (make_good_signal(0.1), {}, "Too short"),
        (make_good_signal(0), {}, "Too short"),
        (make_good_signal(3), {"rpm": 1500}, "1500 rpm"),
        (make_faulty_signal(3), {"sample_rate_hz": 8000}, "too low"),
    ],
)
def test_what_the_model_cannot_judge_is_a_retest_with_its_reason(samples, options, expected_text):
    result = score_samples(samples, **options)[1]
    assert result.verdict == Verdict.RETEST
    assert expected_text in result.reason


def test_stated_units_are_converted():
    assert score_samples(make_good_signal(3) * 9.81, unit="m/s²")[1].verdict == Verdict.PASS
    assert score_samples(make_good_signal(3) * 0.1, unit="V", sensitivity_mv_per_g=100)[1].verdict == Verdict.PASS


def test_no_window_spans_a_gap_and_the_part_cannot_pass():
    scorer = Scorer(MODEL)
    windows = scorer.push(make_good_signal(2))
    scorer.skip(100, "Samples were lost")
    windows += scorer.push(make_good_signal(2, seed=1))
    last_windows, result = scorer.finish()
    assert all(w.stop_sample <= 24_000 or w.start_sample >= 24_100 for w in windows + last_windows)
    assert (result.verdict, result.reason) == (Verdict.RETEST, "Samples were lost.")


def test_without_a_reference_faults_are_named_but_nothing_passes():
    model = build_model_with(reference=None)
    assert score_samples(make_faulty_signal(3), model=model)[1].verdict == Verdict.FAIL
    result = score_samples(make_good_signal(3), model=model, simulated=True)[1]
    assert (result.verdict, result.label) == (Verdict.RETEST, "normal")
    assert "--healthy" in result.reason


def test_a_simulated_reference_passes_only_simulated_recordings():
    model = build_toy_model(simulated=True)
    assert score_samples(make_good_signal(3), model=model, simulated=True)[1].verdict == Verdict.PASS
    assert score_samples(make_good_signal(3), model=model)[1].verdict == Verdict.RETEST


def test_the_model_keeps_its_trim_unless_overridden():
    model, samples = (
        build_model_with(start_s=1.0, stop_s=3.0),
        np.concatenate([0 * make_good_signal(1), make_good_signal(2), 0 * make_good_signal(1)]),
    )
    assert score_samples(samples, model=model)[1].verdict == Verdict.PASS
    assert score_samples(samples, model=model, start_s=0)[1].verdict == Verdict.RETEST


def test_wrong_calls_are_refused():
    for rate_hz in (1.0, float("nan"), 1e9):
        with pytest.raises(SignalError, match="sample rate"):
            Scorer(MODEL, sample_rate_hz=rate_hz)
    for samples in ([[1.0, 2.0]], ["a"], [1j], [[1], [1, 2]]):
        with pytest.raises(SignalError, match="real numbers"):
            Scorer(MODEL).push(samples)
    scorer = Scorer(MODEL)
    scorer.finish()
    with pytest.raises(UsageError, match=r"already called\. Create a new `Scorer`"):
        scorer.push(make_good_signal(1))


@pytest.mark.parametrize(
    ("reasons", "verdict"),
    [
        ([], Verdict.RETEST),
        ([1] * 9 + [6], Verdict.PASS),
        ([1] * 8 + [6], Verdict.FAIL),
        ([1] * 97 + [6] * 3, Verdict.FAIL),
        ([1] * 97 + [6, 5, 6], Verdict.RETEST),
        ([1] * 99 + [10], Verdict.RETEST),
        ([8] * 99 + [6], Verdict.FAIL),
        ([2] * 10, Verdict.RETEST),
    ],
)
def test_the_counting_rule(reasons, verdict):
    assert apply_counting_rule(reasons, CountingRule()) == verdict


@given(st.lists(st.sampled_from([Reason.GOOD] * 30 + list(Reason)), min_size=1), st.data())
def test_degrading_a_good_window_never_earns_a_pass(reasons, data):
    degraded = list(reasons)
    index = data.draw(st.integers(0, len(reasons) - 1))
    degraded[index] = max(reasons[index], data.draw(st.sampled_from(Reason)))
    assert (
        apply_counting_rule(degraded, CountingRule()) != Verdict.PASS
        or apply_counting_rule(reasons, CountingRule()) == Verdict.PASS
    )


def test_a_part_is_as_bad_as_its_worst_channel():
    assert combine_verdicts([]) == combine_verdicts([Verdict.RETEST, Verdict.ERROR, Verdict.PASS]) == Verdict.ERROR
    assert combine_verdicts([Verdict.ERROR, Verdict.FAIL]) == Verdict.FAIL
    assert combine_verdicts([Verdict.PASS, Verdict.RETEST]) == Verdict.RETEST
    assert combine_verdicts([Verdict.PASS, Verdict.PASS]) == Verdict.PASS
