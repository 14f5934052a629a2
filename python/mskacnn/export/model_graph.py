"""A folded network and the checks of `frozen.checks` as a graph. Each check bounds one number per window.

TensorFlow 1.4 is many times slower at comparisons, casts and broadcasts than at plain arithmetic, so every per-sample
operation is written as arithmetic.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from mskacnn.export.ops import Bias, Ops, Tensor
from mskacnn.frozen import FoldedNetwork, GraphSignature, Reason, checks
from mskacnn.frozen.checks import WindowLimits
from mskacnn.frozen.layers import POOL_WIDTH, TINY_POWER, Convolution, merge_branches, to_polyphase, unroll_kernel

_FILTER_POSITIONS = 16  # FIR outputs that are computed in parallel
# The largest power of two that keeps MAX_MAGNITUDE finite. It changes no mantissa, and scales the difference of two
# unequal samples so that its square does not underflow.
_RAW_SCALE = 2.0**77
_MIN_POSITIVE = float(np.finfo(np.float32).tiny)
_MAX_FINITE = float(np.finfo(np.float32).max)


class NetworkGraph:
    """The graph from raw samples to `probabilities`. Its other attributes are the tensors that the checks use.

    With `pools_first`, each layer pools before its bias and ReLU, which suits a runtime that does not fuse them.
    """

    def __init__(self, ops: Ops, network: FoldedNetwork, input_name: str, *, pools_first: bool = False) -> None:
        self.ops = ops
        self._pools_first = pools_first
        self.network = network
        self.length = network.window_samples // network.front_end.decimation
        self.raw = ops.add_input(input_name, network.window_samples)
        self.centred = self._remove_mean(ops.apply("Sub", self.raw, ops.slice(self.raw, 0, 1)))
        self.signal = self._build_signal()
        self.envelope_power = self._build_envelope_power()
        self.signal_z, self.signal_variance = self._standardize(self.signal)
        self.probabilities = self._apply_layers(self._build_network_input())

    def square(self, tensor: Tensor) -> Tensor:
        return self.ops.apply("Mul", tensor, tensor)

    def compute_mean_square(self, tensor: Tensor) -> Tensor:
        return self.ops.reduce("Mean", self.square(tensor))

    def split_rows(self, signal: Tensor, length: int, count: int, size: int) -> Tensor:
        """Reshape the start of a `signal` of `length` samples into `count` rows of `size` per window."""
        return self.ops.reshape(self.truncate(signal, length, count * size), size, rows_per_window=count)

    def truncate(self, signal: Tensor, length: int, new_length: int) -> Tensor:
        return signal if new_length == length else self.ops.slice(signal, 0, new_length)

    def _remove_mean(self, signal: Tensor) -> Tensor:
        return self.ops.apply("Sub", signal, self.ops.reduce("Mean", signal))

    def _standardize(self, signal: Tensor) -> tuple[Tensor, Tensor]:
        """Return the z-score and the variance of `signal`."""
        ops = self.ops
        centred = signal if signal == self.centred else self._remove_mean(signal)
        variance = self.compute_mean_square(centred)
        return ops.apply("Div", centred, ops.apply("Sqrt", ops.apply("Add", variance, TINY_POWER))), variance

    def _build_signal(self) -> Tensor:
        front_end = self.network.front_end
        if front_end.signal_taps is None:
            return self.centred
        return self.apply_fir(front_end.signal_taps, front_end.decimation, self.length)

    def _build_envelope_power(self) -> Tensor | None:
        """Return the band-passed signal's mean square per decimation block, or None without an envelope channel."""
        taps, decimation = self.network.front_end.envelope_band_pass, self.network.front_end.decimation
        if taps is None:
            return None
        used = self.length * decimation
        blocks = self.split_rows(self.square(self.apply_fir(taps, 1, used)), used, self.length, decimation)
        # As a matrix product, since runtimes are slow at a mean over a short axis.
        return self.ops.reshape(self.ops.apply("MatMul", blocks, np.full((decimation, 1), 1 / decimation)), self.length)

    def apply_fir(self, taps: np.ndarray, step: int, outputs: int) -> Tensor:
        """Return `outputs` samples of the centred window, filtered with `taps` and decimated by `step`."""
        positions = _FILTER_POSITIONS
        rows = -(-outputs // positions)
        kernel = unroll_kernel(taps[:, None, None], step, positions)
        filtered = self._convolve_polyphase(
            self.centred, self.network.window_samples, kernel, None, step * positions, len(taps) // 2, rows
        )
        return self.truncate(self.ops.reshape(filtered, rows * positions), rows * positions, outputs)

    def _build_network_input(self) -> Tensor:
        if self.envelope_power is None:
            return self.signal_z
        channels = self.signal_z, self._standardize(self.ops.apply("Sqrt", self.envelope_power))[0]
        return self.ops.concatenate([self.ops.reshape(channel, self.length, 1) for channel in channels], axis=2)

    def _convolve_polyphase(
        self, values: Tensor, length: int, kernel: np.ndarray, bias: Bias, stride: int, before: int, rows: int
    ) -> Tensor:
        """Return `rows` outputs of a strided convolution with `before` leading zeros, computed with stride 1.

        Runtimes are several times faster on a few taps of many channels than on many taps of one.
        """
        ops, channels, phases = self.ops, kernel.shape[1], to_polyphase(kernel, stride)
        aligned = to_polyphase(np.pad(kernel, ((-before % stride, 0), (0, 0), (0, 0))), stride)
        if length == rows * stride and len(aligned) == len(phases) and (len(aligned) - 1) // 2 == -(-before // stride):
            # The convolution's own padding fits, which saves a copy of the signal.
            return ops.convolve(ops.reshape(values, 1, rows, stride * channels), aligned, bias, same=True)
        needed = (rows + len(phases) - 1) * stride
        after = max(needed - before - length, 0)
        padded = ops.pad(ops.reshape(values, length * channels), before * channels, after * channels)
        padded = self.truncate(padded, (before + length + after) * channels, needed * channels)
        return ops.convolve(ops.reshape(padded, 1, needed // stride, stride * channels), phases, bias)

    def convolve_merged(self, values: Tensor, length: int, layer: Convolution, positions: int) -> Tensor:
        """Apply the layer's branches as one merged kernel that computes `positions` outputs in parallel."""
        kernel, before = merge_branches(layer, length)
        outputs, stride = layer.get_pooled_length(length) * POOL_WIDTH, layer.stride * positions
        kernel, bias = unroll_kernel(kernel, layer.stride, positions), np.tile(layer.bias, positions)
        sums = self._convolve_polyphase(values, length, kernel, bias, stride, before, outputs // positions)
        return sums if positions == 1 else self.ops.reshape(sums, 1, outputs, len(layer.bias))

    def convolve_branches(self, values: Tensor, length: int, layer: Convolution) -> list[Tensor]:
        """Apply the layer's convolution and bias, and return feature maps to be concatenated by channel."""
        if len(layer.kernels) > 1:
            # Merging zero-pads the narrow branches, so they are merged separately from the wide ones.
            half = len(layer.kernels) // 2
            biases = np.split(layer.bias, [sum(kernel.shape[2] for kernel in layer.kernels[:half])])
            kernels = layer.kernels[:half], layer.kernels[half:]
            halves = (Convolution(*pair, layer.stride) for pair in zip(kernels, biases, strict=True))
            return [self.convolve_merged(values, length, half_layer, POOL_WIDTH) for half_layer in halves]
        if layer.stride > 1 or layer is self.network.convolutions[0]:
            return [self.convolve_merged(values, length, layer, 1)]
        return [self.ops.convolve(values, layer.kernels[0], layer.bias, same=True)]

    def _apply_convolution(self, values: Tensor, length: int, layer: Convolution) -> Tensor:
        ops = self.ops
        if not self._pools_first:
            branches = self.convolve_branches(values, length, layer)
            return ops.concatenate([ops.max_pool(ops.apply("Relu", sums)) for sums in branches], axis=3)
        # The result is the same, and the bias and ReLU have half as many positions to work on.
        unbiased = self.convolve_branches(values, length, replace(layer, bias=np.zeros_like(layer.bias)))
        return ops.apply("Relu", ops.add_bias(ops.concatenate(list(map(ops.max_pool, unbiased)), axis=3), layer.bias))

    def _apply_layers(self, values: Tensor) -> Tensor:
        """Apply the convolution and dense layers to the network input, and return the probabilities."""
        ops, length = self.ops, self.length
        for layer in self.network.convolutions:
            values = self._apply_convolution(values, length, layer)
            length = layer.get_pooled_length(length)
        values = ops.reshape(values, len(self.network.dense_layers[0].weights))
        for dense in self.network.dense_layers:
            sums = ops.apply("Add", ops.apply("MatMul", values, dense.weights), dense.bias)
            values = ops.apply("Softmax" if dense is self.network.dense_layers[-1] else "Relu", sums)
        return values


class _RangeCheck(NamedTuple):
    """Bounds on one value or several. Each other field has one number per value."""

    values: Tensor
    low: ArrayLike
    high: ArrayLike
    low_reason: ArrayLike
    high_reason: ArrayLike


def _require_range(value: Tensor, low: float, high: float, reason: Reason) -> _RangeCheck:
    """Return a check that gives `reason` unless `low <= value <= high`."""
    return _RangeCheck(value, low, high, reason, reason)


def serialize_graph(ops: Ops, network: FoldedNetwork, limits: WindowLimits) -> bytes:
    """Return the serialized graph, with the input and the outputs that `GraphSignature` names."""
    graph = NetworkGraph(ops, network, GraphSignature().input, pools_first=not ops.fuses_activation)
    power = graph.compute_mean_square(graph.centred)
    range_checks = _build_raw_checks(graph, power)
    if limits.good_index is not None:
        good = ops.slice(graph.probabilities, limits.good_index, 1)
        range_checks.append(_require_range(good, checks.MIN_GOOD_PROBABILITY, np.inf, Reason.FAULT))
    if len(limits.low_db):
        range_checks += _build_reference_checks(graph, limits)
    reason = _build_highest_reason(ops, range_checks, limits.default_reason)
    ops.add_output("probabilities", graph.probabilities, len(network.dense_layers[-1].bias))
    ops.add_output("rms", ops.reshape(ops.apply("Sqrt", power)))
    ops.add_output("window_verdict", ops.reshape(_build_verdict(ops, reason)))
    ops.add_output("window_reason", ops.reshape(reason))
    return ops.serialize()


def _build_highest_reason(ops: Ops, range_checks: list[_RangeCheck], default_reason: Reason) -> Tensor:
    """Return the highest reason code among the failed `range_checks`, or `default_reason` if all pass."""
    tensors, *columns = zip(*range_checks, strict=True)
    low, high, low_reasons, high_reasons = map(np.hstack, columns)
    signed_values = ops.apply("Mul", ops.concatenate([*tensors, *tensors]), np.repeat([-1, 1], len(low)))
    passed = ops.compare("LessEqual", signed_values, np.append(-low, high))
    reasons = np.append(low_reasons, high_reasons)
    return ops.reduce("Max", ops.apply("Sub", reasons, ops.apply("Mul", passed, reasons - default_reason)))


def _build_verdict(ops: Ops, reason: Tensor) -> Tensor:
    is_reason = ops.compare("Equal", reason, np.array(list(Reason)))
    return ops.apply("MatMul", is_reason, np.array([[reason.verdict] for reason in Reason]))


def _build_clipping_excess(ops: Ops, distances: Tensor, samples: int, step: Tensor, span: Tensor) -> Tensor:
    """Return a positive number if the `distances` from an extreme show clipping. See `get_clipping_threshold`."""
    # A sample equal to the extreme adds 0 to the sum, and every other sample adds _MIN_POSITIVE.
    others = ops.reduce("Sum", ops.apply("Minimum", distances, _MIN_POSITIVE))
    equal_count = ops.apply("Sub", float(samples), ops.apply("Mul", others, 1 / _MIN_POSITIVE))
    is_near = ops.compare("LessEqual", distances, ops.apply("Mul", step, checks.CLIPPING_NEAR_STEPS))
    by_chance = ops.apply("Mul", ops.apply("Div", step, span), checks.CLIPPING_STEP_WEIGHT)
    over_threshold = ops.apply("Sub", equal_count, checks.get_clipping_threshold(samples) - 1.0)
    weighted_count = ops.apply("Mul", equal_count, float(checks.CLIPPING_NEAR_RATIO))
    over_near = ops.apply("Sub", weighted_count, ops.reduce("Sum", is_near))
    return ops.apply("Minimum", ops.apply("Sub", over_threshold, by_chance), over_near)


def _build_raw_checks(graph: NetworkGraph, power: Tensor) -> list[_RangeCheck]:
    """Return the checks for clipping, repeats, dropouts, and flat or non-finite samples."""
    ops, samples = graph.ops, graph.network.window_samples
    raw, bound = ops.apply("Mul", graph.raw, _RAW_SCALE), checks.MAX_MAGNITUDE * _RAW_SCALE
    largest, smallest = ops.reduce("Max", raw), ops.reduce("Min", raw)

    span = ops.apply("Sub", largest, smallest)
    rises = ops.apply("Relu", ops.apply("Sub", ops.slice(raw, 1, samples - 1), ops.slice(raw, 0, samples - 1)))
    step = ops.reduce("Min", ops.apply("Add", rises, ops.apply("Mul", ops.compare("LessEqual", rises, 0.0), span)))
    excess_at_largest, excess_at_smallest = (
        _build_clipping_excess(ops, distances, samples, step, span)
        for distances in (ops.apply("Sub", largest, raw), ops.apply("Sub", raw, smallest))
    )

    count = samples // checks.DROPOUT_SAMPLES
    blocks = ops.reshape(graph.truncate(raw, samples, count * checks.DROPOUT_SAMPLES), count, checks.DROPOUT_SAMPLES)
    block_max, block_min = ops.reduce("Max", blocks, 2, keep_axis=False), ops.reduce("Min", blocks, 2, keep_axis=False)
    ranges = ops.apply("Sub", block_max, block_min)

    shifts, probes = samples - 1 - checks.REPEAT_PROBES[-1], checks.REPEAT_PROBES
    pairs = ((ops.slice(raw, probe + 1, shifts), ops.slice(raw, probe, 1)) for probe in probes)
    mismatches = ops.add_all([ops.square_difference(*pair) for pair in pairs])
    return [
        _require_range(excess_at_largest, -np.inf, 0, Reason.CLIPPED),
        _require_range(excess_at_smallest, -np.inf, 0, Reason.CLIPPED),
        _require_range(ops.reduce("Min", mismatches), _MIN_POSITIVE, np.inf, Reason.REPEATED),
        _require_range(ops.reduce("Min", ranges), _MIN_POSITIVE, np.inf, Reason.DROPOUT),
        _require_range(span, _MIN_POSITIVE, np.inf, Reason.FLAT),
        _require_range(largest, -bound, bound, Reason.NON_FINITE),
        _require_range(smallest, -bound, bound, Reason.NON_FINITE),
        # A runtime's maximum may skip a NaN, but a sum never does.
        _require_range(power, 0, _MAX_FINITE, Reason.NON_FINITE),
    ]


def _build_reference_checks(graph: NetworkGraph, limits: WindowLimits) -> list[_RangeCheck]:
    """Return the checks of `limits`. In dB, all measures but `colour` are linear in log powers: one matrix product."""
    ops, powers = graph.ops, _build_powers(graph)
    all_powers = ops.concatenate([*powers.values(), _build_band_powers(graph)])
    logarithms = ops.apply("Log", ops.apply("Add", all_powers, TINY_POWER))

    # Below, a quantity in dB is represented by the row of weights that computes it from `logarithms`.
    rows = np.eye(len(powers) + len(checks.WHITE_BANDS_DB)) * 10 / math.log(10)
    db, spectrum = dict(zip(powers, rows, strict=False)), rows[len(powers) :]
    bands = np.vstack([spectrum, db["envelope"]]) if "envelope" in db else spectrum
    db["broadband"] = bands.mean(axis=0)
    db["kurtosis"] = db["diff_fourth_power"] - 2 * db["diff_power"]
    db |= {f"band_{index}": band - db["broadband"] for index, band in enumerate(bands)}

    names = list(checks.get_reasons_by_measure(graph.network.front_end.channels))
    is_colour = np.array(names) == "colour"
    measures_db = ops.apply("MatMul", logarithms, np.column_stack([db[name] for name in names if name != "colour"]))
    shape_db = ops.apply("MatMul", logarithms, (spectrum - spectrum.mean(axis=0)).T)
    white_shape_db = np.array(checks.WHITE_BANDS_DB) - np.mean(checks.WHITE_BANDS_DB)
    colour = ops.reduce("Mean", ops.square_difference(shape_db, white_shape_db))

    bounds_db, reasons = np.array([limits.low_db, limits.high_db]), np.array([limits.low_reasons, limits.high_reasons])
    with np.errstate(over="ignore"):  # a limit that overflows is unbounded
        colour_bounds = 10 ** (bounds_db[:, is_colour] / 10) - checks.COLOUR_FLOOR
    return [
        _RangeCheck(measures_db, *bounds_db[:, ~is_colour], *reasons[:, ~is_colour]),
        _RangeCheck(colour, *colour_bounds, *reasons[:, is_colour]),
    ]


def _build_powers(graph: NetworkGraph) -> dict[str, Tensor]:
    """Return the per-window powers and moments from which the measures derive, by name."""
    ops, signal, count = graph.ops, graph.signal_z, graph.length - 1
    squared_diffs = ops.square_difference(ops.slice(signal, 1, count), ops.slice(signal, 0, count))
    powers = {
        "level": graph.signal_variance,
        "quietest": _build_min_block_variance(graph),
        "diff_power": ops.reduce("Mean", squared_diffs),
        "diff_fourth_power": graph.compute_mean_square(squared_diffs),
    }
    if graph.envelope_power is not None:
        powers["envelope"] = ops.reduce("Mean", graph.envelope_power)
        relative = ops.apply("Div", graph.envelope_power, ops.apply("Add", powers["envelope"], TINY_POWER))
        powers["envelope_kurtosis"] = graph.compute_mean_square(relative)
    return powers


def _build_min_block_variance(graph: NetworkGraph) -> Tensor:
    ops, count, size = graph.ops, checks.LEVEL_BLOCKS, graph.length // checks.LEVEL_BLOCKS
    blocks = graph.split_rows(graph.signal, graph.length, count, size)
    means = ops.apply("MatMul", ops.reduce("Mean", blocks), np.ones((1, size)))  # instead of a broadcast
    return ops.reduce("Min", ops.reshape(ops.reduce("Mean", ops.square_difference(blocks, means)), count))


def _build_band_powers(graph: NetworkGraph) -> Tensor:
    """Return the signal channel's power per band, `[bands]`, averaged over its frames."""
    ops, count = graph.ops, graph.length // checks.FRAME_SAMPLES
    transform, to_bands = checks.build_spectrum_matrices()
    spectra = ops.apply("MatMul", graph.split_rows(graph.signal, graph.length, count, checks.FRAME_SAMPLES), transform)
    powers = ops.reshape(graph.square(spectra), count, len(to_bands))
    return ops.apply("MatMul", ops.reduce("Mean", powers, keep_axis=False), to_bands)
