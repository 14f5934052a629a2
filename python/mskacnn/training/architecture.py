"""The layer sizes of the networks that can be frozen, and MSKACNN's starting weights, which `pretraining` creates."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mskacnn.files import write_file_atomically
from mskacnn.frozen.layers import POOL_WIDTH
from mskacnn.frozen.trained import FIRST_STRIDE

PAPER_WINDOW_SAMPLES = 4096
_STARTING_WEIGHTS_PATH = Path(__file__).with_name("starting_weights.npz")
_LAST_LAYER = "dense1/"


@dataclass(frozen=True)
class NetworkShape:
    first_widths: tuple[int, ...]  # the kernel width of each branch of the first layer
    first_filters: int  # of each branch
    later_filters: tuple[int, ...]  # all of width 3
    dense_units: int
    dense_norm: bool  # whether batch norm follows the hidden dense layer

    @property
    def layer_count(self) -> int:
        return 1 + len(self.later_filters)

    @property
    def min_window_samples(self) -> int:
        return FIRST_STRIDE * POOL_WIDTH**self.layer_count


SHAPES = {
    "mskacnn": NetworkShape((32, 64, 128, 256), 4, (32, 32, 64, 64, 64), dense_units=64, dense_norm=False),
    "wdcnn": NetworkShape((64,), 16, (32, 64, 64, 64), dense_units=100, dense_norm=True),
}


def write_starting_weights(weights: dict[str, np.ndarray]) -> None:
    saved: dict[str, Any] = {name: values for name, values in weights.items() if not name.startswith(_LAST_LAYER)}
    with write_file_atomically(_STARTING_WEIGHTS_PATH) as temporary_path, temporary_path.open("wb") as file:
        np.savez(file, **saved)


def merge_starting_weights(initial: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return `initial` with the shipped weights, except for the last layer and for any layer whose shape differs."""
    weights = dict(initial)
    with np.load(_STARTING_WEIGHTS_PATH) as shipped:
        for name, pretrained in shipped.items():
            if name.startswith("conv0/kernel"):
                pretrained = pretrained[:, : initial[name].shape[1]]  # drop the envelope channel if the model has none
            if pretrained.shape == initial[name].shape:
                weights[name] = pretrained
    return weights
