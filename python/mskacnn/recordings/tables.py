"""Decode and parse delimited text as spreadsheets save it."""

import codecs
import csv
import io
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import islice

from charset_normalizer import from_bytes

from mskacnn.recordings.contents import UnreadableError
from mskacnn.recordings.numbers import FORMULA_PREFIXES
from mskacnn.recordings.options import WESTERN_CODE_PAGE
from mskacnn.text_format import format_list

_DELIMITERS = ",;\t|"
_MAX_TITLE_ROWS = 50


def detect_encoding(raw: bytes, code_page: str) -> str:
    """Return the codec of `raw`: UTF-8, UTF-16 or `code_page`. Raise `UnreadableError` if none fits."""
    matches = from_bytes(raw, cp_isolation=["utf_8", "utf_16", codecs.lookup(code_page).name], threshold=1.0)
    # Valid UTF-8 takes precedence over any code page.
    match = min(matches, key=lambda match: match.encoding != "utf_8", default=None)
    if match is None:
        raise UnreadableError(
            f"is not text in Unicode or {code_page}. Save it as CSV in UTF-8. "
            "For a recording or a manifest, --encoding can name another code page."
        )
    return "utf_8_sig" if match.encoding == "utf_8" else match.encoding


def decode_text(raw: bytes, code_page: str = WESTERN_CODE_PAGE) -> str:
    """Decode `raw` as Unicode or `code_page`, and normalize the line endings to line feeds."""
    return io.TextIOWrapper(io.BytesIO(raw), detect_encoding(raw, code_page)).read()


def _parse_rows(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number and the stripped cells of each nonblank row."""
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    for row in reader:
        cells = [cell.strip() for cell in row]
        if any(cells):
            yield reader.line_num, cells


def parse_table(
    content: bytes,
    column_name: Callable[[str], str],
    is_header: Callable[[set[str]], bool],
    code_page: str = WESTERN_CODE_PAGE,
) -> Iterator[tuple[int, dict[str, str]]] | None:
    """Return the line number and cells by column of each row below the header, or None if there is no header.

    `column_name` normalizes a header cell. The first delimiter and row whose names satisfy `is_header` are used.
    """
    text = decode_text(content, code_page)
    for delimiter in _DELIMITERS:
        for index, (_, cells) in enumerate(islice(_parse_rows(text[: 2**16], delimiter), _MAX_TITLE_ROWS)):
            if is_header(set(map(column_name, cells))):
                return _map_rows_to_columns(islice(_parse_rows(text, delimiter), index, None), column_name)
    return None


def _map_rows_to_columns(
    rows: Iterator[tuple[int, list[str]]], column_name: Callable[[str], str]
) -> Iterator[tuple[int, dict[str, str]]]:
    header = [column_name(cell) for cell in next(rows)[1]]
    names = [name for name in header if name]
    if len(set(map(str.casefold, names))) < len(names):
        raise UnreadableError(f"has a column twice among {format_list(names)}. Remove one.")
    for line, cells in rows:
        repeats_header = column_name(cells[0]) == header[0] and [column_name(cell) for cell in cells] == header
        if repeats_header or (cells[0].startswith("#") and not any(cells[1:])):
            continue
        if any(cells[len(header) :]):
            raise UnreadableError(
                f"line {line} has more cells than the header. Put quotes around a value that holds the separator."
            )
        texts = [cell[1:] if cell[:1] == "'" and cell[1:2] in FORMULA_PREFIXES else cell for cell in cells]
        yield line, dict.fromkeys(names, "") | {name: text for name, text in zip(header, texts, strict=False) if name}


def deduplicate_names(names: list[str]) -> list[str]:
    """Name unnamed columns by their number, and prefix that number to names that occur more than once."""
    names = [name or f"column {number}" for number, name in enumerate(names, 1)]
    counts = Counter(names)
    return [name if counts[name] == 1 else f"{number}:{name}" for number, name in enumerate(names, 1)]
