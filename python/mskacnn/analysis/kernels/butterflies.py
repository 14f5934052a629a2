"""The passes of `fourier`, written as LLVM vectors that suit any processor."""

import cmath
from collections.abc import Sequence
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir
from numba.core.cgutils import for_range

from mskacnn.analysis.kernels.fourier import LANES, RADICES

_COUNT, _FLOATS = ir.IntType(64), ir.FloatType().as_pointer()
_VECTOR, _PLACES = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(ir.IntType(32), LANES)
_FLAGS = ("contract",)

_Complex = tuple[Any, Any]


class _Writer:
    """Writes one function. Complex vectors are pairs, whose imaginary parts lie `row` floats after the real ones."""

    def __init__(self, module: ir.Module, name: str, *parameters: ir.Type) -> None:
        function = ir.Function(module, ir.FunctionType(ir.VoidType(), parameters), f"mskacnn_{name}")
        function.attributes.add("noinline")
        self.arguments, self.builder = function.args, ir.IRBuilder(function.append_basic_block())

    def at(self, pointer: Any, *factors: Any) -> Any:
        offset = _COUNT(1)
        for factor in factors:
            offset = self.builder.mul(offset, _COUNT(factor) if isinstance(factor, int) else factor)
        return self.builder.gep(pointer, [offset], inbounds=True)

    def vector_at(self, pointer: Any, *factors: Any) -> Any:
        return self.builder.bitcast(self.at(pointer, *factors), _VECTOR.as_pointer())

    def load(self, pointer: Any, row: Any) -> _Complex:
        real, imaginary = (self.builder.load(self.vector_at(pointer, part, row), align=4) for part in (0, 1))
        return real, imaginary

    def store(self, value: _Complex, pointer: Any, row: Any) -> None:
        for part in (0, 1):
            self.builder.store(value[part], self.vector_at(pointer, part, row), align=4)

    def broadcast(self, pointer: Any) -> Any:
        first = self.builder.insert_element(_VECTOR(None), self.builder.load(pointer), ir.IntType(32)(0))
        return self.builder.shuffle_vector(first, first, _PLACES(None))

    def add(self, first: _Complex, second: _Complex) -> _Complex:
        return self.builder.fadd(first[0], second[0], flags=_FLAGS), self.builder.fadd(
            first[1], second[1], flags=_FLAGS
        )

    def scaled(self, value: _Complex, factor: Any) -> _Complex:
        factor = _VECTOR([factor] * LANES) if isinstance(factor, float) else factor
        return self.builder.fmul(value[0], factor, flags=_FLAGS), self.builder.fmul(value[1], factor, flags=_FLAGS)

    def quarter_turned(self, value: _Complex, quarters: int = 1) -> _Complex:
        """Times i, so many times. LLVM folds the signs into the sums that follow."""
        for _ in range(quarters % 4):
            value = self.builder.fneg(value[1]), value[0]
        return value

    def times(self, value: _Complex, factor: Sequence[Any]) -> _Complex:
        return self.add(self.scaled(value, factor[0]), self.quarter_turned(self.scaled(value, factor[1])))

    def turned(self, value: _Complex, steps: int, count: int) -> _Complex:
        """Clockwise, in `count` steps to a whole turn."""
        if 4 * steps % count == 0:
            return self.quarter_turned(value, -4 * steps // count)
        factor = cmath.exp(-2j * cmath.pi * steps / count)
        return self.times(value, (factor.real, factor.imag))

    def transformed(self, values: list[_Complex]) -> list[_Complex]:
        count = len(values)
        if count % 2:
            return self._transformed_odd(values)
        evens, odds = self.transformed(values[::2]), self.transformed(values[1::2])
        odds = [self.turned(value, line, count) for line, value in enumerate(odds)]
        pairs = list(zip(evens, odds, strict=True))
        return [self.add(even, self.quarter_turned(odd, quarters)) for quarters in (0, 2) for even, odd in pairs]

    def _transformed_odd(self, values: list[_Complex]) -> list[_Complex]:
        """A value and its mirror image share their cosines and sines, and so do a line and its."""
        count, places = len(values), range(1, len(values) // 2 + 1)
        lines = [values[0]] * count
        sines: dict[int, _Complex] = {}
        for place in places:
            both = self.add(values[place], values[-place])
            apart = self.add(values[place], self.quarter_turned(values[-place], 2))
            lines[0] = self.add(lines[0], both)
            for line in places:
                factor = cmath.exp(-2j * cmath.pi * place * line / count)
                lines[line], sine = (
                    self.add(lines[line], self.scaled(both, factor.real)),
                    self.scaled(apart, factor.imag),
                )
                sines[line] = self.add(sines[line], sine) if line in sines else sine
        for line in places:
            lines[line], lines[-line] = (self.add(lines[line], self.quarter_turned(sines[line], q)) for q in (1, 3))
        return lines

    def transposed(self, vectors: list[Any]) -> list[Any]:
        half = LANES // 2
        zips = [_PLACES([first + lane // 2 + lane % 2 * LANES for lane in range(LANES)]) for first in (0, half)]
        for _ in range(half.bit_length()):
            pairs = zip(vectors[:half], vectors[half:], strict=True)
            vectors = [self.builder.shuffle_vector(*pair, places) for pair in pairs for places in zips]
        return vectors


def _write_pass(module: ir.Module) -> None:
    w = _Writer(module, "_pass", _COUNT, _COUNT, _COUNT, _FLOATS, _FLOATS, _FLOATS, _COUNT)
    builder, (wanted, groups, stride, turns, source, target, row) = w.builder, w.arguments
    for radix in RADICES:
        with builder.if_then(builder.icmp_signed("==", wanted, _COUNT(radix))), for_range(builder, groups) as group:
            places = [w.at(turns, 2 * line, group.index, stride) for line in range(radix)]
            factors = [[w.broadcast(w.at(place, part)) for part in (0, 1)] for place in places]
            with for_range(builder, stride) as step:
                first = w.at(w.at(source, LANES, group.index, stride), LANES, step.index)
                values = [w.load(w.at(first, LANES * place, groups, stride), row) for place in range(radix)]
                first = w.at(w.at(target, LANES * radix, group.index, stride), LANES, step.index)
                for line, value in enumerate(w.transformed(values)):
                    w.store(w.times(value, factors[line]) if line else value, w.at(first, LANES * line, stride), row)
    builder.ret_void()


def _write_last_pass(module: ir.Module) -> None:
    """The last square comes first, since what it writes past its end is wrong, and the others write over that."""
    w = _Writer(module, "_last_pass", _COUNT, _FLOATS, _FLOATS, _FLOATS, _COUNT)
    builder, (vectors, turns, source, target, row) = w.builder, w.arguments
    last = builder.sdiv(builder.sub(vectors, _COUNT(1)), _COUNT(LANES))
    with for_range(builder, builder.add(last, _COUNT(1))) as loop:
        square = builder.sub(last, loop.index)
        first, shared = (
            w.at(source, LANES**2, square),
            w.load(w.at(w.at(turns, 2 * LANES**2), 2 * LANES, square), LANES),
        )
        values = [w.times(w.load(w.at(first, LANES * place), row), shared) for place in range(LANES)]
        across = zip(*(w.transposed(list(parts)) for parts in zip(*values, strict=True)), strict=True)
        values = [w.times(value, w.load(w.at(turns, 2 * LANES * lane), LANES)) for lane, value in enumerate(across)]
        for line, value in enumerate(w.transformed(values)):
            w.store(value, w.at(w.at(target, LANES, square), line, vectors), row)
    builder.ret_void()


def _write_transpose(module: ir.Module) -> None:
    w = _Writer(module, "transpose", _FLOATS, _COUNT, _FLOATS, _COUNT)
    builder, (source, source_row, target, target_row) = w.builder, w.arguments
    vectors = [builder.load(w.vector_at(source, place, source_row), align=4) for place in range(LANES)]
    for place, vector in enumerate(w.transposed(vectors)):
        builder.store(vector, w.vector_at(target, place, target_row), align=4)
    builder.ret_void()


def module() -> llvm.ModuleRef:
    written = ir.Module()
    written.triple = llvm.get_process_triple()
    for write in (_write_pass, _write_last_pass, _write_transpose):
        write(written)
    return llvm.parse_assembly(str(written))
