"""The output of `audit`: a journal's attempts as rows, optionally with the results of rescoring them."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from functools import cache
from itertools import batched
from operator import attrgetter
from pathlib import Path
from typing import Any, TextIO

from msgspec import Struct

from mskacnn.journal.database import Journal
from mskacnn.journal.queries import Attempt, Selection, find_attempts, iter_attempt_batches
from mskacnn.journal.rescoring import Rescorer
from mskacnn.progress import track_progress
from mskacnn.reports.rows import Row, build_value_row
from mskacnn.reports.tables import format_csv_lines, format_value_column, write_csv
from mskacnn.scoring import Plan, PlanSource, load_plan

type _Layout = tuple[tuple[str, ...], ...]  # each point of an attempt, and the names of its values
_BATCH_SIZE = 200
_get_name = attrgetter("name")
_COLUMNS = (*Attempt._fields, "confirmed_by", "confirmed_utc", "note")


class _NamedNumber(Struct, gc=False):
    name: str
    value: float


class _PointNumbers(Struct, gc=False):
    name: str
    values: list[_NamedNumber] = []


def read_attempts(directory: Path, selection: Selection | None = None, latest: int | None = None) -> list[Attempt]:
    with closing(Journal(directory, read_only=True)) as journal:
        return find_attempts(journal, selection or Selection(), latest)


def iter_attempt_rows(journal: Journal, attempts: Iterable[Attempt]) -> Iterator[Row]:
    """Yield a row for each attempt, with its confirmation and each point's values and limits, in bounded memory."""
    for batch in batched(attempts, _BATCH_SIZE, strict=False):
        points_by_id = dict(journal.read_values([attempt.part_id for attempt in batch]))
        for attempt, cells in zip(batch, _build_cells(journal, batch), strict=True):
            points = points_by_id.get(attempt.part_id, ())
            values = [{"channel": point.name, **build_value_row(item)} for point in points for item in point.values]
            yield dict(zip(_COLUMNS, cells, strict=True), values=values)


def export_csv(directory: Path, selection: Selection, stream: TextIO) -> None:
    """Write the flattened rows of `iter_attempt_rows`. It builds no dicts, so a year's attempts take seconds."""
    columns: dict[tuple[str, str], None] = {}  # the point and value names, in order of first occurrence

    @cache
    def build_template(layout: _Layout) -> tuple[str, int]:
        """Return the format string for the numbers of `layout`, and the count of columns that it fills."""
        keys = [(point, name) for point, *names in layout for name in names]
        columns.update(dict.fromkeys(keys))
        return "".join(f",{{{keys.index(key)}:.6g}}" if key in keys else "," for key in columns), len(columns)

    lines = []  # buffered, since the header is known only at the end
    with closing(Journal(directory, read_only=True)) as journal:
        for attempts in iter_attempt_batches(journal, selection):
            points_by_id = dict(journal.read_values([attempt.part_id for attempt in attempts], _PointNumbers))
            for attempt, line in zip(attempts, format_csv_lines(_build_cells(journal, attempts)), strict=True):
                points = points_by_id.get(attempt.part_id, ())  # an unfinished attempt may have been deleted
                layout = tuple([(point.name, *map(_get_name, point.values)) for point in points])
                template, width = build_template(layout)
                numbers = [number.value for point in points for number in point.values]
                lines.append((line + template.format(*numbers), width))
    write_csv(stream, (), [*_COLUMNS, *(format_value_column(name, point) for point, name in columns)])
    stream.writelines(f"{line}{',' * (len(columns) - width)}\n" for line, width in lines)


def _build_cells(journal: Journal, attempts: Sequence[Attempt]) -> list[tuple[Any, ...]]:
    confirmations = journal.read_confirmations([attempt.part_id for attempt in attempts if attempt.confirmed])
    latest = {row.part_id: (row.confirmed_by, row.confirmed_utc, row.note) for row in confirmations}
    return [attempt + latest.get(attempt.part_id, ("", "", "")) for attempt in attempts]


def rescore_attempts(directory: Path, attempts: Sequence[Attempt], model: PlanSource | None = None) -> list[Row]:
    with closing(Journal(directory, read_only=True)) as journal:
        return list(iter_rescored_rows(journal, attempts, None if model is None else load_plan(model)))


def iter_rescored_rows(journal: Journal, attempts: Sequence[Attempt], plan: Plan | None) -> Iterator[Row]:
    """Yield rows with `new_` columns from `plan`, or from each attempt's archived plan. The journal is unchanged."""
    with track_progress("Scoring again", len(attempts)) as advance:
        rescorer = Rescorer(journal, plan)
        for attempt, row in zip(attempts, iter_attempt_rows(journal, attempts), strict=True):
            result = rescorer.score_attempt(attempt.part_id)
            new_columns = {
                "new_verdict": result.verdict.word,
                "new_fault": result.fault,
                "new_label": result.deciding_point.label,
                "new_reason": result.reason,
                "new_model": plan.name if plan else attempt.model,
                "new_model_sha256": plan.sha256 if plan else attempt.model_sha256,
            }
            yield row | new_columns
            advance(1)
