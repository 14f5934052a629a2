"""The HTTP routes. Every socket here is on loopback."""

import asyncio
import json
import shutil
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from http.client import HTTPException
from itertools import count

import numpy as np
import pytest
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st

import mskacnn
from bridge_support import (
    HTTP_ENDPOINT,
    ONE_CHANNEL,
    expect_error,
    flatten_array,
    post_part,
    read_yield,
    send_http_request,
    spawn_server,
    wait_until,
)
from mskacnn import Client, Server
from mskacnn.bridge.protocol import limits
from mskacnn.bridge.protocol.access import DEFAULT_ENDPOINTS, AccessPolicy, Endpoint, parse_network
from mskacnn.bridge.protocol.http_api import UploadQuery
from mskacnn.bridge.server import ANY_FREE_PORT
from mskacnn.bridge.server.http import HttpConnection
from mskacnn.errors import MskacnnError
from mskacnn.journal.audit import read_attempts, rescore_attempts
from support import ON_WINDOWS, run_cli, skip_outside_ci
from toy import RATE_HZ, build_toy_model, make_faulty_signal, make_good_signal, make_tachometer_pulses, write_part

ARRAY_QUERY = {"sample_rate_hz": RATE_HZ}
_NUMBERS = count()


@pytest.fixture(scope="module")
def url():
    with Server([build_toy_model()], [HTTP_ENDPOINT]) as server:
        yield server.endpoints[0]


@pytest.fixture
def journal_url(tmp_path, toy_directory, caplog):
    with Server([toy_directory], [HTTP_ENDPOINT], journal=tmp_path / "journal", idle_s=0.5) as server:
        yield server.endpoints[0]
    assert not [record for record in caplog.get_records("call") if record.exc_info]


@pytest.fixture(scope="module")
def good_file(tmp_path_factory):
    return write_part(tmp_path_factory.mktemp("files") / "good.tdms", {"DE": make_good_signal(2, 77)}).read_bytes()


def connect(url, **options):
    return socket.create_connection(Endpoint.parse(url)[1:], 30, **options)


def build_request_head(length, query="station=L1&serial=SN1"):
    return f"POST /parts?{query} HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: {length}\r\n\r\n".encode()


def test_curl_with_a_tdms_file_gets_the_verdict_of_score(toy_directory, tmp_path):
    if not (curl := shutil.which("curl")):
        skip_outside_ci("needs curl")
    write_part(
        tmp_path / "good.tdms",
        {
            "DE": make_good_signal(30),
            "NDE": make_good_signal(30, 1),
            "Tacho": (make_tachometer_pulses(30), {"unit": "V"}),
        },
    )
    write_part(tmp_path / "bad.tdms", {"DE": make_good_signal(2, 2), "NDE": make_faulty_signal(2)})
    cut = write_part(tmp_path / "cut.tdms", {"DE": make_good_signal(4, 3)})
    cut.write_bytes(cut.read_bytes()[:-999])
    rows = json.loads(run_cli("score", tmp_path, "--model", toy_directory, "--format", "json").stdout)
    assert {row["part_verdict"] for row in rows} == {"pass", "fail", "retest"}
    with spawn_server(toy_directory, "--bind", HTTP_ENDPOINT) as (_, endpoints):
        for row in rows:
            target = f"{endpoints[2]}/parts?station=L1&serial={row['serial']}"
            command = [curl, "-s", "--noproxy", "*", "--data-binary", f"@{row['file']}", target]
            answer = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
            assert (answer["verdict"], answer["skipped_channels"]) == (row["part_verdict"], row["skipped_channels"])
            assert any(point.items() <= row.items() for point in answer["points"])


@pytest.mark.platform
@pytest.mark.parametrize("dtype", [">f4", ">f8"])
def test_a_flattened_array_gets_the_verdict_of_its_samples(url, dtype):
    seed = int(dtype[-1])
    rows = np.array([make_good_signal(30, seed), make_faulty_signal(30, seed + 1), np.full(360_000, 1790)])
    query = {
        "station": dtype,
        "channel": ["DE", "NDE", "speed"],
        "unit": ["g", "g", "rpm"],
        "sample_rate_hz": "12000,0",
    }
    status, answer = post_part(url, flatten_array(rows, dtype), **query)
    assert (status, answer["verdict"], answer["fault"]) == (200, "fail", "outer_race")
    assert [(point["channel"], point["verdict"], point["duration_s"]) for point in answer["points"]] == [
        ("DE", "pass", 30),
        ("NDE", "fail", 30),
    ]
    assert (
        post_part(url, flatten_array(make_good_signal(2, 5), dtype), station=dtype, doubt="overflow", **ARRAY_QUERY)[1][
            "verdict"
        ]
        == "retest"
    )


@pytest.mark.parametrize(
    ("body", "query", "status", "expected_text"),
    [
        (b"", {}, 400, "neither a TDMS file nor"),
        (b"--form\r\nContent-Disposition: form-data", {}, 400, "no form"),
        (b"TDSm" + bytes(9), {}, 422, "The upload"),
        (flatten_array(make_good_signal(2))[:-4], ARRAY_QUERY, 400, "whole 2-D array"),
        (flatten_array(make_good_signal(2)), {}, 400, "sample_rate_hz"),
        (flatten_array(make_good_signal(2)), {"sample_rate_hz": "12,000"}, 400, "two ways"),
        (flatten_array(make_good_signal(2)), ARRAY_QUERY | {"rpm": "nan"}, 400, "not a number"),
        (flatten_array(make_good_signal(2)), ARRAY_QUERY | {"rpm": -1}, 400, "rpm"),
        (flatten_array(make_good_signal(2)), ARRAY_QUERY | {"channel": ["a", "b"]}, 400, "1 rows"),
        (flatten_array(make_good_signal(2)[:, None]), ARRAY_QUERY, 413, "a row for each channel"),
        (flatten_array(make_good_signal(2)), ARRAY_QUERY | {"serial": " "}, 400, "no `serial`"),
        (flatten_array(make_good_signal(2)), ARRAY_QUERY | {"serial": ["A", "B"]}, 400, "twice"),
        (flatten_array(make_good_signal(2)), ARRAY_QUERY | {"dout": "overflow"}, 400, "unknown key 'dout'"),
        (flatten_array(make_good_signal(2)), ARRAY_QUERY | {"purpose": "fun"}, 400, "purpose"),
        (flatten_array(make_good_signal(2)), ARRAY_QUERY | {"model": "other"}, 404, "one of: mskacnn"),
        (flatten_array(make_good_signal(2)), ARRAY_QUERY | {"start_s": 2, "stop_s": 1}, 400, "cannot start"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_is_an_answer_with_a_reason(url, body, query, status, expected_text):
    actual_status, answer = post_part(url, body, **query)
    assert (actual_status, answer["verdict"], answer["error"]["status"]) == (status, "error", True)
    assert expected_text in answer["reason"] and "mskacnn-upload" not in answer["reason"]


@pytest.mark.platform
def test_a_retry_counts_once_during_scoring_afterwards_and_after_a_restart(toy_directory, tmp_path, good_file):
    with Server([toy_directory], [HTTP_ENDPOINT], journal=tmp_path) as server, ThreadPoolExecutor(8) as executor:
        answers = list(executor.map(lambda _: post_part(server.endpoints[0], good_file), range(16)))
    with Server([toy_directory], [HTTP_ENDPOINT], journal=tmp_path) as server:
        answers.append(post_part(server.endpoints[0], good_file))
        assert answers == [answers[0]] * 17
        assert [attempt.verdict for attempt in read_attempts(tmp_path)] == ["pass"]
        assert post_part(server.endpoints[0], good_file, request_id="2")[1]["part_id"] != answers[0][1]["part_id"]
    assert [row["new_verdict"] for row in rescore_attempts(tmp_path, read_attempts(tmp_path))] == ["pass", "pass"]


def test_an_old_file_does_not_restore_a_pass_after_a_later_fail(journal_url, good_file):
    bodies = (good_file, flatten_array(make_faulty_signal(2)), good_file, good_file)
    answers = [post_part(journal_url, body, **ARRAY_QUERY)[1] for body in bodies]
    assert ([answer["verdict"] for answer in answers], answers[2]) == (["pass", "fail", "retest", "retest"], answers[3])


def test_the_last_parts_file_does_not_pass_the_next_part(journal_url, good_file):
    assert post_part(journal_url, good_file, serial="SN1")[1]["verdict"] == "pass"
    answer = post_part(journal_url, good_file, serial="SN2")[1]
    assert (answer["verdict"], "samples of part SN1 again" in answer["reason"]) == ("retest", True)


@pytest.mark.platform
@pytest.mark.parametrize("failure", ["hangs up", "half closes", "stalls", "lacks its last chunk"])
def test_a_truncated_upload_is_not_scored_even_if_the_received_bytes_would_pass(
    journal_url, tmp_path, good_file, caplog, failure
):
    with connect(journal_url) as connection:
        if failure == "lacks its last chunk":
            chunked = build_request_head(0).replace(b"Content-Length: 0", b"Transfer-Encoding: chunked")
            connection.sendall(chunked + b"%x\r\n%s\r\n" % (len(good_file), good_file))
        else:
            connection.sendall(build_request_head(len(good_file) + 1000) + good_file)
        wait_until(
            lambda: "testing" in send_http_request(journal_url, "/operator")[1].split("<main>")[1].split("</main>")[0]
        )
        if failure == "stalls":
            assert b"stalled for 0.5 s" in connection.recv(4096)
        elif failure == "half closes":
            connection.shutdown(socket.SHUT_WR)
            assert b'"pass"' not in connection.recv(4096)
    wait_until(lambda: "The upload" in caplog.text)
    assert read_attempts(tmp_path / "journal") == []
    assert post_part(journal_url, good_file)[1]["verdict"] == "pass"


def test_an_upload_over_a_limit_is_refused_before_the_body_is_read(url, good_file, monkeypatch):
    with connect(url) as connection:
        connection.sendall(build_request_head(2**30 + 1))
        assert b" 413 " in connection.recv(4096)
    monkeypatch.setattr(limits, "MAX_UPLOAD_BYTES", 50_000)
    assert post_part(url, iter([good_file]))[0] == 413  # in chunks, with no length
    monkeypatch.setattr(limits, "MAX_UPLOADS", 1)
    with connect(url) as connection:
        connection.sendall(build_request_head(10))
        wait_until(lambda: post_part(url, b"")[0] == 503)
    wait_until(lambda: post_part(url, b"")[0] == 400)


@pytest.mark.platform
def test_idle_connections_are_evicted(monkeypatch):
    monkeypatch.setattr(limits, "MAX_CONNECTIONS", 2)
    with Server([build_toy_model()], [HTTP_ENDPOINT]) as server, ExitStack() as stack:
        idle_connections = []
        for _ in range(2):
            idle_connections.append(stack.enter_context(connect(server.endpoints[0])))
            assert send_http_request(server.endpoints[0], "/models")[0] == 200
        assert send_http_request(server.endpoints[0], "/models")[0] == 200
        assert idle_connections[0].recv(1) == b""


@given(data=st.data())
def test_a_damaged_file_gets_an_answer_and_passes_only_if_score_passes_it(url, good_file, tmp_path_factory, data):
    offset = data.draw(st.integers(0, 700) | st.integers(0, len(good_file)))
    body = good_file[:offset] + data.draw(st.binary(max_size=8)) + good_file[offset + data.draw(st.integers(0, 8)) :]
    (path := tmp_path_factory.getbasetemp() / "mutant.tdms").write_bytes(body)
    expected = "error"
    with suppress(MskacnnError):
        expected = mskacnn.score_part(path, build_toy_model()).verdict.word
    status, answer = post_part(url, body, purpose="replay")  # so that the samples may repeat
    assert status != 500 and answer["verdict"] in (expected, "error"), answer["reason"]


@given(noise=st.binary(max_size=300), query=st.text(max_size=30), key=st.sampled_from(UploadQuery.__struct_fields__))
def test_arbitrary_bytes_never_pass_and_never_stop_the_server(url, noise, query, key):
    for message in (noise, build_request_head(len(noise) + 5)[:-2] + noise):
        with connect(url) as connection:
            connection.sendall(message)
    status, answer = post_part(url, noise, **{key: query})
    assert status != 500 and answer["verdict"] == "error"
    for target in ("/?words=", "/?hours=", "/?station=", "/part?id=", "/part/plots?id=", "/parts?serial="):
        assert send_http_request(url, target + "".join(f"%{byte:02x}" for byte in noise))[0] != 500


@pytest.mark.platform
def test_kills_lose_no_verdict_and_a_retry_gets_one_verdict_for_each_part(toy_directory, tmp_path):
    received, unanswered = {}, {}

    def post_until_killed(url, station):
        with suppress(OSError, HTTPException):
            while True:
                number = unanswered.setdefault(station, next(_NUMBERS))
                body = flatten_array((make_faulty_signal if number % 2 else make_good_signal)(2, number))
                received[f"SN{number}"] = post_part(url, body, station=station, serial=f"SN{number}", **ARRAY_QUERY)[1][
                    "verdict"
                ]
                del unanswered[station]

    for _ in range(4):
        with spawn_server(toy_directory, "--bind", HTTP_ENDPOINT, "--journal", tmp_path) as (_, endpoints):
            stations = [threading.Thread(target=post_until_killed, args=(endpoints[2], name)) for name in "ABCD"]
            min_count = len(received) + 12
            for station in stations:
                station.start()
            wait_until(lambda: len(received) > min_count)  # noqa: B023
        for station in stations:
            station.join()
    scored = [(attempt.serial, attempt.verdict) for attempt in read_attempts(tmp_path) if attempt.verdict != "error"]
    assert len(scored) == len(dict(scored))
    assert received.items() <= dict(scored).items()
    assert all(verdict == ("fail" if int(serial[2:]) % 2 else "pass") for serial, verdict in received.items())


def test_an_mes_gets_a_serials_record(journal_url, tmp_path):
    def post_samples(samples, serial="Ä*1", **query):
        return post_part(journal_url, flatten_array(samples), serial=serial, **ARRAY_QUERY, **query)[1]

    def get_record():
        return send_http_request(journal_url, "/parts?serial=%C3%84*1")

    post_samples(make_good_signal(2, 1), serial="Ä01")
    assert (get_record()[0], get_record()[1]["verdict"]) == (404, "error")
    answers = [post_samples(make_good_signal(2, 2), purpose="master")]
    assert (get_record()[0], get_record()[1]["verdict"]) == (200, "error")
    answers += [post_samples(make_faulty_signal(2), channel="DE"), post_samples(make_good_signal(2, 3), channel="NDE")]
    answers.append(post_samples(make_good_signal(2, 4), channel="DE", purpose="replay"))
    part_record = get_record()[1]
    assert (part_record["verdict"], part_record["fault"], part_record["attempts"]) == ("fail", "outer_race", answers)
    for seed, verdict in ((5, "retest"), (6, "pass")):
        assert post_samples(make_good_signal(2, seed), channel="DE")["verdict"] == get_record()[1]["verdict"] == verdict
    totals = read_yield(tmp_path / "journal")
    assert (totals.parts, totals.passed_first, totals.not_counted) == (2, 1, {"master": 1, "replay": 1})


def get_record_summary(url, serial="SN1"):
    record = send_http_request(url, f"/parts?serial={serial}")[1]
    return record["verdict"], record["fault"], len(record["attempts"])


def test_a_part_that_was_confirmed_bad_has_no_pass_until_it_is_confirmed_good(journal_url):
    def confirm_part(truth):
        send_http_request(journal_url, "/confirmations", json.dumps({"serial": "SN1", "truth": truth, "by": "Anna"}))
        return get_record_summary(journal_url)[:2]

    post_part(journal_url, flatten_array(make_good_signal(2, 1)), **ARRAY_QUERY)
    assert [confirm_part(truth) for truth in ("ball", "good", "bad")] == [
        ("fail", "ball"),
        ("pass", ""),
        ("fail", "unknown"),
    ]
    post_part(journal_url, flatten_array(make_good_signal(2, 2)), **ARRAY_QUERY)
    assert (get_record_summary(journal_url)[0], confirm_part("good")[0]) == ("retest", "pass")
    post_part(journal_url, flatten_array(make_good_signal(2, 2)), purpose="replay", **ARRAY_QUERY)
    assert confirm_part("bad")[0] == "fail"


@pytest.mark.parametrize("refusal_kind", ["unreadable", "wrong key", "wrong model", "cut", "start"])
def test_a_refused_attempt_supersedes_an_earlier_pass_until_the_next_one(
    toy_directory, tmp_path, good_file, refusal_kind
):
    with Server([toy_directory], [HTTP_ENDPOINT, ANY_FREE_PORT[1]], journal=tmp_path) as server:
        url, plain = server.endpoints
        post_part(url, good_file)
        post_part(url, b"", purpose="replay")
        assert get_record_summary(url) == ("pass", "", 1)
        for _ in range(2):
            if refusal_kind == "cut":
                with connect(url) as connection:
                    connection.sendall(build_request_head(10))
                wait_until(lambda: get_record_summary(url)[0] == "error")
            elif refusal_kind == "start":
                with Client(plain) as client, expect_error(5012):
                    client.start("SN1", [Client.channel(sample_rate_hz=RATE_HZ, unit="Pa")])
            else:
                post_part(
                    url, b"TDSm", **{"wrong key": {"dout": 1}, "wrong model": {"model": "other"}}.get(refusal_kind, {})
                )
        assert get_record_summary(url) == ("error", "", 2)
        assert "refused" in rescore_attempts(tmp_path, read_attempts(tmp_path))[1]["new_reason"]
        assert send_http_request(url, "/part?serial=SN1")[0] == 200
        post_part(url, flatten_array(make_good_signal(2, 3)), channel="DE", **ARRAY_QUERY)
        assert get_record_summary(url) == ("pass", "", 3)
    assert read_yield(tmp_path)[1:4] == (1, 1, 1)


def test_an_upload_that_fails_after_its_retry_does_not_supersede_it(toy_directory, tmp_path, good_file, caplog):
    with Server([toy_directory], [HTTP_ENDPOINT], journal=tmp_path) as server:
        with connect(url := server.endpoints[0]) as connection:
            connection.sendall(build_request_head(len(good_file)))
            wait_until(lambda: "Wait for the verdict" in send_http_request(url, "/operator")[1])
            post_part(url, good_file)
        wait_until(lambda: "was cut" in caplog.text)
        assert get_record_summary(url) == ("pass", "", 1)


@pytest.mark.parametrize("serial", ["Ä1".encode(), b"SN 1", b"SN1\r\n"])
def test_an_unescaped_serial_is_accepted(journal_url, tmp_path, serial):
    body = flatten_array(make_faulty_signal(2))
    with connect(journal_url) as connection:
        query = f"station=L1&sample_rate_hz={RATE_HZ}&serial=?"
        connection.sendall(build_request_head(len(body), query).replace(b"=?", b"=" + serial) + body)
        assert b" 200 " in connection.recv(4096)
    assert read_attempts(tmp_path / "journal")[0].serial in ("Ä1", "SN 1", "SN1")
    assert "Reject the part" in send_http_request(journal_url, "/operator")[1]


def test_a_scanners_line_break_is_stripped_from_a_serial_over_a_socket():
    with (
        Server([build_toy_model()], [HTTP_ENDPOINT, ANY_FREE_PORT[1]]) as server,
        Client(server.endpoints[1]) as client,
    ):
        client.score("SN1", ONE_CHANNEL, make_good_signal(2))
        client.score("SN1\r\n", ONE_CHANNEL, make_faulty_signal(2))
        assert get_record_summary(server.endpoints[0]) == ("fail", "outer_race", 2)


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "http://example.test"},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1"},
        {"Host": "example.test"},
        {"Host": "127.0.0.1.example.test", "Origin": "http://127.0.0.1.example.test"},
        {"Host": "192.0.2.1"},
        {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "script"},
        {"Sec-Fetch-Site": "same-site", "Sec-Fetch-Dest": "iframe"},
    ],
    ids=str,
)
def test_other_sites_can_neither_post_nor_read(url, good_file, headers):
    """Only the headers name other hosts. Every request goes to our own server."""
    status, answer = post_part(url, good_file, headers, serial="foreign")
    assert (status, answer["verdict"]) == (403, "error")
    assert {
        send_http_request(url, target, None, headers)[0] for target in ("/", "/parts?serial=SN1", "/models", "/none")
    } == {403}
    assert send_http_request(url, "/parts?serial=foreign")[0] == 404


def test_same_origin_requests_and_cross_site_links_are_allowed(url):
    local = url.replace("127.0.0.1", "localhost")
    link = {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}
    for headers in ({"Origin": url}, {"Host": local.removeprefix("http://"), "Origin": local}, link):
        assert send_http_request(url, "/", None, headers)[0] == 200


def test_http_is_on_by_default_on_loopback_and_other_addresses_need_the_allow_list(tmp_path):
    assert "http://127.0.0.1:5557" in DEFAULT_ENDPOINTS
    with expect_error(5001, "--allow"):
        AccessPolicy(keys=tmp_path).check_endpoint(
            Endpoint.parse("http://0.0.0.0:1")
        )  # the check alone, which opens no socket
    with Server(
        [build_toy_model()], [HTTP_ENDPOINT], access=AccessPolicy(allowed=(parse_network("127.0.0.2"),))
    ) as server:
        assert send_http_request(server.endpoints[0], "/")[0] == 403
        with connect(server.endpoints[0], source_address=("127.0.0.2", 0)) as station:
            station.sendall(b"GET /models HTTP/1.0\r\n\r\n")
            assert b" 200 " in station.recv(4096)
        with expect_error(5108, "--bind"):
            Server([build_toy_model()], server.endpoints)


@pytest.mark.skipif(ON_WINDOWS, reason="the validators do not load under Wine")
def test_the_openapi_document_is_valid_and_matches_the_replies(journal_url, good_file):
    from openapi_schema_validator import OAS31Validator  # here, because they do not load under Wine
    from openapi_spec_validator import validate

    description = send_http_request(journal_url, "/openapi.json")[1]
    validate(description)
    replies = [
        ("/parts", "post", post_part(journal_url, good_file)),
        ("/parts", "post", post_part(journal_url, b"")),
        ("/parts", "get", send_http_request(journal_url, "/parts?serial=SN1")),
        ("/parts", "get", send_http_request(journal_url, "/parts?serial=none")),
        ("/models", "get", send_http_request(journal_url, "/models")),
    ]
    for path, method, (status, body) in replies:
        responses = description["paths"][path][method]["responses"]
        schema = responses.get(str(status), responses["default"])["content"]["application/json"]["schema"]
        OAS31Validator(schema | {"components": description["components"]}).validate(body)
        assert "null" not in json.dumps(body)


@pytest.mark.platform
def test_a_code_page_is_accepted_on_every_route_and_suggested_where_it_is_missing(tmp_path, toy_directory):
    samples, unit = make_good_signal(2) * 9.80665, "m/s²"
    channels = [Client.channel(sample_rate_hz=RATE_HZ, unit=unit)]
    with Server([toy_directory], ANY_FREE_PORT) as server, Client(server.endpoints[1], encoding="cp1252") as client:
        assert client.score("SN1", ONE_CHANNEL, make_good_signal(2)).verdict_word == "pass"
        with expect_error(5012, "--encoding cp1252"):
            client.score("SN2", channels, samples)
    with Server([toy_directory], [ANY_FREE_PORT[1], HTTP_ENDPOINT], encoding="cp1252") as server:
        with Client(server.endpoints[0], encoding="cp1252") as client:
            assert client.score("SN1", channels, samples).verdict_word == "pass"
        query = {"serial": "Ä1".encode("cp1252"), "unit": unit.encode("cp1252")}
        samples = make_good_signal(2, 1) * 9.80665
        answer = post_part(server.endpoints[1], flatten_array(samples), **ARRAY_QUERY | query)[1]
        assert (answer["verdict"], answer["serial"]) == ("pass", "Ä1")
        path = write_part(tmp_path / "Ä2.tdms", {"DE": samples}, unit=unit)
        for endpoint in server.endpoints:
            assert (
                json.loads(run_cli("replay", path, "--connect", endpoint, "--format", "json").stdout)[0]["verdict"]
                == "pass"
            )
        assert len(send_http_request(server.endpoints[1], "/parts?serial=%C3%842")[1]["attempts"]) == 2


def test_aiohttp_has_the_undocumented_api_that_the_adapter_uses():
    """A renamed callback would silently disable a limit, because `HttpConnection` would no longer override it."""
    for name in ("connection_made", "connection_lost", "data_received", "pause_writing", "resume_writing"):
        assert getattr(web.RequestHandler, name) is not getattr(asyncio.Protocol, name)

    async def check_connection(request):
        with HttpConnection.track_request(request):
            connection = request.protocol
            assert runner.server.connections == [connection]
            assert (type(connection), connection.keepalive_timeout) == (HttpConnection, 7)
            assert connection.transport is request.transport
        connection.abort()
        assert connection.transport is None
        handled.append(connection)
        return web.Response()

    async def send_request():
        await runner.setup()
        loop = asyncio.get_running_loop()
        async with await loop.create_server(lambda: HttpConnection.from_runner(runner, 7), "127.0.0.1", 0) as server:
            reader, writer = await asyncio.open_connection(*server.sockets[0].getsockname())
            writer.write(b"GET / HTTP/1.0\r\n\r\n")
            with suppress(ConnectionError), closing(writer):
                await reader.read()
        await runner.cleanup()

    application, handled = web.Application(), []
    application.router.add_get("/", check_connection)
    runner = web.AppRunner(application)
    asyncio.run(asyncio.wait_for(send_request(), 30))
    assert len(handled) == 1
