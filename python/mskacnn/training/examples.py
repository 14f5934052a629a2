"""Labelled recordings in memory, checks on a set of them, and splits that avoid data leakage."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from mskacnn.bearings import CLASSES
from mskacnn.errors import SignalError, TrainingError
from mskacnn.frozen.checks import MAX_MAGNITUDE
from mskacnn.progress import track_progress
from mskacnn.recordings import ManifestRow, ReadOptions, Recording
from mskacnn.signals import VOLTAGE_UNITS, get_unit_factor, normalize_unit, resample

MAX_TRAINING_SAMPLES = 1_000_000_000
_MAX_FOLDS = 5


@dataclass(frozen=True)
class Example:
    """One labelled channel of a recording."""

    name: str
    label: str
    samples: np.ndarray = field(repr=False)
    sample_rate_hz: float
    bearing: str | None = None  # the physical part
    unit: str | None = None
    rpm: float | None = None
    simulated: bool = False
    defect: str | None = None  # the reason that its file may be incomplete or corrupt
    read_options: ReadOptions = field(default_factory=ReadOptions, repr=False)

    @staticmethod
    def from_recording(
        recording: Recording, label: str, bearing: str | None = None, options: ReadOptions | None = None
    ) -> Example:
        """Read a `recording` that `options` has already trimmed. Convert volts to g if a sensitivity is known."""
        options, samples, unit = options or ReadOptions(), np.asarray(recording.read(), np.float32), recording.unit
        sensitivity_mv_per_g = recording.sensitivity_mv_per_g or options.sensitivity_mv_per_g
        if sensitivity_mv_per_g and normalize_unit(unit) in VOLTAGE_UNITS:
            samples, unit = samples * np.float32(get_unit_factor(unit, "g", sensitivity_mv_per_g)), "g"
        return Example(
            name=f"{recording.path} [{recording.channel}]",
            label=label,
            samples=samples,
            sample_rate_hz=recording.sample_rate_hz,
            bearing=bearing,
            unit=unit,
            rpm=recording.rpm,
            simulated=recording.simulated,
            defect=recording.defect,
            read_options=options,
        )

    @property
    def duration_s(self) -> float:
        return len(self.samples) / self.sample_rate_hz

    @property
    def part(self) -> str:
        """The identifier of the physical part. A recording without a `bearing` counts as a part of its own."""
        return self.bearing or self.name

    def compute_fingerprint(self) -> str:
        return hashlib.sha256(np.ascontiguousarray(self.samples).data).hexdigest()[:16]

    def slice_samples(self, start: int, stop: int | None = None) -> Example:
        return replace(self, samples=self.samples[start:stop])

    def convert_to(self, sample_rate_hz: float, unit: str | None) -> Example:
        """Return a copy that is resampled and scaled to `unit`. Raise `TrainingError` if the units are incompatible."""
        try:
            gain = np.float32(get_unit_factor(self.unit, unit))
        except SignalError as error:
            raise TrainingError(f"{self.name}: {error}") from error
        samples = resample(self.samples, self.sample_rate_hz, sample_rate_hz)
        return replace(self, samples=samples if gain == 1 else samples * gain, sample_rate_hz=sample_rate_hz, unit=unit)


def load_examples(rows: Sequence[ManifestRow], options: ReadOptions | None = None) -> list[Example]:
    """Read the recording of each manifest row into memory. `options` apply where a row's cells are empty.

    Raise `RecordingError` for an unreadable file, and `TrainingError` above `MAX_TRAINING_SAMPLES` in total.
    """
    examples, sample_count, options = [], 0, options or ReadOptions()
    with track_progress("Reading recordings", len(rows)) as advance:
        for row in rows:
            recording = row.load_recording(options)
            examples.append(Example.from_recording(recording, row.label, row.bearing, row.merge_options(options)))
            sample_count += len(examples[-1].samples)
            check_sample_count(sample_count)
            advance(1)
    return examples


def check_sample_count(sample_count: int) -> None:
    if sample_count > MAX_TRAINING_SAMPLES:
        raise TrainingError(
            f"The recordings hold at least {sample_count:,} samples, but training is limited to "
            f"{MAX_TRAINING_SAMPLES:,}. Select fewer recordings, or a time range of each."
        )


def check_learnable(example: Example, window_s: float) -> None:
    """Raise `TrainingError` if `example` is shorter than `window_s`, not finite, or flat."""
    if round(example.duration_s / window_s, 6) < 1:
        cause = f"lasts {example.duration_s:.3g} s, less than one window of {window_s:.3g} s"
    elif not -MAX_MAGNITUDE < example.samples.min() <= example.samples.max() < MAX_MAGNITUDE:
        cause = "holds samples that are NaN or infinite"
    elif example.samples.min() == example.samples.max():
        cause = "is flat"
    else:
        return
    raise TrainingError(f"{example.name}: {cause}. Leave it out, or record it again.")


def sort_classes(labels: set[str]) -> tuple[str, ...]:
    """Return `labels` with the paper's classes first, in its order, and then the others by name."""
    return (*(name for name in CLASSES if name in labels), *sorted(labels - set(CLASSES)))


def find_dataset_flaws(examples: Sequence[Example]) -> list[str]:
    """Return warnings about what could inflate the measured accuracy: duplicates, and class-specific sample rates."""
    examples_by_fingerprint = defaultdict(list)
    rates_by_class = defaultdict(set)
    for example in examples:
        examples_by_fingerprint[example.compute_fingerprint()].append(example)
        rates_by_class[example.label].add(round(example.sample_rate_hz))
    flaws = [
        "These recordings are duplicates: " + ", ".join(f"{example.name} ({example.label})" for example in copies) + "."
        for copies in examples_by_fingerprint.values()
        if len(copies) > 1
    ]
    for label, rates in rates_by_class.items():
        if any(rates.isdisjoint(others) for others in rates_by_class.values()):
            flaws.append(
                f"Class {label} lines up with a sample rate ({', '.join(map(str, sorted(rates)))} Hz) that another "
                "class lacks. All are band-limited alike, but the network may still learn the recorder."
            )
    return flaws


def split_validation(
    examples: Sequence[Example], fraction: float, window_samples: int
) -> tuple[list[Example], list[Example]]:
    """Return `(training, validation)`, holding out the last `fraction` of each recording, and at least one window.

    Of the recordings that are too short to split, that fraction is held out whole.
    """
    training, validation = [], []
    short_counts: Counter[str] = Counter()
    for example in examples:
        split = len(example.samples) - max(round(fraction * len(example.samples)), window_samples)
        if split >= window_samples:
            training.append(example.slice_samples(0, split))
            validation.append(example.slice_samples(split))
        else:
            (validation if short_counts[example.label] % round(1 / fraction) == 1 else training).append(example)
            short_counts[example.label] += 1
    return training, validation


def find_single_bearing_classes(examples: Sequence[Example]) -> list[str]:
    return [label for label, parts in _group_parts_by_class(examples).items() if len(parts) == 1]


def split_bearing_folds(examples: Sequence[Example]) -> Iterator[tuple[list[Example], list[Example]]]:
    """Yield `(training, test)` folds with disjoint bearings. A class with a single bearing is split by time."""
    parts_by_class = _group_parts_by_class(examples)
    fold_count = min(max(map(len, parts_by_class.values())), _MAX_FOLDS)
    if fold_count < 2:
        raise TrainingError(
            "Every class has a single bearing, so none can be left out. Add bearings, or remove --cross-validate."
        )
    # A bearing that was recorded both good and damaged is still one bearing, and gets one fold.
    fold_by_part: dict[str, int] = {}
    for parts in parts_by_class.values():
        for index, part in enumerate(parts):
            fold_by_part.setdefault(part, index % fold_count)
    for fold in range(fold_count):
        training, test = [], []
        for example in examples:
            if len(parts_by_class[example.label]) == 1:
                split = len(example.samples) * 2 // 3
                training.append(example.slice_samples(0, split))
                test.append(example.slice_samples(split))
            else:
                (test if fold_by_part[example.part] == fold else training).append(example)
        yield training, test


def _group_parts_by_class(examples: Sequence[Example]) -> dict[str, list[str]]:
    parts = defaultdict(set)
    for example in examples:
        parts[example.label].add(example.part)
    return {label: sorted(names) for label, names in parts.items()}
