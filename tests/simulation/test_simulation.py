from dataclasses import replace

import numpy as np
import pytest

from mskacnn.bearings import Bearing
from mskacnn.errors import UsageError
from mskacnn.recordings import read_manifest
from mskacnn.signals import compute_envelope_spectrum
from mskacnn.simulation import Part, Rig, Shaft, simulate
from mskacnn.simulation.dynamics import find_equilibrium, simulate_rolling
from support import run_cli

BEARING = Bearing.named("6202")
RIG = Rig.draw(BEARING, rpm=1500, sample_rate_hz=12_000)


def measure_line_height(samples, order):
    """Return the envelope spectrum's peak within 2.5% of `order`, relative to its floor."""
    frequency_hz, amplitude = compute_envelope_spectrum(samples, 12_000)
    return amplitude[np.abs(frequency_hz / (25 * order) - 1) < 0.025].max() / np.median(amplitude[frequency_hz < 200])


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("fault", ["ball", "inner_race", "outer_race"])
def test_each_fault_gives_an_envelope_line_at_its_own_order(fault, seed):
    samples = simulate(RIG, Part(fault), duration_s=4, seed=seed)
    lines = {
        name: measure_line_height(samples, BEARING.fault_orders[name]) for name in ("ball", "inner_race", "outer_race")
    }
    assert max(lines, key=lines.get) == fault
    assert lines[fault] > 10


def test_odd_sized_ball_shifts_the_load_according_to_hertz_contact():
    even, large, small = (find_equilibrium(BEARING, np.eye(7)[0] * error_um, 30) for error_um in (0, 3, -3))
    assert even.load_n == pytest.approx([19.5] * 7, abs=0.1)
    assert (abs(even.orbit_um), abs(large.orbit_um)) == pytest.approx((0, 1), abs=0.05)
    assert (large.load_n[0], small.load_n[0]) == pytest.approx((46, 0), abs=2)


@pytest.mark.parametrize("order", [BEARING.cage_order, 2 * BEARING.cage_order - 1, 3 * BEARING.cage_order - 1])
def test_ball_mixing_gives_the_papers_lines(order):
    def measure_amplitude(error_um):
        rng = np.random.default_rng(0)
        shaft = Shaft.draw(BEARING, rpm=1500, sample_count=48_000, sample_rate_hz=12_000, ramp_s=0, rng=rng)
        motion_g, _ = simulate_rolling(BEARING, shaft, np.eye(7)[0] * error_um, 30, rng)
        cage_harmonic = round((order + (order != BEARING.cage_order)) / BEARING.cage_order)
        angle = cage_harmonic * shaft.cage_revolutions - (order != BEARING.cage_order) * shaft.revolutions
        return abs(np.mean(motion_g * np.hanning(len(angle)) * np.exp(-2j * np.pi * angle)))

    assert measure_amplitude(3) > 1.5 * measure_amplitude(1) > 20 * measure_amplitude(0)


def test_ball_mixing_modulates_the_contact_noise_and_zero_error_is_a_good_bearing():
    quiet = replace(RIG, tone_g=0 * RIG.tone_g)
    normal = simulate(quiet, Part(), duration_s=8, seed=3)
    assert np.array_equal(simulate(quiet, Part("ball_mixing", size_error_um=0), duration_s=8, seed=3), normal)
    mixed = simulate(quiet, Part("ball_mixing", size_error_um=3), duration_s=8, seed=3)
    assert measure_line_height(mixed, BEARING.cage_order) > 3 * measure_line_height(normal, BEARING.cage_order)


def test_a_run_up_starts_quiet():
    samples = simulate(RIG, Part(), duration_s=4, ramp_s=1)
    assert samples[:1200].std() < 0.3 * samples[20_000:28_000].std()


def test_out_of_range_speed_and_duration_are_rejected():
    with pytest.raises(UsageError, match="rpm"):
        Rig.draw(BEARING, rpm=90_000, sample_rate_hz=12_000)
    with pytest.raises(UsageError, match="samples"):
        simulate(RIG, Part(), duration_s=1e6)


def test_the_command_writes_marked_tdms_and_a_manifest(tmp_path):
    command = ["simulate", "--geometry", "9,7.94,39.04", "--rpm", 1800, "--sample-rate", 12_000, "--parts", 2]
    run_cli(*command, "--duration-s", 1, "--faults", "ball_mixing", "-o", tmp_path / "parts")
    rows = read_manifest(tmp_path / "parts" / "manifest.csv")
    assert [row.label for row in rows] == ["normal", "normal", "ball_mixing", "ball_mixing"]
    recording = rows[0].load_recording()
    assert (recording.simulated, recording.unit, recording.rpm, recording.sample_count) == (True, "g", 1800, 12_000)
    assert "is in use" in run_cli(*command, "-o", tmp_path / "parts", status=1).stderr
