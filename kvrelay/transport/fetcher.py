"""The interface through which a restore fetches KV cache, from a link or from a host or disk tier."""

import asyncio
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from kvrelay.cache.keys import BLOCK_TOKENS, PAGED_FORMS, Encoding, Form
from kvrelay.cache.pages import PageStore
from kvrelay.routing.costs import CHUNK_TOKENS, PIECE_S, LinkCosts
from kvrelay.transport.meter import LinkMeter
from kvrelay.transport.wire import ALL_HEADS, MAX_PIECE_BYTES, HeadSlice

SMALLEST_PIECE_BYTES = 16 << 10


@dataclass(eq=False)
class Transfer:
    """One fetch: tokens `start` to `end - 1` of an offer, to be written into `blocks` of `store`."""

    offer: str
    form: Form
    start: int
    end: int
    store: PageStore
    blocks: Sequence[int]
    on_end: Callable[["Transfer", str | None], None]
    """The fetcher calls this with the error, or with None once every layer is written, but not after a withdrawal."""
    encoding: Encoding = "plain"
    wire_ratio: float = 1.0
    """The expected ratio of encoded size to plain size."""
    heads: HeadSlice = ALL_HEADS
    """The slice of the source rank's KV heads to fetch."""
    parent: "Transfer | None" = None
    """Under tensor parallelism, the transfer of all heads that this one is a slice of."""
    link_share: float = 1.0
    """The fraction of the transfer's bytes that the busiest rank moves."""
    contention: float = 1.0
    """The bytes through the link's busier end for each byte of this transfer, counting other ranks' slices."""
    on_write: Callable[[asyncio.Future[Any]], None] | None = None
    """With this, a fetcher may write the blocks in a way that a withdrawal cannot stop.

    It then passes a future that ends with the write, and the blocks must have no other use until then.
    """
    number: int = 0
    layers_written: int = 0
    wire_bytes: int = 0

    @property
    def plain_bytes(self) -> int:
        return self.store.bytes_per_token * (self.end - self.start)

    @property
    def pending_bytes(self) -> float:
        """Return the bytes still to come, and at least one layer's, so that a restore can take a stalled transfer over.

        A transfer that has every layer may still wait for another rank's slice, or for the source's `Intact`.
        """
        layers = len(self.store.layers)
        share = max(1, layers - self.layers_written) / layers
        return share * (self.end - self.start) * self.store.whole_bytes_per_token * self.wire_ratio * self.link_share

    def record_arrival(self, layers_written: int, wire_bytes: int) -> None:
        self.layers_written = layers_written
        self.wire_bytes += wire_bytes
        if self.parent:
            self.parent.record_arrival(layers_written, wire_bytes)


class KVFetcher(ABC):
    """Runs transfers from one source, and measures their rate. It is alive until `problem` is set."""

    def __init__(self, transport: str, meter: LinkMeter) -> None:
        self.transport = transport
        self.meter = meter
        self.problem: str | None = None
        self._numbers = itertools.count(1)
        self._transfers: dict[int, Transfer] = {}
        self._worked_s = 0.0

    @property
    def alive(self) -> bool:
        return self.problem is None

    @property
    def costs(self) -> LinkCosts:
        return self.meter.costs

    @property
    def last_arrival_at(self) -> float:
        return self.meter.last_arrival_at

    @property
    def piece_bytes(self) -> int:
        return max(SMALLEST_PIECE_BYTES, min(int(PIECE_S / self.meter.costs.byte_s), MAX_PIECE_BYTES))

    @property
    def pending_bytes(self) -> float:
        return sum(transfer.pending_bytes for transfer in self._transfers.values())

    def processor_s(self) -> float:
        """Return the CPU time that receiving has taken from computing so far."""
        return self._worked_s

    def blocks_per_fetch(self, store: PageStore, form: Form) -> int:
        """Return how many blocks to ask for at once: about as many as the link carries in PIECE_S."""
        token_bytes = max(store.bytes_per_token, 1)
        link_tokens = int(PIECE_S / self.meter.costs.byte_s / token_bytes)
        fetch_bytes = self._kv_fetch_bytes(store) if form in PAGED_FORMS else MAX_PIECE_BYTES
        wanted_tokens = max(CHUNK_TOKENS, fetch_bytes // token_bytes)
        layer_tokens = MAX_PIECE_BYTES // max([*store.layer_bytes, 1])  # Each layer must fit in one piece.
        return max(1, min(link_tokens, wanted_tokens, layer_tokens) // BLOCK_TOKENS)

    @abstractmethod
    def fetch(self, transfer: Transfer) -> None:
        """Start a transfer, whose blocks may be written until it ends or is withdrawn. The fetcher must be alive."""

    @abstractmethod
    def withdraw(self, transfer: Transfer) -> None: ...

    @abstractmethod
    def close(self, reason: str) -> None: ...

    def _kv_fetch_bytes(self, store: PageStore) -> int:
        """Return the size past which a larger fetch of KV cache gains nothing."""
        return MAX_PIECE_BYTES

    def _end(self, number: int, problem: str | None) -> None:
        if transfer := self._transfers.pop(number, None):
            transfer.on_end(transfer, problem)
