"""The kernels check no bounds, so these tests put an inaccessible guard page directly before or after each buffer."""

import ctypes
import mmap
import os
import subprocess
import sys

import numpy as np
import pytest

import random_models
from mskacnn.engine import check_raw, workspace


def allocate_with_guard_pages(values, at_end):
    size = values.nbytes + -values.nbytes % mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * mmap.PAGESIZE), np.uint8)
    for offset in (0, mmap.PAGESIZE + size):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + offset), mmap.PAGESIZE, 0) == 0
    start = mmap.PAGESIZE + (size - values.nbytes if at_end else 0)
    array = np.ndarray(values.shape, np.float32, memory, start)
    array[...] = values
    return array


def run_with_guard_pages(at_end):
    def store_floats(self, values):
        self._arrays.append(allocate_with_guard_pages(np.float32(values), at_end))
        return self._arrays[-1].ctypes.data

    workspace.Arena.store_floats = store_floats
    workspace._MIN_SCRATCH_FLOATS = 0
    for seed in range(150):
        model = random_models.make_random_shape_model(seed)
        noise = np.random.default_rng(seed).standard_normal((1, model.window_samples), np.float32)
        windows = allocate_with_guard_pages(noise, at_end)
        model.assess(windows)
        model.measure(windows)
    for length in range(1, 200):
        check_raw(allocate_with_guard_pages(np.arange(length, dtype=np.float32) % 71, at_end))


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@pytest.mark.parametrize("at_end", [False, True])
def test_kernels_stay_within_buffer_bounds(at_end):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    process = subprocess.run([sys.executable, __file__, str(int(at_end))], env=environment)
    assert process.returncode == 0


if __name__ == "__main__":
    run_with_guard_pages(int(sys.argv[1]))
