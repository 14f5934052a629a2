"""The folded layer list, from which the engine and the graphs are built, and kernel transforms that speed them up."""

from dataclasses import dataclass

import numpy as np

POOL_WIDTH = 2
# Added to a variance before its root or logarithm, so that silence stays finite.
TINY_POWER = 1e-30
FILTER_NAMES = ("low_pass", "envelope_band_pass")  # the fields of `FrontEnd` that hold taps, as files name them


@dataclass(frozen=True)
class FrontEnd:
    """The preprocessing from a raw window to the network's input, `[window_samples // decimation, channels]`.

    1. Subtract the first sample, which is exact however large the offset, and then the mean.
    2. Channel 0 is that signal through `low_pass`, at every `decimation`-th sample from the first.
    3. Channel 1, only with `envelope_band_pass`, is the signal through that filter, as the RMS of each block of
       `decimation` samples. It keeps the impacts that ring above the decimated band.
    4. Each channel is z-scored.

    Filters are symmetric, of odd length and centred on their output sample. The window is padded with zeros.
    """

    decimation: int = 1
    low_pass: np.ndarray | None = None
    envelope_band_pass: np.ndarray | None = None

    @property
    def channels(self) -> int:
        return 1 if self.envelope_band_pass is None else 2

    @property
    def signal_taps(self) -> np.ndarray | None:
        """The filter that makes channel 0 as it decimates, or None where that channel is the signal itself."""
        return np.ones(1) if self.low_pass is None and self.decimation > 1 else self.low_pass


@dataclass(frozen=True)
class Convolution:
    """Parallel branches with TensorFlow's `same` padding, joined by channel; then bias, ReLU and max-pool.

    Pooling drops an odd last position.
    """

    kernels: tuple[np.ndarray, ...]  # each [width, channels in, filters]
    bias: np.ndarray
    stride: int

    def get_pooled_length(self, length: int) -> int:
        """Return the output length after pooling, for an input of `length` positions."""
        return -(-length // self.stride) // POOL_WIDTH


@dataclass(frozen=True)
class Dense:
    """A layer whose input is flattened as [time, channel]. The last one ends in softmax, the others in ReLU."""

    weights: np.ndarray  # [inputs, outputs]
    bias: np.ndarray


@dataclass(frozen=True)
class FoldedNetwork:
    """A whole model in float32, with batch norm folded in and dropout removed."""

    window_samples: int
    front_end: FrontEnd
    convolutions: tuple[Convolution, ...]
    dense_layers: tuple[Dense, ...]


def compute_same_padding(length: int, width: int, stride: int) -> tuple[int, int]:
    """Return the numbers of zeros that TensorFlow's `same` padding adds before and after `length` positions."""
    total = max((-(-length // stride) - 1) * stride + width - length, 0)
    return total // 2, total - total // 2


def merge_branches(layer: Convolution, length: int) -> tuple[np.ndarray, int]:
    """Return one zero-padded kernel with all branches of `layer`, and its left padding for `length` positions."""
    left_pads = [compute_same_padding(length, len(kernel), layer.stride)[0] for kernel in layer.kernels]
    starts = [max(left_pads) - left_pad for left_pad in left_pads]
    width = max(start + len(kernel) for start, kernel in zip(starts, layer.kernels, strict=True))
    merged = np.zeros((width, layer.kernels[0].shape[1], len(layer.bias)), np.float32)
    first_filter = 0
    for start, kernel in zip(starts, layer.kernels, strict=True):
        merged[start : start + len(kernel), :, first_filter : first_filter + kernel.shape[2]] = kernel
        first_filter += kernel.shape[2]
    return merged, max(left_pads)


def unroll_kernel(kernel: np.ndarray, stride: int, positions: int) -> np.ndarray:
    """Return a kernel that computes `positions` outputs at once, as more filters, at `positions` times `stride`.

    SIMD units need many filters to work on, and a FIR filter has only one.
    """
    width, channels, filters = kernel.shape
    shifted = np.zeros((width + (positions - 1) * stride, channels, positions, filters), np.float32)
    for position in range(positions):
        shifted[position * stride : position * stride + width, :, position] = kernel
    return shifted.reshape(-1, channels, positions * filters)


def to_polyphase(kernel: np.ndarray, stride: int) -> np.ndarray:
    """Return the equivalent kernel of stride 1 for the input reshaped to `[length / stride, stride * channels]`."""
    width, channels, filters = kernel.shape
    padded = np.zeros((width + -width % stride, channels, filters), np.float32)
    padded[:width] = kernel
    return padded.reshape(-1, stride * channels, filters)
