"""From a part's last sample to its verdict, against a script that computes the same after the capture.

Our time is a station's: from before it sends the last 0.1 s to a real server, until it has the verdict. The script has
the samples in its own memory, and does no checks.
"""

import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import psutil

import peers
from harness import Row

# isort: split
from bridge_support import spawn_server
from mskacnn import Client, Scorer, load_model
from mskacnn.engine import Model
from reference_lines import use_reference_functions
from scoring_data import SHORT_FILE_S, WITH_LINES, build_setup, check_result, simulate_test_parts
from scoring_peer import Setup, merge_shards, score_shard

RATE_HZ = 51_200
SENSORS = "xyz"
_CHUNK_S = 0.1
_BATCH = 30  # half the windows of a sensor
_RESAMPLED_TOLERANCE = 1e-3  # of probabilities: mskacnn removes the offset before the resampling filter


def time_last_chunk(client: Client, part: np.ndarray) -> float:
    """Stream `part[sensor, sample]`, and return the seconds from sending its last chunk to receiving the verdict."""
    stream = client.start("SN1", [Client.channel(name, sample_rate_hz=RATE_HZ, unit="g") for name in SENSORS])
    *chunks, last = np.split(part, round(SHORT_FILE_S / _CHUNK_S), axis=1)
    for chunk in chunks:
        stream.push(chunk)
    start_s = time.perf_counter()
    stream.push(last)
    stream.end()
    return time.perf_counter() - start_s


def run_peer_script(setup: Setup, predict: peers.Predict, samples: np.ndarray) -> dict:
    return merge_shards(setup, [score_shard(setup, predict, samples, RATE_HZ)])


def check_agreement(model: Model, samples: np.ndarray, peer_result: dict) -> None:
    scorer = Scorer(model, sample_rate_hz=RATE_HZ)
    scorer.push(samples)
    result = scorer.finish()[1]
    values = [{"name": value.name, "value": value.value} for value in result.values]
    ours = {"windows": result.windows, "probabilities": result.probabilities, "values": values}
    check_result(ours, peer_result, _RESAMPLED_TOLERANCE)


def run_benchmarks(quick: bool) -> Iterator[Row]:
    model = load_model(WITH_LINES)
    setup = build_setup(model, peers.find_fastest(model, _BATCH, quick=True), _BATCH, 1)
    score, runtimes = partial(run_peer_script, setup), [setup.peer.start() for _ in SENSORS]
    peer_name = f"SciPy and {setup.peer.name}, after the capture"
    with (
        spawn_server(WITH_LINES) as (_, (_, endpoint)),
        spawn_server(WITH_LINES) as (pinned_process, (_, pinned_endpoint)),
        Client(endpoint) as client,
        Client(pinned_endpoint) as pinned_client,
        ThreadPoolExecutor(len(SENSORS)) as threads,
    ):
        psutil.Process(pinned_process.pid).cpu_affinity(
            psutil.Process().cpu_affinity()[-1:]
        )  # and the threads that it starts
        for speed, drift in (("a steady speed", 0.0), ("a speed that drifts by 3%", 0.03)):
            parts, times_s = simulate_test_parts(model, RATE_HZ, len(SENSORS), drift), defaultdict(list)
            for samples in np.concatenate(parts):
                with use_reference_functions():
                    peer_result = score(runtimes[0], samples)
                check_agreement(model, samples, peer_result)
            for part in parts * (3 if quick else 35):
                times_s["ours"].append(time_last_chunk(client, part))
                times_s["ours on one core"].append(time_last_chunk(pinned_client, part))
                with use_reference_functions():
                    for name, map_function in (("script", map), ("script with threads", threads.map)):
                        start_s = time.perf_counter()
                        list(map_function(score, runtimes, part))
                        times_s[name].append(time.perf_counter() - start_s)
            description = f"last sample to verdict, 3 simulated sensors of 5 s at 51.2 kHz, {speed}"
            # The first round warms up.
            p50, p99 = (
                {name: 1000 * np.percentile(values[len(parts) :], percent) for name, values in times_s.items()}
                for percent in (50, 99)
            )
            yield Row(f"{description}, p99", peer_name, p99["ours"], p99["script"], "ms", 5)
            yield Row("the same, p50", peer_name, p50["ours"], p50["script"], "ms", None)
            yield Row(
                "the same, p99",
                "that script, with a thread a sensor",
                p99["ours"],
                p99["script with threads"],
                "ms",
                None,
            )
            yield Row(
                "the same, p99, our server on one core", peer_name, p99["ours on one core"], p99["script"], "ms", None
            )
