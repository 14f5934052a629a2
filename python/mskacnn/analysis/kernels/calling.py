"""Calls kernels without importing numba. A kernel gets its arguments as a row of words, each of 64 bits."""

import ctypes
import struct
import threading
from collections.abc import Callable, Sequence
from functools import cache, wraps
from pathlib import Path
from typing import Annotated, Any, cast, get_args, get_origin

import numpy as np

from mskacnn.engine.model import DATA_POINTER_OFFSET

# Arrays in C order, with their type and their number of axes.
Floats = Annotated[np.ndarray, np.dtype(np.float32), 1]
Floats2 = Annotated[np.ndarray, np.dtype(np.float32), 2]
Floats3 = Annotated[np.ndarray, np.dtype(np.float32), 3]
Doubles = Annotated[np.ndarray, np.dtype(np.float64), 1]
Doubles2 = Annotated[np.ndarray, np.dtype(np.float64), 2]
Ints = Annotated[np.ndarray, np.dtype(np.int64), 1]


KERNELS: list[Callable[..., Any]] = []
INNER: list[Callable[..., Any]] = []
_loading = threading.Lock()


def inner[Function: Callable[..., Any]](function: Function) -> Function:
    INNER.append(function)
    return function


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """It takes arrays, ints, floats and named tuples of those, and returns a float, an int or nothing.

    It keeps Python's lock, since to get that back from another thread would take longer than its work.
    """
    return _called_as(ctypes.PYFUNCTYPE, function)


def long_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """A kernel that lets other threads run meanwhile."""
    return _called_as(ctypes.CFUNCTYPE, function)


def _called_as[Function: Callable[..., Any]](prototype: Callable[..., Any], function: Function) -> Function:
    KERNELS.append(function)
    *parameters, result = function.__annotations__.values()
    pack = struct.Struct(_format_of(parameters)).pack
    words_of = _flattener(parameters)
    result_type = {None: None, int: ctypes.c_int64, float: ctypes.c_double}[result]

    @cache
    def compiled() -> Callable[[bytes], Any]:
        address = load().get_function_address(f"mskacnn_{function.__name__}")
        return prototype(result_type, ctypes.c_char_p)(address)

    return cast(Function, wraps(function)(lambda *arguments: compiled()(pack(*words_of(arguments)))))


def members_of(annotation: Any) -> list[Any]:
    """Those of a named tuple, and none for a number or an array."""
    is_tuple = get_origin(annotation) is not Annotated and issubclass(annotation, tuple)
    return list(annotation.__annotations__.values()) if is_tuple else []


def _format_of(annotations: Sequence[Any]) -> str:
    return "".join(_format_of(members_of(each)) or ("d" if each is float else "q") for each in annotations)


def _flattener(annotations: Sequence[Any]) -> Callable[[Sequence[Any]], list[Any]]:
    kinds = [
        (*(get_args(each)[1:] or (None, 0)), _flattener(members_of(each)) if members_of(each) else None)
        for each in annotations
    ]

    def words_of(values: Sequence[Any]) -> list[Any]:
        words: list[Any] = []
        for (dtype, axes, words_of_members), value in zip(kinds, values, strict=True):
            if words_of_members:
                words += words_of_members(value)
            elif not axes:
                words.append(value)
            elif value.dtype == dtype and value.ndim == axes and value.flags.c_contiguous:
                words.append(id(value) + DATA_POINTER_OFFSET)  # its number of axes and the address of its shape follow
            else:
                raise TypeError(f"A kernel needs {axes} axes of {dtype} in C order, not {value.dtype} {value.strides}.")
        return words

    return words_of


def address_of(array: np.ndarray) -> int:
    return ctypes.c_size_t.from_address(id(array) + DATA_POINTER_OFFSET).value


def sources() -> list[Path]:
    """All that may hold a kernel, or a constant of one."""
    package = Path(__file__).parents[2]
    directories = ("analysis/kernels", "analysis/lines", "analysis/values")
    return [
        package / "frozen/checks.py",
        package / "engine/kernels/entry.py",
        *(path for name in directories for path in sorted(package.glob(f"{name}/*.py"))),
    ]


@cache
def _load() -> Any:
    from mskacnn.engine.machine_code import get_cache_path, load_code, read_or_compile_code

    return load_code(
        read_or_compile_code(get_cache_path("analysis", sources()), f"{__package__}.compiling", "the analysis")
    )


def load() -> Any:
    """Compiles the kernels if they are not in the cache. The first call of any kernel does that too."""
    with _loading:
        return _load()
