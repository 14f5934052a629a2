import ctypes
import json
import logging
import sys
from importlib.util import find_spec

import pytest

import toy
from mskacnn.errors import MissingExtraError
from mskacnn.workflows.batch import score_files
from support import ON_WINDOWS

UNDER_WINE = ON_WINDOWS and hasattr(ctypes.windll.ntdll, "wine_get_version")


@pytest.mark.skipif(UNDER_WINE, reason="Dask waits forever for a clock as coarse as that of Windows")
@pytest.mark.skipif(not find_spec("distributed"), reason="needs the dask extra")
def test_a_cluster_gives_the_same_rows_and_a_worker_crash_affects_only_its_file(workspace):
    import dask
    from distributed import LocalCluster

    for number in range(6):
        workspace.add_part(f"part{number}", (toy.make_faulty_signal if number % 2 else toy.make_good_signal)(2, number))
    (workspace.parts / "part6.tdms").write_bytes(b"damaged")
    expected = json.loads(workspace.run_score("--format", "json", status=1))
    workspace.add_part("crashing")
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    workers = {"n_workers": 1, "threads_per_worker": 2, "preload": [str(workspace.hooks / "sitecustomize.py")]}
    with (
        dask.config.set({"distributed.scheduler.allowed-failures": 0}),
        LocalCluster(**loopback, **workers, silence_logs=logging.CRITICAL) as cluster,
    ):
        crashing, *other_rows = json.loads(
            workspace.run_score("--format", "json", "--scheduler", cluster.scheduler_address, status=1)
        )
    assert other_rows == expected
    assert crashing["verdict"] == "error"
    assert "workers die" in crashing["reason"]


def test_without_the_extra_the_error_says_how_to_install_it(workspace, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(MissingExtraError, match=r"\[dask\]"):
        score_files(workspace.add_part("part"), workspace.model, scheduler="unused")
