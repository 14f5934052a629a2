"""The documents in `labview_bridge/` agree with the code."""

import csv
import json
import re
import shlex
import shutil
import subprocess
from urllib.parse import quote
from xml.etree import ElementTree

import numpy as np
import pytest

from bridge_support import HTTP_ENDPOINT, flatten_array, send_http_request, spawn_server
from counting_rule import apply_counting_rule
from mskacnn import Client, Verdict
from mskacnn.bridge.protocol import errors, limits
from mskacnn.bridge.protocol import messages as protocol
from mskacnn.bridge.protocol.answer import Answer, PartRecord, ServerInfo
from mskacnn.bridge.protocol.http_api import HTTP_STATUS_BY_CODE, UploadQuery, build_openapi_document
from mskacnn.bridge.protocol.messages import Channel, ChannelExtras, Command, Extras, MessageCodec, Request
from mskacnn.bridge.server import ANY_FREE_PORT, Server
from mskacnn.errors import JournalError
from mskacnn.frozen import CountingRule, Reason
from mskacnn.journal.station_state import StationState
from mskacnn.reports.rows import PointRow, ValueRow
from mskacnn.scoring import PlanMetadata
from support import REPOSITORY, run_cli, skip_outside_ci
from toy import RATE_HZ, make_faulty_signal, make_good_signal, write_part

KIT = REPOSITORY / "labview_bridge"
DEFAULT_URL = "http://127.0.0.1:5557"
PART_ID = "20261012-081916-0123456789ab"
DT = 1 / RATE_HZ
LIMIT_NAME_BY_DESCRIPTION = {
    "bytes in a message": "MAX_MESSAGE_BYTES",
    "bytes in a ZeroMQ frame": "MAX_FRAME_BYTES",
    "bytes of all messages at one socket endpoint": "MAX_BUFFERED_BYTES",
    "bytes of one ZeroMQ connection's unfinished messages and unread replies": "MAX_PEER_BYTES",
    "bytes by which the server may grow during one ZeroMQ message": "MAX_GROWTH_BYTES",
    "bytes by which a message must move in the idle time": "MIN_PROGRESS_BYTES",
    "seconds in which it must do so while others need the memory": "MEMORY_PRESSURE_TIMEOUT_S",
    "bytes of HTTP headers and of HTTP requests that are sent ahead": "MAX_HTTP_BUFFER_BYTES",
    "headers in an HTTP request": "MAX_HTTP_HEADERS",
    "bytes in an upload": "MAX_UPLOAD_BYTES",
    "seconds for an upload": "MAX_UPLOAD_S",
    "uploads at one time": "MAX_UPLOADS",
    "latest attempts in a serial's record": "MAX_RECORD_ATTEMPTS",
    "bytes in a request's string": "MAX_TEXT_BYTES",
    "bytes in a request's extras": "MAX_EXTRAS_BYTES",
    "channels in a part": "MAX_CHANNELS",
    "channels open in all": "MAX_OPEN_CHANNELS",
    "connections to one endpoint": "MAX_CONNECTIONS",
    "lowest rate, Hz": "MIN_RATE_HZ",
    "highest rate, Hz": "MAX_RATE_HZ",
    "seconds in a part": "MAX_PART_S",
    "gaps in a channel": "MAX_GAPS",
    "idle seconds, unless `serve --idle-s` sets others": "IDLE_TIMEOUT_S",
    "a stream's latest chunks that can be retried": "RETRY_CACHE_CHUNKS",
    "latest parts whose end can be retried": "RETRY_CACHE_PARTS",
    "seconds for which it can be": "RETRY_CACHE_TTL_S",
}


def read_sections(name):
    fields = re.split(r"^#+ (.*)\n", (KIT / name).read_text("utf-8"), flags=re.MULTILINE)
    return dict(zip(fields[1::2], fields[2::2], strict=True))


def parse_table(text):
    return [[cell.strip(" `") for cell in line.split("|")[1:-1]] for line in text.splitlines() if line[:1] == "|"][2:]


def find_guide_line(prefix):
    lines = (KIT / "http.md").read_text("utf-8").splitlines()
    (line,) = (line.strip() for line in lines if line.startswith(f"    {prefix}"))
    return line


def read_vector(title):
    return bytes.fromhex(
        "".join(line.split("#")[0] for line in read_sections("protocol-vectors.md")[title].split("```")[1].splitlines())
    )


@pytest.mark.parametrize(
    ("title", "members"),
    [
        ("Status", {"request_id": 1}),
        (
            "Start",
            {"request_id": 2, "command": Command.START, "station": "L1", "serial": "SN7", "rpm": 1797.0}
            | {"channels": (Channel("de", 4e-5, "g"),)},
        ),
        (
            "Samples as SGL",
            {"request_id": 3, "command": Command.SAMPLES, "part_id": PART_ID, "dt": 4e-5}
            | {"samples_sgl": np.array([[0.25, -0.5, 1]])},
        ),
        (
            "Samples as DBL",
            {"request_id": 4, "command": Command.SAMPLES, "part_id": PART_ID, "dt": 4e-5, "first_sample": 3}
            | {"samples_dbl": np.array([[0.25, -0.5]])},
        ),
        ("End", {"request_id": 5, "command": Command.END, "part_id": PART_ID, "sample_counts": (5,)}),
    ],
)
def test_request_vectors(title, members):
    codec = MessageCodec()
    assert codec.flatten_request(Request(**members)) == read_vector(title)
    assert codec.flatten_request(codec.unflatten_request(read_vector(title))) == read_vector(title)


def test_reply_vectors():
    failed = protocol.Reply(
        request_id=5,
        part_id=PART_ID,
        verdict=Verdict.FAIL,
        reason="Fault.",
        channels=(protocol.ChannelReport("de", Verdict.FAIL, "Fault.", "ball", 0.75, 9, 8, 0.5, 3.0, (0.75, 0.25)),),
        windows=(protocol.WindowReport(0, 66467, 75000, Verdict.FAIL, Reason.FAULT, 0.5, (0.75, 0.25)),),
        models=(protocol.ModelInfo("rig", "ab12", 12000.0, 4096, "g", "normal", ("ball", "normal")),),
    )
    closed = protocol.build_error_reply(errors.ClosedPartError("Not open."), 6)
    for title, reply in {"Reply with a verdict": failed, "Reply with an error": closed}.items():
        assert MessageCodec().flatten_reply(reply) == read_vector(title)
        assert MessageCodec().unflatten_reply(read_vector(title)) == reply


def test_the_spec_and_the_guide_list_every_member_in_order():
    spec, guide = read_sections("protocol.md"), read_sections("tcp.md")["1. Make two type definitions"]
    names = ("Request", "Channel", "Reply", "ErrorCluster", "ChannelReport", "WindowReport", "ModelInfo")
    clusters = {name: tuple(m for m in getattr(protocol, name).__struct_fields__ if m != "extras") for name in names}
    for name in names:
        assert tuple(row[0] for row in parse_table(spec[name])) == clusters[name]
    for name in ("Request", "Reply"):
        for index, (member, kind, *_) in enumerate(parse_table(spec[name])):
            assert re.search(rf"\b{index} {member} +({re.escape(kind)}|array of cluster|the standard error)", guide)


def test_the_spec_states_every_limit_code_and_reason():
    spec = read_sections("protocol.md")
    documented = {
        LIMIT_NAME_BY_DESCRIPTION[row[0]]: float(row[1].replace(",", "")) for row in parse_table(spec["Limits"])
    }
    assert documented == {name: value for name, value in vars(limits).items() if name.isupper()}
    codes = {kind.code for kind in errors.BridgeError.__subclasses__()} | {errors.GAP_WARNING_CODE, JournalError.code}
    assert codes <= {int(row[0]) for row in parse_table(spec["Codes"])}
    assert {int(row[0]): row[1].upper() for row in parse_table(spec["Commands"])} == {c.value: c.name for c in Command}
    reasons = parse_table(read_sections("frozen-graph.md")["Window reasons"])
    assert {int(row[0]): int(row[2]) for row in reasons} == {reason: reason.verdict for reason in Reason}


@pytest.mark.parametrize(
    ("title", "members"),
    [
        ("The query", UploadQuery.__struct_fields__),
        ("The answer", Answer.__struct_fields__),
        ("Point", PointRow.__annotations__),
        ("Value", ValueRow.__annotations__),
        ("A serial's record", PartRecord.__struct_fields__),
        ("A station's state", StationState.__struct_fields__),
        ("Extras", Extras.__struct_fields__),
    ],
)
def test_the_spec_lists_every_key_and_member_of_the_json(title, members):
    assert [row[0] for row in parse_table(read_sections("protocol.md")[title])] == list(members)


def test_openapi_schemas_keep_their_released_names():
    schemas = build_openapi_document()["components"]["schemas"]
    assert set(schemas) == {"Answer", "ErrorCluster", "Offer", "PartRecord", "PlanFacts", "PointRow", "ValueRow"} | {
        "StationState"
    }
    assert all(schema["title"] == name for name, schema in schemas.items())
    assert set(re.findall(r'"#/components/schemas/(\w+)"', json.dumps(build_openapi_document()))) == set(schemas)


def test_the_spec_states_every_status_and_what_is_nested():
    spec = read_sections("protocol.md")
    documented = {
        int(code): int(row[0]) for row in parse_table(spec["Statuses"]) for code in re.findall(r"\d{4}", row[1])
    }
    assert documented == HTTP_STATUS_BY_CODE
    for title, kind in (("HTTP", ServerInfo), ("HTTP", PlanMetadata), ("Extras", ChannelExtras)):
        assert set(kind.__struct_fields__) <= set(re.findall(r"`(\w+)`", spec[title]))


def test_every_serve_line_of_the_guides_names_the_code_page():
    pages = [*KIT.glob("*.md"), *(REPOSITORY / "docs").rglob("*.md"), REPOSITORY / "README.md"]
    lines = [line for page in pages for line in re.findall(r"(?m)^ *mskacnn serve .*", page.read_text("utf-8"))]
    assert lines and all("--encoding cp1252" in line for line in lines)


@pytest.fixture(scope="module")
def guide_url(toy_directory, tmp_path_factory):
    """The server of the HTTP guide's first line, on a free port."""
    substitutions = {"journal": tmp_path_factory.mktemp("journal")}
    options = find_guide_line("mskacnn serve").removeprefix("mskacnn serve --model MODEL_DIR").split()
    with spawn_server(toy_directory, *(substitutions.get(word, word) for word in options), "--bind", HTTP_ENDPOINT) as (
        _,
        endpoints,
    ):
        yield endpoints[2]


def test_the_http_guides_curl_line_gives_its_json(guide_url, tmp_path):
    if not (curl := shutil.which("curl")):
        skip_outside_ci("needs curl")
    write_part(tmp_path / "part.tdms", {"DE": make_faulty_signal(2)})
    _, *arguments = shlex.split(find_guide_line("curl").replace(DEFAULT_URL, guide_url))
    process = subprocess.run([curl, "--noproxy", "*", *arguments], cwd=tmp_path, capture_output=True, check=True)
    answer = json.loads(process.stdout)
    documented = json.loads(read_sections("http.md")["1. Start the server"].split("```")[1].removeprefix("json"))
    assert {name: answer[name] for name in documented} == documented | {"reason": answer["reason"]}


def test_the_http_guides_cluster_fits_every_answer_and_its_drawing(guide_url):
    rows = parse_table(read_sections("http.md")["2. Wire the VI"].replace("   |", "|"))
    diagram_texts = {text.text for text in ElementTree.parse(KIT / "http-diagram.svg").iterfind(".//{*}text")}
    status, refused = send_http_request(guide_url, "/parts", b"")
    assert (status, refused["verdict"], rows[0][0], rows[0][2].split("`")[0]) == (400, "error", "verdict", "error")
    assert all(
        type_name == "string" and isinstance(refused[name], str) and name in diagram_texts
        for name, type_name, _ in rows
    )
    assert any("not a LabVIEW screenshot" in text for text in diagram_texts)


def test_the_http_guides_array_url_works(guide_url):
    target = find_guide_line(DEFAULT_URL).removeprefix(DEFAULT_URL).replace("25600", f"{RATE_HZ:.0f}")
    points = send_http_request(
        guide_url, target, flatten_array([make_good_signal(2, 1), make_faulty_signal(2, 2)], ">f8")
    )[1]["points"]
    assert [(point["channel"], point["verdict"]) for point in points] == [("DE", "pass"), ("NDE", "fail")]


def test_the_http_guides_self_test(guide_url, tmp_path):
    body = write_part(tmp_path / "part.tdms", {"DE": make_good_signal(2, 3)}).read_bytes()
    special_serial = re.search(r"with the serial `(.*?)`", read_sections("http.md")["Self-test"])[1]
    bytewise_serial = "".join(f"%{byte:02X}" for byte in special_serial.encode("cp1252"))
    first, retried, other, escaped_bytewise = (
        send_http_request(guide_url, f"/parts?station=self-test&serial={serial}&purpose=master", body)[1]
        for serial in ("SN7", "SN7", quote(special_serial), bytewise_serial)
    )
    assert (first["verdict"], retried) == ("pass", first)
    assert (other["verdict"], other["serial"], escaped_bytewise) == ("retest", special_serial, other)


def test_counting_vectors():
    cases = list(csv.DictReader((KIT / "counting-vectors.csv").read_text().splitlines()))
    assert {case["verdict"] for case in cases} == set("1234")
    for case in cases:
        rule = CountingRule(max_run_windows=int(case["max_run_windows"]), max_fraction=float(case["max_share"]))
        try:
            verdict = apply_counting_rule(map(int, case["reasons"].split()), rule)
        except ValueError:
            verdict = Verdict.ERROR
        if verdict == Verdict.PASS and float(case["duration_s"]) < float(case["min_duration_s"]):
            verdict = Verdict.RETEST
        assert verdict == int(case["verdict"]), case["case"]


@pytest.mark.platform
def test_kit_is_copied_and_never_over_a_users_files(tmp_path):
    run_cli("kit", cwd=tmp_path)
    copy = tmp_path / "labview_bridge"
    for page in copy.glob("*.md"):
        assert all((copy / link).is_file() for link in re.findall(r"\]\(([^)#]+)", page.read_text("utf-8")))
    (copy / "tcp.md").write_text("my notes")
    assert "Name a new directory" in run_cli("kit", copy, status=1).stderr
    assert (copy / "tcp.md").read_text() == "my notes"


def test_self_tests_of_the_guides(node, cwru_model):
    _, *rows = csv.reader((cwru_model.directory / "test_outputs.csv").read_text().splitlines())
    assert node.self_test("cwru-drive-end") == ((False, 0, ""), len(rows))
    windows = np.fromfile(cwru_model.directory / "test_windows.bin", ">f4", offset=8).reshape(len(rows), -1)
    channels = [Client.channel(sample_rate_hz=cwru_model.sample_rate_hz)]
    with Server([cwru_model], ANY_FREE_PORT) as server, Client(server.endpoints[1]) as client:
        for window, (_, verdict, reason, _, *probabilities) in zip(windows, rows, strict=True):
            first = client.score("", channels, window, start_s=0, stop_s=np.inf).windows[0]
            assert (first.verdict, first.reason) == (int(verdict), int(reason))
            np.testing.assert_allclose(first.probabilities, np.array(probabilities, float), atol=1e-4)
