"""Manifests, which label recordings: a CSV file, or a directory with one subdirectory per class."""

import csv
import math
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from mskacnn.bearings import CLASSES
from mskacnn.errors import ManifestError, UsageError
from mskacnn.files import is_directory, is_file, resolve_path, write_file_atomically
from mskacnn.recordings.contents import UnreadableError
from mskacnn.recordings.conventions import normalize_key
from mskacnn.recordings.discovery import find_recordings
from mskacnn.recordings.numbers import FORMULA_PREFIXES, is_ambiguous, parse_number
from mskacnn.recordings.options import WESTERN_CODE_PAGE, ReadOptions, check_encoding
from mskacnn.recordings.reader import open_recordings
from mskacnn.recordings.recording import Recording
from mskacnn.signals import normalize_unit
from mskacnn.text_format import format_list

MAX_MANIFEST_BYTES = 2**27
_NUMBER_COLUMNS = ("sample_rate_hz", "rpm", "start_s", "stop_s", "sensitivity_mv_per_g")
_COLUMNS = ("path", "label", "bearing", "channel", "unit", *_NUMBER_COLUMNS)
_COLUMN_BY_KEY = {normalize_key(name): name for name in _COLUMNS} | {"samplerate": "sample_rate_hz"}


@dataclass(frozen=True, kw_only=True)
class ManifestRow:
    """One labelled recording. An empty cell is None."""

    path: Path
    label: str
    bearing: str | None = None
    channel: str | None = None
    sample_rate_hz: float | None = None
    unit: str | None = None
    rpm: float | None = None
    start_s: float | None = None
    stop_s: float | None = None
    sensitivity_mv_per_g: float | None = None
    columns: dict[str, str] = field(default_factory=dict, compare=False)  # every cell, as text
    origin: str = field(default="manifest", compare=False)  # the file and line, for messages

    def merge_options(self, defaults: ReadOptions) -> ReadOptions:
        """Return `defaults` with each option overridden by this row's cell, if that is not empty."""
        cells = {name: value for name in ("unit", *_NUMBER_COLUMNS) if (value := getattr(self, name)) is not None}
        if "stop_s" not in cells and cells.get("start_s", 0) >= (defaults.stop_s or math.inf):
            raise ManifestError(f"{self.origin}: start_s is not before --stop-s ({defaults.stop_s}). Add a stop_s.")
        return replace(defaults, channels=[self.channel] if self.channel else defaults.channels, **cells)

    def load_recording(self, defaults: ReadOptions | None = None) -> Recording:
        """Read the recording into memory, trimmed to `start_s` and `stop_s`, with this row's unit and speed."""
        options = self.merge_options(defaults or ReadOptions())
        recording = self.apply_metadata(open_recordings(self.path, options).get_single_recording())
        trimmed = recording.to_memory(options.start_s, options.stop_s)
        if not trimmed.sample_count:
            raise ManifestError(
                f"{self.origin}: start_s and stop_s leave nothing of {self.path}, which lasts "
                f"{recording.duration_s:g} s. Correct them."
            )
        return trimmed

    def apply_metadata(self, recording: Recording) -> Recording:
        """Return `recording` with this row's unit, speed and sensitivity. Raise `ManifestError` on a conflict."""
        if self.sample_rate_hz and not math.isclose(self.sample_rate_hz, recording.sample_rate_hz, rel_tol=1e-3):
            raise ManifestError(
                f"{self.origin}: sample_rate_hz is {self.sample_rate_hz:g}, but {self.path} is at "
                f"{recording.sample_rate_hz:g} Hz. Correct the cell, or leave it empty."
            )
        if self.unit and normalize_unit(recording.unit) not in (None, normalize_unit(self.unit)):
            raise ManifestError(
                f"{self.origin}: unit is {self.unit!r}, but {self.path} is in {recording.unit!r}. "
                "Correct the cell, or leave it empty."
            )
        unit, rpm = self.unit or recording.unit, self.rpm or recording.rpm
        return replace(recording, unit=unit, rpm=rpm, sensitivity_mv_per_g=self.sensitivity_mv_per_g)


def read_manifest(
    path: Path | str, where: Sequence[str] = (), *, needs_labels: bool = True, encoding: str = WESTERN_CODE_PAGE
) -> list[ManifestRow]:
    """Return the rows of the CSV file or directory `path` that meet every `COLUMN=A,B` condition in `where`.

    `needs_labels` makes the `label` column required, and `encoding` is the code page of non-Unicode text. The listed
    files exist, but are not opened. Raise `ManifestError` if the manifest is invalid or no row matches, and
    `UsageError` for a malformed condition or an unknown encoding.
    """
    path = Path(path)
    check_encoding(encoding)
    if is_file(path / "manifest.csv"):
        path = path / "manifest.csv"
    required = {"path", "label"} if needs_labels else {"path"}
    try:
        table = _read_directory_table(path) if is_directory(path) else dict(_read_csv_table(path, required, encoding))
    except OSError as error:
        raise ManifestError(f"{path}: cannot be opened ({error.strerror}). Check the path.") from error
    except (UnreadableError, csv.Error) as error:
        raise ManifestError(f"{path}: {error}") from error
    if not table:
        raise ManifestError(f"{path}: lists no recordings. Add a row for each.")
    _unify_spelling(table.values(), "label")
    _unify_spelling(table.values(), "bearing")

    conditions = [where] if isinstance(where, str) else where
    selections = [_select_rows(path, table, condition) for condition in conditions]
    directory = path if is_directory(path) else path.parent
    origins = set(table).intersection(*selections)
    rows = [_parse_row(directory, origin, cells, required) for origin, cells in table.items() if origin in origins]
    if not rows:
        raise ManifestError(f"{path}: no row meets all of {format_list(conditions)} at once. Drop one of them.")
    return rows


def write_manifest(path: Path | str, rows: Sequence[Mapping[str, Any]]) -> None:
    """Write `rows` as CSV. A `Path` is made relative to the manifest's directory; a string is written unchanged."""
    path = Path(path)

    def format_cell(value: Any) -> Any:
        if isinstance(value, Path):
            target, directory = resolve_path(value), resolve_path(path).parent
            relative = os.path.relpath(target, directory) if target.drive == directory.drive else target
            value = Path(relative).as_posix()
        if isinstance(value, float):
            return f"{value:.12g}" + ("0" if is_ambiguous(f"{value:.12g}") else "")
        is_formula = isinstance(value, str) and value.startswith(FORMULA_PREFIXES) and parse_number(value) is None
        return f"'{value}" if is_formula else value

    with write_file_atomically(path) as temporary, temporary.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(dict.fromkeys(name for row in rows for name in row)), lineterminator="\n")
        writer.writeheader()
        writer.writerows({name: format_cell(value) for name, value in row.items()} for row in rows)


def _read_directory_table(directory: Path) -> dict[str, dict[str, str]]:
    """Return the cells of each recording by its origin, with the subdirectory's name as the label."""
    table = {}
    for path in find_recordings([directory]):
        parts = path.relative_to(directory).parts
        if len(parts) < 2:
            raise UnreadableError(f"{path.name} is in no class's subdirectory. Move it into one, or write a manifest.")
        table[str(path)] = {"path": "/".join(parts), "label": parts[0]}
    return table


def _normalize_column_name(cell: str) -> str:
    return _COLUMN_BY_KEY.get(normalize_key(cell), cell)


def _read_csv_table(path: Path, required: set[str], encoding: str) -> Iterator[tuple[str, dict[str, str]]]:
    from mskacnn.recordings.tables import parse_table

    names = sorted(required, reverse=True)
    columns = f"the {'columns' if len(names) > 1 else 'column'} {' and '.join(names)}"
    if path.suffix.lower() in (".xlsx", ".xls", ".ods", ".tdms", ".mat") or path.stat().st_size > MAX_MANIFEST_BYTES:
        raise UnreadableError(f"is not a manifest: a CSV file of up to 128 MB with {columns}. Save one.")
    content = path.read_bytes()
    if (rows := parse_table(content, _normalize_column_name, required.issubset, encoding)) is None:
        if b"samples_file" in content[:1000]:
            raise UnreadableError("is an export of `audit`. Give the journal's directory, and select as for `audit`.")
        raise UnreadableError(f"has no header row with {columns}. Add one, as in: {','.join(names)},bearing")
    return ((f"{path}, line {line}", cells) for line, cells in rows)


def normalize_spelling(text: str) -> str:
    """Return a key that is equal for `Inner race`, `inner  race` and `INNER_RACE`."""
    return re.sub(r"[\s_]+", "_", unicodedata.normalize("NFKC", text).strip().casefold())


def find_builtin_class(text: str) -> str | None:
    """Return the name in `CLASSES` that `text` spells, ignoring case and separators, or None."""
    letters = re.sub(r"[-_.]", "", normalize_spelling(text))
    return next((name for name in CLASSES if name.replace("_", "") == letters), None)


def _unify_spelling(table: Iterable[dict[str, str]], column: str) -> None:
    """Replace each variant spelling in `column` with the built-in class name, or else with the first spelling."""
    spelling_by_key: dict[str, str] = {}
    for cells in table:
        if text := cells.get(column):
            builtin_class = find_builtin_class(text) if column == "label" else None
            cells[column] = builtin_class or spelling_by_key.setdefault(normalize_spelling(text), text)


def _to_comparable(text: str) -> float | str:
    number = parse_number(text)
    if number is None or abs(number) >= 1e15:  # a long serial number would lose digits
        return re.sub(r"(?<=[^\W\d])[-_](?=[^\W\d])", "", normalize_spelling(text))
    return number


def _select_rows(path: Path, table: dict[str, dict[str, str]], condition: str) -> set[str]:
    """Return the origins of the rows that meet one `COLUMN=A,B` condition."""
    column, equals, values = condition.partition("=")
    if not equals:
        raise UsageError(f"--where {condition!r} has no '='. Write it as COLUMN=A,B.")
    columns = list(next(iter(table.values())))
    key = normalize_key(_normalize_column_name(column))
    matching = [column] if column in columns else [name for name in columns if normalize_key(name) == key]
    if not matching:
        raise ManifestError(f"{path}: has no column {column.strip()!r} for --where. It has {format_list(columns)}.")
    texts = list(dict.fromkeys(cells[matching[0]] for cells in table.values()))
    value_by_text = {text: _to_comparable(text) for text in texts}
    present = set(value_by_text.values())
    requested = values.split(",")
    missing = [value for value in requested if _to_comparable(value) not in present]
    if missing and _to_comparable(values) in present:  # the comma is part of one value, as in 0,007
        requested = [values]
    elif missing:
        raise ManifestError(f"{path}: no row has {matching[0]} = {format_list(missing)}. It has {format_list(texts)}.")
    accepted = set(map(_to_comparable, requested))
    return {origin for origin, cells in table.items() if value_by_text[cells[matching[0]]] in accepted}


def _parse_row(directory: Path, origin: str, cells: dict[str, str], required: set[str]) -> ManifestRow:
    for column in sorted(required, reverse=True):
        if not cells[column]:
            raise ManifestError(f"{origin}: has no {column}. Fill it in, or remove the row.")
    path = directory / cells["path"].replace("\\", "/")
    if not is_file(path):
        raise ManifestError(f"{origin}: there is no file {path}. Paths are relative to the manifest's directory.")
    numbers = {name: _parse_number_cell(origin, name, cells[name]) for name in _NUMBER_COLUMNS if cells.get(name)}
    if numbers.get("start_s", 0) >= numbers.get("stop_s", math.inf):
        raise ManifestError(f"{origin}: stop_s is not after start_s ({numbers['start_s']:g}). Correct them.")
    texts: dict[str, Any] = {column: cells.get(column) or None for column in ("bearing", "channel", "unit")}
    return ManifestRow(path=path, label=cells.get("label", ""), columns=cells, origin=origin, **texts, **numbers)


def _parse_number_cell(origin: str, column: str, text: str) -> Any:
    text = re.sub(rf"(?i)(?<=\d)\s*{column.rpartition('_')[2]}$", "", text)  # strip the column's unit, as in 12000 Hz
    if column in ("sample_rate_hz", "rpm") and is_ambiguous(text):
        raise ManifestError(
            f"{origin}: {column} {text!r} could be {text[:-4]}{text[-3:]} or about {text[:-4]}. "
            "Write it without a thousands separator."
        )
    number = parse_number(text)
    if number is None or number < 0 or (number == 0 and column != "start_s"):
        raise ManifestError(f"{origin}: {column} is {text!r}. Write a positive number, or leave the cell empty.")
    return number
