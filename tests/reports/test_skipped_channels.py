import csv

import numpy as np
import pytest

import toy
from mskacnn.frozen import Verdict
from mskacnn.reports import ScoredFile, build_rows, print_rows
from mskacnn.reports.result_files import ResultFile
from mskacnn.reports.rows import PointTrace, build_window_dtype
from mskacnn.scoring import PartResult, PlanMetadata, PointResult, load_plan

METADATA = PlanMetadata(name="rig", sha256="0" * 64)


def make_multi_group_result(group_count):
    """Return a file with a group for each part, each with a skipped channel, and a group with nothing to score."""
    points = tuple(PointResult(name=f"part {n}/DE", verdict=Verdict.PASS, reason="") for n in range(group_count))
    skipped = {f"part {n}/Oil": "temperature" for n in range(group_count)} | {"Setup/Operator": "text"}
    return ScoredFile.from_part("tray.tdms", PartResult("tray", points), skipped)


def test_every_row_lists_the_skipped_channels_if_they_are_few():
    listed = ["part 0/Oil (temperature)", "part 1/Oil (temperature)", "Setup/Operator (text)"]
    assert [row["skipped_channels"] for row in build_rows([make_multi_group_result(2)], METADATA)] == [listed, listed]


def test_each_of_many_is_listed_once_and_counted_in_the_summary(capsys):
    first, *others = rows = build_rows([make_multi_group_result(100)], METADATA)
    assert first["skipped_channels"] == ["part 0/Oil (temperature)", "Setup/Operator (text)"]
    assert [row["skipped_channels"] for row in others] == [[f"part {n}/Oil (temperature)"] for n in range(1, 100)]
    print_rows(rows, "table")
    assert "and 91 more" in capsys.readouterr().out


@pytest.mark.parametrize("suffix", ["csv", "json", "h5", "tdms", "html"])
def test_an_output_names_each_of_many_once(tmp_path, suffix):
    ResultFile(path := tmp_path / f"out.{suffix}").write(
        [make_multi_group_result(100)], load_plan(toy.build_toy_model())
    )
    assert path.read_bytes().count(b"/Oil (temperature)") == 100


def test_a_long_list_is_not_repeated_for_each_window(tmp_path):
    scored, windows = make_multi_group_result(100), np.ones(3, build_window_dtype(2))
    scored.part = PartResult("tray", scored.part.points[:1])
    scored.traces = {"part 0/DE": PointTrace(windows.tobytes())}
    ResultFile(path := tmp_path / "out.csv", windows=True).write([scored], load_plan(toy.build_toy_model()))
    with path.open(encoding="utf-8-sig") as file:
        assert [line["skipped_channels"].count("Oil") for line in csv.DictReader(file)] == [100, 0, 0]
