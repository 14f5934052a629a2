"""The Python client. Like a VI, it sends one request at a time, and repeats it unchanged after a timeout."""

import secrets
import socket
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import zmq
from msgspec.structs import replace
from numpy.typing import ArrayLike

from mskacnn.bridge.protocol.access import DEFAULT_ENDPOINTS, Endpoint, read_key_pair, read_public_key
from mskacnn.bridge.protocol.errors import LinkError, MessageError, RefusedError
from mskacnn.bridge.protocol.limits import MAX_MESSAGE_BYTES
from mskacnn.bridge.protocol.messages import (
    LENGTH_PREFIX,
    Channel,
    Command,
    Extras,
    MessageCodec,
    ModelInfo,
    Reply,
    Request,
    build_oversize_error,
    build_samples_member,
    encode_ascii_json,
)
from mskacnn.bridge.protocol.translation import encode_trim
from mskacnn.errors import SignalError, UsageError
from mskacnn.journal.records import PRODUCTION, Purpose

_RECONNECT_DELAY_S = 0.1


class PlainLink:
    def __init__(self, endpoint: Endpoint, timeout_s: float) -> None:
        self._endpoint, self._timeout_s = endpoint, timeout_s
        self._socket: socket.socket | None = None

    def send(self, message: bytes) -> None:
        if self._socket is None:
            self._socket = socket.create_connection((self._endpoint.host, self._endpoint.port), self._timeout_s)
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket.sendall(LENGTH_PREFIX.pack(len(message)) + message)

    def receive(self) -> bytes:
        return self._read_exactly(*LENGTH_PREFIX.unpack(self._read_exactly(LENGTH_PREFIX.size)))

    def close(self) -> None:
        if self._socket is not None:
            self._socket.close()
            self._socket = None

    def _read_exactly(self, size: int) -> bytes:
        received = bytearray()
        while len(received) < size:
            if self._socket is None or not (chunk := self._socket.recv(min(size - len(received), 2**16))):
                raise ConnectionError("the server closed the connection")
            received += chunk
        return bytes(received)


class ZeromqLink:
    def __init__(self, endpoint: Endpoint, timeout_s: float, curve_options: dict[int, bytes]) -> None:
        self._endpoint = endpoint
        self._options: dict[int, int | bytes] = {
            zmq.LINGER: 0,  # an abandoned request must not arrive later
            zmq.SNDTIMEO: round(1000 * timeout_s),
            zmq.RCVTIMEO: round(1000 * timeout_s),
            zmq.IPV6: int(endpoint.is_ipv6),
            **curve_options,
        }
        self._socket: zmq.Socket | None = None

    def send(self, message: bytes) -> None:
        try:
            self._get_socket().send(message)
        except zmq.ZMQError as error:
            raise ConnectionError(error.strerror) from error

    def receive(self) -> bytes:
        try:
            return self._get_socket().recv()
        except zmq.Again as error:
            raise TimeoutError("timed out") from error

    def close(self) -> None:
        if self._socket is not None:
            self._socket.close()
            self._socket = None

    def _get_socket(self) -> zmq.Socket:
        if self._socket is None:
            self._socket = zmq.Context.instance().socket(zmq.REQ)
            for option, value in self._options.items():
                self._socket.setsockopt(option, value)
            self._socket.connect(str(self._endpoint))
        return self._socket


def create_link(
    endpoint: Endpoint, timeout_s: float, key: Path | None, server_key: Path | None
) -> PlainLink | ZeromqLink:
    """Return the transport for `endpoint`. It connects on first use, and again after `close`."""
    if endpoint.is_http:
        raise UsageError(f"{endpoint}: a Client streams, so it needs tcp:// or plain://. Any HTTP library can post.")
    if key is None and server_key is None:
        return ZeromqLink(endpoint, timeout_s, {}) if endpoint.is_zeromq else PlainLink(endpoint, timeout_s)
    if key is None or server_key is None or not endpoint.is_zeromq:
        raise UsageError("CURVE needs a tcp:// endpoint, `key` (a .key_secret file) and `server_key` (a .key file).")
    public_key, secret_key = read_key_pair(key)
    curve_options: dict[int, bytes] = {
        zmq.CURVE_SERVERKEY: read_public_key(server_key),
        zmq.CURVE_PUBLICKEY: public_key,
        zmq.CURVE_SECRETKEY: secret_key,
    }
    return ZeromqLink(endpoint, timeout_s, curve_options)


class Client:
    """One station's connection to a server. Not thread-safe.

    `endpoint` is `tcp://HOST:PORT` for ZeroMQ or `plain://HOST:PORT` for plain TCP. `station` names this client in the
    journal. `key` and `server_key` are the files of `mskacnn keys`, and `encoding` is the server's. A request is
    repeated `retries` times, with a timeout of `timeout_s` each, and then raises `LinkError`. An error reply raises
    `RefusedError`, and invalid samples raise `SignalError`.
    """

    def __init__(
        self,
        endpoint: str = DEFAULT_ENDPOINTS[0],
        *,
        station: str = "python",
        timeout_s: float = 5.0,
        retries: int = 2,
        key: Path | None = None,
        server_key: Path | None = None,
        encoding: str = "utf-8",
    ) -> None:
        self._codec = MessageCodec(encoding)
        self.endpoint, self.station = endpoint, station
        self._timeout_s, self._retries = timeout_s, retries
        self._link = create_link(Endpoint.parse(endpoint), timeout_s, key, server_key)
        self._request_id = secrets.randbits(62)  # so that no other client's request is taken for a retry

    @staticmethod
    def channel(
        name: str = "vibration",
        *,
        sample_rate_hz: float,
        unit: str | None = None,
        sensitivity_mv_per_g: float | None = None,
    ) -> Channel:
        """Describe one sensor. `sensitivity_mv_per_g` converts volts. Raise `SignalError` for a non-positive rate."""
        if not sample_rate_hz > 0:
            raise SignalError(f"`sample_rate_hz` must be positive, not {sample_rate_hz}.")
        return Channel(name, 1 / sample_rate_hz, unit or "", sensitivity_mv_per_g or 0.0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._link.close()

    def status(self) -> tuple[ModelInfo, ...]:
        """Return the plans and models that the server has loaded."""
        return self.call(Command.STATUS).models

    def start(self, serial: str, channels: Sequence[Channel], **setup: Any) -> RemoteStream:
        """Open the part `serial`, with one `Channel` for each sensor.

        `setup` is any of `model` (a served name), `lot`, `operator`, `purpose` and `rework`, which the journal stores,
        and of a `Scorer`'s `rpm`, `simulated`, `start_s` and `stop_s`.
        """
        reply = self.call(Command.START, **self._build_start_members(serial, channels, **setup))
        return RemoteStream(self, reply, channels)

    def monitor(self, channels: Sequence[Channel], **setup: Any) -> RemoteStream:
        """Open a stream without parts, whose `push` returns the rolling verdict. `setup` is as for `start`."""
        reply = self.call(Command.MONITOR, **self._build_start_members("", channels, **setup))
        return RemoteStream(self, reply, channels)

    def score(self, serial: str, channels: Sequence[Channel], samples: ArrayLike, **setup: Any) -> Reply:
        """Score a whole part, `samples[channel, time]`, in one request. The other parameters are as for `start`."""
        members = self._build_start_members(serial, channels, **setup) | build_samples_member(to_sample_rows(samples))
        return self.call(Command.SCORE, dt=channels[0].dt if channels else 0.0, **members)

    def call(self, command: Command, **members: Any) -> Reply:
        """Send `command` with the given `members` of a `Request`."""
        return self.send(Request(command=command, **members))

    def send(self, request: Request) -> Reply:
        self._request_id += 1
        request = replace(request, request_id=self._request_id)
        reply = self._send_with_retries(request, self._codec.flatten_request(request))
        if reply.error.status:
            raise RefusedError(reply.error.code, reply.error.source)
        return reply

    def _send_with_retries(self, request: Request, message: bytes) -> Reply:
        if len(message) > MAX_MESSAGE_BYTES:
            raise build_oversize_error(len(message))
        return call_with_retries(
            lambda: self._exchange(request, message), self.endpoint, self._timeout_s, self._retries
        )

    def _exchange(self, request: Request, message: bytes) -> Reply:
        try:
            self._link.send(message)
            reply = self._codec.unflatten_reply(self._link.receive())
            if reply.request_id != request.request_id or request.part_id not in ("", reply.part_id):
                raise MessageError(f"{self.endpoint}: answered another request. {reply.error.source}".strip())
        except BaseException:
            self._link.close()  # or a late reply could be taken for that of the next request
            raise
        return reply

    def _build_start_members(
        self,
        serial: str,
        channels: Sequence[Channel],
        *,
        model: str = "",
        rpm: float | None = None,
        simulated: bool = False,
        start_s: float | None = None,
        stop_s: float | None = None,
        lot: str = "",
        operator: str = "",
        purpose: Purpose = PRODUCTION,
        rework: bool = False,
    ) -> dict[str, Any]:
        return {
            "station": self.station,
            "serial": serial,
            "model": model,
            "channels": tuple(channels),
            "rpm": rpm or 0.0,
            "simulated": simulated,
            "start_s": encode_trim(start_s),
            "stop_s": encode_trim(stop_s),
            "extras": encode_ascii_json(Extras(lot, operator, purpose, rework=rework)),
        }


class RemoteStream:
    """A part or a monitor that is open on the server."""

    def __init__(self, client: Client, reply: Reply, channels: Sequence[Channel]) -> None:
        self.id, self.model = reply.part_id, reply.models[0]
        self._client, self._channels = client, tuple(channels)
        self._positions = [0] * len(channels)  # of each channel's next sample

    def push(self, samples: ArrayLike, *, first_channel: int = 0, doubt: str = "") -> Reply:
        """Send `samples[channel, time]` of one rate, from `first_channel` on. Any `doubt` rules out a pass."""
        rows = to_sample_rows(samples)
        first_sample = self.lose(rows, first_channel=first_channel)  # counted first, so a failure leaves a gap
        return self._client.call(
            Command.SAMPLES,
            part_id=self.id,
            first_channel=first_channel,
            first_sample=first_sample,
            dt=self._channels[first_channel].dt,
            doubt=doubt,
            **build_samples_member(rows),
        )

    def lose(self, samples: ArrayLike, *, first_channel: int = 0) -> int:
        """Count `samples` without sending them, which leaves a gap. Return the position of the first."""
        (row_count, sample_count), channel_count = to_sample_rows(samples).shape, len(self._channels)
        if not 0 <= first_channel <= channel_count - max(row_count, 1):
            raise SignalError(f"Samples need a row for each of up to {channel_count} channels, not {row_count} rows.")
        first_sample = self._positions[first_channel]
        for index in range(first_channel, first_channel + row_count):
            self._positions[index] += sample_count
        return first_sample

    def end(self, *, doubt: str = "") -> Reply:
        """Return the reply with the verdict. Any `doubt`, such as an acquisition overflow, rules out a pass."""
        sample_counts = tuple(self._positions)
        return self._client.call(Command.END, part_id=self.id, sample_counts=sample_counts, doubt=doubt, extras="")


def call_with_retries[T](exchange: Callable[[], T], endpoint: str, timeout_s: float, retries: int) -> T:
    """Call `exchange` until it raises no `OSError`. Raise `LinkError` after `retries` + 1 timeouts."""
    deadline_s = time.monotonic() + timeout_s * (retries + 0.5)
    while True:
        try:
            return exchange()
        except OSError as error:
            if time.monotonic() > deadline_s or not retries:
                raise LinkError(
                    f"{endpoint}: no answer ({error.strerror or error}). Check that `mskacnn serve` runs there, that "
                    "its `Ready on` line has this endpoint, and that it admits this station."
                ) from error
            time.sleep(_RECONNECT_DELAY_S)


def to_sample_rows(samples: ArrayLike) -> np.ndarray:
    """Return `samples` as a real array `[channel, time]`, or raise `SignalError`."""
    try:
        rows = np.atleast_2d(samples)
    except ValueError as error:
        raise SignalError(f"Each channel needs the same number of samples ({error}).") from error
    if rows.ndim != 2 or rows.dtype.kind not in "fiu":
        raise SignalError(f"Samples must be rows of real numbers, not {rows.dtype} of shape {rows.shape}.")
    return rows
