"""The recipe of a compacted context: how its tokens are cut into segments, and how many blocks each is compacted to.

A segment is compacted once, on top of those before it, and never changes. Its state fills whole blocks of the pool, so
it is cached, sent and stored as any KV cache is. The tokens after the last segment are the tail, which stays exact.

A sequence on a compacted context therefore counts slots, and not positions. The segments' blocks are its first slots,
and each later token takes one more.
"""

from array import array
from collections.abc import Iterator, Sequence
from hashlib import sha256
from itertools import pairwise

from msgspec import Struct

from kvrelay.cache.keys import BLOCK_TOKENS, blocks_for

METHOD = 1
"""Cache keys include this number. It must change whenever the fit or the layout of a segment's blocks does."""
MIN_RATIO = 2
MAX_RATIO = 32
SEGMENT_TOKENS = 1024
"""A segment has at most this many tokens, which bounds the memory and the time for each token that compacting takes."""
SEGMENT_SLOTS = 128
"""A segment is also short enough to have about this many slots at most. The fit's time grows with their square."""
TAIL_TOKENS = BLOCK_TOKENS
"""Compacting leaves this many of a context's last tokens exact."""
REPEAT_ROOM = 96
"""Compacting has the model repeat a segment, so no segment ends within this many positions of the model's last."""
TAIL_GROWTH = 1.5
"""A context that has changed is compacted again once its state is this many times what its ratio asks for."""
PASSES = 3
"""Compacting counts as this many passes over a segment: its prefill, its repetition and the fit."""


class Segment(Struct, frozen=True, array_like=True):
    """The tokens at positions `start` to `end - 1`, compacted to `blocks` blocks."""

    start: int
    end: int
    blocks: int

    @property
    def length(self) -> int:
        return self.end - self.start

    @property
    def work(self) -> int:
        """Compacting the segment takes this many units of work, each of which costs about as much as a prompt token."""
        return PASSES * self.length


class Recipe(Struct, frozen=True):
    """All that a worker needs to build a compacted context's state."""

    context: str
    """The context's id. It enters the cache keys, so no other request finds this state or any that follows from it."""
    segments: tuple[Segment, ...]
    tokens: list[int]
    """These are the tokens of the segments, without the tail."""

    @property
    def blocks(self) -> int:
        return sum(segment.blocks for segment in self.segments)

    @property
    def slots(self) -> int:
        return self.blocks * BLOCK_TOKENS

    def located_segments(self) -> Iterator[tuple[Segment, range]]:
        """Yield each segment with the places of its blocks in a block table."""
        first = 0
        for segment in self.segments:
            yield segment, range(first, first + segment.blocks)
            first += segment.blocks

    def digests(self) -> dict[int, bytes]:
        """Return what each segment's state depends on besides the segments before it, by its first block."""
        digests = {}
        for segment, blocks in self.located_segments():
            header = f"{METHOD}\0{self.context}\0{segment.blocks}\0".encode()
            tokens = array("I", self.tokens[segment.start : segment.end])
            digests[blocks.start] = sha256(header + tokens.tobytes()).digest()
        return digests


def state_blocks(length: int, segments: Sequence[Segment]) -> int:
    """Return the blocks that a context of `length` tokens takes. A context that is not compacted has no segments."""
    return sum(segment.blocks for segment in segments) + blocks_for(length - _end_of(segments))


def plan_segments(length: int, ratio: float, max_positions: int, kept: Sequence[Segment] = ()) -> tuple[Segment, ...]:
    """Return the segments of a context of `length` tokens. `kept` are those of its last version that still hold."""
    if kept and state_blocks(length, kept) <= TAIL_GROWTH * blocks_for(length) / ratio:
        return tuple(kept)
    end = min(length - TAIL_TOKENS, max_positions - REPEAT_ROOM)
    if end - _end_of(kept) < 2 * BLOCK_TOKENS:  # So few tokens would save at most one block.
        return tuple(kept)
    longest = min(SEGMENT_TOKENS, int(SEGMENT_SLOTS * ratio))
    if kept and kept[-1].length < longest // 2:  # A short segment fits worse, so it is compacted again with the tail.
        kept = kept[:-1]
    start = _end_of(kept)
    count = -(-(end - start) // longest)
    budget = max(count, int(blocks_for(end + TAIL_TOKENS) / ratio) - state_blocks(start + TAIL_TOKENS, kept))
    edges = pairwise((start + (end - start) * part // count, budget * part // count) for part in range(count + 1))
    return (*kept, *(Segment(first, last, upto - before) for (first, before), (last, upto) in edges))


def segments_within(segments: Sequence[Segment], tokens: int) -> tuple[Segment, ...]:
    """Return the segments that lie in a context's first `tokens` tokens."""
    return tuple(segment for segment in segments if segment.end <= tokens)


def _end_of(segments: Sequence[Segment]) -> int:
    return segments[-1].end if segments else 0
