"""Arithmetic on the slots of a sequence that starts with compacted segments. Most sequences have none."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kvrelay.cache.keys import BLOCK_TOKENS
from kvrelay.cache.recipe import Segment


class PlacedSegment(NamedTuple):
    number: int
    segment: Segment
    slots: range


def slots_of(segments: Sequence[Segment]) -> int:
    return BLOCK_TOKENS * sum(segment.blocks for segment in segments)


def segments_after(segments: Sequence[Segment], slot: int) -> Iterator[PlacedSegment]:
    """Yield the segments that a sequence lacks if it has the slots before this one."""
    end = 0
    for number, segment in enumerate(segments):
        start, end = end, end + segment.blocks * BLOCK_TOKENS
        if end > slot:
            yield PlacedSegment(number, segment, range(start, end))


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
    return slots + segments[-1].end - slots_of(segments) if segments else slots


def compaction_work(segments: Sequence[Segment], slots: int) -> int:
    """Return the work of building the segments that are not among the first `slots` slots."""
    return sum(lacking.segment.work for lacking in segments_after(segments, slots))
