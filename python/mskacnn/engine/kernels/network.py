"""Kernels from a raw window to class probabilities. Matrix products take nearly all of the engine's time."""

import math
from typing import Any

import numpy as np

from mskacnn.engine.kernels.intrinsics import (
    ZERO,
    add_in_any_order,
    compute_mean,
    compute_mean_square,
    define_pooled_transform,
    define_tile_product,
    define_transform,
    kernel,
    offset_pointer,
    sqrt32,
)
from mskacnn.engine.machine_code import LANES, TILES
from mskacnn.engine.stages import FilterStage, Floats, FrontEndStage, MatrixProduct, Stages, WinogradTransform
from mskacnn.engine.transforms import WINOGRAD
from mskacnn.frozen.layers import TINY_POWER

_tile_0, _tile_1, _tile_2, _tile_3, _tile_4 = (define_tile_product(*tile) for tile in TILES)
_inputs_3, _inputs_4 = (define_transform(WINOGRAD[taps].from_inputs) for taps in (3, 4))
_outputs_3, _outputs_4 = (define_transform(WINOGRAD[taps].to_outputs) for taps in (3, 4))
_pooled_3, _pooled_4 = (define_pooled_transform(WINOGRAD[taps].to_outputs) for taps in (3, 4))


@kernel
def multiply_matrices(product: MatrixProduct) -> None:
    """Compute each matrix product that `product` describes, tile by tile."""
    stride, depth, columns = product.row_stride, product.depth, product.columns
    for index in range(product.matrices):
        column = 0
        while column < columns:
            # One panel of weights stays in the L1 cache for all rows.
            weights = offset_pointer(product.weights, (index * columns + column) * depth)
            row = 0
            while row < product.rows:
                source = offset_pointer(product.source, index * product.source_stride + row * stride)
                target = offset_pointer(product.target, (index * product.rows + row) * columns + column)
                if product.tile == 0:
                    _tile_0(source, stride, depth, weights, target, columns)
                elif product.tile == 1:
                    _tile_1(source, stride, depth, weights, target, columns)
                elif product.tile == 2:
                    _tile_2(source, stride, depth, weights, target, columns)
                elif product.tile == 3:
                    _tile_3(source, stride, depth, weights, target, columns)
                else:
                    _tile_4(source, stride, depth, weights, target, columns)
                row += product.tile_rows
            column += product.tile_columns


@kernel
def _transform_inputs(stage: WinogradTransform) -> None:
    """Apply the Winograd input transform to each group of rows."""
    # Row-major, since wide rows evict each other from the cache. One loop, since two cost too much on narrow rows.
    group = lane = 0
    while group < stage.groups:
        source = offset_pointer(stage.source, group * stage.source_group_stride + lane)
        target = offset_pointer(stage.target, group * stage.target_group_stride + lane)
        if stage.taps == 3:
            _inputs_3(source, stage.source_row_stride, target, stage.target_row_stride)
        else:
            _inputs_4(source, stage.source_row_stride, target, stage.target_row_stride)
        group, lane = (group, lane + LANES) if lane + LANES < stage.columns else (group + 1, 0)


@kernel
def _transform_outputs(stage: WinogradTransform) -> None:
    """Apply the Winograd output transform, and with `stage.pools` the pooling, bias and ReLU."""
    for lane in range(0, stage.columns, LANES):
        for group in range(stage.groups):
            source = offset_pointer(stage.source, group * stage.source_group_stride + lane)
            target = offset_pointer(stage.target, group * stage.target_group_stride + lane)
            bias = offset_pointer(stage.bias, lane)
            if stage.pools and stage.taps == 3:
                _pooled_3(source, stage.source_row_stride, bias, target, stage.target_row_stride)
            elif stage.pools:
                _pooled_4(source, stage.source_row_stride, bias, target, stage.target_row_stride)
            elif stage.taps == 3:
                _outputs_3(source, stage.source_row_stride, target, stage.target_row_stride)
            else:
                _outputs_4(source, stage.source_row_stride, target, stage.target_row_stride)


@kernel
def run_filter(stage: FilterStage) -> None:
    for index in range(stage.step_count):
        step = stage.steps[index]
        _transform_inputs(step.inputs)
        multiply_matrices(step.product)
        _transform_outputs(step.outputs)
    for index in range(stage.valid_floats, stage.written_floats):  # restore the next layer's zero padding
        stage.target[index] = ZERO


@kernel
def run_network(stages: Stages, raw_variance: np.float32, probabilities: Floats) -> None:
    """Fill `probabilities`, with NaN if `raw_variance` is not finite. `run_front_end` must have run."""
    if not raw_variance < np.inf:  # ReLU would turn a NaN into zero, and so into plausible probabilities
        for index in range(stages.class_count):
            probabilities[index] = np.nan
        return

    for index in range(stages.convolution_count):
        run_filter(stages.convolutions[index])
    for index in range(stages.dense_count):
        product, bias = stages.dense_layers[index]
        multiply_matrices(product)
        floor = ZERO if index < stages.dense_count - 1 else np.float32(-np.inf)
        for unit in range(product.columns):
            value = product.target[unit] + bias[unit]
            product.target[unit] = floor if value < floor else value

    logits = stages.dense_layers[stages.dense_count - 1].product.target
    largest, total = logits[0], ZERO
    for index in range(stages.class_count):
        largest = logits[index] if logits[index] > largest else largest
    for index in range(stages.class_count):
        probabilities[index] = math.exp(np.float64(logits[index] - largest))
        total += probabilities[index]
    for index in range(stages.class_count):
        probabilities[index] /= total


@kernel
def compute_z_scale(variance: np.float32) -> np.float32:
    return np.float32(1) / sqrt32(variance + np.float32(TINY_POWER))


@kernel
def run_front_end(stage: FrontEndStage, raw: Floats) -> tuple[Any, Any]:
    """Fill `stage.target` with the z-scored channels, and return the variances of `raw` and of the signal channel."""
    first, length = raw[0], stage.length
    offset = compute_mean(first, raw, stage.window_samples)
    squares = ZERO
    for index in range(stage.window_samples):
        stage.centred[index] = sample = (raw[index] - first) - offset
        squares = add_in_any_order(squares, sample * sample)
    raw_variance = squares / np.float32(stage.window_samples)

    mean, variance = ZERO, raw_variance
    if stage.low_pass.step_count:
        run_filter(stage.low_pass)
        mean = compute_mean(ZERO, stage.signal, length)
        variance = compute_mean_square(mean, stage.signal, length)
    scale = compute_z_scale(variance)
    if not stage.band_pass.step_count:
        for index in range(length):
            stage.target[index] = (stage.signal[index] - mean) * scale
        return raw_variance, variance

    run_filter(stage.band_pass)
    band_passed, envelope = stage.band_pass.target, stage.block_mean.target
    for index in range(stage.band_pass.valid_floats):
        band_passed[index] *= band_passed[index]
    multiply_matrices(stage.block_mean)
    for index in range(length):
        envelope[index] = sqrt32(envelope[index])
    envelope_mean = compute_mean(ZERO, envelope, length)
    envelope_scale = compute_z_scale(compute_mean_square(envelope_mean, envelope, length))
    for index in range(length):
        stage.target[2 * index] = (stage.signal[index] - mean) * scale
        stage.target[2 * index + 1] = (envelope[index] - envelope_mean) * envelope_scale
    return raw_variance, variance
