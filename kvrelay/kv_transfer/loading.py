"""Restores what a worker's own lower tiers hold of a sequence, as soon as it has blocks and while it waits its turn."""

import time
from collections.abc import Callable

from kvrelay.cache.files import BlockBytes, BlockLabel
from kvrelay.cache.keys import BLOCK_TOKENS
from kvrelay.cache.tiers import Tier
from kvrelay.engine.engine import Engine
from kvrelay.engine.sequence import Purpose, Sequence
from kvrelay.kv_transfer.restoration import Restoration
from kvrelay.kv_transfer.tier_feed import TierFeed
from kvrelay.protocol.job import Offered
from kvrelay.results import TierName
from kvrelay.routing.costs import LinkCosts, StateSizes
from kvrelay.transport.meter import LinkMeter

FIRST_GUESS = LinkCosts(message_s=1e-4, byte_s=1e-9)
STALE_S = 60.0
"""A tier that is avoided for being slow gets no reads to show that it has recovered, so it is forgiven after this."""


class TierLoader:
    def __init__(self, engine: Engine, sizes: StateSizes) -> None:
        self._engine = engine
        self._sizes = sizes
        self._tiers = engine.offloader.tiers
        self._meters = {tier.name: LinkMeter() for tier in self._tiers}
        for meter in self._meters.values():
            meter.costs = FIRST_GUESS

    def costs(self) -> dict[TierName, LinkCosts]:
        for meter in self._meters.values():
            if time.monotonic() - meter.last_arrival_at > STALE_S and meter.costs.byte_s > 100 * FIRST_GUESS.byte_s:
                meter.costs = FIRST_GUESS
        return {name: meter.costs for name, meter in self._meters.items()}

    def blocks(self, sequence: Sequence) -> int:
        restore_method, purpose = sequence.job.restore_method, sequence.purpose
        # A reservation has a source already, and an offer of hidden states must compute them.
        if (
            purpose is Purpose.RECEIVE
            or restore_method == "recompute"
            or (restore_method, purpose) == ("hidden", Purpose.OFFER)
        ):
            return 0
        return max((tier.tree.matched_blocks(sequence.reusable_keys()) for tier in self._tiers), default=0)

    def load(self, sequence: Sequence, on_loaded: Callable[[], None]) -> None:
        """From the fastest tier that has the next block, for as far as it goes, and then from the next."""
        keys, have = sequence.reusable_keys()[: len(sequence.lease.blocks)], sequence.computed // BLOCK_TOKENS
        tier = next((tier for tier in self._tiers if tier.tree.matched_blocks(keys) > have), None)
        if tier is None:
            on_loaded()
            self._engine.wake()
            return
        labels = [label for key in keys if (label := tier.label(key))]
        tokens, read = len(labels) * BLOCK_TOKENS, dict[BlockLabel, BlockBytes]()

        def go_on() -> None:
            self._promote([(label, read[label]) for label in labels if label in read], tier, tokens)
            self._engine.batcher.settle(sequence, tokens)
            self.load(sequence, on_loaded)

        offer = Offered(sequence.job.id, tokens, ready=tokens, hidden=0, ready_in_s=0.0)
        forms = {block: label.form for block, label in enumerate(labels)}
        restoration = Restoration(self._engine, sequence, offer, self._sizes, sequence.loads.append, go_on, forms)
        on_read = (lambda *_: None) if tier is self._tiers[0] else read.__setitem__
        restoration.use(TierFeed(tier, self._meters[tier.name], labels, on_read))

    def _promote(self, blocks: list[tuple[BlockLabel, BlockBytes]], source: Tier, tokens: int) -> None:
        for tier in self._tiers[: self._tiers.index(source)]:
            for label, content in blocks:
                tier.put(label, content, self._engine.costs.relative_cost(tokens))
