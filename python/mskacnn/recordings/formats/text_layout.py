"""Detect a text file's delimiter, columns, header, units and settings from its first lines."""

import csv
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from statistics import mode

from mskacnn.recordings.channel_names import REMARK, SECONDS_BY_UNIT, classify_unit, parse_name
from mskacnn.recordings.contents import MAX_CHANNELS, UnreadableError
from mskacnn.recordings.conventions import Field, get_field, normalize_key
from mskacnn.recordings.numbers import FAILED_READING, is_ambiguous, parse_number
from mskacnn.recordings.tables import deduplicate_names
from mskacnn.signals import is_signal_unit

SPACES = " "
_ONE_COLUMN = "\x1f"
_CLOCK = re.compile(r"(?:.*\d[ T]+)?(\d\d?):(\d\d):(\d\d(?:[.,]\d+)?)\s*(?:Z|[AP]M|UTC|[-+]\d\d:?\d\d)?")
_SETTING = re.compile(r"[#\s\"]*([^\W\d][^:=,;|\t\"]*?)[\s\"]*[:=,;|\t][\s:=,;|\"]*(.+?)[\s,;|\"]*")
_CHANNEL_BEFORE_VALUE = re.compile(r"^CH\d+:", re.IGNORECASE)
_NAMED_NUMBER = re.compile(r"([^\W\d][^=]*)=\s*([-+.\d].*)")
_NAME_AND_UNIT = re.compile(r'"[^"]*"|[(\[]\S+|[^\s"]+(?:\s+[(\[][^)\]]*[)\]])?')
_MALFORMED_NUMBER = re.compile(r"\W?\d[\d.,]*\W*(?:[^\W\d]\S{0,5})?|.*\d[.,]\d+")  # 0.5 g, (0.5), about 0.5
_NO_NUMBERS = "holds no column of numbers. A text recording has one sample to a row."

type Settings = dict[str, str]


@dataclass
class TextLayout:
    delimiter: str
    decimal_comma: bool
    first_row: int  # index among the nonblank lines
    width: int
    names: list[str]
    kinds: dict[int, str]  # "number" or "clock", for each column that is parsed
    units: dict[int, str]
    settings: Settings
    own_settings: dict[int, Settings]
    texts: dict[int, list[str]]  # the first cells of every other column


def detect_layout(lines: list[str]) -> TextLayout:
    """Infer the layout, assuming that the second half of `lines` is data. Raise `UnreadableError` if it is not."""
    data_lines = [text for text in lines[len(lines) // 2 :] if not is_comment(text)]
    if not data_lines:
        raise UnreadableError(_NO_NUMBERS)
    delimiter = _detect_delimiter(data_lines, lines)
    rows = [split_cells(text, delimiter) for text in data_lines]
    width = mode(map(len, rows))
    cells = [[row[column] for row in rows if column < len(row) and row[column]] for column in range(width)]
    kinds = {column: kind for column in range(width) if (kind := _classify_column(cells[column]))}
    if "number" not in kinds.values():
        raise UnreadableError(_NO_NUMBERS)

    first_row = next((index for index, text in enumerate(lines) if _is_data(text, delimiter, kinds)), len(lines) // 2)
    while first_row and re.fullmatch(rf"[{delimiter}]{{{max(kinds) + 1},}}[-+\d.,\s]+", lines[first_row - 1]):
        first_row -= 1  # a row of a slow channel to the right of the signals
    preamble = [unicodedata.normalize("NFKC", text) for text in lines[:first_row]]
    names, units = _pop_header(preamble, delimiter, width, list(kinds))
    if max(width, len(names)) > MAX_CHANNELS:
        raise UnreadableError(f"has more than {MAX_CHANNELS:,} columns. A text recording has one sample to a row.")
    settings = _parse_preamble_settings(preamble, delimiter) | _pop_header_settings(names, units, max(kinds))
    for column, name in enumerate(names):
        cell_kinds = set(map(classify_cell, cells[column])) if column < width else set()
        if cell_kinds <= {"missing"} and parse_name(name).kind in (REMARK, "digital"):  # text may follow in later rows
            kinds.pop(column, None)
        elif name and not cell_kinds:  # an empty named column may be a dead sensor
            kinds[column] = "number"
    if not kinds:
        raise UnreadableError(_NO_NUMBERS)
    decimal_comma = _has_decimal_comma([cell for column in cells for cell in column if classify_cell(cell) == "number"])
    names = deduplicate_names([*names, *[""] * (width - len(names))])
    kinds = dict(sorted(kinds.items()))
    text_columns = [column for column in range(len(names)) if column not in kinds]
    rows = [split_cells(text, delimiter) for text in lines[first_row:] if text_columns and not is_comment(text)]
    texts = {column: [row[column] if column < len(row) else "" for row in rows] for column in text_columns}
    units = _parse_preamble_units(preamble, delimiter, max(kinds)) | units
    own_settings = _parse_column_settings(texts, kinds)
    return TextLayout(delimiter, decimal_comma, first_row, width, names, kinds, units, settings, own_settings, texts)


def split_cells(text: str, delimiter: str) -> list[str]:
    text = text.strip().replace("\t", " ") if delimiter == SPACES else text.rstrip("\n")
    return [cell.strip() for cell in next(csv.reader([text], delimiter=delimiter, skipinitialspace=True), [])]


def is_comment(text: str) -> bool:
    """Return whether a line is a comment. A spreadsheet's #DIV/0! is a missing value instead."""
    text = text.strip()
    return text.startswith("#") and classify_cell(re.split(r"[,;|\s]", text)[0]) != "missing"


def classify_cell(cell: str) -> str:
    """Return "number", "missing", "clock" or "text"."""
    if parse_number(cell) is not None:
        return "number"
    return "missing" if not cell or FAILED_READING.fullmatch(cell) else "clock" if _CLOCK.fullmatch(cell) else "text"


def parse_time_of_day(cell: str) -> float | None:
    """Return the seconds since midnight in a cell such as 2026-10-12T08:19:16.0001, ignoring date and zone."""
    match = _CLOCK.fullmatch(cell)
    return int(match[1]) * 3600 + int(match[2]) * 60 + float(match[3].replace(",", ".")) if match else None


def _detect_delimiter(data_lines: list[str], all_lines: list[str]) -> str:
    def is_delimiter(delimiter: str) -> bool:
        return 2 * sum(len(split_cells(text, delimiter)) > 1 for text in data_lines) > len(data_lines)

    if delimiter := next(filter(is_delimiter, "\t;|"), None):
        return delimiter
    texts = [text.strip() for text in data_lines]
    numbers = [text for text in texts if parse_number(text.strip('"')) is not None and not text.endswith(",")]
    if 2 * len(numbers) > len(texts):
        return "," if _are_integer_pairs(numbers, all_lines) else _ONE_COLUMN
    if is_delimiter(SPACES) and all(classify_cell(cell) != "text" and cell[-1:] != "," for cell in texts[-1].split()):
        return SPACES  # any commas are decimal marks
    return next(filter(is_delimiter, (",", SPACES)), _ONE_COLUMN)


def _are_integer_pairs(numbers: list[str], all_lines: list[str]) -> bool:
    """Return whether 12,345 is two integers and not one decimal, judging by leading zeros (0,012) or the header."""
    if not all(re.fullmatch(r"(?!-0,)-?\d+,(?!0\d)\d+", text) for text in numbers):
        return False
    headers = [text for text in all_lines if not re.fullmatch(r"-?\d+(,\d+)?", text.strip())]
    if not headers:
        raise UnreadableError(
            f"{numbers[0]!r} could be one number with a decimal comma, or two columns. Add a row of column names."
        )
    return len(split_cells(headers[-1], ",")) == 2


def _has_decimal_comma(numbers: list[str]) -> bool:
    marked = [cell for cell in numbers if "," in cell or "." in cell]
    decisive = [cell for cell in marked if not is_ambiguous(cell)]
    if marked and not decisive and any(re.fullmatch(r"-?\d{3}", cell) for cell in numbers):
        raise UnreadableError(describe_ambiguous_number(marked[0]))
    return bool(marked) and mode(cell.rfind(",") > cell.rfind(".") for cell in decisive or marked)


def describe_ambiguous_number(cell: str) -> str:
    return f"{cell!r} could hold a decimal mark or a thousands separator. Save the file without thousands separators."


def _parse_preamble_settings(lines: Iterable[str], delimiter: str) -> Settings:
    """Parse lines such as `Sample rate: 25.6 kHz`, with normalized keys."""
    settings: Settings = {}
    for text in lines:
        if match := _SETTING.fullmatch(text.strip()):
            name = normalize_key(match[1])
            values = [_CHANNEL_BEFORE_VALUE.sub("", part) for part in match[2].split(delimiter)]
            value = values[0] if len(set(values)) == 1 else delimiter.join(values)  # repeated above each signal
            if get_field(name) is Field.SPEED and name in settings:
                settings[f"earlier{name}"] = settings[name]
            settings[name] = value
    return settings


def _parse_preamble_units(lines: Iterable[str], delimiter: str, last_column: int) -> dict[int, str]:
    """Return the unit of each column from a line such as `Vertical Units,V,A`."""
    for cells in (split_cells(text, delimiter)[: last_column + 1] for text in lines):
        if last_column > 1 and len(cells) > last_column and all(cells) and get_field(cells[0]) is Field.UNIT:
            return {column: _CHANNEL_BEFORE_VALUE.sub("", cell) for column, cell in enumerate(cells) if column}
    return {}


def _parse_column_settings(texts: dict[int, list[str]], columns: Collection[int]) -> dict[int, Settings]:
    """Return the settings of each signal, from a pair of short name and value columns to its left."""
    settings_by_column: dict[int, Settings] = {}
    settings: Settings = {}
    for column in range(max(columns) + 1):
        names, values = texts.get(column), texts.get(column + 1)
        if names and values and any(names) and not any([*names[len(names) // 2 :], *texts.get(column - 1, ())]):
            settings = {normalize_key(name): value for name, value in zip(names, values, strict=True) if name and value}
        elif column in columns:
            settings_by_column[column] = settings
    return settings_by_column


def _pop_header_settings(names: list[str], units: dict[int, str], last_column: int) -> Settings:
    """Remove and return the settings after the last signal: names with a number below, or as in `tInc = 8e-5`."""
    settings: Settings = {}
    for column in range(last_column + 1, len(names)):
        if match := _NAMED_NUMBER.fullmatch(names[column]):
            settings[normalize_key(match[1])], names[column] = match[2], ""
        elif classify_cell(units.get(column, "")) == "number":
            settings[normalize_key(names[column])], names[column] = units.pop(column), ""
    return settings


def _classify_column(cells: list[str]) -> str | None:
    """Return "number", "clock", or None for text. Malformed numbers count, so that they are later reported."""
    counts = Counter(map(classify_cell, cells))
    if 2 * counts["clock"] > len(cells):
        return "clock"
    malformed = {cell for cell in cells if _MALFORMED_NUMBER.fullmatch(cell)}
    return "number" if cells and (not counts["text"] or 4 * (counts["number"] + len(malformed)) > len(cells)) else None


def _is_data(text: str, delimiter: str, kinds: dict[int, str]) -> bool:
    """Return whether a line is a data row. One with a malformed or missing value is not mistaken for the header."""
    cells = split_cells(text, delimiter)
    numbered = [str(number) for number in range(len(cells))]
    if is_comment(text) or (len(cells) > 1 and cells in (numbered, ["", *numbered[:-1]])):  # pandas' default names
        return False
    values = [cells[column] if column < len(cells) else "" for column in kinds]
    malformed = r".*\d.*" if "number" in map(classify_cell, values) else _MALFORMED_NUMBER
    if any(classify_cell(cell) == "text" and not re.fullmatch(malformed, cell) for cell in values):
        return False
    is_setting = re.search(r"[:=]", text) and min(kinds) < 2 and "clock" not in kinds.values()
    return len(cells) > max(kinds) and not is_setting and any(cell.strip("-") for cell in values)


def _split_header(text: str, delimiter: str) -> list[str]:
    text = re.sub(r"^#(?![,;|\t])", "", text)  # a comment mark, unless it is the first column's name
    if delimiter == SPACES:
        return [name.strip('"') for name in _NAME_AND_UNIT.findall(text)]
    return split_cells(text, delimiter)


def _is_unit(cell: str) -> bool:
    text = cell.strip("()[] ")
    return set(text) == {"-"} or is_signal_unit(text) or text.lower() in SECONDS_BY_UNIT or cell[:1] in ("(", "[")


def _pop_header(
    preamble: list[str], delimiter: str, width: int, columns: list[int]
) -> tuple[list[str], dict[int, str]]:
    """Remove the column names and an optional row of units from the end of `preamble`, and return both."""

    def is_header(text: str, has_units: bool = False) -> bool:
        cells = _split_header(text, delimiter)
        while len(cells) > columns[-1] + 1 and not cells[-1]:
            cells.pop()
        if width == 1 and re.search(r"[:=]", text):
            return False
        is_name_and_value = len(cells) == 2 and [classify_cell(cell) for cell in cells] == ["text", "number"]
        is_channel_number = has_units and re.fullmatch(r"\d", cells[-1])  # as in `x-axis,1`
        return len(cells) > columns[-1] and (bool(is_channel_number) or not is_name_and_value)

    units = {}
    if len(preamble) > 1 and is_header(preamble[-1]) and is_header(preamble[-2], has_units=True):
        row = _split_header(preamble[-1], delimiter)
        cells = [cell for column, cell in enumerate(row) if column <= columns[-1] or classify_cell(cell) != "number"]
        are_all_units = all(_is_unit(cell) or classify_unit(cell) for cell in cells if cell)
        if 2 * sum(map(_is_unit, cells)) >= sum(map(bool, cells)) or (are_all_units and any(map(_is_unit, cells))):
            for column, cell in enumerate(row):
                units[column] = cell if classify_cell(cell) == "number" else cell.strip("()[] -")
            preamble.pop()
    names = _split_header(preamble.pop(), delimiter) if preamble and is_header(preamble[-1], bool(units)) else []
    if len(names) > 1 and not units and names[0].lower() in SECONDS_BY_UNIT and all(map(_is_unit, filter(None, names))):
        units = dict(enumerate(names))  # as in `second,Volt` with no names above
    is_sentence = delimiter == SPACES and len(names) != width
    return ([] if is_sentence else names), units
