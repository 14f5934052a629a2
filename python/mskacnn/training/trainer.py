"""Training of a network on labelled recordings, simulated faults or both."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np

from mskacnn.frozen import TrainedModel
from mskacnn.scoring.metrics import compute_balanced_accuracy, compute_confusion_matrix
from mskacnn.signals import cut_windows
from mskacnn.training.architecture import merge_starting_weights
from mskacnn.training.batches import build_batch_sources
from mskacnn.training.design import add_estimated_physics, design_model, fit_window_to_speed
from mskacnn.training.examples import Example, split_validation
from mskacnn.training.inference import build_predictor
from mskacnn.training.options import TrainingOptions

_VALIDATION_BATCHES = 12
_SIMULATED_TEST_WINDOWS = 512


def train_network(examples: Sequence[Example], options: TrainingOptions) -> TrainedModel:
    """Return a trained model without a reference. Its `validation` uses held-out time from the training bearings.

    Raise the errors of `design_model`, and `TrainingError` if the loss diverges.
    """
    options = add_estimated_physics(examples, fit_window_to_speed(examples, options))
    metadata, front_end = design_model(examples, options)
    examples = [example.convert_to(metadata.sample_rate_hz, metadata.unit) for example in examples]
    training_examples, held_out = split_validation(examples, options.kept_back_share, metadata.window_samples)

    recipe, rng = options.recipe, np.random.default_rng(options.seed)
    with ThreadPoolExecutor(1) as executor:  # simulating, importing TensorFlow and compiling each take seconds
        sources = executor.submit(build_batch_sources, training_examples, held_out, metadata, front_end, options)
        from mskacnn.training.keras_layers import keras
        from mskacnn.training.loop import compile_steps, fit_network
        from mskacnn.training.networks import build_model_network, read_weights, write_weights

        keras.utils.set_random_seed(options.seed)
        network = build_model_network(metadata, front_end, recipe.input_dropout)
        if recipe.starts_pretrained and metadata.architecture == "mskacnn":
            write_weights(network, merge_starting_weights(read_weights(network)))
        steps = compile_steps(network, recipe)
    source, validation_source = sources.result()
    batch_count = _VALIDATION_BATCHES if validation_source.available_classes else 0
    validation = [validation_source.draw(recipe.batch_windows, rng) for _ in range(batch_count)]
    history = fit_network(steps, source, validation, rng)

    trained = TrainedModel(metadata, front_end, read_weights(network))
    epochs = [{name: round(value, 4) for name, value in epoch._asdict().items()} for epoch in history]
    results: dict[str, Any] = {"epochs": epochs}
    if len({example.label for example in held_out}) > 1:
        confusion = compute_window_confusion(trained, held_out)
        results["same_bearings_balanced_accuracy"] = compute_balanced_accuracy(confusion)
    if validation_source.simulated:
        inputs, labels = replace(validation_source, recorded={}).draw(_SIMULATED_TEST_WINDOWS, rng)
        confusion = compute_confusion_matrix(labels, np.argmax(network(inputs), axis=1), len(metadata.classes))
        results["simulated_balanced_accuracy"] = compute_balanced_accuracy(confusion)
    return replace(trained, metadata=msgspec.structs.replace(metadata, validation=results))


def compute_window_confusion(trained: TrainedModel, examples: Sequence[Example]) -> np.ndarray:
    """Return window counts by `[true class, predicted class]`, over the examples whose class the model has."""
    metadata, predict = trained.metadata, build_predictor(trained)
    confusion = np.zeros((len(metadata.classes),) * 2, int)
    for example in examples:
        samples = example.convert_to(metadata.sample_rate_hz, metadata.unit).samples
        windows = cut_windows(samples, window_samples=metadata.window_samples)
        if len(windows) and example.label in metadata.classes:
            labels = np.full(len(windows), metadata.classes.index(example.label))
            confusion += compute_confusion_matrix(labels, predict(windows).argmax(axis=1), len(metadata.classes))
    return confusion
