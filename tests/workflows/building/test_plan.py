"""A real rig with three sensors, from good parts to the same verdicts on every route."""

import json

import numpy as np
import pytest

import mskacnn
from mskacnn.bridge.replay.run import replay_locally
from mskacnn.frozen import read_trained_model
from mskacnn.recordings import open_recordings, read_manifest, write_manifest
from mskacnn.simulation import Part, Rig, simulate
from support import run_cli
from toy import RATE_HZ, make_faulty_signal, make_good_signal, write_part

pytestmark = pytest.mark.train


def get_read_settings(metadata):
    return metadata.unit, metadata.sensitivity_mv_per_g, metadata.start_s, metadata.stop_s


def test_adi_is_commissioned_as_a_plan_and_every_route_agrees(rigs, node, tmp_path):
    manifest, directory = rigs / "adi" / "manifest.csv", tmp_path / "adi"
    rig = ["--geometry", "8,7.94,33.5", "--rpm", 1800, "--sample-rate", 20_000, "--epochs", 8]
    where = ["--where", "rpm=1800", "--where", "role=commission"]
    process = run_cli(
        "commission", *rig, "--healthy", manifest.parent, *where, "--part-number", "SQ-1", "-o", directory
    )
    plan = mskacnn.load_plan(directory)
    assert (plan.part_number, plan.metadata.points) == ("SQ-1", ("x", "y", "z"))
    assert len({point.model.metadata.reference.typical_rms for point in plan.points}) == 3
    counts = plan.models[0].metadata.validation["good_parts"]
    assert counts["seen"] + counts["left_out"] == len(read_manifest(manifest, where[1::2])), process.stdout

    tested = read_manifest(manifest, ["rpm=1800", "role=test"])
    paths = [row.path for row in tested]
    rows = json.loads(run_cli("score", *paths, "--model", directory, "--format", "json").stdout)
    for transport in ("zeromq", "plain", "http"):
        assert replay_locally(paths, directory, transport=transport).rows == rows
    verdicts = [row["part_verdict"] for row in rows[::3]]
    for path, verdict in zip(paths, verdicts, strict=True):
        samples = np.array([recording.read() for recording in open_recordings(path).recordings])
        assert mskacnn.Verdict(node.score(str(directory), samples, 1 / 20_000, "V", 1800.0)[1]).word == verdict
    assert {"pass", "fail"} <= set(verdicts)
    assert "pass" not in [verdict for row, verdict in zip(tested, verdicts, strict=True) if row.bearing == "HIR"]


def test_steps_at_two_speeds_in_volts_and_a_plan_that_was_edited(tmp_path):
    bearing, speeds = mskacnn.Bearing.named("6205"), {"cw": 1800, "ccw": 1200}
    rigs = {step: Rig.draw(bearing, rpm=rpm, sample_rate_hz=RATE_HZ, seed=2) for step, rpm in speeds.items()}
    for serial in range(8):
        channels = {
            f"{step}/DE": simulate(rig, Part(), duration_s=3, ramp_s=0.5, seed=serial) / 10
            for step, rig in rigs.items()
        }
        write_part(tmp_path / "good" / f"{serial}.tdms", channels, unit="V")
    directory = tmp_path / "motor"
    rig = ["--bearing", 6205, "--rpm", "cw=1800", "--rpm", "ccw=1200", "--sample-rate", RATE_HZ, "--epochs", 2]
    read_options = ["--sensitivity-mv-per-g", 100, "--start-s", 0.5, "--stop-s", 2.5]
    command = ["commission", *rig, *read_options, "--healthy", tmp_path / "good", "-o", directory]
    assert "Used 8 real good parts" in run_cli(*command).stdout
    all_metadata = {point.name: point.model.metadata for point in mskacnn.load_plan(directory).points}
    assert {name: metadata.rpm_range[0] for name, metadata in all_metadata.items()} == {"cw/DE": 1800, "ccw/DE": 1200}
    assert {get_read_settings(metadata) for metadata in all_metadata.values()} == {("g", 100, 0.5, 2.5)}
    assert not mskacnn.score_part(tmp_path / "good" / "0.tdms", directory).has_error

    (directory / "plan.toml").write_text(edited := (directory / "plan.toml").read_text() + "rpm = 1210  # ours\n")
    run_cli(*command)
    assert (directory / "plan.toml").read_text() == edited


def test_train_and_adapt_store_the_sensitivity_and_the_trim(tmp_path):
    rows = []
    for seed, (label, make_signal) in enumerate([("normal", make_good_signal), ("outer_race", make_faulty_signal)] * 3):
        channels = {"DE": np.r_[np.zeros(6000), make_signal(5, seed) / 10], "NDE": make_good_signal(5.5, seed + 50)}
        rows.append({"path": write_part(tmp_path / f"{seed}.tdms", channels, unit="V"), "label": label, "start_s": 0.5})
    write_manifest(manifest := tmp_path / "manifest.csv", rows)
    assert "--channel" in run_cli("train", manifest, "-o", tmp_path / "a.h5", status=1).stderr
    run_cli("train", manifest, "--channel", "DE", "--sensitivity-mv-per-g", 100, "--epochs", 5, "-o", tmp_path / "a.h5")
    paths = [row["path"] for row in rows]
    run_cli("adapt", *paths, "--model", tmp_path / "a.h5", "--channel", "DE", "--stop-s", 5, "-o", tmp_path / "b.h5")
    all_metadata = [read_trained_model(tmp_path / name).metadata for name in ("a.h5", "b.h5")]
    assert [get_read_settings(metadata) for metadata in all_metadata] == [
        ("g", 100, 0.5, None),
        ("g", 100, 0.5, 5),
    ]
    assert all_metadata[1].reference.typical_rms == pytest.approx(make_good_signal(5).std(), rel=0.1)
