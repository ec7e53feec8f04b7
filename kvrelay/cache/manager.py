"""The KV cache manager, which allocates every sequence's blocks. It holds no tensors and does no I/O."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import takewhile

from kvrelay.cache.groups import Allocation, BlockCopy, HiddenStateGroup, LayerGroup
from kvrelay.cache.keys import BLOCK_TOKENS, Form
from kvrelay.cache.recurrent_group import RecurrentGroup
from kvrelay.cache.resume import EndForm, ResumeRule, state_key
from kvrelay.cache.segments import usable_blocks
from kvrelay.cache.tree import BlockTree
from kvrelay.cache.warm import WarmOwner
from kvrelay.cache.window_group import WindowGroup
from kvrelay.cache.windows import Window
from kvrelay.results import TierName


class KVCacheManager:
    """Owns the layer groups. It never copies a block itself: it tells the scheduler which copies are needed."""

    def __init__(
        self,
        blocks: int,
        *,
        hidden_blocks: int = 0,
        hidden_is_smaller: bool = False,
        snapshot_slots: int = 0,
        window: Window | None = None,
        window_blocks: int = 0,
        chunk_tokens: int = BLOCK_TOKENS,
        tiers: Mapping[TierName, BlockTree] | None = None,
        prefix_caching: bool = True,
        block_tokens: int = BLOCK_TOKENS,
    ) -> None:
        """`tiers` are the indexes of the host and disk tiers, fastest first. The manager only reads them.

        With a `window`, `window_blocks` must be at least `blocks` or `least_window_blocks`, whichever is less.
        """
        self.block_tokens = block_tokens
        self.tiers = tiers or {}
        self.prefix_caching = prefix_caching
        self.rule = rule = ResumeRule(window, bool(snapshot_slots), block_tokens)
        self.attention = LayerGroup(blocks, block_tokens)
        self.hidden = HiddenStateGroup(hidden_blocks, block_tokens, hidden_is_smaller) if hidden_blocks else None
        self.windows = WindowGroup(window_blocks, rule, chunk_tokens) if window else None
        self.recurrent = RecurrentGroup(snapshot_slots, rule) if snapshot_slots else None
        groups = (self.hidden, self.attention, self.windows, self.recurrent)
        self.groups: dict[Form, LayerGroup] = {group.form: group for group in groups if group}
        self.pool = self.attention.pool
        """The full-attention group's pool, whose size limits how many tokens a worker holds."""
        forms: tuple[EndForm, ...] = ("window", "snapshot")
        self._end_pools = {form: self.groups[form].pool for form in forms if form in self.groups}

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_tokens)

    @property
    def available(self) -> int:
        """This many streams can each grow by a block."""
        return min(self.pool.available, self.windows.pool.available) if self.windows else self.pool.available

    def findable_keys(self) -> list[bytes]:
        """Return the key of each cached block, and the `state_key` of each cached part of an end state."""
        ends = [state_key(key, form) for form, pool in self._end_pools.items() for key in pool.cached_keys()]
        return self.pool.cached_keys() + ends

    def watch(self, on_change: Callable[[bytes, bool], None]) -> None:
        """Have `on_change` called whenever one of `findable_keys` comes or goes."""

        def on_state_change(form: EndForm, key: bytes, cached: bool) -> None:
            on_change(state_key(key, form), cached)

        self.pool.on_change = on_change
        for form, pool in self._end_pools.items():
            pool.on_change = partial(on_state_change, form)

    def record_scored(self, allocation: Allocation, end: int) -> None:
        """Record that the positions before `end` have given their prompt logprobs. The last position gives none."""
        allocation.first_unscored = end if end < allocation.prompt_length - 1 else None

    def reusable_keys(self, allocation: Allocation) -> list[bytes]:
        """Return the keys to look up. The last token is always computed, because logits are not cached."""
        end = allocation.tokens.length - 1 if allocation.first_unscored is None else allocation.first_unscored
        return allocation.tokens.keys[: end // self.block_tokens]

    def prefix_hit(self, allocation: Allocation) -> list[bytes]:
        """Return the keys of the longest prefix that every group can reuse. The look-up has no side effects."""
        keys = self.reusable_keys(allocation)
        if self.hidden:
            keys = keys[: self.hidden.prefix_hit(allocation, keys)]
        keys = keys[: len(self.pool.find(keys))]
        count = self.rule.resumable_blocks(keys, lambda key, form: key in self._end_pools[form])
        return keys[: usable_blocks(allocation.segments, count)]

    def tier_hits(self, allocation: Allocation) -> dict[TierName, int]:
        """Return how many of the sequence's first blocks each tier can supply."""
        keys = self.reusable_keys(allocation)
        counts = {name: tree.resumable_blocks(keys, self.rule) for name, tree in self.tiers.items()}
        return {name: usable_blocks(allocation.segments, count) for name, count in counts.items()}

    def fits(
        self, allocation: Allocation, hit: list[bytes], start: int, watermark: Callable[[LayerGroup], int]
    ) -> bool:
        """Return whether `allocate` would leave a group with as many blocks available as `watermark` gives for it."""
        return (
            self.pool.fits(hit, self._blocks_at_admission(allocation, start) + watermark(self.attention))
            and (self.windows is None or self.windows.fits(allocation, hit, start, watermark(self.windows)))
            and (self.recurrent is None or self.recurrent.fits(allocation, hit, start))
        )

    def allocate(self, allocation: Allocation, hit: list[bytes], start: int, reuse_ends: tuple[int, ...]) -> None:
        """Give a sequence its blocks, starting with those of its prefix hit. They must fit.

        `start` is the number of blocks that the sequence has once a tier has supplied what it can.
        `reuse_ends` are the lengths, in blocks, of the prefixes that later prompts are known to want.
        """
        allocation.tables["kv"] = self.pool.allocate(hit, self._blocks_at_admission(allocation, start))
        if self.windows:
            self.windows.allocate(allocation, hit, start)
        if self.recurrent:
            self.recurrent.allocate(allocation, hit, start)
        if self.rule.has_end_state:
            # Later prompts may reuse this one up to where it diverges from a cache, a named point, or its end.
            keys = allocation.tokens.keys[: (allocation.tokens.length - 1) // self.block_tokens]
            cached = max([len(self.pool.find(keys)), *(tree.matched_blocks(keys) for tree in self.tiers.values())])
            for end in (len(hit), cached, *reuse_ends, self.rule.question_start(len(keys)), len(keys)):
                self.expect_reuse(allocation, end * self.block_tokens)

    def expect_reuse(self, allocation: Allocation, position: int) -> None:
        """Have the end state at this position cached. The position is the end of a block."""
        if position and self.rule.has_end_state:
            allocation.reuse_points.add(position)

    def hold_blocks_of(self, owner: Allocation, allocation: Allocation, blocks: int) -> None:
        """Give a sequence the first `blocks` blocks of another, which must include all that the other has sealed.

        The other keeps what it needs to go back to any position in the block after them.
        """
        table = owner.tables["kv"]
        allocation.tables["kv"] = held = self.pool.pin(table.blocks[:blocks])
        held.sealed, held.last_key, allocation.may_share = table.sealed, table.last_key, owner.may_share
        if self.windows:
            self.windows.share(owner, allocation, blocks)
            owner.window_retained = range(self.windows.window_of(blocks).start, blocks + 1)

    def allocate_hidden(self, allocation: Allocation, computed: int) -> None:
        # Hidden states cover every layer, so they are larger than the KV cache that is left behind a window.
        has_slid = self.rule.first_kept_block(allocation.prompt_length) > 0
        if self.hidden and not (allocation.segments or (has_slid and allocation.hidden_need == "if smaller")):
            keys = self.reusable_keys(allocation)[: allocation.tables["kv"].sealed]
            self.hidden.allocate(allocation, keys, computed)

    def grow(self, allocation: Allocation, position: int, length: int) -> bool:
        """Make room for a sequence of `length` tokens to go on from `position`. Return whether that was possible."""
        if self.is_out_of_slots(allocation, length):
            return False
        if self.recurrent:
            self.recurrent.grow(allocation, length)
        table = allocation.tables["kv"]
        fits = length <= len(table.blocks) * self.block_tokens or self.pool.grow(table, self.blocks_for(length))
        return fits and (self.windows is None or self.windows.grow(allocation, position, length))

    def is_out_of_slots(self, allocation: Allocation, length: int) -> bool:
        return self.recurrent is not None and self.recurrent.is_out_of_slots(allocation, length)

    def room_end(self, allocation: Allocation, position: int) -> int:
        """Return the position up to which a step that starts at this one has blocks to write."""
        end = len(allocation.tables["kv"].blocks) * self.block_tokens
        return min(end, self.windows.room_end(allocation, position)) if self.windows else end

    def slide(self, allocation: Allocation, computed: int) -> None:
        """Free the blocks behind a sequence's window, and give a prefill new ones ahead."""
        if self.windows:
            self.windows.slide(allocation, computed)

    def fork(self, allocation: Allocation, block: int, sibling: Sequence[int]) -> int:
        """Start `block` as a copy of a cached block that holds the tokens `sibling`. Return the tokens gained.

        The prefix cache shares only whole blocks, so this is how two prompts share the start of the block where
        they diverge.
        """
        start = block * self.block_tokens
        if (
            self.rule.has_snapshot(start + 1)
            or allocation.first_unscored is not None
            or len(sibling) < self.block_tokens
        ):
            return 0
        own = allocation.tokens.slice(start, min(start + self.block_tokens, allocation.tokens.length - 1))
        shared = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(own, sibling, strict=False)))
        keys = [allocation.tokens.key_for(block, sibling)]
        forms: list[Form] = ["kv", "hidden"] if allocation.hidden_end > start else ["kv"]
        if self.windows:
            forms.append("window")
        if not (shared and all(self.groups[form].pool.find(keys) for form in forms)):
            return 0
        for form in forms:
            allocation.copy_sources[form] = self.groups[form].pool.allocate(keys, 1), block
        return shared

    def copies_before_step(self, allocation: Allocation) -> tuple[BlockCopy, ...]:
        if not allocation.copy_sources:
            return ()
        return tuple(
            BlockCopy(form, source.blocks[0], allocation.tables[form].blocks[index])
            for form, (source, index) in allocation.copy_sources.items()
        )

    def finish_step(self, allocation: Allocation, computed: int) -> None:
        """Cache what a step has filled, and unpin the blocks that its copies used."""
        self._seal(allocation, computed)
        if allocation.copy_sources:
            self._unpin_copies(allocation)
        if allocation.new_snapshots and self.recurrent:
            self.recurrent.finish_step(allocation, computed)

    def finish_restore(self, allocation: Allocation, computed: int, window_start: int = 0) -> None:
        """Cache what a restore has filled: every block, the windowed layers from `window_start` on, and the slot."""
        self.expect_reuse(allocation, min(computed, allocation.prompt_length) // self.block_tokens * self.block_tokens)
        if self.windows:
            self.windows.free_before(allocation, window_start // self.block_tokens)
        self._seal(allocation, computed)
        if self.recurrent and self.rule.has_snapshot(computed):
            self.recurrent.accept_snapshot(allocation, computed)

    @property
    def has_warm_blocks(self) -> bool:
        return any(group.pool.warm.keys for group in self.groups.values())

    def keep_warm(self, allocation: Allocation, marked: int, seconds: float, owner: WarmOwner, now: float) -> None:
        """Keep the first `marked` of a sequence's cached blocks warm, and refresh the others that are warm already."""
        keys = allocation.tokens.keys[: allocation.tables["kv"].sealed]
        for group in self.groups.values():
            group.keep_warm(keys, marked, seconds, owner, now)

    def cool(self, now: float) -> None:
        for group in self.groups.values():
            group.pool.cool(now)

    def purge_warm(self, version: str) -> None:
        """Forget the warm blocks of weights that are gone, which would otherwise outlast blocks that can be used."""
        for group in self.groups.values():
            for key in group.pool.warm.of_version(version):
                group.pool.purge(key)

    def stop_sharing(self, allocation: Allocation) -> None:
        allocation.may_share = False

    def mark_lossy(self, allocation: Allocation, lossy: bool) -> None:
        allocation.lossy = lossy

    def retain_window(self, allocation: Allocation, blocks: int) -> None:
        """Keep the window of a sequence's first `blocks` blocks as it advances, in place of any that it kept before."""
        if self.windows:
            allocation.window_retained = self.windows.window_of(blocks)

    def free_hidden(self, allocation: Allocation) -> None:
        if self.hidden:
            self.hidden.pool.release(allocation.tables["hidden"])
            allocation.hidden_end = 0

    def free(self, allocation: Allocation) -> None:
        """Give back all of a sequence's blocks. No step in flight may use them."""
        self._unpin_copies(allocation)
        for group in self.groups.values():
            group.release(allocation)
        allocation.hidden_end, allocation.full_blocks, allocation.lossy = 0, -1, False

    def purge(self, key: bytes) -> None:
        """Forget a block and every block that descends from it. Call `purge_orphan_states` after the last."""
        for group in self.groups.values():
            group.pool.purge(key)

    def purge_orphan_states(self) -> None:
        """Forget the windows and snapshots of blocks that are no longer cached. They have no parents to be found by."""
        for pool in self._end_pools.values():
            for key in pool.cached_keys():
                if key not in self.pool:
                    pool.forget(key)

    def evict_idle(self) -> None:
        for group in self.groups.values():
            group.pool.evict_idle()

    def _blocks_at_admission(self, allocation: Allocation, start: int) -> int:
        return start if allocation.access == "read" else self.blocks_for(allocation.tokens.length)

    def _seal(self, allocation: Allocation, computed: int) -> None:
        full_blocks = computed // self.block_tokens
        if allocation.shareable and full_blocks > allocation.full_blocks:
            allocation.full_blocks = full_blocks
            for group in self.groups.values():
                group.seal(allocation, computed)

    def _unpin_copies(self, allocation: Allocation) -> None:
        for form, (source, _) in allocation.copy_sources.items():
            self.groups[form].pool.release(source)
        allocation.copy_sources.clear()
