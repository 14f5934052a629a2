"""Benchmarks of the engine against other runtimes, of `model.pb` in TensorFlow 1.4.1, and of the engine's startup."""

import json
import logging
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

import peers
from harness import Row, time_calls

# isort: split
import random_models
from mskacnn.engine import Model
from mskacnn.export.graphdef import GraphDefOps
from mskacnn.export.model_graph import serialize_graph
from mskacnn.frozen import GraphSignature, TrainedModel, write_model_directory


class NetworkCase(NamedTuple):
    name: str
    make: Callable[[], TrainedModel]
    target: float
    target_with_checks: float | None = None  # None leaves that row out


PAPER = NetworkCase("paper's network", random_models.make_paper_model, 2.0, 2.0)
NETWORKS = [
    PAPER,
    NetworkCase("commissioned model", random_models.make_commissioned_model, 1.5, 2.0),
    NetworkCase("WDCNN", random_models.make_wdcnn_model, 1.5),
    NetworkCase(
        "paper's network on 10,000 samples", partial(random_models.make_trained_model, window_samples=10_000), 1.5
    ),
]


def run_benchmarks(quick: bool) -> Iterator[Row]:
    for network in NETWORKS:
        for batch_size in (1, 32):
            yield from measure_engine(network, batch_size, quick)
    if python := os.environ.get("MSKACNN_TF14_PYTHON"):
        for network in NETWORKS[:2]:
            yield from measure_old_tensorflow(python, network, quick)
    else:
        logging.warning("Leaving out TensorFlow 1.4.1: name a Python that has it in MSKACNN_TF14_PYTHON.")
    yield from measure_startup(random_models.calibrate_on_noise(PAPER.make()))


def measure_engine(network: NetworkCase, batch_size: int, quick: bool) -> Iterator[Row]:
    trained = random_models.calibrate_on_noise(network.make())
    model, windows = Model.from_trained(trained), random_models.draw_noise(trained, batch_size)
    others = peers.build_checked_calls(model, peers.list_peers(model, batch_size, quick), windows)
    ours = {"predict": partial(model.predict, windows), "assess": partial(model.assess, windows)}
    seconds = time_calls(ours | others, round_count=3 if quick else 15)
    per_window_us = {call: value * 1e6 / batch_size for call, value in seconds.items()}

    def build_row(description: str, call: str, peer: str, target: float) -> Row:
        title = f"{description}, {network.name}, batch {batch_size}"
        return Row(title, peer, per_window_us[call], per_window_us[peer], "µs/window", target)

    fastest = min(others, key=seconds.__getitem__)
    yield build_row("`predict`", "predict", fastest, network.target)
    if network is PAPER:
        fastest_plain = min((peer for peer in others if peer.endswith("plain")), key=seconds.__getitem__)
        yield build_row("`predict`", "predict", fastest_plain, network.target)
    if network.target_with_checks:
        yield build_row("`assess` (all checks; the peer has none)", "assess", fastest, network.target_with_checks)


def measure_old_tensorflow(python: str, network: NetworkCase, quick: bool) -> Iterator[Row]:
    model = Model.from_trained(random_models.calibrate_on_noise(network.make()))
    with tempfile.TemporaryDirectory() as directory:
        plain_path, our_path = Path(directory, "plain.pb"), Path(directory, "model.pb")
        plain_path.write_bytes(peers.build_plain_graphdef(model, 1))
        our_path.write_bytes(serialize_graph(GraphDefOps(1), model.network, model.limits))
        graphs = [
            f"{plain_path}:probabilities",
            f"{our_path}:probabilities",
            f"{our_path}:{','.join(GraphSignature().outputs)}",
        ]
        script = Path(__file__).with_name("old_tensorflow.py")
        command = [python, "-W", "ignore", script, "8" if quick else "40", *graphs]
        results = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    plain, *ours = (results[graph] for graph in graphs)
    for fetched, result, target in zip(("probabilities", "all checks"), ours, (1.7, 1.5), strict=True):
        np.testing.assert_allclose(result["probabilities"], plain["probabilities"], rtol=0, atol=1e-4)
        for api in ("C API", "Session.run"):
            description = f"`model.pb` in TensorFlow 1.4.1, {network.name}, {fetched}, {api}"
            yield Row(description, "plain graph, no checks", result[api] * 1e6, plain[api] * 1e6, "µs/window", target)


def measure_startup(trained: TrainedModel) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as directory:
        write_model_directory(trained, Path(directory, "model"))
        script = "import mskacnn; model = mskacnn.load_model('model'); model.assess([range(model.window_samples)])"

        def time_startup() -> float:
            start, environment = time.perf_counter(), os.environ | {"MSKACNN_CACHE_DIR": directory}
            subprocess.run(
                [sys.executable, "-c", script], cwd=directory, env=environment, check=True, capture_output=True
            )
            return time.perf_counter() - start

        description = "a process that loads a model and scores a window"
        yield Row(f"{description}, first run after an install", "", time_startup(), None, "s", None)
        yield Row(
            f"{description}, later runs", "", statistics.median(time_startup() for _ in range(5)), None, "s", None
        )
