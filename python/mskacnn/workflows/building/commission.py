"""`commission`: make a frozen model, or a plan of several, from a bearing type, a speed and a few good parts."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from msgspec import structs

from mskacnn.bearings import IMPACT_FAULTS, NORMAL, Bearing
from mskacnn.decision.learner import FALSE_REJECT_PERCENT, GoodPart, check_false_reject_percent
from mskacnn.decision.limit_bounds import ACCEPTED_DB
from mskacnn.engine import Model
from mskacnn.errors import TrainingError, UsageError, require_extra
from mskacnn.frozen import FrontEnd, ModelMetadata, TrainedModel
from mskacnn.frozen.trained import LIMITS_ONLY, build_limits_only_model
from mskacnn.journal.queries import Selection
from mskacnn.quality.journalled_parts import JournalledParts, check_source, read_journalled_parts
from mskacnn.recordings import ReadOptions
from mskacnn.recordings.parts import find_parts, group_rows_by_part
from mskacnn.scoring import Plan, Point, load_plan
from mskacnn.text_format import format_list
from mskacnn.training import RECIPES, Example, Physics, TrainingOptions, train_network
from mskacnn.training.architecture import PAPER_WINDOW_SAMPLES
from mskacnn.training.design import choose_physics_decimation, design_model
from mskacnn.training.front_end import BAND_FRACTION, design_front_end
from mskacnn.workflows.building import calibration
from mskacnn.workflows.building.healthy_parts import HealthyPart, HealthySet, cross_validate_limits, split_into_folds
from mskacnn.workflows.building.plan_directory import Location, PlanWriter

type Speed = float | tuple[float, float]  # in rpm: one value, or a range

# The shipped weights are pretrained on simulated faults. A lower learning rate would not fit the rig's good parts.
_RECIPE = replace(RECIPES["robust"], learning_rate=8e-3, max_epochs=9)
_MAX_BACKGROUND_SAMPLES = 50_000_000  # of good parts, held in memory for training


class _StepDesign(NamedTuple):
    """The untrained model of one test step."""

    metadata: ModelMetadata
    front_end: FrontEnd
    training: TrainingOptions


def commission(
    output: Path | str,
    *,
    sample_rate_hz: float,
    bearing: Bearing | None = None,
    rpm: Speed | Mapping[str, Speed] | None = None,
    healthy: Sequence[Path | str] | Path | str = (),
    options: ReadOptions | None = None,
    where: Sequence[str] = (),
    selection: Selection | None = None,
    latest: int = 200,
    accepted_db: float = ACCEPTED_DB,
    false_reject_percent: float = FALSE_REJECT_PERCENT,
    faults: Sequence[str] = IMPACT_FAULTS,
    part_number: str | None = None,
    seed: int = 0,
    epochs: int | None = None,
    batch_size: int | None = 1,
) -> Plan:
    """Train on simulated faults, mixed into any good parts, write the directory `output`, and return it as a plan.

    `output` is a model directory if the parts have one sensor, and a plan if they have several or a `part_number`.
    `sample_rate_hz` is the rig's rate, and `batch_size` the graph's, or None for any. `faults` are simulated for
    `bearing` at `rpm`: a speed, a range, or one of those per step, where the step "" is the default. Without `faults`
    the model has no network, and needs no bearing, speed or TensorFlow. `seed` and `epochs` control the training.

    `healthy` names recordings, which are read with `options` and filtered by `where`, or else a journal, filtered by
    `selection` and `latest`. A journal's parts can widen the served limits by at most `accepted_db`.
    `false_reject_percent` is the target for good parts that do not pass.

    Raise `UsageError` for invalid arguments, `TrainingError` for too few usable parts, and `OutputError` for `output`.
    """
    options = replace(options or ReadOptions(), sample_rate_hz=sample_rate_hz)
    check_false_reject_percent(false_reject_percent)
    if faults and (bearing is None or not rpm):
        raise UsageError("Simulated faults need the bearing and --rpm. For a limits-only model, give --faults none.")
    if not faults and not healthy:
        raise UsageError(
            "With --faults none, the model learns only limits, from good parts. Name those with --healthy."
        )
    if faults:
        require_extra("train", "Commissioning with faults")
    base = TrainingOptions(recipe=_RECIPE.limit_epochs(epochs), seed=seed, sample_rate_hz=sample_rate_hz)
    speeds = (rpm if isinstance(rpm, Mapping) else {"": rpm}) or {"": None}
    step_designs = {step.casefold(): _design_step(base, bearing, speeds[step], tuple(faults)) for step in speeds}
    min_rpm, max_rpm = (speeds.keys() == {""} and step_designs[""].metadata.rpm_range) or (None, None)
    options = replace(options, rpm=options.rpm or (min_rpm if min_rpm == max_rpm else None))
    paths = [Path(path) for path in ([healthy] if isinstance(healthy, Path | str) else healthy)]
    if part_number is not None and not (paths and part_number.strip()):
        raise UsageError(f"--part-number {part_number!r}: a plan needs a non-blank part number and --healthy parts.")
    journalled = None
    if check_source(paths, selection := selection or Selection(), where):
        journalled = read_journalled_parts(paths[0], selection, max_count=latest, channels=options.channels)
        options = journalled.apply_served_options(options)
        part_number = part_number or journalled.served_plan.part_number or None
        listed = group_rows_by_part(journalled.rows, options)
    elif not (listed := find_parts(paths, options, where=where, label=NORMAL)) and paths:
        raise TrainingError(f"{paths[0]}: holds no good parts. Name recordings of good parts with --healthy.")
    parts = HealthySet.from_listed_parts(listed, as_plan=bool(part_number)) if paths else None
    points = parts.points if parts else {"": ("", "")}
    designs = _assign_designs(points, step_designs)
    writer = PlanWriter(Path(output), points, part_number)
    if parts:
        rng = np.random.default_rng(seed)
        models = _learn_from_good_parts(parts, designs, options, rng, journalled, accepted_db, false_reject_percent)
    else:
        trained = train_network([], designs[""].training)
        models = {"": calibration.replace_metadata(trained, **calibration.get_read_settings(options))}
    writer.write(models, batch_size)
    return load_plan(Path(output))


def _design_step(
    base: TrainingOptions, bearing: Bearing | None, speed: Speed | None, faults: tuple[str, ...]
) -> _StepDesign:
    """Design a network for `faults` at `speed`, or a limits-only model if there is nothing to simulate."""
    rate_hz, rpm_range = base.sample_rate_hz or 0.0, (float(np.min(speed)), float(np.max(speed))) if speed else None
    if bearing and rpm_range and faults:
        physics = Physics(bearing, rpm_range, faults)
        training = replace(base, physics=physics, decimation=choose_physics_decimation(physics, rate_hz))
        return _StepDesign(*design_model([], training), training)
    front_end = design_front_end(decimation=1, band_fraction=BAND_FRACTION)
    metadata = ModelMetadata(
        architecture=LIMITS_ONLY,
        classes=(NORMAL,),
        good_class=NORMAL,
        sample_rate_hz=rate_hz,
        window_samples=PAPER_WINDOW_SAMPLES,
        band_hz=BAND_FRACTION * rate_hz,
        bearing=bearing,
        rpm_range=rpm_range,
    )
    return _StepDesign(metadata, front_end, base)


def _assign_designs(points: Mapping[str, Location], designs: Mapping[str, _StepDesign]) -> dict[str, _StepDesign]:
    """Map each point to the design of its step. `designs` is keyed by case-folded step, with "" as the default."""
    steps = {step.casefold() for step, _ in points.values()}
    if designs.keys() - steps - {""} or ("" not in designs and steps - designs.keys()):
        raise UsageError(
            f"--rpm names the steps {format_list([step for step in designs if step])}, and the good parts have "
            f"{format_list(sorted(steps - {''})) or 'none'}. Give a speed for each, or one without a step for the rest."
        )
    return {name: designs.get(step.casefold()) or designs[""] for name, (step, _) in points.items()}


def _learn_from_good_parts(
    healthy: HealthySet,
    designs: Mapping[str, _StepDesign],
    options: ReadOptions,
    rng: np.random.Generator,
    journalled: JournalledParts | None,
    accepted_db: float,
    false_reject_percent: float,
) -> dict[str, TrainedModel]:
    """Screen `healthy`, train the networks, and return each point's model with fitted, cross-validated limits."""
    read_settings = calibration.get_read_settings(options, [part.file.options for part in healthy.parts])
    metadata, models = {}, {}
    for point, design in designs.items():
        served = journalled and journalled.find_served_point(point)  # its limits bound the new ones only in its unit
        unit = (served and served.model.metadata.unit) or healthy.infer_unit(point, options)
        metadata[point] = structs.replace(design.metadata, **read_settings, unit=unit)
        models[point] = build_limits_only_model(metadata[point], design.front_end)
    plan = _build_plan(healthy, models)
    screening_models = {point.name: point.model for point in plan.points}
    screening = calibration.screen_parts(healthy.load_examples(plan), screening_models, keep_outliers=bool(journalled))
    _check_usable_part_count(screening)
    screening.log_exclusions()
    parts = [part for part in healthy.parts if part.name in screening.accepted]

    folds = split_into_folds(parts, rng)
    has_network = any(design.metadata.faults for design in designs.values())
    held_out = folds[0] if has_network and len(folds) > 2 else set()
    training_parts = [parts[index] for index in rng.permutation(len(parts)) if parts[index].name not in held_out]
    # Points at one speed share a network, which is invariant to the signal level.
    for training in dict.fromkeys(design.training for design in designs.values() if design.metadata.faults):
        points = [point for point, design in designs.items() if design.training == training]
        background = _load_background(training_parts, points, metadata[points[0]])
        trained = calibration.calibrate_mixing_threshold(train_network(background, training), background)
        trained_on: dict[str, Any] = trained.metadata.trained_on | {"bearings": []}
        validation = trained.metadata.validation
        for point in points:
            point_metadata = structs.replace(metadata[point], trained_on=trained_on, validation=validation)
            models[point] = replace(trained, metadata=point_metadata)
    tests = {part.name: GoodPart(part.identity, dict(screening.accepted[part.name])) for part in parts}
    for point, model in models.items() if has_network else ():
        outputs = calibration.compute_window_log_odds(model, (part.load_example(point) for part in parts))
        for test, evidence in zip(tests.values(), outputs, strict=True):
            test.recordings[point] = test.recordings[point]._replace(network=evidence)
    simulated = any(signal.simulated for part in parts for signal in part.signals)

    def calibrate_without(excluded: Collection[str]) -> dict[str, TrainedModel]:
        used = [test for name, test in tests.items() if name not in excluded]
        return calibration.calibrate_models(
            models, used, simulated=simulated, false_reject_percent=false_reject_percent
        )

    def fit_models(excluded: Collection[str]) -> dict[str, TrainedModel]:
        fitted = calibrate_without(excluded)
        if not journalled:
            return fitted
        confirmed = calibrate_without(
            {*excluded, *(p.name for p in parts if p.file.path in journalled.unconfirmed_paths)}
        )
        return {point: journalled.clamp_limits(point, fitted[point], confirmed[point], accepted_db) for point in models}

    validation = cross_validate_limits(
        healthy, folds, held_out, screening.outliers, lambda excluded: _build_plan(healthy, fit_models(excluded))
    )
    validation["good_parts"]["left_out"] = len(screening.invalid) + len(screening.outliers)
    final_models = {}
    for point, model in fit_models(()).items():
        model = calibration.replace_metadata(model, validation=model.metadata.validation | validation)
        final_models[point] = calibration.store_file_fingerprints(model, (part.file.path for part in parts))
    return final_models


def _build_plan(healthy: HealthySet, models: Mapping[str, TrainedModel]) -> Plan:
    """Return an in-memory plan that scores the points of `healthy` with `models`."""
    points = (
        Point(model=Model.from_trained(models[name]), step=step, channel=channel)
        for name, (step, channel) in healthy.points.items()
    )
    return Plan(name="", sha256="", points=tuple(points))


def _check_usable_part_count(screening: calibration.ScreeningResult) -> None:
    """Raise `TrainingError` if no part is accepted, or if most are invalid, which makes the rest suspect too."""
    if not screening.accepted or len(screening.accepted) + len(screening.outliers) < len(screening.invalid):
        excluded = screening.invalid | screening.outliers
        reasons = "".join(f"\n  {name}: {reason}." for name, reason in list(excluded.items())[:10])
        raise TrainingError(
            f"Too few of the --healthy parts have a usable signal and are similar to each other.{reasons}\n"
            "Give good parts of one part number from one rig, and choose their sensors with --channel."
        )


def _load_background(parts: Sequence[HealthyPart], points: Sequence[str], metadata: ModelMetadata) -> list[Example]:
    """Load an equally long segment of each part and point: many parts train better than a few long ones."""
    max_samples = max(_MAX_BACKGROUND_SAMPLES // (len(parts) * len(points)), 3 * metadata.window_samples)
    return [
        replace(example, samples=example.samples[:max_samples].copy(), unit=None)
        for part in parts[: max(_MAX_BACKGROUND_SAMPLES // (max_samples * len(points)), 1)]
        for point in points
        for example in [part.load_example(point).convert_to(metadata.sample_rate_hz, None)]
    ]
