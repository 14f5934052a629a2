"""Read HDF5, including MATLAB's v7.3 conventions. Datasets stay on disk and are read in chunks."""

import math
import re
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from mskacnn.recordings import contents
from mskacnn.recordings.contents import DecompressionLimit, FileContents, UnreadableError
from mskacnn.recordings.formats import arrays
from mskacnn.recordings.formats.arrays import ATTRIBUTES, UNREAD, LazyArray

_MAX_TEXT_LENGTH = 1024
_EXTERNAL_ERROR = "keeps its samples in other files or datasets, which are not read. Save them in the dataset itself."
_CODEC_BY_FILTER_ID = {307: "bzip2", 32001: "Blosc", 32004: "LZ4", 32008: "Bitshuffle", 32015: "Zstandard"}


def read_contents(path: Path, encoding: str) -> FileContents:
    return arrays.build_contents(read_tree(path, encoding))


def read_tree(path: Path, encoding: str) -> dict[str, Any]:
    """Return the file's groups as nested dictionaries, in the form that `build_contents` takes."""
    with _open_file(path) as file:
        return _TreeReader(path, encoding).read_node(file)


def _open_file(path: Path) -> h5py.File:
    try:
        return h5py.File(path, "r")
    except OSError as error:
        if not re.search("unable to lock file|already open for write", str(error)):
            raise
        raise UnreadableError(
            "is still open in the program that writes it. Stop the recording or close that program, and try again. "
            "If the program crashed, run `h5clear -s` on a copy of the file."
        ) from error


def read_root_attribute_names(path: Path) -> list[str]:
    """Return the names of the root attributes, or none for a damaged file, which is reported when opened."""
    with suppress(OSError, RuntimeError, KeyError, ValueError), h5py.File(path, "r") as file:
        return list(file.attrs)
    return []


class _TreeReader:
    def __init__(self, path: Path, encoding: str) -> None:
        self._path, self._encoding, self._limit = path.absolute(), encoding, DecompressionLimit(path)
        self._visited: set[Any] = set()

    def read_node(self, node: Any) -> Any:
        if node.id in self._visited:
            return None
        self._visited.add(node.id)
        if isinstance(node, h5py.Group):
            return self._read_group(node)
        return self._read_dataset(node) if isinstance(node, h5py.Dataset) else None

    def _decode_name(self, name: str | bytes) -> str:
        """Decode a name that is not UTF-8, which h5py returns as bytes."""
        return name if isinstance(name, str) else name.decode(self._encoding, "backslashreplace")

    def _read_attributes(self, node: Any) -> dict[str, Any]:
        attributes = {}
        for name in node.attrs:
            with suppress(OSError, TypeError):  # of a type that h5py cannot read
                attributes[self._decode_name(name)] = node.attrs[name]
        return arrays.extract_scalars(attributes)

    def _read_group(self, node: Any) -> Any:
        attributes = self._read_attributes(node)
        # Only hard links are followed, since others may leave the file. MATLAB stores cell contents under #refs#.
        names = {raw: self._decode_name(name) for raw, name in zip(node.id, node, strict=True) if raw[:1] != b"#"}
        link_types = {raw: node.id.links.get_info(raw).type for raw in names}
        children = {name: node[raw] for raw, name in names.items() if link_types[raw] == h5py.h5l.TYPE_HARD}
        is_struct = attributes.get("MATLAB_class") == "struct"
        if is_struct and children and all(map(_is_field_of_struct_array, children.values())):
            elements = zip(*map(self._read_references, children.values()), strict=True)
            return arrays.convert_cell_array([dict(zip(children, values, strict=True)) for values in elements])
        unread = {name: UNREAD for raw, name in names.items() if link_types[raw] == h5py.h5l.TYPE_EXTERNAL}
        return {ATTRIBUTES: attributes} | unread | {name: self.read_node(child) for name, child in children.items()}

    def _read_references(self, references: Any) -> list[Any]:
        self._limit.reserve_bytes(_count_decompressed_values(references) * contents.OBJECT_BYTES)
        return [self.read_node(references.file[cell]) if cell else None for cell in np.ravel(references[()])]

    def _read_dataset(self, node: Any) -> Any:
        attributes = self._read_attributes(node)
        if "MATLAB_object_decode" in attributes:
            return UNREAD
        matlab_class = attributes.get("MATLAB_class")
        if node.shape is None or attributes.get("MATLAB_empty"):
            self._visited.remove(node.id)  # all of MATLAB's empty cells are one dataset
            return np.empty(0, str if matlab_class == "char" else float)
        read = partial(_read_slice, self._path, node.name)
        if error := _describe_unreadable_storage(node):
            return LazyArray(node.shape, node.dtype, read, attributes, error) if node.size != 1 else UNREAD
        if h5py.check_ref_dtype(node.dtype):
            return arrays.convert_cell_array(self._read_references(node))
        self._limit.reserve_bytes(_count_decompressed_values(node) * node.dtype.itemsize)
        if matlab_class == "char":
            is_short = node.size < _MAX_TEXT_LENGTH
            return node[()].astype("<u2").tobytes().decode("utf-16-le", "replace") if is_short else UNREAD
        if node.size == 1:
            return node[()]
        dtype = np.dtype(bool) if matlab_class == "logical" else node.dtype
        return LazyArray(node.shape, np.dtype(complex) if dtype.names == ("real", "imag") else dtype, read, attributes)


def _describe_unreadable_storage(dataset: Any) -> str | None:
    """Return the cause and the remedy if the samples are stored elsewhere, or need a filter that h5py lacks."""
    creation = dataset.id.get_create_plist()
    for filter_id, *_ in map(creation.get_filter, range(creation.get_nfilters())):
        if not h5py.h5z.filter_avail(filter_id):
            codec = _CODEC_BY_FILTER_ID.get(filter_id, f"HDF5 filter {filter_id}")
            return f"is compressed with {codec}, which mskacnn cannot decompress. Save it with gzip, or uncompressed."
    return _EXTERNAL_ERROR if dataset.external or dataset.is_virtual else None


def _count_decompressed_values(dataset: Any) -> int:
    """Return the number of values that reading allocates. A compressed chunk is always decompressed whole."""
    return max(math.prod(dataset.shape), math.prod(dataset.chunks or ()) if dataset.compression else 0)


def _is_field_of_struct_array(node: Any) -> bool:
    if not isinstance(node, h5py.Dataset) or not h5py.check_ref_dtype(node.dtype):
        return False
    return "MATLAB_class" not in node.attrs and not _describe_unreadable_storage(node)  # a cell array has a class


def _read_slice(path: Path, name: str, index: tuple[Any, ...]) -> np.ndarray:
    with contents.wrap_read_errors(path), _open_file(path) as file:
        return file[name][index]
