"""Comparison of the served plan with its successor on the same parts, before the successor is released."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from mskacnn.errors import MskacnnError
from mskacnn.files import compute_file_fingerprint, is_file
from mskacnn.journal.database import Journal
from mskacnn.journal.queries import Attempt, Selection, find_attempts
from mskacnn.journal.records import GOOD
from mskacnn.journal.rescoring import Rescorer
from mskacnn.progress import track_progress
from mskacnn.quality.journalled_parts import select_single_model, split_confirmed_filter
from mskacnn.recordings import ManifestRow, ReadOptions
from mskacnn.recordings.parts import ListedPart, group_rows_by_part
from mskacnn.scoring import PartResult, Plan
from mskacnn.scoring.recorded_parts import score_listed_part

_log = logging.getLogger(__name__)

NOW_PASSES, NEWLY_REJECTED, OTHER_VERDICT, SAME = CHANGES = ("now passes", "newly rejected", "other verdict", "same")


class PartComparison(NamedTuple):
    """One part's verdicts under both plans. The field names are the keys of the output rows."""

    change: str
    serial: str
    confirmed: str  # `good`, `bad`, a fault, or empty
    old_verdict: str
    new_verdict: str
    new_was_fitted_on_it: bool
    source: str  # the attempt's id, or the file
    old_reason: str
    new_reason: str

    @property
    def is_bad(self) -> bool:
        return self.confirmed not in ("", GOOD)

    @property
    def blocks_release(self) -> bool:
        """Whether a confirmed bad part passes with the new plan, or cannot be scored and so might pass."""
        return self.is_bad and self.new_verdict in ("pass", "error")


class _ScorablePart(NamedTuple):
    serial: str
    confirmed: str
    source: str
    path: Path
    score: Callable[[Plan], PartResult]


def compare_on_journal(
    old: Plan, new: Plan, directory: Path, selection: Selection, max_count: int
) -> list[PartComparison]:
    """Rescore every confirmed bad attempt, and the latest `max_count` of the good and of the unconfirmed ones."""
    with closing(Journal(directory, read_only=True)) as journal:
        selection = select_single_model(journal, selection, old)
        attempts: list[Attempt] = []
        for kind in split_confirmed_filter(selection.confirmed):
            is_capped = kind in (GOOD, "no")
            matches = find_attempts(journal, replace(selection, confirmed=kind), max_count + 1 if is_capped else None)
            if is_capped and len(matches) > max_count:
                del matches[0]
                label = "confirmed good" if kind == GOOD else "unconfirmed"
                _log.info(f"Of the {label} attempts, the latest {max_count:,} are compared. --latest takes more.")
            attempts += matches

        def rescore_attempt(part_id: str, plan: Plan) -> PartResult:
            return Rescorer(journal, plan).score_attempt(part_id, with_hold=False)  # a hold would hide a pass

        parts = []
        for attempt in attempts:
            path, score = directory / attempt.samples_file, partial(rescore_attempt, attempt.part_id)
            if attempt.verdict != "error" and (attempt.confirmed not in ("", GOOD) or is_file(path)):
                parts.append(_ScorablePart(attempt.serial, attempt.confirmed, attempt.part_id, path, score))
        if len(parts) < len(attempts):
            _log.warning(f"Left out {len(attempts) - len(parts):,} attempts that ended in error or have no samples.")
        return _compare_parts(parts, old, new)


def compare_on_manifest(
    old: Plan, new: Plan, rows: Sequence[ManifestRow], options: ReadOptions
) -> list[PartComparison]:
    """Score the parts in `rows` with both plans. A row's label counts as its confirmation."""
    good_classes = {model.metadata.good_class for model in (*old.models, *new.models)}
    for plan in (old, new):
        plan.check_options(options)

    def try_score(part: ListedPart, plan: Plan) -> PartResult:
        try:
            return score_listed_part(part, plan)
        except MskacnnError as error:
            return PartResult.from_error("", str(error))

    parts = []
    for part in group_rows_by_part(rows, options):
        serial = part.bearing or part.path.stem
        truth = next((row.label for row in part.rows if row.label not in good_classes), GOOD)
        parts.append(_ScorablePart(serial, truth, str(part.path), part.path, partial(try_score, part)))
    return _compare_parts(parts, old, new)


def _compare_parts(parts: Sequence[_ScorablePart], old: Plan, new: Plan) -> list[PartComparison]:
    """Score `parts` with both plans. Sort them in the order of `CHANGES`, with release blockers first in each group."""
    fingerprints = {fingerprint for model in new.models for fingerprint in model.metadata.trained_on.get("files", ())}
    comparisons = []
    with track_progress("Scoring with both", len(parts)) as advance:
        for serial, truth, source, path, score in parts:
            before, after = score(old), score(new)
            verdicts, reasons = (before.verdict.word, after.verdict.word), (before.reason, after.reason)
            was_fitted = bool(fingerprints) and compute_file_fingerprint(path) in fingerprints
            change = _classify_change(*verdicts)
            comparisons.append(PartComparison(change, serial, truth, *verdicts, was_fitted, source, *reasons))
            advance(1)
    return sorted(comparisons, key=lambda part: (CHANGES.index(part.change), not part.blocks_release))


def _classify_change(old_verdict: str, new_verdict: str) -> str:
    if old_verdict == new_verdict:
        return SAME
    if new_verdict == "pass":
        return NOW_PASSES
    return NEWLY_REJECTED if old_verdict == "pass" else OTHER_VERDICT


def describe_comparison(parts: Sequence[PartComparison]) -> Iterator[str]:
    """Yield the summary lines of a comparison, ending with whether the new plan is safe to release."""
    counts = Counter(part.change for part in parts)
    yield f"Compared: {len(parts):,}. " + " ".join(f"{change.capitalize()}: {counts[change]:,}." for change in CHANGES)
    if parts:
        old, new = Counter(part.old_verdict for part in parts), Counter(part.new_verdict for part in parts)
        yield f"Retests: {old['retest']:,} with the old, and {new['retest']:,} with the new."
    if fitted_count := sum(part.new_was_fitted_on_it for part in parts):
        yield f"The new one was fitted on {fitted_count:,} of these, so it will do less well on others."
    bad = [part for part in parts if part.is_bad]
    if pass_count := sum(part.new_verdict == "pass" for part in bad):
        yield f"DO NOT RELEASE: {pass_count:,} of the {len(bad):,} that were confirmed bad would pass."
        if old_pass_count := sum(part.new_verdict == part.old_verdict == "pass" for part in bad):
            yield f"Of those, {old_pass_count:,} pass with the old one too."
    elif error_count := sum(part.blocks_release for part in bad):
        yield f"NOT SHOWN TO BE SAFE: {error_count:,} of the {len(bad):,} that were confirmed bad cannot be scored."
    elif bad:
        yield f"None of the {len(bad):,} that were confirmed bad would pass."
    else:
        yield "No part here was confirmed bad, so this does not show that bad parts are still found."
