import csv
import json
import sys
import time
from contextlib import closing
from pathlib import Path

import pytest

import toy
from mskacnn.workflows.batch import watch_files
from support import stop_process

pytestmark = [pytest.mark.platform, pytest.mark.skipif(sys.platform == "darwin", reason="needs to see open files")]
WATCH_ARGUMENTS = ("--watch", "--settle-s", 0.1, "--format", "json", "-o", "parts/results.csv")


def read_next_row(watcher):
    row = json.loads(watcher.stdout.readline())
    return Path(row["file"]).relative_to("parts").stem, row["verdict"]


def stop_and_read_verdicts(workspace, watcher, status=0):
    stop_process(watcher)
    assert workspace.wait_for_exit(watcher, status) == ""
    return read_written_verdicts(workspace)


def read_written_verdicts(workspace):
    with (workspace.parts / "results.csv").open(encoding="utf-8-sig") as file:
        return [row["verdict"] for row in csv.DictReader(file)]


def test_each_file_is_scored_once_after_it_is_finished_also_across_restarts(workspace):
    content = workspace.add_part("slow", toy.make_faulty_signal(4)).read_bytes()
    with (workspace.parts / "slow.tdms").open("wb", buffering=0) as slow:
        slow.write(content[:100_000])
        workspace.add_part("first")
        watcher = workspace.start_score(*WATCH_ARGUMENTS)
        assert read_next_row(watcher) == ("first", "pass")
        time.sleep(1)  # longer than any settling time of a closed file
        assert workspace.pop_scored_names() == {"first"}
        slow.write(content[100_000:])
    assert read_next_row(watcher) == ("slow", "fail")
    assert stop_and_read_verdicts(workspace, watcher) == ["pass", "fail"]

    workspace.pop_scored_names()
    (workspace.parts / "slow.tdms").rename(workspace.directory / "archived.tdms")
    watcher = workspace.start_score(*WATCH_ARGUMENTS)
    workspace.add_part("third")
    assert read_next_row(watcher) == ("third", "pass")
    assert workspace.pop_scored_names() == {"third"}
    workspace.add_part("third", toy.make_faulty_signal(2))
    assert read_next_row(watcher) == ("third", "error")
    assert read_next_row(watcher) == ("third", "fail")
    assert stop_and_read_verdicts(workspace, watcher) == ["pass", "fail", "fail"]


def test_a_file_that_stays_damaged_eventually_gets_its_row(workspace):
    (workspace.parts / "damaged.tdms").write_bytes(b"TDSm")
    watcher = workspace.start_score(*WATCH_ARGUMENTS)
    assert read_next_row(watcher) == ("damaged", "error")
    assert stop_and_read_verdicts(workspace, watcher, status=1) == ["error"]


def test_a_restart_with_other_options_loses_no_earlier_result(workspace):
    workspace.add_part("gone", toy.make_faulty_signal(2))
    workspace.run_score("-o", "parts/results.csv")
    before = (workspace.parts / "results.csv").read_bytes()
    (workspace.parts / "gone.tdms").unlink()
    workspace.add_part("new")
    watcher = workspace.start_score(*WATCH_ARGUMENTS, "--rpm", 1790)
    assert read_next_row(watcher) == ("new", "pass")
    assert stop_and_read_verdicts(workspace, watcher) == ["pass"]
    assert [path.read_bytes() for path in workspace.parts.glob("results-*.csv")] == [before]


def add_text_part(workspace, name):
    """Write a text recording, the only format that an edit can turn into notes or results."""
    lines = [
        "time (s),vibration (g)",
        *(f"{index / toy.RATE_HZ:.8f},{sample:.6f}" for index, sample in enumerate(toy.make_good_signal(2))),
    ]
    (workspace.parts / f"{name}.txt").write_text("\n".join(lines))


CORRUPTIONS = {
    "notes": lambda path: path.write_text("Error: the recorder timed out."),
    "results": lambda path: path.write_text("file,channel,verdict\na.tdms,DE,error\n"),
    "empty": lambda path: path.write_text(""),
    "directory": lambda path: path.unlink() or path.mkdir(),
}


def test_a_pass_is_withdrawn_when_its_file_changes_even_at_ctrl_c_or_between_runs(workspace):
    for name in ["moved", "late", *CORRUPTIONS, *(f"{name} meanwhile" for name in CORRUPTIONS)]:
        add_text_part(workspace, name)
    watcher = workspace.start_score(*WATCH_ARGUMENTS)
    assert {read_next_row(watcher)[1] for _ in range(10)} == {"pass"}
    (workspace.parts / "moved.txt").rename(workspace.directory / "moved.txt")
    for name, corrupt in CORRUPTIONS.items():
        corrupt(workspace.parts / f"{name}.txt")
    CORRUPTIONS["notes"](workspace.parts / "late.txt")
    stop_process(watcher)
    printed_rows = {(row["serial"], row["verdict"]) for row in map(json.loads, watcher.stdout)}
    assert watcher.wait(120) == 1  # after reading, since the rows do not fit into a pipe on Windows
    assert printed_rows == {(name, "error") for name in ["late", *CORRUPTIONS]}
    assert sorted(read_written_verdicts(workspace)) == ["error"] * 5 + ["pass"] * 5

    (workspace.parts / "notes.txt").unlink()  # which must not bring its pass back
    for name, corrupt in CORRUPTIONS.items():
        corrupt(workspace.parts / f"{name} meanwhile.txt")
    watcher = workspace.start_score(*WATCH_ARGUMENTS)
    assert {read_next_row(watcher) for _ in CORRUPTIONS} == {(f"{name} meanwhile", "error") for name in CORRUPTIONS}
    assert sorted(read_written_verdicts(workspace)) == ["error"] * 9 + ["pass"]


def test_a_pass_is_withdrawn_while_its_file_is_rewritten_and_the_worker_is_busy(workspace):
    content = (path := workspace.add_part("first")).read_bytes()
    watcher = workspace.start_score(*WATCH_ARGUMENTS, "--workers", 1)
    assert read_next_row(watcher) == ("first", "pass")
    (stall := workspace.hooks / "slow.stall").touch()
    workspace.add_part("slow", toy.make_faulty_signal(2))
    workspace.wait_until((workspace.hooks / "slow.scored").exists)
    with path.open("wb") as rewritten:
        assert read_next_row(watcher) == ("first", "error")
        assert read_written_verdicts(workspace) == ["error"]
        rewritten.write(content)
    stall.unlink()
    assert {read_next_row(watcher), read_next_row(watcher)} == {("slow", "fail"), ("first", "pass")}
    assert stop_and_read_verdicts(workspace, watcher) == ["pass", "fail"]


def test_closing_a_watch_withdraws_the_passes_of_every_part_in_a_file(workspace):
    path = toy.write_part(
        workspace.parts / "multi_group.tdms", {"a/DE": toy.make_good_signal(2), "b/DE": toy.make_faulty_signal(2)}
    )
    with closing(
        watch_files(workspace.parts, workspace.model, output=workspace.parts / "results.csv", settle_s=0.1)
    ) as files:
        assert [row["verdict"] for row in next(files)] == ["pass", "fail"]
        path.write_text("")
    assert read_written_verdicts(workspace) == ["error", "error"]


def test_a_later_rejection_withdraws_the_pass_of_its_serial_also_across_a_restart(workspace):
    def add_part(name, serial, samples):
        toy.write_part(workspace.parts / f"{name}.tdms", {"DE": samples}, properties={"serial": serial})

    add_part("a", "SN-C", toy.make_good_signal(2))
    watcher = workspace.start_score(*WATCH_ARGUMENTS)
    assert read_next_row(watcher) == ("a", "pass")
    add_part("b", "sn-c", toy.make_faulty_signal(2))
    assert [read_next_row(watcher), read_next_row(watcher)] == [("b", "fail"), ("a", "error")]
    assert stop_and_read_verdicts(workspace, watcher, status=1) == ["error", "fail"]
    watcher = workspace.start_score(*WATCH_ARGUMENTS)
    add_part("c", "SN-D", toy.make_good_signal(2, 1))
    assert read_next_row(watcher) == ("c", "pass")
    assert stop_and_read_verdicts(workspace, watcher) == ["error", "fail", "pass"]
