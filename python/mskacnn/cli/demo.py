"""The `demo` command, which runs the whole chain on simulated data: simulate, train, freeze, score and stream."""

import sys
from itertools import count
from pathlib import Path

import click

from mskacnn.bearings import IMPACT_FAULTS, NORMAL, Bearing
from mskacnn.cli import options
from mskacnn.errors import require_extra
from mskacnn.files import exists

_NEXT_STEPS = """\
All of that was simulated, and says nothing about your rig. With your own files:

  Good parts only:  mskacnn commission --bearing 6205 --rpm 1800 --sample-rate 25600 --healthy good-parts -o my-model
  Labelled faults:  mskacnn train manifest.csv -o my-model.h5
                    freeze-model my-model.h5 -o my-model
  Look at a file:   mskacnn inspect part.tdms
  Score many files: mskacnn score recordings --model my-model -o report.html
  Serve LabVIEW:    mskacnn serve --model my-model --journal journal
  Wiring guides:    mskacnn kit"""


@click.command()
@click.option("-o", "--output", type=options.PATH, metavar="DIR", help="A new directory.  [default: mskacnn-demo]")
def demo(output: Path | None) -> None:
    """Run the whole chain on simulated data."""
    from mskacnn.bridge.replay.run import replay_locally
    from mskacnn.export import freeze
    from mskacnn.recordings import read_manifest
    from mskacnn.reports import print_table
    from mskacnn.reports.inspection import describe_for_labview
    from mskacnn.simulation import Rig
    from mskacnn.simulation.dataset import simulate_parts
    from mskacnn.training import RECIPES, TrainingOptions, load_examples
    from mskacnn.workflows.batch import score_files
    from mskacnn.workflows.building import build_model
    from mskacnn.workflows.building.summary import describe_training

    candidates = (Path(f"mskacnn-demo-{number}" if number > 1 else "mskacnn-demo") for number in count(1))
    output = output or next(path for path in candidates if not exists(path))
    require_extra("train", "The demo")
    _print_step(1, f"Simulating a 6205 bearing at 1,800 rpm as TDMS files in {output}. All data here is simulated.")
    rig, labels = Rig.draw(Bearing.named("6205"), rpm=1800, sample_rate_hz=12_000), (NORMAL, *IMPACT_FAULTS)
    manifest = simulate_parts(output / "training", rig, labels=labels, parts_per_class=60, duration_s=3, seed=0)
    simulate_parts(output / "new-parts", rig, labels=labels, parts_per_class=2, duration_s=3, seed=1)

    _print_step(2, "Training MSKACNN, for a shorter time than usual.")
    training_options = TrainingOptions(recipe=RECIPES["robust"].limit_epochs(5))
    trained = build_model(load_examples(read_manifest(manifest)), training_options)
    print("\n".join(describe_training(trained)))

    _print_step(3, "Freezing it for LabVIEW.")
    model = freeze(trained, output / "model")
    print(describe_for_labview(model))

    _print_step(4, "Scoring simulated parts that it has never seen.")
    scored = score_files([output / "new-parts"], output / "model", output=output / "report.html")
    columns = ("verdict", "label", "reason")
    print_table(("file", *columns), ([Path(row["file"]).name, *(row[key] for key in columns)] for row in scored))
    print(f"The evidence is in {output / 'report.html'}")

    _print_step(5, "Streaming the same parts to a real server over ZeroMQ, as a VI would.")
    replayed = replay_locally([output / "new-parts"], model)
    match_count = sum(file["verdict"] == row["verdict"] for file, row in zip(scored, replayed.rows, strict=True))
    print(replayed.format_summary())
    print(f"{match_count} of {len(scored)} verdicts are the same as from the files.\n\n{_NEXT_STEPS}")
    sys.exit(0 if match_count == len(scored) else 1)


def _print_step(number: int, text: str) -> None:
    print(f"\n[{number}/5] {text}", flush=True)
