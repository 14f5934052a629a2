"""A station's state, derived from its master checks in the journal and from the plans that are served."""

import hashlib
import time
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from mskacnn.journal.database import Journal
from mskacnn.journal.records import Record, format_utc
from mskacnn.scoring import Plan
from mskacnn.scoring.plan import Master
from mskacnn.text_format import normalize_serial

_CLOCK_TOLERANCE_S = 300
_WARNING_FRACTION = 0.1  # of the interval between two checks
_MASTER_SQL = "station = :station AND +serial_key = :key AND json_extract(details, '$.plan.part_number') = :part_number"


class StationState(Struct, frozen=True, kw_only=True):
    """Whether a station may pass parts now, and if not, what to do."""

    station: str
    can_pass: bool = True
    can_fail: Annotated[bool, Meta(description="False after a failed check, since the sensor may be wrong.")] = True
    reason: Annotated[str, Meta(description="Why no part can pass, and what to do. Otherwise empty.")] = ""
    notices: Annotated[
        tuple[str, ...], Meta(description="A check that is nearly due, a change that waits, a model that is unfit.")
    ] = ()


def derive_station_state(
    journal: Journal, station: str, plan: Plan | None, served: Sequence[Plan], waiting_changes: Sequence[str] = ()
) -> StationState:
    """Return the state of `station` for the parts of `plan`. Without a `plan`, no check is due.

    A failed check holds every part number, since all use the station's sensors. `waiting_changes` describes the
    changes on disk that are not live.
    """
    notices = [*waiting_changes, *(text for one in ([plan] if plan else served) for text in one.describe_unfit())]
    checks = [
        (one, master, _find_check(journal, _MASTER_SQL, station=station, key=key, part_number=one.part_number))
        for one in ([plan] if plan else []) + [other for other in served if other is not plan]
        for master in one.masters
        if (key := normalize_serial(master.serial))
    ]
    latest_checks = [check for _, _, check in checks if check]
    # Another server on this journal may serve other plans.
    if (latest := _find_check(journal, "station = :station", station=station)) and not _is_served(latest, served):
        latest_checks.append(latest)
    for check in latest_checks:
        if not check.read_details().is_master_met:
            problem = "failed" if check.ended_utc else "is not finished"
            reason = f"This station's check with the master {check.serial} {problem}. Run it again."
            return StationState(station=station, can_pass=False, can_fail=False, reason=reason, notices=tuple(notices))
    for one, master, own_check in checks:
        if one is not plan:
            continue
        if (remaining_s := _compute_remaining_s(journal, one, master, own_check)) <= 0:
            reason = f"This station's check with the master {master.serial} is due. Run it first."
            return StationState(station=station, can_pass=False, reason=reason, notices=tuple(notices))
        if remaining_s < _WARNING_FRACTION * 3600 * master.every_h:
            notices.append(f"Run the master {master.serial} within {remaining_s // 60 + 1:,.0f} min.")
    return StationState(station=station, notices=tuple(notices))


def compute_master_sha256(master: Master) -> str:
    """Return the hash of what a check with `master` proves: its verdict, its fault and its values."""
    content = msgspec.json.encode([master.verdict, master.fault, master.values], order="sorted")
    return hashlib.sha256(content).hexdigest()


def find_master_plan_name(journal: Journal, serial: str, served: Sequence[Plan]) -> str:
    """Return the name of a plan that lists `serial` as a master, here or at another server on `journal`, or ""."""
    if name := next((plan.name for plan in served if plan.find_master(serial)), ""):
        return name
    check = _find_check(journal, "serial_key = :key", key=normalize_serial(serial))
    return check.model if check and not _is_served(check, served) else ""


def _find_check(journal: Journal, condition: str, **parameters: Any) -> Record | None:
    """Return the latest master check that matches the SQL `condition`."""
    clause = f"WHERE master_sha256 != '' AND {condition} ORDER BY number DESC LIMIT 1"
    return next(iter(journal.read_records(clause, parameters)), None)


def _is_served(check: Record, served: Sequence[Plan]) -> bool:
    part_number = check.read_details().plan.part_number
    return any(plan.part_number == part_number for plan in served)


def _compute_remaining_s(journal: Journal, plan: Plan, master: Master, check: Record | None) -> float:
    """Return the seconds until `master` is due. It is due now if it has changed, or if the clock was set back."""
    # A check from before journal format 3 has the hash of its whole plan.
    if check is None or check.master_sha256 not in (compute_master_sha256(master), plan.sha256):
        return 0.0
    now_s = time.time()
    statement = """SELECT 1 FROM parts WHERE started_utc > :future
        AND +number >= (SELECT number FROM parts WHERE part_id = :id) LIMIT 1"""
    future = format_utc(datetime.fromtimestamp(now_s + _CLOCK_TOLERANCE_S, UTC))
    if journal.query(statement, {"future": future, "id": check.part_id}):
        return 0.0
    age_s = now_s - datetime.fromisoformat(check.started_utc).timestamp()
    if (monotonic_s := check.read_outcome().monotonic_s) is not None:
        age_s = max(age_s, time.monotonic() - monotonic_s)  # a lower bound of the age, even after a reboot
    return 3600 * master.every_h - age_s
