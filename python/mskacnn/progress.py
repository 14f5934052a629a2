"""Progress reports, on standard error so that standard output stays machine-readable."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress

_LOG_INTERVAL_S = 10.0
_log = logging.getLogger(__name__)
_active_bars: list[Progress] = []


def stop_progress_bars() -> None:
    """Stop all bars before the process exits without unwinding, which would leave the terminal's cursor hidden."""
    for bar in _active_bars[::-1]:
        bar.stop()


@contextmanager
def track_progress(task: str, total: float) -> Iterator[Callable[[float], None]]:
    """Yield `advance(amount)`, which counts towards `total`. A terminal gets a bar, and a log a line every 10 s."""
    if sys.stderr is not None and sys.stderr.isatty():
        from rich.console import Console
        from rich.markup import escape
        from rich.progress import Progress

        with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
            task_id = bar.add_task(escape(task), total=total)
            _active_bars.append(bar)
            try:
                yield lambda amount: bar.advance(task_id, amount)
            finally:
                _active_bars.remove(bar)
        return

    completed, last_log_s = 0.0, time.monotonic()

    def advance(amount: float) -> None:
        nonlocal completed, last_log_s
        completed += amount
        if time.monotonic() - last_log_s > _LOG_INTERVAL_S:
            last_log_s = time.monotonic()
            _log.info(f"{task}: {completed / max(total, completed):.0%}")

    yield advance
