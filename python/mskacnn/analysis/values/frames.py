"""Short spectra of half-overlapping frames, which are cheap and can be taken as the samples come.

The squares of their windows add up to 1, so every sample counts alike. Summed, their powers are a coarse spectrum.
Where that is too coarse, the frames' lines in a narrow zone give back that zone's signal, at a low rate.
"""

import math
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from mskacnn.analysis.kernels import Floats, Floats2, Floats3, Ints, long_kernel
from mskacnn.analysis.kernels.arithmetic import copy
from mskacnn.analysis.kernels.fourier import Fourier, aligned, forward, fourier_of

FRAMES_PER_BLOCK = 4  # which spreads the cost of each call
TILE_BINS = 16  # a zone is a run of tiles, and its first and last tile blend it into the coarse spectrum
# Above these, a cell of the grid is wider than the coarse spectrum's blur.
LOW_TILES = range(6)
_EDGE_REACH_BINS = 6
_HOP_S = 0.08
_SLOW_HOP_S, _WORTHWHILE_HOP = 0.25, 4096  # at a low rate, longer frames spread the cost of each call
_LEAST_HOP, _MOST_HOP = 128, 2**16


@lru_cache(maxsize=32)
def hop_samples(sample_rate_hz: float) -> int:
    """Half a frame, and the number of its bins."""
    wanted = max(_HOP_S * sample_rate_hz, min(_SLOW_HOP_S * sample_rate_hz, _WORTHWHILE_HOP), _LEAST_HOP)
    return min(1 << round(math.log2(wanted)), _MOST_HOP)


@lru_cache(maxsize=256)
def tiles_around(low_hz: float, high_hz: float, sample_rate_hz: float) -> range:
    """Those of a zone that resolves every edge of a band from `low_hz` to `high_hz`."""
    hop = hop_samples(sample_rate_hz)
    low, high = (2 * hop * min(edge_hz / sample_rate_hz, 1) for edge_hz in (low_hz, high_hz))
    first, last = int(low - _EDGE_REACH_BINS) // TILE_BINS, int(high + _EDGE_REACH_BINS) // TILE_BINS
    return range(max(first - 1, 0), min(last + 2, hop // TILE_BINS))


def zones_of(tiles: Iterable[int]) -> list[range]:
    zones: list[range] = []
    for tile in sorted(tiles):
        first = zones.pop().start if zones and zones[-1].stop == tile else tile
        zones.append(range(first, tile + 1))
    return [zone for zone in zones if len(zone) > 1]


@lru_cache(maxsize=32)
def zone_gains(zone: range) -> np.ndarray:
    """For each of its bins. The coarse spectrum keeps the power that these leave."""
    gains = np.ones(len(zone) * TILE_BINS, np.float32)
    gains[-TILE_BINS:] = np.cos(np.pi / 2 * (np.arange(TILE_BINS) + 0.5) / TILE_BINS)
    if zone.start:
        gains[:TILE_BINS] = gains[-TILE_BINS:][::-1]
    return gains


@lru_cache(maxsize=32)
def frame_window(hop: int) -> np.ndarray:
    """Its two halves. It is the window of Vorbis, whose leakage falls quickly, with the transform's norm in it."""
    window = aligned(2, hop)
    window.ravel()[:] = np.sin(np.pi / 2 * np.sin(np.pi / 2 * np.arange(2 * hop) / hop) ** 2) / math.sqrt(2 * hop)
    return window


class BlockFrames(NamedTuple):
    powers: np.ndarray  # of each bin, summed over the frames
    lines: np.ndarray  # [frames, real and imaginary, the bins of the kept tiles]


class Framer:
    """Each hop of a stream makes a frame with the one before."""

    def __init__(self, hop: int, kept_tiles: np.ndarray) -> None:
        self._hop, self._kept_tiles, self._last_hop = hop, kept_tiles, np.zeros(hop, np.float32)

    def frames(self, samples: np.ndarray, offset: float, count: int) -> BlockFrames:
        """So many more, of the samples less their offset and of zeros after them."""
        hop, tiles = self._hop, self._kept_tiles
        made = BlockFrames(np.zeros(hop + 1, np.float32), np.empty((count, 2, len(tiles) * TILE_BINS), np.float32))
        _fill_frames(samples, offset, self._last_hop, frame_window(hop), fourier_of(hop), tiles, *made)
        return made


@long_kernel
def _fill_frames(
    samples: Floats,
    offset: float,
    last_hop: Floats,
    window: Floats2,
    fourier: Fourier,
    kept_tiles: Ints,
    powers: Floats,
    lines: Floats3,
) -> None:
    hop, rising, falling = len(last_hop), window[0], window[1]
    earlier, later, spectrum = fourier.samples, fourier.samples[hop:], fourier.work[2:]
    for frame in range(len(lines)):
        for index in range(hop):
            earlier[index] = last_hop[index] * rising[index]
        own = samples[frame * hop : (frame + 1) * hop]
        for index in range(len(own)):
            last_hop[index] = own[index] - np.float32(offset)
        last_hop[len(own) :] = 0
        for index in range(hop):
            later[index] = last_hop[index] * falling[index]
        real, imaginary = spectrum[0][: hop + 1], spectrum[1]
        forward(fourier, 2 * hop, real, imaginary)
        for line in range(hop + 1):
            powers[line] += real[line] * real[line] + imaginary[line] * imaginary[line]
        for part in range(2):
            for place in range(len(kept_tiles)):
                copy(
                    spectrum[part][kept_tiles[place] * TILE_BINS :], lines[frame, part][place * TILE_BINS :][:TILE_BINS]
                )
