"""Simulated stations, which send files to a server as a VI would, inject network faults and time the requests."""

import heapq
import math
import random
import secrets
import threading
import time
from abc import ABC, abstractmethod
from array import array
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from http.client import HTTPConnection, HTTPException
from itertools import groupby, zip_longest
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace

from mskacnn.bridge.client import Client, RemoteStream, call_with_retries
from mskacnn.bridge.protocol.access import Endpoint
from mskacnn.bridge.protocol.answer import Answer, ServerInfo
from mskacnn.bridge.protocol.errors import BridgeError, LinkError, MessageError, RefusedError
from mskacnn.bridge.protocol.http_api import UploadQuery
from mskacnn.bridge.protocol.limits import MAX_CHANNELS, MAX_MESSAGE_BYTES, MAX_TEXT_BYTES
from mskacnn.bridge.protocol.messages import Command, Extras, Reply, Request
from mskacnn.bridge.protocol.translation import build_start_request, to_sendable_signal
from mskacnn.errors import MskacnnError, RecordingError, UsageError
from mskacnn.recordings import ReadOptions, Recording, RecordingFile
from mskacnn.recordings.convert import copy_as_tdms
from mskacnn.reports import ScoredFile
from mskacnn.scoring import PartResult, PartSetup, PlanMetadata, PointResult, Signal
from mskacnn.scoring.recorded_parts import build_part_setup, open_part
from mskacnn.scoring.setup import UNTRIMMED_STOP_S

_DEFAULT_CHUNK_S = 0.1
_MAX_CHUNK_SAMPLES = MAX_MESSAGE_BYTES // 16  # of all channels together; half a message of DBL


@dataclass(frozen=True, kw_only=True)
class NetworkFaults:
    """The faults to inject. Each probability applies to each request."""

    drop_probability: float = 0.0  # a chunk is lost permanently, as in an overflow; the part then cannot pass
    duplicate_probability: float = 0.0  # a request arrives twice
    disconnect_probability: float = 0.0  # the connection breaks before the reply, and the request is retried
    max_delay_s: float = 0.0  # each request is late by up to this
    seed: int = 0


class FaultyClient(Client):
    def __init__(self, endpoint: str, faults: NetworkFaults, *, station: str, **options: Any) -> None:
        super().__init__(endpoint, station=station, **options)
        self._faults, self._random = faults, random.Random(f"{faults.seed} {station}")
        self.latencies_s = array("f")  # without the injected waits

    def _send_with_retries(self, request: Request, message: bytes) -> Reply:
        faults, draw_uniform = self._faults, self._random.random
        if faults.max_delay_s:
            time.sleep(faults.max_delay_s * draw_uniform())
        if request.command == Command.SAMPLES and draw_uniform() < faults.drop_probability:
            return Reply(part_id=request.part_id)
        if draw_uniform() < faults.disconnect_probability:
            with suppress(OSError):
                self._link.send(message)
            self._link.close()
        if draw_uniform() < faults.duplicate_probability:
            super()._send_with_retries(request, message)
        sent_s = time.perf_counter()
        reply = super()._send_with_retries(request, message)
        self.latencies_s.append(time.perf_counter() - sent_s)
        return reply


class Pace(NamedTuple):
    chunk_samples: int | None = None  # 0.1 s by default
    speed: float = math.inf  # 1 is real time


@dataclass(frozen=True, kw_only=True)
class ReplayConfig:
    """The settings common to all stations of one replay."""

    endpoint: str
    plan: PlanMetadata
    encoding: str  # the server's
    options: ReadOptions
    extras: Extras
    pace: Pace
    faults: NetworkFaults
    stop_event: threading.Event = field(default_factory=threading.Event)  # set by a lost link, or by the user


class ReplayStation(ABC):
    """A station that gives the result of `score` for each file, or `error` once `config.stop_event` is set."""

    def __init__(self, config: ReplayConfig) -> None:
        self._config = config
        self._file_state: tuple[int, int] | None = None
        self.sample_count = 0
        self.signal_s = 0.0
        self.latencies_s = array("f")

    @abstractmethod
    def _score_points(self, file: RecordingFile) -> Iterable[PointResult]: ...

    def play_file(self, path: Path) -> ScoredFile:
        self._file_state = _read_file_state(path)
        try:
            file = open_part(path, self._config.options, self._config.plan)
        except RecordingError as error:
            return ScoredFile.from_error(path, str(error))
        return ScoredFile.from_part(path, PartResult(file.serial, tuple(self._score_points(file))), file.skipped)

    def _build_error_points(self, signals: Iterable[Signal], error: MskacnnError) -> list[PointResult]:
        """Return `error` for each vibration signal. Re-raise a usage error, and stop the replay on `LinkError`."""
        if error.code == UsageError.code:
            raise UsageError(str(error)) from error
        if isinstance(error, LinkError):
            self._config.stop_event.set()
        reasons = {signal.name: signal.error or str(error) for signal in signals if not signal.is_speed}
        return [PointResult.from_error(reason, name=name) for name, reason in (reasons or {"": str(error)}).items()]

    def _check_unchanged(self, file: RecordingFile) -> None:
        if _read_file_state(file.path) != self._file_state:
            raise RecordingError(f"{file.path}: changed while it was played. Wait until it has been written.")

    def _sleep_unless_stopped(self, wait_s: float) -> None:
        stop_event = self._config.stop_event
        if stop_event.wait(wait_s) if wait_s > 0 else stop_event.is_set():
            raise LinkError(f"Not played, because {self._config.endpoint} stopped answering. Check the server.")


def _truncate_text(text: str) -> str:
    """Truncate `text` to the `MAX_TEXT_BYTES` of a request's string."""
    return text.encode(errors="backslashreplace")[:MAX_TEXT_BYTES].decode(errors="ignore")


def _read_file_state(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError, ValueError:
        return None
    return status.st_size, status.st_mtime_ns


class _Chunk(NamedTuple):
    stop_s: float  # when its last sample was acquired
    first_channel: int
    samples: np.ndarray


class StreamingStation(ReplayStation):
    """A station that sends a start request, the chunks in order of time, and an end request."""

    def __init__(self, config: ReplayConfig, client: FaultyClient) -> None:
        super().__init__(config)
        self._client, self.latencies_s = client, client.latencies_s

    def _score_points(self, file: RecordingFile) -> Iterator[PointResult]:
        file_setup, recordings = build_part_setup(file), [*file.recordings, *file.speeds]
        # Only a file that holds many parts has more channels than one part may.
        offsets = range(0, len(file_setup.signals) or 1, MAX_CHANNELS)
        for number, offset in enumerate(offsets, 1):
            span = slice(offset, offset + MAX_CHANNELS)
            serial = f"{file.serial} #{number}" if len(offsets) > 1 else file.serial
            setup = replace(file_setup, signals=file_setup.signals[span], serial=_truncate_text(serial))
            try:
                yield from self._play_part(file, setup, recordings[span]).points
            except MskacnnError as error:
                yield from self._build_error_points(setup.signals, error)

    def _play_part(self, file: RecordingFile, setup: PartSetup, recordings: Sequence[Recording]) -> PartResult:
        self._sleep_unless_stopped(0)
        client, start = self._client, build_start_request(setup, self._config.extras)
        start = replace(start, command=Command.START, station=client.station, model=self._config.plan.name)
        stream = RemoteStream(client, client.send(start), start.channels)
        try:
            pairs = zip_longest(setup.signals, recordings)
            sendable = [None if to_sendable_signal(signal).error else recording for signal, recording in pairs]
            self._send_recordings(stream, sendable)
            self._check_unchanged(file)
        except (RecordingError, RefusedError) as error:
            with suppress(BridgeError):  # the first error is the one to report
                stream.end(doubt=_truncate_text(str(error)))
            raise
        return msgspec.convert(stream.end().answer, Answer).result

    def _send_recordings(self, stream: RemoteStream, recordings: Sequence[Recording | None]) -> None:
        tasks, first_channel = [], 0
        for _, group in groupby(recordings, lambda channel: channel and (channel.sample_rate_hz, channel.sample_count)):
            task_channels = list(group)
            if readable := list(filter(None, task_channels)):
                tasks.append(_read_chunks(readable, first_channel, self._config.pace.chunk_samples))
            first_channel += len(task_channels)
        started_s = time.monotonic()
        for chunk in heapq.merge(*tasks, key=lambda chunk: chunk.stop_s):
            self._sleep_unless_stopped(started_s + chunk.stop_s / self._config.pace.speed - time.monotonic())
            stream.push(chunk.samples, first_channel=chunk.first_channel)
            self.sample_count += chunk.samples.size
        self.signal_s += sum(recording.duration_s for recording in recordings if recording)


def _read_chunks(recordings: Sequence[Recording], first_channel: int, chunk_samples: int | None) -> Iterator[_Chunk]:
    """Yield chunks `[channel, time]` of `recordings` of one rate and length, as one DAQmx task would read them."""
    rate_hz, position = recordings[0].sample_rate_hz, 0
    size = min(chunk_samples or math.ceil(_DEFAULT_CHUNK_S * rate_hz), _MAX_CHUNK_SAMPLES // len(recordings))
    for rows in zip(*(_rechunk_samples(recording.read_chunks(), size) for recording in recordings), strict=True):
        position += len(rows[0])
        yield _Chunk(position / rate_hz, first_channel, np.array(rows))


def _rechunk_samples(chunks: Iterator[np.ndarray], size: int) -> Iterator[np.ndarray]:
    pending: list[np.ndarray] = []
    pending_count = 0
    for chunk in chunks:
        pending.append(chunk)
        pending_count += len(chunk)
        if pending_count >= size:
            joined, pending_count = np.concatenate(pending), pending_count % size
            complete_count = len(joined) - pending_count
            yield from joined[:complete_count].reshape(-1, size)
            pending = [joined[complete_count:]]
    if pending_count:
        yield np.concatenate(pending)


class HttpClient:
    """A client of the HTTP routes, with a connection for each request. It repeats a request that gets no reply."""

    def __init__(self, endpoint: str, timeout_s: float = 5.0, retries: int = 2) -> None:
        self._endpoint, self._timeout_s, self._retries = Endpoint.parse(endpoint), timeout_s, retries

    def post_and_disconnect(self, query: str, body: Path, fraction: float) -> None:
        """Send only `fraction` of `body`, and close the connection without reading a reply."""
        size_bytes = body.stat().st_size
        with suppress(OSError), closing(self._create_connection()) as connection, body.open("rb") as file:
            connection.request("POST", f"/parts?{query}", headers={"Content-Length": str(size_bytes)})
            connection.sock.sendfile(file, count=max(int(fraction * size_bytes), 1))

    def _create_connection(self) -> HTTPConnection:
        return HTTPConnection(self._endpoint.host, self._endpoint.port, self._timeout_s, blocksize=2**20)

    def send_request[T: (Answer, ServerInfo)](self, target: str, body: Path | None, reply_type: type[T]) -> T:
        def exchange() -> tuple[int, bytes]:
            with closing(self._create_connection()) as connection:
                if body is None:
                    connection.request("GET", target)
                else:
                    with body.open("rb") as file:
                        connection.request("POST", target, file, {"Content-Length": str(body.stat().st_size)})
                try:
                    response = connection.getresponse()
                    return response.status, response.read()
                except HTTPException as error:
                    raise ConnectionError("the HTTP response was incomplete") from error

        status, text = call_with_retries(exchange, str(self._endpoint), self._timeout_s, self._retries)
        try:
            if status == 200:
                return msgspec.json.decode(text, type=reply_type)
            error_cluster = msgspec.json.decode(text, type=Answer).error
        except msgspec.DecodeError as error:
            raise MessageError(f"{self._endpoint}: is not a mskacnn server (HTTP {status}). Check the port.") from error
        raise RefusedError(error_cluster.code, error_cluster.source)


class UploadingStation(ReplayStation):
    """A station that posts each file in one HTTP request."""

    def __init__(self, config: ReplayConfig, name: str, http_client: HttpClient) -> None:
        super().__init__(config)
        self._name, self._http_client = name, http_client
        self._random = random.Random(f"{config.faults.seed} {name}")

    def _score_points(self, file: RecordingFile) -> Iterable[PointResult]:
        durations_s = [recording.duration_s for recording in file.recordings]
        try:
            self._sleep_unless_stopped(max(durations_s, default=0) / self._config.pace.speed)
            with _open_as_tdms(file) as (body, channels):
                points = self._post_with_faults(self._build_query(file, channels), body).result.points
            self._check_unchanged(file)
        except MskacnnError as error:
            return self._build_error_points(build_part_setup(file).signals, error)
        self.sample_count += sum(recording.sample_count for recording in file.recordings)
        self.signal_s += sum(durations_s)
        return points

    def _build_query(self, file: RecordingFile, channels: tuple[str, ...]) -> str:
        options, extras = file.options, self._config.extras
        return UploadQuery(
            station=self._name,
            serial=_truncate_text(file.serial),
            model=self._config.plan.name,
            lot=extras.lot,
            operator=extras.operator,
            purpose=extras.purpose,
            request_id=secrets.token_hex(8),
            channel=channels,
            unit=(options.unit,) if options.unit else (),
            sample_rate_hz=options.sample_rate_hz or 0.0,
            rpm=options.rpm or 0.0,
            sensitivity_mv_per_g=options.sensitivity_mv_per_g or 0.0,
            encoding=options.encoding,
            start_s=options.start_s,
            stop_s=min(options.stop_s or 0.0, UNTRIMMED_STOP_S),
        ).to_query_string(self._config.encoding)

    def _post_with_faults(self, query: str, body: Path) -> Answer:
        faults, draw_uniform = self._config.faults, self._random.random
        self._sleep_unless_stopped(faults.max_delay_s * draw_uniform())
        if draw_uniform() < faults.drop_probability:
            self._http_client.post_and_disconnect(query, body, draw_uniform())
            raise MessageError("The upload was cut on purpose, and got no answer.")
        if draw_uniform() < faults.disconnect_probability:
            self._http_client.post_and_disconnect(query, body, 1)
        if draw_uniform() < faults.duplicate_probability:
            self._http_client.send_request(f"/parts?{query}", body, Answer)
        sent_s = time.perf_counter()
        answer = self._http_client.send_request(f"/parts?{query}", body, Answer)
        self.latencies_s.append(time.perf_counter() - sent_s)
        return answer


@contextmanager
def _open_as_tdms(file: RecordingFile) -> Iterator[tuple[Path, tuple[str, ...]]]:
    """Yield the TDMS file to post and the channels to request. A converted copy has only the selected ones."""
    if file.path.suffix.lower() == ".tdms":
        yield file.path, tuple(file.options.channels)
        return
    with TemporaryDirectory(prefix="mskacnn-replay-") as directory:
        copy_as_tdms(file, copy := Path(directory, "part.tdms"))
        yield copy, ()


def fetch_server_info(endpoint: str, client_options: dict[str, Any]) -> ServerInfo:
    if Endpoint.parse(endpoint).is_http:
        return HttpClient(endpoint, **client_options).send_request("/models", None, ServerInfo)
    with Client(endpoint, **client_options) as client:
        return msgspec.convert(client.call(Command.STATUS, extras="").answer, ServerInfo)


def open_station(config: ReplayConfig, name: str, client_options: dict[str, Any], stack: ExitStack) -> ReplayStation:
    """Return a station for the transport of `config.endpoint`. `stack` closes its connection."""
    if Endpoint.parse(config.endpoint).is_http:
        return UploadingStation(config, name, HttpClient(config.endpoint, **client_options))
    client = FaultyClient(config.endpoint, config.faults, station=name, encoding=config.encoding, **client_options)
    return StreamingStation(config, stack.enter_context(client))
