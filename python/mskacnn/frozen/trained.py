"""A trained network before batch norm is folded, as one HDF5 file that needs no TensorFlow."""

from dataclasses import dataclass, field
from pathlib import Path

import msgspec
import numpy as np

from mskacnn.bearings import NORMAL
from mskacnn.errors import ModelError
from mskacnn.files import exists, write_file_atomically
from mskacnn.frozen.layers import FILTER_NAMES, POOL_WIDTH, Convolution, Dense, FoldedNetwork, FrontEnd
from mskacnn.frozen.metadata import ModelMetadata, parse_metadata

BATCH_NORM_EPSILON = 1e-3
FIRST_STRIDE = 16
LIMITS_ONLY = "limits"  # the architecture of a model without a network
FOLDABLE_ARCHITECTURES = ("mskacnn", "wdcnn", LIMITS_ONLY)
_STUB_FILTERS = 16
_METADATA_ATTRIBUTE = "mskacnn_model"


@dataclass(frozen=True)
class TrainedModel:
    """A model's metadata, front end and `weights`, which are named `layer/variable`.

    A foldable network has `convN/kernelM` for each branch M, `denseN/kernel` and `denseN/bias`, all counted from 0.
    Every convolution, and any dense layer, is followed by `<layer>_norm/{gamma,beta,moving_mean,moving_variance}`.
    """

    metadata: ModelMetadata
    front_end: FrontEnd
    weights: dict[str, np.ndarray] = field(repr=False)

    def save(self, path: Path) -> None:
        import h5py

        with write_file_atomically(path) as temporary, h5py.File(temporary, "w") as file:
            file.attrs[_METADATA_ATTRIBUTE] = self.metadata.to_json().decode()
            front_end = file.create_group("front_end")
            front_end.attrs["decimation"] = self.front_end.decimation
            for name in FILTER_NAMES:
                if (taps := getattr(self.front_end, name)) is not None:
                    front_end.create_dataset(name, data=taps, fletcher32=True)
            for name, values in self.weights.items():
                file.create_dataset(f"weights/{name}", data=values, fletcher32=True)

    @staticmethod
    def read(path: Path) -> TrainedModel:
        """Read a file that `save` wrote. Raise `ModelError` if it is missing or damaged."""
        import h5py

        try:
            with h5py.File(path, "r") as file:
                front_end = file["front_end"]
                return TrainedModel(
                    parse_metadata(file.attrs[_METADATA_ATTRIBUTE], path),
                    FrontEnd(int(front_end.attrs["decimation"]), **{name: front_end[name][()] for name in front_end}),
                    {f"{name}/{key}": layer[key][()] for name, layer in file["weights"].items() for key in layer},
                )
        except (OSError, KeyError, RuntimeError) as error:
            cause = "is damaged, or was not written by `mskacnn train`" if exists(path) else "does not exist"
            raise ModelError(f"{path}: {cause}. Give the .h5 file that `mskacnn train -o` wrote.") from error

    def fold(self) -> FoldedNetwork:
        """Fold batch norm into the weights. Raise `ModelError` if the architecture cannot be frozen."""
        if self.metadata.architecture not in FOLDABLE_ARCHITECTURES:
            raise ModelError(
                f"A model of architecture {self.metadata.architecture} cannot be frozen; it is for `evaluate` only. "
                f"To deploy, train with --architecture mskacnn or wdcnn."
            )
        return FoldedNetwork(
            self.metadata.window_samples,
            self.front_end,
            tuple(self._fold_convolution(index) for index in range(self._count_weights("conv{}/kernel0"))),
            tuple(self._fold_dense(index) for index in range(self._count_weights("dense{}/kernel"))),
        )

    def _count_weights(self, pattern: str) -> int:
        """Count the weights whose name is `pattern` with an index in place of its `{}`."""
        return sum(pattern.format(index) in self.weights for index in range(len(self.weights)))

    def _fold_batch_norm(self, layer: str) -> tuple[np.ndarray, np.ndarray]:
        """Return the `(scale, shift)` that is equivalent to the batch norm after `layer`."""
        gamma, beta, mean, variance = (
            self.weights[f"{layer}_norm/{name}"] for name in ("gamma", "beta", "moving_mean", "moving_variance")
        )
        scale = gamma / np.sqrt(variance + np.float32(BATCH_NORM_EPSILON))
        return scale, beta - mean * scale

    def _fold_convolution(self, index: int) -> Convolution:
        name = f"conv{index}"
        kernels = [self.weights[f"{name}/kernel{branch}"] for branch in range(self._count_weights(name + "/kernel{}"))]
        scale, shift = self._fold_batch_norm(name)
        scales = np.split(scale, np.cumsum([kernel.shape[2] for kernel in kernels])[:-1])
        folded = tuple(kernel * branch_scale for kernel, branch_scale in zip(kernels, scales, strict=True))
        return Convolution(folded, shift, FIRST_STRIDE if index == 0 else 1)

    def _fold_dense(self, index: int) -> Dense:
        name = f"dense{index}"
        weights, bias = self.weights[f"{name}/kernel"], self.weights[f"{name}/bias"]
        if f"{name}_norm/gamma" not in self.weights:
            return Dense(weights, bias)
        scale, shift = self._fold_batch_norm(name)
        return Dense(weights * scale, bias * scale + shift)


def build_limits_only_model(metadata: ModelMetadata, front_end: FrontEnd) -> TrainedModel:
    """Return an uncalibrated model with a stub network of one class, which the engine and graphs run like any other."""
    input_count = -(-(metadata.window_samples // front_end.decimation) // FIRST_STRIDE) // POOL_WIDTH * _STUB_FILTERS
    weights = {
        "conv0/kernel0": np.zeros((FIRST_STRIDE, front_end.channels, _STUB_FILTERS), np.float32),
        **{f"conv0_norm/{name}": np.ones(_STUB_FILTERS, np.float32) for name in ("gamma", "moving_variance")},
        **{f"conv0_norm/{name}": np.zeros(_STUB_FILTERS, np.float32) for name in ("beta", "moving_mean")},
        "dense0/kernel": np.zeros((input_count, 1), np.float32),
        "dense0/bias": np.zeros(1, np.float32),
    }
    metadata = msgspec.structs.replace(
        metadata, reference=None, line_reference=None, value_reference=None, trained_on={}
    )
    metadata = msgspec.structs.replace(
        metadata, validation={}, architecture=LIMITS_ONLY, classes=(NORMAL,), good_class=NORMAL
    )
    return TrainedModel(metadata, front_end, weights)
