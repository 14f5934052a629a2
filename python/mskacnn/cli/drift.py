"""The `drift` command."""

import logging
import sys
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

import click

from mskacnn.cli import options
from mskacnn.logs import escape_unprintable

if TYPE_CHECKING:
    from mskacnn.journal.queries import Selection
    from mskacnn.reports import Row

_log = logging.getLogger(__name__)

_ALARM_STATUS = 3  # 1 and 2 are errors
_TABLE_COLUMNS = ("station", "model", "point", "name", "baseline", "level", "unit", "change_db", "cpk", "ppk", "state")
_ALARM_REMEDY = "Look for the cause. If the new level is right, run this with --accept --station NAME --since TIME."


@click.command()
@click.argument("journal", type=options.PATH, metavar="JOURNAL")
@options.add_selection_options
@click.option(
    "--accept",
    is_flag=True,
    help="Take the level from --since, or from now, as the new baseline. It is stored, and the live page uses it too.",
)
@options.add_format_option("table", "json", "csv")
@click.option("-o", "--output", type=options.PATH, metavar="PAGE.html", help="Write the charts as a page.")
def drift(journal: Path, selection: Selection, accept: bool, output_format: str, output: Path | None) -> None:
    """Find values that have drifted in a server's journal, and their Cpk and Ppk.

    The exit status is 3 while an alarm is open.
    """
    from mskacnn.journal.database import Journal
    from mskacnn.quality.drift import accept_level, find_drift
    from mskacnn.quality.drift.report import COLUMNS, build_chart_row, describe_alarm, format_warnings, write_drift_page
    from mskacnn.reports.result_files import check_page_path
    from mskacnn.reports.tables import write_csv, write_json

    if output:
        check_page_path(output)
    for level in accept_level(journal, selection) if accept else ():
        _log.info(f"Accepted: station {level.station}, model {level.model} has a new baseline from {level.since_utc}.")
    with closing(Journal(journal, read_only=True)) as database:
        report = find_drift(database, selection)
    if output:
        write_drift_page(output, report, journal.resolve().name)
    rows, alarms = [build_chart_row(chart, report.purpose) for chart in report.charts], report.alarms
    notes = [*format_warnings(report), _ALARM_REMEDY] if alarms else format_warnings(report)
    if output_format == "table":
        _print_charts(rows)
    elif output_format == "json":
        write_json(sys.stdout, rows)
    else:
        write_csv(sys.stdout, rows, list(COLUMNS))
    for line in [*map(describe_alarm, alarms), " ".join(notes)]:
        click.echo(escape_unprintable(line), err=output_format != "table")
    sys.exit(_ALARM_STATUS if alarms else 0)


def _print_charts(rows: list[Row]) -> None:
    from mskacnn.reports import print_table

    def get_cell(row: Row, column: str) -> object:
        if column in ("cpk", "ppk") and not row["has_capability"]:
            return None
        if column in ("baseline", "level"):
            return float(f"{row[column]:.4g}")
        return round(row[column], 2) + 0.0 if isinstance(row[column], float) else row[column]  # + 0.0 avoids -0.0

    if rows:
        print_table(_TABLE_COLUMNS, ([get_cell(row, column) for column in _TABLE_COLUMNS] for row in rows))
        click.echo()
