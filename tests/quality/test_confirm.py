import csv
import json
import shutil
import sqlite3
from contextlib import closing
from http.client import HTTPConnection

import pytest

from bridge_support import HTTP_ENDPOINT, ONE_CHANNEL, flatten_array, post_part, send_http_request
from mskacnn import Client, Server
from mskacnn.bridge.server import ANY_FREE_PORT
from mskacnn.journal.audit import read_attempts
from mskacnn.journal.database import Journal
from mskacnn.journal.queries import Selection
from mskacnn.quality.confirmations import Inspection, confirm_parts
from support import REPOSITORY, run_cli
from toy import RATE_HZ, make_faulty_signal, make_good_signal


@pytest.fixture
def served_journal(toy_directory, tmp_path):
    with (
        Server([toy_directory], [ANY_FREE_PORT[1], HTTP_ENDPOINT], journal=tmp_path / "journal") as server,
        Client(server.endpoints[0]) as client,
    ):
        parts = [
            ("007", make_good_signal(2)),
            ("B", make_faulty_signal(2)),
            ("C", make_good_signal(1, 1)),
            ("C", make_good_signal(2, 2)),
            ("Ä=1", make_faulty_signal(2, 3)),
        ]
        for serial, samples in parts:
            client.score(serial, ONE_CHANNEL, samples, lot="L7", operator="Bo")
        yield tmp_path / "journal", client, server.endpoints[1]


def backdate_attempts(journal):
    with closing(sqlite3.connect(journal / "journal.sqlite")) as database, database:
        database.execute("UPDATE parts SET started_utc = '2020-01-01T00:00:00.000Z'")


def read_truths(journal):
    return [attempt.confirmed for attempt in read_attempts(journal)]


def test_confirmations_are_added_change_no_verdict_and_give_rates_with_intervals(served_journal):
    journal, *_ = served_journal
    verdicts = [attempt.verdict for attempt in read_attempts(journal)]
    backdate_attempts(journal)
    run_cli("confirm", journal, "good", "007", "B", "C", "--by", "Anna", "--when", "2020-01-01T12:00")
    run_cli(
        "confirm", journal, "Inner Race", "007", "--by", "Bo", "--note", "returned", "--when", "2020-01-02T03:00+01:00"
    )
    run_cli("confirm", journal, "bad", "--part-id", read_attempts(journal)[-1].part_id, "--by", "Bo")
    assert read_truths(journal) == ["inner_race", "good", "good", "good", "bad"]
    assert [attempt.verdict for attempt in read_attempts(journal)] == verdicts
    with closing(sqlite3.connect(journal / "journal.sqlite")) as database:
        assert database.execute("SELECT COUNT(*) FROM confirmations").fetchone() == (6,)
    summary = run_cli("audit", journal).stdout
    assert "Escapes: 1 of 2 confirmed bad parts passed (95% interval 1.3% to 98.7%)" in summary
    assert "False rejects: 1 of 2" in summary and "Needless retests: 1 of 2" in summary
    (row,) = csv.DictReader(
        run_cli("audit", journal, "--confirmed", "inner race", "--format", "csv").stdout.splitlines()
    )
    expected = {"lot": "L7", "operator": "Bo", "confirmed_by": "Bo", "confirmed_utc": "2020-01-02T02:00:00.000Z"}
    assert row.items() >= expected.items() and float(row["value_de_rms"]) == pytest.approx(0.069, rel=0.1)
    counts = [len(read_attempts(journal, Selection(confirmed=name))) for name in ("yes", "no", "bad", "good")]
    assert counts == [5, 0, 2, 3]


def test_an_export_gives_each_value_its_column_whatever_points_an_attempt_had(served_journal):
    journal, client, _ = served_journal
    names = ("fe", "de")
    client.score(
        "D",
        [Client.channel(name, sample_rate_hz=RATE_HZ) for name in names],
        [make_good_signal(2, 7), 2 * make_good_signal(2, 8)],
    )
    client.score("E", ONE_CHANNEL, make_good_signal(2, 9))
    lines = list(csv.reader(run_cli("audit", journal, "--format", "csv").stdout.splitlines()))
    for cells, row in zip(lines[1:], json.loads(run_cli("audit", journal, "--format", "json").stdout), strict=True):
        numbers = {key: float(cell) for key, cell in zip(lines[0], cells, strict=True) if "value_" in key and cell}
        assert numbers == {f"value_{value['channel']}_{value['name']}": value["value"] for value in row["values"]}


def test_a_reworked_part_is_bad_and_then_good_and_no_escape(served_journal):
    journal, client, _ = served_journal
    run_cli("confirm", journal, "outer_race", "B", "--by", "Anna")
    client.score("B", ONE_CHANNEL, make_good_signal(2, 9))
    run_cli("confirm", journal, "good", "B", "--by", "Anna")
    assert [attempt.confirmed for attempt in read_attempts(journal, Selection(serial="B"))] == ["outer_race", "good"]
    assert "Escapes: 0 of 1" in run_cli("audit", journal).stdout


def test_one_sensors_pass_is_no_escape_of_a_part_that_failed_at_another(served_journal):
    journal, client, _ = served_journal
    client.score("B", [Client.channel("fe", sample_rate_hz=RATE_HZ)], make_good_signal(2, 9))
    run_cli("confirm", journal, "bad", "B", "--by", "Anna")
    assert "Escapes: 0 of 1" in run_cli("audit", journal).stdout


@pytest.mark.parametrize("encoding", ["utf-8-sig", "cp1252", "utf-16"])
def test_a_spreadsheet_csv_is_imported_only_once(served_journal, tmp_path, encoding):
    journal, *_ = served_journal
    text = "Teardown week 7;;\r\n\r\nSerial Number;Confirmed;By\r\n007;OK;\r\nB;;\r\n;;\r\nÄ=1;Outer race;Jürgen\r\n"
    (table := tmp_path / "inspections.csv").write_bytes(text.encode(encoding))
    assert "newly confirmed: 2" in run_cli("confirm", journal, "--csv", table, "--by", "Anna").stdout
    assert "already" in run_cli("confirm", journal, "--csv", table, "--by", "Anna").stdout
    assert read_truths(journal) == ["good", "", "", "", "outer_race"]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("7,good,Bo,", "line 3: the journal has no attempt at the serial '7'"),
        ("C,goood,Bo,", "'goood' is not one of"),
        ("C,good,,", "who confirmed"),
        ("C,good,Bo,10/12/2025", "two ways"),
        ("C,good,Bo,46357", "not a past date"),
        ("B,good,Bo,", "an earlier row says something else"),
    ],
)
def test_an_invalid_row_is_named_and_nothing_is_recorded(served_journal, tmp_path, rows, message):
    (table := tmp_path / "inspections.csv").write_text(f"serial,confirmed,by,when\nB,bad,Bo,\n{rows}\n")
    assert message in run_cli("confirm", served_journal[0], "--csv", table, status=1).stderr
    assert not any(read_truths(served_journal[0]))


@pytest.mark.parametrize("when", ["01.12.2025", "2025/12/01", "1 Dec 2025", "2025-12-01 01:00+01:00"])
def test_a_date_may_be_in_a_local_format(served_journal, when):
    backdate_attempts(served_journal[0])
    with closing(Journal(served_journal[0], read_only=True, may_confirm=True)) as journal:
        (added,) = confirm_parts(journal, [("", Inspection(serial="B", truth="good", by="Bo", when=when))])
    assert added.confirmed_utc == "2025-12-01T00:00:00.000Z"


def test_a_remote_client_needs_the_token(served_journal):
    journal, _, url = served_journal
    inspection = json.dumps({"serial": "B", "truth": "bad", "by": "MES"})

    def post_from_other_address(headers):
        with closing(HTTPConnection(url.removeprefix("http://"), source_address=("127.0.0.2", 0))) as connection:
            connection.request("POST", "/confirmations", inspection, headers)
            return connection.getresponse().status

    invalid_headers = ({}, {"Authorization": "Bearer "}, {"Authorization": "Bearer ä"})
    assert [post_from_other_address(headers) for headers in invalid_headers] == [403] * 3
    assert send_http_request(url, "/confirmations", inspection, {"Origin": "http://example.test"})[0] == 403
    assert not any(read_truths(journal))
    token = (journal / "confirmation-token.txt").read_text().strip()
    assert post_from_other_address({"Authorization": f"Bearer {token}"}) == 200
    status, record = send_http_request(url, "/confirmations", inspection.replace("bad", "ball"))
    assert (status, record["verdict"], record["confirmed"]) == (200, "fail", "ball")
    assert [
        send_http_request(url, "/confirmations", body)[0] for body in ("{", b"\xff", "{}", inspection.replace("B", "?"))
    ] == [400] * 3 + [422]
    assert post_part(url, flatten_array(make_good_signal(2, 8)), sample_rate_hz=RATE_HZ)[1]["verdict"] == "pass"


def test_a_journal_of_the_first_release_is_confirmed_without_being_converted(tmp_path):
    journal = shutil.copytree(REPOSITORY / "tests" / "released" / "0.1.0" / "journal", tmp_path / "journal")
    run_cli("confirm", journal, "bad", "MOTOR", "--by", "Anna")
    assert "Escapes: 0 of 1" in run_cli("audit", journal).stdout
    with closing(sqlite3.connect(journal / "journal.sqlite")) as database:
        assert database.execute("PRAGMA user_version").fetchone() == (1,)
    model = journal.parent / "model"
    shutil.copytree(REPOSITORY / "tests" / "released" / "0.1.0" / "model", model)
    run_cli("relearn", journal, "--model", model, "-o", tmp_path / "new")
    assert "Compared" in run_cli("compare", model, tmp_path / "new", journal, status=1).stdout
