"""The Keras networks, from z-scored `[n, time, channels]` to logits. Only those in `SHAPES` can be frozen."""

import math
from typing import Any

import numpy as np

from mskacnn.frozen import FrontEnd, ModelMetadata
from mskacnn.frozen.trained import BATCH_NORM_EPSILON, FIRST_STRIDE
from mskacnn.training.architecture import SHAPES, NetworkShape
from mskacnn.training.keras_layers import BranchedConvolution, RectifiedPool, keras, tf

_LSTM_FRAMES = 32


def build_network(architecture: str, *, length: int, channels: int, classes: int, input_dropout: float = 0.0) -> Any:
    """Return a Keras model with random weights. The layers named `features*` are those that t-SNE plots show."""
    inputs = keras.Input((length, channels))
    signal = keras.layers.Dropout(input_dropout)(inputs) if input_dropout else inputs
    if architecture in SHAPES:
        features = _build_cnn(SHAPES[architecture], signal)
    else:
        features = {"dnn": _build_dnn, "lstm": _build_lstm, "image-cnn": _build_image_cnn}[architecture](signal)
    return keras.Model(inputs, keras.layers.Dense(classes, name="dense1")(features))


def build_model_network(metadata: ModelMetadata, front_end: FrontEnd, input_dropout: float = 0.0) -> Any:
    """Call `build_network` with the sizes that `metadata` and `front_end` imply."""
    length, channels = metadata.window_samples // front_end.decimation, front_end.channels
    return build_network(
        metadata.architecture,
        length=length,
        channels=channels,
        classes=len(metadata.classes),
        input_dropout=input_dropout,
    )


def read_weights(network: Any) -> dict[str, np.ndarray]:
    """Return copies of the network's weights, keyed by `layer/variable`."""
    return {name: variable.numpy() for name, variable in _get_variables(network).items()}


def write_weights(network: Any, weights: dict[str, np.ndarray]) -> None:
    for name, variable in _get_variables(network).items():
        variable.assign(weights[name])


def _get_variables(network: Any) -> dict[str, Any]:
    return {f"{layer.name}/{variable.name}": variable for layer in network.layers for variable in layer.weights}


def _build_batch_norm(layer_name: str) -> Any:
    return keras.layers.BatchNormalization(momentum=0.95, epsilon=BATCH_NORM_EPSILON, name=f"{layer_name}_norm")


def _build_cnn(shape: NetworkShape, signal: Any) -> Any:
    """Return the last hidden layer of MSKACNN or WDCNN, according to `shape`."""
    stages = [(shape.first_widths, shape.first_filters, FIRST_STRIDE), *(((3,), n, 1) for n in shape.later_filters)]
    for index, (widths, filters, stride) in enumerate(stages):
        signal = BranchedConvolution(widths, filters, stride, name=f"conv{index}")(signal)
        signal = RectifiedPool(name=f"features{index}")(_build_batch_norm(f"conv{index}")(signal))
    features = keras.layers.Dense(shape.dense_units, name="dense0")(keras.layers.Flatten()(signal))
    return keras.layers.ReLU(name="features")(_build_batch_norm("dense0")(features) if shape.dense_norm else features)


def _build_hidden_layer(features: Any, *, index: int, units: int) -> Any:
    features = keras.layers.Dense(units, name=f"hidden{index}")(features)
    return keras.layers.ReLU(name=f"features{index}")(_build_batch_norm(f"hidden{index}")(features))


def _build_dnn(signal: Any) -> Any:
    """Return the last hidden layer of the fully connected baseline."""
    features = keras.layers.Flatten()(signal)
    for index, units in enumerate((256, 128, 64)):
        features = _build_hidden_layer(features, index=index, units=units)
    return features


def _build_lstm(signal: Any) -> Any:
    """Run an LSTM over `_LSTM_FRAMES` frames, since gradients vanish over thousands of single samples."""
    cropped = keras.layers.Cropping1D((0, signal.shape[1] % _LSTM_FRAMES))(signal)
    frames = keras.layers.Reshape((_LSTM_FRAMES, -1))(cropped)
    states = keras.layers.LSTM(64, return_sequences=True, name="lstm")(frames)
    features = keras.layers.GlobalAveragePooling1D(name="features0")(states)
    return _build_hidden_layer(_build_batch_norm("lstm")(features), index=1, units=64)


class _VibrationImage(keras.layers.Layer):
    """A layer that scales each window to [-1, 1], and reshapes it row by row into a square."""

    def call(self, inputs: Any) -> Any:
        _, length, channels = inputs.shape
        minimum, maximum = tf.reduce_min(inputs, 1, keepdims=True), tf.reduce_max(inputs, 1, keepdims=True)
        scaled = tf.math.divide_no_nan(2 * inputs - minimum - maximum, maximum - minimum)
        return tf.reshape(scaled, [-1, math.isqrt(length), math.isqrt(length), channels])


class _SquarePool(keras.layers.Layer):
    """ReLU and a 2 x 2 max-pool, implemented by a reshape for its cheap gradient."""

    def call(self, inputs: Any) -> Any:
        _, side, _, channels = inputs.shape
        half = side // 2
        squares = tf.reshape(inputs[:, : 2 * half, : 2 * half], [-1, half, 2, half, 2, channels])
        return tf.nn.relu(tf.reduce_max(squares, axis=(2, 4)))


def _build_image_cnn(signal: Any) -> Any:
    """Return the last hidden layer of the vibration-image paper's 2-D CNN."""
    image = _VibrationImage()(signal)
    for index, (filters, width) in enumerate(((16, 5), (32, 3))):
        image = _SquarePool(name=f"features{index}")(keras.layers.Conv2D(filters, width, name=f"conv{index}")(image))
    return keras.layers.Dense(64, activation="relu", name="features")(keras.layers.Flatten()(image))
