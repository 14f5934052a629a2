import numpy as np
import pytest
from scipy.signal import freqz

from mskacnn.errors import SignalError
from mskacnn.signals import (
    add_white_noise,
    compute_envelope_spectrum,
    design_band_pass,
    design_low_pass,
    get_unit_factor,
    normalize_unit,
    resample,
)


def compute_gain_db(taps, frequencies):
    return 20 * np.log10(np.abs(freqz(taps, worN=np.asarray(frequencies), fs=1)[1]))


@pytest.mark.parametrize("stop", [0.45, 0.1, 0.01])
def test_the_low_pass_is_flat_in_the_pass_band_and_attenuates_the_stop_band(stop):
    taps = design_low_pass(stop=stop)
    assert np.abs(compute_gain_db(taps, np.linspace(0, stop * 5 / 6, 50))).max() < 0.01
    assert compute_gain_db(taps, np.linspace(stop, 0.5, 500)).max() < -68


def test_the_band_pass_keeps_only_its_band():
    taps = design_band_pass(low=0.09, stop=0.45)
    assert np.abs(compute_gain_db(taps, np.linspace(0.14, 0.37, 50))).max() < 0.05
    assert compute_gain_db(taps, [0.001, 0.04, 0.45, 0.49]).max() < -60


def test_resampling_keeps_a_tone_and_does_not_ring_on_an_offset():
    tone = np.sin(2 * np.pi * 1000 * np.arange(51_200) / 51_200)
    expected = np.sin(2 * np.pi * 1000 * np.arange(12_000) / 12_000)
    error = resample(tone + 500, 51_200, 12_000) - expected
    assert np.abs(error[100:-100]).max() < 1e-3
    assert np.abs(error).max() < 0.2


def test_the_envelope_spectrum_finds_the_modulation():
    time_s = np.arange(24_000) / 12_000
    samples = (1 + 0.5 * np.cos(2 * np.pi * 107 * time_s)) * np.sin(2 * np.pi * 3000 * time_s)
    frequency_hz, amplitude = compute_envelope_spectrum(samples, 12_000)
    assert frequency_hz[amplitude.argmax()] == 107
    assert amplitude.max() == pytest.approx(0.5, rel=0.01)


def test_noise_is_added_at_the_stated_ratio_whatever_the_offset():
    rng = np.random.default_rng(0)
    samples = rng.standard_normal(100_000) + 50
    assert (add_white_noise(samples, snr_db=-4, rng=rng) - samples).var() == pytest.approx(10**0.4, rel=0.02)


@pytest.mark.parametrize("spelling", ["m/s^2", "m/s²", "M/S2", " m / s^2 ", "[m/s/s]", "m*s^-2", "m/sec^2"])
def test_spellings_of_one_unit_agree(spelling):
    assert normalize_unit(spelling) == "m/s^2"
    assert get_unit_factor("G", spelling) == pytest.approx(9.80665)


def test_volts_need_a_sensitivity_and_other_quantities_are_refused():
    assert get_unit_factor("Volts", "g", 100) == pytest.approx(10)
    assert get_unit_factor(None, "g") == get_unit_factor("g", None) == 1
    with pytest.raises(SignalError, match="--sensitivity-mv-per-g"):
        get_unit_factor("V", "g")
    with pytest.raises(SignalError, match="mm/s"):
        get_unit_factor("mm/s", "g")


@pytest.mark.parametrize(
    ("spellings", "in_mm_s"),
    [
        (["um/s", "\u00b5m/s", "\u03bcm/s", "\ufffdm/s", "UM/SEC", "microns/s", "[\u00b5m s⁻¹]"], 1e-3),
        (["mm/s", "mm/sec", "mm*s^-1", "millimetres per second"], 1),
        (["m/s", "m s-1"], 1e3),
        (["in/s", "IPS", "inch/sec"], 25.4),
    ],
)
def test_velocities_convert_however_they_are_spelt(spellings, in_mm_s):
    for spelling in spellings:
        assert normalize_unit(spelling) == spellings[0]
        assert get_unit_factor(spelling, "mm/s") == pytest.approx(in_mm_s)


@pytest.mark.parametrize("unit", ["g", "mm/s^2", "V"])
def test_a_velocity_model_takes_nothing_else(unit):
    with pytest.raises(SignalError, match="Choose a velocity channel"):
        get_unit_factor(unit, "mm/s", 100)
