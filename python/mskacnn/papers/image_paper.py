"""The vibration-image paper's tables 1 and 2, a sweep of the image size, and the effect of its rotation."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mskacnn.papers.datasets import HIGH_RATE_HZ, LOADS_HP, LOW_RATE_HZ, SIZES_MILS, Dataset, limit_band
from mskacnn.papers.layout import Figure, Section, Table, plot_signal_and_image
from mskacnn.papers.trials import Study, TrainingRun, Trial, build_training_options
from mskacnn.training import Example


class _Partition(NamedTuple):
    name: str
    loads_hp: Sequence[int]
    sizes_mils: Sequence[int]
    published: str  # the paper's accuracy, in per cent


_PARTITIONS = (
    _Partition("7 mil, 0 hp", [0], [7], "92.8 ± 0.9"),
    _Partition("All faults, 0 hp", [0], SIZES_MILS, "75.1 ± 1.2"),
    _Partition("7 mil, 0-3 hp", LOADS_HP, [7], "97.4 ± 1.9"),
    _Partition("All faults, 0-3 hp", LOADS_HP, SIZES_MILS, "86.6 ± 0.4"),
)
_PUBLISHED_BY_STRIDE = {1: "92.8 ± 0.9", 2: "94.0 ± 2.2", 3: "77.5 ± 3.1", 4: "86.2 ± 5.5"}
_PAPER_SIDE = 20
_SWEPT_SIDES = (12, _PAPER_SIDE, 28, 40)
_TEST_FRACTION = 1 / 6
_VALIDATION_FRACTION = 0.01  # of the training images; the recipe keeps its last epoch, so they select nothing
_COLUMN = "Measured"


def build_section(study: Study) -> Section:
    first = _PARTITIONS[0]
    fault_example = next(
        example for example in _select_recordings(study, first).examples if example.label == "inner_race"
    )
    parts: list[Table | Figure] = [
        Figure(
            "Figure 2: a signal and its vibration image",
            "An inner-race fault, scaled to [-1, 1].",
            {},
            lambda _: plot_signal_and_image(fault_example, _PAPER_SIDE),
        ),
        Table(
            "partitions",
            "Table 1: partitions of CWRU",
            "The paper used 48 kHz files throughout.",
            {_format_label(study, partition): {_COLUMN: _build_trials(study, partition)} for partition in _PARTITIONS},
            {_format_label(study, partition): partition.published for partition in _PARTITIONS},
            ranked=False,
        ),
        Table(
            "image-sizes",
            "Image size",
            f"{_format_label(study, first)}. Larger images are fewer.",
            {f"{side} x {side}": {_COLUMN: _build_trials(study, first, side=side)} for side in _SWEPT_SIDES},
        ),
    ]
    note = "A random sixth of the images is the test, as in the paper, so training sees every recording and bearing."
    if study.corpus.choose_rate_hz(first.loads_hp, first.sizes_mils) == HIGH_RATE_HZ:
        parts.insert(2, _build_sample_rates_table(study))
    else:
        note += " Table 2 is left out: it needs the 48 kHz files of 7 mil faults at 0 hp."
    return Section("The vibration-image paper", note, parts)


def build_rotation_table(study: Study) -> Table:
    unbalanced = {_format_label(study, subset): subset for subset in _PARTITIONS if len(subset.sizes_mils) > 1}
    return Table(
        "rotation",
        "The image CNN without rotation",
        "Batches hold the classes equally either way. Test images are never rotated.",
        {
            title: {label: _build_trials(study, partition, rotate=rotate) for label, partition in unbalanced.items()}
            for title, rotate in (("Healthy images rotated", True), ("Not rotated", False))
        },
    )


def _build_sample_rates_table(study: Study) -> Table:
    labels = {stride: f"{HIGH_RATE_HZ // stride // 1000} kHz" for stride in _PUBLISHED_BY_STRIDE}
    return Table(
        "sample-rates",
        "Table 2: sample rates",
        f"{_PARTITIONS[0].name}, keeping every first to fourth sample with no filter.",
        {label: {_COLUMN: _build_trials(study, _PARTITIONS[0], stride=stride)} for stride, label in labels.items()},
        {label: _PUBLISHED_BY_STRIDE[stride] for stride, label in labels.items()},
        ranked=False,
    )


def _format_label(study: Study, partition: _Partition) -> str:
    return f"{partition.name}, {study.corpus.choose_rate_hz(partition.loads_hp, partition.sizes_mils) // 1000} kHz"


def _select_recordings(study: Study, partition: _Partition) -> Dataset:
    rate_hz = study.corpus.choose_rate_hz(partition.loads_hp, partition.sizes_mils)
    dataset = study.corpus.select_cwru(partition.loads_hp, partition.sizes_mils, rate_hz=rate_hz)
    return replace(dataset, examples=list(map(limit_band, dataset.examples))) if rate_hz == LOW_RATE_HZ else dataset


def _cut_images(example: Example, *, stride: int, length: int) -> list[Example]:
    """Keep every `stride`-th sample without filtering, and split the result into images of `length` samples."""
    decimated = replace(example, samples=example.samples[::stride], sample_rate_hz=example.sample_rate_hz / stride)
    starts = range(0, len(decimated.samples) - length + 1, length)
    return [decimated.slice_samples(start, start + length) for start in starts]


def _build_trials(
    study: Study, partition: _Partition, *, stride: int = 1, side: int = _PAPER_SIDE, rotate: bool = True
) -> list[Trial]:
    """Return one trial per repeat, each with its own random split of the partition's images."""
    recordings = _select_recordings(study, partition)
    images = [image for example in recordings.examples for image in _cut_images(example, stride=stride, length=side**2)]
    name = f"{recordings.name} / {stride}" if stride > 1 else recordings.name
    name += f", {side} x {side}" if rotate else f", {side} x {side}, not rotated"
    trials = []
    for seed in range(study.repeats):
        shuffled = [images[index] for index in np.random.default_rng(seed).permutation(len(images))]
        test_count = round(_TEST_FRACTION * len(images))
        source, test = Dataset(name, shuffled[test_count:]), Dataset(f"{name}, other images", shuffled[:test_count])
        options = build_training_options("image-cnn", source, study.budget, side**2)
        recipe = replace(options.recipe, rotate_good_images=rotate)
        options = replace(options, recipe=recipe, seed=seed, band_limit=False, kept_back_share=_VALIDATION_FRACTION)
        trials.append(Trial(TrainingRun("image-cnn", source, seed, options), test, study.budget.test_windows_per_class))
    return trials
