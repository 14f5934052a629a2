"""Write recordings as TDMS waveforms that LabVIEW and DIAdem can open."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import UTC
from pathlib import Path
from typing import Any

import numpy as np
from nptdms import ChannelObject, GroupObject, RootObject, TdmsWriter

from mskacnn.errors import OutputError
from mskacnn.files import MAX_NAME_LENGTH, exists, is_file, write_file_atomically
from mskacnn.recordings.recording import DISPUTE_PREFIX, DISPUTE_REMEDY, LIKELY_SENSORS_PREFIX, Recording

TDMS_VERSION = 4713  # NI's tools do not read npTDMS's default version reliably
_DEFAULT_GROUP = "Recording"
_NO_START_TIME = np.datetime64("1904-01-01", "us")  # LabVIEW's zero, which it shows as relative time


def write_tdms(
    path: Path | str,
    recordings: Iterable[Recording],
    *,
    properties: Mapping[str, Any] | None = None,
    channel_properties: Sequence[Mapping[str, Any]] | None = None,
    chunks: Iterable[tuple[int, np.ndarray]] | None = None,
    advance: Callable[[float], None] = lambda samples: None,
) -> None:
    """Stream each recording into a channel of its `group`, and replace `path` atomically.

    `properties` are set on the root, and `channel_properties` on the recordings in order; None values are omitted.
    `chunks`, such as `RecordingFile.chunks()`, supplies all samples in one pass. `advance` is called with the length of
    each chunk. Raise `OutputError` if two recordings have the same name, or if `path` is one of their sources.
    """
    path, recordings = Path(path), list(recordings)
    names = [(r.group or _DEFAULT_GROUP, r.channel.removeprefix(f"{r.group}/" if r.group else "")) for r in recordings]
    if len(set(names)) < len(names):
        raise OutputError(f"{path}: two recordings have the same group and channel name. Rename one.")
    if is_file(path) and any(is_file(r.path) and path.samefile(r.path) for r in recordings):
        raise OutputError(f"{path}: is the recording itself, which is never overwritten. Choose another name.")
    extras = channel_properties or [{}] * len(recordings)
    if chunks is None:
        chunks = ((index, chunk) for index, recording in enumerate(recordings) for chunk in recording.read_chunks())

    with write_file_atomically(path) as temporary, TdmsWriter(str(temporary), version=TDMS_VERSION) as writer:
        objects = [RootObject(_to_tdms_properties({"name": path.stem, **(properties or {})}))]
        objects += [GroupObject(group) for group in dict.fromkeys(group for group, _ in names)]
        for name, recording, extra in zip(names, recordings, extras, strict=True):
            empty = np.empty(0, _get_storage_dtype(recording.read(0, 1)))
            waveform = build_waveform_properties(recording, 0) | _to_tdms_properties(extra)
            objects.append(ChannelObject(*name, empty, waveform))
        writer.write_segment(objects)
        started: set[int] = set()
        for index, chunk in (item for item in chunks if len(item[1])):
            samples = np.ascontiguousarray(chunk, _get_storage_dtype(chunk))
            first = {} if index in started else {"wf_samples": len(chunk)}
            writer.write_segment([ChannelObject(*names[index], samples, first)])
            started.add(index)
            advance(len(chunk))
        remove_index_file(path)


def remove_index_file(path: Path) -> None:
    """Delete the `.tdms_index` of `path`, which NI's tools would still trust after the file is replaced."""
    index_file = path.with_name(f"{path.name}_index")
    if len(os.fsencode(index_file.name)) <= MAX_NAME_LENGTH and exists(index_file, follow_symlinks=False):
        index_file.unlink()


def _get_storage_dtype(samples: np.ndarray) -> np.dtype:
    if samples.dtype.kind == "f":
        return np.dtype("<f4" if samples.dtype.itemsize <= 4 else "<f8")
    return samples.dtype.newbyteorder("<")


def build_waveform_properties(recording: Recording, first_chunk_samples: int) -> dict[str, Any]:
    """Return a recording's channel properties for npTDMS. `first_chunk_samples` becomes `wf_samples`."""
    defect, _, dispute = (recording.defect or "").partition(DISPUTE_PREFIX)
    dispute = dispute.removesuffix(DISPUTE_REMEDY).partition(LIKELY_SENSORS_PREFIX)[0]
    properties = {
        "wf_start_time": recording.start_time or _NO_START_TIME,
        "wf_start_offset": 0.0,
        "wf_increment": 1 / recording.sample_rate_hz,
        "wf_samples": min(first_chunk_samples, 2**31 - 1),
        "wf_xname": "Time",
        "wf_xunit_string": "s",
        "unit_string": recording.unit,
        "rpm": None if recording.rpm is None else float(recording.rpm),
        "simulated": recording.simulated or None,
        "mskacnn_defect": defect.removesuffix("; and ") or None,  # a copy of a truncated file keeps its defect
        "mskacnn_dispute": dispute or None,  # selecting it by name still clears it
        "mskacnn_sample_count": recording.sample_count,  # reveals truncation at a segment boundary
    }
    return _to_tdms_properties(properties)


def _to_tdms_properties(properties: Mapping[str, Any]) -> dict[str, Any]:
    def convert_value(value: Any) -> Any:
        if getattr(value, "tzinfo", None):
            return value.astimezone(UTC).replace(tzinfo=None)
        return str(value).encode(errors="replace").decode() if isinstance(value, str | Path) else value

    return {name: convert_value(value) for name, value in properties.items() if value is not None}
