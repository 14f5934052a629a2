"""LabVIEW's Flatten To String layout, derived from a cluster's type annotations."""

import struct
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple, get_args, get_origin, get_type_hints

import numpy as np

from mskacnn.bridge.protocol.errors import MessageError

_COUNT = struct.Struct(">I")  # unsigned, so that a negative I32 fails the same check as one that is too large
MATRIX_SHAPE = struct.Struct(">II")  # rows and columns
_ZERO_COUNT = _COUNT.pack(0)


class Codec(NamedTuple):
    write: Callable[[Any], bytes]
    read: Callable[[bytes, int], tuple[Any, int]]  # (data, offset) -> (value, the offset after it)


class MaxLength(NamedTuple):
    """An annotation that limits a string's bytes or an array's items, checked before they are read."""

    length: int


def build_scalar_codec(layout: str) -> Codec:
    """Return the codec of one big-endian number with the `struct` format `layout`."""
    packer = struct.Struct(">" + layout)
    unpack, size = packer.unpack_from, packer.size
    return Codec(packer.pack, lambda data, offset: (unpack(data, offset)[0], offset + size))


def build_enum_codec(value_by_number: dict[int, Any]) -> Codec:
    """Return the codec of an I32 that may hold only the keys of `value_by_number`."""
    packer = struct.Struct(">i")
    bytes_by_value = {value: packer.pack(number) for number, value in value_by_number.items()}

    def read(data: bytes, offset: int) -> tuple[Any, int]:
        (number,) = packer.unpack_from(data, offset)
        if number not in value_by_number:
            raise MessageError(f"is {number}, and must be from {min(value_by_number)} to {max(value_by_number)}")
        return value_by_number[number], offset + packer.size

    return Codec(bytes_by_value.__getitem__, read)


def build_matrix_codec(item_type: str) -> Codec:
    """Return the codec of a 2-D array, which is read as a view of the message. None stands for an empty array."""
    dtype = np.dtype(item_type).newbyteorder(">")

    def write(values: np.ndarray | None) -> bytes:
        if values is None:
            return MATRIX_SHAPE.pack(0, 0)
        return MATRIX_SHAPE.pack(*values.shape) + values.astype(dtype).tobytes()

    def read(data: bytes, offset: int) -> tuple[np.ndarray | None, int]:
        rows, columns = MATRIX_SHAPE.unpack_from(data, offset)
        start = offset + MATRIX_SHAPE.size
        stop = start + rows * columns * dtype.itemsize
        if stop > len(data):
            raise MessageError(f"claims {rows} x {columns} samples, more than the message holds")
        return (np.ndarray((rows, columns), dtype, data, start) if stop > start else None), stop

    return Codec(write, read)


def _build_length_error(length: int, max_length: int, remaining: int) -> MessageError:
    return MessageError(f"claims a length of {length}, and at most {min(max_length, remaining)} fits")


def _build_string_codec(encoding: str, max_length: int) -> Codec:
    def write(text: str) -> bytes:
        if not text:
            return _ZERO_COUNT
        encoded = text.encode(encoding, "backslashreplace")
        return _COUNT.pack(len(encoded)) + encoded

    def read(data: bytes, offset: int) -> tuple[str, int]:
        (length,) = _COUNT.unpack_from(data, offset)
        start = offset + 4
        if not length:
            return "", start
        if length > max_length or start + length > len(data):
            raise _build_length_error(length, max_length, len(data) - start)
        return data[start : start + length].decode(encoding, "replace"), start + length

    return Codec(write, read)


def _build_optional_codec(member: Codec) -> Codec:
    """Return the codec of a last member, which is None if the message ends before it."""
    return Codec(
        lambda value: b"" if value is None else member.write(value),
        lambda data, offset: (None, offset) if offset == len(data) else member.read(data, offset),
    )


def _build_array_codec(item: Codec, max_length: int) -> Codec:
    def write(values: tuple[Any, ...]) -> bytes:
        return _COUNT.pack(len(values)) + b"".join(map(item.write, values)) if values else _ZERO_COUNT

    def read(data: bytes, offset: int) -> tuple[tuple[Any, ...], int]:
        (length,) = _COUNT.unpack_from(data, offset)
        offset += 4
        if not length:
            return (), offset
        if length > max_length or offset + length > len(data):
            raise _build_length_error(length, max_length, len(data) - offset)
        values = []
        for _ in range(length):
            value, offset = item.read(data, offset)
            values.append(value)
        return tuple(values), offset

    return Codec(write, read)


def _build_cluster_codec(cluster_type: Any, encoding: str) -> Codec:
    members = {
        name: build_codec(hint, encoding) for name, hint in get_type_hints(cluster_type, include_extras=True).items()
    }
    writers = [(name, codec.write) for name, codec in members.items()]
    readers = [codec.read for codec in members.values()]

    def write(cluster: Any) -> bytes:
        return b"".join([write_member(getattr(cluster, name)) for name, write_member in writers])

    def read(data: bytes, offset: int) -> tuple[Any, int]:
        values: list[Any] = []
        try:
            for read_member in readers:
                value, offset = read_member(data, offset)
                values.append(value)
        except (struct.error, MessageError) as error:
            cause = error if isinstance(error, MessageError) else "is cut short"
            raise MessageError(f"`{list(members)[len(values)]}` {cause}") from None
        return cluster_type(*values), offset

    return Codec(write, read)


def build_codec(hint: Any, encoding: str) -> Codec:
    """Return the codec of the type `hint`, with strings in `encoding`.

    `hint` is `bool`, `float` (DBL), `str`, `tuple[X, ...]` (an array), a class (a cluster), or `Annotated` with a
    `Codec` or a `MaxLength`. A message's last member may be `str | None`.
    """
    max_length = 2**31 - 1
    if get_origin(hint) is Annotated:
        hint, annotation = get_args(hint)
        if isinstance(annotation, Codec):
            return annotation
        max_length = annotation.length
    if hint in (bool, float):
        return build_scalar_codec("?" if hint is bool else "d")
    if hint is str:
        return _build_string_codec(encoding, max_length)
    if hint == str | None:
        return _build_optional_codec(_build_string_codec(encoding, max_length))
    if get_origin(hint) is tuple:
        return _build_array_codec(build_codec(get_args(hint)[0], encoding), max_length)
    return _build_cluster_codec(hint, encoding)
