"""The cells of frequency in which a part is set against good parts. They are the same at every rate and length.

Models store their `GoodSpectrum` by cell, so the numbers here are part of the model format.
"""

from functools import lru_cache

import numpy as np

_CELLS_PER_OCTAVE = 36
_KNEE_HZ = 100.0  # below it the cells stay about 2 Hz wide, which a test of one second still resolves
# A tone may lie on the edge of a cell, so it takes two. A band is a third of an octave.
TONE_CELLS, BAND_CELLS = 2, 12
SHAPE_CELLS = 6  # in each band of the spectral distance


def cell_at(frequency_hz: np.ndarray | float) -> np.ndarray:
    return (_CELLS_PER_OCTAVE * np.log2(1 + np.maximum(frequency_hz, 0) / _KNEE_HZ)).astype(int)


def lower_edge_hz(cell: np.ndarray | float) -> np.ndarray:
    return _KNEE_HZ * (np.exp2(cell / _CELLS_PER_OCTAVE) - 1)


def summed(powers: np.ndarray, cells: int) -> np.ndarray:
    """Each cell with its neighbours, `cells` in all, along the last axis."""
    rows = [np.convolve(row, np.ones(cells)) for row in powers.reshape(-1, powers.shape[-1])]
    return np.array(rows)[:, (cells - 1) // 2 :][:, : powers.shape[-1]].reshape(powers.shape)


def decibels(powers: np.ndarray) -> np.ndarray:
    return 10 * np.log10(powers + 1e-100)


def compute_shape_db(powers: np.ndarray, first_cell: int, band_count: int) -> np.ndarray:
    """Return the levels of `band_count` bands from `first_cell` on along the last axis, less their mean."""
    cells = powers[..., first_cell : first_cell + band_count * SHAPE_CELLS]
    levels_db = decibels(cells.reshape(*powers.shape[:-1], band_count, SHAPE_CELLS).sum(axis=-1))
    return levels_db - levels_db.mean(axis=-1, keepdims=True)


@lru_cache(maxsize=8)
def _centres_hz(cells: int) -> np.ndarray:
    return lower_edge_hz(np.arange(cells) + 0.5)


def highest_nearby(levels: np.ndarray, low_ratio: float, high_ratio: float, reach_hz: float = 0.0) -> np.ndarray:
    """For each cell, the highest level from `low_ratio` to `high_ratio` times its frequency, and `reach_hz` beyond."""
    count = levels.shape[-1]
    centre_hz = _centres_hz(count)
    first = cell_at(centre_hz * low_ratio - reach_hz)
    end = np.minimum(cell_at(centre_hz * high_ratio + reach_hz) + 1, count)
    padded = np.concatenate([levels, levels[..., -1:]], axis=-1)  # reduceat takes no index past the end
    return np.maximum.reduceat(padded, np.column_stack([first, end]).ravel(), axis=-1)[..., ::2]
