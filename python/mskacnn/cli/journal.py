"""The commands that query, annotate and copy a journal: `audit`, `confirm` and `backup`."""

import logging
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from datetime import UTC, datetime
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from mskacnn.cli import options

if TYPE_CHECKING:
    from mskacnn.journal.queries import Selection

_log = logging.getLogger(__name__)

_MAX_OVERVIEW_ROWS = 50


@click.command()
@click.argument("journal", type=options.ReachablePath(), metavar="JOURNAL")
@options.add_selection_options
@click.option("--part-id", help="Only the attempt with this id.")
@click.option("--rescore", is_flag=True, help="Score the stored samples again, with the model that each part had.")
@click.option("--model", "model_name", metavar="PLAN|DIR|NAME", help="Score them again with this instead.")
@options.add_format_option("table", "json", "csv")
def audit(
    journal: Path, selection: Selection, part_id: str | None, rescore: bool, model_name: str | None, output_format: str
) -> None:
    """Find parts in a server's journal, show their yield, or score them again."""
    from mskacnn.journal.audit import export_csv, iter_attempt_rows, iter_rescored_rows
    from mskacnn.journal.database import Journal
    from mskacnn.journal.queries import YieldSummary, find_attempts, iter_attempt_batches
    from mskacnn.quality.confirmations import compute_confirmed_rates, describe_rates
    from mskacnn.reports import print_rows
    from mskacnn.reports.tables import print_lines, write_json
    from mskacnn.scoring import load_plan

    selection, rescore = replace(selection, part_id=part_id), rescore or bool(model_name)
    rescore_counts = Counter[str]()
    rows: Iterable[dict[str, Any]]
    with closing(Journal(journal, read_only=True)) as database:
        totals = YieldSummary.from_journal(database, selection)
        summary = [totals.format_summary(), *describe_rates(compute_confirmed_rates(database, selection))]
        if rescore:
            plan = load_plan(model_name) if model_name else None
            rows = _count_changes(
                iter_rescored_rows(database, find_attempts(database, selection), plan), rescore_counts
            )
        elif output_format == "table":
            is_overview = not selection.to_sql()[1]
            attempts = find_attempts(database, selection, _MAX_OVERVIEW_ROWS if is_overview else None)
            rows = iter_attempt_rows(database, attempts) if len(attempts) == 1 else [one._asdict() for one in attempts]
            if is_overview and len(attempts) < totals.attempts_by_verdict.total() + totals.not_counted.total():
                summary.append(f"The latest {len(attempts)} are shown. Select others, or use --format csv for all.")
        else:
            rows = iter_attempt_rows(database, chain.from_iterable(iter_attempt_batches(database, selection)))
        if output_format == "table":
            _print_attempts(list(rows))
        elif output_format == "json":
            write_json(sys.stdout, rows)
        elif rescore:
            print_rows(list(rows), output_format)
        else:
            export_csv(journal, selection, sys.stdout)
    if rescore:
        summary.append(f"Scored again, {rescore_counts['changed']:,} verdicts differ.")
    if output_format == "table":
        print_lines(summary)
    else:
        sys.stdout.flush()
        for line in summary:
            _log.info(line)
    sys.exit(rescore_counts["error"] > 0)


def _count_changes(rows: Iterable[dict[str, Any]], counts: Counter[str]) -> Iterator[dict[str, Any]]:
    """Yield the rescored `rows`, and add to `counts` those whose verdict has "changed" and those with an "error"."""
    for row in rows:
        counts.update(changed=row["verdict"] != row["new_verdict"], error=row["new_verdict"] == "error")
        yield row


def _print_attempts(rows: list[dict[str, Any]]) -> None:
    """Print the attempts in `rows`, without the columns that are empty or redundant in all of them."""
    from mskacnn.reports.tables import print_table, print_values

    if not rows:
        return
    is_needed = {name: any(row[name] for row in rows) for name in ("lot", "operator", "confirmed")}
    is_needed["purpose"] = any(row["purpose"] != "production" for row in rows)
    is_needed["part_verdict"] = any(row["part_verdict"] != row["verdict"] for row in rows)
    keys = ("started_utc", "serial", "attempt", "station", "purpose", "lot", "operator", "part_id")
    reasons = ("new_verdict", "new_fault", "new_reason") if "new_verdict" in rows[0] else ("fault", "reason")
    columns = [name for name in (*keys, "verdict", "part_verdict", "confirmed", *reasons) if is_needed.get(name, True)]
    print_table(columns, ([row[column] for column in columns] for row in rows))
    if len(rows) == 1 and rows[0]["values"]:
        click.echo()
        print_values(rows[0]["values"])


@click.command()
@click.argument("journal", type=options.ReachablePath())
@click.argument("truth", required=False, metavar="[good|bad|FAULT]")
@click.argument("serials", nargs=-1, metavar="[SERIAL]...")
@click.option("--part-id", "part_ids", multiple=True, help="One attempt, in place of a serial; repeatable.")
@click.option("--csv", "csv_path", type=options.PATH, metavar="FILE", help="With the columns serial and confirmed.")
@click.option("--by", default="", metavar="NAME", help="Who found it. A CSV file may have a column `by`.")
@click.option("--when", default="", metavar="TIME", help="When it was found; by default now. Without a zone it is UTC.")
@click.option("--note", default="", help="Stored with the confirmation.")
@options.encoding
def confirm(
    journal: Path,
    truth: str | None,
    serials: tuple[str, ...],
    part_ids: tuple[str, ...],
    csv_path: Path | None,
    encoding: str,
    **details: str,
) -> None:
    """Record what parts really were. No verdict changes.

    For example: mskacnn confirm journal good SN-17 SN-18 --by Anna
    """
    if bool(csv_path) == bool(truth) or bool(truth) != bool(serials or part_ids):
        raise click.UsageError("Give good, bad or a fault, and then serials or --part-id. Or give --csv FILE.")
    from mskacnn.journal.database import Journal
    from mskacnn.quality.confirmations import Inspection, confirm_parts, read_inspections

    saved_utc = None
    if csv_path:
        inspections = list(read_inspections(csv_path, details, encoding))
        saved_utc = datetime.fromtimestamp(csv_path.stat().st_mtime, UTC)
    else:
        parts = [{"serial": serial} for serial in serials] + [{"part_id": part_id} for part_id in part_ids]
        inspections = [(str(journal), Inspection(truth=str(truth), **part, **details)) for part in parts]
    with closing(Journal(journal, read_only=True, may_confirm=True)) as database:
        added = confirm_parts(database, inspections, saved_utc)
    note = "" if added or not inspections else " The journal says all this already."
    click.echo(f"Parts named: {len(inspections):,}. Attempts newly confirmed: {len(added):,}.{note}")


@click.command()
@click.argument("journal", type=options.ReachablePath(), metavar="JOURNAL")
@click.argument("output_directory", type=options.PATH, metavar="DIR")
def backup(journal: Path, output_directory: Path) -> None:
    """Copy a journal to a new directory, also while a server writes it."""
    from mskacnn.journal.database import Journal

    with closing(Journal(journal, read_only=True)) as database:
        database.write_backup(output_directory)
    click.echo(f"Copied {journal} to {output_directory}.")
