"""A small hand-built model that needs no training: it calls a window faulty when it holds sharp peaks."""

from dataclasses import replace
from functools import cache

import msgspec
import numpy as np
from scipy.signal import lfilter

from mskacnn import frozen
from mskacnn.bearings import Bearing
from mskacnn.decision.window_limits import WindowMeasures, fit_window_reference
from mskacnn.engine import Model
from mskacnn.frozen.migration import convert_values
from mskacnn.frozen.references import ValueReference
from mskacnn.recordings import Recording, write_tdms

RATE_HZ = 12_000.0
WINDOW_SAMPLES = 4096


def make_good_signal(seconds, seed=0):
    noise = np.random.default_rng(seed).standard_normal(round(seconds * RATE_HZ))
    return (0.03 * lfilter([1], [1, -0.9], noise)).astype(np.float32)


def make_faulty_signal(seconds, seed=0):
    samples = make_good_signal(seconds, seed)
    samples[::112] += np.random.default_rng(seed).uniform(1.0, 1.5, len(samples[::112])).astype(np.float32)
    return samples


def make_tachometer_pulses(seconds, rpm=1790):
    """Return a tachometer signal with one 5 V pulse per revolution."""
    return 5 * np.float32(np.arange(round(seconds * RATE_HZ)) / RATE_HZ * rpm / 60 % 1 < 0.2)


def _make_batch_norm(layer, beta):
    values = {"gamma": 1.0, "beta": beta, "moving_mean": 0.0, "moving_variance": 1.0}
    return {f"{layer}_norm/{name}": np.full(16, value, np.float32) for name, value in values.items()}


@cache
def build_toy_trained_model(simulated=False):
    """Build a model that passes good signals of 1.6 s or more, in g, and fails faulty ones as outer_race."""
    weights = {
        "conv0/kernel0": np.eye(16, dtype=np.float32).reshape(16, 1, 16),
        **_make_batch_norm("conv0", -4.0),
        "dense0/kernel": np.tile(np.float32([0, 0.2]), (WINDOW_SAMPLES // 32 * 16, 1)),
        "dense0/bias": np.float32([3, 0]),
    }
    metadata = frozen.ModelMetadata(
        architecture="mskacnn",
        classes=("normal", "outer_race"),
        good_class="normal",
        sample_rate_hz=RATE_HZ,
        window_samples=WINDOW_SAMPLES,
        unit="g",
        band_hz=5400.0,
        bearing=Bearing.named("6205"),
        rpm_range=(1750.0, 1800.0),
    )
    trained = frozen.TrainedModel(metadata, frozen.FrontEnd(), weights)
    model = Model.from_trained(trained)
    parts = [WindowMeasures.from_samples(model, make_good_signal(2, seed), duration_s=2.0) for seed in range(100, 105)]
    reference = fit_window_reference(parts, metadata, part_count=len(parts), simulated=simulated)
    values = msgspec.convert(convert_values(None, msgspec.to_builtins(reference)), ValueReference)  # as in format 1
    return replace(trained, metadata=msgspec.structs.replace(metadata, reference=reference, value_reference=values))


def build_toy_model(simulated=False):
    return Model.from_trained(build_toy_trained_model(simulated))


def write_toy_model(path, simulated=False, **metadata_changes):
    trained = build_toy_trained_model(simulated)
    frozen.write_model_directory(
        replace(trained, metadata=msgspec.structs.replace(trained.metadata, **metadata_changes)), path, {}, None
    )
    return path


def write_part(path, channels, rate_hz=RATE_HZ, properties=None, **metadata):
    """Write a TDMS file. Each channel is its samples, or (samples, metadata). `cw/DE` goes into the group `cw`."""
    recordings = []
    for name, content in channels.items():
        samples, channel_metadata = content if isinstance(content, tuple) else (content, {})
        fields = {"unit": "g", "group": name.rpartition("/")[0]} | metadata | channel_metadata
        recordings.append(Recording.from_samples(samples, rate_hz, channel=name, **fields))
    write_tdms(path, recordings, properties=properties)
    return path
