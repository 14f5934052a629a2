"""The default recipe's automatic choices: the shipped weights, a window of six revolutions, and simulated faults."""

from dataclasses import replace

import pytest

from mskacnn.bearings import Bearing
from mskacnn.simulation import Part, Rig, simulate
from mskacnn.training import RECIPES, Example, Physics, TrainingOptions, train_network
from mskacnn.training.design import add_estimated_physics, design_model, fit_window_to_speed

BEARING, RPM, RATE_HZ = Bearing(11, 6.0, 36.0), 1500, 12_000


def simulate_examples(labels, rpm=RPM, rate_hz=RATE_HZ, true_label=None):
    rig = Rig.draw(BEARING, rpm=RPM, sample_rate_hz=rate_hz, seed=4)
    return [
        Example(f"{label} {seed}", label, samples, rate_hz, rpm=rpm)
        for label in labels
        for seed in range(2)
        for samples in [simulate(rig, Part(true_label or label, fault_db=15), duration_s=4, seed=seed)]
    ]


def test_bearing_is_estimated_from_the_races_but_not_stored_for_verdicts():
    examples = simulate_examples(["normal", "ball", "inner_race", "outer_race"])
    options = add_estimated_physics(examples, TrainingOptions())
    assert options.physics.bearing.balls == 11
    metadata, _ = design_model(examples, options)
    assert metadata.bearing is None
    orders = metadata.trained_on["found_orders"]
    assert orders.keys() == {"ball", "inner_race", "outer_race"}
    for race in ("inner_race", "outer_race"):
        assert orders[race] == pytest.approx(BEARING.fault_orders[race], rel=0.02)


def test_only_labelled_faults_are_simulated_and_one_race_does_not_determine_the_ball():
    physics = add_estimated_physics(simulate_examples(["normal", "ball", "outer_race"]), TrainingOptions()).physics
    assert physics.faults == ("outer_race",)
    assert physics.bearing.fault_orders["outer_race"] == pytest.approx(BEARING.fault_orders["outer_race"], rel=0.02)


@pytest.mark.parametrize(
    "changes",
    [{"rpm": None}, {"true_label": "normal"}, {"labels": ["inner_race", "outer_race"]}],
    ids=["no speed", "no lines", "no good class"],
)
def test_no_faults_are_simulated_without_sufficient_evidence(changes):
    examples = simulate_examples(**{"labels": ["normal", "inner_race", "outer_race"]} | changes)
    assert add_estimated_physics(examples, TrainingOptions()).physics is None


def test_known_speed_gives_a_window_of_six_revolutions_unless_overridden():
    examples = simulate_examples(["normal", "ball"], rate_hz=48_000)

    def get_window_samples(examples, **options):
        return design_model(examples, fit_window_to_speed(examples, TrainingOptions(**options)))[0].window_samples

    assert get_window_samples(examples) == 3 * 4096
    assert get_window_samples([replace(example, rpm=None) for example in examples]) == 4096
    assert get_window_samples(examples, window_samples=4096) == 4096
    assert get_window_samples(examples, recipe=RECIPES["paper"]) == 4096


@pytest.mark.train
@pytest.mark.parametrize("decimation", [1, 2])
def test_shipped_weights_need_few_steps_to_classify_the_faults_of_a_new_bearing(decimation):
    short_recipe = replace(RECIPES["robust"], max_epochs=1, steps_per_epoch=40)
    options = TrainingOptions(
        recipe=short_recipe,
        physics=Physics(BEARING, (RPM, RPM)),
        sample_rate_hz=RATE_HZ * decimation,
        decimation=decimation,
    )
    accuracy = train_network([], options).metadata.validation["simulated_balanced_accuracy"]
    assert accuracy > 0.86  # random weights reach 0.77


@pytest.mark.train
def test_pretraining_makes_weights_of_the_shipped_shapes():
    from mskacnn.training.architecture import merge_starting_weights
    from mskacnn.training.pretraining import pretrain_network

    initial = pretrain_network(signals_per_kind=2, epochs=1, steps_per_epoch=2)
    unchanged = {name for name, values in merge_starting_weights(initial).items() if values is initial[name]}
    assert unchanged == {"dense1/kernel", "dense1/bias"}
