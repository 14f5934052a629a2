"""Functions for LabVIEW's Python Node. See python-node.md.

This file needs only the standard library of Python 3.9 or later. It starts mskacnn in a child process, and forwards
each call over a pipe. No function raises: each returns a tuple of one fixed shape, whose first member is a LabVIEW
error cluster.
"""

from __future__ import annotations

import array
import functools
import json
import os
import struct
import subprocess
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, cast

# The Python that has mskacnn. `mskacnn kit` sets it. A relative path starts at this file's directory.
PYTHON_PATH = "../python/python.exe"
CALL_TIMEOUT_S = 10.0  # of each call, plus 1 s for each million samples
LOAD_TIMEOUT_S = 180.0  # of a call that loads a model, which may compile the engine

_PIPE_VERSION = 1
_FRAME_HEADER = struct.Struct("<IQ")  # the byte counts of a message's JSON and of its samples
_USAGE_ERROR_CODE, _LINK_ERROR_CODE = 5001, 5108
_ERROR_VERDICT = 4
_EXIT_TIMEOUT_S = 2.0
_PART_INPUTS = ("unit", "rpm", "sensitivity_mv_per_g", "simulated", "serial", "lot", "operator", "purpose", "rework")


class _NodeError(Exception):
    def __init__(self, code: int, message: str) -> None:
        super().__init__(message)
        self.code = code


class _Child:
    """The mskacnn process. It exits when its standard input closes, so also when this process ends."""

    def __init__(self) -> None:
        self.loaded_models: set[str] = set()
        self._python = Path(__file__).absolute().parent / PYTHON_PATH
        self._stderr = tempfile.TemporaryFile()  # noqa: SIM115
        try:
            self._process = subprocess.Popen(
                # -E ignores the PYTHONHOME and PYTHONPATH of LabVIEW's Python, and -P the current directory.
                [str(self._python), "-E", "-P", "-m", "mskacnn.bridge.node"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._stderr,
                env={"OPENBLAS_NUM_THREADS": "1", **os.environ},
                creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
                start_new_session=True,
            )
        except OSError as error:
            self._stderr.close()
            raise _NodeError(
                _LINK_ERROR_CODE,
                f"{self._python}: cannot be started ({error.strerror}). Use the mskacnn_node.py that `mskacnn kit` "
                f"writes, or correct PYTHON_PATH in {__file__}.",
            ) from error
        self._stdin, self._stdout = cast(IO[bytes], self._process.stdin), cast(IO[bytes], self._process.stdout)

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    def exchange(self, request: bytes, rows: list[bytes], timeout_s: float) -> dict[str, Any]:
        """Send one request and return its reply. After a failure or `timeout_s`, stop the process and raise."""
        replies: list[dict[str, Any]] = []
        # Pipes have no timeout on Windows, so a thread does the blocking calls.
        thread = threading.Thread(target=self._transfer, args=(request, rows, replies), daemon=True)
        try:
            thread.start()
            thread.join(timeout_s)
        finally:
            # Also on an interrupt, or the late reply would be taken for that of the next call.
            if not (is_answered := bool(replies)):
                cause = self._describe_failure(timeout_s if thread.is_alive() else None)
                self._process.kill()
        if is_answered:
            return replies[0]
        thread.join(_EXIT_TIMEOUT_S)
        if not thread.is_alive():  # closing a pipe would wait for the thread that uses it
            self.close()
        raise _NodeError(
            _LINK_ERROR_CODE, f"mskacnn in {self._python} {cause}. The next call restarts it. Test the part again."
        )

    def close(self) -> None:
        """Stop the process, and release its pipes."""
        self._process.kill()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_TIMEOUT_S)
        for file in (self._stdin, self._stdout, self._stderr):
            with suppress(OSError):
                file.close()

    def _transfer(self, request: bytes, rows: list[bytes], replies: list[dict[str, Any]]) -> None:
        with suppress(OSError, ValueError):
            self._stdin.writelines([_FRAME_HEADER.pack(len(request), sum(map(len, rows))), request, *rows])
            self._stdin.flush()
            replies.append(json.loads(self._stdout.readline()))

    def _describe_failure(self, elapsed_timeout_s: float | None) -> str:
        if elapsed_timeout_s is not None:
            return f"did not answer within {elapsed_timeout_s:.0f} s"
        try:
            status = self._process.wait(_EXIT_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            return "sent a reply that cannot be read"
        self._stderr.seek(0)
        last_lines = self._stderr.read().decode("ascii", "backslashreplace").strip().splitlines()[-1:]
        return f"exited with status {status}" + "".join(f" (last output: {line})" for line in last_lines)


_lock = threading.Lock()
_child: _Child | None = None


def _encode_row(row: Any) -> tuple[str, bytes]:
    """Return the type code ("f" or "d") and the bytes of one channel, which is a list or a 1-D NumPy array."""
    if not isinstance(row, (list, tuple)):
        view = memoryview(row)
        if view.ndim == 1 and view.format in ("f", "d"):
            return view.format, view.tobytes()
        row = row.tolist()
    return "d", struct.pack(f"{len(row)}d", *row)


def _encode_samples(samples: Any) -> tuple[str, list[bytes]]:
    """Return one type code for all of the 1-D or 2-D `samples`, and the bytes of each row."""
    rows = [_encode_row(row) for row in (samples if len(samples) and hasattr(samples[0], "__len__") else [samples])]
    type_code = min(code for code, _ in rows)  # "d" if the rows differ
    contents = [
        data if code == type_code else array.array("d", array.array(code, data)).tobytes() for code, data in rows
    ]
    if len(set(map(len, contents))) > 1:
        raise ValueError("the rows of `samples` differ in length")
    return type_code, contents


def _call(function: str, arguments: dict[str, Any], samples: Any = ()) -> tuple[Any, ...]:
    """Run `function` in the child process, which is started if necessary, and return its cluster."""
    global _child
    type_code, rows = _encode_samples(samples)
    header = {"version": _PIPE_VERSION, "function": function, "type_code": type_code, "row_count": len(rows)}
    request = json.dumps({**header, "arguments": arguments}, default=lambda value: value.tolist()).encode()
    with _lock:
        if _child is not None and not _child.is_running:
            _child.close()
            _child = None
        child, _child = _child or _Child(), None
        model = arguments.get("model")
        needs_loading = function == "open_model" or not child.loaded_models or model not in (None, *child.loaded_models)
        sample_count = sum(map(len, rows)) // struct.calcsize(type_code)
        timeout_s = (LOAD_TIMEOUT_S if needs_loading else CALL_TIMEOUT_S) + sample_count / 1e6
        reply = child.exchange(request, rows, timeout_s)
        _child, child.loaded_models = child, set(reply["loaded_models"])
    if "cluster" not in reply:
        raise _NodeError(reply["code"], reply["message"])
    error, *members = reply["cluster"]
    return (tuple(error), *members)


def _return_on_error(make_members: Callable[[_NodeError], tuple[Any, ...]]) -> Callable[..., Callable[..., Any]]:
    """Return a decorator that turns any exception into the error cluster, followed by `make_members(error)`."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def wrapper(*arguments: Any, **keywords: Any) -> Any:
            try:
                return function(*arguments, **keywords)
            except _NodeError as error:
                cause = error
            except Exception as error:
                message = f"{function.__name__} failed ({error!r}). Check the order and the types of its inputs."
                cause = _NodeError(_USAGE_ERROR_CODE, message)
            return ((True, cause.code, str(cause)), *make_members(cause))

        return wrapper

    return decorate


def _make_json_failure(error: _NodeError) -> tuple[int, str]:
    cluster = {"status": True, "code": error.code, "source": str(error)}
    names = [
        "fault",
        "part_id",
        "serial",
        "station",
        "lot",
        "operator",
        "started_utc",
        "ended_utc",
        "model",
        "model_sha256",
        "part_number",
    ]
    names += ["grade", "software_version"]
    answer: dict[str, Any] = {"verdict": "error", "reason": str(error), "error": cluster, "purpose": "production"}
    answer.update(decided_by="not_scored", cause="rig", limit_ratio=2.0, attempt=0)
    return _ERROR_VERDICT, json.dumps({**answer, **dict.fromkeys(names, ""), "skipped_channels": [], "points": []})


_returns_result = _return_on_error(lambda error: (_ERROR_VERDICT, "", 0.0, "Not scored."))
_returns_json = _return_on_error(_make_json_failure)


def _name_part_inputs(model: str, dt: float, inputs: tuple[Any, ...], keywords: dict[str, Any]) -> dict[str, Any]:
    if len(inputs) > len(_PART_INPUTS):
        raise TypeError(f"{len(inputs)} inputs follow `dt`, and at most {len(_PART_INPUTS)} may")
    return dict(zip(_PART_INPUTS, inputs), model=model, dt=dt, **keywords)


@_return_on_error(lambda error: (0.0, 0, "", [], ""))
def open_model(model: str) -> tuple[Any, ...]:
    """Load or reload a plan or a model. Return error, sample_rate_hz, window_samples, unit, classes, sha256."""
    return _call("open_model", {"model": model})


@_return_on_error(lambda error: ([],))
def points(model: str) -> tuple[Any, ...]:
    """Return error, and a plan's points in the order that their rows must have."""
    return _call("points", {"model": model})


@_returns_result
def score(model: str, samples: Any, dt: float, *inputs: Any, **keywords: Any) -> tuple[Any, ...]:
    """Score a whole capture. Return error, verdict, label, confidence, reason.

    `samples` is 1-D, or 2-D with a row for each channel. The optional `inputs` are those of `_PART_INPUTS`.
    """
    return _call("score", _name_part_inputs(model, dt, inputs, keywords), samples)


@_returns_json
def score_json(model: str, samples: Any, dt: float, *inputs: Any, **keywords: Any) -> tuple[Any, ...]:
    """As `score`. Return error, verdict, and the answer as JSON."""
    return _call("score_json", _name_part_inputs(model, dt, inputs, keywords), samples)


@_return_on_error(lambda error: ("",))
def start_part(model: str, channels: int, dt: float, *inputs: Any, **keywords: Any) -> tuple[Any, ...]:
    """Start a part with `channels` rows, and the optional `inputs` of `score`. Return error, part_id."""
    return _call("start_part", dict(_name_part_inputs(model, dt, inputs, keywords), channels=channels))


@_return_on_error(lambda error: (_ERROR_VERDICT, []))
def push(part_id: str, first_sample: int, samples: Any, dt: float, first_channel: int = 0) -> tuple[Any, ...]:
    """Score the next chunk. Return error, verdict (5, pending), and the verdicts of the windows that it completed."""
    arguments = {"part_id": part_id, "first_sample": first_sample, "dt": dt, "first_channel": first_channel}
    return _call("push", arguments, samples)


@_returns_result
def end_part(part_id: str, sample_count: Any, doubt: str = "") -> tuple[Any, ...]:
    """Return the cluster of `score`. `sample_count` is one number, or one for each channel. A `doubt` bars a pass."""
    return _call("end_part", {"part_id": part_id, "sample_count": sample_count, "doubt": doubt})


@_returns_json
def end_part_json(part_id: str, sample_count: Any, doubt: str = "") -> tuple[Any, ...]:
    """As `end_part`. Return the cluster of `score_json`."""
    return _call("end_part_json", {"part_id": part_id, "sample_count": sample_count, "doubt": doubt})


@_return_on_error(lambda error: (_ERROR_VERDICT, 0, 0.0, []))
def score_window(model: str, window: Any) -> tuple[Any, ...]:
    """Score one window as the frozen graph does. Return error, window_verdict, window_reason, rms, probabilities."""
    return _call("score_window", {"model": model}, window)


@_return_on_error(lambda error: (0,))
def self_test(model: str) -> tuple[Any, ...]:
    """Score each model's test vectors. Return error, and their count."""
    return _call("self_test", {"model": model})
