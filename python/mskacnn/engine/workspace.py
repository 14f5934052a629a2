"""The memory layout of a model: packed weights, buffers and the tables of `stages`, which kernels know by address."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from mskacnn.engine import stages
from mskacnn.engine.machine_code import LANES, NARROW_TILE, TILES
from mskacnn.engine.stages import FilterStage, FilterStep, MatrixProduct, WinogradTransform
from mskacnn.engine.transforms import GROUP_OUTPUTS, QUARTER_FRAME, WINOGRAD, build_folded_dft
from mskacnn.frozen import checks
from mskacnn.frozen.layers import POOL_WIDTH, Convolution, FoldedNetwork, merge_branches, to_polyphase, unroll_kernel

FLOAT_BYTES = 4
_CACHE_LINE_FLOATS = 16
_BLOCK_FLOATS = 1 << 18  # contiguous arrays cause fewer cache conflicts than scattered ones
_MIN_SCRATCH_FLOATS = 1 << 14  # so that layers of different sizes share one scratch buffer
# With fewer parts or groups than these, a second level of Winograd transforms costs more than it saves.
_MIN_PARTS_TO_NEST = 3
_MIN_GROUPS_TO_NEST = 32
# Candidate numbers of FIR outputs to compute in parallel. The best depends on how the tap count rounds up.
_FIR_POSITIONS = (16, 32)


def round_up(count: int, multiple: int) -> int:
    return count + -count % multiple


def zero_pad(values: np.ndarray, *shape: int) -> np.ndarray:
    """Return `values` as float32, with zeros appended on each axis up to `shape`."""
    padded = np.zeros(shape, np.float32)
    padded[tuple(map(slice, values.shape))] = values
    return padded


def _flatten_fields(table: Any) -> Iterator[int]:
    for field in table:
        yield from _flatten_fields(field) if isinstance(field, tuple) else [int(field)]


class Arena:
    """An arena allocator. Each method returns the address of an array that lives as long as the arena."""

    def __init__(self) -> None:
        self._arrays: list[np.ndarray] = []
        self._free = np.zeros(0, np.float32)  # the rest of the newest block
        self._scratch: dict[tuple[str, int], int] = {}

    def store_table(self, rows: Sequence[Any]) -> int:
        self._arrays.append(np.fromiter(_flatten_fields(rows), np.int64))
        return self._arrays[-1].ctypes.data

    def store_floats(self, values: np.ndarray) -> int:
        """Copy `values` into the arena as float32, aligned to a cache line."""
        size = round_up(values.size, _CACHE_LINE_FLOATS)
        if size > len(self._free):
            block = np.zeros(max(size, _BLOCK_FLOATS) + _CACHE_LINE_FLOATS, np.float32)
            self._arrays.append(block)
            self._free = block[-block.ctypes.data // FLOAT_BYTES % _CACHE_LINE_FLOATS :]
        array, self._free = self._free[: values.size], self._free[size:]
        array[:] = values.ravel()
        return array.ctypes.data

    def allocate_zeros(self, count: int) -> int:
        return self.store_floats(np.zeros(count, np.float32))

    def get_scratch(self, purpose: str, count: int) -> int:
        """Return one uninitialized buffer to all callers with these arguments, so that it stays in the CPU cache."""
        count = max(count, _MIN_SCRATCH_FLOATS)
        if (purpose, count) not in self._scratch:
            self._scratch[purpose, count] = self.allocate_zeros(count)
        return self._scratch[purpose, count]


class StridedMatrix(NamedTuple):
    address: int
    stride: int  # floats from one row to the next

    def get_row_address(self, row: int) -> int:
        return self.address + row * self.stride * FLOAT_BYTES


def _choose_tile(rows: int, columns: int) -> int:
    """Return the index of the tile in `TILES` with the lowest estimated cost for a `[rows, columns]` product."""

    def estimate_cycles(tile: int) -> float:
        height, vectors = TILES[tile]
        count = round_up(rows, height) // height * -(-columns // (vectors * LANES))
        # The CPU does two FMAs or two loads per cycle, and an FMA has a latency of four cycles.
        # Each load adds a small cost, larger for weights, which come from an outer cache level.
        return count * (max(height * vectors / 2, (height + vectors) / 2, 4) + 0.05 * height + 0.4 * vectors)

    return min(range(len(TILES)), key=estimate_cycles)


def build_product(
    arena: Arena, source: StridedMatrix, rows: int, weights: np.ndarray, tile: int | None = None
) -> MatrixProduct:
    """Describe `source @ weights` with a newly allocated target. `source` must hold whole tiles of rows."""
    packed = _pack_weights(arena, rows, weights[None], tile)
    return packed._replace(
        source=source.address, row_stride=source.stride, target=arena.allocate_zeros(packed.rows * packed.columns)
    )


def build_scratch_products(arena: Arena, rows: int, row_stride: int, weights: np.ndarray) -> MatrixProduct:
    """Describe one product per matrix in `weights`. Sources and targets are scratch, valid until the next product."""
    packed = _pack_weights(arena, rows, weights)
    source_stride = (packed.rows - 1) * row_stride + packed.depth
    return packed._replace(
        source=arena.get_scratch("sources", packed.matrices * source_stride),
        source_stride=source_stride,
        row_stride=row_stride,
        target=arena.get_scratch("targets", packed.matrices * packed.rows * packed.columns),
    )


def _pack_weights(arena: Arena, rows: int, weights: np.ndarray, tile: int | None = None) -> MatrixProduct:
    """Store `weights[matrices, depth, columns]` as tile-wide panels. The product has no source or target yet."""
    count, depth, columns = weights.shape
    tile = _choose_tile(rows, columns) if tile is None else tile
    height, width = TILES[tile][0], TILES[tile][1] * LANES
    rows, columns = round_up(rows, height), round_up(columns, width)
    panels = zero_pad(weights, count, depth, columns).reshape(count, depth, -1, width).swapaxes(1, 2)
    return MatrixProduct(
        matrices=count,
        rows=rows,
        depth=depth,
        weights=arena.store_floats(panels),
        columns=columns,
        tile=tile,
        tile_rows=height,
        tile_columns=width,
    )


def _split_taps(kernel: np.ndarray) -> tuple[int, int]:
    """Return the taps per part, and the number of parts, into which `kernel` is split for Winograd filtering."""
    taps = 3 if len(kernel) <= 3 else GROUP_OUTPUTS
    return taps, -(-len(kernel) // taps)


def count_multiplications(kernel: np.ndarray) -> float:
    """Return the multiplications per output value that Winograd filtering needs for `kernel`."""
    taps, parts = _split_taps(kernel)
    return (taps + GROUP_OUTPUTS - 1) * parts * kernel.shape[1] / GROUP_OUTPUTS


def count_floats_read(rows: int, kernel: np.ndarray) -> int:
    """Return how many floats `build_filter_steps` reads from its source. Those past the last tap must be finite."""
    return (round_up(rows, GROUP_OUTPUTS) + round_up(len(kernel), GROUP_OUTPUTS)) * kernel.shape[1] + LANES


def build_filter_steps(
    arena: Arena, source: int, rows: int, kernel: np.ndarray, target: StridedMatrix, bias: int = 0, nest: bool = True
) -> list[FilterStep]:
    """Return the steps for `target[row] = sum(source[row + tap] @ kernel[tap])`, with `rows` rounded up to a group.

    `kernel` is `[taps, channels, filters]`, with whole vectors of filters. If `bias` is an address, the bias, ReLU and
    pooling follow. `nest` allows a second level of Winograd transforms.
    """
    # A long kernel is split into parts of four taps. Their spacing equals that of the input groups, so each group
    # is transformed once, and at each Winograd point the parts form a shorter kernel over the groups.
    (taps, parts), (_, channels, filters) = _split_taps(kernel), kernel.shape
    groups, width = -(-rows // GROUP_OUTPUTS), round_up(channels, LANES)
    kernel_parts = zero_pad(kernel, parts * taps, width, filters).reshape(parts, taps, width, filters)
    shorter_kernels = np.tensordot(WINOGRAD[taps].from_taps, kernel_parts, (1, 1))
    points = len(shorter_kernels)

    def build_input_transform(inputs: StridedMatrix) -> WinogradTransform:
        group_stride = GROUP_OUTPUTS * channels
        return WinogradTransform(taps, groups + parts - 1, width, source, channels, group_stride, *inputs, width)

    def build_output_transform(sums: StridedMatrix, sums_stride: int) -> WinogradTransform:
        group_stride = (GROUP_OUTPUTS // POOL_WIDTH if bias else GROUP_OUTPUTS) * target.stride
        return WinogradTransform(taps, groups, filters, *sums, sums_stride, *target, group_stride, bool(bias), bias)

    # `inputs` and `sums` have a row for each point.
    if nest and parts >= _MIN_PARTS_TO_NEST and groups >= _MIN_GROUPS_TO_NEST:
        # Apply Winograd to the shorter kernels too. Only once, since each level multiplies the rounding errors.
        sizes = count_floats_read(groups, shorter_kernels[0]), round_up(groups, GROUP_OUTPUTS) * filters
        inputs, sums = (StridedMatrix(arena.allocate_zeros(points * size), size) for size in sizes)
        steps = [FilterStep(inputs=build_input_transform(inputs))]
        for point, shorter in enumerate(shorter_kernels):
            point_sums = StridedMatrix(sums.get_row_address(point), filters)
            steps += build_filter_steps(arena, inputs.get_row_address(point), groups, shorter, point_sums, nest=False)
        return [*steps, FilterStep(outputs=build_output_transform(sums, filters))]

    products = build_scratch_products(arena, groups, width, shorter_kernels.reshape(points, parts * width, filters))
    inputs = StridedMatrix(products.source, products.source_stride)
    sums = StridedMatrix(products.target, products.rows * products.columns)
    return [FilterStep(build_input_transform(inputs), products, build_output_transform(sums, products.columns))]


class Workspace:
    """The owner of the memory that the `Stages` table at `address` points into. It is not thread-safe.

    Buffers start as zeros, and kernels leave their margins zero, since those pad the filters and convolutions.
    """

    def __init__(self, network: FoldedNetwork, limits: checks.WindowLimits) -> None:
        self._arena = arena = Arena()
        self._network = network
        self._length = network.window_samples // network.front_end.decimation

        # Each stage writes into the padded input buffer of the next, so they are laid out from last to first.
        lengths, channels = [self._length], [network.front_end.channels]
        for layer in network.convolutions:
            lengths.append(layer.get_pooled_length(lengths[-1]))
            channels.append(round_up(len(layer.bias), LANES))
        target = arena.allocate_zeros((lengths[-1] + 1) * channels[-1])
        dense_layers = self._build_dense_layers(target, lengths[-1], channels[-1])
        convolutions: list[FilterStage] = []
        for index, layer in reversed(list(enumerate(network.convolutions))):
            stage, target = self._build_convolution(layer, lengths[index], channels[index], target)
            convolutions.insert(0, stage)

        table = stages.Stages(
            self._build_front_end(target),
            arena.store_table(convolutions),
            len(convolutions),
            arena.store_table(dense_layers),
            len(dense_layers),
            len(network.dense_layers[-1].bias),
            self._build_checks(limits),
        )
        self.address = arena.store_table([table])

    def _build_front_end(self, target: int) -> stages.FrontEndStage:
        arena, front_end, samples = self._arena, self._network.front_end, self._network.window_samples
        decimation, low_taps, band_taps = front_end.decimation, front_end.signal_taps, front_end.envelope_band_pass
        half_width = max(len(taps) // 2 for taps in (low_taps, band_taps, [0]) if taps is not None)
        # A filter rounds both its rows and its taps up to whole groups.
        margin = round_up(half_width, LANES) + 3 * GROUP_OUTPUTS * max(_FIR_POSITIONS) * decimation
        centred = arena.allocate_zeros(margin + samples + margin) + margin * FLOAT_BYTES

        low_pass, band_pass, block_mean = FilterStage(), FilterStage(), MatrixProduct()
        if low_taps is not None:
            low_pass = self._build_fir(centred, low_taps, decimation, self._length)
        if band_taps is not None:
            # With one vector of means per row, the product's target is a contiguous signal.
            weights = unroll_kernel(np.full((decimation, 1, 1), 1 / decimation), decimation, LANES)[:, 0]
            rows = round_up(-(-self._length // LANES), TILES[NARROW_TILE][0])
            band_pass = self._build_fir(centred, band_taps, 1, self._length * decimation, rows * len(weights))
            block_mean = build_product(arena, StridedMatrix(band_pass.target, len(weights)), rows, weights, NARROW_TILE)
        signal = low_pass.target or centred
        return stages.FrontEndStage(samples, self._length, centred, low_pass, band_pass, block_mean, signal, target)

    def _build_fir(self, signal: int, taps: np.ndarray, step: int, outputs: int, min_floats: int = 0) -> FilterStage:
        """Return a FIR stage that keeps every `step`-th output. Its target holds at least `min_floats`."""
        kernels = (to_polyphase(unroll_kernel(taps[:, None, None], step, n), step * n) for n in _FIR_POSITIONS)
        kernel = min(kernels, key=count_multiplications)
        positions = kernel.shape[2]
        written = round_up(outputs, GROUP_OUTPUTS * positions)
        source, target = signal - len(taps) // 2 * FLOAT_BYTES, self._arena.allocate_zeros(max(written, min_floats))
        steps = build_filter_steps(self._arena, source, written // positions, kernel, StridedMatrix(target, positions))
        return FilterStage(self._arena.store_table(steps), len(steps), target, outputs, written)

    def _build_convolution(
        self, layer: Convolution, length: int, channels: int, target: int
    ) -> tuple[FilterStage, int]:
        """Return the layer's stage, and the address at which it expects its `[length, channels]` input."""
        arena, filters = self._arena, round_up(len(layer.bias), LANES)
        kernel, before = merge_branches(layer, length)
        kernel = to_polyphase(zero_pad(kernel, len(kernel), channels, filters), layer.stride)
        rows = layer.get_pooled_length(length) * POOL_WIDTH
        # The previous layer may write one row past its length.
        source = arena.allocate_zeros(max(count_floats_read(rows, kernel), (before + length + 1) * channels))
        bias = arena.store_floats(zero_pad(layer.bias, filters))
        steps = build_filter_steps(arena, source, rows, kernel, StridedMatrix(target, filters), bias)
        valid, written = (count // POOL_WIDTH * filters for count in (rows, round_up(rows, GROUP_OUTPUTS)))
        stage = FilterStage(arena.store_table(steps), len(steps), target, valid, written)
        return stage, source + before * channels * FLOAT_BYTES

    def _build_dense_layers(self, source: int, length: int, channels: int) -> list[stages.DenseStage]:
        """Return the dense stages. The first reads `[length, channels]` at `source`, with padded channels."""
        first, *others = self._network.dense_layers
        by_time = first.weights.reshape(length, len(self._network.convolutions[-1].bias), len(first.bias))
        first_weights = zero_pad(by_time, length, channels, len(first.bias)).reshape(-1, len(first.bias))
        dense_stages = []
        for weights, bias in [(first_weights, first.bias), *((layer.weights, layer.bias) for layer in others)]:
            product = build_product(self._arena, StridedMatrix(source, 0), 1, weights)
            dense_stages.append(stages.DenseStage(product, self._arena.store_floats(zero_pad(bias, product.columns))))
            source = product.target
        return dense_stages

    def _build_checks(self, limits: checks.WindowLimits) -> stages.ChecksStage:
        arena, (weights, to_bands) = self._arena, build_folded_dft()
        spectrum = build_scratch_products(arena, self._length // checks.FRAME_SAMPLES, QUARTER_FRAME, weights)
        band_count = to_bands.shape[2]
        to_bands = zero_pad(to_bands, spectrum.matrices, spectrum.columns, band_count).reshape(-1, band_count)
        count = len(checks.get_reasons_by_measure(self._network.front_end.channels))
        return stages.ChecksStage(
            limits.default_reason,
            -1 if limits.good_index is None else limits.good_index,
            checks.get_clipping_threshold(self._network.window_samples),
            arena.store_floats(checks.build_frame_taper()),
            spectrum,
            build_product(arena, StridedMatrix(arena.allocate_zeros(len(to_bands)), 0), 1, to_bands),
            arena.allocate_zeros(count),
            count,
            len(limits.low_db),
            *map(arena.store_floats, (limits.low_db, limits.high_db, limits.low_reasons, limits.high_reasons)),
        )
