"""Layer groups. The layers of a group keep one kind of state, so they share a pool, a block table and a prefix rule."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple, get_args

from kvrelay.cache.keys import Form, TokenChain
from kvrelay.cache.pool import BlockPool, BlockTable
from kvrelay.cache.segments import Segment
from kvrelay.cache.warm import WarmOwner

Access = Literal["compute", "receive", "read"]
"""How a sequence first uses its blocks: it computes a prompt, receives one from a peer, or reads a cached prefix."""
HiddenNeed = Literal["if smaller", "wanted", "required"]
"""Whether a prompt's hidden states are kept. `required` also recomputes a cached prefix that lacks them."""


class BlockCopy(NamedTuple):
    group: Form
    source: int
    target: int


@dataclass(eq=False, slots=True)
class Allocation:
    """One sequence's blocks in every layer group. Only the KV cache manager and its groups write it."""

    tokens: TokenChain
    prompt_length: int
    access: Access
    hidden_need: HiddenNeed
    may_share: bool
    first_unscored: int | None = None
    """Prompt logprobs still need the logits from this position on, so no cache may supply those positions."""
    segments: tuple[Segment, ...] = ()
    """The sequence's first blocks hold these compacted segments. Such a sequence keeps no hidden states."""
    tables: dict[Form, BlockTable] = field(default_factory=lambda: {form: BlockTable() for form in get_args(Form)})
    full_blocks: int = -1
    """The groups have been asked to seal this many blocks."""
    offloaded_blocks: int = 0
    hidden_end: int = 0
    """The hidden-state table holds this many tokens, or will once they are computed."""
    snapshot_points: tuple[int, ...] = ()
    """A prefill chunk ends at each of these positions, so that a snapshot can be taken there."""
    copy_sources: dict[Form, tuple[BlockTable, int]] = field(default_factory=dict)
    """The next step starts by copying each of these pinned blocks to that index of the group's table."""
    new_snapshot: BlockTable | None = None
    """The step in flight ends by copying the recurrent state to this block."""
    lossy: bool = False
    """Whether its blocks hold anything that a lossy codec brought, or that was computed on that."""

    @property
    def shareable(self) -> bool:
        """Whether its new blocks enter the prefix cache and the tiers."""
        return self.may_share and not self.lossy


class LayerGroup:
    """A group with one block for each `block_tokens` tokens. As it is, it serves attention layers.

    Sliding-window layers are in the same group as full-attention layers, and keep the blocks behind their window.
    """

    form: Form = "kv"

    def __init__(self, blocks: int, block_tokens: int) -> None:
        self.pool = BlockPool(blocks)
        self._block_tokens = block_tokens

    def prefix_hit(self, allocation: Allocation, keys: list[bytes]) -> int:
        """Return how many of these first blocks the sequence can reuse, as far as this group is concerned."""
        return len(self.pool.find(keys))

    def seal(self, allocation: Allocation, computed: int) -> None:
        """Put what the sequence has computed in the prefix cache."""
        table = allocation.tables[self.form]
        self.pool.seal(table, allocation.tokens.keys[table.sealed : computed // self._block_tokens])

    def keep_warm(self, keys: list[bytes], marked: int, seconds: float, owner: WarmOwner, now: float) -> None:
        self.pool.keep_warm(keys, marked, seconds, owner, now)


class HiddenStateGroup(LayerGroup):
    """The hidden states of prompts, which a peer can be sent in place of KV cache.

    Hidden states exist only while a layer runs, so a step captures them then or never. Keeping them is optional:
    a sequence that finds no room goes without.
    """

    form = "hidden"

    def __init__(self, blocks: int, block_tokens: int, smaller_than_kv: bool) -> None:
        super().__init__(blocks, block_tokens)
        self.smaller_than_kv = smaller_than_kv

    def prefix_hit(self, allocation: Allocation, keys: list[bytes]) -> int:
        if allocation.hidden_need == "required" and len(keys) < self.pool.size:
            return super().prefix_hit(allocation, keys)
        return len(keys)

    def allocate(self, allocation: Allocation, keys: list[bytes], computed: int) -> None:
        """Hold the cached hidden states of `keys`. If those reach `computed`, add room for the rest of the prompt."""
        if allocation.access == "receive" or (allocation.hidden_need == "if smaller" and not self.smaller_than_kv):
            return
        end = len(self.pool.find(keys)) * self._block_tokens
        if end == computed and allocation.access == "compute":
            end = allocation.prompt_length
        count = -(-end // self._block_tokens)
        if self.pool.fits(keys, count):
            allocation.tables["hidden"] = self.pool.allocate(keys, count)
            allocation.hidden_end = end

    def seal(self, allocation: Allocation, computed: int) -> None:
        super().seal(allocation, min(computed, allocation.hidden_end))


class RecurrentGroup(LayerGroup):
    """Recurrent layers, whose state has a fixed size. Each sequence works in one block, which is called its slot.

    That state cannot be cut at a token. So a prefix is reusable only up to a block at whose end a snapshot was taken,
    and the snapshot is cached under that block's key.
    """

    form = "snapshot"

    @property
    def has_room(self) -> bool:
        """Whether there is room for one more slot, and for the snapshot that it starts from."""
        return self.pool.available >= 2

    def prefix_hit(self, allocation: Allocation, keys: list[bytes]) -> int:
        return next((count for count in range(len(keys), 0, -1) if self.pool.find([keys[count - 1]])), 0)

    def allocate(self, allocation: Allocation, keys: list[bytes]) -> None:
        """Give a sequence a slot that starts from the snapshot at the end of `keys`."""
        if keys and allocation.access == "read":
            allocation.tables["snapshot"] = self.pool.allocate(keys[-1:], 1)
            return
        if keys:
            allocation.copy_sources["snapshot"] = self.pool.allocate(keys[-1:], 1), 0
        allocation.tables["snapshot"] = self.pool.allocate([], 1)

    def plan_snapshot(self, allocation: Allocation, end: int) -> BlockCopy | None:
        """Return the copy that takes a snapshot after a step that ends at `end`, if one is wanted there."""
        if end < allocation.prompt_length and end not in allocation.snapshot_points:
            return None
        allocation.new_snapshot = self._block_for_snapshot(allocation, end)
        if allocation.new_snapshot is None:
            return None
        return BlockCopy("snapshot", allocation.tables["snapshot"].blocks[0], allocation.new_snapshot.blocks[0])

    def seal(self, allocation: Allocation, computed: int) -> None:
        if allocation.new_snapshot:
            self.pool.seal(allocation.new_snapshot, [self._key_at(allocation, computed)])

    def keep_warm(self, keys: list[bytes], marked: int, seconds: float, owner: WarmOwner, now: float) -> None:
        """A prefix needs only its last snapshot, so earlier ones are left to expire."""
        marked_keys = [key for key in keys[:marked] if self.pool.find([key])][-1:]
        used_keys = [key for key in keys[marked:] if key in self.pool.warm.keys][-1:]
        self.pool.keep_warm(marked_keys + used_keys, len(marked_keys), seconds, owner, now)

    def accept_snapshot(self, allocation: Allocation, computed: int) -> None:
        """Cache the snapshot that a peer wrote to the slot, and give the sequence a new slot that starts from it."""
        if new_slot := self._block_for_snapshot(allocation, computed):
            received, allocation.tables["snapshot"] = allocation.tables["snapshot"], new_slot
            self.pool.seal(received, [self._key_at(allocation, computed)])
            allocation.copy_sources["snapshot"] = received, 0

    def _block_for_snapshot(self, allocation: Allocation, end: int) -> BlockTable | None:
        """Return an empty block, unless no snapshot can be taken at `end` or one is cached already."""
        if not (end and allocation.shareable) or end % self._block_tokens:
            return None
        previous_end = end - self._block_tokens
        if previous_end > allocation.prompt_length:  # Only the latest snapshot of an answer is kept.
            self.pool.forget(self._key_at(allocation, previous_end))
        keys = [self._key_at(allocation, end)]
        if not self.pool.fits(keys, 1):
            return None
        table = self.pool.allocate(keys, 1)
        if table.sealed:
            self.pool.release(table)  # Holding the cached snapshot has made it the most recently used.
            return None
        return table

    def _key_at(self, allocation: Allocation, end: int) -> bytes:
        return allocation.tokens.keys[end // self._block_tokens - 1]
