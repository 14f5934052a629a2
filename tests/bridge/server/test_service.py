"""The server as a process: its log file, its threads, and its life without a console."""

import logging
import os
import re
import socket
import sys
import threading
from contextlib import closing

import pytest

from bridge_support import ONE_CHANNEL, spawn_server, wait_until
from mskacnn import Client, Verdict
from mskacnn.bridge.protocol import limits
from mskacnn.bridge.protocol.access import Endpoint
from mskacnn.bridge.server import ANY_FREE_PORT, Server
from mskacnn.cli import serve
from mskacnn.logs import BackgroundHandler
from support import NEW_CONSOLE_OPTIONS, ON_WINDOWS, run_cli, start_without_console, stop_process
from toy import build_toy_model, make_faulty_signal, make_good_signal

pytestmark = pytest.mark.platform

EARLIER_LINE = "2026-10-12T06:00:00Z  Stopped."


def make_log_record(text):
    return logging.makeLogRecord({"msg": text})


def test_the_log_file_appends_the_console_lines(toy_directory, tmp_path):
    (log := tmp_path / "server.log").write_text(f"{EARLIER_LINE}\n")
    with (
        spawn_server(toy_directory, "--log", log, **NEW_CONSOLE_OPTIONS) as (process, endpoints),
        Client(endpoints[0]) as client,
    ):
        client.score("Prüfling\n軸受", ONE_CHANNEL, make_good_signal(2))
        stop_process(process)
        assert process.wait(30) == 0
        passed, stopped = process.stdout.read().splitlines()
    earlier, *_, model, ready, second_last, last = log.read_text("utf-8").splitlines()
    assert (earlier, second_last, last) == (EARLIER_LINE, passed, stopped)
    assert "Model toy" in model and "Ready on" in ready and r"Prüfling\n軸受" in passed


def test_a_server_without_a_console_serves_and_logs(toy_directory, tmp_path):
    log = tmp_path / "new" / "server.log"
    arguments = ["serve", "--model", toy_directory, "--bind", ANY_FREE_PORT[1], "--log", log]
    with start_without_console(*arguments) as process:
        try:
            wait_until(lambda: log.exists() and "Ready on" in log.read_text("utf-8"))
            with Client(re.findall(r"Ready on (\S+)", log.read_text("utf-8"))[0]) as client:
                assert client.score("SN1", ONE_CHANNEL, make_faulty_signal(2)).verdict == Verdict.FAIL
            wait_until(lambda: re.search("fail .* SN1", log.read_text("utf-8")))
        finally:
            process.kill()


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        ("--model missing", 1, "Error 5020: missing: does not exist"),
        ("--model missing --jornal journal", 2, "--jornal"),
        ("--model missing --keep all", 2, "--keep-days need --journal"),
    ],
)
def test_the_log_records_the_reason_for_a_failed_start(tmp_path, arguments, status, cause):
    assert start_without_console("serve", *arguments.split(), "--log", "server.log", cwd=tmp_path).wait(120) == status
    (line,) = (tmp_path / "server.log").read_text("utf-8").splitlines()
    assert cause in line


def test_the_log_records_a_broken_installation(tmp_path):
    (tmp_path / "zmq.py").write_text("raise ImportError('DLL load failed')")
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(tmp_path)}}
    assert start_without_console("serve", "--model", "missing", "--log", "server.log", **options).wait(120) == 1
    assert "DLL load failed" in (tmp_path / "server.log").read_text("utf-8")


@pytest.mark.parametrize(("name", "cause"), [("part.csv", "is not a log"), ("part.csv/a.log", "cannot be written")])
def test_an_unusable_log_path_stops_the_start(tmp_path, name, cause):
    (tmp_path / "part.csv").write_text("1,2")
    assert cause in run_cli("serve", "--model", "missing", "--log", tmp_path / name, status=1).stderr
    assert (tmp_path / "part.csv").read_text() == "1,2"


def test_the_log_is_bounded_and_loses_no_line_while_a_viewer_has_it_open(tmp_path, monkeypatch):
    monkeypatch.setattr(serve, "_MAX_LOG_BYTES", 1000)

    def read_logged_numbers():
        paths = sorted(tmp_path.iterdir(), reverse=True)
        return [int(line.split()[1]) for path in paths for line in path.read_text().splitlines()]

    with closing(serve.LogFile(tmp_path / "server.log")) as log:
        with (tmp_path / "server.log").open():
            for number in range(60):
                log.emit(make_log_record(number))
        assert read_logged_numbers() == list(range(60))
        for number in range(60, 300):
            log.emit(make_log_record(number))
    assert read_logged_numbers() == list(range(read_logged_numbers()[0], 300))
    assert 1000 < sum(path.stat().st_size for path in tmp_path.iterdir()) < 2020


def test_a_full_disk_is_reported_once_and_logging_continues(tmp_path, monkeypatch, caplog):
    def raise_disk_full(text):
        raise OSError(28, "No space left on device")

    with closing(serve.LogFile(tmp_path / "server.log")) as log:
        with monkeypatch.context() as patch:
            patch.setattr(log.stream, "write", raise_disk_full)
            log.emit(make_log_record("lost"))
            log.emit(make_log_record("lost"))
        log.emit(make_log_record("kept"))
    assert caplog.text.count("No space left") == 1
    assert (tmp_path / "server.log").read_text().split()[1:] == ["kept"]


def test_a_blocked_log_delays_no_verdict_and_counts_dropped_lines(monkeypatch, caplog):
    released, written = threading.Event(), []

    def write_record(make_log_record):
        released.wait()
        written.append(make_log_record.getMessage())

    monkeypatch.setattr("mskacnn.logs._MAX_QUEUED_RECORDS", 2)
    caplog.set_level(logging.INFO, "mskacnn.bridge.server")
    with closing(BackgroundHandler(write_record)) as handler:
        monkeypatch.setattr(logging.getLogger("mskacnn.bridge.server"), "handlers", [handler])
        with Server([build_toy_model()], ANY_FREE_PORT) as server, Client(server.endpoints[0]) as client:
            for seed in range(6):
                assert client.score(f"SN{seed}", ONE_CHANNEL, make_good_signal(2, seed)).verdict == Verdict.PASS
        released.set()
        wait_until(handler._records.empty)
        handler.handle(make_log_record("next"))
        wait_until(lambda: "next" in written)
    *logged, notice, _ = written
    assert notice.startswith(f"{6 - len(logged)} lines are missing")


def test_no_thread_outlives_an_aborted_connection(monkeypatch):
    def get_connection_threads():
        return {thread for thread in threading.enumerate() if thread.name.endswith("(_serve_connection)")} - earlier

    earlier = set(threading.enumerate())
    monkeypatch.setattr(limits, "MAX_CONNECTIONS", 1)
    with socket.socket() as idle_connection, Server([build_toy_model()], ANY_FREE_PORT[1:]) as server:
        endpoint = Endpoint.parse(server.endpoints[0])
        idle_connection.connect((endpoint.host, endpoint.port))
        wait_until(get_connection_threads)
        (evicted,) = get_connection_threads()
        with Client(server.endpoints[0]) as client:
            assert client.status()
            wait_until(lambda: not evicted.is_alive())


@pytest.mark.skipif(not ON_WINDOWS, reason="only Windows waits in whole milliseconds")
def test_the_switch_interval_does_not_round_to_zero(toy_directory, tmp_path):
    hook = "import atexit, sys; atexit.register(lambda: print(sys.getswitchinterval()))"
    (tmp_path / "sitecustomize.py").write_text(hook)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    with spawn_server(toy_directory, env=environment, **NEW_CONSOLE_OPTIONS) as (process, _):
        stop_process(process)
        assert int(1000 * float(process.stdout.read().split()[-1])) == 1


def test_serve_has_the_short_help_option_of_every_command():
    assert "--journal" in run_cli("serve", "-h").stdout
