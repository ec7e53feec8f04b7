"""A follower's copies of the leader's offers, from which it serves its own heads."""

import asyncio
import sys
from collections.abc import Callable, Sequence

from kvrelay.cache.keys import Form
from kvrelay.cache.pages import PageStore
from kvrelay.distributed.messages import AddOffer
from kvrelay.kernels.batch import Span
from kvrelay.transport.outbound import OfferedBlocks

OVERTAKEN_S = 1.0
"""A peer's fetch may arrive before the leader's word of the offer, and waits this long for it."""


class MirroredOffer:
    """A transport Source."""

    def __init__(self, store: PageStore) -> None:
        self.watchers: set[Callable[[], None]] = set()
        self.hold: AddOffer | None = None
        self.dropped = False
        self._store = store
        self._written = [0] * len(store.layers)

    def offered_blocks(self, form: Form) -> OfferedBlocks | None:
        if self.dropped or form != "kv":
            return None
        blocks, tokens = (self.hold.blocks, self.hold.tokens) if self.hold else ([], sys.maxsize)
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
            asyncio.get_running_loop().call_later(OVERTAKEN_S, self._drop_unless_held, name, offer)
        return self._offers[name]

    def hold(self, hold: AddOffer) -> None:
        offer = self.find(hold.offer)
        offer.hold = hold
        offer.note_written(range(len(self._store.layers)), hold.ready)

    def drop(self, name: str) -> None:
        if offer := self._offers.pop(name, None):
            offer.dropped = True
            offer.note_written((), 0)

    def written_by(self, spans: Sequence[Span]) -> list[tuple[MirroredOffer, int]]:
        """The offers that a step adds to, and how far. A block that can be written is only one sequence's."""
        held = {offer.hold.blocks[-1]: offer for offer in self._offers.values() if offer.hold and offer.hold.blocks}
        return [(held[span.blocks[-1]], span.end) for span in spans if span.blocks[-1] in held]

    def _drop_unless_held(self, name: str, offer: MirroredOffer) -> None:
        if offer.hold is None and self._offers.get(name) is offer:
            self.drop(name)
