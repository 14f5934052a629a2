"""Stated speeds, speed channels and tachometers, and the part's serial."""

import tracemalloc

import h5py
import numpy as np
import pytest
from scipy.io import savemat

from mskacnn.recordings import open_recordings
from mskacnn.recordings.recording import PULSES_PER_MINUTE, RPM
from tdms_files import (
    TIMES_S,
    TIMING_PROPERTIES,
    WAVEFORM_PROPERTIES,
    build_segment,
    make_noise,
    make_pulses,
    write_channels,
)

VIBRATION = make_noise(len(TIMES_S))
PROFILE_TIMES_S = np.arange(400) / 100


def write_and_open(directory, *others, root=None, **options):
    return open_recordings(
        write_channels(directory / "part.tdms", ("Rig", "DE", VIBRATION, WAVEFORM_PROPERTIES), *others, root=root),
        **options,
    )


@pytest.mark.parametrize(
    "stated",
    [
        *({"rpm": value} for value in ("900 rpm", "900RPM", "900 1/min", "900/min", "15 Hz", "15,0 Hz", -900, "-900")),
        {"Shaft Speed": 900.0},
        {"Speed (Hz)": 15},
        {"Drehzahl [1/min]": "900"},
        {"speed": 15, "speed_unit": "rps"},
        {"rpm": 900, "Speed": "15.1 Hz", "Max speed": 3000, "NI_CM_Speed": 0},
    ],
    ids=str,
)
def test_a_stated_speed_is_read_and_not_overridden(tmp_path, stated):
    recording = write_and_open(tmp_path, root=stated, rpm=1800).get_single_recording()
    assert (recording.rpm, recording.defect) == (900, None)


@pytest.mark.parametrize("value", ["3,600", "1.800 rpm", "fast", "900-1800", "2 m/s", float("nan"), 50])
def test_a_speed_that_cannot_be_read_needs_the_option(tmp_path, value):
    recording = write_and_open(tmp_path, root={"speed": value}).get_single_recording()
    assert recording.rpm is None
    assert f"'{value}'" in recording.defect
    assert "--rpm" in recording.defect
    overridden = write_and_open(tmp_path, root={"speed": value}, rpm=3600).get_single_recording()
    assert (overridden.rpm, overridden.defect) == (3600, None)


@pytest.mark.parametrize("value", [0, "0", "", " ", "0 rpm"])
def test_zero_or_empty_speed_is_unknown(tmp_path, value):
    recording = write_and_open(tmp_path, root={"rpm": value}).get_single_recording()
    assert (recording.rpm, recording.defect) == (None, None)


def test_conflicting_speeds_are_a_defect(tmp_path):
    assert (
        "900 and 1800 rpm"
        in write_and_open(tmp_path, root={"rpm": 900, "speed_hz": 30}, rpm=900).get_single_recording().defect
    )
    assert (
        "900 and 1800 rpm"
        in write_and_open(tmp_path, ("Info", "RPM", np.array([1800.0]), {}), root={"rpm": 900})
        .get_single_recording()
        .defect
    )
    path = tmp_path / "changed.tdms"
    path.write_bytes(
        b"".join(
            build_segment({"acc": make_noise()}, properties=WAVEFORM_PROPERTIES | {"rpm": rpm}) for rpm in (900, 1800)
        )
    )
    assert "900 and 1800 rpm" in open_recordings(path).get_single_recording().defect
    recordings = write_and_open(
        tmp_path, ("Rig", "FE", VIBRATION, WAVEFORM_PROPERTIES | {"speed_rpm": 1800}), root={"rpm": 900}
    ).recordings
    assert [(recording.rpm, recording.defect) for recording in recordings] == [(900, None), (1800, None)]


@pytest.mark.parametrize("setting", ["Speed: 900 rpm", "RPM;900", "Speed;15;Hz", "# shaft speed = 900 1/min"])
def test_a_speed_and_a_serial_above_a_table(tmp_path, setting):
    head = f"Serial Number;0042\nSensor serial;9\nfs;12000\n{setting}\nDE;FE\n"
    (tmp_path / "part.csv").write_text(head + "".join(f"{x:.4f};{-x:.4f}\n" for x in make_noise()))
    file = open_recordings(tmp_path / "part.csv")
    assert (file.serial, file.recordings[1].rpm, file.recordings[1].defect) == ("0042", 900, None)


def test_serial_comes_from_the_file_and_never_from_a_sensor(tmp_path):
    assert write_and_open(tmp_path, root={"Serial Number": " A-17 ", "Device Serial Number": "1F"}).serial == "A-17"
    sensor = ("Rig", "FE", VIBRATION, WAVEFORM_PROPERTIES | {"serial": "LW123"})
    assert write_and_open(tmp_path, sensor, root={"sensor_serial": "9", "serial": ""}).serial == "part"
    savemat(tmp_path / "a.mat", {"serial": 4711.0, "accel": {"data": VIBRATION, "serial": "LW123"}})
    np.savez(tmp_path / "a.npz", accel=VIBRATION, SerialNo="4711")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["accel"], file.attrs["serial"] = VIBRATION, 4711
    assert [open_recordings(path).serial for path in tmp_path.glob("a.*")] == ["4711"] * 3


@pytest.mark.parametrize(
    ("name", "properties", "rate_hz", "per_rpm"),
    [
        ("ai3", TIMING_PROPERTIES | {"unit_string": "rpm"}, 12_000, 1),
        ("n", {"unit_string": "1/min"}, 12_000, -1),
        ("Shaft speed", {"unit_string": "Hz", "wf_increment": 0.1}, 10, 1 / 60),
        ("omega", {"unit_string": "rad/s", "wf_increment": 1 / 250}, 250, np.pi / 30),
        ("Motor RPM", {}, 20, 1),
        ("Speed", {}, 12_000, 1),
    ],
)
@pytest.mark.parametrize("selection", [{}, {"channels": ["DE"]}, {"points": ["DE"]}], ids=str)
def test_speed_channel_gives_a_profile_in_rpm(tmp_path, name, properties, rate_hz, per_rpm, selection):
    values = (900 + 100 * np.arange(4 * rate_hz) / rate_hz) * per_rpm
    (speed,) = write_and_open(tmp_path, ("Rig", name, values, properties), **selection).speeds
    assert (speed.channel, speed.group, speed.unit, speed.sample_rate_hz) == (name, "Rig", RPM, 100)
    np.testing.assert_allclose(speed.read()[:390], 900 + 100 * PROFILE_TIMES_S[:390], rtol=1e-3)


def test_a_short_list_of_speeds_does_not_take_the_rate_of_the_vibration(tmp_path):
    savemat(tmp_path / "part.mat", {"accel": VIBRATION, "fs": 12_000, "rpm": np.linspace(900, 1300, 40, False)})
    (speed,) = open_recordings(tmp_path / "part.mat").speeds
    np.testing.assert_allclose(speed.read()[:390], 900 + 100 * PROFILE_TIMES_S[:390])


@pytest.mark.parametrize("values", [[900.0], ["900 rpm"], [899.0, 900.0, 901.0]])
def test_a_few_values_state_the_speed(tmp_path, values):
    file = write_and_open(tmp_path, ("Rig", "Speed", np.array(values), {"unit_string": "rpm"}))
    assert (file.get_single_recording().rpm, file.speeds) == (900, [])


@pytest.mark.parametrize("pulse_hz", [4.97, 29.95, 1797.3])
@pytest.mark.parametrize("roughness", [0, 1])
def test_tachometer_gives_pulses_per_minute(tmp_path, pulse_hz, roughness):
    signal = make_pulses(pulse_hz * TIMES_S, 0.4, ringing=0.3 * roughness, noise_v=0.2 * roughness)
    (speed,) = write_and_open(tmp_path, ("Rig", "Tacho", signal, TIMING_PROPERTIES | {"unit_string": "V"})).speeds
    assert (speed.unit, speed.sample_count) == (PULSES_PER_MINUTE, 400)
    np.testing.assert_allclose(speed.read(), 60 * pulse_hz, rtol=1e-3)


def test_tachometer_shows_a_standstill_and_uses_pulses_per_revolution(tmp_path):
    pulse_counts = 120 * np.cumsum((TIMES_S > 0.5) & (abs(TIMES_S - 2) > 0.5) & (TIMES_S < 3.5)) / 12_000
    (speed,) = write_and_open(
        tmp_path, ("Rig", "Tacho", make_pulses(pulse_counts) > 1, TIMING_PROPERTIES | {"Pulses per rev": 4})
    ).speeds
    assert speed.unit == RPM
    np.testing.assert_allclose(speed.read()[[10, 60, 140, 200, 260, 340, 390]], [0, 1800, 1800, 0, 1800, 1800, 0], 1e-3)


@pytest.mark.parametrize(
    ("name", "unit", "values"),
    [("Speed", "V", 3 + TIMES_S), ("Tacho", "V", 0 * TIMES_S), ("Mains", "Hz", 50 + 0 * TIMES_S)],
)
def test_unscaled_dead_or_unrelated_channel_gives_no_speed(tmp_path, name, unit, values):
    file = write_and_open(tmp_path, ("Rig", name, values, TIMING_PROPERTIES | {"unit_string": unit}))
    assert (file.speeds, list(file.skipped)) == ([], [name])


def test_a_long_tachometer_takes_bounded_memory(tmp_path):
    block = {"acc": VIBRATION, "Tacho": make_pulses(1500 * TIMES_S, 0.45).astype("f4")}
    (tmp_path / "part.tdms").write_bytes(build_segment(block, properties=TIMING_PROPERTIES) * 200)
    tracemalloc.start()
    (speed,) = open_recordings(tmp_path / "part.tdms").speeds
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_allclose(speed.read(), 90_000, rtol=1e-3)
    assert peak_bytes < 35e6  # the channel alone has 38 MB
