"""The server's memory bounds with stalled, oversending and non-reading clients. Every socket is on loopback."""

import socket
import struct
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import zmq

from bridge_support import HTTP_ENDPOINT, ONE_CHANNEL, flatten_array, send_http_request, spawn_server, wait_until
from mskacnn import Client, Verdict
from mskacnn.bridge.protocol import limits
from mskacnn.bridge.protocol.access import Endpoint, generate_keys, read_key_pair, read_public_key
from mskacnn.bridge.protocol.messages import Command, MessageCodec, Request
from mskacnn.bridge.server import ANY_FREE_PORT, Server
from mskacnn.bridge.server.zeromq import BorrowedSocket
from support import ON_WINDOWS
from toy import RATE_HZ, build_toy_model, make_good_signal

pytestmark = pytest.mark.platform

MB = 2**20
IDLE_S = 2.5
CODEC = MessageCodec()
STATUS = CODEC.flatten_request(Request(request_id=1))
ZEROS = memoryview(bytes(60 * MB))
# A ZeroMQ library cannot stop in the middle of a frame, so some tests implement the DEALER handshake themselves.
GREETING = b"\xff" + bytes(8) + b"\x7f\3\0" + b"NULL".ljust(52, b"\0") + b"\4\x1c\5READY\x0bSocket-Type\0\0\0\6DEALER"


def has_byte_counters():
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.create_connection(listener.getsockname()) as connection,
    ):
        return BorrowedSocket(connection.fileno()).read_byte_counts() is not None


needs_byte_counters = pytest.mark.skipif(not has_byte_counters(), reason="this system has no TCP byte counters")


@contextmanager
def spawn_monitored_server(*arguments):
    with spawn_server(*arguments, "--bind", HTTP_ENDPOINT, "--idle-s", IDLE_S, stderr=subprocess.DEVNULL) as (
        process,
        endpoints,
    ):
        zeromq, plain, http = endpoints
        yield SimpleNamespace(process=psutil.Process(process.pid), zeromq=zeromq, plain=plain, http=http)


@pytest.fixture(scope="module")
def server(toy_directory, tmp_path_factory):
    with spawn_monitored_server(toy_directory, "--journal", tmp_path_factory.mktemp("journal")) as server:
        yield server


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def connect(stack):
    def connect(endpoint):
        connection = stack.enter_context(socket.create_connection(Endpoint.parse(endpoint)[1:], 30))
        if Endpoint.parse(endpoint).is_zeromq:
            connection.sendall(GREETING)
            read_exactly(connection, read_exactly(connection, 66)[-1])
        return connection

    return connect


@pytest.fixture
def dealer(stack):
    context = stack.enter_context(zmq.Context())

    def dealer(endpoint, **options):
        client = stack.enter_context(context.socket(zmq.DEALER))
        for name, value in {"linger": 0, "rcvtimeo": 30_000, **options}.items():
            setattr(client, name, value)
        client.connect(endpoint)
        return client

    return dealer


@contextmanager
def assert_memory_growth_below(max_mb, server):
    sizes, done = [server.process.memory_info().rss], threading.Event()

    def sample_memory():
        while not done.wait(0.005):
            sizes.append(server.process.memory_info().rss)

    threading.Thread(target=sample_memory).start()
    try:
        yield
    finally:
        done.set()
        assert (max(sizes) - sizes[0]) // MB < max_mb


def read_exactly(connection, size):
    data = b""
    while len(data) < size:
        block = connection.recv(size - len(data))
        assert block, "the server closed the connection"
        data += block
    return data


def encode_prefix(endpoint, size):
    return b"\2" + struct.pack(">Q", size) if Endpoint.parse(endpoint).is_zeromq else struct.pack(">I", size)


def read_reply(connection, endpoint):
    layout = (">Q" if read_exactly(connection, 1) == b"\2" else "B") if Endpoint.parse(endpoint).is_zeromq else ">I"
    return CODEC.unflatten_reply(
        read_exactly(connection, *struct.unpack(layout, read_exactly(connection, struct.calcsize(layout))))
    )


def send_blocks(connection, *blocks):
    with suppress(ConnectionError):
        for block in blocks:
            connection.sendall(block)


def wait_for_disconnect(connection):
    with suppress(ConnectionError):
        while connection.recv(MB):
            pass


def is_connected(server, connection_port):
    return any(
        connection.raddr and connection.raddr.port == connection_port for connection in server.process.net_connections()
    )


def encode_score_request(samples, serial, rate_hz=RATE_HZ):
    channels = (Client.channel("de", sample_rate_hz=rate_hz),)
    part = {"station": serial, "serial": serial, "channels": channels, "dt": 1 / rate_hz}
    return CODEC.flatten_request(Request(command=Command.SCORE, samples_sgl=samples[None], **part))


SLOW_REQUEST = encode_score_request(
    make_good_signal(20), "lengthy", rate_hz=500
)  # slow to score, and with a large reply


def score_good_part(endpoint, **keys):
    with Client(endpoint, station=f"station-{time.monotonic_ns()}", timeout_s=10, **keys) as client:
        return client.score("SN1", ONE_CHANNEL, make_good_signal(8)).verdict


@pytest.mark.parametrize(
    "partial_request",
    [
        b"POST /confirmations HTTP/1.1\r\nHost: localhost\r\nContent-Length: 1000001\r\n\r\n" + bytes(1_000_000),
        b"GET / HTTP/1.1\r\n" + b"".join(b"%d: %s\r\n" % (number, b"x" * 8000) for number in range(127)),
    ],
    ids=["confirmation", "headers"],
)
def test_partial_http_requests_use_bounded_memory(server, connect, partial_request):
    """This test runs first, because heap that other tests have freed would hide the growth."""
    with assert_memory_growth_below(90, server):
        for _ in range(200):
            send_blocks(connect(server.http), partial_request)
            assert send_http_request(server.http, "/models")[0] == 200


def test_an_idle_connection_does_not_retain_its_last_message(server, connect):
    with assert_memory_growth_below(200, server):
        for _ in range(6):
            send_blocks(connection := connect(server.plain), encode_prefix(server.plain, len(ZEROS)), ZEROS)
            assert read_reply(connection, server.plain).error.status


@pytest.mark.parametrize("transport", ["plain", pytest.param("zeromq", marks=needs_byte_counters)])
def test_stalled_senders_are_bounded_and_dropped_and_idle_ones_stay(server, connect, transport):
    endpoint, message = getattr(server, transport), encode_score_request(make_good_signal(2), "cut")
    idle, truncated, *stalled = (connect(endpoint) for _ in range(10))
    with assert_memory_growth_below(440, server), ThreadPoolExecutor(8) as senders:
        truncated.sendall(encode_prefix(endpoint, len(message) + 1) + message)
        for connection in stalled:
            senders.submit(send_blocks, connection, encode_prefix(endpoint, len(ZEROS) + 1), ZEROS)
        assert score_good_part(endpoint) == Verdict.PASS
        for connection in (truncated, *stalled):
            wait_for_disconnect(connection)
    assert send_http_request(server.http, "/parts?serial=cut")[0] == 404
    if transport == "plain" or not ON_WINDOWS:
        idle.sendall(encode_prefix(endpoint, len(STATUS)) + STATUS)
        assert read_reply(idle, endpoint).models


def test_several_slow_senders_of_the_largest_message_succeed(server, connect):
    samples = np.zeros((1, (limits.MAX_MESSAGE_BYTES - len(STATUS)) // 4), np.float32)
    message = memoryview(CODEC.flatten_request(Request(samples_sgl=samples)))

    def send_slowly(endpoint):
        (connection := connect(endpoint)).sendall(encode_prefix(endpoint, len(message)))
        for start in range(0, len(message), 4 * MB):
            time.sleep(IDLE_S / 14)
            connection.sendall(message[start : start + 4 * MB])
        return read_reply(connection, endpoint)

    with ThreadPoolExecutor(8) as senders:
        assert all(reply.models for reply in senders.map(send_slowly, [server.plain] * 4 + [server.zeromq] * 3))


@needs_byte_counters
@pytest.mark.parametrize("is_encrypted", [False, True], ids=["open", "curve"])
def test_a_message_of_many_large_frames_is_aborted(server, toy_directory, tmp_path, stack, dealer, is_encrypted):
    curve, keys = {}, {}
    if is_encrypted:
        keys = {"key": generate_keys(tmp_path, ("line-1",))[1], "server_key": tmp_path / "server.key"}
        curve = dict(zip(("curve_publickey", "curve_secretkey"), read_key_pair(keys["key"]), strict=True))
        curve["curve_serverkey"] = read_public_key(keys["server_key"])
        server = stack.enter_context(spawn_monitored_server(toy_directory, "--keys", tmp_path))
    sender = dealer(server.zeromq, **curve)
    with assert_memory_growth_below(400, server):
        sender.send_multipart([ZEROS] * 12, copy=False)
        sender.send(STATUS)
        assert CODEC.unflatten_reply(sender.recv()).models
    assert score_good_part(server.zeromq, **keys) == Verdict.PASS


def test_queued_requests_are_bounded_over_all_peers(server, dealer):
    peers = [dealer(server.zeromq) for _ in range(6)]
    with assert_memory_growth_below(600, server):
        for peer in peers:
            peer.send(SLOW_REQUEST)
            for _ in range(2):
                peer.send(ZEROS, copy=False, track=True).wait(30)
        replies = [CODEC.unflatten_reply(peer.recv()) for peer in peers for _ in range(3)]
    assert sum(not reply.error.status for reply in replies) == len(peers)


def test_a_large_envelope_is_not_echoed(server, dealer):
    non_reader = dealer(server.zeromq, rcvhwm=1)
    with assert_memory_growth_below(150, server):
        for _ in range(80):
            non_reader.send(ZEROS[: 4 * MB], zmq.SNDMORE, copy=False, track=True)
            non_reader.send(b"", zmq.SNDMORE)
            non_reader.send(ZEROS[:MB], copy=False, track=True).wait(30)
    assert "one frame" in CODEC.unflatten_reply(non_reader.recv_multipart()[-1]).error.source


@needs_byte_counters
def test_clients_that_read_no_replies_are_dropped(server, connect):
    get = b"GET /openapi.json HTTP/1.1\r\nHost: localhost\r\n\r\n"
    blocks_by_endpoint = {
        server.plain: [encode_prefix(server.plain, len(SLOW_REQUEST)), SLOW_REQUEST] * 100,
        server.zeromq: [encode_prefix(server.zeromq, len(SLOW_REQUEST)), SLOW_REQUEST] * 100,
        server.http: [get] * 2000,
    }
    with assert_memory_growth_below(300, server), ThreadPoolExecutor(3) as senders:
        ports = []
        for endpoint, blocks in blocks_by_endpoint.items():
            ports.append((connection := connect(endpoint)).getsockname()[1])
            senders.submit(send_blocks, connection, *blocks)
        wait_until(lambda: all(is_connected(server, port) for port in ports))
        wait_until(lambda: not any(is_connected(server, port) for port in ports))


def test_pipelined_http_requests_are_bounded(server, connect):
    head, slow_body = (
        b"%s HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n",
        flatten_array(make_good_signal(10)),
    )
    upload = head % (b"POST /parts?station=L1&serial=ahead&sample_rate_hz=500", len(slow_body)) + slow_body
    with assert_memory_growth_below(150, server), ThreadPoolExecutor(12) as senders:
        for _ in range(12):
            senders.submit(send_blocks, connect(server.http), upload, *[head % (b"GET /models", MB), ZEROS[:MB]] * 30)
    wait_until(lambda: send_http_request(server.http, "/parts?serial=ahead")[0] == 200)


def test_a_message_of_millions_of_tiny_frames_is_aborted(server, connect):
    with assert_memory_growth_below(700, server):
        send_blocks(connection := connect(server.zeromq), *[b"\1\0" * MB] * 16)
        wait_for_disconnect(connection)
    assert score_good_part(server.zeromq) == Verdict.PASS


@needs_byte_counters
def test_an_open_part_survives_when_zeromq_disconnects_all_peers(monkeypatch, connect):
    monkeypatch.setattr("mskacnn.bridge.server.zeromq._CAN_ABORT_SINGLE_CONNECTION", False)
    monkeypatch.setattr(limits, "MAX_PEER_BYTES", MB)
    with Server([build_toy_model()], ANY_FREE_PORT[:1]) as server, Client(server.endpoints[0], timeout_s=1) as client:
        part = client.start("SN1", ONE_CHANNEL)
        for seed in range(2):
            send_blocks(
                sender := connect(server.endpoints[0]), encode_prefix(server.endpoints[0], 3 * MB), ZEROS[: 2 * MB]
            )
            wait_for_disconnect(sender)
            part.push(make_good_signal(1, seed))
        assert part.end().verdict == Verdict.PASS


def test_a_borrowed_socket_does_not_touch_a_reused_descriptor(stack):
    listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
    with socket.create_connection(listener.getsockname()) as first:
        borrowed = BorrowedSocket(first.fileno())
    second = stack.enter_context(socket.create_connection(listener.getsockname()))
    if second.fileno() != borrowed.fileno():
        pytest.skip("the descriptor was not reused")
    borrowed.abort_connection()
    with pytest.raises(ConnectionError):
        borrowed.read_byte_counts()
    del borrowed
    assert second.send(b"!") == 1


@pytest.mark.skipif(ON_WINDOWS, reason="Windows has no limit on descriptors, and cannot close one ZeroMQ connection")
def test_idle_zeromq_connections_are_evicted_before_an_active_station(monkeypatch, connect):
    monkeypatch.setattr(limits, "MAX_CONNECTIONS", 3)
    with Server([build_toy_model()], ANY_FREE_PORT) as server:
        station = connect(server.endpoints[0])

        def has_reply():
            station.sendall(bytes([0, len(STATUS)]) + STATUS)
            return bool(station.recv(4096))

        assert has_reply()
        idle_connections = [connect(server.endpoints[0]) for _ in range(5)]
        for connection in idle_connections[:3]:
            with suppress(ConnectionResetError):
                assert connection.recv(1) == b""
        assert has_reply()
