"""The operations from which a model's graph is built. Each file format implements them."""

from abc import ABC, abstractmethod
from collections import Counter
from typing import Literal

import numpy as np

type Tensor = str  # the name of the node that produces it
type Operand = Tensor | np.ndarray | float
type Bias = np.ndarray | None
# Op names as in TensorFlow 1.4.
type Function = Literal["Add", "Sub", "Mul", "Div", "Minimum", "Sqrt", "Log", "Relu", "Softmax", "MatMul"]
type Comparison = Literal["Equal", "LessEqual"]
type Reduction = Literal["Sum", "Mean", "Max", "Min"]


class Ops(ABC):
    """A graph builder. Tensors are float32, and shapes omit their leading batch axis.

    Signals are `[time]`, and feature maps `[1, time, channels]`.
    """

    # Current runtimes fuse the bias and ReLU into a convolution. TensorFlow 1.4 makes a separate pass for each.
    fuses_activation: bool

    def __init__(self, batch_size: int | None) -> None:
        self.batch_size = batch_size
        self._node_counts: Counter[str] = Counter()

    def generate_name(self, op: str) -> Tensor:
        self._node_counts[op] += 1
        return f"{op}_{self._node_counts[op]}"

    def to_tensor(self, operand: Operand) -> Tensor:
        return operand if isinstance(operand, str) else self.add_constant(np.asarray(operand, np.float32))

    def concatenate(self, tensors: list[Tensor], axis: int = 1) -> Tensor:
        return tensors[0] if len(tensors) == 1 else self._add_concat(tensors, axis)

    @abstractmethod
    def add_input(self, name: str, sample_count: int) -> Tensor: ...

    @abstractmethod
    def add_output(self, name: str, tensor: Tensor, *shape: int) -> None: ...

    @abstractmethod
    def add_constant(self, values: np.ndarray) -> Tensor: ...

    @abstractmethod
    def apply(self, function: Function, *operands: Operand) -> Tensor: ...

    @abstractmethod
    def square_difference(self, first: Operand, second: Operand) -> Tensor: ...

    @abstractmethod
    def add_all(self, tensors: list[Tensor]) -> Tensor: ...

    @abstractmethod
    def compare(self, comparison: Comparison, first: Operand, second: Operand) -> Tensor:
        """Return 1 where `comparison` is true, and 0 elsewhere, including for a NaN."""

    @abstractmethod
    def reduce(self, reduction: Reduction, tensor: Tensor, axis: int = 1, *, keep_axis: bool = True) -> Tensor: ...

    @abstractmethod
    def reshape(self, tensor: Tensor, *shape: int, rows_per_window: int = 1) -> Tensor: ...

    @abstractmethod
    def slice(self, signal: Tensor, start: int, length: int) -> Tensor: ...

    @abstractmethod
    def pad(self, signal: Tensor, before: int, after: int) -> Tensor: ...

    @abstractmethod
    def _add_concat(self, tensors: list[Tensor], axis: int) -> Tensor: ...

    @abstractmethod
    def convolve(
        self, features: Tensor, kernel: np.ndarray, bias: Bias, *, stride: int = 1, same: bool = False
    ) -> Tensor:
        """Convolve with `kernel[width, channels, filters]`. `same` selects TensorFlow's SAME padding, else VALID."""

    @abstractmethod
    def add_bias(self, features: Tensor, bias: np.ndarray) -> Tensor: ...

    @abstractmethod
    def max_pool(self, features: Tensor) -> Tensor: ...

    @abstractmethod
    def serialize(self) -> bytes: ...
