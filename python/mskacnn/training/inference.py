"""Inference with a trained, unfolded network in Keras, and re-estimation of its batch-norm statistics."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from mskacnn.engine import Model
from mskacnn.frozen import TrainedModel
from mskacnn.frozen.trained import FOLDABLE_ARCHITECTURES
from mskacnn.training.front_end import apply_front_end, standardize_windows

_BATCH_WINDOWS = 256


def _load_network(trained: TrainedModel) -> Any:
    from mskacnn.training.networks import build_model_network, write_weights

    network = build_model_network(trained.metadata, trained.front_end)
    write_weights(network, trained.weights)
    return network


def _prepare_batches(trained: TrainedModel, windows: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the network inputs for raw `windows`, in batches that bound the memory use."""
    for start in range(0, len(windows), _BATCH_WINDOWS):
        yield standardize_windows(apply_front_end(trained.front_end, windows[start : start + _BATCH_WINDOWS]))


def _build_keras_predictor(trained: TrainedModel) -> Callable[[np.ndarray], np.ndarray]:
    from scipy.special import softmax

    network = _load_network(trained)
    return lambda windows: softmax(np.vstack([network(batch) for batch in _prepare_batches(trained, windows)]), axis=1)


def predict_with_keras(trained: TrainedModel, windows: np.ndarray) -> np.ndarray:
    """Return the probabilities `[n, classes]` of raw `windows`, computed by Keras."""
    return _build_keras_predictor(trained)(np.asarray(windows))


def build_predictor(trained: TrainedModel) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function from raw windows to probabilities: the engine if the network can be folded, else Keras."""
    if trained.metadata.architecture in FOLDABLE_ARCHITECTURES:
        return Model.from_trained(trained).predict
    return _build_keras_predictor(trained)


def compute_layer_outputs(trained: TrainedModel, windows: np.ndarray) -> dict[str, np.ndarray]:
    """Return the activations `[n, features]` for raw `windows` by layer, from the input to the last hidden layer."""
    from mskacnn.training.keras_layers import keras

    network = _load_network(trained)
    stages = {layer.name: layer.output for layer in network.layers if layer.name.startswith("features")}
    inputs = standardize_windows(apply_front_end(trained.front_end, windows))
    outputs = {"input": inputs, **keras.Model(network.input, stages)(inputs)}
    return {name: np.reshape(outputs[name], (len(windows), -1)) for name in ("input", *stages)}


def adapt_batch_norm(trained: TrainedModel, windows: np.ndarray) -> TrainedModel:
    """Return `trained` with the batch-norm statistics of raw `windows` (AdaBN), which must mix the classes."""
    from mskacnn.training.keras_layers import keras
    from mskacnn.training.networks import read_weights

    network = _load_network(trained)
    for layer in network.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = 0.0  # undocumented: Keras reads this attribute at each call
    network(np.concatenate(list(_prepare_batches(trained, windows))), training=True)
    return replace(trained, weights=read_weights(network))
