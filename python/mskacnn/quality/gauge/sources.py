"""The sources of a gauge study's readings: a journal's stored values, or a manifest's recordings, which are scored."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import combinations
from pathlib import Path

from msgspec import structs

from mskacnn.errors import ManifestError, MskacnnError, UsageError
from mskacnn.files import is_directory, is_file
from mskacnn.journal.database import Journal
from mskacnn.journal.queries import Attempt, Selection, find_attempts
from mskacnn.journal.records import encode_json
from mskacnn.progress import track_progress
from mskacnn.quality.gauge.runs import SAME_SAMPLES, GaugeRun, Readings, RunSource, build_design, format_runs
from mskacnn.recordings import ManifestRow, ReadOptions, read_manifest
from mskacnn.recordings.conventions import normalize_key
from mskacnn.recordings.manifest import normalize_spelling
from mskacnn.recordings.parts import ListedPart, group_rows_by_part
from mskacnn.scoring import PartResult, PartSetup, Plan, Signal
from mskacnn.scoring.recorded_parts import open_listed_part, score_recording_file
from mskacnn.scoring.results import to_sentence
from mskacnn.scoring.setup import parse_step
from mskacnn.text_format import format_count, format_list

MAX_ATTEMPTS = 1000  # ten times a standard study; a larger selection is production data
_MIN_DURATION_RATIO = 0.8  # of the shortest run to the longest, below which a remark is added
_SELECTION_REMEDY = "Select the study's attempts with --lot, --serial, --since, --before or --station."
_MANIFEST_REMEDY = "Write a manifest with the columns path, bearing and operator."
_SIMULATED = "The signals are simulated, so this study says nothing about a real station."


def read_journal(directory: Path, selection: Selection, limits_from: Plan | None = None) -> Readings:
    """Return the stored values of the selected attempts, with the set limits of `limits_from` if it is given.

    Raises `UsageError` unless the attempts form a balanced study under one plan, with no signal in doubt.
    """
    exclude_hint = "leave out the attempts that do not belong with --without PART_ID"
    source = RunSource(directory, UsageError, exclude_hint, "--operator NAME")
    with closing(Journal(directory, read_only=True)) as opened, opened.open_snapshot() as journal:
        attempts = _select_attempts(journal, selection, source)
        ids = [attempt.part_id for attempt in attempts]
        values = {key: {point.name: point.values for point in points} for key, points in journal.read_values(ids)}
        # A pass has no doubt, so its whole record need not be read.
        suspects = [
            attempt.part_id
            for attempt in attempts
            if attempt.verdict != "pass" or not any(values[attempt.part_id].values())
        ]
        clause = "WHERE part_id IN (SELECT value FROM json_each(:ids)) ORDER BY number"
        parameters = {"ids": encode_json([ids[0], *suspects])}
        records = {record.part_id: record for record in journal.read_records(clause, parameters)}
    runs = {
        attempt.part_id: GaugeRun(
            attempt.serial, attempt.operator, attempt.part_id, f"{attempt.serial}, {attempt.started_utc}"
        )
        for attempt in attempts
    }
    # Releases after 0.1.0 store the key `values` even where nothing could be measured.
    channels_by_id = {part_id: record.channels for part_id, record in records.items()}
    if old := [runs[part_id] for part_id, text in channels_by_id.items() if text != "[]" and '"values":' not in text]:
        raise source.build_error(
            f"mskacnn 0.1.0 stored no values, and it wrote {len(old):,} of the selected attempts ({format_runs(old)}).",
            "Select later attempts with --since, or list the files in the journal's `samples` directory in a manifest.",
        )
    _check_one_plan(attempts, source)
    _check_no_doubts(((runs[part_id], records[part_id].read_result()) for part_id in suspects), source)
    if unnamed := format_runs([run for run in runs.values() if not run.part]):
        raise source.build_error(f"these attempts have no serial, so they name no part: {unnamed}.", _SELECTION_REMEDY)
    details = records[ids[0]].read_details()
    remarks = [_SIMULATED] if any(signal.simulated for signal in details.setup.signals) else []
    readings = Readings(
        source=source,
        plan=details.plan,
        design=build_design(list(runs.values()), source),
        values=[values[part_id] for part_id in ids],
        remarks=[*remarks, *_describe_selection(attempts, selection)],
    )
    return _replace_limits(readings, limits_from, details.setup) if limits_from else readings


def _select_attempts(journal: Journal, selection: Selection, source: RunSource) -> list[Attempt]:
    if unknown := [part_id for part_id in selection.excluded_ids if not journal.find_record(part_id)]:
        raise source.build_error(f"has no attempt {format_list(unknown)}.", "Give --without an id that `audit` shows.")
    condition, parameters = selection.to_sql()
    ((count,),) = journal.query(f"SELECT COUNT(*) FROM parts WHERE {condition}", parameters)
    if not count:
        raise source.build_error("no attempt meets the selection.", "See what it holds with `mskacnn audit`.")
    if count > MAX_ATTEMPTS:
        cause = f"{count:,} attempts are selected, and a study has at most {MAX_ATTEMPTS:,}."
        raise source.build_error(cause, _SELECTION_REMEDY)
    return find_attempts(journal, selection, latest=count)  # `latest` makes the query use an index


def _check_one_plan(attempts: Sequence[Attempt], source: RunSource) -> None:
    counts = Counter(attempt.model_sha256 for attempt in attempts)
    if len(counts) > 1:
        first = {attempt.model_sha256: attempt for attempt in reversed(attempts)}
        raise source.build_error(
            "the selected attempts mix several plans, or versions of a plan, whose values need not compare.",
            "Select the attempts of one with --served-model, --since or --before.",
            [
                f"{first[sha256].model} ({sha256[:12]}) has {format_count(count, 'attempt')}, "
                f"from {first[sha256].started_utc}."
                for sha256, count in counts.items()
            ],
        )


def _check_no_doubts(results: Iterable[tuple[GaugeRun, PartResult]], source: RunSource) -> None:
    """Raise if a run did not measure its part. The verdict cannot show this, since a study needs bad parts too."""
    doubts = []
    for run, result in results:
        for point in result.points:
            if doubt := point.doubt or point.signal_fault or ("" if point.windows and point.values else point.reason):
                suffix = f", {point.name}" if point.name else ""
                doubts.append(f"{run.origin} ({run.detail}){suffix}: {to_sentence(doubt)}")
    if doubts:
        cause = "these runs could not be scored, or their signal is in doubt, so their values cannot be used."
        raise source.build_error(cause, f"Test these parts again, and {source.exclude_hint}.", doubts)


def _describe_selection(attempts: Sequence[Attempt], selection: Selection) -> Iterator[str]:
    """Yield remarks on mixed stations, mixed purposes and excluded attempts."""
    if len(stations := sorted({attempt.station for attempt in attempts})) > 1:
        yield f"The attempts come from the stations {format_list(stations)}, whose differences count as the gauge's."
    if len(purposes := sorted({attempt.purpose for attempt in attempts})) > 1:
        yield f"The attempts have the purposes {format_list(purposes)}. Select one with --purpose."
    if selection.excluded_ids:
        yield f"These attempts were left out on request: {', '.join(selection.excluded_ids)}."


def _replace_limits(readings: Readings, plan: Plan, setup: PartSetup) -> Readings:
    """Return `readings` with all stored limits replaced by the set limits of `plan`."""
    signals = {signal.name: signal for signal in setup.signals}
    limits = {}
    for name in dict.fromkeys(name for points in readings.values for name in points):
        point = plan.find_point(signals.get(name) or Signal(name=name, step=parse_step(name), sample_rate_hz=0.0))
        if point is None:
            raise UsageError(
                f"The plan {plan.name} has no point {name!r}, which the attempts in {readings.source.path} have. "
                "Give the plan of these parts, or remove --model to use the stored limits."
            )
        limits[name] = point.limits
    values = [
        {
            name: [structs.replace(value, limit=limits[name].get(value.name), learned=False) for value in point_values]
            for name, point_values in points.items()
        }
        for points in readings.values
    ]
    remark = f"The limits come from {plan.name} ({plan.sha256[:12]}), and not from the plan that scored the attempts."
    remarks = readings.remarks if plan.sha256 == readings.plan.sha256 else [*readings.remarks, remark]
    return replace(readings, values=values, remarks=remarks)


class GaugeManifest:
    """A study's manifest. The constructor raises `ManifestError` for a faulty design, before anything is scored."""

    def __init__(self, path: Path, options: ReadOptions, where: Sequence[str] = ()) -> None:
        exclude_hint = "take out the rows that do not belong to the study"
        self._source = RunSource(path, ManifestError, exclude_hint, "--where operator=NAME")
        self._options = options
        if is_directory(path) and not is_file(path / "manifest.csv"):
            raise self._source.build_error("holds neither a journal nor a manifest.csv.", _MANIFEST_REMEDY)
        rows = read_manifest(path, where, needs_labels=False, encoding=options.encoding)
        self._check_part_names(rows)
        self._check_overlaps(rows)
        self._parts = _group_into_runs(rows, options)
        self.design = build_design([_to_run(part.rows[0]) for part in self._parts], self._source)

    def score(self, plan: Plan) -> Readings:
        """Score every run with `plan`. Raises `ManifestError` if a run cannot be scored or its signal is in doubt."""
        plan.check_options(self._options)
        results, is_simulated = [], False
        with track_progress("Scoring", len(self._parts)) as advance:
            for part in self._parts:
                try:
                    result = score_recording_file(file := open_listed_part(part, plan), plan)
                    is_simulated |= any(recording.simulated for recording in file.recordings)
                except MskacnnError as error:
                    result = PartResult.from_error("", str(error).removeprefix(f"{part.path}: "))
                results.append(result)
                advance(1)
        _check_no_doubts(zip(self.design.runs, results, strict=True), self._source)
        remarks = [_SIMULATED] if is_simulated else []
        return Readings(
            source=self._source,
            plan=plan.metadata,
            design=self.design,
            values=[{point.name: point.values for point in result.points} for result in results],
            remarks=[*remarks, *self._describe_shared_files(), *_describe_unequal_durations(results)],
        )

    def _check_part_names(self, rows: Sequence[ManifestRow]) -> None:
        if "bearing" not in rows[0].columns:
            raise self._source.build_error(
                "has no column `bearing`, which names the part of each run.", _MANIFEST_REMEDY
            )
        if unnamed := format_runs([_to_run(row) for row in rows if not row.bearing]):
            raise self._source.build_error(f"`bearing` is empty in {unnamed}.", "Name the part in every row.")

    def _check_overlaps(self, rows: Sequence[ManifestRow]) -> None:
        problems = [
            f"{_to_run(later).origin} lists samples of {later.path.name} that {_to_run(earlier).origin} lists too."
            for file_rows in _group_by_file(rows)
            for earlier, later in combinations(file_rows, 2)
            if _has_overlap(earlier.merge_options(self._options), later.merge_options(self._options))
        ]
        if problems:
            raise self._source.build_error(SAME_SAMPLES, "Give each repeat a recording of its own.", problems)

    def _describe_shared_files(self) -> Iterator[str]:
        files = _group_by_file(row for part in self._parts for row in part.rows)
        if count := sum(len({(row.start_s, row.stop_s) for row in rows}) > 1 for rows in files):
            yield (
                f"Several runs are stretches of one recording, in {format_count(count, 'file')}. Unless the part was "
                "mounted anew between them, the study misses the scatter that mounting adds."
            )


def _to_run(row: ManifestRow) -> GaugeRun:
    operator = next((cell for column, cell in row.columns.items() if normalize_key(column) == "operator"), "")
    return GaugeRun(row.bearing or "", operator, row.origin.rpartition(", ")[2], row.columns["path"])


def _group_by_file(rows: Iterable[ManifestRow]) -> Iterable[list[ManifestRow]]:
    rows_by_file = defaultdict(list)
    for row in rows:
        rows_by_file[row.path.resolve()].append(row)
    return rows_by_file.values()


def _has_overlap(one: ReadOptions, other: ReadOptions) -> bool:
    """Return whether two sets of options for one file select a common channel and time range."""
    channels = [set(map(normalize_spelling, options.channels)) for options in (one, other)]
    if all(channels) and channels[0].isdisjoint(channels[1]):
        return False
    return max(one.start_s or 0, other.start_s or 0) < min(one.stop_s or math.inf, other.stop_s or math.inf)


def _group_into_runs(rows: Sequence[ManifestRow], options: ReadOptions) -> list[ListedPart]:
    """Return the runs in manifest order. Rows for the channels of one file are one run if part and operator match."""
    rows_by_cell = defaultdict(list)
    for row in rows:
        rows_by_cell[row.bearing, normalize_spelling(_to_run(row).operator)].append(row)
    index_by_origin = {row.origin: index for index, row in enumerate(rows)}
    parts = (part for cell_rows in rows_by_cell.values() for part in group_rows_by_part(cell_rows, options))
    return sorted(parts, key=lambda part: index_by_origin[part.rows[0].origin])


def _describe_unequal_durations(results: Sequence[PartResult]) -> Iterator[str]:
    durations_by_point = defaultdict(list)
    for point in (point for result in results for point in result.points):
        durations_by_point[point.name].append(point.duration_s)
    for name, durations_s in durations_by_point.items():
        if (min_s := min(durations_s)) < _MIN_DURATION_RATIO * (max_s := max(durations_s)):
            span = f"from {min_s:.3g} to {max_s:.3g} s"
            yield f"The runs of {name} last {span}. Values such as peak depend on the length."
