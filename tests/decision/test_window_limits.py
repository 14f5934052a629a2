import numpy as np
import pytest

from mskacnn.decision.window_limits import WindowMeasures, find_outliers, find_unsteady_parts, fit_window_reference
from toy import RATE_HZ, build_toy_model, make_faulty_signal, make_good_signal


def measure_parts(*signals):
    return [
        WindowMeasures.from_samples(build_toy_model(), samples, duration_s=len(samples) / RATE_HZ)
        for samples in signals
    ]


def fit_reference(parts):
    return fit_window_reference(parts, build_toy_model().metadata, part_count=len(parts), simulated=False)


def test_limits_have_a_minimum_margin_that_is_wider_below():
    reference = fit_reference(measure_parts(make_good_signal(2), make_good_signal(3, seed=1)))
    level_db = 20 * np.log10(reference.typical_rms)
    assert np.subtract(reference.limits_db["level"], level_db) == pytest.approx([-12, 7.5], abs=0.6)
    assert reference.min_duration_s == pytest.approx(1.6)
    of_many_parts = fit_reference(measure_parts(*(make_good_signal(2, seed) for seed in range(10))))
    assert np.subtract(of_many_parts.limits_db["level"], level_db) == pytest.approx([-10, 6], abs=0.6)


def test_limits_widen_with_the_spread_but_never_to_a_mix_up_of_units():
    gains = 10 ** (np.linspace(-7, 7, 9) / 20)
    reference = fit_reference(measure_parts(*(make_good_signal(2, seed) * gain for seed, gain in enumerate(gains))))
    low_db, high_db = np.subtract(reference.limits_db["level"], 20 * np.log10(reference.typical_rms))
    assert 11 < high_db < 13
    assert -13 < low_db < -11


def test_white_noise_stays_outside_where_each_band_alone_would_let_it_in():
    coloured = [
        make_good_signal(2, seed) + np.random.default_rng(seed).normal(0, 0.12, 24_000).astype(np.float32)
        for seed in (1, 2)
    ]
    limits_db = fit_reference(measure_parts(*coloured)).limits_db
    (white,) = measure_parts(np.random.default_rng(3).normal(0, 0.14, 24_000).astype(np.float32))
    outside = [name for name, (low, high) in limits_db.items() if not low < np.median(white.measures_db[name]) < high]
    assert outside == ["colour"]


def test_outliers_are_named_with_their_cause():
    ramped = make_good_signal(2, 7) * np.linspace(0.01, 1, 24_000, dtype=np.float32)
    measured = measure_parts(
        *(make_good_signal(2, seed) for seed in range(6)),
        make_faulty_signal(2),
        make_good_signal(2) * 9.81,
        ramped,
        make_good_signal(0.5),
    )
    outliers = find_outliers(measured) | find_unsteady_parts(measured)
    assert sorted(outliers) == [6, 7, 8, 9]
    assert "level is +19" in outliers[7] or "level is +20" in outliers[7]
    assert "--start-s" in outliers[8]
    assert "lasts 0.5 s" in outliers[9]


def test_of_two_parts_that_disagree_the_louder_is_named():
    assert sorted(find_outliers(measure_parts(make_good_signal(2), make_good_signal(2, seed=1) * 5))) == [1]
