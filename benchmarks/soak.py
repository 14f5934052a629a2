"""Holds 64 channels at 51.2 kHz in real time against a real `mskacnn serve`, and exits with 1 if it misses a goal.

The stations run on the same cores as the server, send DBL in chunks of 0.1 s over both transports, and test one part
after another. All end their parts within the same 0.1 s. A chunk's time counts from when it was due, so a station that
falls behind shows. A verdict's time counts from when the part's last chunk was due.
"""

import shutil
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np
import psutil

import harness  # noqa: F401  (puts the tests' helpers on the path)

# isort: split
import random_models
from bridge import fill_journal
from bridge_support import HTTP_ENDPOINT, spawn_server
from mskacnn import Client
from mskacnn.bridge.protocol.messages import Reply, WindowReport
from mskacnn.frozen import write_model_directory
from mskacnn.journal.audit import read_attempts

CHANNELS = 64
RATE_HZ = 51_200
CHUNK_S = 0.1
CHUNK_SAMPLES = round(CHUNK_S * RATE_HZ)
PART_CHUNKS = 50
MAX_P99_MS = 20.0
MAX_GROWTH_MB = 10.0


class Latencies(NamedTuple):
    chunks_s: list[float]
    verdicts_s: list[float]


def run_station(
    client: Client, signal: np.ndarray, start_s: float, parts: int, stop_event: threading.Event
) -> Latencies:
    """Stream `parts` parts of `signal[channel, sample]` in real time from `start_s`, and return the latencies."""
    channels = [Client.channel(f"ai{index}", sample_rate_hz=RATE_HZ) for index in range(len(signal))]
    chunks, times, due_s, unchecked = np.split(signal, PART_CHUNKS, axis=1), Latencies([], []), start_s, []
    with client:
        for number in range(parts):
            part, windows = client.start(f"SN{number}", channels), []
            for index, chunk in enumerate(chunks):
                due_s += CHUNK_S
                if stop_event.wait(max(due_s - time.perf_counter(), 0)):
                    return times
                reply = part.push(chunk)
                times.chunks_s.append(time.perf_counter() - due_s)
                assert reply.error.code == 0, reply.error
                windows += reply.windows
                if unchecked and index == PART_CHUNKS // 2:  # not while other stations wait for their verdicts
                    check_complete(*unchecked.pop())
            unchecked.append((part.end(), windows))
            times.verdicts_s.append(time.perf_counter() - due_s)
    stop_event.wait(1)
    check_complete(*unchecked.pop())
    return times


def check_complete(verdict: Reply, windows: list[WindowReport]) -> None:
    """Assert that the verdict covers all samples of the part, with no gap between its windows."""
    for index, channel in enumerate(verdict.channels):
        spans = [(w.start_sample, w.stop_sample) for w in [*windows, *verdict.windows] if w.channel == index]
        starts, stops = np.array(spans).T
        assert (starts[0], stops[-1]) == (0, PART_CHUNKS * CHUNK_SAMPLES) and all(starts[1:] <= stops[:-1]), spans
        assert (channel.windows, channel.duration_s) == (len(spans), PART_CHUNKS * CHUNK_SAMPLES / RATE_HZ), channel


@click.command(help=__doc__)
@click.option("--seconds", type=click.IntRange(min=10), default=600, show_default=True)
@click.option("--stations", type=click.Choice([1, 2, 4, 8, 16, 32, 64]), default=16, show_default=True)
@click.option("--journal", is_flag=True, help="Also journal every sample: 1.6 GB a minute in a temporary directory.")
@click.option("--attempts", type=click.IntRange(min=1), help="With --journal: it holds this many at the start.")
@click.option("--pages", is_flag=True, help="Keep five views of the live page open in Chromium, on the same cores.")
@click.option("--model", help="By default one with random weights, which knows no bearing.")
def main(
    seconds: int, stations: int, journal: bool, attempts: int | None, pages: bool, model: str | Path | None
) -> None:
    signal = np.random.default_rng(0).standard_normal((CHANNELS // stations, PART_CHUNKS * CHUNK_SAMPLES))
    sys.setswitchinterval(0.001)  # the stations share one interpreter, which real ones do not
    part_s = PART_CHUNKS * CHUNK_S
    parts, stop_event = int(seconds / part_s), threading.Event()
    with tempfile.TemporaryDirectory() as scratch:
        if model is None:
            write_model_directory(random_models.make_band_limited_model(), model := Path(scratch, "model"))
        options = ["--journal", Path(scratch, "journal")] if journal else []
        if journal and attempts:
            fill_journal(options[1], Path(model), attempts)
        with (
            spawn_server(model, "--bind", HTTP_ENDPOINT, *options) as (process, endpoints),
            open_pages(endpoints[2]) if pages else nullcontext(),
            ThreadPoolExecutor(stations) as threads,
        ):
            threading.Thread(target=process.stdout.read, daemon=True).start()
            server, start_s = psutil.Process(process.pid), time.perf_counter() + 0.5
            clients = [Client(endpoints[index % 2], station=f"s{index}", retries=0) for index in range(stations)]
            jobs = [
                threads.submit(run_station, client, signal, start_s + index * CHUNK_S / stations, parts, stop_event)
                for index, client in enumerate(clients)
            ]
            try:
                memory_mb = sample_memory(server, jobs, report_every=max(seconds // 20, 5))
            finally:
                stop_event.set()
            chunks_ms, verdicts_ms = (
                1000 * np.concatenate(latencies) for latencies in zip(*map(Future.result, jobs), strict=True)
            )
            process.terminate()
            process.wait()
        if journal:
            assert [attempt.verdict != "error" for attempt in read_attempts(options[1])[attempts:]] == [
                True
            ] * parts * stations

    assert (len(chunks_ms), len(verdicts_ms)) == (stations * parts * PART_CHUNKS, stations * parts)
    _, early_mb, _, late_mb = (quarter.max() for quarter in np.array_split(np.array(memory_mb), 4))
    print(f"{CHANNELS} channels at {RATE_HZ} Hz, {stations} stations, {parts * part_s:g} s: nothing lost.")
    for description, times_ms in (("chunks", chunks_ms), ("verdicts", verdicts_ms)):
        p50, p99, worst = np.percentile(times_ms, [50, 99, 100])
        print(f"{len(times_ms):,} {description}: p50 {p50:.2f} ms, p99 {p99:.2f} ms, most {worst:.1f} ms.")
    print(f"Peak memory: {early_mb:.1f} MB in the second quarter, {late_mb:.1f} MB in the last.")
    is_met = np.percentile(verdicts_ms, 99) < MAX_P99_MS and late_mb - early_mb <= MAX_GROWTH_MB
    goal = f"the verdicts' p99 under {MAX_P99_MS:g} ms, and growth within {MAX_GROWTH_MB:g} MB"
    print(f"{'Met' if is_met else 'Missed'}: {goal}.")
    sys.exit(not is_met)


@contextmanager
def open_pages(url: str) -> Iterator[None]:
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        for view in ("/", "/?words=SN00005", "/operator?station=s0", "/part?serial=first", "/drift"):
            page, started_s = browser.new_page(), time.perf_counter()
            page.goto(url + view)
            print(f"{view} loaded in {time.perf_counter() - started_s:.2f} s.")
        yield


def sample_memory(server: psutil.Process, jobs: list[Future], report_every: int) -> list[float]:
    """Return the server's resident memory in MB, sampled every second until all `jobs` finish or one fails."""
    memory_mb = []
    server.cpu_percent()
    while (state := wait(jobs, 1, FIRST_EXCEPTION)).not_done and not any(job.exception() for job in state.done):
        memory_mb.append(server.memory_info().rss / 1e6)
        if len(memory_mb) % report_every == 0:
            print(f"{len(memory_mb):4} s: {memory_mb[-1]:.1f} MB, {server.cpu_percent():.0f}% of a core", flush=True)
    return memory_mb


if __name__ == "__main__":
    main()
