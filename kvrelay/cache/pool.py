"""Who holds which block, and which blocks can be found again by their content. No tensors live here."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field


@dataclass(eq=False)
class BlockTable:
    """One sequence's blocks in order. The first `sealed` are full, may be shared, and are never written."""

    blocks: list[int] = field(default_factory=list)
    sealed: int = 0
    last_key: bytes | None = None


class BlockPool:
    """Each block is empty, held by leases, or idle: unheld but still findable, until its turn to be evicted."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.on_change: Callable[[bytes, bool], None] = lambda key, findable: None
        self._empty: list[int] = []
        self._never_used = 0  # the first such block, and all after it
        self._holders: Counter[int] = Counter()
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._block_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}
        self._parent_of: dict[bytes, bytes | None] = {}
        self._children_of: dict[bytes | None, set[bytes]] = {}

    @property
    def held(self) -> int:
        return len(self._holders)

    @property
    def idle(self) -> int:
        return len(self._idle)

    @property
    def available(self) -> int:
        return self.size - self.held

    def findable_keys(self) -> list[bytes]:
        return list(self._block_of)

    def evict_idle(self) -> None:
        while self._idle:
            self._empty.append(self._evict())

    def find(self, keys: Iterable[bytes]) -> list[int]:
        """The blocks of the longest known prefix. Changes nothing."""
        found = []
        for key in keys:
            if key not in self._block_of:
                break
            found.append(self._block_of[key])
        return found

    def lease(self, keys: Sequence[bytes], count: int, leaving: int = 0) -> BlockTable | None:
        """`count` blocks that start with the known prefix, or None if fewer than `leaving` would remain."""
        found = self.find(keys)
        shared = sum(block in self._holders for block in found)
        if count - shared + leaving > self.available:
            return None
        lease = BlockTable(found, len(found), keys[len(found) - 1] if found else None)
        for block in found:
            self._hold(block)
        self.grow(lease, count)
        return lease

    def share(self, lease: BlockTable) -> BlockTable:
        """Another hold on its sealed blocks."""
        for block in (blocks := lease.blocks[: lease.sealed]):
            self._hold(block)
        return BlockTable(blocks, lease.sealed, lease.last_key)

    def purge(self, key: bytes) -> None:
        """Forget this block and all that follow from it. Those that are held are emptied when they are released."""
        doomed = [key]
        for found in doomed:
            doomed += self._children_of.get(found, ())
            self.forget(found)

    def forget(self, key: bytes) -> None:
        """This block alone, if it is known."""
        if key in self._block_of:
            self._unlist(key)
            self.on_change(key, False)

    def grow(self, lease: BlockTable, count: int) -> bool:
        """Extend the lease to `count` blocks, evicting as needed; or change nothing and return False."""
        if count - len(lease.blocks) > self.available:
            return False
        while len(lease.blocks) < count:
            block = self._empty.pop() if self._empty else self._fresh_block()
            self._hold(block)
            lease.blocks.append(block)
        return True

    def seal(self, lease: BlockTable, keys: Iterable[bytes]) -> None:
        """Make the lease's next blocks, now full, findable under `keys`.

        Where another block already has the key, this one takes it over: then the prefix is not evicted
        from under the blocks that this lease goes on to seal.
        """
        for key in keys:
            block = lease.blocks[lease.sealed]
            lease.sealed += 1
            if key in self._block_of:
                self._unlist(key)
            self._parent_of[key] = lease.last_key
            self._children_of.setdefault(lease.last_key, set()).add(key)
            lease.last_key = key
            self._block_of[key] = block
            self._key_of[block] = key
            self.on_change(key, True)

    def release(self, lease: BlockTable) -> None:
        """Give the blocks back. Releasing again does nothing."""
        # Last block first, so that a prefix outlives its continuations, which are useless without it.
        while lease.blocks:
            block = lease.blocks.pop()
            self._holders[block] -= 1
            if not self._holders[block]:
                del self._holders[block]
                if block in self._key_of:
                    self._idle[block] = None
                else:
                    self._empty.append(block)
        lease.sealed, lease.last_key = 0, None

    def _hold(self, block: int) -> None:
        self._holders[block] += 1
        self._idle.pop(block, None)

    def _fresh_block(self) -> int:
        if self._never_used == self.size:
            return self._evict()
        self._never_used += 1
        return self._never_used - 1

    def _evict(self) -> int:
        block, _ = self._idle.popitem(last=False)
        self.forget(self._key_of[block])
        return block

    def _unlist(self, key: bytes) -> None:
        block = self._block_of.pop(key)
        del self._key_of[block]
        parent = self._parent_of.pop(key)
        self._children_of[parent].remove(key)
        if not self._children_of[parent]:
            del self._children_of[parent]
        if block in self._idle:
            del self._idle[block]
            self._empty.append(block)
