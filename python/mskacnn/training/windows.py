"""Sampling, simulation and augmentation of training windows, all `[n, channels, time]` after the front end."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np
from scipy import fft

from mskacnn.bearings import NORMAL
from mskacnn.frozen import FrontEnd
from mskacnn.progress import track_progress
from mskacnn.simulation import Part, Rig, Shaft, simulate_bearing, simulate_machine
from mskacnn.simulation.rig import draw_log_uniform
from mskacnn.training.front_end import BAND_FRACTION, apply_front_end, design_front_end
from mskacnn.training.options import Augmentation, Physics

MACHINE = "machine"
_SPEED_MARGIN = 0.07  # the maximum error of a set speed; small errors are more likely
_RUB_FRACTION, _BUZZ_FRACTION = 0.1, 0.1  # of the machines
_NARROW_ZONE_FRACTION = 0.4  # of the faults: with clearance and a light load, only two or three balls are loaded
_WINDOWS_PER_SIGNAL = 1.5
# The envelope keeps a resonance's modulation but not its frequency, so slow shafts are simulated at a lower rate.
_MAX_DECIMATION = 8
_FAULT_OVER_MACHINE_DB = (-6.0, 20.0)
# A good bearing may be as loud as a faulty one, so that only periodicity separates them.
_GOOD_OVER_MACHINE_DB = (-20.0, 20.0)
_BROAD_KNOTS, _BROAD_DEPTH = 12, 2 / 3  # of the smooth equaliser for simulated windows
_NOISE_SAMPLES = 1 << 18


class SignalPool:
    """Signals to cut windows from. Each is equally likely, so a long recording cannot dominate its class."""

    def __init__(self, signals: Sequence[np.ndarray]) -> None:
        self._signals = signals

    def draw(self, count: int, length: int, rng: np.random.Generator) -> np.ndarray:
        windows = np.empty((count, self._signals[0].shape[0], length), np.float32)
        for window, choice, position in zip(windows, *rng.random((2, count)).tolist(), strict=True):
            signal = self._signals[int(choice * len(self._signals))]
            slack = signal.shape[1] - length
            if slack < 0:  # a recording of one window, drawn for a speed change
                window[:] = np.pad(signal, ((0, 0), (0, -slack)), "reflect")
            else:
                start = int(position * (slack + 1))
                window[:] = signal[:, start : start + length]
        return windows


def _compute_power(windows: np.ndarray) -> np.ndarray:
    """Return each window's power, summed over the channels, as `[n, 1, 1]`."""
    return np.einsum("nct,nct->n", windows, windows)[:, None, None] / np.float32(windows.shape[-1]) + np.float32(1e-30)


def _mix_windows(windows: np.ndarray, added: np.ndarray, level_db: np.ndarray) -> np.ndarray:
    """Add `added` to `windows` in place, at `level_db` relative to them. Envelope channels add by power."""
    gain = (10 ** (level_db / 20)).astype(np.float32)[:, None, None]
    added *= np.sqrt(_compute_power(windows) / _compute_power(added)) * gain
    windows[:, 0] += added[:, 0]
    windows[:, 1:] = np.sqrt(windows[:, 1:] ** 2 + added[:, 1:] ** 2)
    return windows


def _interpolate_knots(knots: np.ndarray, points: int) -> np.ndarray:
    """Interpolate each row of `knots` linearly to `points` values."""
    positions = np.linspace(0, knots.shape[1] - 1, points, endpoint=False, dtype=np.float32)
    before, knots = positions.astype(int), knots.astype(np.float32)
    return knots.take(before, axis=1) + np.diff(knots).take(before, axis=1) * (positions % 1)


class Augmenter:
    """Random perturbation of batches, as set by `settings`. Its output windows have `length` samples."""

    def __init__(self, settings: Augmentation, front_end: FrontEnd, length: int, rng: np.random.Generator) -> None:
        self._settings, self._length = settings, length
        white = rng.standard_normal(max(_NOISE_SAMPLES, 4 * length * front_end.decimation), np.float32)
        self._noise = SignalPool([apply_front_end(front_end, white)])

    def draw_length(self, rng: np.random.Generator) -> int:
        """Return a random number of samples to cut. Resampling them to one window changes the speed."""
        change = self._settings.speed_change
        return fft.next_fast_len(round(self._length * rng.uniform(1 - change, 1 + change))) if change else self._length

    def perturb_spectra(self, windows: np.ndarray, is_recorded: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Resample, equalise and randomly invert channel 0, in one FFT pass. The envelope channel is unchanged."""
        spectra = fft.rfft(windows[:, 0])[:, : self._length // 2 + 1]
        count, knots = len(windows), self._settings.equaliser_knots
        fine, broad = rng.standard_normal((count, knots)), rng.standard_normal((count, _BROAD_KNOTS))
        # Fine ripples mask the resonances that would identify one recorded bearing. A simulated bearing has
        # random resonances already, and ripples would only smear its impacts.
        curves = np.where(is_recorded[:, None], fine, _BROAD_DEPTH * _interpolate_knots(broad, knots))
        gain = np.exp(_interpolate_knots(curves * (self._settings.equaliser_db * np.log(10) / 20), spectra.shape[-1]))
        spectra *= gain * rng.choice(np.array([-1, 1], np.float32), (count, 1))
        signal = fft.irfft(spectra, self._length)[:, None]
        return np.concatenate([signal, windows[:, 1:]], axis=1) if windows.shape[1] > 1 else signal

    def add_noise(self, windows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Add white noise at a random SNR to a random subset of `windows`, in place."""
        count, settings = len(windows), self._settings
        snr_db = np.where(rng.random(count) < settings.noisy_share, rng.uniform(*settings.snr_db, count), np.inf)
        return _mix_windows(windows, self._noise.draw(count, self._length, rng), -snr_db)


class SimulatedWindows:
    """A sampler of windows that pair a random simulated bearing with a random machine.

    Bearings and machines are simulated once, separately. Pairing them per window gives far more variety in the same
    time, and lets the recordings of good parts in `healthy` serve as machines.
    """

    def __init__(
        self,
        physics: Physics,
        front_end: FrontEnd,
        sample_rate_hz: float,
        length: int,
        signals_per_class: int,
        healthy: SignalPool | None,
        rng: np.random.Generator,
    ) -> None:
        if front_end.decimation > _MAX_DECIMATION:
            sample_rate_hz *= _MAX_DECIMATION / front_end.decimation
            front_end = design_front_end(decimation=_MAX_DECIMATION, band_fraction=BAND_FRACTION)
        self._physics, self._front_end, self._sample_rate_hz = physics, front_end, sample_rate_hz
        self._length, self._healthy = length, healthy
        self._pools: dict[str, SignalPool] = {}
        kinds = (MACHINE, NORMAL, *physics.faults)
        with track_progress("Simulating bearings", len(kinds)) as advance, ThreadPoolExecutor(2) as executor:
            for kind in kinds:
                signals = executor.map(partial(self._draw_signal, kind), rng.spawn(signals_per_class))
                self._pools[kind] = SignalPool(list(signals))
                advance(1)

    def draw(self, label: str, count: int, length: int, rng: np.random.Generator) -> np.ndarray:
        """Return `count` windows of class `label`. On average half use a `healthy` recording as their machine."""
        recorded_count = rng.binomial(count, 0.5) if self._healthy else 0
        machines = self._pools[MACHINE].draw(count, length, rng)
        if self._healthy:
            machines[:recorded_count] = self._healthy.draw(recorded_count, length, rng)
        bearings = self._pools[label].draw(count, length, rng)
        return mix_with_machines(machines, bearings, np.full(count, label == NORMAL), rng)

    def _draw_signal(self, kind: str, rng: np.random.Generator) -> np.ndarray:
        set_rpm, seed = rng.uniform(*self._physics.rpm_range), int(rng.integers(2**31, 2**62))
        rig = Rig.draw(self._physics.bearing, rpm=set_rpm, sample_rate_hz=self._sample_rate_hz, seed=seed)
        rig = replace(rig, rpm=set_rpm * (1 + rng.triangular(-_SPEED_MARGIN, 0, _SPEED_MARGIN)))
        return simulate_signal(kind, rig, self._front_end, self._length, rng)


def mix_with_machines(
    machines: np.ndarray, bearings: np.ndarray, is_good: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Add each window of `bearings` to that of `machines` in place, at a random level that depends on `is_good`."""
    min_db, max_db = np.where(is_good[:, None], _GOOD_OVER_MACHINE_DB, _FAULT_OVER_MACHINE_DB).T
    return _mix_windows(machines, bearings, rng.uniform(min_db, max_db))


def simulate_signal(kind: str, rig: Rig, front_end: FrontEnd, length: int, rng: np.random.Generator) -> np.ndarray:
    """Return the front end's output, longer than `length`, for the rig's `MACHINE` or a bearing of class `kind`."""
    sample_count = round(_WINDOWS_PER_SIGNAL * length) * front_end.decimation
    shaft = Shaft.draw(rig.bearing, rpm=rig.rpm, sample_count=sample_count, sample_rate_hz=rig.sample_rate_hz, rng=rng)
    if kind == MACHINE:
        return apply_front_end(front_end, simulate_machine(_add_disturbances(rig, shaft, rng), shaft, rng))
    part = Part(
        kind,
        fault_db=rng.uniform(0, 25),
        size_error_um=rng.choice([-1, 1]) * rng.uniform(1.5, 4),
        loaded_share=rng.uniform(0.3, 0.6) if rng.random() < _NARROW_ZONE_FRACTION else None,
    )
    return apply_front_end(front_end, simulate_bearing(rig, part, shaft, rng))


def _add_disturbances(rig: Rig, shaft: Shaft, rng: np.random.Generator) -> Rig:
    """Return `rig` with more knocks and stronger tones than a test rig should have, and sometimes a rub or buzz."""
    rub_g, buzz_g = rig.floor_g * draw_log_uniform(rng, 0.2, 2, 2) * (rng.random(2) < (_RUB_FRACTION, _BUZZ_FRACTION))
    return replace(
        rig,
        knocks_per_s=0.3 / shaft.time_s[-1],
        tone_g=rig.tone_g * draw_log_uniform(rng, 0.2, 6, 1),
        rub_g=rub_g,
        rubs_per_turn=int(rng.choice([1, 1, 2])),
        buzz_g=buzz_g,
    )
