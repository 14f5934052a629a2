"""Read NumPy files, and find the signals in a tree of named arrays, as NumPy, MATLAB and HDF5 files store them."""

import math
from collections import Counter
from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any
from zipfile import ZIP_DEFLATED, ZIP_STORED, ZipFile

import numpy as np

from mskacnn.recordings import contents, conventions
from mskacnn.recordings.channel_metadata import find_serial, inherit_properties
from mskacnn.recordings.channel_names import TIME, can_name_time, get_name_family, parse_name
from mskacnn.recordings.contents import FileContents, StoredChannel, UnreadableError
from mskacnn.recordings.conventions import Field, find_keys, find_text, get_field, normalize_key
from mskacnn.recordings.numbers import to_number
from mskacnn.recordings.recording import CHUNK_SAMPLES
from mskacnn.recordings.signal_types import MIN_SIGNAL_VALUES

_MAX_COLUMNS = 256
_MAX_STEM_LENGTH = 64
_UNREAD_ERROR = "is a link or an object, which is not read. Save it as a vector."
ATTRIBUTES = "/"  # the tree key of a group's properties that are not variables
UNREAD = object()  # the tree value of a variable that exists but cannot be read


@dataclass
class LazyArray:
    """An array that is read on demand: `read_slice(index)` returns `array[index]`."""

    shape: tuple[int, ...]
    dtype: np.dtype
    read_slice: Callable[[tuple[Any, ...]], np.ndarray]
    attributes: dict[str, Any] = field(default_factory=dict)
    error: str | None = None


def read_contents(path: Path, encoding: str) -> FileContents:
    """Read a .npy or .npz file, without unpickling."""
    loaded = np.load(path, mmap_mode="r")
    if isinstance(loaded, np.ndarray):
        stored = LazyArray(loaded.shape or (0,), loaded.dtype, partial(_read_npy_slice, path.absolute()))
        return build_contents({"signal": stored})
    with loaded, ZipFile(path) as archive:
        members = archive.infolist()
        if any(member.compress_type not in (ZIP_STORED, ZIP_DEFLATED) for member in members):  # others are unbounded
            raise UnreadableError("uses a compression that NumPy does not write. Save it with numpy.savez.")
        contents.DecompressionLimit(path).reserve_bytes(sum(member.file_size for member in members))
        return build_contents(dict(loaded))


def _read_npy_slice(path: Path, index: tuple[Any, ...]) -> np.ndarray:
    with contents.wrap_read_errors(path):
        return np.array(np.load(path, mmap_mode="r")[index])  # mapped on each call, to release the memory


def build_contents(tree: Mapping[str, Any]) -> FileContents:
    """Return the channels of `tree`. A scalar named like a sensor or an array counts: it may be a dead sensor."""
    scalars: list[StoredChannel] = []
    channels = _collect_channels(tree, "", {}, scalars)
    families = {get_name_family(channel.name) for channel in channels if parse_name(channel.name).words}
    channels += [c for c in scalars if parse_name(c.name).names_sensor or get_name_family(c.name) in families]
    counts = Counter(channel.full_name for channel in channels)  # headers may repeat a name
    for number, channel in enumerate(channels, 1):
        channel.name = channel.name if counts[channel.full_name] == 1 else f"{number}:{channel.name}"
    return FileContents(channels, serial=find_serial(_collect_properties(tree)))


def convert_cell_array(items: list[Any]) -> Any:
    """Convert a cell array to one array if it holds only scalars, else to a mapping by 1-based index."""
    numbered = {str(number): item for number, item in enumerate(items, 1)}
    if len(scalars := extract_scalars(numbered)) == len(items):
        return np.array(list(scalars.values()))
    if any(isinstance(item, LazyArray) or (isinstance(item, np.ndarray) and item.size > 1) for item in items):
        numbered |= {name: _to_lazy_array(value) for name, value in scalars.items()}
    return numbered


def _collect_properties(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return the scalars and the lists of strings of `tree`, its attributes and its headers, with paths as keys."""
    properties = {}
    for key, value in tree.items():
        if isinstance(value, np.ndarray) and value.dtype.kind == "U" and 1 < value.size <= _MAX_COLUMNS:
            properties[prefix + key] = value.tolist()
        is_header = prefix or key == ATTRIBUTES or get_field(key) in (Field.HEADER, Field.LOCATION)
        if isinstance(value, Mapping) and is_header and not _has_signal(value):
            properties |= _collect_properties(value, prefix + key)
    return conventions.normalize_keys(properties | {prefix + k: value for k, value in extract_scalars(tree).items()})


def _group_by_stem(properties: Mapping[str, Any], stems: Container[str]) -> dict[str, dict[str, Any]]:
    """Return the properties of the variables with `stems`, as in `ai0_unit`, `ai0_Header.Unit`."""
    by_stem: dict[str, dict[str, Any]] = {}
    for key, value in properties.items():
        for length in range(min(len(key), _MAX_STEM_LENGTH)):  # a variable `data` has the empty stem
            if key[:length] in stems and (own_key := conventions.strip_location(key[length:])) != key:
                by_stem.setdefault(key[:length], {}).update({own_key: value} if get_field(own_key) else {})
    return by_stem


def _to_lazy_array(value: Any) -> LazyArray:
    if isinstance(value, LazyArray):
        return value
    array = np.atleast_1d(value)
    return LazyArray(array.shape, array.dtype, array.__getitem__)


def _count_elements(value: Any) -> int:
    return math.prod(value.shape) if isinstance(value, LazyArray | np.ndarray) else 0


def _unwrap_struct(struct: Mapping[str, Any]) -> Mapping[str, Any]:
    wrapper = next((k for k, v in struct.items() if isinstance(v, Mapping) and get_field(k) is Field.WRAPPER), None)
    return {key: value for key, value in struct.items() if key != wrapper} | struct[wrapper] if wrapper else struct


def _extract_named_signal(struct: Mapping[str, Any]) -> tuple[str, dict[str, Any]] | None:
    """Return the name in a struct such as {Name: "DE", Data: [...]}, and the struct with its samples at that key."""
    fields = [key for key in struct if get_field(key) in (Field.SAMPLES, Field.WRAPPER)]
    fields = [key for key in fields if isinstance(struct[key], LazyArray | np.ndarray | Real)]
    properties = _collect_properties(struct)
    # Simulink names a signal in `label`. In other files that field is more likely the class.
    label = {"title": properties.get("label")} if "dimensions" in properties else {}
    name = find_text(label | properties, Field.NAME)
    if len(fields) != 1 or not name or _count_elements(struct.get(name)) > 1:
        return None
    # An empty field is an unset setting.
    others = {key: value for key, value in struct.items() if _count_elements(value) > 1 or isinstance(value, Mapping)}
    others.pop(fields[0], None)
    return name, others | {ATTRIBUTES: properties, name: _to_lazy_array(struct[fields[0]])}


def _promote_named_signals(tree: Mapping[str, Any]) -> Mapping[str, Any]:
    """Replace each named struct with its signal, unless it holds further signals or the name is not unique."""
    structs = {key: _unwrap_struct(v) for key, v in tree.items() if isinstance(v, Mapping) and key != ATTRIBUTES}
    tree = {**tree, **structs}
    signals = {key: named for key, struct in structs.items() if (named := _extract_named_signal(struct))}
    if not any(_count_elements(struct[name]) > 1 for name, struct in signals.values()):  # they are settings
        return tree
    counts = Counter(name for name, _ in signals.values())
    counts.update(key for key in tree if key not in signals or signals[key][0] != key)
    renamed = {}
    for key, value in tree.items():
        name, struct = signals.get(key, (key, value))
        if key in signals and counts[name] == 1 and not any(_has_signal(struct[k]) for k in struct.keys() - {name}):
            renamed[name] = replace(struct[name], attributes=struct[ATTRIBUTES] | struct[name].attributes)
        else:
            renamed[key] = struct
    return renamed


def _has_signal(value: Any) -> bool:
    if isinstance(value, Mapping):
        return any(map(_has_signal, value.values()))
    return _count_elements(value) >= MIN_SIGNAL_VALUES


def _collect_channels(
    tree: Mapping[str, Any], group: str, inherited: Mapping[str, Any], scalars: list[StoredChannel]
) -> list[StoredChannel]:
    """Return the arrays in `tree` as channels. Scalars become inherited properties, and are added to `scalars`."""
    tree = _promote_named_signals(tree)
    local, values = _collect_properties(tree), extract_scalars(tree)
    properties = inherit_properties(inherited, local)
    signals = [name for name, value in tree.items() if _count_elements(value) > 1 and not can_name_time(name)]
    stems = {name: normalize_key(name).removesuffix("data") for name in tree}
    headers = _group_by_stem(local, {*stems.values()})
    channels = []
    for name, value in tree.items():
        path = f"{group}/{name}" if group else name
        if isinstance(value, Mapping):
            if name != ATTRIBUTES and (get_field(name) is not Field.HEADER or _has_signal(value)):
                channels += _collect_channels(value, path, properties, scalars)
        elif name in values or value is UNREAD:
            scalar = StoredChannel.from_array(name, np.array([values.get(name, np.nan)]), group=group, shares_unit=True)
            scalar.error = _UNREAD_ERROR if value is UNREAD else None
            scalars.append(scalar)
        elif isinstance(value, LazyArray | np.ndarray) and value.shape:
            array, header = _to_lazy_array(value), headers.get(stems[name], {})
            own = header | conventions.normalize_keys(array.attributes)
            merged = inherit_properties(properties, own)
            if array.dtype.names:
                channels += _collect_channels(_split_fields(array), path, merged, scalars)
                continue
            has_own_unit = find_keys(own, Field.UNIT) or (find_keys(local, Field.UNIT) and signals == [name])
            for column in _split_columns(find_text(header, Field.NAME) or name, array, group, merged):
                column.shares_unit &= not has_own_unit
                channels.append(column)
    return channels


def _split_fields(table: LazyArray) -> dict[str, LazyArray]:
    def read_field(name: str, index: tuple[Any, ...]) -> np.ndarray:
        return table.read_slice(index)[name]

    return {
        name: LazyArray(table.shape, table.dtype[name], partial(read_field, name), error=table.error)
        for name in table.dtype.names or ()
    }


def extract_scalars(tree: Mapping[str, Any]) -> dict[str, Any]:
    """Return the entries of `tree` that are single numbers or strings, as Python values."""
    values = {}
    for name, value in tree.items():
        if isinstance(value, np.ndarray | np.generic) and value.size == 1:
            value = value.item()
        if isinstance(value, bytes | str | int | float):
            values[name] = value.decode(errors="replace") if isinstance(value, bytes) else value
    return values


def _split_columns(name: str, array: LazyArray, group: str, properties: dict[str, Any]) -> list[StoredChannel]:
    """Return one channel per column, with its entry of each list. Time is assumed to run along the longest axis."""
    time_axis = int(np.argmax(array.shape))
    count = array.shape[time_axis] if all(array.shape) else 0
    other_shape = tuple(1 if axis == time_axis else max(size, 1) for axis, size in enumerate(array.shape))
    width = math.prod(other_shape)
    is_table = width <= _MAX_COLUMNS and sum(size > 1 for size in other_shape) <= 1
    error = f"is an array of shape {array.shape}, not a signal or up to {_MAX_COLUMNS} of them. Save one to a column."
    lists = {key: value for key, value in properties.items() if isinstance(value, list) and len(value) == width > 1}
    channels = []
    for index, position in enumerate(np.ndindex(other_shape if is_table else (1,) * len(other_shape))):
        own = {key: values[index] for key, values in lists.items()}
        channel = StoredChannel(
            group=group,
            name=find_text(own, Field.NAME) or (f"{name}:{index + 1}" if is_table and width > 1 else name),
            count=count,
            dtype=array.dtype,
            source=partial(_read_column_chunks, array, time_axis, position),
            properties=properties | own,
            shares_unit=not find_keys(own, Field.UNIT),
            error=array.error or (None if is_table else error),
        )
        channels.append(_apply_scale(channel))
    return channels


def _apply_scale(channel: StoredChannel) -> StoredChannel:
    """Return `channel` in its stated unit, if its properties have a scale for its data type."""
    has_integer_scale = channel.dtype.kind != "f" and find_keys(channel.properties, Field.INTEGER_SCALE)
    fields = (Field.INTEGER_SCALE, Field.INTEGER_OFFSET) if has_integer_scale else (Field.SCALE, Field.OFFSET)
    scales, offsets = (conventions.find_values(channel.properties, field) for field in fields)
    if not scales or channel.dtype.kind not in "iuf" or parse_name(channel.name).kind == TIME:
        return channel
    scale, offset = to_number(scales[0]), to_number(offsets[0]) if offsets else 0.0
    if not scale or offset is None:
        return replace(channel, error=f"its scale {scales[0]!r} or its offset cannot be read. Export it again.")

    def read_scaled_chunks(start: int, stop: int) -> Iterator[np.ndarray]:
        return (chunk.astype(float) * scale + offset for chunk in channel.source(start, stop))

    return replace(channel, dtype=np.dtype(float), source=read_scaled_chunks)


def _read_column_chunks(
    array: LazyArray, time_axis: int, position: tuple[int, ...], start: int, stop: int
) -> Iterator[np.ndarray]:
    for first in range(start, stop, CHUNK_SAMPLES):
        index = (*position[:time_axis], slice(first, min(first + CHUNK_SAMPLES, stop)), *position[time_axis + 1 :])
        yield np.ascontiguousarray(array.read_slice(index), array.dtype.newbyteorder("="))
