"""`watch_files`: score each file that appears in a directory once, after its writer has finished it.

A pass holds only for the content that was scored, so it is withdrawn when the file changes. It is also withdrawn
when a later file with the same serial is rejected.
"""

import logging
import math
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NamedTuple

from mskacnn.errors import OutputError, UsageError
from mskacnn.files import is_directory
from mskacnn.frozen import Verdict
from mskacnn.recordings import list_candidates, log_skipped_files
from mskacnn.reports import Row, ScoredFile
from mskacnn.reports.rows import escape_surrogates
from mskacnn.scoring import PartResult, PlanSource, PointResult
from mskacnn.text_format import normalize_serial
from mskacnn.workflows.batch.file_state import FileState, find_files_open_for_writing, has_changed, read_file_state
from mskacnn.workflows.batch.job import FileResult, FileSizes, ScoreOptions
from mskacnn.workflows.batch.resume import ResumeFile
from mskacnn.workflows.batch.runner import Batch, BatchRunner, Paths

_log = logging.getLogger(__name__)

_UNFINISHED_SETTLE_FACTOR = 6  # multiplies `settle_s` for a file that looks truncated: its writer may only have paused
_IDLE_RATIO = 4  # limits scanning many files, and rewriting a large output, to a fifth of the time each
_POLL_INTERVAL_S = 0.1
_WITHDRAWAL_REASON = (
    "The file changed after it was scored, so its pass is withdrawn. "
    "It is scored again once it is a finished recording; otherwise test the part again."
)

type _Arrival = tuple[float, int]  # when a file's content was first seen, and its modification time in ns


class _PassedFile(NamedTuple):
    state: FileState | None
    arrival: _Arrival
    serial: str
    point_names: list[str]
    stamp: str


class PassedFileTracker:
    """The files whose latest result has a passing point. One suffices, since a file may hold a group per part."""

    def __init__(self) -> None:
        self._passed: dict[Path, _PassedFile] = {}
        self._latest_rejections: dict[str, tuple[_Arrival, Path]] = {}  # by the normalized serial

    def record_result(self, path: Path, result: FileResult, state: FileState | None, seen_s: float = 0.0) -> None:
        """Record the latest `result` of `path`.

        `state` is that of the scored content, or None if that is gone. `seen_s` is when that content was first seen.
        """
        self._passed.pop(path, None)
        if not (part := result.scored and result.scored.part):
            return
        arrival = seen_s, state.modified_ns if state else 0
        if any(point.verdict == Verdict.PASS for point in part.points):
            self._passed[path] = _PassedFile(state, arrival, part.serial, [p.name for p in part.points], result.stamp)
        if (key := normalize_serial(part.serial)) and any(point.cause == "part" for point in part.points):
            self._latest_rejections[key] = max((arrival, path), self._latest_rejections.get(key, (arrival, path)))

    def find_withdrawals(self) -> dict[Path, FileResult]:
        """Return an `error` result for each passed file that has changed or is superseded, until that is recorded."""
        withdrawals = {}
        for path, passed in self._passed.items():
            arrival, rejected_path = self._latest_rejections.get(
                normalize_serial(passed.serial), (passed.arrival, path)
            )
            if has_changed(path, passed.state):
                reason, stamp = _WITHDRAWAL_REASON, ""
            elif rejected_path != path and arrival >= passed.arrival:
                file_name = escape_surrogates(rejected_path.name)
                reason = f"This part was rejected later, in {file_name}, so its pass is withdrawn."
                stamp = passed.stamp  # so that a restarted watch does not score it again
            else:
                continue
            # The serial and the points stay, so that these rows replace the old ones for a consumer keyed by them.
            points = tuple(PointResult.from_error(reason, name=name) for name in passed.point_names)
            withdrawals[path] = FileResult(ScoredFile.from_part(path, PartResult(passed.serial, points)), stamp=stamp)
        return withdrawals


class _ArrivalTracker:
    """The last known `states` of the watched files, and the time at which each unscored file is due."""

    def __init__(self, settle_s: float) -> None:
        self.states: dict[Path, FileState] = {}
        self.seen_s: dict[Path, float] = {}  # when each state was first seen
        self._settle_s = settle_s
        self._due_s: dict[Path, float] = {}
        self._deferred: set[Path] = set()

    def find_ready_files(self, states: dict[Path, FileState | None]) -> FileSizes:
        """Record `states`, and return the unscored files that have settled and are not open for writing."""
        now_s, settled = time.monotonic(), {}
        for path, state in states.items():
            if state is None:
                continue
            if state != self.states.get(path):
                self.states[path], self._due_s[path] = state, now_s + self._settle_s
                self.seen_s[path] = now_s
                self._deferred.discard(path)
            elif self._due_s.get(path, math.inf) <= now_s:
                settled[path] = state
        open_files = find_files_open_for_writing(settled)
        return {path: state.size for path, state in settled.items() if path not in open_files}

    def accept_result(self, path: Path, result: FileResult) -> bool:
        """Return whether `result` is final for the file's content. A file that looks unfinished is deferred once."""
        if has_changed(path, self.states[path]):
            return False
        if result.may_be_unfinished and path not in self._deferred:
            self._deferred.add(path)
            self._due_s[path] = time.monotonic() + (_UNFINISHED_SETTLE_FACTOR - 1) * self._settle_s
            return False
        del self._due_s[path]
        return True


class _WatchOutput:
    """The output file and the resume file of a watch."""

    def __init__(self, batch: Batch, resume_file: ResumeFile | None) -> None:
        self._batch, self._resume_file = batch, resume_file
        self._results = dict(resume_file.previous_results) if resume_file else {}
        self._is_stale, self._has_warned, self._due_s = True, False, 0.0

    def add_results(self, results: dict[Path, FileResult]) -> None:
        if self._resume_file and results:
            self._results |= results  # first, so that a resume file on a full disk leaves no stale pass in the output
            self._is_stale = True
            for path, result in results.items():
                self._resume_file.append(path, result)

    def write(self) -> None:
        if self._is_stale:
            self._batch.write_output(self._results.values())
            self._is_stale = self._has_warned = False

    def write_if_due(self, *, force: bool = False) -> None:
        """Write at a limited rate. An error, such as a spreadsheet's lock, is logged once and does not stop scoring."""
        if (start_s := time.monotonic()) < self._due_s and not force:
            return
        try:
            self.write()
        except OutputError as error:
            if not self._has_warned:
                _log.warning(f"{error} Scoring goes on, and writing will be tried again.")
            self._has_warned = True
        self._due_s = time.monotonic() + _IDLE_RATIO * (time.monotonic() - start_s)


class _DirectoryWatcher:
    """The loop that scores ready files and withdraws outdated passes, also while the workers are busy."""

    def __init__(self, batch: Batch, resume_file: ResumeFile | None, settle_s: float) -> None:
        self._batch, self._min_idle_s = batch, min(settle_s, 1) / 2
        self._arrivals = _ArrivalTracker(settle_s)
        self._passes, self._passes_due_s = PassedFileTracker(), 0.0
        self._output = _WatchOutput(batch, resume_file)
        for path, result in resume_file.previous_results.items() if resume_file else ():
            if (state := read_file_state(path)) and resume_file and resume_file.get_if_unchanged(path):
                self._arrivals.states[path] = state  # without a due time, so it is not scored again
                self._passes.record_result(path, result, state)
            else:
                self._passes.record_result(path, result, None)

    def stream_rows(self, runner: BatchRunner, until: Callable[[], bool]) -> Iterator[list[Row]]:
        for scored in self._poll_results(runner):
            if until():
                break
            if scored and self._accept_result(*scored):
                yield self._batch.build_rows([scored[1]])
            if time.monotonic() >= self._passes_due_s:
                yield from self.withdraw_passes()
        yield from self.withdraw_passes()

    def withdraw_passes(self) -> Iterator[list[Row]]:
        """Write `error` results for the passes that no longer hold, and yield their rows even if writing fails."""
        start_s = time.monotonic()
        withdrawals = self._passes.find_withdrawals()
        self._passes_due_s = time.monotonic() + max(_POLL_INTERVAL_S, _IDLE_RATIO * (time.monotonic() - start_s))
        rows_by_file = (self._batch.build_rows([result]) for result in withdrawals.values())
        try:
            self._output.add_results(withdrawals)
            if withdrawals:
                self._output.write_if_due(force=True)
        except OutputError:
            yield from rows_by_file
            raise
        for path, result in withdrawals.items():  # only after writing, so that a KeyboardInterrupt loses none
            self._passes.record_result(path, result, None)
        yield from rows_by_file

    def close(self) -> None:
        try:
            self._output.add_results(self._passes.find_withdrawals())
        finally:
            self._output.write()

    def _poll_results(self, runner: BatchRunner) -> Iterator[tuple[Path, FileResult] | None]:
        """Scan the directories forever. Yield each ready file's result, and None periodically in between."""
        previously_skipped: dict[Path, str] = {}
        while True:
            start_s = time.monotonic()
            candidates, skipped = list_candidates(self._batch.paths)
            log_skipped_files({path: kind for path, kind in skipped.items() if path not in previously_skipped})
            previously_skipped = skipped
            ready = self._arrivals.find_ready_files(self._batch.read_input_states(candidates))
            idle_s = max(self._min_idle_s, _IDLE_RATIO * (time.monotonic() - start_s))
            yield from runner.score_files(ready, lambda amount: None)
            self._output.write_if_due()
            for _ in range(sleep_count := math.ceil(idle_s / _POLL_INTERVAL_S)):
                time.sleep(idle_s / sleep_count)
                yield None

    def _accept_result(self, path: Path, result: FileResult) -> bool:
        """Record `result` if it is final and belongs to a recording, and return whether it was recorded."""
        if not self._arrivals.accept_result(path, result):
            return False
        if not result.scored:
            log_skipped_files({path: result.skipped_kind})
            return False
        self._passes.record_result(path, result, self._arrivals.states[path], self._arrivals.seen_s[path])
        self._output.add_results({path: result})
        return True


def watch_files(
    paths: Paths,
    model: PlanSource,
    options: ScoreOptions | None = None,
    *,
    output: Path | str | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    settle_s: float = 5.0,
    until: Callable[[], bool] = lambda: False,
) -> Generator[list[Row]]:
    """Yield the rows of each present or future file in the directories `paths`, until closed or `until()` is true.

    A file is scored once it has not changed for `settle_s` seconds, and again after a change. If it had passed, it
    first gets `error` rows that withdraw the pass. With `output`, that file holds all rows so far, and a later call
    skips the files that were scored. The other parameters and the errors are those of `score_files`.
    """
    batch = Batch(paths, model, options, output)
    for path in batch.paths:
        if not is_directory(path):
            raise UsageError(f"{path}: is not a directory. Give --watch the directory that the files are written to.")
    with ExitStack() as stack:
        resume_file = None
        if batch.output:
            resume_file = stack.enter_context(closing(ResumeFile(batch.output.path, batch.job)))
            if not resume_file.previous_results:
                resume_file.rotate_output()
        watcher = stack.enter_context(closing(_DirectoryWatcher(batch, resume_file, settle_s)))
        yield from watcher.withdraw_passes()
        runner = stack.enter_context(closing(batch.start_runner(workers, scheduler, {})))
        if not until():
            _log.info(f"Watching {', '.join(map(str, batch.paths))}. Ctrl-C stops.")
            yield from watcher.stream_rows(runner, until)
