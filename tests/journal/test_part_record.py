"""No sequence of attempts or confirmations makes a bad part good, on any route."""

import json
import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import UTC, datetime, timedelta
from functools import partial
from itertools import count

import numpy as np
import pytest

import mskacnn
from bridge_support import (
    HTTP_ENDPOINT,
    ONE_CHANNEL,
    confirm_serial,
    expect_error,
    flatten_array,
    post_part,
    read_operator_view,
    read_record,
    read_yield,
    spawn_server,
)
from mskacnn import Client, Server
from mskacnn.bridge.protocol.messages import Command
from mskacnn.bridge.server import ANY_FREE_PORT
from mskacnn.journal.audit import read_attempts, rescore_attempts
from mskacnn.journal.database import Journal, get_default_directory
from mskacnn.journal.part_record import read_record_state
from mskacnn.journal.queries import Selection
from support import import_node, run_cli
from toy import RATE_HZ, make_faulty_signal, make_good_signal

_SEEDS = count(1000)
MARGINAL_GAIN = 3.3  # just past the toy model's learned limit on its level


def make_samples(kind):
    """Return new samples that are "good", "bad", "marginal" (retest, cause part) or "short" (retest, cause rig)."""
    samples = (make_faulty_signal if kind == "bad" else make_good_signal)(1 if kind == "short" else 2, next(_SEEDS))
    return samples * np.float32(MARGINAL_GAIN if kind == "marginal" else 1)


def post_samples(url, samples, serial="SN1", **query):
    samples = make_samples(samples) if isinstance(samples, str) else samples
    return post_part(url, flatten_array(samples), serial=serial, sample_rate_hz=RATE_HZ, **query)[1]


def post_all(url, *kinds, **query):
    return [post_samples(url, kind, **query)["verdict"] for kind in kinds]


def write_plan(directory, toy_directory, header=""):
    path = directory / "motor.toml"
    path.write_text(f"part_number = 1\n{header}\n[[point]]\nchannel = 'de'\nmodel = '{toy_directory}'\n")
    return path


@pytest.fixture
def journal(tmp_path):
    return tmp_path / "journal"


@pytest.fixture
def url(toy_directory, journal):
    with Server([toy_directory], [HTTP_ENDPOINT], journal=journal) as server:
        yield server.endpoints[0]


@pytest.mark.parametrize("route", ["http", "zeromq", "plain", "node"])
def test_the_rules_hold_on_every_route(route, toy_directory, node):
    def score(serial, samples, rework=False):
        samples = make_samples(samples) if isinstance(samples, str) else samples
        if route == "http":
            return post_samples(server.endpoints[2], samples, serial, rework=str(rework).lower())
        if route == "node":
            inputs = ("g", 0, 0, False, serial, "", "", "", rework)
            return json.loads(node.score_json(str(toy_directory), samples, 1 / RATE_HZ, *inputs)[2])
        with Client(server.endpoints[route == "plain"]) as client:
            return client.score(serial, ONE_CHANNEL, samples, rework=rework).answer

    first, names = make_samples("good"), ("verdict", "decided_by", "attempt")
    with Server([toy_directory], [*ANY_FREE_PORT, HTTP_ENDPOINT]) as server:
        answers = [
            score(f"{route}-Ä", first),
            score(f"{route}-ä ", "bad"),
            score(f"{route}-Ä", "good"),
            score(f"{route}-Ä", "short"),
            score(f"{route}-Ä", "good"),
        ]
        assert [answer["verdict"] for answer in answers] == ["pass", "fail", "retest", "retest", "pass"]
        assert [answers[2][name] for name in names] == ["retest", "record_pending", 3]
        assert answers[1]["serial"] == f"{route}-ä"
        answers = [score(f"{route}-Ä", kind) for kind in ("marginal", "marginal", "good", "good")]
        assert [answer["verdict"] for answer in answers] == ["retest", "fail", "fail", "fail"]
        assert [answers[-1][name] for name in names] == ["fail", "record_failed", 9]
        assert score(f"{route}-Ä", first, rework=True)["verdict"] == "fail"
        assert score(f"{route}-Ä", "good", rework=True)["verdict"] == "pass"
        assert score(f"{route}-other", first)["verdict"] == "retest"


@pytest.mark.parametrize("query", [{}, {"operator": "Bo"}, {"lot": "2"}, {"request_id": "2"}, {"model": "edited"}])
def test_an_old_file_does_not_restore_a_pass(toy_directory, tmp_path, query):
    first, options = make_samples("good"), {"model": "toy", "channel": "de"}
    served = [toy_directory, f"edited={write_plan(tmp_path, toy_directory)}"]
    with Server(served, [HTTP_ENDPOINT]) as server:
        url = server.endpoints[0]
        assert post_all(url, first, "bad", **options) == ["pass", "fail"]
        assert post_all(url, first, first, **options | query) == ["retest", "retest"]
        assert (read_record(url, "SN1")["verdict"], read_operator_view(url)[0]) == ("fail", "retest")


def test_samples_that_are_sent_again_count_as_neither_a_pass_nor_a_rejection(url):
    bad, good = make_samples("bad"), make_samples("good")
    for samples, expected in ((bad, "fail"), (good, "retest")):
        assert [post_samples(url, samples, request_id=number)["verdict"] for number in range(3)] == [expected] * 3
    assert post_all(url, "good") == ["pass"]


def test_a_true_retry_gets_the_same_answer_while_the_record_allows_it(url, toy_directory, journal):
    uploads = [make_samples(kind) for kind in ("bad", "good", "good")]
    answers = [post_samples(url, samples) for samples in uploads]
    assert [post_samples(url, samples) for samples in uploads] == answers
    with Server([toy_directory], ANY_FREE_PORT, journal=journal) as server, Client(server.endpoints[1]) as client:
        part = client.start("SN2", ONE_CHANNEL)
        part.push(make_samples("good"))
        reply = part.end()
        confirm_serial(url, "SN2", "bad")
        client._request_id -= 1
        retry = client.call(Command.END, part_id=part.id, sample_counts=(24_000,), extras="")
    assert (reply.verdict_word, retry.verdict_word) == ("pass", "retest")
    assert len(read_attempts(journal)) == 4


def test_another_parts_samples_are_found_at_any_station_and_at_any_time(url):
    first = make_samples("good")
    assert [post_samples(url, kind, str(n))["verdict"] for n, kind in enumerate([first, *["good"] * 17])] == [
        "pass"
    ] * 18
    as_double = post_part(url, flatten_array(first, ">f8"), serial="C", sample_rate_hz=RATE_HZ)[1]
    for answer in (post_samples(url, first, "A"), post_samples(url, first, "B", station="L2"), as_double):
        assert (answer["verdict"], answer["cause"], "part 0 again" in answer["reason"]) == ("retest", "rig", True)


@pytest.mark.parametrize("kinds", [["bad"] * 5, ["marginal"] * 8])
def test_retests_end(url, journal, kinds):
    assert post_all(url, *kinds, "good", "good")[2:] == ["fail"] * len(kinds)
    assert (read_record(url, "SN1")["is_final"], read_yield(journal).passed_last) == (True, 0)
    assert all(row["new_verdict"] == row["verdict"] for row in rescore_attempts(journal, read_attempts(journal)))
    assert confirm_serial(url, "SN1", "good")["is_final"] is False
    assert post_all(url, "good") == ["pass"]


def test_attempts_with_the_cause_rig_do_not_count(url):
    assert post_all(url, *["short"] * 4, "good") == ["retest"] * 4 + ["pass"]


@pytest.mark.parametrize(
    ("header", "kinds", "expected"),
    [
        ("retest = { passes = 3 }", "bad good good good", "fail retest retest pass"),
        ("retest = { max_rejections = 1 }", "bad good good", "fail fail fail"),
        ("retest = 'off'", "bad bad bad good", "fail fail fail pass"),
    ],
)
def test_a_plan_sets_the_retest_rule(toy_directory, tmp_path, journal, header, kinds, expected):
    with Server([write_plan(tmp_path, toy_directory, header)], [HTTP_ENDPOINT], journal=journal) as server:
        assert post_all(server.endpoints[0], *kinds.split()) == expected.split()
    assert [row["new_verdict"] for row in rescore_attempts(journal, read_attempts(journal))] == expected.split()
    assert read_yield(journal).parts == (4 if "off" in header else 1)


@pytest.mark.parametrize("header", ["retest = { passes = 0 }", "retest = { pases = 2 }", "retest = false"])
def test_an_invalid_retest_rule_is_refused_with_its_line(toy_directory, tmp_path, header):
    with expect_error(5021, "line 2"):
        mskacnn.load_plan(write_plan(tmp_path, toy_directory, header))


def test_a_serial_has_one_identity_and_undecodable_text_is_refused(toy_directory, journal):
    with Server([toy_directory], [HTTP_ENDPOINT, *ANY_FREE_PORT], journal=journal) as server:
        url = server.endpoints[0]
        post_samples(url, "good", "SN-Ä")
        answer = post_samples(url, "bad", "SN-Ä".encode("cp1252"))
        assert (answer["verdict"], "--encoding" in answer["reason"]) == ("error", True)
        for endpoint in server.endpoints[1:]:
            post_samples(url, "good", endpoint)
            with Client(endpoint, station="L1", encoding="cp1252") as client, expect_error(5101, "--encoding"):
                client.score("SN-Ä", ONE_CHANNEL, make_samples("bad"))
            assert read_operator_view(url)[0] == "error"
        post_samples(url, "bad", " sn-a\N{COMBINING DIAERESIS}")
        assert read_record(url, "Sn-ä")["verdict"] == "fail"
    assert len(read_attempts(journal, Selection(serial="sN-Ä*"))) == 2


@pytest.mark.parametrize("cause", ["confirmed", "sensor", "plan", "master"])
def test_no_reply_or_page_accepts_a_part_whose_record_is_no_pass(toy_directory, journal, cause):
    with Server([toy_directory, f"other={toy_directory}"], [HTTP_ENDPOINT], journal=journal) as server:
        url, query = server.endpoints[0], {"model": "toy", "channel": "DE"}
        post_samples(url, "good", **query)
        assert "Accept the part" in read_operator_view(url)[1]
        if cause == "confirmed":
            confirm_serial(url, "SN1", "ball")
        else:
            change = {"sensor": {"channel": "NDE"}, "plan": {"model": "other"}, "master": {"purpose": "master"}}[cause]
            post_samples(url, "bad", station="L2", **query | change)
        assert (read_record(url, "SN1")["verdict"], read_operator_view(url)[0]) == ("fail", "fail")
        assert read_yield(journal).passed_last == 0
        assert post_all(url, "good", **query) == ["retest"]
        assert "Accept the part" not in read_operator_view(url)[1]
        assert read_attempts(journal)[-1].part_verdict == read_record(url, "SN1")["verdict"] != "pass"


@pytest.mark.parametrize("is_dated", [False, True])
def test_an_old_sheet_does_not_undo_a_later_confirmation(url, journal, tmp_path, is_dated):
    post_all(url, "good")
    (sheet := tmp_path / "lab.csv").write_text(
        f"serial,confirmed,when\nsn1,good,{datetime.now(UTC) if is_dated else ''}\n"
    )
    run_cli("confirm", journal, "--csv", sheet, "--by", "Lab")
    confirm_serial(url, "SN1", "outer_race")
    sheet.touch()
    assert "already" in run_cli("confirm", journal, "--csv", sheet, "--by", "Bo").stdout
    assert read_record(url, "SN1")["verdict"] == "fail"


def test_a_sheet_that_was_saved_before_a_fault_was_found_does_not_clear_it(url, journal, tmp_path):
    post_all(url, "good")
    confirm_serial(url, "SN1", "ball")
    (sheet := tmp_path / "lab.csv").write_text("serial,confirmed\nSN1,good\n")
    os.utime(sheet, (time.time() - 3600,) * 2)
    run_cli("confirm", journal, "--csv", sheet, "--by", "Lab")
    assert read_record(url, "SN1")["confirmed"] == "ball"


def test_a_confirmation_applies_to_no_later_attempt(url, journal):
    post_all(url, "good")
    found = datetime.now(UTC).isoformat()
    time.sleep(0.02)
    post_all(url, "bad", "bad", "bad")
    record = confirm_serial(url, "SN1", "good", when=found)
    assert (record["is_final"], [one.confirmed for one in read_attempts(journal)]) == (True, ["good", "", "", ""])
    post_all(url, "good", rework="true")
    confirm_serial(url, "SN1", "good")
    assert [attempt.confirmed for attempt in read_attempts(journal)] == ["good", "", "", "", "good"]
    yesterday = datetime.now(UTC) - timedelta(days=1)
    arguments = ("bad", "SN1", "--by", "Bo", "--when", yesterday.isoformat())
    assert "was not tested before" in run_cli("confirm", journal, *arguments, status=1).stderr


def test_first_pass_yield_goes_by_the_first_attempt_anywhere(url, journal):
    post_all(url, "bad")
    time.sleep(0.02)
    since = datetime.now(UTC)
    post_all(url, "good", "good", station="L2")
    for selection in (Selection(station="L2"), Selection(since=since)):
        assert read_yield(journal, selection)[1:4] == (1, 0, 1)


def test_servers_that_share_a_journal_agree(url, toy_directory, journal):
    with Server([toy_directory], [HTTP_ENDPOINT], journal=journal) as other, ThreadPoolExecutor(2) as executor:
        urls = url, other.endpoints[0]
        assert [post_all(urls[n % 2], kind)[0] for n, kind in enumerate(["bad", "good", "good"])] == [
            "fail",
            "retest",
            "pass",
        ]
        for number in range(8):
            post = partial(post_samples, samples=make_samples("good"))
            futures = [executor.submit(post, one, serial=f"{one}-{number}") for one in urls]
            assert sorted(future.result()["verdict"] for future in futures) == ["pass", "retest"]


@pytest.mark.platform
def test_serve_and_the_node_remember_a_fail_by_default(toy_directory, tmp_path):
    with spawn_server(toy_directory, "--bind", HTTP_ENDPOINT, "--log", tmp_path / "log") as (_, endpoints):
        assert post_all(endpoints[2], "bad") == ["fail"]
    directory = get_default_directory()
    assert str(directory) in (tmp_path / "log").read_text("utf-8")
    with import_node(tmp_path) as node:
        assert node.score(str(toy_directory), make_samples("good"), 1 / RATE_HZ, "g", 0, 0, False, "SN1")[1] == 3
    with closing(Journal(directory, read_only=True)) as journal:
        assert "2 times in a row" in read_record_state(journal, "SN1").reason
    assert not list(directory.rglob("*.tdms"))
