"""`mskacnn gauge` on recordings, and on the journal of a server that scored them."""

import csv
import json
import shutil
from itertools import product

import numpy as np
import pytest
from click.testing import CliRunner
from pytest import approx

from mskacnn import Client
from mskacnn.bridge.server import ANY_FREE_PORT, Server
from mskacnn.cli.gauge import gauge
from mskacnn.errors import ManifestError, OutputError, UsageError
from mskacnn.quality.gauge import sources
from mskacnn.quality.gauge.statistics import analyse_variance
from support import REPOSITORY, run_cli
from toy import RATE_HZ, make_faulty_signal, make_good_signal, write_part, write_toy_model

PLAN = 'part_number = "M-1"\n[[point]]\nchannel = "DE"\nmodel = "toy"\nlimits.rms = {{ min = 0.02, max = {} }}\n'
GAINS = {"P1": 0.9, "P2": 1.1, "P3": 1.4}
RUNS = list(product(GAINS, ("Anna", "Jörg"), (1, 2)))
SAMPLES = [make_good_signal(1.7, seed) * np.float32(GAINS[part]) for seed, (part, _, _) in enumerate(RUNS)]
LINES = [f"{index}.tdms,{part},{operator}" for index, (part, operator, _) in enumerate(RUNS)]
CORRUPTED = {
    "flat": 0 * make_good_signal(1.7),
    "weak": make_good_signal(1.7) / 100,
    "clipped": np.minimum(make_faulty_signal(1.7), 1),  # it fails, and its reason does not mention clipping
    "short": make_good_signal(0.1),
}


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("gauge")
    write_toy_model(directory / "toy")
    (directory / "plan.toml").write_text(PLAN.format(0.2))
    (directory / "wide.toml").write_text(PLAN.format(0.38))
    for name, samples in [*enumerate(SAMPLES), *CORRUPTED.items()]:
        write_part(directory / f"{name}.tdms", {"DE": samples})
    write_part(directory / "other.tdms", {"NDE": make_good_signal(1.7, 50)})
    write_part(directory / "fast.tdms", {"DE": make_good_signal(1.7, 51)}, rpm=3000)
    write_part(directory / "faulty.tdms", {"DE": make_faulty_signal(1.7, 52)})
    write_part(directory / "long.tdms", {"DE": make_good_signal(4, 53)})
    shutil.copyfile(directory / "0.tdms", directory / "copy.tdms")
    (directory / "broken.tdms").write_bytes(b"TDSm")
    return directory


@pytest.fixture(scope="module")
def journal(directory):
    """The journal's directory, and the id of the one corrupted attempt in the lot `study`."""
    server = Server([directory / "plan.toml", directory / "wide.toml"], ANY_FREE_PORT, journal=directory / "journal")
    with server, Client(server.endpoints[0], timeout_s=60) as client:

        def score_part(serial, samples, lot, operator="Anna", model=directory.name):
            channels = [Client.channel("DE", sample_rate_hz=RATE_HZ, unit="g")]
            return client.score(serial, channels, samples, lot=lot, operator=operator, model=model).part_id

        corrupted_id = score_part("P1", CORRUPTED["weak"], "study")
        for (part, operator, _), samples in zip(RUNS, SAMPLES, strict=True):
            score_part(part, samples, "study", operator)
        for seed, model in enumerate((directory.name, "wide"), 60):
            score_part("M", make_good_signal(1.7, seed), "mixed", model=model)
            score_part("M", make_good_signal(1.7, 62), "twice")
            score_part("", make_good_signal(1.7, seed + 3), "unnamed")
        score_part("M", CORRUPTED["clipped"], "clipped")
    return directory / "journal", corrupted_id


def run_gauge(*arguments):
    result = CliRunner().invoke(gauge, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def prepare_manifest(directory, lines, header="path,bearing,operator"):
    (directory / "runs.csv").write_text("\n".join([header, *lines]), "utf-8")
    return [directory / "runs.csv", "--model", directory / "plan.toml"]


def parse_rows_by_name(text):
    return {row["name"]: row for row in json.loads(text)}


def test_a_manifest_gives_the_figures_of_its_recordings(directory):
    result = run_cli("gauge", *prepare_manifest(directory, LINES), "--format", "json")
    rows = parse_rows_by_name(result.stdout)
    expected = analyse_variance(np.std(SAMPLES, axis=1).reshape(3, 2, 2)).variances
    assert rows["rms"]["grr_percent"] == approx(expected.to_percent_of_total(expected.grr), rel=0.01)
    assert (rows["rms"]["ndc"], rows["rms"]["channel"], rows["rms"]["tolerance"]) == (expected.ndc, "DE", 0.18)
    assert not rows["peak"]["has_tolerance"]
    assert len({tuple(row) for row in rows.values()}) == 1
    assert not any(cell is None for row in rows.values() for cell in row.values())
    assert "smaller than the usual one" in result.stderr


def test_a_journal_gives_the_same_figures_and_takes_limits_from_another_plan(directory, journal):
    study = [journal[0], "--lot", "study", "--without", journal[1]]
    stored = parse_rows_by_name(run_gauge(*study, "--format", "json"))
    assert stored == parse_rows_by_name(run_gauge(*prepare_manifest(directory, LINES), "--format", "json"))
    wider = parse_rows_by_name(run_gauge(*study, "--format", "json", "--model", directory / "wide.toml"))["rms"]
    assert wider["tolerance_percent"] == approx(stored["rms"]["tolerance_percent"] / 2, rel=1e-4)
    table = run_gauge(*study, "--operator", "Anna")
    assert table.startswith("Repeatability study of 3 parts x 1 operator x 2 repeats")
    assert f"left out on request: {journal[1]}" in table


def test_names_may_be_typed_in_any_case_and_rows_in_any_order(directory):
    typed = [line.replace("Anna", " anna").replace("Jörg", "JÖRG") for line in LINES[::2]] + LINES[1::2]
    rows = parse_rows_by_name(
        run_gauge(*prepare_manifest(directory, typed[::-1], "Path,Bearing,OPERATOR "), "--format", "json")
    )
    assert rows["rms"] == parse_rows_by_name(run_gauge(*prepare_manifest(directory, LINES), "--format", "json"))["rms"]


def test_one_part_gives_a_type_1_study_and_csv_leaves_absent_figures_empty(directory):
    arguments = [
        *prepare_manifest(directory, [line.rpartition(",")[0] for line in LINES], "path,bearing"),
        "--where",
        "bearing=P1",
    ]
    text = run_gauge(*arguments, "--reference", "rms=0.06", "--format", "csv")
    rows, levels = {row["name"]: row for row in csv.DictReader(text.splitlines())}, np.std(SAMPLES[:4], axis=1)
    cgk = (0.018 - abs(levels.mean() - 0.06)) / (3 * levels.std(ddof=1))
    assert float(rows["rms"]["cgk"]) == approx(cgk, rel=0.01)
    assert rows["rms"]["grr_percent"] == rows["peak"]["cg"] == ""
    assert "No run names an operator" in run_gauge(*arguments)


def test_a_file_may_hold_a_group_for_each_part(directory):
    for trial in (0, 1):
        write_part(directory / f"trial{trial}.tdms", {"P1/DE": SAMPLES[trial], "P2/DE": SAMPLES[4 + trial]})
    lines = [f"trial{trial}.tdms,{part},{part}/DE" for trial in (0, 1) for part in ("P1", "P2")]
    manifest = prepare_manifest(directory, lines, "path,bearing,channel")[0]
    grouped = parse_rows_by_name(run_gauge(manifest, "--model", directory / "toy", "--format", "json"))["rms"]
    separate = parse_rows_by_name(run_gauge(*prepare_manifest(directory, LINES[:2] + LINES[4:6]), "--format", "json"))[
        "rms"
    ]
    assert (grouped["channel"], grouped["grr_percent"]) == ("DE", separate["grr_percent"])


def test_a_bad_part_is_a_valid_run(directory):
    assert run_gauge(*prepare_manifest(directory, ["faulty.tdms,P1,Anna", *LINES[1:]])).startswith(
        "Crossed R&R study of 3 parts"
    )


def test_segments_of_one_recording_are_runs_unless_they_overlap(directory):
    header = "path,bearing,start_s,stop_s"
    table = run_gauge(*prepare_manifest(directory, ["long.tdms,M,0,1.6", "long.tdms,M,1.6,"], header))
    assert "Several runs are stretches of one recording" in table
    assert "last from 1.6 to 2.4 s" in table
    with pytest.raises(ManifestError, match=r"line 3 lists samples of long\.tdms that line 2 lists too"):
        run_gauge(*prepare_manifest(directory, ["long.tdms,M,0,2", "long.tdms,M,1.6,"], header))


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (LINES[:-2], "Operator 'Jörg' lacks the part 'P3'"),
        (LINES[1:], r"Part 'P1' has 1 run by operator 'Anna' \(line 2\), where others have 2"),
        (LINES[::2], "There are no repeats"),
        (LINES[:4], "a type 1 study has one operator"),
        (["0.tdms,P1,", *LINES[1:]], "name their operator, and these do not: line 2"),
        (["0.tdms,,Anna", *LINES[1:]], "`bearing` is empty in line 2"),
        (["2.tdms,P1,Anna", *LINES[1:]], "line 4 lists samples of 2.tdms that line 2 lists too"),
        ([LINES[0], "copy.tdms,P1,Anna"], r"line 3 \(copy.tdms\) has the samples of line 2 \(0.tdms\)"),
        ([LINES[0], "broken.tdms,P1,Anna"], r"line 3 \(broken.tdms\): "),
        ([LINES[0], "other.tdms,P1,Anna"], r"line 3 \(other.tdms\), DE: The plan .* requires this point"),
        ([LINES[0], "fast.tdms,P1,Anna"], r"line 3 \(fast.tdms\), DE: .*rpm"),
        ([LINES[0], "flat.tdms,P1,Anna"], "The signal is flat"),
        ([LINES[0], "weak.tdms,P1,Anna"], "missing or too weak"),
        ([LINES[0], "clipped.tdms,P1,Anna"], "The signal clips"),
        ([LINES[0], "short.tdms,P1,Anna"], "Too short"),
    ],
)
def test_a_manifest_is_rejected_with_the_cause(directory, lines, message):
    with pytest.raises(ManifestError, match=message):
        run_gauge(*prepare_manifest(directory, lines))


def test_recordings_alone_name_no_parts(directory):
    with pytest.raises(ManifestError, match="neither a journal nor a manifest"):
        run_gauge(directory, "--model", directory)
    with pytest.raises(ManifestError, match="has no column `bearing`"):
        run_gauge(*prepare_manifest(directory, LINES, "path,part,operator"))


def test_different_sensors_are_no_repeats(directory):
    with pytest.raises(ManifestError, match=r"(?s)no value can be studied.*Left out of NDE"):
        run_gauge(prepare_manifest(directory, [LINES[0], "other.tdms,P1,Anna"])[0], "--model", directory / "toy")


@pytest.mark.parametrize(
    ("lot", "message"),
    [
        ("study", r"\(P1, .*\), DE: .*missing or too weak"),
        ("clipped", "The signal clips"),
        ("mixed", r"(?s)mix several plans.*wide \(\w{12}\) has 1 attempt"),
        ("twice", "the same samples"),
        ("unnamed", "have no serial"),
        ("none", "no attempt meets the selection"),
    ],
)
def test_a_journal_is_rejected_with_the_cause(journal, lot, message):
    with pytest.raises(UsageError, match=message):
        run_gauge(journal[0], "--lot", lot)


def test_a_whole_production_is_rejected_before_it_is_read(journal, monkeypatch):
    monkeypatch.setattr(sources, "MAX_ATTEMPTS", 12)
    monkeypatch.delattr(sources, "find_attempts")
    with pytest.raises(UsageError, match="20 attempts are selected"):
        run_gauge(journal[0])


def test_attempts_of_the_first_release_have_no_values(tmp_path):
    shutil.copyfile(REPOSITORY / "tests/released/0.1.0/journal/journal.sqlite", tmp_path / "journal.sqlite")
    with pytest.raises(UsageError, match=r"0\.1\.0 stored no values, and it wrote 13 of"):
        run_gauge(tmp_path)


def test_no_option_is_ignored(directory, journal):
    manifest = prepare_manifest(directory, LINES)
    for arguments, message in [
        (manifest[:1], "--model"),
        ([*manifest, "--lot", "study"], "select only from a journal"),
        ([*manifest, "--reference", "rms=1"], "repeats of one part"),
        ([*manifest, "-o", directory / "study.pdf"], "must end in .html"),
        ([journal[0], "--start-s", "1"], "stored values are used"),
        ([journal[0], "--without", "P1"], "has no attempt 'P1'"),
    ]:
        with pytest.raises(UsageError, match=message):
            run_gauge(*arguments)


def test_the_page_escapes_markup_and_overwrites_only_our_own_pages(directory, tmp_path):
    lines = [line.replace("Anna", "<img src=x>").replace("P1", "<script>") for line in LINES]
    arguments = [*prepare_manifest(directory, lines), "-o", page := tmp_path / "study.html"]
    run_gauge(*arguments)
    run_gauge(*arguments)
    text = page.read_text("utf-8")
    assert "&lt;img src=x&gt;" in text
    assert not any(markup in text for markup in ("<img", "<script", "http:", "https:"))
    page.write_text("<html>notes</html>")
    with pytest.raises(OutputError, match="not overwritten"):
        run_gauge(*arguments)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["<html>notes</html>"]
