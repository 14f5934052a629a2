"""The `score` command."""

import logging
import sys
from contextlib import closing
from pathlib import Path
from typing import Any

import click

from mskacnn.cli import options
from mskacnn.cli.process import is_stop_requested, set_resume_hint

_log = logging.getLogger(__name__)


@click.command()
@options.paths
@options.model
@options.add_read_options
@options.rpm
@options.add_format_option("table", "json", "csv")
@click.option(
    "-o",
    "--output",
    type=options.PATH,
    metavar="FILE",
    help="Also write .csv, .json, .h5, .tdms or an .html report. An interrupted batch then resumes.",
)
@click.option("--windows", is_flag=True, help="Add each window's result to the output, or to --format json.")
@click.option("--watch", is_flag=True, help="Keep scoring the files that appear in the directories, until Ctrl-C.")
@click.option(
    "--settle-s", type=options.POSITIVE, default=5, show_default=True, help="How long a watched file must not change."
)
@click.option("--workers", type=click.IntRange(1, 1024), metavar="N", help="How many cores to use. By default, all.")
@click.option("--scheduler", metavar="ADDRESS", help="Score on this Dask cluster; needs the dask extra.")
@options.engine
def score(
    paths: tuple[Path, ...],
    model_name: str,
    output_format: str,
    output: Path | None,
    watch: bool,
    settle_s: float,
    workers: int | None,
    scheduler: str | None,
    **score_settings: Any,
) -> None:
    """Give a verdict for each part: a file, with all its points.

    PATH is a recording or a directory of them. The exit status is 0 whatever the verdicts, 1 if anything ended in
    `error`, and 2 for a usage error.
    """
    if score_settings["windows"] and output is None and output_format != "json":
        raise click.UsageError("--windows needs -o FILE or --format json.")
    set_resume_hint("The same command resumes it." if output else "With -o FILE, a batch can be resumed.")
    from mskacnn.reports import RowStream, print_rows
    from mskacnn.scoring import load_plan
    from mskacnn.workflows.batch import ScoreOptions, score_files, watch_files

    plan = load_plan(model_name)
    arguments = paths, plan, ScoreOptions(**score_settings)
    settings: dict[str, Any] = {"output": output, "workers": workers, "scheduler": scheduler}
    if watch:
        stream = RowStream(output_format, plan.metadata)
        files_with_errors: set[str] = set()  # according to each file's latest rows
        with closing(watch_files(*arguments, **settings, settle_s=settle_s, until=is_stop_requested)) as files:
            for rows in files:
                (files_with_errors.add if _has_errors(rows) else files_with_errors.discard)(rows[0]["file"])
                stream.print(rows)
        has_errors = bool(files_with_errors)
    else:
        rows = score_files(*arguments, **settings)
        has_errors = _has_errors(rows)
        print_rows(rows, output_format, plan.metadata)
    if output:
        _log.info(f"Wrote {click.format_filename(output)}")
    sys.exit(int(has_errors))


def _has_errors(rows: list[dict[str, Any]]) -> bool:
    return any(row["verdict"] == "error" for row in rows)
