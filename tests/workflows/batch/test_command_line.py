"""Commands whose arguments no shell has expanded, and commands without a console."""

import csv
import json
import subprocess
import sys
from pathlib import Path

import pytest

import toy
from support import ON_WINDOWS, run_cli, start_without_console

pytestmark = pytest.mark.platform


def score_paths(workspace, *arguments, status=0):
    process = run_cli(
        "score", *arguments, "--model", workspace.model, "--format", "json", cwd=workspace.parts, status=status
    )
    return [(Path(row["file"]).stem, row["verdict"]) for row in json.loads(process.stdout)]


def test_special_characters_in_a_name_are_literal(workspace, monkeypatch):
    monkeypatch.setenv("PART", "part1")
    workspace.add_part("part1")
    names = ["part[1]", "%PART%", "$PART", *([] if ON_WINDOWS else ["part?"])]
    paths = [workspace.add_part(name, toy.make_faulty_signal(2)).name for name in names]
    assert score_paths(workspace, *paths, "part[01].tdms", status=1) == [
        *((name, "fail") for name in names),
        ("part[01]", "error"),
    ]


def test_stars_and_question_marks_are_expanded_in_paths_alone(workspace):
    for name in ("a2", "a1", "a10", "b1"):
        workspace.add_part(name)
    workspace.add_part("b[1]-left", toy.make_faulty_signal(2))
    (workspace.parts / "day" / "night").mkdir(parents=True)
    workspace.add_part("day/night/c")
    patterns = "a?.tdms", workspace.parts / "b[1]*.tdms", "**/c.tdms"
    assert score_paths(workspace, *patterns, "--channel", "*") == [
        ("a1", "pass"),
        ("a2", "pass"),
        ("b[1]-left", "fail"),
        ("c", "pass"),
    ]


@pytest.mark.skipif(not ON_WINDOWS, reason="only Windows has this prefix, and ignores case")
def test_the_prefix_of_a_long_path_is_no_wildcard(workspace):
    workspace.add_part("part")
    paths = [rf"\\?\{workspace.parts}\{name}" for name in ("P*.TDMS", "missing.tdms")]
    assert score_paths(workspace, *paths, status=1) == [("part", "pass"), ("missing", "error")]


@pytest.mark.parametrize(
    "command", ["score part.tdms *.wav --model cwru-drive-end", "commission --faults none -o model --healthy *.wav"]
)
def test_a_pattern_that_matches_nothing_is_a_usage_error(workspace, command):
    workspace.add_part("part")
    process = run_cli(*command.split(), cwd=workspace.parts, status=2)
    assert (process.stdout, "*.wav: matches no file" in process.stderr) == ("", True)


@pytest.mark.skipif(not ON_WINDOWS, reason="other systems allow it")
@pytest.mark.parametrize("command", ["convert parts -o con", "score parts --model cwru-drive-end -o con.csv"])
def test_an_output_named_like_a_device_is_refused_before_any_work(workspace, command):
    workspace.add_part("part")
    assert "Windows allows no name" in run_cli(*command.split(), cwd=workspace.directory, status=1).stderr
    assert {path.name for path in workspace.directory.iterdir()} == {"parts", "hooks"}


def test_freeze_model_gets_its_arguments_as_typed(tmp_path):
    (tmp_path / "extra1").touch()
    program = "from mskacnn.cli import freeze_model_main; freeze_model_main()"
    command = [sys.executable, "-c", program, "model.h5", "extra[1]", "-o", "model"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "(extra[1])" in process.stderr


@pytest.mark.parametrize("output_format", ["table", "json"])
def test_a_batch_needs_no_console(workspace, output_format):
    workspace.add_part("a")
    workspace.add_part("b", toy.make_faulty_signal(2))
    arguments = ["score", "parts", "--model", workspace.model, "--format", output_format, "-o", "out.csv"]
    assert start_without_console(*arguments, cwd=workspace.directory).wait(120) == 0
    with (workspace.directory / "out.csv").open(encoding="utf-8-sig") as file:
        assert [row["verdict"] for row in csv.DictReader(file)] == ["pass", "fail"]
