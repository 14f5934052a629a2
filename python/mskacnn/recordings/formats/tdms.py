"""Read TDMS files. Samples are read in bulk, at the offsets that `nptdms_adapter` derives from the metadata."""

import io
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from nptdms import TdmsFile
from nptdms.timestamp import TdmsTimestamp

from mskacnn.recordings import contents
from mskacnn.recordings.channel_metadata import find_serial, inherit_properties
from mskacnn.recordings.contents import FILE_CHANGED, TRUNCATED, FileContents, StoredChannel, UnreadableError
from mskacnn.recordings.conventions import Field, find_keys, get_field, normalize_keys
from mskacnn.recordings.formats import nptdms_adapter
from mskacnn.recordings.formats.nptdms_adapter import BLOCK_BYTES, Stream, StridedSlice
from mskacnn.recordings.recording import CHUNK_SAMPLES

_EPOCH_1904_S = -2_082_844_800
_MAX_BUFFERED_SAMPLES = 2**22  # summed over all channels of one pass
_MAX_SCALES = 1000

type Properties = dict[str, Any]


def read_contents(path: Path, encoding: str) -> FileContents:
    with path.open("rb") as file:
        tag = file.read(4)
        if tag == b"TDSh":
            raise UnreadableError("is a TDMS index, which holds no samples. Give the .tdms file beside it.")
        if tag != b"TDSm":
            raise UnreadableError("does not begin as a TDMS file does. Check its type, or copy it again.")
        tdms = _TdmsReader(path, file, encoding)
    channels = list(tdms.streams_by_channel)
    if not channels and tdms.layout.defect:
        raise UnreadableError("is cut short before its first sample. Wait until it is written, or copy it again.")
    is_short = any(channel.count < channel.properties.get("mskacnnsamplecount", 0) for channel in channels)
    root = normalize_keys(tdms.layout.properties.get("/", {}))
    serial = find_serial({"serial": root.get("serial", "")}) or find_serial(root)  # the documented key is the part's
    return FileContents(channels, tdms.layout.defect or (TRUNCATED if is_short else None), tdms.read_channels, serial)


def _get_file_version(file: BinaryIO) -> tuple[int, int]:
    status = os.fstat(file.fileno())
    return status.st_size, status.st_mtime_ns


class _TdmsReader:
    def __init__(self, path: Path, file: BinaryIO, encoding: str) -> None:
        self._path, self._absolute_path, self._version = path, path.absolute(), _get_file_version(file)
        self.layout = nptdms_adapter.read_layout(file, encoding)
        self.streams_by_channel: dict[StoredChannel, list[Stream]] = {}
        self._scaling_by_channel: dict[StoredChannel, Any] = {}
        streams: dict[str, list[Stream]] = {}
        for stream in self.layout.counts:
            streams.setdefault(stream[0], []).append(stream)
        for object_path in self.layout.properties:
            if (names := nptdms_adapter.parse_object_path(object_path)).is_channel:
                self._add_channel(object_path, names, streams.get(object_path, []))

    def _add_channel(self, object_path: str, names: Any, streams: list[Stream]) -> None:
        layout = self.layout
        own, group, root = (layout.properties.get(path, {}) for path in (object_path, names.group_path(), "/"))
        first_values = layout.first_values.get(object_path, {})
        own_properties = self._get_properties(object_path)
        inherited = inherit_properties(self._get_properties("/"), self._get_properties(names.group_path()))
        properties = inherit_properties(inherited, own_properties)
        if isinstance(start := properties.get("wfstarttime"), TdmsTimestamp):
            with suppress(OverflowError):  # only a `datetime` counts as a start time
                properties["wfstarttime"] = start.as_datetime()
        channel = StoredChannel(
            group=names.group,
            name=names.channel,
            count=min((layout.counts[stream] for stream in streams), default=0),
            dtype=layout.dtypes.get(object_path, np.dtype(float)),
            source=lambda start, stop: (chunk for _, chunk in self.read_channels([channel], start, stop)),
            properties=properties,
            shares_unit=not find_keys(own_properties, Field.UNIT),
            segment_starts=layout.segment_starts.get(object_path, ()),
            error=_describe_property_change(first_values, own),
        )
        if channel.dtype.kind == "O":
            channel.text_reader = partial(self._read_first_texts, names)
        self.streams_by_channel[channel] = streams
        try:
            self._scaling_by_channel[channel] = _find_scaling(own, group, root, streams, channel.dtype)
        except UnreadableError as error:
            channel.error = str(error)

    def _get_properties(self, object_path: str) -> dict[str, Any]:
        """Return an object's normalized properties. If rewritten, the first start time and both speeds are kept."""
        properties = normalize_keys(self.layout.properties.get(object_path, {}))
        for name, first in normalize_keys(self.layout.first_values.get(object_path, {})).items():
            if name in ("wfstarttime", "wfstartoffset"):
                properties[name] = first
            elif get_field(name) is Field.SPEED:
                properties[f"earlier{name}"] = first
        return properties

    def _read_first_texts(self, names: Any) -> list[str]:
        if self.layout.defect:  # npTDMS may fail on the file, which cannot pass anyway
            return []
        reader_type = io.BufferedReader
        if self.layout.code_page:
            reader_type = nptdms_adapter.build_code_page_stream(reader_type, self.layout.code_page)
        with contents.wrap_read_errors(self._path), reader_type(io.FileIO(self._absolute_path)) as file:
            return list(TdmsFile.open(file)[names.group][names.channel].read_data(0, 64, scaled=False))

    def read_channels(
        self, channels: Sequence[StoredChannel], start: int = 0, stop: int | None = None
    ) -> Iterator[tuple[int, np.ndarray]]:
        """Yield `(index into channels, chunk)`. Small segments are concatenated, to bound the per-chunk overhead."""
        target_count = min(CHUNK_SAMPLES * 3 // 4, _MAX_BUFFERED_SAMPLES // max(len(channels), 1))
        indices = {stream: i for i, channel in enumerate(channels) for stream in self.streams_by_channel[channel]}
        stops = {stream: channels[index].count if stop is None else stop for stream, index in indices.items()}
        buffers: dict[Stream, list[np.ndarray]] = {stream: [] for stream in indices}
        counts = dict.fromkeys(indices, 0)

        def flush_channel(index: int, min_count: int) -> Iterator[tuple[int, np.ndarray]]:
            streams = self.streams_by_channel[channels[index]]
            count = min((counts[stream] for stream in streams), default=0)
            if count >= min_count:
                raw = {}
                for stream in streams:
                    values = buffers[stream][0] if len(buffers[stream]) == 1 else np.concatenate(buffers[stream])
                    raw[stream[1]] = values[:count]
                    buffers[stream] = [values[count:]] if len(values) > count else []
                    counts[stream] = len(values) - count
                scaling = self._scaling_by_channel[channels[index]]
                yield index, raw[None] if scaling is None else nptdms_adapter.apply_scaling(scaling, raw)

        with contents.wrap_read_errors(self._path), self._absolute_path.open("rb", buffering=2**16) as file:
            for stream, values in self._read_streams(file, start, stops):
                buffers[stream].append(values)
                counts[stream] += len(values)
                if counts[stream] >= target_count:
                    yield from flush_channel(indices[stream], target_count)
            for index in range(len(channels)):
                yield from flush_channel(index, 1)
            if _get_file_version(file) != self._version:
                raise UnreadableError(FILE_CHANGED)

    def _read_streams(
        self, file: BinaryIO, start: int, stops: dict[Stream, int]
    ) -> Iterator[tuple[Stream, np.ndarray]]:
        """Yield each stream's values from `start` to its stop, in file order, reading only the blocks needed."""
        offsets = {stream: 0 for stream, stop in stops.items() if start < stop}
        buffer = np.empty(min(BLOCK_BYTES, self._version[0]), np.uint8)
        position = 0
        for pattern, repeats in self.layout.runs:
            if not offsets:
                return
            counts = [(stream, count) for stream, count in pattern.counts.items() if stream in offsets]
            if counts:
                first = max(0, min([(start - offsets[stream]) // count for stream, count in counts]))
                last = min(repeats, max([-((offsets[stream] - stops[stream]) // count) for stream, count in counts]))
                step = max(1, BLOCK_BYTES // pattern.size)
                for repeat in range(first, last, step):
                    batch = min(step, last - repeat)
                    if batch * pattern.size > len(buffer):
                        buffer = np.empty(batch * pattern.size, np.uint8)
                    file.seek(position + repeat * pattern.size)
                    if file.readinto(buffer[: batch * pattern.size]) < batch * pattern.size:  # type: ignore[attr-defined]
                        raise UnreadableError(FILE_CHANGED)
                    for stream, count in counts:
                        values = _gather_values(buffer, batch, pattern.size, pattern.slices[stream])
                        base = offsets[stream] + repeat * count
                        yield stream, values[max(0, start - base) : max(0, stops[stream] - base)]
                for stream, count in counts:
                    offsets[stream] += repeats * count
                    if offsets[stream] >= stops[stream]:
                        del offsets[stream]
            position += repeats * pattern.size


def _find_scaling(own: Properties, group: Properties, root: Properties, streams: list[Stream], dtype: np.dtype) -> Any:
    """Return a channel's scaling or None. Raise `UnreadableError` where npTDMS would return raw counts as scaled."""
    is_raw = bool(streams) and streams[0][1] is not None
    if not (streams and dtype.kind in "iuf" and (is_raw or any("Scale" in name for name in chain(own, group, root)))):
        return None
    declares_scale = own.get("NI_Scaling_Status") != "scaled" and any(name.endswith("]_Scale_Type") for name in own)
    needs_scaling = is_raw or (declares_scale and own.get("NI_Number_Of_Scales") != 0)
    with suppress(Exception):  # npTDMS raises arbitrary exception types for an invalid scale
        if int(own.get("NI_Number_Of_Scales", 0)) <= _MAX_SCALES:
            scaling = nptdms_adapter.build_scaling(own, group, root, streams)
            if scaling is not None or not needs_scaling:
                return scaling
    raise UnreadableError("its raw counts come with a scale that cannot be applied. Log scaled data instead.")


def _gather_values(buffer: np.ndarray, repeats: int, pattern_bytes: int, slices: list[StridedSlice]) -> np.ndarray:
    """Copy one stream's values out of `repeats` patterns in `buffer`, in native byte order."""
    parts = []
    for offset, dtype, rows, row_bytes, chunks, chunk_bytes in slices:
        view: Any = np.ndarray((repeats, chunks, rows), dtype, buffer, offset, (pattern_bytes, chunk_bytes, row_bytes))
        values = _to_datetime64(view) if dtype.names else view.astype(dtype.newbyteorder("="), order="C")
        parts.append(values.reshape(repeats, -1))
    return (parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)).reshape(-1)


def _to_datetime64(stamps: np.ndarray) -> np.ndarray:
    seconds, fractions = sorted((stamps["f0"], stamps["f1"]), key=lambda part: part.dtype.kind)
    return ((seconds + _EPOCH_1904_S) * 10**9 + np.rint(fractions * (1e9 / 2**64)).astype(np.int64)).view("M8[ns]")


def _describe_property_change(first_values: dict[str, Any], last_values: dict[str, Any]) -> str | None:
    """Return an error if the increment, unit or scale changes, since TDMS applies the last value to all samples."""
    for name, first in first_values.items():
        last = last_values[name]
        if name == "wf_increment":
            are_floats = isinstance(first, float) and isinstance(last, float)
            if first == 1.0 or (are_floats and abs(first - last) < 1e-6 * abs(last)):
                continue
        elif not (name.startswith("NI_Scale[") or (name == "unit_string" and first)):
            continue
        return f"its {name} changes from {first!r} to {last!r} within the file. Log each acquisition to its own file."
    return None
