"""Cutting a gapless stream into a model's windows, independently of the chunk sizes."""

from collections import deque
from typing import NamedTuple

import numpy as np

from mskacnn.signals import StreamResampler, is_same_rate

_EMPTY = np.empty(0, np.float32)


class WindowBatch(NamedTuple):
    samples: np.ndarray  # [n, window_samples] at the model's rate
    spans: list[tuple[int, int]]  # (start, stop) of each window, in samples at the stream's rate
    raw: np.ndarray | list[np.ndarray]  # the stream's samples over those spans


class SampleBuffer:
    """The retained tail of a stream, indexed by stream position. Chunks are concatenated only when they are read."""

    def __init__(self) -> None:
        self._chunks: list[np.ndarray] = []
        self._start = self.stop = 0

    def append(self, samples: np.ndarray) -> None:
        self._chunks.append(samples)
        self.stop += len(samples)

    def read(self, start: int, stop: int) -> np.ndarray:
        if len(self._chunks) > 1:
            self._chunks = [np.concatenate(self._chunks)]
        return self._chunks[0][start - self._start : stop - self._start]

    def discard_before(self, position: int, *, min_discard_samples: int = 0) -> None:
        """Drop the samples before `position` if they number `min_discard_samples` or more. This copies the rest."""
        if position - self._start < min_discard_samples:
            return
        self._chunks = [self.read(position, self.stop).copy()]  # a view would keep the whole chunk alive
        self._start = position


class Windower:
    """A resampling splitter into non-overlapping windows. A last one, the tail, is aligned to the stream's end."""

    def __init__(self, *, window_samples: int, from_hz: float, to_hz: float) -> None:
        self._window_samples = window_samples
        self._resampler = None if is_same_rate(from_hz, to_hz) else StreamResampler(from_hz, to_hz)
        self._raw_per_sample = from_hz / to_hz if self._resampler else 1.0
        self._raw = SampleBuffer()
        self._resampled = SampleBuffer() if self._resampler else self._raw
        self._next_start = 0

    def push(self, samples: np.ndarray, *, last: bool = False) -> WindowBatch | None:
        """Return the windows that the float32 `samples` complete, if any. The caller may reuse `samples` afterwards."""
        resampled, length = self._resampled, self._window_samples
        if self._resampler:
            self._raw.append(samples.copy())
            samples = self._resampler.push(samples, last=last)
        count = (resampled.stop + len(samples) - self._next_start) // length
        resampled.append(samples if count else samples.copy())  # `discard_before` copies the remainder
        if not count:
            return None
        windows = self._cut_windows(self._next_start, count)
        self._next_start += count * length
        resampled.discard_before(self._next_start - length)  # the tail overlaps the last window
        if self._resampler:
            self._raw.discard_before(windows.spans[-1][0])
        return windows

    def finish(self) -> list[WindowBatch]:
        flushed = self.push(_EMPTY, last=True)
        has_tail = 0 < self._to_raw_position(self._next_start) < self._raw.stop
        tail = self._cut_windows(self._resampled.stop - self._window_samples, 1, is_tail=True) if has_tail else None
        return [windows for windows in (flushed, tail) if windows]

    def _cut_windows(self, start: int, count: int, *, is_tail: bool = False) -> WindowBatch:
        length = self._window_samples
        samples = self._resampled.read(start, start + count * length).reshape(count, length)
        starts = range(start, start + count * length, length)
        if not self._resampler:
            return WindowBatch(samples, [(first, first + length) for first in starts], samples)
        spans = [(self._to_raw_position(first), self._to_raw_position(first + length)) for first in starts]
        if is_tail:  # rounding must not leave the last raw samples unchecked
            spans = [(spans[0][0], self._raw.stop)]
        return WindowBatch(samples, spans, [self._raw.read(*span) for span in spans])

    def _to_raw_position(self, position: int) -> int:
        return min(round(position * self._raw_per_sample), self._raw.stop)


class RepeatDetector:
    """A detector of a stuck buffer that is longer than a window: its highest peak recurs bit for bit."""

    _PEAK_SAMPLES = 16
    _HISTORY_S = 4.0  # a longer loop holds enough signal to be scored by itself

    def __init__(self, window_s: float) -> None:
        self._peaks: deque[bytes] = deque(maxlen=max(4, int(self._HISTORY_S / window_s) + 1))
        self._last_position = -1

    def is_repeat(self, raw: np.ndarray, start: int) -> bool:
        peak = min(int(raw.argmax()), len(raw) - self._PEAK_SAMPLES)
        if start + peak == self._last_position:  # the tail window overlaps the one before it
            return False
        fingerprint = raw[peak : peak + self._PEAK_SAMPLES].tobytes()
        is_repeated = fingerprint in self._peaks
        self._peaks.append(fingerprint)
        self._last_position = start + peak
        return is_repeated
