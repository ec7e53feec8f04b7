"""A lower tier as a source for restores."""

import asyncio
import time
from collections.abc import Callable, Sequence

from kvrelay.cache.files import BlockBytes, BlockLabel
from kvrelay.cache.keys import BLOCK_TOKENS
from kvrelay.cache.tiers import Tier
from kvrelay.transport.fetcher import KVFetcher, Transfer
from kvrelay.transport.meter import LinkMeter


class TierFeed(KVFetcher):
    """One chain of blocks. As on a link, they land in buffers of their own, so a withdrawn read writes no page."""

    def __init__(
        self,
        tier: Tier,
        meter: LinkMeter,
        labels: Sequence[BlockLabel],
        on_read: Callable[[BlockLabel, BlockBytes], None],
    ) -> None:
        super().__init__(tier.name, meter)
        self._tier = tier
        self._labels = labels
        self._on_read = on_read
        self._reading: asyncio.Task[None] | None = None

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
                await asyncio.sleep(0)  # host memory never waits, and would hold up the running streams
        except Exception as error:  # whatever it was, the transfers must hear of it
            self.close(f"the {self.transport} cache failed: {error}")

    async def _read(self, transfer: Transfer) -> None:
        store, began_at = transfer.store, time.monotonic()
        labels = self._labels[transfer.start // BLOCK_TOKENS : transfer.end // BLOCK_TOKENS]
        size = store.whole_bytes_per_token * BLOCK_TOKENS
        self.meter.record_announcement(began_at)
        contents = await self._tier.read(labels, size)
        copying_at = time.monotonic()
        if transfer.number in self._transfers:
            for label, block, content in zip(labels, transfer.blocks, contents, strict=True):
                store.write_block(block, content)
                self._on_read(label, content)
            self.meter.record_cpu_time(size * len(labels), copying_s := time.monotonic() - copying_at)
            self._worked_s += copying_s
            await store.blocks_written()
        self.meter.record_arrival(size * len(labels), began_at)
        transfer.wire_bytes = size * len(labels)
        self._end(transfer.number, None)
