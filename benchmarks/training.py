"""Training throughput against plain Keras, and `commission` as a whole process."""

import os
import subprocess
import tarfile
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
from nptdms import ChannelObject, TdmsFile, TdmsWriter

import peers  # noqa: F401  (gives plain Keras TensorFlow's own defaults)
from commands import RIG
from harness import REPOSITORY, Row
from journals import time_cli
from mskacnn.training import RECIPES, Example, TrainingOptions
from mskacnn.training.batches import build_batch_sources
from mskacnn.training.design import design_model
from mskacnn.training.keras_layers import keras
from mskacnn.training.loop import compile_steps, prefetch_batches
from mskacnn.training.networks import build_network, read_weights
from scoring_data import open_scratch_directory

CLASSES, BATCH_WINDOWS = 5, 64
FIRST_RELEASE = "08aa372"  # 0.1.0
SENSORS = ("x", "y", "z")


def build_plain_network(weights: dict[str, np.ndarray]) -> keras.Model:
    """Return the paper's network in stock Keras layers, initialized with `weights`."""

    def add_stage(signal: object, name: str, stride: int) -> object:
        width, _, filters = weights[name].shape
        start = keras.initializers.Constant(weights[name])
        signal = keras.layers.Conv1D(filters, width, stride, "same", use_bias=False, kernel_initializer=start)(signal)
        return keras.layers.MaxPool1D()(keras.layers.ReLU()(keras.layers.BatchNormalization()(signal)))

    inputs = keras.Input((4096, 1))
    signal = keras.layers.Concatenate()([add_stage(inputs, f"conv0/kernel{branch}", 16) for branch in range(4)])
    for index in range(1, 6):
        signal = add_stage(signal, f"conv{index}/kernel0", 1)
    signal = keras.layers.Flatten()(signal)
    for name, activation in (("dense0/kernel", "relu"), ("dense1/kernel", None)):
        start = keras.initializers.Constant(weights[name])
        signal = keras.layers.Dense(weights[name].shape[1], activation, kernel_initializer=start)(signal)
    return keras.Model(inputs, signal)


def measure_throughput(round_count: int) -> Row:
    """Time training per window. Ours includes windowing and augmentation; plain Keras gets prepared windows."""
    rng = np.random.default_rng(0)
    examples = [Example("", str(label), rng.standard_normal(500_000, np.float32), 48_128) for label in range(CLASSES)]
    options = TrainingOptions(recipe=replace(RECIPES["robust"], label_smoothing=0.0), band_limit=False)
    source, _ = build_batch_sources(examples, [], *design_model(examples, options), options)
    ours = build_network("mskacnn", length=4096, channels=1, classes=CLASSES)
    plain = build_plain_network(read_weights(ours))
    plain.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    inputs, labels = source.draw(20 * BATCH_WINDOWS, rng)
    np.testing.assert_allclose(ours(inputs[:64], training=True), plain(inputs[:64], training=True), atol=1e-3)

    learn = compile_steps(ours, options.recipe).train_step
    batches = prefetch_batches(source, BATCH_WINDOWS, rng)
    times_us = []
    for _ in range(1 + round_count):  # the first round compiles
        start = time.perf_counter()
        np.asarray([learn(*next(batches)) for _ in range(100)])
        middle = time.perf_counter()
        plain.fit(inputs, labels, verbose=0)
        times_us.append([(middle - start) / 100 / BATCH_WINDOWS, (time.perf_counter() - middle) / len(inputs)])
    batches.close()
    ours_us, plain_us = np.median(times_us[1:], axis=0) * 1e6
    return Row("training the paper's network, per window", "Keras `fit` with defaults", ours_us, plain_us, "µs", 4)


def join_sensors(directories: list[Path], output_directory: Path) -> None:
    output_directory.mkdir()
    for paths in zip(*(sorted(directory.rglob("*.tdms")) for directory in directories), strict=True):
        channels = [TdmsFile.read(path).groups()[0].channels()[0] for path in paths]
        with TdmsWriter(output_directory / paths[0].name) as writer:
            named = zip(SENSORS, channels, strict=True)
            writer.write_segment(
                [ChannelObject("rig", name, channel[:], channel.properties) for name, channel in named]
            )


def measure_commissioning(scratch: Path) -> Iterator[Row]:
    """Time `commission` against release 0.1.0, which is extracted from git and needs one run per sensor."""
    subprocess.run(["git", "archive", "-o", scratch / "old.tar", FIRST_RELEASE], cwd=REPOSITORY, check=True)
    with tarfile.open(scratch / "old.tar") as archive:
        archive.extractall(scratch / "old", filter="data")
    directories = [scratch / sensor for sensor in SENSORS]
    for seed, directory in enumerate(directories):
        time_cli("simulate", *RIG, "--faults", "none", "--parts", 20, "--seed", seed, "-o", directory)
    join_sensors(directories, scratch / "joined")

    def time_commission(good: Path, *options: object) -> float:
        return time_cli("commission", *RIG, "--healthy", good, *options, "-o", tempfile.mkdtemp(dir=scratch))

    del os.environ["TF_ENABLE_ONEDNN_OPTS"]  # both releases choose for themselves
    with patch.dict(os.environ, PYTHONPATH=str(scratch / "old" / "python")):
        time_commission(directories[0], "--epochs", 1)  # untimed, since a first run compiles
        old_s = [time_commission(directory) for directory in directories]
    time_commission(directories[0], "--epochs", 1)
    ours_s, description = (
        [time_commission(directory) for directory in directories],
        "`commission`, 20 parts of 5 s at 51.2 kHz",
    )
    yield Row(description, "0.1.0", np.median(ours_s), np.median(old_s), "s", 2)
    yield Row(
        f"{description}, 3 sensors", "three runs of 0.1.0", time_commission(scratch / "joined"), sum(old_s), "s", 4
    )


def run_benchmarks(quick: bool) -> Iterator[Row]:
    if not quick:
        with open_scratch_directory() as scratch:
            yield from measure_commissioning(Path(scratch))
            yield Row("`demo`", "", time_cli("demo", "-o", Path(scratch, "demo")), None, "s", 120)
    yield measure_throughput(2 if quick else 5)
