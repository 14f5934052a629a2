from dataclasses import replace

import numpy as np
import pytest

from mskacnn.errors import ModelError, UsageError
from mskacnn.frozen import TrainedModel
from mskacnn.training import RECIPES, Example, TrainingOptions, train_network
from mskacnn.training.batches import BatchSource
from mskacnn.training.design import design_model
from mskacnn.training.front_end import count_balancing_orientations, rotate_images
from mskacnn.training.trainer import compute_window_confusion
from mskacnn.training.windows import SignalPool


def make_tone(label, frequency_hz, samples=6000):
    noise = np.random.default_rng(frequency_hz).normal(0, 0.3, samples)
    return Example(
        label, label, np.float32(np.sin(2 * np.pi * frequency_hz / 12_000 * np.arange(samples)) + noise), 12_000
    )


TONES = [make_tone("normal", 310), make_tone("ball", 2900)]


def test_an_image_is_20_by_20_unless_another_square_is_chosen():
    options = TrainingOptions("image-cnn", RECIPES["image"])
    assert design_model(TONES, options)[0].window_samples == 400
    assert design_model(TONES, replace(options, window_samples=1024))[0].window_samples == 1024
    for samples, suggestion in ((500, "484"), (100, "144")):
        with pytest.raises(UsageError, match=f"square.*--window-samples {suggestion}"):
            design_model(TONES, replace(options, window_samples=samples))


def test_only_images_can_be_rotated():
    with pytest.raises(UsageError, match="image-cnn"):
        design_model(TONES, TrainingOptions("wdcnn", RECIPES["image"]))


def test_each_image_is_rotated_by_its_own_quarter_turns():
    rotated = rotate_images(np.tile([1, 2, 3, 4], (4, 1, 1)), np.arange(4))
    assert rotated[:, 0].tolist() == [[1, 2, 3, 4], [2, 4, 1, 3], [4, 3, 2, 1], [3, 1, 4, 2]]


@pytest.mark.parametrize(("faulty_recordings", "orientations"), [(1, 1), (3, 3), (9, 4)])
def test_healthy_images_get_as_many_orientations_as_balance_the_classes(faulty_recordings, orientations):
    assert count_balancing_orientations([TONES[0], *[TONES[1]] * faulty_recordings], "normal") == orientations


def test_batches_rotate_only_the_healthy_images():
    pool = SignalPool([np.arange(400, dtype=np.float32)[None]])
    source = BatchSource(("ball", "normal"), 400, {"ball": pool, "normal": pool}, None, {}, None, {"normal": 3})
    images, labels = source.draw(60, np.random.default_rng(0))
    assert [len(np.unique(images[labels == label], axis=0)) for label in (0, 1)] == [1, 3]


@pytest.mark.train
@pytest.mark.parametrize(("architecture", "recipe"), [("image-cnn", "image"), ("lstm", "paper"), ("dnn", "paper")])
def test_comparison_network_trains_and_round_trips_but_cannot_be_frozen(architecture, recipe, tmp_path):
    short_recipe = replace(RECIPES[recipe], learning_rate=0.01, max_epochs=1, steps_per_epoch=80)
    train_network(TONES, TrainingOptions(architecture, short_recipe, window_samples=400)).save(tmp_path / "model.h5")
    trained = TrainedModel.read(tmp_path / "model.h5")
    assert compute_window_confusion(trained, TONES).tolist() == [[15, 0], [0, 15]]
    with pytest.raises(ModelError, match="cannot be frozen"):
        trained.fold()
