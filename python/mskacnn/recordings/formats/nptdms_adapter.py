"""The only module that uses npTDMS's internals: segment metadata, object paths and scaling.

npTDMS keeps one object per segment, and reads segments one at a time. Loggers repeat the same header, so a file is
represented here as runs of a repeating byte pattern: memory use is independent of the segment count, and thousands of
segments are read in one call.
"""

import io
import logging
import os
from array import array
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import accumulate, islice
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from nptdms import types
from nptdms.base_segment import RawChannelDataChunk
from nptdms.common import ObjectPath, toc_properties
from nptdms.daqmx import DigitalLineScaler, get_buffer_dimensions
from nptdms.log import log_manager
from nptdms.reader import TdmsReader
from nptdms.scaling import get_scaling
from nptdms.tdms_segment import TdmsSegment
from nptdms.timestamp import TdmsTimestamp

from mskacnn.recordings.contents import MAX_CHANNELS, TOO_MANY_CHANNELS, TRUNCATED, UnreadableError

_MAX_PATTERN_BYTES = 2**18
BLOCK_BYTES = 2**20
_MAX_CYCLE_SEGMENTS = 128
_MAX_METADATA_BYTES = 2**26
_LEAD_IN_BYTES = 28
_TIMESTAMP_DTYPE_BY_BYTE_ORDER = {"<": np.dtype("<u8,<i8"), ">": np.dtype(">i8,>u8")}
_DECODED_DTYPE_BY_TYPE: dict[Any, Any] = {types.TimeStamp: "M8[ns]", types.DaqMxRawData: float, types.Boolean: bool}

# An object's path and, for DAQmx raw data, the ID of one of its scalers.
type Stream = tuple[str, int | None]

log_manager.set_level(logging.ERROR)  # this package reports the same problems, with the file name
parse_object_path = lru_cache(maxsize=1024)(ObjectPath.from_string)  # the files of a batch repeat the same paths


class StridedSlice(NamedTuple):
    """The positions of one stream's values in a pattern: `chunks` times `rows` values, with strides in bytes."""

    offset: int
    dtype: np.dtype
    rows: int
    row_bytes: int
    chunks: int = 1
    chunk_bytes: int = 0


@dataclass(eq=False)
class BytePattern:
    """`size` bytes that may repeat in the file, and the positions of each stream's values in them."""

    size: int
    slices: dict[Stream, list[StridedSlice]]

    def __post_init__(self) -> None:
        self.counts = {stream: sum(s.rows * s.chunks for s in slices) for stream, slices in self.slices.items()}


class PatternRun(NamedTuple):
    pattern: BytePattern
    repeats: int


class _RowBlock(NamedTuple):
    """Rows of equal width: one contiguous channel, all interleaved channels, or one DAQmx buffer."""

    rows: int
    row_bytes: int
    columns: tuple[tuple[Stream, int, np.dtype], ...]  # (stream, byte offset in the row, dtype)


@dataclass
class TdmsLayout:
    runs: list[PatternRun] = field(default_factory=list)  # contiguous, from the file's first byte
    properties: dict[str, dict[str, Any]] = field(default_factory=dict)  # by object path, in the file's order
    first_values: dict[str, dict[str, Any]] = field(default_factory=lambda: defaultdict(dict))  # if rewritten
    dtypes: dict[str, np.dtype] = field(default_factory=dict)
    counts: Counter[Stream] = field(default_factory=Counter)
    # By object path; see `StoredChannel.segment_starts`.
    segment_starts: dict[str, array] = field(default_factory=lambda: defaultdict(lambda: array("d")))
    code_page: str | None = None  # set if some text is not UTF-8
    defect: str | None = None


class _NotUtf8Error(UnreadableError):
    """npTDMS has put replacement characters in a name or a property."""


def _split_segment(segment: Any) -> tuple[tuple[PatternRun, ...], int]:
    """Return the runs that cover `segment`, and the number of data bytes that belong to no known channel."""
    blocks = _list_row_blocks(segment)
    header_bytes = segment.data_position - segment.position
    data_bytes = segment.next_segment_pos - segment.data_position
    if segment.final_chunk_lengths_override is None or segment.segment_incomplete or len(blocks) == 1:
        return _build_runs(header_bytes, data_bytes, blocks), 0
    # The segment declares a short last chunk, and nothing states how the channels divide it.
    unread = data_bytes % sum(block.rows * block.row_bytes for block in blocks)
    return (*_build_runs(header_bytes, data_bytes - unread, blocks), _build_skip_run(unread)), unread


def _get_channel_dtype(item: Any) -> np.dtype:
    if hasattr(item, "daqmx_metadata") and isinstance(item.daqmx_metadata.scalers[0], DigitalLineScaler):
        return np.dtype(bool)
    return np.dtype(_DECODED_DTYPE_BY_TYPE.get(item.data_type, item.data_type.nptype or object))


@lru_cache
def _get_stored_dtype(data_type: Any, byte_order: str) -> np.dtype | None:
    if data_type is types.TimeStamp:
        return _TIMESTAMP_DTYPE_BY_BYTE_ORDER[byte_order]
    return None if data_type.nptype is None else np.dtype(data_type.nptype).newbyteorder(byte_order)


def _list_row_blocks(segment: Any) -> tuple[_RowBlock, ...]:
    """Return the row blocks of one chunk of `segment`, in storage order."""
    order = ">" if segment.toc_mask & toc_properties["kTocBigEndian"] else "<"
    items = [item for item in segment.ordered_objects if item.has_data]
    if segment._have_daqmx_objects():
        return tuple(
            _RowBlock(rows, row_bytes, tuple(_list_daqmx_columns(items, buffer, row_bytes, order)))
            for buffer, (rows, row_bytes) in enumerate(get_buffer_dimensions(items))
            if rows
        )
    blocks = []
    for item in (item for item in items if item.number_values):
        if (dtype := _get_stored_dtype(item.data_type, order)) is None:  # text, which is skipped
            blocks.append(_RowBlock(1, item.data_size, ()))
        else:
            blocks.append(_RowBlock(item.number_values, dtype.itemsize, (((item.path, None), 0, dtype),)))
    if len(blocks) < 2 or not segment._have_interleaved_data():
        return tuple(blocks)
    if len({block.rows for block in blocks}) > 1:
        raise ValueError("interleaved channels differ in length")
    columns, row_bytes = [], 0
    for block in blocks:
        columns += [(stream, row_bytes, dtype) for stream, _, dtype in block.columns]
        row_bytes += block.row_bytes
    return (_RowBlock(blocks[0].rows, row_bytes, tuple(columns)),)


def _list_daqmx_columns(items: list[Any], buffer: int, row_bytes: int, order: str) -> Iterator[tuple[Stream, int, Any]]:
    for item in items:
        for scaler in item.daqmx_metadata.scalers:
            if scaler.raw_buffer_index == buffer and not isinstance(scaler, DigitalLineScaler):
                if scaler.byte_offset() + scaler.data_type.size > row_bytes:
                    raise ValueError("a DAQmx channel lies outside its buffer")
                scaler_id = scaler.scale_id if item.data_type is types.DaqMxRawData else None
                yield (item.path, scaler_id), scaler.byte_offset(), _get_stored_dtype(scaler.data_type, order)


def _build_skip_run(size: int) -> PatternRun:
    return PatternRun(BytePattern(size, {}), 1)


def _build_pattern(header_bytes: int, blocks: tuple[_RowBlock, ...], chunks: int) -> BytePattern:
    chunk_bytes = sum(block.rows * block.row_bytes for block in blocks)
    slices, start = {}, header_bytes
    for rows, row_bytes, columns in blocks if chunks else ():
        for stream, offset, dtype in columns if rows else ():
            slices[stream] = [StridedSlice(start + offset, dtype, rows, row_bytes, chunks, chunk_bytes)]
        start += rows * row_bytes
    return BytePattern(header_bytes + chunks * chunk_bytes, slices)


@lru_cache(maxsize=4096)
def _build_runs(header_bytes: int, data_bytes: int, blocks: tuple[_RowBlock, ...]) -> tuple[PatternRun, ...]:
    """Cover a segment with runs: one pattern if small, else repeated chunks, or rows of a large or partial chunk."""
    if len(blocks) == 1 and blocks[0].row_bytes:  # chunk boundaries do not matter
        blocks = (blocks[0]._replace(rows=max(1, data_bytes // blocks[0].row_bytes)),)
    chunk_bytes = sum(block.rows * block.row_bytes for block in blocks)
    chunks, remainder = divmod(data_bytes, chunk_bytes) if chunk_bytes else (0, data_bytes)
    if not remainder and header_bytes + data_bytes <= _MAX_PATTERN_BYTES:
        return (PatternRun(_build_pattern(header_bytes, blocks, chunks), 1),)
    runs = [_build_skip_run(header_bytes)]
    row_runs = [PatternRun(_build_pattern(0, (block._replace(rows=1),), 1), block.rows) for block in blocks]
    is_small = chunk_bytes <= _MAX_PATTERN_BYTES
    runs += [PatternRun(_build_pattern(0, blocks, 1), chunks)] if is_small else row_runs * chunks
    for row, rows in row_runs:
        row_count = min(rows, remainder // max(row.size, 1))
        runs.append(PatternRun(row, row_count))
        remainder -= row_count * row.size
        if row_count < rows:
            break
    return tuple(run for run in (*runs, _build_skip_run(remainder)) if run.repeats and run.pattern.size)


@lru_cache(maxsize=256)
def _join_patterns(patterns: tuple[BytePattern, ...]) -> BytePattern:
    if len(patterns) == 1:
        return patterns[0]
    slices: dict[Stream, list[StridedSlice]] = {}
    size = 0
    for pattern in patterns:
        for stream, items in pattern.slices.items():
            slices.setdefault(stream, []).extend(item._replace(offset=size + item.offset) for item in items)
        size += pattern.size
    return BytePattern(size, slices)


def read_layout(file: BinaryIO, encoding: str) -> TdmsLayout:
    """Parse all segment metadata. `file` is an open file, so that a stale `.tdms_index` is never used."""
    try:
        return _parse_layout(file, None)
    except _NotUtf8Error:  # not the default, since decoding a code page doubles the parsing time
        return _parse_layout(file, encoding)


def _parse_layout(file: BinaryIO, code_page: str | None) -> TdmsLayout:
    file.seek(0)
    parser = _LayoutParser(file, code_page)
    try:
        parser.parse_segments()
    except OSError, UnreadableError:
        raise
    except Exception as error:  # npTDMS raises arbitrary exception types on corrupt data
        if "ExtendedFloat" in str(error):
            raise UnreadableError(
                "holds extended-precision (EXT) numbers, which make a whole TDMS file unreadable. "
                "Write them as DBL or SGL in the VI."
            ) from error
        raise UnreadableError(
            f"is damaged at byte {parser.position:,} of {parser.size:,} ({str(error)[:200] or type(error).__name__}). "
            "Copy it again from its source, or record the part again."
        ) from error
    return parser.layout


@lru_cache
def build_code_page_stream(stream_type: Any, code_page: str) -> Any:
    """Subclass `stream_type` so that npTDMS decodes non-UTF-8 text as `code_page`, which keeps names distinct."""

    class CodePageBytes(bytes):
        def decode(self, encoding: str = "utf-8", errors: str = "strict") -> str:
            return str(self, code_page, "backslashreplace") if errors == "replace" else str(self, encoding)

    class CodePageStream(stream_type):
        def read(self, size: int = -1) -> bytes:
            return CodePageBytes(super().read(size))

    return CodePageStream


class _LayoutParser:
    """Parses segment metadata with npTDMS, and collects it in `layout`."""

    def __init__(self, file: BinaryIO, code_page: str | None) -> None:
        self.layout = TdmsLayout(code_page=code_page)
        self.position = 0
        self._file, self.size = file, os.fstat(file.fileno()).st_size
        self._reader = TdmsReader(file)
        self._metadata_type = build_code_page_stream(io.BytesIO, code_page) if code_page else io.BytesIO
        self._count_by_path: dict[str, int] = {}
        self._segment: Any = None
        self._objects: dict[str, Any] = {}
        self._recent: deque[tuple[bytes, tuple[PatternRun, ...]]] = deque(maxlen=2 * _MAX_CYCLE_SEGMENTS)

    def parse_segments(self) -> None:
        last_seen: dict[bytes, int] = {}
        number = 0
        while self.position < self.size:
            try:
                header = self._parse_segment()
            except EOFError:
                self.layout.defect = TRUNCATED
                return
            runs, unread_bytes = _split_segment(self._segment)
            if unread_bytes:
                self.layout.defect = "a segment of the file holds less data than it declares"
            for run in runs:
                self._append_run(run)
            self.position = self._segment.next_segment_pos
            self._recent.append((header, runs))
            number += 1
            if header in last_seen:
                self._skip_cycles(number - last_seen[header])
            elif len(last_seen) > _MAX_CYCLE_SEGMENTS:
                last_seen.clear()
            last_seen[header] = number

    def _parse_segment(self) -> bytes:
        file, start = self._file, self.position
        file.seek(start)
        _, toc, data_start, end, incomplete = self._reader._read_lead_in(file, start)
        if data_start - start > _MAX_METADATA_BYTES:
            raise ValueError("a segment claims more than 64 MB of metadata")
        file.seek(start)
        header = file.read(data_start - start)
        segment = TdmsSegment(start, toc, end, data_start, incomplete)
        metadata = self._metadata_type(header[_LEAD_IN_BYTES:])
        properties = segment.read_segment_objects(metadata, self._objects, None, self._segment)
        self._segment = segment
        if incomplete:
            self.layout.defect = TRUNCATED
        for item in segment.ordered_objects:
            if self._objects.get(item.path) is not item:
                self._record_object(item)
        for path, pairs in (properties or {}).items():
            self._record_properties(path, pairs)
        return header

    def _record_properties(self, path: str, pairs: list[tuple[str, Any]]) -> None:
        layout, has_new_start = self.layout, False
        properties = layout.properties[path]
        for name, value in pairs:
            if name in properties:
                if properties[name] == value:
                    continue
                layout.first_values[path].setdefault(name, properties[name])
            properties[name] = value
            if name in ("wf_start_time", "wf_start_offset"):
                has_new_start = True
            elif isinstance(value, str):
                self._check_utf8(value)
        if has_new_start:
            time, offset_s = properties.get("wf_start_time"), properties.get("wf_start_offset")
            start_s = time.seconds + time.second_fractions * 2.0**-64 if isinstance(time, TdmsTimestamp) else 0.0
            start_s += offset_s if isinstance(offset_s, float) else 0.0
            layout.segment_starts[path].fromlist([self._count_by_path.get(path, 0), start_s])

    def _check_utf8(self, text: str) -> None:
        if "\ufffd" in text and not self.layout.code_page:
            raise _NotUtf8Error

    def _record_object(self, item: Any) -> None:
        self._objects[item.path] = item
        if item.path not in self.layout.properties:
            self._check_utf8(item.path)
            self.layout.properties[item.path] = {}
            if len(self._objects) > 2 * MAX_CHANNELS:
                raise UnreadableError(TOO_MANY_CHANNELS)
        if item.number_values:
            dtype = _get_channel_dtype(item)
            if self.layout.dtypes.setdefault(item.path, dtype) != dtype:
                raise ValueError(f"{item.path} changes its data type")

    def _append_run(self, run: PatternRun) -> None:
        runs, counts = self.layout.runs, self.layout.counts
        for stream, count in run.pattern.counts.items():
            counts[stream] = self._count_by_path[stream[0]] = counts[stream] + count * run.repeats
        if runs and runs[-1].pattern is run.pattern:
            run = PatternRun(run.pattern, runs.pop().repeats + run.repeats)
        runs.append(run)

    def _skip_cycles(self, length: int) -> None:
        """Skip further repeats of the last `length` segments without parsing them.

        Metadata only assigns values, so headers that have occurred twice in a row have the same effect each time.
        """
        latest = list(islice(reversed(self._recent), 2 * length))
        if len(latest) < 2 * length or any(latest[i][0] != latest[i + length][0] for i in range(length)):
            return
        headers, cycle = zip(*latest[length - 1 :: -1], strict=True)
        *offsets, size = accumulate((sum(run.pattern.size * run.repeats for run in runs) for runs in cycle), initial=0)
        if size > _MAX_PATTERN_BYTES or any(len(runs) > 1 for runs in cycle):
            return
        if repeats := self._count_repeats(list(zip(offsets, headers, strict=True)), size):
            self._append_run(PatternRun(_join_patterns(tuple(runs[0].pattern for runs in cycle)), repeats))
            self.position += repeats * size

    def _count_repeats(self, headers: list[tuple[int, bytes]], size: int) -> int:
        """Count the following complete cycles of `size` bytes that have the same `headers` at the same offsets."""
        self._file.seek(self.position)
        if self._file.read(len(headers[0][1])) != headers[0][1]:
            return 0
        self._file.seek(self.position)
        total, batch, max_total = 0, 16, (self.size - self.position) // size
        while block := self._file.read(max(0, min(batch, BLOCK_BYTES // size, max_total - total)) * size):
            count = len(block) // size
            cycles = np.frombuffer(block, np.uint8, count * size).reshape(count, size)
            matches = np.ones(count, bool)
            for offset, header in headers:
                actual = cycles[:, offset : offset + len(header)]
                if actual.tobytes() != header * count:
                    matches &= (actual == np.frombuffer(header, np.uint8)).all(axis=1)
            if not matches.all():
                return total + int(matches.argmin())
            total, batch = total + count, min(4 * batch, BLOCK_BYTES)
        return total


def apply_scaling(scaling: Any, raw: dict[int | None, np.ndarray]) -> np.ndarray:
    with np.errstate(all="ignore"):  # an overflow is detected later, as a non-finite sample
        return scaling.scale(RawChannelDataChunk(raw[None], None) if None in raw else RawChannelDataChunk(None, raw))


def build_scaling(own: dict[str, Any], group: dict[str, Any], root: dict[str, Any], streams: list[Stream]) -> Any:
    """Return a channel's scaling or None. It is applied once, so that npTDMS raises now if it is invalid."""
    if (scaling := get_scaling(own, group, root)) is not None:
        apply_scaling(scaling, {scaler: np.ones(1) for _, scaler in streams})
    return scaling
