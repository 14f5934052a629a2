"""Bearing dynamics: the rotation of shaft and cage, Hertz contact between balls and races, and impacts.

Ball mixing follows from the contact model. An odd-sized ball shifts the load and pushes the shaft off centre, so it
orbits at the cage rate fc. Equal balls cancel most waviness forces; unequal ones leave lines at n*fc +- fn.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mskacnn.bearings import Bearing

_POINTS_PER_REVOLUTION = 256
_G_PER_UM_S2 = 1e-6 / 9.80665
_PRELOADED_ANGLE_DEG = 12.7  # an axial load takes up a deep-groove bearing's clearance
_DEFAULT_BALL_MM = 8.0  # for a bearing that is given by its orders, without dimensions
_ROLLER_STIFFNESS = 4.0
_WAVINESS_UM = 0.3  # of the first order; higher orders fall off in proportion
_WAVINESS_ORDERS = 6
_PROXIMITY_EXPONENT = 1.0  # a ball under the sensor couples e^2 times as strongly as the one opposite


@dataclass(frozen=True)
class Shaft:
    """The shaft and cage angles of one recording, on a coarse time grid that slowly varying quantities share."""

    sample_count: int
    sample_rate_hz: float
    time_s: np.ndarray
    revolutions: np.ndarray
    cage_revolutions: np.ndarray
    speed_fraction: np.ndarray  # of the set speed: under 1 in a run-up or coast-down

    @staticmethod
    def draw(
        bearing: Bearing,
        *,
        rpm: float,
        sample_count: int,
        sample_rate_hz: float,
        rng: np.random.Generator,
        ramp_s: float = 0.0,
        drift: float = 0.0,
    ) -> Shaft:
        """Draw a speed profile that wanders by up to 0.5%, with a cage slip of up to 1.5%.

        The run-up and the coast-down each take `ramp_s`. The speed rises by the fraction `drift` over the recording.
        """
        duration_s, shaft_hz = sample_count / sample_rate_hz, rpm / 60
        point_count = int(duration_s * shaft_hz * _POINTS_PER_REVOLUTION) + 8
        time_s, step_s = np.linspace(0, duration_s, point_count, retstep=True)
        wander = rng.uniform(0, 0.005) * np.sin(2 * np.pi * (rng.uniform(0.01, 0.1) * shaft_hz * time_s + rng.random()))
        speed = np.clip(np.minimum(time_s, duration_s - time_s) / ramp_s, 1e-3, 1) if ramp_s else np.ones_like(time_s)
        speed = speed * (1 + drift * (time_s / duration_s - 0.5))
        angle = np.cumsum(shaft_hz * speed * (1 + wander) * step_s)
        cage_angle = angle * bearing.cage_order * (1 - rng.uniform(-0.005, 0.015))
        return Shaft(sample_count, sample_rate_hz, time_s, angle + rng.random(), cage_angle + rng.random(), speed)

    def interpolate(self, values: np.ndarray) -> np.ndarray:
        """Interpolate `values` from the grid `time_s` to every sample, as float32."""
        return np.interp(np.arange(self.sample_count), self.time_s * self.sample_rate_hz, values).astype(np.float32)


class Equilibrium(NamedTuple):
    compression_um: np.ndarray  # of each ball; negative for an unloaded ball
    load_n: np.ndarray
    orbit_um: complex  # the shaft's offset, in the frame of the cage


def _compute_hertz_constant(bearing: Bearing) -> float:
    """Return K in N/um^1.5 for steel on steel, both races together. A roller's line contact is stiffer."""
    return 7.0 * math.sqrt((bearing.ball_mm or _DEFAULT_BALL_MM) / 6.35) * (_ROLLER_STIFFNESS if bearing.rollers else 1)


def find_equilibrium(bearing: Bearing, size_errors_um: np.ndarray, axial_load_n: float) -> Equilibrium:
    """Solve by Newton's method for the shaft position at which the ball loads balance `axial_load_n`."""
    hertz = _compute_hertz_constant(bearing)
    angles = 2 * np.pi * np.arange(bearing.balls) / bearing.balls
    directions = np.stack([np.cos(angles), np.sin(angles), np.ones_like(angles)], axis=1)
    total_n = axial_load_n / math.sin(math.radians(max(bearing.contact_angle_deg, _PRELOADED_ANGLE_DEG)))
    position_um = np.array([0, 0, (total_n / bearing.balls / hertz) ** (2 / 3) - size_errors_um.min()])
    for _ in range(100):
        compression_um = size_errors_um + directions @ position_um
        root = np.sqrt(np.maximum(compression_um, 0))
        residual_n = directions.T @ (hertz * root**3) - [0, 0, total_n]
        if np.abs(residual_n).max() < 1e-6 * total_n:
            break
        stiffness = directions.T @ (directions * (1.5 * hertz * (root + 1e-3))[:, None])
        position_um -= np.linalg.solve(stiffness, residual_n)
    return Equilibrium(compression_um, hertz * root**3, complex(*position_um[:2]))


def simulate_rolling(
    bearing: Bearing, shaft: Shaft, size_errors_um: np.ndarray, axial_load_n: float, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return, on the shaft's grid, the acceleration towards the sensor in g and the contact-noise gain (RMS 1)."""
    equilibrium = find_equilibrium(bearing, size_errors_um, axial_load_n)
    cage = np.exp(2j * np.pi * shaft.cage_revolutions)
    # Ball positions as unit phasors, `[balls, time]`, on the stationary and on the rotating race.
    stationary = (cage * np.exp(2j * np.pi * np.arange(bearing.balls) / bearing.balls)[:, None]).astype(np.complex64)
    rotating = stationary * np.exp(-2j * np.pi * shaft.revolutions).astype(np.complex64)
    compression_um = equilibrium.compression_um[:, None].astype(np.float32)
    for position in (stationary, rotating):
        waves_um = _WAVINESS_UM / np.arange(1, _WAVINESS_ORDERS + 1) * np.exp(2j * np.pi * rng.random(_WAVINESS_ORDERS))
        compression_um = compression_um + (position * np.polyval(waves_um[::-1].astype(np.complex64), position)).real
    root = np.sqrt(np.maximum(compression_um, 0))  # in proportion to a contact's stiffness
    # The Hertz constant cancels between the radial force and the radial stiffness.
    deflection_um = (root**3 * stationary.real).sum(axis=0) / (0.75 * root.mean(axis=1).sum())
    displacement_um = (equilibrium.orbit_um * cage).real - deflection_um
    acceleration_g = np.pad(np.diff(displacement_um, 2), 1, "edge") / shaft.time_s[1] ** 2 * _G_PER_UM_S2
    # Hypothesis: each contact's noise grows with its load, and the nearest balls couple best to the sensor.
    noise_power = equilibrium.load_n**2 @ np.exp(2 * _PROXIMITY_EXPONENT * stationary.real)
    return acceleration_g, np.sqrt(noise_power / noise_power.mean())


def _compute_contact_load(angle: np.ndarray, depth: float) -> np.ndarray:
    """Return the relative load at `angle`, in revolutions: uniform at `depth` 0, and on half the circle at 2."""
    return np.maximum(1 - depth * (1 - np.cos(2 * np.pi * angle)) / 2, 0) ** 1.5


def simulate_fault_impacts(
    fault: str, bearing: Bearing, shaft: Shaft, rng: np.random.Generator, loaded_share: float | None = None
) -> np.ndarray:
    """Return the impact force of `fault` at every sample, in arbitrary units. For `loaded_share` see `Part`."""
    ball_impacts_per_cage_revolution = bearing.fault_orders["ball"] / bearing.cage_order
    # The cumulative impact count, and the angle of the damage relative to a stationary load.
    count, angle = {
        bearing.stationary_race: (bearing.balls * shaft.cage_revolutions, np.zeros_like(shaft.revolutions)),
        bearing.rotating_race: (bearing.balls * (shaft.revolutions - shaft.cage_revolutions), shaft.revolutions),
        "ball": (ball_impacts_per_cage_revolution * shaft.cage_revolutions, shaft.cage_revolutions),
    }[fault]
    indices, time_s = _draw_impact_times(count, shaft, rng)
    # A damaged ball alternates between the two races, and a damaged race cycles through the balls.
    gains = rng.lognormal(0, rng.uniform(0, 0.5), 2 if fault == "ball" else bearing.balls)
    strength = gains[indices % len(gains)] * rng.lognormal(0, rng.uniform(0.05, 0.6), len(indices))
    if fault == bearing.stationary_race:  # unbalance or a loose fit adds a load that rotates with the shaft
        angle = shaft.revolutions * (rng.random() < 0.5)
    start_angle, depth, min_load = rng.random(), rng.uniform(0, 1.8), 0.05
    if loaded_share is not None and fault != bearing.stationary_race:
        depth, min_load = 2 / (1 - np.cos(np.pi * loaded_share)), 0.005
    strength *= min_load + _compute_contact_load(np.interp(time_s, shaft.time_s, angle) + start_angle, depth)
    strength *= np.interp(time_s, shaft.time_s, shaft.speed_fraction)
    return _synthesize_impacts(time_s, strength, count, shaft, rng)


def simulate_shaft_impacts(per_revolution: int, shaft: Shaft, rng: np.random.Generator) -> np.ndarray:
    """Return the force of a rub, loose fit or coupling that strikes at the same angles in every revolution."""
    count = per_revolution * shaft.revolutions
    indices, time_s = _draw_impact_times(count, shaft, rng)
    strength = rng.lognormal(0, 0.5, per_revolution)[indices % per_revolution] * rng.lognormal(0, 0.3, len(indices))
    return _synthesize_impacts(time_s, strength, count, shaft, rng)


def _draw_impact_times(count: np.ndarray, shaft: Shaft, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return the integers that the cumulative impact `count` crosses, and the jittered crossing times in seconds."""
    indices = np.arange(np.ceil(count[0]), count[-1]).astype(int)
    return indices, np.interp(indices + rng.normal(0, rng.uniform(0, 0.02), len(indices)), count, shaft.time_s)


def _synthesize_impacts(
    time_s: np.ndarray, strength: np.ndarray, count: np.ndarray, shaft: Shaft, rng: np.random.Generator
) -> np.ndarray:
    """Return the force per sample: one impulse per impact for a small pit, or a decaying burst for a long spall."""
    impulses = int(rng.choice([1, 2, 6, 16]))
    burst_samples = float(shaft.sample_count / (count[-1] - count[0])) * rng.uniform(0.01, 0.2)
    delays = rng.exponential(burst_samples, (len(time_s), impulses)) * (np.arange(impulses) > 0)
    heights = np.where(np.arange(impulses) > 0, rng.normal(0, 0.6, delays.shape), 1.0) * strength[:, None]
    indices = np.minimum(time_s[:, None] * shaft.sample_rate_hz + delays, shaft.sample_count).astype(int)
    return np.bincount(indices.ravel(), heights.ravel(), shaft.sample_count + 1)[:-1].astype(np.float32)
