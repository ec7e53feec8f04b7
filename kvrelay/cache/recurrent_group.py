"""The layer group of recurrent layers, whose state has a fixed size."""

from kvrelay.cache.groups import Allocation, BlockCopy, LayerGroup
from kvrelay.cache.resume import ResumeRule
from kvrelay.cache.warm import WarmOwner


class RecurrentGroup(LayerGroup):
    """Each sequence works in one block, which is called its slot. It gets that once it has any recurrent state.

    That state cannot be cut at a token. So a prefix is reusable only up to a block at whose end a snapshot was taken,
    and the snapshot is cached under that block's key. A sequence that starts from a snapshot keeps it pinned until its
    first step has copied it, since a restore that fails may leave the slot half written.
    """

    form = "snapshot"

    def __init__(self, slots: int, rule: ResumeRule) -> None:
        super().__init__(slots, rule.block_tokens)
        self._rule = rule

    def fits(self, allocation: Allocation, hit: list[bytes], start: int) -> bool:
        source = self._snapshot_of(hit)
        return self.pool.fits(source, len(source) + int(self._needs_slot(allocation, hit, start)))

    def allocate(self, allocation: Allocation, hit: list[bytes], start: int) -> None:
        """`start` is the number of blocks that the sequence has once a tier has supplied what it can."""
        if source := self._snapshot_of(hit):
            allocation.copy_sources["snapshot"] = self.pool.allocate(source, 1), 0
        if self._needs_slot(allocation, hit, start):
            allocation.tables["snapshot"] = self.pool.allocate([], 1)

    def is_out_of_slots(self, allocation: Allocation, length: int) -> bool:
        """Return whether a sequence of this length reaches its first fold, and finds every slot taken."""
        return not self.pool.available and self._lacks_slot(allocation, length)

    def grow(self, allocation: Allocation, length: int) -> None:
        """Give a sequence of this length its slot, if it has come to need one. One must be available."""
        if self._lacks_slot(allocation, length):
            allocation.tables["snapshot"] = self.pool.allocate([], 1)

    def lend(self, allocation: Allocation) -> None:
        """Let a peer read the snapshot that a sequence would start from. The sequence takes no step to copy it."""
        if "snapshot" in allocation.copy_sources:
            self.release(allocation)
            allocation.tables["snapshot"], _ = allocation.copy_sources.pop("snapshot")

    def plan_snapshot(self, allocation: Allocation, end: int) -> BlockCopy | None:
        """Return the copy that takes a snapshot after a step that ends at `end`, if one is wanted there."""
        if not (
            self._can_cache(allocation, end) and (end >= allocation.prompt_length or end in allocation.reuse_points)
        ):
            return None
        if end not in allocation.new_snapshots:
            # The last token is not known yet if a step in flight samples it, or if it is a draft.
            if end <= allocation.tokens.length and self.pool.refresh(self._key_at(allocation, end)):
                return None
            if previous := self._previous_in_answer(allocation, end):
                self.pool.demote(previous)
            if not self.pool.available:
                return None
            allocation.new_snapshots[end] = self.pool.allocate([], 1)
        return BlockCopy("snapshot", allocation.tables["snapshot"].blocks[0], allocation.new_snapshots[end].blocks[0])

    def finish_step(self, allocation: Allocation, computed: int) -> None:
        """Cache the snapshot that the step took. One that was planned after a rejected draft is taken later."""
        if taken := allocation.new_snapshots.pop(computed, None):
            if allocation.shareable:
                self.pool.seal(taken, [self._key_at(allocation, computed)])
                if previous := self._previous_in_answer(allocation, computed):
                    self.pool.forget(previous)
            self.pool.release(taken)

    def seal(self, allocation: Allocation, computed: int) -> None:
        """A slot is never cached while steps write it."""

    def keep_warm(self, keys: list[bytes], marked: int, seconds: float, owner: WarmOwner, now: float) -> None:
        """A prefix needs only its last snapshot, so earlier ones are left to expire."""
        marked_keys = [key for key in keys[:marked] if key in self.pool][-1:]
        used_keys = [key for key in keys[marked:] if key in self.pool.warm.keys][-1:]
        self.pool.keep_warm(marked_keys + used_keys, len(marked_keys), seconds, owner, now)

    def accept_snapshot(self, allocation: Allocation, computed: int) -> None:
        """Cache the snapshot that a restore wrote to the slot, and give the sequence a new slot that starts from it."""
        if outdated := allocation.copy_sources.pop("snapshot", None):
            self.pool.release(outdated[0])
        if not self._can_cache(allocation, computed) or self.pool.refresh(key := self._key_at(allocation, computed)):
            return
        received = allocation.tables["snapshot"]
        if allocation.access == "read":
            self.pool.seal(received, [key])
        elif self.pool.available:
            allocation.tables["snapshot"] = self.pool.allocate([], 1)
            self.pool.seal(received, [key])
            allocation.copy_sources["snapshot"] = received, 0

    def release(self, allocation: Allocation) -> None:
        super().release(allocation)
        while allocation.new_snapshots:
            self.pool.release(allocation.new_snapshots.popitem()[1])

    def _snapshot_of(self, hit: list[bytes]) -> list[bytes]:
        return hit[-1:] if self._rule.has_snapshot(len(hit) * self._block_tokens) else []

    def _lacks_slot(self, allocation: Allocation, length: int) -> bool:
        return not allocation.tables["snapshot"].blocks and self._needs_slot_at(allocation, length)

    def _needs_slot(self, allocation: Allocation, hit: list[bytes], start: int) -> bool:
        if allocation.access == "read":
            return start > len(hit) and self._rule.has_snapshot(start * self._block_tokens)
        return self._needs_slot_at(allocation, allocation.tokens.length)

    def _needs_slot_at(self, allocation: Allocation, length: int) -> bool:
        """A stream asks for room only once for each block, so it needs its slot for all of the block that it is in."""
        return self._rule.has_snapshot(min(length + -length % self._block_tokens, allocation.max_length))

    def _can_cache(self, allocation: Allocation, end: int) -> bool:
        return not end % self._block_tokens and allocation.shareable and self._rule.has_snapshot(end)

    def _previous_in_answer(self, allocation: Allocation, end: int) -> bytes | None:
        """Return the key of the snapshot that one at `end` replaces. Only the latest one of an answer is kept."""
        previous = end - self._block_tokens
        return self._key_at(allocation, previous) if previous > allocation.prompt_length else None

    def _key_at(self, allocation: Allocation, end: int) -> bytes:
        return allocation.tokens.keys[end // self._block_tokens - 1]
