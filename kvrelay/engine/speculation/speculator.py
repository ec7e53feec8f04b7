"""The scheduler's part of speculation: it collects the drafters' proposals, and prices them."""

from collections.abc import Callable
from math import inf
from typing import NamedTuple

from kvrelay.cache.keys import BLOCK_TOKENS
from kvrelay.engine.sequence import Sequence
from kvrelay.engine.speculation.drafter import Drafter, DraftLimits, Proposal
from kvrelay.engine.speculation.model_drafter import ModelDrafter
from kvrelay.engine.speculation.pricing import DraftOption, StepPrice, choose_lengths
from kvrelay.engine.step import Draft, ScheduledSequence, Step, StepResult, drafting_work
from kvrelay.routing.chunks import MAX_ADMITTED, tenant_allowance_s
from kvrelay.routing.costs import ComputeCosts

MAX_DRAFT_TOKENS = BLOCK_TOKENS - 1
CATCH_UP_STEPS = 2
"""A drafter that is catching up may add the time of this many steps to one."""
ROUND_MEMORY = 32
"""The price of a sampling round is a moving average over about this many steps."""


class _Margins(NamedTuple):
    searching_share: float
    """Searching ends after this share of the step's time. Streams that it did not reach go first in the next step."""
    least_gain: float


MARGINS = _Margins(searching_share=0.02, least_gain=0.02)
MARGINS_WITH_OVERLAP = _Margins(searching_share=0.1, least_gain=0.1)
"""The running step hides a search. A step with drafts overlaps no other, so the device then waits for the host."""


class _Offer(NamedTuple):
    option: DraftOption
    proposal: Proposal


class Speculator:
    """A speculator with no drafters does nothing. The `Drafter` protocol explains the calls that it passes on."""

    def __init__(self, clock: Callable[[], float], tpot_s: float | None, overlap: bool, takes_snapshots: bool) -> None:
        self.drafters: list[Drafter] = []
        self._clock = clock
        self._tpot_s = tpot_s
        self._overlap = overlap
        self._takes_snapshots = takes_snapshots
        self._margins = MARGINS_WITH_OVERLAP if overlap else MARGINS
        self._searches = 0
        self._round_s = 0.0
        """The sampler takes this long for each token that a step accepts in its longest draft."""

    @property
    def model_drafter(self) -> ModelDrafter:
        """The drafter that prices the draft model. It exists only after `Engine.add_draft_model`."""
        return next(drafter for drafter in self.drafters if isinstance(drafter, ModelDrafter))

    def plan(
        self, batch: list[tuple[Sequence, ScheduledSequence]], costs: ComputeCosts, can_grow: bool
    ) -> dict[Sequence, Draft]:
        """Return the drafts that would pay in this batch. Unless `can_grow`, no draft needs a new block.

        A batch with anything but streams gets none. Its step is compute-bound, and a prompt is waiting for it.
        """
        if not (self.drafters and batch and all(sequence.has_sampler for sequence, _ in batch)):
            return {}
        first = self._searches % len(batch)
        streams = [sequence for sequence, _ in batch[first:] + batch[:first]]
        step = self._price(streams, costs)
        if not step.could_pay(costs.stream_s):
            return {}
        began_at, may_search = self._clock(), True
        catch_up_s = min(step.spare_s, CATCH_UP_STEPS * step.seconds)
        offers: dict[Sequence, _Offer] = {}
        for stream in streams:
            end = stream.max_length if can_grow else min(stream.max_length, stream.capacity)
            room = min(end - stream.next_position - 1, MAX_DRAFT_TOKENS)
            if self._takes_snapshots:  # Recurrent state can be copied only where a step ends.
                room = min(room, -(stream.next_position + 1) % BLOCK_TOKENS)
            limits = DraftLimits(room, step.streams, catch_up_s, may_search)
            if room > 0 and (offer := self._best_offer(stream, limits, step, costs)):
                offers[stream] = offer
            if may_search:
                self._searches += 1
                may_search = self._clock() - began_at <= self._margins.searching_share * step.seconds
        if self._overlap:
            step = step._replace(fixed_s=self._clock() - began_at)
        lengths = choose_lengths([offer.option for offer in offers.values()], step) if offers else []
        chosen = zip(offers.items(), lengths, strict=True)
        return {stream: offer.proposal.draft(length) for (stream, offer), length in chosen if length}

    def correct_costs(self, step: Step, result: StepResult, core_factor: float, memory_s: float) -> None:
        """Correct the prices of the draft model and of a sampling round. One slow step has a bounded effect."""
        if result.drafting_s:
            work = drafting_work(step, self.model_drafter.costs.sparsity).on_cores(core_factor)
            self.model_drafter.correct_costs(work, result.drafting_s, memory_s)
        if (rounds := max(len(outcome.tokens) for outcome in result.sequences) - 1) > 0:
            took_s = min(result.verifying_s / rounds, 10 * self._round_s or inf)
            self._round_s += (took_s - self._round_s) / ROUND_MEMORY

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
        count = len(streams)
        seconds = costs.decode_s(count, sum(costs.sparsity.context(stream.computed) for stream in streams))
        spare_s = inf
        if self._tpot_s and len(streams) > 1:  # A stream that runs alone only gains from its own draft.
            spare_s = self._tpot_s - seconds
        if len({stream.job.tenant for stream in streams}) > 1:
            spare_s = min(spare_s, tenant_allowance_s(costs))

        def experts_s(rows: int) -> float:
            return costs.pass_s(count + rows) - costs.pass_s(count)

        return StepPrice(count, seconds, spare_s, MAX_ADMITTED - count, self._margins.least_gain, experts_s=experts_s)

    def _best_offer(self, stream: Sequence, limits: DraftLimits, step: StepPrice, costs: ComputeCosts) -> _Offer | None:
        """A draft token is verified in a row of its own, so it has the price of one more such stream."""
        row_s = costs.row_s(stream.computed)
        offers = [
            _Offer(DraftOption(proposal.chances, row_s + proposal.token_s, self._round_s + proposal.pass_s), proposal)
            for drafter in self.drafters
            if (proposal := drafter.propose(stream, limits))
        ]

        def merit(offer: _Offer) -> tuple[bool, float]:
            """An offer that pays in this step goes before one that must catch up first."""
            speed_up = step.best_speed_up(offer.option)
            return offer.proposal.is_ready and speed_up > 1 + step.least_gain, speed_up

        return max(offers, key=merit) if len(offers) > 1 else next(iter(offers), None)
