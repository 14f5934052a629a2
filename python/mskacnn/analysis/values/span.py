"""What is left of a span's samples once its blocks are reduced, and the fine spectrum of a zone of it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mskacnn.analysis.kernels import Doubles, Floats, Floats2, Floats3, inner, kernel
from mskacnn.analysis.kernels.fourier import Fourier, backward, fast_length, forward, fourier_of
from mskacnn.analysis.values.bins import Bins
from mskacnn.analysis.values.frames import TILE_BINS, frame_window, zone_gains
from mskacnn.analysis.values.levels import BlockLevels

FADE_LOSS = 5 / 8  # the share of a fade's length that is lost to the energy


@dataclass(kw_only=True, eq=False)
class Span:
    sample_rate_hz: float
    duration_s: float
    levels: Sequence[BlockLevels]
    overlap_blocks: int  # so many of the first were in the span before
    mean: float
    powers: np.ndarray  # the coarse spectrum: the mean square in each bin, up to the Nyquist rate
    # The rest is for zones.
    lines: np.ndarray  # as in `BlockFrames`
    kept_tiles: np.ndarray
    offset: float  # that the frames still have
    lead_samples: int  # from the first frame's start to that of the zones
    zone_samples: int
    fade_samples: int
    is_faded: tuple[bool, bool]  # the start and the end; those of the stream were faded before the frames

    def zone_bins(self, zone: range, *, with_hann: bool = False) -> Bins:
        """The mean square in fine bins, from the zone's lowest frequency to its highest or a little more.

        A Hann window over the whole span parts close tones better, but slights the span's ends.
        """
        hop, slow_hop = len(self.powers) - 1, fast_length(2 * TILE_BINS * len(zone)) // 2
        frames, step_samples = math.ceil((self.lead_samples + self.zone_samples) / hop), hop / slow_hop
        first_bin, signal = (
            TILE_BINS * int(self.kept_tiles.searchsorted(zone.start)),
            np.zeros((frames + 1) * slow_hop, np.float32),
        )
        scratch = np.empty((3, 2 * slow_hop), np.float32)
        _join_frames(
            self.lines[:frames],
            first_bin,
            zone_gains(zone),
            frame_window(slow_hop),
            fourier_of(slow_hop),
            scratch,
            signal,
        )

        offset = 0.0 if zone.start else self.offset * math.sqrt(step_samples)
        fades = _Fades(step_samples, self.lead_samples, self.zone_samples, self.fade_samples, *self.is_faded, with_hann)
        powers = np.empty(fast_length(len(signal)) // 2 + 1)
        _fill_powers(signal, offset, fades, fourier_of(len(powers) - 1), powers)
        bin_hz = self.sample_rate_hz / 2 / hop
        return Bins(powers, zone.start * TILE_BINS * bin_hz, (zone.start * TILE_BINS + slow_hop) * bin_hz)


class _Fades(NamedTuple):
    step_samples: float  # from one point of a zone's signal to the next
    lead_samples: int
    zone_samples: int
    fade_samples: int
    is_start_faded: int
    is_end_faded: int
    with_hann: int


@kernel
def _join_frames(
    lines: Floats3, first_bin: int, gains: Floats, window: Floats2, fourier: Fourier, scratch: Floats2, signal: Floats
) -> None:
    """Gives the zone's signal, with its energy kept and its lowest frequency moved to 0."""
    hop = window.shape[1]
    for frame in range(len(lines)):
        for part in range(2):
            own, gained = lines[frame, part][first_bin:], scratch[part]
            for line in range(len(gains)):
                gained[line] = np.float32(2) * own[line] * gains[line]
        backward(fourier, scratch[0][: len(gains)], scratch[1], scratch[2])
        for half in range(2):
            joined, samples = signal[(frame + half) * hop :], scratch[2][half * hop :]
            for index in range(hop):
                joined[index] += samples[index] * window[half, index]


@kernel
def _fill_powers(signal: Floats, offset: float, fades: _Fades, fourier: Fourier, powers: Doubles) -> None:
    count, squared_gains = fades.zone_samples, 0.0
    for index in range(len(signal)):
        position = index * fades.step_samples - fades.lead_samples
        from_end = min(position, count - 1 - position)
        fade, hann = _fade(from_end, fades.fade_samples), _fade(from_end, count / 2) if fades.with_hann else 1.0
        is_faded = fades.is_start_faded if position < count / 2 else fades.is_end_faded
        fourier.samples[index] = (signal[index] * (1.0 if is_faded else fade) - fade * offset) * hann
        squared_gains += (fade * hann) ** 2
    weight = count - 2 * FADE_LOSS * fades.fade_samples
    if fades.with_hann and squared_gains:
        weight = squared_gains * fades.step_samples
    real, imaginary, factor = fourier.work[2][: len(powers)], fourier.work[3], 1 / (weight * fourier.points)
    forward(fourier, len(signal), real, imaginary)
    for line in range(len(powers)):
        powers[line] = (np.float64(real[line]) ** 2 + np.float64(imaginary[line]) ** 2) * factor


@inner
def _fade(samples_from_end: float, fade_samples: float) -> float:
    if samples_from_end + 0.5 >= fade_samples:
        return 1.0 if samples_from_end > -0.5 else 0.0
    return np.sin(np.pi / 2 * max(samples_from_end + 0.5, 0.0) / max(fade_samples, 1e-9)) ** 2
