"""Find the recordings among files and directories, and detect each file's format by its suffix and first bytes."""

import errno
import logging
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from mskacnn.files import is_file, resolve_path
from mskacnn.recordings.conventions import normalize_key
from mskacnn.recordings.recording import RESULT_MARKER
from mskacnn.text_format import join_truncated

_log = logging.getLogger(__name__)
READER_BY_SUFFIX = {
    ".tdms": "tdms",
    ".mat": "matlab",
    ".h5": "hdf5",
    ".hdf5": "hdf5",
    ".wav": "wav",
    ".npy": "arrays",
    ".npz": "arrays",
    ".uff": "uff",
    ".unv": "uff",
    ".uff58": "uff",
    ".lvm": "text",  # LabVIEW may write it without its header
    ".csv": "text",
    ".tsv": "text",
    ".txt": "text",
}
_HEAD_BYTES = 2**13
_NUMERIC_ROW = re.compile(rb'[-+.,;|"\t ]*\d[-+.,;|:/"\t eETZ\d]*')
_BINARY_START = re.compile(
    rb"(?P<tdms>TDS[mh])|(?P<matlab>MATLAB \d\.\d MAT)|(?P<hdf5>\x89HDF)|(?P<wav>(?:RIFF|RIFX|RF64)....WAVE)"
    rb"|(?P<arrays>\x93NUMPY|PK\x03\x04.{26}[ -~]+\.npy)",
    re.DOTALL,
)
_TEXT_START = re.compile(
    rb"(?ms)(?P<lvm>.{0,999}?(?i:LabVIEW Measurement).*?End_of_Header|LabVIEW Measurement\s*$)"
    rb"|(?P<uff>\W*^    -1 *\r?\n[ \d]{5}\d(?:b[ \d]*| *)\r?\n[^\n]*[A-Za-z])"
)
_GENERIC_SUFFIX = re.compile(r"\.dat|\.asc|\.prn|[\W\d_]*")  # implies no format, as in 2026.01.01.10.00.00
MANIFEST, MODEL, _RESULT, _INDEX = "a manifest", "a model", "results of mskacnn", "a TDMS index"
_FILE_NAME = re.compile(rb'[^\s,;|"]\.[A-Za-z]\w{0,4}(?=["\s]*(?:[,;|\t]|$))')
_VERDICT = re.compile(rb"\b(pass|fail|retest|error)\b")
_MAX_ROWS_PER_FILE = 32
# Matches the marker as a TDMS property name, but not as a string value such as the file's name.
_RESULT_PROPERTY = re.compile(rb"(?<!\x20\0\0\0)\x0e\0\0\0" + RESULT_MARKER.encode())
_MODEL_MARKER = "mskacnn_model"
_TEMPORARY_FILE = re.compile(r"\..*\.(resume|partial|replaced)")
_MAX_LOGGED_NAMES = 20
# False for an inaccessible path, which is then listed as a recording and gets an error row.
_is_accessible_directory = os.path.isdir

type SkippedFiles = dict[Path, str]  # the kind of each file that is not a recording


def get_stem(path: Path) -> str:
    """Return the file name without its suffix. A suffix without letters counts as part of the name."""
    return path.stem if any(map(str.isalpha, path.suffix)) else path.name


def _split_nonblank_lines(head: bytes) -> list[bytes]:
    """Return the nonblank lines of `head`. NUL bytes are removed, so that ASCII patterns also match UTF-16."""
    return [line for line in head.replace(b"\0", b"").splitlines() if line.strip(b' ,;|"\t')]


def detect_reader(path: Path) -> str | None:
    """Return the name of the module in `formats` that reads `path`, or None for an unknown format."""
    by_suffix = READER_BY_SUFFIX.get(path.suffix.lower())
    if by_suffix not in (None, "text"):
        return by_suffix
    with path.open("rb", buffering=0) as file:
        head = file.read(_HEAD_BYTES)
    if match := _BINARY_START.match(head) or _TEXT_START.match(head.replace(b"\0", b"")):
        return match.lastgroup
    return by_suffix or ("text" if _is_table(head) else None)


def _is_table(head: bytes) -> bool:
    lines = _split_nonblank_lines(head)
    second_half = lines[len(lines) // 2 :]
    is_long = len(second_half) > 8 or len(head) == _HEAD_BYTES
    return is_long and 2 * sum(bool(_NUMERIC_ROW.fullmatch(line)) for line in second_half) > len(second_half)


def find_recordings(paths: Iterable[Path | str]) -> list[Path]:
    """Return each recording once: in the order of `paths`, and recursively by name within a directory.

    Other files are logged. Missing, damaged and unlistable paths are included, so that opening them reports the error.
    """
    roots = [Path(path) for path in ([paths] if isinstance(paths, str | Path) else paths)]
    recordings, skipped = partition_files(roots)
    log_skipped_files(skipped)
    return recordings or [path for path in roots if not _is_accessible_directory(path)]


def partition_files(paths: Iterable[Path]) -> tuple[list[Path], SkippedFiles]:
    """Return the recordings under `paths`, and the kind of every other file."""
    candidates, skipped = list_candidates(paths)
    skipped |= {path: kind for path in candidates if (kind := identify_non_recording(path))}
    return [path for path in candidates if path not in skipped], skipped


def list_candidates(paths: Iterable[Path]) -> tuple[list[Path], SkippedFiles]:
    """Partition files by name, opening only those with a generic suffix. `identify_non_recording` checks content."""
    path_by_key: dict[str, Path] = {}
    skipped: SkippedFiles = {}
    for path in paths:
        for candidate in _walk_directory(path, set(), skipped) if _is_accessible_directory(path) else [path]:
            path_by_key.setdefault(os.path.normcase(os.path.abspath(candidate)), candidate)  # noqa: PTH100
    return list(path_by_key.values()), skipped


def log_skipped_files(skipped: Mapping[Path, str]) -> None:
    """Log one line for each kind of skipped file."""
    names_by_kind: dict[str, list[str]] = {}
    for path, kind in skipped.items():
        names_by_kind.setdefault(kind, []).append(str(path))
    for kind, names in names_by_kind.items():
        level, max_names = (logging.INFO, 1) if kind == _INDEX else (logging.WARNING, _MAX_LOGGED_NAMES)
        _log.log(level, f"Left out as {kind}: {join_truncated(names, max_names)}.")


def is_model_file(path: Path) -> bool:
    return identify_non_recording(path) == MODEL


def is_manifest(path: Path) -> bool:
    return identify_non_recording(path) == MANIFEST


def _get_natural_sort_key(entry: os.DirEntry[str]) -> tuple[list[str | int], str]:
    parts = re.split(r"(\d+)", entry.name.casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], entry.name


def _walk_directory(directory: Path, visited: set[Path], skipped: SkippedFiles) -> Iterator[Path]:
    if (resolved := resolve_path(directory)) in visited:
        return
    visited.add(resolved)
    try:
        entries = sorted(os.scandir(directory), key=_get_natural_sort_key)
    except OSError:
        yield directory
        return
    if {"model.json", "layers.npz"} <= {entry.name for entry in entries}:
        skipped[directory] = MODEL
        return
    for entry in entries:
        path = directory / entry.name
        if entry.name.startswith((".", "~$", "$RECYCLE", "System Volume Information")):
            if not _TEMPORARY_FILE.fullmatch(entry.name):
                skipped[path] = "hidden"
        elif _is_accessible_directory(path) if entry.is_symlink() else entry.is_dir():
            yield from _walk_directory(path, visited, skipped)
        elif (suffix := path.suffix.lower()) in READER_BY_SUFFIX or _has_detectable_format(path):
            yield path
        else:
            skipped[path] = _INDEX if suffix == ".tdms_index" else "of no known type"


def _has_detectable_format(path: Path) -> bool:
    """Return whether a file with a generic suffix starts like a recording."""
    try:
        return bool(_GENERIC_SUFFIX.fullmatch(path.suffix.lower())) and is_file(path) and bool(detect_reader(path))
    except OSError as error:
        return error.errno != errno.ELOOP  # a link loop has no target; for anything else, opening reports the error


def identify_non_recording(path: Path) -> str | None:
    """Return the kind of file, such as `MANIFEST`, if its first bytes show that it is not a recording."""
    suffix = path.suffix.lower()
    reader = READER_BY_SUFFIX.get(suffix)
    if reader not in ("tdms", "hdf5", "text"):
        return _INDEX if suffix == ".tdms_index" else None
    try:
        if not is_file(path):
            return None
        if reader == "hdf5":
            from mskacnn.recordings.formats.hdf5 import read_root_attribute_names

            names = read_root_attribute_names(path)
            return _RESULT if RESULT_MARKER in names else MODEL if _MODEL_MARKER in names else None
        with path.open("rb", buffering=0) as file:
            head = file.read(_HEAD_BYTES)
    except OSError:
        return None
    if reader == "tdms":
        return _RESULT if RESULT_MARKER.encode() in head and _RESULT_PROPERTY.search(head) else None
    lines = _split_nonblank_lines(head)
    if kind := _classify_table(lines):
        return kind
    is_prose = bool(lines) and not any(map(_NUMERIC_ROW.fullmatch, lines))
    return "notes" if suffix == ".txt" and is_prose and len(head) < _HEAD_BYTES else None


def _classify_table(lines: list[bytes]) -> str | None:
    """Detect a result table or a manifest. Rows must fit the header, whose words a recording's title may share."""
    for index, line in enumerate(lines[:50]):
        cells = {normalize_key(cell.decode("ascii", "ignore")) for cell in re.split(rb"[,;\t|]", line)}
        is_result, lists_files = {"file", "channel", "verdict"} <= cells, cells & {"path", "file"} and "label" in cells
        if not (is_result or lists_files):
            continue
        rows = [row for row in lines[index + 1 :] if not row.startswith(b"#")]
        if is_result and 2 * sum(bool(_VERDICT.search(row)) for row in rows) >= len(rows):
            return _RESULT
        files = [re.split(rb"[,;\t|]", row[: name.end()])[-1] for row in rows if (name := _FILE_NAME.search(row))]
        # A logger may repeat its file's name beside each sample.
        is_log = len(files) > _MAX_ROWS_PER_FILE and len(set(files)) == 1 and not cells & {"starts", "channel"}
        if lists_files and 2 * len(files) >= len(rows) and not is_log:
            return MANIFEST
    return None
