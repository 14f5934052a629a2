import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import reference_lines
from mskacnn.analysis.kernels import calling
from mskacnn.analysis.kernels.fourier import fast_length
from mskacnn.analysis.lines import envelopes, find_lines, spectra
from mskacnn.analysis.values import Band
from mskacnn.bearings import Bearing
from mskacnn.simulation import Part, Rig, simulate
from value_support import measure_values

pytestmark = pytest.mark.platform

BEARING = Bearing.named("6205")


def test_every_fast_length_is_transformed_as_scipy_does_it():
    lengths = sorted({fast_length(samples) for samples in range(1, 70_000, 16)})
    assert lengths[:7] == [32, 64, 96, 128, 160, 192, 256]
    for samples in (length - odd for length in lengths for odd in (0, 1)):
        span = np.random.default_rng(samples).standard_normal(samples, np.float32)
        real, imaginary = envelopes.transformed(span).spectrum
        expected = reference_lines.transformed(span).spectrum
        np.testing.assert_allclose(real + 1j * imaginary, expected, atol=1e-5 * abs(expected).max())


@pytest.mark.parametrize(("samples", "top_cycles", "bands"), [(60_001, 900, 16), (9000, 600, 8), (4000, 550, 4)])
def test_envelope_spectra_are_those_of_scipy(samples, top_cycles, bands):
    span = np.random.default_rng(0).standard_normal(samples, np.float32) + np.sin(np.arange(samples, dtype="f"))
    actual, expected = (
        spectrum_module.ratio_spectra(
            envelope_module.slow_signals(envelope_module.transformed(span), top_cycles, envelopes.WITHOUT_TONES),
            join_bands=True,
        )
        for envelope_module, spectrum_module in ((envelopes, spectra), (reference_lines, reference_lines))
    )
    assert len(actual.ratios) == 1 + bands + sum(count - 1 for count in (16, 8, 4, 2) if count <= bands)
    np.testing.assert_allclose(actual.ratios, expected.ratios, rtol=0.003, atol=0.001)


@pytest.mark.parametrize("rate_hz", [6000, 25_600])
@pytest.mark.parametrize("drift", [0, 0.003, 0.04])
@pytest.mark.parametrize("part", [Part(), Part("ball"), Part("inner_race"), Part("ball_mixing", size_error_um=-2)])
def test_lines_are_those_of_scipy(part, drift, rate_hz, monkeypatch):
    rig = replace(Rig.draw(BEARING, rpm=1800, sample_rate_hz=rate_hz, seed=11), speed_drift=drift, buzz_g=0.05)
    samples = simulate(rig, part, duration_s=3.01, seed=4)
    actual = find_lines(samples, rate_hz, bearing=BEARING, rpm_range=(1750, 1750))
    for function in calling.KERNELS:
        monkeypatch.delattr(sys.modules[function.__module__], function.__name__)
    with reference_lines.use_reference_functions():
        expected = find_lines(samples, rate_hz, bearing=BEARING, rpm_range=(1750, 1750))
    assert (actual.speed_rpm or 0) == pytest.approx(expected.speed_rpm or 0, rel=1e-4)
    assert actual.drift == pytest.approx(expected.drift, abs=1e-4)
    actual, expected = (
        [
            lines.shaft_score,
            *(line.score for line in (*lines.faults.values(), *lines.tonal_faults.values(), lines.periodicity)),
        ]
        for lines in (actual, expected)
    )
    assert actual == pytest.approx(expected, rel=0.01, abs=0.15)


@pytest.mark.parametrize("span", [np.zeros(64), np.zeros(128, np.float32)[::2]])
def test_a_kernel_refuses_an_array_that_it_would_misread(span):
    with pytest.raises(TypeError, match="float32 in C order"):
        envelopes.centred(span)


def run_with_bounds_checked():
    """Runs numba's own copies of the kernels, which report a wrong index as an exception that cannot be raised."""
    from mskacnn.analysis.kernels import butterflies, compiling
    from mskacnn.engine.machine_code import create_target_machine, load_code

    passes = load_code(create_target_machine().emit_object(butterflies.module()))
    add_symbol, compiling.link_object = compiling.llvm.add_symbol, lambda compiled, _: compiled
    compiling.llvm.add_symbol = lambda name, address: add_symbol(name, passes.get_function_address(name) or address)
    entries = {f"mskacnn_{function.__name__}": entry for function, entry in compiling.compile_object().items()}
    calling.load = lambda: SimpleNamespace(get_function_address=lambda name: entries[name].address)
    wrong_indices = []
    sys.unraisablehook = wrong_indices.append
    spectra._fill_skirts(np.ones(2), np.ones(2), np.ones(1))
    assert wrong_indices.pop().exc_type is IndexError

    rng = np.random.default_rng(0)
    for _ in range(400):
        rate_hz, count, rpm = np.exp(rng.uniform(np.log([300, 1, 30]), np.log([200_000, 200_000, 60_000]))).tolist()
        count = int(count) if rng.random() < 0.3 else int(rng.integers(1000, 60_000))
        revolutions = np.cumsum(rpm / 60 / rate_hz * (1 + rng.choice([0, 0.003, 0.1]) * np.linspace(-0.5, 0.5, count)))
        impacts = rng.choice([0, 1, 30]) * (revolutions * rng.choice([1, 3.58, 5.42]) % 1 < 0.05)
        samples = rng.choice([0, 1, 1, 1]) * rng.standard_normal(count) * (1 + impacts) + np.sin(
            2 * np.pi * revolutions
        )
        samples = np.float32(samples * rng.choice([0, 1e-40, 1, 1, 1, 1e12]))
        tachometer_rpm = rpm * rng.uniform(0.2, 3, rng.integers(1, 50)) if rng.random() < 0.2 else None
        rpm_range = (rpm, rpm * rng.choice([1, 1.05, 8]))
        find_lines(samples, rate_hz, bearing=BEARING, rpm_range=rpm_range, tachometer_rpm=tachometer_rpm)
        bands = [Band(f"b{order}", order=order + rng.random()) for order in rng.choice(99, 4, replace=False)]
        measure_values(samples, rate_hz=rate_hz, rpm=rpm, span_s=max(60 * 60 / rpm, 6), bands=bands)
    assert not wrong_indices, wrong_indices[0]


@pytest.mark.skipif(sys.platform == "win32", reason="it takes long, and the indices are the same on any system")
def test_no_kernel_leaves_its_arrays():
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "NUMBA_BOUNDSCHECK": "1"}
    assert subprocess.run([sys.executable, __file__], env=environment).returncode == 0


def test_a_change_to_any_kernel_is_a_new_cache_entry():
    files = {Path(function.__code__.co_filename) for function in (*calling.KERNELS, *calling.INNER)}
    assert files and files <= set(calling.sources())


def test_once_the_kernels_are_cached_a_verdict_needs_neither_numba_nor_scipy():
    calling.load()
    code = """import sys, numpy, mskacnn
scorer = mskacnn.Scorer(mskacnn.load_model("6202-simulated"))
scorer.push(numpy.random.default_rng(0).standard_normal(100_000))
scorer.finish()
assert scorer.capture.lines.faults
print("numba" in sys.modules, "scipy" in sys.modules)"""
    for _ in range(2):  # the first may compile the engine
        stdout = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
    assert stdout.split() == ["False", "False"]


if __name__ == "__main__":
    run_with_bounds_checked()
