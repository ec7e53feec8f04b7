"""`kvrelay lora load`, `unload` and `list`."""

from collections.abc import Sequence
from typing import Annotated

import typer

from kvrelay.cli.flags import AsJson, Server, print_json, with_server
from kvrelay.progress import showing_progress
from kvrelay.results import LoraAdapter
from kvrelay.tables import print_table
from kvrelay.terminal import show
from kvrelay.units import format_size

app = typer.Typer(no_args_is_help=True, help="Load, unload and list LoRA adapters.")

Name = Annotated[str, typer.Argument(help="The adapter's name, which requests give as their model.")]


@app.command()
@with_server
def load(
    server: Server,
    name: Name,
    path: Annotated[str, typer.Argument(help="A folder on this machine that peft saved, or a name on the hub.")],
    as_json: AsJson = False,
) -> None:
    """Serve the adapter at PATH as NAME, on every worker. It replaces any adapter of that name."""
    with server.client() as client, showing_progress("MiB sent") as show_sent:
        adapter = client.load_lora(name, path, on_progress=lambda sent, size: show_sent(sent >> 20, size >> 20))
    if as_json:
        print_json(adapter)
    else:
        show(f"Serving {adapter.name}, version {adapter.version}")


@app.command()
@with_server
def unload(server: Server, name: Name) -> None:
    """Stop serving NAME. Running requests finish on it."""
    with server.client() as client:
        client.unload_lora(name)
    show(f"Unloaded {name}")


@app.command("list")
@with_server
def list_adapters(server: Server, as_json: AsJson = False) -> None:
    """Show the adapters that requests can name."""
    with server.client() as client:
        adapters = client.list_loras()
    if as_json:
        print_json(adapters)
    elif adapters:
        print_adapters(adapters)
    else:
        show("No adapter is loaded")


def print_adapters(adapters: Sequence[LoraAdapter]) -> None:
    rows = ((one.name, one.version, str(one.rank), format_size(one.size_bytes)) for one in adapters)
    print_table(("adapter", "version", "rank", "size"), rows)
