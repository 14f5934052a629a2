"""A ZeroMQ ROUTER for REQ and DEALER clients, and a guard that bounds the memory in ZeroMQ's buffers.

Cheap requests are handled on the server's thread. Others go to a worker, and that peer's later requests queue behind
them, so each peer gets its replies in order and blocks no other peer.
"""

import ctypes
import logging
import math
import socket
import struct
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple

import psutil
import zmq
from zmq.utils import z85
from zmq.utils.monitor import recv_monitor_message

from mskacnn.bridge.protocol import limits
from mskacnn.bridge.protocol.access import AccessPolicy, Endpoint, read_key_pair
from mskacnn.bridge.protocol.errors import LimitError, MessageError
from mskacnn.bridge.protocol.messages import HEADER, read_request_id
from mskacnn.bridge.server.handler import Handler, wrap_error
from mskacnn.bridge.server.tcp import SMALL_MESSAGE_BYTES, MemoryBudget

_log = logging.getLogger(__name__)

_ZAP_ENDPOINT = "inproc://zeromq.zap.01"  # where ZeroMQ sends authentication requests (its RFC 27)
# Plain ints, because enum operations cost microseconds per frame.
_SEND_MORE, _SEND_LAST, _SOURCE_DESCRIPTOR = int(zmq.SNDMORE | zmq.DONTWAIT), int(zmq.DONTWAIT), int(zmq.SRCFD)
_MAX_ROUTE_FRAMES, _MAX_ADDRESS_BYTES = 8, 255
_WIRE_OVERHEAD_BYTES = 42  # upper bound for a frame's header and CURVE
_MIN_REQUEST_BYTES = 2048  # accounts for a request's route and Python objects
_RESERVED_BYTES = limits.MAX_MESSAGE_BYTES // 2  # the part of the budget that pipelined requests may not use
_TYPICAL_MESSAGE_BYTES = 8 * 2**20
_POLL_PERIOD_S = 0.025
_TRIM_DELAY_S = 0.5  # for ZeroMQ to free a closed connection's buffers
# On Windows, ZeroMQ aborts the process if it reads or writes a socket that other code has shut down.
_CAN_ABORT_SINGLE_CONNECTION = sys.platform != "win32"
_LINUX_TCP_INFO = struct.Struct("=120xQQ")  # tcp_info, up to tcpi_bytes_acked and tcpi_bytes_received
_WINDOWS_TCP_INFO = struct.Struct("=48xQQ24x")  # TCP_INFO_v0, with BytesOut and BytesIn
_SIO_TCP_INFO = 0xD8000027
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)  # without a reset, a sender with a full TCP window stays blocked


class ByteCounts(NamedTuple):
    sent_bytes: int
    received_bytes: int


class BorrowedSocket(socket.socket):
    """A view of a descriptor that ZeroMQ owns and may close at any time, after which the number may be reused."""

    def __init__(self, descriptor: int) -> None:
        super().__init__(fileno=descriptor)
        self._addresses = _get_addresses(self)
        (_, self.local_port, *_), (self.address, *_) = self._addresses

    def __del__(self) -> None:
        self.detach()

    def read_byte_counts(self) -> ByteCounts | None:
        """Return the kernel's byte counters, or None if it has none. Raises `OSError` once the connection is closed."""
        counts = _query_byte_counts(self)
        if _get_addresses(self) != self._addresses:
            raise ConnectionAbortedError
        return counts

    def abort_connection(self) -> None:
        """Reset the connection through a duplicate descriptor, which cannot be reused after the address check."""
        with suppress(OSError), socket.fromfd(self.fileno(), self.family, self.type) as duplicate:
            if _get_addresses(duplicate) == self._addresses:
                duplicate.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
                duplicate.shutdown(socket.SHUT_RDWR)


def _get_addresses(connection: socket.socket) -> tuple[tuple, tuple]:
    return connection.getsockname(), connection.getpeername()


def _query_byte_counts(connection: socket.socket) -> ByteCounts | None:
    if sys.platform == "linux":
        info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _LINUX_TCP_INFO.size)
        if len(info) == _LINUX_TCP_INFO.size:
            return ByteCounts(*_LINUX_TCP_INFO.unpack(info))
    elif sys.platform == "win32":  # from Windows 10 version 1703 and Windows Server 2016
        handle, code = ctypes.c_void_p(connection.fileno()), ctypes.c_ulong(_SIO_TCP_INFO)
        version, size = ctypes.byref(ctypes.c_ulong(0)), ctypes.byref(ctypes.c_ulong())
        info = ctypes.create_string_buffer(_WINDOWS_TCP_INFO.size)
        if not ctypes.windll.ws2_32.WSAIoctl(handle, code, version, 4, info, len(info), size, None, None):
            return ByteCounts(*_WINDOWS_TCP_INFO.unpack(info))
    return None


class _Peer:
    """The estimated number of bytes that ZeroMQ buffers for one connection, in both directions."""

    def __init__(self, descriptor: int) -> None:
        self.socket = BorrowedSocket(descriptor)
        self.partial_bytes = self.unread_bytes = 0
        self.is_suspect = False  # whether ZeroMQ may be buffering much data for this peer
        self.min_memory_bytes = math.inf  # the process's minimum since the peer became suspect
        self.suspect_since_s = self.last_progress_s = time.monotonic()
        self._counts, self._progress_bytes = ByteCounts(0, 0), 0
        # Backdated, so that an unused socket that ZeroMQ reconnects automatically cannot evict a working station.
        self.last_active_s = self.suspect_since_s - limits.IDLE_TIMEOUT_S

    @property
    def held_bytes(self) -> int:
        return self.partial_bytes + max(self.unread_bytes, 0)

    def get_priority(self, now_s: float) -> tuple[bool, bool, float]:
        """Return a key that sorts the peers to abort first: stalled ones, then large messages, then the newest."""
        is_progressing = now_s - self.last_progress_s < limits.MEMORY_PRESSURE_TIMEOUT_S
        return is_progressing, self.held_bytes <= _TYPICAL_MESSAGE_BYTES, -self.suspect_since_s

    def update_counts(self, now_s: float, idle_s: float) -> None:
        """Update the estimates from the kernel's counters. Without counters, the peer is always suspect."""
        if (counts := self.socket.read_byte_counts()) is None:
            self.partial_bytes, self.unread_bytes, self.is_suspect, self.last_progress_s = 0, 0, True, now_s
            return
        self.partial_bytes = max(self.partial_bytes + counts.received_bytes - self._counts.received_bytes, 0)
        # Negative for one poll if a reply was sent before its transfer record was processed.
        self.unread_bytes = max(self.unread_bytes, 0) - (counts.sent_bytes - self._counts.sent_bytes)
        self._counts = counts
        if sum(counts) - self._progress_bytes >= limits.MIN_PROGRESS_BYTES:
            self.last_progress_s, self._progress_bytes = now_s, sum(counts)
        was_suspect, self.is_suspect = self.is_suspect, self.held_bytes > limits.MIN_PROGRESS_BYTES
        if self.is_suspect and not was_suspect:
            self.suspect_since_s = self.last_progress_s = now_s
            self.min_memory_bytes = math.inf
        elif not self.is_suspect and now_s - self.last_progress_s > idle_s:
            self.partial_bytes, self.last_progress_s = 0, now_s  # so that heartbeat bytes never accumulate


class ZeromqGuard:
    """A thread that disconnects peers whose partial messages and unread replies use too much memory.

    ZeroMQ limits neither the frames of a message nor the total over its peers. Its heartbeats would disconnect a slow
    sender, because only a complete frame answers one. So the buffered size is computed as the kernel's byte count minus
    the bytes passed to `record_transfer`. Create the guard before `router` is bound.
    """

    def __init__(self, router: zmq.Socket, handler: Handler, disconnect_all: Callable[[], None]) -> None:
        self._router, self._handler, self._disconnect_all = router, handler, disconnect_all
        self._events = router.get_monitor_socket(zmq.EVENT_LISTENING | zmq.EVENT_ACCEPTED)
        self._transfers: deque[tuple[int, int, int]] = deque()
        self._peers_by_descriptor: dict[int, _Peer] = {}
        self._port = self.listening_descriptor = 0
        self._trim_at_s = math.inf
        self._process, self._closed = psutil.Process(), threading.Event()
        self._thread = threading.Thread(target=self._monitor_connections, daemon=True)

    def start(self, port: int) -> None:
        self._port = port
        self._thread.start()

    def close(self) -> None:
        self._router.disable_monitor()  # first, because ZeroMQ blocks on a monitor socket that is not read
        self._closed.set()
        self._thread.join()

    def record_transfer(self, descriptor: int, request_bytes: int, reply_bytes: int) -> None:
        """Account for a request after it was received, or for a reply before it is sent."""
        self._transfers.append((descriptor, request_bytes, reply_bytes))

    def _monitor_connections(self) -> None:
        while not self._closed.wait(_POLL_PERIOD_S):
            try:
                self._process_events()
                if self._peers_by_descriptor:
                    self._enforce_limits(time.monotonic())
                if time.monotonic() > self._trim_at_s:
                    self._trim_at_s = math.inf
                    _trim_heap()
            except Exception as error:  # the next poll must still run
                _log.error(f"The check of ZeroMQ's connections failed: {error!r}")

    def _process_events(self) -> None:
        """Register newly accepted connections, and apply the recorded transfers."""
        # Taken before the events, so that the peer of each transfer is registered below.
        transfers = [self._transfers.popleft() for _ in range(len(self._transfers))]
        while self._events.poll(0):
            event = recv_monitor_message(self._events)
            if event["event"] == zmq.EVENT_LISTENING:
                self.listening_descriptor = int(event["value"])
                continue
            with suppress(OSError, ValueError):  # already closed, and the descriptor may have been reused
                if (accepted := _Peer(descriptor := int(event["value"]))).socket.local_port == self._port:
                    self._peers_by_descriptor[descriptor] = accepted
        for descriptor, request_bytes, reply_bytes in transfers:
            if peer := self._peers_by_descriptor.get(descriptor):
                peer.partial_bytes -= request_bytes
                peer.unread_bytes += reply_bytes
                peer.min_memory_bytes, peer.last_active_s = math.inf, time.monotonic()

    def _enforce_limits(self, now_s: float) -> None:
        """Update every peer's counts, and abort the connections that exceed a limit."""
        for descriptor, peer in list(self._peers_by_descriptor.items()):
            try:
                peer.update_counts(now_s, self._handler.idle_s)
            except OSError:
                del self._peers_by_descriptor[descriptor]
        if _CAN_ABORT_SINGLE_CONNECTION:
            self._abort_excess_connections()
        if not (suspects := [peer for peer in self._peers_by_descriptor.values() if peer.is_suspect]):
            return
        held_bytes = sum(peer.held_bytes for peer in suspects)
        memory_bytes = self._process.memory_info().rss - held_bytes
        for peer in sorted(suspects, key=lambda peer: peer.get_priority(now_s)):
            peer.min_memory_bytes = min(peer.min_memory_bytes, memory_bytes)
            if reason := self._get_abort_reason(peer, now_s, held_bytes, memory_bytes):
                held_bytes -= peer.held_bytes
                if not _CAN_ABORT_SINGLE_CONNECTION:
                    _log.warning(f"Hung up on all ZeroMQ clients because of {peer.socket.address}: {reason}.")
                    self._peers_by_descriptor.clear()
                    self._disconnect_all()
                    return
                _log.warning(f"Hung up on {peer.socket.address}: {reason}.")
                del self._peers_by_descriptor[peer.socket.fileno()]
                peer.socket.abort_connection()
                self._trim_at_s = min(self._trim_at_s, now_s + _TRIM_DELAY_S)

    def _abort_excess_connections(self) -> None:
        """Enforce `MAX_CONNECTIONS`, so that the journal does not run out of descriptors. Windows has no such limit."""
        peers = self._peers_by_descriptor
        if (excess_count := len(peers) - limits.MAX_CONNECTIONS) > 0:
            ranked = sorted(peers.items(), key=lambda item: (item[1].is_suspect, item[1].last_active_s))
            for descriptor, _ in ranked[:excess_count]:
                peers.pop(descriptor).socket.abort_connection()

    def _get_abort_reason(self, peer: _Peer, now_s: float, held_bytes: int, memory_bytes: int) -> str:
        if (stalled_s := now_s - peer.last_progress_s) > self._handler.idle_s:
            return f"a message has stalled for {stalled_s:.0f} s"
        if peer.held_bytes > limits.MAX_PEER_BYTES or held_bytes > limits.MAX_BUFFERED_BYTES:
            return "unfinished messages and unread replies take too much memory"
        # Tiny frames use far more memory than their size, and some systems have no byte counters. Growth during
        # scoring is temporary, and is ignored.
        has_grown = memory_bytes - peer.min_memory_bytes > limits.MAX_GROWTH_BYTES
        if has_grown and not any(session.lock.locked() for session in self._handler.sessions.open_sessions):
            return "the server's memory grew too much while no whole message came"
        return ""


def _trim_heap() -> None:
    """Release glibc's freed blocks, which the next peer could otherwise fill without any measurable growth."""
    with suppress(AttributeError):  # not glibc
        ctypes.CDLL(None).malloc_trim(0)


class _QueuedRequest:
    def __init__(self, route: list[bytes], descriptor: int, message: bytes | memoryview) -> None:
        self.route, self.descriptor, self.message = route, descriptor, message
        self.size_bytes = max(len(message), _MIN_REQUEST_BYTES)


class _PeerQueue:
    """One peer's requests that wait behind the one being processed."""

    def __init__(self) -> None:
        self.requests: deque[_QueuedRequest] = deque()
        self.size_bytes = 0


class ZeromqListener:
    """The listener for a tcp:// endpoint. Only the server's thread may use its router."""

    def __init__(self, endpoint: Endpoint, access: AccessPolicy, handler: Handler) -> None:
        self._access, self._handler = access, handler
        self._context = zmq.Context()
        self._context.setsockopt(zmq.LINGER, 0)  # a dead peer must not delay the shutdown
        self.callbacks_by_socket: dict[Any, Callable[[], None]] = {}
        try:
            self._router = self._create_router(endpoint)
            self._guard = ZeromqGuard(self._router, handler, lambda: self._call_on_server_thread(self._disconnect_all))
            self._router.bind(str(endpoint))
        except BaseException:
            self._context.destroy()
            raise
        self.endpoint = Endpoint.parse(self._router.getsockopt_string(zmq.LAST_ENDPOINT))
        self._executor, self._budget = ThreadPoolExecutor(limits.MAX_CONNECTIONS), MemoryBudget()
        self._queues_by_peer: dict[bytes, _PeerQueue] = {}
        self._pending_callbacks: deque[Callable[[], None]] = deque()
        self._listening_duplicate: int | None = None
        self._wakeup_socket, self._wakeup_sender = socket.socketpair()
        self.callbacks_by_socket[self._router] = self._receive_request
        self.callbacks_by_socket[self._wakeup_socket.fileno()] = self._run_pending_callbacks
        self._guard.start(self.endpoint.port)

    def close(self) -> None:
        self._executor.shutdown(cancel_futures=True)
        self._guard.close()
        self._context.destroy()
        self._wakeup_socket.close()
        self._wakeup_sender.close()
        if self._listening_duplicate is not None:
            socket.close(self._listening_duplicate)

    def _create_router(self, endpoint: Endpoint) -> zmq.Socket:
        router = self._context.socket(zmq.ROUTER)
        router.ipv6 = endpoint.is_ipv6
        router.maxmsgsize = limits.MAX_FRAME_BYTES
        router.rcvhwm = 8
        router.router_mandatory = 1  # so that the guard counts no reply that was dropped
        router.router_handover = 1  # a restarted VI may reconnect with its old identity
        router.tcp_keepalive = 1
        if self._access.allowed or self._access.keys:
            self._authenticator = self._context.socket(zmq.REP)
            self._authenticator.bind(_ZAP_ENDPOINT)
            self.callbacks_by_socket[self._authenticator] = self._authenticate_peer
            router.zap_domain = b"mskacnn"
        if self._access.keys:
            router.curve_server = True
            router.curve_secretkey = read_key_pair(self._access.keys / "server.key_secret")[1]
        return router

    def _authenticate_peer(self) -> None:
        """Answer one ZAP request by the allowed addresses and client keys."""
        version, sequence, _domain, address, _identity, _mechanism, *credentials = self._authenticator.recv_multipart()
        reason = ""
        if not self._access.is_address_allowed(address.decode()):
            reason = "it is not among the allowed addresses"
        elif self._access.keys and not (credentials and self._access.is_key_allowed(z85.encode(credentials[0]))):
            reason = "its key is not among the clients' keys"
        if reason:
            _log.warning(f"Refused {address.decode()}: {reason}.")
        self._authenticator.send_multipart([version, sequence, b"400" if reason else b"200", b"", b"", b""])

    def _receive_request(self) -> None:
        route: list[bytes] = []
        size_bytes, is_enveloped = _WIRE_OVERHEAD_BYTES, True
        while (frame := self._router.recv(copy=False)).more:
            size_bytes += len(frame) + _WIRE_OVERHEAD_BYTES
            if len(frame) <= _MAX_ADDRESS_BYTES and len(route) < _MAX_ROUTE_FRAMES:
                route.append(frame.bytes)
            else:  # too large to echo in the reply
                is_enveloped = False
        self._guard.record_transfer(descriptor := frame.get(_SOURCE_DESCRIPTOR), size_bytes + len(frame), 0)
        message = frame.bytes if len(frame) <= SMALL_MESSAGE_BYTES else frame.buffer  # a worker copies it later
        is_queued = route[0] in self._queues_by_peer
        if not is_enveloped or (len(route) > 1 and route[-1]):  # an envelope ends in an empty frame
            route = route[: route.index(b"") + 1] if b"" in route else route[:1]
            reply = self._handler.encode_refusal(MessageError("Send the whole request as one frame."))
        elif not is_queued and isinstance(message, bytes) and self._handler.can_handle_inline(message):
            reply = self._handler.handle_message(message)
        elif reason := self._enqueue_request(_QueuedRequest(route, descriptor, message)):
            reply = self._handler.encode_refusal(LimitError(reason), read_request_id(bytes(message[: HEADER.size])))
        else:
            return
        self._send_reply(route, descriptor, reply)

    def _enqueue_request(self, request: _QueuedRequest) -> str:
        """Submit or queue `request` and return an empty string, or return the reason to refuse it."""
        queue = self._queues_by_peer.get(request.route[0])
        if queue and queue.size_bytes > limits.MAX_MESSAGE_BYTES:
            return "Too many requests wait on this connection. Read replies before you send more."
        if not self._budget.acquire(request.size_bytes, reserved_bytes=_RESERVED_BYTES if queue else 0):
            return "The server is busy with other large requests. Send this one again shortly."
        if queue:
            queue.requests.append(request)
            queue.size_bytes += request.size_bytes
        else:
            self._queues_by_peer[request.route[0]] = _PeerQueue()
            self._executor.submit(self._process_request, request)
        return ""

    def _process_request(self, request: _QueuedRequest) -> None:
        try:
            request.message = bytes(request.message)  # frees ZeroMQ's frame
            reply = self._handler.handle_message(request.message)
        except MemoryError as error:  # the peer's queued requests must still be processed
            reply = self._handler.encode_refusal(wrap_error(error))
        request.message = b""
        self._call_on_server_thread(lambda: self._finish_request(request, reply))

    def _call_on_server_thread(self, callback: Callable[[], None]) -> None:
        self._pending_callbacks.append(callback)
        with suppress(OSError):
            self._wakeup_sender.send(b"!")

    def _run_pending_callbacks(self) -> None:
        self._wakeup_socket.recv(4096)
        while self._pending_callbacks:
            self._pending_callbacks.popleft()()

    def _finish_request(self, request: _QueuedRequest, reply: bytes) -> None:
        self._budget.release(request.size_bytes)
        self._send_reply(request.route, request.descriptor, reply)
        queue = self._queues_by_peer[request.route[0]]
        if queue.requests:
            next_request = queue.requests.popleft()
            queue.size_bytes -= next_request.size_bytes
            self._executor.submit(self._process_request, next_request)
        else:
            del self._queues_by_peer[request.route[0]]

    def _send_reply(self, route: list[bytes], descriptor: int, reply: bytes) -> None:
        try:
            for frame in route:
                self._router.send(frame, _SEND_MORE)
        except zmq.ZMQError:  # the peer has disconnected, or has 1,000 unread replies
            return
        self._guard.record_transfer(descriptor, 0, len(reply))
        self._router.send(reply, _SEND_LAST)

    def _disconnect_all(self) -> None:
        """Rebind the router, after which clients reconnect. A duplicate of the listening socket keeps the port."""
        if self._listening_duplicate is None:
            self._listening_duplicate = socket.dup(self._guard.listening_descriptor)
        self._router.use_fd = socket.dup(self._listening_duplicate)
        self._router.unbind(str(self.endpoint))
        self._router.bind(str(self.endpoint))
