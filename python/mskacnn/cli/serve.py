"""The commands that run and set up a server (`serve`, `keys` and `kit`), and the file of `serve --log`."""

import logging
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from logging.handlers import RotatingFileHandler
from pathlib import Path
from typing import Any

import click

from mskacnn.cli import options
from mskacnn.errors import OutputError, convert_error
from mskacnn.files import check_output_name, is_file, prepare_output, shorten_name
from mskacnn.logs import SERVER_LOGGER, BackgroundHandler, TimestampFormatter

_log = logging.getLogger(__name__)
_file_log = logging.Logger("log file only")  # for the errors that click and Python print themselves
_file_log.addHandler(logging.NullHandler())

_MAX_LOG_BYTES = 10_000_000
_LOG_HEADER_PATTERN = re.compile(rb"(\xef\xbb\xbf)?\s*(\d{4}-\d\d-\d\dT[\d:]{8}Z  |$)")


class LogFile(RotatingFileHandler):
    """A log that rotates FILE to FILE.1 when it is full. It refuses to append to a file that is not such a log."""

    def __init__(self, path: Path) -> None:
        check_output_name(path)
        with prepare_output(path):
            if is_file(path):
                with path.open("rb") as file:
                    if not _LOG_HEADER_PATTERN.match(file.read(64)):
                        raise OutputError(f"{path}: is not a log of mskacnn, so it stays as it is. Name a new file.")
            super().__init__(path, maxBytes=_MAX_LOG_BYTES, backupCount=1, encoding="utf-8", errors="backslashreplace")
        self.setFormatter(TimestampFormatter())
        self.namer = lambda _: str(path.absolute().with_name(f"{shorten_name(path.name)}.1"))
        self._has_warned = False

    def doRollover(self) -> None:
        with suppress(PermissionError):  # Windows cannot rename a file that a viewer has open; the next record retries
            super().doRollover()

    def handleError(self, record: logging.LogRecord) -> None:
        if not self._has_warned:
            self._has_warned = True
            _log.warning(f"{self.baseFilename}: misses lines ({sys.exc_info()[1]}). Check its disk. Serving goes on.")


def _peek_option(command: click.Command, ctx: click.Context, args: list[str], name: str) -> str | None:
    """Return the raw value of the option `name`, even if other `args` are invalid. It uses click's private parser."""
    lenient_context = click.Context(command, ctx.parent, ignore_unknown_options=True, resilient_parsing=True)
    return command.make_parser(lenient_context).parse_args(list(args))[0].get(name)


class LoggedCommand(click.Command):
    """A command that opens its `--log` file before validating options: a start-up task has no console for errors."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if (name := _peek_option(self, ctx, args, "log")) is not None:
            handler = BackgroundHandler(LogFile(Path(name)).emit)  # `logging` closes both when Python exits
            for logger in (logging.getLogger("mskacnn"), logging.getLogger(SERVER_LOGGER), _file_log):
                logger.addHandler(handler)
        with _log_failures():
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        with _log_failures():
            return super().invoke(ctx)


@contextmanager
def _log_failures() -> Iterator[None]:
    try:
        yield
    except click.ClickException as error:
        _file_log.error(f"Error: {error.format_message()}")
        raise
    except Exception as error:
        if not (convert_error(error) or isinstance(error, click.exceptions.Exit)):  # `run_command` logs known errors
            _file_log.exception("The server failed.")
        raise


@click.command(cls=LoggedCommand)
@click.option(
    "--model",
    "models",
    required=True,
    multiple=True,
    metavar="[NAME=]PLAN|DIR|NAME",
    help="A plan, a model directory or a shipped model; repeatable. One that changes is loaded again.",
)
@click.option(
    "--bind",
    "endpoints",
    multiple=True,
    metavar="ENDPOINT",
    help="http://IP:PORT for HTTP and the live page, plain://IP:PORT for plain TCP, tcp://IP:PORT for ZeroMQ; "
    "repeatable. By default all three on 127.0.0.1, with the ports 5557, 5556 and 5555.",
)
@click.option(
    "--journal",
    type=options.ReachablePath(),
    metavar="DIR",
    help="Record every part and its samples here. By default, records without samples go to the user's data directory.",
)
@click.option(
    "--keep", type=click.Choice(["all", "not-passed"]), help="Whose samples the journal keeps [default: all]."
)
@click.option("--log", metavar="FILE", expose_value=False, help="Also append every line and error to this file.")
@click.option(
    "--keep-days",
    type=click.IntRange(1, 100_000),
    metavar="N",
    help="Remove samples after N days of tests, unless their part is confirmed. Records stay.  [default: never]",
)
@click.option("--allow", multiple=True, metavar="ADDRESS", help="Admit only these addresses or networks; repeatable.")
@click.option(
    "--keys", type=options.ReachablePath(), metavar="DIR", help="Admit only ZeroMQ clients with a key from `keys`."
)
@click.option("--idle-s", type=options.POSITIVE, help="A part with no request for this long gets error [default: 60].")
@click.option(
    "--encoding",
    default="utf-8",
    show_default=True,
    callback=options.validate_encoding,
    metavar="NAME",
    help="The code page of the stations' text, such as cp1252 for Western Windows.",
)
@options.engine
def serve(
    models: tuple[str, ...],
    endpoints: tuple[str, ...],
    journal: Path | None,
    keep: str | None,
    keep_days: int | None,
    allow: tuple[str, ...],
    keys: Path | None,
    idle_s: float | None,
    encoding: str,
    engine: str,
) -> None:
    """Score the parts that stations post or stream, and show them on a live page."""
    from mskacnn.bridge.protocol.access import DEFAULT_ENDPOINTS, AccessPolicy, parse_network
    from mskacnn.bridge.protocol.limits import IDLE_TIMEOUT_S
    from mskacnn.bridge.server.server import serve_until_stopped
    from mskacnn.journal.database import get_default_directory

    if (keep or keep_days) and journal is None:
        raise click.UsageError("--keep and --keep-days need --journal DIR.")
    serve_until_stopped(
        models,
        endpoints or DEFAULT_ENDPOINTS,
        access=AccessPolicy(tuple(map(parse_network, allow)), keys),
        journal=journal or get_default_directory(),
        keep_samples=journal is not None,
        keep_passed=keep != "not-passed",
        keep_days=keep_days,
        idle_s=idle_s or IDLE_TIMEOUT_S,
        encoding=encoding,
        engine=engine,
    )


@click.command()
@click.argument("directory", type=options.PATH, metavar="DIR")
@click.argument("stations", nargs=-1, required=True, metavar="STATION...")
def keys(directory: Path, stations: tuple[str, ...]) -> None:
    """Make CURVE keys for a server and its stations. Keys that exist are kept."""
    from mskacnn.bridge.protocol.access import generate_keys

    created = generate_keys(directory, stations)
    click.echo("\n".join(f"Made {path}" for path in created) or "All these keys exist already.")
    click.echo(
        f"Move each station's .key_secret file to it, with a copy of {directory / 'server.key'}.\n"
        f'Then run: mskacnn serve --model DIR --keys "{directory}" --bind tcp://IP:5555'
    )


@click.command()
@click.argument("directory", type=options.PATH, default="labview_bridge", metavar="[DIR]")
def kit(directory: Path) -> None:
    """Copy the LabVIEW kit (wiring guides, protocol, Python Node module) to a new directory."""
    from mskacnn.bridge.kit import copy_kit

    copy_kit(directory)
    click.echo(f"Start with {directory / 'README.md'}")
