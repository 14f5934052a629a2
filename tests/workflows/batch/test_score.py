import json
import os
import subprocess
import sys

import numpy as np
import pytest
from scipy.io import wavfile

import random_models
import toy
from mskacnn import load_model, load_plan
from mskacnn.scoring import Scorer
from mskacnn.signals import resample
from mskacnn.workflows.batch import ScoreOptions, score_files
from mskacnn.workflows.batch.job import ScoringJob, score_file
from support import run_cli


def get_verdicts(workspace, path, **options):
    return [row["verdict"] for row in score_files(path, workspace.model, ScoreOptions(**options))]


@pytest.mark.platform
def test_a_batch_gives_every_file_a_row_in_a_stable_order(workspace):
    workspace.add_part("part1")
    workspace.add_part("part2", toy.make_faulty_signal(2))
    workspace.add_part("part3", np.full(24_000, np.nan))
    (workspace.parts / "part4.tdms").write_bytes(b"TDSm" + bytes(range(200)))
    truncated = workspace.add_part("part5", toy.make_good_signal(4))
    truncated.write_bytes(truncated.read_bytes()[:-1001])
    (workspace.parts / "part6.mat").touch()
    workspace.add_part("part10", toy.make_good_signal(0.1))

    rows = json.loads(workspace.run_score("missing.tdms", "--format", "json", status=1), parse_constant=pytest.fail)

    assert [(os.path.basename(row["file"]), row["verdict"]) for row in rows] == [  # noqa: PTH119
        ("part1.tdms", "pass"),
        ("part2.tdms", "fail"),
        ("part3.tdms", "retest"),
        ("part4.tdms", "error"),
        ("part5.tdms", "retest"),
        ("part6.mat", "error"),
        ("part10.tdms", "retest"),
        ("missing.tdms", "error"),
    ]
    assert len({tuple((key, type(value)) for key, value in row.items()) for row in rows}) == 1
    assert rows[0]["model_sha256"] == load_model(workspace.model).sha256
    assert rows[0]["faults_covered"] == ["outer_race"]
    assert "cut short" in rows[4]["reason"]


def test_a_part_passes_only_if_all_its_channels_do(workspace):
    workspace.add_part(
        "part",
        channels={
            "x": toy.make_good_signal(2),
            "y": toy.make_faulty_signal(2, 1),
            "tacho": toy.make_tachometer_pulses(2),
        },
        unit="V",
    )
    table = workspace.run_score("--sensitivity-mv-per-g", 1000)
    assert [line.split()[1:4] for line in table.splitlines()[1:3]] == [["x", "pass", "fail"], ["y", "fail", "fail"]]
    assert "1 file: 1 fail." in table
    assert "Skipped channels: tacho" in table
    assert "covers these faults: outer_race" in table


def test_a_channel_that_cannot_be_scored_keeps_its_part_from_passing(workspace):
    rows = score_files(
        workspace.add_part("part", channels={"x": toy.make_good_signal(2), "y": np.empty(0)}), workspace.model
    )
    assert [(row["verdict"], row["part_verdict"]) for row in rows] == [("pass", "error"), ("error", "error")]


def test_options_reach_the_scorer(workspace):
    run_up = workspace.add_part("run_up", np.r_[np.zeros(12_000), toy.make_good_signal(2), np.zeros(12_000)])
    assert get_verdicts(workspace, run_up) == ["retest"]
    assert get_verdicts(workspace, run_up, start_s=1, stop_s=3) == ["pass"]
    volts = workspace.add_part("volts", toy.make_good_signal(2) / 10, unit="V")
    assert get_verdicts(workspace, volts) == ["error"]
    assert get_verdicts(workspace, volts, sensitivity_mv_per_g=100) == ["pass"]
    assert get_verdicts(workspace, workspace.add_part("no_speed"), rpm=900) == ["retest"]
    assert get_verdicts(workspace, workspace.add_part("own_speed", rpm=1790), rpm=900) == ["pass"]
    np.save(no_rate := workspace.parts / "no_rate.npy", toy.make_good_signal(2))
    assert get_verdicts(workspace, no_rate) == ["error"]
    assert get_verdicts(workspace, no_rate, sample_rate_hz=toy.RATE_HZ) == ["pass"]
    two = workspace.add_part("two", channels={"x": toy.make_good_signal(2), "y": toy.make_faulty_signal(2, 1)})
    assert get_verdicts(workspace, two, channels=["y"]) == ["fail"]
    assert get_verdicts(workspace, two, channels=["z"]) == ["error"]


@pytest.mark.parametrize("arguments", ["--start-s 3 --stop-s 2", "-o out.xlsx", "--windows", "nowhere --watch"])
def test_a_usage_error_has_status_2(workspace, arguments):
    workspace.add_part("part")
    assert workspace.run_score(*arguments.split(), status=2) == ""


def test_an_empty_directory_is_an_error(workspace):
    assert get_verdicts(workspace, workspace.parts) == ["error"]


@pytest.mark.parametrize("rate_hz", [toy.RATE_HZ, 25_600])
def test_threads_change_no_result(workspace, rate_hz):
    samples = resample(
        np.r_[toy.make_good_signal(60), toy.make_faulty_signal(2), toy.make_good_signal(20, seed=1)],
        toy.RATE_HZ,
        rate_hz,
    )
    path, model = workspace.add_part("long", samples, rate_hz), load_model(workspace.model)
    plan = load_plan(model)
    job, fractions = ScoringJob.from_plan(plan, ScoreOptions(windows=True)), []
    threaded = score_file(path, plan, job, fractions.append, threads=3)
    assert threaded == score_file(path, plan, job)
    assert sum(fractions) == pytest.approx(1)
    scorer = Scorer(model, sample_rate_hz=rate_hz)
    windows = scorer.push(samples) + scorer.finish()[0]
    assert threaded.scored.traces["vibration"].unpack_windows(2)["verdict"].tolist() == [
        window.verdict for window in windows
    ]


@pytest.mark.parametrize("suffix", ["tdms", "wav"])
@pytest.mark.platform
def test_a_file_that_changes_while_it_is_scored_cannot_pass(workspace, suffix):
    workspace.add_part("part")
    wavfile.write(workspace.parts / "part.wav", int(toy.RATE_HZ), toy.make_good_signal(2))
    path, model = workspace.parts / f"part.{suffix}", load_plan(workspace.model)
    job = ScoringJob.from_plan(model, ScoreOptions())
    assert score_file(path, model, job).scored.part.verdict.word == "pass"

    def append_bytes(fraction):
        with path.open("ab") as file:
            file.write(b"more")

    result = score_file(path, model, job, append_bytes)
    assert result.scored.part.verdict.word != "pass"
    assert "changed" in result.scored.part.reason


@pytest.mark.skipif(sys.platform == "darwin", reason="macOS does not report who has a file open")
@pytest.mark.parametrize("name", ["part", "Prüfling", "軸受"])
@pytest.mark.platform
def test_a_file_that_is_open_for_writing_cannot_pass(workspace, name):
    path = workspace.add_part(name)
    with path.open("ab"):
        assert get_verdicts(workspace, path) == ["error"]
    with path.open("rb"):
        assert get_verdicts(workspace, path) == ["pass"]


def test_one_small_file_starts_no_process_and_imports_nothing_heavy(workspace):
    program = "import sys; from mskacnn.cli import main\ntry: main()\nfinally: print(*sys.modules, file=sys.stderr)"
    arguments = ["score", workspace.add_part("part").name, "--model", workspace.model]
    assert "pass" in run_cli(*arguments, cwd=workspace.parts).stdout  # the engine is compiled by now
    command = [sys.executable, "-c", program, *arguments]
    process = subprocess.run(command, cwd=workspace.parts, capture_output=True, text=True, check=True)
    heavy_modules = {
        "rich",
        "h5py",
        "scipy.signal",
        "jinja2",
        "numba",
        "matplotlib",
        "tensorflow",
        "mskacnn.workflows.batch.pool",
    }
    assert not heavy_modules & set(process.stderr.split())


@pytest.mark.platform
def test_the_file_that_takes_standard_output_is_not_scored(workspace):
    workspace.add_part("part")
    with (workspace.parts / "results.csv").open("w") as output:
        command = [
            sys.executable,
            "-m",
            "mskacnn",
            "score",
            workspace.parts,
            "--model",
            workspace.model,
            "--format",
            "csv",
        ]
        subprocess.run(command, stdout=output, check=True)
    assert len((workspace.parts / "results.csv").read_text().splitlines()) == 2


def test_real_instruments_files_are_scored_or_refused_with_a_cause(workspace, data):
    rows = score_files(data / "tdms", workspace.model)
    assert len({row["file"] for row in rows}) == len(list((data / "tdms").glob("*.tdms")))
    assert not [row for row in rows if row["verdict"] == "pass" or "scoring it failed" in row["reason"]]


@pytest.mark.train
def test_the_tensorflow_engine_gives_the_same_rows(workspace):
    from mskacnn.export import freeze

    model = freeze(random_models.make_paper_model(), workspace.directory / "frozen")
    path = workspace.add_part("part", toy.make_faulty_signal(2))
    (numba_row,), (tensorflow_row,) = (
        score_files(path, model, ScoreOptions(engine=name)) for name in ("numba", "tensorflow")
    )
    assert tensorflow_row["verdict"] == numba_row["verdict"] != "error"
    assert tensorflow_row["probabilities"] == pytest.approx(numba_row["probabilities"], abs=1e-4)
