"""Times a link between two processes, with blocks allocated for the test, and checks every byte that it carries."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from statistics import median

import numpy as np
import torch
from torch import Tensor

from kvrelay.cache.keys import BLOCK_TOKENS, Form
from kvrelay.cache.pages import LayerState, PageStore
from kvrelay.errors import LinkError
from kvrelay.results import TransferResult
from kvrelay.timing import best_s
from kvrelay.transport.agent import TransferAgent
from kvrelay.transport.buffers import HostBuffer
from kvrelay.transport.deadlines import payload_deadline
from kvrelay.transport.fetcher import Transfer
from kvrelay.transport.inbound import InboundLink
from kvrelay.transport.interfaces import interface_rate
from kvrelay.transport.outbound import OfferedBlocks, RateLimiter
from kvrelay.transport.rdma import is_rdma, rails_rate
from kvrelay.transport.ucx import Ucx
from kvrelay.transport.wire import MAX_PAYLOAD_BYTES, Identity, Peer

IDENTITY = Identity("speed test", "", "", "")
TIME_BUDGET_S = 1.0
MAX_TRIES = 15


class _Layout:
    """The blocks that a test moves, at each end. It is the `KVSource` of the offer that has the layout's name."""

    def __init__(self, store: PageStore, source_blocks: list[int], receiver_blocks: list[int]) -> None:
        self.watchers: set[Callable[[], None]] = set()
        self.source_blocks, self.receiver_blocks = source_blocks, receiver_blocks
        self._store = store

    def offered_blocks(self, form: Form) -> OfferedBlocks:
        tokens = len(self.source_blocks) * BLOCK_TOKENS
        return OfferedBlocks(self._store, self.source_blocks, [tokens] * len(self._store.layers), tokens)


class SpeedTest:
    """One end of a test. Both ends generate the same random pattern, so the receiver knows what must arrive."""

    def __init__(
        self,
        states: Sequence[LayerState],
        largest: int,
        rate_limiter: RateLimiter,
        secret: bytes,
        shares_pool: bool = False,
    ) -> None:
        """This may fill gigabytes, so call it off the event loop."""
        self._block_bytes = BLOCK_TOKENS * sum(state.bytes_per_token for state in states)
        blocks = -(-largest // self._block_bytes)
        size = max((blocks + 1) * self._block_bytes, MAX_PAYLOAD_BYTES)
        rng = np.random.default_rng(0)
        self._pattern = rng.bit_generator.random_raw(size // 8 + 1).view(np.uint8)[:size]
        self._buffer = HostBuffer(size)
        self._store = PageStore(states, blocks + 1, torch.device("cpu"), shared=shares_pool)
        self._layouts = {
            "paged": _Layout(self._store, rng.permutation(blocks).tolist(), rng.permutation(blocks).tolist()),
            "runs": _Layout(self._store, list(range(blocks)), list(range(blocks))),
        }
        self._agent = TransferAgent(IDENTITY, secret, self._layouts.get, rate_limiter, self._buffer)
        if shares_pool:
            self._agent.share_pool(self._store)

    async def offer(self, name: str, host: str, ucx: Ucx | None) -> Peer:
        await asyncio.to_thread(self._fill)
        return await self._agent.start(name, host, ucx)

    async def connect(self, name: str, host: str, ucx: Ucx | None, source: Peer) -> None:
        await self._agent.start(name, host, ucx)
        self._source_name = source.worker
        self._name = name
        self._between_hosts = source.host != host
        self._link = await self._agent.link_to(source)

    async def measure(self, size: int) -> list[TransferResult]:
        """Time `size` bytes from the mapped pool if there is one, and then through the pipe in every layout."""
        link, pools = self._link, self._link.mapped
        copy_s = await asyncio.to_thread(self._memcpy_s, size)
        results = [await self._time_blocks("paged", size, copy_s)] if pools else []
        link.use_pools(None)
        try:
            results.append(await self._time_contiguous(size, copy_s))
            return results + [await self._time_blocks(layout, size, copy_s) for layout in self._layouts]
        finally:
            link.use_pools(pools)

    def cancel(self) -> None:
        self._agent.close()

    def _memcpy_s(self, size: int) -> float:
        return best_s(lambda: np.copyto(self._buffer.get(0, size), self._pattern[:size]), tries=5)

    async def _time_contiguous(self, size: int, copy_s: float) -> TransferResult:
        received = self._buffer.get(0, size)
        await asyncio.to_thread(received.fill, 0)
        seconds = await _median_s(lambda: self._link.probe(size))
        intact = await asyncio.to_thread(np.array_equal, received, self._pattern[:size])
        return self._result("contiguous", size, seconds, size / copy_s, intact)

    async def _time_blocks(self, layout: str, size: int, copy_s: float) -> TransferResult:
        """The size is rounded up to whole blocks."""
        blocks = -(-size // self._block_bytes)
        await asyncio.to_thread(lambda: [layer.zero_() for layer in self._store.layers])
        seconds = await _median_s(lambda: self._fetch(self._link, layout, blocks))
        intact = await asyncio.to_thread(self._pages_intact, self._layouts[layout], blocks)
        return self._result(layout, blocks * self._block_bytes, seconds, size / copy_s, intact)

    def _result(
        self, layout: str, size: int, seconds: float, memcpy_bytes_per_s: float, intact: bool
    ) -> TransferResult:
        if not intact:
            raise LinkError(f"{size} bytes over {self._link.transport} did not arrive as they were sent")
        return TransferResult(
            source=self._source_name,
            target=self._name,
            transport=self._link.transport,
            layout=layout,
            bytes=size,
            seconds=seconds,
            bytes_per_s=size / seconds,
            memcpy_bytes_per_s=memcpy_bytes_per_s,
            link_bytes_per_s=self._link_rate(),
        )

    def _link_rate(self) -> float | None:
        if is_rdma(self._link.transport):
            return rails_rate()
        return interface_rate(self._agent.host) if self._between_hosts else None

    async def _fetch(self, link: InboundLink, layout: str, blocks: int) -> None:
        """Fetch the first `blocks` blocks in parts, as a restore does."""
        problems: asyncio.Queue[str | None] = asyncio.Queue()
        count = link.blocks_per_fetch(self._store, "kv")
        for first in range(0, blocks, count):
            part = self._layouts[layout].receiver_blocks[first : min(first + count, blocks)]
            tokens = (first * BLOCK_TOKENS, (first + len(part)) * BLOCK_TOKENS)
            transfer = Transfer(layout, "kv", *tokens, self._store, part, lambda _, why: problems.put_nowait(why))
            transfer.on_write = lambda _: None  # The test's blocks have no other use.
            link.fetch(transfer)
        for _ in range(0, blocks, count):
            async with payload_deadline(count * self._block_bytes, link.close):
                problem = await problems.get()
            if problem:
                raise LinkError(problem)

    def _fill(self) -> None:
        self._buffer.put(0, self._pattern)
        for layer, pattern in zip(self._store.layers, self._patterned_layers(), strict=True):
            layer.view(torch.uint8).copy_(pattern)

    def _pages_intact(self, layout: _Layout, blocks: int) -> bool:
        received, sent = layout.receiver_blocks[:blocks], layout.source_blocks[:blocks]
        return all(
            torch.equal(layer.view(torch.uint8)[received], pattern[sent])
            for layer, pattern in zip(self._store.layers, self._patterned_layers(), strict=True)
        )

    def _patterned_layers(self) -> list[Tensor]:
        shapes = [layer.view(torch.uint8).shape for layer in self._store.layers]
        sizes = [shape.numel() for shape in shapes]
        parts = torch.from_numpy(self._pattern[: sum(sizes)]).split(sizes)
        return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]


async def _median_s(move: Callable[[], Awaitable[object]]) -> float:
    times: list[float] = []
    while len(times) < MAX_TRIES and sum(times) < TIME_BUDGET_S:
        started = time.perf_counter()
        await move()
        times.append(time.perf_counter() - started)
    return median(times)
