"""The options for reading recordings, which all commands share."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from mskacnn.errors import UsageError

WESTERN_CODE_PAGE = "cp1252"


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """Options for reading a recording. An invalid value raises `UsageError`.

    `sample_rate_hz`, `unit` and `rpm` apply only to files that state none. `sensitivity_mv_per_g`, `start_s` and
    `stop_s` default to the model's values.
    """

    channels: Sequence[str] = ()  # names, `group/name` or patterns; by default, all that may be vibration
    sample_rate_hz: float | None = None
    unit: str | None = None
    rpm: float | None = None
    encoding: str = WESTERN_CODE_PAGE  # of text that is neither UTF-8 nor UTF-16
    sensitivity_mv_per_g: float | None = None
    start_s: float | None = None  # measured from the recording's first sample, like `stop_s`
    stop_s: float | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "channels", (self.channels,) if isinstance(self.channels, str) else (*self.channels,))
        for name in ("sample_rate_hz", "rpm", "sensitivity_mv_per_g"):
            if (number := getattr(self, name)) is not None and not 0 < number < math.inf:
                raise UsageError(f"{name} must be a positive number, not {number}.")
        check_trim(self.start_s or 0.0, math.inf if self.stop_s is None else self.stop_s)
        check_encoding(self.encoding)


def check_encoding(name: str) -> None:
    """Raise `UsageError` unless `name` is an ASCII-compatible codec."""
    with suppress(LookupError, ValueError):
        if "part".encode(name) == b"part":
            return
    raise UsageError(f"{name!r} is not a code page. Western Windows uses cp1252, Japanese cp932 and Chinese gbk.")


def check_trim(start_s: float, stop_s: float) -> None:
    """Raise `UsageError` unless `start_s` is at least 0 and before `stop_s`."""
    if not 0 <= start_s < min(stop_s, 1e12):
        raise UsageError(f"Scoring cannot start at {start_s:g} s and stop at {stop_s:g} s. Set --start-s and --stop-s.")
