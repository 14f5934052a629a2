from dataclasses import replace

import numpy as np
import pytest

from mskacnn.analysis.lines import (
    Line,
    LineAccumulator,
    Lines,
    compute_span_samples,
    find_lines,
)
from mskacnn.analysis.lines.finding import compute_min_duration_s
from mskacnn.analysis.lines.tracking import resample_to_angle
from mskacnn.bearings import Bearing
from mskacnn.simulation import Part, Rig, simulate

RATE_HZ = 25_600
BEARING = Bearing.named("6205")
NEAR_WHOLE_ORDERS = Bearing(8, 7.94, 33.5)  # 3.05 and 4.95
RIG = Rig.draw(BEARING, rpm=1800, sample_rate_hz=RATE_HZ, seed=11)


def simulate_lines(rig, part, *, stated_rpm=1800, duration_s=3, **options):
    samples = simulate(rig, part, duration_s=duration_s, seed=4)
    return find_lines(samples, RATE_HZ, bearing=rig.bearing, rpm_range=(stated_rpm, stated_rpm), **options)


def get_strongest_fault(lines):
    return max(lines.faults, key=lambda fault: lines.faults[fault].score)


def make_unbalance_signal(rpm, *, drift=0.0, duration_s=3):
    """A shaft's first harmonics in noise, and the speed at each sample."""
    speeds_rpm = rpm * (1 + drift * np.linspace(-0.5, 0.5, duration_s * RATE_HZ))
    angle = 2 * np.pi * np.cumsum(speeds_rpm) / 60 / RATE_HZ
    noise = np.random.default_rng(0).normal(0, 1, len(angle))
    return (noise + sum(np.sin(order * angle) / order for order in (1, 2, 3))).astype(np.float32), speeds_rpm


@pytest.mark.parametrize("fault", ["ball", "inner_race", "outer_race"])
@pytest.mark.parametrize(
    "bearing", [BEARING, NEAR_WHOLE_ORDERS, Bearing.from_orders(7.09, 8.91, rollers=True, outer_ring_turns=True)]
)
def test_a_fault_has_the_strongest_lines_with_the_speed_off_and_drifting(fault, bearing):
    rig = replace(RIG, bearing=bearing, speed_drift=0.05)
    lines = simulate_lines(rig, Part(fault, fault_db=3, loaded_share=0.5), stated_rpm=1800 / 1.07)
    assert get_strongest_fault(lines) == fault
    assert lines.faults[fault].score > 15
    assert lines.faults[fault].order == pytest.approx(bearing.fault_orders[fault], rel=0.02)
    assert lines.drift == pytest.approx(0.05, abs=0.015)


def test_ball_mixing_shows_at_the_rate_of_the_cage():
    lines = simulate_lines(RIG, Part("ball_mixing", size_error_um=-2), duration_s=5)
    assert get_strongest_fault(lines) == "ball_mixing"
    assert lines.faults["ball_mixing"].score > 9


@pytest.mark.parametrize(
    "machine",
    [
        replace(RIG, bearing=NEAR_WHOLE_ORDERS, rub_g=0.08),
        replace(RIG, bearing=Bearing(10, 8, 40), rub_g=0.08, rubs_per_turn=2),  # 4 and 6 orders
        replace(RIG, rpm=1675, mains_hz=50, buzz_g=0.08),  # the outer race lies at 100 Hz
        replace(RIG, rpm=1675, mains_hz=50, buzz_g=0.08, speed_drift=0.03),
    ],
)
def test_the_lines_of_shaft_and_mains_are_no_fault(machine):
    lines = simulate_lines(machine, Part())
    assert max(line.score for line in lines.faults.values()) < 6.5


@pytest.mark.parametrize(("rpm", "drift"), [(1675, 0), (1925, 0), (1790, 0.05), (2210, 0), (1310, 0)])
def test_the_speed_is_measured_without_a_bearing_and_even_far_from_the_stated_one(rpm, drift):
    lines = find_lines(make_unbalance_signal(rpm, drift=drift)[0], RATE_HZ, bearing=None, rpm_range=(1800, 1800))
    assert lines.speed_rpm == pytest.approx(rpm, rel=0.002)


def test_noise_and_hum_give_neither_a_speed_nor_a_line():
    hum = np.sin(2 * np.pi * 50 * np.arange(2 * RATE_HZ) / RATE_HZ)
    for seed in range(20):
        samples = (np.random.default_rng(seed).normal(0, 1, len(hum)) + hum).astype(np.float32)
        lines = find_lines(samples, RATE_HZ, bearing=BEARING, rpm_range=(2900, 2900))
        assert lines.speed_rpm is None
        assert max(line.score for line in lines.faults.values()) < 6.5


def test_a_tachometer_gives_the_speed_of_a_run_up():
    _, speeds_rpm = make_unbalance_signal(1200, drift=0.6)
    samples = np.random.default_rng(1).normal(0, 1, len(speeds_rpm)).astype(np.float32)
    tachometer_rpm = np.linspace(speeds_rpm[0], speeds_rpm[-1], 30)
    lines = find_lines(samples, RATE_HZ, bearing=None, rpm_range=None, tachometer_rpm=tachometer_rpm)
    assert lines.speed_rpm == pytest.approx(1200, rel=0.001)


def test_angular_resampling_turns_a_sweep_into_a_sine():
    speeds = np.linspace(0.9, 1.1, 8000)
    cycles = (np.cumsum(speeds) - speeds) * 0.05
    resampled = resample_to_angle(np.sin(2 * np.pi * cycles), speeds)
    assert resampled[50:-50] == pytest.approx(np.sin(2 * np.pi * 0.05 * np.arange(8000))[50:-50], abs=0.02)


@pytest.mark.parametrize(("gain", "offset"), [(1e-25, 0), (1e30, 0), (1, 100)])
def test_unit_and_offset_do_not_matter(gain, offset):
    samples = simulate(RIG, Part("outer_race", fault_db=0), duration_s=2)
    unscaled, scaled = (
        find_lines(signal, RATE_HZ, bearing=BEARING, rpm_range=(1800, 1800)).faults["outer_race"]
        for signal in (samples, samples * np.float32(gain) + np.float32(offset))
    )
    assert scaled == pytest.approx(unscaled, rel=0.02)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("length", [0, 1, 1500, 4300, 5001, 30_011])
@pytest.mark.parametrize("rpm_range", [(1800, 1800), (600, 6000), (60_000, 60_000), (0, 0), None])
def test_degenerate_spans_give_no_fault(length, rpm_range):
    click = np.zeros(length, np.float32)
    click[length // 2 :][:1] = 1
    for samples in (np.zeros(length, np.float32), np.full(length, 3, np.float32), click):
        lines = find_lines(samples, RATE_HZ, bearing=BEARING, rpm_range=rpm_range)
        assert all(line.score < 6.5 for line in lines.faults.values())


def test_many_spans_do_not_add_up_to_a_fault_but_one_bad_span_shows():
    accumulator = LineAccumulator()
    for score in np.random.default_rng(0).normal(4, 0.8, 5000):
        accumulator.add(Lines(speed_rpm=1800, faults={"ball": Line(4.7, 9, score)}))
    assert accumulator.lines.faults["ball"].score == pytest.approx(4, abs=0.1)
    accumulator.add(Lines(faults={"ball": Line(4.7, 30, 25)}))
    assert accumulator.lines.faults["ball"].score > 20
    assert accumulator.lines.speed_rpm == 1800


def test_spans_and_tests_are_longer_for_slow_shafts_and_orders_near_a_whole_number():
    assert (
        compute_span_samples(RATE_HZ, 1800)
        == 6 * RATE_HZ
        < compute_span_samples(RATE_HZ, 120)
        <= compute_span_samples(1e6, 1)
        == 2**21
    )
    assert compute_min_duration_s(BEARING, 1800, ()) == 0.7 < compute_min_duration_s(NEAR_WHOLE_ORDERS, 1800, ())
    assert compute_min_duration_s(BEARING, 1800, ("ball_mixing",)) == 2.6
