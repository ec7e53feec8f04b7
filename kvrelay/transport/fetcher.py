"""Whatever a restore takes state from at a measured rate: a link, or a lower tier."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from kvrelay.cache.keys import BLOCK_TOKENS, Encoding, Form
from kvrelay.cache.pages import PageStore
from kvrelay.routing.costs import CHUNK_TOKENS, PIECE_S, LinkCosts
from kvrelay.transport.meter import LinkMeter
from kvrelay.transport.wire import ALL_HEADS, MAX_PIECE_BYTES, HeadSlice

SMALLEST_PIECE_BYTES = 16 << 10


@dataclass(eq=False)
class Transfer:
    """Tokens `start` to `end - 1` of an offer, on their way into `blocks` of `store`."""

    offer: str
    form: Form
    start: int
    end: int
    store: PageStore
    blocks: Sequence[int]
    on_end: Callable[["Transfer", str | None], None]
    """Told of the problem, or None once every layer is written. It is not told of a withdrawal."""
    encoding: Encoding = "plain"
    wire_ratio: float = 1.0
    """The size that the encoding is expected to leave."""
    heads: HeadSlice = ALL_HEADS
    """Which of the source's."""
    parent: "Transfer | None" = None
    """The transfer that this is a slice of."""
    link_share: float = 1.0
    """The part of its bytes that its busiest rank moves."""
    contention: float = 1.0
    """For each byte of it, so many pass through one of its link's ends, since other ranks' slices do too."""
    number: int = 0
    layers_written: int = 0
    wire_bytes: int = 0

    @property
    def pending_bytes(self) -> float:
        layers = len(self.store.layers)
        share = (layers - self.layers_written) / layers
        return share * (self.end - self.start) * self.store.whole_bytes_per_token * self.wire_ratio * self.link_share

    def record_arrival(self, layers_written: int, wire_bytes: int) -> None:
        self.layers_written = layers_written
        self.wire_bytes += wire_bytes
        if self.parent:  # which has something to come for as long as any of its slices does
            self.parent.record_arrival(min(layers_written, len(self.store.layers) - 1), wire_bytes)


class KVFetcher(ABC):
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
        """A clock of the time that receiving has taken from computing."""
        return self._worked_s

    def blocks_per_fetch(self, store: PageStore) -> int:
        """About a piece's time of the link, but no more than a source computes at once unless that is under a piece."""
        token_bytes = max(store.bytes_per_token, 1)
        one_layer = max(store.layer_bytes, default=1)
        most = min(max(CHUNK_TOKENS, MAX_PIECE_BYTES // token_bytes), MAX_PIECE_BYTES // one_layer)
        return max(1, min(int(PIECE_S / self.meter.costs.byte_s / token_bytes), most) // BLOCK_TOKENS)

    @abstractmethod
    def fetch(self, transfer: Transfer) -> None:
        """Its pages may be written until it ends or is withdrawn. The feed must be alive."""

    @abstractmethod
    def withdraw(self, transfer: Transfer) -> None: ...

    @abstractmethod
    def close(self, reason: str) -> None: ...

    def _end(self, number: int, problem: str | None) -> None:
        if transfer := self._transfers.pop(number, None):
            transfer.on_end(transfer, problem)
