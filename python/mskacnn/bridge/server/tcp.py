"""Plain TCP for LabVIEW's built-in VIs: length-prefixed messages, with one thread for each connection.

A large message is read only once it fits the memory budget. Until then, TCP flow control blocks its sender.
"""

import ctypes
import io
import logging
import math
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from mskacnn.bridge.protocol import limits
from mskacnn.bridge.protocol.access import AccessPolicy, Endpoint
from mskacnn.bridge.protocol.messages import LENGTH_PREFIX, build_oversize_error
from mskacnn.bridge.server.handler import Handler

_log = logging.getLogger(__name__)

SMALL_MESSAGE_BYTES = 2**18  # messages up to this size are exempt from the memory budget
_DRAIN_TIMEOUT_S = 2.0
_POLL_PERIOD_S = 0.25


class MemoryBudget:
    """The memory that the requests of one endpoint share. Thread-safe."""

    def __init__(self) -> None:
        self._free_bytes = limits.MAX_BUFFERED_BYTES
        self._released = threading.Condition()

    def acquire(self, size_bytes: int, *, reserved_bytes: int = 0, timeout_s: float = 0.0) -> bool:
        """Acquire `size_bytes`, and return whether that succeeded within `timeout_s`.

        At least `max(size_bytes, reserved_bytes)` must remain free, so that large messages never starve smaller ones.
        """
        needed_bytes = size_bytes + max(size_bytes, reserved_bytes)
        with self._released:
            if is_acquired := self._released.wait_for(lambda: self._free_bytes >= needed_bytes, timeout_s):
                self._free_bytes -= size_bytes
            return is_acquired

    def release(self, size_bytes: int) -> None:
        with self._released:
            self._free_bytes += size_bytes
            self._released.notify_all()


class _Connection(io.RawIOBase):
    """A socket that tracks how long its current message has been stalled."""

    def __init__(self, peer: socket.socket, address: str) -> None:
        self.socket, self.address = peer, address
        self.last_active_s = time.monotonic()
        self.waiting_since_s = math.inf  # infinite while no message is being received or sent
        self.held_bytes, self.is_waiting_for_memory = 0, False
        self._recent_bytes = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._recent_bytes += (count := self.socket.recv_into(buffer))
        if self._recent_bytes >= limits.MIN_PROGRESS_BYTES and self.waiting_since_s != math.inf:
            self.restart_stall_timer()
        return count

    def restart_stall_timer(self) -> None:
        self.last_active_s = self.waiting_since_s = time.monotonic()
        self._recent_bytes = 0

    def send(self, message: bytes) -> None:
        framed = LENGTH_PREFIX.pack(len(message)) + message
        for start in range(0, len(framed), limits.MIN_PROGRESS_BYTES):
            self.restart_stall_timer()
            self.socket.sendall(framed[start : start + limits.MIN_PROGRESS_BYTES])
        self.waiting_since_s = math.inf


class PlainListener:
    """The listener for a plain:// endpoint. At `MAX_CONNECTIONS`, a new connection evicts the longest idle one."""

    def __init__(self, endpoint: Endpoint, access: AccessPolicy, handler: Handler) -> None:
        self._socket = endpoint.create_listening_socket()
        self._socket.setblocking(False)
        self.endpoint = endpoint._replace(port=self._socket.getsockname()[1])
        self.callbacks_by_socket: dict[Any, Callable[[], None]] = {self._socket.fileno(): self._accept_connection}
        self._access, self._handler = access, handler
        self._connections: set[_Connection] = set()
        self._budget, self._lock, self._closed = MemoryBudget(), threading.Lock(), threading.Event()
        threading.Thread(target=self._abort_stalled_connections, daemon=True).start()

    def close(self) -> None:
        self._closed.set()
        self._socket.close()
        for connection in self._connections.copy():
            self._abort_connection(connection)

    def _accept_connection(self) -> None:
        try:
            peer, (address, *_) = self._socket.accept()
        except OSError:  # the peer has already disconnected
            return
        if not self._access.is_address_allowed(address):
            _log.warning(f"Refused {address}: it is not among the allowed addresses.")
            peer.close()
            return
        if len(connections := self._connections.copy()) >= limits.MAX_CONNECTIONS:
            self._abort_connection(min(connections, key=lambda connection: connection.last_active_s))
        self._connections.add(connection := _Connection(peer, address))
        threading.Thread(target=self._serve_connection, args=(connection,), daemon=True).start()

    def _abort_stalled_connections(self) -> None:
        """Poll for stalled messages until closed. Socket timeouts would add system calls to every request."""
        while not self._closed.wait(_POLL_PERIOD_S):
            connections = self._connections.copy()
            is_memory_low = any(connection.is_waiting_for_memory for connection in connections)
            for connection in connections:
                stalled_s = time.monotonic() - connection.waiting_since_s
                is_blocking = is_memory_low and connection.held_bytes and stalled_s > limits.MEMORY_PRESSURE_TIMEOUT_S
                if is_blocking or stalled_s > self._handler.idle_s:
                    _log.warning(f"Hung up on {connection.address}: a message has stalled for {stalled_s:.0f} s.")
                    self._abort_connection(connection)

    def _abort_connection(self, connection: _Connection) -> None:
        """Shut the socket down. That wakes the connection's thread, which closes it."""
        with self._lock:
            if connection not in self._connections:  # its thread may be closing it
                return
            self._connections.remove(connection)
            with suppress(OSError):
                connection.socket.shutdown(socket.SHUT_RDWR)
            if sys.platform == "win32":  # there, `shutdown` fails later reads but does not wake a blocked one
                ctypes.windll.kernel32.CancelIoEx(ctypes.c_void_p(connection.socket.fileno()), None)

    def _serve_connection(self, connection: _Connection) -> None:
        with connection.socket, suppress(OSError):
            try:
                connection.socket.setblocking(True)
                connection.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._handle_messages(connection)
            finally:
                self._abort_connection(connection)
                self._release_memory(connection)

    def _handle_messages(self, connection: _Connection) -> None:
        reader = io.BufferedReader(connection, 2**16)
        while len(prefix := reader.read(LENGTH_PREFIX.size)) == LENGTH_PREFIX.size:
            (length,) = LENGTH_PREFIX.unpack(prefix)
            if length > limits.MAX_MESSAGE_BYTES:
                connection.send(self._handler.encode_refusal(build_oversize_error(length)))
                _drain_socket(connection.socket)
                return
            if length > SMALL_MESSAGE_BYTES:
                self._acquire_memory(connection, length)
            connection.restart_stall_timer()
            if len(message := reader.read(length)) < length:
                return
            connection.waiting_since_s = math.inf
            connection.send(self._handler.handle_message(message))
            del message  # otherwise an idle connection would retain it
            self._release_memory(connection)

    def _acquire_memory(self, connection: _Connection, size_bytes: int) -> None:
        """Block until the budget grants `size_bytes`. Raises `ConnectionAbortedError` if `connection` is aborted."""
        while not self._budget.acquire(size_bytes, timeout_s=_POLL_PERIOD_S):
            connection.is_waiting_for_memory = True
            if connection not in self._connections:
                raise ConnectionAbortedError
        connection.held_bytes, connection.is_waiting_for_memory = size_bytes, False

    def _release_memory(self, connection: _Connection) -> None:
        if connection.held_bytes:
            self._budget.release(connection.held_bytes)
            connection.held_bytes = 0


def _drain_socket(connection: socket.socket) -> None:
    """Discard incoming bytes. Closing with unread bytes resets the connection, which could drop the last reply."""
    connection.shutdown(socket.SHUT_WR)
    connection.settimeout(_DRAIN_TIMEOUT_S)
    deadline_s = time.monotonic() + _DRAIN_TIMEOUT_S
    while time.monotonic() < deadline_s and connection.recv(2**20):
        pass
