"""The training loop: XLA-compiled steps, with batches prefetched on another thread."""

from collections import deque
from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import islice
from typing import Any, NamedTuple, Protocol

import numpy as np

from mskacnn.errors import TrainingError
from mskacnn.progress import track_progress
from mskacnn.training.batches import Batch
from mskacnn.training.keras_layers import keras, tf
from mskacnn.training.networks import read_weights, write_weights
from mskacnn.training.options import Recipe

_PREFETCH_BATCHES = 4


class BatchSampler(Protocol):
    def draw(self, count: int, rng: np.random.Generator) -> Batch: ...


class EpochMetrics(NamedTuple):
    loss: float
    accuracy: float
    validation_loss: float
    validation_accuracy: float


class CompiledSteps(NamedTuple):
    """A network's compiled steps. `train_step` and `test_step` take a batch, and return its loss and accuracy."""

    network: Any
    recipe: Recipe
    steps_per_epoch: int
    train_step: Any
    test_step: Any


def fit_network(
    compiled: CompiledSteps, source: BatchSampler, validation: Sequence[Batch], rng: np.random.Generator
) -> list[EpochMetrics]:
    """Train the network on `source`, and return each epoch's metrics. Raise `TrainingError` if the loss diverges.

    The network keeps the weights of its best epoch on `validation`, or of its last without `patience_epochs`.
    """
    network, recipe, steps, train_step, test_step = compiled
    patience = recipe.patience_epochs if validation else None
    history: list[EpochMetrics] = []
    best_loss, best_weights, reference_loss, stale_epochs = np.inf, read_weights(network), np.inf, 0
    with (
        track_progress("Training", steps * recipe.max_epochs) as advance,
        closing(prefetch_batches(source, recipe.batch_windows, rng)) as batches,
    ):
        while len(history) < recipe.max_epochs and stale_epochs != patience:
            metrics = []
            for batch in islice(batches, steps):
                metrics.append(train_step(*batch))
                advance(1)
            test_metrics = [test_step(*batch) for batch in validation] or metrics
            history.append(EpochMetrics(*np.mean(metrics, axis=0).tolist(), *np.mean(test_metrics, axis=0).tolist()))
            loss = history[-1].validation_loss
            if not np.isfinite(loss):
                raise TrainingError("Training diverged. Look for outliers with `mskacnn inspect`, or change --seed.")
            if loss < best_loss or patience is None:
                best_loss, best_weights = loss, read_weights(network)
            has_improved = loss < reference_loss - recipe.min_improvement
            reference_loss, stale_epochs = (loss, 0) if has_improved else (reference_loss, stale_epochs + 1)
    write_weights(network, best_weights)
    return history


def compile_steps(network: Any, recipe: Recipe) -> CompiledSteps:
    """Build the optimizer and compile the steps. That takes seconds and needs no data, so it can overlap loading."""
    class_count = network.output_shape[-1]
    steps_per_epoch = recipe.steps_per_epoch or max(recipe.windows_per_class * class_count // recipe.batch_windows, 1)
    rate, total_steps = recipe.learning_rate, steps_per_epoch * recipe.max_epochs
    if recipe.cosine_decay:
        warm_up = total_steps // 30
        rate = keras.optimizers.schedules.CosineDecay(rate / 10, total_steps - warm_up, 0.0, "rate", rate, warm_up or 1)
    optimizer = keras.optimizers.Adam(rate) if recipe.optimizer == "adam" else keras.optimizers.SGD(rate, momentum=0.9)
    variables = network.trainable_variables
    optimizer.build(variables)

    def compute_metrics(inputs: Any, labels: Any, training: bool) -> Any:
        logits = network(inputs, training=training)
        targets = tf.one_hot(labels, class_count) * (1 - recipe.label_smoothing) + recipe.label_smoothing / class_count
        loss = -tf.reduce_mean(tf.reduce_sum(targets * tf.nn.log_softmax(logits), axis=1))
        return loss, tf.reduce_mean(tf.cast(tf.equal(tf.argmax(logits, 1, tf.int32), labels), tf.float32))

    @tf.function(jit_compile=True, autograph=False)
    def train_step(inputs: Any, labels: Any) -> Any:
        with tf.GradientTape() as tape:
            loss, accuracy = compute_metrics(inputs, labels, training=True)
        optimizer.apply(tape.gradient(loss, variables), variables)
        return tf.stack([loss, accuracy])

    @tf.function(jit_compile=True, autograph=False)
    def test_step(inputs: Any, labels: Any) -> Any:
        return tf.stack(compute_metrics(inputs, labels, training=False))

    # Compilation happens at the first call, so make one and then restore the variables.
    state = [(variable, variable.numpy()) for variable in (*network.variables, *optimizer.variables)]
    inputs = np.zeros((recipe.batch_windows, *network.input_shape[1:]), np.float32)
    for step in (train_step, test_step):
        step(inputs, np.zeros(len(inputs), np.int32))
    for variable, value in state:
        variable.assign(value)
    return CompiledSteps(network, recipe, steps_per_epoch, train_step, test_step)


def prefetch_batches(source: BatchSampler, batch_size: int, rng: np.random.Generator) -> Generator[Batch]:
    """Yield batches without end. A single thread draws them in order, so the seed still determines them."""
    with ThreadPoolExecutor(1) as executor:
        pending = deque(executor.submit(source.draw, batch_size, rng) for _ in range(_PREFETCH_BATCHES))
        while True:
            pending.append(executor.submit(source.draw, batch_size, rng))
            yield pending.popleft().result()
