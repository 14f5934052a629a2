"""The files of release 0.2.0 open and give the same results, and the current code loses none of their keys.

`tests/released/0.2.0/README.md` describes the files. The conversion of model.json has its own tests.
"""

import http.client
import json
import math
import shutil
import socket
import sqlite3
import struct
import subprocess
import sys
import zipfile
from contextlib import closing
from io import BytesIO
from urllib.parse import urlsplit

import pytest

import mskacnn
from mskacnn.frozen.metadata import parse_metadata
from support import REPOSITORY, run_cli

RELEASE_DIRECTORY = REPOSITORY / "tests" / "released" / "0.2.0"
EXPECTED = json.loads((RELEASE_DIRECTORY / "expected.json").read_text("utf-8"))
EXCHANGES = EXPECTED["exchanges"]
RECORDINGS = ("recordings/good.tdms", "recordings/outer-race.tdms")
RIG_OPTIONS = ("--bearing", 6205, "--rpm", 1800, "--sample-rate", 6400)
JSON_COLUMNS = ("point_verdicts", "limits", "channels", "gaps", "details")
TIMEOUT_S = 60
SET_MAX_RMS = 0.12  # in the stored plan
LEVEL_NAMES = {"peak", "loudest_rms", "tone_over_good_db", "band_over_good_db"}
LEVEL_NAMES |= {"velocity_low_um_s", "velocity_mid_um_s", "velocity_high_um_s"}
BASELINE_KEYS = ("", ".typical", ".limit")
CONVERTED_KEYS = ("format_version", "value_reference", "line_reference", "first_limits")

# The wording of a message may change, so only its presence is compared.
MESSAGE_KEYS = {"reason", "new_reason", "doubt", "hold", "source", "signal_fault", "error", "skipped_channels"}
# These differ between two runs of the same attempt.
PER_RUN_KEYS = {"part_id", "started_utc", "ended_utc", "confirmed_utc", "samples_file"}
# The tolerances of test_pinned_results.py, which allow for the CPU's instruction set.
RELATIVE_TOLERANCE = 1e-4
ABSOLUTE_TOLERANCE = 1e-5
DECIBEL_TOLERANCE = 0.02

# The reply cluster of protocol version 1. A string is a `struct` code or "string", and a list is an array.
REPLY_LAYOUT = {
    "version": "i",
    "request_id": "q",
    "error": {"status": "?", "code": "i", "source": "string"},
    "part_id": "string",
    "verdict": "i",
    "reason": "string",
    "channels": [
        {"name": "string", "verdict": "i", "reason": "string", "label": "string", "confidence": "d", "windows": "q"}
        | {"fault_windows": "q", "rms": "d", "duration_s": "d", "probabilities": ["d"]}
    ],
    "windows": [
        {"channel": "i", "start_sample": "q", "stop_sample": "q", "verdict": "i", "reason": "i", "rms": "d"}
        | {"probabilities": ["d"]}
    ],
    "models": [
        {"name": "string", "sha256": "string", "sample_rate_hz": "d", "window_samples": "i", "unit": "string"}
        | {"good_class": "string", "classes": ["string"]}
    ],
}


def find_differences(actual, expected, presence_only_keys, path="$", key="", abs_tol=ABSOLUTE_TOLERANCE):
    """Yield a message for each difference between two JSON values, including each missing key.

    `actual` may have additional keys, and additional items in `values`, which are matched by name.
    """
    if isinstance(actual, dict) and isinstance(expected, dict):
        if missing_keys := expected.keys() - actual.keys():
            yield f"{path}: the keys {sorted(missing_keys)} are missing"
        abs_tol = DECIBEL_TOLERANCE if expected.get("unit") == "dB" else ABSOLUTE_TOLERANCE
        for name in filter(actual.__contains__, expected):
            yield from find_differences(
                actual[name], expected[name], presence_only_keys, f"{path}.{name}", name, abs_tol
            )
    elif isinstance(actual, list) and isinstance(expected, list):
        if key == "values":
            expected_names = {value["name"] for value in expected}
            actual = [value for value in actual if value["name"] in expected_names]
        if len(actual) != len(expected):
            yield f"{path}: has {len(actual)} items, expected {len(expected)}"
        for index, items in enumerate(zip(actual, expected, strict=False)):
            yield from find_differences(*items, presence_only_keys, f"{path}[{index}]", key, abs_tol)
    else:
        if type(actual) is not type(expected):
            is_equal = False
        elif isinstance(expected, str) and key in presence_only_keys:
            is_equal = bool(actual) == bool(expected)
        elif isinstance(expected, float):
            is_equal = math.isclose(actual, expected, rel_tol=RELATIVE_TOLERANCE, abs_tol=abs_tol)
        else:
            is_equal = actual == expected
        if not is_equal:
            yield f"{path}: is {actual!r}, expected {expected!r}"


def assert_matches(actual, expected, presence_only_keys=MESSAGE_KEYS):
    differences = list(find_differences(actual, expected, presence_only_keys))
    assert not differences, "\n".join([f"{len(differences)} differences:", *differences[:40]])


def collect_key_paths(value, path="$"):
    """Return the path of every key in a JSON value. All items of an array share one path."""
    if isinstance(value, dict):
        return {
            found
            for key, item in value.items()
            for found in (f"{path}.{key}", *collect_key_paths(item, f"{path}.{key}"))
        }
    if isinstance(value, list):
        return {found for item in value for found in collect_key_paths(item, f"{path}[]")}
    return set()


def apply_set_rms_limit(expected):
    """Return `expected` as it is scored when the plan's `max` on `rms` at cw/DE replaces the learned one everywhere.

    The learned limits on the other levels rise with the RMS, up to that `max`.
    """
    if isinstance(expected, list):
        return list(map(apply_set_rms_limit, expected))
    if not isinstance(expected, dict):
        return expected
    expected = {key: apply_set_rms_limit(item) for key, item in expected.items()}
    values = {value["name"]: value for value in expected.get("values", ())}
    if "rms" in values and values["rms"].get("limit", values["rms"]).get("max") == SET_MAX_RMS:
        stored = read_json(RELEASE_DIRECTORY / "plan" / "cw-DE" / "model.json")
        stored_max_peak = stored["value_reference"]["groups"][0]["limits"]["peak"]["max"]
        speed_gain = values["peak"].get("limit", values["peak"])["max"] / stored_max_peak
        typical_rms = stored["reference"]["typical_rms"] * speed_gain
        gain = max(min(values["rms"]["value"], SET_MAX_RMS) / typical_rms, 1)
        for name in (name for name in LEVEL_NAMES & values.keys() if values[name].get("learned")):
            value, limit = values[name], values[name].get("limit", values[name])
            limit["max"] = limit["max"] + 20 * math.log10(gain) if name.endswith("_db") else limit["max"] * gain
            if "met" in value:
                value["met"] = value["value"] <= limit["max"]
    return expected


def list_format_3_key_paths(stored):
    """Return the key paths that format 3 has for the format 2 metadata `stored`, of a model with a bearing."""
    value_paths = {"parts", "false_reject_percent", "groups", "groups[].rpm", "groups[].limits", "groups[].spectrum"}
    (group,) = stored["value_reference"]["groups"]
    value_paths |= {f"groups[].spectrum.{key}" for key in group["spectrum"]}
    value_paths |= {f"groups[].limits.{name}{key}" for name in group["limits"] for key in BASELINE_KEYS}
    names = [f"{fault}_line_score" for fault in ("ball", "inner_race", "outer_race")]
    names += ["inner_race_tonal_score", "outer_race_tonal_score", "periodic_impact_score"]
    names += ["network_log_odds", "network_burst_log_odds"] if len(stored["classes"]) > 1 else []
    line_paths = {"span_s", "shows_speed", "levels_db", "limits"}
    line_paths |= {f"levels_db.{fault}" for fault in stored["line_reference"]["faults"]}
    line_paths |= {f"limits.{name}{key}" for name in names for key in BASELINE_KEYS}
    paths_by_parent = {"value_reference": value_paths, "line_reference": line_paths}
    unchanged = stored | dict.fromkeys(paths_by_parent)
    if first_limits := stored["first_limits"]:
        paths_by_parent |= {"first_limits.values": value_paths, "first_limits.lines": line_paths}
        unchanged["first_limits"] = first_limits | {"values": None, "lines": None}
    return collect_key_paths(unchanged) | {
        f"$.{parent}.{path}" for parent, paths in paths_by_parent.items() for path in paths
    }


def read_json(path):
    return json.loads(path.read_text("utf-8"))


def run_json(*arguments, **options):
    return json.loads(run_cli(*arguments, "--format", "json", **options).stdout)


def read_table(journal_directory, table_name):
    """Return the rows as dicts, with the JSON columns decoded, and without the columns that format 3 adds."""
    with closing(sqlite3.connect(journal_directory / "journal.sqlite")) as database:
        database.row_factory = sqlite3.Row
        rows = [dict(row) for row in database.execute(f"SELECT * FROM {table_name} ORDER BY number")]
    rows = [{name: row[name] for name in row.keys() - {"serial_key", "master_sha256", "outcome"}} for row in rows]
    return [row | {name: json.loads(row[name]) for name in JSON_COLUMNS if name in row} for row in rows]


def read_request(exchange):
    with zipfile.ZipFile(RELEASE_DIRECTORY / "requests.zip") as archive:
        return archive.read(exchange["request"])


def decode_member(stream, layout):
    if isinstance(layout, dict):
        return {name: decode_member(stream, member_layout) for name, member_layout in layout.items()}
    if isinstance(layout, list):
        return [decode_member(stream, layout[0]) for _ in range(decode_member(stream, "i"))]
    if layout == "string":
        return stream.read(decode_member(stream, "i")).decode()
    return struct.unpack(f">{layout}", stream.read(struct.calcsize(f">{layout}")))[0]


def decode_reply(message):
    stream = BytesIO(message)
    reply = decode_member(stream, REPLY_LAYOUT)
    if stream.tell() < len(message):
        reply["extras"] = json.loads(decode_member(stream, "string"))
    assert stream.tell() == len(message)
    return reply


def create_server(journal_directory):
    models = [f"bearing={RELEASE_DIRECTORY / 'model'}", f"motor={RELEASE_DIRECTORY / 'plan'}"]
    return mskacnn.Server(models, ["plain://127.0.0.1:0", "http://127.0.0.1:0"], journal=journal_directory)


def send_tcp_request(server, message):
    address = urlsplit(server.endpoints[0])
    with socket.create_connection((address.hostname, address.port), TIMEOUT_S) as connection:
        connection.sendall(struct.pack(">i", len(message)) + message)
        with connection.makefile("rb") as stream:
            return decode_reply(stream.read(decode_member(stream, "i")))


def send_http_request(server, target, body=None):
    """Return the status and the decoded JSON of a GET, or of a POST if there is a `body`."""
    with closing(http.client.HTTPConnection(urlsplit(server.endpoints[1]).netloc, timeout=TIMEOUT_S)) as connection:
        connection.request("GET" if body is None else "POST", target, body)
        response = connection.getresponse()
        return response.status, json.loads(response.read())


def replay_exchanges(server, exchanges):
    """Send each stored request with the `part_id` that `server` assigned. Return `exchanges` with the new replies."""
    part_ids, replayed = {}, []
    for exchange in exchanges:
        message = read_request(exchange)
        if "target" in exchange:
            status, reply = send_http_request(server, exchange["target"], message)
            replayed.append(exchange | {"status": status, "reply": reply})
            continue
        stored_id = exchange["reply"]["part_id"]
        reply = send_tcp_request(
            server, message.replace(stored_id.encode(), part_ids.get(stored_id, stored_id).encode())
        )
        part_ids.setdefault(stored_id, reply["part_id"])
        replayed.append(exchange | {"reply": reply})
    return replayed


def find_exchange(serial):
    """Return the first exchange whose reply has a verdict for `serial`."""
    return next(one for one in EXCHANGES if one["reply"].get("extras", one["reply"]).get("serial") == serial)


def assert_same_metadata(frozen, stored):
    """Assert that the new model.json `frozen` is the `stored` one, with its limits converted to format 3."""
    loaded = json.loads(parse_metadata(json.dumps(stored), RELEASE_DIRECTORY).to_json())
    expected = stored | {key: loaded[key] for key in CONVERTED_KEYS}
    # The hashes of the files in a model directory depend on the versions of the libraries that wrote them.
    assert frozen | {"files": sorted(frozen["files"])} == expected | {"files": sorted(expected["files"])}


@pytest.fixture
def journal_directory(tmp_path):
    """A copy of the journal that 0.2.0 wrote."""
    return shutil.copytree(RELEASE_DIRECTORY / "journal", tmp_path / "journal")


@pytest.fixture(scope="module")
def replay(tmp_path_factory):
    """The journal that the current server writes for the stored requests, and the exchanges with its replies."""
    directory = tmp_path_factory.mktemp("replay") / "journal"
    with create_server(directory) as server:
        exchanges = replay_exchanges(server, EXCHANGES)
    run_cli("confirm", directory, "good", "GOOD", "GAP", "--by", "Ben", "--note", "Inspected")
    return directory, exchanges


@pytest.fixture(scope="module")
def parts_directory(tmp_path_factory):
    """The simulated parts from which the stored models were made."""
    directory = tmp_path_factory.mktemp("simulated") / "parts"
    options = ("--parts", 6, "--duration-s", 2, "--scatter-db", 1, "--rig-seed", 3, "--seed", 1)
    run_cli("simulate", *RIG_OPTIONS, "--faults", "outer_race", *options, "-o", directory)
    return directory


@pytest.mark.parametrize(("model_name", "paths"), [("model", RECORDINGS), ("plan", ["recordings/motor.tdms"])])
def test_the_model_and_the_plan_give_the_same_rows(model_name, paths):
    rows = run_json("score", *paths, "--model", model_name, "--windows", cwd=RELEASE_DIRECTORY)
    assert_matches(rows, apply_set_rms_limit(EXPECTED["score"][model_name]), MESSAGE_KEYS | {"file"})


@pytest.mark.train
def test_the_trained_model_freezes_to_the_same_metadata_and_rows(tmp_path):
    run_cli("freeze-model", RELEASE_DIRECTORY / "trained.h5", "-o", tmp_path / "frozen")
    metadata = read_json(tmp_path / "frozen" / "model.json")
    assert_same_metadata(metadata, EXPECTED["frozen_model_json"])
    rows = run_json("score", *RECORDINGS, "--model", tmp_path / "frozen", "--windows", cwd=RELEASE_DIRECTORY)
    assert_matches(rows, EXPECTED["score"]["frozen"], MESSAGE_KEYS | {"file", "model_sha256"})


@pytest.mark.train
def test_the_model_directory_freezes_to_the_same_metadata(tmp_path):
    run_cli("freeze-model", RELEASE_DIRECTORY / "model", "-o", tmp_path / "model")
    actual, expected = (read_json(directory / "model" / "model.json") for directory in (tmp_path, RELEASE_DIRECTORY))
    assert_same_metadata(actual, expected)


def test_audit_rescores_the_journal_without_changing_it(journal_directory):
    assert_matches(run_json("audit", journal_directory, "--rescore", status=1), EXPECTED["audit_rescore"])
    stored = (RELEASE_DIRECTORY / "journal" / "journal.sqlite").read_bytes()
    assert (journal_directory / "journal.sqlite").read_bytes() == stored


def test_drift_uses_the_accepted_level(journal_directory):
    assert EXPECTED["drift"] != EXPECTED["drift_before_accept"]
    assert_matches(run_json("drift", journal_directory), EXPECTED["drift"])
    (journal_directory / "accepted-levels.json").unlink()
    assert_matches(run_json("drift", journal_directory), EXPECTED["drift_before_accept"])


def test_the_server_returns_the_same_serial_records_and_models(journal_directory):
    with create_server(journal_directory) as server:
        for serial, expected in EXPECTED["serial_records"].items():
            assert_matches(list(send_http_request(server, f"/parts?serial={serial}")), [200, expected])
        assert_matches(list(send_http_request(server, "/models")), [200, EXPECTED["models"]])


@pytest.mark.platform
def test_the_server_answers_retries_from_the_journal(journal_directory):
    stored_rows = read_table(journal_directory, "parts")
    retries = [find_exchange(serial) for serial in ("GOOD", "MOTOR-VOLTS", "GAP", "MOTOR-UPLOAD", "ARRAY")]
    with create_server(journal_directory) as server:
        assert_matches(replay_exchanges(server, retries), retries)
    assert read_table(journal_directory, "parts") == stored_rows


@pytest.mark.platform
def test_the_server_continues_the_journal_and_restores_the_master_check(journal_directory):
    """`HELD` got `retest` because the master check was due. The journal has that check, and knows its samples."""
    stored_rows = read_table(journal_directory, "parts")
    with create_server(journal_directory) as server:
        states = [send_http_request(server, f"/state?station={name}&model=motor")[1] for name in ("rig-1", "rig-2")]
        (exchange,) = replay_exchanges(server, [find_exchange("HELD")])
    assert [state["can_pass"] for state in states] == [True, False]
    assert (exchange["reply"]["extras"]["verdict"], exchange["reply"]["extras"]["attempt"]) == ("retest", 2)
    assert read_table(journal_directory, "parts")[:-1] == stored_rows


def test_the_requests_of_the_client_get_the_same_replies(replay):
    expected = apply_set_rms_limit(EXCHANGES)
    for window in expected[EXCHANGES.index(find_exchange("MOTOR-LOUD"))]["reply"]["windows"]:
        window.update(verdict=1, reason=1)  # no longer too loud: the set limit replaces the one on windows
    assert_matches(replay[1], expected, MESSAGE_KEYS | PER_RUN_KEYS)


@pytest.mark.parametrize("table_name", ["parts", "confirmations"])
def test_a_new_journal_has_the_same_columns_keys_and_values(replay, journal_directory, table_name):
    actual, expected = (read_table(directory, table_name) for directory in (replay[0], journal_directory))
    expected = apply_set_rms_limit(expected)
    for row in expected:
        for window in row["details"]["last_windows"] if row.get("details") and row["serial"] == "MOTOR-LOUD" else ():
            window[3:5] = 1, 1  # no longer too loud: the set limit replaces the one on windows
    assert_matches(actual, expected, MESSAGE_KEYS | PER_RUN_KEYS)


def test_a_new_journal_has_the_same_copies_of_the_models_and_the_plan(replay):
    def read_copies(directory):
        return {
            path.relative_to(directory): path.read_text("utf-8") if path.suffix == ".toml" else path.read_bytes()
            for path in directory.glob("models/*/*")
        }

    expected = {
        path: content.replace("format_version = 1", "format_version = 2") if path.suffix == ".toml" else content
        for path, content in read_copies(RELEASE_DIRECTORY / "journal").items()
    }
    assert read_copies(replay[0]) == expected != {}


def test_a_new_accepted_level_has_the_same_keys_and_values(journal_directory):
    path = journal_directory / "accepted-levels.json"
    expected = read_json(path)
    path.unlink()
    selection = ("--station", "rig-1", "--served-model", "bearing")
    run_cli("drift", journal_directory, "--accept", *selection)
    assert_matches(read_json(path), expected, {"since_utc", "accepted_utc"})


def test_a_new_plan_without_a_network_has_the_keys_of_format_3(parts_directory, tmp_path):
    run_cli(
        "commission",
        *RIG_OPTIONS,
        "--faults",
        "none",
        "--healthy",
        parts_directory,
        "--part-number",
        1,
        "-o",
        tmp_path / "plan",
    )
    (path,) = (tmp_path / "plan").glob("*/model.json")
    expected = read_json(RELEASE_DIRECTORY / "plan" / "cw-DE" / "model.json")
    assert collect_key_paths(read_json(path)) == list_format_3_key_paths(expected)


@pytest.mark.train
def test_a_new_commissioned_and_relearned_model_has_the_keys_of_format_3(parts_directory, tmp_path):
    options = ("--start-s", 0.1, "--stop-s", 1.9, "--sensitivity-mv-per-g", 100, "--epochs", 1, "--seed", 1)
    run_cli("commission", *RIG_OPTIONS, "--healthy", parts_directory, *options, "-o", "commissioned", cwd=tmp_path)
    run_cli("relearn", parts_directory / "manifest.csv", "--model", "commissioned", "-o", "relearned", cwd=tmp_path)
    run_cli("freeze-model", "relearned", "-o", "model", cwd=tmp_path)
    actual, expected = (read_json(directory / "model" / "model.json") for directory in (tmp_path, RELEASE_DIRECTORY))
    assert collect_key_paths(actual) == list_format_3_key_paths(expected)


@pytest.mark.train
def test_a_new_trained_model_has_the_keys_of_format_3(parts_directory, tmp_path):
    run_cli(
        "train",
        parts_directory / "manifest.csv",
        *RIG_OPTIONS,
        "--epochs",
        1,
        "--seed",
        1,
        "-o",
        "new.h5",
        cwd=tmp_path,
    )
    run_cli("freeze-model", "new.h5", "-o", "frozen", cwd=tmp_path)
    actual = read_json(tmp_path / "frozen" / "model.json")
    assert collect_key_paths(actual) == list_format_3_key_paths(EXPECTED["frozen_model_json"])


@pytest.mark.parametrize(
    ("name", "expected_output"),
    [
        ("convert_to_tdms", "Drive end (g): 1 s at 25600 Hz in g, 1500 rpm"),
        ("score_a_folder", "SN-0001.tdms, vibration: fail."),
        ("score_samples", "Simulated inner_race: fail."),
        ("stream_a_part", ": fail."),
    ],
)
def test_the_examples_run_unchanged(name, expected_output, tmp_path):
    command = [sys.executable, RELEASE_DIRECTORY / "examples" / f"{name}.py"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert process.returncode == 0, process.stderr
    assert expected_output in process.stdout
