"""The unit of work of a batch: its options, the bundling of its files, and the scoring of one file.

A large file is scored on several threads. Reading and the engine both release the GIL.
"""

import copy
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from mskacnn.analysis import kernels
from mskacnn.engine import Model, load_model
from mskacnn.engine.workspace import keep_freed_memory
from mskacnn.errors import ModelError, MskacnnError, RecordingError, UsageError
from mskacnn.recordings import ReadOptions, RecordingFile, identify_non_recording
from mskacnn.reports import ScoredFile
from mskacnn.reports.result_files import ResultFile
from mskacnn.reports.rows import PointTrace, pack_windows
from mskacnn.scoring import Plan, WindowResult
from mskacnn.scoring.recorded_parts import build_part_setup, open_part, score_recording_file
from mskacnn.workflows.batch.file_state import compute_file_stamp, read_file_state

LARGE_FILE_BYTES = 1 << 24  # a file of at least this size is scored on several threads, and reports progress
_MAX_BUNDLE_FILES = 32
_MAX_BUNDLE_BYTES = LARGE_FILE_BYTES // 2
_MIN_BUNDLES_PER_WORKER = 8
_PREFETCH_CHUNK_COUNT = 3
_MIN_WINDOWS_PER_THREAD = 16  # fewer take less time than waking the thread

type FileSizes = dict[Path, int]  # in bytes
type Advance = Callable[[float], None]  # a progress callback, which receives the amount done since its last call
type _Chunks = Iterator[tuple[int, np.ndarray]]  # the index of a recording, and its next samples


@dataclass(frozen=True, kw_only=True)
class ScoreOptions(ReadOptions):
    """`ReadOptions`, plus the `engine` ("numba" or "tensorflow") and whether to return the results of `windows`."""

    engine: str = "numba"
    windows: bool = False


class FileResult(msgspec.Struct):
    """The outcome for one file. `scored` is None if the file is not a recording."""

    scored: ScoredFile | None
    skipped_kind: str = msgspec.field(default="", name="left_out_as")  # the kind of file, if it is not a recording
    stamp: str = ""  # identifies the scored content; empty if a retry could give another result
    may_be_unfinished: bool = False

    @classmethod
    def from_error(cls, path: Path, message: str) -> Self:
        return cls(ScoredFile.from_error(path, message), may_be_unfinished=True)


@dataclass(frozen=True)
class ScoringJob:
    """The settings that workers receive. `plan` holds the weights, so replacing a model directory has no effect."""

    plan: Plan
    options: ScoreOptions
    needs_evidence: bool = False
    is_resumable: bool = False

    @classmethod
    def from_plan(cls, plan: Plan, options: ScoreOptions) -> Self:
        """Create a picklable job. Raise `UsageError` if `options` do not suit `plan`."""
        plan.check_options(options)
        if options.engine != "numba" and not plan.has_model_directories:
            raise UsageError(f"--engine {options.engine} needs a model directory. Freeze the model first.")
        return cls(plan.map_models(_make_picklable), options)

    def with_output(self, output: ResultFile) -> Self:
        """Return a resumable copy that collects the windows and the evidence that `output` needs."""
        options = replace(self.options, windows=output.needs_windows)
        return replace(self, options=options, needs_evidence=output.needs_evidence, is_resumable=True)

    def prepare_plan(self) -> Plan:
        """Return the plan with its engine loaded and warmed up, so that an engine error is not attributed to a file."""
        plan = self.plan if self.options.engine == "numba" else self.plan.map_models(self._load_with_engine)
        for model in plan.models:
            model.assess(np.zeros((1, model.window_samples), np.float32))
        kernels.load()
        keep_freed_memory()
        return plan

    def _load_with_engine(self, model: Model) -> Model:
        loaded = load_model(str(model.directory), self.options.engine)
        if loaded.sha256 != model.sha256:
            raise ModelError(f"{model.directory}: was replaced while the batch ran. Run the batch again.")
        return loaded


def _make_picklable(model: Model) -> Model:
    """Return a copy of `model` without its TensorFlow graph, which cannot be sent to a worker."""
    return Model(model.metadata, model.network, model.sha256, model.directory and model.directory.resolve())


def bundle_files(sizes: FileSizes, worker_count: int) -> Iterator[FileSizes]:
    """Group small files, to cut a worker's idle time. Large files come first, so that none delays the end."""
    max_file_count = min(len(sizes) // (_MIN_BUNDLES_PER_WORKER * worker_count or 1), _MAX_BUNDLE_FILES)
    bundle: FileSizes = {}
    for path, size in sorted(sizes.items(), key=lambda item: -(item[1] // LARGE_FILE_BYTES)):
        if bundle and (len(bundle) >= max_file_count or sum(bundle.values()) + size > _MAX_BUNDLE_BYTES):
            yield bundle
            bundle = {}
        bundle[path] = size
    if bundle:
        yield bundle


def score_file(path: Path, plan: Plan, job: ScoringJob, advance: Advance | None = None, threads: int = 1) -> FileResult:
    """Score `path` with the `plan` from `job.prepare_plan()`. Any exception becomes an `error` result.

    `advance` receives the fraction of the file that each chunk makes up.
    """
    try:
        if kind := identify_non_recording(path):
            return FileResult(None, skipped_kind=kind)
        return _score_recordings(path, plan, job, advance, threads)
    except MskacnnError as error:
        return FileResult.from_error(path, str(error))
    except Exception as error:  # one malformed file must not abort the batch
        cause = f"{type(error).__name__}: {str(error)[:200]}"
        return FileResult.from_error(path, f"{path}: scoring it failed ({cause}). Try again, then report it.")


def _score_recordings(path: Path, plan: Plan, job: ScoringJob, advance: Advance | None, threads: int) -> FileResult:
    """Score all channels of `path`. Raise `RecordingError` if the file changes meanwhile."""
    state, stamp = read_file_state(path), compute_file_stamp(path) if job.is_resumable else ""
    file = open_part(path, job.options, plan.metadata)
    packed_windows: dict[int, bytearray] = defaultdict(bytearray)

    def collect_windows(index: int, windows: list[WindowResult]) -> None:
        if job.options.windows or job.needs_evidence:
            packed_windows[index] += pack_windows(windows, file.recordings[index].sample_rate_hz)

    with ExitStack() as stack:
        chunks, active_plan, executor = file.chunks(), plan, None
        if threads > 1:
            chunks = _prefetch_chunks(chunks, stack.enter_context(ThreadPoolExecutor(1)))
            if threads > 2:  # one of them is this thread, which measures the values
                active_plan = plan.map_models(lambda model: stack.enter_context(_parallelize_model(model, threads - 1)))
            executor = stack.enter_context(ThreadPoolExecutor(1))
        chunks = _report_progress(chunks, file, advance) if advance else chunks
        part = score_recording_file(file, active_plan, chunks=chunks, on_windows=collect_windows, executor=executor)
    scored = ScoredFile.from_part(path, part, file.skipped)
    for index, windows in packed_windows.items():
        recording = file.recordings[index]
        start_time = recording.start_time.replace(tzinfo=None).isoformat() if recording.start_time else ""
        scored.traces[recording.channel] = PointTrace(bytes(windows), start_time)
    if job.needs_evidence:
        _add_evidence(scored, file, plan)
    if not job.options.windows:
        for trace in scored.traces.values():
            trace.packed_windows = b""
    if read_file_state(path) != state:
        raise RecordingError(f"{path}: changed while it was scored. Wait until it has been written, and try again.")
    lacks_points = len(scored.part.points) > len(file.recordings)
    return FileResult(scored, stamp=stamp, may_be_unfinished=bool(file.defect) or lacks_points)


def _prefetch_chunks(chunks: _Chunks, reader: ThreadPoolExecutor) -> _Chunks:
    """Yield `chunks` while the single thread of `reader` reads ahead."""
    pending = deque(reader.submit(next, chunks, None) for _ in range(_PREFETCH_CHUNK_COUNT))
    while (chunk := pending.popleft().result()) is not None:
        pending.append(reader.submit(next, chunks, None))
        yield chunk


@contextmanager
def _parallelize_model(model: Model, threads: int) -> Iterator[Model]:
    """Yield a copy of `model` whose `assess` splits the windows, which are independent, among `threads` threads."""
    with ThreadPoolExecutor(threads - 1) as executor:

        def assess_windows(windows: ArrayLike) -> np.ndarray:
            windows = np.asarray(windows)
            first, *others = np.array_split(windows, min(threads, len(windows) // _MIN_WINDOWS_PER_THREAD or 1))
            futures = [executor.submit(model.assess, block) for block in others]
            return np.concatenate([model.assess(first), *(future.result() for future in futures)])

        parallel_model = copy.copy(model)
        parallel_model.assess = assess_windows  # type: ignore[method-assign]
        yield parallel_model


def _report_progress(chunks: _Chunks, file: RecordingFile, advance: Advance) -> _Chunks:
    total_samples = sum(recording.sample_count for recording in file.recordings)
    for index, chunk in chunks:
        yield index, chunk
        advance(len(chunk) / total_samples)


def _add_evidence(scored: ScoredFile, file: RecordingFile, plan: Plan) -> None:
    """Attach the report's evidence to `scored.traces`. It takes a second pass: the verdicts select the segments."""
    from mskacnn.reports.evidence import EvidenceCollector

    windows = {name: trace.unpack_windows(len(plan.metadata.classes)) for name, trace in scored.traces.items()}
    signals = zip(file.recordings, build_part_setup(file).signals, strict=False)
    collectors = {
        index: EvidenceCollector(signal, recording.sample_count, windows[signal.name], point, scored.part)
        for index, (recording, signal) in enumerate(signals)
        if (point := plan.find_point(signal))
    }
    for index, chunk in file.chunks() if collectors else ():
        if index in collectors:
            collectors[index].add(chunk)
    for index, collector in collectors.items():
        scored.traces[file.recordings[index].channel].evidence = collector.finish()
