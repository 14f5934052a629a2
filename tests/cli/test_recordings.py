import json
import re
import shutil

import numpy as np
import pytest

import toy
from mskacnn.recordings import load_recording, open_recordings, read_manifest
from support import run_cli
from tdms_files import TIMES_S, TIMING_PROPERTIES, WAVEFORM_PROPERTIES, make_noise, make_pulses, write_channels


def test_inspect_shows_metadata_and_health(tmp_path):
    offset = make_noise(300_000) + 1000
    dropping = np.concatenate([make_noise(20_000), np.zeros(100, "f4")])
    path = write_channels(
        tmp_path / "part.tdms",
        ("Rig", "DE $x^$ \x1b[2J", offset, WAVEFORM_PROPERTIES),
        ("Rig", "FE", dropping, WAVEFORM_PROPERTIES),
        ("Rig", "dead", np.full(5000, np.nan), WAVEFORM_PROPERTIES),
        ("Rig", "no rate", np.zeros(5000), {}),
        ("Rig", "Tacho", make_pulses(25 * TIMES_S), TIMING_PROPERTIES),
        ("Rig", "Full speed", make_noise(), TIMING_PROPERTIES),
        ("Rig", "Oil", make_noise(), {"unit_string": "bar"}),
    )
    (tmp_path / "bad.tdms").write_bytes(b"nothing")
    bad, part = json.loads(run_cli("inspect", tmp_path, "--format", "json", status=1).stdout)
    assert "does not begin as a TDMS file" in bad["error"]
    assert [(row["use"], row["health"]) for row in part["channels"]] == [
        ("scored", "ok"),
        ("scored", "dropout in 1 of 5 blocks"),
        ("scored", "non-finite in 2 of 2 blocks"),
        ("refused", "flat in 2 of 2 blocks"),
        ("speed", None),
        ("disputed", "ok"),
        ("skipped", None),
    ]
    first = part["channels"][0]
    assert (first["sample_rate_hz"], first["duration_s"], first["unit"]) == (12_000, 25, "g")
    assert first["rms"] == pytest.approx(offset.astype(float).std())

    table = run_cli("inspect", path, "--plot", tmp_path / "part.png").stdout
    assert "skipped: pressure channel" in table
    assert re.search(r"speed: 1(499|500) to 150[01] pulses/min", table)
    assert "disputed: its name suggests something else (tachometer)" in table
    assert "\x1b" not in table
    assert (tmp_path / "part.png").read_bytes().startswith(b"\x89PNG")
    run_cli("inspect", path, "--plot", path, status=2)


def test_inspect_describes_a_model(tmp_path):
    toy.write_toy_model(tmp_path / "model")
    text = run_cli("inspect", tmp_path / "model").stdout
    assert "normal (good), outer_race" in text
    assert "5 measured good parts" in text
    (trained,) = json.loads(run_cli("inspect", tmp_path / "model/trained.h5", "--format", "json").stdout)
    assert (trained["kind"], trained["window_samples"]) == ("model", 4096)


def test_convert_keeps_the_metadata_and_the_truncation_defect(tmp_path):
    properties = WAVEFORM_PROPERTIES | {
        "wf_start_time": np.datetime64("2026-10-12T08:19:16.25"),
        "rpm": 900.0,
        "simulated": True,
    }
    source = write_channels(tmp_path / "cut.tdms", ("Rig", "acc", make_noise(), properties))
    source.write_bytes(source.read_bytes()[:-10])
    assert "cannot pass" in run_cli("convert", source, "-o", tmp_path / "copy.tdms", "--unit", "V", "--rpm", 1).stdout
    original, copy = load_recording(source), load_recording(tmp_path / "copy.tdms")
    for name in ("channel", "group", "sample_rate_hz", "unit", "rpm", "start_time", "simulated", "defect"):
        assert getattr(copy, name) == getattr(original, name)
        assert getattr(copy, name)
    np.testing.assert_array_equal(copy.read(), make_noise()[:-3])


def test_convert_keeps_the_serial_the_speeds_and_a_dispute_that_can_be_settled(tmp_path):
    channels = {"DE": make_noise(48_000), "Microphone": make_noise(48_000, 1), "Tacho": make_pulses(25 * TIMES_S)}
    source = write_channels(
        tmp_path / "a.tdms",
        *(("Rig", name, samples, TIMING_PROPERTIES) for name, samples in channels.items()),
        root={"Serial No": "A-17"},
    )
    run_cli("convert", source, "-o", tmp_path / "b.tdms", "--unit", "g")
    copy = open_recordings(tmp_path / "b.tdms")
    assert [(recording.channel, recording.is_disputed) for recording in copy.recordings] == [
        ("DE", False),
        ("Microphone", True),
    ]
    assert copy.recordings[1].defect == open_recordings(source).recordings[1].defect
    assert (copy.serial, copy.speeds[0].channel, copy.speeds[0].unit) == ("A-17", "Tacho", "pulses/min")
    np.testing.assert_allclose(copy.speeds[0].read(), 1500, rtol=1e-3)
    assert load_recording(tmp_path / "b.tdms", channel="Microphone").defect is None

    run_cli("convert", source, "-o", tmp_path / "b.tdms", "--channel", "Microphone")
    assert load_recording(tmp_path / "b.tdms").defect is None

    (tmp_path / "manifest.csv").write_text("path,label,channel,start_s\na.tdms,normal,DE,1\n")
    run_cli("convert", tmp_path / "manifest.csv", "-o", tmp_path / "rows")
    copy = open_recordings(tmp_path / "rows/a.tdms")
    assert (copy.serial, copy.speeds[0].duration_s, copy.get_single_recording().duration_s) == ("A-17", 3, 3)


def test_naming_a_channel_of_a_copy_settles_only_its_dispute(tmp_path):
    source = write_channels(
        tmp_path / "a.tdms", ("Rig", "Full speed", make_noise(), TIMING_PROPERTIES), root={"rpm": "fast"}
    )
    run_cli("convert", source, "-o", tmp_path / "b.tdms")
    named = [load_recording(path, channel="Full speed") for path in (source, tmp_path / "b.tdms")]
    assert "'fast'" in named[0].defect
    assert (named[1].defect, named[1].is_disputed) == (named[0].defect, False)


@pytest.mark.platform
def test_convert_continues_after_a_bad_file_and_loses_nothing(tmp_path):
    (tmp_path / "day 1").mkdir()
    np.save(tmp_path / "day 1/a.npy", make_noise())
    write_channels(
        tmp_path / "half.tdms",
        ("Rig", "acc0", make_noise(), WAVEFORM_PROPERTIES),
        ("Rig", "acc1", np.empty(0), WAVEFORM_PROPERTIES),
    )
    for _ in range(2):  # the second run replaces the first one's copies, and does not take them as input
        process = run_cli("convert", tmp_path, "-o", tmp_path / "out", "--sample-rate", 8000, "--unit", "g", status=1)
        assert "holds no samples" in process.stderr
        assert list((tmp_path / "out").rglob("*.tdms")) == [tmp_path / "out/day 1/a.tdms"]
    assert load_recording(tmp_path / "out/day 1/a.tdms").unit == "g"

    before = (tmp_path / "half.tdms").read_bytes()
    assert "it stays" in run_cli("convert", tmp_path / "day 1", "-o", tmp_path / "half.tdms", status=1).stderr
    assert (tmp_path / "half.tdms").read_bytes() == before


def test_cwru_originals_to_a_manifest_and_on_to_tdms(data, tmp_path):
    for name in ("cwru-originals/105.mat", "cwru-originals/3001.mat", "cwru/48k/97.mat", "cwru/12k/97_12k.mat"):
        shutil.copy(data / name, tmp_path)
    assert "97_12k.mat" in run_cli("cwru-manifest", tmp_path).stderr
    run_cli("convert", tmp_path / "manifest.csv", "-o", tmp_path / "tdms", "--where", "load_hp=0")
    rows = read_manifest(tmp_path / "tdms/manifest.csv")
    assert [(row.path.name, row.label, row.bearing, row.sample_rate_hz, row.columns["standard"]) for row in rows] == [
        ("97.tdms", "normal", "healthy", 48_000, "yes"),
        ("105.tdms", "inner_race", "DE_IR007", 12_000, "yes"),
        ("3001.tdms", "inner_race", "DE_IR028", 12_000, "no"),
    ]
    np.testing.assert_array_equal(rows[1].load_recording().read(), load_recording(tmp_path / "105.mat").read())
    assert open_recordings(rows[2].path).get_single_recording().rpm == 1797

    (tmp_path / "manifest.csv").write_text("path,label\n105.mat,mine\n")
    assert "was not written by this command" in run_cli("cwru-manifest", tmp_path, status=1).stderr
