"""The `simulate` command."""

from pathlib import Path
from typing import Any

import click

from mskacnn.bearings import NORMAL, Bearing
from mskacnn.cli import options
from mskacnn.cli.options import POSITIVE, FiniteRange


@click.command()
@options.add_bearing_options
@click.option("--rpm", type=POSITIVE, required=True, help="The shaft's speed.")
@options.model_sample_rate
@options.faults
@click.option("--parts", type=click.IntRange(1, 100_000), default=10, show_default=True, help="How many of each class.")
@click.option("--duration-s", type=POSITIVE, default=5.0, show_default=True, help="The length of each recording.")
@click.option("--load-n", type=FiniteRange(1, 1e6), default=30.0, show_default=True, help="The axial load.")
@click.option("--size-error-um", type=FiniteRange(-100, 100), help="For ball_mixing.  [default: +-1, 2 and 3 in turn]")
@click.option(
    "--scatter-db",
    type=FiniteRange(0, 20),
    default=3.0,
    show_default=True,
    help="How far the level differs from part to part.",
)
@click.option("--ramp-s", type=FiniteRange(min=0), default=0.0, help="A run-up and a coast-down of this length.")
@click.option("--rig-seed", type=click.IntRange(min=0), default=0, help="Picks the machine; --seed picks the parts.")
@options.seed
@click.option("-o", "--output", type=options.PATH, required=True, metavar="DIR", help="A new directory.")
def simulate(
    bearing: Bearing | None,
    rpm: float,
    sample_rate_hz: float,
    faults: str,
    parts: int,
    load_n: float,
    rig_seed: int,
    output: Path,
    **settings: Any,
) -> None:
    """Write simulated parts as TDMS, with a manifest.

    Good parts are always among them. For those alone, give --faults none.
    """
    from mskacnn.simulation import Rig
    from mskacnn.simulation.dataset import simulate_parts

    if bearing is None:
        raise click.UsageError(options.BEARING_USAGE)
    labels = (NORMAL, *options.parse_faults(faults))
    rig = Rig.draw(bearing, rpm=rpm, sample_rate_hz=sample_rate_hz, axial_load_n=load_n, seed=rig_seed)
    manifest = simulate_parts(output, rig, labels=labels, parts_per_class=parts, **settings)
    click.echo(f"Wrote {parts * len(labels):,} simulated recordings ({', '.join(labels)}), listed in {manifest}")
