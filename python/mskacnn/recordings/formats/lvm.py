"""Read LabVIEW Measurement (.lvm) text files with lvm_read, after normalizing them to the form that it requires."""

import math
import re
from pathlib import Path
from typing import Any

import lvm_read
import numpy as np

from mskacnn.recordings import contents
from mskacnn.recordings.channel_metadata import find_serial
from mskacnn.recordings.contents import TRUNCATED, FileContents, StoredChannel, UnreadableError
from mskacnn.recordings.conventions import normalize_keys
from mskacnn.recordings.numbers import estimate_rounding_error, infer_rates
from mskacnn.recordings.tables import decode_text

_STEP_TEXT_KEY = "Delta_X_As_Printed"
_TITLE = re.compile(r"LabVIEW Measurement.*\n\W*\w+ *([\t,;|])", re.IGNORECASE)
_QUOTED = re.compile(r'"([^"\n]*)"')
_SPECIAL_BLOCK = re.compile(r"\*\*\*Start_Special\*\*\*.*?(?:\*\*\*End_Special\*\*\*[^\n]*|\Z)", re.DOTALL)
_TAG_BEFORE_CHANNELS = re.compile(r"Notes|Test_\w+|UUT_\S+|\*\*\*End_of_Header\*\*\*")
_NUMBER_STARTS = frozenset("0123456789-")
_TIME_COLUMN = "X_Value"

type Segment = dict[str, Any]


def read_contents(path: Path, encoding: str) -> FileContents:
    text = decode_text(path.read_bytes(), encoding)
    lines, separator = _normalize_lines(text)
    max_width = max((names.count(separator) for names in re.findall(f"{_TIME_COLUMN}.*", text)), default=0)
    cell_count = len(lines) * max_width  # short rows are padded
    contents.DecompressionLimit(path).reserve_bytes(contents.CELL_BYTES * cell_count)
    parsed = lvm_read.read_lines(lines, separator)  # undocumented, but `read` would write a pickle beside the file
    runs: list[list[Segment]] = []
    for segment in (parsed[number] for number in range(parsed["Segments"])):
        if runs and _is_continuation(runs[-1][-1], segment):
            runs[-1].append(segment)
        else:
            runs.append([segment])
    settings = normalize_keys({name: value for name, value in parsed.items() if isinstance(value, str)})
    channels = []
    for number, run in enumerate(runs, 1):
        channels += _build_channels(run, f"Segment {number}" if len(runs) > 1 else "", settings)
    is_short = any(len(s["data"]) < np.nanmax([0, *s.get("Samples", [])]) for run in runs for s in run)
    # An editor may drop the final newline, so its absence means truncation only if the row count differs.
    last = runs[-1][-1]
    is_unterminated = not text.rstrip(" \x1a").endswith("\n") and len(last["data"]) not in last.get("Samples", [])
    is_truncated = is_short or is_unterminated or text.rfind("***Start_Special") > text.rfind("***End_Special")
    return FileContents(channels, TRUNCATED if is_truncated else None, serial=find_serial(settings))


def _normalize_lines(text: str) -> tuple[list[str], str]:
    """Return the normalized lines and their separator. The only empty lines are those that open a segment."""
    text = _SPECIAL_BLOCK.sub("", _QUOTED.sub(r"\1", text))
    if not (title := _TITLE.search(text)):
        raise UnreadableError("has a damaged LabVIEW Measurement header. Copy it again from its source.")
    separator, padding = title[1], f"{title[1]} \xa0\x1a"
    # Without a Decimal_Separator line, as before LabVIEW 8.6, numbers use the PC's decimal mark.
    lines = [] if separator == "," else [f"Decimal_Separator{separator},"]
    is_data, channels_index = False, None
    for line in text[title.start() :].split("\n"):
        if is_data and (line[:1] in _NUMBER_STARTS or line[1:2] in _NUMBER_STARTS):
            lines.append(line)
            continue
        tag, _, values = (part.strip(" ") for part in line.rstrip(padding).partition(separator))
        if not (tag or values) or _TAG_BEFORE_CHANNELS.fullmatch(tag):
            continue
        if is_data and tag not in ("Channels", "X_Value"):
            lines.append(line)
            continue
        cells = [cell.replace("\xa0", " ").strip() for cell in values.split(separator)]
        if len(cells) > 2 * contents.MAX_CHANNELS:
            raise UnreadableError(contents.TOO_MANY_CHANNELS)
        if tag == "Channels":
            is_data, channels_index = False, len(lines) + 1
            lines.append("\n")
        elif tag == "X_Value":
            if is_data:  # repeated column names without a header
                continue
            if channels_index is None:
                raise UnreadableError("has no Channels line above its columns. Copy it again from its source.")
            cells = cells[:-1] if cells[-1] == "Comment" else cells
            lines[channels_index] += separator * (len(cells) - 1)  # lvm_read takes the width from this line
            is_data = True
        elif tag == "Delta_X":
            lines.append(separator.join([_STEP_TEXT_KEY, *cells]))
        lines.append(separator.join([tag, *cells]))
    return lines, separator


def _get_start_and_step(segment: Segment) -> tuple[float, float]:
    has_times = segment["Channel names"][0] == _TIME_COLUMN and len(segment["data"])
    return segment["data"][0, 0] if has_times else segment.get("X0", [math.nan])[0], segment.get("Delta_X", [1])[0]


def _is_continuation(earlier: Segment, later: Segment) -> bool:
    """Return whether `later` has the same channels as `earlier` and follows it without a gap."""
    (start, step), (next_start, next_step) = _get_start_and_step(earlier), _get_start_and_step(later)
    length = step * len(earlier["data"])
    is_same = all(earlier.get(key) == later.get(key) for key in ("Channel names", "Y_Unit_Label")) and step == next_step
    rounding = estimate_rounding_error(earlier.get(_STEP_TEXT_KEY, ["1"])[0] or "1") * len(earlier["data"])
    return is_same and abs(start + length - next_start) <= step / 2 + rounding


def _strip_padding(values: np.ndarray, declared_count: int) -> np.ndarray:
    """Remove the trailing NaNs that pad a shorter channel. Those within `declared_count` are failed samples."""
    return values[: max(declared_count, np.flatnonzero(np.append(True, ~np.isnan(values)))[-1])]


def _build_channels(segments: list[Segment], group: str, settings: dict[str, Any]) -> list[StoredChannel]:
    header = segments[0]
    names = header["Channel names"]
    first_signal = int(names[0] == _TIME_COLUMN)
    counts = [count for count in header.get("Samples", []) if not math.isnan(count)]
    channels = []
    for column, name in enumerate(names):
        if name == "Comment":
            continue

        def get_field(key: str, index: int = column - first_signal + (name == _TIME_COLUMN)) -> Any:
            values = header.get(key, [])
            return values[index] if index < len(values) else None

        tables = [segment["data"] for segment in segments if segment["data"].ndim == 2]
        blocks = [table[:, column] if column < table.shape[1] else np.full(len(table), np.nan) for table in tables]
        if len(set(counts)) > 1:
            fraction = np.nan_to_num(get_field("Samples") or 0) / max(counts)
            blocks = [_strip_padding(block, round(fraction * len(block))) for block in blocks]
        samples = np.concatenate([np.empty(0), *blocks])
        if not name and np.isnan(samples).all():
            continue
        channel = StoredChannel.from_array(name or f"column {column + 1}", samples, group=group)
        if name == _TIME_COLUMN:
            channel.properties = settings | {"unit": "s" if (get_field("X_Dimension") or "Time") == "Time" else "Hz"}
        else:
            channel.properties = settings | {"unit": get_field("Y_Unit_Label")}
            if get_field("X_Dimension") == "Frequency":
                channel.properties["wfxunitstring"] = "Hz"
            step = get_field("Delta_X")
            if step and 0 < step != 1:  # printed with few digits, so a time column takes precedence
                channel.known_rates_hz = infer_rates(get_field(_STEP_TEXT_KEY))
        channels.append(channel)
    return channels
