import json
import subprocess
import sys
from contextlib import closing, suppress

import loky
import psutil
import pytest

import toy
from mskacnn.workflows.batch import pool, score_files
from mskacnn.workflows.batch.job import LARGE_FILE_BYTES
from mskacnn.workflows.batch.runner import Batch
from support import GRACEFUL_STOP_METHODS, KILLED_STATUS, ON_WINDOWS, stop_process

pytestmark = pytest.mark.platform

UNGUARDED_SCRIPT = """
import sys
from mskacnn.workflows.batch import score_files

print("started")
print(*(row["verdict"] for row in score_files("parts", sys.argv[1], workers=2)))
"""

CRASH_AT_STARTUP_HOOK = """
import os, sys

if "popen_loky" in " ".join(sys.orig_argv):
    os._exit(9)
"""


def list_workers():
    """Return this process's workers, without loky's resource trackers, which live as long as their parent."""
    return [child for child in psutil.Process().children() if "popen_loky" in get_command_line(child)]


def get_command_line(process):
    with suppress(psutil.NoSuchProcess):
        return " ".join(process.cmdline())
    return ""


def has_ended(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def start_pool(workspace):
    return closing(pool.WorkerPool(Batch(workspace.parts, workspace.model, None, None).job, 2, {}))


def get_sizes(*paths):
    return {path: path.stat().st_size for path in paths}


def test_a_worker_that_dies_affects_only_its_own_file(workspace):
    for name in [*(f"a{number}" for number in range(21)), "crashing", *(f"e{number}" for number in range(30))]:
        workspace.add_part(name)
    rows = json.loads(workspace.run_score("--format", "json", "--workers", 2, status=1))
    assert [row["verdict"] for row in rows] == ["pass"] * 21 + ["error"] + ["pass"] * 30
    assert "died" in rows[21]["reason"]


def test_workers_give_the_same_rows_as_one_process_and_are_killed_if_they_hang(workspace, monkeypatch):
    paths = [workspace.add_part("a"), workspace.add_part("b", toy.make_faulty_signal(2)), workspace.add_part("c")]
    expected = [row for path in paths for row in score_files(path, workspace.model)]
    (workspace.hooks / "a.stall").touch()
    monkeypatch.setenv("PYTHONPATH", workspace.environment["PYTHONPATH"])
    monkeypatch.setattr(pool, "_BASE_TIMEOUT_S", 2.0)
    hung, *others = score_files(paths, workspace.model, workers=2)
    assert (hung["verdict"], others) == ("error", expected[1:])
    assert not list_workers()


@pytest.mark.parametrize(
    ("stop_method", "status"), [*((stop_method, 130) for stop_method in GRACEFUL_STOP_METHODS), ("kill", KILLED_STATUS)]
)
def test_a_stopped_batch_leaves_no_process_behind(workspace, stop_method, status):
    workspace.add_part("idle")
    workspace.add_part("busy")
    (workspace.hooks / "busy.stall").touch()
    batch = workspace.start_score("--workers", 2)
    workspace.wait_until(lambda: len(list(workspace.hooks.glob("*.scored"))) == 2)
    children = batch.children()
    assert len(children) >= 2
    stop_process(batch, stop_method)
    workspace.wait_for_exit(batch, status)
    workspace.wait_until(lambda: all(map(has_ended, children)))


def test_a_script_needs_no_main_guard(workspace):
    workspace.add_part("a")
    workspace.add_part("b", toy.make_faulty_signal(2))
    (workspace.directory / "script.py").write_text(UNGUARDED_SCRIPT)
    process = subprocess.run(
        [sys.executable, "script.py", workspace.model],
        cwd=workspace.directory,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert (process.stdout, process.returncode) == ("started\npass fail\n", 0), process.stderr


def test_workers_that_cannot_start_are_one_error_for_the_whole_batch(workspace):
    workspace.add_part("a")
    workspace.add_part("b")
    (workspace.hooks / "sitecustomize.py").write_text(CRASH_AT_STARTUP_HOOK)
    batch = workspace.start_score("--workers", 2)
    stdout, stderr = batch.communicate(timeout=120)
    assert (stdout, batch.returncode) == ("", 1)
    assert "cannot start" in stderr and "Traceback" not in stderr


def test_progress_is_reported_within_a_large_file_and_adds_up(workspace, monkeypatch):
    monkeypatch.setattr(pool, "_POLL_INTERVAL_S", 0.001)
    duration_s = 4 * LARGE_FILE_BYTES / toy.make_good_signal(1).nbytes
    sizes, amounts = get_sizes(workspace.add_part("large", toy.make_good_signal(duration_s))), []
    with start_pool(workspace) as workers:
        assert len(list(filter(None, workers.score_files(sizes, amounts.append)))) == 1
    assert sum(amount > 0 for amount in amounts) > 1
    assert sum(amounts) == pytest.approx(sum(sizes.values()))


def test_a_watch_keeps_its_worker_and_loses_no_file_to_one_that_died_while_idle(workspace):
    sizes = get_sizes(workspace.add_part("a"))
    with start_pool(workspace) as workers:

        def score_all():
            return list(filter(None, workers.score_files(sizes, lambda amount: None)))

        first = score_all()
        (worker,) = list_workers()
        assert (score_all(), list_workers()) == (first, [worker])
        worker.kill()
        workspace.wait_until(lambda: not worker.is_running())
        assert score_all() == first


def test_loky_reads_the_memory_leak_limit_from_the_environment():
    def get_leak_limit():
        from loky import process_executor

        return process_executor._MAX_MEMORY_LEAK_SIZE

    with loky.ProcessPoolExecutor(1, env=pool._WORKER_ENVIRONMENT) as executor:
        assert executor.submit(get_leak_limit).result(120) == 1e18


@pytest.mark.skipif(ON_WINDOWS, reason="the trackers are started early only where signals can be blocked")
def test_the_undocumented_resource_trackers_start():
    pool._start_resource_trackers()
    command_lines = " ".join(map(get_command_line, psutil.Process().children()))
    assert "multiprocessing.resource_tracker" in command_lines
    assert "loky.backend.resource_tracker" in command_lines
