"""The `replay` command."""

import logging
import math
import sys
from pathlib import Path
from typing import Any

import click

from mskacnn.cli import options

_log = logging.getLogger(__name__)

_FRACTION = options.FiniteRange(0, 1)


def _parse_speed(ctx: click.Context, param: click.Parameter, text: str) -> float:
    return math.inf if text == "max" else options.FiniteRange(min=0.001).convert(text, param, ctx)


@click.command()
@options.paths
@click.option("--connect", "endpoint", metavar="ENDPOINT", help="A running server, as its `Ready on` line has it.")
@click.option("--model", "model_name", metavar="PLAN|DIR|NAME", help="Or start a server with this model.")
@click.option("--transport", type=click.Choice(["zeromq", "plain", "http"]), help="With --model [default: zeromq].")
@click.option("--served-model", metavar="NAME", default="", help="With --connect, where the server has several.")
@click.option("--key", type=options.PATH, metavar="FILE", help="With --connect: this station's .key_secret file.")
@click.option("--server-key", type=options.PATH, metavar="FILE", help="With --connect: the server's .key file.")
@click.option("--chunk", type=click.IntRange(min=1), metavar="N", help="Samples in each request [default: 0.1 s].")
@click.option(
    "--speed", default="max", show_default=True, metavar="X|max", callback=_parse_speed, help="1 is real time."
)
@click.option(
    "--stations", type=click.IntRange(1, 256), default=1, metavar="N", help="Split the files among N stations."
)
@click.option("--station", metavar="NAME", help="The name to play under [default: replay-1].")
@click.option("--lot", default="", help="Stored with each attempt.")
@click.option("--operator", default="", help="Stored with each attempt.")
@click.option(
    "--purpose", type=options.PURPOSE, default="replay", show_default=True, help="Only production is in the yield."
)
@click.option("--drop", type=_FRACTION, default=0.0, metavar="FRACTION", help="Lose this fraction of the chunks.")
@click.option(
    "--duplicate", type=_FRACTION, default=0.0, metavar="FRACTION", help="Send this fraction of the requests twice."
)
@click.option(
    "--disconnect",
    type=_FRACTION,
    default=0.0,
    metavar="FRACTION",
    help="Disconnect before this fraction of the replies.",
)
@click.option(
    "--delay-ms",
    type=options.FiniteRange(0, 600_000),
    default=0.0,
    metavar="MS",
    help="Delay each request by up to this.",
)
@options.seed
@click.option(
    "--timeout-s",
    type=options.FiniteRange(0.001, 3600),
    default=5.0,
    show_default=True,
    help="How long each of the 3 tries may take.",
)
@click.option(
    "--expect",
    type=options.PATH,
    metavar="FILE",
    help="A manifest or an earlier run's JSON: exit 1 if a verdict differs.",
)
@options.add_read_options
@options.rpm
@options.engine
@options.add_format_option("table", "json", "csv")
def replay(
    paths: tuple[Path, ...],
    endpoint: str | None,
    model_name: str | None,
    transport: str | None,
    served_model: str,
    key: Path | None,
    server_key: Path | None,
    chunk: int | None,
    speed: float,
    stations: int,
    station: str | None,
    lot: str,
    operator: str,
    purpose: Any,
    drop: float,
    duplicate: float,
    disconnect: float,
    delay_ms: float,
    seed: int,
    timeout_s: float,
    expect: Path | None,
    engine: str,
    output_format: str,
    **read_settings: Any,
) -> None:
    """Play recordings to a server, as a VI would."""
    if (endpoint is None) == (model_name is None):
        raise click.UsageError("Give either --connect ENDPOINT or --model DIR|NAME.")
    if (endpoint or "").startswith("http") and (key or server_key):
        raise click.UsageError("Keys are for ZeroMQ. Connect to the server's tcp:// endpoint, or leave them out.")
    if (endpoint and transport) or (model_name and (served_model or key or server_key)):
        raise click.UsageError("--transport goes with --model; --served-model and the keys go with --connect.")

    from mskacnn.bridge.protocol.messages import Extras
    from mskacnn.bridge.replay.expectations import Expectations
    from mskacnn.bridge.replay.run import replay_files, replay_locally
    from mskacnn.bridge.replay.stations import NetworkFaults, Pace
    from mskacnn.recordings import ReadOptions
    from mskacnn.reports import print_rows

    expectations = expect and Expectations(expect, read_settings["encoding"])
    faults = NetworkFaults(
        drop_probability=drop,
        duplicate_probability=duplicate,
        disconnect_probability=disconnect,
        max_delay_s=delay_ms / 1000,
        seed=seed,
    )
    settings: dict[str, Any] = {
        "options": ReadOptions(**read_settings),
        "pace": Pace(chunk, speed),
        "faults": faults,
        "extras": Extras(lot, operator, purpose),
        "station": station,
        "stations": stations,
        "timeout_s": timeout_s,
    }
    if endpoint is not None:
        keys: dict[str, Any] = {"key": key, "server_key": server_key} if key or server_key else {}
        result = replay_files(paths, endpoint, served_model=served_model, **keys, **settings)
    else:
        result = replay_locally(paths, str(model_name), transport=transport or "zeromq", engine=engine, **settings)
    print_rows(result.rows, output_format, result.plan)
    _log.info(result.format_summary())
    mismatches = list(expectations.find_mismatches(result.files, result.plan.good_class)) if expectations else []
    for line in mismatches:
        _log.info(line)
    if expectations:
        unplayed_count = expectations.count_unplayed(result.files)
        _log.info(f"Differences from {expect}: {len(mismatches):,}. Listed but not played: {unplayed_count:,}.")
    sys.exit(bool(mismatches) or any(scored.part.has_error for scored in result.files))
