"""Networks of the production shapes with random weights, for tests and benchmarks that need no training."""

from dataclasses import replace
from itertools import pairwise

import msgspec
import numpy as np

from mskacnn.engine import Model
from mskacnn.frozen import FrontEnd, ModelMetadata, Reason, TrainedModel, WindowReference
from mskacnn.frozen.checks import get_clipping_threshold, get_reasons_by_measure
from mskacnn.frozen.layers import POOL_WIDTH, Convolution, Dense, FoldedNetwork
from mskacnn.frozen.trained import FIRST_STRIDE

CLASSES = ("ball", "inner_race", "normal", "outer_race", "ball_mixing")
# For each convolution, the (width, filters) of its branches; then the units of the hidden dense layer.
SHAPES = {
    "mskacnn": ([[(32, 4), (64, 4), (128, 4), (256, 4)], *([(3, n)] for n in (32, 32, 64, 64, 64))], 64),
    "wdcnn": ([[(64, 16)], *([(3, n)] for n in (32, 64, 64, 64))], 100),
}


def design_fir(taps, high, low=0.0):
    """Return a windowed-sinc filter that passes `low` to `high`, as fractions of the sample rate."""
    time = np.arange(taps) - taps // 2
    ideal = 2 * high * np.sinc(2 * high * time) - 2 * low * np.sinc(2 * low * time)
    return (ideal * np.hamming(taps)).astype(np.float32)


def make_trained_model(architecture="mskacnn", window_samples=4096, front_end=None, classes=CLASSES, seed=0):
    rng = np.random.default_rng(seed)
    front_end = front_end or FrontEnd()
    convolutions, units = SHAPES[architecture]
    weights = {}

    def add_kernel(name, *shape):
        weights[name] = rng.normal(0, np.prod(shape[:-1]) ** -0.5, shape)

    def add_norm(layer, size):
        weights.update({f"{layer}_norm/{name}": rng.uniform(0.7, 1.4, size) for name in ("gamma", "moving_variance")})
        weights.update({f"{layer}_norm/{name}": rng.normal(0, 0.2, size) for name in ("beta", "moving_mean")})

    length, channels = -(-(window_samples // front_end.decimation) // FIRST_STRIDE), front_end.channels
    for index, branches in enumerate(convolutions):
        for branch, (width, filters) in enumerate(branches):
            add_kernel(f"conv{index}/kernel{branch}", width, channels, filters)
        length, channels = length // POOL_WIDTH, sum(filters for _, filters in branches)
        add_norm(f"conv{index}", channels)
    for index, shape in enumerate([(length * channels, units), (units, len(classes))]):
        add_kernel(f"dense{index}/kernel", *shape)
        weights[f"dense{index}/bias"] = rng.normal(0, 0.1, shape[1])
    if architecture == "wdcnn":
        add_norm("dense0", units)
    metadata = ModelMetadata(
        architecture=architecture,
        classes=classes,
        good_class="normal",
        sample_rate_hz=12000.0 * front_end.decimation,
        window_samples=window_samples,
        unit="g",
        band_hz=5000.0,
    )
    return TrainedModel(metadata, front_end, {name: values.astype(np.float32) for name, values in weights.items()})


def make_paper_model():
    return make_trained_model()


def make_band_limited_model():
    return make_trained_model(front_end=FrontEnd(1, design_fir(63, 0.42)))


def make_commissioned_model():
    """Return a model whose filters are as long as those that `commission` designs for a decimation of 4."""
    return make_trained_model(
        window_samples=16384, front_end=FrontEnd(4, design_fir(233, 0.105), design_fir(63, 0.45, 0.12))
    )


def make_wdcnn_model():
    return make_trained_model("wdcnn")


def make_random_shape_model(seed):
    """Return a `Model` whose front end, layer count, branches, strides and sizes are all random."""
    rng = np.random.default_rng(seed)
    low_pass, band_pass = (rng.choice([None, 1]) and design_fir(2 * rng.integers(60) + 1, 0.3) for _ in range(2))
    front_end = FrontEnd(int(rng.choice([1, 2, 3, 7])), low_pass, band_pass)
    samples = int(rng.integers(200, 1500) * front_end.decimation + rng.integers(front_end.decimation))
    length, channels, convolutions = samples // front_end.decimation, front_end.channels, []
    for stride in [int(rng.choice([1, 3, 8, 16])), *rng.choice([1, 1, 2], rng.integers(2)).tolist()]:
        shapes = [(rng.integers(1, 12 * stride), channels, rng.integers(1, 40)) for _ in range(rng.integers(1, 4))]
        kernels = tuple(np.float32(rng.normal(0, (shape[0] * channels) ** -0.5, shape)) for shape in shapes)
        length, channels = -(-length // stride) // 2, sum(shape[2] for shape in shapes)
        convolutions.append(Convolution(kernels, np.float32(rng.normal(0, 0.3, channels)), stride))
    sizes = [length * channels, *rng.integers(2, 130, rng.integers(1, 4))]
    dense_layers = [
        Dense(np.float32(rng.normal(0, inputs**-0.5, (inputs, outputs))), np.float32(rng.normal(0, 0.3, outputs)))
        for inputs, outputs in pairwise(sizes)
    ]
    classes = ("normal", *map(str, range(1, sizes[-1])))
    metadata = replace_metadata(make_paper_model(), window_samples=samples, classes=classes).metadata
    return Model(metadata, FoldedNetwork(samples, front_end, tuple(convolutions), tuple(dense_layers)), "")


def draw_noise(trained, count, seed=0):
    return np.random.default_rng(seed).standard_normal((count, trained.metadata.window_samples), np.float32)


def replace_metadata(trained, **changes):
    return replace(trained, metadata=msgspec.structs.replace(trained.metadata, **changes))


def calibrate_on_noise(trained, *, simulated=False):
    """Return `trained` with `draw_noise` as its reference, and biased so that such noise is of the good class."""
    model, windows = Model.from_trained(trained), draw_noise(trained, 32, seed=99)
    names, measures = get_reasons_by_measure(trained.front_end.channels), model.measure(windows).T.tolist()
    limits_db = {name: (min(values) - 3, max(values) + 3) for name, values in zip(names, measures, strict=True)}
    reference = WindowReference(
        simulated=simulated, part_count=1, min_duration_s=0.1, limits_db=limits_db, typical_rms=1.0
    )
    bias = trained.weights["dense1/bias"] - np.log(model.predict(windows)).mean(axis=0)
    bias[trained.metadata.good_index] += 3
    return replace_metadata(replace(trained, weights=trained.weights | {"dense1/bias": bias}), reference=reference)


def make_corrupted_windows(trained):
    """Return windows, and the reason that each must get from a model prepared by `calibrate_on_noise`."""
    good, samples = draw_noise(trained, 1, seed=5)[0], trained.metadata.window_samples
    time = np.arange(samples) / trained.front_end.decimation

    def overwrite(index, values):
        window = good.copy()
        window[index] = values
        return window

    def insert_peaks(values):
        return overwrite(np.arange(len(values)) * 300, values)

    def change_last_ulp(values):
        return np.float32([*values[:-1], np.nextafter(values[-1], np.float32(0))])

    third, peaks = samples // 3, np.full(get_clipping_threshold(samples), 5, np.float32)
    cases = [
        (good, Reason.GOOD),
        (good + 10_000, Reason.GOOD),
        (good + 2 * np.sin(0.05 * time), Reason.LOUD),
        (good * 9.81, Reason.LOUD),
        (good * 1e14, Reason.LOUD),
        (good * 0.1, Reason.QUIET),
        (good * 1e-20, Reason.QUIET),
        (overwrite(slice(third, 2 * third), good[third : 2 * third] * 0.05), Reason.QUIET),
        (np.minimum(good, 2), Reason.CLIPPED),
        (np.maximum(good, -2), Reason.CLIPPED),
        *((np.round(good * steps) / steps, Reason.GOOD) for steps in (3, 4, 5)),
        (np.round(good.clip(-1.5, 1.5) * 4) / 4, Reason.CLIPPED),
        (overwrite(slice(-62, None), good[:62]), Reason.REPEATED),
        (overwrite(slice(160, 176), 0.25), Reason.DROPOUT),
        *((insert_peaks(extremes), Reason.CLIPPED) for extremes in (peaks, -peaks)),
        *((insert_peaks(change_last_ulp(extremes)), Reason.GOOD) for extremes in (peaks, -peaks)),
        (overwrite(slice(-62, None), change_last_ulp(good[:62])), Reason.GOOD),
        (overwrite(slice(160, 176), change_last_ulp(np.full(16, 0.25, np.float32))), Reason.GOOD),
        (overwrite(slice(-62, None), change_last_ulp(good[:62])) * 2.0**-100, Reason.QUIET),
        (insert_peaks(change_last_ulp(peaks)) * 2.0**-100, Reason.QUIET),
        (good + 1e4 * (time > time[third]), Reason.LOUD),  # its blocks have a small variance about a large mean
        (np.zeros(samples), Reason.FLAT),
        (np.full(samples, 2.7), Reason.FLAT),
        *((overwrite(index, value), Reason.NON_FINITE) for index in (0, 1001, -1) for value in (np.nan, np.inf, -2e15)),
    ]
    return np.array([window for window, _ in cases], np.float32), [reason for _, reason in cases]
