"""Check a Windows bundle as a user runs it. `.ci/wine` starts this file in the bundle's Python.

It modifies the user's site directory and registry, so it runs only in a disposable Wine prefix.
"""

import json
import os
import runpy
import shutil
import site
import subprocess
import sys
import time
import urllib.request
import winreg
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import psutil

sys.path.append(str(Path(__file__).parent))  # the bundle's ._pth file omits the script's directory

from check_install import COMMAND_TIMEOUT_S, IMS_DIRECTORY, CommandLine, check_base_install, check_ims_commissioning

BUNDLE_DIRECTORY = Path(sys.executable).parents[1]
LAUNCHER = BUNDLE_DIRECTORY / "mskacnn.cmd"
DATA_DIRECTORY = Path(r"C:\rig data")
OTHER_PYTHON_DIRECTORY = Path(r"C:\other python")
SERVE_OPTIONS = ["--model", "line 3", "--journal", "journal", "--bind", "http://127.0.0.1:0"]


@contextmanager
def simulate_other_python() -> Iterator[None]:
    """Point every configuration source of Python at modules that terminate the importing process."""
    user_site_directory = Path(site.getusersitepackages())
    for directory in (OTHER_PYTHON_DIRECTORY, user_site_directory):
        directory.mkdir(parents=True)
        for name in ("sitecustomize", "usercustomize", "numpy"):
            (directory / f"{name}.py").write_text("import os; os._exit(99)\n")
    assert os.environ["PYTHONHOME"] == os.environ["PYTHONPATH"] == str(OTHER_PYTHON_DIRECTORY)
    key = rf"Software\Python\PythonCore\{sys.winver}\PythonPath\Other"
    winreg.SetValue(winreg.HKEY_CURRENT_USER, key, winreg.REG_SZ, str(OTHER_PYTHON_DIRECTORY))
    yield
    shutil.rmtree(user_site_directory)  # .ci/wine enables the site module for the tests


def snapshot_bundle() -> dict[Path, int]:
    return {
        Path(entry.path): entry.stat().st_mtime_ns
        for directory, _, _ in os.walk(BUNDLE_DIRECTORY)
        for entry in os.scandir(directory)
    }


@contextmanager
def start_process(command: str | Sequence[str | Path], **options: Any) -> Iterator[subprocess.Popen[str]]:
    """Kill the process and its descendants on exit."""
    with subprocess.Popen(command, text=True, **options) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                for descendant in psutil.Process(process.pid).children(recursive=True):
                    with suppress(psutil.NoSuchProcess):
                        descendant.kill()
                process.kill()


def check_interpreter() -> None:
    """Without -I, sys.path is inside the bundle; and every extension module of the standard library loads."""
    modules = ", ".join(path.stem for path in (BUNDLE_DIRECTORY / "python" / "DLLs").glob("*.pyd"))
    code = f"import json, sys, {modules}; print(json.dumps(sys.path))"
    search_path = json.loads(subprocess.check_output([sys.executable, "-c", code], timeout=COMMAND_TIMEOUT_S))
    assert all(Path(entry).is_relative_to(BUNDLE_DIRECTORY) for entry in search_path), search_path


def check_launchers() -> None:
    CommandLine(LAUNCHER, DATA_DIRECTORY).run("--no-such-option", expected_status=2)
    result = CommandLine(BUNDLE_DIRECTORY / "freeze-model.cmd", DATA_DIRECTORY).run("--help")
    assert "freeze-model [OPTIONS]" in result.stdout, result


def check_worker_processes() -> None:
    """Also writes a report, which loads Matplotlib and Pillow."""
    command = (LAUNCHER, "score", IMS_DIRECTORY, "--model", "line 3", "--workers", "2", "-o", "report.html")
    worker_pids = set()
    deadline = time.monotonic() + COMMAND_TIMEOUT_S
    with start_process(command, cwd=DATA_DIRECTORY, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None and time.monotonic() < deadline:
            with suppress(psutil.NoSuchProcess):
                for interpreter in psutil.Process(process.pid).children():  # `process` is cmd.exe
                    worker_pids |= {worker.pid for worker in interpreter.children()}
            time.sleep(0.2)
    assert process.returncode == 0, process.returncode
    assert len(worker_pids) >= 2, worker_pids
    assert "b1_980.tdms" in (DATA_DIRECTORY / "report.html").read_text("utf-8")


def check_python_node() -> None:
    """The kit's unmodified file finds the bundle's interpreter."""
    node = runpy.run_path(str(BUNDLE_DIRECTORY / "labview_bridge" / "mskacnn_node.py"))
    error, window_count = node["self_test"]("6202-simulated")
    assert error == (False, 0, "") and window_count > 0, (error, window_count)


def read_server_url(process: subprocess.Popen[str]) -> str:
    assert process.stdout is not None
    lines = []
    for line in process.stdout:
        if "Ready on " in line:
            return line.split()[-1]
        lines.append(line)
    raise AssertionError(f"the process exited without a `Ready on` line: {''.join(lines)}")


def check_http_verdict(server_url: str, recording_name: str, expected_verdict: str) -> None:
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    body = (IMS_DIRECTORY / recording_name).read_bytes()
    with opener.open(f"{server_url}/parts?station=line-3&serial={recording_name}", body, timeout=60) as response:
        answer = json.load(response)
    assert answer["verdict"] == expected_verdict, answer


def check_server() -> None:
    command = [str(LAUNCHER), "serve", *SERVE_OPTIONS]
    with start_process(command, cwd=DATA_DIRECTORY, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as server:
        server_url = read_server_url(server)
        check_http_verdict(server_url, "b1_010.tdms", "pass")
        check_http_verdict(server_url, "b1_980.tdms", "fail")


def check_server_task() -> None:
    """Wine registers a task without its action and never runs it, so this function starts the action from the XML."""
    build_task_xml = runpy.run_path(str(BUNDLE_DIRECTORY / "python" / "server_task.py"))["build_task_xml"]
    task = ElementTree.fromstring(build_task_xml(BUNDLE_DIRECTORY, DATA_DIRECTORY, SERVE_OPTIONS))
    action = f"{task.findtext('.//{*}Command')} {task.findtext('.//{*}Arguments')}"
    working_directory = task.findtext(".//{*}WorkingDirectory")
    environment = {name: value for name, value in os.environ.items() if name != "MSKACNN_CACHE_DIR"}
    command = [str(BUNDLE_DIRECTORY / "install-server-task.cmd"), str(DATA_DIRECTORY), *SERVE_OPTIONS]
    with start_process(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as installer:
        assert installer.stdout is not None
        output = installer.stdout.readline() + installer.stdout.readline()
        assert "Registered" in output, output
        assert Path(os.environ["SYSTEMROOT"], "System32", "Tasks", "mskacnn").is_file()
        with start_process(action, cwd=working_directory, env=environment, creationflags=subprocess.DETACHED_PROCESS):
            check_http_verdict(read_server_url(installer), "b1_950.tdms", "fail")
            assert installer.wait(COMMAND_TIMEOUT_S) == 0
    # Only DATA_DIRECTORY has a filled cache, so a task that used another one would have compiled.
    assert "Compiling" not in (DATA_DIRECTORY / "server.log").read_text("utf-8")


def main() -> None:
    assert "WINEPREFIX" in os.environ, "WINEPREFIX is not set. Run .ci/wine."
    DATA_DIRECTORY.mkdir()
    os.environ["MSKACNN_CACHE_DIR"] = str(DATA_DIRECTORY / "cache")
    initial_snapshot = snapshot_bundle()

    command_line = CommandLine(LAUNCHER, DATA_DIRECTORY)
    with simulate_other_python():
        check_interpreter()
        check_launchers()
        check_base_install(command_line)
        check_ims_commissioning(command_line, DATA_DIRECTORY / "line 3")
        check_worker_processes()
        check_python_node()
        check_server()
        check_server_task()

    modified_paths = {path for path, _ in snapshot_bundle().items() ^ initial_snapshot.items()}
    assert not modified_paths, f"missing bytecode or another write to the bundle: {sorted(modified_paths)}"
    print(f"{BUNDLE_DIRECTORY}: commissions, scores and serves")


if __name__ == "__main__":
    main()
