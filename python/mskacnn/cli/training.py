"""The commands that need the `train` extra: `train`, `freeze-model` and `adapt`."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from mskacnn.bearings import Bearing
from mskacnn.cli import options
from mskacnn.errors import UsageError, require_extra
from mskacnn.files import check_output_name

if TYPE_CHECKING:
    from mskacnn.journal.queries import Selection


@click.command()
@click.argument("manifest", type=options.PATH, metavar="MANIFEST|JOURNAL")
@click.option("-o", "--output", type=options.PATH, required=True, metavar="MODEL.h5", help="The trained model.")
@options.where
@options.add_selection_options
@options.add_latest_option(200)
@options.accepted_db
@options.add_read_options
@click.option(
    "--recipe", type=click.Choice(["robust", "paper", "image"]), help="[default: robust; image for image-cnn]"
)
@click.option(
    "--architecture",
    type=click.Choice(["mskacnn", "wdcnn", "lstm", "dnn", "image-cnn"]),
    default="mskacnn",
    show_default=True,
)
@click.option("--model-rate", type=options.POSITIVE, metavar="HZ", help="[default: the lowest in the manifest]")
@click.option(
    "--window-samples",
    type=click.IntRange(min=1),
    metavar="N",
    help="[default: six shaft revolutions, and at least 4096]",
)
@click.option("--no-band-limit", is_flag=True, help="The paper's exact network. Only for one rate and one recorder.")
@click.option("--good-class", default="normal", show_default=True, help="The label of good parts.")
@click.option("--cross-validate", is_flag=True, help="Also measure on bearings left out of training.")
@options.add_bearing_options
@click.option("--rpm", metavar="RPM[-RPM]", help="For simulated faults, and for files that do not state it.")
@options.faults
@options.epochs
@options.seed
def train(
    manifest: Path,
    output: Path,
    where: tuple[str, ...],
    selection: Selection,
    latest: int,
    accepted_db: float,
    recipe: str | None,
    architecture: str,
    model_rate: float | None,
    window_samples: int | None,
    no_band_limit: bool,
    good_class: str,
    cross_validate: bool,
    bearing: Bearing | None,
    rpm: str | None,
    faults: str,
    epochs: int | None,
    seed: int,
    **read_settings: Any,
) -> None:
    """Train a network on labelled recordings.

    MANIFEST is a CSV file with `path` and `label`, or a directory with a subdirectory for each class. A JOURNAL gives
    its confirmed and its passed parts. Simulated faults are added to the real ones, if the bearing is given or its
    fault rates show in the recordings.
    """
    require_extra("train", "Training")
    from mskacnn.quality.journalled_parts import check_source
    from mskacnn.recordings import ReadOptions, read_manifest
    from mskacnn.reports.tables import print_lines
    from mskacnn.training import RECIPES, Physics, TrainingOptions, load_examples
    from mskacnn.workflows.building import calibration, summary
    from mskacnn.workflows.building import train as workflow

    workflow.check_model_output(output)
    rpm_range = options.parse_rpm_range(rpm) if rpm else None
    fixed_rpm = rpm_range[0] if rpm_range and rpm_range[0] == rpm_range[1] else None
    if rpm_range and not fixed_rpm and bearing is None:
        raise UsageError(f"--rpm {rpm}: a range of speeds is for simulated faults. {options.BEARING_USAGE}")
    read_options, journalled = ReadOptions(**read_settings, rpm=fixed_rpm), None
    if check_source([manifest], selection, where):
        journalled = workflow.select_training_parts(manifest, selection, latest, read_options.channels)
        read_options = journalled.apply_served_options(read_options)
    rows = journalled.rows if journalled else read_manifest(manifest, where, encoding=read_options.encoding)
    examples, physics = load_examples(rows, read_options), None
    if bearing:
        speeds = rpm_range or [example.rpm for example in examples if example.rpm]
        if not speeds:
            raise UsageError(f"{manifest}: gives no speed, which simulated faults need. Add --rpm, or an rpm column.")
        physics = Physics(bearing, (min(speeds), max(speeds)), options.parse_faults(faults))
    base_recipe = RECIPES[recipe or ("image" if architecture == "image-cnn" else "robust")].limit_epochs(epochs)
    good_labels = (example.label for example in examples if example.label.casefold() == good_class.casefold())
    training_options = TrainingOptions(
        architecture=architecture,
        recipe=base_recipe if options.parse_faults(faults) else replace(base_recipe, finds_fault_rates=False),
        seed=seed,
        sample_rate_hz=model_rate,
        window_samples=window_samples,
        band_limit=not no_band_limit,
        good_class=next(good_labels, good_class),
        physics=physics,
    )
    trained = workflow.build_model(examples, training_options, reading=read_options, cross_validate=cross_validate)
    if journalled:
        trained = workflow.clamp_to_served_limits(trained, examples, journalled, accepted_db)
        summary.print_limit_changes({"": trained.metadata})
    calibration.store_file_fingerprints(trained, (row.path for row in rows)).save(output)
    print_lines([*summary.describe_training(trained), f"Saved {output}"])


@click.command("freeze-model")
@click.argument("model_name", metavar="MODEL.h5|DIR|NAME")
@options.output_directory
@options.batch_size
def freeze_model(model_name: str, output: Path, batch_size: int | None) -> None:
    """Write the model directory that LabVIEW and `score` load."""
    require_extra("train", "Freezing a model")
    from mskacnn.export import freeze
    from mskacnn.frozen import read_trained_model
    from mskacnn.reports.inspection import describe_for_labview

    click.echo(describe_for_labview(freeze(read_trained_model(model_name), output, batch_size=batch_size)))


@click.command()
@options.paths
@click.option("--model", "model_name", required=True, metavar="H5|DIR|NAME", help="A trained or a frozen model.")
@options.add_read_options
@options.rpm
@options.seed
@options.batch_size
@click.option("-o", "--output", type=options.PATH, required=True, metavar="DIR|H5", help="The new model.")
def adapt(
    paths: tuple[Path, ...], model_name: str, seed: int, batch_size: int | None, output: Path, **read_settings: Any
) -> None:
    """Carry a model to a new load or mounting (AdaBN).

    PATH holds unlabelled recordings from the new condition, good and faulty ones mixed. A manifest's labels go unused.
    """
    require_extra("train", "Adapting a model")
    from mskacnn.export import freeze
    from mskacnn.frozen import check_replaceable, read_trained_model
    from mskacnn.recordings import ReadOptions
    from mskacnn.reports.tables import print_lines, print_table
    from mskacnn.workflows.building.adapt import adapt_model, load_unlabelled_examples
    from mskacnn.workflows.building.summary import describe_reference
    from mskacnn.workflows.building.train import check_model_output

    check_output_name(output)
    if output.resolve() == Path(model_name).resolve():
        raise UsageError(f"{output}: is the model to adapt, which is kept. Give -o a new name.")
    as_h5 = output.suffix.lower() == ".h5"
    (check_model_output if as_h5 else check_replaceable)(output)
    trained, read_options = read_trained_model(model_name), ReadOptions(**read_settings)
    examples = load_unlabelled_examples(paths, trained.metadata, read_options)
    adapted = adapt_model(trained, examples, read_options, seed)
    if as_h5:
        adapted.model.save(output)
    else:
        freeze(adapted.model, output, batch_size=batch_size)
    rows = (
        [*(f"{trained.metadata.classes[fractions.argmax()]} {fractions.max():.0%}" for fractions in pair), example.name]
        for example, *pair in zip(examples, adapted.before, adapted.after, strict=True)
    )
    print_table(["before (share of windows)", "after", "recording"], rows)
    notes = ["", describe_reference(adapted.model.metadata)]
    print_lines([*notes, "Good here means model-labelled as good, both before and after.", f"Saved {output}"])
