"""`kvrelay bench transfer` without a cluster: a speed test between two child processes."""

from collections.abc import Iterator, Sequence
from importlib.util import find_spec

from kvrelay.bench.hosts import Host, child
from kvrelay.errors import SetupError
from kvrelay.results import Requirement, TransferResult
from kvrelay.transport.handshake import new_secret
from kvrelay.transport.rdma import unmet_requirement
from kvrelay.transport.wire import Peer


def measure_transfers(
    source: Host, receiver: Host, sizes: Sequence[int], required: Requirement | None = None
) -> Iterator[TransferResult]:
    secret = new_secret()
    for index, use_ucx in enumerate((True, False) if required or find_spec("ucxx") else (False,)):
        options = {"sizes": sizes, "use_ucx": use_ucx, "shares_pool": index == 0 and not required, "required": required}
        with child(source, secret, "link_end", source=None, **options) as sending:
            peer = sending.read(Peer)
            with child(receiver, secret, "link_end", source=peer, **options) as receiving:
                for _ in sizes:
                    yield from receiving.read(dict[str, list[TransferResult]])["results"]


def check_requirement(results: Sequence[TransferResult], required: Requirement | None) -> None:
    """Check each pair's first result, which is over its best transport. Later ones include TCP for comparison."""
    for result in {(result.source, result.target): result for result in reversed(results)}.values():
        if problem := unmet_requirement(result.transport, required):
            raise SetupError(f"from {result.source} to {result.target}, {problem}")
