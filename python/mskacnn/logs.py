"""Formatters and handlers for the logger `mskacnn`. The command line prints its messages as plain lines."""

import logging
import queue
import threading
import time
from collections.abc import Callable

SERVER_LOGGER = "mskacnn.bridge.server"
_MAX_QUEUED_RECORDS = 10_000
_CLOSE_TIMEOUT_S = 1.0


def escape_unprintable(text: str) -> str:
    """Escape control characters, which could drive a terminal or end a table cell."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


class EscapingFormatter(logging.Formatter):
    """A formatter that escapes messages, since they may contain user input such as a file name or a serial."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        return escape_unprintable(super().formatMessage(record))


class TimestampFormatter(EscapingFormatter):
    def __init__(self) -> None:
        super().__init__("%(asctime)s  %(message)s", "%Y-%m-%dT%H:%M:%SZ")
        self.converter = time.gmtime


class BackgroundHandler(logging.Handler):
    """A handler that calls `write` in a thread, since a slow disk, a full pipe or selected console text blocks it."""

    def __init__(self, write: Callable[[logging.LogRecord], None]) -> None:
        super().__init__()
        self._write, self._dropped_count = write, 0
        self._records: queue.SimpleQueue[logging.LogRecord | None] = queue.SimpleQueue()
        self._writer = threading.Thread(target=self._write_records, daemon=True)
        self._writer.start()

    def emit(self, record: logging.LogRecord) -> None:
        if self._records.qsize() >= _MAX_QUEUED_RECORDS:
            self._dropped_count += 1
            return
        if self._dropped_count:
            notice = f"{self._dropped_count:,} lines are missing here, because writing was held up."
            self._records.put(logging.makeLogRecord({"msg": notice}))
            self._dropped_count = 0
        self._records.put(record)

    def close(self) -> None:
        self._records.put(None)
        self._writer.join(_CLOSE_TIMEOUT_S)
        super().close()

    def _write_records(self) -> None:
        while record := self._records.get():
            self._write(record)


def configure_stderr_logging() -> None:
    handler, logger = logging.StreamHandler(), logging.getLogger("mskacnn")
    handler.setFormatter(EscapingFormatter())
    logger.handlers, logger.propagate = [handler], False  # TensorFlow adds a handler of its own to the root
    logger.setLevel(logging.INFO)
    logging.getLogger(SERVER_LOGGER).setLevel(logging.WARNING)  # only `serve` wants a line for each part
