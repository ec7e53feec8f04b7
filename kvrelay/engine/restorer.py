"""The part of the scheduler that begins each sequence's restore, feeds it progress, and caches what it has filled."""

from collections.abc import Callable

from msgspec.structs import replace

from kvrelay.cache.manager import KVCacheManager
from kvrelay.cache.ranges import BlockRanges
from kvrelay.cache.segments import usable_blocks
from kvrelay.engine import events
from kvrelay.engine.progressive_restore import CoarseRestoreState
from kvrelay.engine.restore import ReceiverLoad, RestoreSource, RestoreState
from kvrelay.engine.sequence import Sequence
from kvrelay.engine.snapshot_restore import SnapshotRestoreState
from kvrelay.engine.stage_restore import StageRestoreState
from kvrelay.engine.whole_restore import WholeRestoreState
from kvrelay.protocol.job import LayerRange, Offered
from kvrelay.routing.costs import StateSizes

WRITE_END_S = 0.02
"""A withdrawn fetch has this long to stop writing before its blocks are replaced, which may evict cached ones."""
REPLACE_S = 3.0
"""A restore waits this long for blocks to replace those that a stalled transfer may still write."""


class Restorer:
    """The restorer writes a sequence's `restore`, `computed` and block table. The scheduler changes its state."""

    def __init__(
        self,
        cache: KVCacheManager,
        sizes: Callable[[], StateSizes],
        clock: Callable[[], float],
        emit: Callable[[events.Event], None],
    ) -> None:
        self._cache = cache
        self._sizes = sizes
        self._clock = clock
        self._emit = emit

    def begin_from_peer(self, sequence: Sequence, offer: Offered) -> None:
        wants_hidden = self._sizes().hidden_is_smaller or sequence.job.restore_method == "hidden"
        self._begin(sequence, RestoreSource.from_offer(offer, wants_hidden, self._clock()))

    def begin_from_tier(self, sequence: Sequence) -> bool:
        """Start a restore from the fastest tier that has the next block, and return whether there is one."""
        cache = self._cache
        keys = cache.reusable_keys(sequence.allocation)[: len(sequence.block_ids.kv)]
        for name, tree in cache.tiers.items():
            stored = keys[: usable_blocks(sequence.job.segments, tree.matched_blocks(keys))]
            if len(stored) * cache.block_tokens > sequence.computed:
                self._emit(events.OpenTier(sequence.job.id, name, stored, sequence.job.segments))
                forms = [tree.entries[key].form for key in stored]
                self._begin(sequence, RestoreSource.from_tier(forms, cache.block_tokens))
                return True
        return False

    def open_stage(self, sequence: Sequence, stage: LayerRange) -> None:
        """The first stage starts at once. Each later one starts when it is told of its source."""
        job, tokens, written = sequence.job.id, sequence.tokens.length - 1, sequence.computed
        self._emit(events.OpenStage(job, tokens))
        if stage.end_layer < self._sizes().layers:
            self._cache.stop_sharing(sequence.allocation)  # Its blocks will never hold the later layers.
            self._emit(events.Export(job, sequence.block_ids, written, tokens, 0, stage.end_layer))
        if not stage.first_layer:
            self._begin(sequence, RestoreSource(tokens, 0, 0.0, BlockRanges()))

    def on_progress(
        self, sequence: Sequence, progress: events.RestoreProgress, load: Callable[[], ReceiverLoad]
    ) -> bool:
        """Apply a progress report. Return False if the restore has waited too long for blocks to write to."""
        restore, now = sequence.restore, self._clock()
        assert restore
        summary = restore.on_progress(progress, load, now)
        if restore.lossy:
            self._cache.mark_lossy(sequence.allocation, True)
        if summary and restore.source.is_tier:
            sequence.stats.loads.append(summary)
        elif summary:
            self._emit(replace(summary, spans=sequence.stats.activities.take(now)))
        if restore.to_replace:
            pool, table = self._cache.pool, sequence.allocation.tables["kv"]
            restore.to_replace = [part for part in restore.to_replace if pool.is_shared(table, part)]
            if now - restore.withdrawn_at >= WRITE_END_S:
                restore.to_replace = [part for part in restore.to_replace if not pool.replace(table, part)]
                restore.blocks = sequence.block_ids
        return not restore.to_replace or now - restore.withdrawn_at <= REPLACE_S

    def accept(self, sequence: Sequence) -> bool:
        """Count a complete restore's tokens as computed, and return whether there were any."""
        restored = sequence.restore.end if sequence.restore else 0
        sequence.restore = None
        # The last token must be computed, for its logits. Recurrent state cannot be wound back by that one token.
        if restored >= sequence.tokens.length:
            restored = 0 if self._cache.recurrent else sequence.tokens.length - 1
        if restored <= sequence.computed:
            return False
        sequence.computed = restored
        self._cache.finish_restore(sequence.allocation, restored)
        return True

    def cancel(self, sequence: Sequence) -> None:
        if sequence.restore:
            sequence.restore.cancel()
            sequence.restore = None

    def _begin(self, sequence: Sequence, source: RestoreSource) -> None:
        job, activities = sequence.job, sequence.stats.activities
        kind: type[RestoreState] = WholeRestoreState if sequence.is_compacting else RestoreState
        if job.stage:
            kind = StageRestoreState
        elif self._cache.recurrent:
            kind = SnapshotRestoreState
        elif job.codec == "progressive" and not source.is_tier:
            kind = CoarseRestoreState
        sequence.restore = kind(
            job, sequence.block_ids, sequence.computed, source, self._sizes(), activities, self._emit, self._clock()
        )
        self._emit(events.Poll(job.id, 0.0))
