import json
import socket
import time
from datetime import UTC, datetime, timedelta
from itertools import count
from types import SimpleNamespace

import pytest

import mskacnn
from bridge_support import (
    HTTP_ENDPOINT,
    expect_error,
    flatten_array,
    post_part,
    read_operator_view,
    read_yield,
    send_http_request,
    wait_until,
)
from mskacnn import Server
from mskacnn.bridge.protocol.access import Endpoint
from mskacnn.bridge.server import attempts
from mskacnn.journal import station_state
from mskacnn.journal.audit import read_attempts, rescore_attempts
from mskacnn.journal.records import format_utc
from support import run_cli
from toy import RATE_HZ, make_faulty_signal, make_good_signal, write_part, write_toy_model

PLAN = """\
part_number = "M-1"

[[point]]
channel = "DE"
model = "toy"
limits.rms = { max = 0.25 }

[[master]]
serial = "GOLD"
verdict = "pass"
every_h = 8
values.DE.rms = { nominal = 0.069, tolerance = 0.01 }

[[master]]
serial = "RED"
verdict = "fail"
fault = "outer_race"
every_h = 24
values.DE.rms = { nominal = 0.137, tolerance = 0.02 }
"""
_SEEDS = count()


@pytest.fixture
def plan(tmp_path):
    write_toy_model(tmp_path / "motor" / "toy")
    (tmp_path / "motor" / "plan.toml").write_text(PLAN)
    return tmp_path / "motor"


def post_signal(server, serial, signal=make_good_signal, gain=1.0, station="L1", **query):
    body = flatten_array(gain * signal(2, next(_SEEDS)))
    reply = post_part(server.endpoints[0], body, serial=serial, station=station, sample_rate_hz=RATE_HZ, **query)[1]
    return reply["verdict"], reply["reason"]


def check_both_masters(server, **query):
    assert post_signal(server, "GOLD", **query)[0] == "pass"
    assert post_signal(server, "RED", make_faulty_signal, **query)[0] == "fail"


def test_no_part_passes_before_the_checks_or_once_one_is_overdue(plan, tmp_path, monkeypatch):
    journal, now_s = tmp_path / "journal", time.time()
    with Server([plan], [HTTP_ENDPOINT], journal=journal) as server:
        verdict, reason = post_signal(server, "A")
        assert (verdict, reason.startswith("This station's check with the master GOLD is due.")) == ("retest", True)
        assert post_signal(server, "A", purpose="master")[0] == "retest"
        assert post_signal(server, "B", make_faulty_signal)[0] == "fail"
        post_signal(server, "GOLD")
        assert "RED is due" in post_signal(server, "A")[1]
        check_both_masters(server)
        assert (post_signal(server, "A")[0], post_signal(server, "C", station="L2")[0]) == ("pass", "retest")
    with Server([plan], [HTTP_ENDPOINT], journal=journal) as server:
        for hours, verdict, notice in [
            (7.5, "pass", "GOLD within 3"),
            (8.1, "retest", "is due"),
            (-1, "retest", "is due"),
        ]:
            monkeypatch.setattr(station_state.time, "time", lambda: now_s + 3600 * hours)  # noqa: B023
            assert post_signal(server, "D")[0] == verdict
            assert notice in send_http_request(server.endpoints[0], "/operator?station=L1")[1]
    assert read_yield(journal).not_counted == {"master": 4}
    assert all(row["new_verdict"] == row["verdict"] for row in rescore_attempts(journal, read_attempts(journal)))


@pytest.mark.parametrize(
    ("serial", "signal", "gain", "message"),
    [
        ("GOLD", make_good_signal, 10 ** (-8 / 20), "rms at DE is 0.02"),
        ("GOLD", make_good_signal, 0, "DE"),
        ("RED", make_faulty_signal, 10 ** (3 / 20), "not 0.137 +/- 0.02"),
        ("RED", make_good_signal, 1.9, "it must fail with outer_race"),
        ("GOLD", make_faulty_signal, 0.5, "it must pass"),
    ],
)
def test_after_a_failed_check_no_part_of_that_station_passes_or_fails_until_one_succeeds(
    plan, tmp_path, serial, signal, gain, message
):
    served = [plan, f"other={plan / 'toy'}"]
    with Server(served, [HTTP_ENDPOINT], journal=tmp_path / "journal") as server:
        for station in ("L1", "L2"):
            check_both_masters(server, station=station, model="motor")
        verdict, reason = post_signal(server, serial, signal, gain, model="motor")
        assert (verdict, "The master check failed" in reason, message in reason) == ("retest", True, True), reason
    with Server(served, [HTTP_ENDPOINT], journal=tmp_path / "journal") as server:
        for model, gain in (("motor", 1), ("other", 1), ("motor", 4)):
            verdict, reason = post_signal(server, "A", gain=gain, model=model)
            assert (verdict, f"{serial} failed" in reason) == ("retest", True)
        assert post_signal(server, "B", station="L2", model="motor")[0] == "pass"
        check_both_masters(server, model="motor")
        assert [post_signal(server, "A", model=model)[0] for model in ("other", "motor")] == ["retest", "pass"]


def test_a_replay_is_no_check_and_shows_a_weak_sensor(plan, tmp_path):
    path = write_part(tmp_path / "GOLD.tdms", {"DE": make_good_signal(2)})
    run_cli("score", path, "--model", plan / "toy", "-o", expected := tmp_path / "expected.json")
    with Server([plan], [HTTP_ENDPOINT]) as server:
        run_cli("replay", path, "--connect", server.endpoints[0], "--station", "L1")
        assert "GOLD is due" in post_signal(server, "A")[1]
    write_part(path, {"DE": make_good_signal(2) * 10 ** (-8 / 20)})
    assert "-8.0 dB" in run_cli("replay", path, "--model", plan / "toy", "--expect", expected, status=1).stderr
    assert mskacnn.score_part(path, plan).verdict.word == "retest"


def test_the_node_holds_its_parts_too(plan, node):
    def score_verdict(serial, samples):
        return json.loads(node.score_json(str(plan), samples, 1 / RATE_HZ, "g", 0, 0, False, serial)[2])["verdict"]

    runs = [
        ("A", make_good_signal(2, 31)),
        ("GOLD", make_good_signal(2, 32)),
        ("RED", make_faulty_signal(2, 33)),
        ("A", make_good_signal(2, 34)),
    ]
    assert [score_verdict(*run) for run in runs] == ["retest", "pass", "fail", "pass"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"RED"', '"GOLD"', "line 15 (master 2): another master"),
        ('"outer_race"', '"outer"', "line 17 (master 2): a master that must fail cannot have the fault 'outer'"),
        (
            "values.DE.rms = { nominal = 0.069",
            "values.NDE.rms = { nominal = 0.069",
            "(master 1): the plan has no point",
        ),
        ("DE.rms = { nominal = 0.069", "DE.rsm = { nominal = 0.069", "line 12 (master 1): no value is named 'rsm'"),
        ("tolerance = 0.01", "tolerance = 0", "line 12 (master 1): values cannot have"),
        ("tolerance = 0.01", "tol = 0.01", "the key 'tol' is not known. Use nominal, tolerance"),
        ("every_h = 8\n", "", "line 8 (master 1): every_h is missing"),
        (
            '[[master]]\nserial = "GOLD"',
            '[[point]]\nchannel = "NDE"\nmodel = "toy"\n[[master]]\nserial = "GOLD"',
            "at the point 'NDE'",
        ),
    ],
)
def test_an_invalid_master_is_rejected_with_its_line_number(plan, old, new, message):
    (plan / "plan.toml").write_text(PLAN.replace(old, new))
    with expect_error(5021, message):
        mskacnn.load_plan(plan)


def read_state(server, station="L1", model="motor"):
    return send_http_request(server.endpoints[0], f"/state?station={station}&model={model}")[1]


def test_an_old_master_file_is_no_check(plan):
    def post_gold(**query):
        return post_part(server.endpoints[0], gold, serial="GOLD", sample_rate_hz=RATE_HZ, **query)[1]["verdict"]

    gold = flatten_array(make_good_signal(2, next(_SEEDS)))
    with Server([plan], [HTTP_ENDPOINT]) as server:
        assert (post_gold(), post_gold(station="L2")) == ("pass", "retest")
        assert "GOLD is due" in read_state(server, "L2")["reason"]
        post_signal(server, "GOLD", gain=0.5)
        assert post_gold(request_id="2") == "retest"
        post_gold()
        assert "GOLD failed" in read_state(server)["reason"]


def test_a_check_ends_with_a_new_nominal_and_with_a_clock_that_was_set_back(plan, monkeypatch):
    with Server([plan], [HTTP_ENDPOINT]) as server:
        check_both_masters(server)
        for old, new, can_pass in (("max = 0.25", "max = 0.24", True), ("0.069", "0.07", False)):
            (plan / "plan.toml").write_text(PLAN.replace(old, new))
            server.registry.reload()
            assert read_state(server)["can_pass"] == can_pass
        check_both_masters(server)
        with monkeypatch.context() as patch:  # 9 h have passed, and the clock has not moved
            patch.setattr(
                station_state, "time", SimpleNamespace(time=time.time, monotonic=lambda: time.monotonic() + 9 * 3600)
            )
            assert "GOLD is due" in read_state(server)["reason"]
        with monkeypatch.context() as patch:  # a part was tested 7 h from now, before a reboot
            patch.setattr(attempts, "get_utc_timestamp", lambda: format_utc(datetime.now(UTC) + timedelta(hours=7)))
            post_signal(server, "A")
        assert "GOLD is due" in read_state(server)["reason"]


def test_a_master_is_never_production_and_its_cut_upload_holds_every_server(plan, tmp_path):
    journal, other_model = tmp_path / "journal", f"other={plan / 'toy'}"
    with (
        Server([plan, other_model], [HTTP_ENDPOINT], journal=journal) as server,
        Server([other_model], [HTTP_ENDPOINT], journal=journal) as other,
    ):
        assert post_signal(server, "gold", model="motor")[0] == "pass"
        for target in (server, other):
            verdict, reason = post_signal(target, "Gold", model="other")
            assert (verdict, "master of the plan motor" in reason) == ("retest", True)
        assert {attempt.purpose for attempt in read_attempts(journal)} == {"master"}
        assert post_signal(other, "A")[0] == "pass"
        with socket.create_connection(Endpoint.parse(server.endpoints[0])[1:], 30) as connection:
            connection.sendall(
                b"POST /parts?station=L1&serial=red&model=motor HTTP/1.0\r\nContent-Length: 99\r\n\r\nTDSm"
            )
            wait_until(lambda: read_operator_view(server.endpoints[0])[0] == "testing")
        wait_until(lambda: not read_state(server)["can_fail"])
        assert [post_signal(target, "B", model="other")[0] for target in (server, other)] == ["retest"] * 2
