"""Fourier transforms of float32 for kernels, so that a row goes through several steps while it is in the cache.

`points` complex values are 16 interleaved rows, which lie in the lanes of vectors and go through Stockham's passes
together. A last pass across the lanes joins them. NumPy and SciPy use a quarter of that width, and none for one row.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from mskacnn.analysis.kernels.arithmetic import HALF, ONE, ZERO
from mskacnn.analysis.kernels.calling import Floats, Floats2, Ints, address_of, inner

LANES = 16
RADICES = (8, 6, 5, 4, 3, 2)
_SLACK = LANES * (LANES + 1)  # the last pass reads and writes whole squares


class Fourier(NamedTuple):
    """For `points` complex values or twice as many real ones, with room to work in. It serves one thread."""

    points: int
    radices: Ints
    tables: Floats
    work: Floats2  # the real parts, the imaginary parts, and two spare rows
    samples: Floats  # what `forward` transforms; it lies in the spare rows


@lru_cache(maxsize=256)
def fast_length(samples: int) -> int:
    """The least length from `samples` up that has a real transform."""
    odd_factors = (2 * LANES * 3**threes * 5**fives for threes in range(7) for fives in range(5))
    return min(factor << (-(-samples // factor) - 1).bit_length() for factor in odd_factors)


def fourier_of(points: int) -> Fourier:
    """`points` is LANES times a number with no prime factor over 5."""
    work = aligned(4, points + _SLACK)
    return Fourier(points, *_tables(points), work, work[2:].ravel())


def aligned(rows: int, columns: int) -> np.ndarray:
    """Empty float32 that starts on a cache line, as a vector that straddles two takes twice as long."""
    memory = np.empty(rows * columns + LANES, np.float32)
    first = -address_of(memory) // memory.itemsize % LANES
    return memory[first : first + rows * columns].reshape(rows, columns)


@lru_cache(maxsize=32)
def _tables(points: int) -> tuple[np.ndarray, np.ndarray]:
    """The radices; and cosines and sines for real transforms, for the last pass and for the others."""
    vectors = rest = points // LANES
    radices = []
    while rest > 1:
        radices.append(next(radix for radix in RADICES if rest % radix == 0))
        rest //= radices[-1]
    firsts = np.append(np.arange(LANES), np.arange(0, vectors, LANES))
    turns = (np.arange(points + LANES)[None] / (2 * points), np.outer(firsts, range(LANES)) / points)
    angles = [-2 * np.pi * each for each in (*turns, np.arange(vectors)[:, None] / vectors)]
    tables = np.concatenate([np.stack([np.cos(each), np.sin(each)], axis=1).ravel() for each in angles])
    (rounded := aligned(1, len(tables))[0])[:] = tables
    return np.array(radices, np.int64), rounded


def _pass(radix: int, groups: int, stride: int, turns: Floats, source: Floats, target: Floats, row: int) -> None:
    """`butterflies` gives this and the next two their code."""


def _last_pass(vectors: int, turns: Floats, source: Floats, target: Floats, row: int) -> None: ...


def transpose(source: Floats, source_row: int, target: Floats, target_row: int) -> None:
    """A square of LANES."""


@inner
def transform(fourier: Fourier) -> None:
    """Rows 0 and 1 of `work`, in place and with no factor."""
    points, radices, tables, work, _ = fourier
    vectors, source, target, stride = points // LANES, 0, 2, 1
    lane_turns = tables[2 * (points + LANES) :]
    turns = tables[len(tables) - 2 * vectors :]
    for index in range(len(radices)):
        groups = vectors // (stride * radices[index])
        target = 2 if groups == 1 else 2 - source  # with one group, a pass can work in place
        _pass(radices[index], groups, stride, turns, work[source], work[target], work.shape[1])
        source, stride = target, stride * radices[index]
    _last_pass(vectors, lane_turns, work[source], work[0], work.shape[1])


@inner
def forward(fourier: Fourier, count: int, real: Floats, imaginary: Floats) -> None:
    """The first `len(real)` lines of `count` samples and zeros, with no factor. They may go to the spare rows."""
    samples, evens, odds = fourier.samples, fourier.work[0], fourier.work[1]
    samples[count : count + 1] = 0
    pairs = (count + 1) // 2
    for index in range(pairs):
        evens[index], odds[index] = samples[2 * index], samples[2 * index + 1]
    evens[pairs:] = odds[pairs:] = 0
    transform(fourier)
    evens[fourier.points], odds[fourier.points] = evens[0], odds[0]
    _untangle(fourier, evens, odds, ONE, real, imaginary)


@inner
def backward(fourier: Fourier, real: Floats, imaginary: Floats, samples: Floats) -> None:
    """The first samples of these lines and zeros above them, times `points`. The lines must not lie in `work`."""
    points, work = fourier.points, fourier.work
    all_real, all_imaginary, evens, odds = work[2], work[3], work[0], work[1]
    for index in range(len(real)):
        all_real[index], all_imaginary[index] = real[index], imaginary[index]
    all_real[len(real) :] = all_imaginary[len(real) :] = 0
    all_imaginary[0] = all_imaginary[points] = ZERO
    _untangle(fourier, all_real, all_imaginary, -ONE, evens[:points], odds)
    transform(fourier)
    for index in range(len(samples) // 2):
        samples[2 * index], samples[2 * index + 1] = evens[index], -odds[index]
    if len(samples) % 2:
        samples[len(samples) - 1] = evens[len(samples) // 2]


@inner
def _untangle(
    fourier: Fourier, real: Floats, imaginary: Floats, sign: np.float32, new_real: Floats, new_imaginary: Floats
) -> None:
    """Between the lines of real samples, and those of their even and odd ones taken as complex numbers."""
    cosines, sines = fourier.tables, fourier.tables[fourier.points + LANES :]
    for line in range(len(new_real)):
        mirror = np.uint64(fourier.points - line)
        even_real, even_imaginary = real[line] + real[mirror], sign * (imaginary[line] - imaginary[mirror])
        odd_real, odd_imaginary = sign * (imaginary[line] + imaginary[mirror]), real[mirror] - real[line]
        new_real[line] = HALF * (even_real + cosines[line] * odd_real - sines[line] * odd_imaginary)
        new_imaginary[line] = HALF * (even_imaginary + cosines[line] * odd_imaginary + sines[line] * odd_real)
