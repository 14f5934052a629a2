"""Queries of a journal: selected attempts, the history of retested serials, and the yield."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import batched
from typing import Any, NamedTuple

import msgspec

from mskacnn.frozen import Verdict
from mskacnn.journal import records
from mskacnn.journal.database import Journal
from mskacnn.journal.part_record import HistoryRow, RecordState, derive_records, read_history
from mskacnn.journal.records import BAD, GOOD, PRODUCTION, REPLAY, Confirmation, Purpose, encode_json, format_utc
from mskacnn.reports.rows import describe_fault
from mskacnn.text_format import format_list, normalize_serial

_BATCH_SIZE = 200
_IS_LISTED_SQL = "number IN (SELECT value FROM json_each(:numbers))"
_SEARCH_TEXT_SQL = " || ' ' || ".join(("serial", "lot", "operator", "station", "verdict", "fault", "part_id"))
TRUTH_SQL = """ifnull((
    SELECT truth FROM confirmations AS c WHERE c.part_id = parts.part_id
    ORDER BY c.confirmed_utc DESC, c.number DESC LIMIT 1
), '')"""
_SQL_BY_FIELD = {"attempt": "1", "part_verdict": "verdict", "confirmed": TRUTH_SQL}
_SQL_TEST_BY_CONFIRMED = {"yes": "!= ''", "no": "= ''", BAD: f"NOT IN ('', '{GOOD}')"}


class Attempt(NamedTuple):
    part_id: str
    serial: str
    attempt: int  # counts this serial's attempts of this purpose in the whole journal, from 1
    station: str
    started_utc: str
    ended_utc: str
    verdict: str
    label: str
    reason: str
    model: str
    model_sha256: str
    samples_file: str
    part_verdict: str  # the part's record after this attempt
    fault: str
    lot: str
    operator: str
    purpose: Purpose
    confirmed: str  # the part's true condition, or empty


_COLUMNS = ", ".join(_SQL_BY_FIELD.get(name, name) for name in Attempt._fields)


@dataclass(frozen=True, kw_only=True)
class Selection:
    """A filter of attempts, which must match every field that is set. A naive time is UTC."""

    serial: str | None = None  # may hold * and ?
    exact_serial: str | None = None
    station: str | None = None
    lot: str | None = None
    operator: str | None = None
    purpose: Purpose | None = None
    verdict: str | None = None
    model: str | None = None  # the name that it was served under
    confirmed: str | None = None  # yes, no, good, bad (with every fault) or one fault
    part_id: str | None = None
    since: datetime | None = None
    before: datetime | None = None
    words: str = ""  # each must be in the serial, lot, operator, station, verdict, fault or id
    excluded_ids: tuple[str, ...] = ()

    def to_sql(self) -> tuple[str, dict[str, object]]:
        """Return a WHERE condition on the table `parts`, and its named parameters."""
        terms: dict[str, tuple[str, object]] = {
            name: (f"{name} = :{name}", getattr(self, name))
            for name in ("station", "lot", "operator", "purpose", "verdict", "model", "part_id")
        }
        truth_test = _SQL_TEST_BY_CONFIRMED.get(self.confirmed or "", "= :confirmed")
        terms |= {
            "serial": ("serial_key GLOB :serial", self.serial and normalize_serial(self.serial).replace("[", "[[]")),
            "exact_serial": ("serial_key = :exact_serial", self.exact_serial and normalize_serial(self.exact_serial)),
            "confirmed": (f"{TRUTH_SQL} {truth_test}", self.confirmed),
            "since": ("started_utc >= :since", self.since and format_utc(self.since)),
            "before": ("started_utc < :before", self.before and format_utc(self.before)),
        }
        if self.excluded_ids:
            terms["ids"] = "part_id NOT IN (SELECT value FROM json_each(:ids))", encode_json(self.excluded_ids)
        for index, word in enumerate(self.words.split()):
            terms[f"word{index}"] = f"instr(lower({_SEARCH_TEXT_SQL}), lower(:word{index}))", word
        parameters = {name: value for name, (_, value) in terms.items() if value is not None}
        return " AND ".join(terms[name][0] for name in parameters) or "1", parameters


def select_purpose(journal: Journal, selection: Selection) -> Purpose:
    """Return `selection.purpose`; by default production, or replay if `selection` has replays and no production."""

    def has_attempts(purpose: Purpose) -> bool:
        condition, parameters = replace(selection, purpose=purpose).to_sql()
        return bool(journal.query(f"SELECT 1 FROM parts WHERE {condition} LIMIT 1", parameters))

    return selection.purpose or (REPLAY if not has_attempts(PRODUCTION) and has_attempts(REPLAY) else PRODUCTION)


def find_attempts(journal: Journal, selection: Selection, latest: int | None = None) -> list[Attempt]:
    """Return the selected attempts, or only the last `latest`, in insertion order, regardless of the clock."""
    return [attempt for batch in iter_attempt_batches(journal, selection, latest) for attempt in batch]


def iter_attempt_batches(journal: Journal, selection: Selection, latest: int | None = None) -> Iterator[list[Attempt]]:
    """Yield the result of `find_attempts` in batches whose rows fit in SQLite's page cache."""
    condition, parameters = selection.to_sql()
    order = "number" if latest and not parameters else "+number"  # the plus forces an index scan
    limit = -1 if latest is None else latest
    statement = f"SELECT number FROM parts WHERE {condition} ORDER BY {order} DESC LIMIT {limit}"
    ((numbers_json,),) = journal.query(f"SELECT json_group_array(number) FROM ({statement})", parameters)
    numbers = sorted(msgspec.json.decode(numbers_json))
    if latest is not None:
        condition, parameters = _IS_LISTED_SQL, {"numbers": encode_json(numbers)}
    derived_by_id = {
        step.row.part_id: (step.attempt, step.state.verdict.word)
        for step in iter_record_steps(journal, condition, parameters)
    }
    for batch in batched(numbers, _BATCH_SIZE, strict=False):
        listed = {"numbers": encode_json(batch)}
        rows = journal.query(f"SELECT {_COLUMNS} FROM parts WHERE {_IS_LISTED_SQL} ORDER BY number", listed)
        yield [
            attempt._replace(attempt=derived[0], part_verdict=derived[1])
            if (derived := derived_by_id.get(attempt.part_id))
            else attempt
            for attempt in map(Attempt._make, rows)
        ]


class RecordStep(NamedTuple):
    """One attempt, and the record of its part."""

    row: HistoryRow
    attempt: int
    state: RecordState  # after this attempt
    latest_id: str  # of the part's latest attempt
    latest_state: RecordState


def iter_record_steps(journal: Journal, condition: str, parameters: dict[str, Any]) -> Iterator[RecordStep]:
    """Yield the attempts that match the SQL `condition`, if their part has other attempts or a confirmation.

    The record of any other part is the verdict of its one attempt. Purposes count separately.
    """
    is_broad = parameters.keys() <= {"purpose"}  # then reading all serials is faster than filtering them
    key_filter = "1" if is_broad else f"serial_key IN (SELECT serial_key FROM parts WHERE {condition})"
    where = f"""number IN (
        SELECT number FROM parts WHERE serial_key IN (
            SELECT serial_key FROM parts WHERE {key_filter} AND serial_key != '' GROUP BY 1 HAVING COUNT(*) > 1
        ) UNION ALL SELECT number FROM parts WHERE part_id IN (SELECT part_id FROM confirmations) AND {condition}
    )"""
    rows = read_history(journal, where, parameters, selected=condition)
    part_by_id = {row.part_id: row.serial_key or row.number for row in rows}
    histories: dict[str | int, list[HistoryRow]] = defaultdict(list)
    confirmations: dict[str | int, list[Confirmation]] = defaultdict(list)
    for row in rows:
        histories[part_by_id[row.part_id]].append(row)
    for confirmation in journal.read_confirmations(list(part_by_id)):
        confirmations[part_by_id[confirmation.part_id]].append(confirmation)
    for part, history in histories.items():
        for purpose in {row.purpose for row in history if row.is_selected}:
            states = list(derive_records(history, confirmations[part] if purpose == PRODUCTION else (), purpose))
            latest_indexes, latest = [], len(history) - 1  # a reused serial is a new part
            for index in range(len(history) - 1, -1, -1):
                latest_indexes.append(latest)
                latest = index - 1 if history[index].outcome.is_new_part else latest
            steps = [
                step for step in zip(history, states, latest_indexes[::-1], strict=True) if step[0].purpose == purpose
            ]
            for attempt, (row, state, latest) in enumerate(steps, 1):
                if row.is_selected:
                    yield RecordStep(row, attempt, state, history[latest].part_id, states[latest])


class YieldSummary(NamedTuple):
    """The yield of the selected attempts of one purpose. A part is a serial, or an attempt without a serial."""

    attempts_by_verdict: Counter[str]
    parts: int
    passed_first: int  # by the part's first attempt, whether or not that is selected
    passed_last: int  # by the part's present record
    incomplete_serials: tuple[str, ...]  # their last attempt passed, but omitted a point that had not passed
    faults: Counter[str]  # of the attempts that failed
    purpose: Purpose
    not_counted: Counter[str]  # attempts by their purpose

    @staticmethod
    def from_journal(journal: Journal, selection: Selection) -> YieldSummary:
        condition, parameters = selection.to_sql()
        groups = journal.query(
            f"SELECT purpose, verdict, fault, COUNT(*) FROM parts WHERE {condition} GROUP BY 1, 2, 3", parameters
        )
        purpose = select_purpose(journal, selection)
        verdicts, faults, not_counted = Counter[str](), Counter[str](), Counter[str]()
        for row_purpose, verdict, fault, count in groups:
            if row_purpose != purpose:
                not_counted[row_purpose] += count
                continue
            verdicts[verdict] += count
            if verdict == "fail":
                faults[describe_fault(fault)] += count

        steps = list(iter_record_steps(journal, *replace(selection, purpose=purpose).to_sql()))
        last_steps = {step.latest_id: step for step in steps}.values()
        single_pass_count = verdicts["pass"] - sum(step.row.verdict == "pass" for step in steps)
        return YieldSummary(
            verdicts,
            verdicts.total() - len(steps) + len(last_steps),
            single_pass_count + sum(step.state.is_first_pass for step in last_steps),
            single_pass_count + sum(step.latest_state.verdict == Verdict.PASS for step in last_steps),
            tuple(step.row.serial for step in last_steps if _is_incomplete(step)),
            faults,
            purpose,
            not_counted,
        )

    @property
    def notes(self) -> list[str]:
        """The caveats to show with the yield."""
        labels = records.LABEL_BY_PURPOSE
        notes = [] if self.purpose == PRODUCTION else [f"These are {labels[self.purpose]}, not production."]
        if excluded := [f"{labels[purpose]}: {count:,}" for purpose, count in self.not_counted.items()]:
            notes.append(f"Not counted are {', '.join(excluded)}.")
        if self.incomplete_serials:
            serials = format_list(self.incomplete_serials)
            notes.append(f"Not good, because a point that did not pass was not tested again: {serials}.")
        return notes

    def format_summary(self) -> str:
        if not self.parts:
            return " ".join(self.notes) if self.not_counted else "No attempt matches."
        counts = self.attempts_by_verdict
        breakdown = ", ".join(f"{counts[verdict.word]:,} {verdict.word}" for verdict in Verdict if counts[verdict.word])
        totals = (
            f"Attempts: {counts.total():,} ({breakdown}). Parts: {self.parts:,}. "
            f"First-pass yield {self.passed_first / self.parts:.1%} ({self.passed_first:,}), "
            f"final yield {self.passed_last / self.parts:.1%} ({self.passed_last:,})."
        )
        return " ".join([totals, *self.notes])


def _is_incomplete(step: RecordStep) -> bool:
    """Return whether every point of the attempt passed, and its part lacks a pass at another point."""
    source_id = step.latest_state.source_id
    is_measured_pass = set(step.row.outcome.points.values()) == {Verdict.PASS}
    is_latest = step.row.part_id == step.latest_id != source_id
    return is_measured_pass and is_latest and bool(source_id) and step.latest_state.verdict != Verdict.PASS
