"""Signals that no model may pass, made from a good and a faulty recording of its rig."""

import numpy as np


def corrupt_within_window(good, rate_hz):
    """Return signals whose defect shows within a single window, so that the frozen graph must catch it too."""
    rng, time_s = np.random.default_rng(0), np.arange(len(good)) / rate_hz
    offset_s = np.abs(time_s - time_s[-1] / 2)
    sensor_noise = rng.normal(0, good.std() / 100, len(good))
    signals = {
        "a stuck buffer": np.resize(good[:1000], len(good)),
        "a tenth of the level": 0.1 * good,
        "9.81 times the level": 9.81 * good,
        "a dropout to zero": np.where(offset_s < 0.005, 0, good),
        "a dropout to sensor noise": np.where(offset_s < 0.06, sensor_noise, good),
    }
    for gain in (0.3, 1, 3):
        signals[f"hum at {gain}"] = gain * good.std() * np.sqrt(2) * np.sin(2 * np.pi * 50.02 * time_s) + sensor_noise
        signals[f"white noise at {gain}"] = rng.normal(0, gain * good.std(), len(good))
    return {name: samples.astype(np.float32) for name, samples in signals.items()}


def corrupt_across_windows(good, faulty, rate_hz):
    length = min(len(good), len(faulty))
    good, faulty, position = good[:length], faulty[:length], np.arange(length) / length
    masks = {
        "at the start": position < 0.2,
        "in the middle": np.abs(position - 0.5) < 0.1,
        "at the end": position >= 0.8,
        "in 4 pieces": position * 4 % 1 < 0.2,
        "in 10 pieces": position * 10 % 1 < 0.2,
    }
    signals = {f"a fault {location}": np.where(mask, faulty, good) for location, mask in masks.items()}
    return signals | {"a long stuck buffer": np.resize(good[: round(rate_hz)], length)}
