"""Build TDMS files byte by byte, in layouts that NI's programs write and npTDMS cannot, and generate test signals."""

import struct

import numpy as np
from nptdms import ChannelObject, RootObject, TdmsWriter

RATE_HZ = 12_000
TIMES_S = np.arange(4 * RATE_HZ) / RATE_HZ
TIMING_PROPERTIES = {"wf_increment": 1 / RATE_HZ}
WAVEFORM_PROPERTIES = {"wf_increment": 1 / RATE_HZ, "unit_string": "g"}
_TYPE_CODE = {"i2": 2, "i4": 3, "u1": 5, "f4": 9, "f8": 10}
_DAQMX_TYPE_CODE = {"u1": 0, "i2": 3, "i4": 5, "f4": 8, "f8": 9}


def _pack_string(value, order):
    raw = value if isinstance(value, bytes) else value.encode()
    return struct.pack(order + "I", len(raw)) + raw


def _pack_properties(properties, order):
    packed = struct.pack(order + "I", len(properties))
    for name, value in properties.items():
        packed += _pack_string(name, order)
        if isinstance(value, str | bytes):
            packed += struct.pack(order + "I", 0x20) + _pack_string(value, order)
        else:
            packed += struct.pack(
                order + ("Id" if isinstance(value, float) else "Ii"), 10 if isinstance(value, float) else 3, value
            )
    return packed


def build_segment(
    channels, *, storage="contiguous", order="<", chunks=1, metadata="full", properties=None, unfinished=False
):
    """Return a segment with `channels` (arrays by name) in the group Rig. `metadata` is "full", "same" or "none"."""
    codes = [samples.dtype.str[1:] for samples in channels.values()]
    widths = [samples.dtype.itemsize for samples in channels.values()]
    metadata_bytes = struct.pack(order + "I", len(channels))
    for position, (name, samples) in enumerate(channels.items()):
        count = len(samples) // chunks
        if metadata == "same":
            index = struct.pack(order + "I", 0)
        elif storage == "daqmx":
            scaler = (_DAQMX_TYPE_CODE[codes[position]], 0, sum(widths[:position]), 0, 0)
            index = struct.pack(order + "IIIQI5III", 0x1269, 0xFFFFFFFF, 1, count, 1, *scaler, 1, sum(widths))
        else:
            index = struct.pack(order + "IIIQ", 20, _TYPE_CODE[codes[position]], 1, count)
        metadata_bytes += _pack_string(f"/'Rig'/'{name}'", order) + index + _pack_properties(properties or {}, order)
    stored = [samples.astype(order + code) for samples, code in zip(channels.values(), codes, strict=True)]
    if storage == "contiguous":
        data = b"".join(samples.reshape(chunks, -1)[chunk].tobytes() for chunk in range(chunks) for samples in stored)
    else:
        data = np.rec.fromarrays(stored).tobytes()
    metadata_bytes = b"" if metadata == "none" else metadata_bytes
    toc_mask = 8 | {"full": 6, "same": 2, "none": 0}[metadata] | 64 * (order == ">")
    toc_mask |= {"contiguous": 0, "interleaved": 32, "daqmx": 128 | 32}[storage]
    length = 2**64 - 1 if unfinished else len(metadata_bytes) + len(data)
    return (
        b"TDSm"
        + struct.pack("<I", toc_mask)
        + struct.pack(order + "IQQ", 4713, length, len(metadata_bytes))
        + metadata_bytes
        + data
    )


def build_linear_scale(slope, intercept=0.0, source=0):
    """Return the properties of a linear scale. Scale 0 is DAQmx's raw counts."""
    return {
        "NI_Scaling_Status": "unscaled",
        "NI_Number_Of_Scales": 2,
        "NI_Scale[1]_Scale_Type": "Linear",
        "NI_Scale[1]_Linear_Slope": slope,
        "NI_Scale[1]_Linear_Y_Intercept": intercept,
        "NI_Scale[1]_Linear_Input_Source": source,
    }


def write_channels(path, *channels, root=None):
    """Write `channels`, each a tuple (group, name, samples, properties), and return `path`."""
    with TdmsWriter(str(path)) as writer:
        writer.write_segment([RootObject(root), *(ChannelObject(*channel) for channel in channels)])
    return path


def make_impacts(seed=0):
    """Return 4 s of vibration of a faulty bearing."""
    ringing = np.exp(-900 * TIMES_S[:100]) * np.sin(2 * np.pi * 3100 * TIMES_S[:100])
    impulses = np.diff(np.floor(107.3 * TIMES_S), prepend=0)
    return np.convolve(impulses, ringing)[: len(TIMES_S)] + 0.05 * make_noise(len(TIMES_S), seed)


def make_pulses(pulse_counts, duty=0.3, ringing=0.0, noise_v=0.0):
    """Return a 5 V tachometer signal, given the cumulative pulse count at each sample."""
    square = 5.0 * (pulse_counts % 1 < duty)
    impulse_response = ringing * 0.7 ** np.arange(20) * np.cos(1.9 * np.arange(20))
    return (
        square
        + np.convolve(np.diff(square, prepend=square[0]), impulse_response)[: len(pulse_counts)]
        + noise_v * make_noise(len(pulse_counts), 7)
    )


def make_noise(count=2000, seed=0, dtype="f4"):
    return (
        (np.random.default_rng(seed).standard_normal(count) * (1 if dtype[0] == "f" else 40))
        .astype(dtype[0].replace("u", "i") + dtype[1])
        .view(dtype)
    )
