"""Descriptor tables that parameterize the kernels for one model, so that one compilation serves all models.

Every field is 64 bits wide: a count of floats or rows, or the address of an array that the `Workspace` keeps alive.
"""

from enum import IntEnum
from typing import Annotated, Any, NamedTuple

Floats = Annotated[Any, "address of float32 values"]


class Task(IntEnum):
    """The method of `Model` that a kernel call serves."""

    PREDICT = 0
    ASSESS = 1
    MEASURE = 2


class MatrixProduct(NamedTuple):
    """`target[rows, columns] = source[rows, depth] @ weights`. Source rows overlap if `row_stride < depth`."""

    matrices: int = 0  # the number of products of this shape; their weights and targets are contiguous
    source: Floats = 0
    source_stride: int = 0  # from one product's source to the next
    row_stride: int = 0
    rows: int = 0
    depth: int = 0
    weights: Floats = 0  # in panels, each [depth, the tile's width]
    columns: int = 0
    target: Floats = 0
    tile: int = 0  # index into TILES; rows and columns are whole tiles
    tile_rows: int = 0
    tile_columns: int = 0


class WinogradTransform(NamedTuple):
    """`target = matrix @ source` for each group of rows, where `matrix` is one of `WinogradMatrices`."""

    taps: int = 0  # key of WINOGRAD
    groups: int = 0
    columns: int = 0  # whole vectors
    source: Floats = 0
    source_row_stride: int = 0
    source_group_stride: int = 0
    target: Floats = 0
    target_row_stride: int = 0
    target_group_stride: int = 0
    pools: int = False  # whether the bias, ReLU and pooling follow
    bias: Floats = 0


class FilterStep(NamedTuple):
    """An input transform, one product per Winograd point, and an output transform. Any of them may be empty."""

    inputs: WinogradTransform = WinogradTransform()
    product: MatrixProduct = MatrixProduct()
    outputs: WinogradTransform = WinogradTransform()


class FilterStage(NamedTuple):
    """A FIR filter or a convolution layer. `step_count` is 0 if the model has no such stage."""

    steps: Annotated[Any, FilterStep] = 0  # the address of a table of `FilterStep`
    step_count: int = 0
    target: Floats = 0
    valid_floats: int = 0  # of the target
    written_floats: int = 0  # steps write whole groups; the excess over `valid_floats` is zeroed


class DenseStage(NamedTuple):
    product: MatrixProduct
    bias: Floats


class FrontEndStage(NamedTuple):
    window_samples: int
    length: int  # of each channel
    centred: Floats
    low_pass: FilterStage
    band_pass: FilterStage
    block_mean: MatrixProduct  # of the squares of the band-passed signal; its target then becomes the envelope
    signal: Floats  # channel 0 before the z-score
    target: Floats  # the z-scored channels, interleaved


class ChecksStage(NamedTuple):
    default_reason: int  # the code of a window that passes every check
    good_index: int  # -1 for none
    clipped_count: int
    taper: Floats
    spectrum: MatrixProduct
    to_bands: MatrixProduct
    measures: Floats
    measure_count: int
    limit_count: int  # `measure_count`, or 0 without a reference
    low_db: Floats
    high_db: Floats
    low_reasons: Floats
    high_reasons: Floats


class Stages(NamedTuple):
    front_end: FrontEndStage
    convolutions: Annotated[Any, FilterStage]
    convolution_count: int
    dense_layers: Annotated[Any, DenseStage]
    dense_count: int
    class_count: int
    checks: ChecksStage
