"""Read columns of numbers from delimited text, as loggers and spreadsheets save it."""

import math
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path

import numpy as np

from mskacnn.recordings import contents
from mskacnn.recordings.channel_metadata import find_serial, inherit_properties
from mskacnn.recordings.channel_names import can_name_clock, can_name_time
from mskacnn.recordings.contents import TRUNCATED, FileContents, StoredChannel, UnreadableError
from mskacnn.recordings.formats import text_layout
from mskacnn.recordings.formats.text_layout import SPACES, TextLayout, classify_cell, is_comment, split_cells
from mskacnn.recordings.numbers import is_ambiguous, parse_number
from mskacnn.recordings.tables import detect_encoding

_HEAD_BYTES = 2**16
_HEAD_LINES = 400
_BLOCK_LINES = 2**13
_SECONDS_PER_DAY = 86_400
_CLOCK_SEARCH_COLUMNS = 5  # a date or a row number may precede the clock

type Line = tuple[int, str]  # (line number, text)


def read_contents(path: Path, encoding: str) -> FileContents:
    with path.open("rb") as raw:
        head_bytes = raw.read(_HEAD_BYTES)
    if len(head_bytes) == _HEAD_BYTES:
        head_bytes = head_bytes.rstrip(bytes(range(128, 256)))  # the last character may be incomplete
    with path.open(encoding=detect_encoding(head_bytes, encoding), errors="replace") as file:
        lines = ((number, text) for number, text in enumerate(file, 1) if text.strip(' ,;|"\t\n\x1a\xa0'))
        head = list(islice(lines, _HEAD_LINES))
        layout = text_layout.detect_layout([text for _, text in head])
        table, is_truncated = _parse_table(path, chain(head[layout.first_row :], lines), layout)

    values_by_column = dict(zip(layout.kinds, _separate_slow_rows(table), strict=True))
    channels, clocks = [], []
    for column, name in enumerate(layout.names):
        values = values_by_column[column] if column in values_by_column else np.array(layout.texts[column], object)
        unit = layout.units.get(column)
        if layout.kinds.get(column) == "clock":
            values, unit = np.unwrap(values, period=_SECONDS_PER_DAY), "s"
        if column in values_by_column or name != f"column {column + 1}" or any(values[len(values) // 2 :]):
            settings = layout.own_settings.get(column, {}) | ({"unit": unit} if unit else {})
            properties = inherit_properties(layout.settings, settings)
            channel = StoredChannel.from_array(name, values, properties=properties, shares_unit=not unit)
            if column not in values_by_column:
                channel.count, channel.text_reader = table.shape[1], values.tolist
            channels.append(channel)
            if layout.kinds.get(column) == "clock":
                clocks.append(channel)
    channels = _merge_clock_columns(channels, clocks)
    return FileContents(channels, TRUNCATED if is_truncated else None, serial=find_serial(layout.settings))


def _parse_table(path: Path, lines: Iterator[Line], layout: TextLayout) -> tuple[np.ndarray, bool]:
    """Return the values, shape `[columns, rows]`, and whether an incomplete last line was dropped."""
    blocks, limit = [], contents.DecompressionLimit(path)
    while block := list(islice(lines, _BLOCK_LINES)):
        limit.reserve_bytes(contents.CELL_BYTES * len(block) * len(layout.kinds))  # short rows are padded
        last_text = block[-1][1]
        values = _parse_block_with_numpy(block, layout)
        if values is None:
            values = np.array([_parse_row(line, layout) for line in block if not is_comment(line[1])], float)
        blocks.append(values.reshape(-1, len(layout.kinds)).T)
    is_short = len(split_cells(last_text, layout.delimiter)) < layout.width and not is_comment(last_text)
    is_truncated = is_short and not last_text.endswith("\n")
    table = np.concatenate(blocks, axis=1)
    return table[:, : table.shape[1] - is_truncated], is_truncated


def _separate_slow_rows(table: np.ndarray) -> list[np.ndarray]:
    """Return the columns of `table`. If slow channels have rows of their own, each column keeps only its own rows."""
    is_present = ~np.isnan(table)
    is_dense = 2 * is_present.sum(axis=1) > table.shape[1]
    if is_dense.all():
        return list(table)
    is_signal = is_dense & [(np.diff(column) < 0).mean() > 0.02 for column in table]  # not times, which any row has
    is_slow = is_present.any(axis=1) & ~is_present[:, is_present[is_signal].any(axis=0)].any(axis=1) & is_signal.any()
    is_fast_row = ~is_present[is_slow].any(axis=0)
    return [column[is_present[index] if is_slow[index] else is_fast_row] for index, column in enumerate(table)]


def _parse_block_with_numpy(block: list[Line], layout: TextLayout) -> np.ndarray | None:
    """Parse `block` with NumPy, which is many times faster. Return None unless all rows are complete and plain."""
    text = "".join([text for _, text in block])
    delimiter = None if layout.delimiter == SPACES else layout.delimiter
    if layout.decimal_comma and ("." in text or delimiter == ","):
        return None
    if delimiter and text.count(delimiter) != (layout.width - 1) * len(block):
        return None
    rows = (text.replace(",", ".") if layout.decimal_comma else text).rstrip("\n").split("\n")
    columns = list(layout.kinds) if delimiter else None
    try:
        values = np.loadtxt(rows, delimiter=delimiter, usecols=columns, quotechar='"', comments=None)
        return values.reshape(len(block), len(layout.kinds))
    except ValueError:
        return None


def _parse_row(line: Line, layout: TextLayout) -> list[float]:
    """Parse one line. A missing value becomes NaN, since dropping it would join samples that are not adjacent."""
    number, text = line
    cells = split_cells(text, layout.delimiter)
    if any(cells[len(layout.names) :]):
        raise UnreadableError(f"line {number} has more cells than the lines before it. Correct or remove the line.")
    values = []
    for column, kind in layout.kinds.items():
        cell = cells[column] if column < len(cells) else ""
        value = text_layout.parse_time_of_day(cell) if kind == "clock" else parse_number(cell)
        if value is None and classify_cell(cell) != "missing":
            raise UnreadableError(f"line {number}: {cell[:40]!r} is not a number. Correct or remove the line.")
        if ("," in cell) != layout.decimal_comma and is_ambiguous(cell):
            raise UnreadableError(f"line {number}: {text_layout.describe_ambiguous_number(cell)}")
        values.append(math.nan if value is None else value)
    return values


def _merge_clock_columns(channels: list[StoredChannel], clocks: Sequence[StoredChannel]) -> list[StoredChannel]:
    """Merge hour, minute, second and subsecond columns into one channel. `clocks` have cells such as 08:19:16."""
    date_index = next((index for index in range(2) if _is_date(channels[index : index + 3])), None)
    for first, channel in enumerate(channels[:_CLOCK_SEARCH_COLUMNS]):
        if date_index is not None and first < date_index + 3 and channel not in clocks:
            continue
        is_clock = channel in clocks
        seconds = _read_integers(channel, np.inf) if is_clock else _read_time_of_day(channels[first : first + 3])
        if seconds is None:
            continue
        stop = first + (1 if is_clock else 3)
        has_ticks = bool(np.ptp(seconds))
        if is_clock and not has_ticks and any(can_name_time(c.name) for c in channels[stop : stop + 1]):
            continue  # a start time, followed by the elapsed time
        fraction_s, fraction_columns = _read_subseconds(channels[stop : stop + 2], has_ticks)
        stop += fraction_columns
        seconds = np.unwrap(seconds, period=_SECONDS_PER_DAY) + fraction_s
        steps_s = np.diff(seconds)
        # Sensors that are stuck at integers must not be merged.
        if stop - first > 1 and steps_s.any() and np.sum(steps_s < 0) <= min(2, np.sum(steps_s > 0) - 1):
            first -= 3 * (date_index == first - 3)
            name = f"{channels[first].name} to {channels[stop - 1].name}"
            clock = StoredChannel.from_array(name, seconds, properties={"unit": "s"})
            return [*channels[:first], clock, *channels[stop:]]
    return channels


def _read_integers(channel: StoredChannel, limit: float) -> np.ndarray | None:
    """Return the values if they are integers in `[0, limit)` and the name fits a clock field, or else None."""
    if channel.dtype.kind != "f" or not channel.count or not (limit == np.inf or can_name_clock(channel.name)):
        return None
    for count in (64, channel.count):  # the first values usually decide
        values = channel.read_values(0, count)
        if not np.all((values == np.rint(values)) & (values >= 0) & (values < limit)):
            return None
    return values


def _read_time_of_day(channels: list[StoredChannel]) -> np.ndarray | None:
    if len(channels) < 3 or channels[2].dtype.kind != "f" or not can_name_clock(channels[2].name):
        return None
    if (hours := _read_integers(channels[0], 24)) is None or (minutes := _read_integers(channels[1], 60)) is None:
        return None
    seconds = channels[2].read_values(0, channels[2].count)
    return hours * 3600 + minutes * 60 + seconds if np.all((seconds >= 0) & (seconds <= 60)) else None


def _is_date(channels: list[StoredChannel]) -> bool:
    """Return whether three channels hold a year (first or last), a month and a day."""
    columns = (_read_integers(channel, 2200) for channel in channels)
    parts = [values[0] for values in columns if values is not None and np.ptp(values) < 32]
    return len(parts) == 3 and max(parts[::2]) > 1900 and min(parts) >= 1 and sorted(parts)[1] <= 31


def _read_subseconds(channels: list[StoredChannel], has_ticks: bool) -> tuple[np.ndarray | float, int]:
    """Return the fraction of a second from a ms, us or ns column, or ms and us; and the number of columns used."""
    if not channels or channels[0].dtype.kind != "f" or not can_name_clock(channels[0].name):
        return 0.0, 0
    counts = channels[0].read_values(0, channels[0].count)
    wraps = bool((np.diff(counts) < 0).any())  # it must wrap whenever the second changes
    if not (_is_counting_up(counts) and wraps == has_ticks and counts.min() >= 0 and 10 < counts.max() <= 1e9):
        return 0.0, 0
    per_second = next(size for size in (1e3, 1e6, 1e9) if counts.max() <= size)
    micros = _read_integers(channels[1], 1000) if per_second == 1e3 and len(channels) > 1 else None
    if micros is not None and micros.any() and _is_counting_up(1000 * counts + micros):
        return counts / 1e3 + micros / 1e6, 2
    is_row_number = per_second > 1e3 and np.median(np.diff(counts)) == 1
    return (0.0, 0) if is_row_number else (counts / per_second, 1)


def _is_counting_up(counts: np.ndarray) -> bool:
    steps = np.diff(counts)
    return bool(np.sum(steps > 0) > 20 * np.sum(steps < 0))
