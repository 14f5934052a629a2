"""Read MATLAB files: up to v7 with SciPy, and v7.3 as HDF5."""

import io
import math
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from scipy.io import matlab

from mskacnn.recordings import cwru
from mskacnn.recordings.contents import OBJECT_BYTES, DecompressionLimit, FileContents, UnreadableError
from mskacnn.recordings.formats.arrays import UNREAD, build_contents, convert_cell_array

_HEADER_BYTES, _TAG_BYTES = 128, 8
_MATRIX, _COMPRESSED = 14, 15  # element types
_CELL, _STRUCT, _OBJECT, _SPARSE, _FUNCTION, _OPAQUE = 1, 2, 3, 5, 16, 17  # matrix classes
_BLOCK_BYTES = 2**16


def read_contents(path: Path, encoding: str) -> FileContents:
    with path.open("rb") as file:
        if (version := matlab.matfile_version(file)[0]) == 2:
            from mskacnn.recordings.formats.hdf5 import read_tree

            tree = read_tree(path, encoding)
        else:
            stream = _decompress_and_check(file, DecompressionLimit(path)) if version else file
            variables = matlab.loadmat(stream, simplify_cells=True)
            tree = {name: _convert_value(value) for name, value in variables.items() if not name.startswith("__")}
    contents = build_contents(tree)
    if all(channel.count == 1 for channel in contents.channels):
        raise UnreadableError(
            "holds no numeric array. Tables, timetables and timeseries are MATLAB's own: save their columns as vectors."
        )
    cwru.add_known_metadata(path, contents.channels)
    return contents


def _convert_value(value: Any) -> Any:
    """Convert SciPy's structs to dictionaries, and its struct arrays like cell arrays."""
    if isinstance(value, matlab.MatlabOpaque | matlab.MatlabFunction):
        return UNREAD
    if isinstance(value, matlab.mat_struct):
        value = convert_struct(value)
    if isinstance(value, dict):
        return {name: _convert_value(item) for name, item in value.items()}
    if isinstance(value, list) or (isinstance(value, np.ndarray) and value.dtype == object):
        items = value if isinstance(value, list) else value.flat
        return convert_cell_array([_convert_value(item) for item in items])
    return value


def convert_struct(value: matlab.mat_struct) -> dict[str, Any]:
    """Return the fields of a struct. This is the only use of SciPy's private `_fieldnames`."""
    return {name: getattr(value, name) for name in value._fieldnames}


def _decompress_and_check(file: BinaryIO, limit: DecompressionLimit) -> BinaryIO:
    """Decompress a v5 to v7 file once and check its declared sizes, which SciPy would allocate unchecked."""
    header = file.read(_HEADER_BYTES)
    order = "<" if header.endswith(b"IM") else ">"
    if any(kind == _COMPRESSED for kind, _ in _iter_elements(file, order, file.seek(0, io.SEEK_END), _HEADER_BYTES)):
        file = _decompress_variables(file, header, order, limit)
    _check_matrices(file, order, file.seek(0, io.SEEK_END), _HEADER_BYTES, limit)
    file.seek(0)
    return file


def _iter_elements(file: BinaryIO, order: str, end: int, position: int) -> Iterator[tuple[int, int]]:
    """Yield the type and size of each data element, with `file` positioned at its content."""
    while position + _TAG_BYTES <= end:
        file.seek(position)
        kind, size = struct.unpack(f"{order}II", file.read(_TAG_BYTES))
        size = 0 if kind >> 16 else size  # a small element is stored within its tag
        if kind == _COMPRESSED and position + _TAG_BYTES + size > end:
            raise ValueError("it ends within a variable")
        yield kind, min(size, end - position - _TAG_BYTES)
        position += _TAG_BYTES + size + (0 if kind in (_COMPRESSED, _MATRIX) else -size % 8)


def _decompress_variables(file: BinaryIO, header: bytes, order: str, limit: DecompressionLimit) -> BinaryIO:
    output = io.BytesIO()
    output.write(header)
    for kind, size in _iter_elements(file, order, file.seek(0, io.SEEK_END), _HEADER_BYTES):
        if kind != _COMPRESSED:
            output.write(struct.pack(f"{order}II", kind, size) + file.read(size))
            continue
        decompressor, start = zlib.decompressobj(), output.tell()
        for offset in range(0, size, _BLOCK_BYTES):
            block = decompressor.decompress(file.read(min(_BLOCK_BYTES, size - offset)), limit.remaining_bytes + 1)
            limit.reserve_bytes(len(block))
            output.write(block)
        output.seek(start)
        _, declared_bytes = struct.unpack(f"{order}II", output.read(_TAG_BYTES))
        if output.seek(0, io.SEEK_END) != start + _TAG_BYTES + declared_bytes:  # it would overlap the next one
            raise ValueError("a variable does not have the size that it declares")
    return output


def _check_matrices(file: BinaryIO, order: str, end: int, position: int, limit: DecompressionLimit) -> None:
    """Charge each matrix between `position` and `end` to `limit`, recursing into cells and structs."""
    for kind, size in _iter_elements(file, order, end, position):
        if kind != _MATRIX:
            continue
        limit.reserve_bytes(OBJECT_BYTES)
        if not size:
            continue
        start = file.tell()
        flags, _, dimensions_bytes = struct.unpack(f"{order}8xI4xII", file.read(24))
        if (matrix_class := flags & 0xFF) not in (_SPARSE, _OPAQUE):
            rank = min(dimensions_bytes // 4, 32)
            count = math.prod(struct.unpack(f"{order}{rank}I", file.read(4 * rank)))
            if count > size:  # as for structs without fields, which take no space in the file
                limit.reserve_bytes(count * OBJECT_BYTES)
        if matrix_class in (_CELL, _STRUCT, _OBJECT, _FUNCTION, _OPAQUE):
            _check_matrices(file, order, start + size, start, limit)
