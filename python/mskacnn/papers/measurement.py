"""Evaluation of a trained model for one trial, and the random-forest baseline."""

from typing import Any

import numpy as np

from mskacnn.frozen import TrainedModel
from mskacnn.papers.datasets import BEARING, Dataset, LabelledWindows
from mskacnn.papers.trials import Trial
from mskacnn.scoring.metrics import compute_confusion_matrix
from mskacnn.signals import add_white_noise, compute_envelope_spectrum
from mskacnn.training import adapt_batch_norm, build_predictor, compute_layer_outputs
from mskacnn.training.architecture import PAPER_WINDOW_SAMPLES
from mskacnn.training.examples import sort_classes
from mskacnn.training.front_end import BAND_FRACTION, apply_front_end, design_front_end, standardize_windows

type TrialResult = dict[str, Any]

_HARMONICS = (1, 2, 3)
_SPECTRUM_BANDS = 16
_SLIP_FRACTION = 0.015
_FLOOR_TOP_HZ = 600
_WINDOWS_PER_CLASS_AND_TREE = 2
_PERPLEXITY = 30


class Forest:
    """A random forest on envelope-spectrum and statistical features.

    Unlike the networks, it is given the bearing's geometry and speed. Like them, it is not given the level.
    """

    window_samples = PAPER_WINDOW_SAMPLES

    def __init__(self, dataset: Dataset, *, trees: int, seed: int) -> None:
        from sklearn.ensemble import RandomForestClassifier

        self.classes = sort_classes({example.label for example in dataset.examples})
        self.sample_rate_hz = dataset.examples[0].sample_rate_hz
        length, per_class = self.window_samples, _WINDOWS_PER_CLASS_AND_TREE * trees
        windows = dataset.sample_windows(self.classes, self.sample_rate_hz, length, per_class)
        self._classifier = RandomForestClassifier(trees, random_state=seed)
        self._classifier.fit(self._extract_features(windows), windows.labels)

    def classify(self, windows: LabelledWindows) -> np.ndarray:
        return self._classifier.predict(self._extract_features(windows))

    def _extract_features(self, windows: LabelledWindows) -> np.ndarray:
        front_end = design_front_end(decimation=1, band_fraction=BAND_FRACTION)
        signals = standardize_windows(apply_front_end(front_end, windows.samples))[..., 0]
        lines = _compute_line_heights(signals, self.sample_rate_hz, windows.rpm / 60)
        return np.column_stack([*_compute_statistics(signals), *_compute_band_powers(signals), *lines])


def _compute_statistics(signals: np.ndarray) -> list[np.ndarray]:
    """Return the skewness, kurtosis, and crest, shape, impulse and clearance factors of `signals` with RMS 1."""
    magnitude, power = np.abs(signals), signals * signals
    peak, mean_abs = magnitude.max(axis=1), magnitude.mean(axis=1)
    moments = [(power * signals).mean(axis=1), (power * power).mean(axis=1)]
    return [*moments, peak, 1 / mean_abs, peak / mean_abs, peak / np.sqrt(magnitude).mean(axis=1) ** 2]


def _compute_band_powers(signals: np.ndarray) -> list[np.ndarray]:
    from scipy import fft

    power = np.abs(fft.rfft(signals)[:, : int(BAND_FRACTION * signals.shape[1])]) ** 2
    return [band.mean(axis=1) for band in np.array_split(power, _SPECTRUM_BANDS, axis=1)]


def _compute_line_heights(signals: np.ndarray, rate_hz: float, shaft_hz: np.ndarray) -> list[np.ndarray]:
    """Return the envelope spectrum's height over its floor at each harmonic of the shaft, cage and fault rates."""
    frequency_hz, amplitude = compute_envelope_spectrum(signals, rate_hz)
    in_band = frequency_hz < _FLOOR_TOP_HZ
    frequency_hz, amplitude = frequency_hz[in_band], amplitude[:, in_band]
    height = amplitude / np.median(amplitude, axis=1, keepdims=True)
    lines = []
    for order in np.outer([1, *BEARING.fault_orders.values()], _HARMONICS).ravel():
        line_hz = order * shaft_hz[:, None]
        is_near = np.abs(frequency_hz - line_hz) <= np.maximum(_SLIP_FRACTION * line_hz, frequency_hz[1])
        lines.append((height * is_near).max(axis=1))
    return lines


def evaluate_trial(model: TrainedModel | Forest, trial: Trial) -> TrialResult:
    """Return the JSON-ready result of `trial`: a confusion matrix, or t-SNE points if it requests an embedding."""
    metadata = model if isinstance(model, Forest) else model.metadata
    classes, rate_hz = metadata.classes, metadata.sample_rate_hz
    windows = trial.test.sample_windows(classes, rate_hz, metadata.window_samples, trial.windows_per_class)
    if trial.snr_db is not None:
        rng = np.random.default_rng([trial.training.seed, 4])
        windows = windows._replace(samples=add_white_noise(windows.samples, snr_db=trial.snr_db, rng=rng))
    result: TrialResult = {"classes": list(classes)}
    if isinstance(model, Forest):
        predicted = model.classify(windows)
    elif trial.embedding:
        points = _compute_embeddings(model, trial, windows.samples)
        return result | {"labels": windows.labels.tolist(), "points": points}
    else:
        predicted = _classify_windows(model, trial, windows)
        result["epochs"] = model.metadata.validation["epochs"]
    return result | {"confusion": compute_confusion_matrix(windows.labels, predicted, len(classes)).tolist()}


def _adapt_model(model: TrainedModel, trial: Trial, samples: np.ndarray) -> TrainedModel:
    return adapt_batch_norm(model, samples) if trial.adaptation else model


def _classify_windows(model: TrainedModel, trial: Trial, windows: LabelledWindows) -> np.ndarray:
    """Return the predicted class indices. One-class adaptation applies AdaBN to each true class separately."""
    batch_ids = windows.labels if trial.adaptation == "one-class" else np.zeros_like(windows.labels)
    predicted = np.empty_like(windows.labels)
    for batch_id in np.unique(batch_ids):
        samples = windows.samples[batch_ids == batch_id]
        predict = build_predictor(_adapt_model(model, trial, samples))
        predicted[batch_ids == batch_id] = predict(samples).argmax(axis=1)
    return predicted


def _compute_embeddings(model: TrainedModel, trial: Trial, samples: np.ndarray) -> list[list[list[float]]]:
    """Return t-SNE coordinates, indexed by `[layer][window][axis]`."""
    from sklearn.manifold import TSNE

    layers = list(compute_layer_outputs(_adapt_model(model, trial, samples), samples).values())
    # There are few points, and the approximate method's threads are very slow on a loaded machine.
    tsne = TSNE(perplexity=min(_PERPLEXITY, len(samples) / 4), method="exact", random_state=0)
    selected = layers if trial.embedding == "every-layer" else layers[-1:]
    return [tsne.fit_transform(features).astype(float).round(2).tolist() for features in selected]
