"""Result files as CSV, JSON, HDF5, TDMS and HTML. A root property marks HDF5 and TDMS as results, not recordings."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mskacnn.errors import OutputError, UsageError
from mskacnn.files import check_writable, exists, is_file, write_file_atomically
from mskacnn.frozen import Reason, Verdict
from mskacnn.recordings import RESULT_MARKER
from mskacnn.recordings.tdms_writer import TDMS_VERSION, remove_index_file
from mskacnn.reports import Row, ScoredFile
from mskacnn.reports.evidence import write_report
from mskacnn.reports.rows import MAX_REPEATED_SKIPPED, ResultEntry, build_window_dtype, iter_entries, round_for_output
from mskacnn.reports.tables import flatten_row, list_columns, write_csv, write_json
from mskacnn.scoring import Plan, PlanMetadata

FORMAT_VERSION = 1
_FORMAT_BY_SUFFIX = {f".{name}": name for name in ("csv", "json", "hdf5", "tdms", "html")}
_FORMAT_BY_SUFFIX |= {".h5": "hdf5", ".htm": "html"}
_SIGNATURE_BY_FORMAT = {
    "csv": rb"(\xef\xbb\xbf)?file\W+channel\W+verdict\W+label\W+confidence",  # also as a spreadsheet saves it again
    "json": rb'\[\r?\n(\]|\{"file": .*?"channel": |\{"file": "[^"]*$)',
    "html": rb'.*<meta name="generator" content="mskacnn">',
    "tdms": rb"TDSm.{45}" + RESULT_MARKER.encode(),  # the name of the root's first property
}


def _build_root_properties(plan: PlanMetadata) -> dict[str, Any]:
    return {
        RESULT_MARKER: FORMAT_VERSION,
        "model": plan.name,
        "model_sha256": plan.sha256,
        "classes": "; ".join(plan.classes),
        "faults_covered": "; ".join(plan.faults),
    }


def write_tdms_results(path: Path, entries: Sequence[ResultEntry], plan: PlanMetadata) -> None:
    """Write a group for each entry, with its row as the properties and its windows as waveforms."""
    from nptdms import ChannelObject, GroupObject, RootObject, TdmsWriter

    with path.open("wb") as file, TdmsWriter(file, version=TDMS_VERSION) as writer:
        writer.write_segment([RootObject(_build_root_properties(plan))])
        for number, entry in enumerate(entries, 1):
            row, windows = entry.row, entry.windows
            group = f"{number} {Path(row['file']).name} {row['channel']}".rstrip()
            objects = [GroupObject(group, flatten_row(row))]
            if len(windows):
                columns = enumerate(plan.classes)
                waveforms = {f"probability_{name}": windows["probabilities"][:, index] for index, name in columns}
                waveforms |= {name: windows[name] for name in ("verdict", "reason", "rms", "start_s", "stop_s")}
                axis = _build_time_axis(entry)
                objects += [ChannelObject(group, name, values.copy(), axis) for name, values in waveforms.items()]
            writer.write_segment(objects)


def _build_time_axis(entry: ResultEntry) -> dict[str, Any]:
    """Return the waveform timing. The last window overlaps its predecessor, so it lies where its new samples begin."""
    windows = entry.windows
    adjacent = windows[:-1] if len(windows) > 1 else windows
    axis = {
        "wf_start_offset": float(windows["start_s"][0]),
        "wf_increment": float(adjacent["stop_s"][-1] - adjacent["start_s"][0]) / len(adjacent),
        "wf_samples": len(windows),
        "wf_xname": "Time",
        "wf_xunit_string": "s",
    }
    # LabVIEW's zero time marks a waveform whose time is relative.
    return axis | {"wf_start_time": np.datetime64(entry.trace.start_time or "1904-01-01", "us")}


def write_hdf5_results(path: Path, entries: Sequence[ResultEntry], plan: PlanMetadata, *, windows: bool) -> None:
    """Write a dataset for each column under `/results` and, if `windows`, under `/windows`."""
    import h5py

    with h5py.File(path, "w") as file:
        file.attrs.update(_build_root_properties(plan))
        file.attrs["classes"] = list(plan.classes)
        results = file.create_group("results", track_order=True)
        rows = [flatten_row(entry.row) for entry in entries]
        for column in list_columns(plan) if rows else ():
            if column.startswith("probability_"):
                continue
            if column.startswith("value_"):
                results[column] = [row.get(column, np.nan) for row in rows]
            elif isinstance(rows[0][column], str):  # HDF5 text ends at a NUL
                texts = [row[column].replace("\0", "\\x00") for row in rows]
                results.create_dataset(column, data=texts, dtype=h5py.string_dtype())
            else:
                results[column] = [row[column] for row in rows]
        probabilities = [list(entry.row["probabilities"].values()) for entry in entries]
        results["probabilities"] = np.array(probabilities, np.float32)
        if windows:
            packed = b"".join(entry.trace.packed_windows for entry in entries)
            records = np.frombuffer(packed, build_window_dtype(len(plan.classes)))
            file["windows/row"] = np.repeat(np.arange(len(entries)), [len(entry.windows) for entry in entries])
            for column in records.dtype.names or ():
                file[f"windows/{column}"] = records[column]


def is_hdf5_result(path: Path) -> bool:
    import h5py

    try:
        with h5py.File(path, "r") as file:
            return RESULT_MARKER in file.attrs
    except OSError, RuntimeError, KeyError:
        return False


class ResultFile:
    """An output in the format of its suffix. `windows` adds each window's result, which TDMS and HTML always have."""

    def __init__(self, path: Path, *, windows: bool = False) -> None:
        if path.suffix.lower() not in _FORMAT_BY_SUFFIX:
            raise UsageError(f"{path}: the name must end in .csv, .json, .h5, .tdms or .html, which sets the format.")
        self.path = path
        self._format = _FORMAT_BY_SUFFIX[path.suffix.lower()]
        self.needs_windows = windows or self._format == "tdms"
        self.needs_evidence = self._format == "html"

    def check_replaceable(self) -> None:
        """Raise `OutputError` unless the path is free, an empty file or an earlier result."""
        try:
            if not exists(self.path) or (is_file(self.path) and self._is_result_or_empty()):
                return
        except OSError as error:
            raise OutputError(f"{self.path}: cannot be used ({error.strerror}). Choose another path.") from error
        raise OutputError(
            f"{self.path}: exists and is not a result file of mskacnn, so it is not overwritten. "
            "Choose another name, or move it away."
        )

    def _is_result_or_empty(self) -> bool:
        with self.path.open("rb") as file:
            head = file.read(256)
        if head and self._format == "hdf5":
            return is_hdf5_result(self.path)
        return not head or re.match(_SIGNATURE_BY_FORMAT[self._format], head, re.DOTALL) is not None

    def write(self, files: Sequence[ScoredFile], plan: Plan) -> None:
        self.check_replaceable()  # a recording may have taken the name since the batch began
        if self._format == "html":
            write_report(self.path, files, plan)
            return
        entries = list(iter_entries(files, plan.metadata))
        with write_file_atomically(self.path) as temporary:
            if self._format == "csv":
                self._write_csv(temporary, entries, plan.metadata)
            elif self._format == "json":
                self._write_json(temporary, entries)
            elif self._format == "hdf5":
                write_hdf5_results(temporary, entries, plan.metadata, windows=self.needs_windows)
            else:
                write_tdms_results(temporary, entries, plan.metadata)
                remove_index_file(self.path)

    def _write_json(self, path: Path, entries: Sequence[ResultEntry]) -> None:
        rows = (build_row_with_windows(entry) if self.needs_windows else entry.row for entry in entries)
        with path.open("w", encoding="ascii", newline="") as stream:
            write_json(stream, rows)

    def _write_csv(self, path: Path, entries: Sequence[ResultEntry], plan: PlanMetadata) -> None:
        columns = list_columns(plan)
        if self.needs_windows:
            columns += [f"window_{name}" for name in ("start_s", "stop_s", "verdict", "reason", "rms")]
            columns += [f"window_probability_{name}" for name in plan.classes]
        with path.open("w", encoding="utf-8-sig", newline="") as stream:  # Excel needs the BOM to read UTF-8
            write_csv(stream, _iter_csv_rows(entries), columns)


def check_page_path(path: Path) -> None:
    """Raise `UsageError` unless `path` names an HTML file, and `OutputError` if it may not be written."""
    if path.suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"{path}: -o writes a page, so the name must end in .html. For other formats, use --format.")
    ResultFile(path).check_replaceable()
    check_writable(path)


def build_row_with_windows(entry: ResultEntry) -> Row:
    return entry.row | {"window_results": list(_iter_window_rows(entry))}


def _iter_window_rows(entry: ResultEntry) -> Iterator[Row]:
    classes = list(entry.row["probabilities"])
    for start_s, stop_s, verdict, reason, rms, probabilities in entry.windows.tolist():
        yield {
            "start_s": round(start_s, 7),
            "stop_s": round(stop_s, 7),
            "verdict": Verdict(verdict).word,
            "reason": Reason(reason).name.lower(),
            "rms": round_for_output(rms),
            "probabilities": dict(zip(classes, map(round_for_output, probabilities.tolist()), strict=True)),
        }


def _iter_csv_rows(entries: Sequence[ResultEntry]) -> Iterator[Row]:
    """Yield a row for each window, or one for the point if it has no windows."""
    for entry in entries:
        point_row = flatten_row(entry.row)
        if not entry.trace.packed_windows:
            yield point_row
            continue
        for window in _iter_window_rows(entry):
            yield point_row | {f"window_{key}": value for key, value in flatten_row(window).items()}
            if len(entry.row["skipped_channels"]) > MAX_REPEATED_SKIPPED:
                point_row["skipped_channels"] = ""
