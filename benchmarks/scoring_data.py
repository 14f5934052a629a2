"""The models, signals and command that the scoring benchmarks use, and the check of a peer script's results."""

import os
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
from nptdms import ChannelObject, TdmsWriter

import harness  # noqa: F401  (puts the tests' models on the path)
import random_models
from decision_support import learn_value_reference
from mskacnn import Scorer
from mskacnn.decision.values import get_definition
from mskacnn.engine import Model, load_model
from mskacnn.frozen import write_model_directory
from mskacnn.simulation import Part, Rig, simulate
from peers import Peer
from scipy_values import BaselineSpectrum
from scoring_peer import Setup

SHORT_FILE_S = 5.0
WITH_LINES = "6202-simulated"
_PARTS = (Part(), Part(), Part(), Part("inner_race"), Part("outer_race"), Part("ball"))
_BLOCK_SAMPLES = 1 << 22
_RAW_DATA_ONLY, _VERSION = 1 << 3, 4713
# A script has other span and frame boundaries than mskacnn, which changes every value that is a maximum.
_TOLERANCES = {
    "speed_rpm": 1e-4,
    "rms": 1e-3,
    "kurtosis": 2e-3,
    "peak": 0.01,
    "crest_factor": 0.01,
    "loudest_rms": 0.15,
}
_VELOCITY_TOLERANCE = 0.08  # a harmonic of the shaft lies on the edge of a band, where the two sides leak differently
_TOLERANCE_DB, _CLEAR_LINE_DB = 1.5, 15


@contextmanager
def open_scratch_directory() -> Iterator[str]:
    """Yield a temporary directory, in which new processes cache their bytecode. Not every installer precompiles it."""
    with tempfile.TemporaryDirectory() as scratch, patch.dict(os.environ):
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        os.environ["PYTHONPYCACHEPREFIX"] = str(Path(scratch, "bytecode"))
        yield scratch


def time_process(command: list[str]) -> tuple[float, str]:
    start = time.perf_counter()
    stdout = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return time.perf_counter() - start, stdout


def write_paper_model(directory: Path, file_rate_hz: float | None = None) -> Model:
    """Write and load the paper's network with random weights and limits learned from noise, so that all checks run."""
    trained, measurements = random_models.calibrate_on_noise(random_models.make_paper_model()), []
    rate_hz = file_rate_hz or trained.metadata.sample_rate_hz
    for noise in np.random.default_rng(99).standard_normal((10, round(SHORT_FILE_S * rate_hz)), np.float32):
        scorer = Scorer(Model.from_trained(trained), sample_rate_hz=rate_hz)
        scorer.push(noise)
        scorer.finish()
        measurements.append(scorer.capture.measurement)
    reference = learn_value_reference(measurements, trained.metadata)
    write_model_directory(random_models.replace_metadata(trained, value_reference=reference), directory)
    return load_model(directory)


def build_setup(model: Model, peer: Peer, batch_size: int, processes: int) -> Setup:
    metadata = model.metadata
    (group,) = metadata.value_reference.groups
    baseline = BaselineSpectrum(
        group.rpm, group.spectrum.first_cell, {"tone": group.spectrum.tone_db, "band": group.spectrum.band_db}
    )
    lines = metadata.bearing and {
        "bearing": metadata.bearing,
        "rpm_range": metadata.rpm_range,
        "reference": metadata.line_reference,
    }
    return Setup(peer, batch_size, model.sample_rate_hz, model.window_samples, processes, baseline, lines)


def check_result(ours: dict[str, Any], peer_result: dict[str, Any], probability_tolerance: float = 1e-4) -> None:
    """Assert that a script gives the measurements that mskacnn does. Peak frequencies, random in noise, are skipped.

    The scripts compute no spectral distance, and none of the scores and window counts that only the rule table reads.
    """
    assert ours["windows"] == peer_result["windows"]
    probabilities = list(ours["probabilities"].values())
    np.testing.assert_allclose(probabilities, peer_result["probabilities"], rtol=0, atol=probability_tolerance)
    values = {value["name"].removeprefix("partial_"): value["value"] for value in ours["values"]}
    values = {
        name: value
        for name, value in values.items()
        if (get_definition(name).is_measurement or name.endswith("_hz")) and not name.startswith("spectral_distance")
    }
    assert values.keys() == peer_result["values"].keys(), (values, peer_result["values"])
    for name, value in values.items():
        other = peer_result["values"][name]
        if name.endswith("_db"):
            is_noise = name.endswith("_line_db") and max(value, other) < _CLEAR_LINE_DB
            assert is_noise or abs(value - other) < _TOLERANCE_DB, (name, value, other)
        elif not name.endswith("_hz"):
            np.testing.assert_allclose(other, value, rtol=_TOLERANCES.get(name, _VELOCITY_TOLERANCE), err_msg=name)


def simulate_test_parts(model: Model, rate_hz: float, sensors: int, speed_drift: float = 0.0) -> list[np.ndarray]:
    """Return good and faulty parts of the model's bearing, each as `[sensors, samples]` in g."""
    rig = Rig.draw(model.metadata.bearing, rpm=model.metadata.rpm_range[0], sample_rate_hz=rate_hz, seed=3)
    rig = replace(rig, speed_drift=speed_drift)
    return [
        np.stack([simulate(rig, part, duration_s=SHORT_FILE_S, seed=sensors * number + n) for n in range(sensors)])
        for number, part in enumerate(_PARTS)
    ]


def build_score_command(path: Path, model: Model, *options: object) -> list[str]:
    return [sys.executable, "-m", "mskacnn", "score", *map(str, [path, "--model", model.directory, *options])]


def write_noise(path: Path, samples: int, rate_hz: float, segment_s: float = 0.1, seed: int = 0) -> Path:
    """Write one SGL channel of noise, laid out as LabVIEW streams it: only the first segment has metadata."""
    length = round(segment_s * rate_hz)
    segments = samples // length
    block = np.empty(min(segments, _BLOCK_SAMPLES // length), [("lead_in", "V28"), ("samples", "<f4", length)])
    block["lead_in"] = np.void(b"TDSm" + struct.pack("<IIQQ", _RAW_DATA_ONLY, _VERSION, 4 * length, 0))
    block["samples"] = np.random.default_rng(seed).standard_normal((len(block), length), np.float32)
    with path.open("wb") as file:
        with TdmsWriter(file, version=_VERSION) as writer:
            properties = {"wf_increment": 1 / rate_hz, "wf_start_offset": 0.0, "wf_samples": length}
            writer.write_segment([ChannelObject("rig", "vibration", block["samples"][-1][::-1].copy(), properties)])
        for written in range(1, segments, len(block)):
            file.write(block[: segments - written].data)
    return path


def write_simulated_files(directory: Path, count: int, model: Model) -> Path:
    directory.mkdir()
    parts = simulate_test_parts(model, model.sample_rate_hz, 1)
    for number in range(count):
        (samples,) = parts[number % len(parts)]
        with TdmsWriter(directory / f"{number:05}.tdms", version=_VERSION) as writer:
            writer.write_segment(
                [ChannelObject("rig", "vibration", samples, {"wf_increment": 1 / model.sample_rate_hz})]
            )
    return directory


def write_short_files(directory: Path, count: int, rate_hz: float) -> Path:
    """Write `count` files of noise, each as one segment, as a VI does after a test."""
    directory.mkdir()
    for number in range(count):
        write_noise(directory / f"{number:05}.tdms", round(SHORT_FILE_S * rate_hz), rate_hz, SHORT_FILE_S, seed=number)
    return directory
