"""Process-wide setup for every command: the standard streams, and a prompt, clean exit on Ctrl-C.

Raising KeyboardInterrupt is not enough: Python raises it only once a library call has returned, unwinding waits for
threads, and some libraries swallow it or convert it to another error. So a watchdog thread enforces the exit.
"""

import atexit
import errno
import io
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any

from mskacnn.cli import INTERRUPTED_STATUS
from mskacnn.errors import OutputError

_CLOSED_PIPE_ERRNOS = (errno.EPIPE, errno.EINVAL) if sys.platform == "win32" else (errno.EPIPE,)
_UNWIND_TIMEOUT_S = 0.5

_was_interrupted = _is_stop_requested = False
_is_running = True
_resume_hint = ""
_exit_lock = threading.RLock()


class _RedirectedOutput(io.FileIO):
    """A file that raises on its first failed write, then discards data, which Python would write again on exit."""

    _has_failed = False

    def write(self, data: Any) -> int:
        if self._has_failed:
            return len(data)
        try:
            return super().write(data)
        except OSError as error:
            self._has_failed = True
            if error.errno in _CLOSED_PIPE_ERRNOS:  # a reader such as `more` has exited
                sys.exit(1)
            raise OutputError(
                f"Standard output cannot be written ({error.strerror}), so it is incomplete. "
                "Free some space, or redirect it elsewhere."
            ) from error


def configure_standard_streams() -> None:
    """Make printing safe without a console, to a closed pipe or full disk, and in any code page."""
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:  # pythonw has neither
            setattr(sys, name, open(os.devnull, "w", encoding="utf-8"))  # noqa: PTH123, SIM115
    if not isinstance(stdout := sys.stdout, io.TextIOWrapper):
        return
    if stdout is sys.__stdout__ and not stdout.isatty():
        buffer = io.BufferedWriter(_RedirectedOutput(stdout.fileno(), "w", closefd=False))
        sys.stdout = stdout = io.TextIOWrapper(buffer, stdout.encoding, line_buffering=stdout.write_through)
    stdout.reconfigure(errors="backslashreplace")  # a console's code page may lack a character


def was_interrupted() -> bool:
    return _was_interrupted


@contextmanager
def handle_interrupts() -> Iterator[None]:
    """Exit with `INTERRUPTED_STATUS` on Ctrl-C, unless the command has installed its own signal handler."""
    global _is_running
    read_fd, write_fd = os.pipe()
    if sys.platform != "win32":
        os.set_blocking(write_fd, False)
    signal.set_wakeup_fd(write_fd, warn_on_full_buffer=False)
    atexit.register(_exit_if_interrupted)  # runs last, and skips the slow unloading of TensorFlow
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:  # a shell's background job ignores it
        signal.signal(signal.SIGINT, _raise_interrupt)
    try:
        threading.Thread(target=_run_watchdog, args=[read_fd], daemon=True).start()
        yield
    except BaseException:
        if not _was_interrupted:
            raise
        sys.exit(INTERRUPTED_STATUS)
    finally:
        _is_running = False


def set_resume_hint(hint: str) -> None:
    """Append `hint` to the message for an interruption, and make SIGTERM interrupt the command too."""
    global _resume_hint
    _resume_hint = f" {hint}"
    signal.signal(signal.SIGTERM, _raise_interrupt)


def is_stop_requested() -> bool:
    """Return whether Ctrl-C was pressed. After the first call, only a second Ctrl-C interrupts the command."""
    for number in (signal.SIGINT, signal.SIGTERM):
        if signal.getsignal(number) is _raise_interrupt:
            signal.signal(number, _request_stop)
    return _is_stop_requested


def _request_stop(number: int, frame: FrameType | None) -> None:
    global _is_stop_requested
    if _was_interrupted:  # the third signal: even the cleanup is stuck, for example on an unread pipe
        _force_exit()
    if _is_stop_requested:
        _raise_interrupt(number, frame)
    _is_stop_requested = True


def _raise_interrupt(number: int, frame: FrameType | None) -> None:
    global _was_interrupted
    if _was_interrupted:  # another KeyboardInterrupt would only disturb the cleanup
        return
    _was_interrupted = True
    sys.excepthook = sys.unraisablehook = threading.excepthook = _ignore_exception
    if _is_running:
        raise KeyboardInterrupt


def _ignore_exception(*arguments: object) -> None:
    """Replace the exception hooks after an interruption, since any further exception is a consequence of it."""


def _run_watchdog(read_fd: int) -> None:
    """Wait for an interrupting signal on the wakeup pipe, and force the exit if unwinding takes too long."""
    while signal.getsignal(os.read(read_fd, 1)[0]) is not _raise_interrupt:
        pass
    time.sleep(_UNWIND_TIMEOUT_S)
    _force_exit()


def _exit_if_interrupted() -> None:
    if _was_interrupted:
        _force_exit()


def _force_exit() -> None:
    """Remove partial outputs, restore the terminal, and end the process without unwinding."""
    with _exit_lock:
        try:
            # An import could block on the other thread, and a module that is not loaded needs no cleanup.
            for module, function in (("mskacnn.files", "abandon_outputs"), ("mskacnn.progress", "stop_progress_bars")):
                getattr(sys.modules.get(module), function, lambda: None)()
            with suppress(OSError):
                os.write(sys.stderr.fileno(), f"Interrupted.{_resume_hint}{os.linesep}".encode())
        finally:
            os._exit(INTERRUPTED_STATUS)
