"""Pretraining of the shipped starting weights on simulated signals: `python -m mskacnn.training.pretraining`.

The network sees bearings of all geometries and speeds, and must classify the fault and the impact count per window.
That teaches it to detect periodic impacts through any resonance, which is the bulk of any later training.
"""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from mskacnn.bearings import IMPACT_FAULTS, NORMAL, Bearing
from mskacnn.progress import track_progress
from mskacnn.simulation import Rig
from mskacnn.simulation.rig import draw_log_uniform
from mskacnn.training.architecture import PAPER_WINDOW_SAMPLES, write_starting_weights
from mskacnn.training.batches import Batch
from mskacnn.training.front_end import BAND_FRACTION, REVOLUTIONS_PER_WINDOW, design_front_end, standardize_windows
from mskacnn.training.options import RECIPES, Augmentation
from mskacnn.training.windows import MACHINE, Augmenter, SignalPool, mix_with_machines, simulate_signal

_DECIMATIONS = (1, 1, 1, 2, 2, 3, 4, 7)  # repeated in proportion to their frequency in a batch
_IMPACTS_PER_WINDOW = np.geomspace(8, 200, 48)  # the edges of the classes, 7% apart
_CLASSES = (NORMAL, *(f"{fault} {step}" for fault in IMPACT_FAULTS for step in range(len(_IMPACTS_PER_WINDOW) + 1)))
_VALIDATION_BATCHES = 30


class _RandomBearingSampler:
    """A sampler of windows of random bearings. The envelope channel is zero for a front end without one."""

    def __init__(self, signals_per_kind: int, rng: np.random.Generator) -> None:
        signals, labels = defaultdict(list), defaultdict(list)
        with track_progress("Simulating bearings", len(_DECIMATIONS) * signals_per_kind) as advance:
            for decimation in _DECIMATIONS:
                front_end = design_front_end(decimation=decimation, band_fraction=BAND_FRACTION)
                for _ in range(signals_per_kind):
                    for kind in (MACHINE, NORMAL, *IMPACT_FAULTS):
                        rig, revolutions = _draw_rig(decimation, rng)
                        signal = simulate_signal(kind, rig, front_end, PAPER_WINDOW_SAMPLES, rng)
                        signals[decimation, kind == MACHINE].append(signal)
                        if kind != MACHINE:
                            labels[decimation].append(_get_class_index(kind, rig.bearing, revolutions))
                    advance(1)
        self._machines = {decimation: SignalPool(signals[decimation, True]) for decimation in labels}
        self._bearings = {key: [SignalPool([signal]) for signal in signals[key, False]] for key in labels}
        self._labels = {decimation: np.array(labels[decimation], np.int32) for decimation in labels}
        self._augmenter = Augmenter(Augmentation(), front_end, PAPER_WINDOW_SAMPLES, rng)

    def draw(self, count: int, rng: np.random.Generator) -> Batch:
        size, length = count // len(_DECIMATIONS), PAPER_WINDOW_SAMPLES
        windows = np.zeros((len(_DECIMATIONS), size, 2, length), np.float32)
        labels = np.zeros((len(_DECIMATIONS), size), np.int32)
        for index, decimation in enumerate(_DECIMATIONS):
            indices = rng.integers(len(self._labels[decimation]), size=size)
            labels[index] = self._labels[decimation][indices]
            bearings = np.concatenate([self._bearings[decimation][row].draw(1, length, rng) for row in indices])
            machines = self._machines[decimation].draw(size, length, rng)
            mixed = mix_with_machines(machines, bearings, labels[index] == 0, rng)
            windows[index, :, : mixed.shape[1]] = mixed
        batch = self._augmenter.perturb_spectra(windows.reshape(-1, 2, length), np.zeros(labels.size, bool), rng)
        return standardize_windows(batch), labels.ravel()


def _draw_rig(decimation: int, rng: np.random.Generator) -> tuple[Rig, float]:
    """Return a random rig whose model would use `decimation`, and its shaft revolutions per window."""
    balls = round(draw_log_uniform(rng, 6.5, 20, 1)[0])
    pitch_mm = rng.uniform(20, 80)
    bearing = Bearing(balls, pitch_mm * rng.uniform(0.45, 0.7) * np.pi / balls, pitch_mm)
    max_revolutions = 24 if decimation == 1 else 1.1 * REVOLUTIONS_PER_WINDOW * decimation / (decimation - 1)
    min_revolutions = (0.6 if decimation == 1 else 0.9) * REVOLUTIONS_PER_WINDOW
    revolutions = draw_log_uniform(rng, min_revolutions, max_revolutions, 1)[0]
    rpm = draw_log_uniform(rng, 500, 4000, 1)[0]
    rate_hz = PAPER_WINDOW_SAMPLES * decimation / revolutions * rpm / 60
    return Rig.draw(bearing, rpm=rpm, sample_rate_hz=rate_hz, seed=int(rng.integers(2**31, 2**62))), revolutions


def _get_class_index(kind: str, bearing: Bearing, revolutions: float) -> int:
    if kind == NORMAL:
        return 0
    return _CLASSES.index(f"{kind} {np.searchsorted(_IMPACTS_PER_WINDOW, bearing.fault_orders[kind] * revolutions)}")


def pretrain_network(
    signals_per_kind: int = 1000, epochs: int = 60, steps_per_epoch: int = 1000
) -> dict[str, np.ndarray]:
    """Return pretrained weights. `signals_per_kind` is per decimation. The defaults take 20 core-minutes and 3 GB."""
    from mskacnn.training.keras_layers import keras
    from mskacnn.training.loop import compile_steps, fit_network
    from mskacnn.training.networks import build_network, read_weights

    recipe = replace(
        RECIPES["robust"], learning_rate=4e-3, max_epochs=epochs, steps_per_epoch=steps_per_epoch, patience_epochs=None
    )
    rng = np.random.default_rng(0)
    source = _RandomBearingSampler(signals_per_kind, rng)
    held_out = _RandomBearingSampler(-(-signals_per_kind // 16), rng)
    validation = [held_out.draw(recipe.batch_windows, rng) for _ in range(_VALIDATION_BATCHES)]
    keras.utils.set_random_seed(0)
    network = build_network("mskacnn", length=PAPER_WINDOW_SAMPLES, channels=2, classes=len(_CLASSES))
    for epoch in fit_network(compile_steps(network, recipe), source, validation, rng):
        print(epoch)
    return read_weights(network)


if __name__ == "__main__":
    write_starting_weights(pretrain_network())
