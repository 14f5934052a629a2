import math
import subprocess
import sys
import tracemalloc

import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from decision_support import decide_values, learn_value_reference
from mskacnn.analysis.values import Band, ValueMeter
from mskacnn.decision.values import DEFINITIONS
from mskacnn.errors import UsageError
from value_support import RATE_HZ, make_acceleration_sine, make_sine, measure_values

LOW, MID, HIGH = "velocity_low_um_s", "velocity_mid_um_s", "velocity_high_um_s"


def test_levels_of_a_sine_on_an_offset():
    measurement = measure_values(make_sine(997, 0.5) + 100)
    expected = {"rms": 0.5, "loudest_rms": 0.5, "peak": 0.5 * 2**0.5, "crest_factor": 2**0.5, "kurtosis": 1.5}
    assert {name: measurement.values[name] for name in expected} == pytest.approx(expected, rel=2e-3)
    assert set(measurement.values) < set(DEFINITIONS)
    units = {value.name: value.unit for value in decide_values(measurement, None).values}
    assert [units[name] for name in ("peak", "kurtosis", LOW)] == ["g", "", "um/s"]


@pytest.mark.parametrize("duration_s", [1, 2.0031, 13])
@pytest.mark.parametrize("rpm", [None, 2100])
@pytest.mark.parametrize(("name", "edges_hz"), [(LOW, (52, 298)), (MID, (302, 1798)), (HIGH, (1802, 9998))])
def test_velocity_is_right_up_to_the_edges(name, edges_hz, rpm, duration_s):
    for frequency_hz in edges_hz:
        values = measure_values(
            make_acceleration_sine(frequency_hz * (rpm or 1800) / 1800, 80, duration_s), rpm=rpm
        ).values
        assert values[name] == pytest.approx(80, rel=0.02)


@pytest.mark.parametrize("other_hz", [29.7, 45.3, 305.3, 4000.3])
def test_a_far_stronger_tone_in_another_band_does_not_leak_in(other_hz):
    samples = make_acceleration_sine(120, 10, 2.01) + make_acceleration_sine(other_hz, 1000, 2.01)
    assert measure_values(samples).values[LOW] == pytest.approx(10, rel=0.02)


@given(
    st.sampled_from([(LOW, 50, 300), (MID, 300, 1800), (HIGH, 1800, 10_000)]),
    st.sampled_from([300, 600, 1800, 2000]),
    st.floats(0.92, 1.08),
    st.floats(2, 14),
    st.floats(0, 1),
)
def test_velocity_is_right_anywhere_in_a_band_that_follows_the_speed(
    band, expected_rpm, speed_ratio, duration_s, position
):
    rpm, blur_hz = speed_ratio * expected_rpm, 2 / min(duration_s, 5)
    name, low_hz, high_hz = band[0], band[1] * rpm / 1800, band[2] * rpm / 1800
    samples = (
        make_acceleration_sine(np.interp(position, [0, 1], [low_hz + blur_hz, high_hz - blur_hz]), 80, duration_s) + 1
    )
    assert measure_values(samples, rpm=rpm, expected_rpm=expected_rpm).values[name] == pytest.approx(80, rel=0.02)


@pytest.mark.parametrize("other_hz", [1995.2, 2404.7, 2440.1, 2500.3])
def test_the_edges_of_a_high_band_are_as_sharp_as_those_of_a_low_one(other_hz):
    samples = make_sine(2003, 0.01, 3.01) + make_sine(other_hz, 1, 3.01)
    assert measure_values(samples, bands=[Band("whine", hz=(2000, 2400))]).values["whine"] == pytest.approx(
        0.01, rel=0.02
    )


@given(st.floats(0.2, 14.75), st.sampled_from([(LOW, 150), (HIGH, 4000)]))
def test_a_burst_counts_alike_wherever_it_falls_between_frames_and_spans(start_s, case):
    name, frequency_hz = case
    burst, samples = make_acceleration_sine(frequency_hz, 100, 0.05) * np.hanning(1280), np.zeros(15 * RATE_HZ)
    samples[round(start_s * RATE_HZ) :][: len(burst)] = burst
    values = measure_values(samples).values
    assert values["rms"] == pytest.approx(samples.std(), rel=1e-4)
    assert values["loudest_rms"] > 0.7 * burst.std()
    # What the last span shares with the one before counts twice.
    assert 0.85 < values[name] / (100 * math.sqrt(3 / 8 * 0.05 / 15)) < 1.35


@given(st.integers(2, 100_000), st.sampled_from([0, -1]))
def test_the_first_and_the_last_sample_count_in_full_in_the_levels(count, position):
    samples = np.zeros(count)
    samples[position] = 1
    values = measure_values(samples).values
    assert [values["peak"], values["rms"]] == pytest.approx([1 - 1 / count, samples.std()], rel=1e-4)


def test_a_settling_offset_does_not_bias_the_levels():
    noise = np.random.default_rng(0).standard_normal(5 * RATE_HZ)
    samples = (noise + 1000 + 20 * np.exp(-np.arange(len(noise)) / RATE_HZ)).astype(np.float32)
    centred = samples - samples.mean(dtype=np.float64).item() * np.ones(len(samples))
    expected = {"rms": centred.std(), "peak": abs(centred).max(), "kurtosis": np.mean(centred**4) / centred.var() ** 2}
    assert {name: measure_values(samples).values[name] for name in expected} == pytest.approx(expected, rel=1e-4)


def test_a_tone_gives_its_own_cell_and_the_offset_none():
    measurement = measure_values(make_sine(30.3, 1, 5) + 100)
    assert measurement.cell_powers.sum() == pytest.approx(1, rel=0.01)
    assert measurement.cell_powers[:4].sum() < 1e-5


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("invalid_sample", [np.nan, np.inf, -3e38])
def test_a_span_with_an_invalid_sample_is_left_out(invalid_sample):
    samples = make_acceleration_sine(120, 10, 20)
    samples[100] = invalid_sample
    assert measure_values(samples[: 5 * RATE_HZ]).values == {}
    assert measure_values(samples).values[LOW] == pytest.approx(10, rel=0.02)


def test_memory_does_not_grow_with_the_capture():
    span, traced_bytes = make_sine(997, 1, 6).astype(np.float32), []
    meter = ValueMeter(sample_rate_hz=RATE_HZ, span_samples=len(span), unit="g", reference=None)
    tracemalloc.start()
    for number in range(60):
        meter.push(span)
        meter.end_span(number * len(span), None)
        traced_bytes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert max(traced_bytes[40:]) - max(traced_bytes[20:40]) < 50_000


def test_a_velocity_pickup_needs_no_integration():
    values = measure_values(make_sine(500, 0.2), unit="mm/s", bands=[Band("whine", hz=(400, 600))]).values
    assert values[MID] == pytest.approx(200, rel=0.01)
    assert values["whine"] == pytest.approx(0.2e-3 * 2 * np.pi * 500 / 9.80665, rel=0.01)


def test_what_cannot_be_measured_is_absent():
    bands = [Band("mesh", order=17), Band("squeal", hz=(20e3, 30e3)), Band("slow", hz=(1, 40))]
    for unit in ("V", None):
        assert not {LOW, MID, HIGH, "mesh", "squeal", "slow"} & set(
            measure_values(make_sine(500, 1), unit=unit, rpm=None, bands=bands).values
        )
    assert LOW not in measure_values(make_sine(500, 1, 0.1), rpm=600).values
    assert ValueMeter(sample_rate_hz=RATE_HZ, span_samples=RATE_HZ, unit="g", reference=None).finish().values == {}


def test_a_band_that_the_rate_truncates_gets_the_partial_prefix():
    values = measure_values(make_acceleration_sine(3000, 20, rate_hz=12_000), rate_hz=12_000).values
    assert HIGH not in values
    assert values["partial_" + HIGH] == pytest.approx(20, rel=0.01)


def test_bands_of_the_user_follow_a_speed_that_is_a_little_off():
    band_tables = [
        {"name": "unbalance", "order": 1, "quantity": "velocity"},
        {"name": "mesh", "order": 40},
        {"name": "meshes", "orders": [30, 90]},
    ]
    samples = make_acceleration_sine(31, 500) + make_sine(40 * 31, 0.3) + make_sine(80 * 31, 0.4)
    measurement = measure_values(samples, bands=msgspec.convert(band_tables, list[Band]))
    assert [measurement.values[band["name"]] for band in band_tables] == pytest.approx([500, 0.3, 0.5], rel=0.02)
    assert [measurement.band_units[band["name"]] for band in band_tables] == ["um/s", "g", "g"]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({}, "exactly one"),
        ({"hz": [1, 2], "order": 3}, "exactly one"),
        ({"hz": [300, 50]}, "higher one"),
        ({"orders": [0, 5]}, "above 0"),
        ({"hz": [5, math.inf]}, "higher one"),
        ({"order": math.nan}, "above 0"),
        ({"order": 1, "name": "partial_rms"}, "built-in"),
        ({"order": 1, "name": "a b"}, "letter"),
        ({"order": 1, "quantity": "force"}, "force"),
        ({"oder": 1}, "unknown field"),
    ],
)
def test_an_impossible_band_is_refused(fields, cause):
    with pytest.raises(msgspec.ValidationError, match=cause):
        msgspec.convert({"name": "mine"} | fields, Band)


def test_two_bands_cannot_share_a_name():
    with pytest.raises(UsageError, match="same name"):
        measure_values(make_sine(500, 1), bands=[Band("mine", order=1), Band("mine", order=2)])


def test_overlapping_samples_count_once_in_the_levels():
    samples = np.random.default_rng(0).standard_normal(7 * RATE_HZ) * np.linspace(1, 3, 7 * RATE_HZ)
    whole, in_spans = measure_values(samples, span_s=7).values, measure_values(samples).values
    for name in ("rms", "kurtosis", "peak"):
        assert in_spans[name] == pytest.approx(whole[name], rel=2e-3)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("gain", [0, 1e-40, 1, 1e14])
@pytest.mark.parametrize(("rate_hz", "count"), [(100, 1), (100, 2), (100, 10), (100, 601), (10e6, 1_000_003)])
def test_any_finite_span_gives_finite_values(rate_hz, count, gain):
    rng = np.random.default_rng(0)
    samples = gain * rng.standard_normal(count)
    measurement = measure_values(samples, rate_hz=rate_hz)
    good_parts = [measure_values(rng.standard_normal(RATE_HZ)), measurement]
    for reference in (
        learn_value_reference(good_parts),
        learn_value_reference(good_parts[bool(measurement.values["rms"]) :]),
    ):
        assert all(map(math.isfinite, measurement.compare_with_reference(reference).values.values()))
    assert measurement.values["rms"] == pytest.approx(samples.std(), rel=1e-3, abs=1e-44)


def test_values_need_no_scipy():
    code = "import sys, mskacnn.analysis.values; sys.exit('scipy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
