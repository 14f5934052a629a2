"""`score_files`: find the files of a batch, score those that have no reusable result, and write the output."""

import logging
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext, suppress
from pathlib import Path
from typing import Protocol

from mskacnn.errors import OutputError, UsageError
from mskacnn.files import check_output_name
from mskacnn.progress import track_progress
from mskacnn.recordings import list_candidates, log_skipped_files
from mskacnn.reports import Row
from mskacnn.reports.result_files import ResultFile, build_row_with_windows
from mskacnn.reports.rows import iter_entries
from mskacnn.scoring import PlanSource, load_plan
from mskacnn.text_format import format_count
from mskacnn.workflows.batch.file_state import FileState, find_files_open_for_writing, read_file_state
from mskacnn.workflows.batch.job import (
    LARGE_FILE_BYTES,
    Advance,
    FileResult,
    FileSizes,
    ScoreOptions,
    ScoringJob,
    score_file,
)
from mskacnn.workflows.batch.resume import ResumeFile

_log = logging.getLogger(__name__)

_NO_RECORDINGS_MESSAGE = "holds no recordings; results, manifests and notes are left out. Check the path."

type Paths = Iterable[Path | str] | Path | str


class BatchRunner(Protocol):
    """A back end that scores files: this process, worker processes or a Dask cluster."""

    def score_files(self, sizes: FileSizes, advance: Advance) -> Iterator[tuple[Path, FileResult] | None]:
        """Yield each file's result in any order, and None periodically while waiting. `advance` receives bytes."""

    def close(self) -> None: ...


class _InProcessRunner:
    """The runner for a single file, which does not justify a worker process: a crash can affect no other file."""

    def __init__(self, job: ScoringJob, core_count: int) -> None:
        self._job, self._core_count = job, core_count

    def score_files(self, sizes: FileSizes, advance: Advance) -> Iterator[tuple[Path, FileResult]]:
        plan = self._job.prepare_plan()
        if sizes:  # empty if the result is reused
            ((path, size),) = sizes.items()
            threads = self._core_count if size >= LARGE_FILE_BYTES else 1
            yield path, score_file(path, plan, self._job, lambda fraction: advance(fraction * size), threads)

    def close(self) -> None:
        pass


class Batch:
    """The validated inputs, job and output that `score_files` and `watch_files` have in common."""

    def __init__(
        self, paths: Paths, model: PlanSource, options: ScoreOptions | None, output: Path | str | None
    ) -> None:
        self.paths = [Path(path) for path in ([paths] if isinstance(paths, Path | str) else paths)]
        self._options = options = options or ScoreOptions()
        self.output = None if output is None else ResultFile(Path(output), windows=options.windows)
        self.plan = load_plan(model)
        self.plan.warn_if_unfit()
        self.job = ScoringJob.from_plan(self.plan, options)
        if self.output:
            check_output_name(self.output.path)
            self.job = self.job.with_output(self.output)
            if _read_identity(self.output.path) in {_read_identity(path) for path in self.paths} - {None}:
                raise OutputError(f"{output}: is also an input, which is never overwritten. Choose another name.")
            self.output.check_replaceable()

    def read_input_states(self, candidates: list[Path]) -> dict[Path, FileState | None]:
        """Return the states of `candidates`, except the output file and the target of redirected standard output."""
        output_identities = {_read_identity(self.output.path) if self.output else None}
        with suppress(OSError, ValueError, AttributeError):
            output_identities.add(_read_identity(sys.stdout.fileno()))
        output_identities.discard(None)
        states = ((path, read_file_state(path)) for path in candidates)
        return {path: state for path, state in states if not (state and state.identity in output_identities)}

    def start_runner(self, workers: int | None, scheduler: str | None, expected_sizes: FileSizes) -> BatchRunner:
        """Connect to the Dask cluster at `scheduler`, or else create a pool of at most `workers` processes."""
        if scheduler:
            from mskacnn.workflows.batch.cluster import DaskRunner

            return DaskRunner(self.job, scheduler)
        from mskacnn.workflows.batch.pool import WorkerPool

        return WorkerPool(self.job, workers or os.process_cpu_count() or 1, expected_sizes)

    def write_output(self, results: Iterable[FileResult]) -> None:
        if self.output:
            self.output.write([result.scored for result in results if result.scored], self.plan)

    def build_rows(self, results: Iterable[FileResult]) -> list[Row]:
        entries = iter_entries((result.scored for result in results if result.scored), self.plan.metadata)
        with_windows = self._options.windows and not self.output
        return [build_row_with_windows(entry) if with_windows else entry.row for entry in entries]


def score_files(
    paths: Paths,
    model: PlanSource,
    options: ScoreOptions | None = None,
    *,
    output: Path | str | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
) -> list[Row]:
    """Score the files and directories in `paths`, and return a row for each file and channel, in input order.

    `model` is a plan or a model, as for `load_plan`, and `options` say how to read the files. A file that cannot be
    scored gets an `error` row, and one that is not a recording is logged and skipped. With `output`, the rows are
    also written to that file, and an interrupted call can be resumed. `workers` is the number of cores to use, by
    default all; `scheduler` is the address of a Dask cluster to use instead.

    Raise `UsageError` for invalid arguments, `ModelError` for an unusable model, and `OutputError` for `output`.
    """
    batch = Batch(paths, model, options, output)
    if not batch.paths:
        raise UsageError("`paths` is empty, so there is nothing to score. Name a file or a directory.")
    candidates, skipped = list_candidates(batch.paths)
    files = batch.read_input_states(candidates)
    results = _build_failures(find_files_open_for_writing(files), "is still being written. Wait, or use --watch.")
    with ExitStack() as stack:
        resume_file = None
        if batch.output:
            resume_file = stack.enter_context(closing(ResumeFile(batch.output.path, batch.job)))
            if reused := {path: result for path in files if (result := resume_file.get_if_unchanged(path))}:
                _log.info(f"Resuming: {len(reused):,} of {len(files):,} files are scored already.")
                results = reused | results
        sizes = {path: state.size if state else 0 for path, state in files.items() if path not in results}
        if len(files) == 1 and not scheduler:
            runner: BatchRunner = _InProcessRunner(batch.job, workers or os.process_cpu_count() or 1)
        else:
            runner = stack.enter_context(closing(batch.start_runner(workers, scheduler, sizes)))
        with _open_progress_bar(sizes) as advance:
            for path, result in filter(None, runner.score_files(sizes, advance)):
                results[path] = result
                if resume_file:
                    resume_file.append(path, result)
        runner.close()  # frees the workers' memory before the output is written
        log_skipped_files(skipped | {path: results[path].skipped_kind for path in files if results[path].skipped_kind})
        ordered = [results[path] for path in files if results[path].scored]
        ordered = ordered or list(_build_failures(batch.paths, _NO_RECORDINGS_MESSAGE).values())
        batch.write_output(ordered)
        if resume_file:
            resume_file.discard()
    return batch.build_rows(ordered)


def _build_failures(paths: Iterable[Path], cause: str) -> dict[Path, FileResult]:
    return {path: FileResult.from_error(path, f"{path}: {cause}") for path in paths}


def _open_progress_bar(sizes: FileSizes) -> AbstractContextManager[Advance]:
    total_bytes = sum(sizes.values())
    if len(sizes) <= 1 and total_bytes < LARGE_FILE_BYTES:  # finished before a bar could be drawn
        return nullcontext(lambda amount: None)
    return track_progress(f"Scoring {format_count(len(sizes), 'file')}", max(total_bytes, 1))


def _read_identity(file: Path | int) -> tuple[int, int] | None:
    return state.identity if (state := read_file_state(file)) else None
