import json

import numpy as np
import pytest

import corrupted_signals
import mskacnn
from mskacnn.bearings import Bearing
from mskacnn.frozen import Verdict, read_trained_model
from mskacnn.recordings import Recording, write_tdms
from mskacnn.signals import cut_windows
from mskacnn.simulation import Part, Rig, simulate
from support import run_cli

RATE_HZ = 25_600
RIG = Rig.draw(Bearing.named("6203"), rpm=1500, sample_rate_hz=RATE_HZ, seed=5)
RIG_OPTIONS = ["--bearing", "6203", "--rpm", 1500, "--sample-rate", RATE_HZ]


def simulate_cycle(label, seed):
    return simulate(RIG, Part(label), duration_s=6, ramp_s=1, seed=seed)


@pytest.fixture(scope="module")
def commissioned(tmp_path_factory):
    """The recordings are not marked as simulated, so they stand for a real rig."""
    directory = tmp_path_factory.mktemp("commissioned")
    signals = {f"part{seed}": simulate_cycle("normal", seed) for seed in range(16)}
    signals |= {
        "damaged": simulate_cycle("inner_race", 20),
        "dead": np.zeros(6 * RATE_HZ),
        "duplicate": signals["part0"],
    }
    for name, samples in signals.items():
        write_tdms(directory / "good" / f"{name}.tdms", [Recording.from_samples(samples, RATE_HZ, unit="g")])
    trim = ["--start-s", 1, "--stop-s", 5]
    process = run_cli(
        "commission", *RIG_OPTIONS, "--healthy", directory / "good", *trim, "--epochs", 10, "-o", directory / "model"
    )
    return mskacnn.load_model(directory / "model"), process


def score_samples(model, samples, **options):
    scorer = mskacnn.Scorer(model, **options)
    scorer.push(samples)
    return scorer.finish()[1]


@pytest.mark.train
def test_the_output_lists_the_exclusions_and_the_checks(commissioned):
    model, process = commissioned
    for expected in ("damaged.tdms", "dead.tdms: its signal is not usable (flat)", "duplicate.tdms"):
        assert expected in process.stderr
    assert "good parts, and left out 3. With the final limits, 0 of the 16" in process.stdout
    assert "0 of 16 do not pass and 0 fail, so false rejects are under 20.6%" in process.stdout
    assert "Of the 4 parts that the network did not train on, 0 do not pass" in process.stdout
    assert "simulated bearings only" in process.stdout
    assert (model.metadata.unit, model.metadata.start_s, model.window_samples) == ("g", 1, 2 * 4096)


@pytest.mark.train
def test_unseen_good_parts_pass_and_faults_are_named(commissioned):
    model, _ = commissioned
    assert (
        sum(score_samples(model, simulate_cycle("normal", seed)).verdict == Verdict.PASS for seed in range(100, 150))
        >= 48
    )
    for fault in model.metadata.faults:
        results = [score_samples(model, simulate_cycle(fault, seed)) for seed in range(200, 205)]
        assert {result.verdict for result in results} == {Verdict.FAIL}
        assert sum(result.fault == fault for result in results) >= 4


@pytest.fixture(params=[pytest.param("commissioned", marks=pytest.mark.train), "cwru-drive-end", "6202-simulated"])
def rig_model(request):
    """A model, with a good and a faulty signal of its own rig."""
    if request.param == "commissioned":
        steady = slice(RATE_HZ, 5 * RATE_HZ)
        return (
            request.getfixturevalue("commissioned")[0],
            simulate_cycle("normal", 50)[steady],
            simulate_cycle("outer_race", 50)[steady],
        )
    model = mskacnn.load_model(request.param)
    if request.param == "6202-simulated":
        rig = Rig.draw(Bearing.named("6202"), rpm=1500, sample_rate_hz=48_128)
        return model, *(simulate(rig, Part(label), duration_s=4, seed=50) for label in ("normal", "outer_race"))
    directory = request.getfixturevalue("data") / "cwru" / "12k"
    return model, *(
        mskacnn.load_recording(directory / name, sample_rate_hz=12_000).read() for name in ("99_12k.mat", "120.mat")
    )


def test_nothing_unfamiliar_passes(rig_model):
    model, good, faulty = rig_model
    rate_hz, options = model.sample_rate_hz, {"simulated": True, "start_s": 0, "stop_s": np.inf}
    assert score_samples(model, good, **options).verdict == Verdict.PASS
    signals = corrupted_signals.corrupt_within_window(good, rate_hz) | corrupted_signals.corrupt_across_windows(
        good, faulty, rate_hz
    )
    assert [
        name for name, samples in signals.items() if score_samples(model, samples, **options).verdict == Verdict.PASS
    ] == []


def test_nothing_unfamiliar_passes_in_the_old_tensorflow(rig_model, run_in_old_tensorflow):
    model, good, _ = rig_model
    signals = {"good": good} | corrupted_signals.corrupt_within_window(good, model.sample_rate_hz)
    jobs = [
        (model.directory, cut_windows(samples, window_samples=model.window_samples)) for samples in signals.values()
    ]
    verdicts = {
        name: outputs["window_verdict"] for name, outputs in zip(signals, run_in_old_tensorflow(jobs), strict=True)
    }
    assert (verdicts.pop("good") == Verdict.PASS).all() == model.metadata.has_measured_reference
    for name, window_verdicts in verdicts.items():
        assert (
            (window_verdicts == Verdict.RETEST).any() if "dropout" in name else (window_verdicts != Verdict.PASS).all()
        ), name


@pytest.mark.train
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["--bearing", "6206", "--rpm", 1500], "--geometry"),
        (["--geometry", "9,7,94,39,04", "--rpm", 1500], "decimal points"),
        (["--bearing", "6205", "--rpm", "fast"], "1720-1800"),
        (["--bearing", "6205", "--rpm", 10], "too slow"),
        (["--bearing", "6205", "--rpm", 1500, "--faults", "cage"], "ball_mixing"),
        (["--bearing", "6205", "--rpm", 1500, "--faults", "none"], "--healthy"),
        (["--bearing", "6205", "--rpm", 1500, "--healthy", "nowhere"], "does not exist"),
        (["--bearing", "6205", "--rpm", 1500, "--start-s", 3, "--stop-s", 2], "--stop-s"),
    ],
)
def test_a_usage_error_is_reported_before_any_work(options, expected, tmp_path):
    assert (
        expected in run_cli("commission", *options, "--sample-rate", RATE_HZ, "-o", tmp_path / "model", status=2).stderr
    )
    assert not (tmp_path / "model").exists()


def test_evaluate_counts_a_file_that_cannot_be_read_as_an_error(tmp_path):
    rig = ["--bearing", "6202", "--rpm", 1500, "--sample-rate", 48_128]
    parts = ["--faults", "inner_race", "--parts", 2, "--duration-s", 2, "--seed", 9]
    run_cli("simulate", *rig, *parts, "-o", tmp_path / "parts")
    (tmp_path / "parts" / "normal" / "normal-2.tdms").write_bytes(b"not a recording")
    command = ["evaluate", tmp_path / "parts" / "manifest.csv", "--model", "6202-simulated"]
    result = json.loads(run_cli(*command, "--format", "json", status=1).stdout)
    assert [row["verdict"] for row in result["recordings"]] == ["pass", "error", "fail", "fail"]
    assert (result["recording_accuracy"], result["simulated"]) == (0.75, True)
    assert "normal-2.tdms" in run_cli(*command, status=1).stdout


@pytest.mark.train
def test_faulty_parts_are_excluded_even_if_they_are_similar(tmp_path):
    for seed in range(3):
        samples = simulate(RIG, Part("outer_race"), duration_s=3, seed=seed)
        write_tdms(tmp_path / "good" / f"{seed}.tdms", [Recording.from_samples(samples, RATE_HZ)])
    process = run_cli("commission", *RIG_OPTIONS, "--healthy", tmp_path / "good", "-o", tmp_path / "model", status=1)
    assert process.stderr.count("the lines of a fault (outer_race)") == 3


@pytest.mark.train
def test_training_on_the_rigs_faults_keeps_the_envelope_and_its_limits(commissioned, tmp_path):
    run_cli(
        "simulate", *RIG_OPTIONS, "--faults", "inner_race", "--parts", 4, "--duration-s", 3, "-o", tmp_path / "parts"
    )
    run_cli("train", tmp_path / "parts" / "manifest.csv", "--bearing", "6203", "--epochs", 1, "-o", tmp_path / "new.h5")
    before, after = commissioned[0].metadata, read_trained_model(tmp_path / "new.h5").metadata
    assert any("envelope" in measure for measure in before.reference.limits_db)
    assert after.reference.limits_db.keys() == before.reference.limits_db.keys()
    assert after.window_samples == before.window_samples
