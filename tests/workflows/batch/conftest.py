import os
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest

import toy
from mskacnn.recordings import Recording, write_tdms
from support import NEW_CONSOLE_OPTIONS

# Runs in every process that a test starts: records each file that is scored, and crashes or stalls on some.
FAULT_INJECTION_HOOK = """
import os, sys, time
from pathlib import Path

def on_open(event, arguments):
    if event != "open" or not str(arguments[0]).endswith(".tdms"):
        return
    frame = sys._getframe()
    while frame and frame.f_code.co_name != "score_file":
        frame = frame.f_back
    if frame:
        name, hook_directory = Path(arguments[0]).stem, Path(__file__).parent
        (hook_directory / f"{name}.scored").touch()
        if name == "crashing":
            os._exit(9)
        while (hook_directory / f"{name}.stall").exists():
            time.sleep(0.01)

sys.addaudithook(on_open)
"""


class Workspace:
    """A directory of parts, with methods that run `score` on it in a subprocess."""

    def __init__(self, directory, model):
        self.directory, self.model = directory, model
        self.parts, self.hooks = directory / "parts", directory / "hooks"
        self.parts.mkdir()
        self.hooks.mkdir()
        (self.hooks / "sitecustomize.py").write_text(FAULT_INJECTION_HOOK)
        search_path = os.pathsep.join(filter(None, [str(self.hooks), os.environ.get("PYTHONPATH")]))
        self.environment = os.environ | {"PYTHONPATH": search_path}
        self.processes = []

    def add_part(self, name, samples=None, rate_hz=toy.RATE_HZ, channels=None, **metadata):
        channels = channels or {"vibration": toy.make_good_signal(2) if samples is None else samples}
        path, metadata = self.parts / f"{name}.tdms", {"unit": "g"} | metadata
        write_tdms(
            path,
            [Recording.from_samples(channels[channel], rate_hz, channel=channel, **metadata) for channel in channels],
        )
        return path

    def start_score(self, *arguments):
        command = [sys.executable, "-m", "mskacnn", "score", "parts", "--model", self.model, *map(str, arguments)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        self.processes.append(
            psutil.Popen(command, cwd=self.directory, env=self.environment, **NEW_CONSOLE_OPTIONS, **pipes)
        )
        return self.processes[-1]

    def wait_for_exit(self, process, status=0):
        stdout, stderr = process.communicate(timeout=120)
        assert "Traceback" not in stderr, stderr
        assert process.returncode == status, stdout + stderr
        return stdout

    def run_score(self, *arguments, status=0):
        return self.wait_for_exit(self.start_score(*arguments), status)

    def pop_scored_names(self):
        markers = list(self.hooks.glob("*.scored"))
        for marker in markers:
            marker.unlink()
        return {marker.stem for marker in markers}

    @staticmethod
    def wait_until(condition):
        deadline = time.monotonic() + 120
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.01)


@pytest.fixture
def workspace(tmp_path, toy_directory):
    workspace = Workspace(tmp_path, toy_directory)
    yield workspace
    for stall in workspace.hooks.glob("*.stall"):
        stall.unlink()
    for process in workspace.processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
        process.communicate()
