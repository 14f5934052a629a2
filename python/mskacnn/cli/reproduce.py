"""The `reproduce` command."""

import logging
from pathlib import Path

import click

from mskacnn.cli import options

_log = logging.getLogger(__name__)

_EXPERIMENTS = ("mskacnn", "vibration-images", "beyond")
_METHODS = (
    "dnn",
    "lstm",
    "wdcnn",
    "mskacnn",
    "image-cnn",
    "forest",
    "default",
    "default-simulation",
    "default-no-simulation",
)


@click.command()
@click.argument("experiment", type=click.Choice([*_EXPERIMENTS, "all"]), default="all")
@click.option(
    "--data",
    type=options.PATH,
    metavar="DIR",
    help="A directory of CWRU's original .mat files, or one that holds cwru/manifest-*.csv.",
)
@click.option("--repeats", type=click.IntRange(1, 30), metavar="N", help="By default 3, or 1 with --quick.")
@click.option("--quick", is_flag=True, help="Only show that everything runs. Without --data, it simulates some.")
@click.option("--uncapped", is_flag=True, help="Train as long as the papers did, which takes hours.")
@click.option(
    "--method", "methods", type=click.Choice(_METHODS), multiple=True, help="Run this method only; repeatable."
)
@click.option("-o", "--output", type=options.PATH, default="reproduction", show_default=True, metavar="DIR")
def reproduce(
    experiment: str,
    data: Path | None,
    repeats: int | None,
    quick: bool,
    uncapped: bool,
    methods: tuple[str, ...],
    output: Path,
) -> None:
    """Run the experiments of the two papers, and those beyond them.

    Writes report.html and results.json. After an interruption, the same command goes on where it stopped.
    """
    if quick and uncapped:
        raise click.UsageError("Give --quick or --uncapped, not both.")
    from mskacnn import papers
    from mskacnn.logs import escape_unprintable
    from mskacnn.papers.run import format_cell
    from mskacnn.reports import print_table

    tables, caveats = papers.reproduce_papers(
        data,
        output,
        experiments=_EXPERIMENTS if experiment == "all" else [experiment],
        methods=methods or _METHODS,
        repeats=repeats or (1 if quick else 3),
        budget=papers.QUICK if quick else papers.UNCAPPED if uncapped else papers.CAPPED,
    )
    for table in tables:
        columns = table["columns"]
        rows = {
            name: [name, *(format_cell(row.get(column)) for column in columns), table["repeats"][name]]
            for name, row in table["rows"].items()
        }
        for name, figure in table["published"].items():
            rows.get(name, []).append(figure)
        headers = ["Case", *columns, "Repeats", *(["Paper"] if table["published"] else [])]
        print_table(headers, rows.values(), table["title"])
        click.echo()
    click.echo("\n".join(["Figures are balanced accuracy in per cent, ± the standard deviation.", *caveats]))
    _log.info(f"Wrote {escape_unprintable(str(output / 'report.html'))} and results.json beside it.")
