"""LLVM intrinsics for the kernels: pointer arithmetic, vectorizable reductions and the register-resident inner loops.

This is the engine's adapter for numba's private code-generation API (`cgutils`, the lowering context, `njit` flags).
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic

from mskacnn.engine.machine_code import LANES
from mskacnn.engine.stages import Floats
from mskacnn.engine.transforms import FOLD_SIGNS, QUARTER_FRAME

FLOATS = types.CPointer(types.float32)
COUNT = types.int64
ZERO = np.float32(0)
_VECTOR = ir.VectorType(ir.FloatType(), LANES)

kernel = njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)


def define_intrinsic(result: Any, *parameters: Any) -> Callable[[Callable], Any]:
    """Return a decorator that turns `emit(builder, ...)`, which writes LLVM IR, into a function for kernels to call."""

    def register_intrinsic(emit: Callable) -> Any:
        def lower_call(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            value = emit(builder, *arguments)
            return context.get_dummy_value() if value is None else value

        return intrinsic(wraps(emit)(lambda *argument_types: (result(*parameters), lower_call)))

    return register_intrinsic


@define_intrinsic(FLOATS, FLOATS, COUNT)
def offset_pointer(builder: Any, pointer: Any, offset: Any) -> Any:
    return builder.gep(pointer, [offset], inbounds=True)


@define_intrinsic(types.float32, types.float32, types.float32)
def add_in_any_order(builder: Any, total: Any, term: Any) -> Any:
    # Lets LLVM vectorize a sum. Fastmath on a whole kernel could undo the exact subtraction of a DC offset.
    return builder.fadd(total, term, flags=("reassoc", "nsz"))


@define_intrinsic(types.float32, types.float32, types.float32)
def fast_max(builder: Any, first: Any, second: Any) -> Any:
    """Emit a maximum that LLVM can vectorize. It is undefined for a NaN."""
    flags = ("nnan", "nsz")
    return builder.select(builder.fcmp_ordered(">", first, second, flags=flags), first, second, flags=flags)


@define_intrinsic(types.float32, types.float32)
def sqrt32(builder: Any, value: Any) -> Any:
    return builder.call(builder.module.declare_intrinsic("llvm.sqrt", [value.type]), [value])


@kernel
def compute_mean(offset: np.float32, values: Floats, count: int) -> np.float32:
    """Return the mean of `values - offset`."""
    total = ZERO
    for index in range(count):
        total = add_in_any_order(total, values[index] - offset)
    return total / np.float32(count)


@kernel
def compute_mean_square(offset: np.float32, values: Floats, count: int) -> np.float32:
    """Return the mean square of `values - offset`."""
    total = ZERO
    for index in range(count):
        deviation = values[index] - offset
        total = add_in_any_order(total, deviation * deviation)
    return total / np.float32(count)


class _VectorBuilder:
    """An emitter of LLVM instructions on vectors of `LANES` float32 values."""

    def __init__(self, builder: ir.IRBuilder) -> None:
        self._builder = builder

    def get_pointer(self, base: Any, index: int, stride: Any) -> Any:
        stride = cgutils.intp_t(stride) if isinstance(stride, int) else stride
        return self._builder.gep(base, [self._builder.mul(stride, stride.type(index))], inbounds=True)

    def load(self, pointer: Any) -> Any:
        return self._builder.load(self._builder.bitcast(pointer, _VECTOR.as_pointer()), align=4)

    def store(self, vector: Any, pointer: Any) -> None:
        self._builder.store(vector, self._builder.bitcast(pointer, _VECTOR.as_pointer()), align=4)

    def make_constant(self, value: float) -> Any:
        return _VECTOR([float(value)] * LANES)

    def broadcast(self, value: Any) -> Any:
        return self.shuffle(self._builder.insert_element(self.make_constant(0), value, cgutils.int32_t(0)), [0] * LANES)

    def shuffle(self, vector: Any, lanes: list[int]) -> Any:
        return self._builder.shuffle_vector(vector, vector, ir.VectorType(cgutils.int32_t, LANES)(lanes))

    def multiply_add(self, first: Any, second: Any, total: Any) -> Any:
        """Emit `first * second + total`: one instruction on a CPU with FMA, and two elsewhere."""
        signature = ir.FunctionType(_VECTOR, [_VECTOR] * 3)
        function = cgutils.get_or_insert_function(self._builder.module, signature, f"llvm.fmuladd.v{LANES}f32")
        return self._builder.call(function, [first, second, total])

    def select_max(self, first: Any, second: Any) -> Any:
        return self._builder.select(self._builder.fcmp_ordered(">", first, second), first, second)

    def combine(self, factors: np.ndarray, vectors: list[Any]) -> Any:
        """Emit `factors @ vectors`, starting from a factor of 1, whose multiplication LLVM removes."""
        first, *others = sorted(np.flatnonzero(factors), key=lambda index: factors[index] != 1)
        total = self._builder.fmul(self.make_constant(factors[first]), vectors[first])
        for index in others:
            total = self.multiply_add(self.make_constant(factors[index]), vectors[index], total)
        return total


def define_tile_product(rows: int, vectors: int) -> Any:
    """Return an intrinsic for `target[rows, vectors * LANES] = source[rows, depth] @ weights`, summed in registers."""

    @define_intrinsic(types.void, FLOATS, COUNT, COUNT, FLOATS, FLOATS, COUNT)
    def emit(builder: Any, source: Any, row_stride: Any, depth: Any, weights: Any, target: Any, columns: Any) -> None:
        v = _VectorBuilder(builder)
        sums = {index: cgutils.alloca_once_value(builder, v.make_constant(0)) for index in np.ndindex(rows, vectors)}
        with cgutils.for_range(builder, depth) as loop:
            weight_row = v.get_pointer(weights, vectors * LANES, loop.index)
            factors = [v.load(v.get_pointer(weight_row, vector, LANES)) for vector in range(vectors)]
            for row in range(rows):
                value = v.broadcast(builder.load(builder.gep(v.get_pointer(source, row, row_stride), [loop.index])))
                for vector, factor in enumerate(factors):
                    total = sums[row, vector]
                    builder.store(v.multiply_add(value, factor, builder.load(total)), total)
        for (row, vector), total in sums.items():
            v.store(builder.load(total), v.get_pointer(v.get_pointer(target, row, columns), vector, LANES))

    return emit


def define_transform(matrix: np.ndarray) -> Any:
    """Return an intrinsic for `target = matrix @ source`, where each row of `source` and `target` is one vector."""

    @define_intrinsic(types.void, FLOATS, COUNT, FLOATS, COUNT)
    def emit(builder: Any, source: Any, source_stride: Any, target: Any, target_stride: Any) -> None:
        v = _VectorBuilder(builder)
        rows = [v.load(v.get_pointer(source, row, source_stride)) for row in range(matrix.shape[1])]
        for row, factors in enumerate(matrix):
            v.store(v.combine(factors, rows), v.get_pointer(target, row, target_stride))

    return emit


def define_pooled_transform(matrix: np.ndarray) -> Any:
    """Return an intrinsic like that of `define_transform`, followed by max-pooling of row pairs, the bias and ReLU."""

    @define_intrinsic(types.void, FLOATS, COUNT, FLOATS, FLOATS, COUNT)
    def emit(builder: Any, source: Any, source_stride: Any, bias: Any, target: Any, target_stride: Any) -> None:
        v = _VectorBuilder(builder)
        rows = [v.load(v.get_pointer(source, row, source_stride)) for row in range(matrix.shape[1])]
        outputs, offset = [v.combine(factors, rows) for factors in matrix], v.load(bias)
        for row, pair in enumerate(zip(outputs[::2], outputs[1::2], strict=True)):
            pooled = v.select_max(builder.fadd(v.select_max(*pair), offset), v.make_constant(0))
            v.store(pooled, v.get_pointer(target, row, target_stride))

    return emit


@define_intrinsic(types.void, FLOATS, FLOATS, FLOATS, COUNT)
def fold_frame(builder: Any, frame: Any, taper: Any, target: Any, target_stride: Any) -> None:
    """Multiply `frame` by `taper`, and store one signed sum of its quarters for each row of `FOLD_SIGNS`."""
    v = _VectorBuilder(builder)

    def load_tapered(start: int) -> Any:
        return builder.fmul(v.load(v.get_pointer(frame, start, 1)), v.load(v.get_pointer(taper, start, 1)))

    for lane in range(0, QUARTER_FRAME, LANES):
        quarters = []
        for middle in (QUARTER_FRAME, 3 * QUARTER_FRAME):
            backwards = v.shuffle(load_tapered(middle + QUARTER_FRAME - LANES - lane), list(reversed(range(LANES))))
            quarters += [load_tapered(middle - QUARTER_FRAME + lane), backwards]
        for row, signs in enumerate(FOLD_SIGNS):
            v.store(v.combine(signs, quarters), v.get_pointer(v.get_pointer(target, row, target_stride), lane, 1))


@define_intrinsic(types.void, FLOATS, COUNT, COUNT, FLOATS)
def sum_squares(builder: Any, source: Any, row_stride: Any, rows: Any, target: Any) -> None:
    """Store the sum of squares over `rows` of each of the `LANES` columns at `source`."""
    v = _VectorBuilder(builder)
    total = cgutils.alloca_once_value(builder, v.make_constant(0))
    with cgutils.for_range(builder, rows) as loop:
        row = v.load(builder.gep(source, [builder.mul(loop.index, row_stride)]))
        builder.store(builder.fadd(builder.load(total), builder.fmul(row, row)), total)
    v.store(builder.load(total), target)
