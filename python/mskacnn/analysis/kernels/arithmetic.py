"""Arithmetic that lets LLVM turn a plain loop into vector code."""

import math
from typing import Any

import numpy as np

from mskacnn.analysis.kernels.calling import Floats, inner

ZERO, HALF, ONE = np.float32(0), np.float32(0.5), np.float32(1)
_LOG_2 = np.float32(math.log(2))
_FRACTION_BITS, _BIAS = 23, 127
_ROOT_HALF_BITS = 0x3F3504F3
_LOG_TERMS = tuple(np.float32(2 / power) for power in (7, 5, 3, 1))
_EXP_TERMS = tuple(np.float32(1 / math.factorial(power)) for power in range(6, -1, -1))


def add_in_any_order(total: Any, term: Any) -> Any:
    """Of two floats of the same width, like `larger`. `compiling` gives both their code."""
    return total + term


def larger(first: Any, second: Any) -> Any:
    """Undefined for a NaN."""
    return max(first, second)


@inner
def smaller(first: Any, second: Any) -> Any:
    return -larger(-first, -second)


@inner
def bits_of(value: np.float32) -> np.int32:
    """Among floats from 0 up, these have the same order."""
    return np.float32(value).view(np.int32)


@inner
def of_bits(bits: Any) -> np.float32:
    return np.int32(bits).view(np.float32)


@inner
def log(value: np.float32) -> np.float32:
    """Of a positive number, within 2e-7. The C library's takes one number at a time."""
    octaves = np.int32(bits_of(value) - _ROOT_HALF_BITS) >> _FRACTION_BITS
    rest = of_bits(bits_of(value) - (octaves << _FRACTION_BITS))
    step, series = (rest - ONE) / (rest + ONE), ZERO
    for term in _LOG_TERMS:
        series = series * (step * step) + term
    return np.float32(np.int32(octaves)) * _LOG_2 + series * step


@inner
def exp(value: np.float32) -> np.float32:
    """Of a number under 80. Under -40 it gives the same as there, since far tinier floats are slow."""
    value = larger(value, np.float32(-40))
    octaves = np.rint(value * (ONE / _LOG_2))
    rest, series = value - octaves * _LOG_2, ZERO
    for term in _EXP_TERMS:
        series = series * rest + term
    return series * of_bits((np.int32(octaves) + _BIAS) << _FRACTION_BITS)


@inner
def total_of(values: Floats) -> np.float32:
    total = ZERO
    for index in range(len(values)):
        total = add_in_any_order(total, values[index])
    return total


@inner
def copy(source: Floats, target: Floats) -> None:
    """As many as `target` holds."""
    for index in range(len(target)):
        target[index] = source[index]
