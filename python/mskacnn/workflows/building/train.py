"""`train`: fit a network to labelled examples, learn its limits, and optionally cross-validate it by bearing."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from mskacnn.errors import ModelError, OutputError, UsageError
from mskacnn.files import check_writable, exists
from mskacnn.frozen import TrainedModel
from mskacnn.frozen.trained import FOLDABLE_ARCHITECTURES
from mskacnn.journal.queries import Selection
from mskacnn.journal.records import BAD
from mskacnn.quality.journalled_parts import JournalledParts, read_journalled_parts
from mskacnn.recordings import ReadOptions
from mskacnn.scoring.metrics import compute_balanced_accuracy
from mskacnn.text_format import format_list
from mskacnn.training import Example, TrainingOptions, train_network
from mskacnn.training.design import design_model, fit_window_to_speed, get_design_warning
from mskacnn.training.examples import (
    find_dataset_flaws,
    find_single_bearing_classes,
    split_bearing_folds,
    split_validation,
)
from mskacnn.training.trainer import compute_window_confusion
from mskacnn.workflows.building import calibration

_log = logging.getLogger(__name__)


def check_model_output(path: Path) -> None:
    """Raise `OutputError` unless `path` is writable and is new or a trained model. Recordings are HDF5 files too."""
    try:
        if exists(path):
            TrainedModel.read(path)
    except ModelError as error:
        raise OutputError(f"{path}: exists and is not a trained model, so it is kept. Name a new .h5 file.") from error
    check_writable(path)


def build_model(
    examples: Sequence[Example],
    options: TrainingOptions,
    *,
    reading: ReadOptions | None = None,
    cross_validate: bool = False,
) -> TrainedModel:
    """Train on all `examples` as `options` specify, and return the model with limits from the good examples.

    `cross_validate` trains once more for each fold, to measure the accuracy on unseen bearings. The model stores the
    sensitivity and trim of `reading`, or else those that all examples were read with. Raise `TrainingError` if the
    examples cannot be trained on.
    """
    options = fit_window_to_speed(examples, options)
    metadata, front_end = design_model(examples, options)
    folds = list(split_bearing_folds(examples)) if cross_validate else []
    for warning in filter(None, [*find_dataset_flaws(examples), get_design_warning(metadata, front_end)]):
        _log.warning(f"Note: {warning}")

    trained = train_network(examples, options)
    settings = calibration.get_read_settings(reading or ReadOptions(), [example.read_options for example in examples])
    trained = calibration.replace_metadata(trained, **settings)
    if metadata.architecture in FOLDABLE_ARCHITECTURES:
        good_examples = [example for example in examples if example.label == metadata.good_class]
        converted = [example.convert_to(metadata.sample_rate_hz, metadata.unit) for example in good_examples]
        _, held_out = split_validation(converted, options.kept_back_share, metadata.window_samples)
        trained = calibration.learn_limits(calibration.calibrate_mixing_threshold(trained, held_out), good_examples)
    if not folds:
        return trained

    confusion = np.zeros((len(metadata.classes),) * 2, int)
    for number, (training, test) in enumerate(folds, 1):
        _log.info(f"Cross-validation: fold {number} of {len(folds)}")
        model = train_network(training, replace(options, sample_rate_hz=metadata.sample_rate_hz))
        indices = [metadata.classes.index(name) for name in model.metadata.classes]
        confusion[np.ix_(indices, indices)] += compute_window_confusion(model, test)
    validation = {
        "unseen_bearings_balanced_accuracy": compute_balanced_accuracy(confusion),
        "unseen_bearings_confusion": confusion.tolist(),
        "folds": len(folds),
        "single_bearing_classes": find_single_bearing_classes(examples),
        "bearings_named": all(example.bearing for example in examples),
    }
    return calibration.replace_metadata(trained, validation=trained.metadata.validation | validation)


def select_training_parts(journal: Path, selection: Selection, latest: int, channels: Sequence[str]) -> JournalledParts:
    """Return the journal's parts that have a class. Raise `UsageError` if they have more than one point."""
    parts = read_journalled_parts(journal, selection, max_count=latest, with_faulty=True, channels=channels)
    if len(channels := sorted({row.channel or "" for row in parts.rows})) > 1:
        raise UsageError(f"{journal}: has the points {format_list(channels)}, and a model is for one. Give --channel.")
    if bad_count := sum(row.label == BAD for row in parts.rows):
        _log.warning(f"Left out {bad_count:,} confirmed as bad, because training needs the fault's name.")
    return replace(parts, rows=[row for row in parts.rows if row.label != BAD])


def clamp_to_served_limits(
    trained: TrainedModel, examples: Sequence[Example], parts: JournalledParts, accepted_db: float
) -> TrainedModel:
    """Bound the limits of `trained` by those that the journal was served with. `examples` match `parts.rows`."""
    if trained.metadata.reference is None:
        return trained
    good_class, pairs = trained.metadata.good_class, zip(parts.rows, examples, strict=True)
    confirmed = [example for row, example in pairs if example.label == good_class and row.columns["confirmed"]]
    confirmed_model = calibration.learn_limits(trained, confirmed, keep_outliers=True)
    return parts.clamp_limits("", trained, confirmed_model, accepted_db)
