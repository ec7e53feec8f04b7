"""The `kvrelay` command. Every command's module is imported here, so each leaves its slow imports until it runs."""

import gc
import io
import sys
from typing import Annotated

import typer

from kvrelay.cli import ask, batch, bench, context, doctor, generate, lora, operate, plan, serve, status
from kvrelay.cli.flags import refuse_repeated_flags
from kvrelay.errors import KvrelayError
from kvrelay.terminal import escape_controls
from kvrelay.version import VERSION


def build_app(can_serve: bool = True) -> typer.Typer:
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, callback=_options)
    for command in (
        serve.command(with_settings=can_serve),
        generate.generate,
        generate.chat,
        ask.ask,
        batch.batch,
        status.status,
        doctor.doctor,
        operate.drain,
        operate.role,
        operate.update_weights,
        operate.stop,
        plan.plan,
    ):
        app.command()(command)
    app.add_typer(context.app, name="context")
    app.add_typer(lora.app, name="lora")
    app.add_typer(bench.app, name="bench")
    refuse_repeated_flags(app)
    return app


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"kvrelay {VERSION}")
        raise typer.Exit


def _options(
    _: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Serve a language model from disaggregated prefill and decode workers."""


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # The terminal's encoding may lack a character of an answer.
    app = build_app(can_serve="serve" in sys.argv)
    try:
        app(prog_name="kvrelay")
    except KvrelayError as error:
        sys.exit(escape_controls(f"kvrelay: {error}", sys.stderr))
    finally:
        gc.freeze()  # The interpreter would otherwise walk every imported object several times as it exits.
