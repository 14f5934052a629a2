"""Synthesis of the recording of one part on a rig: bearing vibration, machine noise and the sensor."""

from dataclasses import dataclass

import numpy as np
from scipy import fft

from mskacnn.bearings import CLASSES, NORMAL
from mskacnn.errors import UsageError
from mskacnn.simulation.dynamics import Shaft, simulate_fault_impacts, simulate_rolling, simulate_shaft_impacts
from mskacnn.simulation.rig import Rig

MAX_SAMPLES = 50_000_000
PAPER_SIZE_ERRORS_UM = (1.0, -1.0, 2.0, -2.0, 3.0, -3.0)  # of the paper's six mixed bearings
_BALL_GRADE_UM = 0.05  # the scatter among the balls of one good lot
_ADC_STEPS = 2**23


@dataclass(frozen=True)
class Part:
    """A bearing's condition. `label` is one of `bearings.CLASSES`, or `UsageError` is raised."""

    label: str = NORMAL
    fault_db: float = 10.0  # the level of the fault's impacts relative to the rolling noise
    size_error_um: float = 2.0  # of the odd-sized ball, for ball_mixing
    loaded_share: float | None = None  # the load zone of moving damage, as a fraction of the circle; None for over half

    def __post_init__(self) -> None:
        if self.label not in CLASSES:
            raise UsageError(f"The label {self.label!r} cannot be simulated. Choose from {', '.join(CLASSES)}.")

    @property
    def has_impacts(self) -> bool:
        return self.label not in (NORMAL, "ball_mixing")


def simulate(
    rig: Rig, part: Part, *, duration_s: float, seed: int = 0, scatter_db: float = 3.0, ramp_s: float = 0.0
) -> np.ndarray:
    """Return `duration_s` of the acceleration of `part` on `rig`, in g, as float32.

    One `seed` gives the same machine noise and mounting for every class. The level varies by +-`scatter_db` between
    parts. A run-up and a coast-down of `ramp_s` each lie within `duration_s`. Raise `UsageError` if they do not fit,
    or for fewer than 64 or more than `MAX_SAMPLES` samples.
    """
    sample_count = round(duration_s * rig.sample_rate_hz)
    if not 64 <= sample_count <= MAX_SAMPLES or not 0 <= 2 * ramp_s < duration_s:
        raise UsageError(
            f"A simulated recording must have 64 to {MAX_SAMPLES:,} samples and be longer than its two ramps of "
            f"{ramp_s:g} s, but the duration is {duration_s:g} s at {rig.sample_rate_hz:g} Hz. Change the duration."
        )
    rng, bearing_rng = np.random.default_rng([seed, 2]).spawn(2)
    rig = rig.mount_part(scatter_db, rng)
    shaft = Shaft.draw(
        rig.bearing,
        rpm=rig.rpm,
        sample_count=sample_count,
        sample_rate_hz=rig.sample_rate_hz,
        rng=rng,
        ramp_s=ramp_s,
        drift=rig.speed_drift,
    )
    vibration_g = simulate_machine(rig, shaft, rng) + simulate_bearing(rig, part, shaft, bearing_rng)
    return _apply_sensor(vibration_g * np.float32(10 ** (rng.uniform(-1, 1) * scatter_db / 20)), rig, rng)


def simulate_bearing(rig: Rig, part: Part, shaft: Shaft, rng: np.random.Generator) -> np.ndarray:
    """Return the bearing's own vibration in g: rolling noise, ball-mixing motion and the impacts of any damage."""
    size_errors_um = rng.normal(0, _BALL_GRADE_UM, rig.bearing.balls)
    if part.label == "ball_mixing":
        size_errors_um[0] += part.size_error_um
    motion_g, noise_gain = simulate_rolling(rig.bearing, shaft, size_errors_um, rig.axial_load_n, rng)
    force = _draw_white_noise(shaft, rng) * shaft.interpolate(noise_gain * _compute_running_gain(rig, shaft))
    if part.has_impacts:
        impacts = simulate_fault_impacts(part.label, rig.bearing, shaft, rng, part.loaded_share)
        force += impacts * np.float32(10 ** (part.fault_db / 20) / (impacts.std() or 1))
    return rig.rolling_g * _apply_resonances(force, rig) + shaft.interpolate(motion_g)


def simulate_machine(rig: Rig, shaft: Shaft, rng: np.random.Generator) -> np.ndarray:
    """Return the rest of the vibration in g: a noise floor, tones, mains hum, stray knocks, and any rub or buzz."""
    frequency_hz = _get_frequencies_hz(shaft.sample_count, rig)
    knots = np.linspace(0, 1, len(rig.floor_db))
    floor = np.interp(np.sqrt(frequency_hz / frequency_hz[-1]), knots, 10 ** (rig.floor_db / 20)).astype(np.float32)
    floor *= np.float32(rig.floor_g / np.sqrt(np.mean(floor**2)))
    vibration_g = _apply_response(_draw_white_noise(shaft, rng), floor)

    time_s = np.arange(shaft.sample_count) / shaft.sample_rate_hz
    revolutions = np.interp(time_s, shaft.time_s, shaft.revolutions)
    for order, level_g in zip(rig.tone_orders, rig.tone_g, strict=True):
        vibration_g += _make_tone(order * revolutions + rng.random(), level_g)
    vibration_g *= shaft.interpolate(_compute_running_gain(rig, shaft))

    knocks = np.zeros(shaft.sample_count, np.float32)
    count = rng.poisson(rig.knocks_per_s * time_s[-1])
    if count:
        knocks[rng.integers(shaft.sample_count, size=count)] = rng.uniform(5, 25, count) * rig.rolling_g
        vibration_g += _apply_resonances(knocks, rig)
    vibration_g += _make_tone(rig.mains_hz * time_s + rng.random(), rig.mains_g)
    if rig.rub_g:
        impacts = simulate_shaft_impacts(rig.rubs_per_turn, shaft, rng)
        vibration_g += _scale_to_rms(_apply_resonances(impacts, rig), rig.rub_g)
    if rig.buzz_g:
        bursts = _make_tone(rig.mains_hz * time_s + rng.random(), 1) ** 8  # one at each peak of the current
        vibration_g += _scale_to_rms(_apply_resonances(bursts * _draw_white_noise(shaft, rng), rig), rig.buzz_g)
    return vibration_g


def _scale_to_rms(signal: np.ndarray, rms_g: float) -> np.ndarray:
    return signal * np.float32(rms_g / (signal.std() or 1))


def _apply_sensor(vibration_g: np.ndarray, rig: Rig, rng: np.random.Generator) -> np.ndarray:
    """Apply an accelerometer's resonance and noise, an anti-alias filter and a 24-bit converter."""
    frequency_hz = _get_frequencies_hz(len(vibration_g), rig)
    ratio = frequency_hz / np.float32(rig.sensor_resonance_hz)
    anti_alias = 1 / np.sqrt(1 + (frequency_hz / np.float32(0.46 * rig.sample_rate_hz)) ** 80)
    sensed_g = _apply_response(vibration_g, anti_alias / (1 - ratio**2 + np.complex64(0.1j) * ratio))
    sensed_g += np.float32(rig.sensor_noise_g) * rng.standard_normal(len(sensed_g), np.float32)
    step_g = np.float32(rig.range_g / _ADC_STEPS)
    return np.clip(np.round(sensed_g / step_g), -_ADC_STEPS, _ADC_STEPS) * step_g


def _compute_running_gain(rig: Rig, shaft: Shaft) -> np.ndarray:
    """Return the vibration gain on the shaft's grid: the relative speed, modulated once per revolution."""
    return shaft.speed_fraction * (1 + rig.shaft_modulation * np.cos(2 * np.pi * shaft.revolutions))


def _draw_white_noise(shaft: Shaft, rng: np.random.Generator) -> np.ndarray:
    return rng.standard_normal(shaft.sample_count, np.float32)


def _make_tone(cycles: np.ndarray, rms_g: float) -> np.ndarray:
    within_cycle = (cycles - np.floor(cycles)).astype(np.float32)  # float32 is fast, but cannot hold the whole phase
    return np.float32(rms_g * np.sqrt(2)) * np.sin(np.float32(2 * np.pi) * within_cycle)


def _get_fft_length(sample_count: int) -> int:
    return 2 * fft.next_fast_len(-(-sample_count // 2), real=True)


def _get_frequencies_hz(sample_count: int, rig: Rig) -> np.ndarray:
    return fft.rfftfreq(_get_fft_length(sample_count), 1 / rig.sample_rate_hz).astype(np.float32)


def _apply_response(samples: np.ndarray, response: np.ndarray) -> np.ndarray:
    return fft.irfft(fft.rfft(samples, _get_fft_length(len(samples))) * response)[: len(samples)]


def _apply_resonances(force: np.ndarray, rig: Rig) -> np.ndarray:
    return _apply_response(force, rig.resonances.compute_response(_get_frequencies_hz(len(force), rig)))
