"""The functions that run in a worker process: `attach_to_parent` and `load_job` once, then `score_bundle`."""

import faulthandler
import os
import threading
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

from mskacnn.memory import tune_memory_management
from mskacnn.scoring import Plan
from mskacnn.workflows.batch.job import FileResult, ScoringJob, score_file

_MIN_PROGRESS_STEP = 0.01  # 100 messages always fit in the pipe, even if the parent is slow to read them

_parent: Connection
_job: ScoringJob
_plan: Plan


def attach_to_parent(parent: Connection) -> None:
    """Store the pipe for progress messages, and exit once the parent process, which never sends, has gone."""
    global _parent
    _parent = parent
    tune_memory_management()

    def exit_with_parent() -> None:
        with suppress(EOFError, OSError):
            parent.recv()
        os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()
    with suppress(OSError):  # a process without a console has neither descriptor
        os.dup2(2, 1)  # keeps whatever a library prints out of the batch's standard output


def load_job(job: ScoringJob) -> None:
    global _job, _plan
    _job, _plan = job, job.prepare_plan()


def score_bundle(paths: list[Path], reports_progress: bool, threads: int, timeout_s: float) -> list[FileResult]:
    """Score `paths` with the loaded job. The process exits if that takes longer than `timeout_s`."""
    done_fraction = reported_fraction = 0.0

    def send_progress(fraction: float) -> None:
        nonlocal done_fraction, reported_fraction
        done_fraction += fraction
        if done_fraction - reported_fraction >= _MIN_PROGRESS_STEP:
            reported_fraction = done_fraction
            _parent.send(done_fraction)

    _parent.send(done_fraction)  # from here on, the parent attributes a crash to these files
    with Path(os.devnull).open("w") as null_file:
        # A damaged file can send a library into an endless loop. This timer ends the process even then.
        faulthandler.dump_traceback_later(timeout_s, file=null_file, exit=True)
        try:
            advance = send_progress if reports_progress else None
            return [score_file(path, _plan, _job, advance, threads) for path in paths]
        finally:
            faulthandler.cancel_dump_traceback_later()
