"""Powers in evenly spaced bins, and sums over them. A bin on an edge counts by its share, so that neighbours add up."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from mskacnn.analysis.kernels import Doubles, Ints, kernel
from mskacnn.analysis.values.grid import cell_at, lower_edge_hz


class _Axis(NamedTuple):
    first_hz: float
    bin_hz: float
    bins: int


class Bins:
    def __init__(self, powers: np.ndarray, first_hz: float, last_hz: float) -> None:
        self._powers = powers
        self._axis = _Axis(first_hz, (last_hz - first_hz) / (len(powers) - 1), len(powers))
        self._integrated = {0: powers}

    def power(self, low_hz: float, high_hz: float, integrations: int) -> float:
        first_hz, bin_hz, bins = self._axis
        low, high = max((low_hz - first_hz) / bin_hz + 0.5, 0), min((high_hz - first_hz) / bin_hz + 0.5, bins)
        if high <= low:
            return 0.0
        if (powers := self._integrated.get(integrations)) is None:
            powers = self._integrated[integrations] = self._powers * _integration_gains(self._axis, integrations)
        first, last = int(low), math.ceil(high) - 1
        if first == last:
            return powers.item(first) * (high - low)
        edges = powers.item(first) * (first + 1 - low) + powers.item(last) * (high - last)
        return edges + float(np.add.reduce(powers[first + 1 : last]))

    def cells(self, nyquist_hz: float) -> tuple[np.ndarray, np.ndarray]:
        """The power in each cell of the grid, and the frequency at which it gathers."""
        starts, shares = _cell_edges(self._axis, nyquist_hz)
        sums, places_hz = np.empty((2, len(starts) - 1))
        _fill_cells(self._powers, self._axis, starts, shares, sums, places_hz)
        return sums, places_hz


@kernel
def _fill_cells(powers: Doubles, axis: _Axis, starts: Ints, shares: Doubles, sums: Doubles, places_hz: Doubles) -> None:
    last = axis.bins - 1
    for cell in range(len(sums)):
        start, stop = starts[cell], starts[cell + 1]
        first = min(start, last)
        total, weights, places = powers[min(stop, last)] * shares[cell + 1] - powers[first] * shares[cell], 0.0, 0.0
        for line in range(first, max(stop, first + 1)):
            before, after = powers[line - 1] if line else 0.0, powers[line + 1] if line < last else 0.0
            total += powers[line] if start <= line < stop else 0.0
            # A tone between two bins lies towards the stronger neighbour, and squares let it outweigh the noise.
            weight, leaning = powers[line] ** 2 + 1e-200, (after - before) / (after + before + powers[line] + 1e-100)
            weights, places = weights + weight, places + weight * (line + leaning)
        sums[cell], places_hz[cell] = max(total, 0.0), axis.first_hz + axis.bin_hz * places / weights


@lru_cache(maxsize=32)
def _integration_gains(axis: _Axis, integrations: int) -> np.ndarray:
    frequencies_hz = axis.first_hz + axis.bin_hz * np.arange(axis.bins)
    return (2 * np.pi * np.maximum(frequencies_hz, axis.bin_hz / 2)) ** (-2 * integrations)


@lru_cache(maxsize=32)
def _cell_edges(axis: _Axis, nyquist_hz: float) -> tuple[np.ndarray, np.ndarray]:
    """The bin that each edge lies in, and the share of it below the edge."""
    edges_hz = lower_edge_hz(np.arange(cell_at(nyquist_hz) + 2))
    places = np.clip((edges_hz - axis.first_hz) / axis.bin_hz + 0.5, 0, axis.bins)
    starts = places.astype(np.int64)
    return starts, places - starts
