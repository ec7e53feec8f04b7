"""The host-memory and disk tiers of the KV cache. They are used from one event loop, and never block it."""

import asyncio
import contextlib
import logging
import os
import sys
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import filterfalse
from pathlib import Path

import numpy as np

from kvrelay.cache.files import BlockBytes, BlockFiles, BlockLabel, aligned_bytes, size_on_disk
from kvrelay.cache.resume import state_key
from kvrelay.cache.tree import EVERY_LAYER, BlockTree, TreeNode
from kvrelay.results import TierName

log = logging.getLogger(__name__)

MAX_UNWRITTEN_BYTES = 512 << 20
HOST_READ_BYTES = 4 << 20
"""A read from host memory runs on the event loop, so it takes at most this much, or one block."""
MAX_KEPT_BUFFER_BYTES = 32 << 20
"""A reading thread keeps no larger buffer, because one snapshot may take over a GiB."""
EMPTY_BLOCK_BYTES = 512
"""A model with no full-attention layers has empty blocks. Each counts as about the size of its entry in the index."""
STEPS_PER_TURN = 256
"""A purge or a shrink lets the event loop run after this many blocks."""
SPACE_CHECK_EVERY_S = 0.5
WARN_EVERY_S = 60.0

OnBlock = Callable[[int, BlockBytes], bool]
"""This is given each block's index and bytes, which last only for the call. It returns whether to go on."""


def background_thread(name: str) -> ThreadPoolExecutor:
    """Return a thread of the lowest priority, to leave the CPU to the engine. Only Linux has per-thread priorities."""
    return ThreadPoolExecutor(1, name, lambda: sys.platform == "linux" and os.nice(19))


def yield_cpu() -> None:
    """Call this between blocks. Even a low-priority thread keeps a core for milliseconds once it has it."""
    os.sched_yield()


async def _run_cooperatively(steps: Iterable[None]) -> None:
    for count, _ in enumerate(steps, 1):
        if count % STEPS_PER_TURN == 0:
            await asyncio.sleep(0)


class Tier(ABC):
    name: TierName
    reads_in_flight = 1
    """A reader should keep this many reads going at once."""

    def __init__(self, capacity: int) -> None:
        self.tree = BlockTree(capacity, self._changed)
        self.contents: dict[bytes, BlockBytes] = {}
        """The blocks in memory: all of a host tier, and those that a disk tier has yet to write."""
        self.on_change: Callable[[bytes, bool], None] = lambda key, findable: None
        self.has_windows = False
        """Whether the model has windowed layers."""
        self.problem: str | None = None

    @abstractmethod
    def put(self, label: BlockLabel, content: BlockBytes, cost: float) -> None:
        """Store a block if the tree admits it. `cost` is its chain's recompute cost per byte; a first block's is 1."""

    @abstractmethod
    def blocks_per_read(self, count: int, size: int) -> int:
        """Return how many of `count` blocks, each of `size` bytes, one read should take."""

    @abstractmethod
    async def read(self, labels: Sequence[BlockLabel], size: int, on_block: OnBlock) -> None:
        """Pass these blocks to `on_block`, perhaps on another thread. Raise OSError if one is missing or damaged."""

    def touch(self, key: bytes, cost: float) -> None:
        self.tree.touch(key, cost)

    def findable_keys(self) -> list[bytes]:
        """Return the keys that `on_change` would have reported for all that the tier holds."""
        return [name for key, node in self.tree.entries.items() for name in self._names(key, node)]

    def label(self, key: bytes) -> BlockLabel | None:
        node = self.tree.entries.get(key)
        return BlockLabel(key, node.parent, node.form) if node else None

    async def purge(self, keys: Iterable[bytes]) -> None:
        """Remove these blocks and all their descendants."""
        await _run_cooperatively(step for key in keys for step in self.tree.removal_steps(key))

    async def maintain(self) -> None:  # noqa: B027
        """Do the tier's background work, if it has any, until cancelled."""

    async def flush(self) -> None:  # noqa: B027
        """Wait until every earlier write and removal has taken effect."""

    def close(self) -> None:  # noqa: B027
        """Release the tier's threads and files, if it has any."""

    def _changed(self, key: bytes, node: TreeNode, present: bool) -> None:
        if not present:
            self.contents.pop(key, None)
        for name in self._names(key, node):
            self.on_change(name, present)

    def _names(self, key: bytes, node: TreeNode) -> list[bytes]:
        return [key, state_key(key, "window")] if self.has_windows and node.form in EVERY_LAYER else [key]


class HostTier(Tier):
    name = "host"

    def put(self, label: BlockLabel, content: BlockBytes, cost: float) -> None:
        if self.tree.add(*label, len(content) or EMPTY_BLOCK_BYTES, cost):
            self.contents[label.key] = content

    def blocks_per_read(self, count: int, size: int) -> int:
        return max(1, HOST_READ_BYTES // size)

    async def read(self, labels: Sequence[BlockLabel], size: int, on_block: OnBlock) -> None:
        if any(self.label(label.key) != label for label in labels):
            raise OSError("it was evicted meanwhile")
        for index, label in enumerate(labels):
            if not on_block(index, self.contents[label.key]):
                return


class DiskTier(Tier):
    """One thread does all writes and deletes in order, so space is freed before it is reused and the cap holds."""

    name = "disk"
    reads_in_flight = 8

    def __init__(self, folder: Path, capacity: int) -> None:
        super().__init__(capacity)
        self.files = BlockFiles(folder)
        self._writer = background_thread("disk writer")
        self._reader = ThreadPoolExecutor(self.reads_in_flight, "disk reader")
        self._buffers = threading.local()
        """Each reading thread reuses its buffer, because faulting in new memory takes longer than reading into it."""
        self._dropping = asyncio.Lock()
        self._unwritten_bytes = 0
        self._shortage: str | None = None
        self._quiet_until = 0.0
        self._load_index()

    def put(self, label: BlockLabel, content: BlockBytes, cost: float) -> None:
        behind = self._unwritten_bytes > MAX_UNWRITTEN_BYTES
        if behind or not self.tree.add(*label, size_on_disk(len(content)), cost):
            return
        self.contents[label.key] = content
        self._unwritten_bytes += len(content)

        def write() -> None:
            yield_cpu()
            self.files.write(label, content)

        def written(writing: "asyncio.Future[None]") -> None:
            self._unwritten_bytes -= len(content)
            if not writing.cancelled() and (error := writing.exception()):
                self._report_problem(f"cannot write to {self.files.folder}: {error}")
                self.tree.remove(label.key)
            elif self.contents.get(label.key) is content:
                del self.contents[label.key]
                self.problem = self._shortage

        asyncio.wrap_future(self._writer.submit(write)).add_done_callback(written)

    def blocks_per_read(self, count: int, size: int) -> int:
        return -(-count // self.reads_in_flight)

    async def read(self, labels: Sequence[BlockLabel], size: int, on_block: OnBlock) -> None:
        """Call `on_block` on the thread that read and checked the block, while the block is still in the CPU cache."""
        unwritten = {label: self.contents[label.key] for label in labels if self._is_unwritten(label)}
        reading = labels[0]

        def read_files() -> None:
            nonlocal reading
            buffer, is_cold = self._own_buffer(size_on_disk(size)), None
            for index, reading in enumerate(labels):
                if (content := unwritten.get(reading)) is None:
                    if is_cold is None:  # Neighbouring blocks come and go together.
                        is_cold = self.files.is_cold(reading)
                    content = self.files.read(reading, size, buffer, is_cold)
                if not on_block(index, content):
                    return

        try:
            await asyncio.wrap_future(self._reader.submit(read_files))
        except OSError as error:
            async with self._dropping:  # One scan drops the blocks of the other reads that failed with this one.
                if self.label(reading.key) == reading:
                    self._report_problem(f"a block was dropped: {error}")
                    await self._drop_from_first_damage(reading)
            raise

    def touch(self, key: bytes, cost: float) -> None:
        super().touch(key, cost)
        if label := self.label(key):
            self._writer.submit(self.files.touch, label)

    async def maintain(self) -> None:
        while True:
            with contextlib.suppress(OSError):  # The folder may be deleted at any time.
                await self.fit_to_disk()
            await asyncio.sleep(SPACE_CHECK_EVERY_S)

    async def fit_to_disk(self) -> None:
        """Limit the cache to the space that its disk can spare, and evict what is over that limit."""
        # The writer works in order, so it measures the disk when exactly the blocks counted in `size` are on it.
        tree = self.tree
        size = tree.size
        spare = await asyncio.wrap_future(self._writer.submit(self.files.spare_bytes))
        tree.limit = max(0, min(tree.capacity, size + spare))
        shortage = None
        if tree.limit < tree.capacity and spare <= tree.limit // 100:
            shortage = f"the disk of {self.files.folder} is nearly full, so the cache is held below its size"
        if shortage != self._shortage:
            if shortage:
                self._report_problem(shortage)
            self.problem = self._shortage = shortage
        await _run_cooperatively(tree.shrinking_steps())

    async def flush(self) -> None:
        await asyncio.wrap_future(self._writer.submit(lambda: None))

    def close(self) -> None:
        self._reader.shutdown(wait=False)
        self._writer.shutdown()
        self.files.close()

    def _own_buffer(self, size: int) -> BlockBytes:
        if len(buffer := getattr(self._buffers, "bytes", np.empty(0, np.uint8))) < size:
            buffer = aligned_bytes(size)
            if size <= MAX_KEPT_BUFFER_BYTES:
                self._buffers.bytes = buffer
        return buffer[:size]

    async def _drop_from_first_damage(self, bad: BlockLabel) -> None:
        """Cut the chain at its first damaged file. Damage comes in groups, and each bad file fails a whole load."""
        chain = [bad]
        while earlier := self.label(chain[-1].parent):
            chain.append(earlier)
        suspects = [label for label in reversed(chain) if not self._is_unwritten(label)]
        first = await asyncio.wrap_future(self._reader.submit(next, filterfalse(self.files.is_intact, suspects), bad))
        self.tree.remove(first.key)

    def _is_unwritten(self, label: BlockLabel) -> bool:
        return label.key in self.contents and self.label(label.key) == label

    def _load_index(self) -> None:
        """Index the files on disk, least recently used first, so that a lowered cap keeps the most recent chains."""
        found: dict[bytes, tuple[BlockLabel, int]] = {}
        for _, label, size in sorted(self.files.scan()):
            if duplicate := found.pop(label.key, None):
                self.files.delete(duplicate[0])
            found[label.key] = label, size
        tried: set[bytes] = set()
        for key in found:
            chain, earlier = [], key
            while earlier in found and earlier not in tried:
                tried.add(earlier)
                chain.append(found[earlier])
                earlier = chain[-1][0].parent
            for label, size in reversed(chain):
                if not self.tree.add(*label, size_on_disk(size)):
                    self.files.delete(label)
            if key in self.tree.entries:
                self.tree.touch(key, 1.0)

    def _report_problem(self, problem: str) -> None:
        if not self.problem and time.monotonic() >= self._quiet_until:
            self._quiet_until = time.monotonic() + WARN_EVERY_S
            log.warning("The disk cache: %s", problem)
        self.problem = problem

    def _changed(self, key: bytes, node: TreeNode, present: bool) -> None:
        super()._changed(key, node, present)
        if not present:
            self._writer.submit(self.files.delete, BlockLabel(key, node.parent, node.form))
