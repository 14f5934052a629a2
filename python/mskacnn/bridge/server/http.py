"""The HTTP listener, which runs aiohttp on its own thread with access checks and per-connection memory limits."""

import asyncio
import logging
import re
import socket
import string
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from ipaddress import ip_address
from typing import Any, Self, cast
from urllib.parse import quote_from_bytes

from aiohttp import StreamReader, web

from mskacnn.bridge.protocol import limits
from mskacnn.bridge.protocol.access import AccessPolicy, Endpoint
from mskacnn.bridge.protocol.errors import ForbiddenError, MessageError
from mskacnn.bridge.server.dashboard import Dashboard
from mskacnn.bridge.server.handler import Handler, wrap_error
from mskacnn.bridge.server.routes import Routes, build_refusal_response

_log = logging.getLogger(__name__)
_aiohttp_log = logging.getLogger(f"{__name__}.aiohttp")
_aiohttp_log.disabled = True  # it would print a traceback for each peer that sends invalid HTTP

_UPLOAD_QUERY = re.compile(rb"POST /parts\?(.{0,8192}?) HTTP/1\.[01]\r\n", re.DOTALL)
_SHUTDOWN_TIMEOUT_S = 2.0
_MAX_JSON_BYTES = 2**17  # for bodies that are read into memory; uploads go to a file
_RESPONSE_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


def _escape_upload_url(first_bytes: bytes) -> bytes:
    """Percent-encode an upload's query. aiohttp rejects whitespace or non-ASCII before a route sees the serial."""
    if not (line := _UPLOAD_QUERY.match(first_bytes)):
        return first_bytes
    query = quote_from_bytes(line[1], safe=string.punctuation).encode()
    return first_bytes if query == line[1] else first_bytes[: line.start(1)] + query + first_bytes[line.end(1) :]


class HttpConnection(web.RequestHandler):
    """The adapter around aiohttp's undocumented connection API, which bounds buffered requests and blocked replies."""

    def __init__(self, server: web.Server, idle_s: float) -> None:
        super().__init__(
            server,
            loop=asyncio.get_running_loop(),
            access_log=_aiohttp_log,
            logger=_aiohttp_log,
            keepalive_timeout=idle_s,
            auto_decompress=False,
            max_headers=limits.MAX_HTTP_HEADERS,
            read_bufsize=2**20,
        )
        self._body: StreamReader | None = None  # of the latest request that reached a route
        self._pipelined_bytes, self._is_busy = 0, False
        self._write_timer: asyncio.TimerHandle | None = None

    @classmethod
    def from_runner(cls, runner: web.AppRunner, idle_s: float) -> Self:
        """Create a connection, after aborting the oldest idle ones that would exceed `MAX_CONNECTIONS`."""
        assert runner.server is not None
        connections = [cast(Self, connection) for connection in runner.server.connections if connection.transport]
        excess_count = max(len(connections) + 1 - limits.MAX_CONNECTIONS, 0)
        for connection in [connection for connection in connections if not connection._is_busy][:excess_count]:
            connection.abort()
        return cls(runner.server, idle_s)

    @classmethod
    @contextmanager
    def track_request(cls, request: web.BaseRequest) -> Iterator[None]:
        """Mark the connection of `request` as busy while a route handles it."""
        connection = cast(Self, request.protocol)
        connection._body, connection._pipelined_bytes, connection._is_busy = request.content, 0, True
        try:
            yield
        finally:
            connection._is_busy = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._raw_transport = cast(asyncio.Transport, transport)  # aiohttp drops its reference with data unsent
        self._raw_transport.set_write_buffer_limits(0)  # so that any blocked reply triggers `pause_writing`

    def connection_lost(self, error: BaseException | None) -> None:
        super().connection_lost(error)
        self._body = None
        if self._write_timer:
            self._write_timer.cancel()

    def data_received(self, data: bytes) -> None:
        """Limit pipelined bytes. aiohttp bounds the current body, but would buffer dozens of later requests."""
        if self._pipelined_bytes > limits.MAX_HTTP_BUFFER_BYTES and data:
            self.abort()
            return
        is_pipelined = self._body is None or self._body.is_eof()
        super().data_received(_escape_upload_url(data) if is_pipelined and not self._pipelined_bytes else data)
        self._pipelined_bytes += len(data) if is_pipelined else 0

    def pause_writing(self) -> None:
        super().pause_writing()
        self._write_timer = asyncio.get_running_loop().call_later(self.keepalive_timeout, self.abort)

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._write_timer:
            self._write_timer.cancel()

    def abort(self) -> None:
        """Close without flushing, which would block indefinitely on a peer that does not read."""
        self._raw_transport.abort()
        self.force_close()


class HttpListener:
    def __init__(self, endpoint: Endpoint, access: AccessPolicy, handler: Handler) -> None:
        self._socket = endpoint.create_listening_socket()
        self.endpoint = endpoint._replace(port=self._socket.getsockname()[1])
        self.callbacks_by_socket: dict[Any, Callable[[], None]] = {}
        self._access, self._routes, self._dashboard = access, Routes(handler), Dashboard(handler)
        application = web.Application(middlewares=[self._guard_request], client_max_size=_MAX_JSON_BYTES)
        application.add_routes([*self._routes.table, *self._dashboard.table])
        self._runner = web.AppRunner(application, shutdown_timeout=_SHUTDOWN_TIMEOUT_S)
        # Windows' default loop closes its listening socket when a peer disconnects during the accept.
        self._loop = asyncio.SelectorEventLoop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._run_coroutine(self._runner.setup())
        create_connection = partial(HttpConnection.from_runner, self._runner, handler.idle_s)
        self._server = self._run_coroutine(self._loop.create_server(create_connection, sock=self._socket))

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._server.close)
        self._run_coroutine(self._runner.cleanup())
        self._routes.close()
        self._dashboard.close()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _run_coroutine(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    @web.middleware
    async def _guard_request(
        self, request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
    ) -> web.StreamResponse:
        try:
            with HttpConnection.track_request(request):
                if reason := self._get_rejection_reason(request):
                    _log.warning(f"Refused {request.remote}: {reason}")
                    raise ForbiddenError(f"This request is refused: {reason}")
                response = await handler(request)
        except web.HTTPException as error:
            cause = f"{request.method} {request.path} is not a route of this server. /openapi.json lists them."
            response = build_refusal_response(MessageError(cause), error.status)
        except Exception as error:
            response = build_refusal_response(wrap_error(error))
        response.headers.update(_RESPONSE_HEADERS)
        return response

    def _get_rejection_reason(self, request: web.Request) -> str:
        """Return the reason to refuse `request`, if any. An allowed PC's browser may run another site's page."""
        if not (request.remote and self._access.is_address_allowed(request.remote)):
            return "it is not among the allowed addresses."
        headers = request.headers
        if "Host" in headers and not _is_server_host(headers["Host"], request.get_extra_info("sockname")[0]):
            return "the Host is not this server. Use the server's IP address in the URL."
        expected_origin = f"http://{headers.get('Host')}".lower()
        is_link = request.method == "GET" and headers.get("Sec-Fetch-Dest") == "document"
        is_cross_site = headers.get("Sec-Fetch-Site") in ("cross-site", "same-site") and not is_link
        if is_cross_site or headers.get("Origin", expected_origin).lower() != expected_origin:
            return "it comes from a page of another site."
        return ""


def _is_server_host(host: str, local_address: str) -> bool:
    """Return whether the Host header names this server. Any other name could be DNS rebinding."""
    name = host.partition("]")[0][1:] if host.startswith("[") else host.partition(":")[0]
    address = ip_address(local_address.partition("%")[0])
    with suppress(ValueError):
        return ip_address(name) == address
    return name.lower() == ("localhost" if address.is_loopback else socket.gethostname().lower())
