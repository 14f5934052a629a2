import re
from dataclasses import replace
from functools import cache

import msgspec
import numpy as np
import pytest

import mskacnn
from decision_support import decide_values, derive_value_reference, learn_value_reference
from mskacnn.bearings import Bearing
from mskacnn.errors import UsageError
from mskacnn.frozen import Verdict
from mskacnn.frozen.references import ValueReference
from mskacnn.recordings import read_manifest
from mskacnn.signals import resample
from mskacnn.simulation import Part, Rig, simulate
from value_support import make_acceleration_sine, make_sine, measure_values

RATE_HZ = 12_000
RIG = Rig.draw(Bearing.named("6202"), rpm=1800, sample_rate_hz=RATE_HZ, seed=1)


def simulate_good(seed, duration_s=2, **changes):
    return simulate(replace(RIG, **changes), Part(), duration_s=duration_s, seed=seed)


def measure_signal(samples, rate_hz=RATE_HZ, **options):
    return measure_values(samples, rate_hz=rate_hz, **options)


@cache
def learn_reference(parts=20):
    if not parts:
        return derive_value_reference(float(np.median([simulate_good(seed).std() for seed in range(9)])))
    return learn_value_reference([measure_signal(simulate_good(seed)) for seed in range(parts)])


def apply_limits(samples, reference, **options):
    result = decide_values(measure_signal(samples, reference=reference, **options), reference)
    return result.values, result.verdict, result.reason


def list_unmet_limits(samples, reference, **options):
    return [value.name for value in apply_limits(samples, reference, **options)[0] if not value.met]


def make_knock_signal(index):
    samples = simulate_good(50, 7)
    samples[index] += 30
    return samples, RATE_HZ


def make_fault_signal(first, end):
    samples = simulate_good(50, 7)
    samples[first:end] = simulate(RIG, Part("inner_race", fault_db=20), duration_s=7, seed=50)[first:end]
    return samples, RATE_HZ


def upsample_and_add(added):
    return resample(simulate_good(50), RATE_HZ, 48_000) + added, 48_000


LOUD_SIGNALS = {
    "knock at the start": lambda: make_knock_signal(0),
    "knock at the end": lambda: make_knock_signal(-1),
    "fault in the last 0.4 s": lambda: make_fault_signal(-4800, None),
    "fault for 0.1 s between two spans": lambda: make_fault_signal(71_400, 72_600),
    "squeal above the band": lambda: upsample_and_add(make_sine(15_000, 0.3, rate_hz=48_000)),
    "impacts above the band": lambda: upsample_and_add(
        make_sine(15_000, 2, rate_hz=48_000) * np.exp(-(np.arange(96_000) % 450) / 20)
    ),
}


@pytest.mark.parametrize("parts", [0, 1, 3, 20])
@pytest.mark.parametrize("case", LOUD_SIGNALS)
def test_nothing_loud_passes(case, parts):
    samples, rate_hz = LOUD_SIGNALS[case]()
    is_far_past_limit = parts and case.endswith("above the band")  # sustained, and compared with a learned spectrum
    # How far a short fault moves the sustained values depends on the limits. A knock must never fail a part.
    expected = {Verdict.FAIL} if is_far_past_limit else {Verdict.RETEST}
    expected |= {Verdict.FAIL} if case.startswith("fault") else set()
    assert apply_limits(samples, learn_reference(parts), rate_hz=rate_hz)[1] in expected


@pytest.mark.parametrize("parts", [1, 3, 20])
@pytest.mark.parametrize("unit", ["g", "V"])
def test_a_tone_that_lifts_the_low_band_fivefold_is_found(parts, unit):
    samples = simulate_good(50)
    samples += make_acceleration_sine(
        70, 24**0.5 * measure_signal(samples).values["velocity_low_um_s"], rate_hz=RATE_HZ
    )
    reference = learn_value_reference([measure_signal(simulate_good(seed), unit=unit) for seed in range(parts)])
    _, verdict, reason = apply_limits(samples, reference, unit=unit)
    assert verdict == (Verdict.FAIL if parts == 20 else Verdict.RETEST)  # 20 parts give tighter limits
    assert re.search(r"at (70|69\.99|70\.01) Hz", reason)


def test_a_burst_is_found_under_a_hum_that_dominates_the_level():
    hum = make_sine(30, 3, 7, RATE_HZ)
    reference = learn_value_reference([measure_signal(simulate_good(seed, 7) + hum) for seed in range(5)])
    assert "burst_db" in list_unmet_limits(make_fault_signal(-1200, None)[0] + hum, reference)


def test_a_long_capture_does_not_dilute_a_short_squeal():
    samples = np.tile(simulate_good(50, 6), 30)
    samples[: 6 * RATE_HZ] += make_sine(1234, 0.05, 6, RATE_HZ)
    short, long = (
        measure_signal(part, reference=learn_reference()).values for part in (samples[: 6 * RATE_HZ], samples)
    )
    assert long["tone_over_good_db"] == pytest.approx(short["tone_over_good_db"], abs=0.1)
    assert long["tone_over_good_hz"] == pytest.approx(1234, abs=0.5)


def test_a_squeal_above_all_that_was_learned_may_not_be_as_loud_as_a_good_part():
    samples, rate_hz = upsample_and_add(0)
    assert not list_unmet_limits(samples, learn_reference(), rate_hz=rate_hz)
    squeal = make_sine(15_000, 1.3 * samples.std(), rate_hz=rate_hz)
    assert "band_over_good_db" in list_unmet_limits(samples + squeal, learn_reference(), rate_hz=rate_hz)


@pytest.mark.parametrize("parts", [0, 1, 20])
def test_good_parts_pass_at_any_length_and_with_stray_knocks(parts):
    for seed, duration_s in enumerate([0.1, 0.5, 1, 1, 2, 5, 8] * 3, 100):
        unmet = list_unmet_limits(simulate_good(seed, duration_s, knocks_per_s=1), learn_reference(parts))
        assert unmet == (["unmeasured_value"] if parts == 20 and duration_s < 2 else [])  # too short for the distance


@pytest.mark.parametrize("ratio", [0.7, 0.95, 1.05, 1.3])
def test_good_parts_pass_at_other_speeds(ratio):
    assert not list_unmet_limits(simulate_good(50, rpm=1800 * ratio) * ratio**2, learn_reference(), rpm=1800 * ratio)


def test_a_slow_part_is_compared_with_slow_good_parts():
    slow = [measure_signal(simulate_good(seed, rpm=600) / 10, rpm=600) for seed in range(4)]
    reference = learn_value_reference([*slow, *(measure_signal(simulate_good(seed)) for seed in range(4))])
    assert not list_unmet_limits(simulate_good(50), reference) + list_unmet_limits(
        simulate_good(50, rpm=600) / 10, reference, rpm=600
    )
    assert "rms" in list_unmet_limits(simulate_good(50, rpm=600), reference, rpm=600)


def test_good_parts_may_differ_in_rate_and_length_and_lack_a_speed():
    fast, rate_hz = upsample_and_add(0)
    parts = [
        measure_signal(simulate_good(0, 0.5)),
        measure_signal(simulate_good(1, 8), rpm=None),
        measure_signal(fast, rate_hz),
    ]
    reference = learn_value_reference(parts)
    assert not list_unmet_limits(simulate_good(51), reference) + list_unmet_limits(fast, reference, rate_hz=rate_hz)
    assert "tone_over_good_db" in list_unmet_limits(
        fast + make_sine(15_000, 0.01, rate_hz=rate_hz), reference, rate_hz=rate_hz
    )


def test_margins_are_wider_with_few_parts_and_an_outlier_is_ignored():
    def fit_peak_limit(parts):
        return learn_value_reference(parts).groups[0].limits["peak"].limit

    part = measure_signal(simulate_good(0))
    assert fit_peak_limit([part]) > fit_peak_limit([part] * 5) > fit_peak_limit([part] * 500)
    assert fit_peak_limit([part] * 5 + [measure_signal(make_knock_signal(9)[0])]) == fit_peak_limit([part] * 5)
    with pytest.raises(UsageError, match="good part"):
        learn_value_reference([measure_signal(np.zeros(RATE_HZ))])


def test_a_reference_is_small_and_serves_a_part_that_was_measured_without_it():
    text = msgspec.json.encode(learn_reference())
    (group,) = learn_reference().groups
    shape_bytes = len(msgspec.json.encode(group.shape))
    assert len(text) - shape_bytes < 5000
    assert shape_bytes < 15_000
    stored = msgspec.json.decode(text, type=ValueReference)
    assert (
        measure_signal(simulate_good(50)).compare_with_reference(stored).values
        == measure_signal(simulate_good(50), reference=learn_reference()).values
    )


def test_good_parts_meet_the_limits_from_the_typical_rms_of_the_shipped_models(data, cwru_model):
    reference = derive_value_reference(cwru_model.metadata.reference.typical_rms)
    for name in ("manifest-12k.csv", "manifest-48k.csv"):
        for row in read_manifest(data / "cwru" / name, ["label=normal"]):
            recording = row.load_recording()
            assert not list_unmet_limits(recording.read(), reference, rate_hz=recording.sample_rate_hz, unit=None)
    reference = derive_value_reference(mskacnn.load_model("6202-simulated").metadata.reference.typical_rms)
    rig = replace(Rig.draw(Bearing.named("6202"), rpm=1500, sample_rate_hz=48_128), knocks_per_s=1)
    for seed in range(10):
        assert not list_unmet_limits(
            simulate(rig, Part(), duration_s=2, seed=seed), reference, rate_hz=48_128, rpm=1500
        )
