"""The index and eviction order of a host or disk tier. It holds no tensors and does no I/O."""

import heapq
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from math import log2

from kvrelay.cache.keys import StoredForm
from kvrelay.cache.resume import KEY_TAGS, EndForm, ResumeRule, state_key

NO_PARENT = bytes(32)
EVERY_LAYER: tuple[StoredForm, ...] = ("kv", "hidden")
"""A block in one of these forms gives the windowed layers too."""


@dataclass(slots=True, eq=False)
class TreeNode:
    parent: bytes
    form: StoredForm
    size: int
    priority: float = 0.0
    children: set[bytes] = field(default_factory=set)


class BlockTree:
    """A prefix tree of blocks. A block's parent is always in the tree, so only leaves are evicted.

    A block's windowed layers and the snapshot at its end are children of that block, under their `state_key`.

    Eviction is LRU weighted by cost, on a clock that counts the bytes written or used. A leaf's priority is the time
    of its last use, plus half of the tier's capacity for each doubling of the cost of recomputing a byte of its chain
    of blocks. The leaf with the lowest priority is evicted first.
    """

    def __init__(self, capacity: int, on_change: Callable[[bytes, TreeNode, bool], None]) -> None:
        """`on_change(key, node, present)` is called for each block that is added or removed."""
        self.capacity = capacity
        self.limit = capacity
        """The size that `add` keeps to. It is below the capacity while the tier's disk is short of space."""
        self.size = 0
        self.blocks = 0
        """This many of the entries are blocks of a chain, and not parts of an end state."""
        self.entries: dict[bytes, TreeNode] = {}
        self._on_change = on_change
        self._clock = 0
        self._leaves: list[tuple[float, bytes]] = []  # This heap of (priority, key) may hold stale items.
        self._compact_at = 64

    def matched_blocks(self, keys: Sequence[bytes]) -> int:
        """Return how many leading blocks of a chain are in the tree."""
        return bisect_left(keys, True, key=lambda key: key not in self.entries)

    def resumable_blocks(self, keys: Sequence[bytes], rule: ResumeRule) -> int:
        """Return the length of a chain's longest prefix that is in the tree together with its end state."""
        return rule.resumable_blocks(keys[: self.matched_blocks(keys)], self.has_state)

    def has_state(self, key: bytes, form: EndForm) -> bool:
        """Return whether the tree has the windowed layers of one of its blocks, or the snapshot at its end."""
        return state_key(key, form) in self.entries or (form == "window" and self.entries[key].form in EVERY_LAYER)

    def add(self, key: bytes, parent: bytes, form: StoredForm, size: int, cost: float = 1.0) -> bool:
        """Add a block. Return False if it is present, its parent is absent, or it does not fit beside its ancestors."""
        if key in self.entries or (parent != NO_PARENT and parent not in self.entries):
            return False
        if size > self.limit:  # One snapshot can be larger than a tier, which must not be emptied for it.
            return False
        while self.size + size > self.limit:
            if not self._evict(sparing=parent):
                return False
        self.entries[key] = node = TreeNode(parent, form, size)
        self.size += size
        if form not in KEY_TAGS:
            self.blocks += 1
        if parent != NO_PARENT:
            self.entries[parent].children.add(key)
        self.touch(key, cost)
        self._on_change(key, node, True)
        return True

    def touch(self, key: bytes, cost: float) -> None:
        """Record a use of the chain that ends at `key`. Each parent inherits the priority when its child is removed."""
        node = self.entries[key]
        self._clock += node.size
        node.priority = max(node.priority, self._clock + self.capacity / 2 * log2(cost))
        self._push_if_leaf(key, node)

    def remove(self, key: bytes) -> None:
        """Remove a block, if it is present, and all its descendants."""
        for _ in self.removal_steps(key):
            pass

    def removal_steps(self, key: bytes) -> Iterator[None]:
        """Do what `remove` does, one block at each step. The tree may be used and changed between steps."""
        stack = [key]
        while stack:
            node = self.entries.get(stack[-1])
            if node is None:
                stack.pop()
            elif node.children:
                stack += node.children
            else:
                self._drop(stack.pop())
            yield

    def shrinking_steps(self) -> Iterator[None]:
        """Evict one block at each step, until the tree is within its limit."""
        while self.size > self.limit and self._evict(sparing=NO_PARENT):
            yield

    def _evict(self, sparing: bytes) -> bool:
        spared = []
        try:
            while self._leaves:
                priority, key = item = heapq.heappop(self._leaves)
                if key == sparing:
                    spared.append(item)
                elif self._is_current(priority, key):
                    self._drop(key)
                    return True
            return False
        finally:
            for item in spared:
                heapq.heappush(self._leaves, item)

    def _drop(self, key: bytes) -> None:
        node = self.entries.pop(key)
        self.size -= node.size
        if node.form not in KEY_TAGS:
            self.blocks -= 1
        if parent := self.entries.get(node.parent):
            parent.children.remove(key)
            parent.priority = max(parent.priority, node.priority)
            self._push_if_leaf(node.parent, parent)
        self._on_change(key, node, False)

    def _push_if_leaf(self, key: bytes, node: TreeNode) -> None:
        if not node.children:
            heapq.heappush(self._leaves, (node.priority, key))
        if len(self._leaves) > self._compact_at:
            self._leaves = list({item for item in self._leaves if self._is_current(*item)})
            heapq.heapify(self._leaves)
            self._compact_at = 2 * len(self._leaves) + 64

    def _is_current(self, priority: float, key: bytes) -> bool:
        node = self.entries.get(key)
        return node is not None and node.priority == priority and not node.children
