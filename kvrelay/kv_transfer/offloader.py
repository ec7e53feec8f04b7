"""Writes each block through to the lower tiers as it is sealed, behind the engine's back."""

import asyncio
from collections.abc import Awaitable, Callable
from collections.abc import Sequence as Items
from functools import partial

import torch
from torch import Tensor

from kvrelay.cache.files import BlockBytes, BlockLabel
from kvrelay.cache.keys import BLOCK_TOKENS, Form
from kvrelay.cache.pages import PageStore
from kvrelay.cache.pool import BlockPool, BlockTable
from kvrelay.cache.tiers import Tier, background_thread, yield_cpu
from kvrelay.cache.tree import NO_PARENT
from kvrelay.engine.sequence import Sequence
from kvrelay.routing.costs import ComputeCosts

BLOCKS_AT_ONCE = 16
MOST_WAITING_BYTES = 512 << 20
"""Of hidden states. Past that, copying has fallen behind, and no more are saved until it catches up."""

Rows = dict[int, list[Tensor]]
"""For each block, the inputs of its layers as [layer, token, hidden_size], in as many parts as it took steps."""


class Offloader:
    """A worker writes only what it computes, with its prefix. State from a peer is in that peer's tiers."""

    def __init__(self, tiers: Items[Tier], pool: BlockPool, store: PageStore, hidden: PageStore) -> None:
        self.tiers = tiers
        """Fastest first."""
        self.block_bytes: dict[Form, int] = {
            "kv": store.whole_bytes_per_token * BLOCK_TOKENS,
            "hidden": hidden.bytes_per_token * BLOCK_TOKENS,
        }
        self._keeps_hidden = bool(tiers) and 0 < self.block_bytes["hidden"] < self.block_bytes["kv"]
        self.smaller_bytes = self.block_bytes["hidden" if self._keeps_hidden else "kv"]
        self._pool = pool
        self._store = store
        self._tasks: asyncio.Queue[Callable[[], Awaitable[None]]] = asyncio.Queue()
        self._waiting_bytes = 0
        self._copier = background_thread("archive")

    def wants_hidden(self, sequence: Sequence) -> bool:
        return self._keeps_hidden and sequence.archives and self._waiting_bytes < MOST_WAITING_BYTES

    def note(self, sequence: Sequence, costs: ComputeCosts) -> None:
        """Its sealed blocks are to be kept. They stay held until they have been copied."""
        first, end = sequence.archived, sequence.lease.sealed
        if not (sequence.archives and end > first):
            return
        rows = {block: sequence.hidden_rows.pop(block) for block in list(sequence.hidden_rows) if block < end}
        sequence.archived = end
        keys, cost = sequence.keys.keys(sequence.tokens, 0, end), costs.relative_cost(len(sequence.tokens))
        self._waiting_bytes += len(rows) * self.block_bytes["hidden"]
        self._tasks.put_nowait(partial(self._keep, keys, first, self._pool.share(sequence.lease), rows, cost))

    async def run(self, on_released: Callable[[], None]) -> None:
        async with asyncio.TaskGroup() as maintenance:
            for tier in self.tiers:
                maintenance.create_task(tier.maintain())
            while True:
                await (await self._tasks.get())()
                on_released()

    async def purge(self, keys: Items[bytes]) -> None:
        """Remove these blocks and all that follow from them, those still on their way included."""
        await self._caught_up()
        for tier in self.tiers:
            await tier.purge(keys)
        await self.settled()

    async def settled(self) -> None:
        await self._caught_up()
        for tier in self.tiers:
            await tier.flush()

    def close(self) -> None:
        self._copier.shutdown(wait=False)
        for tier in self.tiers:
            tier.close()

    async def _caught_up(self) -> None:
        reached = asyncio.Event()

        async def mark() -> None:
            reached.set()

        self._tasks.put_nowait(mark)
        await reached.wait()

    async def _keep(self, keys: list[bytes], first: int, lease: BlockTable, rows: Rows, cost: float) -> None:
        try:
            depths = {tier: tier.tree.matched_blocks(keys) for tier in self.tiers}
            for tier, depth in depths.items():
                if depth > first:
                    tier.touch(keys[depth - 1], cost)
            # A tier that has lost or refused the earlier blocks gets no later ones. Nor does host memory get the
            # larger form of what is on disk: that comes up when it is read.
            least = max(first, depths[self.tiers[-1]] * self._keeps_hidden)
            while depths := {tier: depth for tier, depth in depths.items() if least <= depth < len(keys)}:
                blocks = range(start := min(depths.values()), min(start + BLOCKS_AT_ONCE, len(keys)))
                await self._write(list(depths), keys, blocks, lease, rows, cost)
                depths, least = {tier: tier.tree.matched_blocks(keys) for tier in depths}, blocks.stop
        finally:
            self._waiting_bytes -= len(rows) * self.block_bytes["hidden"]
            self._pool.release(lease)

    async def _write(
        self, tiers: list[Tier], keys: list[bytes], blocks: range, lease: BlockTable, rows: Rows, cost: float
    ) -> None:
        kept = {block: found for block in blocks if (found := self._in_memory(keys[block]))}
        missing = [block for block in blocks if block not in kept]
        copies = self._copier.submit(lambda: {b: self._copy(lease.blocks[b], rows.get(b, [])) for b in missing})
        kept |= await asyncio.wrap_future(copies)
        for block in blocks:
            form, content = kept[block]
            label = BlockLabel(keys[block], keys[block - 1] if block else NO_PARENT, form)
            for tier in tiers:
                tier.put(label, content, cost * self.smaller_bytes / len(content))

    def _in_memory(self, key: bytes) -> tuple[Form, BlockBytes] | None:
        return next(((t.tree.entries[key].form, t.contents[key]) for t in self.tiers if key in t.contents), None)

    def _copy(self, block: int, rows: list[Tensor]) -> tuple[Form, BlockBytes]:
        yield_cpu()
        if sum(part.shape[1] for part in rows) == BLOCK_TOKENS:
            return "hidden", torch.cat(rows, dim=1).cpu().flatten().view(torch.uint8).numpy()
        return "kv", self._store.read_block(block)
