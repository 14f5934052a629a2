"""The expected verdicts of a replay, for a user's own CI: those of an earlier run, or of a manifest's labels."""

import json
import math
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path

import msgspec

from mskacnn.errors import ManifestError
from mskacnn.frozen import Verdict
from mskacnn.recordings import read_manifest
from mskacnn.recordings.options import WESTERN_CODE_PAGE
from mskacnn.reports import ScoredFile
from mskacnn.scoring import PointResult

_LEVEL_NAME = "rms"
_MAX_LEVEL_CHANGE_DB = 3.0


class _ExpectedValue(msgspec.Struct):
    name: str
    value: float
    unit: str


class _ExpectedRow(msgspec.Struct):
    file: str
    channel: str  # empty for every channel of the file
    verdict: str  # empty where the label decides
    label: str = ""
    values: tuple[_ExpectedValue, ...] = ()


class Expectations:
    """The rows of `path`: the JSON of `score` or `replay`, or a manifest. Raises `ManifestError` if unreadable."""

    def __init__(self, path: Path, encoding: str = WESTERN_CODE_PAGE) -> None:
        self._rows_by_file: dict[Path, list[_ExpectedRow]] = {}
        self._lists_every_point = path.suffix.lower() == ".json"
        for expected in _read_run_rows(path) if self._lists_every_point else _read_manifest_rows(path, encoding):
            self._rows_by_file.setdefault(Path(expected.file).resolve(), []).append(expected)

    def count_unplayed(self, files: Sequence[ScoredFile]) -> int:
        """Count the listed files that are not among `files`."""
        return len(self._rows_by_file.keys() - {Path(scored.file).resolve() for scored in files})

    def find_mismatches(self, files: Sequence[ScoredFile], good_class: str) -> Iterator[str]:
        """Yield a message for each difference. Listed files that were not played are ignored."""
        for scored in files:
            if expectations := self._rows_by_file.get(Path(scored.file).resolve()):
                yield from self._compare_file(scored, expectations, good_class)
            else:
                yield f"{scored.file}: no verdict is expected for this file."

    def _compare_file(self, scored: ScoredFile, expectations: list[_ExpectedRow], good_class: str) -> Iterator[str]:
        file, unmatched = scored.file, {point.name: point for point in scored.part.points}
        for expected in expectations:
            verdict = expected.verdict or ("pass" if expected.label == good_class else "fail")
            if not expected.channel and not self._lists_every_point:  # a label is the part's, not each sensor's
                unmatched.clear()
                if scored.part.verdict.word != verdict:
                    yield f"{file}: expected {verdict}, got {scored.part.verdict.word}. {scored.part.reason}"
                continue
            points = scored.part.points
            matches = [point for point in points if point.name == expected.channel]
            matches = matches or [point for point in points if _is_same_channel(expected.channel, point.name)]
            if not matches:
                yield f"{file}, {expected.channel}: expected {verdict}, and the channel was not played."
            for point in matches:
                unmatched.pop(point.name, None)
                if point.verdict.word != verdict:
                    yield f"{file}, {point.name}: expected {verdict}, got {point.verdict.word}. {point.reason}"
                elif abs(change_db := _compute_level_change_db(expected, point)) > _MAX_LEVEL_CHANGE_DB:
                    yield f"{file}, {point.name}: its level is {change_db:+.1f} dB from the earlier run's."
        for point in unmatched.values():
            if self._lists_every_point or point.verdict != Verdict.PASS:
                yield f"{file}, {point.name}: no verdict is expected, and it got {point.verdict.word}. {point.reason}"


def _compute_level_change_db(expected: _ExpectedRow, point: PointResult) -> float:
    """Return the change of the RMS in dB, which reveals a weakened sensor whose verdict is unchanged."""
    for before, after in product(expected.values, point.values):
        is_comparable = before.name == after.name == _LEVEL_NAME and before.unit == after.unit
        if is_comparable and min(before.value, after.value) > 0:
            return 20 * math.log10(after.value / before.value)
    return 0.0


def _is_same_channel(expected: str, channel: str) -> bool:
    """Compare channel names without regard to case. Either may omit the group, and an empty `expected` matches."""
    expected, channel = expected.casefold(), channel.casefold()
    return expected in ("", channel) or channel.endswith(f"/{expected}") or expected.endswith(f"/{channel}")


def _read_run_rows(path: Path) -> list[_ExpectedRow]:
    try:
        return msgspec.convert(json.loads(path.read_bytes()), list[_ExpectedRow])  # PowerShell's `>` writes UTF-16
    except (OSError, ValueError, msgspec.ValidationError) as error:
        cause = getattr(error, "strerror", None) or error
        raise ManifestError(
            f"{path}: cannot be read as an earlier run ({cause}). Give the JSON that `score -o` writes."
        ) from error


def _read_manifest_rows(path: Path, encoding: str) -> list[_ExpectedRow]:
    return [
        _ExpectedRow(str(row.path), row.channel or "", row.columns.get("verdict", "").lower(), row.label)
        for row in read_manifest(path, encoding=encoding)
    ]
