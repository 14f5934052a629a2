"""The command line: thin click commands over the Python API. Each command imports heavy modules lazily.

Ctrl-C prints a traceback until `_run_program` starts, so this module imports only what Python has already loaded.
"""

import os
import sys

INTERRUPTED_STATUS = 130


def _run_program(program: str) -> None:
    try:
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # the matrices are small, and idle threads slow start-up
        from mskacnn.cli.process import configure_standard_streams, handle_interrupts

        configure_standard_streams()
        with handle_interrupts():
            from mskacnn.cli.commands import run_command

            run_command(program)
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED_STATUS)


def main() -> None:
    _run_program("mskacnn")


def freeze_model_main() -> None:
    _run_program("freeze-model")
