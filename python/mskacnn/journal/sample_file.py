"""A part's raw samples as TDMS, written segment by segment so that memory does not grow with the part."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from nptdms import ChannelObject, GroupObject, RootObject, TdmsFile, TdmsWriter

from mskacnn.errors import JournalError
from mskacnn.files import exists
from mskacnn.journal.database import build_write_error
from mskacnn.journal.records import UNFINISHED_REASON, Record
from mskacnn.recordings import Recording, build_waveform_properties
from mskacnn.recordings.tdms_writer import TDMS_VERSION
from mskacnn.scoring import PartSetup, Signal

_GROUP = "vibration"
_SEGMENT_BYTES = 2**20
# Segments are synced while a part runs, so that its verdict waits only for the last one.
_sync_executor = ThreadPoolExecutor(64)


def get_tdms_path(signal: Signal) -> tuple[str, str]:
    """Return the group and channel names of `signal`. Each step is a group, so the file reads as the part did."""
    return signal.step or _GROUP, signal.sensor or signal.name


class SampleFile:
    """A writer of the samples that were received. Gaps are omitted, and the journal's record lists them."""

    def __init__(self, path: Path, setup: PartSetup, record: Record) -> None:
        self.path, self._setup, self._record = path, setup, record
        self._dtypes: dict[int, np.dtype] = {}  # by channel; the first chunk decides, as TDMS allows only one
        self._pending = [bytearray() for _ in setup.signals]
        self._pending_bytes = 0
        self._sample_counts = [0] * len(setup.signals)
        self._started_channels: set[int] = set()
        self._file: BinaryIO | None = None
        self._sync_future: Future[None] | None = None

    def append(self, channel: int, samples: np.ndarray) -> None:
        stored = samples.astype(self._dtypes.setdefault(channel, samples.dtype), copy=False)
        self._pending[channel] += stored.data
        self._pending_bytes += stored.nbytes
        self._sample_counts[channel] += len(stored)
        if self._pending_bytes >= _SEGMENT_BYTES:
            with self._translate_errors():
                file = self._write_segment(UNFINISHED_REASON)
                if self._sync_future is None or self._sync_future.done():  # no chunk waits for a slow disk
                    self._await_sync()
                    self._sync_future = _sync_executor.submit(os.fsync, file.fileno())

    def finish(self, defect: str) -> int:
        """Write the last segment with its `defect`, sync the file and return its size in bytes."""
        with self._translate_errors():
            file = self._write_segment(defect)
            os.fsync(file.fileno())
            self._await_sync()
            if not (exists(self.path) and os.path.samestat(status := os.fstat(file.fileno()), self.path.stat())):
                raise OSError("it was deleted or moved while its part ran")
        self.close()
        return status.st_size

    def close(self) -> None:
        if self._sync_future is not None:
            wait([self._sync_future])  # it still uses the file
        if self._file is not None:
            with suppress(OSError):
                self._file.close()

    def _await_sync(self) -> None:
        """Wait for the background sync and raise its error, since the OS may report lost data to one `fsync` only."""
        if self._sync_future is not None:
            self._sync_future.result()

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # whatever the cause, the part must end in `error` and release its session
            raise build_write_error(self.path, error) from error

    def _write_segment(self, defect: str) -> BinaryIO:
        if self._file is None:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self._file = self.path.open("xb")
        record = self._record
        root_properties = {"part_id": record.part_id, "serial": record.serial, "station": record.station}
        tdms_paths = [get_tdms_path(signal) for signal in self._setup.signals]
        objects = [RootObject(root_properties), *map(GroupObject, dict.fromkeys(group for group, _ in tdms_paths))]
        for index, pending in enumerate(self._pending):
            if index in self._dtypes:
                samples = np.frombuffer(pending, self._dtypes[index])
                properties = {} if index in self._started_channels else self._build_properties(index)
                # A segment's properties override earlier ones, so only a finished file has no defect.
                properties |= {"mskacnn_sample_count": self._sample_counts[index], "mskacnn_defect": defect}
                self._started_channels.add(index)
                objects.append(ChannelObject(*tdms_paths[index], samples, properties))
        self._pending, self._pending_bytes = [bytearray() for _ in self._pending], 0
        TdmsWriter(self._file, version=TDMS_VERSION).write_segment(objects)
        self._file.flush()
        return self._file

    def _build_properties(self, index: int) -> dict[str, Any]:
        """Return the waveform properties for the first segment of channel `index`."""
        signal = self._setup.signals[index]
        recording = Recording(
            path=self.path,
            channel=signal.name,
            sample_rate_hz=signal.sample_rate_hz,
            sample_count=self._sample_counts[index],
            source=lambda start, stop: iter(()),
            unit=signal.unit,
            rpm=signal.rpm,
            start_time=datetime.fromisoformat(self._record.started_utc),
            simulated=signal.simulated,
        )
        return build_waveform_properties(recording, recording.sample_count)


def read_samples(path: Path, signals: Sequence[Signal]) -> Iterator[tuple[int, np.ndarray]]:
    """Yield each chunk with its index into `signals`, in bounded memory. Raise `JournalError` if it is unreadable."""
    # Sample files are never rewritten, and those of release 0.1 have all channels in one group.
    index_by_path = {(_GROUP, signal.name): index for index, signal in enumerate(signals)}
    index_by_path |= {get_tdms_path(signal): index for index, signal in enumerate(signals)}
    try:
        with path.open("rb") as handle, TdmsFile.open(handle) as file:
            for segment in file.data_chunks():
                for group in segment.groups():
                    for channel in group.channels():
                        if (index := index_by_path.get((group.name, channel.name))) is None:
                            raise ValueError(f"it has a channel {channel.name!r} that is not in the record")
                        yield index, channel[:]
    except Exception as error:  # npTDMS has no exception class of its own
        cause = getattr(error, "strerror", None) or error
        raise JournalError(f"{path}: cannot be read ({cause}). Restore it from a backup.") from error
