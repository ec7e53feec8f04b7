"""Every command describes itself. An unsuitable version of typer, click or rich fails here first."""

import pytest
import typer
from typer.testing import CliRunner

from kvrelay.cli.app import build_app


def names_under(command, names=()):
    yield names
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from names_under(subcommand, (*names, name))


@pytest.mark.parametrize("names", list(names_under(typer.main.get_command(build_app()))), ids=" ".join)
def test_help_shows_the_usage(names):
    result = CliRunner().invoke(build_app(), [*names, "--help"], prog_name="kvrelay", catch_exceptions=False)
    assert result.exit_code == 0 and " ".join(["kvrelay", *names]) in result.output and "--help" in result.output
