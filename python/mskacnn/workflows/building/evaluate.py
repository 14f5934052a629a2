"""`evaluate`: a model's accuracy on labelled recordings, per window, per recording and per part."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mskacnn.engine import Model
from mskacnn.errors import MskacnnError, RecordingError
from mskacnn.frozen import Reason, TrainedModel, Verdict
from mskacnn.frozen.trained import FOLDABLE_ARCHITECTURES
from mskacnn.journal.records import BAD
from mskacnn.progress import track_progress
from mskacnn.recordings import ManifestRow, ReadOptions, read_manifest
from mskacnn.recordings.parts import ListedPart, group_rows_by_part
from mskacnn.scoring import PartResult, Plan, PlanSource, WindowResult, load_plan
from mskacnn.scoring.metrics import compute_balanced_accuracy, compute_confusion_matrix, compute_part_rates
from mskacnn.scoring.recorded_parts import open_listed_part, score_recording_file
from mskacnn.signals import add_white_noise
from mskacnn.training import Example, build_predictor
from mskacnn.workflows.building.calibration import cut_example_windows

type _Transform = Callable[[np.ndarray], np.ndarray]


class _RowOutcome(NamedTuple):
    """The prediction for one row of the manifest."""

    window_classes: list[int]
    label: str | None
    verdict: Verdict | None  # a network that cannot be frozen gives none
    reason: str | None
    part_verdict: Verdict | None = None
    simulated: bool = False
    fault: str = ""


def evaluate(
    manifest: Sequence[ManifestRow] | Path | str,
    model: PlanSource | TrainedModel,
    options: ReadOptions | None = None,
    *,
    snr_db: float | None = None,
    seed: int = 0,
) -> dict[str, Any]:
    """Score the recordings of `manifest`, read with `options`, and return what `evaluate --format json` prints.

    `model` is a plan or a model, as for `load_plan`, or a trained model. `snr_db` adds white noise, drawn from `seed`,
    at that signal-to-noise ratio. A class that the model lacks counts as wrong, and so does a recording that cannot
    be scored. Raise `MskacnnError` if the manifest, the model or the options are invalid.
    """
    options, rng = options or ReadOptions(), np.random.default_rng(seed)
    rows = read_manifest(manifest, encoding=options.encoding) if isinstance(manifest, Path | str) else manifest
    add_noise = None if snr_db is None else partial(add_white_noise, snr_db=snr_db, rng=rng)
    if isinstance(model, TrainedModel) and model.metadata.architecture not in FOLDABLE_ARCHITECTURES:
        plan, all_metadata = None, [model.metadata]
        evaluate_part = partial(_classify_part, model, build_predictor(model))
    else:
        plan = load_plan(Model.from_trained(model) if isinstance(model, TrainedModel) else model)
        plan.check_options(options)
        all_metadata, evaluate_part = [plan_model.metadata for plan_model in plan.models], partial(_score_part, plan)
    model_classes = list(dict.fromkeys(name for metadata in all_metadata for name in metadata.classes))
    classes = [*model_classes, *sorted({row.label for row in rows} - {*model_classes, BAD})]
    good_classes = {metadata.good_class for metadata in all_metadata}
    training_bearings = {name for metadata in all_metadata for name in metadata.trained_on.get("bearings", ())}

    parts = group_rows_by_part(rows, options)
    outcome_by_row_id: dict[int, _RowOutcome] = {}
    with track_progress("Evaluating", len(parts)) as advance:
        for part in parts:
            try:
                outcomes = evaluate_part(part, add_noise)
            except MskacnnError as error:
                outcomes = [_RowOutcome([], None, Verdict.ERROR, str(error), Verdict.ERROR)] * len(part.rows)
            outcome_by_row_id |= zip(map(id, part.rows), outcomes, strict=True)
            advance(1)

    pairs = [(row, outcome_by_row_id[id(row)]) for row in rows]
    confusion = np.zeros((len(classes),) * 2, int)
    labelled = [(row, outcome) for row, outcome in pairs if row.label in classes]  # the label `bad` names no class
    for row, outcome in labelled:
        true_classes = [classes.index(row.label)] * len(outcome.window_classes)
        confusion += compute_confusion_matrix(true_classes, outcome.window_classes, len(classes))
    verdicts: dict[bool, list[Verdict | None]] = {True: [], False: []}  # by whether the part is good
    for part in parts:
        is_good = all(row.label in good_classes for row in part.rows)
        verdicts[is_good].append(outcome_by_row_id[id(part.rows[0])].part_verdict)
    window_count = int(confusion.sum())
    return {
        "balanced_accuracy": compute_balanced_accuracy(confusion) if window_count else 0.0,
        "window_accuracy": float(np.trace(confusion) / max(window_count, 1)),
        "recording_accuracy": sum(row.label == outcome.label for row, outcome in labelled) / max(len(labelled), 1),
        "windows": window_count,
        "classes": classes,
        "confusion_matrix": confusion.tolist(),
        "faults_covered": [name for name in model_classes if name not in good_classes],
        "snr_db": snr_db,
        "simulated": any(outcome.simulated for _, outcome in pairs),
        "bearings_seen_in_training": sorted({row.bearing for row in rows} & training_bearings),
        "parts": compute_part_rates(verdicts[True], verdicts[False]) if plan is not None else None,
        "recordings": [
            {
                "file": str(row.path),
                "true_label": row.label,
                "label": outcome.label,
                "fault": outcome.fault,
                "verdict": outcome.verdict and outcome.verdict.word,
                "part_verdict": outcome.part_verdict and outcome.part_verdict.word,
                "reason": outcome.reason,
            }
            for row, outcome in pairs
        ],
    }


def _score_part(plan: Plan, part: ListedPart, add_noise: _Transform | None) -> list[_RowOutcome]:
    """Score `part` as `score` does, and return the outcome of each of its manifest rows."""
    file = open_listed_part(part, plan)
    classes_by_channel: dict[str, list[int]] = defaultdict(list)

    def collect_classes(index: int, windows: list[WindowResult]) -> None:
        finite = (window for window in windows if window.reason != Reason.NON_FINITE)
        classes_by_channel[file.recordings[index].channel] += (window.label_index for window in finite)

    signals = (recording.read().astype(np.float32) for recording in file.recordings)
    chunks = enumerate(map(add_noise, signals)) if add_noise else None
    part_result = score_recording_file(file, plan, chunks=chunks, on_windows=collect_classes)
    simulated, outcomes = any(recording.simulated for recording in file.recordings), []
    for row in part.rows:
        points = tuple(point for point in part_result.points if part.find_row(point.name) is row)
        result = PartResult("", points or part_result.points)
        classes = [index for point in result.points for index in classes_by_channel[point.name]]
        label, verdict = result.deciding_point.label or None, result.verdict
        reason = f"{part.path}: {result.reason}" if verdict == Verdict.ERROR else result.reason
        outcomes.append(_RowOutcome(classes, label, verdict, reason, part_result.verdict, simulated, result.fault))
    return outcomes


def _classify_part(
    model: TrainedModel, predict: _Transform, part: ListedPart, add_noise: _Transform | None
) -> list[_RowOutcome]:
    """Classify the rows of `part` with a network that cannot be frozen, and therefore gives no verdicts."""
    metadata, outcomes = model.metadata, []
    sensitivity = part.options.sensitivity_mv_per_g or metadata.sensitivity_mv_per_g
    options = replace(part.options, sensitivity_mv_per_g=sensitivity)
    for row in part.rows:
        example = Example.from_recording(row.load_recording(options), row.label, None, options)
        example = replace(example, samples=add_noise(example.samples)) if add_noise else example
        windows = cut_example_windows(example, metadata)
        if not len(windows := windows[np.isfinite(windows).all(axis=1)]):
            raise RecordingError(f"{example.name}: holds no whole window of finite samples. Leave it out.")
        probabilities = predict(windows)
        label = metadata.classes[probabilities.mean(0).argmax()]
        outcomes.append(_RowOutcome(probabilities.argmax(1).tolist(), label, None, None, None, example.simulated))
    return outcomes
