import time
from typing import TYPE_CHECKING, Annotated

import typer

from kvrelay.cli.flags import AsJson, Server, print_json, with_server
from kvrelay.cli.lora import print_adapters
from kvrelay.errors import DeadlineExceededError, UnavailableError
from kvrelay.progress import say
from kvrelay.results import ClusterStatus, LinkStatus, TierStatus, WorkerStatus
from kvrelay.tables import print_table
from kvrelay.terminal import show
from kvrelay.units import format_rate, format_size

if TYPE_CHECKING:
    from kvrelay.client import Client

TIMEOUT_S = 10.0


@with_server
def status(
    server: Server,
    wait: Annotated[bool, typer.Option("--wait", help="Wait until every worker, link and gateway is there.")] = False,
    timeout: Annotated[float, typer.Option(min=0, help="Seconds until --wait fails and names what is missing.")] = 900,
    as_json: AsJson = False,
) -> None:
    """Show a running cluster's workers and links."""
    with server.client() as client:
        cluster = _wait_until_ready(client, timeout) if wait else client.status(timeout=TIMEOUT_S)
    if as_json:
        print_json(cluster)
        return
    model = f"{cluster.model}, weights {cluster.weights_version}"
    show(f"{model}: up to {cluster.max_model_len} tokens, {cluster.requests_in_flight} requests in flight")
    for precision in dict.fromkeys(worker.precision for worker in cluster.workers if worker.precision != worker.dtype):
        show(f"It runs in {precision}.")
    print()
    heading = ("worker", "role", "state", "node", "pid", "device", "back end", "kernels", "cores", "requests")
    if cluster.workers:
        print_table((*heading, "blocks held/cached/all"), map(_worker_row, cluster.workers))
    elif cluster.ready:
        show("Workers and links are shown to an operator's key or a metrics key.")
    if cluster.links:
        print()
        print_table(("link", "transport", "measured", "bytes"), map(_link_row, cluster.links))
    if cluster.adapters:
        print()
        print_adapters(cluster.adapters)
    tiers = [(worker.id, tier) for worker in cluster.workers for tier in worker.tiers]
    if tiers:
        print()
        print_table(("cache", "tokens", "used", "of", "measured"), (_tier_row(*pair) for pair in tiers))
    notes = [f"{worker}'s {tier.name} cache: {tier.problem}" for worker, tier in tiers if tier.problem]
    notes += [f"{link.source} to {link.target}: {link.fallback}" for link in cluster.links if link.fallback]
    for note in [*notes, *(f"Missing: {problem}" for problem in cluster.missing)]:
        show(note)


def _wait_until_ready(client: "Client", timeout_s: float) -> ClusterStatus:
    deadline = time.monotonic() + timeout_s
    reported = set()
    while True:
        try:
            if (cluster := client.status(timeout=TIMEOUT_S)).ready:
                return cluster
            missing = cluster.missing
        except (UnavailableError, DeadlineExceededError) as error:
            missing = (str(error),)
        if time.monotonic() >= deadline:
            raise UnavailableError(f"not ready after {timeout_s:g} s: {'; '.join(missing)}")
        for problem in missing:
            if problem not in reported:
                reported.add(problem)
                say(f"Waiting: {problem}")
        time.sleep(0.5)


def _worker_row(worker: WorkerStatus) -> tuple[str, ...]:
    nodes = ",".join(dict.fromkeys(rank.node for rank in worker.ranks))
    pids = ",".join(str(rank.pid) for rank in worker.ranks)
    compute = (f"{worker.device} {worker.dtype}", worker.backend, worker.kernels, str(len(worker.cores) or "shared"))
    blocks = f"{worker.blocks_held}/{worker.blocks_cached}/{worker.blocks_total}"
    return (worker.id, worker.role, worker.state, nodes, pids, *compute, str(worker.requests), blocks)


def _tier_row(worker: str, tier: TierStatus) -> tuple[str, ...]:
    sizes = map(format_size, (tier.bytes, tier.capacity_bytes))
    return (f"{worker} {tier.name}", f"{tier.tokens:,}", *sizes, format_rate(tier.bytes_per_s))


def _link_row(link: LinkStatus) -> tuple[str, ...]:
    return (f"{link.source} to {link.target}", link.transport, format_rate(link.bytes_per_s), f"{link.wire_bytes:,}")
