import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import random_models
import reference_engine
from mskacnn.engine import Model, check_raw
from mskacnn.engine.machine_code import CPU_FEATURES
from mskacnn.errors import ModelError, SignalError
from mskacnn.frozen import FrontEnd, Reason
from mskacnn.frozen.checks import get_reasons_by_measure
from random_models import (
    calibrate_on_noise,
    design_fir,
    draw_noise,
    make_corrupted_windows,
    make_trained_model,
    replace_metadata,
)
from reference_engine import ReferenceEngine

MODEL_FACTORIES = [
    random_models.make_paper_model,
    random_models.make_band_limited_model,
    random_models.make_commissioned_model,
    random_models.make_wdcnn_model,
]


def assert_matches_reference(model, windows):
    reference = ReferenceEngine(model)
    np.testing.assert_allclose(model.predict(windows), reference.predict(windows), atol=1e-5)
    np.testing.assert_allclose(model.assess(windows), reference.assess(windows), rtol=1e-5, atol=1e-5)
    np.testing.assert_allclose(model.measure(windows), reference.measure(windows), atol=1e-3)


@pytest.mark.parametrize("make_model", MODEL_FACTORIES)
@pytest.mark.platform
def test_real_shapes_match_reference_with_and_without_dc_offset(make_model):
    trained = calibrate_on_noise(make_model())
    assert_matches_reference(Model.from_trained(trained), draw_noise(trained, 3) + np.float32([[0], [-50], [1e5]]))


def test_largest_front_end_matches_reference():
    trained = make_trained_model("wdcnn", 512 * 128, FrontEnd(128, design_fir(3001, 0.003), design_fir(201, 0.4, 0.1)))
    assert_matches_reference(Model.from_trained(trained), draw_noise(trained, 1) + 100)


@settings(max_examples=60)
@given(st.integers(0, 2**32))
def test_random_shape_matches_reference(seed):
    model = random_models.make_random_shape_model(seed)
    samples, rng = model.window_samples, np.random.default_rng(seed)
    model.assess(np.full((1, samples), np.nan))  # must leave no NaN in the buffers
    assert_matches_reference(model, rng.standard_normal((2, samples), np.float32))


@pytest.mark.skipif("+avx2" not in CPU_FEATURES, reason="runs code for AVX2")
@pytest.mark.parametrize("name, features", [("haswell", "+avx,+avx2,+fma"), ("generic", "")])
def test_other_vector_widths_give_the_same_results(name, features):
    if name == "haswell" and "+avx512f" not in CPU_FEATURES:
        pytest.skip("this processor's own vectors have that width")
    selection = "match_reference or matches_reference or corrupted_window or buffer_bounds"
    process = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", Path(__file__).parent, "-k", selection],
        env=os.environ | {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stdout + process.stderr


@pytest.mark.parametrize("make_model", MODEL_FACTORIES)
def test_each_corrupted_window_gets_its_reason(make_model):
    trained = calibrate_on_noise(make_model())
    windows, reasons = make_corrupted_windows(trained)
    assert Model.from_trained(trained).assess(windows)[:, 0].tolist() == reasons


@pytest.mark.parametrize("name", get_reasons_by_measure(2))
@pytest.mark.parametrize("side", [0, 1])
def test_each_limit_gives_its_own_reason(name, side):
    trained = calibrate_on_noise(random_models.make_commissioned_model())
    limits_db = trained.metadata.reference.limits_db | {name: [(100.0, 200.0), (-200.0, -100.0)][side]}
    reference = msgspec.structs.replace(trained.metadata.reference, limits_db=dict(sorted(limits_db.items())))
    model = Model.from_trained(replace_metadata(trained, reference=reference))
    assert model.assess(draw_noise(trained, 1))[0, 0] == get_reasons_by_measure(2)[name][side]


def test_good_reason_requires_a_measured_reference():
    measured = calibrate_on_noise(random_models.make_paper_model())
    for trained, reason in [
        (measured, Reason.GOOD),
        (replace_metadata(measured, good_class="ball"), Reason.FAULT),
        (replace_metadata(measured, good_class=None), Reason.NO_REFERENCE),
        (replace_metadata(measured, reference=None), Reason.NO_REFERENCE),
        (calibrate_on_noise(random_models.make_paper_model(), simulated=True), Reason.NO_REFERENCE),
    ]:
        assert Model.from_trained(trained).assess(draw_noise(trained, 1))[0, 0] == reason


@pytest.mark.parametrize("layer", ["conv0/kernel0", "conv3/kernel0", "dense0/kernel", "dense1/bias"])
def test_non_finite_weights_are_rejected(layer):
    trained = calibrate_on_noise(random_models.make_paper_model())
    damaged = replace(trained, weights=trained.weights | {layer: trained.weights[layer] * np.nan})
    with pytest.raises(ModelError, match="not finite"):
        Model.from_trained(damaged)


def test_non_finite_window_gives_nan_without_affecting_other_windows():
    trained = random_models.make_commissioned_model()
    model, windows = Model.from_trained(trained), draw_noise(trained, 3)
    expected = model.predict(windows)
    windows[1, 77] = np.nan
    actual = model.predict(windows)
    assert np.isnan(actual[1]).all()
    np.testing.assert_array_equal(actual[::2], expected[::2])


@settings(max_examples=300)
@given(st.integers(1, 700), st.sampled_from([2, 5, 300, 10**6]), st.data())
def test_raw_checks_match_reference_at_any_length(length, levels, data):
    samples = np.random.default_rng(length).integers(levels, size=length).astype(np.float32)
    patch = data.draw(arrays(np.float32, st.integers(0, min(length, 40))) | st.just(samples[:70].copy()))
    start = data.draw(st.integers(0, length - len(patch)))
    samples[start : start + len(patch)] = patch
    assert check_raw(samples) == reference_engine.check_raw(samples)


def test_windows_may_be_of_any_real_type_and_layout():
    model = Model.from_trained(random_models.make_paper_model())
    counts = np.random.default_rng(0).integers(-2000, 2000, (2, 8192), np.int16)[:, ::2]
    expected = model.predict(counts.astype(np.float32))
    read_only = np.frombuffer(b"\0" + counts.astype(np.float32).tobytes(), np.float32, offset=1).reshape(2, -1)
    for windows in (counts, counts.tolist(), counts.astype(">f4"), np.asfortranarray(counts, np.float32), read_only):
        np.testing.assert_array_equal(model.predict(windows), expected)
    assert check_raw(read_only[0]) == reference_engine.check_raw(read_only[0])
    assert model.predict(counts[:0]).shape == (0, 5)


@pytest.mark.parametrize(
    "windows",
    [np.zeros(4096), np.zeros((1, 4095)), np.zeros((1, 4096, 1)), np.zeros((1, 4096), complex), [[1], [1, 2]], None],
)
def test_windows_of_invalid_shape_or_type_are_rejected(windows):
    with pytest.raises(SignalError):
        Model.from_trained(random_models.make_paper_model()).predict(windows)


@pytest.mark.parametrize("change", [{"window_samples": 8192}, {"classes": ("normal", "ball")}])
def test_weights_that_do_not_fit_the_metadata_are_rejected(change):
    with pytest.raises(ModelError, match="do not fit"):
        Model.from_trained(replace_metadata(random_models.make_paper_model(), **change))


@pytest.mark.platform
def test_concurrent_calls_match_sequential_calls():
    trained = calibrate_on_noise(random_models.make_band_limited_model())
    model, batches = Model.from_trained(trained), [draw_noise(trained, 40, seed) for seed in range(16)]
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(list(pool.map(model.assess, batches)), list(map(model.assess, batches)))


def test_model_can_be_pickled_after_use():
    trained = random_models.make_paper_model()
    model, windows = Model.from_trained(trained), draw_noise(trained, 1)
    expected = model.predict(windows)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).predict(windows), expected)
