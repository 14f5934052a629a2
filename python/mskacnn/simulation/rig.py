"""A simulated test rig: its structure, its noise sources and its sensor. None of them depends on the part's class."""

import math
from dataclasses import dataclass, replace

import numpy as np

from mskacnn.bearings import Bearing
from mskacnn.errors import UsageError

MIN_SAMPLES_PER_IMPACT = 8
MAX_SAMPLES_PER_REVOLUTION = 200_000


def draw_log_uniform(rng: np.random.Generator, low: float, high: float, size: int) -> np.ndarray:
    return np.exp(rng.uniform(math.log(low), math.log(high), size))


@dataclass(frozen=True)
class Resonances:
    """The structural modes of the transfer path from a contact to the sensor."""

    frequency_hz: np.ndarray
    damping_ratio: np.ndarray
    gain: np.ndarray

    @staticmethod
    def draw(min_hz: float, max_hz: float, rng: np.random.Generator) -> Resonances:
        count = int(rng.integers(1, 7))
        # Half are uniform in frequency and half in log frequency, so that both ends of the band are covered.
        is_linear, linear_hz = rng.random(count) < 0.5, rng.uniform(min_hz, max_hz, count)
        frequency_hz = np.where(is_linear, linear_hz, draw_log_uniform(rng, min_hz, max_hz, count))
        return Resonances(frequency_hz, draw_log_uniform(rng, 0.007, 0.12, count), draw_log_uniform(rng, 0.1, 1, count))

    def perturb(self, scatter_db: float, rng: np.random.Generator) -> Resonances:
        """Return the modes with gains shifted by up to `scatter_db` and frequencies slightly, as by a new mounting."""
        shift, gain_db = rng.uniform(-1, 1, (2, len(self.gain))) * scatter_db
        return Resonances(self.frequency_hz * (1 + shift / 300), self.damping_ratio, self.gain * 10 ** (gain_db / 20))

    def compute_response(self, frequency_hz: np.ndarray) -> np.ndarray:
        """Return the complex frequency response at `frequency_hz`, scaled to a mean power gain of 1."""
        total = np.zeros(len(frequency_hz), np.complex64)
        for natural_hz, damping, gain in zip(self.frequency_hz, self.damping_ratio, self.gain, strict=True):
            ratio = frequency_hz / np.float32(natural_hz)
            loss = np.complex64(2j * damping) * ratio
            total += np.float32(gain) * loss / (1 - ratio * ratio + loss)
        return total / np.sqrt(np.vdot(total, total).real / len(total))


@dataclass(frozen=True)
class Rig:
    """A test rig, with levels as RMS in g. Create one with `Rig.draw`, and modify it with `dataclasses.replace`."""

    bearing: Bearing
    rpm: float
    sample_rate_hz: float
    axial_load_n: float
    resonances: Resonances
    rolling_g: float  # a good bearing's contact noise
    floor_g: float
    floor_db: np.ndarray  # the noise floor's shape, at equal steps of the square root of frequency
    tone_orders: np.ndarray
    tone_g: np.ndarray
    mains_hz: float
    mains_g: float
    shaft_modulation: float  # depth
    knocks_per_s: float
    sensor_noise_g: float
    sensor_resonance_hz: float
    range_g: float = 50.0
    rub_g: float = 0.0  # shaft-synchronous impacts, which give envelope lines at the shaft's harmonics
    rubs_per_turn: int = 1
    buzz_g: float = 0.0  # bursts at twice the mains frequency
    speed_drift: float = 0.0  # the fraction by which the speed rises during a recording

    @staticmethod
    def draw(bearing: Bearing, *, rpm: float, sample_rate_hz: float, axial_load_n: float = 30.0, seed: int = 0) -> Rig:
        """Return a rig whose structure, noise sources and sensor are drawn at random from `seed`.

        `bearing` runs at `rpm` under an axial load of `axial_load_n` newtons. Raise `UsageError` if `rpm` is too low
        or too high for `sample_rate_hz`.
        """
        check_speed(bearing, rpm, sample_rate_hz)
        rng = np.random.default_rng([seed, 1])
        shaft_hz, rolling_g = rpm / 60, 0.04
        min_resonance_hz = min(max(30 * shaft_hz, 0.008 * sample_rate_hz), 0.2 * sample_rate_hz)
        # Shaft harmonics, stray tones, and a whine (a gear mesh, or a motor's slots) with its sidebands.
        max_order = 0.42 * sample_rate_hz / shaft_hz
        whine_orders = rng.uniform(0.05, 0.9) * max_order + np.arange(-1, 2) * rng.integers(1, 7)
        orders = np.concatenate([[1, 2], rng.integers(3, 13, 2), draw_log_uniform(rng, 2, max_order, 3), whine_orders])
        tone_gains = draw_log_uniform(rng, 0.02, 1, 7)
        whine_gains = draw_log_uniform(rng, 0.05, 4, 1) * rng.uniform(0.1, 1, 3)
        return Rig(
            bearing=bearing,
            rpm=rpm,
            sample_rate_hz=sample_rate_hz,
            axial_load_n=axial_load_n,
            resonances=Resonances.draw(min_resonance_hz, 0.42 * sample_rate_hz, rng),
            rolling_g=rolling_g,
            floor_g=rolling_g * rng.uniform(0.4, 1.2),
            floor_db=np.linspace(0, -rng.uniform(5, 35), 12) + rng.normal(0, 4, 12),
            tone_orders=orders,
            tone_g=0.6 * rolling_g * np.concatenate([tone_gains, whine_gains]),
            mains_hz=float(rng.choice([50, 60])),
            mains_g=rolling_g * rng.uniform(0, 0.2),
            shaft_modulation=rng.uniform(0, 0.3),
            knocks_per_s=0.05,
            sensor_noise_g=rolling_g * rng.uniform(0.005, 0.03),
            sensor_resonance_hz=sample_rate_hz * rng.uniform(0.6, 2),
        )

    def mount_part(self, scatter_db: float, rng: np.random.Generator) -> Rig:
        """Return this rig as perturbed by mounting a part, at a speed within 0.5% of `rpm`."""
        return replace(
            self,
            rpm=self.rpm * rng.uniform(0.995, 1.005),
            resonances=self.resonances.perturb(scatter_db / 2, rng),
            floor_db=self.floor_db + rng.uniform(-0.5, 0.5, len(self.floor_db)) * scatter_db,
        )


def check_speed(bearing: Bearing, rpm: float, sample_rate_hz: float) -> None:
    """Raise `UsageError` if `bearing` cannot be simulated at `rpm` and `sample_rate_hz`."""
    max_rpm = 60 * sample_rate_hz / MIN_SAMPLES_PER_IMPACT / max(bearing.fault_orders.values())
    min_rpm = 60 * sample_rate_hz / MAX_SAMPLES_PER_REVOLUTION
    if not min_rpm <= rpm <= max_rpm:
        raise UsageError(
            f"At {sample_rate_hz:g} Hz this bearing can be modelled from {min_rpm:.0f} to {max_rpm:.0f} rpm, "
            f"not at {rpm:g} rpm. Check --rpm, or record at another rate."
        )
