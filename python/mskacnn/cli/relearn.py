"""The `relearn` command."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from mskacnn.cli import options

if TYPE_CHECKING:
    from mskacnn.journal.queries import Selection

_MAX_LISTED_PARTS = 10


@click.command()
@click.argument("source", type=options.ReachablePath(exists=True), metavar="JOURNAL|PATH")
@options.model
@click.option("-o", "--output", type=options.PATH, required=True, metavar="DIR", help="The new plan or model.")
@options.accepted_db
@options.false_reject_percent
@options.add_latest_option(50)
@options.add_selection_options
@options.where
@options.add_read_options
@options.rpm
def relearn(
    source: Path,
    model_name: str,
    output: Path,
    accepted_db: float,
    false_reject_percent: float,
    latest: int,
    selection: Selection,
    where: tuple[str, ...],
    **read_settings: Any,
) -> None:
    """Learn the limits again from a journal's good parts, without TensorFlow.

    Only parts that were confirmed good can widen a limit. The network and all set limits stay as they are. PATH is
    recordings of parts that are known to be good.
    """
    from mskacnn.engine.workspace import keep_freed_memory
    from mskacnn.quality.journalled_parts import check_source
    from mskacnn.recordings import ReadOptions
    from mskacnn.reports.tables import print_lines
    from mskacnn.scoring import load_plan
    from mskacnn.workflows.building import relearn as workflow
    from mskacnn.workflows.building.summary import describe_reference, print_limit_changes

    keep_freed_memory()
    check_source([source], selection, where)
    old_plan = load_plan(model_name)
    settings: dict[str, Any] = {"selection": selection, "latest": latest, "accepted_db": accepted_db, "where": where}
    result = workflow.relearn(
        source,
        old_plan,
        output,
        options=ReadOptions(**read_settings),
        false_reject_percent=false_reject_percent,
        **settings,
    )
    print_limit_changes({point.name: point.model.metadata for point in result.plan.points if point.has_model})
    confirmed_count, unconfirmed_count = result.confirmed_count, result.unconfirmed_count
    lines = [f"Learned from {confirmed_count:,} confirmed good parts, and {unconfirmed_count:,} that only passed."]
    lines += dict.fromkeys(describe_reference(model.metadata) for model in result.plan.models if model.directory)
    if result.not_passing:
        lines.append(f"{len(result.not_passing):,} of the confirmed ones still do not pass:")
        lines += [f"  {name}: {part.reason}" for name, part in list(result.not_passing.items())[:_MAX_LISTED_PARTS]]
        lines += [
            f"No limit may lie over {accepted_db:g} dB beyond its first value. To allow more, raise --accept-db.",
            "Where the cause is a fault or its line, only `commission` or `train` can learn from them.",
        ]
    if any(model.metadata.graph for model in old_plan.models):
        lines.append("It has no model.pb. If a VI runs the graph, write that with `freeze-model`.")
    print_lines([*lines, f'Wrote {output}. Next: mskacnn compare "{model_name}" "{output}" JOURNAL'])
