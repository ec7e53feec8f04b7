"""Reads blocks from the host or disk tier, behind the same interface as a link to a peer."""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Sequence
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from kvrelay.cache.files import BlockBytes, BlockLabel
from kvrelay.cache.keys import BLOCK_TOKENS
from kvrelay.cache.pages import PageStore
from kvrelay.cache.resume import KEY_TAGS, state_key
from kvrelay.cache.tiers import Tier
from kvrelay.engine.events import OpenTier
from kvrelay.engine.storage import CacheStorage
from kvrelay.transport.fetcher import KVFetcher, Transfer
from kvrelay.transport.meter import LinkMeter

KV_FETCH_BYTES = 32 << 20
"""A fetch is shared out among the reads in flight, and each read needs several blocks to be worth its thread."""


class _Read(NamedTuple):
    """A transfer's blocks `first` to `end - 1`."""

    transfer: Transfer
    first: int
    end: int
    asked_at: float


class TierReader(KVFetcher):
    """Reads one chain of blocks. The tier's threads write the pages, each block only once it has been checked."""

    def __init__(
        self, tier: Tier, meter: LinkMeter, opened: OpenTier, storage: CacheStorage, keeps_contents: bool
    ) -> None:
        """With `keeps_contents`, the reader keeps what it reads, for promotion to a faster tier."""
        super().__init__(tier.name, meter)
        self.tier = tier
        self.opened = opened
        self._labels = [label for key in opened.keys if (label := tier.label(key))]
        """This lacks the chain's end if a promotion has evicted that since the scheduler chose the tier."""
        self._contents: dict[BlockLabel, BlockBytes] | None = {} if keeps_contents else None
        if self._contents is not None and not storage.kv.bytes_per_token:  # Such blocks are empty, and are never read.
            self._contents |= {label: np.empty(0, np.uint8) for label in self._labels if label.form == "full"}
        self._storage = storage
        self._reads: deque[_Read] = deque()
        self._writing: set[threading.Lock] = set()
        """Each read in flight has a lock, which it holds while it writes a block."""
        self._last_block_at = 0.0
        self._readers: list[asyncio.Task[None]] = []

    @property
    def last_arrival_at(self) -> float:
        return max(self._last_block_at, self.meter.last_arrival_at)

    def blocks_read(self) -> list[tuple[BlockLabel, BlockBytes]]:
        """Return the blocks that have been read and kept, in the chain's order, and then its end state."""
        contents = self._contents or {}
        end_state = [label for label in contents if label.form in KEY_TAGS]
        return [(label, contents[label]) for label in [*self._labels, *end_state] if label in contents]

    def fetch(self, transfer: Transfer) -> None:
        transfer.number = next(self._numbers)
        self._transfers[transfer.number] = transfer
        count = self.tier.blocks_per_read(len(transfer.blocks), transfer.store.whole_bytes_per_token * BLOCK_TOKENS)
        began_at = time.monotonic()
        self.meter.record_announcement(began_at)
        self._reads += (
            _Read(transfer, first, min(first + count, len(transfer.blocks)), began_at)
            for first in range(0, len(transfer.blocks), count)
        )
        self._readers = [reader for reader in self._readers if not reader.done()]
        while len(self._readers) < self.tier.reads_in_flight:
            self._readers.append(asyncio.create_task(self._read_all()))

    def withdraw(self, transfer: Transfer) -> None:
        """Wait for the blocks that are being copied right now. Later writes see that the transfer is gone."""
        self._transfers.pop(transfer.number, None)
        for lock in self._writing:
            with lock:
                pass

    def close(self, reason: str) -> None:
        self.problem = reason
        for transfer in list(self._transfers.values()):
            if transfer.number in self._transfers:
                self.withdraw(transfer)
                transfer.on_end(transfer, reason)

    def _kv_fetch_bytes(self, store: PageStore) -> int:
        return KV_FETCH_BYTES

    async def _read_all(self) -> None:
        try:
            while self._reads:
                if (read := self._reads.popleft()).transfer.number in self._transfers:
                    await self._read(read)
                    await asyncio.sleep(0)  # A read from host memory never yields, and would hold up the streams.
        except Exception as error:  # Whatever the error is, the restore must hear of it.
            self.close(f"the {self.transport} cache failed: {error}")

    def _labels_of(self, read: _Read) -> list[BlockLabel]:
        transfer = read.transfer
        if transfer.form == "snapshot":
            key = self.opened.keys[-1]
            return [BlockLabel(state_key(key, "snapshot"), key, "snapshot")]
        offset = transfer.start // BLOCK_TOKENS
        if offset + read.end > len(self._labels):
            raise OSError("it was evicted meanwhile")
        chain = self._labels[offset + read.first : offset + read.end]
        if transfer.form != "window":
            return chain
        return [
            label if label.form == "kv" else BlockLabel(state_key(label.key, "window"), label.key, "window")
            for label in chain
        ]

    async def _read(self, read: _Read) -> None:
        transfer, store = read.transfer, read.transfer.store
        first, copying_s = read.first, 0.0
        for _, run in groupby(self._labels_of(read), attrgetter("form")):
            labels = list(run)
            copying_s += await self._read_alike(transfer, labels, transfer.blocks[first : first + len(labels)])
            first += len(labels)
        if transfer.number not in self._transfers:
            return
        block_bytes = store.whole_bytes_per_token * BLOCK_TOKENS
        self.meter.record_cpu_time(block_bytes * (read.end - read.first), copying_s)
        self._worked_s += copying_s
        await store.blocks_written()
        transfer.wire_bytes += block_bytes * (read.end - read.first)
        if transfer.wire_bytes == block_bytes * len(transfer.blocks):
            self.meter.record_arrival(transfer.wire_bytes, read.asked_at)
            self._end(transfer.number, None)

    async def _read_alike(self, transfer: Transfer, labels: list[BlockLabel], blocks: Sequence[int]) -> float:
        """Write stored blocks of one form to these blocks of the pool. Return the CPU time that copying took."""
        form, lock, copying_s = labels[0].form, threading.Lock(), 0.0

        def write(index: int, content: BlockBytes) -> bool:
            nonlocal copying_s
            began_s = time.thread_time()
            own = self._storage.layers_in(transfer.form, content) if form == "kv" else content
            with lock:
                if transfer.number not in self._transfers:
                    return False
                transfer.store.write_block(blocks[index], own)
            if self._contents is not None:
                self._contents[labels[index]] = content.copy()
            copying_s += time.thread_time() - began_s
            self._last_block_at = time.monotonic()
            return True

        self._writing.add(lock)
        try:
            await self.tier.read(labels, self._storage.block_bytes(form), write)
        finally:
            self._writing.remove(lock)
        return copying_s
