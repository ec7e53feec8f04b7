"""The scheduler's side of a draft model: what its drafts cost, and how much of each stream it has computed.

The draft model's KV cache has the block numbers of the target's, so it needs no allocator. It is never transferred.
The draft model catches up on a stream's tokens only once its drafts are expected to repay that.
"""

from dataclasses import dataclass
from functools import partial

from kvrelay.cache.keys import BLOCK_TOKENS, blocks_for
from kvrelay.engine.sequence import Sequence
from kvrelay.engine.speculation.drafter import AcceptanceRate, DraftLimits, Proposal
from kvrelay.engine.step import CatchUp, Draft
from kvrelay.routing.costs import ComputeCosts

FIRST_ACCEPTANCE = 0.7
LEAST_EXPECTED_TOKENS = 128
"""An answer that may stop early is expected to go on for this many tokens, or for as many as it has already."""


@dataclass
class _Progress:
    computed: int
    """The draft model has the KV cache of this many of the stream's tokens."""
    rate: AcceptanceRate


class ModelDrafter:
    name = "model"

    def __init__(self, costs: ComputeCosts, max_positions: int) -> None:
        self.costs = costs
        """These are the draft model's own prices, which the engine corrects after each step that uses it."""
        self._max_positions = max_positions
        self._rate = AcceptanceRate(FIRST_ACCEPTANCE, prior_guesses=8, memory_guesses=128)
        self._streams: dict[Sequence, _Progress] = {}
        self._block_keys: dict[int, bytes] = {}
        """The draft model has filled each of these blocks for the tokens that the key names."""

    def propose(self, stream: Sequence, limits: DraftLimits) -> Proposal | None:
        costs, length = self.costs, stream.tokens.length
        if (most := min(limits.tokens, self._max_positions - length)) < 1:
            return None
        if (progress := self._streams.get(stream)) is None:
            progress = self._streams[stream] = _Progress(self._cached_tokens(stream), self._rate.for_one_stream())
        # Only drafting measures acceptance. Low rates fade, so that the draft model is tried again in time.
        progress.rate.age()
        self._rate.age()
        catch_up_s = costs.prefill_s(progress.computed, length - 1) / _expected_tokens(stream)
        token_s = costs.step_s / limits.streams + costs.stream_s + costs.context_s * length + catch_up_s
        chunk = int(min(costs.chunk_tokens, limits.spare_s / costs.token_s)) // limits.streams
        end = min(length, progress.computed + max(BLOCK_TOKENS, chunk))
        return Proposal([progress.rate.value] * most, token_s, partial(self._draft, stream, progress.computed, end))

    def record(self, stream: Sequence, draft: Draft, accepted: int) -> None:
        if not (draft.catch_up and (progress := self._streams.get(stream))):
            return
        for index in range(min(accepted + 1, draft.length)):
            progress.rate.record(index < accepted)
        # The draft model has not read its own last token.
        progress.computed = draft.catch_up.end + max(0, min(accepted, draft.length - 1))
        blocks, keys = stream.block_ids.kv, stream.tokens.keys
        for index in range(draft.catch_up.start // BLOCK_TOKENS, blocks_for(draft.catch_up.end + draft.length)):
            if index < progress.computed // BLOCK_TOKENS:
                self._block_keys[blocks[index]] = keys[index]
            elif index >= len(keys) or self._block_keys.get(blocks[index]) != keys[index]:
                self._block_keys.pop(blocks[index], None)

    def release(self, sequence: Sequence) -> None:
        self._streams.pop(sequence, None)

    def purge(self) -> None:
        self._block_keys.clear()

    def _cached_tokens(self, stream: Sequence) -> int:
        """Return how many of the stream's first tokens the draft model has computed for earlier sequences."""
        pairs = zip(stream.block_ids.kv, stream.tokens.keys[: stream.computed // BLOCK_TOKENS], strict=False)
        matches = [self._block_keys.get(block) == key for block, key in pairs]
        return [*matches, False].index(False) * BLOCK_TOKENS

    @staticmethod
    def _draft(stream: Sequence, start: int, end: int, length: int) -> Draft:
        """A draft is empty until the draft model has caught up."""
        catch_up = CatchUp(start, end, stream.tokens.slice(start, end))
        return Draft(length if end == stream.tokens.length else 0, catch_up=catch_up)


def _expected_tokens(stream: Sequence) -> int:
    allowed = stream.max_length - stream.computed
    generated = stream.tokens.length - stream.allocation.prompt_length
    return min(allowed, max(generated, LEAST_EXPECTED_TOKENS)) if stream.job.sampling.stop_tokens else allowed
