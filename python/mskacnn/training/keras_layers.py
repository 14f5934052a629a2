"""The import of Keras on TensorFlow, and two layers that speed up training on a CPU."""

import os
from typing import Any

from mskacnn.engine.tensorflow_engine import import_tensorflow
from mskacnn.frozen.layers import POOL_WIDTH, compute_same_padding

os.environ["KERAS_BACKEND"] = "tensorflow"
tf = import_tensorflow("Training or running a Keras network")

import keras  # noqa: E402

tf.get_logger().setLevel("ERROR")  # it misreports each new network's steps as needless retracing

__all__ = ["BranchedConvolution", "RectifiedPool", "keras", "tf"]


class BranchedConvolution(keras.layers.Layer):
    """Parallel `same` convolutions, concatenated by channel. There is no bias, since batch norm follows.

    It equals separate Conv1D branches, but runs as one polyphase convolution of stride 1.
    """

    def __init__(self, widths: tuple[int, ...], filters: int, stride: int, name: str) -> None:
        super().__init__(name=name)
        self._widths, self._filters, self._stride = widths, filters, stride

    def build(self, input_shape: tuple[int, ...]) -> None:
        self._kernels = [
            self.add_weight(name=f"kernel{branch}", shape=(width, input_shape[-1], self._filters))
            for branch, width in enumerate(self._widths)
        ]

    def call(self, inputs: Any) -> Any:
        _, length, channels = inputs.shape
        widest, stride = max(self._widths), self._stride
        before, after = compute_same_padding(length, widest, stride)
        aligned = []
        for width, kernel in zip(self._widths, self._kernels, strict=True):
            lead = before - compute_same_padding(length, width, stride)[0]
            aligned.append(tf.pad(kernel, [[lead, widest - width - lead], [0, 0], [0, 0]]))
        padded = tf.pad(inputs, [[0, 0], [before, after], [0, 0]])
        phases = tf.reshape(padded, [-1, (before + length + after) // stride, stride * channels])
        merged_kernel = tf.reshape(tf.concat(aligned, -1), [widest // stride, stride * channels, -1])
        return tf.nn.conv1d(phases, merged_kernel, 1, "VALID")


class RectifiedPool(keras.layers.Layer):
    """ReLU and max-pool. Pooling first gives the same result, and a reshape has a much cheaper gradient."""

    def call(self, inputs: Any) -> Any:
        _, length, channels = inputs.shape
        pooled = length // POOL_WIDTH
        pairs = tf.reshape(inputs[:, : pooled * POOL_WIDTH], [-1, pooled, POOL_WIDTH, channels])
        return tf.nn.relu(tf.reduce_max(pairs, axis=2))
