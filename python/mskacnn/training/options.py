"""Training options and recipes. Their field names are hashed into the keys of the trials that `papers` stores."""

from dataclasses import dataclass, replace
from typing import Literal

from mskacnn.bearings import IMPACT_FAULTS, NORMAL, Bearing


@dataclass(frozen=True)
class Augmentation:
    """Random perturbations of each training window, which model other loads, mountings and noise levels."""

    speed_change: float = 0.06  # the maximum, as a fraction
    equaliser_knots: int = 96
    equaliser_db: float = 6.0  # standard deviation at each knot
    noisy_share: float = 0.6  # the fraction of the windows that get white noise
    snr_db: tuple[float, float] = (-7.0, 15.0)


@dataclass(frozen=True)
class Recipe:
    """The hyperparameters of a training run."""

    name: str
    learning_rate: float
    max_epochs: int
    patience_epochs: int | None  # None disables early stopping, and keeps the last epoch
    steps_per_epoch: int | None = None  # None for `windows_per_class` of each class
    windows_per_class: int = 2400
    batch_windows: int = 64
    optimizer: Literal["adam", "sgd"] = "adam"
    cosine_decay: bool = False
    min_improvement: float = 0.0  # of the validation loss
    input_dropout: float = 0.0
    label_smoothing: float = 0.0
    augmentation: Augmentation | None = None
    rotate_good_images: bool = False  # if the good class has fewer images than another class
    starts_pretrained: bool = False  # MSKACNN starts from the shipped weights
    finds_fault_rates: bool = False  # estimate them if no bearing is given, so that faults can be simulated

    def limit_epochs(self, epochs: int | None) -> Recipe:
        return replace(self, max_epochs=epochs or self.max_epochs)


RECIPES = {
    "robust": Recipe(
        "robust",
        learning_rate=5e-3,
        max_epochs=20,
        patience_epochs=12,
        steps_per_epoch=100,
        cosine_decay=True,
        label_smoothing=0.02,
        augmentation=Augmentation(),
        starts_pretrained=True,
        finds_fault_rates=True,
    ),
    # The paper gives no dropout rate, and no figure for a loss that "no longer drops significantly".
    "paper": Recipe(
        "paper", learning_rate=1e-4, max_epochs=2000, patience_epochs=5, min_improvement=0.01, input_dropout=0.2
    ),
    "image": Recipe(
        "image",
        learning_rate=0.01,
        max_epochs=150,
        patience_epochs=None,
        batch_windows=50,
        optimizer="sgd",
        rotate_good_images=True,
    ),
}


@dataclass(frozen=True)
class Physics:
    """The bearing and speed range for which faults are simulated in addition to the recordings."""

    bearing: Bearing
    rpm_range: tuple[float, float]
    faults: tuple[str, ...] = IMPACT_FAULTS
    is_guessed: bool = False  # estimated from the recordings: accurate enough for training, but not for verdicts


@dataclass(frozen=True)
class TrainingOptions:
    """The settings of a training run. Equal options and examples give equal weights."""

    architecture: str = "mskacnn"  # or wdcnn, lstm, dnn, image-cnn
    recipe: Recipe = RECIPES["robust"]
    seed: int = 0
    sample_rate_hz: float | None = None  # the model's; by default the lowest among the recordings
    window_samples: int | None = None  # the network's input length; by default the architecture's own
    decimation: int = 1
    band_limit: bool = True  # low-pass all recordings to the band that they have in common
    good_class: str = NORMAL
    physics: Physics | None = None
    kept_back_share: float = 0.2  # the fraction of each recording that is held out for validation
