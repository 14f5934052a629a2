"""Reduces an unbroken stream block by block, the same way however it arrives, so that little is left for its end."""

import math
from collections.abc import Collection
from functools import lru_cache, reduce
from typing import NamedTuple

import numpy as np

from mskacnn.analysis.lines.envelopes import sine_taper
from mskacnn.analysis.values.frames import FRAMES_PER_BLOCK, BlockFrames, Framer, hop_samples
from mskacnn.analysis.values.levels import BlockLevels, block_levels, mean_of, moment_samples
from mskacnn.analysis.values.span import FADE_LOSS, Span
from mskacnn.analysis.windowing import SampleBuffer

# Each end fades over a few turns only: strong tones then leak little, and nearly all samples count in full.
_FADE_TURNS = 5
_MOST_FADE_SHARE = 0.25  # of a span


class _Block(NamedTuple):
    start: int
    stop: int
    levels: BlockLevels | None  # None where a sample is spoiled
    frames: BlockFrames


class Stretch:
    """Takes float32 samples. Its spans are whole blocks; they lie side by side, and a last one reaches back."""

    def __init__(self, *, sample_rate_hz: float, span_samples: int, rpm: float, kept_tiles: Collection[int]) -> None:
        self._rate_hz, self._span_samples = sample_rate_hz, span_samples
        self._kept_tiles = np.array(sorted(kept_tiles), np.int64)
        self._hop = hop_samples(sample_rate_hz)
        self._block_samples = FRAMES_PER_BLOCK * self._hop
        self._fade_samples = math.ceil(min(_FADE_TURNS * 60 / rpm * sample_rate_hz, _MOST_FADE_SHARE * span_samples))
        # The stream may end at any time. Its last block must hold the whole fade, and a whole moment.
        self._last_block_samples = max(self._fade_samples, moment_samples(sample_rate_hz))
        self._held = SampleBuffer()
        self._blocks: list[_Block] = []
        self._reduced = self._measured = 0  # the positions up to which there are blocks, and spans
        self._offset: float | None = None  # the frames need one before the mean is known
        self._framer = Framer(self._hop, self._kept_tiles)
        self._last_sample: float | None = None

    def push(self, samples: np.ndarray) -> None:
        """The caller may reuse `samples` afterwards."""
        held, stop = self._held, self._held.stop + len(samples)
        count = int((stop - self._reduced - self._last_block_samples) // self._block_samples)
        if count <= 0 or stop < 2 * self._fade_samples:  # a shorter stream has shorter fades
            held.append(samples.copy())
            return
        held.append(samples)
        for _ in range(count):
            self._reduce(self._reduced + self._block_samples, is_last=False)
        held.discard_before(self._reduced)

    def span_until(self, position: int) -> Span | None:
        """From the span before to about `position`. None where it is spoiled, or must wait for more samples."""
        stops = [block.stop for block in self._blocks if block.start + block.stop <= 2 * position]
        if not stops or stops[-1] - self._measured < 2 * self._fade_samples + self._hop:
            return None
        span = self._span(self._measured, stops[-1], is_last=False)
        needed = min(self._reduced - self._span_samples, self._measured) - self._block_samples
        self._blocks = [block for block in self._blocks if block.stop > self._lead_in(needed) - self._hop]
        return span

    def last_span(self) -> Span | None:
        """Ends the stream. None where the span is spoiled or empty."""
        if not (stop := self._held.stop):
            return None
        self._fade_samples = min(self._fade_samples, stop // 2)
        self._reduce(stop, is_last=True)
        start = min(round((stop - self._span_samples) / self._block_samples) * self._block_samples, self._measured)
        return self._span(start if start >= self._fade_samples and self._measured else 0, stop, is_last=True)

    def _reduce(self, stop: int, *, is_last: bool) -> None:
        start, hop, fade = self._reduced, self._hop, self._fade_samples
        samples = self._held.read(start, stop)
        levels = block_levels(samples, self._last_sample, self._rate_hz)
        frames = math.ceil(len(samples) / hop) + is_last
        self._reduced, self._last_sample = stop, samples.item(-1) if levels else None
        if levels and self._offset is None:
            self._offset = levels.offset
        offset = self._offset or 0.0
        if not levels:
            samples = samples[:0]
        elif start < fade or (is_last and fade):
            samples, offset = samples - np.float32(offset), 0.0
            if start < fade:
                samples[: fade - start] *= _fade_in(fade)[start:stop]
            if is_last:
                samples[-fade:] *= _fade_in(fade)[::-1]
        self._blocks.append(_Block(start, stop, levels, self._framer.frames(samples, offset, frames)))

    def _lead_in(self, start: int) -> int:
        """Where the zones of a span begin: early enough to make up for the fades between it and the span before."""
        position = start - self._hop - round(2 * FADE_LOSS * self._fade_samples)
        return position if position >= self._fade_samples else 0

    def _span(self, start: int, stop: int, *, is_last: bool) -> Span | None:
        measured, self._measured = self._measured, stop
        hop, zone_start = self._hop, self._lead_in(start)
        with_lead_in = [block for block in self._blocks if zone_start < block.stop <= stop]
        blocks = [block for block in with_lead_in if block.start >= start]
        levels = [block.levels for block in blocks if block.levels]
        if len(levels) < len(blocks):
            return None
        mean, is_first = mean_of(levels), not start
        # Frames lag their block by half a hop, and the last ones catch up.
        weight = stop - start + (is_last - is_first) * hop / 2 - (is_first + is_last) * FADE_LOSS * self._fade_samples
        return Span(
            sample_rate_hz=self._rate_hz,
            duration_s=(stop - start) / self._rate_hz,
            levels=levels,
            overlap_blocks=sum(block.start < measured for block in blocks),
            mean=mean,
            powers=reduce(np.add, (block.frames.powers for block in blocks)).astype(np.float64) * (2 / weight),
            lines=np.concatenate([block.frames.lines for block in with_lead_in]),
            kept_tiles=self._kept_tiles,
            offset=mean - (self._offset or 0.0),
            lead_samples=zone_start - with_lead_in[0].start + hop,
            zone_samples=stop - zone_start - hop * (not is_last),
            fade_samples=self._fade_samples,
            is_faded=(not zone_start, is_last),
        )


@lru_cache(maxsize=8)
def _fade_in(samples: int) -> np.ndarray:
    return sine_taper(2 * samples)[:samples] ** 2
