"""Layer groups. The layers of a group keep one kind of state, so they share a pool, a block table and a prefix rule."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple, get_args

from kvrelay.cache.keys import Form, TokenChain
from kvrelay.cache.pool import BlockPool, BlockTable
from kvrelay.cache.ranges import BlockRanges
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
    """One sequence's blocks in every layer group. Only this package writes it."""

    tokens: TokenChain
    prompt_length: int
    max_length: int
    """The most tokens whose state the sequence may come to hold."""
    access: Access
    prefills: bool
    """Whether this worker is to compute the prompt, or some of its layers."""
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
    reuse_points: set[int] = field(default_factory=set)
    """Later prompts are expected to share this one up to these positions, so the end state of each is cached."""
    offloaded_points: set[int] = field(default_factory=set)
    window_held: BlockRanges = field(default_factory=BlockRanges)
    """These entries of the window table name blocks of its own, and not the scratch block."""
    window_retained: range = range(0)
    """These window blocks are not freed as the sequence advances, because it may have to go back to them."""
    copy_sources: dict[Form, tuple[BlockTable, int]] = field(default_factory=dict)
    """The next step starts by copying each of these pinned blocks to that index of the group's table."""
    new_snapshots: dict[int, BlockTable] = field(default_factory=dict)
    """A step that ends at one of these positions copies the recurrent state to that block."""
    lossy: bool = False
    """Whether its blocks hold anything that a lossy codec brought, or that was computed on that."""

    @property
    def shareable(self) -> bool:
        """Whether its new blocks enter the prefix cache and the tiers."""
        return self.may_share and not self.lossy


class LayerGroup:
    """A group with one block for each `block_tokens` tokens. As it is, it serves full-attention layers."""

    form: Form = "kv"

    def __init__(self, blocks: int, block_tokens: int) -> None:
        self.pool = BlockPool(blocks)
        self._block_tokens = block_tokens

    def prompt_blocks(self, blocks: int) -> int:
        """Return about how many of the group's blocks a prefill of this many takes."""
        return blocks

    def growth(self, allocation: Allocation, max_blocks: int) -> int:
        """Return how many more of the group's blocks a sequence takes as it decodes to this length."""
        return max_blocks - len(allocation.tables[self.form].blocks)

    def seal(self, allocation: Allocation, computed: int) -> None:
        """Put what the sequence has computed in the prefix cache."""
        table = allocation.tables[self.form]
        self.pool.seal(table, allocation.tokens.keys[table.sealed : computed // self._block_tokens])

    def keep_warm(self, keys: list[bytes], marked: int, seconds: float, owner: WarmOwner, now: float) -> None:
        self.pool.keep_warm(keys, marked, seconds, owner, now)

    def release(self, allocation: Allocation) -> None:
        self.pool.release(allocation.tables[self.form])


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
        """Return how many of these first blocks the sequence can reuse, as far as this group is concerned."""
        if allocation.hidden_need == "required" and len(keys) < self.pool.size:
            return len(self.pool.find(keys))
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
