"""The child process of `labview_bridge/mskacnn_node.py`: translates the Python Node's calls for the `Handler`.

A request on standard input is `_FRAME_HEADER`, a JSON object and raw samples. Its reply is one line of JSON on
standard output. Users keep their copy of that file across upgrades, so version 1 of this layout must stay readable.
"""

import csv
import json
import os
import queue
import struct
import sys
import threading
from collections.abc import Callable
from functools import cached_property
from typing import Any, BinaryIO, Literal

import msgspec
import numpy as np

from mskacnn.analysis import kernels
from mskacnn.bridge.protocol.errors import ClosedPartError, VersionError
from mskacnn.bridge.protocol.limits import MAX_OPEN_CHANNELS
from mskacnn.bridge.protocol.messages import (
    PENDING,
    Channel,
    Command,
    Extras,
    Reply,
    Request,
    build_samples_member,
    encode_ascii_json,
)
from mskacnn.bridge.protocol.translation import get_row_names
from mskacnn.bridge.server.handler import Handler, wrap_error
from mskacnn.bridge.server.model_registry import ModelRegistry
from mskacnn.engine import Model
from mskacnn.errors import ModelError, UsageError, convert_error
from mskacnn.frozen import Reason, Verdict
from mskacnn.frozen.directory import OUTPUTS_FILE, WINDOWS_FILE
from mskacnn.journal.database import Journal, get_default_directory
from mskacnn.journal.records import PRODUCTION, Purpose
from mskacnn.memory import tune_memory_management
from mskacnn.scoring import Plan

type Cluster = tuple[Any, ...]  # a LabVIEW cluster whose first member is the error cluster

_PIPE_VERSION = 1
_FRAME_HEADER = struct.Struct("<IQ")  # the byte counts of the JSON and of the samples
_NO_ERROR = (False, 0, "")
_MAX_OPEN_PARTS = 64  # beyond this, the oldest was left open by an aborted VI
_TEST_VECTOR_TOLERANCE = 1e-4


class NodeArguments(msgspec.Struct, forbid_unknown_fields=True):
    """The inputs of all functions, as python-node.md describes them. Each function reads those that it takes."""

    model: str = ""
    dt: float = 0.0
    channels: int = 0
    unit: str = ""
    rpm: float = 0.0
    sensitivity_mv_per_g: float = 0.0
    simulated: bool = False
    serial: str = ""
    lot: str = ""
    operator: str = ""
    purpose: Purpose | Literal[""] = PRODUCTION
    rework: bool = False
    part_id: str = ""
    first_sample: int = 0
    first_channel: int = 0
    sample_count: int | tuple[int, ...] = 0
    doubt: str = ""


class NodeSession:
    """The models and the open parts of one LabVIEW session."""

    def __init__(self) -> None:
        self._registry = ModelRegistry([])
        # Parallel sessions may drive different rigs, so they must not share master checks.
        self._station = f"LabVIEW-{os.urandom(4).hex()}"

    @cached_property
    def _handler(self) -> Handler:
        """The handler, created in a call, so that a journal that cannot be opened gives that call's error."""
        journal = Journal(get_default_directory(), keep_samples=False)
        # A VI's self-test may send one capture many times, with no serial.
        return Handler(self._registry, journal=journal, check_repeats_without_serial=False)

    def handle(self, message: bytes, sample_bytes: bytes) -> dict[str, Any]:
        """Return the reply to one request: a `cluster`, or the `code` and the `message` of an error. Never raises."""
        reply: dict[str, Any]
        try:
            request = json.loads(message)
            if request["version"] != _PIPE_VERSION:
                raise VersionError("mskacnn_node.py is from a later release. Copy it again with `mskacnn kit`.")
            samples = np.frombuffer(sample_bytes, request["type_code"]).reshape(request["row_count"], -1)
            reply = {"cluster": self.call(request["function"], request["arguments"], samples)}
        except Exception as error:
            cause = convert_error(error) or wrap_error(error)
            reply = {"code": cause.code, "message": str(cause)}
        return reply | {"loaded_models": self._registry.names}

    def call(self, function: str, arguments: dict[str, Any], samples: np.ndarray) -> Cluster:
        """Run the Node's `function` on `samples[channel, time]`. Raise `MskacnnError` if it is refused."""
        try:
            inputs = msgspec.convert(arguments, NodeArguments, strict=False)
        except msgspec.ValidationError as error:
            raise UsageError(f"{function}: {error}. Check the order and the types of its inputs.") from None
        format_reply: Callable[[Reply], Cluster] = _format_json if function.endswith("_json") else _format_result
        match function.removesuffix("_json"):
            case "open_model":
                self._registry.unload(inputs.model)
                plan = self._get_plan(inputs.model).metadata
                return _NO_ERROR, float(plan.sample_rate_hz), plan.window_samples, plan.unit, plan.classes, plan.sha256
            case "points":
                return _NO_ERROR, self._get_plan(inputs.model).metadata.points
            case "score":
                members = build_samples_member(samples)
                return format_reply(self._start_part(Command.SCORE, inputs, len(samples), **members))
            case "start_part":
                return _NO_ERROR, self._start_part(Command.START, inputs, inputs.channels).part_id
            case "push":
                return self._push_samples(inputs, samples)
            case "end_part":
                return format_reply(self._end_part(inputs))
            case "score_window":
                return _NO_ERROR, *_score_window(self._get_plan(inputs.model).models[0], samples)
            case "self_test":
                return _NO_ERROR, sum(map(_check_test_vectors, self._get_plan(inputs.model).models))
        raise VersionError(f"This release has no function {function!r}. Copy mskacnn_node.py again with `mskacnn kit`.")

    def _get_plan(self, source: str) -> Plan:
        if source not in self._registry.names:
            kernels.load()  # compiles them after an install, within the timeout for loading
            self._registry.load(source)
        return self._registry.get(source)

    def _execute_request(self, **members: Any) -> Reply:
        # The pipe never repeats a request, so random bytes keep the handler from taking one for a retry.
        return self._handler.execute_request(Request(**members), os.urandom(32))

    def _start_part(self, command: Command, inputs: NodeArguments, channel_count: int, **members: Any) -> Reply:
        names = get_row_names(self._get_plan(inputs.model).metadata, channel_count)
        parts, max_count = self._handler.sessions.open_sessions, _MAX_OPEN_PARTS - (command == Command.START)
        while len(parts) > max_count or sum(part.channel_count for part in parts) + len(names) > MAX_OPEN_CHANNELS:
            self._handler.abort_session(parts.pop(0), ClosedPartError("Too many parts were open. Start a new part."))
        return self._execute_request(
            command=command,
            station=self._station,
            serial=inputs.serial,
            model=inputs.model,
            channels=tuple(Channel(name, inputs.dt, inputs.unit, inputs.sensitivity_mv_per_g) for name in names),
            rpm=inputs.rpm,
            simulated=inputs.simulated,
            dt=inputs.dt,
            extras=encode_ascii_json(
                Extras(inputs.lot, inputs.operator, inputs.purpose or PRODUCTION, rework=inputs.rework)
            ),
            **members,
        )

    def _push_samples(self, inputs: NodeArguments, samples: np.ndarray) -> Cluster:
        reply = self._execute_request(
            command=Command.SAMPLES,
            part_id=inputs.part_id,
            first_channel=inputs.first_channel,
            first_sample=inputs.first_sample,
            dt=inputs.dt,
            **build_samples_member(samples),
        )
        return msgspec.structs.astuple(reply.error), PENDING, [window.verdict.value for window in reply.windows]

    def _end_part(self, inputs: NodeArguments) -> Reply:
        if (part := self._handler.sessions.find(inputs.part_id)) is None:  # or the journal would answer, as for a retry
            raise ClosedPartError(f"Part {inputs.part_id!r} is not open. Start a new part.")
        counts = tuple(np.ravel(inputs.sample_count).tolist())
        counts *= part.channel_count if len(counts) == 1 else 1
        return self._execute_request(
            command=Command.END, part_id=inputs.part_id, sample_counts=counts, doubt=inputs.doubt, extras=""
        )


def _format_json(reply: Reply) -> Cluster:
    """Return the cluster of `score_json`: error, verdict, answer."""
    return msgspec.structs.astuple(reply.error), int(reply.verdict or Verdict.ERROR), reply.extras


def _format_result(reply: Reply) -> Cluster:
    """Return the cluster of `score`: error, verdict, label, confidence, reason."""
    channel = reply.decisive_channel
    return *_format_json(reply)[:2], reply.label, float(channel.confidence) if channel else 0.0, reply.reason


def _score_window(model: Model, window: np.ndarray) -> tuple[int, int, float, list[float]]:
    """Return the verdict, the reason, the RMS and the class probabilities of `window[1, window_samples]`."""
    code, rms, *probabilities = model.assess(window)[0].tolist()
    return Reason(int(code)).verdict.value, int(code), rms, probabilities


def _check_test_vectors(model: Model) -> int:
    """Return the count of the model's test vectors. Raise `ModelError` if one gives another output than is stored."""
    if model.directory is None or WINDOWS_FILE not in model.metadata.files:
        raise ModelError(f"{model.name}: holds no test vectors. Run freeze-model on it.")
    windows = np.fromfile(model.directory / WINDOWS_FILE, ">f4", offset=8).reshape(-1, 1, model.window_samples)
    _, *rows = csv.reader((model.directory / OUTPUTS_FILE).read_text("utf-8").splitlines())
    for window, (name, *expected) in zip(windows, rows, strict=True):
        verdict, reason, rms, probabilities = _score_window(model, window)
        actual = [verdict, reason, rms, *probabilities]
        if not np.allclose(actual, np.array(expected, float), _TEST_VECTOR_TOLERANCE, _TEST_VECTOR_TOLERANCE):
            raise ModelError(f"{model.name}: test window {name} gives {actual}, not {expected}. Install mskacnn again.")
    return len(rows)


def _read_requests(pipe: BinaryIO, requests: queue.SimpleQueue[tuple[bytes, bytes]]) -> None:
    """Queue each request. Exit the process when `pipe` closes, even while the main thread is busy."""
    try:
        while header := pipe.read(_FRAME_HEADER.size):
            json_size, samples_size = _FRAME_HEADER.unpack(header)
            requests.put((pipe.read(json_size), pipe.read(samples_size)))
    finally:
        os._exit(0)


def serve_parent() -> None:
    """Answer the parent process until it closes the pipe."""
    # The pipes move to private descriptors: a library's print would corrupt a reply, and on Windows loading a DLL
    # can block while another thread reads standard input.
    request_pipe, reply_pipe = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "w", encoding="ascii")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(sys.stderr.fileno(), 1)
    requests: queue.SimpleQueue[tuple[bytes, bytes]] = queue.SimpleQueue()
    threading.Thread(target=_read_requests, args=(request_pipe, requests), daemon=True).start()
    tune_memory_management()
    session = NodeSession()
    while True:
        print(json.dumps(session.handle(*requests.get())), file=reply_pipe, flush=True)


if __name__ == "__main__":
    serve_parent()
