"""Read the time records of a Universal File: dataset 58, as text or binary.

pyuff parses each dataset, but they are located here, since pyuff silently skips a truncated one.
"""

import re
from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from pyuff.datasets.dataset_58 import _extract58

from mskacnn.recordings.contents import MAX_CHANNELS, TRUNCATED, FileContents, StoredChannel, UnreadableError
from mskacnn.recordings.tables import decode_text, deduplicate_names

_OPENING = re.compile(rb"(?:\xef\xbb\xbf)?\s*-1 *\r?\n( *(\d+)([bB]?)[^\n]*)\n")
_RECORDS = re.compile(rb"(?:[^\n]*\n){11}")
_CLOSING = re.compile(rb"    -1 *(?:\r?\n|\r?\Z)")
_CLOSING_LINE = re.compile(rb"    -1(?<![^\n].{6}) *(?:\r?\n|\r?\Z)")
_ONLY_PADDING = re.compile(rb"[\s\0\x1a]*\Z")
_GENERAL, _TIME_RESPONSE = 0, 1  # function types
_TIME, _RPM, _VIBRATION = 17, 19, (11, 12)  # data types
_QUANTITY_BY_DATA_TYPE = {2: "stress", 3: "strain", 5: "temperature", 9: "force", 13: "force", 15: "pressure"}
_DIRECTIONS = ("", "X", "Y", "Z", "RX", "RY", "RZ")
_VALUES_PER_LINE = 6

type Function = dict[str, Any]  # the fields of one dataset 58, by pyuff's names


def read_contents(path: Path, encoding: str) -> FileContents:
    functions, defect, content = [], None, path.read_bytes()
    if content.startswith((BOM_UTF16_LE, BOM_UTF16_BE)):  # the datasets are found by their bytes
        content = decode_text(content).encode()
    for function in _parse_datasets(content, encoding):
        if function is None:
            defect = TRUNCATED
            break
        functions.append(function)
        if len(functions) > MAX_CHANNELS:
            break
        if not 0 <= len(function["data"]) - function["num_pts"] < _VALUES_PER_LINE:  # the last line may be padded
            defect = "a record of the file does not hold the number of samples that it declares"
        else:
            function |= {key: function[key][: function["num_pts"]] for key in ("x", "data")}
    if not functions:
        raise UnreadableError("holds no whole dataset 58. Export time records as UFF 58 or 58b, or copy it again.")
    pairs = zip(_choose_names(functions), functions, strict=True)
    return FileContents([channel for pair in pairs for channel in _build_channels(*pair)], defect)


def _parse_datasets(content: bytes, encoding: str) -> Iterator[Function | None]:
    """Yield each dataset 58, and finally None if the file is truncated or malformed."""
    position = 0
    while not _ONLY_PADDING.match(content, position):
        opening = _OPENING.match(content, position)
        records = opening and opening[2] == b"58" and _RECORDS.match(content, opening.end())
        start = records.end() if records else opening.end() if opening else len(content)
        # Binary samples may look like the closing line.
        binary_bytes = int(opening[1][31:43]) if records and opening and opening[3] else 0
        ending = _CLOSING if opening and opening[3] else _CLOSING_LINE
        closing = ending.search(content, start + binary_bytes) or ending.search(content, start)
        if not (opening and closing):
            yield None
            return
        if records:
            yield _parse_dataset(opening[1], records[0], content[start : closing.start()], bool(opening[3]), encoding)
        position = closing.end()


def _parse_dataset(type_line: bytes, records: bytes, body: bytes, is_binary: bool, encoding: str) -> Function:
    """Parse one dataset. This is the only use of pyuff's private `_extract58`."""
    if is_binary and int(type_line[13:19]) != 2:
        raise UnreadableError("holds binary numbers that are not IEEE 754. Export it as text.")
    lines = records.splitlines()
    # Mask non-ASCII bytes one for one, since the fields have fixed columns.
    header = re.sub(rb"[^ -~\n]", b"?", b"\n".join(line.ljust(80) for line in (b"    -1", type_line.rstrip(), *lines)))
    body = body if is_binary else b"\n".join(filter(None, map(bytes.rstrip, body.splitlines())))
    function: Function = _extract58(header + b"\n" + body)
    labels = {"id1": lines[0], "rsp_ent_name": lines[5][31:41], "ordinate_axis_units_lab": lines[8][47:]}
    for key, label in labels.items():
        function[key] = label.decode() if label.isascii() else decode_text(label, encoding)
    return {key: re.sub(r"(?i)^none$", "", v.strip()) if isinstance(v, str) else v for key, v in function.items()}


def _choose_names(functions: list[Function]) -> list[str]:
    """Name each record by its first ID line, or by its measurement point if that line is not unique."""
    counts = Counter(function["id1"] for function in functions)
    unique_titles = {title for title, count in counts.items() if title and count == 1}
    names = [f["id1"] if f["id1"] in unique_titles else _format_point_name(f) or f["id1"] for f in functions]
    return deduplicate_names([name or "record" for name in names])


def _format_point_name(function: Function) -> str:
    direction = function["rsp_dir"]
    axis = f"{'-' if direction < 0 else '+'}{_DIRECTIONS[abs(direction)]}" if 0 < abs(direction) < 7 else ""
    return " ".join(filter(None, (function["rsp_ent_name"], str(function["rsp_node"] or ""), axis)))


def _build_channels(name: str, function: Function) -> list[StoredChannel]:
    quantity, axis_unit = function["ordinate_spec_data_type"], function["abscissa_axis_units_lab"] or "s"
    unit = function["ordinate_axis_units_lab"] or ("rpm" if quantity == _RPM else "")
    is_over_time = function["abscissa_spec_data_type"] in (0, 1, _TIME)
    channel = StoredChannel.from_array(name, np.asarray(function["data"]))
    channel.properties = {"unit": unit, "wfxunitstring": axis_unit, "mskacnnisvibration": quantity in _VIBRATION}
    if function["func_type"] != _TIME_RESPONSE and not (function["func_type"] == _GENERAL and is_over_time):
        channel.properties["wfxunitstring"] = "Hz"  # as for any spectrum
        return [channel]
    if quantity in _QUANTITY_BY_DATA_TYPE and not unit:
        channel.skip_reason = f"{_QUANTITY_BY_DATA_TYPE[quantity]} channel"
    if function["abscissa_spacing"]:
        channel.properties["dt"] = f"{function['abscissa_inc']:.5E}"  # with the file's precision
        return [channel]
    return [StoredChannel.from_array(f"{name} time", function["x"], properties={"unit": axis_unit}), channel]
