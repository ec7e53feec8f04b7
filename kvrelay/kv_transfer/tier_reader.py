"""Reads blocks from the host or disk tier, behind the same interface as a link to a peer."""

import asyncio
import time

from kvrelay.cache.files import BlockBytes, BlockLabel
from kvrelay.cache.keys import BLOCK_TOKENS
from kvrelay.cache.tiers import Tier
from kvrelay.transport.fetcher import KVFetcher, Transfer
from kvrelay.transport.meter import LinkMeter


class TierReader(KVFetcher):
    """Reads one chain of blocks. Each lands in a buffer first, so a read that is withdrawn writes no page."""

    def __init__(self, tier: Tier, meter: LinkMeter, keys: list[bytes], keeps_contents: bool) -> None:
        """With `keeps_contents`, the reader keeps what it reads, for promotion to a faster tier."""
        super().__init__(tier.name, meter)
        self.tier = tier
        self.tokens = len(keys) * BLOCK_TOKENS
        self._labels = [label for key in keys if (label := tier.label(key))]
        self._contents: dict[BlockLabel, BlockBytes] | None = {} if keeps_contents else None
        self._reading: asyncio.Task[None] | None = None

    def blocks_read(self) -> list[tuple[BlockLabel, BlockBytes]]:
        """Return the blocks that have been read and kept, in the chain's order."""
        contents = self._contents or {}
        return [(label, contents[label]) for label in self._labels if label in contents]

    def fetch(self, transfer: Transfer) -> None:
        transfer.number = next(self._numbers)
        self._transfers[transfer.number] = transfer
        if self._reading is None or self._reading.done():
            self._reading = asyncio.create_task(self._read_all())

    def withdraw(self, transfer: Transfer) -> None:
        self._transfers.pop(transfer.number, None)

    def close(self, reason: str) -> None:
        self.problem = reason
        for number in list(self._transfers):
            self._end(number, reason)

    async def _read_all(self) -> None:
        try:
            while self._transfers:
                await self._read(next(iter(self._transfers.values())))
                await asyncio.sleep(0)  # A read from host memory never yields, and would hold up the running streams.
        except Exception as error:  # Whatever the error is, the restore must hear of it.
            self.close(f"the {self.transport} cache failed: {error}")

    async def _read(self, transfer: Transfer) -> None:
        store, began_at = transfer.store, time.monotonic()
        labels = self._labels[transfer.start // BLOCK_TOKENS : transfer.end // BLOCK_TOKENS]
        block_bytes = store.whole_bytes_per_token * BLOCK_TOKENS
        self.meter.record_announcement(began_at)
        contents = await self.tier.read(labels, block_bytes)
        copying_at = time.monotonic()
        if transfer.number in self._transfers:
            for block, content in zip(transfer.blocks, contents, strict=True):
                store.write_block(block, content)
            if self._contents is not None:
                self._contents.update(zip(labels, contents, strict=True))
            copying_s = time.monotonic() - copying_at
            self.meter.record_cpu_time(block_bytes * len(labels), copying_s)
            self._worked_s += copying_s
            await store.blocks_written()
        self.meter.record_arrival(block_bytes * len(labels), began_at)
        transfer.wire_bytes = block_bytes * len(labels)
        self._end(transfer.number, None)
