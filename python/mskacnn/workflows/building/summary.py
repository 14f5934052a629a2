"""Text summaries of a new model, which separate the checks on real recordings from those on simulated ones."""

from collections.abc import Mapping
from typing import Any

from mskacnn.analysis.lines.finding import compute_min_duration_s
from mskacnn.decision.faults import get_covered_faults
from mskacnn.decision.learner import MIN_CALIBRATION_PARTS
from mskacnn.decision.limit_bounds import list_limit_changes
from mskacnn.frozen import ModelMetadata, TrainedModel
from mskacnn.frozen.references import ValueReference
from mskacnn.frozen.trained import FOLDABLE_ARCHITECTURES
from mskacnn.reports.tables import print_lines, print_table
from mskacnn.scoring import Plan
from mskacnn.scoring.metrics import compute_rate_interval
from mskacnn.text_format import format_count

_MAX_WHITE_NOISE_COLOUR_DB = -4.0  # the highest value of the measure `colour` that white noise reaches


def describe_commissioning(plan: Plan) -> list[str]:
    """Return the lines that `commission` prints about `plan`."""
    metadata, points = plan.models[0].metadata, ", ".join(plan.metadata.points)
    lines = [f"Plan for {plan.part_number}, with the points {points}."] if plan.part_number else []
    if metadata.faults:
        accuracy = min(model.metadata.validation["simulated_balanced_accuracy"] for model in plan.models)
        lines += [
            f"Faults covered: {', '.join(metadata.faults)}.",
            f"The network was tested on simulated bearings only, and was right on {accuracy:.1%} of their windows.",
        ]
    else:
        faults = ", ".join(get_covered_faults(metadata))
        coverage = f"It finds {faults} by their fault lines." if faults else "It names no fault."
        lines.append(f"The model has limits and no network. {coverage}")
    lines.append("No real fault was seen, so try a known bad part before you rely on it.")
    if counts := metadata.validation.get("good_parts"):
        lines += _describe_good_parts(counts, metadata)
    lines += [f"{point.name and f'{point.name}: '}{_describe_point(point.model.metadata)}" for point in plan.points]
    if cause := metadata.validation.get("unfit"):
        lines += [
            f"UNFIT for a line. {cause}",
            "Give more good parts, mount them alike, and make one model for each kind of part, sensor and speed.",
        ]
    return lines


def describe_training(trained: TrainedModel) -> list[str]:
    """Return the lines that `train` prints about `trained`."""
    metadata, results = trained.metadata, trained.metadata.validation
    simulated = " (simulated data)" if metadata.trained_on["simulated_recordings"] else ""
    lines = [f"Trained {metadata.architecture} up to epoch {len(results['epochs'])} on: {', '.join(metadata.classes)}."]
    if (accuracy := results.get("same_bearings_balanced_accuracy")) is not None:
        lines.append(f"Same bearings, later time{simulated}: {accuracy:.1%} balanced accuracy per window.")
    if (accuracy := results.get("unseen_bearings_balanced_accuracy")) is None:
        lines.append("New bearings usually score lower. --cross-validate measures that.")
    else:
        fold_count = results["folds"]
        lines.append(f"Unseen bearings, {fold_count} folds{simulated}: {accuracy:.1%} balanced accuracy per window.")
        if classes := results["single_bearing_classes"]:
            lines.append(f"  One bearing only, so split by time and not by bearing: {', '.join(classes)}.")
        if not results["bearings_named"]:
            lines.append("  Each recording with no `bearing` in the manifest was taken to be a bearing of its own.")
    if orders := metadata.trained_on.get("found_orders"):
        rates = ", ".join(f"{fault} at {order:.2f} orders" for fault, order in orders.items())
        lines.append(
            f"Simulated faults were added at the rates that your recordings show: {rates}. "
            "With --bearing or --geometry, the verdict would also use the fault lines."
        )
    elif not metadata.trained_on["simulated_faults"]:
        lines.append(
            "No simulated faults were added. They help on new bearings, so give --rpm and --bearing or --geometry."
        )
    if metadata.good_class is None:
        lines.append("No class is the good one, so nothing can pass. Name it with --good-class.")
    elif metadata.architecture in FOLDABLE_ARCHITECTURES:
        lines.append(describe_reference(metadata))
    return lines


def describe_reference(metadata: ModelMetadata) -> str:
    """Say which good parts the limits come from, and warn if their spectrum resembles white noise."""
    reference = metadata.reference
    if reference is None:
        return "The model has seen no good parts. It can find faults, but it gives retest in place of pass."
    kind = "good recordings" if reference.part_count > 1 else "good recording"
    if reference.simulated:
        kind = f"simulated {kind}, so only simulated parts can pass"
    text = f"Limits come from {reference.part_count} {kind}. A part must last {reference.min_duration_s:.3g} s or more."
    if (values := metadata.value_reference) and values.part_count:
        text += f" {_describe_calibration(values)}"
    if reference.limits_db["colour"][0] < _MAX_WHITE_NOISE_COLOUR_DB:
        text += " Their spectrum is almost flat, so plain noise of the same level could pass."
        text += " Check that the sensor is mounted on the rig."
    return text


def _describe_calibration(values: ValueReference) -> str:
    """Say how the number of distinct parts bears on the limits, and on the false rejects that they can prove."""
    count, target_percent = values.part_count, values.false_reject_percent or 0
    provable_percent = 100 * compute_rate_interval(0, count)[1]
    text = f"They are of {format_count(count, 'distinct part')}, and aim at {target_percent:g}% false rejects."
    if provable_percent > target_percent:
        text += f" So few parts cannot prove a rate under {provable_percent:.3g}%."
    if count < MIN_CALIBRATION_PARTS:
        text += (
            f" The margins stay wide, and the spectral distance is not used, until there are {MIN_CALIBRATION_PARTS}."
        )
    return text


def print_limit_changes(metadata_by_point: Mapping[str, ModelMetadata]) -> None:
    """Print how each point's learned limits have changed since its first commissioning."""
    limits = [(point, limit) for point, metadata in metadata_by_point.items() for limit in list_limit_changes(metadata)]
    rows = [[point, *limit[:3], round(limit.wider_db, 1)] for point, limit in limits if abs(limit.wider_db) >= 0.05]
    if rows:
        start = 0 if any(metadata_by_point) else 1  # a model without a plan has no point column
        print_table(["point", "limit", "at first", "now", "wider by (dB)"][start:], (row[start:] for row in rows))
    summary = f"{len(limits) - len(rows):,} of {len(limits):,} learned limits are as at the first commissioning."
    print_lines([summary if limits else "The limits are new, since the served ones were for another unit or signal."])


def _describe_good_parts(counts: dict[str, Any], metadata: ModelMetadata) -> list[str]:
    """Describe the `counts` from `cross_validate_limits`."""
    source = "simulated" if metadata.reference and metadata.reference.simulated else "real"
    lines = [
        f"Used {counts['seen']} {source} good parts, and left out {counts['left_out']}. "
        f"With the final limits, {counts['fitted_not_passed']} of the {counts['seen']} do not pass."
    ]
    if not counts["judged_unseen"]:
        return [*lines, "With one part, false rejects cannot be estimated. Give more."]
    lines.append(
        "Each part was also judged by limits from the other parts: "
        f"{counts['unseen_not_passed']} of {counts['judged_unseen']} do not pass and {counts['unseen_failed']} fail, "
        f"so false rejects are under {counts['false_reject_bound']:.1%} (95% interval)."
    )
    if counts["kept_back"]:
        lines.append(
            f"Of the {counts['kept_back']} parts that the network did not train on, "
            f"{counts['kept_back_not_passed']} do not pass."
        )
    if not counts["split_by_bearing"]:
        lines.append(
            "Each file or serial was counted as a different part. If you recorded some twice, expect more rejects."
        )
    return lines


def _describe_point(metadata: ModelMetadata) -> str:
    """Describe one point's limits, the test duration that its fault lines need, and any missing speed."""
    text = describe_reference(metadata)
    if metadata.rpm_range and (faults := get_covered_faults(metadata)):
        min_duration_s = compute_min_duration_s(metadata.bearing, metadata.rpm_range[0], faults)
        text += f" To name faults, a test must last {min_duration_s:g} s or more."
        if metadata.line_reference and 0 < metadata.line_reference.span_s < min_duration_s:
            text += f" Yours last {metadata.line_reference.span_s:.3g} s, so record for longer if you can."
    if metadata.line_reference and metadata.rpm_range and not metadata.line_reference.has_measurable_speed:
        text += " The speed cannot be measured from their vibration. Add a tachometer channel if you need it."
    return text
