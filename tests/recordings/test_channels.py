from datetime import UTC, datetime

import numpy as np
import pytest

from mskacnn.errors import RecordingError
from mskacnn.recordings import load_recording, open_recordings
from tdms_files import TIMING_PROPERTIES, WAVEFORM_PROPERTIES, make_noise, write_channels


@pytest.fixture
def path(tmp_path):
    return tmp_path / "part.tdms"


def test_a_dead_sensor_is_never_skipped(path):
    file = open_recordings(
        write_channels(
            path,
            ("Rig", "ai0", make_noise(), TIMING_PROPERTIES),
            ("Rig", "flat", np.zeros(2000, "u1"), TIMING_PROPERTIES),
            ("Rig", "drifting", np.linspace(0, 5, 2000), TIMING_PROPERTIES),
            ("Rig", "silent", np.empty(0), TIMING_PROPERTIES),
            ("Rig", "no rate", make_noise(), {}),
            ("Rig", "limits", np.array([1.0, 2.0]), {}),
            ("Rig", "serial", np.array(["A-17"]), {}),
        )
    )
    assert [recording.channel for recording in file.recordings] == ["ai0", "flat", "drifting"]
    assert list(file.refused) == ["silent", "no rate"]
    assert list(file.skipped) == ["limits", "serial"]


@pytest.mark.parametrize(
    ("requested", "expected"),
    [
        ([], ["Part 1/DE [g]", "Part 1/Dev1/ai0", " Part 2 /DE [g]"]),
        (["DE [g]"], ["Part 1/DE [g]", " Part 2 /DE [g]"]),
        (["part 2/de"], [" Part 2 /DE [g]"]),
        (["Dev1/ai0"], ["Part 1/Dev1/ai0"]),
        (["Part 1/*"], ["Part 1/DE [g]", "Part 1/Dev1/ai0"]),
        (["tacho", "*ai?"], ["Part 1/Dev1/ai0", "Part 1/Tacho"]),
    ],
)
def test_selection_by_name_group_or_pattern(path, requested, expected):
    names = [("Part 1", "DE [g]"), ("Part 1", "Dev1/ai0"), ("Part 1", "Tacho"), (" Part 2 ", "DE [g]")]
    write_channels(
        path,
        *(
            (*name, make_noise(), TIMING_PROPERTIES | {"unit_string": "rpm" if "Tacho" in name else ""})
            for name in names
        ),
    )
    assert [recording.channel for recording in open_recordings(path, channels=requested).recordings] == expected
    with pytest.raises(RecordingError, match=r"no channel 'NDE'. It has .*Part 1/Tacho"):
        open_recordings(path, channels=[*requested, "NDE"])
    with pytest.raises(RecordingError, match="several vibration channels"):
        load_recording(path)


@pytest.mark.parametrize(
    ("properties", "rate_hz"),
    [
        ({"wf_increment": 9.999999999999999e-05}, 10_000),
        ({"wf_increment": np.float32(1 / 48_128)}, 48_128),
        ({"wf_increment": "3,90625E-5"}, 25_600),
        ({"wf_increment": 0.05, "wf_xunit_string": "ms"}, 20_000),
        ({"wf_increment": 1.0, "Sample Rate (kHz)": 25.6}, 25_600),
        ({"wf_increment": 1.0}, None),
        ({"wf_increment": 0.0}, None),
        ({"wf_increment": float("nan")}, None),
        ({"Sample Rate": "25.6 kS/s"}, 25_600),
        ({"fs": "high"}, None),
        ({}, None),
    ],
)
def test_rate_option_applies_only_if_the_file_states_none(path, properties, rate_hz):
    write_channels(path, ("Rig", "acc", make_noise(), properties))
    assert load_recording(path, sample_rate_hz=777).sample_rate_hz == (rate_hz or 777)
    assert ("--sample-rate" in open_recordings(path).refused.get("acc", "")) == (rate_hz is None)


@pytest.mark.parametrize(
    "properties", [{"fs": 1000, "sample_rate": 12_000}, {"fs": "12.000"}, {"fs": "12,000 Hz"}, {"fs": "12k"}]
)
def test_rate_option_must_match_one_of_the_ambiguous_rates(path, properties):
    write_channels(path, ("Rig", "acc", make_noise(), properties))
    assert load_recording(path, sample_rate_hz=12_000).sample_rate_hz == 12_000
    for option_hz in (None, 25_600):
        with pytest.raises(RecordingError, match=r"may be \d+ or 12000 Hz. Say which with --sample-rate"):
            load_recording(path, sample_rate_hz=option_hz)


TIMES_S = np.arange(60_000) / 51_200


@pytest.mark.parametrize(
    ("name", "times"),
    [
        ("Time", TIMES_S + 3.8e9),
        ("Time", TIMES_S.astype("f4")),
        ("t", TIMES_S.round(6)),
        ("Zeit [s]", TIMES_S.round(4)),
        ("x (s)", TIMES_S),
        ("time_ms", TIMES_S * 1000),
        ("Stamp", np.datetime64("2026-10-12T08:19:16", "us") + (TIMES_S * 1e6).astype("m8[us]")),
    ],
)
def test_a_time_channel_gives_the_rate(path, name, times):
    write_channels(path, ("Rig", name, times, {}), ("Rig", "acc", make_noise(len(times)), {"wf_increment": 1.0}))
    assert load_recording(path).sample_rate_hz == 51_200


@pytest.mark.parametrize(
    "times",
    [np.delete(TIMES_S, 30_000), np.delete(TIMES_S, np.s_[100:1100]), np.tile(TIMES_S, 2), TIMES_S + TIMES_S**2 / 50],
)
def test_uneven_times_are_refused_whatever_rate_is_given(path, times):
    write_channels(path, ("Rig", "Time", times, {}), ("Rig", "acc", make_noise(len(times)), {}))
    with pytest.raises(RecordingError, match="even steps"):
        load_recording(path, sample_rate_hz=51_200)


@pytest.mark.parametrize("times", [TIMES_S * 1000, np.arange(60_000), TIMES_S[::1000].repeat(1000)])
def test_inconclusive_times_give_no_rate(path, times):
    write_channels(path, ("Rig", "Time", times, {}), ("Rig", "acc", make_noise(len(times)), {}))
    assert load_recording(path, sample_rate_hz=777).sample_rate_hz == 777


def test_each_channel_has_its_own_metadata(path):
    start = {"wf_start_time": np.datetime64("2026-10-12T08:19:16"), "wf_start_offset": 0.5}
    channels = (
        ("Rig", "DE", make_noise(), WAVEFORM_PROPERTIES | start),
        ("Rig", "FE (m/s^2)", make_noise(), {"wf_increment": 2e-5}),
    )
    first, second = open_recordings(write_channels(path, *channels, root={"RPM": "1797"})).recordings
    assert (first.sample_rate_hz, first.unit, first.rpm) == (12_000, "g", 1797)
    assert (second.sample_rate_hz, second.unit, second.start_time) == (50_000, "m/s^2", None)
    assert first.start_time == datetime(2026, 10, 12, 8, 19, 16, 500_000, UTC)
