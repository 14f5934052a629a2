import json
import re
import shutil

import pytest

from mskacnn.cli import reproduce
from mskacnn.papers.run import EXPERIMENTS
from mskacnn.papers.trials import TITLES
from support import run_cli

TABLES = {
    *("set-a", "transfers-with-adabn", "transfers-without-adabn"),
    *("partitions", "sample-rates", "image-sizes"),
    *(
        "loads-four-classes",
        "loads-ten-classes",
        "noise",
        "unseen-bearings",
        "other-rig",
        "one-class-adabn",
        "rotation",
    ),
}


@pytest.fixture(scope="module")
def quick_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("reproduction")
    return directory, run_cli("reproduce", "--quick", "-o", directory)


def read_tables(directory):
    return {table["name"]: table for table in json.loads((directory / "results.json").read_text())["tables"]}


@pytest.mark.train
def test_quick_mode_fills_every_cell_of_every_table(quick_run):
    tables = read_tables(quick_run[0])
    assert set(tables) == TABLES
    for table in tables.values():
        assert all(list(row) == table["columns"] for row in table["rows"].values())
    assert list(tables["unseen-bearings"]["rows"]) == list(TITLES.values())
    assert "92.8 ± 0.9" in quick_run[1].stdout


@pytest.mark.train
def test_forest_ranks_best_without_noise_and_degrades_with_noise(quick_run):
    noise = read_tables(quick_run[0])["noise"]
    forest = noise["rows"]["Random forest"]
    assert forest["No noise"]["mean"] > max(forest["-4 dB"]["mean"], 0.8)
    assert noise["best"]["No noise"] == ["Random forest"]


@pytest.mark.train
def test_report_is_self_contained_and_declares_simulated_data(quick_run):
    page = (quick_run[0] / "report.html").read_text(encoding="utf-8")
    assert re.findall(r'(?:src|href)="(.{14})', page) == ["data:image/png"] * 5
    assert "All recordings are simulated" in page


@pytest.mark.train
def test_second_run_repeats_only_missing_or_corrupt_trials(quick_run, tmp_path):
    directory = shutil.copytree(quick_run[0], tmp_path / "copy")
    deleted, corrupted, *_ = (
        path
        for path in (directory / "trials").iterdir()
        if json.loads(path.read_text())["training"].startswith("WDCNN on 7-21 mil, 2 hp")
    )
    deleted.unlink()
    corrupted.write_text('{"conf')
    models = {path: path.stat().st_mtime_ns for path in (directory / "models").iterdir()}

    second_run = run_cli("reproduce", "--quick", "-o", directory)

    assert re.findall(r"Model \d+ of \d+", second_run.stderr) == ["Model 1 of 1"]
    assert {path: path.stat().st_mtime_ns for path in (directory / "models").iterdir()} == models
    assert read_tables(directory) == read_tables(quick_run[0])


@pytest.mark.parametrize(("arguments", "remedy"), [([], "--data"), (["--quick", "--uncapped"], "not both")])
def test_invalid_arguments_give_a_remedy_and_write_nothing(arguments, remedy, tmp_path):
    assert remedy in run_cli("reproduce", *arguments, status=2, cwd=tmp_path).stderr
    assert not list(tmp_path.iterdir())


def test_the_command_offers_every_experiment_and_method():
    assert tuple(EXPERIMENTS) == reproduce._EXPERIMENTS
    assert tuple(TITLES) == reproduce._METHODS
