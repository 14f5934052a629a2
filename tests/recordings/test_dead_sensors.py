"""A second sensor that produced no samples is never skipped, in any format."""

import h5py
import numpy as np
import pytest
from scipy.io import savemat

from mskacnn.recordings import open_recordings
from tdms_files import make_noise, write_channels

GOOD_SAMPLES = make_noise(1000, dtype="f8").round(4)


def write_hdf5(path, variables):
    with h5py.File(path, "w") as file:
        for name, values in variables.items():
            file[name] = values.astype("S") if values.dtype.kind == "U" else values


def write_mat_v73(path, variables):
    with h5py.File(path, "w", userblock_size=512) as file:
        for name, values in variables.items():
            if values.dtype.kind == "U":
                texts = [
                    file.create_dataset(f"#refs#/{name}{n}", data=np.uint16([*map(ord, t)]))
                    for n, t in enumerate(values)
                ]
                for text in texts:
                    text.attrs["MATLAB_class"] = np.bytes_("char")
                file.create_dataset(name, data=[[text.ref for text in texts]], dtype=h5py.ref_dtype)
            elif values.size:
                file[name] = values[None]
            else:
                file.create_dataset(name, data=np.uint64([0, 0])).attrs["MATLAB_empty"] = np.uint8(1)
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")


WRITERS = {
    "part.mat": savemat,
    "cells.mat": lambda path, variables: savemat(
        path, {name: x.astype(object) if x.dtype.kind == "U" else x for name, x in variables.items()}
    ),
    "v73.mat": write_mat_v73,
    "part.npz": lambda path, variables: np.savez(path, **variables),
    "part.h5": write_hdf5,
    "part.tdms": lambda path, variables: write_channels(path, *(("Rig", name, x, {}) for name, x in variables.items())),
}


def write_and_open(directory, file_name, **variables):
    WRITERS[file_name](directory / file_name, {name: np.array(values) for name, values in variables.items()})
    return open_recordings(directory / file_name, sample_rate_hz=12_000)


def is_blocking(file, name):
    """Return whether the channel is refused, or reaches the scorer with too few or NaN samples."""
    samples = next((r.read() for r in file.recordings if r.channel == name), GOOD_SAMPLES)
    return name in file.refused or len(samples) < 32 or bool(np.isnan(samples).any())


@pytest.mark.parametrize("file_name", WRITERS)
@pytest.mark.parametrize(
    ("first", "second", "values"),
    [
        ("DE", "FE", []),
        ("left", "spare", []),
        ("DE", "accel2", [0.0]),
        ("pump1", "pump2", [0.0]),
        ("x", "y", [0.1, 0.2, 0.1]),
        ("DE", "FE", ["OPEN"]),
        ("DE", "gearbox", ["1.#QNAN"] * 40),
        ("DE", "gearbox", [str(value) for value in GOOD_SAMPLES[:40]]),
        ("DE", "FE", ["kein Signal"] * 40),
    ],
)
def test_empty_short_or_text_sensor_blocks_a_pass(tmp_path, file_name, first, second, values):
    assert is_blocking(write_and_open(tmp_path, file_name, **{first: GOOD_SAMPLES, second: values}), second)


@pytest.mark.parametrize("file_name", WRITERS)
def test_notes_and_settings_are_not_sensors(tmp_path, file_name):
    notes = {"comment": [], "limits": [1.0, 2.0], "serial": ["4711"] * 40, "status": ["OPEN"] * 40, "UserData": []}
    notes |= {"DE_gain": [10.0], "x0": [0.0], "bearing": [6205.0], "channel": [1.0], "shift": ["early", "late"] * 20}
    file = write_and_open(tmp_path, file_name, DE=GOOD_SAMPLES, x=GOOD_SAMPLES, **notes)
    assert ([r.channel for r in file.recordings], file.refused) == (["DE", "x"], {})


def test_a_group_named_as_settings_hides_no_sensor(tmp_path):
    channels = [("Results", "DE", GOOD_SAMPLES), ("Results", "FE", np.empty(0)), ("Limits", "DE", np.array([0.0, 2.0]))]
    file = open_recordings(
        write_channels(tmp_path / "part.tdms", *((*channel, {}) for channel in channels)), sample_rate_hz=12_000
    )
    assert (list(file.refused), list(file.skipped)) == (["Results/FE"], ["Limits/DE"])


def test_dead_sensors_in_structs_cells_and_links_block_a_pass(tmp_path):
    cells = np.empty(3, object)
    cells[:] = [GOOD_SAMPLES, np.empty(0), 0.0]
    savemat(tmp_path / "part.mat", {"a": {"values": GOOD_SAMPLES}, "b": {"values": 0.0}, "c": cells})
    file = open_recordings(tmp_path / "part.mat", sample_rate_hz=12_000)
    assert all(is_blocking(file, name) for name in ("b/values", "c/2", "c/3"))
    with h5py.File(tmp_path / "part.h5", "w") as stored:
        stored["DE"], stored["FE"], stored["ch3"] = GOOD_SAMPLES, h5py.ExternalLink("other.h5", "/FE"), h5py.Empty("f")
        stored.attrs["ch1"] = 100
    assert sorted(open_recordings(tmp_path / "part.h5", sample_rate_hz=12_000).refused) == ["FE", "ch3"]


def write_csv(path, names, rows):
    path.write_text("\n".join(",".join(row) for row in [names, *rows]) + "\n")


def write_lvm(path, names, rows):
    lines = ["LabVIEW Measurement\t", "Separator\tTab", "X_Columns\tNo", "***End_of_Header***\t", "\t"]
    lines += ["Channels\t" + str(len(names)) + "\t" * len(names), "Samples" + f"\t{len(rows)}" * len(names) + "\t"]
    lines += ["***End_of_Header***\t", "\t".join(["X_Value", *names, "Comment"])]
    path.write_text("\n".join(lines + ["\t".join(["", *row]) for row in rows]) + "\n")


@pytest.mark.parametrize(("suffix", "save"), [(".csv", write_csv), (".lvm", write_lvm)])
@pytest.mark.parametrize("word", ["OPEN", "1.#QNAN", "-1.#IND00", "Overload", "---", "****", "kein Signal"])
@pytest.mark.parametrize("from_row", [0, 5, 150])
def test_text_in_a_sensor_column_blocks_a_pass(tmp_path, suffix, save, word, from_row):
    rows = [[str(x), word if n >= from_row else str(-x), "OPEN", "A-17"] for n, x in enumerate(GOOD_SAMPLES)]
    name = "FE" if word == "kein Signal" and not from_row else "gearbox"
    save(path := tmp_path / f"part{suffix}", ["DE", name, "Valve state", "Serial"], rows)
    file = open_recordings(path, sample_rate_hz=12_000)
    assert is_blocking(file, name)
    assert list(file.skipped) == ["Valve state", "Serial"]
    np.testing.assert_array_equal(file.recordings[0].read(), GOOD_SAMPLES)


def test_failed_readings_without_a_header_become_nan(tmp_path):
    rows = [["OPEN", str(x), "-1.#IND" if n > 900 else str(x), "2026-10-12", "ok"] for n, x in enumerate(GOOD_SAMPLES)]
    write_csv(tmp_path / "part.csv", rows[0], rows[1:])
    file = open_recordings(tmp_path / "part.csv", sample_rate_hz=12_000)
    assert [np.isnan(recording.read()).sum() for recording in file.recordings] == [1000, 0, 99]
    assert not file.refused
