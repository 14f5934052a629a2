"""The commands for recording files: `inspect`, `convert` and `cwru-manifest`."""

import logging
import sys
from pathlib import Path
from typing import Any

import click

from mskacnn.cli import options
from mskacnn.logs import escape_unprintable
from mskacnn.text_format import format_count

_log = logging.getLogger(__name__)

_PLOT_SUFFIXES = (".png", ".svg", ".pdf")
_MAX_CHANNELS_SHOWN = 64
_HEADER_BY_KEY = {
    "group": "group",
    "name": "channel",
    "samples": "samples",
    "sample_rate_hz": "rate Hz",
    "duration_s": "seconds",
    "unit": "unit",
    "rpm": "rpm",
    "start_time": "start",
    "mean": "mean",
    "rms": "rms",
    "peak": "peak",
    "health": "health",
    "use": "use",
}


@click.command()
@options.paths
@options.channels
@options.sample_rate
@options.encoding
@options.add_format_option("table", "json")
@click.option("--plot", type=options.PATH, metavar="FILE.png", help="Also draw the waveforms and their spectra.")
def inspect(
    paths: tuple[Path, ...],
    channels: tuple[str, ...],
    sample_rate_hz: float | None,
    encoding: str,
    output_format: str,
    plot: Path | None,
) -> None:
    """Show what recordings hold, or describe a model.

    PATH is a recording, a directory of them, a plan, a model directory, a trained .h5 or a shipped model's name.
    """
    import json

    from mskacnn.recordings import ReadOptions
    from mskacnn.reports.inspection import describe_paths

    if plot and plot.suffix.lower() not in _PLOT_SUFFIXES:
        raise click.BadParameter(f"{plot} must end in one of {', '.join(_PLOT_SUFFIXES)}.", param_hint="--plot")
    read_options = ReadOptions(channels=channels, sample_rate_hz=sample_rate_hz, encoding=encoding)
    descriptions = describe_paths(paths, read_options)
    if output_format == "json":
        click.echo(json.dumps(descriptions, indent=2))
    else:
        for index, item in enumerate(descriptions):
            if index:
                click.echo()
            if item["error"]:
                _print_line(f"Error: {item['error']}")
            else:
                (_print_model if item["kind"] == "model" else _print_file)(item)
    if plot:
        from mskacnn.reports.plotting import plot_files

        readable = [Path(item["file"]) for item in descriptions if item.get("channels")]
        plot_files(plot, readable, read_options)
    sys.exit(1 if any(item["error"] for item in descriptions) else 0)


def _print_line(line: str) -> None:
    click.echo(escape_unprintable(line))


def _print_file(item: dict[str, Any]) -> None:
    from mskacnn.reports import print_table

    rows = [
        row
        | {key: float(f"{row[key]:.4g}") for key in ("mean", "rms", "peak") if row[key] is not None}
        | {"use": ": ".join(filter(None, (row["use"], row["reason"])))}
        for row in item["channels"][:_MAX_CHANNELS_SHOWN]
    ]
    required_keys = ("name", "samples", "sample_rate_hz", "unit", "use")
    keys = [key for key in _HEADER_BY_KEY if key in required_keys or any(row[key] not in (None, "") for row in rows)]
    title = f"{item['file']} (simulated)" if any(row["simulated"] for row in rows) else item["file"]
    if item["serial"] != Path(item["file"]).stem:
        title += f", serial {item['serial']}"
    print_table([_HEADER_BY_KEY[key] for key in keys], ([row[key] for key in keys] for row in rows), title)
    if (hidden_count := len(item["channels"]) - len(rows)) > 0:
        _print_line(f"And {hidden_count:,} more channels: --format json lists them all.")
    if item["defect"]:
        _print_line(f"It cannot pass: {item['defect']}.")


def _print_model(item: dict[str, Any]) -> None:
    from mskacnn.reports.inspection import summarize_model
    from mskacnn.reports.tables import print_table

    _print_line(item["file"])
    summary = summarize_model(item)
    for name, text in summary:
        _print_line(f"{name:<{max(len(name) for name, _ in summary) + 2}}{text}")
    for title, rows in (("The first rule that applies decides:", item["rules"]), ("Limits:", item["limits"])):
        click.echo()
        print_table(list(rows[0]), (list(row.values()) for row in rows), title)
    click.echo(f"\n{item['labview']}")


@click.command()
@options.paths
@click.option("-o", "--output", type=options.PATH, required=True, metavar="FILE.tdms|DIR", help="Where to write.")
@options.channels
@options.sample_rate
@click.option("--unit", help="The unit of files that state none, such as g.")
@options.rpm
@options.encoding
@options.where
def convert(paths: tuple[Path, ...], output: Path, where: tuple[str, ...], encoding: str, **settings: Any) -> None:
    """Copy recordings into TDMS waveforms.

    PATH is a recording or a directory of them. Or it is one manifest, whose rows are copied with a new manifest.
    """
    from mskacnn.recordings import ReadOptions, is_manifest
    from mskacnn.recordings.convert import convert_files, convert_manifest

    if len(paths) == 1 and is_manifest(paths[0]):
        if any(settings.values()):
            raise click.UsageError("A manifest gives channel, rate, unit and rpm in its columns. Drop those options.")
        _print_line(f"Wrote {convert_manifest(paths[0], output, where, encoding)} and the recordings that it lists.")
        return
    if where:
        raise click.UsageError("--where selects rows of a manifest. Give one manifest as PATH.")
    has_failed = False
    for outcome in convert_files(paths, output, ReadOptions(encoding=encoding, **settings)):
        if isinstance(outcome, str):
            _print_line(outcome)
        else:
            _log.error(f"Error: {outcome}")
            has_failed = True
    sys.exit(1 if has_failed else 0)


@click.command("cwru-manifest")
@click.argument("directory", type=options.ReachablePath(exists=True, file_okay=False))
@click.option("-o", "--output", type=options.PATH, metavar="FILE.csv", help="By default, manifest.csv in DIRECTORY.")
def cwru_manifest(directory: Path, output: Path | None) -> None:
    """Write a manifest for CWRU's original .mat files."""
    from mskacnn.recordings.convert import write_cwru_manifest

    output = output or directory / "manifest.csv"
    count, skipped = write_cwru_manifest(directory, output)
    for path, reason in skipped.items():
        _log.warning(f"Left out {path}: {reason}")
    _print_line(f"Wrote {output} with {format_count(count, 'recording')}.")
