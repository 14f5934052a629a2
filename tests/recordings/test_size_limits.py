"""Small files that declare huge contents, and paths that cannot be resolved."""

import io
import json
import struct
import subprocess
import sys
import zipfile
import zlib

import h5py
import numpy as np
import pytest
import soundfile

from mskacnn.errors import MskacnnError
from mskacnn.recordings import ReadOptions, find_recordings, open_recordings, read_manifest
from mskacnn.recordings.convert import convert_files
from mskacnn.recordings.parts import find_parts
from mskacnn.reports.inspection import describe_paths
from support import ON_WINDOWS
from tdms_files import WAVEFORM_PROPERTIES, build_segment, make_noise, write_channels

HUGE_COUNT = 10**12
LIMIT_ERROR = "claims to hold more"
READ_WITH_RLIMITS = """
import json, resource, sys
import h5py, scipy.io, soundfile, psutil
from mskacnn.errors import RecordingError
from mskacnn.recordings import open_recordings
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**29,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
def describe_outcome(path):
    try:
        file = open_recordings(path, sample_rate_hz=12_000)
        file.require_recordings()
        return f"{sum(len(chunk) for _, chunk in file.chunks())} samples: {file.defect}"
    except RecordingError as error:
        return str(error)
print(json.dumps([describe_outcome(path) for path in sys.argv[1:]]))
"""


def build_hdf5(**dataset):
    with h5py.File(stream := io.BytesIO(), "w") as file:
        file["accel"] = make_noise(100)
        if layout := dataset.pop("layout", None):
            file.create_virtual_dataset("second", layout)
        else:
            file.create_dataset("second", **{"dtype": "f4"} | dataset)
    return stream.getvalue()


def build_element(kind, content):
    return struct.pack("<II", kind, len(content)) + content + bytes(-len(content) % 8 * (kind != 15))


def build_matrix(matrix_class, shape, content=b""):
    flags, lengths = build_element(6, struct.pack("<II", matrix_class, 0)), build_element(5, struct.pack("<II", *shape))
    return build_element(14, flags + lengths + build_element(1, b"a") + content)


def build_mat(content):
    return b"MATLAB 5.0 MAT-file".ljust(124) + b"\0\1IM" + content


def build_npy(descr, count):
    np.lib.format.write_array_header_1_0(
        stream := io.BytesIO(), {"descr": descr, "fortran_order": False, "shape": (count,)}
    )
    return stream.getvalue()


def build_npz(content, compression=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(stream := io.BytesIO(), "w", compression) as archive:
        archive.writestr("accel.npy", content)
    return stream.getvalue()


def build_wav(kind):
    soundfile.write(stream := io.BytesIO(), make_noise(100) / 8, 12_000, format=kind)
    return stream.getvalue()


def build_oversized_files():
    zeros, rf64 = bytes(70 * 2**20), build_wav("RF64")
    tdms = build_segment({"accel": make_noise(100)}, properties=WAVEFORM_PROPERTIES, unfinished=True)
    no_fields = build_element(5, struct.pack("<I", 1)) + build_element(1, b"")
    names = [f"ai{number}" for number in range(10_000)]
    lvm = "LabVIEW Measurement\nSeparator\tTab\n\nChannels\t10000\nX_Value\t" + "\t".join(names) + "\n"
    return {
        "unwritten.h5": (build_hdf5(shape=(HUGE_COUNT,), chunks=(1000,)), LIMIT_ERROR),
        "contiguous.h5": (build_hdf5(shape=(HUGE_COUNT,)), LIMIT_ERROR),
        "chunk.h5": (build_hdf5(shape=(100,), maxshape=(None,), chunks=(10**9,), compression="gzip"), LIMIT_ERROR),
        "cells.h5": (build_hdf5(shape=(10**7,), dtype=h5py.ref_dtype), LIMIT_ERROR),
        "text.h5": (build_hdf5(shape=(1,), dtype="S2000000000"), LIMIT_ERROR),
        "virtual.h5": (build_hdf5(layout=h5py.VirtualLayout((HUGE_COUNT,), "f4")), "in other files"),
        "external.h5": (build_hdf5(shape=(HUGE_COUNT,), external=[("other.bin", 0, 4 * HUGE_COUNT)]), "in other files"),
        "packed.mat": (
            build_mat(build_element(15, zlib.compress(build_matrix(9, (len(zeros), 1), build_element(2, zeros))))),
            LIMIT_ERROR,
        ),
        "unfilled.mat": (
            build_mat(build_element(15, zlib.compress(build_matrix(9, (80, 1), build_element(2, bytes(80)))[:-8]))),
            "is damaged",
        ),
        "cells.mat": (build_mat(build_matrix(1, (1, 1), build_matrix(1, (10**6, 10**3)))), LIMIT_ERROR),
        "structs.mat": (build_mat(build_matrix(2, (10**4, 10**4), no_fields)), LIMIT_ERROR),
        "short.mat": (build_mat(build_matrix(6, (10**6, 10**6), build_element(9, bytes(80)))), LIMIT_ERROR),
        "v4.mat": (struct.pack("<5i", 0, 10**6, 10**6, 0, 2) + b"a\0" + bytes(200), "does not fit in memory"),
        "short.npy": (build_npy("<f4", HUGE_COUNT), "is damaged"),
        "void.npy": (build_npy("|V0", HUGE_COUNT) + b"\0", LIMIT_ERROR),
        "short.npz": (build_npz(build_npy("<f4", HUGE_COUNT)), "does not fit in memory"),
        "packed.npz": (build_npz(build_npy("|u1", len(zeros)) + zeros), LIMIT_ERROR),
        "bzip2.npz": (build_npz(build_npy("|u1", 0), zipfile.ZIP_BZIP2), "numpy.savez"),
        "long.wav": (
            rf64[:20] + struct.pack("<3Q", HUGE_COUNT, HUGE_COUNT, HUGE_COUNT // 2) + rf64[44:],
            "100 samples: the file is cut",
        ),
        "flac.wav": (build_wav("FLAC"), "is not a WAV file"),
        "long.tdms": (
            tdms.replace(struct.pack("<Q", 100), struct.pack("<Q", HUGE_COUNT)),
            "100 samples: the file is cut",
        ),
        "wide.csv": ((";".join(names) + "\n" + "0.5;2\n" * 20_000).encode(), LIMIT_ERROR),
        "wide.lvm": ((lvm + "1\t" * 10_000 + "\n" + "1\t2\n" * 20_000).encode(), LIMIT_ERROR),
    }


@pytest.mark.skipif(sys.platform != "linux", reason="uses Linux resource limits")
def test_declared_sizes_cannot_exhaust_memory_or_cpu_time(tmp_path):
    files = build_oversized_files()
    for name, (content, _) in files.items():
        (tmp_path / name).write_bytes(content)
    outcomes = json.loads(subprocess.check_output([sys.executable, "-c", READ_WITH_RLIMITS, *files], cwd=tmp_path))
    assert {name: outcome for name, outcome in zip(files, outcomes, strict=True) if files[name][1] not in outcome} == {}


@pytest.fixture
def loop_directory(tmp_path):
    if ON_WINDOWS:
        pytest.skip("symlinks need privileges on Windows, and Wine creates none")
    (directory := tmp_path / "normal").mkdir()
    write_channels(directory / "good.tdms", ("Rig", "DE", make_noise(), WAVEFORM_PROPERTIES))
    for name, target in {"loop": "loop", "loop.tdms": "loop.tdms", "up": "..", "manifest.txt": "loop"}.items():
        (directory / name).symlink_to(target)
    return directory


def test_symlink_loop_fails_only_its_own_file(loop_directory, tmp_path_factory):
    names = ["good.tdms", "loop.tdms", "manifest.txt"]
    assert [path.name for path in find_recordings([loop_directory])] == names
    assert [part.path.name for part in find_parts([loop_directory], ReadOptions())] == names
    summary, *errors = convert_files([loop_directory], tmp_path_factory.mktemp("copies"), ReadOptions())
    assert "DE at 12000 Hz" in summary
    assert ["symbolic links" in str(error) for error in errors] == [True, True]


@pytest.mark.parametrize("name", ["loop", "loop/a.csv", "x" * 300, "x" * 300 + ".csv"], ids=range(4))
def test_error_names_an_unresolvable_path(loop_directory, name):
    path = loop_directory / name
    (manifest := loop_directory / "listed.csv").write_text(f"path,label\n{name},normal\n")
    calls = (
        lambda: open_recordings(*find_recordings([path])),
        lambda: find_parts([path], ReadOptions())[0].open(),
        lambda: read_manifest(path),
        lambda: read_manifest(manifest),
    )
    for call in calls:
        with pytest.raises(MskacnnError, match=name):
            call()
    assert name in describe_paths([path], ReadOptions())[0]["error"]
    assert name in str(*convert_files([path], loop_directory / "copies", ReadOptions()))
