"""Benchmarks of the bridge: round trips against a REP loop around TensorFlow, the Python Node, and HTTP uploads."""

import multiprocessing
import sqlite3
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from datetime import UTC, datetime, timedelta
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import zmq
from numpy.typing import ArrayLike

import peers
from harness import Row, time_calls

if TYPE_CHECKING:
    from mskacnn.engine import Model

_ROUND_REQUESTS = 200


class Target(NamedTuple):
    """A server whose round trips are timed."""

    endpoint: str
    encode_request: Callable[[int, np.ndarray], bytes]  # from a request's number and its window
    decode_probabilities: Callable[[bytes], ArrayLike] | None


def run_rep_loop(peer: peers.Peer | None, pipe: Connection) -> None:
    """Reply to raw float32 windows with probabilities, with no checks or state. Without `peer`, replies are empty."""
    predict, socket = peer and peer.start(), zmq.Context().socket(zmq.REP)
    pipe.send(f"tcp://127.0.0.1:{socket.bind_to_random_port('tcp://127.0.0.1')}")
    while True:
        window = np.frombuffer(socket.recv(), np.float32)[None]
        socket.send(predict(window).tobytes() if predict else b"")


@contextmanager
def start_rep_server(peer: peers.Peer | None) -> Iterator[Target]:
    context = multiprocessing.get_context("spawn")
    pipe, child_pipe = context.Pipe()
    (process := context.Process(target=run_rep_loop, args=(peer, child_pipe))).start()
    child_pipe.close()
    try:
        yield Target(pipe.recv(), lambda _, window: window.tobytes(), peer and partial(np.frombuffer, dtype=np.float32))
    finally:
        process.kill()


@contextmanager
def start_our_server(directory: Path, model: Model) -> Iterator[dict[str, Target]]:
    from bridge_support import spawn_server
    from mskacnn import Client
    from mskacnn.bridge.protocol.messages import Command, MessageCodec, Request

    codec, channels = MessageCodec(), (Client.channel(sample_rate_hz=model.sample_rate_hz),)

    def build_target(endpoint: str, **members: Any) -> Target:
        def encode_request(number: int, window: np.ndarray) -> bytes:
            position = {"request_id": number, "first_sample": number * model.window_samples, "dt": channels[0].dt}
            return codec.flatten_request(Request(**position, samples_sgl=window, **members))

        return Target(endpoint, encode_request, lambda reply: codec.unflatten_reply(reply).windows[0].probabilities)

    with spawn_server(directory) as (_, (zeromq, plain)), Client(zeromq) as client:
        yield {
            "ZeroMQ": build_target(zeromq, command=Command.SAMPLES, part_id=client.start("SN1", channels).id),
            "plain TCP": build_target(plain, command=Command.SAMPLES, part_id=client.start("SN2", channels).id),
        }


def time_targets(
    targets: dict[str, Target], windows: np.ndarray, expected: np.ndarray, round_count: int
) -> dict[str, list[float]]:
    """Return the seconds of each round trip, by target. Messages are encoded beforehand, and rounds are interleaved."""
    from mskacnn.bridge.client import create_link
    from mskacnn.bridge.protocol.access import Endpoint

    links = {name: create_link(Endpoint.parse(target.endpoint), 60, None, None) for name, target in targets.items()}
    times_s: dict[str, list[float]] = {name: [] for name in targets}
    for round_index in range(round_count + 1):
        for name, target in targets.items():
            messages = [
                target.encode_request(round_index * len(windows) + index, window)
                for index, window in enumerate(windows)
            ]
            replies, link = [], links[name]
            for message in messages:
                sent_s = time.perf_counter()
                link.send(message)
                replies.append(link.receive())
                times_s[name].append(time.perf_counter() - sent_s)
            if target.decode_probabilities:
                np.testing.assert_allclose(list(map(target.decode_probabilities, replies)), expected, rtol=0, atol=1e-4)
    for link in links.values():
        link.close()
    return {name: values[len(windows) :] for name, values in times_s.items()}  # the first round warms up


def measure_round_trips(directory: Path, round_count: int) -> Iterator[Row]:
    """Time one window's round trip. Each server has its own process, and TensorFlow runs its fastest graph."""
    from mskacnn import load_model

    model = load_model(directory)
    windows = np.random.default_rng(0).standard_normal((_ROUND_REQUESTS, 1, model.window_samples), np.float32)
    graphs = [peer for peer in peers.list_peers(model, 1) if peer.runtime is peers.start_tensorflow]
    graph_s = time_calls(peers.build_checked_calls(model, graphs, windows[0]), round_count=3)
    peer = min(graphs, key=lambda graph: graph_s[graph.name])
    with (
        start_rep_server(peer) as peer_target,
        start_rep_server(None) as idle,
        start_our_server(directory, model) as ours,
    ):
        times_s = time_targets(
            {"peer": peer_target, "idle": idle, **ours}, windows, model.predict(windows[:, 0]), round_count
        )
    for percent in (50, 99):
        time_us = {name: 1e6 * float(np.percentile(values, percent)) for name, values in times_s.items()}
        for name in ours:
            description = f"bridge round trip of one window, p{percent}, {name}"
            yield Row(description, f"REP loop around {peer.name}", time_us[name], time_us["peer"], "µs", 2)
        yield Row(
            f"ZeroMQ's own floor, p{percent}: a REP loop that does nothing", "", time_us["idle"], None, "µs", None
        )


def measure_python_node(directory: Path) -> Iterator[Row]:
    """Time the Node's `score` through its child process, and the same work in this process."""
    from mskacnn.bridge.node import NodeSession
    from support import import_node

    session, arguments = NodeSession(), {"model": str(directory), "dt": 1 / 51_200}
    with import_node(directory.parent) as node:
        for duration_s in (5, 50):
            samples = np.random.default_rng(0).standard_normal((1, duration_s * 51_200))
            calls = {
                "in-process": partial(session.call, "score", arguments, samples),
                "an array": partial(node.score, samples=samples, **arguments),
                "a list": partial(node.score, samples=samples.tolist(), **arguments),
            }
            (cluster,) = {call() for call in calls.values()}
            assert cluster[0] == (False, 0, "")
            call_ms = {name: 1000 * call_s for name, call_s in time_calls(calls, round_count=10).items()}
            title = f"Python Node, {duration_s} s at 51.2 kHz"
            for name in ("an array", "a list"):
                yield Row(f"{title} as {name}", "", call_ms[name], None, "ms", None)
            overhead_ms, target_ms = call_ms["an array"] - call_ms["in-process"], 10 if duration_s == 5 else None
            yield Row(f"{title} as an array, more than in-process", "", overhead_ms, None, "ms", target_ms)


def fill_journal(journal_directory: Path, model: Path, attempt_count: int) -> None:
    """Score one part, and copy its record `attempt_count - 1` times over the last hour. Every tenth serial repeats."""
    from mskacnn import Client
    from mskacnn.bridge.server import ANY_FREE_PORT, Server
    from mskacnn.journal.database import DATABASE_NAME
    from mskacnn.journal.records import format_utc

    with Server([model], ANY_FREE_PORT, journal=journal_directory) as server, Client(server.endpoints[0]) as client:
        samples = np.random.default_rng(0).standard_normal(5 * 51_200, np.float32)
        part_id = client.score("first", [Client.channel(sample_rate_hz=51_200)], samples).part_id
    with closing(sqlite3.connect(journal_directory / DATABASE_NAME)) as database, database:
        changed = {"number", "part_id", "serial", "serial_key", "started_utc"}
        copied = ", ".join(name for _, name, *_ in database.execute("PRAGMA table_info(parts)") if name not in changed)
        now = datetime.now(UTC)
        database.executemany(
            f"INSERT INTO parts (part_id, serial, serial_key, started_utc, {copied}) "
            f"SELECT ?1, ?2, lower(?2), ?3, {copied} FROM parts WHERE number = 1",
            (
                (
                    f"{part_id[:16]}{n:012x}",
                    f"SN{n * 10 // 11:07}",
                    format_utc(now - timedelta(hours=1 - n / attempt_count)),
                )
                for n in range(1, attempt_count)
            ),
        )


def measure_uploads(directory: Path) -> Iterator[Row]:
    from bridge_support import HTTP_ENDPOINT, post_part, spawn_server
    from toy import write_part

    with spawn_server(directory, "--bind", HTTP_ENDPOINT, "--journal", directory.with_name("journal")) as (
        _,
        endpoints,
    ):
        for seconds in (5, 50):
            samples = np.random.default_rng(0).standard_normal((3, seconds * 51_200), np.float32)
            body = write_part(
                directory.with_name("part.tdms"), dict(zip("xyz", samples, strict=True)), 51_200
            ).read_bytes()
            times_s = []
            for number in range(9):
                started_s = time.perf_counter()
                assert post_part(endpoints[2], body, request_id=number)[0] == 200
                times_s.append(time.perf_counter() - started_s)
            description = f"HTTP with a journal, 3 sensors of {seconds} s at 51.2 kHz, from POST to verdict"
            yield Row(description, "", 1000 * float(np.median(times_s)), None, "ms", None)


def measure_handler_cpu(directory: Path, model: Path | str, part_count: int) -> Iterator[Row]:
    """Measure the CPU time of the handler with a journal, for which verdicts queue in the soak test."""
    from mskacnn import Client
    from mskacnn.bridge.protocol.messages import Command, MessageCodec, Request
    from mskacnn.bridge.server.handler import Handler
    from mskacnn.bridge.server.model_registry import ModelRegistry
    from mskacnn.journal.database import Journal
    from mskacnn.memory import tune_memory_management

    def send_request(**members: Any) -> tuple[str, float]:
        message, start_s = codec.flatten_request(Request(**members)), time.process_time()
        encoded_reply, cpu_s = handler.handle_message(message), time.process_time() - start_s
        reply = codec.unflatten_reply(encoded_reply)
        assert not reply.error.status, reply.error
        return reply.part_id, cpu_s

    tune_memory_management()
    channels = tuple(Client.channel(f"ai{index}", sample_rate_hz=51_200) for index in range(4))
    chunks, streams_s, ends_s = np.random.default_rng(0).standard_normal((50, len(channels), 5120)), [], []
    with closing(Journal(directory)) as journal:
        codec, handler = MessageCodec(), Handler(ModelRegistry([model], "numba"), journal=journal)
        for number in range(part_count):
            part_id, _ = send_request(
                command=Command.START, request_id=number, serial="SN1", station="s", channels=channels
            )
            send_samples = partial(send_request, command=Command.SAMPLES, part_id=part_id, dt=channels[0].dt)
            streams_s.append(
                sum(send_samples(first_sample=5120 * n, samples_dbl=chunk)[1] for n, chunk in enumerate(chunks)) / 5
            )
            ends_s.append(
                send_request(command=Command.END, part_id=part_id, sample_counts=(256_000,) * len(channels))[1]
            )
    station = f"a journalled station of 4 channels at 51.2 kHz{', with fault lines' if isinstance(model, str) else ''}"
    yield Row(f"processor time for {station}: a second of samples", "", 1000 * np.median(streams_s), None, "ms", None)
    yield Row("the same: the end of a part of 5 s", "", 1000 * np.median(ends_s), None, "ms", None)


def run_benchmarks(quick: bool) -> Iterator[Row]:
    import random_models
    from mskacnn.frozen import write_model_directory

    with tempfile.TemporaryDirectory() as scratch:
        write_model_directory(
            random_models.calibrate_on_noise(random_models.make_paper_model()), directory := Path(scratch, "model")
        )
        yield from measure_round_trips(directory, round_count=10 if quick else 50)
        yield from measure_python_node(directory)
        yield from measure_uploads(directory)
        for number, model in enumerate((directory, "6202-simulated")):
            yield from measure_handler_cpu(Path(scratch, f"work-{number}"), model, 5 if quick else 20)
