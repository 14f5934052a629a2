import os
import signal
import subprocess
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

import mskacnn
from support import REPOSITORY, import_node, skip_outside_ci
from toy import write_toy_model

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
# For the processes that tests start. PYTHONWARNINGS takes exact module names, where pytest's own filter takes a prefix.
PACKAGE = Path(mskacnn.__file__).parent
os.environ["PYTHONWARNINGS"] = ",".join(
    f"error::DeprecationWarning:{'.'.join(path.relative_to(PACKAGE.parent).with_suffix('').parts)}".removesuffix(
        ".__init__"
    )
    for path in PACKAGE.rglob("*.py")
)
# A shell starts background jobs with Ctrl-C ignored, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=50, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("train") and not find_spec("tensorflow"):
        skip_outside_ci("needs the train extra")


@pytest.fixture(scope="session", autouse=True)
def compiled_kernels():
    """Before any test, so that no client's timeout has to cover their compilation."""
    from mskacnn.analysis import kernels

    kernels.load()


@pytest.fixture(scope="session", autouse=True)
def session_default_journal(tmp_path_factory):
    """Keep the servers and Nodes of shared fixtures out of the user's data directory."""
    os.environ["MSKACNN_DEFAULT_JOURNAL"] = str(tmp_path_factory.mktemp("default") / "journal")


@pytest.fixture(autouse=True)
def default_journal(tmp_path_factory, monkeypatch):
    """Give each test its own default journal. The directory is created only if it is used."""
    monkeypatch.setenv(
        "MSKACNN_DEFAULT_JOURNAL", str(tmp_path_factory.getbasetemp() / f"journal-{os.urandom(6).hex()}")
    )


@pytest.fixture(scope="session")
def rigs(data):
    """The recordings of rigs that have a protocol for commissioning."""
    if not (data.parent / "rigs").is_dir():
        skip_outside_ci("no directory `rigs` beside the real recordings")
    return data.parent / "rigs"


@pytest.fixture(scope="session")
def node(tmp_path_factory):
    """The Python Node's module, as `mskacnn kit` writes it."""
    with import_node(tmp_path_factory.mktemp("node")) as module:
        yield module


@pytest.fixture(scope="session")
def data():
    """The directory of real recordings."""
    directory = Path(os.environ.get("MSKACNN_DATA", REPOSITORY.parent / "shared" / "data"))
    if not (directory / "cwru").is_dir():
        skip_outside_ci("no real recordings: name their directory in MSKACNN_DATA")
    return directory


@pytest.fixture(scope="session")
def toy_directory(tmp_path_factory):
    return write_toy_model(tmp_path_factory.mktemp("models") / "toy")


@pytest.fixture(scope="session")
def cwru_model():
    return mskacnn.load_model("cwru-drive-end")


@pytest.fixture
def run_in_old_tensorflow(tmp_path):
    """A function that takes (model directory, windows) pairs, and returns the outputs of each by name."""
    python = os.environ.get("MSKACNN_TF14_PYTHON")
    if not python:
        skip_outside_ci("no TensorFlow 1.4.1: set the path of a Python that has it in MSKACNN_TF14_PYTHON")

    def run(jobs):
        arguments = []
        for index, (directory, windows) in enumerate(jobs):
            np.save(tmp_path / f"{index}.npy", windows)
            arguments += [directory / "model.pb", tmp_path / f"{index}.npy", tmp_path / f"{index}.npz"]
        script = REPOSITORY / "tests" / "export" / "run_in_old_tensorflow.py"
        process = subprocess.run([python, script, *arguments], capture_output=True, text=True)
        assert process.returncode == 0, process.stderr
        return [dict(np.load(path)) for path in arguments[2::3]]

    return run


PLAN = """\
format_version = 1
part_number = "M-4711"

[[point]]
step = "cw"
channel = "DE"
model = "in-g"

[[point]]
step = "cw"
channel = "NDE"
model = "in-g"
sensitivity_mv_per_g = 100

[[point]]
step = "ccw"
channel = "DE"
model = "slow"
start_s = 0.5
"""


@pytest.fixture
def plan(tmp_path):
    """A directory with a plan of two steps at two speeds."""
    directory = tmp_path / "motor"
    write_toy_model(directory / "in-g")
    write_toy_model(directory / "slow", rpm_range=(900.0, 900.0))
    (directory / "plan.toml").write_text(PLAN)
    return directory
