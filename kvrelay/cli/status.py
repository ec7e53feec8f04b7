"""`kvrelay status`."""

from kvrelay.cli.flags import Address, AsJson, print_json
from kvrelay.client import Client
from kvrelay.results import LinkStatus, WorkerStatus
from kvrelay.settings import DEFAULT_ADDRESS
from kvrelay.tables import print_table
from kvrelay.units import format_rate

TIMEOUT_S = 10.0


def status(address: Address = DEFAULT_ADDRESS, as_json: AsJson = False) -> None:
    """Show a running cluster's workers and links."""
    with Client(address) as client:
        cluster = client.status(timeout=TIMEOUT_S)
    if as_json:
        print_json(cluster)
        return
    print(f"{cluster.model}: up to {cluster.max_model_len} tokens, {cluster.requests_in_flight} requests in flight\n")
    heading = ("worker", "state", "node", "pid", "device", "kernels", "cores", "requests", "blocks held/cached/all")
    print_table(heading, map(_worker_row, cluster.workers))
    if cluster.links:
        print()
        print_table(("link", "transport", "measured", "bytes"), map(_link_row, cluster.links))


def _worker_row(worker: WorkerStatus) -> tuple[str, ...]:
    place = (worker.node, str(worker.pid), f"{worker.device} {worker.dtype}", worker.kernels)
    blocks = f"{worker.blocks_held}/{worker.blocks_cached}/{worker.blocks_total}"
    return (worker.id, worker.state, *place, str(len(worker.cores) or "shared"), str(worker.requests), blocks)


def _link_row(link: LinkStatus) -> tuple[str, ...]:
    return (f"{link.source} to {link.target}", link.transport, format_rate(link.bytes_per_s), f"{link.wire_bytes:,}")
