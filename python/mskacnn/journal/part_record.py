"""A part's record, derived from its attempts and confirmations. Every reply, page, yield and command uses it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

from mskacnn.decision.faults import UNKNOWN_FAULT
from mskacnn.frozen import Verdict
from mskacnn.journal.database import Journal
from mskacnn.journal.records import (
    BAD,
    GOOD,
    MASTER,
    PRODUCTION,
    UNKNOWN_POINTS,
    Confirmation,
    Outcome,
    Purpose,
    Record,
)
from mskacnn.scoring import combine_verdicts
from mskacnn.text_format import format_count, normalize_serial

_RESTART_REMEDY = "If it was repaired, test it with rework=true, or confirm it as good."
# The attempts before the latest restart cannot change the record, so a reused serial does not slow a verdict.
_SINCE_RESTART_SQL = """serial_key = :key AND number >= ifnull((
    SELECT number FROM parts WHERE serial_key = :key AND json_extract(outcome, '$.starts_again')
    ORDER BY number DESC LIMIT 1
), 0)"""


class HistoryRow(Struct, array_like=True, gc=False):
    """The columns of one attempt that its part's record depends on."""

    number: int
    part_id: str
    serial: str
    serial_key: str
    purpose: Purpose
    model: str
    verdict: str
    fault: str
    outcome: Outcome
    is_ended: int
    is_selected: int


class RecordState(NamedTuple):
    """The record of a part after one of its attempts, and after the confirmations that follow that attempt."""

    verdict: Verdict = Verdict.ERROR
    reason: str = "The journal has no production attempt at this serial."  # why it is no pass, and the remedy
    fault: str = ""
    source_id: str = ""  # the attempt whose own verdict this is, if any
    confirmed: str = ""
    is_tested: bool = False
    is_final: bool = False  # no further attempt can change the verdict
    is_first_pass: bool = False  # every point passed the first time that it was tested
    was_accepted: bool = False  # the record was a pass when the attempt ended


class _PointState(NamedTuple):
    verdict: Verdict  # as measured
    attempt: HistoryRow
    pass_count: int | None = None  # consecutive passes since a rejection; None if no more are needed
    is_excused: bool = False  # the part was confirmed as good since

    @property
    def effective_verdict(self) -> Verdict:
        return Verdict.RETEST if self.verdict == Verdict.PASS and self.pass_count is not None else self.verdict


class _RecordBuilder:
    """The state of `derive_records`. A point is identified by its served model's name and its own."""

    def __init__(self) -> None:
        self._points: dict[tuple[str, str], _PointState] = {}
        self._first_verdicts: dict[tuple[str, str], Verdict] = {}
        self._rejection_count, self._truth = 0, ""
        self._is_tested = self._is_final = self._is_tested_since_confirmation = False

    def add_attempt(self, attempt: HistoryRow) -> None:
        outcome = attempt.outcome
        if outcome.starts_again:
            self._points, self._rejection_count, self._is_final, self._truth = {}, 0, False, ""
        if outcome.is_new_part:
            self._first_verdicts = {}
        if not outcome.repeated:
            self._points = {key: point for key, point in self._points.items() if not point.is_excused}
            self._points.pop((attempt.model, UNKNOWN_POINTS), None)  # a refusal counts until the next measurement
        self._is_tested = self._is_tested_since_confirmation = True
        is_pass = combine_verdicts(outcome.points.values()) == Verdict.PASS
        for name, verdict in outcome.points.items():
            key = attempt.model, name
            if name != UNKNOWN_POINTS:
                self._first_verdicts.setdefault(key, verdict)
            previous = self._points.get(key)
            if name in outcome.rejected or (previous and name in outcome.repeated):
                continue  # samples that are sent again prove nothing new
            if previous and not attempt.is_ended and attempt.number <= previous.attempt.outcome.latest_number:
                continue  # the previous attempt ended after this one started, so it is the latest result
            pass_count = previous.pass_count if previous else None
            if is_pass and pass_count is not None:
                pass_count = pass_count + 1 if pass_count + 1 < outcome.passes else None
            self._points[key] = _PointState(verdict, attempt, pass_count)
        if is_pass and not outcome.repeated and self._truth not in ("", GOOD):
            self._rejection_count += 1  # so that the retests of a part that was confirmed as bad end too
        self.add_rejections(attempt)

    def add_rejections(self, attempt: HistoryRow) -> None:
        outcome, is_new = attempt.outcome, False
        for name in outcome.rejected:
            previous = self._points.get((attempt.model, name))
            is_new |= name not in outcome.repeated or previous is None or previous.pass_count != 0
            self._points[attempt.model, name] = _PointState(outcome.points[name], attempt, pass_count=0)
        self._rejection_count += is_new and outcome.is_rejection
        self._is_final |= 0 < outcome.max_rejections <= self._rejection_count

    def add_confirmation(self, truth: str) -> None:
        self._truth, self._is_tested_since_confirmation = truth, False
        if truth == GOOD:
            self._rejection_count, self._is_final = 0, False
            for key, point in self._points.items():
                self._points[key] = _PointState(point.verdict, point.attempt, is_excused=point.verdict != Verdict.PASS)

    def build_state(self) -> RecordState:
        if not self._is_tested:
            return RecordState(confirmed=self._truth)
        verdict = combine_verdicts(point.effective_verdict for point in self._points.values())
        reason = fault = source_id = ""
        if deciding := [item for item in self._points.items() if item[1].effective_verdict == verdict]:
            (model, name), point = max(deciding, key=lambda item: item[1].attempt.number)
            if point.verdict != verdict:
                reason = (
                    f"The part was rejected before, so it must pass {point.attempt.outcome.passes} times in a row. "
                    "Test it again."
                )
            else:
                fault = point.attempt.fault
                source_id = point.attempt.part_id if point.attempt.verdict == verdict.word else ""
                reason = f"Its latest result at {name or 'all points'} with {model} is {verdict.word}."
                reason += "" if verdict == Verdict.PASS else f" Test it there again. {_RESTART_REMEDY}"
        is_bad = self._truth not in ("", GOOD)
        is_condemned = is_bad and (self._is_final or not self._is_tested_since_confirmation)
        if is_condemned and (verdict != Verdict.FAIL or self._is_final):
            verdict, fault, source_id = Verdict.FAIL, UNKNOWN_FAULT if self._truth == BAD else self._truth, ""
        elif self._is_final:
            verdict, source_id = Verdict.FAIL, ""
            reason = f"The part was rejected {format_count(self._rejection_count, 'time')}, which is final. "
            reason += _RESTART_REMEDY
        elif is_bad and verdict == Verdict.PASS:
            verdict, source_id = Verdict.RETEST, ""
        if is_bad and not source_id:
            reason = f"The part was confirmed as {self._truth}. {_RESTART_REMEDY}"
        is_first_pass = set(self._first_verdicts.values()) == {Verdict.PASS}
        return RecordState(verdict, reason, fault, source_id, self._truth, True, self._is_final, is_first_pass)


def derive_records(
    history: Sequence[HistoryRow],
    confirmations: Sequence[Confirmation],
    purpose: Purpose = PRODUCTION,
    first_index: int = 0,
) -> Iterator[RecordState]:
    """Yield the record of one part after each attempt in `history`, from `first_index` on. The last is the present one.

    `history` is in the order of the starts, and `confirmations` in the order in which they were found. Only attempts
    of `purpose` count, except that a rejection as a master also counts against a production part.
    """
    index_by_id = {attempt.part_id: index for index, attempt in enumerate(history)}
    confirmed_by_index: dict[int, list[tuple[int, str]]] = defaultdict(list)
    position = 0
    for (_, truth), rows in groupby(confirmations, lambda row: (row.confirmed_utc, row.truth)):
        attempt_index = max(index_by_id[row.part_id] for row in rows)
        position = max(position, attempt_index)  # never before a confirmation that was found earlier
        confirmed_by_index[position].append((attempt_index, truth))
    builder, restart_index = _RecordBuilder(), 0
    for index, attempt in enumerate(history):
        if attempt.purpose == purpose:
            builder.add_attempt(attempt)
            restart_index = index if attempt.outcome.starts_again else restart_index
        elif (attempt.purpose, purpose) == (MASTER, PRODUCTION):
            builder.add_rejections(attempt)
        state = builder.build_state() if index >= first_index else None
        truths = [truth for attempt_index, truth in confirmed_by_index.get(index, ()) if attempt_index >= restart_index]
        for truth in truths:
            builder.add_confirmation(truth)
        if state:
            yield (builder.build_state() if truths else state)._replace(was_accepted=state.verdict == Verdict.PASS)


def read_history(journal: Journal, where: str, parameters: dict[str, Any], selected: str = "1") -> list[HistoryRow]:
    """Return the attempts that match the SQL `where`, oldest first. The SQL `selected` gives `is_selected`."""
    # One JSON string, since fetching rows would contend with the stations' threads for the GIL once per row.
    statement = f"""SELECT json_group_array(
        json_array(
            number, part_id, serial, serial_key, purpose, model, verdict, fault, json(outcome), ended_utc != '',
            {selected}
        )
    ) FROM parts WHERE {where}"""
    rows = msgspec.json.decode(journal.query(statement, parameters)[0][0], type=list[HistoryRow])
    return sorted(rows, key=lambda row: row.number)


def read_record_state(journal: Journal, serial: str, ending: Record | None = None) -> RecordState:
    """Return the present record of `serial`. `ending` is an attempt whose outcome is about to be written."""
    key = normalize_serial(serial)
    history = read_history(journal, _SINCE_RESTART_SQL, {"key": key}) if key else []
    for row in history:
        if ending and row.part_id == ending.part_id:
            row.outcome, row.verdict, row.fault = ending.read_outcome(), ending.verdict, ending.fault
            row.is_ended = True
    confirmations = journal.read_confirmations([row.part_id for row in history])
    return next(derive_records(history, confirmations, first_index=len(history) - 1), RecordState())


def find_record_flag(state: RecordState, verdict: Verdict) -> tuple[str, str] | None:
    """Return the rule table's flag and its reason, if the record `state` does not allow a station to get `verdict`."""
    if state.is_final and verdict in (Verdict.PASS, Verdict.RETEST):
        return "record_failed", state.reason
    if state.is_tested and verdict == Verdict.PASS != state.verdict:
        return "record_pending", state.reason
    return None
