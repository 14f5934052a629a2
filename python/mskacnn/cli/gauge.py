"""The `gauge` command."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from mskacnn.cli import options
from mskacnn.errors import UsageError

if TYPE_CHECKING:
    from mskacnn.journal.queries import Selection

_log = logging.getLogger(__name__)


@click.command()
@click.argument("source", type=options.PATH, metavar="MANIFEST|JOURNAL")
@click.option(
    "--model",
    "model_name",
    metavar="PLAN|DIR|NAME",
    help="Scores a manifest's recordings. For a journal it is optional, and gives only the limits.",
)
@click.option(
    "--reference",
    "references",
    multiple=True,
    metavar="[POINT:]NAME=NUMBER",
    help="A known value of the one part of a type 1 study, for Cgk; repeatable.",
)
@options.add_format_option("table", "json", "csv")
@click.option("-o", "--output", type=options.PATH, metavar="PAGE.html", help="Also write a page to print.")
@options.where
@options.add_read_options
@options.rpm
@options.add_selection_options
@click.option("--without", multiple=True, metavar="PART_ID", help="Leave out this attempt of a journal; repeatable.")
def gauge(
    source: Path,
    model_name: str | None,
    references: tuple[str, ...],
    output_format: str,
    output: Path | None,
    where: tuple[str, ...],
    selection: Selection,
    without: tuple[str, ...],
    **read_settings: Any,
) -> None:
    """Study how well a station repeats its values: R&R, or Cg and Cgk.

    A manifest names each run's part in the column `bearing`, and who tested it in `operator`. A journal has the
    serial and the operator. Several parts give an R&R study, and one part gives a type 1 study.
    """
    from mskacnn.journal.database import DATABASE_NAME, is_journal
    from mskacnn.quality.gauge.report import print_study, write_study_page
    from mskacnn.quality.gauge.sources import GaugeManifest, read_journal
    from mskacnn.quality.gauge.study import KnownValue, build_study, check_references_allowed
    from mskacnn.recordings import ReadOptions
    from mskacnn.reports.result_files import check_page_path
    from mskacnn.scoring import load_plan

    known_values, read_options = [KnownValue.parse(text) for text in references], ReadOptions(**read_settings)
    selection = replace(selection, excluded_ids=without)
    if output:
        check_page_path(output)
    if is_journal(directory := source.parent if source.name == DATABASE_NAME else source):
        if where or read_options != ReadOptions():
            raise UsageError(
                f"{source}: is a journal, whose stored values are used. Remove --where and the options for reading "
                "files, and select with --lot, --serial or --since."
            )
        readings = read_journal(directory, selection, load_plan(model_name) if model_name else None)
    else:
        if selection.to_sql()[1]:
            raise UsageError(
                f"{source}: is not a journal, and options such as --lot and --operator select only from a journal. "
                "Check the path, or select a manifest's rows with --where COLUMN=A,B."
            )
        manifest = GaugeManifest(source, read_options, where)
        if not model_name:
            raise UsageError(f"{source}: its recordings must be scored. Give the station's plan or model with --model.")
        check_references_allowed(manifest.design, known_values)

        readings = manifest.score(load_plan(model_name))
    study = build_study(readings, known_values)
    if output:  # first, since a reader such as `more` may close the output early
        write_study_page(output, study)
        _log.info(f"Wrote {output}.")
    print_study(study, output_format)
