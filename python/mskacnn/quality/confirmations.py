"""Confirmations of what parts really were (append-only; no verdict changes), and the error rates that they give."""

import csv
import logging
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Meta, Struct

from mskacnn.bearings import CLASSES, NORMAL
from mskacnn.errors import ConfirmationError
from mskacnn.frozen import Verdict
from mskacnn.journal.database import Journal
from mskacnn.journal.queries import TRUTH_SQL, Selection, iter_record_steps, select_purpose
from mskacnn.journal.records import BAD, GOOD, Confirmation, encode_json, format_utc, get_utc_timestamp
from mskacnn.recordings.contents import UnreadableError
from mskacnn.recordings.conventions import normalize_key
from mskacnn.recordings.manifest import MAX_MANIFEST_BYTES, find_builtin_class, normalize_spelling
from mskacnn.scoring.metrics import compute_part_rates
from mskacnn.text_format import format_list, normalize_serial

_log = logging.getLogger(__name__)

_Text = Annotated[str, Meta(max_length=2048)]
_DEFAULT_DATES = (datetime(2000, 1, 1), datetime(2004, 3, 2, 1))
_TRUTH_BY_SYNONYM = dict.fromkeys((NORMAL, "ok", "pass"), GOOD) | dict.fromkeys(("nok", "not_ok", "ng", "fail"), BAD)
_COLUMN_BY_HEADER = {
    "serial": "serial",
    "serialnumber": "serial",
    "partid": "part_id",
    "confirmed": "truth",
    "truth": "truth",
    "by": "by",
    "confirmedby": "by",
    "when": "when",
    "note": "note",
}
# The verdicts from worst to best, by whether the part is good.
_WORST_FIRST = {True: ("fail", "retest", "pass", "error"), False: ("pass", "retest", "fail", "error")}


class Inspection(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """What a person found a part to be. It names the part by its serial, or one attempt by its id."""

    serial: _Text = ""
    part_id: _Text = ""
    truth: Annotated[_Text, Meta(description="`good`, `bad`, or a fault that the served model knows.")]
    by: Annotated[_Text, Meta(description="Who found it.")]
    when: Annotated[_Text, Meta(description="ISO 8601, and UTC without a zone. By default now.")] = ""
    note: _Text = ""


def normalize_truth(text: str) -> str:
    """Return the canonical spelling of a truth such as `Good`, `OK` or `Inner race`."""
    name = find_builtin_class(text) or normalize_spelling(text)
    return _TRUTH_BY_SYNONYM.get(name, name)


class _Attempt(NamedTuple):
    part_id: str
    serial_key: str
    started_utc: str
    starts_again: bool


type _AttemptsByPart = dict[tuple[str, str], list[_Attempt]]  # by ("serial", normalized serial) and by ("id", id)


def confirm_parts(
    journal: Journal, inspections: Sequence[tuple[str, Inspection]], saved_utc: datetime | None = None
) -> list[Confirmation]:
    """Store `(origin, inspection)` pairs, and return the confirmations that were new.

    `saved_utc` is when the file that holds them was saved, if they come from one. If any pair is invalid,
    `ConfirmationError` names its `origin`, and nothing is stored.
    """
    attempts_by_part = _find_attempts(journal, [inspection for _, inspection in inspections])
    truths = _find_known_truths(journal)
    stored: dict[str, list[Confirmation]] = defaultdict(list)  # by attempt
    part_ids = {attempt.part_id for attempts in attempts_by_part.values() for attempt in attempts}
    for confirmation in journal.read_confirmations(list(part_ids)):
        stored[confirmation.part_id].append(confirmation)
    added: list[Confirmation] = []
    truth_by_finding: dict[tuple[str, str], str] = {}
    now_utc = get_utc_timestamp()
    for origin, inspection in inspections:
        try:
            truth = _validate_truth(inspection, truths)
            attempts = _get_named_attempts(inspection, attempts_by_part)
            if truth_by_finding.setdefault((attempts[-1].part_id, inspection.when), truth) != truth:
                raise UnreadableError("an earlier row says something else about the same part. Keep one of them.")
            known = [row for attempt in attempts for row in stored[attempt.part_id]]
            # If a time is not exact, `good` gets the earliest and a fault the latest, so that no doubt clears a fault.
            if inspection.when:
                earliest_utc, latest_utc = _parse_past_time(inspection.when)
            else:  # it is the newest finding, even if the clock was set back
                latest_utc = max(now_utc, attempts[-1].started_utc, *(row.confirmed_utc for row in known))
                earliest_utc = min(format_utc(saved_utc), latest_utc) if saved_utc else latest_utc
            found_utc = earliest_utc if truth == GOOD else latest_utc
            attempts = _select_earlier_attempts(attempts, found_utc, latest_utc)
        except UnreadableError as error:
            raise ConfirmationError(f"{origin}: {error} Nothing was recorded.") from error
        finding = Confirmation("", truth, inspection.by.strip(), found_utc, inspection.note)
        if inspection.when and any((row.truth, row.confirmed_utc) == (truth, found_utc) for row in known):
            continue
        if saved_utc and not inspection.when and any(_may_be_same_finding(finding, row) for row in known):
            if max(reversed(known), key=lambda row: row.confirmed_utc).truth != truth:
                _log.warning(f"{origin}: was imported before, and corrected since. If it is new, give its `when`.")
            continue
        for part_id, previous in _select_covered_attempts(attempts, stored, found_utc):
            row = msgspec.structs.replace(finding, part_id=part_id)
            if inspection.when or not previous or row != msgspec.structs.replace(previous, confirmed_utc=found_utc):
                stored[part_id].append(row)
                added.append(row)
    journal.add_confirmations(added)
    return added


def _find_known_truths(journal: Journal) -> list[str]:
    """Return the built-in truths and the served models' faults. Any other may be a mistyped `good`, and is invalid."""
    rows = journal.query(
        """SELECT DISTINCT value FROM parts, json_each(details, '$.plan.classes') WHERE number IN (
            SELECT MAX(number) FROM parts GROUP BY model
        ) AND value != json_extract(details, '$.plan.good_class')""",
        {},
    )
    return list_truths([name for (name,) in rows])


def list_truths(faults: Sequence[str]) -> list[str]:
    """Return `good`, `bad`, the built-in faults and `faults`, normalized and without duplicates."""
    return list(dict.fromkeys(map(normalize_truth, [GOOD, BAD, *CLASSES, *faults])))


def read_inspections(path: Path, defaults: Mapping[str, str], encoding: str) -> Iterator[tuple[str, Inspection]]:
    """Yield `(origin, inspection)` for each CSV row that has a truth. `defaults` fills the empty cells, by field name.

    Raises `ConfirmationError` if the file is unreadable, too large, or has no header row.
    """
    from mskacnn.recordings.tables import parse_table

    try:
        if path.stat().st_size > MAX_MANIFEST_BYTES:
            raise UnreadableError("is over 128 MB. Split it into smaller files.")
        rows = parse_table(
            path.read_bytes(),
            lambda cell: _COLUMN_BY_HEADER.get(normalize_key(cell), cell),
            lambda names: "truth" in names and not names.isdisjoint(("serial", "part_id")),
            encoding,
        )
        if rows is None:
            raise UnreadableError("has no header row with the columns serial and confirmed. Save it as CSV with one.")
        for line_number, cells in rows:
            if cells["truth"]:
                fields = {name: cells[name] for name in Inspection.__struct_fields__ if cells.get(name)}
                yield f"{path}, line {line_number}", Inspection(**{**defaults, **fields})
    except OSError as error:
        raise ConfirmationError(f"{path}: cannot be opened ({error.strerror}). Check the path.") from error
    except (UnreadableError, csv.Error) as error:
        raise ConfirmationError(f"{path}: {error}") from error


def _find_attempts(journal: Journal, inspections: list[Inspection]) -> _AttemptsByPart:
    """Return the attempts that `inspections` name, oldest first."""
    statement = """SELECT part_id, serial_key, started_utc, json_extract(outcome, '$.starts_again') FROM parts
        WHERE serial_key IN (SELECT value FROM json_each(:keys)) OR part_id IN (SELECT value FROM json_each(:ids))
        ORDER BY number"""
    keys = [key for one in inspections if (key := normalize_serial(one.serial)) and not one.part_id]
    ids = [inspection.part_id.strip() for inspection in inspections if inspection.part_id]
    attempts_by_part = defaultdict(list)
    for attempt in map(_Attempt._make, journal.query(statement, {"keys": encode_json(keys), "ids": encode_json(ids)})):
        attempts_by_part["id", attempt.part_id].append(attempt)
        if attempt.serial_key:
            attempts_by_part["serial", attempt.serial_key].append(attempt)
    return attempts_by_part


def _get_named_attempts(inspection: Inspection, attempts_by_part: _AttemptsByPart) -> list[_Attempt]:
    if part_id := inspection.part_id.strip():
        if attempts := attempts_by_part.get(("id", part_id)):
            return attempts
        raise UnreadableError(f"the journal has no attempt with the id {part_id!r}. Find it with `audit`.")
    if attempts := attempts_by_part.get(("serial", normalize_serial(inspection.serial))):
        return attempts
    raise UnreadableError(
        f"the journal has no attempt at the serial {inspection.serial.strip()!r}. Find it with `audit`. "
        "A spreadsheet drops leading zeros, unless the column is text."
    )


def _select_earlier_attempts(attempts: list[_Attempt], found_utc: str, latest_utc: str) -> list[_Attempt]:
    """Return those of `attempts` that started by `found_utc`, or if there are none, by `latest_utc`."""
    for limit_utc in (found_utc, latest_utc):
        if earlier := [attempt for attempt in attempts if attempt.started_utc <= limit_utc]:
            return earlier
    raise UnreadableError(
        f"it was found at {latest_utc}, and the part was not tested before {attempts[0].started_utc}. "
        "Correct the time. Without a zone it is UTC."
    )


def _select_covered_attempts(
    attempts: list[_Attempt], stored: dict[str, list[Confirmation]], found_utc: str
) -> list[tuple[str, Confirmation | None]]:
    """Return the id and the previous confirmation of each attempt that a finding at `found_utc` applies to.

    Those are the attempts since the last rework and the last confirmation, so a repaired part can be bad and then good.
    If there are none, the finding corrects the last confirmation.
    """
    first_index = max((index for index, attempt in enumerate(attempts) if attempt.starts_again), default=0)
    pairs = []
    for attempt in attempts[first_index:]:
        earlier = [row for row in reversed(stored[attempt.part_id]) if row.confirmed_utc <= found_utc]
        pairs.append((attempt.part_id, max(earlier, key=lambda row: row.confirmed_utc, default=None)))
    if (latest := pairs[-1][1]) is None:
        return pairs[max((index + 1 for index, (_, row) in enumerate(pairs) if row), default=0) :]
    return [(part_id, row) for part_id, row in pairs if row is None or row.confirmed_utc == latest.confirmed_utc]


def _validate_truth(inspection: Inspection, truths: Sequence[str]) -> str:
    if not inspection.by.strip():
        raise UnreadableError("it does not say who confirmed the part. Give a name in `by`.")
    if (truth := normalize_truth(inspection.truth)) not in truths:
        raise UnreadableError(
            f"{inspection.truth!r} is not one of {format_list(truths)}. For another fault, give bad and a note."
        )
    return truth


@lru_cache(maxsize=1024)  # a long file has few distinct dates
def _parse_past_time(text: str) -> tuple[str, str]:
    """Return the earliest and the latest UTC timestamp that `text` can mean. They differ for a date without a time.

    The date may be in any locale's format. With dots the day is first, and slashes allow either order.
    """
    from dateutil.parser import parse

    text = text.strip()
    day_orders = [False] if re.match(r"\d{4}", text) else [True] if re.match(r"\d+\.", text) else [False, True]
    try:
        # With two defaults, a missing year, month or day gives more than one date, and a missing hour two times.
        parsed = {parse(text, dayfirst=order, default=date) for order in day_orders for date in _DEFAULT_DATES}
        time, *others = sorted(candidate if candidate.tzinfo else candidate.replace(tzinfo=UTC) for candidate in parsed)
        is_unique = all(other.date() == time.date() for other in others)
        if is_unique and time.year >= 1970 and time < datetime.now(UTC) + timedelta(days=1):
            return format_utc(time), format_utc(time + timedelta(days=1, milliseconds=-1) if others else time)
    except ValueError, OverflowError:
        pass
    raise UnreadableError(f"{text!r} is not a past date, or can be read in two ways. Write it like 2026-10-12T06:00.")


def _may_be_same_finding(new: Confirmation, stored: Confirmation) -> bool:
    """Return whether a file's row without a time may be `stored` again. Any earlier `good` may be."""
    is_same_source = (new.confirmed_by, new.note) == (stored.confirmed_by, stored.note)
    return new.truth == stored.truth and (is_same_source or new.truth == GOOD)


def compute_confirmed_rates(journal: Journal, selection: Selection) -> dict[str, dict[str, Any]]:
    """Return the escape, false reject and retest rates. Each selected part counts once, by its worst verdict."""
    selection = replace(selection, purpose=select_purpose(journal, selection), confirmed=selection.confirmed or "yes")
    condition, parameters = selection.to_sql()
    if selection.confirmed != "no":
        condition += " AND part_id IN (SELECT part_id FROM confirmations)"  # redundant, but makes the query much faster
    statement = f"""SELECT json_group_array(json_array(part_id, serial_key, verdict, {TRUTH_SQL} = '{GOOD}'))
        FROM parts WHERE {condition}"""
    attempts = msgspec.json.decode(journal.query(statement, parameters)[0][0], type=list[tuple[str, str, str, int]])
    if not attempts:
        return {}
    # One sensor's pass does not accept a part whose other sensor has failed.
    overruled_ids = {
        step.row.part_id
        for step in iter_record_steps(journal, condition, parameters)
        if step.row.verdict == "pass" and not step.state.was_accepted
    }
    worst_ranks: dict[tuple[str, bool], int] = {}
    for part_id, serial, verdict, is_good in attempts:
        if part_id not in overruled_ids:
            part, rank = (serial or part_id, bool(is_good)), _WORST_FIRST[bool(is_good)].index(verdict)
            worst_ranks[part] = min(rank, worst_ranks.get(part, rank))
    verdicts: dict[bool, list[Verdict | None]] = {True: [], False: []}
    for (_, is_good), rank in worst_ranks.items():
        verdicts[is_good].append(Verdict[_WORST_FIRST[is_good][rank].upper()])
    return compute_part_rates(verdicts[True], verdicts[False])


def describe_rates(rates: dict[str, dict[str, Any]]) -> list[str]:
    """Format the result of `compute_confirmed_rates` as one sentence per rate."""
    labels = {
        "escapes": ("Escapes", "bad parts passed"),
        "false_rejects": ("False rejects", "good parts failed"),
        "retests_of_good": ("Needless retests", "good parts got retest"),
    }
    lines = []
    for name, (title, description) in labels.items():
        if (rate := rates.get(name)) and rate["parts"]:
            low, high = rate["interval_95"]
            interval = f"95% interval {low:.1%} to {high:.1%}"
            lines.append(f"{title}: {rate['count']:,} of {rate['parts']:,} confirmed {description} ({interval}).")
    return lines and [*lines, "These rates hold for the line only if the confirmed parts were picked at random."]
