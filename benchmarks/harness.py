"""Shared by all benchmark groups: a row of the result table, and interleaved timing."""

import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

REPOSITORY = Path(__file__).resolve().parents[1]
sys.path.append(str(REPOSITORY / "tests"))  # for its models with random weights
_DEFAULT_JOURNAL = TemporaryDirectory(ignore_cleanup_errors=True)  # in place of the user's
os.environ["MSKACNN_DEFAULT_JOURNAL"] = _DEFAULT_JOURNAL.name

_ROUND_S = 0.02


class Row(NamedTuple):
    """One result; lower is better. `target` is the minimum of `peer / ours`, or without a peer the maximum `ours`."""

    description: str
    peer_name: str
    ours: float
    peer: float | None
    unit: str
    target: float | None

    @property
    def is_met(self) -> bool:
        if self.target is None:
            return True
        return self.ours <= self.target if self.peer is None else self.peer / self.ours >= self.target


def time_calls(calls: dict[str, Callable[[], object]], round_count: int) -> dict[str, float]:
    """Return the median seconds per call, by name. Short rounds are interleaved, so load affects all calls alike."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(round_count):
        for name, call in calls.items():
            call()  # warms the caches
            count, start = 0, time.perf_counter()
            while (elapsed := time.perf_counter() - start) < _ROUND_S:
                call()
                count += 1
            times[name].append(elapsed / count)
    return {name: statistics.median(values) for name, values in times.items()}
