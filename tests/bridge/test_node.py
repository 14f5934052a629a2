"""The Python Node's file, and the child process that it starts."""

import json
import os
import re
import subprocess
import sys
import threading
import time

import msgspec
import numpy as np
import psutil
import pytest

from mskacnn import Scorer
from mskacnn.bridge.protocol.answer import Answer
from mskacnn.errors import MskacnnError
from support import ON_WINDOWS, REPOSITORY, import_node, run_cli, skip_outside_ci
from toy import RATE_HZ, build_toy_model, make_faulty_signal, make_good_signal, write_toy_model

DT = 1 / RATE_HZ
NO_ERROR = (False, 0, "")
LINK_ERROR = (True, 5108)


@pytest.fixture
def isolated_node(tmp_path):
    """A module whose child process a test may stop."""
    with import_node(tmp_path) as module:
        yield module


def get_child_process(node):
    """On Windows, the Python of a virtual environment is a launcher whose own child does the work."""
    process = psutil.Process(node._child._process.pid)
    return process if sys.prefix == sys.base_prefix else [process, *process.children()][-1]


def wait_until_exited(processes):
    deadline_s = time.monotonic() + 30
    for process in processes:
        try:
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                assert time.monotonic() < deadline_s, f"{process} is still running"
                time.sleep(0.02)
        except psutil.NoSuchProcess:
            pass


def get_types(value):
    return tuple(map(get_types, value)) if isinstance(value, tuple) else type(value)


@pytest.mark.parametrize("signal", [make_good_signal, make_faulty_signal])
@pytest.mark.platform
def test_node_agrees_with_the_scorer_for_lists_arrays_and_chunks(node, toy_directory, signal):
    samples, model, scorer = signal(2), str(toy_directory), Scorer(build_toy_model())
    scorer.push(samples)
    result = scorer.finish()[1]
    expected = ((False, 0, ""), result.verdict, result.label, result.confidence, result.reason)
    assert node.score(model, samples, DT) == node.score(model, [samples.tolist()], DT, "g", 1790.0) == expected
    _, part_id = node.start_part(model, 1, DT)
    pushed = [node.push(part_id, first, samples[first : first + 7000].tolist(), DT) for first in range(0, 24000, 7000)]
    assert [verdict for *_, verdicts in pushed for verdict in verdicts] == [result.verdict] * 5
    assert node.end_part(part_id, 24000) == expected


def test_node_does_not_pass_a_part_with_a_lost_chunk(node, toy_directory):
    _, part_id = node.start_part(str(toy_directory), 1, DT)
    node.push(part_id, 0, make_good_signal(2), DT)
    assert node.end_part(part_id, 24001)[1] == 3
    assert node.end_part(part_id, 24000)[1] == 4


def test_node_does_not_pass_the_last_parts_samples_under_the_next_serial(node, toy_directory):
    serials = ("first", "first", "next", "", "")
    assert [node.score(str(toy_directory), make_good_signal(2, 41), DT, serial=serial)[1] for serial in serials] == [
        1,
        1,
        3,
        1,
        1,
    ]


def test_node_returns_the_same_plain_types_on_failure(node, toy_directory):
    model, samples = str(toy_directory), make_good_signal(2).tolist()
    part_id = node.start_part(model, 1, DT)[1]
    pairs = [
        (node.open_model(model), node.open_model("missing")),
        (node.score(model, samples, DT), node.score(model, ["text"], DT)),
        (node.score(model, [], DT), node.score(model, samples, "a wrong wire")),
        (node.score(model, [0.0] * 24000, DT), node.score(model, np.zeros((24000, 1)), DT)),
        (node.score_json(model, samples, DT), node.score_json(model, samples, DT, "", 0, 0, False, "", "", "", "?")),
        (node.start_part(model, 2, DT), node.start_part(model, 1, 0.0)),
        (node.push(part_id, 0, samples, DT), node.push(part_id, 0, samples, DT)),
        (node.end_part(part_id, 24000), node.end_part("", 1)),
        (node.score_window(model, samples[:4096]), node.score_window(model, samples)),
    ]
    for succeeded, failed in pairs:
        assert get_types(succeeded) == get_types(failed)
        assert (succeeded[0][0], failed[0][0]) == (False, True)


@pytest.mark.platform
def test_every_function_runs_in_labviews_python_and_the_child_exits_with_it(toy_directory, tmp_path):
    python = os.environ.get("MSKACNN_NODE_PYTHON", sys.executable if ON_WINDOWS else "")
    if not python:
        skip_outside_ci("no Python 3.9: name one in MSKACNN_NODE_PYTHON")
    run_cli("kit", kit := tmp_path / "the kit's copy ü")
    signals = tmp_path / "signals.json"
    signals.write_text(
        json.dumps({"good": make_good_signal(2).tolist(), "faulty": make_faulty_signal(2).tolist(), "dt": DT})
    )
    script = REPOSITORY / "tests" / "bridge" / "run_node_functions.py"
    command = [python, "-I", "-S", script, kit, toy_directory, signals]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as host:
        clusters = json.loads(host.stdout.readline())
        children = psutil.Process(host.pid).children(recursive=True)
        host.kill()
    assert children
    wait_until_exited(children)
    guide = (kit / "python-node.md").read_text("utf-8").partition("## Functions")[2].partition("\n## ")[0]
    assert {name: tuple(error) for name, (error, *_) in clusters.items()} == dict.fromkeys(
        re.findall(r"(?m)^\| `(\w+)`", guide), NO_ERROR
    )
    verdicts = {"score": 1, "score_json": 2, "push": 5, "end_part": 2, "end_part_json": 1, "score_window": 1}
    assert {name: clusters[name][1] for name in verdicts} == verdicts
    assert clusters["open_model"][1:5] == [RATE_HZ, 4096, "g", ["normal", "outer_race"]]
    assert json.loads(clusters["score_json"][2]).items() >= {"serial": "Prüfling 1", "fault": "outer_race"}.items()
    assert clusters["self_test"][1] == 6


@pytest.mark.platform
def test_a_part_gets_error_if_the_child_is_killed_and_the_next_part_is_scored(isolated_node, toy_directory):
    model = str(toy_directory)
    _, part_id = isolated_node.start_part(model, 1, DT)
    assert isolated_node.push(part_id, 0, make_good_signal(2), DT)[:2] == (NO_ERROR, 5)
    (child := get_child_process(isolated_node)).kill()
    wait_until_exited([child])
    error, verdict, *_ = isolated_node.end_part(part_id, 24_000)
    assert (error[0], verdict) == (True, 4)
    assert isolated_node.score(model, make_good_signal(2), DT)[:2] == (NO_ERROR, 1)


@pytest.mark.platform
@pytest.mark.parametrize("is_killed", [False, True], ids=["hang", "crash"])
@pytest.mark.parametrize("duration_s", [0.01, 20], ids=["while reading", "while writing"])
def test_a_hang_or_a_crash_during_a_call_gives_error(isolated_node, toy_directory, is_killed, duration_s):
    model = str(toy_directory)
    isolated_node.open_model(model)
    (child := get_child_process(isolated_node)).suspend()
    isolated_node.CALL_TIMEOUT_S = 300 if is_killed else 1
    if is_killed:
        threading.Timer(0.5, child.kill).start()
    error, verdict, answer = isolated_node.score_json(model, make_good_signal(duration_s), DT)
    assert (error[:2], verdict) == (LINK_ERROR, 4)
    assert ("exited with status" if is_killed else "did not answer within 1 s") in error[2]
    (cause := MskacnnError(error[2])).code = error[1]
    assert json.loads(answer) == json.loads(msgspec.json.encode(Answer.from_error(cause))) | {"software_version": ""}
    wait_until_exited([child])
    assert isolated_node.score(model, make_faulty_signal(2), DT)[:2] == (NO_ERROR, 2)


@pytest.mark.platform
def test_a_missing_interpreter_is_explained(isolated_node):
    isolated_node.PYTHON_PATH = "moved/python.exe"
    error, verdict, *_ = isolated_node.score("cwru-drive-end", [0.0], DT)
    assert (error[:2], verdict) == (LINK_ERROR, 4)
    assert "moved" in error[2] and "PYTHON_PATH" in error[2]


@pytest.mark.skipif(ON_WINDOWS, reason="the bundle's Python makes no virtual environment")
def test_an_interpreter_without_the_package_is_explained(isolated_node, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "empty"], check=True)
    isolated_node.PYTHON_PATH = "../empty/bin/python"
    error = isolated_node.open_model("cwru-drive-end")[0]
    assert error[:2] == LINK_ERROR and "No module named 'mskacnn'" in error[2]


@pytest.mark.parametrize(
    "convert",
    [
        lambda rows: rows.astype(np.float64),
        lambda rows: rows.astype(">f4"),
        np.asfortranarray,
        lambda rows: np.repeat(rows, 2, axis=1)[:, ::2],
        lambda rows: [rows[0], rows[1].tolist()],
        np.ndarray.tolist,
    ],
    ids=["float64", "big-endian", "column-major", "strided", "mixed rows", "lists"],
)
def test_every_layout_of_the_samples_gives_the_same_levels(node, toy_directory, convert):
    rows = np.stack([make_good_signal(2, 1), make_faulty_signal(2, 2)])
    expected, actual = (
        json.loads(node.score_json(str(toy_directory), samples, np.float64(DT))[2])["points"]
        for samples in (rows, convert(rows))
    )
    assert [point["verdict"] for point in actual] == ["pass", "fail"]
    assert [point["rms"] for point in actual] == pytest.approx([point["rms"] for point in expected], rel=1e-5)


def test_rows_of_different_lengths_are_refused(node, toy_directory):
    error, verdict, *_ = node.score(str(toy_directory), [make_good_signal(1), make_good_signal(3)], DT)
    assert verdict == 4 and "differ in length" in error[2]


def test_models_with_one_directory_name_stay_apart_and_change_only_when_opened_again(node, tmp_path):
    first = str(write_toy_model(tmp_path / "a" / "model"))
    second = str(write_toy_model(tmp_path / "b" / "model", rpm_range=(900.0, 1000.0)))

    def get_verdicts():
        return [node.score(model, make_good_signal(2), DT, "g", 1790.0)[1] for model in (first, second)]

    assert get_verdicts() == [1, 3]
    write_toy_model(tmp_path / "b" / "model")
    assert get_verdicts() == [1, 3]
    node.open_model(second)
    assert get_verdicts() == [1, 1]


@pytest.mark.parametrize(("channel_count", "open_count"), [(1, 64), (64, 16)])
def test_parts_that_are_never_ended_do_not_block_new_ones(node, toy_directory, channel_count, open_count):
    part_ids = [node.start_part(str(toy_directory), channel_count, DT)[1] for _ in range(open_count + 1)]
    assert [node.push(part_id, 0, make_good_signal(0.1), DT)[1] for part_id in part_ids] == [4] + [5] * open_count
