"""One attempt at a part on a server: its stream, its verdict under the part's record, and its journal entry."""

import logging
import math
import os
import time
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from msgspec.structs import replace

from mskacnn.bridge.protocol import limits
from mskacnn.bridge.protocol.answer import Answer
from mskacnn.bridge.protocol.errors import LimitError, MessageError, RefusedError, UnknownModelError
from mskacnn.bridge.protocol.messages import (
    Command,
    Extras,
    Reply,
    Request,
    WindowReport,
    build_error_reply,
    encode_ascii_json,
)
from mskacnn.bridge.protocol.translation import build_model_info, build_verdict_reply
from mskacnn.bridge.server.model_registry import ModelRegistry
from mskacnn.bridge.server.sessions import ChannelCursor, ChannelDigest, Stream, scoring_lock
from mskacnn.errors import JournalError, MskacnnError
from mskacnn.frozen import Verdict
from mskacnn.journal.database import Journal
from mskacnn.journal.entry import JournalEntry
from mskacnn.journal.part_record import find_record_flag, read_record_state
from mskacnn.journal.records import (
    DETAILS_VERSION,
    MASTER,
    PRODUCTION,
    REPLAY,
    UNKNOWN_POINTS,
    AttemptDetails,
    EndRequest,
    Outcome,
    Record,
    UploadInfo,
    build_upload_digest,
    encode_json,
    generate_part_id,
    get_utc_timestamp,
)
from mskacnn.journal.station_state import compute_master_sha256, derive_station_state, find_master_plan_name
from mskacnn.scoring import PartResult, PartSetup, Plan, PlanMetadata, WindowResult
from mskacnn.text_format import normalize_serial

_log = logging.getLogger(__name__)
_ANALYSIS_THREAD_COUNT = 3 if (os.cpu_count() or 1) > 1 else 1
_REFUSED_POINT_VERDICTS = encode_json({UNKNOWN_POINTS: Verdict.ERROR})
_LATEST_ATTEMPT_SQL = "WHERE serial_key = :key AND purpose = :purpose ORDER BY number DESC LIMIT 1"
_REPEAT_REASON = "These samples are from an earlier test of this part, so they cannot pass it now. Test it again."


class StreamedPart(Stream):
    """One attempt at a part, from its start request to its verdict.

    Unless `has_sample_identity`, its samples are not compared with those of other attempts.
    """

    def __init__(
        self,
        start: Request,
        plan: Plan,
        journal: Journal,
        registry: ModelRegistry,
        upload: UploadInfo | None = None,
        *,
        has_sample_identity: bool = True,
    ) -> None:
        super().__init__(start, plan)
        self.entry: JournalEntry | None = None
        self._journal, self._registry = journal, registry
        extras, setup = self.extras, self.scorer.setup
        self._has_sample_identity = has_sample_identity and extras.purpose != REPLAY
        self.upload, self._has_extras = upload, start.extras is not None
        self.record = _create_record(self.id, setup.serial, self.station, extras, plan.metadata)
        self._master_plan_name = _mark_master(self.record, plan, journal, registry.plans)
        self._details = AttemptDetails(
            format_version=DETAILS_VERSION,
            setup=setup,
            plan=plan.metadata,
            first_sample=start.first_sample,
            upload=upload,
        )
        self._outcome = _create_outcome(self.record, plan, self._details.build_error_verdicts())
        self._gaps: list[list[tuple[int, int]]] = [[] for _ in start.channels]
        self._digests = [ChannelDigest() for _ in start.channels]
        self._foreign_indexes: set[int] = set()  # of the channels that hold another part's samples
        if start.doubt:
            self._record_doubt(start.doubt)

    def open_journal_entry(self) -> None:
        self._outcome.attempt = _count_attempts(self._journal, self.record) + 1
        self.record.outcome = encode_json(self._outcome)
        self.entry = JournalEntry(self._journal, self.record, self.plan, self._details)

    def end(self, request: Request) -> Reply:
        """Compute and journal the verdict. Raises `MessageError` unless `sample_counts` has one item per channel."""
        if len(request.sample_counts) != len(self.cursors):
            raise MessageError(
                f"`sample_counts` has {len(request.sample_counts)} items, and the part has {len(self.cursors)} "
                "channels. Send how many samples each channel acquired."
            )
        if request.doubt:
            self._record_doubt(request.doubt)
        self._has_extras = request.extras is not None
        if request.command == Command.END:
            self._details.ending = build_ending(request)
        try:
            with scoring_lock.acquire():
                result = self._compute_result(request.sample_counts)
        except MskacnnError as error:
            return self._record_failure(error)
        return self._record_result(result, self.scorer.doubt)

    def abort(self, error: MskacnnError) -> Reply:
        if self.entry and not self.has_samples and not self.failure:
            self.entry.delete_record()  # nothing was tested, as after a duplicate start request
            return build_error_reply(error, part_id=self.id)
        return self._record_failure(error)

    def _compute_result(self, sample_counts: tuple[int, ...]) -> PartResult:
        """Check `sample_counts`, duplicate samples and the station's hold, and finish the scorer."""
        if self.failure:
            raise self.failure
        for cursor, count in zip(self.cursors, sample_counts, strict=True):
            received = cursor.next_sample - cursor.origin
            if count > received:
                self._check_length(cursor, cursor.origin + count)
                self._record_gap(cursor, cursor.origin + count)
            elif count < received:
                self._record_doubt(f"{cursor.channel.name} ended with a count of {count} samples, but {received} came")
        details = self._details
        details.sample_counts = counts = tuple(cursor.next_sample - cursor.origin for cursor in self.cursors)
        details.checksums = {index: f"{counts[index]}-{self._digests[index].crc32:08x}" for index in self.scorer.points}
        for index, reason in self._find_reused_samples()[0].items():
            self._foreign_indexes.add(index)
            self.scorer.invalidate_channel(index, reason)
        if self._master_plan_name and not self.record.master_sha256:
            details.hold = f"This is a master of the plan {self._master_plan_name}. Test it with that plan."
        elif not self._master_plan_name and self.record.purpose != REPLAY:
            state = derive_station_state(self._journal, self.station, self.plan, self._registry.plans)
            details.hold = state.reason if state.can_fail else ""
            for index in () if state.can_fail else self.scorer.points:
                self.scorer.invalidate_channel(index, state.reason)
        last_windows, result = self.scorer.finish(_ANALYSIS_THREAD_COUNT)
        if details.hold:
            result = result.with_flag("station_hold", details.hold)
        details.setup = self.scorer.setup
        details.last_windows = tuple((index, *window) for index in last_windows for window in last_windows[index])
        return result

    def _find_reused_samples(self) -> tuple[dict[int, str], tuple[str, ...]]:
        """Return a reason by index for the channels that another part had, and the names of those that this one had."""
        reasons, repeated_names = {}, []
        for index, checksum in self._details.checksums.items() if self._has_sample_identity else ():
            if not (digest := self._digests[index].text):
                continue
            first = self._journal.find_first_use(checksum) or self._journal.find_first_use(digest)
            if first and first.part_id != self.id:
                if first.serial_key and first.serial_key == self.record.serial_key:
                    repeated_names.append(self._details.setup.signals[index].name)
                else:
                    reasons[index] = (
                        f"These are the samples of part {first.serial or first.part_id} again, so this part was not "
                        "measured. Restart the acquisition. To send a recording on purpose, use the purpose replay."
                    )
        return reasons, tuple(repeated_names)

    def _apply_record(self, measured: PartResult) -> PartResult:
        """Store the outcome and the result of this attempt. Runs in the journal's transaction, so servers agree."""
        record, details, journal = self.record, self._details, self._journal
        foreign_reasons, repeated = self._find_reused_samples()
        flag = None
        for index in foreign_reasons.keys() - self._foreign_indexes:  # another station has just sent them too
            flag = "disputed_samples", foreign_reasons[index]
            measured = measured.with_flag(*flag)
        points = [point for point in measured.points if point.name]
        is_new = record.purpose == PRODUCTION and not (repeated or foreign_reasons)
        is_new_part = is_new and self.plan.retest == "off"
        statement = "SELECT ifnull(MAX(number), 0) FROM parts WHERE serial_key = :key"
        outcome = replace(
            self._outcome,
            points={point.name: point.verdict for point in points} or self._outcome.points,
            rejected=tuple(point.name for point in points if point.cause == "part"),
            repeated=repeated,
            is_rejection=measured.cause == "part",
            starts_again=is_new_part or (is_new and self.extras.rework),
            is_new_part=is_new_part,
            latest_number=journal.query(statement, {"key": record.serial_key})[0][0],
        )
        record.verdict, record.fault, record.outcome = measured.verdict.word, measured.fault, encode_json(outcome)
        if master := self.plan.find_master(record.serial) if self._master_plan_name else None:
            details.is_master_met = measured.verdict.word == master.verdict and not repeated
            if repeated:  # it is no check, so the station's state stays
                record.master_sha256 = ""
                flag = (
                    "disputed_samples",
                    "These samples are from an earlier check. Run the master again.",
                )
        elif record.purpose != REPLAY and not is_new_part and not details.error_code:
            record_flag = find_record_flag(read_record_state(journal, record.serial, record), measured.verdict)
            is_stale_pass = record_flag and repeated and record_flag[0] == "record_pending"
            flag = ("disputed_samples", _REPEAT_REASON) if is_stale_pass else record_flag or flag
        result = measured.with_flag(*flag) if flag else measured
        record.outcome = encode_json(replace(outcome, flag=flag))
        record.set_result(result)
        scored_names = {point.name for point in points if point.verdict != Verdict.ERROR}
        digests = [
            digest.text
            for signal, digest in zip(details.setup.signals, self._digests, strict=True)
            if self._has_sample_identity and signal.name in scored_names and digest.text
        ]
        if self.upload and points:
            digests.append(build_upload_digest(self.plan.sha256, self.upload.sha256))
        journal.add_digests(self.id, digests)
        return result

    def _record_failure(self, error: MskacnnError) -> Reply:
        self._details.error_code = error.code
        return self._record_result(PartResult.from_error(self.record.serial, str(error)), str(error))

    def _record_result(self, result: PartResult, doubt: str) -> Reply:
        """Store the samples and then the verdict. If either write fails, the verdict becomes `error`."""
        record, details = self.record, self._details
        doubts = [doubt, *(signal.error or signal.doubt for signal in details.setup.signals)]
        doubts.append("samples were lost on the way to the server" if any(self._gaps) else "")

        def record_error(error: MskacnnError) -> PartResult:
            details.error_code, details.is_master_met, record.doubt = error.code, False, str(error)
            return PartResult.from_error(record.serial, str(error))

        record.gaps, record.doubt = encode_json(self._gaps), doubt
        try:
            if self.entry:
                self.entry.store_samples(next(filter(None, doubts), ""))
        except MskacnnError as error:
            result = record_error(error)
        record.set_result(measured := result)

        def set_result() -> None:
            nonlocal result
            result = self._apply_record(measured)

        try:
            if self.entry:
                self.entry.write_record(set_result)
        except MskacnnError as error:
            record.set_result(result := record_error(error))
        return build_final_reply(record, result, details, self._has_extras)

    def _check_length(self, cursor: ChannelCursor, stop_sample: int) -> None:
        if (stop_sample - cursor.origin) * cursor.channel.dt > limits.MAX_PART_S:
            self.failure = LimitError(
                f"{cursor.channel.name}: position {stop_sample} is more than {limits.MAX_PART_S:,} s into the part. "
                "Check `first_sample`, or open a monitor for a stream without end."
            )
            raise self.failure

    def _skip_samples(self, cursor: ChannelCursor, count: int, reason: str) -> None:
        if len(self._gaps[cursor.index]) >= limits.MAX_GAPS:
            self.failure = LimitError(
                f"{cursor.channel.name}: has over {limits.MAX_GAPS:,} gaps. Check `first_sample`."
            )
            raise self.failure
        self._gaps[cursor.index].append((cursor.next_sample, count))
        self.scorer.skip(cursor.index, count, reason)

    def _record_doubt(self, reason: str) -> None:
        self.scorer.block_pass(reason)

    _record_sequence_error = _record_doubt

    def _score_samples(self, cursor: ChannelCursor, samples: np.ndarray) -> list[WindowResult]:
        windows = self.scorer.push(cursor.index, samples)
        self._digests[cursor.index].add(samples)
        if self.entry:
            try:
                self.entry.append(cursor.index, samples)
            except MskacnnError as error:
                self.failure = error
                raise
        return windows


def build_ending(request: Request) -> EndRequest:
    """Return the journalled members of an end `request`, which identify a retry after its session was evicted."""
    return EndRequest(request.request_id, request.sample_counts, request.doubt)


def build_final_reply(record: Record, result: PartResult, details: AttemptDetails, has_extras: bool) -> Reply:
    """Build the reply to an end request from journalled data. `has_extras` adds the `Answer` as JSON."""
    extras = encode_ascii_json(Answer.from_record(record, result, details)) if has_extras else None
    if details.error_code:
        error = RefusedError(details.error_code, record.reason)
        return replace(build_error_reply(error, part_id=record.part_id), extras=extras)
    origin, windows = details.first_sample, []
    for index, start, stop, verdict, reason, stored_rms, probabilities in details.last_windows:
        rms, *numbers = (math.nan if value is None else value for value in (stored_rms, *probabilities))
        windows.append(WindowReport(index, origin + start, origin + stop, verdict, reason, rms, tuple(numbers)))
    reply = build_verdict_reply(record.part_id, result)
    return replace(reply, windows=tuple(windows), models=(build_model_info(details.plan),), extras=extras)


def read_retry_result(journal: Journal, record: Record) -> PartResult:
    """Return the stored result of `record` for a retry. A pass is given again only while the part's record is one."""
    result = record.read_result()
    if result.verdict != Verdict.PASS or record.purpose == REPLAY or record.master_sha256:
        return result
    if flag := find_record_flag(read_record_state(journal, record.serial), result.verdict):
        return result.with_flag(flag[0], f"This is a retry of an earlier test, whose pass no longer holds. {flag[1]}")
    return result


def record_refusal(journal: Journal, registry: ModelRegistry, start: Request, error: MskacnnError) -> None:
    """Journal a refused `start` as `error`, so that no earlier pass or check stays valid.

    That is needed only for a master, and for a serial that was tested before. `start` holds whatever could be parsed
    of the request. A journal failure is logged, not raised.
    """
    extras, serial = Extras(), start.serial.strip()
    with suppress(MessageError):
        extras = Extras.parse(start.extras)
    if not serial or extras.purpose == REPLAY or start.command == Command.MONITOR:
        return
    try:
        plan = next((plan for plan in registry.plans if plan.find_master(serial)), None)
        purpose = MASTER if plan else extras.purpose
        earlier = journal.read_records(_LATEST_ATTEMPT_SQL, {"key": normalize_serial(serial), "purpose": purpose})
        if not (plan or (earlier and purpose == PRODUCTION)):
            return
        with suppress(UnknownModelError):
            plan = named if (named := registry.get(start.model)).find_master(serial) or not plan else plan
        metadata = plan.metadata if plan else earlier[0].read_details().plan
        record = _create_record(generate_part_id(), serial, start.station, extras, metadata)
        record.point_verdicts, record.doubt = _REFUSED_POINT_VERDICTS, str(error)
        if any(_get_refusal_key(one) == _get_refusal_key(record) for one in earlier):
            return  # a VI that retries in a loop must not fill the disk
        if plan:
            _mark_master(record, plan, journal, registry.plans)
        setup = PartSetup((), serial)
        record.details = encode_json(
            AttemptDetails(format_version=DETAILS_VERSION, setup=setup, plan=metadata, error_code=error.code)
        )
        attempt = _count_attempts(journal, record) + 1
        record.outcome = encode_json(Outcome(points={UNKNOWN_POINTS: Verdict.ERROR}, attempt=attempt))
        record.set_result(PartResult.from_error(serial, str(error)))
        journal.write(record)
    except JournalError as journal_error:
        _log.error(f"The refused attempt at {serial} is not in the journal. {journal_error}")


def _get_refusal_key(record: Record) -> tuple[str, str, str]:
    return record.point_verdicts, record.model, record.station


def _mark_master(record: Record, plan: Plan, journal: Journal, served: Sequence[Plan]) -> str:
    """Return the name of a plan that lists the serial of `record` as a master, or "". Only `plan` makes it a check."""
    if record.purpose == REPLAY or not record.serial:
        return ""
    if master := plan.find_master(record.serial):
        record.master_sha256 = compute_master_sha256(master)
    if plan_name := find_master_plan_name(journal, record.serial, (plan, *served)):
        record.purpose = MASTER
    return plan_name


def _count_attempts(journal: Journal, record: Record) -> int:
    """Return the number of the latest attempt with the serial and the purpose of `record`, or 0."""
    statement = f"SELECT ifnull(json_extract(outcome, '$.attempt'), 1) FROM parts {_LATEST_ATTEMPT_SQL}"
    rows = journal.query(statement, {"key": record.serial_key, "purpose": record.purpose}) if record.serial_key else []
    return rows[0][0] if rows else 0


def _create_outcome(record: Record, plan: Plan, points: dict[str, Verdict]) -> Outcome:
    """Return the outcome of an unfinished attempt. The retest rule of `plan` applies to production only."""
    outcome = Outcome(points=points, monotonic_s=time.monotonic() if record.master_sha256 else None)
    if plan.retest != "off" and record.purpose == PRODUCTION:
        outcome.passes, outcome.max_rejections = plan.retest.passes, plan.retest.max_rejections
    return outcome


def _create_record(part_id: str, serial: str, station: str, extras: Extras, plan: PlanMetadata) -> Record:
    return Record(
        part_id=part_id,
        serial=serial,
        station=station,
        lot=extras.lot,
        operator=extras.operator,
        purpose=extras.purpose,
        started_utc=get_utc_timestamp(),
        model=plan.name,
        model_sha256=plan.sha256,
    )
