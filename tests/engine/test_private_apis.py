"""Tests that fail if NumPy, numba or llvmlite changes a private detail that the engine relies on."""

import ctypes

import numpy as np
import pytest

from mskacnn.engine.machine_code import LANES, load_code
from mskacnn.engine.model import DATA_POINTER_OFFSET


def test_numpy_stores_the_data_pointer_directly_after_the_object_header():
    array = np.zeros((3, 8), np.float32)
    for view in (array, array[1:], np.frombuffer(bytes(33), np.float32, offset=1)):
        assert ctypes.c_size_t.from_address(id(view) + DATA_POINTER_OFFSET).value == view.ctypes.data


def test_intrinsics_compile_to_an_object_file_that_llvmlite_loads():
    from numba import cfunc, types

    from mskacnn.engine.kernels.entry import link_object
    from mskacnn.engine.kernels.intrinsics import COUNT, FLOATS, define_tile_product, kernel

    multiply_tile = define_tile_product(1, 1)

    @kernel
    def multiply_row(source, depth, weights, target):
        multiply_tile(source, 0, depth, weights, target, LANES)

    def multiply(source, depth, weights, target):
        multiply_row(source, depth, weights, target)

    compiled = cfunc(types.void(FLOATS, COUNT, FLOATS, FLOATS), error_model="numpy")(multiply)
    owner = load_code(link_object({multiply: compiled}))
    function = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 4)(owner.get_function_address("mskacnn_multiply"))
    source, weights = np.float32([1, 2, 3]), np.arange(3 * LANES, dtype=np.float32).reshape(3, LANES)
    target = np.zeros(LANES, np.float32)
    function(source.ctypes.data, len(source), weights.ctypes.data, target.ctypes.data)
    np.testing.assert_array_equal(target, source @ weights)


def test_code_that_embeds_an_address_of_this_process_is_rejected():
    from numba import cfunc, types

    from mskacnn.engine.kernels.entry import link_object

    table = np.zeros(1_000_000)  # numba embeds the address of a large array, instead of a copy

    def read_table(index):
        return table[index]

    with pytest.raises(RuntimeError, match="object of this process"):
        link_object({read_table: cfunc(types.float64(types.int64))(read_table)})
