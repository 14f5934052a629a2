"""The graph forms in which a model's network is exported to other runtimes. None includes the signal checks."""

import numpy as np

from mskacnn.engine import Model
from mskacnn.export.graphdef import GraphDefOps
from mskacnn.export.model_graph import NetworkGraph
from mskacnn.export.onnx_graph import OnnxOps
from mskacnn.export.ops import Ops, Tensor
from mskacnn.frozen.layers import Convolution


class Plain(NetworkGraph):
    """Each branch and each filter is a strided convolution of its own."""

    def apply_fir(self, taps: np.ndarray, step: int, outputs: int) -> Tensor:
        ops, samples = self.ops, self.network.window_samples
        padded = ops.reshape(ops.pad(self.centred, len(taps) // 2, len(taps) // 2), 1, samples + len(taps) - 1, 1)
        length = -(-samples // step)
        return self.truncate(
            ops.reshape(ops.convolve(padded, taps[:, None, None], None, stride=step), length), length, outputs
        )

    def convolve_branches(self, values: Tensor, length: int, layer: Convolution) -> list[Tensor]:
        if layer is self.network.convolutions[0]:
            values = self.ops.reshape(values, 1, length, self.network.front_end.channels)
        biases = np.split(layer.bias, np.cumsum([kernel.shape[2] for kernel in layer.kernels])[:-1])
        branches = [
            self.ops.convolve(values, kernel, bias, stride=layer.stride, same=True)
            for kernel, bias in zip(layer.kernels, biases, strict=True)
        ]
        return [self.ops.concatenate(branches, axis=3)]


class Polyphase(NetworkGraph):
    """All branches as one convolution, where `model.pb` has two."""

    def convolve_branches(self, values: Tensor, length: int, layer: Convolution) -> list[Tensor]:
        if layer.stride > 1:
            return [self.convolve_merged(values, length, layer, 1)]
        return super().convolve_branches(values, length, layer)


def list_forms(model: Model) -> dict[str, type[NetworkGraph]]:
    has_branches = len(model.network.convolutions[0].kernels) > 1
    return {"plain": Plain, "polyphase": Polyphase} | ({"split polyphase": NetworkGraph} if has_branches else {})


def _serialize_graph(ops: Ops, model: Model, form: type[NetworkGraph]) -> bytes:
    ops.add_output("probabilities", form(ops, model.network, "vibration").probabilities, len(model.classes))
    return ops.serialize()


def build_graphdef(model: Model, form: type[NetworkGraph], batch_size: int | None) -> bytes:
    return _serialize_graph(GraphDefOps(batch_size), model, form)


def build_onnx(model: Model, form: type[NetworkGraph], batch_size: int | None) -> bytes:
    return _serialize_graph(OnnxOps(batch_size), model, form)


def convert_to_flatbuffer(graphdef: bytes) -> bytes:
    import tensorflow.compat.v1 as tf

    with tf.Graph().as_default():
        input_tensor, output_tensor = tf.import_graph_def(
            tf.GraphDef.FromString(graphdef), None, ["vibration:0", "probabilities:0"], ""
        )
        return tf.lite.TFLiteConverter(tf.GraphDef.FromString(graphdef), [input_tensor], [output_tensor]).convert()
