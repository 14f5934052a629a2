"""A GraphDef writer that emits only the ops and attributes that TensorFlow 1.4.1 supports."""

from typing import Any

import numpy as np

from mskacnn.engine.tensorflow_engine import import_tensorflow
from mskacnn.export.ops import Bias, Comparison, Function, Operand, Ops, Reduction, Tensor
from mskacnn.frozen.layers import POOL_WIDTH

_GRAPH_VERSION_OF_TENSORFLOW_1_4 = 24


class GraphDefOps(Ops):
    fuses_activation = False

    def __init__(self, batch_size: int | None) -> None:
        super().__init__(batch_size)
        self._tf = import_tensorflow("Freezing a model").compat.v1
        self._graph = self._tf.GraphDef(versions={"producer": _GRAPH_VERSION_OF_TENSORFLOW_1_4})
        self._float = {"type": self._tf.float32.as_datatype_enum}
        self._int = {"type": self._tf.int32.as_datatype_enum}

    def _add_node(self, op: str, *inputs: Tensor, name: str | None = None, **attributes: dict[str, Any]) -> Tensor:
        return self._graph.node.add(name=name or self.generate_name(op), op=op, input=inputs, attr=attributes).name

    def _add_float_node(self, op: str, *inputs: Tensor, **attributes: Any) -> Tensor:
        return self._add_node(op, *inputs, T=self._float, **attributes)

    def _add_integers(self, values: Any) -> Tensor:
        return self.add_constant(np.array(values, np.int32))

    def add_input(self, name: str, sample_count: int) -> Tensor:
        shape = self._tf.TensorShape([self.batch_size, sample_count]).as_proto()
        return self._add_node("Placeholder", name=name, dtype=self._float, shape={"shape": shape})

    def add_output(self, name: str, tensor: Tensor, *shape: int) -> None:
        self._add_float_node("Identity", tensor, name=name)

    def add_constant(self, values: np.ndarray) -> Tensor:
        proto = self._tf.make_tensor_proto(values)
        return self._add_node("Const", dtype={"type": proto.dtype}, value={"tensor": proto})

    def apply(self, function: Function, *operands: Operand) -> Tensor:
        return self._add_float_node(function, *map(self.to_tensor, operands))

    def square_difference(self, first: Operand, second: Operand) -> Tensor:
        return self._add_float_node("SquaredDifference", self.to_tensor(first), self.to_tensor(second))

    def add_all(self, tensors: list[Tensor]) -> Tensor:
        return self._add_float_node("AddN", *tensors, N={"i": len(tensors)})

    def compare(self, comparison: Comparison, first: Operand, second: Operand) -> Tensor:
        booleans = self._add_float_node(comparison, self.to_tensor(first), self.to_tensor(second))
        return self._add_node("Cast", booleans, SrcT={"type": self._tf.bool.as_datatype_enum}, DstT=self._float)

    def reduce(self, reduction: Reduction, tensor: Tensor, axis: int = 1, *, keep_axis: bool = True) -> Tensor:
        return self._add_float_node(reduction, tensor, self._add_integers([axis]), keep_dims={"b": keep_axis})

    def reshape(self, tensor: Tensor, *shape: int, rows_per_window: int = 1) -> Tensor:
        rows = -1 if self.batch_size is None else self.batch_size * rows_per_window
        return self._add_float_node("Reshape", tensor, self._add_integers([rows, *shape]))

    def slice(self, signal: Tensor, start: int, length: int) -> Tensor:
        bounds = self._add_integers([0, start]), self._add_integers([-1, length])
        return self._add_float_node("Slice", signal, *bounds, Index=self._int)

    def pad(self, signal: Tensor, before: int, after: int) -> Tensor:
        return self._add_float_node("Pad", signal, self._add_integers([[0, 0], [before, after]]))

    def _add_concat(self, tensors: list[Tensor], axis: int) -> Tensor:
        return self._add_float_node("ConcatV2", *tensors, self._add_integers(axis), N={"i": len(tensors)})

    def convolve(
        self, features: Tensor, kernel: np.ndarray, bias: Bias, *, stride: int = 1, same: bool = False
    ) -> Tensor:
        padding, strides = {"s": b"SAME" if same else b"VALID"}, _make_time_step(stride)
        sums = self._add_float_node("Conv2D", features, self.to_tensor(kernel[None]), strides=strides, padding=padding)
        return sums if bias is None else self.add_bias(sums, bias)

    def add_bias(self, features: Tensor, bias: np.ndarray) -> Tensor:
        return self._add_float_node("BiasAdd", features, self.to_tensor(bias)) if bias.any() else features

    def max_pool(self, features: Tensor) -> Tensor:
        width = _make_time_step(POOL_WIDTH)
        return self._add_float_node("MaxPool", features, ksize=width, strides=width, padding={"s": b"VALID"})

    def serialize(self) -> bytes:
        return self._graph.SerializeToString(deterministic=True)


def _make_time_step(step: int) -> dict[str, Any]:
    """Return a `strides` or `ksize` attribute of `step` along the time axis."""
    return {"list": {"i": [1, 1, step, 1]}}
