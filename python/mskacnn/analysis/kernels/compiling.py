"""From the kernels to an object file. Only this module needs numba, and only when the cache has no such file."""

from collections.abc import Callable, Iterator
from importlib import import_module
from itertools import count
from typing import Annotated, Any, get_args, get_origin

import llvmlite.binding as llvm
from llvmlite import ir
from numba import cfunc, from_dtype, njit, types
from numba.core import cgutils
from numba.core.typing.templates import ConcreteTemplate, infer_global
from numba.extending import intrinsic, lower_builtin, register_jitable, type_callable

from mskacnn.analysis.kernels import arithmetic, butterflies, fourier
from mskacnn.analysis.kernels.calling import INNER, KERNELS, members_of
from mskacnn.engine.kernels.entry import link_object

# Not all of fastmath, which could undo the exact subtraction of an offset.
_OPTIONS = {"error_model": "numpy", "fastmath": {"contract"}, "_nrt": False}
_UNWRAPPED = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}


def _numba_type(annotation: Any) -> Any:
    if get_origin(annotation) is Annotated:
        _, dtype, axes = get_args(annotation)
        return types.Array(from_dtype(dtype), axes, "C")
    if annotation in (None, int, float):
        return {None: types.void, int: types.int64, float: types.float64}[annotation]
    return types.BaseTuple.from_types([_numba_type(each) for each in members_of(annotation)], annotation)


def _read(context: Any, builder: ir.IRBuilder, kind: Any, words: Iterator[Any]) -> Any:
    """An argument, from the addresses of the next words."""
    if isinstance(kind, types.BaseTuple):
        return context.make_tuple(builder, kind, [_read(context, builder, each, words) for each in kind])
    word = builder.load(next(words))
    if not isinstance(kind, types.Array):
        return builder.bitcast(word, context.get_value_type(kind))

    def words_at(address: Any, many: int) -> list[Any]:
        first = builder.inttoptr(address, word.type.as_pointer())
        return [builder.load(builder.gep(first, [word.type(place)])) for place in range(many)]

    array, (data, _, shape_address) = context.make_array(kind)(context, builder), words_at(word, 3)
    shape, strides = words_at(shape_address, kind.ndim), [word.type(kind.dtype.bitwidth // 8)]
    for length in shape[:0:-1]:
        strides.insert(0, builder.mul(strides[0], length))
    data = builder.inttoptr(data, array.data.type)
    context.populate_array(array, data=data, shape=shape, strides=strides, itemsize=strides[-1], meminfo=None)
    return array._getvalue()


def _entry(function: Callable[..., Any]) -> Any:
    *parameters, result = map(_numba_type, function.__annotations__.values())
    compiled, table = njit(**_OPTIONS, **_UNWRAPPED)(function), types.CPointer(types.int64)

    def read_all(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> Any:
        words = (builder.gep(arguments[0], [cgutils.intp_t(place)]) for place in count())
        return _read(context, builder, signature.return_type, words)

    arguments_of = intrinsic(lambda context, words: (types.Tuple(parameters)(table), read_all))
    return cfunc(result(table), **_OPTIONS)(lambda words: compiled(*arguments_of(words)))


def _define_arithmetic(function: Callable[..., Any], emit: Callable[..., Any]) -> None:
    """On two floats of the same width."""
    type_callable(function)(lambda context: lambda first, second: first if first == second else None)
    lower_builtin(function, types.Float, types.Float)(lambda context, builder, _, values: emit(builder, *values))


def _larger(builder: ir.IRBuilder, first: Any, second: Any) -> Any:
    flags = ("nnan", "nsz")
    return builder.select(builder.fcmp_ordered(">", first, second, flags=flags), first, second, flags=flags)


def _define_external(function: Callable[..., Any]) -> None:
    """A function of `butterflies`, which takes arrays by address. So it is optimised once, and not in each caller."""
    name = f"mskacnn_{function.__name__}"
    llvm.add_symbol(name, 1)  # numba links what it compiles, though that copy never runs
    signature = types.void(*map(_numba_type, list(function.__annotations__.values())[:-1]))

    def call(context: Any, builder: ir.IRBuilder, _: Any, arguments: Any) -> Any:
        values = [
            context.make_array(kind)(context, builder, value).data if isinstance(kind, types.Array) else value
            for kind, value in zip(signature.args, arguments, strict=True)
        ]
        kind = ir.FunctionType(ir.VoidType(), [value.type for value in values])
        builder.call(cgutils.get_or_insert_function(builder.module, kind, name), values)
        return context.get_dummy_value()

    template = type(name, (ConcreteTemplate,), {"key": function, "cases": [signature]})
    infer_global(function, types.Function(template))
    lower_builtin(function, *signature.args)(call)


def compile_object() -> bytes:
    for package in ("lines", "values"):
        import_module(f"mskacnn.analysis.{package}")
    _define_arithmetic(
        arithmetic.add_in_any_order, lambda builder, *terms: builder.fadd(*terms, flags=("reassoc", "nsz"))
    )
    _define_arithmetic(arithmetic.larger, _larger)
    for external in (fourier._pass, fourier._last_pass, fourier.transpose):
        _define_external(external)
    for function in INNER:
        register_jitable(forceinline=True, **_OPTIONS, **_UNWRAPPED)(function)
    return link_object({function: _entry(function) for function in KERNELS}, butterflies.module())
