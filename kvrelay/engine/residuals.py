"""The part of the scheduler that makes a progressive restore exact.

1. When a sequence's coarse restore is complete, the sequence decodes. It is the *owner* of a new sequence, which
   holds the same blocks and fetches their residual.
2. That sequence ends as a prefix copy does, by putting the blocks in the prefix cache. It outlives a short answer.
3. The owner then goes back to the end of the restored tokens, and recomputes what it had computed on coarse blocks.
"""

from collections.abc import Callable
from typing import NamedTuple

from kvrelay.cache.manager import KVCacheManager
from kvrelay.cache.ranges import BlockRanges
from kvrelay.engine import events
from kvrelay.engine.progressive_restore import CoarseRestoreState, ResidualRestoreState
from kvrelay.engine.restore_types import RestoreSource
from kvrelay.engine.sequence import RUNNING, Purpose, Resumption, Sequence, State, new_sequence
from kvrelay.protocol.job import BecameExact
from kvrelay.routing.costs import StateSizes


class _Awaited(NamedTuple):
    fetcher: Sequence
    exact_end: int


class Residuals:
    def __init__(self, cache: KVCacheManager, admitted: list[Sequence], emit: Callable[[events.Event], None]) -> None:
        self.fetching: set[Sequence] = set()
        """These sequences each fetch a residual. They are in no step, so they take no slot."""
        self.expendable: set[Sequence] = set()
        """These sequences hold blocks for a residual alone, and are ended as soon as another needs blocks."""
        self._cache = cache
        self._admitted = admitted
        self._emit = emit
        self._awaited: dict[Sequence, _Awaited] = {}
        """The keys are the owners whose residual is on its way."""
        self._arrived: dict[Sequence, int] = {}
        """The keys are the owners whose residual has arrived, and the values are the positions to rewind them to."""

    def begin(self, owner: Sequence, restore: CoarseRestoreState, sizes: StateSizes, now: float) -> Sequence:
        """Return the admitted sequence that fetches the residual of a complete restore."""
        cache, job = self._cache, owner.job.residual()
        blocks = restore.exact_end // cache.block_tokens
        end = blocks * cache.block_tokens
        # The chain has one extra token, because a sequence's last token is never restored.
        sequence = new_sequence(job, Purpose.RECEIVE, owner.tokens.prefix(end + 1), cache, now)
        cache.hold_blocks_of(owner.allocation, sequence.allocation, blocks)
        sequence.state, sequence.computed = State.HOLDING, owner.computed
        sequence.resumption = Resumption(decodes=False, first_token=None, asked_at=now)
        source = RestoreSource(
            tokens=end, ready=end, ready_at=0.0, hidden=BlockRanges(), window_start=restore.source.window_start
        )
        sequence.restore = residual = ResidualRestoreState(
            job, sequence.block_ids, sequence.computed, source, sizes, sequence.stats.activities, self._emit, now
        )
        residual.follow(restore.coarse, self._is_receiving)
        self._admitted.insert(self._admitted.index(owner) + 1, sequence)
        self.fetching.add(sequence)
        self._awaited[owner] = _Awaited(sequence, restore.exact_end)
        self._emit(events.Poll(job.id, 0.0))
        return sequence

    def release(self, sequence: Sequence) -> None:
        """Record that a sequence gives up its blocks, by ending or by being preempted."""
        self.expendable.discard(sequence)
        self._arrived.pop(sequence, None)
        if sequence in self._awaited:
            self.expendable.add(self._awaited.pop(sequence).fetcher)
        elif sequence in self.fetching:
            self._end_fetching(sequence)
        if sequence.allocation.lossy and sequence.state is not State.DONE:
            self._emit(BecameExact(sequence.job.id))  # A preempted sequence starts again from exact blocks.

    def owners_to_rewind(self) -> list[Sequence]:
        return [owner for owner in self._arrived if owner.state in RUNNING]

    def rewind(self, owner: Sequence) -> None:
        """Drop the KV cache that was computed on coarse blocks. The owner must be in no step."""
        owner.computed, owner.capacity = self._arrived.pop(owner), 0
        self._cache.mark_lossy(owner.allocation, False)
        self._cache.retain_window(owner.allocation, 0)
        self._cache.finish_restore(owner.allocation, owner.computed)
        self._emit(BecameExact(owner.job.id))

    def _end_fetching(self, fetcher: Sequence) -> None:
        self.fetching.remove(fetcher)
        has_arrived = fetcher.computed == fetcher.tokens.length - 1
        if owner := next((owner for owner, awaited in self._awaited.items() if awaited.fetcher is fetcher), None):
            exact_end = self._awaited.pop(owner).exact_end
            if has_arrived:
                self._arrived[owner] = exact_end

    def _is_receiving(self) -> bool:
        return any(sequence.restore and sequence.restore.waits_for_link for sequence in self._admitted)
