"""The segments of a compacted context, and arithmetic on a sequence that starts with them. Most sequences have none.

A segment is compacted once, on top of those before it, and never changes. Its state fills whole blocks of the pool, so
it is cached, sent and stored as any KV cache is. The tokens after the last segment are the tail, which stays exact.

A sequence on a compacted context therefore counts slots, and not positions. The segments' blocks are its first slots,
and each later token takes one more.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec import Struct

from kvrelay.cache.keys import BLOCK_TOKENS, blocks_for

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


class PlacedSegment(NamedTuple):
    number: int
    segment: Segment
    blocks: slice
    """This selects the segment's blocks from a block table."""

    @property
    def slots(self) -> range:
        return range(self.blocks.start * BLOCK_TOKENS, self.blocks.stop * BLOCK_TOKENS)


def place(segments: Sequence[Segment]) -> Iterator[PlacedSegment]:
    end = 0
    for number, segment in enumerate(segments):
        start, end = end, end + segment.blocks
        yield PlacedSegment(number, segment, slice(start, end))


def segments_after(segments: Sequence[Segment], slot: int) -> Iterator[PlacedSegment]:
    """Yield the segments that a sequence lacks if it has the slots before this one."""
    return (placed for placed in place(segments) if placed.slots.stop > slot)


def segments_within(segments: Sequence[Segment], tokens: int) -> tuple[Segment, ...]:
    """Return the segments that lie in a context's first `tokens` tokens."""
    return tuple(segment for segment in segments if segment.end <= tokens)


def end_of(segments: Sequence[Segment]) -> int:
    return segments[-1].end if segments else 0


def slots_of(segments: Sequence[Segment]) -> int:
    return BLOCK_TOKENS * sum(segment.blocks for segment in segments)


def saved_slots(segments: Sequence[Segment]) -> int:
    """A token after the segments has a position that is this much greater than its slot."""
    return end_of(segments) - slots_of(segments)


def state_blocks(length: int, segments: Sequence[Segment]) -> int:
    """Return the blocks that a context of `length` tokens takes."""
    return blocks_for(length - saved_slots(segments))


def usable_slots(segments: Sequence[Segment], slots: int) -> int:
    """Return how many of a sequence's first `slots` slots are of use without the rest.

    A part of a segment is of no use. Two builds of it may differ, as on two kinds of processor, so its blocks must all
    come from one.
    """
    return next((lacking.slots.start for lacking in segments_after(segments, slots)), slots)


def usable_blocks(segments: Sequence[Segment], blocks: int) -> int:
    return usable_slots(segments, blocks * BLOCK_TOKENS) // BLOCK_TOKENS if segments else blocks


def tokens_in(segments: Sequence[Segment], slots: int) -> int:
    """Return how many tokens a sequence's first `slots` slots stand for."""
    if lacking := next(segments_after(segments, slots), None):
        return lacking.segment.start
    return slots + saved_slots(segments)


def compaction_work(segments: Sequence[Segment], slots: int) -> int:
    """Return the work of building the segments that are not among the first `slots` slots."""
    return sum(lacking.segment.work for lacking in segments_after(segments, slots))
