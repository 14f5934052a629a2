"""All runtimes give the same outputs: Keras, TensorFlow 1.4.1 and current, ONNX Runtime and the engine."""

import csv

import msgspec
import numpy as np
import pytest

import random_models
from mskacnn.engine import Model, load_model
from mskacnn.export import freeze
from mskacnn.frozen import FrontEnd, Reason, Verdict, list_shipped_models, read_trained_model
from mskacnn.frozen.checks import get_reasons_by_measure
from random_models import calibrate_on_noise, design_fir, make_corrupted_windows, make_trained_model


def make_irregular_model():
    front_end = FrontEnd(3, design_fir(45, 0.14), design_fir(31, 0.45, 0.2))
    return make_trained_model(window_samples=9_998, front_end=front_end, classes=("ball", "normal"))


@pytest.fixture(scope="module")
def frozen_cases(tmp_path_factory):
    """Newly frozen models, each with windows that pass and fail every check."""
    cases = []
    for make_model, batch_size in [
        (random_models.make_paper_model, 1),
        (random_models.make_commissioned_model, 1),
        (random_models.make_wdcnn_model, None),
        (make_irregular_model, 4),
    ]:
        trained = calibrate_on_noise(make_model())
        model = freeze(trained, tmp_path_factory.mktemp(make_model.__name__), batch_size=batch_size)
        cases.append((model, np.resize(make_corrupted_windows(trained)[0], (36, model.window_samples))))
    return cases


def read_test_windows(model):
    content = (model.directory / "test_windows.bin").read_bytes()
    return np.frombuffer(content, ">f4", offset=8).reshape(np.frombuffer(content, ">i4", 2)).astype(np.float32)


@pytest.fixture(scope="module")
def shipped_cases():
    models = [load_model(name) for name in list_shipped_models()]
    assert models
    return [(model, read_test_windows(model)) for model in models]


@pytest.fixture(params=[pytest.param("frozen_cases", marks=pytest.mark.train), "shipped_cases"])
def cases(request):
    return request.getfixturevalue(request.param)


def assert_matches_engine(outputs, model, windows):
    expected = model.assess(windows)
    assert {values.dtype for values in outputs.values()} == {np.dtype(np.float32)}
    assert outputs["window_reason"].tolist() == expected[:, 0].tolist()
    assert outputs["window_verdict"].tolist() == [Reason(code).verdict for code in expected[:, 0]]
    usable = (expected[:, 0] != Reason.NON_FINITE) & ~((expected[:, 1] > 0) & (expected[:, 1] < 1e-15))
    np.testing.assert_allclose(outputs["rms"][usable], expected[usable, 1], rtol=1e-4)
    np.testing.assert_allclose(outputs["probabilities"][usable], expected[usable, 2:], rtol=0, atol=1e-4)


def test_tensorflow_1_4_agrees(cases, run_in_old_tensorflow):
    results = run_in_old_tensorflow([(model.directory, windows) for model, windows in cases])
    for outputs, (model, windows) in zip(results, cases, strict=True):
        assert_matches_engine(outputs, model, windows)


def test_onnx_runtime_agrees(cases):
    import onnxruntime

    for model, windows in cases:
        signature, session = model.metadata.graph, onnxruntime.InferenceSession(model.directory / "model.onnx")
        batches = windows.reshape(-1, signature.batch_size or len(windows), model.window_samples)
        results = zip(*(session.run(signature.outputs, {signature.input: batch}) for batch in batches), strict=True)
        assert_matches_engine(dict(zip(signature.outputs, map(np.concatenate, results), strict=True)), model, windows)


@pytest.mark.train
def test_graph_optimizer_of_current_tensorflow_changes_no_reason(cases):
    for model, windows in cases:
        reasons = load_model(model.directory, engine="tensorflow").assess(windows)[:, 0]
        assert reasons.tolist() == model.assess(windows)[:, 0].tolist()


@pytest.mark.train
def test_the_tensorflow_engine_agrees_on_any_number_of_windows(cases):
    for model, windows in cases:
        tensorflow_model, windows = load_model(model.directory, engine="tensorflow"), windows[:5]
        np.testing.assert_allclose(tensorflow_model.assess(windows), model.assess(windows), rtol=1e-4, atol=1e-4)
        np.testing.assert_allclose(tensorflow_model.predict(windows), model.predict(windows), rtol=0, atol=1e-4)


@pytest.mark.train
def test_keras_agrees_also_with_a_large_offset(cases):
    from mskacnn.training import predict_with_keras

    for model, windows in cases:
        windows = windows[0] + windows[0].std() * np.float32([[0], [1e3], [-1e5]])
        expected = predict_with_keras(read_trained_model(model.directory), windows)
        np.testing.assert_allclose(model.predict(windows), expected, rtol=0, atol=1e-4)


@pytest.mark.train
def test_the_onnx_file_is_valid(cases):
    import onnx

    for model, _ in cases:
        onnx.checker.check_model(model.directory / "model.onnx", full_check=True)


def test_stored_outputs_match_the_stored_windows(cases):
    for model, _ in cases:
        with (model.directory / "test_outputs.csv").open(encoding="utf-8", newline="") as file:
            _, *rows = csv.reader(file)
        stored = np.float32([row[1:] for row in rows])
        np.testing.assert_allclose(stored[:, 1:], model.assess(read_test_windows(model)), rtol=1e-4, atol=1e-4)
        assert stored[-1, 0] == Verdict.RETEST


@pytest.mark.train
def test_the_graph_passes_nothing_without_a_measured_reference(tmp_path):
    measured = calibrate_on_noise(random_models.make_paper_model())
    for trained, reason in [
        (random_models.replace_metadata(measured, good_class="ball"), Reason.FAULT),
        (random_models.replace_metadata(measured, good_class=None, reference=None), Reason.NO_REFERENCE),
        (calibrate_on_noise(random_models.make_paper_model(), simulated=True), Reason.NO_REFERENCE),
    ]:
        freeze(trained, tmp_path)
        assert load_model(tmp_path, "tensorflow").assess(random_models.draw_noise(trained, 1))[0, 0] == reason


def run_in_onnx_runtime(model, windows):
    import onnxruntime

    from mskacnn.export.model_graph import serialize_graph
    from mskacnn.export.onnx_graph import OnnxOps

    session = onnxruntime.InferenceSession(serialize_graph(OnnxOps(None), model.network, model.limits))
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, {"vibration": windows}), strict=True))


@pytest.mark.train
@pytest.mark.parametrize("make_model", [random_models.make_paper_model, make_irregular_model])
def test_graph_applies_each_limit_within_a_hundredth_of_a_decibel(make_model):
    trained = calibrate_on_noise(make_model())
    window, reference = random_models.draw_noise(trained, 1), trained.metadata.reference
    reasons = get_reasons_by_measure(trained.front_end.channels)
    measures_db = Model.from_trained(trained).measure(window)
    for (name, (too_low, too_high)), value_db in zip(reasons.items(), measures_db[0].tolist(), strict=True):
        for low_db, high_db, reason in [(-0.01, 0.01, Reason.GOOD), (0.01, 999, too_low), (-999, -0.01, too_high)]:
            limits_db = reference.limits_db | {name: (value_db + low_db, value_db + high_db)}
            changed = random_models.replace_metadata(
                trained, reference=msgspec.structs.replace(reference, limits_db=limits_db)
            )
            assert run_in_onnx_runtime(Model.from_trained(changed), window)["window_reason"] == reason, name


@pytest.mark.train
@pytest.mark.parametrize("seed", range(12))
def test_a_graph_of_any_shape_agrees_with_the_engine(seed):
    model = random_models.make_random_shape_model(seed)
    windows = np.random.default_rng(seed).standard_normal((2, model.window_samples), np.float32)
    assert_matches_engine(run_in_onnx_runtime(model, windows), model, windows)
