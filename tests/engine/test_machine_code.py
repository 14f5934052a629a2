import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import mskacnn
import random_models
from mskacnn.engine import Model, machine_code
from mskacnn.frozen import write_model_directory

SCORING_SCRIPT = """
import sys, mskacnn, numpy
model = mskacnn.load_model("model")
assert "llvmlite" not in sys.modules
print(model.assess(numpy.load("windows.npy")).tolist(), "numba" in sys.modules)
"""


def start_python(directory, script):
    environment = os.environ | {machine_code.CACHE_VARIABLE: str(directory / "cache")}
    return subprocess.Popen(
        [sys.executable, "-c", script],
        cwd=directory,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


@pytest.mark.platform
def test_corrupt_cache_is_rebuilt_by_concurrent_processes_and_then_loads_without_numba(tmp_path):
    trained = random_models.calibrate_on_noise(random_models.make_commissioned_model())
    write_model_directory(trained, tmp_path / "model")
    windows = random_models.draw_noise(trained, 2)
    np.save(tmp_path / "windows.npy", windows)
    expected = Model.from_trained(trained).assess(windows).tolist()
    cache_file = tmp_path / "cache" / machine_code.get_engine_cache_path().name
    cache_file.parent.mkdir()
    cache_file.write_bytes(b"truncated")

    first_runs = [process.communicate() for process in [start_python(tmp_path, SCORING_SCRIPT) for _ in range(2)]]
    assert all(stdout.startswith(str(expected)) for stdout, _ in first_runs)
    assert any("Compiling" in stderr for _, stderr in first_runs)
    assert start_python(tmp_path, SCORING_SCRIPT).communicate() == (f"{expected} False\n", "")
    assert list(cache_file.parent.iterdir()) == [cache_file]


def test_unwritable_cache_only_logs_a_warning(tmp_path, monkeypatch, caplog):
    (tmp_path / "a file").touch()
    monkeypatch.setenv(machine_code.CACHE_VARIABLE, str(tmp_path / "a file" / "cache"))
    monkeypatch.setattr("mskacnn.engine.kernels.entry.compile_object", lambda: b"machine code")
    assert machine_code.get_engine_code() == b"machine code"
    assert machine_code.CACHE_VARIABLE in caplog.text


@pytest.mark.parametrize("source", ["frozen/checks.py", "frozen/layers.py", "engine/kernels/network.py"])
def test_source_change_gives_a_new_cache_path(tmp_path, monkeypatch, source):
    original = machine_code.get_engine_cache_path()
    for directory in ("engine", "frozen"):
        shutil.copytree(Path(mskacnn.__file__).parent / directory, tmp_path / directory)
    monkeypatch.setattr(machine_code, "__file__", str(tmp_path / "engine" / "machine_code.py"))
    assert machine_code.get_engine_cache_path() == original
    with (tmp_path / source).open("a") as file:
        file.write("CHANGED = True\n")
    assert machine_code.get_engine_cache_path() != original
