"""The command registry, and the conversion of exceptions to error messages and exit statuses."""

import logging
import sys
from importlib import import_module

import click

from mskacnn.cli.process import was_interrupted
from mskacnn.errors import UsageError, convert_error
from mskacnn.logs import configure_stderr_logging
from mskacnn.memory import exempt_live_objects, tune_memory_management

_log = logging.getLogger(__name__)

# In the order of a user's workflow, which is also the order in the help.
_MODULE_BY_COMMAND = {
    "demo": "demo",
    "commission": "commission",
    "train": "training",
    "freeze-model": "training",
    "adapt": "training",
    "score": "score",
    "evaluate": "evaluation",
    "serve": "serve",
    "replay": "replay",
    "audit": "journal",
    "confirm": "journal",
    "backup": "journal",
    "relearn": "relearn",
    "compare": "evaluation",
    "drift": "drift",
    "gauge": "gauge",
    "keys": "serve",
    "kit": "serve",
    "inspect": "recordings",
    "convert": "recordings",
    "cwru-manifest": "recordings",
    "simulate": "simulate",
    "reproduce": "reproduce",
}


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULE_BY_COMMAND)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return _load_command(cmd_name) if cmd_name in _MODULE_BY_COMMAND else None


def _load_command(name: str) -> click.Command:
    return getattr(import_module(f"mskacnn.cli.{_MODULE_BY_COMMAND[name]}"), name.replace("-", "_"))


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="mskacnn")
def mskacnn() -> None:
    """Tell good bearings from bad by their vibration. New here? Run `mskacnn demo`."""


def run_command(program: str) -> None:
    """Run `program` with `sys.argv`, and exit. It is `mskacnn`, or a command that is installed under its own name."""
    configure_stderr_logging()
    tune_memory_management()
    try:
        try:
            command = mskacnn if program == "mskacnn" else _load_command(program)
            # click's wildcard expansion on Windows would turn part[1].tdms into part1.tdms.
            sys.exit(command.main(prog_name=program, windows_expand_args=False, standalone_mode=False))
        finally:
            exempt_live_objects()
            sys.stdout.flush()
    except click.ClickException as error:
        error.show()
        sys.exit(error.exit_code)
    except Exception as error:
        if was_interrupted() or (known_error := convert_error(error)) is None:
            raise
        for line in f"Error {known_error.code}: {known_error}".split("\n"):
            _log.error(line)
        sys.exit(2 if isinstance(known_error, UsageError) else 1)
