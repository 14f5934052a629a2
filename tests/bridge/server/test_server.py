"""The transports, access and the server's process. Every socket here is on loopback."""

import os
import shutil
import socket
import struct
import sys
import threading
from contextlib import ExitStack
from itertools import count

import pytest
import zmq
from hypothesis import example, given
from hypothesis import strategies as st
from msgspec.structs import replace

from bridge_support import ONE_CHANNEL, expect_error, spawn_server, wait_until
from mskacnn import Client, Scorer, Verdict, load_model
from mskacnn.bridge.client import create_link
from mskacnn.bridge.protocol import limits
from mskacnn.bridge.protocol.access import DEFAULT_ENDPOINTS, AccessPolicy, Endpoint, generate_keys, parse_network
from mskacnn.bridge.protocol.messages import Command, MessageCodec, Request
from mskacnn.bridge.server import ANY_FREE_PORT, Server
from support import GRACEFUL_STOP_METHODS, NEW_CONSOLE_OPTIONS, run_cli, stop_process
from toy import RATE_HZ, build_toy_model, make_good_signal, write_toy_model

pytestmark = pytest.mark.platform

CODEC = MessageCodec()
STATUS = CODEC.flatten_request(Request(request_id=1))
CAPTURE = make_good_signal(2, seed=77)
CONTROL_SEEDS = count(1000)
SCORE = CODEC.flatten_request(
    Request(
        command=Command.SCORE,
        station="L1",
        serial="SN1",
        channels=ONE_CHANNEL,
        dt=1 / RATE_HZ,
        samples_sgl=CAPTURE[None],
    )
)
mutants = st.builds(
    lambda offset, inserted, removed_count: SCORE[:offset] + inserted + SCORE[offset + removed_count :],
    st.integers(0, len(SCORE) - CAPTURE.nbytes) | st.integers(0, len(SCORE)),  # mostly the members before the samples
    st.binary(max_size=8),
    st.integers(0, 8),
)


def connect(endpoint, **options):
    return socket.create_connection(Endpoint.parse(endpoint)[1:], 30, **options)


def frame_message(message):
    return struct.pack(">i", len(message)) + message


@pytest.fixture
def dealer():
    with zmq.Context() as context, context.socket(zmq.DEALER) as dealer:
        dealer.linger, dealer.rcvtimeo = 0, 30_000
        yield dealer


def is_good_part(message):
    """Return whether `message` is complete, carries no doubt, and passes an independent scorer."""
    request = CODEC.unflatten_request(message)
    (channel,), (samples,) = request.channels, request.samples
    scorer = Scorer(
        build_toy_model(),
        sample_rate_hz=1 / channel.dt,
        unit=channel.unit,
        rpm=request.rpm or None,
        start_s=max(request.start_s, 0),
        stop_s=request.stop_s if request.stop_s > 0 else None,
    )
    scorer.push(samples)
    is_complete = not request.doubt and set(request.sample_counts) <= {0, len(samples)}
    return is_complete and request.dt == pytest.approx(channel.dt) and scorer.finish()[1].verdict == Verdict.PASS


def encode_edited_request(**members):
    return CODEC.flatten_request(replace(CODEC.unflatten_request(SCORE), **members))


@given(messages=st.lists(st.binary(max_size=200) | mutants, min_size=5, max_size=10))
@example(
    messages=[
        encode_edited_request(sample_counts=(24_001,)),
        encode_edited_request(doubt="x"),
        encode_edited_request(dt=1 / 6000),
        encode_edited_request(rpm=900.0),
    ]
)
def test_arbitrary_messages_get_a_reply_and_pass_only_if_they_encode_a_good_part(endpoint, messages):
    link, replies = create_link(Endpoint.parse(endpoint), 30, None, None), []
    # Earlier examples have left rejections in the record of SCORE's serial, so the control is a new part.
    seed = next(CONTROL_SEEDS)
    control = encode_edited_request(serial=f"control-{seed}", samples_sgl=make_good_signal(2, seed)[None])
    for message in [control, *messages, STATUS]:
        link.send(message)
        replies.append(reply := CODEC.unflatten_reply(link.receive()))
        assert reply.verdict != Verdict.PASS or is_good_part(message)
        assert reply.error.code != 5100, reply.error.source
    link.close()
    assert (replies[0].verdict, bool(reply.models)) == (Verdict.PASS, True)


@given(noise=st.binary(max_size=300))
def test_arbitrary_bytes_on_the_socket_never_stop_the_server(endpoint, client, noise):
    with connect(endpoint) as connection:
        connection.sendall(noise)
    assert client.status()


def test_an_oversized_or_little_endian_length_gets_a_descriptive_error(shared_server):
    with connect(shared_server.endpoints[1]) as connection, connection.makefile("rb") as reader:
        connection.sendall(struct.pack("<i", len(STATUS)) + STATUS)
        error = CODEC.unflatten_reply(reader.read()[4:]).error
    assert (error.code, "big-endian" in error.source) == (5103, True)


def test_a_dealer_may_pipeline_requests_and_gets_its_replies_in_order(shared_server, dealer):
    dealer.connect(shared_server.endpoints[0])
    dealer.send(CODEC.flatten_request(Request(command=Command.START, station="L2", channels=ONE_CHANNEL)))
    part_id, samples = CODEC.unflatten_reply(dealer.recv()).part_id, make_good_signal(20)
    for number, (first, stop) in enumerate([(0, 10), (10, 200_000), (200_000, 200_010), (200_010, 240_000)]):
        chunk = {"first_sample": first, "dt": 1 / RATE_HZ, "samples_dbl": samples[None, first:stop]}
        dealer.send(CODEC.flatten_request(Request(1, number, Command.SAMPLES, part_id, **chunk)))
    dealer.send(CODEC.flatten_request(Request(1, 4, Command.END, part_id, sample_counts=(240_000,))))
    replies = [CODEC.unflatten_reply(dealer.recv()) for _ in range(5)]
    assert ([reply.request_id for reply in replies], replies[-1].verdict) == ([0, 1, 2, 3, 4], Verdict.PASS)

    dealer.send_multipart([b"", STATUS[:20], STATUS[20:]])
    delimiter, reply = dealer.recv_multipart()
    assert (delimiter, CODEC.unflatten_reply(reply).error.source) == (b"", "Send the whole request as one frame.")
    dealer.send(STATUS + bytes(2**26))
    assert CODEC.unflatten_reply(dealer.recv()).error.code == 5103


def test_idle_slow_and_non_reading_clients_block_no_other_client(shared_server, client, dealer):
    zeromq, plain = shared_server.endpoints
    with connect(plain), connect(zeromq), connect(plain) as slow, connect(plain) as non_reader:
        slow.sendall(frame_message(STATUS)[:50])
        non_reader.sendall(frame_message(STATUS) * 500)
        dealer.rcvhwm = 1
        dealer.connect(zeromq)
        for _ in range(2000):
            dealer.send(STATUS)
        assert client.score("SN1", ONE_CHANNEL, make_good_signal(2)).verdict == Verdict.PASS
        slow.sendall(frame_message(STATUS)[50:])
        assert slow.recv(4)


def test_a_large_capture_blocks_no_other_client(endpoint, client, monkeypatch):
    push, entered, released = Scorer.push, threading.Event(), threading.Event()

    def block_if_large(scorer, samples):
        if len(samples) > 100_000:
            entered.set()
            released.wait(30)
        return push(scorer, samples)

    monkeypatch.setattr(Scorer, "push", block_if_large)
    with Client(endpoint, timeout_s=30) as other:
        large = threading.Thread(target=other.score, args=("large", ONE_CHANNEL, make_good_signal(10)))
        large.start()
        assert entered.wait(30)
        assert client.score("small", ONE_CHANNEL, make_good_signal(2)).verdict == Verdict.PASS
        assert large.is_alive()
        released.set()
        large.join()


def test_a_new_connection_evicts_the_longest_idle_one(monkeypatch):
    monkeypatch.setattr(limits, "MAX_CONNECTIONS", 2)
    with Server([build_toy_model()], ANY_FREE_PORT[1:]) as server, ExitStack() as stack:
        oldest, _ = (stack.enter_context(connect(server.endpoints[0])) for _ in range(2))
        assert stack.enter_context(Client(server.endpoints[0])).status()
        assert oldest.recv(1) == b""


def test_a_model_is_reloaded_by_name_while_an_open_part_keeps_its_version(toy_directory, tmp_path, caplog):
    directory = shutil.copytree(toy_directory, tmp_path / "live")
    newer = write_toy_model(tmp_path / "newer", simulated=True)
    with (
        Server([toy_directory, f"b={directory}"], ANY_FREE_PORT) as server,
        Client(server.endpoints[0]) as client,
    ):
        with expect_error(5104, "toy, b"):
            client.start("SN1", ONE_CHANNEL)
        part = client.start("SN1", ONE_CHANNEL, model="b")
        shutil.copy(newer / "model.json", directory)
        wait_until(lambda: "Model b stays" in caplog.text)
        assert client.score("SN2", ONE_CHANNEL, make_good_signal(2), model="b").verdict == Verdict.PASS
        shutil.copytree(newer, directory, dirs_exist_ok=True)
        wait_until(lambda: client.status()[1].sha256 == load_model(newer).sha256)
        assert client.score("SN3", ONE_CHANNEL, make_good_signal(2, 3), model="b").verdict == Verdict.RETEST
        part.push(make_good_signal(2, 4))
        reply = part.end()
        assert (reply.verdict, reply.models[0].sha256) == (Verdict.PASS, load_model(toy_directory).sha256)


def test_only_loopback_needs_no_protection(tmp_path):
    """The check alone, which opens no socket."""
    for endpoint in (*DEFAULT_ENDPOINTS, "tcp://localhost:1", "plain://[::1]:1"):
        AccessPolicy().check_endpoint(Endpoint.parse(endpoint))
    for endpoint in ("tcp://*:1", "plain://0.0.0.0:1", "tcp://[::]:1", "plain://192.0.2.1:1"):
        with expect_error(5001, "--allow"):
            AccessPolicy().check_endpoint(Endpoint.parse(endpoint))
        AccessPolicy(allowed=(parse_network("192.0.2.0/24"),)).check_endpoint(Endpoint.parse(endpoint))
    AccessPolicy(keys=tmp_path).check_endpoint(Endpoint.parse("tcp://*:1"))
    with expect_error(5001, "--allow"):
        AccessPolicy(keys=tmp_path).check_endpoint(Endpoint.parse("plain://*:1"))
    with expect_error(5001, "everybody"):
        parse_network("0.0.0.0/0")


@pytest.mark.skipif(sys.platform == "darwin", reason="macOS has only one loopback address")
def test_the_allow_list_applies_to_both_transports(dealer, caplog):
    access = AccessPolicy(allowed=(parse_network("127.0.0.2"),))
    with Server([build_toy_model()], ANY_FREE_PORT, access=access) as server:
        zeromq, plain = server.endpoints
        for endpoint in server.endpoints:
            caplog.clear()
            with Client(endpoint, timeout_s=0.3, retries=0) as unlisted_client, expect_error(5108):
                unlisted_client.status()
            wait_until(lambda: "Refused 127.0.0.1" in caplog.text)
        with connect(plain, source_address=("127.0.0.2", 0)) as station:
            station.sendall(frame_message(STATUS))
            assert station.recv(4)
        dealer.connect(zeromq.replace("//", "//127.0.0.2:0;"))
        dealer.send(STATUS)
        assert CODEC.unflatten_reply(dealer.recv()).models


def test_curve_admits_known_keys_only(tmp_path):
    keys, unknown_keys = tmp_path / "keys", tmp_path / "strangers"
    run_cli("keys", keys, "line-1")
    generate_keys(unknown_keys, ("line-1",))
    secret = (keys / "server.key_secret").read_text()
    assert os.name == "nt" or (keys / "server.key_secret").stat().st_mode & 0o077 == 0

    def create_client(key, **options):
        return Client(server.endpoints[0], key=key, server_key=key and keys / "server.key", **options)

    with Server([build_toy_model()], ANY_FREE_PORT[:1], access=AccessPolicy(keys=keys)) as server:
        assert generate_keys(keys, ("line-1", "line-2")) == [keys / "clients" / "line-2.key_secret"]
        for name in ("line-1", "line-2"):
            with create_client(keys / "clients" / f"{name}.key_secret") as client:
                assert client.score("SN1", ONE_CHANNEL, make_good_signal(2)).verdict == Verdict.PASS
        for key in (None, unknown_keys / "clients" / "line-1.key_secret"):
            with create_client(key, timeout_s=0.3, retries=0) as client, expect_error(5108):
                client.status()
    assert (keys / "server.key_secret").read_text() == secret
    with expect_error(5001, "cannot name"):
        generate_keys(keys, ("../outside",))


def test_a_port_in_use_gets_a_descriptive_error(endpoint):
    with expect_error(5108, "--bind"):
        Server([build_toy_model()], [endpoint])


@pytest.mark.parametrize("stop_method", GRACEFUL_STOP_METHODS)
def test_serve_prints_each_part_and_stops_with_dead_peers(toy_directory, dealer, stop_method):
    with (
        spawn_server(toy_directory, **NEW_CONSOLE_OPTIONS) as (process, (zeromq, plain)),
        Client(zeromq) as client,
        connect(plain) as stalled,
    ):
        stalled.sendall(frame_message(STATUS)[:9])
        dealer.connect(zeromq)
        dealer.send(STATUS)
        client.score("SN\x1b[2J", ONE_CHANNEL, make_good_signal(2))
        client.start("open", ONE_CHANNEL).push(make_good_signal(2))
        stop_process(process, stop_method)
        assert process.wait(30) == 0
        passed, interrupted, last = process.stdout.read().splitlines()
    assert passed.split()[1:4] == ["pass", "python", r"SN\x1b[2J"]
    assert interrupted.split()[1:4] == ["error", "python", "open"]
    assert last.endswith("Stopped.")
