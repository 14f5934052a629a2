"""`adapt`: transfer a model to a new condition by adaptive batch normalization (AdaBN) on unlabelled recordings."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path

import numpy as np
from msgspec import structs

from mskacnn.engine import Model
from mskacnn.errors import TrainingError
from mskacnn.frozen import ModelMetadata, TrainedModel
from mskacnn.recordings import ReadOptions
from mskacnn.recordings.parts import find_parts
from mskacnn.training import Example, adapt_batch_norm
from mskacnn.training.examples import check_learnable, check_sample_count
from mskacnn.workflows.building.calibration import cut_example_windows, get_read_settings, learn_limits

_ADAPTATION_WINDOW_COUNT = 1024
_MAX_MAJORITY_FRACTION = 0.8
_MIN_AGREEMENT = 0.75
_MIN_GOOD_FRACTION = 0.9
_REMEDY = (
    "AdaBN needs a mix of good and faulty parts. Without one, the model would be no better than guessing. "
    "With good parts only, use `mskacnn commission --healthy`."
)


@dataclass(frozen=True)
class Adaptation:
    """The adapted model, with its predictions before and after the adaptation."""

    model: TrainedModel
    before: np.ndarray  # [recording, class]: the fraction of windows in each predicted class
    after: np.ndarray


def load_unlabelled_examples(paths: Sequence[Path], metadata: ModelMetadata, options: ReadOptions) -> list[Example]:
    """Read the one channel of each recording in `paths`. The sensitivity and trim default to those of `metadata`."""
    examples, sample_count, metadata = [], 0, structs.replace(metadata, **get_read_settings(options))
    for part in find_parts(paths, options):
        file = part.open()
        recording = file.get_single_recording()  # a model is for one sensor
        read_options = replace(file.options, sensitivity_mv_per_g=metadata.sensitivity_mv_per_g)
        if not part.has_own_trim:
            read_options = replace(read_options, start_s=metadata.start_s, stop_s=metadata.stop_s)
        recording = recording.to_memory(read_options.start_s, read_options.stop_s)
        examples.append(Example.from_recording(recording, "", None, read_options))
        check_sample_count(sample_count := sample_count + len(examples[-1].samples))
    if not examples:
        raise TrainingError(f"{paths[0]}: holds no recordings. Name the files from the new condition.")
    return examples


def adapt_model(trained: TrainedModel, examples: Sequence[Example], options: ReadOptions, seed: int) -> Adaptation:
    """Re-estimate the batch normalization statistics on `examples`, which were read with `options`.

    The limits are learned from the recordings that are classified as good both before and after. Raise
    `TrainingError` if the model has no network, or if the recordings are essentially of one class.
    """
    metadata, rng = trained.metadata, np.random.default_rng(seed)
    if not metadata.faults:
        raise TrainingError("The model has no network to adapt. Commission it again with the new good parts.")
    for example in examples:
        check_learnable(example, metadata.window_samples / metadata.sample_rate_hz)
    windows = [cut_example_windows(example, metadata) for example in examples]
    before = _compute_class_fractions(trained, windows)
    labels, majority_index = before.argmax(axis=1), before.mean(axis=0).argmax()
    majority_fraction = before[:, majority_index].mean()
    if len(set(labels)) == 1 or majority_fraction > _MAX_MAJORITY_FRACTION:
        raise TrainingError(
            f"These recordings are essentially one class: {majority_fraction:.0%} of their windows look like "
            f"{metadata.classes[majority_index]}. {_REMEDY}"
        )

    # Training used balanced classes, so the windows for the statistics are sampled likewise.
    weights = 1 / np.bincount(labels)[labels]
    indices = rng.choice(len(examples), _ADAPTATION_WINDOW_COUNT, p=weights / weights.sum())
    sampled_windows = np.stack([windows[index][rng.integers(len(windows[index]))] for index in indices])
    adapted = adapt_batch_norm(trained, sampled_windows)
    after = _compute_class_fractions(adapted, windows)
    if (agreement := after.max(axis=1).mean()) < _MIN_AGREEMENT:
        raise TrainingError(
            f"After adaptation only {agreement:.0%} of a recording's windows agree, as happens when the recordings "
            f"are essentially one class or from a very different rig. {_REMEDY}"
        )

    is_good = np.minimum(before, after) >= _MIN_GOOD_FRACTION
    good_examples = [] if metadata.good_index is None else list(compress(examples, is_good[:, metadata.good_index]))
    speeds = [example.rpm for example in examples if example.rpm]
    label_counts = Counter(metadata.classes[index] for index in after.argmax(axis=1))
    new_metadata = structs.replace(
        metadata,
        **get_read_settings(options, [example.read_options for example in examples]),
        rpm_range=(min(speeds), max(speeds)) if speeds else metadata.rpm_range,
        trained_on=metadata.trained_on | {"adapted_to_model_labelled": label_counts},
        validation={},  # the old results were for other statistics
    )
    return Adaptation(learn_limits(replace(adapted, metadata=new_metadata), good_examples), before, after)


def _compute_class_fractions(trained: TrainedModel, windows: Sequence[np.ndarray]) -> np.ndarray:
    """Return `[recording, class]`: the fraction of each recording's `windows` that is predicted as each class."""
    model = Model.from_trained(trained)
    counts = [np.bincount(model.predict(batch).argmax(axis=1), minlength=len(model.classes)) for batch in windows]
    return np.array([count / count.sum() for count in counts])
