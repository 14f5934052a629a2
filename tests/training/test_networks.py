from dataclasses import replace

import numpy as np
import pytest

from mskacnn.training import (
    RECIPES,
    Example,
    TrainingOptions,
    adapt_batch_norm,
    build_predictor,
    predict_with_keras,
    train_network,
)
from random_models import draw_noise, make_wdcnn_model
from toy import RATE_HZ, make_faulty_signal, make_good_signal

pytestmark = pytest.mark.train

EXAMPLES = [
    Example("a", "normal", make_good_signal(6), RATE_HZ),
    Example("b", "outer_race", make_faulty_signal(6), RATE_HZ),
]
SHORT_RECIPE = replace(RECIPES["robust"], max_epochs=2, steps_per_epoch=10)


@pytest.mark.parametrize("length", [4096, 1031])
def test_the_polyphase_layer_is_the_papers_four_branches(length):
    from mskacnn.training.keras_layers import BranchedConvolution, tf

    layer = BranchedConvolution((32, 64, 128, 256), 4, 16, name="conv0")
    inputs = np.random.default_rng(0).standard_normal((2, length, 2), np.float32)
    actual = layer(inputs)
    expected = np.concatenate([tf.nn.conv1d(inputs, kernel.value, 16, "SAME") for kernel in layer.weights], axis=-1)
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_a_seed_fixes_the_weights_and_the_engine_runs_what_keras_trained():
    first, repeated, other = (
        train_network(
            EXAMPLES, TrainingOptions(architecture="wdcnn", recipe=SHORT_RECIPE, window_samples=1000, seed=seed)
        )
        for seed in (1, 1, 2)
    )
    assert all(np.array_equal(first.weights[name], repeated.weights[name]) for name in first.weights)
    assert not np.array_equal(first.weights["conv0/kernel0"], other.weights["conv0/kernel0"])
    windows = np.stack([make_good_signal(1, seed=5)[:1000], make_faulty_signal(1, seed=5)[:1000] + 300])
    np.testing.assert_allclose(build_predictor(first)(windows), predict_with_keras(first, windows), atol=1e-4)


def test_adabn_replaces_the_batch_norm_statistics_completely():
    """Fails if Keras stops reading `BatchNormalization.momentum` at each call, which is undocumented."""
    trained = make_wdcnn_model()
    shifted = {name: values + 1 for name, values in trained.weights.items() if "/moving_" in name}
    first, second = (
        adapt_batch_norm(replace(trained, weights=trained.weights | changes), draw_noise(trained, 8)).weights
        for changes in ({}, shifted)
    )
    assert shifted
    for name in shifted:
        np.testing.assert_allclose(first[name], second[name], atol=1e-5)


def test_early_stopping_ends_training_after_patience_epochs():
    recipe = replace(RECIPES["paper"], steps_per_epoch=1, min_improvement=100.0)
    trained = train_network(EXAMPLES, TrainingOptions(architecture="dnn", recipe=recipe, window_samples=256))
    assert len(trained.metadata.validation["epochs"]) == 1 + recipe.patience_epochs
