"""Batch scoring on a Dask cluster whose machines see the files at the same paths. This is the adapter for Dask."""

import logging
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from mskacnn.errors import MskacnnError, require_extra
from mskacnn.reports.rows import escape_surrogates
from mskacnn.scoring import Plan
from mskacnn.workflows.batch.job import Advance, FileResult, FileSizes, ScoringJob, bundle_files, score_file
from mskacnn.workflows.batch.resume import compute_source_digest

_log = logging.getLogger(__name__)

_CONNECT_TIMEOUT_S = 10
_POLL_INTERVAL_S = 0.02
_MAX_PENDING_BUNDLES = 2000  # a scheduler slows down if a whole archive is submitted at once

_plan_cache: dict[str, Plan] = {}  # on a Dask worker: the prepared plan of the latest job


def _score_on_worker(paths: list[Path], directory: Path, job: ScoringJob, source_digest: str) -> list[FileResult]:
    """Score `paths`, relative to the client's working `directory`, if this worker runs the client's code."""
    if source_digest != compute_source_digest():
        raise MskacnnError("The cluster runs another version of mskacnn. Install the same one on every machine.")
    key = f"{job.plan.sha256} {job.plan.name} {job.options.engine}"
    if (plan := _plan_cache.get(key)) is None:
        _plan_cache.clear()
        plan = _plan_cache[key] = job.prepare_plan()
    return [_replace_file_name(score_file(directory / path, plan, job), escape_surrogates(path)) for path in paths]


def _replace_file_name(result: FileResult, file: str) -> FileResult:
    """Replace the worker's absolute path in `result` with `file`, the path as the user gave it."""
    if scored := result.scored:
        points = tuple(replace(point, reason=point.reason.replace(scored.file, file)) for point in scored.part.points)
        scored.file, scored.part = file, replace(scored.part, points=points)
    return result


class DaskRunner:
    """A `BatchRunner` for the scheduler at `address`. It raises `MskacnnError` if the cluster is unusable."""

    def __init__(self, job: ScoringJob, address: str) -> None:
        require_extra("dask", "--scheduler")
        import distributed

        logging.getLogger("distributed.client").setLevel(logging.CRITICAL)  # its errors are reported as exceptions
        self._address = address
        try:
            self._client = distributed.Client(address, timeout=_CONNECT_TIMEOUT_S, set_as_default=False)
        except (OSError, ValueError, RuntimeError) as error:
            raise self._build_cluster_error(error) from error
        self._thread_count = sum(self._client.nthreads().values())
        if not self._thread_count:
            _log.warning("The cluster has no workers yet. Waiting for one.")
        self._job_future = self._client.submit(_return_job, job, pure=False)  # sent once, and outlives any worker

    def score_files(self, sizes: FileSizes, advance: Advance) -> Iterator[tuple[Path, FileResult] | None]:
        retry_paths: list[Path] = []
        for bundle, results in self._run_bundles(bundle_files(sizes, self._thread_count)):
            if results is None:
                retry_paths += bundle
            else:
                yield from zip(bundle, results, strict=True) if bundle else [None]
            advance(sum(bundle.values()))
        # Dask fails every task that a dying worker held, so each of those files is retried alone.
        for path in retry_paths:
            message = f"{path}: the cluster's workers die on it. The file is damaged, or needs more memory."
            for bundle, results in self._run_bundles(iter([{path: sizes[path]}])):
                yield (path, results[0] if results else FileResult.from_error(path, message)) if bundle else None

    def _run_bundles(self, queue: Iterator[FileSizes]) -> Iterator[tuple[FileSizes, list[FileResult] | None]]:
        """Yield each bundle with its results, or with None if its worker died. Yield an empty bundle while waiting."""
        import distributed

        bundle_by_key: dict[str, FileSizes] = {}

        def submit_bundle(bundle: FileSizes) -> Any:
            arguments = list(bundle), Path.cwd(), self._job_future, compute_source_digest()
            future = self._client.submit(_score_on_worker, *arguments, pure=False)
            bundle_by_key[future.key] = bundle
            return future

        try:
            running = distributed.as_completed(loop=self._client.loop)  # `Client.loop` is undocumented
            running.update(map(submit_bundle, islice(queue, _MAX_PENDING_BUNDLES)))
            while bundle_by_key:
                if not running.has_ready():
                    time.sleep(_POLL_INTERVAL_S)
                    yield {}, []
                    continue
                future = next(running)
                running.update(map(submit_bundle, islice(queue, 1)))
                try:
                    results = future.result()
                except distributed.KilledWorker:
                    results = None
                yield bundle_by_key.pop(future.key), results
        except MskacnnError:
            raise
        except Exception as error:  # Dask re-raises any remote exception
            raise self._build_cluster_error(error) from error

    def _build_cluster_error(self, error: BaseException) -> MskacnnError:
        return MskacnnError(
            f"The Dask cluster at {self._address} cannot be used ({str(error)[:200] or type(error).__name__}). "
            "Check the address, such as tcp://HOST:8786, that it is running, and that its machines have mskacnn."
        )

    def close(self) -> None:
        self._client.close()


def _return_job(job: ScoringJob) -> ScoringJob:
    """Make `job` the result of a task, which Dask keeps in the cluster and can recompute."""
    return job
