import importlib.util
import os
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).resolve().parents[1]
ON_WINDOWS = sys.platform == "win32"
# Options of Popen, so that a Ctrl-C reaches the process and its children, and not the tests.
NEW_CONSOLE_OPTIONS = {"creationflags": subprocess.CREATE_NO_WINDOW} if ON_WINDOWS else {"start_new_session": True}
GRACEFUL_STOP_METHODS = ["Ctrl-C"] if ON_WINDOWS else ["Ctrl-C", "SIGTERM"]
KILLED_STATUS = signal.SIGTERM if ON_WINDOWS else -signal.SIGKILL  # after psutil's kill


# Windows sends the event only to the sender's own console, so a process joins the other one to send it.
_SEND_CTRL_C_SCRIPT = """
import ctypes, sys

kernel = ctypes.windll.kernel32
kernel.FreeConsole()
assert kernel.AttachConsole(int(sys.argv[1])), ctypes.WinError()
kernel.SetConsoleCtrlHandler(None, True)
assert kernel.GenerateConsoleCtrlEvent(0, 0), ctypes.WinError()
"""


def skip_outside_ci(reason):
    """Skip the test, or fail it in CI, which has everything installed, so that a skip cannot hide a failure."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def run_cli(*arguments, status=0, **options):
    """Run the real command line, and check its exit status and that it showed no traceback."""
    command = [sys.executable, "-m", "mskacnn", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600, **options)
    assert "Traceback" not in result.stderr, result.stderr
    assert result.returncode == status, result.stdout + result.stderr
    return result


@contextmanager
def import_node(directory):
    """Copy the kit into `directory`, and import its Python Node file. Stop the module's child process afterwards."""
    from mskacnn.bridge.kit import NODE_FILE, copy_kit

    copy_kit(directory / "kit")
    spec = importlib.util.spec_from_file_location("mskacnn_node", directory / "kit" / NODE_FILE)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    try:
        yield module
    finally:
        if module._child:
            module._child.close()


def start_without_console(*arguments, **options):
    """Start the real command line with no standard streams, as Task Scheduler starts pythonw.exe."""
    if ON_WINDOWS:
        python = [Path(sys.executable).with_name("pythonw.exe")]
        options["creationflags"] = subprocess.DETACHED_PROCESS  # or the child inherits our streams under Wine
    else:
        python = ["sh", "-c", 'exec "$@" >&- 2>&-', "sh", sys.executable]
    return subprocess.Popen([*python, "-m", "mskacnn", *map(str, arguments)], **options)


def stop_process(process, method="Ctrl-C"):
    """Stop `process` by "kill" or one of GRACEFUL_STOP_METHODS, which need NEW_CONSOLE_OPTIONS and reach children."""
    if method == "kill":
        process.kill()
    elif ON_WINDOWS:
        result = subprocess.run(
            [sys.executable, "-I", "-c", _SEND_CTRL_C_SCRIPT, str(process.pid)], capture_output=True
        )
        assert result.returncode == 0, result.stderr
    else:
        os.killpg(process.pid, {"Ctrl-C": signal.SIGINT, "SIGTERM": signal.SIGTERM}[method])
