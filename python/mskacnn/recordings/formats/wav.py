"""Read WAV files in chunks. Samples are unitless fractions of full scale, unless the file has a calibration."""

import os
import re
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, Literal

import numpy as np
import soundfile

from mskacnn.recordings.contents import FILE_CHANGED, TRUNCATED, FileContents, UnreadableError, wrap_read_errors
from mskacnn.recordings.formats.arrays import LazyArray, build_contents
from mskacnn.signals import get_unit_factor

# libsndfile reads a truncated or unfinished file without an error, and reports it only in its log.
_WRONG_LENGTH = re.compile(r"^\s*data\s*:\s*\d+ \(should be|wasn't closed properly|truncated", re.MULTILINE | re.I)
_TRAILING_DATA = "the file holds more than its header declares, so it was not closed properly or was appended to"
_SAMPLE_BYTES_BY_SUBTYPE = {"PCM_U8": 1, "PCM_16": 2, "PCM_24": 3, "PCM_32": 4, "FLOAT": 4, "DOUBLE": 8}
_CHUNK_NAME = re.compile(rb"(?!RIFF|data)[A-Za-z_][\w ]{3}")
_MAX_CHUNKS = 1000
_MAX_PADDING_BYTES = 4096
# The Modal Shop's CAL1 chunk: a format, a serial number, counts per unit for two channels, and a date.
_CALIBRATION = re.compile(rb"(?<!\d)(?:[01]\d{6}(\d{5})(\d{5})|([23])\d{6}(\d{7})(\d{7}))(?:\d{6})?(?!\d)")
_FULL_SCALE_COUNTS = 2**23


def read_contents(path: Path, encoding: str) -> FileContents:
    info = soundfile.info(path)
    if info.format not in ("WAV", "WAVEX", "RF64"):
        raise UnreadableError(f"is not a WAV file, but {info.format_info}. Record PCM or float WAV.")
    if info.subtype not in _SAMPLE_BYTES_BY_SUBTYPE:
        raise UnreadableError(
            f"is compressed ({info.subtype_info}), which changes the vibration. Record PCM or float WAV."
        )
    with path.open("rb") as file:
        calibration, defect = _scan_chunks(file, info.frames * info.channels * _SAMPLE_BYTES_BY_SUBTYPE[info.subtype])
    unit, gains = (
        (None, [1.0] * info.channels) if calibration is None else _parse_calibration(calibration, info.channels)
    )
    dtype = np.dtype(np.float64 if info.subtype == "DOUBLE" else np.float32)
    tracks: dict[str, Any] = {}
    for track, gain in enumerate(gains):
        read = partial(_read_slice, path.absolute(), track, dtype, gain)
        tracks[f"ch{track + 1}"] = LazyArray((info.frames,), dtype, read, {"unit": unit})
    channels = build_contents(tracks | {"sample_rate_hz": info.samplerate}).channels
    return FileContents(channels, TRUNCATED if _WRONG_LENGTH.search(info.extra_info) else defect)


def _scan_chunks(file: BinaryIO, sample_bytes: int) -> tuple[bytes | None, str | None]:
    """Return the CAL1 chunk, and a defect unless only chunks, an ID3 tag or padding follow the samples."""
    order: Literal["big", "little"] = "big" if file.read(4) == b"RIFX" else "little"
    file_bytes, position, calibration, has_samples = os.fstat(file.fileno()).st_size, 12, None, False
    is_truncated = False
    for _ in range(_MAX_CHUNKS):
        file.seek(position)
        head = file.read(9)
        if position % 2 and head[:1] == b"\0":  # not every program pads to an even length
            head, position = head[1:], position + 1
        name, size = head[:4], int.from_bytes(head[4:8], order)
        if name == b"data" and not has_samples:
            size, has_samples = sample_bytes, True
        elif has_samples and not (_CHUNK_NAME.fullmatch(name) and position + 8 + size <= file_bytes):
            break
        elif name == b"ds64":  # RF64's lengths, which the log does not check
            file.seek(position + 16)
            is_truncated = int.from_bytes(file.read(8), order) > sample_bytes + 1
        elif name == b"CAL1":
            file.seek(position + 8)
            calibration = file.read(min(size, 1024))
        position += 8 + size
    file.seek(position)
    trailer = file.read(_MAX_PADDING_BYTES + 1)
    is_tag = re.match(rb"ID3[\2-\4]\0", trailer) or (trailer.startswith(b"TAG") and len(trailer) == 128)
    is_padding = len(trailer) < 8 or (len(trailer) <= _MAX_PADDING_BYTES and not any(trailer))
    return calibration, TRUNCATED if is_truncated else None if is_tag or is_padding else _TRAILING_DATA


def _parse_calibration(calibration: bytes, track_count: int) -> tuple[str, list[float]]:
    """Return the unit and each track's gain. Formats 0 and 1 are counts per m/s^2, 2 per volt, and 3 per 50 mV."""
    match = _CALIBRATION.search(calibration)
    counts = [int(digits) for digits in match.group(1, 2, 4, 5) if digits][:track_count] if match else []
    if not match or len(counts) < track_count or not all(counts):
        raise UnreadableError(
            "has a calibration (CAL1) that cannot be read. Export it again from the sensor's program."
        )
    unit, scale = {None: ("g", get_unit_factor("m/s^2", "g")), b"2": ("V", 1.0), b"3": ("V", 0.05)}[match[3]]
    return unit, [_FULL_SCALE_COUNTS / count * scale for count in counts]


def _read_slice(path: Path, track: int, dtype: np.dtype, gain: float, index: tuple[Any, ...]) -> np.ndarray:
    start, stop = index[0].start, index[0].stop
    with wrap_read_errors(path):
        frames, _ = soundfile.read(path, start=start, stop=stop, dtype=dtype.name, always_2d=True)
        if len(frames) < stop - start:
            raise UnreadableError(FILE_CHANGED)
        return frames[:, track] if gain == 1 else frames[:, track] * gain
