"""The `--healthy` recordings as parts with points, and the cross-validation of a new model's limits on them.

Samples are read one part at a time, so that thousands of parts fit in memory.
"""

import logging
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from mskacnn.bearings import NORMAL
from mskacnn.errors import MskacnnError, TrainingError
from mskacnn.frozen import Verdict
from mskacnn.progress import track_progress
from mskacnn.recordings import ReadOptions, RecordingFile
from mskacnn.recordings.contents import normalize_key
from mskacnn.recordings.parts import ListedPart
from mskacnn.scoring import PartResult, Plan, PointResult, Signal
from mskacnn.scoring.metrics import compute_rate_interval
from mskacnn.scoring.plan_file import MAX_POINTS
from mskacnn.scoring.recorded_parts import build_part_setup, score_recording_file
from mskacnn.signals import VOLTAGE_UNITS, normalize_unit
from mskacnn.text_format import format_list
from mskacnn.training import Example
from mskacnn.workflows.building.calibration import NamedPart
from mskacnn.workflows.building.plan_directory import Location

_log = logging.getLogger(__name__)

_FOLD_COUNT = 4
# Above these fractions of good parts, a production line would retest or scrap too many.
_MAX_NOT_PASSED_FRACTION, _MAX_FAILED_FRACTION = 0.2, 0.05


@dataclass
class HealthyPart:
    """One good part: a file, or one group of a file that holds a part per group."""

    name: str
    file: RecordingFile
    signals: list[Signal]  # vibration channels only
    bearing: str | None
    signal_by_point: dict[str, Signal] = field(default_factory=dict)

    @property
    def serial(self) -> str:
        """The identity of the physical part: the stated serial, or else the whole path, since file names may recur."""
        file = self.file
        return self.name.replace(str(file.path), file.stated_serial, 1) if file.stated_serial else self.name

    @property
    def identity(self) -> str:
        """What the recordings of one physical part share: the manifest's `bearing`, or else `serial`."""
        return self.bearing or self.serial

    def load_example(self, point: str) -> Example:
        """Read the trimmed samples of `point` into memory."""
        channel, options = self.signal_by_point[point].name, self.file.options
        recording = next(recording for recording in self.file.recordings if recording.channel == channel)
        return Example.from_recording(recording.to_memory(options.start_s, options.stop_s), NORMAL, self.name, options)


@dataclass
class HealthySet:
    """The good parts that have the same points, and the reasons why the others are excluded."""

    parts: list[HealthyPart]
    points: dict[str, Location]  # by name; the only point of a model without a plan is named ""
    excluded: dict[str, str]  # the reason, by part name

    @classmethod
    def from_listed_parts(cls, listed_parts: Sequence[ListedPart], *, as_plan: bool) -> Self:
        """Open `listed_parts`, and find their common points. `as_plan` forces named points even for one sensor."""
        parts, excluded = [], {}
        count_by_path = Counter(part.path for part in listed_parts)
        for listed in listed_parts:
            name = f"{listed.path} ({listed.rows[0].origin})" if count_by_path[listed.path] > 1 else str(listed.path)
            try:
                file = listed.open()
                signals = [signal for signal in build_part_setup(file).signals if not signal.is_speed]
                parts.append(HealthyPart(name, file, signals, listed.bearing))
            except MskacnnError as error:
                excluded[name] = f"it cannot be read ({str(error).rstrip('.')})"
        if _has_part_per_group(parts):
            parts = [group_part for part in parts for group_part in _split_by_group(part)]
        healthy = cls([], _find_common_points(parts, as_plan=as_plan), excluded)
        for part in parts:
            healthy._add_part(part)
        return healthy

    def _add_part(self, part: HealthyPart) -> None:
        """Map the signals of `part` to the points, and add it to `parts`, or to `excluded` if they do not match."""
        point_by_location = {_normalize_location(location): name for name, location in self.points.items()}
        for signal, location in zip(part.signals, _list_locations(part), strict=True):
            point = "" if "" in self.points else point_by_location.get(_normalize_location(location), signal.name)
            part.signal_by_point.setdefault(point, signal)
        if part.signal_by_point.keys() != self.points.keys() or len(part.signals) != len(self.points):
            actual = format_list([signal.name for signal in part.signals])
            expected = "one" if "" in self.points else format_list(list(self.points))
            self.excluded[part.name] = f"it has the channels {actual}, and most parts have {expected}"
        elif refused := next((signal for signal in part.signals if signal.error), None):
            self.excluded[part.name] = f"its channel {refused.name!r} cannot be read ({refused.error.rstrip('.')})"
        else:
            self.parts.append(part)

    def infer_unit(self, point: str, options: ReadOptions) -> str | None:
        """Return the most common unit at `point`, or "g" if that is a voltage and `options` has a sensitivity."""
        units = [unit for part in self.parts if (unit := normalize_unit(part.signal_by_point[point].unit))]
        majority_unit = max(sorted(set(units)), key=units.count, default=None)
        return "g" if options.sensitivity_mv_per_g and majority_unit in VOLTAGE_UNITS else majority_unit

    def score_parts(
        self, plan: Plan, task: str, names: Collection[str] | None = None
    ) -> Iterator[tuple[HealthyPart, dict[str, PointResult] | str]]:
        """Yield the parts in `names`, or all, with their results by point or an error. `task` labels the progress."""
        scored_file, results = None, {}
        parts = [part for part in self.parts if names is None or part.name in names]
        with track_progress(task, len(parts)) as advance:
            for part in parts:
                try:
                    if part.file is not scored_file:
                        results = {point.name: point for point in score_recording_file(part.file, plan).points}
                        scored_file = part.file
                    yield part, {point: results[signal.name] for point, signal in part.signal_by_point.items()}
                except MskacnnError as error:
                    yield part, str(error)
                advance(1)

    def load_examples(self, plan: Plan) -> Iterator[NamedPart]:
        """Yield the input of `screen_parts`. A `defect` is any doubt from the whole part, such as a tachometer's."""
        yield from self.excluded.items()
        for part, results in self.score_parts(plan, "Measuring good parts"):
            if isinstance(results, str):
                yield part.name, results
            else:
                doubts = {point: result.doubt or None for point, result in results.items()}
                yield part.name, {point: replace(part.load_example(point), defect=doubts[point]) for point in doubts}


def _normalize_location(location: Location) -> tuple[str, ...]:
    return tuple(" ".join(name.casefold().split()) for name in location)


def _list_locations(part: HealthyPart) -> list[Location]:
    """Return the location of each signal. If a file has only one group, its name is not a step."""
    has_steps = len({signal.step for signal in part.signals}) > 1
    return [(signal.step.strip() if has_steps else "", signal.sensor.strip()) for signal in part.signals]


def _has_part_per_group(parts: Sequence[HealthyPart]) -> bool:
    """Return whether groups are parts, not steps: no name recurs across files, or a single file only numbers them."""
    name_sets = [names for part in parts if len(names := {normalize_key(signal.step) for signal in part.signals}) > 1]
    if len(parts) == 1 and name_sets:
        return len({name.strip("0123456789") for name in name_sets[0]}) == 1
    return len(name_sets) > 1 and max(Counter(name for names in name_sets for name in names).values()) == 1


def _split_by_group(part: HealthyPart) -> list[HealthyPart]:
    groups: dict[str, list[Signal]] = {}
    for signal in part.signals:
        groups.setdefault(signal.step, []).append(signal)
    return [HealthyPart(f"{part.name} [{name}]", part.file, signals, part.bearing) for name, signals in groups.items()]


def _find_common_points(parts: Sequence[HealthyPart], *, as_plan: bool) -> dict[str, Location]:
    """Return the locations that at least half of `parts` have, by point name, in their first spelling."""
    if not parts or (not as_plan and 2 * sum(len(part.signals) == 1 for part in parts) > len(parts)):
        return {"": ("", "")}
    spellings = {_normalize_location(item): item for part in reversed(parts) for item in _list_locations(part)}
    counts = Counter(_normalize_location(location) for part in parts for location in _list_locations(part))
    common = [spellings[key] for key, count in counts.items() if 2 * count >= len(parts)]
    if not 0 < len(common) <= MAX_POINTS:
        raise TrainingError(
            f"{parts[0].name}: the good parts have {len(common)} channels in common by name, and a plan takes 1 to "
            f"{MAX_POINTS}. Give each sensor the same name in every file, or choose with --channel."
        )
    return {"/".join(filter(None, location)): location for location in common}


def split_into_folds(parts: Sequence[HealthyPart], rng: np.random.Generator) -> list[set[str]]:
    """Return random folds of part names, grouped by bearing if there are several bearings, or else by serial."""
    by_bearing = _has_several_bearings(parts)
    group_by_name = {part.name: (by_bearing and part.bearing) or part.serial for part in parts}
    groups = rng.permutation(sorted(set(group_by_name.values()))).tolist()
    folds = [set(groups[index::_FOLD_COUNT]) for index in reversed(range(min(_FOLD_COUNT, len(groups))))]
    return [{name for name, group in group_by_name.items() if group in fold} for fold in folds]


def _has_several_bearings(parts: Sequence[HealthyPart]) -> bool:
    return len({part.bearing for part in parts if part.bearing}) > 1


def cross_validate_limits(
    healthy: HealthySet,
    folds: Sequence[set[str]],
    held_out: Collection[str],
    outliers: Collection[str],
    fit_plan: Callable[[Collection[str]], Plan],
) -> dict[str, Any]:
    """Count the good parts that are rejected by limits fitted without them, as entries for `metadata.validation`.

    `fit_plan(names)` fits the limits without those parts. The network was not trained on the parts in `held_out`.
    """

    def score_parts(plan: Plan, names: Collection[str], task: str) -> dict[str, PartResult]:
        return {
            part.name: PartResult.from_error("", points)
            if isinstance(points, str)
            else PartResult("", tuple(points.values()))
            for part, points in healthy.score_parts(plan, task, names)
        }

    fitted = set().union(*folds)
    final = score_parts(fit_plan(()), {*fitted, *outliers}, "Checking good parts")
    unseen = {name: final[name] for name in outliers}
    for number, fold in enumerate(folds if len(folds) > 1 else (), 1):
        unseen |= score_parts(fit_plan(fold), fold, f"Checking without fold {number} of {len(folds)}")
    for name in sorted(fitted):
        if final[name].verdict != Verdict.PASS:
            _log.warning(f"A good part does not pass: {name}. {final[name].reason}")

    serial_by_name = {part.name: part.serial for part in healthy.parts}

    def count_serials(results: Mapping[str, PartResult], names: Collection[str], *verdicts: Verdict) -> int:
        return len({serial_by_name[name] for name in names if not verdicts or results[name].verdict in verdicts})

    rejections = (Verdict.FAIL, Verdict.RETEST, Verdict.ERROR)
    unseen_count, rejected_count = count_serials(unseen, unseen), count_serials(unseen, unseen, *rejections)
    counts = {
        "seen": count_serials(final, fitted),
        "fitted_not_passed": count_serials(final, fitted, *rejections),
        "fitted_failed": count_serials(final, fitted, Verdict.FAIL),
        "judged_unseen": unseen_count,
        "unseen_not_passed": rejected_count,
        "unseen_failed": count_serials(unseen, unseen, Verdict.FAIL),
        "kept_back": count_serials(unseen, held_out),
        "kept_back_not_passed": count_serials(unseen, held_out, *rejections),
        "false_reject_bound": compute_rate_interval(rejected_count, unseen_count)[1],
        "split_by_bearing": _has_several_bearings(healthy.parts),
    }
    if (
        rejected_count > max(_MAX_NOT_PASSED_FRACTION * unseen_count, 1)  # a single rejection may be chance
        or counts["unseen_failed"] > _MAX_FAILED_FRACTION * unseen_count
        or counts["fitted_not_passed"] > _MAX_NOT_PASSED_FRACTION * counts["seen"]
        or counts["fitted_failed"] > _MAX_FAILED_FRACTION * counts["seen"]
    ):
        results = final | {name: result for name, result in unseen.items() if result.verdict != Verdict.PASS}
        return {"good_parts": counts, "unfit": _describe_rejections(results, serial_by_name)}
    return {"good_parts": counts}


def _describe_rejections(results: Mapping[str, PartResult], serial_by_name: Mapping[str, str]) -> str:
    """Say how many parts are rejected, and give the most common reason, ignoring the numbers in it."""
    reasons = {name: result.reason for name, result in results.items() if result.verdict != Verdict.PASS}
    pattern_by_reason = {reason: re.sub(r"[\d.]+", "", reason)[:40] for reason in reasons.values()}
    top_pattern = Counter(pattern_by_reason[reason] for reason in reasons.values()).most_common(1)[0][0]
    reason = next(reason for reason, pattern in pattern_by_reason.items() if pattern == top_pattern)
    rejected_count, part_count = (len({serial_by_name[name] for name in names}) for names in (reasons, results))
    return f"It rejects {rejected_count} of its {part_count} good parts, most often for this reason: {reason}"
