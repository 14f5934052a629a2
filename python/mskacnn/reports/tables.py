"""Rows as CSV, JSON and tables. Tables are plain lines, so that they stay intact in a log and fast for 10,000 rows."""

import csv
import io
import json
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import batched, chain
from typing import Any, TextIO

import click
import msgspec

from mskacnn.logs import escape_unprintable
from mskacnn.recordings.numbers import FORMULA_PREFIXES
from mskacnn.reports.rows import Row, ScoredFile, build_rows, list_value_names
from mskacnn.scoring import PlanMetadata
from mskacnn.text_format import format_count

_UNSAFE_SEQUENCES = ('"', ",", ";", *(f"|{start}" for start in (" ", *FORMULA_PREFIXES)))  # a bar marks a cell's start
_CSV_BATCH_SIZE = 250
_COLOUR_BY_VERDICT = {"pass": "green", "fail": "red", "retest": "yellow", "error": "magenta"}
_HIDDEN_TABLE_COLUMNS = {
    "cause",
    "confidence",
    "decided_by",
    "duration_s",
    "fault_windows",
    "faults_covered",
    "label",  # the network's alone, which may name another fault than the verdict does
    "limit_ratio",
    "model",
    "model_sha256",
    "part_number",
    "part_verdict",
    "probabilities",
    "rms",
    "serial",
    "skipped_channels",
    "software_version",
    "values",
}
_MAX_SKIPPED_SHOWN = 10


def flatten_row(row: Row) -> Row:
    """Return `row` with scalar cells: lists are joined, and each probability and each value gets a column."""
    flat = {}
    for key, value in row.items():
        if key == "values":
            flat.update({format_value_column(item["name"], item.get("channel")): item["value"] for item in value})
        elif isinstance(value, dict):
            prefix = key.replace("probabilities", "probability")
            flat.update({f"{prefix}_{name}": item for name, item in value.items()})
        else:
            flat[key] = "; ".join(map(str, value)) if isinstance(value, list | tuple) else value
    return flat


def format_value_column(name: str, channel: str | None = None) -> str:
    return f"value_{name}" if channel is None else f"value_{channel}_{name}"


def list_columns(plan: PlanMetadata) -> list[str]:
    """Return the columns of every flattened row that `plan` can give."""
    blank = flatten_row(build_rows([ScoredFile.from_error("", "")], plan)[0])
    fields = [column for column in blank if not column.startswith("value_")]
    return [*fields, *map(format_value_column, list_value_names(plan))]


@lru_cache(maxsize=4096)  # most cells recur
def _escape_csv_cell(text: str) -> str:
    """Quote `text` for CSV, and prevent a spreadsheet from reading any of it as a formula."""
    if not text:
        return text
    # Excel in German splits at semicolons, so what follows one can start a cell too.
    fields = escape_unprintable(text).split(";")
    safe = ";".join(f"'{field}" if field.lstrip(' "').startswith(FORMULA_PREFIXES) else field for field in fields)
    csv.writer(quoted := io.StringIO(), lineterminator="").writerow([safe])
    return quoted.getvalue()


def _format_csv_column(column: Sequence[Any]) -> Sequence[str]:
    """Format the cells of `column`. Most columns need no escaping, which one scan of the joined text detects."""
    with suppress(TypeError):  # not all of it is text
        if (joined := "|" + "|".join(column)).isprintable() and not any(mark in joined for mark in _UNSAFE_SEQUENCES):
            return column
    return [_escape_csv_cell(cell) if isinstance(cell, str) else "" if cell is None else str(cell) for cell in column]


def format_csv_lines(rows: Iterable[Iterable[Any]]) -> Iterator[str]:
    """Yield a CSV line without its terminator for each of the equally long `rows`."""
    for batch in batched(rows, _CSV_BATCH_SIZE, strict=False):
        yield from map(",".join, zip(*map(_format_csv_column, zip(*batch, strict=True)), strict=True))


def write_csv(stream: TextIO, flat_rows: Iterable[Row], columns: list[str], *, header: bool = True) -> None:
    rows = ([*map(row.get, columns)] for row in flat_rows)
    stream.writelines(f"{line}\n" for line in format_csv_lines(chain([columns] if header else [], rows)))


def format_json_line(row: Row) -> str:
    """Return `row` as ASCII JSON, which is the same in every console code page."""
    try:
        return json.dumps(row, allow_nan=False)
    except ValueError:
        return json.dumps(msgspec.json.decode(msgspec.json.encode(row)))  # NaN becomes null


def write_json(stream: TextIO, rows: Iterable[Row]) -> None:
    stream.write("[")
    for index, row in enumerate(rows):
        stream.write(f"{',' if index else ''}\n{format_json_line(row)}")
    stream.write("\n]\n")


def print_table(headers: Sequence[str], rows: Iterable[Sequence[Any]], title: str | None = None) -> None:
    """Print aligned columns, numbers to the right. Put long text in the last column, where a terminal can wrap it."""
    values = [list(row) for row in rows]
    lines = [[_format_table_cell(value) for value in row] for row in [list(headers), *values]]
    for column in range(len(headers)):
        is_number = any(isinstance(row[column], int | float) for row in values)
        widths = [_measure_width(line[column]) for line in lines]
        max_width = max(widths)
        for line, width in zip(lines, widths, strict=True):
            text, padding = line[column], " " * (max_width - width)
            if text in _COLOUR_BY_VERDICT:
                text = click.style(text, fg=_COLOUR_BY_VERDICT[text], bold=True)
            line[column] = padding + text if is_number else text + padding
    header, *body = ("  ".join(line).rstrip() for line in lines)
    titles = [escape_unprintable(title)] if title else []
    click.echo("\n".join([*titles, click.style(header, bold=True), *body]))


def print_lines(lines: Iterable[str]) -> None:
    """Print `lines` with control characters escaped, so that a name cannot control the terminal."""
    click.echo("\n".join(map(escape_unprintable, lines)))


def print_values(values: Sequence[Row]) -> None:
    """Print a table of rows from `build_value_row`, each with an added `channel`."""
    rows = []
    for value in values:
        bounds = [value[bound] if value[f"has_{bound}"] else None for bound in ("min", "max")]
        source = "" if bounds == [None, None] else "learned" if value["learned"] else "set"
        status = source if value["met"] else f"{source}, not met"
        rows.append([value["channel"], value["name"], value["value"], value["unit"], *bounds, status])
    print_table(["channel", "name", "value", "unit", "min", "max", "limit"], rows)


def print_rows(rows: list[Row], output_format: str, plan: PlanMetadata | None = None) -> None:
    """Print `rows` as table, json or csv. With the rows' `plan`, CSV always has the same columns."""
    if output_format == "json":
        write_json(sys.stdout, rows)
        sys.stdout.flush()
    else:
        RowStream(output_format, plan).print(rows)
    if output_format == "table":
        print_summary(rows)


class RowStream:
    """An incremental printer of rows: CSV with one header, JSON with one object per line, or tables."""

    def __init__(self, output_format: str, plan: PlanMetadata | None = None) -> None:
        self._format, self._plan = output_format, plan
        self._columns: list[str] = []

    def print(self, rows: list[Row]) -> None:
        if not rows:
            return
        if self._format == "json":
            sys.stdout.writelines(f"{format_json_line(row)}\n" for row in rows)
        elif self._format == "csv":
            flat_rows, is_first = [flatten_row(row) for row in rows], not self._columns
            self._columns = self._columns or (list_columns(self._plan) if self._plan else _collect_keys(flat_rows))
            write_csv(sys.stdout, flat_rows, self._columns, header=is_first)
        else:
            _print_row_table(rows)
        sys.stdout.flush()


def _collect_keys(rows: list[Row]) -> list[str]:
    return list(dict.fromkeys(key for row in rows for key in row))


def _print_row_table(rows: list[Row]) -> None:
    columns = [key for key in _collect_keys(rows) if key not in _HIDDEN_TABLE_COLUMNS]
    if "grade" in columns and not any(row["grade"] for row in rows):
        columns.remove("grade")
    if any(row.get("part_verdict", row.get("verdict")) != row.get("verdict") for row in rows):
        columns.insert(columns.index("verdict") + 1, "part_verdict")
    columns.sort(key=lambda column: column == "reason")
    print_table(columns, ([_get_table_cell(row, column) for column in columns] for row in rows))


def _get_table_cell(row: Row, column: str) -> Any:
    if column == "reason" and "file" in row:  # the line names the file already
        return row[column].removeprefix(f"{row['file']}: ")
    return row.get(column)


def print_summary(rows: list[Row]) -> None:
    """Print the count of each verdict, the skipped channels, and the faults that the model covers."""
    if not rows or "faults_covered" not in rows[0]:
        return
    parts = list({row["file"]: row for row in rows}.values())
    counts = Counter(part["part_verdict"] for part in parts)
    breakdown = ", ".join(f"{counts[verdict]:,} {verdict}" for verdict in _COLOUR_BY_VERDICT if counts[verdict])
    lines = ["", f"{format_count(len(parts), 'file')}: {breakdown}."]
    if skipped := list(dict.fromkeys(channel for row in rows for channel in row.get("skipped_channels", ()))):
        omitted_count = len(skipped) - _MAX_SKIPPED_SHOWN
        suffix = f", and {omitted_count:,} more (see --format json)" if omitted_count > 0 else ""
        lines.append(f"Skipped channels: {', '.join(skipped[:_MAX_SKIPPED_SHOWN])}{suffix}.")
    first, faults = rows[0], ", ".join(dict.fromkeys(name for row in rows for name in row["faults_covered"]))
    subject = f"Plan {first['model']} for {first['part_number']}" if first["part_number"] else f"Model {first['model']}"
    lines.append(f"{subject} ({first['model_sha256'][:12]}) covers these faults: {faults or 'none by name'}.")
    print_lines(lines)


def _format_table_cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.6g}"
    return "-" if value is None or value == "" else escape_unprintable(str(value))


def _measure_width(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)
