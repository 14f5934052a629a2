"""What each format's reader returns (all channels as stored, before any is selected), its errors and size limits."""

import os
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from mskacnn.errors import MskacnnError, RecordingError
from mskacnn.recordings.recording import SampleSource, iter_array_chunks

FILE_CHANGED = "changed while it was read. Wait until it has been written, and try again."
TRUNCATED = "the file is cut short, or was still being written"
_TEXT_PREVIEW_COUNT = 64
# Size limits, so that a small file cannot exhaust memory or CPU time.
MAX_CHANNELS = 20_000
TOO_MANY_CHANNELS = f"holds more than {MAX_CHANNELS:,} channels. Split it into smaller files."
_MIN_LIMIT_BYTES = 2**26
_MAX_COMPRESSION_RATIO = 100  # vibration compresses to about half; only constant data reaches this ratio
CELL_BYTES = 32  # the size charged for each cell of a text table
OBJECT_BYTES = 512  # the size charged for each MATLAB cell or struct, which becomes a Python object


class UnreadableError(Exception):
    """A cause and its remedy. The code that catches it prepends the name of the file or channel."""


@contextmanager
def wrap_read_errors(path: Path) -> Iterator[None]:
    """Convert any exception raised while reading `path` to a `RecordingError` that names the file."""
    try:
        yield
    except MskacnnError:
        raise
    except UnreadableError as error:
        raise RecordingError(f"{path}: {error}") from error
    except MemoryError as error:
        raise RecordingError(f"{path}: does not fit in memory. Save it as TDMS, which is read in chunks.") from error
    except Exception as error:  # format libraries raise arbitrary exception types on corrupt data
        if isinstance(error, OSError) and error.errno:
            remedy = "Check the path, and that no program has it locked."
            raise RecordingError(f"{path}: cannot be read ({os.strerror(error.errno)}). {remedy}") from error
        raise RecordingError(
            f"{path}: is damaged, or is not a {path.suffix} file ({str(error)[:200] or type(error).__name__}). "
            "Copy it again from its source, or record the part again."
        ) from error


class DecompressionLimit:
    """The bytes that the contents of a file may occupy: 100 times its size, and at least 64 MB."""

    def __init__(self, path: Path) -> None:
        self._file_bytes = path.stat().st_size
        self._limit_bytes = self.remaining_bytes = max(_MIN_LIMIT_BYTES, _MAX_COMPRESSION_RATIO * self._file_bytes)

    def reserve_bytes(self, claimed_bytes: int) -> None:
        """Subtract `claimed_bytes` before they are read. Raise `UnreadableError` if the limit is exceeded."""
        self.remaining_bytes -= claimed_bytes
        if self.remaining_bytes < 0:
            raise UnreadableError(
                f"has {self._file_bytes:,} bytes, but claims to hold more than the {self._limit_bytes // 2**20:,} MB "
                "that such a file may decompress to. Its samples are missing, or nearly constant. "
                "Record the part again, or save it without compression."
            )


@dataclass(kw_only=True, eq=False)
class StoredChannel:
    """A channel of any data type as the file stores it, with `count` values."""

    name: str
    count: int
    dtype: np.dtype
    source: SampleSource
    group: str = ""
    properties: dict[str, Any] = field(default_factory=dict)  # including inherited ones; keys from `normalize_key`
    shares_unit: bool = False  # the unit is inherited from the group or file, so it may be for other channels
    text_reader: Callable[[], Sequence[str]] | None = None  # for text that `source` does not yield
    error: str | None = None  # the reason that its samples cannot be read
    skip_reason: str | None = None  # if set, the channel is read only when requested by name
    known_rates_hz: Collection[float] = ()  # fallback if nothing else states a rate; several if ambiguous
    segment_starts: Sequence[float] = ()  # flattened (samples written so far, stated start time in s) pairs

    @classmethod
    def from_array(cls, name: str, samples: np.ndarray, **fields: Any) -> StoredChannel:
        source = partial(iter_array_chunks, samples)
        return cls(name=name, count=len(samples), dtype=samples.dtype, source=source, **fields)

    @property
    def full_name(self) -> str:
        return f"{self.group}/{self.name}" if self.group else self.name

    def read_values(self, start: int, stop: int) -> np.ndarray:
        return np.concatenate(list(self.source(start, min(stop, self.count))))

    def read_first_texts(self) -> Sequence[str]:
        """Return the first values of a text channel as strings."""
        if self.text_reader:
            return self.text_reader()
        values = self.read_values(0, _TEXT_PREVIEW_COUNT).tolist() if self.count and not self.error else []
        return [value.decode(errors="replace") if isinstance(value, bytes) else str(value) for value in values]


def _read_sequentially(channels: Sequence[StoredChannel]) -> Iterator[tuple[int, np.ndarray]]:
    for index, channel in enumerate(channels):
        for chunk in channel.source(0, channel.count):
            yield index, chunk


@dataclass
class FileContents:
    channels: list[StoredChannel]
    defect: str | None = None  # the reason that no recording of this file can pass
    read_channels: Callable[[Sequence[StoredChannel]], Iterator[tuple[int, np.ndarray]]] = _read_sequentially
    serial: str | None = None  # the part's serial number, if the file states one

    def check_size(self, path: Path) -> None:
        """Raise `UnreadableError` for too many channels, or for more samples than the file at `path` can hold."""
        if len(self.channels) > MAX_CHANNELS:
            raise UnreadableError(TOO_MANY_CHANNELS)
        DecompressionLimit(path).reserve_bytes(sum(channel.count for channel in self.channels if not channel.error))
