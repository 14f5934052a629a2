import shutil

import h5py
import numpy as np
import pytest
import soundfile
from scipy.io import loadmat, savemat

from mskacnn.errors import RecordingError
from mskacnn.recordings import Recording, find_recordings, load_recording, open_recordings, write_tdms
from tdms_files import make_noise

SAMPLES = (make_noise(3000, dtype="f8") / 8).round(5)
RATE_HZ = 25_600


def write_mat_struct(path):
    savemat(path, {"run": {"accel": {"data": SAMPLES, "unit": "g"}, "Fs": RATE_HZ, "note": "spindle 2"}})


def write_mat_simulink(path):
    savemat(path, {"scope": {"time": np.arange(3000) / RATE_HZ, "signals": {"values": SAMPLES, "unit": "g"}}})


def write_mat_v73(path):
    with h5py.File(path, "w", userblock_size=512) as file:
        values = {"data": SAMPLES[None], "fs": [[float(RATE_HZ)]], "unit": np.uint16([[103]]), "ok": np.ones((1, 99))}
        for name, value in values.items():
            matlab_class = {"unit": "char", "ok": "logical"}.get(name, "double")
            file.create_dataset(f"run/{name}", data=value).attrs["MATLAB_class"] = np.bytes_(matlab_class)
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")


def write_hdf5(path):
    with h5py.File(path, "w") as file:
        file.attrs["sample_rate_hz"] = RATE_HZ
        file.create_dataset("rig/accel", data=SAMPLES.astype(">f8"), compression="gzip").attrs["units"] = "g"
        file["rig/loop"] = file["rig"]
        file["elsewhere"] = h5py.ExternalLink("missing.h5", "/")


def write_npz(path):
    np.savez(path, time=np.arange(3000) / RATE_HZ, accel=SAMPLES, unit="g")


def write_npy(path):
    np.save(path, np.rec.fromarrays([np.arange(3000) / RATE_HZ, SAMPLES], names="time_s,accel_g"))


def write_lvm(path, segments=1, pause_s=0.0, x_columns="One"):
    lines = ["LabVIEW Measurement\t", "Writer_Version\t2", "Separator\tTab", "Decimal_Separator\t,"]
    lines += [f"X_Columns\t{x_columns}", "***End_of_Header***\t"]
    for number, segment in enumerate(np.split(SAMPLES, segments)):
        start_s = number * (len(segment) / RATE_HZ + pause_s)
        lines += ["\t", "Channels\t2\t\t", f"Samples\t{len(segment)}\t{len(segment)}\t", "Y_Unit_Label\tg\t°C\t"]
        lines += ["X_Dimension\tTime\tTime\t", f"X0\t{start_s:.10E}\t{start_s:.10E}\t"]
        lines += ["Delta_X\t3.906250E-5\t3.906250E-5\t", "***End_of_Header***\t\t\t", "X_Value\tai0\tai1\tComment"]
        for row, value in enumerate(segment):
            time = f"{start_s + row / RATE_HZ:.6f}" if x_columns == "One" else ""
            lines.append(f"{time}\t{value:.6f}\t21.5")
    path.write_bytes("\r\n".join([*lines, ""]).replace(".", ",").encode("cp1252"))


WRITERS = {
    "struct.mat": write_mat_struct,
    "simulink.mat": write_mat_simulink,
    "v73.mat": write_mat_v73,
    "part.h5": write_hdf5,
    "part.npz": write_npz,
    "part.npy": write_npy,
    "part.lvm": write_lvm,
    "segments.lvm": lambda path: write_lvm(path, segments=3),
    "no-times.lvm": lambda path: write_lvm(path, segments=3, x_columns="No"),
}


@pytest.mark.parametrize("name", WRITERS)
def test_each_format_gives_the_same_recording(tmp_path, name):
    WRITERS[name](tmp_path / name)
    recording = open_recordings(tmp_path / name).get_single_recording()
    assert (recording.sample_rate_hz, recording.unit, recording.defect) == (RATE_HZ, "g", None)
    np.testing.assert_array_equal(recording.read(), SAMPLES)
    np.testing.assert_array_equal(recording.read(10, 20), SAMPLES[10:20])
    assert list(tmp_path.iterdir()) == [tmp_path / name]


@pytest.mark.parametrize("name", [*WRITERS, "part.wav"])
@pytest.mark.parametrize("fraction", [0, 0.001, 0.3, 0.9])
def test_truncated_file_is_refused_or_cannot_pass(tmp_path, name, fraction):
    path = tmp_path / name
    WRITERS.get(name, lambda path: soundfile.write(path, SAMPLES, RATE_HZ))(path)
    path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size)])
    try:
        assert load_recording(path).defect
    except RecordingError as error:
        assert name in str(error)


def test_lvm_segments_with_pauses_are_not_joined(tmp_path):
    write_lvm(tmp_path / "part.lvm", segments=2, pause_s=5.0)
    assert [r.channel for r in open_recordings(tmp_path / "part.lvm").recordings] == ["Segment 1/ai0", "Segment 2/ai0"]


@pytest.mark.parametrize("subtype", ["PCM_16", "PCM_24", "FLOAT"])
def test_wav_subtypes(tmp_path, subtype):
    soundfile.write(tmp_path / "PART.WAV", np.stack([SAMPLES, -SAMPLES], axis=1), RATE_HZ, subtype)
    recording = load_recording(tmp_path / "PART.WAV", channel="ch2")
    assert (recording.sample_rate_hz, recording.unit, recording.defect) == (RATE_HZ, None, None)
    np.testing.assert_allclose(recording.read(), -SAMPLES, atol=2**-15)


@pytest.mark.parametrize("axis", [0, 1])
def test_matrix_is_read_along_its_longer_axis(tmp_path, axis):
    np.save(tmp_path / "part.npy", np.stack([-SAMPLES, SAMPLES], axis=axis))
    recording = load_recording(tmp_path / "part.npy", channel="signal:2", sample_rate_hz=RATE_HZ)
    np.testing.assert_array_equal(recording.read(), SAMPLES)


def test_pickles_are_not_loaded(tmp_path):
    np.save(tmp_path / "part.npy", np.array([{"accel": SAMPLES}]), allow_pickle=True)
    with pytest.raises(RecordingError, match="Python objects"):
        open_recordings(tmp_path / "part.npy")


def format_table(header, format_row, count=3000):
    return header + "".join(format_row(n / RATE_HZ, value) + "\n" for n, value in enumerate(SAMPLES[:count]))


def to_decimal_comma(text):
    return text.replace(".", ",")


TEXTS = {
    "plain": format_table("time,accel (g)\n", lambda t, x: f"{t:.6f},{x}"),
    "german excel": format_table(
        "Prüfstand 2;\n;\nZeit [s];Beschl. [g]\n", lambda t, x: to_decimal_comma(f"{t:.6f};{x}")
    ),
    "quoted commas": format_table(
        '"Time","Accel (g)"\n', lambda t, x: to_decimal_comma(f'"{t:.6f}";"{x}"').replace(";", ",")
    ),
    "row of units": format_table("Time\tai0\nms\tg\n", lambda t, x: f"{t * 1000:.4f}\t{x:.5E}"),
    "aligned by spaces": format_table("# Time (s)   Accel (g)\n", lambda t, x: f"{t:12.7f} {x:10.5f}"),
    "settings above": format_table("Sample rate: 25,6 kHz\nUnit;g\n\naccel\n", lambda t, x: to_decimal_comma(str(x))),
    "settings alone": format_table("# fs = 25600\n# unit = g\n", lambda t, x: str(x)),
    "clock times": format_table("Stamp,accel_g,note\n", lambda t, x: f"2026-10-12 08:19:{16 + t:09.6f},{x},ok"),
    "row numbers": format_table(",t,accel_g\n", lambda t, x: f"{round(t * RATE_HZ)},{t},{x}"),
}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "cp1252", "utf-16"])
@pytest.mark.parametrize("style", TEXTS)
def test_text_layouts_and_encodings(tmp_path, style, encoding):
    path = tmp_path / "part.txt"
    path.write_text(TEXTS[style], encoding, newline="\r\n")
    recording = load_recording(*find_recordings([tmp_path]))
    assert (recording.sample_rate_hz, recording.unit, recording.defect) == (RATE_HZ, "g", None)
    np.testing.assert_array_equal(recording.read(), SAMPLES)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("12,345\n13,5\n" * 40, "one number with a decimal comma, or two columns"),
        ("counts;more\n" + "1.234;567\n" * 40, "thousands separator"),
        ("a;b\n" + "0,5;0,25\n" * 40 + "1.234;0,5\n", r"line 42: '1.234'"),
        (TEXTS["plain"] + "0.2,unplugged\n", "line 3002: 'unplugged' is not a number"),
        (TEXTS["plain"] + "0.2,0,5\n", "line 3002 has more cells"),
        (format_table("t,a,b\n", lambda t, x: f"{t},{x} g,{x}"), r"line 2: .* g' is not a number"),
        ("a\nabout 0.5\n" + "0.25\n" * 40, "line 2: 'about 0.5'"),
        ("Notes on the rig\n", "no column of numbers"),
    ],
    ids=range(8),
)
def test_text_that_cannot_be_read_names_the_cause(tmp_path, text, cause):
    (tmp_path / "part.csv").write_text(text)
    with pytest.raises(RecordingError, match=cause):
        load_recording(tmp_path / "part.csv", sample_rate_hz=RATE_HZ)


def test_empty_column_or_spreadsheet_error_becomes_nan(tmp_path):
    (tmp_path / "part.csv").write_text("DE,FE,Comment\n#DIV/0!,,\n" + "0.5,,\n#N/A,,\n0.25,,\n" * 20)
    drive_end, fan_end = open_recordings(tmp_path / "part.csv", sample_rate_hz=RATE_HZ).recordings
    np.testing.assert_array_equal(drive_end.read(), [np.nan, *[0.5, np.nan, 0.25] * 20])
    assert np.isnan(fan_end.read()).all()


def test_missing_cell_is_nan_and_truncated_line_is_a_defect(tmp_path):
    (tmp_path / "part.csv").write_text(TEXTS["plain"] + f"{3000 / RATE_HZ:.6f},\n0.11")
    recording = load_recording(tmp_path / "part.csv")
    assert recording.defect
    np.testing.assert_array_equal(recording.read(), [*SAMPLES, np.nan])


@pytest.mark.parametrize(
    ("name", "channel", "rate_hz", "rpm"),
    [
        ("cwru-originals/105.mat", "X105_DE_time", 12_000, 1797),
        ("cwru-originals/174.mat", "X173_DE_time", 48_000, 1796),
        ("cwru-originals/3001.mat", "X056_DE_time", 12_000, None),
        ("cwru/48k/97.mat", "X097_DE_time", 48_000, 1796),
    ],
)
def test_cwru_originals(data, name, channel, rate_hz, rpm):
    recording = load_recording(data / name, sample_rate_hz=777)
    assert (recording.channel, recording.sample_rate_hz, recording.rpm) == (channel, rate_hz, rpm)


def test_a_cwru_file_with_another_record_inside(tmp_path):
    savemat(tmp_path / "99.mat", {"X098_DE_time": SAMPLES, "X099_DE_time": make_noise(485_063), "X098RPM": 1772})
    recording = load_recording(tmp_path / "99.mat")
    assert (recording.channel, recording.rpm) == ("X099_DE_time", None)


@pytest.mark.parametrize("name", ["97_12k.mat", "97.mat", "105.mat"])
def test_a_resampled_or_renamed_cwru_file_gets_no_rate(data, tmp_path, name):
    shutil.copy(data / "cwru/12k/97_12k.mat", tmp_path / name)
    with pytest.raises(RecordingError, match="states no sample rate"):
        load_recording(tmp_path / name)
    expected = loadmat(tmp_path / name)["X097_DE_time"][:, 0]
    np.testing.assert_array_equal(load_recording(tmp_path / name, sample_rate_hz=12_000).read(), expected)


def test_find_recordings_skips_other_files(tmp_path):
    (tmp_path / "day 2").mkdir()
    for name in ("day 2/p1.mat", "p10.TDMS", "p2.tdms", "p2.tdms_index", ".p3.tdms", "p4.h5", "photo.jpg"):
        (tmp_path / name).write_bytes(b"damaged")
    (tmp_path / "manifest.csv").write_text("Parts\nPath;Label\np2.tdms;normal\n", "utf-16")
    (tmp_path / "model").mkdir()
    for name in ("model.json", "layers.npz"):
        (tmp_path / "model" / name).touch()
    (tmp_path / "readme.txt").write_text("Recorded on rig 2.\n")
    (tmp_path / "results.csv").write_text("file,channel,verdict,label\n", "utf-8-sig")
    write_tdms(tmp_path / "results.tdms", [Recording.from_samples(SAMPLES, 3)], properties={"mskacnn_result": 1})
    with h5py.File(tmp_path / "results.h5", "w") as file:
        file.attrs["mskacnn_result"] = 1
    write_tdms(tmp_path / "mskacnn_result.tdms", [Recording.from_samples(SAMPLES, 3)])
    paths = find_recordings([tmp_path, *tmp_path.glob("*.tdms*"), tmp_path / "missing.tdms"])
    names = [path.relative_to(tmp_path).as_posix() for path in paths if path.name[0] != "."]
    assert names == ["day 2/p1.mat", "mskacnn_result.tdms", "p2.tdms", "p4.h5", "p10.TDMS", "missing.tdms"]
    with pytest.raises(RecordingError, match="holds results"):
        open_recordings(*find_recordings([tmp_path / "results.tdms"]))
