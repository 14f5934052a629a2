"""An ONNX writer, with an operator set old enough for the toolkits of LabVIEW users."""

from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from mskacnn.export.ops import Bias, Comparison, Function, Operand, Ops, Reduction, Tensor
from mskacnn.frozen.layers import POOL_WIDTH

_OPSET = 13
_IR_VERSION = 7
_ONNX_NAMES = {"Minimum": "Min", "LessEqual": "LessOrEqual"}  # the others are as in TensorFlow


class OnnxOps(Ops):
    fuses_activation = True

    def __init__(self, batch_size: int | None) -> None:
        super().__init__(batch_size)
        self._graph = helper.make_graph([], "mskacnn", [], [])

    def _add_node(self, op: str, *inputs: Tensor, name: str | None = None, **attributes: Any) -> Tensor:
        name = name or self.generate_name(op)
        self._graph.node.append(helper.make_node(op, inputs, [name], name, **attributes))
        return name

    def _add_integers(self, *values: int) -> Tensor:
        return self.add_constant(np.array(values, np.int64))

    def _make_value_info(self, name: str, *shape: int) -> Any:
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, [self.batch_size or "batch", *shape])

    def _add_channels_first_node(self, op: str, features: Tensor, *inputs: Tensor, **attributes: Any) -> Tensor:
        # Runtimes cancel the transposes between one layer and the next.
        result = self._add_node(op, self._add_node("Transpose", features, perm=[0, 3, 1, 2]), *inputs, **attributes)
        return self._add_node("Transpose", result, perm=[0, 2, 3, 1])

    def add_input(self, name: str, sample_count: int) -> Tensor:
        self._graph.input.append(self._make_value_info(name, sample_count))
        return name

    def add_output(self, name: str, tensor: Tensor, *shape: int) -> None:
        self._graph.output.append(self._make_value_info(self._add_node("Identity", tensor, name=name), *shape))

    def add_constant(self, values: np.ndarray) -> Tensor:
        name = self.generate_name("Constant")
        self._graph.initializer.append(numpy_helper.from_array(values, name))
        return name

    def apply(self, function: Function, *operands: Operand) -> Tensor:
        return self._add_node(_ONNX_NAMES.get(function, function), *map(self.to_tensor, operands))

    def square_difference(self, first: Operand, second: Operand) -> Tensor:
        difference = self.apply("Sub", first, second)
        return self.apply("Mul", difference, difference)

    def add_all(self, tensors: list[Tensor]) -> Tensor:
        return self._add_node("Sum", *tensors)

    def compare(self, comparison: Comparison, first: Operand, second: Operand) -> Tensor:
        booleans = self._add_node(_ONNX_NAMES.get(comparison, comparison), *map(self.to_tensor, (first, second)))
        return self._add_node("Cast", booleans, to=TensorProto.FLOAT)

    def reduce(self, reduction: Reduction, tensor: Tensor, axis: int = 1, *, keep_axis: bool = True) -> Tensor:
        if reduction == "Sum":
            return self._add_node("ReduceSum", tensor, self._add_integers(axis), keepdims=int(keep_axis))
        return self._add_node(f"Reduce{reduction}", tensor, axes=[axis], keepdims=int(keep_axis))

    def reshape(self, tensor: Tensor, *shape: int, rows_per_window: int = 1) -> Tensor:
        rows = -1 if self.batch_size is None else self.batch_size * rows_per_window
        return self._add_node("Reshape", tensor, self._add_integers(rows, *shape))

    def slice(self, signal: Tensor, start: int, length: int) -> Tensor:
        return self._add_node("Slice", signal, *map(self._add_integers, (start, start + length, 1)))

    def pad(self, signal: Tensor, before: int, after: int) -> Tensor:
        return self._add_node("Pad", signal, self._add_integers(0, before, 0, after))

    def _add_concat(self, tensors: list[Tensor], axis: int) -> Tensor:
        return self._add_node("Concat", *tensors, axis=axis)

    def convolve(
        self, features: Tensor, kernel: np.ndarray, bias: Bias, *, stride: int = 1, same: bool = False
    ) -> Tensor:
        inputs = [self.to_tensor(values) for values in (kernel.T[:, :, None], bias) if values is not None]
        padding = "SAME_UPPER" if same else "VALID"
        return self._add_channels_first_node(
            "Conv", features, *inputs, kernel_shape=[1, len(kernel)], strides=[1, stride], auto_pad=padding
        )

    def add_bias(self, features: Tensor, bias: np.ndarray) -> Tensor:
        return self.apply("Add", features, bias)

    def max_pool(self, features: Tensor) -> Tensor:
        return self._add_channels_first_node("MaxPool", features, kernel_shape=[1, POOL_WIDTH], strides=[1, POOL_WIDTH])

    def serialize(self) -> bytes:
        opsets = [helper.make_opsetid("", _OPSET)]
        model = helper.make_model(self._graph, producer_name="mskacnn", ir_version=_IR_VERSION, opset_imports=opsets)
        return model.SerializeToString(deterministic=True)
