"""Which blocks a lower tier holds, and which goes next. No tensors or files live here."""

import heapq
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from math import log2

from kvrelay.cache.keys import Form

NO_PARENT = bytes(32)


@dataclass(slots=True, eq=False)
class TreeNode:
    parent: bytes
    form: Form
    size: int
    worth: float = 0.0
    children: set[bytes] = field(default_factory=set)


class BlockTree:
    """Every block's predecessor is here too, so only the end of a chain is ever evicted.

    Time is counted in bytes written or used. A chain is worth the time of its last use, plus half of the tier's
    capacity for each doubling of what a byte of it would cost to rebuild, and the one worth least goes first.
    """

    def __init__(self, capacity: int, on_change: Callable[[bytes, TreeNode, bool], None]) -> None:
        """`on_change` is told of each block that comes or goes."""
        self.capacity = capacity
        self.limit = capacity
        """The size that `add` keeps to. It is below the capacity while the tier's disk is short of space."""
        self.size = 0
        self.entries: dict[bytes, TreeNode] = {}
        self._on_change = on_change
        self._clock = 0
        self._ends: list[tuple[float, bytes]] = []  # a heap, with stale items
        self._tidy_at = 64

    def matched_blocks(self, keys: Sequence[bytes]) -> int:
        """How many of a chain's blocks are here."""
        return bisect_left(keys, True, key=lambda key: key not in self.entries)

    def add(self, key: bytes, parent: bytes, form: Form, size: int, cost: float = 1.0) -> bool:
        """False if it is here already, its predecessor is not, or nothing but its own chain could make room."""
        if key in self.entries or (parent != NO_PARENT and parent not in self.entries):
            return False
        while self.size + size > self.limit:
            if not self._evict(sparing=parent):
                return False
        self.entries[key] = entry = TreeNode(parent, form, size)
        self.size += size
        if parent != NO_PARENT:
            self.entries[parent].children.add(key)
        self.touch(key, cost)
        self._on_change(key, entry, True)
        return True

    def touch(self, key: bytes, cost: float) -> None:
        """The chain that ends here was used. Earlier blocks inherit that as the later ones go."""
        entry = self.entries[key]
        self._clock += entry.size
        entry.worth = max(entry.worth, self._clock + self.capacity / 2 * log2(cost))
        self._list(key, entry)

    def remove(self, key: bytes) -> None:
        """This block, if it is here, and all that follow from it."""
        for _ in self.removal_steps(key):
            pass

    def removal_steps(self, key: bytes) -> Iterator[None]:
        """Do what `remove` does, one block at each step. The tree may be used and changed between steps."""
        stack = [key]
        while stack:
            entry = self.entries.get(stack[-1])
            if entry is None:
                stack.pop()
            elif entry.children:
                stack += entry.children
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
            while self._ends:
                worth, key = item = heapq.heappop(self._ends)
                if key == sparing:
                    spared.append(item)
                elif self._is_current(worth, key):
                    self._drop(key)
                    return True
            return False
        finally:
            for item in spared:
                heapq.heappush(self._ends, item)

    def _drop(self, key: bytes) -> None:
        entry = self.entries.pop(key)
        self.size -= entry.size
        if parent := self.entries.get(entry.parent):
            parent.children.remove(key)
            parent.worth = max(parent.worth, entry.worth)
            self._list(entry.parent, parent)
        self._on_change(key, entry, False)

    def _list(self, key: bytes, entry: TreeNode) -> None:
        if not entry.children:
            heapq.heappush(self._ends, (entry.worth, key))
        if len(self._ends) > self._tidy_at:
            self._ends = list({item for item in self._ends if self._is_current(*item)})
            heapq.heapify(self._ends)
            self._tidy_at = 2 * len(self._ends) + 64

    def _is_current(self, worth: float, key: bytes) -> bool:
        entry = self.entries.get(key)
        return entry is not None and entry.worth == worth and not entry.children
