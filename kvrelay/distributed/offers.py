"""A follower's copies of the leader's offers, from which it serves its own KV heads to other workers."""

import asyncio
import sys
from collections.abc import Callable, Sequence

from kvrelay.cache.keys import Form
from kvrelay.cache.pages import PageStore
from kvrelay.distributed.messages import AddOffer
from kvrelay.kernels.batch import Span
from kvrelay.transport.outbound import OfferedBlocks

EARLY_FETCH_WAIT_S = 1.0
"""A peer's fetch may arrive before the leader's AddOffer does. The fetch waits this long for it."""


class MirroredOffer:
    """One offer's KV cache on this rank, as a source that the transport can send from."""

    def __init__(self, store: PageStore) -> None:
        self.watchers: set[Callable[[], None]] = set()
        self.announced: AddOffer | None = None
        self.removed = False
        self._store = store
        self._written = [0] * len(store.layers)

    def offered_blocks(self, form: Form) -> OfferedBlocks | None:
        if self.removed or form != "kv":
            return None
        blocks, tokens = (self.announced.blocks, self.announced.tokens) if self.announced else ([], sys.maxsize)
        return OfferedBlocks(self._store, blocks, self._written, tokens)

    def note_written(self, layers: Sequence[int], tokens: int) -> None:
        for layer in layers:
            self._written[layer] = tokens
        for watcher in self.watchers:
            watcher()


class MirroredOffers:
    def __init__(self, store: PageStore) -> None:
        self._store = store
        self._offers: dict[str, MirroredOffer] = {}

    def find(self, name: str) -> MirroredOffer:
        if name not in self._offers:
            self._offers[name] = offer = MirroredOffer(self._store)
            asyncio.get_running_loop().call_later(EARLY_FETCH_WAIT_S, self._remove_unless_announced, name, offer)
        return self._offers[name]

    def add(self, message: AddOffer) -> None:
        offer = self.find(message.offer)
        offer.announced = message
        offer.note_written(range(len(self._store.layers)), message.ready)

    def remove(self, name: str) -> None:
        if offer := self._offers.pop(name, None):
            offer.removed = True
            offer.note_written((), 0)

    def written_by(self, spans: Sequence[Span]) -> list[tuple[MirroredOffer, int]]:
        """Return each offer that a step extends, with its new length. A writable block belongs to only one sequence."""
        offers = self._offers.values()
        by_last_block = {o.announced.blocks[-1]: o for o in offers if o.announced and o.announced.blocks}
        return [(by_last_block[span.blocks[-1]], span.end) for span in spans if span.blocks[-1] in by_last_block]

    def _remove_unless_announced(self, name: str, offer: MirroredOffer) -> None:
        if offer.announced is None and self._offers.get(name) is offer:
            self.remove(name)
