"""The recipe of a compacted context: how its tokens are cut into segments, and how many blocks each one gets."""

from array import array
from collections.abc import Sequence
from hashlib import sha256
from itertools import pairwise

from msgspec import Struct

from kvrelay.cache.keys import BLOCK_TOKENS, blocks_for
from kvrelay.cache.segments import Segment, end_of, place, slots_of, state_blocks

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


class Recipe(Struct, frozen=True):
    """All that a worker needs to build a compacted context's state."""

    context: str
    """The context's id. It enters the cache keys, so no other request finds this state or any that follows from it."""
    segments: tuple[Segment, ...]
    tokens: list[int]
    """These are the tokens of the segments, without the tail."""

    @property
    def slots(self) -> int:
        return slots_of(self.segments)

    def digests(self) -> dict[int, bytes]:
        """Return what each segment's state depends on besides the segments before it, by its first block."""
        digests = {}
        for _, segment, blocks in place(self.segments):
            header = f"{METHOD}\0{self.context}\0{segment.blocks}\0".encode()
            tokens = array("I", self.tokens[segment.start : segment.end])
            digests[blocks.start] = sha256(header + tokens.tobytes()).digest()
        return digests


def plan_segments(length: int, ratio: float, max_positions: int, kept: Sequence[Segment] = ()) -> tuple[Segment, ...]:
    """Return the segments of a context of `length` tokens. `kept` are those of its last version that still hold."""
    if kept and state_blocks(length, kept) <= TAIL_GROWTH * blocks_for(length) / ratio:
        return tuple(kept)
    end = min(length - TAIL_TOKENS, max_positions - REPEAT_ROOM)
    if end - end_of(kept) < 2 * BLOCK_TOKENS:  # So few tokens would save at most one block.
        return tuple(kept)
    longest = min(SEGMENT_TOKENS, int(SEGMENT_SLOTS * ratio))
    if kept and kept[-1].length < longest // 2:  # A short segment fits worse, so it is compacted again with the tail.
        kept = kept[:-1]
    start = end_of(kept)
    count = -(-(end - start) // longest)
    budget = max(count, int(blocks_for(end + TAIL_TOKENS) / ratio) - state_blocks(start + TAIL_TOKENS, kept))
    edges = pairwise((start + (end - start) * part // count, budget * part // count) for part in range(count + 1))
    return (*kept, *(Segment(first, last, upto - before) for (first, before), (last, upto) in edges))
