"""The part of the scheduler that begins each sequence's restore, feeds it progress, and caches what it has filled."""

from collections.abc import Callable

from msgspec.structs import replace

from kvrelay.cache.manager import KVCacheManager
from kvrelay.cache.ranges import BlockRanges
from kvrelay.engine import events
from kvrelay.engine.progressive_restore import CoarseRestoreState
from kvrelay.engine.restore import RestoreState
from kvrelay.engine.restore_types import ReceiverLoad, RestoreSource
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
        source = RestoreSource.from_offer(offer, wants_hidden, self._clock())
        if not self._hold_window(sequence, source.tokens):
            source = source._replace(tokens=sequence.computed)
        self._begin(sequence, source)

    def begin_from_tier(self, sequence: Sequence, after: RestoreState | None = None) -> bool:
        """Start a restore from the fastest tier that has the next block, and return whether there is one.

        End state is loaded only once, from the tier that has most. `after` is the load that has just ended.
        """
        cache, job = self._cache, sequence.job
        most = len(sequence.block_ids.kv)
        if after and sequence.computed < after.source.tokens:  # The same load would fail, or be turned down, again.
            most = after.source.tokens // cache.block_tokens - 1
        elif after and cache.rule.has_end_state:
            return False
        hits = {name: count for name, count in cache.tier_hits(sequence.allocation).items() if count <= most}
        for name in sorted(hits, key=lambda name: -hits[name]) if cache.rule.has_end_state else hits:
            stored, tokens = sequence.tokens.keys[: hits[name]], hits[name] * cache.block_tokens
            if tokens > sequence.computed and self._hold_window(sequence, tokens):
                self._emit(events.OpenTier(job.id, name, stored, job.segments))
                forms = [cache.tiers[name].entries[key].form for key in stored]
                self._begin(sequence, RestoreSource.from_tier(forms, cache.block_tokens))
                return True
        return False

    def open_stage(self, sequence: Sequence, stage: LayerRange) -> None:
        """The first stage starts at once. Each later one starts when it is told of its source."""
        job, tokens, written = sequence.job.id, sequence.tokens.length - 1, sequence.computed
        self._emit(events.OpenStage(job, tokens))
        self._cache.retain_window(sequence.allocation, written // self._cache.block_tokens)
        if stage.end_layer < self._sizes().layers:
            self._cache.stop_sharing(sequence.allocation)  # Its blocks will never hold the later layers.
            window_start = self._window_start(sequence, tokens)
            self._emit(events.Export(job, sequence.block_ids, written, tokens, 0, stage.end_layer, window_start))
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
            groups, tables = self._cache.groups, sequence.allocation.tables
            written = [
                (form, part) for form, part in restore.to_replace if groups[form].pool.is_shared(tables[form], part)
            ]
            if now - restore.withdrawn_at >= WRITE_END_S:
                written = [(form, part) for form, part in written if not groups[form].pool.replace(tables[form], part)]
            restore.to_replace, restore.blocks = written, sequence.block_ids
        if (windows := self._cache.windows) and (front := restore.front) is not None and not restore.complete:
            windows.move_front(sequence.allocation, front, restore.source.window_start)
            if windows.room_end(sequence.allocation, front) == front:
                restore.lacks_window_blocks()
        return not restore.to_replace or now - restore.withdrawn_at <= REPLACE_S

    def accept(self, sequence: Sequence) -> bool:
        """Count a complete restore's tokens as computed, and return whether there were any."""
        restore, sequence.restore = sequence.restore, None
        if restore is None:
            return False
        restored = restore.end
        # The last token must be computed, for its logits. Recurrent state cannot be wound back by that one token.
        if restored >= sequence.tokens.length:
            restored = 0 if self._cache.rule.has_snapshot(restored) else sequence.tokens.length - 1
        if restored <= sequence.computed:
            return False
        sequence.computed = restored
        self._cache.finish_restore(sequence.allocation, restored, restore.window_start)
        return True

    def cancel(self, sequence: Sequence) -> None:
        if sequence.restore:
            sequence.restore.cancel()
            sequence.restore = None

    def _window_start(self, sequence: Sequence, tokens: int) -> int:
        return self._cache.rule.window_start(tokens, sequence.tokens.length)

    def _hold_window(self, sequence: Sequence, tokens: int) -> bool:
        """A source may have fewer tokens than the sequence was admitted for, and so another last window."""
        cache = self._cache
        first = max(self._window_start(sequence, tokens), sequence.computed) // cache.block_tokens
        return cache.windows is None or cache.windows.hold(sequence.allocation, range(first, cache.blocks_for(tokens)))

    def _begin(self, sequence: Sequence, source: RestoreSource) -> None:
        source = source._replace(window_start=self._window_start(sequence, source.tokens))
        job, activities = sequence.job, sequence.stats.activities
        kind: type[RestoreState] = WholeRestoreState if sequence.is_compacting else RestoreState
        if job.stage:
            kind = StageRestoreState
        elif self._cache.rule.has_snapshot(source.tokens):
            kind = SnapshotRestoreState
        elif job.codec == "progressive" and not (source.is_tier or self._cache.recurrent):
            kind = CoarseRestoreState
        sequence.restore = kind(
            job, sequence.block_ids, sequence.computed, source, self._sizes(), activities, self._emit, self._clock()
        )
        self._emit(events.Poll(job.id, 0.0))
