"""The request handler that all transports share, and the station statuses that it publishes for the dashboard."""

import logging
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from msgspec.structs import replace

from mskacnn.bridge.protocol import limits
from mskacnn.bridge.protocol.answer import Answer, ServerInfo
from mskacnn.bridge.protocol.errors import BridgeError, ClosedPartError, LimitError, RefusedError
from mskacnn.bridge.protocol.messages import (
    HEADER,
    Command,
    MessageCodec,
    Reply,
    Request,
    build_error_reply,
    check_decodable,
    encode_ascii_json,
    read_request_id,
)
from mskacnn.bridge.protocol.translation import build_model_info
from mskacnn.bridge.server.attempts import (
    StreamedPart,
    build_ending,
    build_final_reply,
    read_retry_result,
    record_refusal,
)
from mskacnn.bridge.server.model_registry import ModelRegistry
from mskacnn.bridge.server.sessions import Monitor, Session, SessionTable, Stream
from mskacnn.errors import JournalError, MskacnnError
from mskacnn.frozen import Verdict
from mskacnn.journal.database import Journal
from mskacnn.journal.records import PRODUCTION, UploadInfo, build_upload_digest
from mskacnn.journal.station_state import StationState, derive_station_state
from mskacnn.scoring import Plan, PlanMetadata

_log = logging.getLogger(__name__)

TESTING = "testing"
_MAX_INLINE_BYTES = 2**18  # about a millisecond of scoring
_INLINE_COMMANDS = {command.to_bytes(4, "big") for command in (Command.STATUS, Command.SAMPLES)}  # no database access


class AttemptStatus(NamedTuple):
    """The state of one attempt, for the operator's page. Times are from `time.monotonic`."""

    started_s: float
    serial: str
    purpose: str = PRODUCTION
    model: str = ""
    state: str = TESTING  # or a verdict
    reason: str = ""
    fault: str = ""
    part_id: str = ""
    updated_s: float = 0.0

    @property
    def age_s(self) -> float:
        return time.monotonic() - self.updated_s


class StationStatus(NamedTuple):
    latest: AttemptStatus  # the attempt that started last, which is the part on the rig
    previous: AttemptStatus | None = None


class StationTable:
    """The last two attempts of each station. Thread-safe. It starts empty, so no verdict survives a restart."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._statuses_by_name: dict[str, StationStatus] = {}

    def get_statuses(self) -> dict[str, StationStatus]:
        with self._lock:
            return dict(sorted(self._statuses_by_name.items()))

    def update_status(self, name: str, status: AttemptStatus) -> None:
        """Add or replace the attempt of station `name` that has the same `started_s` as `status`."""
        status = status._replace(updated_s=time.monotonic())
        with self._lock:
            attempts = self._statuses_by_name.pop(name, None) or ()
            attempts_by_start = {attempt.started_s: attempt for attempt in (*attempts, status) if attempt}
            self._statuses_by_name[name] = StationStatus(*sorted(attempts_by_start.values(), reverse=True)[:2])
            if len(self._statuses_by_name) > limits.RETRY_CACHE_PARTS:
                del self._statuses_by_name[next(iter(self._statuses_by_name))]


class Handler:
    """The dispatcher of requests to sessions. Thread-safe; calls block on the disk and on calls for the same part.

    Without `journal`, it uses a temporary one. A session expires after `idle_s` without a request. `encoding` is that
    of the strings in messages. `check_repeats_without_serial` extends duplicate detection to parts without a serial.
    """

    def __init__(
        self,
        registry: ModelRegistry,
        *,
        journal: Journal | None = None,
        idle_s: float = limits.IDLE_TIMEOUT_S,
        encoding: str = "utf-8",
        check_repeats_without_serial: bool = True,
    ) -> None:
        self.registry, self.journal, self.idle_s, self.encoding = registry, journal or Journal(None), idle_s, encoding
        self.stations, self.sessions = StationTable(), SessionTable(idle_s)
        self._check_repeats_without_serial = check_repeats_without_serial
        self._codec = MessageCodec(encoding)

    def can_handle_inline(self, message: bytes) -> bool:
        """Return whether `message` is handled so quickly that a worker thread would only add latency."""
        is_inline_command = message[HEADER.size : HEADER.size + 4] in _INLINE_COMMANDS
        return is_inline_command and not self.journal.keep_samples and len(message) <= _MAX_INLINE_BYTES

    def read_station_state(self, station: str, plan: Plan | None) -> StationState:
        try:
            with self.journal.open_snapshot() as journal:
                return derive_station_state(journal, station, plan, self.registry.plans, self.registry.waiting_changes)
        except JournalError as error:
            return StationState(station=station, can_pass=False, can_fail=False, reason=str(error))

    def handle_message(self, message: bytes) -> bytes:
        """Return the flattened reply to a flattened request. Never raises: any failure gets the verdict `error`."""
        part_id, has_extras = "", False
        try:
            request = self._codec.unflatten_request(message)
            part_id, has_extras = request.part_id, request.extras is not None
            reply = self.execute_request(request, message)
            if reply.request_id != request.request_id or has_extras or reply.extras:
                extras = _get_reply_extras(reply) if has_extras else None
                reply = replace(reply, request_id=request.request_id, extras=extras)
            return self._codec.flatten_reply(reply)
        except Exception as error:
            reply = build_error_reply(wrap_error(error), read_request_id(message), part_id)
            return self._codec.flatten_reply(replace(reply, extras=_get_reply_extras(reply) if has_extras else None))

    def execute_request(self, request: Request, message: bytes) -> Reply:
        """Return the reply to a decoded `request`, or raise. An equal `message` identifies a retry."""
        match request.command:
            case Command.STATUS:
                return self._describe_plans(self.registry.metadata, request)
            case Command.START | Command.MONITOR:
                return self._handle_start(request, message)
            case Command.SAMPLES:
                return self._handle_samples(request, message)
            case Command.END:
                return self._handle_end(request, message)
            case Command.SCORE:
                return self._handle_score(request, message)

    def score_upload(self, start: Request, upload: UploadInfo, chunks: Iterable[Request]) -> str:
        """Score the uploaded `chunks` of a whole part, and return its `Answer` as JSON.

        A retry of `upload` gets the journalled answer, except for a pass that the part's record no longer has.
        Raises `MskacnnError` if `start` is refused.
        """

        def run_stream(stream: Stream) -> Reply:
            for index, chunk in enumerate(chunks):
                self._push_chunk(stream, chunk, index)
            return stream.end(replace(start, sample_counts=tuple(cursor.next_sample for cursor in stream.cursors)))

        digest = build_upload_digest(self.registry.get(start.model).sha256, upload.sha256)
        if record := self.journal.find_first_use(digest):
            result = read_retry_result(self.journal, record)
            return encode_ascii_json(Answer.from_record(record, result, record.read_details()))
        return _get_reply_extras(self._score_whole_part(start, digest.encode(), run_stream, upload))

    def encode_refusal(self, error: MskacnnError, request_id: int = 0) -> bytes:
        return self._codec.flatten_reply(build_error_reply(error, request_id))

    def abort_session(self, session: Session, error: MskacnnError) -> None:
        """End the stream of `session` with `error`, unless it has already ended."""
        with session.lock:
            if session.stream is not None:
                self._close_session(session, session.stream.abort(error))

    def expire_sessions(self) -> None:
        """Abort the sessions that have been idle for `idle_s`, and evict expired replies."""
        now_s = time.monotonic()
        error = LimitError(f"The part was ended after {self.idle_s:g} s without a request. Test it again.")
        for session in self.sessions.open_sessions:
            if now_s - session.last_used_s > self.idle_s and not session.lock.locked():
                self.abort_session(session, error)
        self.sessions.evict_expired()

    def close(self) -> None:
        """Refuse new sessions, and abort the open ones."""
        self.sessions.is_closed = True
        for session in self.sessions.open_sessions:
            error = ClosedPartError("The server was stopped before the part's end. Test it again.")
            self.abort_session(session, error)

    def _handle_start(self, request: Request, message: bytes) -> Reply:
        def is_retry(existing: Session) -> bool:
            """A repeated start is a retry only while its part has no samples. Later it comes from a restarted VI."""
            return existing.stream is not None and not existing.stream.has_samples

        session = self._open_session(request, message, is_retry)
        with session.lock:
            if (stream := self._begin_stream(session)) is None:
                raise _build_closed_error(session.id, session.last_reply)
            return replace(self._describe_plans((stream.plan.metadata,), request), part_id=session.id)

    def _handle_samples(self, request: Request, message: bytes) -> Reply:
        if (session := self.sessions.find(request.part_id)) is None:
            raise _build_closed_error(request.part_id, None)
        with session.lock:
            if (stream := session.stream) is None:
                raise _build_closed_error(session.id, session.last_reply)
            session.last_used_s = time.monotonic()
            return self._push_chunk(stream, request, hash(message[HEADER.size :]))

    def _handle_end(self, request: Request, message: bytes) -> Reply:
        if (session := self.sessions.find(request.part_id)) is None:
            return self._replay_journalled_end(request)
        with session.lock:
            if session.stream is not None:
                self._close_session(session, session.stream.end(request), message)
                return session.last_reply
            if session.end_message != message:  # a VI that reuses an old part id must not get its verdict
                raise _build_closed_error(session.id, session.last_reply)
            return self._repeat_reply(session.last_reply)

    def _handle_score(self, request: Request, message: bytes) -> Reply:
        def run_stream(stream: Stream) -> Reply:
            windows = self._push_chunk(stream, replace(request, first_channel=0), 0).windows
            count = 0 if request.samples is None else request.samples.shape[1]
            counts = request.sample_counts if any(request.sample_counts) else (count,) * len(stream.cursors)
            reply = stream.end(replace(request, sample_counts=counts))
            return replace(reply, windows=windows + reply.windows)

        return self._score_whole_part(request, message, run_stream)

    def _score_whole_part(
        self, start: Request, message: bytes, run_stream: Callable[[Stream], Reply], upload: UploadInfo | None = None
    ) -> Reply:
        """Return the final reply of `run_stream` in a new session. A retry gets the same reply, unless it failed."""

        def is_retry(existing: Session) -> bool:
            return existing.stream is not None or not existing.last_reply.error.status

        session = self._open_session(start, message, is_retry, upload)
        with session.lock:
            if (stream := self._begin_stream(session)) is None:
                return self._repeat_reply(session.last_reply)
            try:
                reply = run_stream(stream)
            except Exception as error:
                reply = stream.abort(wrap_error(error))
            self._close_session(session, reply)
            return reply

    def _repeat_reply(self, reply: Reply) -> Reply:
        """Return the cached final `reply` for a retry, unless it is a pass that the part's record no longer has."""
        record = self.journal.find_record(reply.part_id) if reply.verdict == Verdict.PASS else None
        if record and (result := read_retry_result(self.journal, record)).verdict != Verdict.PASS:
            return build_final_reply(record, result, record.read_details(), reply.extras is not None)
        return reply

    def _open_session(
        self, start: Request, message: bytes, is_retry: Callable[[Session], bool], upload: UploadInfo | None = None
    ) -> Session:
        """Return a new session for `start`, or the one that it retries. A refusal is published and journalled."""
        try:
            check_decodable(
                [start.serial, start.station, start.model, start.extras or "", *(c.name for c in start.channels)]
            )
            plan = self.registry.get(start.model)
            has_identity = bool(start.serial) or self._check_repeats_without_serial
            stream = (
                Monitor(start, plan)
                if start.command == Command.MONITOR
                else StreamedPart(start, plan, self.journal, self.registry, upload, has_sample_identity=has_identity)
            )
            return self.sessions.add(Session(stream, hash((message, plan.sha256))), is_retry)
        except Exception as error:
            if start.station and not upload:  # the previous verdict must not be taken for this part's
                status = AttemptStatus(time.monotonic(), start.serial, state="error", reason=str(error))
                self.stations.update_status(start.station, status)
                record_refusal(self.journal, self.registry, start, wrap_error(error))
            raise

    def _begin_stream(self, session: Session) -> Stream | None:
        """Return the session's stream, or None if it has ended. The first call creates a part's journal entry."""
        stream, session.last_used_s = session.stream, time.monotonic()
        if isinstance(stream, StreamedPart) and stream.entry is None:
            self._publish_status(session)
            try:
                stream.open_journal_entry()
            except MskacnnError as error:
                self._close_session(session, stream.abort(error))
                raise
        return stream

    def _push_chunk(self, stream: Stream, request: Request, fingerprint: int) -> Reply:
        """Push a chunk to `stream`, and fail the stream on any unexpected exception."""
        try:
            return stream.push_chunk(request, fingerprint)
        except MskacnnError:
            raise
        except Exception as error:  # the chunk may be partly consumed
            stream.failure = wrap_error(error)
            raise stream.failure from error

    def _replay_journalled_end(self, request: Request) -> Reply:
        """Rebuild the final reply of an evicted session from the journal, if `request` is a retry of its end."""
        record = self.journal.find_record(request.part_id)
        if record is None or (details := record.read_details()).ending != build_ending(request):
            raise _build_closed_error(request.part_id, None)
        return build_final_reply(record, read_retry_result(self.journal, record), details, request.extras is not None)

    def _close_session(self, session: Session, reply: Reply, end_message: bytes | None = None) -> None:
        if session.stream is not None and reply.verdict is not None:
            station, serial = session.stream.station, session.stream.scorer.setup.serial or "-"
            _log.info(f"{reply.verdict.word:6}  {station}  {serial}  {session.id}  {reply.reason}")
            self._publish_status(session, state=reply.verdict.word, reason=reply.reason)
        self.sessions.mark_ended(session, reply, end_message)

    def _publish_status(self, session: Session, **outcome: Any) -> None:
        """Update the station table. Uploads are skipped, because the HTTP route publishes their status earlier."""
        if isinstance(part := session.stream, StreamedPart) and not part.upload:
            record = part.record
            status = AttemptStatus(session.started_s, record.serial, record.purpose, record.model, **outcome)
            self.stations.update_status(record.station, status._replace(fault=record.fault, part_id=session.id))

    def _describe_plans(self, plans: tuple[PlanMetadata, ...], request: Request) -> Reply:
        """Build the reply that lists `plans`, for a status or start request."""
        extras = None if request.extras is None else encode_ascii_json(ServerInfo(plans, self.encoding))
        return Reply(models=tuple(map(build_model_info, plans)), extras=extras)


def wrap_error(error: Exception) -> MskacnnError:
    """Return `error` if it is an `MskacnnError`. Otherwise log its traceback, and wrap it in a `BridgeError`."""
    if isinstance(error, MskacnnError):
        return error
    _log.error("The server failed on a request.", exc_info=error)
    return BridgeError(f"The server failed ({error!r}). Test the part again, and report the server's output.")


def _get_reply_extras(reply: Reply) -> str:
    """Return the JSON for the `extras` member, which is an error `Answer` if a failed `reply` has none."""
    if reply.error.status and not reply.extras:
        return encode_ascii_json(Answer.from_error(RefusedError(reply.error.code, reply.error.source)))
    return reply.extras or "{}"


def _build_closed_error(part_id: str, last_reply: Reply | None) -> ClosedPartError:
    if last_reply is None:
        cause = "is not open on this server, which may have been restarted. Start a new part."
    elif last_reply.error.status:
        cause = f"has ended: {last_reply.error.source}"
    else:
        cause = "has ended, and only an unchanged retry of its end gets the verdict. Start a new part."
    return ClosedPartError(f"Part {part_id!r} {cause}")
