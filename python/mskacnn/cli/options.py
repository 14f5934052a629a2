"""The click parameter types, options and parsers that several commands share."""

import glob
import math
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from functools import wraps
from pathlib import Path
from typing import Any

import click

from mskacnn.bearings import CLASSES, NORMAL, Bearing
from mskacnn.errors import UsageError

type _Decorator = Callable[[Any], Any]

BEARING_USAGE = (
    "Give one of --bearing TYPE, --geometry BALLS,BALL_MM,PITCH_MM[,ANGLE_DEG] and --fault-orders BPFO,BPFI."
)


class FiniteRange(click.FloatRange):
    """A float range that also rejects nan and inf."""

    name = "number"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        number = super().convert(value, param, ctx)
        return number if math.isfinite(number) else self.fail(f"{value!r} is not a finite number.", param, ctx)


class ReachablePath(click.Path):
    """A path that raises `OSError` for a symlink loop or an overlong name, which would otherwise seem missing."""

    def __init__(self, **checks: Any) -> None:
        super().__init__(path_type=Path, **checks)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            Path(value).stat()
        return super().convert(value, param, ctx)


def expand_wildcards(ctx: click.Context, param: click.Parameter, paths: tuple[Path, ...]) -> tuple[Path, ...]:
    """Expand `*` and `?` in `paths`, which the Windows shells leave to the program."""
    return tuple(match for path in paths for match in _match_pattern(path))


def _match_pattern(path: Path) -> list[Path]:
    pattern = str(path).removeprefix(path.anchor)  # the \\?\ prefix of a long path is not a wildcard
    if not {"*", "?"} & set(pattern) or os.path.lexists(path):
        return [path]
    # Brackets are literal, or part[1]*.tdms would match another part's file.
    names = glob.glob(pattern.replace("[", "[[]"), root_dir=path.anchor or None, recursive=True)  # noqa: PTH207
    if not names:
        raise click.BadParameter(f"{path}: matches no file or directory. Check the pattern and the working directory.")
    return [Path(path.anchor, name) for name in sorted(names)]


def validate_encoding(ctx: click.Context, param: click.Parameter, name: str) -> str:
    from mskacnn.recordings.options import check_encoding

    try:
        check_encoding(name)
    except UsageError as error:
        raise click.BadParameter(str(error)) from error
    return name


def _parse_time(ctx: click.Context, param: click.Parameter, text: str | None) -> datetime | None:
    try:
        timestamp = None if text is None else datetime.fromisoformat(text)
        if timestamp is None or 1970 <= timestamp.year < 9999:
            return timestamp
    except ValueError:
        pass
    raise click.BadParameter(f"{text!r} is not a time such as 2026-10-12, 2026-10-12T06:00 or 2026-10-12T06:00+02:00.")


def _parse_batch_size(ctx: click.Context, param: click.Parameter, text: str) -> int | None:
    if text.lower() == "any":
        return None
    if text.isdecimal() and int(text):
        return int(text)
    raise click.BadParameter(f"{text!r} is not a positive integer or `any`.")


POSITIVE = FiniteRange(min=0, min_open=True)
PATH = click.Path(path_type=Path)
PURPOSE = click.Choice(["production", "master", "replay"])

paths = click.argument("paths", nargs=-1, required=True, type=PATH, callback=expand_wildcards, metavar="PATH...")
model = click.option(
    "--model", "model_name", required=True, metavar="PLAN|DIR|NAME", help="A plan, model directory or shipped model."
)
engine = click.option(
    "--engine",
    type=click.Choice(["numba", "tensorflow"]),
    default="numba",
    show_default=True,
    help="tensorflow runs model.pb itself, and needs the train extra.",
)
channels = click.option(
    "--channel",
    "channels",
    multiple=True,
    metavar="NAME",
    help="A name, group/name or a pattern; repeatable. By default, every vibration channel.",
)
sample_rate = click.option(
    "--sample-rate", "sample_rate_hz", type=POSITIVE, metavar="HZ", help="The rate of files that state none."
)
start = click.option("--start-s", type=FiniteRange(min=0), help="Leave out the run-up before this time.")
stop = click.option("--stop-s", type=POSITIVE, help="Leave out the coast-down after this time.")
sensitivity = click.option("--sensitivity-mv-per-g", type=POSITIVE, help="Converts channels recorded in volts.")
rpm = click.option("--rpm", type=POSITIVE, help="The shaft speed of files that state none.")
where = click.option(
    "--where", multiple=True, metavar="COLUMN=A,B", help="Keep the manifest rows with one of these values; repeatable."
)
seed = click.option(
    "--seed", type=click.IntRange(0, 2**31 - 1), metavar="N", default=0, help="The seed of all random choices."
)
accepted_db = click.option(
    "--accept-db",
    "accepted_db",
    type=FiniteRange(0, 60),
    default=2,
    show_default=True,
    metavar="DB",
    help="How far confirmed good parts may widen a limit, counted from the first commissioning.",
)
false_reject_percent = click.option(
    "--false-reject-percent",
    type=FiniteRange(0.01, 20),
    default=1,
    show_default=True,
    metavar="PERCENT",
    help="The target for good parts that do not pass, over all values and points. It takes full effect with 100 parts.",
)
encoding = click.option(
    "--encoding",
    default="cp1252",
    show_default=True,
    callback=validate_encoding,
    metavar="NAME",
    help="The code page of the files that are not in Unicode, such as cp932 or gbk.",
)
faults = click.option(
    "--faults",
    default="ball,inner_race,outer_race",
    show_default=True,
    metavar="A,B",
    help="The faults to simulate, or none; ball_mixing is one too.",
)
model_sample_rate = click.option(
    "--sample-rate", "sample_rate_hz", type=POSITIVE, required=True, metavar="HZ", help="The rig's sample rate."
)
batch_size = click.option(
    "--batch-size", default="1", show_default=True, metavar="N|any", callback=_parse_batch_size, help="Of the graph."
)
epochs = click.option(
    "--epochs", type=click.IntRange(1, 100_000), metavar="N", help="The largest number.  [default: the recipe's]"
)
output_directory = click.option("-o", "--output", type=PATH, required=True, metavar="DIR", help="The model directory.")

_BEARING_OPTIONS = (
    click.option("--bearing", "name", metavar="TYPE", help="6202, 6203 or 6205."),
    click.option("--geometry", metavar="BALLS,BALL_MM,PITCH_MM[,ANGLE_DEG]", help="Any other bearing."),
    click.option("--fault-orders", metavar="BPFO,BPFI[,BSF]", help="Or a data sheet's, in multiples of the speed."),
    click.option("--rollers", is_flag=True, help="It has rollers in place of balls."),
    click.option("--outer-ring-turns", is_flag=True, help="The inner ring stands still."),
)
_SELECTION_OPTIONS: dict[str, dict[str, Any]] = {
    "since": {
        "callback": _parse_time,
        "metavar": "TIME",
        "help": "From a journal: attempts from this time on, such as 2026-10-12T06:00. Without a zone it is UTC.",
    },
    "before": {"callback": _parse_time, "metavar": "TIME", "help": "Attempts that started before this time."},
    "serial": {"help": "Attempts at this serial; * and ? are wildcards."},
    "station": {"help": "Attempts at this station."},
    "lot": {"help": "Attempts of this lot."},
    "operator": {"help": "Attempts by this operator."},
    "purpose": {"type": PURPOSE, "help": "Attempts with this purpose."},
    "verdict": {"type": click.Choice(["pass", "fail", "retest", "error"]), "help": "Attempts with this verdict."},
    "served_model": {"metavar": "NAME", "help": "Attempts with the plan or model of this served name."},
    "confirmed": {"metavar": "yes|no|good|bad|FAULT", "help": "Attempts whose part was confirmed as this."},
}


def add_latest_option(default: int) -> _Decorator:
    return click.option(
        "--latest",
        type=click.IntRange(1, 10**6),
        default=default,
        show_default=True,
        metavar="N",
        help="From a journal: at most this many confirmed good parts, and as many unconfirmed ones.",
    )


def add_format_option(*formats: str) -> _Decorator:
    """Return a decorator that adds `--format`, whose default is the first of `formats`."""
    settings: dict[str, Any] = {"type": click.Choice(formats), "default": formats[0], "show_default": True}
    return click.option("--format", "output_format", help="Of standard output.", **settings)


def add_read_options(command: Any) -> Any:
    """Add the options that every command that reads recordings has. Their names are fields of `ReadOptions`."""
    return channels(sample_rate(start(stop(sensitivity(encoding(command))))))


def add_selection_options(command: Any) -> Any:
    """Add the options that filter a journal's attempts. `command` receives them as the one argument `selection`."""

    @wraps(command)
    def call_with_selection(**arguments: Any) -> Any:
        from mskacnn.journal.queries import Selection
        from mskacnn.quality.confirmations import normalize_truth

        filters = {name.removeprefix("served_"): arguments.pop(name) for name in _SELECTION_OPTIONS}
        filters["confirmed"] = filters["confirmed"] and normalize_truth(filters["confirmed"])
        return command(selection=Selection(**filters), **arguments)

    for name, settings in reversed(_SELECTION_OPTIONS.items()):
        click.option(f"--{name.replace('_', '-')}", **settings)(call_with_selection)
    return call_with_selection


def add_bearing_options(command: Any) -> Any:
    """Add the options that describe a bearing. `command` receives the one argument `bearing`, which may be None."""

    @wraps(command)
    def call_with_bearing(
        name: str, geometry: str, fault_orders: str, rollers: bool, outer_ring_turns: bool, **arguments: Any
    ) -> None:
        bearing = _parse_bearing(name, geometry, fault_orders) if name or geometry or fault_orders else None
        if bearing is None and (rollers or outer_ring_turns):
            raise UsageError(BEARING_USAGE)
        command(bearing=bearing and replace(bearing, rollers=rollers, outer_ring_turns=outer_ring_turns), **arguments)

    for add_option in reversed(_BEARING_OPTIONS):
        add_option(call_with_bearing)
    return call_with_bearing


def _parse_bearing(name: str | None, geometry: str | None, fault_orders: str | None) -> Bearing:
    if sum(map(bool, (name, geometry, fault_orders))) > 1:
        raise UsageError(BEARING_USAGE)
    if name:
        return Bearing.named(name.strip())
    try:
        if fault_orders:
            return Bearing.from_orders(*map(float, fault_orders.split(",")))
        balls, ball_mm, pitch_mm, *angle_deg = map(float, str(geometry).split(","))
        if not balls.is_integer() or len(angle_deg) > 1:
            raise ValueError(geometry)
        return Bearing(int(balls), ball_mm, pitch_mm, sum(angle_deg, 0.0))
    except (TypeError, ValueError) as error:
        raise UsageError(
            f"--fault-orders {fault_orders} is not BPFO,BPFI[,BSF]. Use decimal points: 3.585,5.415,2.357"
            if fault_orders
            else f"--geometry {geometry} is not BALLS,BALL_MM,PITCH_MM[,ANGLE_DEG]. Use decimal points: 9,7.94,39.04"
        ) from error


def parse_rpm_range(text: str) -> tuple[float, float]:
    """Parse `RPM` or `RPM-RPM` into the minimum and maximum speed, or raise `UsageError`."""
    try:
        speeds = sorted(map(float, text.split("-", 1)))
    except ValueError:
        speeds = []
    if not speeds or not all(0 < speed < 1e6 for speed in speeds):
        raise UsageError(f"--rpm {text} is not a speed such as 1800, or a range such as 1720-1800.")
    return speeds[0], speeds[-1]


def parse_faults(text: str) -> tuple[str, ...]:
    """Parse the comma-separated `--faults` into names in class order, or raise `UsageError`."""
    supported = [name for name in CLASSES if name != NORMAL]
    names = {name.strip().lower().replace("-", "_") for name in text.split(",")} - {NORMAL, "none"}
    if unknown := names - set(supported):
        raise UsageError(f"--faults: {min(unknown)!r} cannot be simulated. Choose from {', '.join(supported)}.")
    return tuple(name for name in supported if name in names)
