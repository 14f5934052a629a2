"""What release 0.1.0 wrote still opens, and what its manual showed still runs."""

import json
import shutil
import socket
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

import mskacnn
from bridge_support import ONE_CHANNEL
from mskacnn import Client, Server, Verdict
from mskacnn.bridge.protocol.access import Endpoint
from mskacnn.bridge.server import ANY_FREE_PORT
from mskacnn.engine import Model
from mskacnn.frozen import read_trained_model
from support import REPOSITORY, run_cli
from toy import make_faulty_signal, make_good_signal, write_part

RELEASED = REPOSITORY / "tests" / "released" / "0.1.0"
EXPECTED = json.loads((RELEASED / "expected.json").read_text())
SAME_COLUMNS = "part_id, serial, station, started_utc, ended_utc, verdict, label, reason, channels, model, model_sha256"


@pytest.fixture
def journal(tmp_path):
    return shutil.copytree(RELEASED / "journal", tmp_path / "journal")


def read_stored_rows(journal):
    with closing(sqlite3.connect(journal / "journal.sqlite")) as database:
        return database.execute(f"SELECT {SAME_COLUMNS}, limits, samples_file, gaps, doubt FROM parts").fetchall()


def check_audit(journal):
    rows = json.loads(run_cli("audit", journal, "--rescore", "--format", "json", status=1).stdout)
    for row, expected in zip(rows, EXPECTED["audit_rescore"], strict=False):
        assert {key: row[key] for key in expected} | {"new_reason": ""} == expected | {"new_reason": ""}
    assert [row["part_verdict"] for row in rows if row["serial"] == "MOTOR"] == ["fail", "fail"]
    return rows


@pytest.mark.parametrize("name", ["model", "trained.h5"])
def test_its_models_score(tmp_path, name):
    model = Model.from_trained(read_trained_model(RELEASED / name)) if name.endswith(".h5") else RELEASED / name
    paths = [
        write_part(tmp_path / f"{signal.__name__}.tdms", {"DE": signal(6)})
        for signal in (make_good_signal, make_faulty_signal)
    ]
    assert [mskacnn.score_part(path, model).verdict for path in paths] == [Verdict.PASS, Verdict.FAIL]


def test_format_1_gets_value_limits_and_keeps_its_hashes():
    models = mskacnn.load_model(RELEASED / "model"), Model.from_trained(read_trained_model(RELEASED / "trained.h5"))
    # The hash of a model without a directory covers its metadata in the current format.
    assert [model.sha256[:16] for model in models] == ["4d6311cfbb930387", "f2a5b64b7792b925"]
    for model, expected in zip(models, ([0.1701, 0.2041, 1.701], [0.1708, 0.2049, 1.708]), strict=True):
        (group,) = model.metadata.value_reference.groups
        maxima = {name: baseline.limit for name, baseline in group.limits.items()}
        assert maxima == dict(zip(("rms", "loudest_rms", "peak"), expected, strict=True))
        scorer = mskacnn.Scorer(model)
        scorer.push(make_good_signal(0.9))  # so few windows that a single one exceeds the fraction
        limits = {value.name: value.limit.max for value in scorer.finish()[1].values if "_fraction" in value.name}
        assert limits["fault_window_fraction"] == limits["loud_window_fraction"] == model.metadata.rule.max_fraction


def test_format_1_metadata_that_differs_from_its_layers_is_refused(tmp_path):
    path = shutil.copytree(RELEASED / "model", tmp_path / "model") / "model.json"
    metadata = json.loads(path.read_text())
    metadata["reference"]["typical_rms"] *= 2
    path.write_text(json.dumps(metadata))
    with pytest.raises(mskacnn.MskacnnError, match="changed after freezing"):
        mskacnn.load_model(path.parent)


@pytest.mark.train
def test_its_trained_model_freezes(tmp_path):
    run_cli("freeze-model", RELEASED / "trained.h5", "-o", tmp_path / "model")
    assert (
        mskacnn.score_part(write_part(tmp_path / "a.tdms", {"DE": make_good_signal(6)}), tmp_path / "model").verdict
        == Verdict.PASS
    )


def test_its_journal_is_audited_without_being_changed(journal):
    before = (journal / "journal.sqlite").read_bytes()
    assert len(check_audit(journal)) == len(EXPECTED["audit_rescore"])
    assert (journal / "journal.sqlite").read_bytes() == before


@pytest.mark.platform
def test_a_server_continues_its_journal_and_answers_an_old_retry(journal):
    before, request, reply = (
        read_stored_rows(journal),
        *(bytes.fromhex(EXPECTED["end_retry"][key]) for key in ("request_hex", "reply_hex")),
    )
    with Server([RELEASED / "model"], ANY_FREE_PORT, journal=journal) as server, Client(server.endpoints[1]) as client:
        with (
            socket.create_connection(Endpoint.parse(client.endpoint)[1:], 30) as connection,
            connection.makefile("rb") as replies,
        ):
            connection.sendall(len(request).to_bytes(4, "big") + request)
            assert replies.read(int.from_bytes(replies.read(4), "big")) == reply
        assert client.score("NEW", ONE_CHANNEL, make_good_signal(2)).verdict == Verdict.PASS
    assert read_stored_rows(journal)[:-1] == before
    assert check_audit(journal)[-1]["new_verdict"] == "pass"


@pytest.mark.parametrize("example", sorted((RELEASED / "examples").glob("*.py")), ids=lambda path: path.stem)
def test_its_examples_run(example, tmp_path):
    result = subprocess.run([sys.executable, example], cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert (result.returncode, bool(result.stdout)) == (0, True), result.stderr
