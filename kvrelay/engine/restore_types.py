"""What every kind of restore is told of its source and of its worker's load, and what it asks of a step."""

from itertools import groupby
from typing import NamedTuple

from kvrelay.cache.keys import StoredForm, blocks_for
from kvrelay.cache.ranges import BlockRanges
from kvrelay.protocol.job import Offered
from kvrelay.routing.costs import ComputeCosts


class RestoreSource(NamedTuple):
    tokens: int
    ready: int
    """The source has this many tokens now, and is computing the rest."""
    ready_at: float
    hidden: BlockRanges
    """These blocks may be fetched as hidden states."""
    is_tier: bool = False
    """A tier has each block in one form only, and is read with no encoding."""
    window_start: int = 0
    """The source has the windowed layers from this token on."""

    @classmethod
    def from_offer(cls, offer: Offered, wants_hidden: bool, now: float) -> "RestoreSource":
        hidden = BlockRanges(range(blocks_for(offer.hidden) if wants_hidden else 0))
        return cls(offer.tokens, offer.ready, now + offer.ready_in_s, hidden)

    @classmethod
    def from_tier(cls, forms: list[StoredForm], block_tokens: int) -> "RestoreSource":
        hidden, end = BlockRanges(), 0
        for form, run in groupby(forms):
            start, end = end, end + block_tokens * len(list(run))
            if form == "hidden":
                hidden.add(range(blocks_for(start), blocks_for(end)))
        return cls(end, end, 0.0, hidden, is_tier=True)


class ReceiverLoad(NamedTuple):
    """What recomputing or projecting would cost the worker now."""

    costs: ComputeCosts
    wait_s: float
    streams: int
    delayed: int
    """This many streams and prompts would wait for whatever the restore computes."""


class RestoreWork(NamedTuple):
    """A restore's part of a step, as token positions."""

    recompute: range
    projections: list[range]
    layers: range | None = None
    """A stage of a pipelined prefill computes only these layers, which are `share` of the model's."""
    share: float = 1.0
