"""Builds a document's state in one pool, by each method that the benchmark compares."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from kvrelay.cache.compacted import SegmentLayout, SegmentState
from kvrelay.cache.keys import BLOCK_TOKENS, blocks_for
from kvrelay.cache.recipe import Recipe, plan_segments
from kvrelay.cache.segments import Segment, state_blocks
from kvrelay.kernels.batch import Span
from kvrelay.kernels.compacted import CompactedPrefix
from kvrelay.kernels.select import select_kernels
from kvrelay.kernels.threads import use_threads
from kvrelay.models.compaction.compactor import SegmentCompactor
from kvrelay.models.decoder import Decoder
from kvrelay.models.hub import locate
from kvrelay.worker.cores import usable_cores

CHUNK_TOKENS = 256
"""Prefills and compactions run in steps of this size, as on a CPU worker."""
FIRST_TOKENS = 4
GROWN_FROM_TOKENS, APPENDED_TOKENS = 500, 100
SPARE_BLOCKS = 64


def load_model(name: str) -> Decoder:
    use_threads(len(usable_cores()))
    return Decoder(locate(name), select_kernels("cpu", "bfloat16"))


@dataclass(frozen=True)
class State:
    """`blocks` has the blocks of the segments, and then those of the exact tokens."""

    blocks: range
    segments: tuple[Segment, ...]
    prefix: CompactedPrefix | None
    exact_tokens: int

    @property
    def exact_blocks(self) -> range:
        return self.blocks[sum(segment.blocks for segment in self.segments) :]


class DocumentPool:
    """The pool holds the whole KV cache, one smaller state at a time, and spare blocks for what follows a state."""

    def __init__(self, model: Decoder, tokens: list[int]) -> None:
        self.model, self._tokens = model, tokens
        blocks = blocks_for(len(tokens))
        self._whole, self._smaller = range(blocks), range(blocks, 2 * blocks)
        self.spare = range(2 * blocks, 2 * blocks + SPARE_BLOCKS)
        self.store = model.new_pool(self.spare.stop)
        self.layout = SegmentLayout(self.store)

    def bytes_of(self, state: State) -> int:
        return len(state.blocks) * BLOCK_TOKENS * self.store.bytes_per_token

    def whole(self) -> State:
        return self._with_tail(self._whole, ())

    def compacted(self, ratio: int) -> State:
        segments = self._plan(len(self._tokens), ratio)
        self._compact(segments, (), len(self._tokens))
        return self._with_tail(self._smaller, segments)

    def grown(self, ratio: int) -> tuple[State, float]:
        """Append the document a little at a time. Also return the largest share of the whole state on the way."""
        segments: tuple[Segment, ...] = ()
        shares = []
        for length in (*range(GROWN_FROM_TOKENS, len(self._tokens), APPENDED_TOKENS), len(self._tokens)):
            built, segments = segments, self._plan(length, ratio, segments)
            self._compact(segments, built, length)
            shares.append(state_blocks(length, segments) / blocks_for(length))
        return self._with_tail(self._smaller, segments), max(shares)

    def first_and_last(self, ratio: int) -> State:
        """Keep as many of the whole KV cache's tokens as fit a compacted state's blocks. `whole` must have run."""
        planned, spec = self._plan(len(self._tokens), ratio), self.model.spec
        segment = Segment(0, planned[-1].end, sum(each.blocks for each in planned))
        count = self.layout.capacity(segment.blocks) // (len(spec.layers) * spec.kv_heads)
        kept = torch.tensor([*range(FIRST_TOKENS), *range(segment.end - count + FIRST_TOKENS, segment.end)])
        # Each layer gives [token, kv_head, key or value, head_dim].
        entries = torch.stack([layer[kept // BLOCK_TOKENS, :, :, kept % BLOCK_TOKENS] for layer in self.store.layers])
        keys, values = entries.transpose(1, 2).flatten(0, 2).unbind(1)
        counts = torch.full((len(spec.layers), spec.kv_heads), count)
        self.layout.write(self._smaller[: segment.blocks], SegmentState(counts, keys, values, torch.zeros(len(keys))))
        return self._with_tail(self._smaller, (segment,))

    def _plan(self, length: int, ratio: int, kept: Sequence[Segment] = ()) -> tuple[Segment, ...]:
        return plan_segments(length, ratio, self.model.spec.max_positions, kept)

    def _compact(self, segments: tuple[Segment, ...], built: Sequence[Segment], length: int) -> None:
        end = segments[-1].end
        recipe = Recipe("benchmark", segments, self._tokens[:end])
        for index, segment in enumerate(segments):
            if segment not in built:
                tail = self._tokens[end:length]
                compactor = SegmentCompactor(self.model, self.layout, recipe, index, self._smaller, tail)
                for start in range(0, segment.work, CHUNK_TOKENS):
                    compactor.run(range(start, min(start + CHUNK_TOKENS, segment.work)))

    def _with_tail(self, blocks: range, segments: tuple[Segment, ...]) -> State:
        """Prefill the tokens after the segments."""
        prefix = self.layout.prefix(blocks, segments) if segments else None
        tail = self._tokens[prefix.tokens if prefix else 0 :]
        state = State(blocks[: state_blocks(len(self._tokens), segments)], segments, prefix, len(tail))
        for start in range(0, len(tail), CHUNK_TOKENS):
            chunk = tail[start : start + CHUNK_TOKENS]
            span = Span(state.exact_blocks, start, start + len(chunk), prefix=prefix)
            self.model.forward(chunk, [span], self.store.layers, [])
        return state
