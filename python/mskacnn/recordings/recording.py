"""`Recording`: one channel of vibration, independent of its file format."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from mskacnn.errors import RecordingError

CHUNK_SAMPLES = 2**18
# The units of a speed recording. A tachometer may give more than one pulse per revolution.
RPM, PULSES_PER_MINUTE = "rpm", "pulses/min"
# A disputed recording's `defect` ends with `DISPUTE_PREFIX`, the cause, any likely sensors, and `DISPUTE_REMEDY`.
DISPUTE_PREFIX = "it is not known whether the channel is vibration: "
LIKELY_SENSORS_PREFIX = "; the likely sensors are "
DISPUTE_REMEDY = "; name the vibration channels with --channel, or in a plan"
RESULT_MARKER = "mskacnn_result"  # the root property or attribute of a file that holds results, not vibration

# Yields the samples from `start` up to `stop`, in chunks of bounded size.
type SampleSource = Callable[[int, int], Iterator[np.ndarray]]


def iter_array_chunks(samples: Any, start: int, stop: int) -> Iterator[np.ndarray]:
    for first in range(start, stop, CHUNK_SAMPLES):
        yield samples[first : min(first + CHUNK_SAMPLES, stop)]


@dataclass(frozen=True, kw_only=True, eq=False)
class Recording:
    """One channel's samples and metadata. Samples may stay in the file until they are read."""

    path: Path
    channel: str
    sample_rate_hz: float
    sample_count: int
    source: SampleSource = field(repr=False)
    group: str = ""
    unit: str | None = None  # as the file states it
    rpm: float | None = None
    sensitivity_mv_per_g: float | None = None  # from a manifest; takes precedence over the option
    start_time: datetime | None = None  # UTC
    simulated: bool = False
    defect: str | None = None  # if set, the reason that the recording can be scored but cannot pass
    is_disputed: bool = False  # it may not be vibration, so it cannot fail either; `defect` holds the reason

    @classmethod
    def from_samples(
        cls,
        samples: ArrayLike,
        sample_rate_hz: float,
        *,
        channel: str = "vibration",
        path: Path | str = "<memory>",
        **fields: Any,
    ) -> Recording:
        """Wrap `samples`, shape `[n]`, without copying. `fields` sets other attributes, such as `unit` and `rpm`.

        Raise `RecordingError` unless the samples are real numbers in one dimension and `sample_rate_hz` is positive.
        """
        array = np.asarray(samples)
        if array.ndim != 1 or array.dtype.kind not in "iuf":
            raise RecordingError(
                f"{path}: samples must be one row of real numbers, not {array.dtype} of shape {array.shape}."
            )
        if not 0 < sample_rate_hz < math.inf:
            raise RecordingError(f"{path}: sample_rate_hz must be a positive number, not {sample_rate_hz}.")
        source, rate_hz = partial(iter_array_chunks, array), float(sample_rate_hz)
        return cls(
            path=Path(path), channel=channel, sample_rate_hz=rate_hz, sample_count=len(array), source=source, **fields
        )

    @property
    def duration_s(self) -> float:
        return self.sample_count / self.sample_rate_hz

    def read_chunks(self, start: int = 0, stop: int | None = None) -> Iterator[np.ndarray]:
        """Yield the samples from index `start` up to `stop` in bounded memory, without reading earlier ones."""
        stop = self.sample_count if stop is None else min(stop, self.sample_count)
        return self.source(max(start, 0), stop) if start < stop else iter(())

    def read(self, start: int = 0, stop: int | None = None) -> np.ndarray:
        """Return the samples from index `start` up to `stop`. Raise `RecordingError` on a read error."""
        chunks = list(self.read_chunks(start, stop))
        return chunks[0] if len(chunks) == 1 else np.concatenate(chunks or [np.empty(0, np.float32)])

    def to_memory(self, start_s: float | None = None, stop_s: float | None = None) -> Recording:
        """Return the recording from `start_s` to `stop_s` with its samples in memory, independent of the file."""
        start = round((start_s or 0) * self.sample_rate_hz)
        stop = None if stop_s is None or stop_s == math.inf else round(stop_s * self.sample_rate_hz)
        samples = self.read(start, stop)
        start_time = self.start_time and self.start_time + timedelta(seconds=start / self.sample_rate_hz)
        source = partial(iter_array_chunks, samples)
        return replace(self, sample_count=len(samples), source=source, start_time=start_time)
