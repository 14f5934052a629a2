"""The adapter for click's private option parser."""

import click
import pytest

from mskacnn.cli.serve import _peek_option, serve


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["--log", "server.log"], "server.log"),
        (["--unknown", "--keep", "invalid", "--log=server.log"], "server.log"),
        (["--model", "--log"], None),
        ([], None),
    ],
)
def test_the_log_option_is_found_among_invalid_arguments(arguments, expected):
    remaining = list(arguments)
    assert _peek_option(serve, click.Context(serve), remaining, "log") == expected
    assert remaining == arguments
