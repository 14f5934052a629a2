"""List the parts in files, directories and manifests, for building and evaluating models."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path

from mskacnn.errors import UsageError
from mskacnn.files import resolve_path
from mskacnn.recordings.channel_selection import is_point
from mskacnn.recordings.discovery import MANIFEST, log_skipped_files, partition_files
from mskacnn.recordings.manifest import ManifestRow, find_builtin_class, read_manifest
from mskacnn.recordings.options import ReadOptions
from mskacnn.recordings.reader import RecordingFile, open_recordings


@dataclass(frozen=True)
class ListedPart:
    """A file, with the manifest rows that refer to it, if any."""

    path: Path
    options: ReadOptions
    rows: tuple[ManifestRow, ...] = ()

    @property
    def bearing(self) -> str | None:
        return next((row.bearing for row in self.rows if row.bearing), None)

    @property
    def has_own_trim(self) -> bool:
        return any(row.start_s is not None or row.stop_s is not None for row in self.rows)

    def find_row(self, channel: str) -> ManifestRow | None:
        """Return the row that names `channel`, or else one that applies to the whole file."""
        matches = (r for r in self.rows if r.channel and (is_point(channel, r.channel) or is_point(r.channel, channel)))
        return next(matches, None) or next((row for row in self.rows if not row.channel or len(self.rows) == 1), None)

    def open(self, points: Sequence[str] = ()) -> RecordingFile:
        """Open the file with the rows' metadata applied. The caller must apply the trim in its `options`."""
        file = open_recordings(self.path, self.options, points=points)
        if not (file.refused or points):
            file.require_recordings()
        for index, recording in enumerate(file.recordings):
            if row := self.find_row(recording.channel):
                if row.sample_rate_hz not in (None, self.options.sample_rate_hz):
                    row_options = replace(self.options, channels=[recording.channel], sample_rate_hz=row.sample_rate_hz)
                    recording = open_recordings(self.path, row_options).get_single_recording()
                file.recordings[index] = row.apply_metadata(recording)
        return file


def group_rows_by_part(rows: Sequence[ManifestRow], options: ReadOptions) -> list[ListedPart]:
    """Make one part of the rows with the same file and interval, or one per bearing if they share no channel group."""
    rows_by_interval: dict[object, dict[str | None, list[ManifestRow]]] = {}
    for row in rows:
        rows_by_interval.setdefault((row.path, row.start_s, row.stop_s), {}).setdefault(row.bearing, []).append(row)
    parts = []
    for rows_by_bearing in rows_by_interval.values():
        row_lists = list(rows_by_bearing.values())
        groups = [{(row.channel or "").rpartition("/")[0] for row in row_list} for row_list in row_lists]
        are_disjoint = sum(map(len, groups)) == len(set().union(*groups))
        for part_rows in row_lists if are_disjoint else [list(chain(*row_lists))]:
            merged = [row.merge_options(options) for row in part_rows]
            channels = [name for item in merged for name in item.channels] if all(m.channels for m in merged) else []
            common = merged[0] if len({item.sensitivity_mv_per_g for item in merged}) == 1 else options
            part_options = replace(merged[0], channels=channels, sensitivity_mv_per_g=common.sensitivity_mv_per_g)
            parts.append(ListedPart(part_rows[0].path, part_options, tuple(part_rows)))
    return parts


def find_parts(
    paths: Sequence[Path], options: ReadOptions, *, where: Sequence[str] = (), label: str | None = None
) -> list[ListedPart]:
    """Return the parts under `paths`, and log the skipped files. A manifest selects the files of its own directory.

    `where` filters the manifests' rows. With `label`, a part is skipped if its row or subdirectory has another label.
    """
    files, skipped = partition_files(paths)
    manifests = [path for path, kind in skipped.items() if kind == MANIFEST]
    if where and not manifests:
        raise UsageError(f"{paths[0]}: holds no manifest, whose rows --where would select. Remove --where.")
    read_rows = partial(read_manifest, encoding=options.encoding)
    all_rows = [row for manifest in manifests for row in read_rows(manifest)]
    rows = [row for manifest in manifests for row in read_rows(manifest, where)] if where else all_rows
    rows = list({replace(row, path=row.path.resolve()): row for row in rows}.values())
    listed_paths, directories = {row.path.resolve() for row in all_rows}, [manifest.parent for manifest in manifests]
    parts = group_rows_by_part(rows, options)
    for path in files:
        if resolve_path(path) in listed_paths:
            continue
        if path not in paths and any(directory in path.parents for directory in directories):
            skipped[path] = "not in its directory's manifest"
        elif label and (other := _find_subdirectory_class(path, paths)) not in (None, label):
            skipped[path] = f"lying in a directory of {other}"
        else:
            parts.append(ListedPart(path, options))
    other_labels = [next((row.label for row in part.rows if label and row.label != label), None) for part in parts]
    skipped |= {part.path: f"labelled {other}" for part, other in zip(parts, other_labels, strict=True) if other}
    log_skipped_files({path: kind for path, kind in skipped.items() if kind != MANIFEST})
    return [part for part, other in zip(parts, other_labels, strict=True) if not other]


def _find_subdirectory_class(path: Path, roots: Sequence[Path]) -> str | None:
    subdirectories = next((path.relative_to(root).parts[:-1] for root in roots if root in path.parents), ())
    return next(filter(None, map(find_builtin_class, subdirectories)), None)
