"""The server's life cycle: one listener for each endpoint, a shared handler, and periodic maintenance."""

import ctypes
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from importlib import import_module
from pathlib import Path
from typing import Any, Protocol

import zmq

from mskacnn.bridge.protocol.access import DEFAULT_ENDPOINTS, AccessPolicy, Endpoint
from mskacnn.bridge.protocol.errors import LinkError
from mskacnn.bridge.protocol.limits import IDLE_TIMEOUT_S
from mskacnn.bridge.server.handler import Handler
from mskacnn.bridge.server.model_registry import ModelRegistry
from mskacnn.bridge.server.tcp import PlainListener
from mskacnn.bridge.server.zeromq import ZeromqListener
from mskacnn.journal.database import Journal
from mskacnn.journal.retention import RetentionManager
from mskacnn.logs import SERVER_LOGGER, BackgroundHandler, TimestampFormatter
from mskacnn.memory import exempt_live_objects
from mskacnn.scoring import PlanSource

_log = logging.getLogger(SERVER_LOGGER)

ANY_FREE_PORT = ("tcp://127.0.0.1:0", "plain://127.0.0.1:0")
_POLL_TIMEOUT_MS = 100  # Windows delivers Ctrl-C only between polls
_MAINTENANCE_PERIOD_S, _RETENTION_PERIOD_S, _ARCHIVE_REPAIR_PERIOD_S = 0.5, 10.0, 600.0
_FORMATTER = TimestampFormatter()


class _Listener(Protocol):
    endpoint: Endpoint
    callbacks_by_socket: dict[Any, Callable[[], None]]  # called on the server's thread when the socket is readable

    def close(self) -> None: ...


class Server:
    """A scoring server, which listens once constructed. Serve with `run`, or on a thread with a `with` block.

        with Server(["cwru-drive-end"], ANY_FREE_PORT) as server, Client(server.endpoints[0]) as client: ...

    `models` are the plans or models to serve, as `load_plan` takes them, and `engine` runs them. `endpoints` are
    tcp://, plain:// or http:// addresses; the attribute holds them with the bound ports. `access` restricts the
    clients. `journal` is the journal's directory, or None to forget the attempts when the server stops. `keep_samples`
    stores samples there, `keep_passed` those of passed parts too, and `keep_days` limits for how long. `idle_s` is the
    timeout for idle parts and stalled messages, and `encoding` is that of the stations' strings. Raises `LinkError` if
    an endpoint cannot be bound, `UsageError` if it is unprotected and not on loopback, and the errors of `load_plan`.
    """

    def __init__(
        self,
        models: Sequence[PlanSource],
        endpoints: Sequence[str] = DEFAULT_ENDPOINTS,
        *,
        access: AccessPolicy | None = None,
        journal: Path | str | None = None,
        keep_samples: bool = True,
        keep_passed: bool = True,
        keep_days: int | None = None,
        idle_s: float = IDLE_TIMEOUT_S,
        encoding: str = "utf-8",
        engine: str = "numba",
    ) -> None:
        access, journal = access or AccessPolicy(), None if journal is None else Path(journal)
        parsed_endpoints = [Endpoint.parse(text) for text in endpoints]
        for endpoint in parsed_endpoints:
            access.check_endpoint(endpoint)
        self._stopping = False  # not an Event, whose lock a signal handler must not take
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self.run, daemon=True)
        self._callbacks_by_socket: dict[Any, Callable[[], None]] = {}
        self.endpoints: list[str] = []
        with ExitStack() as resources:
            if journal is not None and keep_samples:
                import_module("mskacnn.journal.sample_file")  # so that the first part does not wait for npTDMS
            database = Journal(journal, keep_samples=keep_samples, keep_passed=keep_passed)
            resources.callback(database.close)
            self.registry = ModelRegistry(models, engine, on_load=database.archive_plan)
            self._handler = Handler(self.registry, journal=database, idle_s=idle_s, encoding=encoding)
            resources.callback(self._handler.close)
            tasks = (self._handler.expire_sessions, self.registry.refresh, database.verify_files)
            self._periodic_tasks = [(_MAINTENANCE_PERIOD_S, task) for task in tasks]
            if journal is not None:
                self._periodic_tasks += [
                    (_RETENTION_PERIOD_S, RetentionManager(database, journal, keep_days).check_disk),
                    (_ARCHIVE_REPAIR_PERIOD_S, self._repair_archived_models),
                ]
            for endpoint in parsed_endpoints:
                listener = self._open_listener(endpoint, access)
                resources.callback(listener.close)
                self._callbacks_by_socket.update(listener.callbacks_by_socket)
                self.endpoints.append(str(listener.endpoint))
            self._resources = resources.pop_all()

    def run(self) -> None:
        """Serve until `stop` is called. Parts that are still open then end in `error`."""
        poller = zmq.Poller()
        for socket in self._callbacks_by_socket:
            poller.register(socket, int(zmq.POLLIN))
        threads = [threading.Thread(target=self._repeat_task, args=task, daemon=True) for task in self._periodic_tasks]
        with self._resources:
            for thread in threads:
                thread.start()
            try:
                while not self._stopping:
                    if not self._callbacks_by_socket:  # HTTP alone, which has its own thread
                        time.sleep(_POLL_TIMEOUT_MS / 1000)
                    for socket, _ in poller.poll(_POLL_TIMEOUT_MS):
                        try:
                            self._callbacks_by_socket[socket]()
                        except Exception as error:  # a MemoryError for one peer must not stop the others
                            _log.error(f"A request was dropped: {error!r}")
            finally:
                self._stopped.set()
                for thread in threads:
                    thread.join(_MAINTENANCE_PERIOD_S)

    def stop(self) -> None:
        """Make `run` return. Safe to call from any thread or from a signal handler."""
        self._stopping = True

    def __enter__(self) -> Server:
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()
        self._thread.join()

    def _open_listener(self, endpoint: Endpoint, access: AccessPolicy) -> _Listener:
        """Bind `endpoint` with the listener for its scheme. Raises `LinkError` if the bind fails."""
        try:
            if endpoint.is_http:
                from mskacnn.bridge.server.http import HttpListener  # aiohttp is slow to import

                return HttpListener(endpoint, access, self._handler)
            return (ZeromqListener if endpoint.is_zeromq else PlainListener)(endpoint, access, self._handler)
        except (OSError, zmq.ZMQError) as error:
            raise LinkError(
                f"{endpoint}: cannot be opened ({(error.strerror or '').split(' (')[0]}). "
                "Stop the program that uses it, or choose another with --bind."
            ) from error

    def _repair_archived_models(self) -> None:
        """Restore the journal's copy of each served plan if it is missing or damaged."""
        for plan in self.registry.plans:
            self._handler.journal.archive_plan(plan)

    def _repeat_task(self, period_s: float, task: Callable[[], None]) -> None:
        """Call `task` every `period_s`. Each task has its own thread, so a slow disk cannot delay session expiry."""
        last_error_message = ""
        while not self._stopped.is_set():
            try:
                task()
                last_error_message = ""
            except Exception as error:
                if str(error) != last_error_message:
                    _log.error(last_error_message := str(error))
            self._stopped.wait(period_s)


def serve_until_stopped(models: Sequence[str], endpoints: Sequence[str], **options: Any) -> None:
    """Run `Server(models, endpoints, **options)` until a termination signal, and log to standard output."""
    with closing(BackgroundHandler(_print_record)) as console:
        _log.addHandler(console)
        _log.propagate = False
        _log.setLevel(logging.INFO)
        server = Server(models, endpoints, **options)
        for name in ("SIGINT", "SIGTERM", "SIGBREAK"):
            if hasattr(signal, name):
                signal.signal(getattr(signal, name), lambda *_: server.stop())
        _shorten_switch_interval()
        exempt_live_objects()  # so that no long collection runs while a station waits
        if journal := options.get("journal"):
            note = "" if options.get("keep_samples", True) else ", without samples. To keep those, give --journal DIR"
            _log.info(f"The journal is in {Path(journal).absolute()}{note}.")
        for plan in server.registry.metadata:
            points = f"part number {plan.part_number} with the points {', '.join(plan.points)}; " if plan.points else ""
            _log.info(f"Model {plan.name} ({plan.sha256[:12]}): {points}{', '.join(plan.classes)}")
        _log.info(f"Ready on {' and '.join(server.endpoints)}")
        server.run()
        _log.info("Stopped.")


def _shorten_switch_interval() -> None:
    """Lower the GIL switch interval. With the default 5 ms, one busy thread would delay every station's reply."""
    if sys.platform == "win32":
        ctypes.windll.winmm.timeBeginPeriod(1)  # otherwise a wait lasts until the next 15.6 ms timer tick
        sys.setswitchinterval(0.001)  # a smaller value rounds to zero, and waiting threads would spin
    else:
        sys.setswitchinterval(0.0005)


def _print_record(record: logging.LogRecord) -> None:
    # Unbuffered, because a thread that is stuck in sys.stdout would hold its lock when Python exits.
    with suppress(OSError), open(sys.stdout.fileno(), "wb", buffering=0, closefd=False) as output:
        output.write(f"{_FORMATTER.format(record)}{os.linesep}".encode(errors="backslashreplace"))
