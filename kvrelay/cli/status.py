"""`kvrelay status`."""

import msgspec
from rich.console import Console
from rich.table import Table

from kvrelay.cli.flags import Address, AsJson
from kvrelay.client import Client
from kvrelay.settings import DEFAULT_ADDRESS

TIMEOUT_S = 10.0


def status(address: Address = DEFAULT_ADDRESS, as_json: AsJson = False) -> None:
    """Show a running cluster's workers and links."""
    with Client(address) as client:
        cluster = client.status(timeout=TIMEOUT_S)
    if as_json:
        print(msgspec.json.format(msgspec.json.encode(cluster)).decode())
        return
    workers = Table(
        "worker", "state", "node", "pid", "device", "kernels", "cores", "requests", "blocks held/cached/all", box=None
    )
    for worker in cluster.workers:
        workers.add_row(
            worker.id,
            worker.state,
            worker.node,
            str(worker.pid),
            f"{worker.device} {worker.dtype}",
            worker.kernels,
            str(len(worker.cores) or "shared"),
            str(worker.requests),
            f"{worker.blocks_held}/{worker.blocks_cached}/{worker.blocks_total}",
        )
    links = Table("link", "transport", "bytes", box=None)
    for link in cluster.links:
        links.add_row(f"{link.source} to {link.target}", link.transport, f"{link.wire_bytes:,}")

    # Wide enough that no cell is cut short; a narrow terminal wraps the lines instead.
    console = Console(markup=False, highlight=False, width=200)
    console.print(
        f"{cluster.model}: up to {cluster.max_model_len} tokens, {cluster.requests_in_flight} requests in flight\n"
    )
    console.print(workers)
    if cluster.links:
        console.print("", links)
