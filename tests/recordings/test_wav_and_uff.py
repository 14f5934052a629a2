import io
import struct

import numpy as np
import pytest
import soundfile

from mskacnn.errors import RecordingError
from mskacnn.recordings import load_recording, open_recordings
from tdms_files import make_noise

SAMPLES = (make_noise(3001, dtype="f8") / 8).round(4)


def build_chunk(name, content):
    return name + struct.pack("<I", len(content)) + content + b"\0" * (len(content) % 2)


def build_wav(samples=SAMPLES, subtype="PCM_24", **options):
    soundfile.write(stream := io.BytesIO(), samples, 16_000, subtype, **{"format": "WAV"} | options)
    return stream.getvalue()


def insert_chunk(content, chunk, offset):
    return b"RIFF" + struct.pack("<I", len(content) + len(chunk) - 8) + content[8:offset] + chunk + content[offset:]


def write_file(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    return tmp_path / name


@pytest.mark.parametrize("is_last", [False, True])
@pytest.mark.parametrize(
    ("code", "unit", "full_scales"),
    [
        (b"13300065000260101", "g", [2**23 / 9.80665 / 33_000, 2**23 / 9.80665 / 65_000]),
        (b"208388610419430260101", "V", [10, 20]),
        (b"300419430020972260101", "V", [10, 20]),
    ],
)
def test_a_calibrated_wav(tmp_path, code, unit, full_scales, is_last):
    content = build_wav(np.stack([SAMPLES / scale for scale in full_scales], axis=1))
    calibration = build_chunk(b"CAL1", b"333D01  000042    " + code[:1] + b"000042" + code[1:] + b"   ")
    path = write_file(tmp_path, "part.wav", insert_chunk(content, calibration, len(content) if is_last else 36))
    first, second = open_recordings(path).recordings
    assert (first.unit, second.unit, first.defect) == (unit, unit, None)
    np.testing.assert_allclose([first.read(), second.read()], [SAMPLES, SAMPLES], atol=1e-4)


def test_a_calibration_that_cannot_be_read_is_refused(tmp_path):
    with pytest.raises(RecordingError, match="CAL1"):
        open_recordings(
            write_file(tmp_path, "part.wav", insert_chunk(build_wav(), build_chunk(b"CAL1", b"333D01 unknown"), 36))
        )


@pytest.mark.parametrize("options", [{}, {"subtype": "FLOAT"}, {"format": "RF64"}, {"endian": "BIG"}])
def test_a_wav_with_more_samples_than_its_header_covers_cannot_pass(tmp_path, options):
    complete, half = build_wav(**options), build_wav(SAMPLES[:1500], **options)
    assert load_recording(write_file(tmp_path, "part.wav", complete)).defect is None
    data_offset = half.index(b"data") + 8
    for header in (half[:data_offset], complete[:8] + half[8:data_offset]):
        content = header + complete[data_offset:]
        assert load_recording(write_file(tmp_path, "part.wav", content)).defect
    assert load_recording(write_file(tmp_path, "part.wav", complete[:-10])).defect


@pytest.mark.parametrize(
    "trailer", [build_chunk(b"LIST", b"INFOx") + build_chunk(b"id3 ", b"abc"), b"TAG".ljust(128), bytes(500)]
)
def test_trailing_metadata_is_not_a_defect(tmp_path, trailer):
    assert (
        load_recording(write_file(tmp_path, "part.wav", insert_chunk(build_wav(), trailer, len(build_wav())))).defect
        is None
    )


def build_dataset(
    title="Drive end", unit="g", *, double=False, order="", kind=1, quantity=12, node=1, even=True, count=3001
):
    """Return a dataset 58 at 51.2 kHz, which is binary if it has a byte `order`."""
    values = SAMPLES if even else np.stack([np.arange(len(SAMPLES)) / 51_200, SAMPLES], axis=1).ravel()
    if order and double and not even:  # the abscissa is in single precision also beside doubles
        body = np.rec.fromarrays([values[::2], SAMPLES], f"{order}f4,{order}f8").tobytes()
    elif order:
        body = values.astype(f"{order}f{8 if double else 4}").tobytes()
    if order:
        lines = [f"    58b{1 if order == '<' else 2:6}{2:6}{11:12}{len(body):12}{0:6}{0:6}{0:12}{0:12}"]
    else:
        cells, width = [f"{value:20.12E}" if double else f"{value:13.5E}" for value in values], 4 if double else 6
        body = "".join(
            "".join(cells[start : start + width]).ljust(80) + "\r\n" for start in range(0, len(cells), width)
        ).encode()
        lines = ["    58"]
    lines += [title, *["NONE"] * 4, f"{kind:5}{0:10}{0:5}{0:10} {'Motor':10}{node:10}{3:4} {'NONE':10}{0:10}{0:4}"]
    lines += [f"{4 if double else 2:10}{count:10}{even:10}{0:13.5E}{even / 51_200:13.5E}{0:13.5E}"]
    for code, label in ((17, "s"), (quantity, unit), (0, "NONE"), (0, "NONE")):
        lines.append(f"{code:10}{0:5}{0:5}{0:5} {'NONE':20} {label:20}")
    return "\r\n".join(["    -1", *lines, ""]).encode("cp1252") + body + b"    -1\r\n"


@pytest.mark.parametrize(
    "form",
    [
        {},
        {"double": True},
        {"even": False},
        {"order": "<"},
        {"order": ">", "double": True},
        {"order": "<", "double": True, "even": False},
    ],
    ids=str,
)
def test_uff_time_records(tmp_path, form):
    header = b"    -1\r\n   151\r\nRig 2\r\n    -1\r\n"
    others = (
        build_dataset("Spectrum", kind=12)
        + build_dataset("Hammer", "NONE", quantity=13)
        + build_dataset("Oil", "°C", quantity=5)
    )
    recording = load_recording(write_file(tmp_path, "part.uff", header + build_dataset("Süd", "m/s²", **form) + others))
    assert (recording.channel, recording.sample_rate_hz, recording.unit, recording.defect) == (
        "Süd",
        51_200,
        "m/s²",
        None,
    )
    np.testing.assert_allclose(recording.read(), SAMPLES, atol=1e-7)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_uff_in_unicode(tmp_path, encoding):
    recording = load_recording(write_file(tmp_path, "part.uff", build_dataset("Süd").decode("cp1252").encode(encoding)))
    assert (recording.channel, recording.sample_count, recording.defect) == ("Süd", len(SAMPLES), None)


def test_uff_records_with_one_title_are_named_by_their_points(tmp_path):
    path = write_file(tmp_path, "part.asc", build_dataset("Time record") + build_dataset("Time record", node=2))
    assert [recording.channel for recording in open_recordings(path).recordings] == ["Motor 1 +Z", "Motor 2 +Z"]


@pytest.mark.parametrize("order", ["", "<"])
def test_truncated_or_miscounted_uff_cannot_pass(tmp_path, order):
    first, second = build_dataset(order=order), build_dataset("Fan end", order=order)
    miscounted = [build_dataset(order=order, count=count) for count in (1500, 9_999_999_999)]
    for content in (*(first + second[:size] for size in (5, 20, 400, 5000, -9)), *miscounted):
        assert load_recording(write_file(tmp_path, "part.uff", content)).defect
    with pytest.raises(RecordingError, match="no whole dataset 58"):
        open_recordings(write_file(tmp_path, "part.uff", first[:5000]))
