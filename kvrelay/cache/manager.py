"""The KV cache manager, which allocates every sequence's blocks. It holds no tensors and does no I/O."""

from collections.abc import Mapping, Sequence
from itertools import takewhile

from kvrelay.cache.groups import (
    Access,
    Allocation,
    BlockCopy,
    HiddenNeed,
    HiddenStateGroup,
    LayerGroup,
    RecurrentGroup,
)
from kvrelay.cache.keys import BLOCK_TOKENS, Form, TokenChain
from kvrelay.cache.pool import BlockTable
from kvrelay.cache.segments import Segment, usable_blocks
from kvrelay.cache.tree import BlockTree
from kvrelay.cache.warm import WarmOwner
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
        tiers: Mapping[TierName, BlockTree] | None = None,
        prefix_caching: bool = True,
        block_tokens: int = BLOCK_TOKENS,
    ) -> None:
        """`tiers` are the indexes of the host and disk tiers, fastest first. The manager only reads them."""
        self.block_tokens = block_tokens
        self.tiers = tiers or {}
        self.attention = LayerGroup(blocks, block_tokens)
        self.hidden = HiddenStateGroup(hidden_blocks, block_tokens, hidden_is_smaller) if hidden_blocks else None
        self.recurrent = RecurrentGroup(snapshot_slots, block_tokens) if snapshot_slots else None
        # Each group can only shorten a prefix hit. The recurrent group is last, since its hit must end at a snapshot.
        groups = (self.hidden, self.attention, self.recurrent)
        self.groups: dict[Form, LayerGroup] = {group.form: group for group in groups if group}
        self.pool = self.attention.pool
        """The attention group's pool, whose size limits how many tokens a worker holds."""
        self._prefix_caching = prefix_caching

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_tokens)

    def new_allocation(
        self, tokens: TokenChain, access: Access, hidden_need: HiddenNeed, scores: bool, segments: tuple[Segment, ...]
    ) -> Allocation:
        """`scores` is whether the sequence needs the logits at every position of its prompt."""
        first_unscored = 0 if scores and tokens.length > 1 else None
        return Allocation(tokens, tokens.length, access, hidden_need, self._prefix_caching, first_unscored, segments)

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
        for group in self.groups.values():
            keys = keys[: group.prefix_hit(allocation, keys)]
        return keys[: usable_blocks(allocation.segments, len(keys))]

    def tier_hit(self, allocation: Allocation) -> int:
        """Return how many of the sequence's first blocks one of the tiers holds."""
        most = max((tree.matched_blocks(self.reusable_keys(allocation)) for tree in self.tiers.values()), default=0)
        return usable_blocks(allocation.segments, most)

    def fits(self, hit: list[bytes], blocks: int) -> bool:
        return self.pool.fits(hit, blocks) and (self.recurrent is None or self.recurrent.has_room)

    def allocate(self, allocation: Allocation, hit: list[bytes], blocks: int, reuse_ends: tuple[int, ...]) -> None:
        """Give a sequence `blocks` blocks, starting with those of its prefix hit. They must fit.

        `reuse_ends` are the lengths, in blocks, of the prefixes that later prompts are known to want.
        """
        allocation.tables["kv"] = self.pool.allocate(hit, blocks)
        if self.recurrent:
            self.recurrent.allocate(allocation, hit)
            # Later prompts may reuse this one up to where it diverges from the cache, a named point, or its end.
            keys = allocation.tokens.keys[: (allocation.tokens.length - 1) // self.block_tokens]
            ends = (len(self.pool.find(keys)), *reuse_ends, len(keys))
            allocation.snapshot_points = tuple(end * self.block_tokens for end in ends)

    def hold_blocks_of(self, owner: Allocation, allocation: Allocation, blocks: int) -> None:
        """Give a sequence the first `blocks` blocks of another, which must include all that the other has sealed."""
        table = owner.tables["kv"]
        allocation.tables["kv"] = held = self.pool.pin(table.blocks[:blocks])
        held.sealed, held.last_key, allocation.may_share = table.sealed, table.last_key, owner.may_share

    def allocate_hidden(self, allocation: Allocation, computed: int) -> None:
        if self.hidden and not allocation.segments:
            keys = self.reusable_keys(allocation)[: allocation.tables["kv"].sealed]
            self.hidden.allocate(allocation, keys, computed)

    def grow(self, allocation: Allocation, length: int) -> bool:
        """Make room for the sequence to hold `length` tokens, and return whether that was possible."""
        table = allocation.tables["kv"]
        return length <= len(table.blocks) * self.block_tokens or self.pool.grow(table, self.blocks_for(length))

    def fork(self, allocation: Allocation, block: int, sibling: Sequence[int]) -> int:
        """Start `block` as a copy of a cached block that holds the tokens `sibling`. Return the tokens gained.

        The prefix cache shares only whole blocks, so this is how two prompts share the start of the block where
        they diverge.
        """
        if self.recurrent or allocation.first_unscored is not None or len(sibling) < self.block_tokens:
            return 0
        start = block * self.block_tokens
        own = allocation.tokens.slice(start, min(start + self.block_tokens, allocation.tokens.length - 1))
        shared = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(own, sibling, strict=False)))
        keys = [allocation.tokens.key_for(block, sibling)]
        forms: list[Form] = ["kv", "hidden"] if allocation.hidden_end > start else ["kv"]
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

    def take_copies(self, allocation: Allocation) -> tuple[BlockCopy, ...]:
        """Return the copies that the next step would start with, and unpin their sources. They must be done at once."""
        copies = self.copies_before_step(allocation)
        self._unpin_copies(allocation)
        return copies

    def copies_after_step(self, allocation: Allocation, end: int) -> tuple[BlockCopy, ...]:
        snapshot = self.recurrent and self.recurrent.plan_snapshot(allocation, end)
        return (snapshot,) if snapshot else ()

    def finish_step(self, allocation: Allocation, computed: int) -> None:
        """Cache the blocks that a step has filled, and unpin those that its copies used."""
        self._seal(allocation, computed)
        if allocation.copy_sources or allocation.new_snapshot:
            self._unpin_copies(allocation)

    def finish_restore(self, allocation: Allocation, computed: int) -> None:
        """Cache the blocks that a restore has filled. With recurrent layers, the slot must have been filled too."""
        self._seal(allocation, computed)
        if self.recurrent:
            self.recurrent.accept_snapshot(allocation, computed)

    def pin_for_offload(self, allocation: Allocation) -> tuple[int, BlockTable] | None:
        """Pin the sealed blocks if some are not yet offloaded. Return the first such block's index, and the pin.

        A worker offloads only what it computes, with its prefix. KV cache from a peer is in that peer's tiers.
        """
        first, table = allocation.offloaded_blocks, allocation.tables["kv"]
        if not (self.offloads(allocation) and table.sealed > first):
            return None
        allocation.offloaded_blocks = table.sealed
        return first, self.pool.pin(table.blocks[: table.sealed])

    def offloads(self, allocation: Allocation) -> bool:
        return bool(self.tiers) and allocation.shareable and allocation.access != "receive"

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

    def free_hidden(self, allocation: Allocation) -> None:
        if self.hidden:
            self.hidden.pool.release(allocation.tables["hidden"])
            allocation.hidden_end = 0

    def free(self, allocation: Allocation) -> None:
        """Give back all of a sequence's blocks. No step in flight may use them."""
        self._unpin_copies(allocation)
        for form, group in self.groups.items():
            group.pool.release(allocation.tables[form])
        allocation.hidden_end, allocation.full_blocks, allocation.lossy = 0, -1, False

    def purge(self, key: bytes) -> None:
        """Forget a block and every block that descends from it. Call `purge_orphan_snapshots` after the last."""
        for group in self.groups.values():
            group.pool.purge(key)

    def purge_orphan_snapshots(self) -> None:
        if self.recurrent:
            for key in self.recurrent.pool.cached_keys():
                if not self.pool.find([key]):
                    self.recurrent.pool.forget(key)

    def evict_idle(self) -> None:
        for group in self.groups.values():
            group.pool.evict_idle()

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
        if allocation.new_snapshot:
            self.groups["snapshot"].pool.release(allocation.new_snapshot)
            allocation.new_snapshot = None
