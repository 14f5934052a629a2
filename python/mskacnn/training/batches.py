"""Class-balanced batches of recorded and simulated windows."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from mskacnn.bearings import NORMAL
from mskacnn.frozen import FrontEnd, ModelMetadata
from mskacnn.training.examples import Example
from mskacnn.training.front_end import apply_front_end, count_balancing_orientations, rotate_images, standardize_windows
from mskacnn.training.options import TrainingOptions
from mskacnn.training.windows import Augmenter, SignalPool, SimulatedWindows

type Batch = tuple[np.ndarray, np.ndarray]  # network inputs `[n, time, channels]`, and class indices `[n]`

_SIGNALS_PER_EPOCH = 40  # of each simulated class
_MAX_SIGNALS = 400


@dataclass(frozen=True)
class BatchSource:
    """A sampler of augmented, class-balanced batches of windows of `length` network inputs."""

    classes: Sequence[str]
    length: int
    recorded: Mapping[str, SignalPool]  # by class
    simulated: SimulatedWindows | None
    simulator_labels: Mapping[str, str]  # the simulator's label for each class that it can simulate
    augmenter: Augmenter | None
    image_orientations: Mapping[str, int] = field(default_factory=dict)  # the number of rotations used, by class

    @property
    def available_classes(self) -> list[int]:
        """The indices of the classes that have recorded or simulated windows."""
        names = {*self.recorded, *self.simulator_labels}
        return [index for index, name in enumerate(self.classes) if name in names]

    def draw(self, count: int, rng: np.random.Generator) -> Batch:
        """Return `count` z-scored windows, divided equally among the available classes, and their labels."""
        length = self.augmenter.draw_length(rng) if self.augmenter else self.length
        labels = np.sort(np.resize(rng.permutation(self.available_classes), count)).astype(np.int32)
        pieces, is_recorded = [], []
        for index, class_size in zip(*np.unique(labels, return_counts=True), strict=True):
            name = self.classes[index]
            recorded_count = self._draw_recorded_count(name, class_size, rng)
            if recorded_count:
                pieces.append(self.recorded[name].draw(recorded_count, length, rng))
            simulated_count = class_size - recorded_count
            if self.simulated and simulated_count:
                pieces.append(self.simulated.draw(self.simulator_labels[name], simulated_count, length, rng))
            is_recorded += [True] * recorded_count + [False] * simulated_count
        windows = np.concatenate(pieces)
        if self.augmenter:
            windows = self.augmenter.perturb_spectra(windows, np.array(is_recorded), rng)
            # Simulated faults already have a random SNR, and more noise would mask the weak ones.
            windows[is_recorded] = self.augmenter.add_noise(windows[is_recorded], rng)
        for name, orientations in self.image_orientations.items():
            is_class = labels == self.classes.index(name)
            windows[is_class] = rotate_images(windows[is_class], rng.integers(orientations, size=is_class.sum()))
        return standardize_windows(windows), labels

    def _draw_recorded_count(self, name: str, count: int, rng: np.random.Generator) -> int:
        """Return how many of the `count` windows of class `name` are recorded rather than simulated."""
        if name not in self.recorded or name not in self.simulator_labels:
            return count if name in self.recorded else 0
        # Simulated good parts already use the recorded ones as machine noise, so fewer recorded ones are needed.
        return int(rng.binomial(count, 0.25 if self.simulator_labels[name] == NORMAL else 0.5))


def build_batch_sources(
    training: Sequence[Example],
    validation: Sequence[Example],
    metadata: ModelMetadata,
    front_end: FrontEnd,
    options: TrainingOptions,
) -> tuple[BatchSource, BatchSource]:
    """Return a training and a validation source, which have no recorded sample or simulated bearing in common."""
    recipe, good = options.recipe, options.good_class
    physics = options.physics if options.physics and options.physics.faults else None
    length, rng = metadata.window_samples // front_end.decimation, np.random.default_rng([options.seed, 3])
    augmentation = recipe.augmentation
    if augmentation and (physics or front_end.channels > 1):
        # Fault rates are only 15% apart, and the simulated speeds cover the range. An envelope is never resampled.
        augmentation = replace(augmentation, speed_change=0.02 if front_end.channels == 1 else 0.0)
    augmenter = Augmenter(augmentation, front_end, length, rng) if augmentation else None
    simulator_labels = {good: NORMAL} | {fault: fault for fault in physics.faults} if physics else {}
    rotates = recipe.rotate_good_images and metadata.good_class
    orientations = {good: count_balancing_orientations(training, good)} if rotates else {}

    def build_source(examples: Sequence[Example], signals_per_class: int) -> BatchSource:
        signals_by_label = defaultdict(list)
        for example in examples:
            signals_by_label[example.label].append(apply_front_end(front_end, example.samples))
        recorded = {label: SignalPool(signals) for label, signals in signals_by_label.items()}
        simulated = None
        if physics:
            rate_hz, healthy = metadata.sample_rate_hz, recorded.get(good)
            simulated = SimulatedWindows(physics, front_end, rate_hz, length, signals_per_class, healthy, rng)
        return BatchSource(metadata.classes, length, recorded, simulated, simulator_labels, augmenter, orientations)

    signal_count = min(recipe.max_epochs * _SIGNALS_PER_EPOCH, _MAX_SIGNALS)
    return build_source(training, signal_count), build_source(validation, max(signal_count // 6, 8))
