"""Offers that a rank serves without a scheduler: a follower's copies of the leader's, and those between replicas."""

import asyncio
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from kvrelay.cache.keys import BLOCK_TOKENS, Form
from kvrelay.cache.pages import PageStore
from kvrelay.distributed.messages import AddOffer
from kvrelay.kernels.batch import Span
from kvrelay.transport.outbound import OfferedBlocks

EARLY_FETCH_WAIT_S = 1.0
"""A peer's fetch may arrive before the leader's message about the offer does. The fetch waits this long for it."""


class OfferedForm(NamedTuple):
    """An offer's blocks in one pool. The first `ready` of its `tokens` are already written."""

    blocks: Sequence[int]
    ready: int
    tokens: int


class RankOffer:
    """One offer's blocks on this rank, as a source that the transport can send from."""

    def __init__(self, stores: Mapping[Form, PageStore]) -> None:
        self.watchers: set[Callable[[], None]] = set()
        self.forms: Mapping[Form, OfferedForm] | None = None
        """This is None until the offer is announced."""
        self._stores = stores
        self._written = {form: [0] * len(store.layers) for form, store in stores.items()}
        self._removed = False

    def offered_blocks(self, form: Form) -> OfferedBlocks | None:
        if self._removed or form not in self._stores:
            return None
        offered = OfferedForm([], 0, sys.maxsize) if self.forms is None else self.forms.get(form, OfferedForm([], 0, 0))
        return OfferedBlocks(self._stores[form], offered.blocks, self._written[form], offered.tokens)

    def announce(self, forms: Mapping[Form, OfferedForm]) -> None:
        self.forms = forms
        for form, offered in forms.items():
            self._written[form] = [max(tokens, offered.ready) for tokens in self._written[form]]
        self._notify()

    def note_written(self, form: Form, layer: int, tokens: int) -> None:
        self._written[form][layer] = tokens
        self._notify()

    def remove(self) -> None:
        self._removed = True
        self._notify()

    def _notify(self) -> None:
        for watcher in self.watchers:
            watcher()


class RankOffers:
    def __init__(self, stores: Mapping[Form, PageStore]) -> None:
        self._stores = stores
        self._offers: dict[str, RankOffer] = {}

    def find(self, name: str) -> RankOffer:
        if name not in self._offers:
            self._offers[name] = offer = RankOffer(self._stores)
            asyncio.get_running_loop().call_later(EARLY_FETCH_WAIT_S, self._remove_unless_announced, name, offer)
        return self._offers[name]

    def add(self, message: AddOffer) -> None:
        snapshot_tokens = BLOCK_TOKENS * len(message.snapshot)
        forms: dict[Form, OfferedForm] = {
            "kv": OfferedForm(message.blocks, message.ready, message.tokens),
            "window": OfferedForm(message.window_blocks, message.ready, message.tokens),
            "snapshot": OfferedForm(message.snapshot, snapshot_tokens if message.has_snapshot else 0, snapshot_tokens),
        }
        self.find(message.offer).announce(forms)

    def remove(self, name: str) -> None:
        if offer := self._offers.pop(name, None):
            offer.remove()

    def written_by(self, spans: Sequence[Span]) -> list[tuple[RankOffer, int]]:
        """Return each offer that a step extends, with its new length. A writable block belongs to only one sequence."""
        offers = self._offers.values()
        by_last_block = {o.forms["kv"].blocks[-1]: o for o in offers if o.forms and o.forms["kv"].blocks}
        return [(by_last_block[span.blocks[-1]], span.end) for span in spans if span.blocks[-1] in by_last_block]

    def _remove_unless_announced(self, name: str, offer: RankOffer) -> None:
        if offer.forms is None and self._offers.get(name) is offer:
            self.remove(name)
