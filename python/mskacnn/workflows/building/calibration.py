"""Screening of good parts, and calibration of a model's limits and thresholds on them. It needs no TensorFlow."""

import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from msgspec import structs

from mskacnn.analysis.lines import WindowEvidence
from mskacnn.decision import learner
from mskacnn.decision.faults import describe_evident_fault
from mskacnn.decision.learner import GoodPart, GoodRecording
from mskacnn.decision.window_limits import WindowMeasures, find_outliers, find_unsteady_parts
from mskacnn.engine import Model
from mskacnn.errors import MskacnnError
from mskacnn.files import compute_file_fingerprint
from mskacnn.frozen import ModelMetadata, Reason, TrainedModel
from mskacnn.frozen.trained import build_limits_only_model
from mskacnn.recordings import ReadOptions
from mskacnn.scoring import Scorer
from mskacnn.signals import cut_windows
from mskacnn.training import Example

_log = logging.getLogger(__name__)

_MIXING_FALSE_ALARM_RATE = 0.005  # the fraction of good windows that may be classified as ball mixing

type NamedPart = tuple[str, Mapping[str, Example] | str]  # a name, with an example per point or the reason for none


class ScreeningResult(NamedTuple):
    """The screened parts by name. A part is accepted or excluded with all its points."""

    accepted: dict[str, dict[str, GoodRecording]]  # by point
    invalid: dict[str, str]  # with the reason: a corrupted recording, a duplicate or an evident fault
    outliers: dict[str, str]  # with the reason: valid but far from the others, so possibly still good

    def log_exclusions(self, excluded_from: str = "") -> None:
        for name, reason in (self.invalid | self.outliers).items():
            _log.warning(f"Left out{excluded_from and f' of {excluded_from}:'} {name}: {reason}.")


class InvalidRecording(Exception):
    """A recording that must not contribute to limits. The message is the reason."""


def screen_parts(parts: Iterable[NamedPart], models: Mapping[str, Model], *, keep_outliers: bool) -> ScreeningResult:
    """Measure `parts` with the `models` of their points, and select those that may set limits. No samples are kept."""
    accepted, invalid, outliers = screening = ScreeningResult({}, {}, {})
    name_by_fingerprint: dict[str, str] = {}
    for name, examples in parts:
        try:
            if isinstance(examples, str):
                raise InvalidRecording(examples)
            for example in examples.values():
                if (original := name_by_fingerprint.setdefault(example.compute_fingerprint(), name)) != name:
                    raise InvalidRecording(f"it is a copy of {original}")
            accepted[name] = {point: _measure_recording(examples[point], models[point], point) for point in examples}
        except (InvalidRecording, MskacnnError) as error:
            invalid[name] = str(error).rstrip(".")
    checks = [(find_unsteady_parts, invalid), (find_outliers, outliers)]
    for find_exclusions, excluded in checks[:1] if keep_outliers else checks:
        for point in models:
            if names := [name for name, measured in accepted.items() if point in measured]:
                for index, reason in find_exclusions([accepted[name][point].windows for name in names]).items():
                    excluded.setdefault(names[index], _prefix_point(point, reason))
        for name in excluded:
            accepted.pop(name, None)
    return screening


def _measure_recording(example: Example, model: Model, point: str) -> GoodRecording:
    """Measure the trimmed `example`. Raise `InvalidRecording` if it is too short, corrupted or evidently faulty."""
    rate_hz, unit, rpm = example.sample_rate_hz, example.unit, example.rpm
    scorer = Scorer(model, sample_rate_hz=rate_hz, unit=unit, rpm=rpm, start_s=0, stop_s=np.inf)
    scorer.push(example.samples)
    result, reasons = scorer.finish()[1], scorer.statistics.count_by_reason
    if not reasons:
        raise InvalidRecording(_prefix_point(point, f"it lasts {example.duration_s:.3g} s, less than one window"))
    if (worst_reason := Reason(max(reasons))) >= Reason.CLIPPED:
        reason_name = worst_reason.name.lower().replace("_", "-")
        raise InvalidRecording(_prefix_point(point, f"its signal is not usable ({reason_name})"))
    if doubt := example.defect or result.doubt:
        raise InvalidRecording(_prefix_point(point, doubt))
    samples = example.convert_to(model.metadata.sample_rate_hz, model.metadata.unit).samples
    windows = WindowMeasures.from_samples(model, samples, duration_s=example.duration_s)
    if fault := describe_evident_fault(scorer.capture.lines, is_impulsive=windows.is_impulsive):
        raise InvalidRecording(_prefix_point(point, fault))
    return GoodRecording(windows, *scorer.capture)


def _prefix_point(point: str, reason: str) -> str:
    return f"at {point}, {reason}" if point else reason


def cut_example_windows(example: Example, metadata: ModelMetadata) -> np.ndarray:
    """Return `example` at the model's rate and unit, as `[window_count, window_samples]`."""
    samples = example.convert_to(metadata.sample_rate_hz, metadata.unit).samples
    return cut_windows(samples, window_samples=metadata.window_samples)


def compute_window_log_odds(trained: TrainedModel, examples: Iterable[Example]) -> Iterator[WindowEvidence | None]:
    """Yield the network's output on the windows of each of the good `examples`, or None if the model has no network."""
    metadata, model = trained.metadata, Model.from_trained(trained)
    for example in examples:
        evidence = WindowEvidence(metadata.classes, metadata.good_class)
        for probabilities in model.predict(cut_example_windows(example, metadata)).tolist():
            evidence.add(Reason.GOOD, probabilities)
        yield evidence if metadata.faults else None


def calibrate_models(
    models: Mapping[str, TrainedModel], parts: Sequence[GoodPart], *, simulated: bool, false_reject_percent: float
) -> dict[str, TrainedModel]:
    """Return `models`, by point, with their limits, good class's threshold and counting rule fitted to `parts`."""
    metadata = {point: model.metadata for point, model in models.items()}
    learned = learner.learn_limits(metadata, parts, simulated=simulated, false_reject_percent=false_reject_percent)
    calibrated = {point: replace(models[point], metadata=learned[point]) for point in models}
    for point, model in calibrated.items():
        if model.metadata.faults and (lines := model.metadata.line_reference):
            bias, rule = learner.calibrate_window_threshold(
                [e for part in parts if (e := part.recordings[point].network)]
            )
            # The limits on log-odds were learned from the network as it was before this shift.
            limits = {
                name: item.shift(-bias) if name.endswith("log_odds") else item for name, item in lines.limits.items()
            }
            model = replace_metadata(model, rule=rule, line_reference=structs.replace(lines, limits=limits))
            calibrated[point] = _shift_class_bias(model, str(model.metadata.good_class), bias)
    return calibrated


def learn_limits(
    trained: TrainedModel,
    examples: Sequence[Example],
    *,
    keep_outliers: bool = False,
    false_reject_percent: float = learner.FALSE_REJECT_PERCENT,
) -> TrainedModel:
    """Screen the good `examples` of one point, and return `trained` calibrated on those that are accepted."""
    name_counts: Counter[str] = Counter()
    named_examples = {}
    for example in examples:  # a manifest may list several segments of one file
        name_counts[example.name] += 1
        number = name_counts[example.name]
        named_examples[f"{example.name} #{number}" if number > 1 else example.name] = {"": example}
    screening_model = Model.from_trained(build_limits_only_model(trained.metadata, trained.front_end))
    screening = screen_parts(named_examples.items(), {"": screening_model}, keep_outliers=keep_outliers)
    screening.log_exclusions("the limits")
    accepted = [named_examples[name][""] for name in screening.accepted]
    tests = zip(accepted, screening.accepted.values(), compute_window_log_odds(trained, accepted), strict=True)
    parts = [GoodPart(e.bearing or e.name, {"": test[""]._replace(network=evidence)}) for e, test, evidence in tests]
    simulated = any(example.simulated for example in examples)
    return calibrate_models({"": trained}, parts, simulated=simulated, false_reject_percent=false_reject_percent)[""]


def calibrate_mixing_threshold(trained: TrainedModel, examples: Iterable[Example]) -> TrainedModel:
    """Lower the bias of `ball_mixing`, which overlaps the good class, until it seldom rejects the good `examples`."""
    metadata = trained.metadata
    if "ball_mixing" not in metadata.faults or metadata.good_index is None:
        return trained
    mixing_index, model, log_odds = metadata.classes.index("ball_mixing"), Model.from_trained(trained), []
    for example in examples:
        probabilities = model.predict(cut_example_windows(example, metadata)) + 1e-30
        log_odds += np.log(probabilities[:, mixing_index] / probabilities[:, metadata.good_index]).tolist()
    # The other faults also take some probability, hence the margin of 0.2 below even odds.
    offset = -max(np.quantile(log_odds, 1 - _MIXING_FALSE_ALARM_RATE) + 0.2, 0) if log_odds else 0
    return _shift_class_bias(trained, "ball_mixing", offset)


def _shift_class_bias(trained: TrainedModel, label: str, offset: float) -> TrainedModel:
    """Add `offset` to the logit of the class `label` in the last dense layer."""
    name = max(name for name in trained.weights if re.fullmatch(r"dense\d/bias", name))
    bias = trained.weights[name].copy()
    bias[trained.metadata.classes.index(label)] += offset
    return replace(trained, weights=trained.weights | {name: bias})


def replace_metadata(trained: TrainedModel, **changes: Any) -> TrainedModel:
    """Return a copy of `trained` with `changes` applied to the fields of its metadata."""
    return replace(trained, metadata=structs.replace(trained.metadata, **changes))


def get_read_settings(requested: ReadOptions, used: Sequence[ReadOptions] = ()) -> dict[str, Any]:
    """Return the sensitivity and trim as metadata fields: each as `requested`, or else if all of `used` agree on it."""
    settings = {}
    for name in ("sensitivity_mv_per_g", "start_s", "stop_s"):
        values = {getattr(options, name) for options in (used if getattr(requested, name) is None else [requested])}
        if len(values) == 1 and (value := values.pop()) is not None:
            settings[name] = value if value < np.inf else None
    return settings


def store_file_fingerprints(trained: TrainedModel, paths: Iterable[Path]) -> TrainedModel:
    """Add the fingerprints of `paths` to `trained_on`, from which `compare` tells the parts that a model has seen."""
    trained_on = trained.metadata.trained_on
    fingerprints = {*trained_on.get("files", ()), *map(compute_file_fingerprint, set(paths))} - {""}
    return replace_metadata(trained, trained_on=trained_on | {"files": sorted(fingerprints)})
