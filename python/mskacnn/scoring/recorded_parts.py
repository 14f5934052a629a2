"""Scoring a recorded file as one part."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor
from dataclasses import replace
from pathlib import Path

import numpy as np

from mskacnn.errors import RecordingError
from mskacnn.recordings import ReadOptions, Recording, RecordingFile, open_recordings
from mskacnn.recordings.parts import ListedPart
from mskacnn.scoring.part_scorer import PartScorer
from mskacnn.scoring.plan import Plan
from mskacnn.scoring.plan_file import PlanSource, load_plan
from mskacnn.scoring.results import PartResult, PlanMetadata, WindowResult
from mskacnn.scoring.setup import PartSetup, Signal


def score_part(path: Path | str, model: PlanSource, options: ReadOptions | None = None) -> PartResult:
    """Score the file at `path`, read with `options`, against `model`: anything that `load_plan` accepts.

    Raise an `MskacnnError` if the file or the model cannot be read.
    """
    plan, options = load_plan(model), options or ReadOptions()
    plan.check_options(options)
    return score_recording_file(open_part(Path(path), options, plan.metadata), plan)


def open_part(path: Path, options: ReadOptions, plan: PlanMetadata) -> RecordingFile:
    """Open the channels of `path` that `plan` needs. Raise `RecordingError` if it is unreadable or has no vibration."""
    file = open_recordings(path, options, points=plan.points)
    if not (file.refused or plan.points):
        file.require_recordings()
    return file


def build_part_setup(file: RecordingFile) -> PartSetup:
    """Return the setup whose signals are the file's `recordings`, then its `speeds`, then its `refused` channels."""
    options = file.options
    signals = [_to_signal(recording, options) for recording in (*file.recordings, *file.speeds)]
    if file.refused:
        group_by_name = {file.get_channel_name(channel): channel.group for channel in file.channels}
        signals += [
            Signal(
                name=name,
                step=group_by_name.get(name, ""),
                sample_rate_hz=0.0,
                error=message.removeprefix(f"{file.path}: channel {name!r}: "),
            )
            for name, message in file.refused.items()
        ]
    return PartSetup(tuple(signals), file.serial, options.start_s, options.stop_s)


def _to_signal(recording: Recording, options: ReadOptions) -> Signal:
    return Signal(
        name=recording.channel,
        step=recording.group,
        sample_rate_hz=recording.sample_rate_hz,
        unit=recording.unit,
        sensitivity_mv_per_g=recording.sensitivity_mv_per_g or options.sensitivity_mv_per_g,
        rpm=recording.rpm,
        simulated=recording.simulated,
        doubt=f"It cannot pass, because {recording.defect}" if recording.defect else "",
        is_disputed=recording.is_disputed,
    )


def score_recording_file(
    file: RecordingFile,
    plan: Plan,
    *,
    chunks: Iterable[tuple[int, np.ndarray]] | None = None,
    on_windows: Callable[[int, list[WindowResult]], object] = lambda index, windows: None,
    executor: Executor | None = None,
) -> PartResult:
    """Score `file` in one pass and bounded memory. `chunks` replaces its own; indices refer to `file.recordings`."""
    scorer = PartScorer(plan, build_part_setup(file), executor)
    remaining_samples = [recording.sample_count for recording in (*file.recordings, *file.speeds)]
    for index, chunk in read_part_chunks(file, chunks):
        windows = scorer.push(index, chunk)
        remaining_samples[index] -= len(chunk)
        if index < len(file.recordings):
            on_windows(index, windows)
            if not remaining_samples[index]:  # a file may have thousands of channels in sequence
                on_windows(index, scorer.close_channel(index))
    return scorer.finish()[1]


def score_listed_part(part: ListedPart, plan: Plan) -> PartResult:
    return score_recording_file(open_listed_part(part, plan), plan)


def open_listed_part(part: ListedPart, plan: Plan) -> RecordingFile:
    file = part.open(plan.metadata.points)
    if part.has_own_trim:
        # A manifest row's trim replaces both ends of the model's, since it may select any section of a recording.
        file.options = replace(file.options, start_s=file.options.start_s or 0.0, stop_s=file.options.stop_s or np.inf)
    return file


def read_part_chunks(
    file: RecordingFile, chunks: Iterable[tuple[int, np.ndarray]] | None = None
) -> Iterator[tuple[int, np.ndarray]]:
    """Yield `(signal index, chunk)`, speeds first. Raise `RecordingError` if a channel lacks its declared length."""
    yield from enumerate((speed.read() for speed in file.speeds), len(file.recordings))
    counts = [0] * len(file.recordings)
    for index, chunk in (file.chunks() if chunks is None else chunks) if counts else ():
        counts[index] += len(chunk)
        yield index, chunk
    for recording, count in zip(file.recordings, counts, strict=True):
        if count != recording.sample_count:
            raise RecordingError(
                f"{file.path}: channel {recording.channel!r} does not hold the {recording.sample_count:,} samples "
                "that it declares. Copy the file again from its source."
            )
