"""The commands that measure models on parts whose condition is known: `evaluate` and `compare`."""

import logging
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from mskacnn.cli import options
from mskacnn.files import is_file

if TYPE_CHECKING:
    from mskacnn.journal.queries import Selection
    from mskacnn.quality.compare import PartComparison

_log = logging.getLogger(__name__)


@click.command()
@click.argument("manifest", type=options.PATH, metavar="MANIFEST|JOURNAL")
@click.option(
    "--model", "model_name", required=True, metavar="PLAN|H5|DIR|NAME", help="A plan, or a trained or frozen model."
)
@options.where
@options.add_selection_options
@options.add_latest_option(500)
@options.add_read_options
@options.rpm
@click.option("--snr-db", type=options.FiniteRange(-60, 200), metavar="DB", help="Add white noise to each recording.")
@options.seed
@options.engine
@options.add_format_option("table", "json")
def evaluate(
    manifest: Path,
    model_name: str,
    where: tuple[str, ...],
    selection: Selection,
    latest: int,
    snr_db: float | None,
    seed: int,
    engine: str,
    output_format: str,
    **read_settings: Any,
) -> None:
    """Measure a plan or a model on labelled recordings, or on a journal's confirmed parts."""
    import json

    from mskacnn.frozen import read_trained_model
    from mskacnn.quality.journalled_parts import check_source, read_journalled_parts
    from mskacnn.recordings import ReadOptions, read_manifest
    from mskacnn.scoring import Plan, load_plan
    from mskacnn.scoring.plan_file import find_plan_file
    from mskacnn.workflows.building import evaluate as workflow

    may_be_trained = engine == "numba" and not find_plan_file(model_name)
    is_trained_file = may_be_trained and (is_file(model_name) or model_name.endswith(".h5"))
    model = read_trained_model(model_name) if is_trained_file else load_plan(model_name, engine)
    if check_source([manifest], selection, where):
        plan, channels = model if isinstance(model, Plan) else None, read_settings["channels"]
        rows = read_journalled_parts(
            manifest, selection, max_count=latest, with_passed=False, with_faulty=True, plan=plan, channels=channels
        ).rows
    else:
        rows = read_manifest(manifest, where, encoding=read_settings["encoding"])
    result = workflow.evaluate(rows, model, ReadOptions(**read_settings), snr_db=snr_db, seed=seed)
    if output_format == "json":
        click.echo(json.dumps(result, indent=2))
    else:
        _print_evaluation(result)
    if any("error" in (recording["verdict"], recording["part_verdict"]) for recording in result["recordings"]):
        sys.exit(1)


def _print_evaluation(result: dict[str, Any]) -> None:
    from mskacnn.reports.tables import print_lines, print_table

    if result["simulated"]:
        click.echo("Simulated data.")
    if faults := result["faults_covered"]:  # without a network, only the verdicts are meaningful
        click.echo(
            f"Balanced accuracy: {result['balanced_accuracy']:.1%} of {result['windows']:,} windows\n"
            f"Recordings with the right label: {result['recording_accuracy']:.1%} of {len(result['recordings']):,}\n"
        )
        counts = zip(result["classes"], result["confusion_matrix"], strict=True)
        print_table(["true \\ predicted", *result["classes"]], ([name, *row] for name, row in counts))
        click.echo()
    if result["parts"]:
        print_table(
            ["per part", "count", "of", "95% interval"],
            (
                [name.replace("_", " "), rate["count"], rate["parts"], "{:.1%} to {:.1%}".format(*rate["interval_95"])]
                for name, rate in result["parts"].items()
                if rate["parts"]
            ),
        )
    coverage = f"Faults covered: {', '.join(faults)}."
    notes = [coverage if faults else "The model has no network, so no window has a class."]
    if bearings := result["bearings_seen_in_training"]:
        notes.append(f"{len(bearings)} of these bearings were in training, so new ones may score lower.")
    notes += [f"Error: {row['reason']}" for row in result["recordings"] if row["verdict"] == "error"]
    print_lines(["", *notes])


@click.command()
@click.argument("old", metavar="OLD")
@click.argument("new", metavar="NEW")
@click.argument("source", type=options.PATH, metavar="JOURNAL|MANIFEST")
@options.add_latest_option(500)
@options.add_selection_options
@options.where
@options.add_read_options
@options.rpm
@options.add_format_option("table", "json", "csv")
def compare(
    old: str,
    new: str,
    source: Path,
    latest: int,
    selection: Selection,
    where: tuple[str, ...],
    output_format: str,
    **read_settings: Any,
) -> None:
    """Score the same parts with two plans or models, before you release the new one.

    The exit status is 1 if a part that was confirmed bad would pass with NEW, or cannot be scored.
    """
    from mskacnn.quality.compare import SAME, compare_on_journal, compare_on_manifest, describe_comparison
    from mskacnn.quality.journalled_parts import check_source
    from mskacnn.recordings import ReadOptions, read_manifest
    from mskacnn.reports.tables import print_lines, print_rows, print_table
    from mskacnn.scoring import load_plan

    plans, read_options = (load_plan(old), load_plan(new)), ReadOptions(**read_settings)
    if not check_source([source], selection, where):
        rows = read_manifest(source, where, encoding=read_options.encoding)
        comparisons = compare_on_manifest(*plans, rows, read_options)
    elif read_options == ReadOptions():
        comparisons = compare_on_journal(*plans, source, selection, latest)
    else:
        raise click.UsageError("A journal's parts are scored as their stations sent them. Drop the reading options.")
    if output_format == "table":
        if notable := [part for part in comparisons if part.change != SAME or part.blocks_release]:
            headers = ["change", "serial", "confirmed", "old", "new", "new fitted on it", "source", "reason"]
            print_table(headers, map(_format_cells, notable))
        print_lines(describe_comparison(comparisons))
    else:
        print_rows([part._asdict() for part in comparisons], output_format)
        for line in describe_comparison(comparisons):
            _log.info(line)
    sys.exit(any(part.blocks_release for part in comparisons))


def _format_cells(part: PartComparison) -> list[str]:
    verdicts, fitted = (part.old_verdict, part.new_verdict), "yes" if part.new_was_fitted_on_it else ""
    reason = f"Before: {part.old_reason}" if part.new_verdict == "pass" else part.new_reason
    return [part.change, part.serial, part.confirmed, *verdicts, fitted, part.source, reason]
