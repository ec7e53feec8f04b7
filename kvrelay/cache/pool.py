"""The block pool: reference counts, the prefix cache's index, and LRU eviction. It holds no tensors."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from kvrelay.cache.warm import WarmKeys, WarmOwner

WARM_SHARE = 0.5
"""At most this share of a pool's blocks is warm."""


@dataclass(eq=False, slots=True)
class BlockTable:
    """One holder's blocks in order. The first `sealed` are full, may be shared, and are never written again."""

    blocks: tuple[int, ...] = ()
    sealed: int = 0
    last_key: bytes | None = None


class BlockPool:
    """Each block is empty, held by block tables, or idle. An idle block is unheld but cached, until it is evicted.

    A warm block is evicted only when no other block is idle. It counts as available like any idle block.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self.on_change: Callable[[bytes, bool], None] = lambda key, cached: None
        """The pool calls this when a key enters or leaves the prefix cache."""
        self.warm = WarmKeys(int(size * WARM_SHARE))
        """Only the pool changes this."""
        self._empty: list[int] = []
        self._first_unused = 0
        self._references: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()  # The least recently used block is first.
        self._idle_warm: OrderedDict[int, None] = OrderedDict()
        self._block_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}
        self._parent_of: dict[bytes, bytes | None] = {}
        self._children_of: dict[bytes | None, set[bytes]] = {}

    @property
    def held(self) -> int:
        return len(self._references)

    @property
    def idle(self) -> int:
        return len(self._idle) + len(self._idle_warm)

    @property
    def available(self) -> int:
        return self.size - len(self._references)

    @property
    def ever_used(self) -> int:
        """Blocks are first used in ascending order, so none from this number on has been."""
        return self._first_unused

    def __contains__(self, key: bytes) -> bool:
        return key in self._block_of

    def cached_keys(self) -> list[bytes]:
        return list(self._block_of)

    def find(self, keys: Iterable[bytes]) -> list[int]:
        """Return the blocks of the longest cached prefix. The look-up has no side effects."""
        found = []
        for key in keys:
            if key not in self._block_of:
                break
            found.append(self._block_of[key])
        return found

    def fits(self, keys: Sequence[bytes], count: int) -> bool:
        """Return whether `allocate` would succeed. A cached block that is already held takes no more room."""
        shared = sum(block in self._references for block in self.find(keys))
        return count - shared <= self.available

    def allocate(self, keys: Sequence[bytes], count: int) -> BlockTable:
        """Return a table of `count` blocks that starts with the cached prefix of `keys`. The blocks must fit."""
        found = self.find(keys)
        table = self.pin(tuple(found))
        table.sealed, table.last_key = len(found), keys[len(found) - 1] if found else None
        fitted = self.grow(table, count)
        assert fitted
        return table

    def pin(self, blocks: tuple[int, ...]) -> BlockTable:
        """Return a new table of blocks that are held or cached already, which keeps them until it is released."""
        for block in blocks:
            self._references[block] = self._references.get(block, 0) + 1
            self._idle.pop(block, None)
        if self._idle_warm:
            for block in blocks:
                self._idle_warm.pop(block, None)
        return BlockTable(blocks)

    def grow(self, table: BlockTable, count: int) -> bool:
        """Extend a table to `count` blocks, evicting as needed. If they do not fit, change nothing and return False."""
        needed = count - len(table.blocks)
        if needed > self.available:
            return False
        # Ascending order keeps neighbouring blocks in runs, which a link sends without packing.
        new = sorted([self._empty.pop() if self._empty else self._unused_block() for _ in range(needed)])
        self._references.update(dict.fromkeys(new, 1))
        table.blocks += tuple(new)
        return True

    def is_shared(self, table: BlockTable, indices: range) -> bool:
        """Return whether another table holds any of these blocks too."""
        return any(self._references[table.blocks[index]] > 1 for index in indices)

    def replace(self, table: BlockTable, indices: range) -> bool:
        """Exchange some unsealed blocks for empty ones. If the pool has no room, change nothing and return False."""
        new, old = BlockTable(), BlockTable(table.blocks[indices.start : indices.stop])
        if not self.grow(new, len(indices)):
            return False
        table.blocks = table.blocks[: indices.start] + new.blocks + table.blocks[indices.stop :]
        self.release(old)
        return True

    def seal(self, table: BlockTable, keys: Iterable[bytes]) -> None:
        """Put the table's next blocks, which are now full, in the prefix cache under `keys`.

        If another block already has a key, the table's block takes it over. The table holds that block, so the
        prefix cannot be evicted from under the blocks that the table seals later.
        """
        for key in keys:
            self.cache(table.blocks[table.sealed], key, table.last_key)
            table.sealed += 1
            table.last_key = key

    def cache(self, block: int, key: bytes, parent: bytes | None = None) -> None:
        """Put one held block in the prefix cache. Purging `parent` purges it too."""
        if key in self._block_of:
            self._unindex(key)
        self._parent_of[key] = parent
        self._children_of.setdefault(parent, set()).add(key)
        self._block_of[key] = block
        self._key_of[block] = key
        self.on_change(key, True)

    def release(self, table: BlockTable, evict_first: bool = False) -> None:
        """Give a table's blocks back. Releasing it again does nothing."""
        # The last block becomes idle first, so that a prefix is evicted after the blocks that depend on it.
        warm = self.warm.keys
        for block in table.blocks if evict_first else reversed(table.blocks):
            if others := self._references.pop(block) - 1:
                self._references[block] = others
            elif block not in self._key_of:
                self._empty.append(block)
            elif self._key_of[block] in warm:
                self._idle_warm[block] = None
            else:
                self._idle[block] = None
                if evict_first:
                    self._idle.move_to_end(block, last=False)
        table.blocks, table.sealed, table.last_key = (), 0, None

    def refresh(self, key: bytes) -> bool:
        """Make a key's block the most recently used, and return whether it is cached."""
        if key in self._block_of:
            self._requeue(key, self._idle_warm if key in self.warm.keys else self._idle)
        return key in self._block_of

    def demote(self, key: bytes) -> None:
        """If a key's block is idle and not warm, make it the next to be evicted."""
        if (block := self._block_of.get(key)) is not None and block in self._idle:
            self._idle.move_to_end(block, last=False)

    def keep_warm(self, keys: Sequence[bytes], marked: int, seconds: float, owner: WarmOwner, now: float) -> None:
        """Record a use of a chain. Its first `marked` blocks are warm for `seconds`, and warm ones start anew."""
        self.cool(now)
        for index in reversed(range(len(keys))):
            key = keys[index]
            if key in self._block_of and (index < marked or key in self.warm.keys):
                self.warm.refresh(key, owner, seconds if index < marked else 0.0, now)
                self._requeue(key, self._idle_warm)
        for key in self.warm.pop_excess():
            self._requeue(key, self._idle)

    def cool(self, now: float) -> None:
        """Return the warm blocks whose time has passed to the ordinary eviction order, as if they were just used."""
        for key in self.warm.pop_expired(now):
            self._requeue(key, self._idle)

    def forget(self, key: bytes) -> None:
        """Take one key out of the prefix cache, if it is there. A held block is emptied when it is released."""
        if key in self._block_of:
            self._unindex(key)
            self.warm.discard(key)
            self.on_change(key, False)

    def purge(self, key: bytes) -> None:
        """Forget a key and every key that descends from it."""
        doomed = [key]
        for found in doomed:
            doomed += self._children_of.get(found, ())
            self.forget(found)

    def evict_idle(self) -> None:
        while self.idle:
            self._empty.append(self._evict())

    def _unused_block(self) -> int:
        if self._first_unused == self.size:
            return self._evict()
        self._first_unused += 1
        return self._first_unused - 1

    def _evict(self) -> int:
        block, _ = (self._idle or self._idle_warm).popitem(last=False)
        self.forget(self._key_of[block])
        return block

    def _unindex(self, key: bytes) -> None:
        block = self._block_of.pop(key)
        del self._key_of[block]
        parent = self._parent_of.pop(key)
        self._children_of[parent].remove(key)
        if not self._children_of[parent]:
            del self._children_of[parent]
        if self._take_idle(block):
            self._empty.append(block)

    def _requeue(self, key: bytes, idle: OrderedDict[int, None]) -> None:
        """If the key's block is idle, make it the most recently used of these."""
        block = self._block_of[key]
        if self._take_idle(block):
            idle[block] = None

    def _take_idle(self, block: int) -> bool:
        """Take a block out of the eviction order, and return whether it was there."""
        if block in self._idle:
            del self._idle[block]
        elif block in self._idle_warm:
            del self._idle_warm[block]
        else:
            return False
        return True
