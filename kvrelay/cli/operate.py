"""`kvrelay drain`, `role`, `update-weights` and `stop`."""

from pathlib import Path
from typing import Annotated

import typer

from kvrelay import terminal
from kvrelay.cli.flags import AsJson, Server, print_json, with_server
from kvrelay.errors import SetupError
from kvrelay.progress import showing_progress
from kvrelay.results import Role
from kvrelay.units import format_rate, format_size

WorkerName = Annotated[str, typer.Argument(help="The worker's name in `kvrelay status`, such as decode-0.")]


@with_server
def drain(
    server: Server,
    worker: WorkerName,
    undo: Annotated[bool, typer.Option("--undo", help="Put the worker back in service.")] = False,
) -> None:
    """Move WORKER's running requests to other workers, and route no more to it."""
    with server.client() as client:
        terminal.show(f"{worker} is {client.drain(worker, undo=undo).state}")


@with_server
def role(server: Server, worker: WorkerName, role: Annotated[Role, typer.Argument()]) -> None:
    """Change WORKER's role. It keeps its model, its KV cache and its running requests."""
    with server.client() as client:
        terminal.show(f"{worker} is now a {client.set_role(worker, role).role} worker")


@with_server
def update_weights(
    server: Server,
    folder: Annotated[Path, typer.Argument(help="A checkpoint on this machine, of the running model's shape.")],
    as_json: AsJson = False,
) -> None:
    """Serve FOLDER's weights from now on. Running requests finish on the old ones."""
    with server.client() as client, showing_progress("MiB sent") as show:
        update = client.update_weights(folder, on_progress=lambda sent, size: show(sent >> 20, size >> 20))
    if as_json:
        print_json(update)
        return
    terminal.show(
        f"Serving weights {update.weights_version} on {', '.join(update.workers)}, after {update.seconds:.1f} s"
    )
    if update.bytes_per_s:
        rate = format_rate(update.bytes_per_s)
        terminal.show(f"{format_size(update.size_bytes)} went between workers over {update.transport}, at {rate}")


@with_server
def stop(
    server: Server,
    ray_address: Annotated[
        str | None, typer.Option(help="Stop a detached service through Ray at this address, such as `auto`.")
    ] = None,
) -> None:
    """Stop every worker and gateway."""
    if ray_address:
        from kvrelay.cluster.runtime import ray_runtime

        with ray_runtime(ray_address, detached=True):
            from kvrelay.cluster.controller import stop_detached

            if not stop_detached():
                raise SetupError(f"no detached service is running on the Ray cluster at {ray_address}")
    else:
        with server.client() as client:
            client.stop()
    terminal.show("Stopped")
