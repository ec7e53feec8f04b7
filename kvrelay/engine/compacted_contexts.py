"""The executor's state for jobs on compacted contexts: the segments being built, and the prefixes being read."""

from collections.abc import Iterable
from functools import cached_property

from kvrelay.cache.compacted import SegmentLayout
from kvrelay.cache.keys import BLOCK_TOKENS
from kvrelay.cache.pages import PageStore
from kvrelay.cache.segments import slots_of
from kvrelay.engine.step import CompactionChunk, ScheduledSequence
from kvrelay.kernels.compacted import CompactedPrefix
from kvrelay.models.compaction.compactor import SegmentCompactor
from kvrelay.models.decoder import Decoder


class CompactedContexts:
    def __init__(self, pool: PageStore) -> None:
        self._pool = pool
        self.compactors: dict[str, SegmentCompactor] = {}
        """At most one job has a segment under way. The engine drops it as soon as the job has lost its blocks."""
        self._prefixes: dict[str, tuple[tuple[int, ...], CompactedPrefix]] = {}
        """Each job has the blocks of its segments, and their index. A job is removed before its blocks are reused."""

    @cached_property
    def _layout(self) -> SegmentLayout:
        return SegmentLayout(self._pool)

    def remove(self, jobs: Iterable[str]) -> None:
        for job in jobs:
            self._prefixes.pop(job, None)

    def compact(self, model: Decoder, sequence: ScheduledSequence, chunk: CompactionChunk) -> None:
        if not chunk.start:
            self.compactors.clear()
            self.compactors[sequence.job] = SegmentCompactor(
                model, self._layout, chunk.recipe, chunk.index, sequence.blocks.kv, chunk.following
            )
        self.compactors[sequence.job].run(range(chunk.start, chunk.end))
        if chunk.is_last:
            self.compactors.clear()

    def prefix(self, sequence: ScheduledSequence) -> CompactedPrefix:
        """Jobs with the same blocks get the same object, which lets the kernels read it once for all of them."""
        if sequence.job not in self._prefixes:
            segments = sequence.blocks.segments
            blocks = sequence.blocks.kv[: slots_of(segments) // BLOCK_TOKENS]
            shared = next((prefix for held, prefix in self._prefixes.values() if held == blocks), None)
            self._prefixes[sequence.job] = blocks, shared or self._layout.prefix(blocks, segments)
        return self._prefixes[sequence.job][1]

    def losses(self, sequence: ScheduledSequence) -> tuple[float, ...]:
        return tuple(self._layout.losses(sequence.blocks.kv, sequence.blocks.segments))
