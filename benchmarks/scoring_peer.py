"""The script that `score` is measured against: npTDMS, soxr, SciPy and a runtime, with no checks and no verdict.

Usage: scoring_peer.py PICKLED_SETUP FILE_OR_DIRECTORY. It prints each file's windows, mean probabilities and values.
"""

import json
import multiprocessing
import pickle
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from nptdms import TdmsFile

from peers import Peer, Predict
from scipy_values import SPAN_S, BaselineSpectrum, SpanSums, compute_span_sums, compute_values, concatenate_sums

_WHOLE_READ_BYTES = 1 << 24  # up to here, reading a file in one call is quickest
_BLOCK_WINDOWS = 1024
_SPAN_BATCH_SIZE = 4  # SciPy vectorizes this many FFTs
_OVERLAP_WINDOWS = 1  # around a block that is resampled, for the filter to settle


class Setup(NamedTuple):
    peer: Peer
    batch_size: int
    sample_rate_hz: float
    window_samples: int
    processes: int
    baseline: BaselineSpectrum
    lines: dict[str, Any] | None  # the options of `find_lines`, for a model that knows its bearing


class ShardResult(NamedTuple):
    """The partial result for one contiguous range of a channel."""

    windows: int
    probability_sums: np.ndarray
    sums: SpanSums
    rate_hz: float
    line_values: dict[str, float]


def compute_line_values(samples: np.ndarray, rate_hz: float, options: dict[str, Any]) -> dict[str, float]:
    """Return the line levels and the speed by mskacnn's method. Call it with the NumPy reference kernels patched in."""
    from mskacnn.analysis.lines import find_lines

    lines = find_lines(samples, rate_hz, **options)
    levels_db = {f"{fault}_line_db": line.level_db for fault, line in lines.faults.items()}
    return levels_db | ({"speed_rpm": lines.speed_rpm} if lines.speed_rpm else {})


def _read_blocks(
    setup: Setup, channel: Any, rate_hz: float, shard_index: int, shard_count: int
) -> Iterator[tuple[np.ndarray, ...]]:
    """Yield `(windows, raw samples)` for each block of one shard. The last window is aligned to the end."""
    length, ratio = setup.window_samples, rate_hz / setup.sample_rate_hz
    total = round(len(channel) / ratio)
    first, last = (total // length * part // shard_count for part in (shard_index, shard_index + 1))
    count = -(-(last - first) // _BLOCK_WINDOWS)
    for start, stop in pairwise(first + (last - first) * block // count for block in range(count + 1)):
        is_last = stop == total // length
        if abs(ratio - 1) > 1e-4:
            import soxr

            # A read must start where both rates have a sample.
            step = round(setup.sample_rate_hz) // np.gcd(round(rate_hz), round(setup.sample_rate_hz))
            origin = max(start - _OVERLAP_WINDOWS, 0) * length // step * step
            raw = channel[round(origin * ratio) : round((stop + _OVERLAP_WINDOWS) * length * ratio)]
            samples = soxr.resample(raw, rate_hz, setup.sample_rate_hz)[start * length - origin :]
            raw = raw[
                round((start * length - origin) * ratio) : None if is_last else round((stop * length - origin) * ratio)
            ]
        else:
            raw = samples = channel[start * length : (stop + is_last) * length]
        windows = samples[: (stop - start) * length].reshape(-1, length)
        yield np.vstack([windows, samples[-length:]]) if is_last and total % length else windows, raw


def score_shard(
    setup: Setup, predict: Predict, channel: Any, rate_hz: float, shard_index: int = 0, shard_count: int = 1
) -> ShardResult:
    """Score one shard of `channel`, an npTDMS channel or an array. Lines are searched only in a capture of one span."""
    count, probabilities, size, sums, line_values = 0, 0.0, setup.batch_size, [], {}
    for windows, raw in _read_blocks(setup, channel, rate_hz, shard_index, shard_count):
        for start in range(0, len(windows), size):
            batch = windows[start : start + size]
            filled = batch if len(batch) == size else np.resize(batch, (size, batch.shape[1]))
            probabilities += predict(filled)[: len(batch)].sum(axis=0, dtype=np.float64)
        count += len(windows)
        if setup.lines:
            line_values = compute_line_values(raw, rate_hz, setup.lines)
        span_count = max(round(len(raw) / rate_hz / SPAN_S), 1)
        spans = raw[: len(raw) // span_count * span_count].reshape(span_count, -1)
        for start in range(0, span_count, _SPAN_BATCH_SIZE):
            sums.append(
                compute_span_sums(spans[start : start + _SPAN_BATCH_SIZE], rate_hz, _get_rpm(setup, line_values))
            )
    return ShardResult(count, probabilities, concatenate_sums(sums), rate_hz, line_values)


def merge_shards(setup: Setup, shards: list[ShardResult]) -> dict[str, Any]:
    count, (*_, rate_hz, line_values) = sum(shard.windows for shard in shards), shards[0]
    values = compute_values(
        concatenate_sums([shard.sums for shard in shards]), rate_hz, _get_rpm(setup, line_values), setup.baseline
    )
    probabilities = sum(shard.probability_sums for shard in shards) / count
    return {"windows": count, "probabilities": probabilities.tolist(), "values": values | line_values}


def _get_rpm(setup: Setup, line_values: dict[str, float]) -> float | None:
    return line_values.get("speed_rpm", np.mean(setup.lines["rpm_range"])) if setup.lines else None


_setup: Setup
_predict: Predict
_patches = ExitStack()


def _start_worker(setup: Setup) -> None:
    global _setup, _predict
    _setup, _predict = setup, setup.peer.start()
    if setup.lines:
        from reference_lines import use_reference_functions

        _patches.enter_context(use_reference_functions())


def _score_file_shard(task: tuple[Path, int, int]) -> ShardResult:
    path, shard_index, shard_count = task
    with (TdmsFile.read if path.stat().st_size <= _WHOLE_READ_BYTES else TdmsFile.open)(path) as file:
        channel = file.groups()[0].channels()[0]
        return score_shard(_setup, _predict, channel, 1 / channel.properties["wf_increment"], shard_index, shard_count)


def _score_file(path: Path) -> dict[str, Any]:
    return merge_shards(_setup, [_score_file_shard((path, 0, 1))])


def main() -> None:
    setup, path = Setup(*pickle.loads(Path(sys.argv[1]).read_bytes())), Path(sys.argv[2])
    if setup.processes == 1:
        _start_worker(setup)
        results = [_score_file(path)]
    else:
        with multiprocessing.Pool(setup.processes, _start_worker, [setup]) as pool:
            if path.is_dir():
                results = pool.map(_score_file, sorted(path.glob("*.tdms")))
            else:
                tasks = [(path, shard_index, setup.processes) for shard_index in range(setup.processes)]
                results = [merge_shards(setup, pool.map(_score_file_shard, tasks))]
    print(json.dumps(results))


if __name__ == "__main__":
    main()
