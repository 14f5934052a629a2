"""The `commission` command."""

import gc
from pathlib import Path
from typing import Any

import click

from mskacnn.cli import options


def _expand_existing_paths(ctx: click.Context, param: click.Parameter, paths: tuple[Path, ...]) -> tuple[Path, ...]:
    existing_path: click.ParamType = options.ReachablePath(exists=True)
    return tuple(existing_path(path, param, ctx) for path in options.expand_wildcards(ctx, param, paths))


@click.command()
@options.add_bearing_options
@click.option(
    "--rpm", multiple=True, metavar="[STEP=]RPM[-RPM]", help="The test speed, or its range; repeatable for steps."
)
@options.model_sample_rate
@options.faults
@click.option(
    "--healthy",
    multiple=True,
    type=options.PATH,
    callback=_expand_existing_paths,
    help="Good parts: a file, a directory or a manifest; repeatable. Or a journal.",
)
@options.where
@options.add_selection_options
@options.add_latest_option(200)
@options.accepted_db
@options.false_reject_percent
@click.option("--part-number", help="For the plan.  [default: the directory's name]")
@options.channels
@options.start
@options.stop
@options.sensitivity
@options.encoding
@options.epochs
@options.seed
@options.batch_size
@options.output_directory
def commission(rpm: tuple[str, ...], faults: str, **settings: Any) -> None:
    """Make a model for a new rig from good parts alone, or a plan where they have several sensors or steps.

    Faults are simulated from the bearing's geometry. Without --healthy the model names faults, but no part can pass.
    With --faults none it has only limits, and needs no bearing and no TensorFlow.
    """
    gc.set_threshold(100_000)  # or collections would take a fifth of TensorFlow's import
    from mskacnn.journal.database import is_journal
    from mskacnn.recordings import ReadOptions
    from mskacnn.reports.inspection import describe_for_labview
    from mskacnn.reports.tables import print_lines
    from mskacnn.workflows.building import commission as workflow
    from mskacnn.workflows.building.summary import describe_commissioning, print_limit_changes

    read_names = ("channels", "start_s", "stop_s", "sensitivity_mv_per_g", "encoding")
    read_settings = {name: settings.pop(name) for name in read_names}
    plan = workflow.commission(
        rpm={step: options.parse_rpm_range(speed) for step, _, speed in (text.rpartition("=") for text in rpm)},
        faults=options.parse_faults(faults),
        options=ReadOptions(**read_settings),
        **settings,
    )
    print_lines(describe_commissioning(plan))
    if any(map(is_journal, settings["healthy"])):
        print_limit_changes({point.name: point.model.metadata for point in plan.points})
    if plan.path:
        labview_hint = " `mskacnn inspect` on a point's directory shows how a VI calls its graph."
        print_lines([f"Wrote {plan.path}.{labview_hint if plan.models[0].metadata.faults else ''}"])
    else:
        click.echo(f"\n{describe_for_labview(plan.models[0])}")
