"""Relearning from a journal: a week of production, and the bounds on relearned limits. The signals are synthetic."""

import json
import shutil
from contextlib import closing, contextmanager
from itertools import count

import numpy as np
import pytest

import mskacnn
from bridge_support import HTTP_ENDPOINT, flatten_array, post_part, wait_until
from mskacnn import Client, Server
from mskacnn.bridge.server import ANY_FREE_PORT
from mskacnn.decision.limit_bounds import list_limit_changes
from mskacnn.journal.audit import read_attempts
from mskacnn.journal.database import Journal
from mskacnn.quality.confirmations import Inspection, confirm_parts
from mskacnn.recordings import write_manifest
from support import run_cli
from toy import RATE_HZ, make_faulty_signal, make_good_signal, write_part, write_toy_model

_SEEDS = count(1000)
MASTER = """
[[master]]
serial = "GOLD"
verdict = "pass"
every_h = 8
values.DE.rms = { nominal = 0.069, tolerance = 0.01 }
"""


def make_part(level_db=0.0, signal=make_good_signal):
    return signal(2, next(_SEEDS)) * np.float32(10 ** (level_db / 20))


def commission_model(directory, **options):
    for number in range(12):
        write_part(directory / "good" / f"{number}.tdms", {"DE": make_part(number % 3 - 1)})
    mskacnn.commission(directory / "first", sample_rate_hz=RATE_HZ, healthy=directory / "good", faults=(), **options)
    return directory / "first"


@contextmanager
def start_server(model, journal):
    with Server([f"motor={model}"], [HTTP_ENDPOINT], journal=journal) as server:

        def post_samples(samples, serial=None, **query):
            query = {"serial": serial or f"SN{next(_SEEDS)}", "channel": "DE", "unit": "g"} | query
            return post_part(server.endpoints[0], flatten_array(samples), sample_rate_hz=RATE_HZ, **query)[1]

        yield post_samples


def confirm_replies(journal, truth, replies):
    with closing(Journal(journal, read_only=True, may_confirm=True)) as opened:
        confirm_parts(opened, [("", Inspection(serial=reply["serial"], truth=truth, by="Anna")) for reply in replies])


def score_verdict(model, samples, tmp_path):
    return mskacnn.score_part(write_part(tmp_path / "probe.tdms", {"DE": samples}), model).verdict.word


@pytest.mark.platform
def test_a_week_on_a_line(tmp_path):
    first, journal, new = commission_model(tmp_path, part_number="M-1"), tmp_path / "journal", tmp_path / "new"
    plan_text = (first / "plan.toml").read_text() + "limits.peak = { max = 5 }  # the customer's\n" + MASTER
    (first / "plan.toml").write_text(plan_text)
    served = shutil.copytree(first, tmp_path / "served")
    with start_server(served, journal) as post_samples:
        assert post_samples(make_part())["verdict"] == "retest"
        assert post_samples(make_part(), "GOLD")["verdict"] == "pass"
        assert {post_samples(make_part(number % 3 - 1), lot="A")["verdict"] for number in range(20)} == {"pass"}
        new_lot = [post_samples(make_part(7.0), lot="B") for _ in range(8)]
        bad = [
            post_samples(make_part(0, make_faulty_signal), lot="B"),
            post_samples(make_part(11), lot="B"),
            post_samples(make_part(25), lot="B"),
        ]
        assert [reply["verdict"] for reply in new_lot + bad] == ["retest"] * 8 + ["fail", "retest", "fail"]

        run_cli("confirm", journal, "good", *(reply["serial"] for reply in new_lot), "--by", "Anna")
        run_cli("confirm", journal, "bad", *(reply["serial"] for reply in bad), "--by", "Anna")
        assert "Needless retests: 8 of 8" in run_cli("audit", journal, "--lot", "B").stdout
        process = run_cli("relearn", journal, "--model", served, "-o", new)
        assert "Learned from 8 confirmed good parts, and 20 that only passed." in process.stdout
        assert (new / "plan.toml").read_text() == plan_text

        rows = json.loads(run_cli("compare", served, new, journal, "--format", "json").stdout)
        changes = [(row["change"], row["confirmed"], row["new_was_fitted_on_it"]) for row in rows]
        changes = [change for change in changes if change[0] != "same"]
        assert changes.count(("now passes", "good", True)) == 8
        assert set(changes) == {("now passes", "good", True)}

        shutil.copytree(new, served, dirs_exist_ok=True)
        wait_until(lambda: post_samples(make_part(), lot="A")["model_sha256"] == mskacnn.load_plan(new).sha256)
        assert {post_samples(make_part(7.0), lot="B")["verdict"] for _ in range(8)} == {"pass"}
        assert "pass" not in {
            post_samples(samples)["verdict"]
            for samples in (make_part(0, make_faulty_signal), make_part(13), make_part(17))
        }

    run_cli("relearn", journal, "--model", first, "-o", tmp_path / "wide", "--accept-db", 20, "--lot", "B")
    process = run_cli("compare", first, tmp_path / "wide", journal, status=1)
    assert "DO NOT RELEASE: 1 of the 3" in process.stdout and bad[1]["serial"] in process.stdout.splitlines()[1]


@pytest.mark.parametrize(("command", "confirms"), [("relearn", False), ("relearn", True), ("commission", False)])
def test_ten_rounds_on_a_worsening_line_pass_no_part_that_the_first_limits_clearly_rejected(
    tmp_path, command, confirms
):
    model, loud, quiet = commission_model(tmp_path), make_part(10), make_part(-14)
    assert [score_verdict(model, samples, tmp_path) for samples in (loud, quiet)] == ["retest"] * 2
    for number in range(10):
        journal, new = tmp_path / f"journal-{number}", tmp_path / f"round-{number}"
        with start_server(model, journal) as post_samples:
            replies = [post_samples(make_part(level_db)) for level_db in np.linspace(-1, 1, 20) * (number + 2)]
        confirm_replies(journal, "good", replies if confirms else [])
        if command == "relearn":
            mskacnn.relearn(journal, model, new)
        else:
            mskacnn.commission(new, sample_rate_hz=RATE_HZ, healthy=journal, faults=())
        model = new
        assert max(change.wider_db for change in list_limit_changes(mskacnn.load_model(new).metadata)) < (
            2.06 if confirms else 0.06
        )
    assert [score_verdict(model, samples, tmp_path) for samples in (loud, quiet, make_part())] == [
        "retest",
        "retest",
        "pass",
    ]
    if confirms:
        assert "--accept-db" in run_cli("relearn", journal, "--model", model, "-o", tmp_path / "clamped").stdout
        mskacnn.relearn(journal, model, tmp_path / "accepted", accepted_db=12)
        assert score_verdict(tmp_path / "accepted", loud, tmp_path) == "pass"


def test_a_plan_of_steps_in_volts_is_learned_from_its_journal_as_it_was_scored(tmp_path):
    plan, journal, names = tmp_path / "motor", tmp_path / "journal", ("cw/DE", "ccw/DE")
    write_toy_model(plan / "toy")
    points = (f'[[point]]\nstep = "{name[:-3]}"\nchannel = "DE"\nmodel = "toy"\n' for name in names)
    (plan / "plan.toml").write_text(
        "part_number = 1\n" + "".join(f"{p}sensitivity_mv_per_g = 100\nstart_s = 0.5\n" for p in points)
    )
    channels = [Client.channel(name, sample_rate_hz=RATE_HZ, unit="V") for name in names]
    with Server([plan], ANY_FREE_PORT, journal=journal) as server, Client(server.endpoints[1]) as client:
        for number in range(6):
            stream = client.start(f"SN{number}", channels)
            stream.push(np.r_[np.zeros(6000), make_good_signal(2, number) / 10])
            stream.push(np.r_[np.zeros(6000), make_good_signal(4, number + 9) / 10], first_channel=1)
            assert stream.end().verdict_word == "pass"
    assert {row["part_verdict"] for row in mskacnn.score_files([journal / "samples"], plan)} == {"pass"}
    assert "and 6 that only passed" in run_cli("relearn", journal, "--model", plan, "-o", tmp_path / "new").stdout
    run_cli("commission", "--healthy", journal, "--faults", "none", "--sample-rate", RATE_HZ, "-o", tmp_path / "anew")
    for new in ("new", "anew"):
        assert mskacnn.load_plan(tmp_path / new).metadata.points == names
        assert "Same: 6" in run_cli("compare", plan, tmp_path / new, journal).stdout


@pytest.fixture
def mixed_journal(toy_directory, tmp_path):
    with start_server(toy_directory, journal := tmp_path / "journal") as post_samples:
        for truth, signal, number in (
            ("good", make_good_signal, 3),
            ("outer_race", make_faulty_signal, 3),
            ("bad", make_faulty_signal, 1),
            ("", make_good_signal, 4),
        ):
            replies = [post_samples(make_part(0, signal), lot=truth) for _ in range(number)]
            confirm_replies(journal, truth, replies if truth else [])
        post_samples(make_part(0, make_faulty_signal), "flaky")
        post_samples(make_part(), "flaky")
        confirm_replies(journal, "good", [post_samples(make_part(), doubt="overflow")])
    return journal


def test_evaluate_takes_a_journals_confirmed_parts(mixed_journal, toy_directory):
    process = run_cli("evaluate", mixed_journal, "--model", toy_directory, "--format", "json")
    result = json.loads(process.stdout)
    assert (result["recording_accuracy"], result["parts"]["escapes"]["parts"], len(result["recordings"])) == (1, 4, 7)
    assert "Left out 1 attempt that ended in error or in doubt" in process.stderr
    process = run_cli("evaluate", mixed_journal, "--model", toy_directory, "--lot", "good", "--format", "json")
    assert len(json.loads(process.stdout)["recordings"]) == 3


@pytest.mark.train
def test_train_takes_a_journal_and_says_which_parts_only_passed(mixed_journal, tmp_path):
    process = run_cli("train", mixed_journal, "-o", tmp_path / "model.h5", "--epochs", 1)
    assert "confirmed: 1 bad, 3 outer_race, 3 good. Only passed, so model-labelled: 4." in process.stderr
    assert "normal, outer_race" in process.stdout and "as at the first commissioning" in process.stdout
    (export := tmp_path / "audit.csv").write_text(run_cli("audit", mixed_journal, "--format", "csv").stdout)
    assert "journal's directory" in run_cli("train", export, "-o", tmp_path / "model.h5", status=1).stderr


def test_compare_on_a_manifest_and_on_a_bad_part_whose_samples_are_gone(mixed_journal, toy_directory, tmp_path):
    first = commission_model(tmp_path)
    escape = write_part(tmp_path / "escape.tdms", {"DE": make_part()})
    rows = [{"path": tmp_path / "good" / "0.tdms", "label": "normal"}, {"path": escape, "label": "ball"}]
    write_manifest(manifest := tmp_path / "parts.csv", rows)
    comparisons = json.loads(run_cli("compare", toy_directory, first, manifest, "--format", "json", status=1).stdout)
    assert [(row["serial"], row["new_was_fitted_on_it"]) for row in comparisons] == [("escape", False), ("0", True)]

    run_cli("compare", toy_directory, first, mixed_journal)
    (
        mixed_journal
        / next(attempt for attempt in read_attempts(mixed_journal) if attempt.confirmed == "bad").samples_file
    ).unlink()
    assert (
        "1 of the 4 that were confirmed bad cannot be scored"
        in run_cli("compare", toy_directory, first, mixed_journal, status=1).stdout
    )


def test_invalid_arguments_are_explained(mixed_journal, toy_directory, tmp_path):
    relearn = ("relearn", mixed_journal, "--model", toy_directory, "-o")
    assert "holds the model in use" in run_cli(*relearn, toy_directory, status=1).stderr
    assert "no attempt matches" in run_cli(*relearn, tmp_path / "new", "--lot", "none", status=1).stderr
    assert "is for a manifest" in run_cli(*relearn, tmp_path / "new", "--where", "lot=1", status=2).stderr
    assert (
        "for a journal"
        in run_cli("evaluate", tmp_path / "m.csv", "--model", toy_directory, "--lot", 1, status=2).stderr
    )
    other = write_toy_model(tmp_path / "other", start_s=0.1)
    with Server([other], [HTTP_ENDPOINT], journal=mixed_journal) as server:
        post_part(server.endpoints[0], flatten_array(make_part()), sample_rate_hz=RATE_HZ)
    assert "3 confirmed good parts, and 4 that" in run_cli(*relearn, tmp_path / "new").stdout
    assert "--served-model" in run_cli("compare", tmp_path / "new", other, mixed_journal, status=2).stderr
