"""A pool of worker processes, in which a crash affects only the file that caused it. This is the adapter for loky.

loky starts workers without running the caller's script again. An executor loses all its work when one of its
processes dies, so each worker has its own executor.
"""

import signal
import sys
import threading
from collections import deque
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, wait
from contextlib import ExitStack, contextmanager
from multiprocessing import Pipe, resource_tracker
from multiprocessing.connection import Connection
from pathlib import Path

import loky.backend.resource_tracker

from mskacnn.errors import MskacnnError
from mskacnn.workflows.batch.job import LARGE_FILE_BYTES, Advance, FileResult, FileSizes, ScoringJob, bundle_files
from mskacnn.workflows.batch.worker import load_job, score_bundle

_EXTRA_START_ATTEMPTS = 3  # in addition to one per core, since one transient cause may kill all workers
_BASE_TIMEOUT_S = 120.0
_MIN_BYTES_PER_S = 100e3
_POLL_INTERVAL_S = 0.1  # to update the progress, and because on Windows Ctrl-C does not interrupt a wait
# Each of these keeps a worker busy for about as long as it takes to start.
_MIN_BYTES_PER_WORKER = 1 << 25
_MIN_FILES_PER_WORKER = 25
_WORKER_ENVIRONMENT = {
    "OPENBLAS_NUM_THREADS": "1",
    "PYTHONFAULTHANDLER": "",  # a crash is reported in its file's row, not as a traceback
    "LOKY_MAX_MEMORY_LEAK_SIZE": "1e18",  # a large file is not a leak, and a restarted worker would lack the job
}
_START_ERROR = "A worker process cannot start. Check the installation and the free memory, or use fewer --workers."
_CRASH_ERROR = (
    "the process that was scoring it died or hung. "
    "Score it again; if that recurs, the file is damaged or needs more memory."
)


def _start_resource_trackers() -> None:
    """Start the tracker processes of `multiprocessing` and loky. Neither function is a documented API."""
    resource_tracker.ensure_running()
    loky.backend.resource_tracker.ensure_running()


@contextmanager
def _defer_interrupts() -> Iterator[None]:
    """Hold back SIGINT while a worker starts. It would make the worker print a traceback, or truncate its input."""
    deferred: list[int] = []
    try:
        with ExitStack() as stack:
            if threading.current_thread() is threading.main_thread() and callable(signal.getsignal(signal.SIGINT)):
                previous_handler = signal.signal(signal.SIGINT, lambda number, frame: deferred.append(number))
                stack.callback(signal.signal, signal.SIGINT, previous_handler)
            if sys.platform != "win32":
                _start_resource_trackers()  # first, because starting them unblocks SIGINT
                previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])  # a worker inherits the mask
                stack.callback(signal.pthread_sigmask, signal.SIG_SETMASK, previous_mask)
            yield
    finally:
        if deferred:
            signal.raise_signal(signal.SIGINT)


class _WorkerProcess:
    """One process with at most one pending `future`: first for `load_job`, then for each bundle of files."""

    def __init__(self, job: ScoringJob) -> None:
        def initialize_worker(parent: Connection) -> None:
            # A local function is pickled by value, so this runs before the slow imports. Only the parent ends a worker.
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, signal.SIG_IGN)
            from mskacnn.workflows.batch.worker import attach_to_parent

            attach_to_parent(parent)

        self._parent_end, self._worker_end = Pipe()
        self._executor = loky.ProcessPoolExecutor(
            1, initializer=initialize_worker, initargs=[self._worker_end], env=_WORKER_ENVIRONMENT
        )
        self.future: Future | None = self._executor.submit(load_job, job)
        self.bundle: FileSizes = {}
        self.has_started_bundle = False
        self._reported_fraction = 0.0

    def submit_bundle(self, bundle: FileSizes, max_threads: int) -> None:
        size = sum(bundle.values())
        is_large = size >= LARGE_FILE_BYTES
        threads, timeout_s = max_threads if is_large else 1, _BASE_TIMEOUT_S + size / _MIN_BYTES_PER_S
        self.future = self._executor.submit(score_bundle, list(bundle), is_large, threads, timeout_s)
        self.bundle, self._reported_fraction = bundle, 0.0

    def poll_progress(self, advance: Advance) -> None:
        while self._parent_end.poll():
            self.has_started_bundle = True
            self._report_progress(self._parent_end.recv(), advance)

    def finish_bundle(self, advance: Advance) -> None:
        self._report_progress(1.0, advance)
        self.future, self.bundle, self.has_started_bundle = None, {}, False

    def _report_progress(self, fraction: float, advance: Advance) -> None:
        advance((fraction - self._reported_fraction) * sum(self.bundle.values()))
        self._reported_fraction = fraction

    def close(self) -> None:
        self._executor.shutdown(kill_workers=True)
        self._parent_end.close()
        self._worker_end.close()


class WorkerPool:
    """A `BatchRunner` that starts only as many workers as the files justify, and reuses them between calls."""

    def __init__(self, job: ScoringJob, core_count: int, expected_sizes: FileSizes) -> None:
        self._job, self._core_count = job, core_count
        self._workers: list[_WorkerProcess] = []
        self._failed_start_count = 0  # since a worker last started a bundle
        if expected_sizes and job.options.engine == "numba":
            job.prepare_plan()  # the first run compiles the engine, which must not happen in every worker

    def score_files(self, sizes: FileSizes, advance: Advance) -> Iterator[tuple[Path, FileResult] | None]:
        useful_count = 2 + sum(sizes.values()) // _MIN_BYTES_PER_WORKER + len(sizes) // _MIN_FILES_PER_WORKER
        worker_count = min(self._core_count, len(sizes), useful_count)
        queue = deque(bundle_files(sizes, worker_count))
        while queue or any(worker.bundle for worker in self._workers):
            self._dispatch_bundles(queue, worker_count)
            workers = {worker.future: worker for worker in self._workers if worker.future}
            done, _ = wait(workers, _POLL_INTERVAL_S, FIRST_COMPLETED)
            for worker in workers.values():
                worker.poll_progress(advance)
            scored = [pair for call in done for pair in self._collect_results(workers[call], call, queue, advance)]
            self._dispatch_bundles(queue, worker_count)  # so that no worker idles while the caller handles the results
            yield from scored
            yield None

    def close(self) -> None:
        while self._workers:
            self._workers.pop().close()

    def _dispatch_bundles(self, queue: deque[FileSizes], worker_count: int) -> None:
        """Submit bundles from `queue` to idle workers, and start up to `worker_count` workers if bundles remain."""
        for worker in self._workers[:worker_count]:
            if queue and worker.future is None:
                try:
                    worker.submit_bundle(queue[0], self._core_count // worker_count)
                    queue.popleft()
                except BrokenExecutor:  # it died while idle, so no file is the cause
                    self._remove_worker(worker)
        while queue and len(self._workers) < worker_count:
            try:
                with _defer_interrupts():
                    self._workers.append(_WorkerProcess(self._job))
            except OSError as error:
                raise MskacnnError(f"{_START_ERROR} The system says: {error}.") from error

    def _collect_results(
        self, worker: _WorkerProcess, future: Future, queue: deque[FileSizes], advance: Advance
    ) -> list[tuple[Path, FileResult]]:
        """Return the results of the finished `future`. If `worker` died, fail its only file or requeue its files."""
        bundle = worker.bundle
        if worker.has_started_bundle:
            self._failed_start_count = 0
        if not isinstance(future.exception(), BrokenExecutor):
            worker.finish_bundle(advance)
            return list(zip(bundle, future.result() or [], strict=True))

        self._remove_worker(worker)
        if worker.has_started_bundle and len(bundle) == 1:
            worker.finish_bundle(advance)
            return [(path, FileResult.from_error(path, f"{path}: {_CRASH_ERROR}")) for path in bundle]
        self._failed_start_count += not worker.has_started_bundle
        if self._failed_start_count >= self._core_count + _EXTRA_START_ATTEMPTS:
            raise MskacnnError(_START_ERROR)
        queue.extendleft({path: size} for path, size in bundle.items())  # singly, to isolate the file that crashes
        return []

    def _remove_worker(self, worker: _WorkerProcess) -> None:
        self._workers.remove(worker)
        worker.close()
