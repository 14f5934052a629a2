"""Convert recordings of any format to TDMS, and write a manifest for CWRU's files."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

from mskacnn.errors import MskacnnError, OutputError, RecordingError, UsageError
from mskacnn.files import check_output_name, exists, is_file, resolve_path
from mskacnn.progress import track_progress
from mskacnn.recordings import cwru
from mskacnn.recordings.discovery import find_recordings, get_stem
from mskacnn.recordings.manifest import ManifestRow, read_manifest, write_manifest
from mskacnn.recordings.options import WESTERN_CODE_PAGE, ReadOptions
from mskacnn.recordings.reader import RecordingFile, open_recordings
from mskacnn.recordings.recording import Recording
from mskacnn.recordings.tdms_writer import write_tdms
from mskacnn.text_format import format_list

_SOURCE_PROPERTY = "mskacnn_converted_from"


def _map_targets(paths: Sequence[Path], output: Path) -> dict[Path, Path]:
    """Map each recording to its TDMS file: `output` if it ends in .tdms, else its relative path under `output`."""
    check_output_name(output)
    targets: dict[Path, Path] = {}
    for root in paths:
        for source in find_recordings([root]):
            is_earlier_output = source != root and resolve_path(source).is_relative_to(resolve_path(output))
            if not (is_earlier_output and _is_converted_file(source)):
                relative = source.relative_to(root) if source != root else Path(source.name or "recording")
                targets[source] = output / relative.parent / f"{get_stem(relative)}.tdms"
    if not targets:
        raise RecordingError(f"{paths[0]}: holds no recordings. Name a file, or a directory with some.")
    if output.suffix.lower() == ".tdms":
        if len(targets) > 1:
            raise UsageError(f"{output}: one TDMS file cannot take {len(targets)} recordings. Give -o a directory.")
        targets = dict.fromkeys(targets, output)
    _check_targets(list(targets.items()))
    return targets


def _is_converted_file(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return _SOURCE_PROPERTY.encode() in file.read(4096)
    return False


def _check_targets(pairs: list[tuple[Path, Path]]) -> None:
    """Raise `OutputError` unless each target is unique, is not an input, and is new or an earlier conversion."""
    sources = {resolve_path(source) for source, _ in pairs}
    source_by_target: dict[str, Path] = {}
    for source, target in pairs:
        is_foreign = exists(target, follow_symlinks=False) and not _is_converted_file(target)
        if is_foreign or resolve_path(target) in sources:
            raise OutputError(f"{target}: is an input, or was not written by convert, so it stays. Give another -o.")
        if (other := source_by_target.setdefault(str(target).casefold(), source)) != source:
            raise OutputError(f"{target}: both {other} and {source} would be written there. Convert them separately.")


def _write_copy(
    target: Path, file: RecordingFile, recordings: list[Recording], speeds: list[Recording], **options: Any
) -> None:
    """Write `target`, marking undisputed channels as vibration so that they need not be selected by name again."""
    properties = {_SOURCE_PROPERTY: file.path.name, "serial": file.stated_serial}
    markers = [{"mskacnn_is_vibration": not r.is_disputed or None} for r in recordings] + [{}] * len(speeds)
    write_tdms(target, recordings + speeds, properties=properties, channel_properties=markers, **options)


def copy_as_tdms(file: RecordingFile, target: Path, advance: Callable[[float], None] = lambda fraction: None) -> None:
    """Write the vibration and speeds of `file` to `target`. Raise `RecordingError` if a channel is unreadable."""
    file.require_recordings()
    recordings, speeds = file.recordings, file.speeds
    total_samples = sum(recording.sample_count for recording in recordings + speeds)
    chunks = chain(file.chunks(), enumerate((speed.read() for speed in speeds), len(recordings)))
    _write_copy(target, file, recordings, speeds, chunks=chunks, advance=lambda count: advance(count / total_samples))


def _describe_copy(file: RecordingFile, target: Path) -> str:
    recordings, first = file.recordings, file.recordings[0]
    subject = first.channel if len(recordings) == 1 else f"{len(recordings)} channels, the first"
    notes = [f"{target}: {subject} at {first.sample_rate_hz:g} Hz, {first.duration_s:.6g} s."]
    if speed_names := [speed.channel for speed in file.speeds]:
        notes.append(f"Kept as speeds: {format_list(speed_names, 5)}.")
    if skipped := [name for name in file.skipped if name not in speed_names]:
        notes.append(f"Left out: {format_list(skipped, 5)}.")
    if defect := next((recording.defect for recording in recordings if recording.defect), None):
        notes.append(f"Marked so that it cannot pass: {defect}.")
    return " ".join(notes)


def convert_files(paths: Sequence[Path], output: Path, options: ReadOptions) -> Iterator[str | MskacnnError]:
    """Convert each recording under `paths`, and yield a summary line or its error. An error does not stop the rest."""
    targets = _map_targets(paths, output)
    with track_progress("Converting", len(targets)) as advance:
        for source, target in targets.items():
            try:
                copy_as_tdms(file := open_recordings(source, options), target, advance)
                yield _describe_copy(file, target)
            except RecordingError as error:
                yield error


def convert_manifest(
    manifest: Path, output_directory: Path, where: Sequence[str] = (), encoding: str = WESTERN_CODE_PAGE
) -> Path:
    """Convert each row's recording, trimmed to its `start_s` and `stop_s`. Return the path of the new manifest."""
    if output_directory.suffix.lower() == ".tdms":
        raise UsageError(f"{output_directory}: a manifest is converted into a directory. Give -o one.")
    check_output_name(output_directory)
    rows, output_manifest = read_manifest(manifest, where, encoding=encoding), output_directory / "manifest.csv"
    _check_manifest_target(output_manifest, lambda earlier: all(_is_converted_file(row.path) for row in earlier))
    stems, options = [get_stem(row.path) for row in rows], ReadOptions(encoding=encoding)
    stem_counts = Counter(map(str.casefold, stems))
    targets = [
        output_directory / (f"{stem}.tdms" if stem_counts[stem.casefold()] == 1 else f"{stem}-row{n}.tdms")
        for n, stem in enumerate(stems, 1)
    ]
    _check_targets([(row.path, target) for row, target in zip(rows, targets, strict=True)])
    with track_progress("Converting", len(rows)) as advance:
        for row, target in zip(rows, targets, strict=True):
            recording = row.load_recording(options)
            file = open_recordings(row.path, options, channels=[recording.channel], sample_rate_hz=row.sample_rate_hz)
            name = recording.channel.rpartition("/")[2]
            other_groups = {channel.group for channel in file.channels if channel.name == name} - {recording.group}
            speeds = [s.to_memory(row.start_s, row.stop_s) for s in file.speeds if s.group not in other_groups]
            _write_copy(target, file, [recording], [speed for speed in speeds if speed.sample_count])
            advance(1)
    applied_columns = ("channel", "start_s", "stop_s")
    new_rows = [{name: text for name, text in row.columns.items() if name not in applied_columns} for row in rows]
    write_manifest(output_manifest, [cells | {"path": target} for cells, target in zip(new_rows, targets, strict=True)])
    return output_manifest


def _check_manifest_target(path: Path, is_generated: Callable[[list[ManifestRow]], bool]) -> None:
    """Raise `OutputError` if `path` exists, unless `is_generated` accepts its rows."""
    with suppress(MskacnnError):
        if not exists(path, follow_symlinks=False) or (is_file(path) and is_generated(read_manifest(path))):
            return
    raise OutputError(f"{path}: exists, and was not written by this command. Move it away, or give another -o.")


def write_cwru_manifest(directory: Path, output: Path) -> tuple[int, dict[Path, str]]:
    """List CWRU's files under `directory` in `output`. Return their count, and the reason for each skipped file."""
    _check_manifest_target(output, lambda earlier: list(earlier[0].columns) == list(cwru.MANIFEST_COLUMNS))
    paths = [path for path in find_recordings([directory]) if path.suffix.lower() == ".mat"]
    rows: dict[int, dict[str, Any]] = {}
    skipped = {}
    with track_progress("Reading", len(paths)) as advance:
        for path in paths:
            advance(1)
            try:
                file = open_recordings(path)
            except RecordingError as error:
                skipped[path] = str(error).removeprefix(f"{path}: ")
                continue
            record = cwru.identify_record(path, file.channels)
            if record is None:
                skipped[path] = "its number, variable and length are not those of an original."
            elif record.number in rows:
                skipped[path] = f"it is the same record as {rows[record.number]['path']}."
            else:
                rows[record.number] = record.to_manifest_row(path, file.get_single_recording().rpm)
    if not rows:
        raise RecordingError(f"{directory}: holds none of CWRU's files. They must keep their names, such as 105.mat.")
    write_manifest(output, [rows[number] for number in sorted(rows)])
    return len(rows), skipped
