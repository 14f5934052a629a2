"""Conversion of the released journal formats. The rows of format 1 stored three messages of the socket protocol."""

import sqlite3
import struct
from collections.abc import Callable
from typing import Any

import msgspec

from mskacnn.frozen import Verdict
from mskacnn.journal.records import (
    MASTER,
    PRODUCTION,
    REPLAY,
    AttemptDetails,
    EndRequest,
    Outcome,
    build_upload_digest,
    encode_json,
)
from mskacnn.scoring import PartSetup, PlanMetadata, Signal, combine_verdicts
from mskacnn.scoring.setup import decode_trim, parse_step, recover_sample_rate
from mskacnn.text_format import normalize_serial

_DROPPED_COLUMNS = ("start_request", "end_request", "end_reply")
_DETAILS = f"convert_details(model, model_sha256, {', '.join(_DROPPED_COLUMNS)})"
_FORMAT_2_COLUMNS = {  # each as SQL on a row of format 1
    "lot": "''",
    "operator": "''",
    "purpose": f"'{PRODUCTION}'",
    "fault": "CASE verdict WHEN 'fail' THEN label ELSE '' END",
    "point_verdicts": f"convert_point_verdicts(channels, CASE channels WHEN '[]' THEN {_DETAILS} END)",
    "details": _DETAILS,
}
_FORMAT_3_COLUMNS = {  # each as SQL on a row of format 2
    "serial_key": "normalize_serial(serial)",
    # The purpose alone does not show that the plan listed this master.
    "master_sha256": f"""CASE WHEN purpose = '{MASTER}' AND json_extract(details, '$.plan.part_number') != '' AND (
        json_extract(details, '$.is_master_met') OR verdict = 'error' OR instr(reason, 'The master check failed')
    ) THEN model_sha256 ELSE '' END""",
    "outcome": "convert_outcome(point_verdicts, channels, doubt)",
}
_FINISH_FORMAT_3 = (
    "DROP INDEX IF EXISTS parts_by_time",
    "DROP INDEX IF EXISTS parts_in_brief",
    """UPDATE parts SET outcome = json_set(outcome, '$.attempt', counted.attempt) FROM (
        SELECT number, row_number() OVER (PARTITION BY serial_key, purpose ORDER BY number) AS attempt
        FROM parts WHERE serial_key != ''
    ) AS counted WHERE counted.number = parts.number AND counted.attempt > 1""",
    f"""INSERT OR IGNORE INTO digests SELECT value, part_id FROM parts, json_each(details, '$.checksums')
        WHERE purpose != '{REPLAY}' AND channels != '[]' ORDER BY number""",
    """INSERT OR IGNORE INTO digests
        SELECT build_upload_digest(model_sha256, json_extract(details, '$.upload.sha256')), part_id FROM parts
        WHERE json_extract(details, '$.upload') IS NOT NULL AND channels != '[]' ORDER BY number""",
)


def create_converting_view(database: sqlite3.Connection, version: int) -> None:
    """Show the table `parts` of format `version` in the present format. An older server may still be writing it."""
    _register_functions(database)
    source = "main.parts"
    for columns in (_FORMAT_2_COLUMNS, _FORMAT_3_COLUMNS)[version - 1 :]:
        source = f"(SELECT *, {', '.join(f'{sql} AS {name}' for name, sql in columns.items())} FROM {source})"
    database.execute(f"CREATE TEMP VIEW parts AS SELECT * FROM {source}")


def convert_tables(database: sqlite3.Connection, version: int) -> None:
    """Convert format `version` in the caller's transaction. In place, so a user's indexes, views and triggers stay."""
    _register_functions(database)
    if version == 1:
        _add_columns(database, _FORMAT_2_COLUMNS, dropped=_DROPPED_COLUMNS)
    _add_columns(database, _FORMAT_3_COLUMNS)
    for statement in _FINISH_FORMAT_3:
        database.execute(statement)


def _register_functions(database: sqlite3.Connection) -> None:
    for function in (convert_details, convert_point_verdicts, convert_outcome, normalize_serial, build_upload_digest):
        database.create_function(function.__name__, -1, function, deterministic=True)


def _add_columns(database: sqlite3.Connection, sql_by_column: dict[str, str], dropped: tuple[str, ...] = ()) -> None:
    for name in sql_by_column:
        database.execute(f"ALTER TABLE parts ADD COLUMN {name} TEXT NOT NULL DEFAULT ''")
    assignments = sql_by_column | dict.fromkeys(dropped, "x''")
    database.execute(f"UPDATE parts SET {', '.join(f'{name} = {sql}' for name, sql in assignments.items())}")
    for name in dropped:
        database.execute(f"ALTER TABLE parts DROP COLUMN {name}")


class _Format2Point(msgspec.Struct):
    name: str
    verdict: Verdict
    doubt: str = ""
    signal_fault: str = ""


def convert_outcome(point_verdicts: str, channels: str, doubt: str) -> str:
    """Return the `Outcome` of an attempt that has no cause. A retest is the part's, unless something was in doubt."""
    verdicts = msgspec.json.decode(point_verdicts, type=dict[str, Verdict])
    rejected = tuple(
        point.name
        for point in msgspec.json.decode(channels, type=list[_Format2Point])
        if point.verdict == Verdict.FAIL
        or (point.verdict == Verdict.RETEST and not (doubt or point.doubt or point.signal_fault))
    )
    is_rejection = combine_verdicts(verdicts.values()) in {verdicts[name] for name in rejected}
    return encode_json(Outcome(points=verdicts, rejected=rejected, is_rejection=is_rejection))


class _Format1Reader:
    """A reader of the stored messages' layout, independent of later changes to the protocol."""

    def __init__(self, data: bytes) -> None:
        self._data, self._offset = data, 0

    def unpack(self, layout: str) -> tuple[Any, ...]:
        values = struct.unpack_from(f">{layout}", self._data, self._offset)
        self._offset += struct.calcsize(f">{layout}")
        return values

    def read_counted(self, type_code: str) -> tuple[Any, ...]:
        return self.unpack(f"{self.unpack('I')[0]}{type_code}")

    def read_text(self) -> str:
        return self.read_counted("s")[0].decode()

    def read_array(self, read_item: Callable[[], Any]) -> tuple[Any, ...]:
        return tuple(read_item() for _ in range(self.unpack("I")[0]))


def convert_details(model: str, model_sha256: str, start_request: bytes, end_request: bytes, end_reply: bytes) -> str:
    setup, first_sample, _ = _read_request(start_request)
    plan = PlanMetadata(name=model, sha256=model_sha256)
    details = AttemptDetails(format_version=2, setup=setup, plan=plan, first_sample=first_sample)
    if end_request:
        end = _read_request(end_request)[2]
        details.sample_counts = end.sample_counts
        if end_reply:
            details.ending = end
            _read_reply(end_reply, details)
    return encode_json(details)


def convert_point_verdicts(channels: str, details: str | None) -> str:
    if details:
        return encode_json(msgspec.json.decode(details, type=AttemptDetails).build_error_verdicts())
    return encode_json({point["name"]: point["verdict"] for point in msgspec.json.decode(channels)})


def _read_request(data: bytes) -> tuple[PartSetup, int, EndRequest]:
    reader = _Format1Reader(data)
    unpack, text = reader.unpack, reader.read_text
    _, request_id, _ = unpack("iqi")
    _, _, serial, _ = (text() for _ in range(4))
    channels = reader.read_array(lambda: (text(), *unpack("d"), text(), *unpack("d")))
    rpm, start_s, stop_s, simulated = unpack("ddd?")
    doubt, sample_counts, (_, first_sample) = text(), reader.read_counted("q"), unpack("iq")
    signals = tuple(
        Signal(
            name=name,
            step=parse_step(name),
            sample_rate_hz=recover_sample_rate(dt) if dt > 0 else 0.0,
            unit=unit or None,
            sensitivity_mv_per_g=sensitivity or None,
            rpm=rpm or None,
            simulated=simulated,
        )
        for name, dt, unit, sensitivity in channels
    )
    setup = PartSetup(signals, serial, *decode_trim(start_s, stop_s))
    return setup, first_sample, EndRequest(request_id, sample_counts, doubt)


def _read_reply(data: bytes, details: AttemptDetails) -> None:
    reader = _Format1Reader(data)
    unpack, text, array, counted = reader.unpack, reader.read_text, reader.read_array, reader.read_counted
    details.error_code = unpack("iq?i")[-1]
    text(), text(), unpack("i"), text()  # the error's source, the part's id, its verdict and its reason
    array(lambda: (text(), unpack("i"), text(), text(), unpack("dqqdd"), counted("d")))  # `channels`
    windows = array(lambda: (*unpack("iqqiid"), counted("d")))
    origin = details.first_sample
    details.last_windows = tuple((index, start - origin, stop - origin, *rest) for index, start, stop, *rest in windows)
    for name, sha256, rate_hz, window_samples, unit, good_class, classes in array(
        lambda: (text(), text(), *unpack("di"), text(), text(), array(text))
    ):
        details.plan = PlanMetadata(
            name=name,
            sha256=sha256,
            sample_rate_hz=rate_hz,
            window_samples=window_samples,
            unit=unit,
            good_class=good_class,
            classes=classes,
        )
