"""A journal's parts as manifest rows, for the commands that train or evaluate on recordings."""

import logging
import math
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from mskacnn.bearings import NORMAL
from mskacnn.decision.limit_bounds import clamp_relearned_limits
from mskacnn.errors import JournalError, ManifestError, UsageError
from mskacnn.files import exists, is_file
from mskacnn.frozen import TrainedModel
from mskacnn.journal.database import Journal, is_journal
from mskacnn.journal.queries import TRUTH_SQL, Attempt, Selection, find_attempts, select_purpose
from mskacnn.journal.records import BAD, GOOD, encode_json
from mskacnn.journal.sample_file import get_tdms_path
from mskacnn.recordings import ManifestRow, ReadOptions
from mskacnn.recordings.channel_selection import is_point
from mskacnn.scoring import Plan, Point, load_plan
from mskacnn.scoring.setup import UNTRIMMED_STOP_S
from mskacnn.text_format import format_count, format_list, normalize_serial

_log = logging.getLogger(__name__)

_OVERFETCH_FACTOR = 4  # attempts queried per requested part, since some are repeats or in doubt


@dataclass(frozen=True)
class JournalledParts:
    directory: Path
    rows: list[ManifestRow]  # one per point; an unconfirmed pass has the good label and an empty `confirmed` column
    model_sha256: str  # of the plan that served last

    @property
    def unconfirmed_paths(self) -> set[Path]:
        return {row.path for row in self.rows if not row.columns["confirmed"]}

    def find_served_point(self, name: str) -> Point | None:
        """Return the point of `served_plan` for a point or channel `name`. An empty name means the only channel."""
        plan, name = self.served_plan, name or self.rows[0].channel or ""
        for point in plan.points:
            if not point.channel or is_point(name, point.name) or is_point(point.name, name):
                return point
        return None

    def clamp_limits(self, point: str, new: TrainedModel, confirmed: TrainedModel, accepted_db: float) -> TrainedModel:
        """Return `new` with its limits bounded by those that `point` was served with. See `clamp_relearned_limits`."""
        if (served := self.find_served_point(point)) is None:
            return new
        metadata = clamp_relearned_limits(new.metadata, served.model.metadata, confirmed.metadata, accepted_db)
        return replace(new, metadata=metadata)

    def apply_served_options(self, options: ReadOptions) -> ReadOptions:
        """Fill the unset sensitivity and trim of `options` with the values that all served points have in common."""
        settings: dict[str, Any] = {}
        for name in ("sensitivity_mv_per_g", "start_s", "stop_s"):
            points = [self.find_served_point(channel or "") for channel in {row.channel for row in self.rows}]
            owners = [point.model.metadata if getattr(point, name) is None else point for point in points if point]
            served_values = {getattr(owner, name) for owner in owners}
            if getattr(options, name) is None and len(served_values) == 1:
                settings[name] = served_values.pop()
        return replace(options, **settings)

    @cached_property
    def served_plan(self) -> Plan:
        """The journal's archived copy of the plan that served last. Raises `JournalError` if it is missing."""
        with closing(Journal(self.directory, read_only=True)) as journal:
            if not exists(archive := journal.get_model_directory(self.model_sha256)):
                raise JournalError(f"{archive}: is missing, so its limits are not known. Restore it from a backup.")
        return load_plan(archive)


def check_source(paths: Sequence[Path], selection: Selection, where: Sequence[str]) -> bool:
    """Return whether `paths` is one journal. Raise `UsageError` for a filter that is for the other kind of source."""
    has_journal = any(map(is_journal, paths))
    if has_journal and len(paths) > 1:
        raise UsageError("A journal cannot be mixed with other recordings. Give it alone.")
    if has_journal and where:
        raise UsageError("--where is for a manifest. Choose from a journal with --since, --lot, --confirmed and so on.")
    if not has_journal and selection != Selection():
        raise UsageError(
            "--since, --lot, --confirmed and similar options are for a journal. For a manifest, use --where."
        )
    return has_journal


def split_confirmed_filter(confirmed: str | None) -> tuple[str, ...]:
    """Split the filter `Selection.confirmed` into filters that match disjoint sets of attempts."""
    return {None: (BAD, GOOD, "no"), "yes": (BAD, GOOD)}.get(confirmed) or (str(confirmed),)


def select_single_model(journal: Journal, selection: Selection, plan: Plan | None = None) -> Selection:
    """Narrow `selection` to one purpose and one served name, preferring the name that `plan` was served under.

    Raises `ManifestError` if no attempt matches, and `UsageError` if several names remain.
    """
    selection = replace(selection, purpose=select_purpose(journal, selection))
    condition, parameters = selection.to_sql()
    names = [name for (name,) in journal.query(f"SELECT DISTINCT model FROM parts WHERE {condition}", parameters)]
    if not names:
        raise ManifestError(f"{journal.directory}: no attempt matches. Select others; `audit` takes the same options.")
    if len(names) > 1 and plan:
        plan_names = journal.query("SELECT DISTINCT model FROM parts WHERE model_sha256 = :sha", {"sha": plan.sha256})
        names = [name for name in names if (name,) in plan_names] or names
    if len(names) > 1:
        raise UsageError(f"{journal.directory}: has parts of {format_list(names)}. Choose one with --served-model.")
    return replace(selection, model=names[0])


def read_journalled_parts(
    directory: Path,
    selection: Selection,
    *,
    max_count: int,
    with_passed: bool = True,
    with_faulty: bool = False,
    plan: Plan | None = None,
    channels: Sequence[str] = (),
) -> JournalledParts:
    """Return the latest `max_count` distinct parts of each kind, or raise `ManifestError` if none has samples.

    The kinds are confirmed good, confirmed faulty (if `with_faulty`) and unconfirmed passes (if `with_passed`).
    """
    kinds = [kind for kind in split_confirmed_filter(selection.confirmed) if kind in (GOOD, "no") or with_faulty]
    kinds = [kind for kind in kinds if kind != "no" or with_passed or selection.confirmed]
    skip_counts: Counter[str] = Counter()
    rows, sha256_by_time = [], {}
    with closing(Journal(directory, read_only=True)) as journal:
        selection = select_single_model(journal, selection, plan)
        for kind in kinds:
            kind_selection = replace(selection, confirmed=kind, verdict="pass" if kind == "no" else selection.verdict)
            attempts = find_attempts(journal, kind_selection, _OVERFETCH_FACTOR * max_count)[::-1]
            suspects = _find_suspect_serials(journal, attempts) if kind == "no" else set()
            included: set[str] = set()
            for attempt in attempts:
                part = normalize_serial(attempt.serial) or attempt.part_id
                if len(included) >= max_count or part in included:
                    continue
                if part in suspects:
                    skip_counts["passed, but whose serial has also failed or was confirmed bad"] += 1
                elif isinstance(rows_or_reason := _build_rows(journal, attempt), str):
                    skip_counts[rows_or_reason] += 1
                else:
                    included.add(part)
                    rows += [row for row in rows_or_reason if _is_selected(row, channels)]
                    sha256_by_time[attempt.started_utc] = attempt.model_sha256
    for reason, count in skip_counts.items():
        _log.warning(f"Left out {format_count(count, 'attempt')} that {reason}.")
    if not rows:
        raise ManifestError(
            f"{directory}: the selection has no confirmed{' or passed' if 'no' in kinds else ''} parts with stored "
            f"samples{f' of the channels {format_list(channels)}' if channels else ''}. "
            "Record what parts were with `mskacnn confirm`, or select others."
        )
    parts = JournalledParts(directory, rows, sha256_by_time[max(sha256_by_time)])
    _log.info(_describe_counts(parts))
    return parts


def _is_selected(row: ManifestRow, channels: Sequence[str]) -> bool:
    return not channels or any(is_point(row.channel or "", channel) for channel in channels)


def _find_suspect_serials(journal: Journal, attempts: Sequence[Attempt]) -> set[str]:
    """Return the normalized serials of `attempts` that have ever failed or been confirmed bad."""
    statement = f"""SELECT serial_key FROM parts WHERE serial_key IN (SELECT value FROM json_each(:serials))
        AND (verdict = 'fail' OR {TRUTH_SQL} NOT IN ('', '{GOOD}'))"""
    serials = encode_json([normalize_serial(attempt.serial) for attempt in attempts if attempt.serial])
    return {serial for (serial,) in journal.query(statement, {"serials": serials})}


def _build_rows(journal: Journal, attempt: Attempt) -> list[ManifestRow] | str:
    """Return one manifest row per point of `attempt`, or the reason why it is unusable."""
    record, path = journal.find_record(attempt.part_id), (journal.directory or Path()) / attempt.samples_file
    if record is None or not is_file(path):
        return "have no stored samples"
    details, points = record.read_details(), {point.name: point for point in record.read_result().points}
    if "" in points or record.doubt or any(point.doubt not in ("", details.hold) for point in points.values()):
        return "ended in error or in doubt"
    setup, good_class = details.setup, details.plan.good_class or NORMAL
    return [
        ManifestRow(
            path=path,
            label=good_class if attempt.confirmed in ("", GOOD) else attempt.confirmed,
            bearing=attempt.serial or attempt.part_id,
            channel="/".join(get_tdms_path(signal)),
            start_s=setup.start_s,
            stop_s=math.inf if setup.stop_s == UNTRIMMED_STOP_S else setup.stop_s,
            sensitivity_mv_per_g=signal.sensitivity_mv_per_g,
            columns={"confirmed": attempt.confirmed},
            origin=f"{journal.directory}, attempt {attempt.part_id}",
        )
        for signal in setup.signals
        if signal.name in points
    ]


def _describe_counts(parts: JournalledParts) -> str:
    row_by_path = {row.path: row for row in parts.rows}
    counts = Counter(row.columns["confirmed"] for row in row_by_path.values())
    confirmed = ", ".join(f"{count:,} {truth}" for truth, count in counts.items() if truth) or "none"
    return f"Parts from the journal that were confirmed: {confirmed}. Only passed, so model-labelled: {counts['']:,}."
