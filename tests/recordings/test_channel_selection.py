"""Possible vibration is never skipped, and a channel that is clearly something else does not block a pass."""

import numpy as np
import pytest

from mskacnn.recordings import open_recordings
from tdms_files import (
    TIMES_S,
    TIMING_PROPERTIES,
    WAVEFORM_PROPERTIES,
    make_impacts,
    make_noise,
    make_pulses,
    write_channels,
)

NOISE = make_noise(len(TIMES_S), 3, "f8")
RUN_UP = 50 * np.cumsum(np.clip(TIMES_S - 1, 0, 1)) / 12_000  # in revolutions: 1 s at standstill, then 1 s of run-up


def make_current(revolutions):
    return (
        sum(amplitude * np.sin(2 * np.pi * order * revolutions) for order, amplitude in ((1, 5), (5, 1), (7, 0.6)))
        + 0.15 * NOISE
    )


SAMPLES = {
    "fault": make_impacts(),
    "noise": NOISE,
    "fault on a bias": 11 + 0.02 * make_impacts(),
    "smooth fault on a bias": 0.9 + 0.003 * (NOISE + np.convolve(NOISE, np.cos(2.0 * np.arange(12)), "same")),
    "fault on a drift": 5 * np.exp(-TIMES_S) + 0.1 * make_impacts(),
    "fault on a tone": np.sin(2 * np.pi * 25 * TIMES_S) + 0.1 * make_impacts(),
    "fault on a step": 5 * (TIMES_S > 2) + 0.2 * make_impacts(),
    "late fault": make_impacts() * (TIMES_S > 3.5),
    "clipped fault": np.clip(100 * make_impacts(), -1, 1),
    "zero": np.zeros(len(TIMES_S)),
    "level": np.full(len(TIMES_S), 21.5),
    "noisy level": 21.5 + 0.2 * NOISE + 0.3 * np.sin(2 * np.pi * 50 * TIMES_S),
    "trend": 40 + TIMES_S + 0.05 * NOISE,
    "stepped trend": np.round(40 + TIMES_S + 0.05 * NOISE[::1200].repeat(1200), 1),
    "ramp": np.clip(TIMES_S - 1, 0, 1) * 3 + 0.01 * NOISE,
    "counter": np.arange(len(TIMES_S)),
    "pulses": make_pulses(25 * TIMES_S),
    "rough pulses": make_pulses(25 * TIMES_S, 0.5, ringing=0.35, noise_v=0.25),
    "narrow pulses": make_pulses(25 * TIMES_S, 0.01, ringing=0.25, noise_v=0.1),
    "fast pulses": make_pulses(1510 * TIMES_S, 0.5, noise_v=0.1),
    "late pulses": make_pulses(RUN_UP + 0.5, 0.1, ringing=0.2, noise_v=0.05),
    "pickup": np.gradient(np.exp(-(((25 * TIMES_S % 1 - 0.5) / 0.01) ** 2))) + 0.003 * NOISE,
    "one pulse": 5.0 * (abs(TIMES_S - 2) < 0.01) + 0.01 * NOISE,
    "sine": np.sin(2 * np.pi * 50 * TIMES_S) + 0.002 * NOISE,
    "current": make_current(50 * TIMES_S),
    "starting current": make_current(RUN_UP) * (TIMES_S > 1) + 0.02 * NOISE[::-1],
    "bits": (25 * TIMES_S % 1 < 0.5).astype("u1"),
    "late bytes": np.where(TIMES_S > 1, 128 + 100 * make_impacts(), TIMES_S > 0.5).astype("u1"),
}
FAULTS = [name for name in SAMPLES if "fault" in name]
PULSES = [name for name in SAMPLES if "pulses" in name]


def get_use(file, name):
    uses = {r.channel: "disputed" if r.is_disputed else "scored" for r in file.recordings}
    return (uses | dict.fromkeys(file.refused, "refused") | dict.fromkeys(file.skipped, "skipped"))[name]


def write_part(directory, name, unit, samples, **root):
    second = ("Rig", name, SAMPLES[samples], TIMING_PROPERTIES | ({"unit_string": unit} if unit else {}))
    return write_channels(directory / "part.tdms", ("Rig", "first", NOISE, WAVEFORM_PROPERTIES), second, root=root)


def combine_cases(names, units, samples):
    return [(name, unit, signal_name) for name in names for unit in units for signal_name in samples]


@pytest.mark.parametrize(
    ("name", "unit", "samples"),
    [
        *combine_cases(["Load 2", "TC1", "Speed", "Time"], ["g"], ["fault", "zero", "pulses", "counter"]),
        *combine_cases(["Tacho"], ["m/s²", "mm/s", "in/s pk", "G rms", "ms^-2"], ["trend"]),
        *combine_cases(
            ["Load 2 (g)", "Temp [m/s^2]", "Voltage (Trigger)", "X105_DE_time", "DE 1500 rpm"], [None], ["fault"]
        ),
        *combine_cases(["Load side", "High speed shaft", "Encoder end", "Tacho side"], ["V"], ["fault", "noise"]),
        *combine_cases(["Sensor (A)", "Bearing (N)", "Pump (C)", "Bearing (in)", "Attachment"], [None], ["fault"]),
        *combine_cases(["Sensor (A)", "Bearing (N)", "ai3"], [None], ["zero", "trend"]),
        *combine_cases(
            ["ai3"], ["counts", "EU", "m/s^", "m/s?", "mV/g", "gg", "Vrms", "pC", "% FS", "м/с²"], ["fault"]
        ),
        *combine_cases(["ai3"], ["V"], [*FAULTS, "late bytes"]),
        ("Accel X", "Pa", "fault"),  # so that its wrong unit is reported
    ],
)
def test_vibration_is_scored(tmp_path, name, unit, samples):
    assert get_use(open_recordings(write_part(tmp_path, name, unit, samples)), name) == "scored"


@pytest.mark.parametrize(
    ("name", "unit", "samples"),
    [
        *combine_cases(
            ["ai3"], ["mm", "l/min", "m³/h", "kW", "°C", "RPM", "N·m", "kg/s", "hPa", "A", "W/m2", "s"], ["noise"]
        ),
        *combine_cases(["ai4 [degC]", "Time (s)", "Motor current (A)"], [None], ["noise"]),
        *combine_cases(["Tacho"], ["V"], [*PULSES, "pickup", "sine", "ramp", "zero"]),
        *combine_cases(["Bearing temp", "TC1"], [None], ["level", "noisy level", "trend", "stepped trend"]),
        *combine_cases(["Motor current"], ["V"], ["sine", "current", "starting current", "trend"]),
        *combine_cases(["Trigger", "Dev1/port0/line2"], ["V"], ["one pulse", "pulses", "zero"]),
        *combine_cases(["SpindleSpeed", "Belt speed", "Accel temperature", "T1 (C)"], [None], ["trend"]),
        ("Sample index", None, "counter"),
        ("Serial number", None, "level"),
        ("line 3", None, "bits"),
    ],
)
def test_other_quantity_is_skipped(tmp_path, name, unit, samples):
    assert get_use(open_recordings(write_part(tmp_path, name, unit, samples)), name) == "skipped"


@pytest.mark.parametrize(
    ("name", "unit", "samples"),
    [
        *combine_cases(["Full speed", "Tacho", "TC1", "Motor current"], ["V"], [*FAULTS, "noise"]),
        *combine_cases(["Microphone", "Time", "Trigger"], ["V"], ["fault"]),
        *combine_cases(
            ["Encoder end", "Full speed", "Load side"], ["V"], ["zero", "level", "trend", "noisy level", "sine"]
        ),
        ("Encoder end", "V", "pulses"),
        *combine_cases(["ai3"], ["V"], ["pulses", "rough pulses", "narrow pulses", "late pulses", "sine"]),
        ("Motor DE current", "V", "current"),
        ("Load 2", "V", "sine"),  # a loose cable picks up mains hum
    ],
)
def test_conflicting_evidence_is_disputed(tmp_path, name, unit, samples):
    file = open_recordings(write_part(tmp_path, name, unit, samples))
    assert get_use(file, name) == "disputed"
    assert "--channel, or in a plan" in file.recordings[1].defect
    assert file.recordings[0].defect is None


@pytest.mark.parametrize(
    ("name", "unit", "samples", "use"),
    [
        ("Load 2", "g", "fault", "scored"),
        ("Load 2", "g", "zero", "disputed"),
        ("Microphone", "g", "noise", "disputed"),
        ("Tacho", "g", "pulses", "skipped"),
        ("Temperature", "g", "trend", "skipped"),
        ("Time", "g", "counter", "skipped"),
        ("Oil (°C)", "g", "noise", "skipped"),
        ("ai3", "s", "fault", "disputed"),
        ("ai3", "°C", "fault", "disputed"),
        ("Oil", "°C", "trend", "skipped"),
    ],
)
def test_inherited_unit_does_not_decide_alone(tmp_path, name, unit, samples, use):
    assert get_use(open_recordings(write_part(tmp_path, name, None, samples, unit_string=unit)), name) == use


def test_name_or_plan_clears_a_dispute_but_pattern_does_not(tmp_path):
    path = write_part(tmp_path, "Full speed", "V", "fault")
    for selection in ({"channels": ["full speed"]}, {"channels": ["Full speed", "*"]}, {"points": ["Rig/Full speed"]}):
        recording = open_recordings(path, **selection).recordings[-1]
        assert (recording.channel, recording.is_disputed, recording.defect) == ("Full speed", False, None)
    assert get_use(open_recordings(path, channels=["Rig/*"]), "Full speed") == "disputed"
    assert (
        get_use(open_recordings(write_part(tmp_path, "Tacho", "V", "pulses"), channels=["T*"]), "Tacho") == "disputed"
    )


@pytest.mark.parametrize("names", [("Load 1", "Load 2"), ("Motor (B)", "Motor (A)")])
@pytest.mark.parametrize("samples", ["level", "trend", "sine"])
def test_silent_channel_is_kept_if_its_name_family_is_vibration(tmp_path, names, samples):
    channels = (
        ("Rig", names[0], make_impacts(), WAVEFORM_PROPERTIES),
        ("Rig", names[1], SAMPLES[samples], TIMING_PROPERTIES),
    )
    assert not open_recordings(write_channels(tmp_path / "part.tdms", *channels)).skipped


def test_long_channel_is_classified_by_more_than_its_start(tmp_path):
    idle = 0.01 * make_noise(1_500_000, dtype="f8")
    tachometer = np.concatenate([idle, np.tile(SAMPLES["rough pulses"], 5)])
    sensor = np.concatenate([0 * idle, np.tile(make_impacts(), 5)])
    path = write_channels(
        tmp_path / "part.tdms",
        ("Rig", "Tacho", tachometer, TIMING_PROPERTIES),
        ("Rig", "Load", sensor, TIMING_PROPERTIES),
    )
    assert [get_use(open_recordings(path), name) for name in ("Tacho", "Load")] == ["skipped", "disputed"]
