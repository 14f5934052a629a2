"""Streams of samples, monitors, and the table that holds open streams between requests."""

import hashlib
import math
import threading
import time
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from mskacnn.bridge.protocol import limits
from mskacnn.bridge.protocol.answer import Answer
from mskacnn.bridge.protocol.errors import GAP_WARNING_CODE, ClosedPartError, LimitError, MessageError, SequenceError
from mskacnn.bridge.protocol.messages import (
    ENCODING_REMEDY,
    UNDECODABLE,
    VERSION,
    Channel,
    ErrorCluster,
    Extras,
    Reply,
    Request,
    WindowReport,
    build_error_reply,
    encode_ascii_json,
)
from mskacnn.bridge.protocol.translation import (
    build_verdict_reply,
    build_window_reports,
    check_position,
    parse_start_request,
)
from mskacnn.errors import MskacnnError, SignalError
from mskacnn.journal.records import describe_gap, generate_part_id
from mskacnn.scoring import PartResult, PartScorer, Plan, WindowResult
from mskacnn.scoring.monitor import RollingVerdict

_MAX_LOCK_HOLD_S = 0.02
# The fault line search holds the GIL for over a third of its time, so more threads would only wait.
_DT_TOLERANCE = 1e-6  # relative; covers the rounding of `dt` to an SGL
_NO_ERROR = ErrorCluster()


class ScoringLock:
    """A lock that serializes the verdict computation of parts that end together.

    A verdict is hundreds of small array operations, each of which releases the GIL. Sixteen concurrent verdicts take
    twice as long in total as sequential ones.
    """

    def __init__(self) -> None:
        self._released = threading.Condition()
        self._held_until_s = self._released_s = 0.0

    @property
    def is_busy(self) -> bool:
        """Whether the lock is held, or was released so recently that more parts may follow."""
        return time.monotonic() < max(self._held_until_s, self._released_s + _MAX_LOCK_HOLD_S)

    @contextmanager
    def acquire(self) -> Iterator[None]:
        """Hold the lock. It expires after `_MAX_LOCK_HOLD_S`, and the next caller then runs concurrently."""
        with self._released:
            while (remaining_s := self._held_until_s - time.monotonic()) > 0:
                self._released.wait(remaining_s)
            self._held_until_s = deadline_s = time.monotonic() + _MAX_LOCK_HOLD_S
        try:
            yield
        finally:
            with self._released:
                self._released_s = time.monotonic()
                if self._held_until_s == deadline_s:
                    self._held_until_s = 0.0
                    self._released.notify()


scoring_lock = ScoringLock()  # one per process, like the GIL


class ChannelDigest:
    """The identity of one channel's samples, whatever their chunks, and whether they are sent as SGL or as DBL."""

    def __init__(self) -> None:
        self.crc32 = 0  # of the bytes as sent, which is all that journals of format 2 have
        self._sha256 = hashlib.sha256()
        self._first_sample: float | None = None
        self._is_varying = False

    def add(self, samples: np.ndarray) -> None:
        self.crc32 = zlib.crc32(samples.data, self.crc32)
        with np.errstate(all="ignore"):
            self._sha256.update(samples.astype(np.float32, copy=False).data)
        if not self._is_varying and len(finite := samples[np.isfinite(samples)]):
            self._first_sample = finite[0] if self._first_sample is None else self._first_sample
            self._is_varying = bool((finite != self._first_sample).any())

    @property
    def text(self) -> str:
        """128 bits as hex digits, or "" for a flat channel, which any dead sensor repeats."""
        return self._sha256.hexdigest()[:32] if self._is_varying else ""


@dataclass
class ChannelCursor:
    """One channel's position in the stream, in samples."""

    index: int
    channel: Channel
    origin: int  # the position of the scorer's sample 0
    next_sample: int


class Stream(ABC):
    """The base of parts and monitors, which accepts each channel's chunks in order and once. Not thread-safe."""

    def __init__(self, start: Request, plan: Plan) -> None:
        self.extras = Extras.parse(start.extras)
        setup = parse_start_request(start, self.extras)
        self.id = generate_part_id()
        self.station, self.plan, self.scorer = start.station, plan, PartScorer(plan, setup)
        # Refuse a station's invalid setup immediately. A file still gets the results of its valid points.
        if not self.extras.from_file and (errors := self.scorer.errors):
            prefix = f"{errors[0].name}: " if len(start.channels) > 1 or plan.part_number else ""
            is_misencoded = any(UNDECODABLE in channel.unit for channel in start.channels)
            raise SignalError(prefix + errors[0].reason + (f" {ENCODING_REMEDY}" if is_misencoded else ""))
        origin = start.first_sample
        self.cursors = [ChannelCursor(index, channel, origin, origin) for index, channel in enumerate(start.channels)]
        self.failure: MskacnnError | None = None  # once set, the stream can only end in `error`
        self._cached_replies: dict[int, Reply] = {}  # by chunk fingerprint, oldest first

    @property
    def has_samples(self) -> bool:
        return bool(self._cached_replies)

    def push_chunk(self, request: Request, fingerprint: int) -> Reply:
        """Score the chunk in `request`, or return the cached reply if its `fingerprint` was seen before.

        Raises `MessageError` for a wrong shape, `SequenceError` for a changed `dt` or an overlap, and `failure` if set.
        """
        if self.failure:
            raise self.failure.with_traceback(None)  # a growing traceback would retain every refused chunk
        if request.doubt:
            self._record_doubt(request.doubt)
        if (samples := request.samples) is None:
            return Reply(part_id=self.id)
        if reply := self._cached_replies.get(fingerprint):
            return reply
        cursors = self._validate_chunk(request, samples)
        error = _NO_ERROR
        windows: list[WindowReport] = []
        for cursor, row in zip(cursors, samples, strict=True):
            if cursor.next_sample < request.first_sample:
                error = ErrorCluster(False, GAP_WARNING_CODE, self._record_gap(cursor, request.first_sample))
            completed = self._score_samples(cursor, row.astype(row.dtype.newbyteorder("=")))
            cursor.next_sample += len(row)
            windows += build_window_reports(cursor.index, cursor.origin, completed)
        reply = Reply(VERSION, request.request_id, error, self.id, windows=tuple(windows))
        self._cached_replies[fingerprint] = reply
        if len(self._cached_replies) > limits.RETRY_CACHE_CHUNKS:
            del self._cached_replies[next(iter(self._cached_replies))]
        return reply

    @abstractmethod
    def end(self, request: Request) -> Reply:
        """End the stream at its client's request, and return the last reply."""

    @abstractmethod
    def abort(self, error: MskacnnError) -> Reply:
        """End the stream with `error`, without an end request from its client."""

    @abstractmethod
    def _check_length(self, cursor: ChannelCursor, stop_sample: int) -> None: ...

    @abstractmethod
    def _skip_samples(self, cursor: ChannelCursor, count: int, reason: str) -> None: ...

    @abstractmethod
    def _record_doubt(self, reason: str) -> None: ...

    @abstractmethod
    def _record_sequence_error(self, reason: str) -> None: ...

    @abstractmethod
    def _score_samples(self, cursor: ChannelCursor, samples: np.ndarray) -> list[WindowResult]: ...

    def _validate_chunk(self, request: Request, samples: np.ndarray) -> list[ChannelCursor]:
        """Return the cursors for the rows of `samples[channel, sample]`, or raise before any row is consumed."""
        row_count, column_count = samples.shape
        if not 0 <= request.first_channel <= len(self.cursors) - row_count:
            raise MessageError(
                f"The chunk has {row_count} rows from channel {request.first_channel}, and the start named "
                f"{len(self.cursors)} channels. Send one row for each channel, and one column for each sample."
            )
        cursors = self.cursors[request.first_channel : request.first_channel + row_count]
        check_position(request.first_sample)
        for cursor in cursors:
            self._check_length(cursor, request.first_sample + column_count)
            if not math.isclose(request.dt, cursor.channel.dt, rel_tol=_DT_TOLERANCE):
                reason = f"dt changed from {cursor.channel.dt:g} s to {request.dt:g} s"
                remedy = "Send the same `dt` with the start and with every chunk."
            elif request.first_sample < cursor.next_sample:
                reason = f"other samples came for position {request.first_sample}, where {cursor.next_sample} was next"
                remedy = "Add each chunk's length to `first_sample`, and send a retry unchanged."
            else:
                continue
            self._record_sequence_error(reason)
            raise SequenceError(f"{cursor.channel.name}: {reason}, so this cannot pass. {remedy}")
        return cursors

    def _record_gap(self, cursor: ChannelCursor, resume_sample: int) -> str:
        """Skip the missing samples before `resume_sample`, and return the warning text."""
        count = resume_sample - cursor.next_sample
        reason = describe_gap(cursor.next_sample, count)
        self._skip_samples(cursor, count, reason)
        cursor.next_sample = resume_sample
        return f"{cursor.channel.name}: {reason}."


class Monitor(Stream):
    """A stream without parts: every reply carries the rolling verdict, and nothing is journalled."""

    def __init__(self, start: Request, plan: Plan) -> None:
        super().__init__(replace(start, start_s=-1.0, stop_s=-1.0, extras=None), plan)
        signals = self.scorer.setup.signals
        if speed := next((signal for signal in signals if signal.is_speed), None):
            raise SignalError(f"{speed.name}: a monitor takes no speed channel. Leave it out, and set `rpm`.")
        self._verdicts = {
            index: RollingVerdict(point.create_scorer(signals[index], 0.0, math.inf))
            for index, point in self.scorer.points.items()
        }

    def push_chunk(self, request: Request, fingerprint: int) -> Reply:
        """Score a chunk. Even a retry gets the current verdict, so that a VI stuck on one chunk sees the stall."""
        chunk_reply, now_s = super().push_chunk(request, fingerprint), time.monotonic()
        points = tuple(
            self.scorer.to_plan_result(index, rolling.get_result(now_s)) for index, rolling in self._verdicts.items()
        )
        result, extras = PartResult("", points), None
        if request.extras is not None:
            answer = Answer.from_result(result, self.plan.metadata, part_id=self.id, station=self.station)
            extras = encode_ascii_json(answer)
        reply = build_verdict_reply(self.id, result)
        return replace(reply, error=chunk_reply.error, windows=chunk_reply.windows, extras=extras)

    def end(self, request: Request) -> Reply:
        return Reply(part_id=self.id)

    def abort(self, error: MskacnnError) -> Reply:
        return build_error_reply(error, part_id=self.id)

    def _check_length(self, cursor: ChannelCursor, stop_sample: int) -> None:
        """Accept any length."""

    def _skip_samples(self, cursor: ChannelCursor, count: int, reason: str) -> None:
        if rolling := self._verdicts.get(cursor.index):
            cursor.origin = cursor.next_sample + count
            rolling.begin_segment()
            rolling.revoke_pass(reason)

    def _record_doubt(self, reason: str) -> None:
        for rolling in self._verdicts.values():
            rolling.revoke_pass(reason)

    def _record_sequence_error(self, reason: str) -> None:
        self.failure = SequenceError(f"This monitor has stopped, because {reason}. Open a new one.")

    def _score_samples(self, cursor: ChannelCursor, samples: np.ndarray) -> list[WindowResult]:
        rolling = self._verdicts.get(cursor.index)
        return self.scorer.to_plan_order(cursor.index, rolling.push(samples, time.monotonic())) if rolling else []


class Session:
    """A stream while it is open, and its last reply afterwards. `lock` serializes its requests."""

    def __init__(self, stream: Stream, start_fingerprint: int) -> None:
        self.id, self.channel_count, self.start_fingerprint = stream.id, len(stream.cursors), start_fingerprint
        self.stream: Stream | None = stream
        self.lock = threading.Lock()
        self.started_s = self.last_used_s = time.monotonic()
        self.end_message: bytes | None = None  # the end request, to recognize its retry
        self.last_reply = Reply()


class SessionTable:
    """The open sessions, and the recently ended ones for retries. Thread-safe, and its lock is held only briefly."""

    def __init__(self, idle_s: float) -> None:
        self._idle_s = idle_s
        self._lock = threading.Lock()
        self._open: dict[str, Session] = {}
        self._ended: dict[str, Session] = {}  # oldest first
        self._by_start_fingerprint: dict[int, Session] = {}
        self._open_channel_count = 0
        self.is_closed = False

    @property
    def open_sessions(self) -> list[Session]:
        with self._lock:
            return list(self._open.values())

    def find(self, part_id: str) -> Session | None:
        with self._lock:
            return self._open.get(part_id) or self._ended.get(part_id)

    def add(self, session: Session, is_retry: Callable[[Session], bool]) -> Session:
        """Add and return `session`, or return the one with the same start fingerprint if `is_retry` accepts it.

        Raises `ClosedPartError` during shutdown, and `LimitError` if `MAX_OPEN_CHANNELS` would be exceeded.
        """
        with self._lock:
            if (existing := self._by_start_fingerprint.get(session.start_fingerprint)) and is_retry(existing):
                return existing
            if self.is_closed:
                raise ClosedPartError("The server is stopping. Try again when it is back.")
            if self._open_channel_count + session.channel_count > limits.MAX_OPEN_CHANNELS:
                raise LimitError(
                    f"The server's {limits.MAX_OPEN_CHANNELS:,} channels are in use. "
                    f"End each part; one that is left open expires after {self._idle_s:g} s."
                )
            self._open[session.id] = self._by_start_fingerprint[session.start_fingerprint] = session
            self._open_channel_count += session.channel_count
            return session

    def mark_ended(self, session: Session, reply: Reply, end_message: bytes | None) -> None:
        session.stream, session.last_reply, session.end_message = None, reply, end_message
        session.last_used_s = time.monotonic()
        with self._lock:
            self._ended[session.id] = self._open.pop(session.id)
            self._open_channel_count -= session.channel_count
            if len(self._ended) > limits.RETRY_CACHE_PARTS:
                self._evict_oldest()

    def evict_expired(self) -> None:
        with self._lock:
            cutoff_s = time.monotonic() - limits.RETRY_CACHE_TTL_S
            while self._ended and next(iter(self._ended.values())).last_used_s < cutoff_s:
                self._evict_oldest()

    def _evict_oldest(self) -> None:
        session = self._ended.pop(next(iter(self._ended)))
        if self._by_start_fingerprint.get(session.start_fingerprint) is session:
            del self._by_start_fingerprint[session.start_fingerprint]
