from dataclasses import replace

import numpy as np
import pytest

from mskacnn.errors import TrainingError, UsageError
from mskacnn.training import Example, TrainingOptions
from mskacnn.training.design import design_model
from mskacnn.training.examples import (
    find_dataset_flaws,
    find_single_bearing_classes,
    split_bearing_folds,
    split_validation,
)
from mskacnn.training.front_end import (
    apply_front_end,
    choose_decimation,
    compute_receptive_field,
    compute_revolution_samples,
    design_front_end,
    find_design_rule_violation,
)


def make_example(label, bearing=None, *, samples=24_000, rate_hz=12_000, seed=0, **fields):
    noise = np.random.default_rng(seed).standard_normal(samples, np.float32)
    return Example(f"{label}-{seed}.tdms", label, noise, rate_hz, bearing, **fields)


def test_the_design_rule_gives_the_papers_numbers():
    assert round(compute_revolution_samples(48_128, 1500)) == 1925
    fields = [compute_receptive_field(layers=6, first_stride=16, first_width=width) for width in (32, 256)]
    assert fields == [3024, 3248]
    paper = {"layers": 6, "first_stride": 16, "first_width": 32, "window_samples": 4096, "sample_rate_hz": 48_128}
    assert find_design_rule_violation(**paper, rpm=1500) is None
    assert "--model-rate" in find_design_rule_violation(**paper, rpm=600)


def test_a_resonance_above_the_decimated_band_survives_as_an_envelope():
    decimation = choose_decimation(51_200, 300, 4096)
    time_s = np.arange(4096 * decimation) / 51_200
    bursts = (np.sin(2 * np.pi * 18 * time_s) > 0.9) * np.sin(2 * np.pi * 15_000 * time_s)
    signal, envelope = apply_front_end(design_front_end(decimation=decimation, band_fraction=0.45), bursts)
    assert time_s[-1] * 300 / 60 == pytest.approx(6, abs=0.5)
    assert signal.std() < 0.01
    assert (np.median(envelope), envelope.max()) == pytest.approx((0, 0.707), abs=0.06)


def test_folds_have_disjoint_bearings_and_a_single_bearing_is_split_by_time():
    examples = [make_example("ball", f"B{seed % 3}", seed=seed) for seed in range(6)] + [
        make_example("normal", "N", seed=9)
    ]
    assert find_single_bearing_classes(examples) == ["normal"]
    tested = []
    for training, test in split_bearing_folds(examples):
        assert {e.bearing for e in training} & {e.bearing for e in test} == {"N"}
        assert np.array_equal(np.concatenate([training[-1].samples, test[-1].samples]), examples[-1].samples)
        tested += [e.name for e in test if e.label == "ball"]
    assert sorted(tested) == [e.name for e in examples[:-1]]


def test_validation_split_does_not_overlap_training():
    long, shorts = (
        make_example("ball", samples=40_000),
        [make_example("normal", samples=5000, seed=seed) for seed in range(5)],
    )
    training, validation = split_validation([long, *shorts], 0.2, 4096)
    assert np.array_equal(np.concatenate([training[0].samples, validation[0].samples]), long.samples)
    assert (len(validation[0].samples), len(training), len(validation)) == (8000, 5, 2)


def test_duplicates_and_a_class_specific_sample_rate_are_reported():
    assert find_dataset_flaws([make_example("ball"), make_example("normal", seed=1)]) == []
    flaws = " ".join(
        find_dataset_flaws(
            [make_example("ball"), make_example("outer_race"), make_example("normal", rate_hz=48_000, seed=1)]
        )
    )
    assert "duplicates: ball-0.tdms (ball), outer_race-0.tdms" in flaws
    assert "normal lines up with a sample rate (48000 Hz)" in flaws


def test_mixed_rates_use_the_band_of_the_lowest():
    examples = [make_example("zebra", unit="G"), make_example("normal", rate_hz=48_000), make_example("ball")]
    metadata, _ = design_model(examples, TrainingOptions())
    assert (metadata.classes, metadata.sample_rate_hz, metadata.unit) == (("ball", "normal", "zebra"), 12_000, "g")
    assert design_model(examples, TrainingOptions(sample_rate_hz=48_000))[0].band_hz == metadata.band_hz == 5400
    with pytest.raises(UsageError, match="band-limited alike"):
        design_model(examples, TrainingOptions(band_limit=False))


@pytest.mark.parametrize(
    ("samples", "cause"), [(np.ones(9000), "flat"), (np.r_[np.nan, np.arange(9000)], "NaN"), (np.arange(99), "window")]
)
def test_a_recording_that_cannot_be_learned_is_named(samples, cause):
    with pytest.raises(TrainingError, match=rf"ball-0\.tdms: .*{cause}"):
        design_model([replace(make_example("ball"), samples=samples), make_example("normal")], TrainingOptions())
