"""Replay files to a server from several concurrent stations, and measure latency and throughput."""

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mskacnn.bridge.protocol.messages import Extras
from mskacnn.bridge.replay.stations import NetworkFaults, Pace, ReplayConfig, fetch_server_info, open_station
from mskacnn.bridge.server import Server
from mskacnn.errors import RecordingError, UsageError
from mskacnn.journal.records import REPLAY
from mskacnn.progress import track_progress
from mskacnn.recordings import ReadOptions, find_recordings
from mskacnn.reports import Row, ScoredFile, build_rows
from mskacnn.scoring import PlanMetadata, PlanSource, combine_verdicts
from mskacnn.scoring.plan import check_channel_option
from mskacnn.text_format import format_count

_POLL_INTERVAL_S = 0.2  # Windows delivers Ctrl-C only between waits


@dataclass(frozen=True, kw_only=True)
class ReplayResult:
    files: list[ScoredFile]
    plan: PlanMetadata
    station_count: int
    latencies_s: np.ndarray  # of every request
    sample_count: int
    signal_s: float  # summed over the channels
    elapsed_s: float

    @property
    def rows(self) -> list[Row]:
        """The rows that `score` would print."""
        return build_rows(self.files, self.plan)

    def format_summary(self) -> str:
        if not len(self.latencies_s):
            return "No request was answered."
        p50, p95, p99, max_ms = 1000 * np.percentile(self.latencies_s, [50, 95, 99, 100])
        return (
            f"{format_count(len(self.latencies_s), 'request')} from {format_count(self.station_count, 'station')} "
            f"in {self.elapsed_s:.3g} s. Latency: p50 {p50:.2f} ms, p95 {p95:.2f} ms, p99 {p99:.2f} ms, "
            f"most {max_ms:.2f} ms. Throughput: {self.sample_count / self.elapsed_s:,.0f} samples/s, "
            f"as much as {self.signal_s / self.elapsed_s:,.1f} channels in real time."
        )


def replay_locally(
    paths: Sequence[Path], model: PlanSource, *, transport: str = "zeromq", engine: str = "numba", **options: Any
) -> ReplayResult:
    """Run `replay_files` against a temporary server on loopback. `transport` is zeromq, plain or http."""
    with Server([model], [f"{transport.replace('zeromq', 'tcp')}://127.0.0.1:0"], engine=engine) as server:
        return replay_files(paths, server.endpoints[0], **options)


def replay_files(
    paths: Sequence[Path],
    endpoint: str,
    *,
    served_model: str = "",
    options: ReadOptions | None = None,
    extras: Extras | None = None,
    pace: Pace | None = None,
    faults: NetworkFaults | None = None,
    station: str | None = None,
    stations: int = 1,
    **client_options: Any,
) -> ReplayResult:
    """Distribute the recordings in `paths` among `stations` threads, which send them to `endpoint`.

    With more stations than files, some files are repeated, and the worst verdict counts. `client_options` go to each
    `Client`. Raise `RecordingError` without recordings, and `UsageError` unless `served_model` selects one plan.
    """
    if not (files := find_recordings(paths)):
        raise RecordingError(f"{', '.join(map(str, paths))}: holds no recordings. Name a file or its directory.")
    server_info = fetch_server_info(endpoint, client_options)
    config = ReplayConfig(
        endpoint=endpoint,
        plan=_select_plan(server_info.plans, served_model),
        encoding=server_info.encoding,
        options=options or ReadOptions(),
        extras=extras or Extras(purpose=REPLAY),
        pace=pace or Pace(),
        faults=faults or NetworkFaults(),
    )
    check_channel_option(config.plan, config.options)
    names = [f"{station or 'replay'}-{number}" for number in range(1, stations + 1)]
    if station and stations == 1:
        names = [station]
    queue = [files[index % len(files)] for index in range(max(len(files), stations))]

    def play_files(index: int) -> list[tuple[Path, ScoredFile]]:
        results = []
        for file in queue[index::stations]:
            results.append((file, senders[index].play_file(file)))
            advance(1)
        return results

    started_s = time.perf_counter()
    with ExitStack() as stack:
        senders = [open_station(config, name, client_options, stack) for name in names]
        advance = stack.enter_context(track_progress("Replaying", len(queue)))
        executor = stack.enter_context(ThreadPoolExecutor(stations))
        stack.callback(config.stop_event.set)  # on Ctrl-C, before the threads are joined
        futures = [executor.submit(play_files, index) for index in range(stations)]
        while wait(futures, _POLL_INTERVAL_S).not_done:
            pass
        results = [result for future in futures for result in future.result()]
    worst_by_file: dict[Path, ScoredFile] = {}
    for file, scored in results:
        verdict = worst_by_file.setdefault(file, scored).part.verdict
        if combine_verdicts([verdict, scored.part.verdict]) != verdict:
            worst_by_file[file] = scored
    return ReplayResult(
        files=[worst_by_file[file] for file in files],
        plan=config.plan,
        station_count=stations,
        latencies_s=np.concatenate([sender.latencies_s for sender in senders]),
        sample_count=sum(sender.sample_count for sender in senders),
        signal_s=sum(sender.signal_s for sender in senders),
        elapsed_s=time.perf_counter() - started_s,
    )


def _select_plan(models: Sequence[PlanMetadata], name: str) -> PlanMetadata:
    """Return the plan called `name`, or the only plan if `name` is empty. Otherwise raise `UsageError`."""
    matches = [model for model in models if name in ("", model.name)]
    if len(matches) != 1:
        names = ", ".join(model.name for model in models)
        raise UsageError(f"The server has these models: {names}. Name one of them with --served-model.")
    return matches[0]
