from dataclasses import replace

import numpy as np
import pytest

from mskacnn.bearings import Bearing
from mskacnn.signals import compute_envelope_spectrum
from mskacnn.simulation import Part, Rig, Shaft, simulate
from mskacnn.simulation.dynamics import simulate_fault_impacts

BEARING = Bearing.named("6205")
RIG = replace(Rig.draw(BEARING, rpm=1320, sample_rate_hz=25_600, seed=11), mains_hz=50)


def draw_shaft(bearing=BEARING, drift=0.0):
    rng = np.random.default_rng(0)
    return Shaft.draw(bearing, rpm=1800, sample_count=51_200, sample_rate_hz=25_600, ramp_s=0, rng=rng, drift=drift)


@pytest.mark.parametrize(("change", "line_hz"), [({"rub_g": 0.05}, 5 * 22), ({"buzz_g": 0.05}, 100)])
def test_a_rub_and_a_buzz_put_lines_in_the_envelope(change, line_hz):
    def measure_line(rig):
        frequency_hz, amplitude = compute_envelope_spectrum(simulate(rig, Part(), duration_s=2), 25_600)
        return amplitude[np.abs(frequency_hz - line_hz) < 1.5].max()

    assert measure_line(replace(RIG, **change)) > 3 * measure_line(RIG)


def test_speed_drifts_symmetrically_about_the_set_speed():
    steady, drifting = np.diff(draw_shaft().revolutions), np.diff(draw_shaft(drift=0.05).revolutions)
    assert (drifting / steady)[[0, -1]] == pytest.approx([0.975, 1.025], abs=1e-3)


@pytest.mark.parametrize("outer_ring_turns", [False, True])
def test_damage_on_the_rotating_race_gives_impacts_only_in_the_load_zone(outer_ring_turns):
    bearing = replace(BEARING, outer_ring_turns=outer_ring_turns)
    shaft = draw_shaft(bearing)
    force = simulate_fault_impacts(bearing.rotating_race, bearing, shaft, np.random.default_rng(1), loaded_share=0.35)
    by_angle = np.bincount((shaft.interpolate(shaft.revolutions) % 1 * 10).astype(int), force**2)
    assert np.sort(by_angle)[:5].sum() < 0.01 * by_angle.sum()
