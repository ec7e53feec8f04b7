"""`kvrelay bench transfer` without a cluster."""

from collections.abc import Iterator, Sequence
from importlib.util import find_spec

from kvrelay.bench.hosts import Host, child
from kvrelay.results import TransferResult
from kvrelay.transport.wire import Peer

LAYOUTS = 2


def between(source: Host, receiver: Host, sizes: Sequence[int]) -> Iterator[TransferResult]:
    for use_ucx in (True, False) if find_spec("ucxx") else (False,):
        with child(source, "link_end", sizes=sizes, use_ucx=use_ucx, source=None) as sending:
            peer = sending.read(Peer)
            with child(receiver, "link_end", sizes=sizes, use_ucx=use_ucx, source=peer) as receiving:
                for _ in range(LAYOUTS * len(sizes)):
                    yield receiving.read(TransferResult)
