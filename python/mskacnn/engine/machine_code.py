"""Compiled kernels, cached as one object file per CPU and version of their source.

numba's own cache is not used: importing numba and its registries takes longer than scoring a file, and it misses
changes to constants in other files. Loading an object file needs only llvmlite, and works as numba's cache does.
As in numba, NUMBA_CPU_NAME and NUMBA_CPU_FEATURES override the target CPU.
"""

import ctypes
import hashlib
import logging
import os
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

import llvmlite
import llvmlite.binding as llvm
from platformdirs import user_cache_path

from mskacnn.errors import OutputError, convert_error
from mskacnn.files import write_file_atomically

CACHE_VARIABLE = "MSKACNN_CACHE_DIR"
_DIGEST_BYTES = hashlib.sha256().digest_size
_log = logging.getLogger(__name__)


def _detect_cpu_features() -> str:
    if "NUMBA_CPU_FEATURES" in os.environ:
        return os.environ["NUMBA_CPU_FEATURES"]
    if CPU_NAME != "generic":
        with suppress(RuntimeError):  # LLVM cannot read them on every system
            return llvm.get_host_cpu_features().flatten()
    return ""


CPU_NAME = os.environ.get("NUMBA_CPU_NAME") or llvm.get_host_cpu_name()
CPU_FEATURES = _detect_cpu_features()
# float32 values in a vector register
LANES = next((lanes for name, lanes in (("+avx512f", 16), ("+avx", 8)) if name in CPU_FEATURES.split(",")), 4)

# The (rows, vectors) of accumulators that a matrix product can keep in registers, of which AVX-512 has 32 and AVX 16.
# Eight accumulators saturate two FMA units. Wider tiles need fewer loads per FMA; one-row tiles are for dense layers.
TILES = ((8, 1), (8, 2), (4, 4), (2, 4), (1, 4)) if LANES == 16 else ((8, 1), (4, 2), (6, 2), (2, 4), (1, 8))
NARROW_TILE = TILES.index((8, 1))


def create_target_machine() -> llvm.TargetMachine:
    """Return an LLVM target machine for `CPU_NAME` and `CPU_FEATURES`, configured like numba's."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    relocation = "static" if target.name.startswith("x86") else "default"
    return target.create_target_machine(CPU_NAME, CPU_FEATURES, opt=3, reloc=relocation, jit=True)


class EngineKernels(NamedTuple):
    """The entry points of `kernels.entry`. They release the GIL while they run."""

    run: Callable[..., None]
    check_raw: Callable[..., int]
    owner: llvm.ExecutionEngine  # keeps their executable memory alive


def get_engine_cache_path() -> Path:
    engine = Path(__file__).parent
    sources = [*sorted(engine.rglob("*.py")), *(engine.parent / "frozen" / name for name in ("checks.py", "layers.py"))]
    return get_cache_path("engine", sources)


def get_cache_path(name: str, sources: list[Path]) -> Path:
    """Return the cache file for `name`, keyed by the target CPU, llvmlite's version and the content of `sources`."""
    key = hashlib.sha256(f"{llvm.get_process_triple()} {CPU_NAME} {CPU_FEATURES} {llvmlite.__version__}".encode())
    for source in sources:
        key.update(source.read_bytes())
    directory = os.environ.get(CACHE_VARIABLE) or user_cache_path("mskacnn", appauthor=False)
    return Path(directory, f"{name}-{key.hexdigest()[:32]}.bin")


def get_engine_code() -> bytes:
    return read_or_compile_code(get_engine_cache_path(), "mskacnn.engine.kernels.entry", "the engine")


def read_or_compile_code(path: Path, compiler_module: str, description: str) -> bytes:
    """Return the object code cached at `path`.

    If it is missing or corrupt, call `compile_object` in `compiler_module` and cache the result. `description` names
    the code in the log message.
    """
    with suppress(OSError):
        content = path.read_bytes()
        if content[:_DIGEST_BYTES] == hashlib.sha256(content[_DIGEST_BYTES:]).digest():
            return content[_DIGEST_BYTES:]

    _log.warning(f"Compiling {description} for this processor. That takes some seconds, once.")
    try:
        code = import_module(compiler_module).compile_object()
    except ImportError as error:  # numba is the first library that needs the C++ runtime on Windows
        raise convert_error(error) or error from error
    try:
        with write_file_atomically(path) as temporary_path:
            temporary_path.write_bytes(hashlib.sha256(code).digest() + code)
    except OutputError:
        if not os.access(path, os.R_OK):  # otherwise another process wrote it first, and has it open
            _log.warning(
                f"{path.parent}: cannot be written, so each start compiles. Set {CACHE_VARIABLE} to another directory."
            )
    return code


def load_code(code: bytes) -> llvm.ExecutionEngine:
    """Load an object file into executable memory, which lives as long as the returned engine."""
    owner = llvm.create_mcjit_compiler(llvm.parse_assembly(""), create_target_machine())
    owner.add_object_file(llvm.ObjectFileRef.from_data(code))
    owner.finalize_object()
    return owner


@cache
def load_kernels() -> EngineKernels:
    """Return the entry points, compiling them on a cache miss. The caller must serialize calls."""
    owner = load_code(get_engine_code())
    word = ctypes.c_void_p  # also for counts, since ctypes converts to it fastest
    run = ctypes.CFUNCTYPE(None, *[word] * 5)(owner.get_function_address("mskacnn_run_task"))
    check_raw = ctypes.CFUNCTYPE(ctypes.c_int64, *[word] * 3)(owner.get_function_address("mskacnn_check_raw"))
    return EngineKernels(run, check_raw, owner)
