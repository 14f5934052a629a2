"""Operating system errors and Ctrl-C end every command with a message, and without a traceback."""

import errno
import logging
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

import toy
from mskacnn.cli import commands
from mskacnn.logs import SERVER_LOGGER
from support import NEW_CONSOLE_OPTIONS, ON_WINDOWS, run_cli, stop_process

MSKACNN = [sys.executable, "-m", "mskacnn"]
RIG_OPTIONS = "--bearing 6205 --rpm 1800 --sample-rate 12000"
# @ stands for the path that cannot be used.
COMMANDS = [
    "commission --faults none --sample-rate 12000 --healthy good.tdms -o @",
    "commission --faults none --sample-rate 12000 --healthy @ -o new",
    "score good.tdms --model @",
    "score good.tdms --model toy -o @.csv",
    "evaluate @ --model toy",
    "gauge @ --model toy",
    "serve --model toy --journal @",
    "serve --model toy --log @",
    "serve --model toy --keys @",
    "replay good.tdms --model toy --expect @",
    "audit @",
    "confirm @ good SN-1",
    "relearn good.tdms --model toy -o @",
    "compare toy toy @",
    "keys @ station",
    "kit @",
    "inspect good.tdms --plot @.png",
    "convert good.tdms -o @.tdms",
    "cwru-manifest @",
    f"simulate {RIG_OPTIONS} -o @",
    *(
        pytest.param(command, marks=pytest.mark.train)
        for command in [
            "demo -o @",
            "train @ -o new.h5",
            "train good.csv -o @.h5",
            "freeze-model @.h5 -o new",
            "freeze-model toy -o @",
            "adapt good.tdms --model @ -o new",
            "reproduce --quick -o @",
        ]
    ),
]


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    toy.write_toy_model(tmp_path / "toy")
    toy.write_part(tmp_path / "good.tdms", {"DE": toy.make_good_signal(2)})
    return tmp_path


@pytest.fixture
def run_in_process(working_directory, monkeypatch, capsys):
    """A function that runs a command and returns its status and stderr. Subprocesses would take a minute."""
    monkeypatch.setattr("gc.freeze", lambda: None)
    monkeypatch.setattr("mskacnn.cli.process.set_resume_hint", lambda hint: None)
    levels = {logger: logger.level for logger in map(logging.getLogger, ["mskacnn", SERVER_LOGGER])}
    for logger in levels:
        monkeypatch.setattr(logger, "handlers", [])
        monkeypatch.setattr(logger, "propagate", logger.propagate)

    def run_in_process(command):
        monkeypatch.setattr(sys, "argv", ["mskacnn", *command.split()])
        with pytest.raises(SystemExit) as raised:
            commands.run_command("mskacnn")
        return raised.value.code or 0, capsys.readouterr().err

    yield run_in_process
    for logger, level in levels.items():
        logger.setLevel(level)


@pytest.mark.skipif(ON_WINDOWS, reason="a link needs special rights there")
@pytest.mark.parametrize("command", COMMANDS)
def test_a_link_loop_is_explained(run_in_process, command):
    for name in ("loop", "loop.csv", "loop.png", "loop.tdms", "loop.h5"):
        Path(name).symlink_to(name)
    status, stderr = run_in_process(command.replace("@", "loop"))
    assert (status, stderr[:7]) == (1, "Error 5")
    assert "loop" in stderr and ("points back to itself" in stderr or os.strerror(errno.ELOOP) in stderr)


@pytest.mark.platform
@pytest.mark.parametrize("command", COMMANDS)
def test_too_long_a_name_is_explained(run_in_process, command):
    status, stderr = run_in_process(command.replace("@", "x" * 300))
    assert status and "x" * 300 in stderr
    assert "too long" in stderr or ON_WINDOWS  # which calls it missing or malformed


@pytest.mark.skipif(ON_WINDOWS, reason="its limit is on the whole path")
@pytest.mark.parametrize("suffix", [".csv", ".tdms"])
def test_a_result_file_may_have_the_longest_name(working_directory, run_in_process, suffix):
    name = suffix.rjust(255, "x")
    assert run_in_process(f"score good.tdms --model toy -o {name}")[0] == 0
    assert {path.name for path in working_directory.iterdir()} == {"good.tdms", "toy", name}


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
@pytest.mark.parametrize("command", ["--help", "score good.tdms --model toy --format json"])
def test_a_full_disk_under_standard_output_is_explained(working_directory, command):
    with Path("/dev/full").open("w") as full:
        process = subprocess.run([*MSKACNN, *command.split()], stdout=full, stderr=subprocess.PIPE, text=True)
    assert (process.returncode, len(process.stderr.splitlines())) == (1, 1)
    assert process.stderr.startswith("Error 5040: Standard output cannot be written (No space")


@pytest.mark.platform
def test_a_closed_pipe_is_quiet():
    read_fd, write_fd = os.pipe()
    os.close(read_fd)
    with os.fdopen(write_fd, "wb") as pipe:
        process = subprocess.run([*MSKACNN, "--help"], stdout=pipe, stderr=subprocess.PIPE, text=True)
    assert (process.returncode, process.stderr) == (1, "")


def install_hook(directory, code):
    """Return an environment in which every Python process first runs `code`."""
    (hooks := directory / "hooks").mkdir()
    (hooks / "sitecustomize.py").write_text(code)
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, [str(hooks), os.environ.get("PYTHONPATH")]))}


CTRL_C_AT_AN_IMPORT = """
import signal, sys

def on_import(event, arguments):
    if event == "import" and "mskacnn" in sys.modules and ({condition}):
        try:
            signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt:
            {reaction}

sys.addaudithook(on_import)
"""


@pytest.mark.platform
@pytest.mark.parametrize(
    ("condition", "reaction"),
    [
        ("arguments[0] not in ('mskacnn.cli', 'mskacnn.__main__')", "raise"),  # the first import by our code
        ("arguments[0] == 'click'", "raise"),
        ("arguments[0] == 'numpy'", "raise ImportError('as compiled modules do')"),
        ("arguments[0] == 'numpy'", "pass"),
    ],
)
def test_ctrl_c_during_startup_exits(working_directory, condition, reaction):
    environment = install_hook(working_directory, CTRL_C_AT_AN_IMPORT.format(condition=condition, reaction=reaction))
    assert run_cli("score", ".", "--model", "toy", "--watch", env=environment, status=130).stdout == ""


CTRL_C_IN_A_NEW_WORKER = """
import os, signal, sys

if "loky.backend.popen_loky_posix" in sys.orig_argv:
    os.killpg(0, signal.SIGINT)
"""


@pytest.mark.skipif(ON_WINDOWS, reason="it cannot hold back a Ctrl-C from a new process")
def test_ctrl_c_while_a_worker_starts_is_quiet(working_directory):
    toy.write_part(working_directory / "other.tdms", {"DE": toy.make_good_signal(2)})
    environment = install_hook(working_directory, CTRL_C_IN_A_NEW_WORKER)
    process = run_cli(
        "score", "good.tdms", "other.tdms", "--model", "toy", env=environment, status=130, **NEW_CONSOLE_OPTIONS
    )
    assert process.stderr.strip() == "Interrupted. With -o FILE, a batch can be resumed."


# As in training, where a call of TensorFlow's or a thread that simulates keeps a KeyboardInterrupt waiting.
STUCK_WHILE_WRITING = """
import sys, threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

def on_open(event, arguments):
    if event == "open" and ".partial" in str(arguments[0]) and str(arguments[0]).endswith("layers.npz"):
        with ThreadPoolExecutor(1) as thread:
            stuck = thread.submit(threading.Event().wait)
            Path("hooks/stuck").touch()
            stuck.result()

sys.addaudithook(on_open)
"""


@pytest.mark.platform
def test_ctrl_c_ends_a_stuck_commissioning_and_keeps_the_existing_model(working_directory):
    (working_directory / "parts").mkdir()
    for seed in range(5):
        toy.write_part(working_directory / "parts" / f"{seed}.tdms", {"DE": toy.make_good_signal(2, seed)})
    expected_files = {path: path.read_bytes() for path in (working_directory / "toy").iterdir()}
    command = [*MSKACNN, "commission", "--faults", "none", "--sample-rate", "12000", "--healthy", "parts", "-o", "toy"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        command, env=install_hook(working_directory, STUCK_WHILE_WRITING), **pipes, **NEW_CONSOLE_OPTIONS
    ) as process:
        try:
            while not (working_directory / "hooks" / "stuck").exists():
                assert process.poll() is None, process.communicate()
                time.sleep(0.01)
            stop_process(process)
            stderr = process.communicate(timeout=60)[1]
        finally:
            process.kill()
    assert (process.returncode, stderr.splitlines()[-1], "Traceback" in stderr) == (130, "Interrupted.", False)
    assert {path: path.read_bytes() for path in (working_directory / "toy").iterdir()} == expected_files
    assert not list(working_directory.glob(".*"))


FAIL_TO_LOAD_A_DLL = """
import sys

def on_import(event, arguments):
    if event == "import" and arguments[0] == "{module}":
        raise ImportError("DLL load failed while importing _ext: The specified module could not be found.")

sys.addaudithook(on_import)
"""


@pytest.mark.parametrize("module", ["numba", "numpy"])
def test_a_missing_runtime_dll_is_explained(working_directory, module):
    environment = install_hook(working_directory, FAIL_TO_LOAD_A_DLL.format(module=module)) | {
        "MSKACNN_CACHE_DIR": str(working_directory / "cache")
    }
    stderr = run_cli("score", "good.tdms", "--model", "toy", env=environment, status=1).stderr
    assert "Error 5003" in stderr and "Visual C++ Redistributable" in stderr
