import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from kvrelay.cli.flags import AsJson, Server, print_json, with_server
from kvrelay.errors import invalid
from kvrelay.progress import say
from kvrelay.results import Check
from kvrelay.terminal import escape_controls, show

COLOURS = {"ok": "green", "warning": "yellow", "failure": "red"}


@with_server
def doctor(
    server: Server,
    model: Annotated[str | None, typer.Argument(help="A model to try on this machine.", show_default=False)] = None,
    as_json: AsJson = False,
) -> None:
    """Check the model, memory, kernels, RDMA and links: on this machine, or with --address on a running cluster.

    The exit status is 1 if a check fails.
    """
    if model:
        server = server.from_command_line()
    if server.address and model:
        raise invalid("MODEL", "is for a check of this machine, and cannot go with --address")
    if server.address:
        with server.client() as client:
            checks = list(client.diagnose())
    else:
        say(f"Starting two workers on this machine, with {model or 'a tiny random model'}")
        import asyncio

        from kvrelay.bench.doctor import diagnose_this_machine

        checks = asyncio.run(diagnose_this_machine(model))
    print_json({"checks": checks}) if as_json else _print(checks)
    raise typer.Exit(1 if any(check.level == "failure" for check in checks) else 0)


def _print(checks: Sequence[Check]) -> None:
    subject = None
    for check in checks:
        if check.subject != subject:
            subject = check.subject
            show(subject, bold=True)
        finding = escape_controls(f"{check.topic}: {check.finding}", sys.stdout)
        typer.echo(f"  {typer.style(check.level.ljust(8), fg=COLOURS[check.level])}{finding}")
        if check.advice:
            show(f"          {check.advice}", dim=True)
