"""The methods under comparison, their training budgets, and trials."""

import math
from collections import Counter
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any, Literal

from mskacnn.papers.datasets import BEARING, Corpus, Dataset, compute_digest
from mskacnn.training import RECIPES, Physics, Recipe, TrainingOptions
from mskacnn.training.front_end import IMAGE_WINDOW_SAMPLES

type Adaptation = Literal["mixed", "one-class"]
type Embedding = Literal["every-layer", "last-layer"]

FORMAT_VERSION = 1  # part of every key: increment it when the same settings start to give a different model
PAPER_NETWORKS = ("dnn", "lstm", "wdcnn", "mskacnn")
TITLES = {
    "dnn": "DNN",
    "lstm": "LSTM",
    "wdcnn": "WDCNN",
    "mskacnn": "MSKACNN",
    "image-cnn": "Image CNN",
    "forest": "Random forest",
    "default": "Default recipe",
    "default-simulation": "Default recipe, given the bearing",
    "default-no-simulation": "Default recipe, no simulated faults",
}


@dataclass(frozen=True)
class TrainingBudget:
    """Limits on the training length and the sample sizes of a study."""

    name: str
    paper_epochs: float = math.inf
    image_steps: float = math.inf
    test_windows_per_class: int = 300
    plotted_windows_per_class: int = 60
    simulated_parts_per_class: int = 24
    forest_trees: int = 200
    is_smoke_test: bool = False  # train for two steps, which shows only that the code runs


UNCAPPED = TrainingBudget("uncapped")
CAPPED = TrainingBudget("capped", paper_epochs=10, image_steps=6000)
QUICK = TrainingBudget(
    "quick",
    test_windows_per_class=12,
    plotted_windows_per_class=6,
    simulated_parts_per_class=2,
    forest_trees=20,
    is_smoke_test=True,
)


def build_training_options(
    method: str, dataset: Dataset, budget: TrainingBudget, image_samples: int = IMAGE_WINDOW_SAMPLES
) -> TrainingOptions:
    """Return the options for `method`, which must not be the forest, limited by `budget`."""
    if method in PAPER_NETWORKS:
        recipe = RECIPES["paper"]
        options = TrainingOptions(method, replace(recipe, max_epochs=int(min(recipe.max_epochs, budget.paper_epochs))))
    elif method == "image-cnn":
        recipe = _build_image_recipe(dataset, budget, image_samples)
        options = TrainingOptions(method, recipe, window_samples=image_samples)
    elif method == "default-simulation":
        speeds_rpm = [example.rpm for example in dataset.examples if example.rpm]
        options = TrainingOptions(physics=Physics(BEARING, (min(speeds_rpm), max(speeds_rpm))))
    elif method == "default-no-simulation":
        options = TrainingOptions(recipe=replace(RECIPES["robust"], finds_fault_rates=False))
    else:
        options = TrainingOptions()
    if budget.is_smoke_test:
        return replace(options, recipe=replace(options.recipe, max_epochs=1, steps_per_epoch=2, batch_windows=10))
    return options


def _build_image_recipe(dataset: Dataset, budget: TrainingBudget, image_samples: int) -> Recipe:
    """Return the image recipe, with an epoch of as many images as `dataset` has after class balancing."""
    recipe = RECIPES["image"]
    image_counts: Counter[str] = Counter()
    for example in dataset.examples:
        image_counts[example.label] += len(example.samples) // image_samples
    steps = math.ceil(len(image_counts) * max(image_counts.values()) / recipe.batch_windows)
    return replace(recipe, steps_per_epoch=steps, max_epochs=round(min(recipe.max_epochs, budget.image_steps / steps)))


def _drop_unset(settings: list[tuple[str, Any]]) -> dict[str, Any]:
    """Omit falsy fields, so that adding an option that is off by default changes no key."""
    return {name: value for name, value in settings if value}


@dataclass(frozen=True)
class TrainingRun:
    """The inputs that determine one trained model. `key` is their digest."""

    method: str
    dataset: Dataset
    seed: int
    options: TrainingOptions | None  # None for the forest
    trees: int = 0

    @cached_property
    def settings(self) -> dict[str, Any]:
        options = asdict(self.options, dict_factory=_drop_unset) if self.options else {"trees": self.trees}
        return {"method": self.method, "seed": self.seed, "data": self.dataset.fingerprint, **options}

    @cached_property
    def key(self) -> str:
        return compute_digest([FORMAT_VERSION, self.settings])

    def __str__(self) -> str:
        return f"{TITLES[self.method]} on {self.dataset.name}, seed {self.seed}"


@dataclass(frozen=True)
class Trial:
    """One trained model, evaluated one way on one dataset. `key` is a digest of all that determines the result."""

    training: TrainingRun
    test: Dataset
    windows_per_class: int
    snr_db: float | None = None
    adaptation: Adaptation | None = None  # the batches from which AdaBN takes its statistics
    embedding: Embedding | None = None  # compute t-SNE points instead of a confusion matrix

    @cached_property
    def key(self) -> str:
        evaluation = [self.test.fingerprint, self.windows_per_class, self.snr_db, self.adaptation, self.embedding]
        return compute_digest([self.training.key, *evaluation])


@dataclass(frozen=True)
class Study:
    """The inputs from which every experiment is planned."""

    corpus: Corpus
    budget: TrainingBudget
    repeats: int

    def plan_training(self, method: str, dataset: Dataset, seed: int) -> TrainingRun:
        if method == "forest":
            return TrainingRun(method, dataset, seed, None, self.budget.forest_trees)
        options = replace(build_training_options(method, dataset, self.budget), seed=seed)
        return TrainingRun(method, dataset, seed, options)

    def plan_trials(
        self,
        method: str,
        source: Dataset,
        test: Dataset,
        *,
        snr_db: float | None = None,
        adaptation: Adaptation | None = None,
    ) -> list[Trial]:
        """Return one trial per repeat, trained on `source` and evaluated on `test`."""
        runs = (self.plan_training(method, source, seed) for seed in range(self.repeats))
        return [Trial(run, test, self.budget.test_windows_per_class, snr_db, adaptation) for run in runs]
