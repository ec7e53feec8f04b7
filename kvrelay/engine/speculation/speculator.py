"""The scheduler's part of speculation: it collects the drafters' proposals, and prices them."""

from collections.abc import Callable
from math import inf

from kvrelay.cache.keys import BLOCK_TOKENS
from kvrelay.engine.sequence import Sequence
from kvrelay.engine.speculation.drafter import Drafter, DraftLimits, Proposal
from kvrelay.engine.speculation.pricing import DraftOption, StepPrice, choose_lengths
from kvrelay.engine.step import Draft, ScheduledSequence
from kvrelay.routing.chunks import MAX_ADMITTED, tenant_allowance_s
from kvrelay.routing.costs import ComputeCosts

MAX_DRAFT_TOKENS = BLOCK_TOKENS - 1
PROPOSING_SHARE = 0.02
"""Proposing ends after this share of the step's time. The streams that it did not reach go first in the next step."""
LEAST_GAIN = 0.02
LEAST_GAIN_WITH_OVERLAP = 0.1
"""A step with drafts overlaps neither the step before it nor the one after, so the device waits for the host."""


class Speculator:
    """A speculator with no drafters does nothing. The `Drafter` protocol explains the calls that it passes on."""

    def __init__(self, clock: Callable[[], float], tpot_s: float | None, overlap: bool) -> None:
        self.drafters: list[Drafter] = []
        self._clock = clock
        self._tpot_s = tpot_s
        self._least_gain = LEAST_GAIN_WITH_OVERLAP if overlap else LEAST_GAIN
        self._streams_asked = 0

    def plan(
        self, batch: list[tuple[Sequence, ScheduledSequence]], costs: ComputeCosts, can_grow: bool
    ) -> dict[Sequence, Draft]:
        """Return the drafts that would pay in this batch. Unless `can_grow`, no draft needs a new block.

        A batch with anything but streams gets none. Its step is compute-bound, and a prompt is waiting for it.
        """
        if not (self.drafters and batch and all(sequence.has_sampler for sequence, _ in batch)):
            return {}
        streams = [sequence for sequence, _ in batch]
        step = self._price(streams, costs)
        if not step.could_pay(costs.stream_s):
            return {}
        deadline = self._clock() + PROPOSING_SHARE * step.seconds
        offers: dict[Sequence, tuple[DraftOption, Proposal]] = {}
        for _ in streams:
            stream = streams[self._streams_asked % len(streams)]
            self._streams_asked += 1
            end = stream.max_length if can_grow else min(stream.max_length, stream.capacity)
            if offer := self._best_offer(stream, end - stream.next_position - 1, step, costs):
                offers[stream] = offer
            if self._clock() > deadline:
                break
        lengths = choose_lengths([option for option, _ in offers.values()], step)
        chosen = zip(offers.items(), lengths, strict=True)
        return {stream: proposal.draft(length) for (stream, (_, proposal)), length in chosen if length}

    def record(self, stream: Sequence, draft: Draft, accepted: int) -> None:
        for drafter in self.drafters:
            drafter.record(stream, draft, accepted)

    def release(self, sequence: Sequence) -> None:
        for drafter in self.drafters:
            drafter.release(sequence)

    def purge(self) -> None:
        for drafter in self.drafters:
            drafter.purge()

    def _price(self, streams: list[Sequence], costs: ComputeCosts) -> StepPrice:
        seconds = costs.decode_s(len(streams), sum(stream.computed for stream in streams))
        spare_s = inf
        if self._tpot_s and len(streams) > 1:  # A stream that runs alone only gains from its own draft.
            spare_s = self._tpot_s - seconds
        if len({stream.job.tenant for stream in streams}) > 1:
            spare_s = min(spare_s, tenant_allowance_s(costs))
        return StepPrice(len(streams), seconds, spare_s, MAX_ADMITTED - len(streams), self._least_gain)

    def _best_offer(
        self, stream: Sequence, room: int, step: StepPrice, costs: ComputeCosts
    ) -> tuple[DraftOption, Proposal] | None:
        """A draft token is verified in a row of its own, so it has the price of one more such stream."""
        if room < 1:
            return None
        limits = DraftLimits(min(room, MAX_DRAFT_TOKENS), step.streams, step.spare_s)
        row_s = costs.stream_s + costs.context_s * stream.computed
        proposals = filter(None, (drafter.propose(stream, limits) for drafter in self.drafters))
        offers = [(DraftOption(proposal.chances, row_s + proposal.token_s), proposal) for proposal in proposals]
        if len(offers) < 2:
            return offers[0] if offers else None
        return max(offers, key=lambda offer: offer[0].best_speed(step.seconds / step.streams))
