"""`relearn`: refit a model's learned limits to good parts. Its network, fault lines and set limits are unchanged."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from msgspec import structs

from mskacnn.bearings import NORMAL
from mskacnn.decision.learner import FALSE_REJECT_PERCENT, GoodPart, check_false_reject_percent, learn_limits
from mskacnn.decision.limit_bounds import ACCEPTED_DB, clamp_relearned_limits
from mskacnn.engine import Model
from mskacnn.errors import MskacnnError, TrainingError, UsageError
from mskacnn.frozen import ModelMetadata, TrainedModel, Verdict, read_trained_model
from mskacnn.frozen.trained import build_limits_only_model
from mskacnn.journal.database import is_journal
from mskacnn.journal.queries import Selection
from mskacnn.progress import track_progress
from mskacnn.quality.journalled_parts import read_journalled_parts
from mskacnn.recordings import ReadOptions
from mskacnn.recordings.parts import ListedPart, find_parts, group_rows_by_part
from mskacnn.scoring import PartResult, Plan, PlanSource, Point, load_plan
from mskacnn.scoring.recorded_parts import build_part_setup, open_listed_part, score_listed_part
from mskacnn.training import Example
from mskacnn.workflows.building import calibration
from mskacnn.workflows.building.plan_directory import PlanWriter


class RelearnResult(NamedTuple):
    """The new `plan`, and the parts that it was fitted to."""

    plan: Plan
    confirmed_count: int
    unconfirmed_count: int
    not_passing: dict[str, PartResult]  # the confirmed parts that still do not pass


def relearn(
    source: Path | str,
    model: PlanSource,
    output: Path | str,
    *,
    selection: Selection | None = None,
    latest: int = 50,
    accepted_db: float = ACCEPTED_DB,
    false_reject_percent: float = FALSE_REJECT_PERCENT,
    options: ReadOptions | None = None,
    where: Sequence[str] = (),
) -> RelearnResult:
    """Refit the limits of the plan or `model`, and write the result to the directory `output`, without TensorFlow.

    `source` is a journal, filtered by `selection` and `latest`, or else recordings of known good parts, filtered by
    `where`. `options` say how to read them. Only confirmed parts can widen a limit, by at most `accepted_db` since the
    first commissioning. `false_reject_percent` is the target for good parts that do not pass. Raise `TrainingError` if
    the model has no limits or no part is usable, and `OutputError` if `output` overlaps `model` or cannot be written.
    """
    source, plan, options = Path(source), load_plan(model), options or ReadOptions()
    plan.check_options(options)
    check_false_reject_percent(false_reject_percent)
    models = {point.name: _read_trained_model(point.model) for point in plan.points if point.has_model}
    if not models:
        raise UsageError(f"{plan.path}: has set limits only, and none to learn again. Make models with `commission`.")
    writer = PlanWriter.from_plan(plan, Path(output))
    unconfirmed_paths: Collection[Path] = ()
    if is_journal(source):
        selection = selection or Selection()
        journalled = read_journalled_parts(source, selection, max_count=latest, plan=plan, channels=options.channels)
        listed, unconfirmed_paths = group_rows_by_part(journalled.rows, options), journalled.unconfirmed_paths
    else:
        listed = find_parts([source], options, where=where, label=plan.metadata.good_class or NORMAL)
    parts = {f"{part.bearing} ({part.path})" if part.bearing else str(part.path): part for part in listed}

    screening_models = {
        point: Model.from_trained(build_limits_only_model(trained.metadata, trained.front_end))
        for point, trained in models.items()
    }
    point_names: dict[tuple[str, str], str] = {}  # by part name and channel
    serials: dict[str, str] = {}  # by part name
    model_by_channel: dict[str, Model] = {}  # grows as the parts are read, since one point may take any channel

    def load_examples() -> Iterator[calibration.NamedPart]:
        with track_progress("Measuring good parts", len(parts)) as advance:
            for name, part in parts.items():
                try:
                    channels, stated_serial = _load_channel_examples(part, plan)
                    serials[name] = part.bearing or stated_serial or name
                    for channel, (point, _) in channels.items():
                        point_names[name, channel], model_by_channel[channel] = point.name, screening_models[point.name]
                    yield name, {channel: example for channel, (_, example) in channels.items()}
                except MskacnnError as error:
                    yield name, str(error).rstrip(".")
                advance(1)

    screening = calibration.screen_parts(load_examples(), model_by_channel, keep_outliers=True)
    screening.log_exclusions()
    if not screening.accepted:
        raise TrainingError(f"{source}: has no good part with a usable signal. Select others.")
    confirmed = [name for name in screening.accepted if parts[name].path not in unconfirmed_paths]

    simulated = any(model.metadata.reference and model.metadata.reference.simulated for model in models.values())

    def refit_limits(names: Collection[str]) -> dict[str, ModelMetadata]:
        tests = []
        for name in names:  # a point that takes any channel may have several recordings of one part
            recordings = [(point_names[name, channel], test) for channel, test in screening.accepted[name].items()]
            groups = [recordings] if len(recordings) == len(models) else [[recording] for recording in recordings]
            tests += [GoodPart(serials[name], dict(group)) for group in groups]
        served = {point: model.metadata for point, model in models.items()}
        return learn_limits(served, tests, simulated=simulated, false_reject_percent=false_reject_percent)

    new_models, paths = {}, [parts[name].path for name in screening.accepted]
    refitted, confirmed_only = refit_limits(screening.accepted), refit_limits(confirmed)
    for point, trained in models.items():
        validation = {key: value for key, value in trained.metadata.validation.items() if key != "good_parts"}
        metadata = structs.replace(
            refitted[point], line_reference=trained.metadata.line_reference, validation=validation
        )
        metadata = clamp_relearned_limits(metadata, trained.metadata, confirmed_only[point], accepted_db)
        new_models[point] = calibration.store_file_fingerprints(replace(trained, metadata=metadata), paths)
    writer.write(new_models, graphs=False)

    new_plan, results = load_plan(output), {}
    with track_progress("Checking confirmed parts", len(confirmed)) as advance:
        for name in confirmed:
            results[parts[name].bearing or name] = score_listed_part(parts[name], new_plan)
            advance(1)
    not_passing = {name: result for name, result in results.items() if result.verdict != Verdict.PASS}
    return RelearnResult(new_plan, len(confirmed), len(screening.accepted) - len(confirmed), not_passing)


def _read_trained_model(model: Model) -> TrainedModel:
    if model.directory is None:
        raise UsageError(f"{model.name}: has no model directory. Write it with `freeze-model` first.")
    if model.metadata.reference is None:
        raise TrainingError(f"{model.directory}: has no limits yet. Make it with `commission --healthy`.")
    return read_trained_model(model.directory)


def _load_channel_examples(part: ListedPart, plan: Plan) -> tuple[dict[str, tuple[Point, Example]], str | None]:
    """Return the point and the example of each channel that has a model, as `plan` scores it, and the file's serial."""
    file, examples = open_listed_part(part, plan), {}
    setup = build_part_setup(file)
    for recording, signal in zip(file.recordings, setup.signals, strict=False):
        if (point := plan.find_point(signal)) and point.has_model:
            scorer = point.create_scorer(signal, setup.start_s, setup.stop_s)
            if recording.simulated != (point.model.metadata.reference or recording).simulated:
                raise TrainingError("it is simulated and the model's good parts are real, or the reverse")
            trimmed = replace(recording.to_memory(scorer.start_s, scorer.stop_s), rpm=recording.rpm or point.rpm)
            options = replace(file.options, sensitivity_mv_per_g=scorer.conditions.sensitivity_mv_per_g)
            examples[signal.name] = point, Example.from_recording(trimmed, NORMAL, part.bearing, options)
    if file.refused or len({point.name for point, _ in examples.values()}) < sum(
        point.has_model for point in plan.points
    ):
        raise TrainingError(next(iter(file.refused.values()), "it lacks a point of the plan"))
    return examples, file.stated_serial
