"""The scheduler's side of a draft model: what its drafts cost, and how much of each stream it has computed.

The draft model's KV cache has the block numbers of the target's, so it needs no allocator. It is never transferred.
The draft model catches up on a stream's tokens only once its drafts are expected to repay that.
"""

from dataclasses import dataclass
from functools import partial

from kvrelay.cache.keys import BLOCK_TOKENS, blocks_for
from kvrelay.engine.sequence import Sequence, State
from kvrelay.engine.speculation.drafter import AcceptanceRate, DraftLimits, Proposal
from kvrelay.engine.step import CatchUp, Draft
from kvrelay.routing.costs import ComputeCosts, corrected
from kvrelay.routing.work import StepWork

FIRST_ACCEPTANCE = 0.7
FADING_STEPS = 200
"""A draft model is measured only while it drafts. Bad figures fade over this many steps, so it gets another try."""
ANSWER_MEMORY = 8
"""The usual length of an answer is a moving average over about this many answers."""


@dataclass
class _Progress:
    rate: AcceptanceRate
    computed: int = 0
    """The draft model has the KV cache of this many of the stream's tokens."""


class ModelDrafter:
    name = "model"

    def __init__(self, costs: ComputeCosts, max_positions: int) -> None:
        self.set_costs(costs)
        self._max_positions = max_positions
        self._rate = AcceptanceRate(FIRST_ACCEPTANCE, prior_guesses=8, memory_guesses=128)
        self._usual_answer_tokens = 0.0
        self._streams: dict[Sequence, _Progress] = {}
        self._block_keys: dict[int, bytes] = {}
        """The draft model has filled each of these blocks for the tokens that the key names."""
        self._fillers: dict[int, Sequence] = {}
        """Streams may share a block. The next step fills each such block for one stream, and the others wait."""

    def set_costs(self, calibrated: ComputeCosts) -> None:
        self.costs = self._calibrated = calibrated

    def correct_costs(self, work: StepWork, took_s: float, memory_s: float) -> None:
        self.costs = corrected(self.costs, work, took_s, memory_s)

    def propose(self, stream: Sequence, limits: DraftLimits) -> Proposal | None:
        length = stream.tokens.length
        # The draft model has no KV cache for a compacted context, nor the blocks to compute one in.
        if stream.job.recipe or (most := min(limits.tokens, self._max_positions - length)) < 1:
            return None
        if (progress := self._streams.get(stream)) is None:
            progress = self._streams[stream] = _Progress(self._rate.for_one_stream())
        self._skip_filled_blocks(stream, progress)
        self._fade(progress, limits.streams)
        costs, start = self.costs, progress.computed
        catch_up_s = costs.prefill_s(start, length - 1) / self._expected_tokens(stream)
        chunk = int(min(costs.chunk_tokens, limits.catch_up_s / costs.token_s)) // limits.streams
        end = min(length, start + max(BLOCK_TOKENS, chunk))
        return Proposal(
            chances=[progress.rate.value] * most,
            draft=partial(self._draft, stream, start, end),
            token_s=costs.row_s(length) + catch_up_s,
            pass_s=costs.pass_s(limits.streams),
            is_ready=end == length,
        )

    def record(self, stream: Sequence, draft: Draft, accepted: int) -> None:
        self._fillers.clear()
        if not (draft.catch_up and (progress := self._streams.get(stream))):
            return
        for index in range(min(accepted + 1, draft.length)):
            progress.rate.record(index < accepted)
        # The draft model has not read its own last token.
        progress.computed = draft.catch_up.end + max(0, min(accepted, draft.length - 1))
        blocks, keys = stream.block_ids.kv, stream.tokens.keys
        first, full = draft.catch_up.start // BLOCK_TOKENS, progress.computed // BLOCK_TOKENS
        self._block_keys.update(zip(blocks[first:full], keys[first:full], strict=True))
        for block in blocks[full : blocks_for(draft.catch_up.end + draft.length)]:
            self._block_keys.pop(block, None)

    def release(self, sequence: Sequence) -> None:
        self._fillers.clear()
        if self._streams.pop(sequence, None) and sequence.state is State.DONE:
            self._usual_answer_tokens += (_generated(sequence) - self._usual_answer_tokens) / ANSWER_MEMORY

    def purge(self) -> None:
        self._block_keys.clear()

    def _skip_filled_blocks(self, stream: Sequence, progress: _Progress) -> None:
        blocks, keys = stream.stream_blocks.kv, stream.tokens.keys
        for index in range(progress.computed // BLOCK_TOKENS, stream.computed // BLOCK_TOKENS):
            if self._block_keys.get(blocks[index]) != keys[index]:
                break
            progress.computed = (index + 1) * BLOCK_TOKENS

    def _fade(self, progress: _Progress, streams: int) -> None:
        share = 1 / (FADING_STEPS * streams)
        prices = zip(self.costs.prices, self._calibrated.prices, strict=True)
        self.costs = self.costs.with_prices(now - share * max(0.0, now - first) for now, first in prices)
        progress.rate.fade(1 / FADING_STEPS)
        self._rate.fade(share / 4)  # A new try for the whole worker costs a catch-up, so it is rarer.

    def _expected_tokens(self, stream: Sequence) -> float:
        """An answer that may stop is expected to reach the usual length, or to go on for as long as it has run."""
        allowed, generated = stream.max_length - stream.computed, _generated(stream)
        if not stream.job.sampling.stop_tokens:
            return allowed
        return min(allowed, max(1, generated, self._usual_answer_tokens - generated))

    def _draft(self, stream: Sequence, start: int, end: int, length: int) -> Draft:
        """A draft is empty until the draft model has caught up."""
        catch_up = CatchUp(start, end, stream.tokens.slice(start, end))
        if end == stream.tokens.length:
            return Draft(length, catch_up=catch_up)
        is_filler = self._fillers.setdefault(stream.stream_blocks.kv[start // BLOCK_TOKENS], stream) is stream
        return Draft(0, catch_up=catch_up if is_filler else None)


def _generated(stream: Sequence) -> int:
    return stream.tokens.length - stream.allocation.prompt_length + stream.job.answered
