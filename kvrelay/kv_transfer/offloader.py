"""Writes sealed blocks through to the host and disk tiers, in the background."""

import asyncio
from collections.abc import Sequence
from itertools import takewhile

import numpy as np
import torch
from torch import Tensor

from kvrelay.cache.files import BlockBytes, BlockLabel
from kvrelay.cache.keys import BLOCK_TOKENS, StoredForm
from kvrelay.cache.offload_pins import PinnedState
from kvrelay.cache.resume import state_key
from kvrelay.cache.segments import Segment, usable_blocks
from kvrelay.cache.tiers import Tier, background_thread, yield_cpu
from kvrelay.cache.tree import NO_PARENT
from kvrelay.engine.engine import Engine
from kvrelay.engine.events import Offload, OpenTier
from kvrelay.engine.storage import HiddenRows

BLOCKS_AT_ONCE = 16
MAX_QUEUED_HIDDEN_BYTES = 512 << 20
"""Past this, copying has fallen behind, and steps capture no more hidden states until it catches up."""


class Offloader:
    """A block is stored as hidden states where those are smaller and were captured, and otherwise as KV cache.

    That KV cache leaves out windowed layers. They and snapshots are stored only for the reuse points that steps reach.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._tiers = engine.tiers
        self._storage = engine.storage
        self._queue: asyncio.Queue[tuple[Offload, HiddenRows] | asyncio.Event] = asyncio.Queue()
        self._queued_hidden_blocks = 0
        self._copier = background_thread("offloader")
        self._count_queued(0)

    def submit(self, offload: Offload) -> None:
        captured = self._storage.captured_hidden.get(offload.job, {})
        rows = {block: captured.pop(block) for block in list(captured) if block < len(offload.keys)}
        self._count_queued(len(rows))
        self._queue.put_nowait((offload, rows))

    def promote(self, opened: OpenTier, blocks: list[tuple[BlockLabel, BlockBytes]]) -> None:
        """Put blocks that were read from a tier in the tiers that are faster."""
        cost = self._engine.scheduler.costs.relative_cost(len(opened.keys) * BLOCK_TOKENS, opened.segments)
        for tier in takewhile(lambda tier: tier.name != opened.tier, self._tiers):
            _drop_partial_segment(tier, opened.keys, opened.segments)
            for label, content in blocks:
                tier.put(label, content, cost)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as maintenance:
            for tier in self._tiers:
                maintenance.create_task(tier.maintain())
            while True:
                item = await self._queue.get()
                if isinstance(item, asyncio.Event):
                    item.set()
                else:
                    await self._offload(*item)

    async def purge(self, keys: Sequence[bytes]) -> None:
        """Remove these blocks and all that descend from them, including those that are still queued."""
        await self._wait_for_queue()
        for tier in self._tiers:
            await tier.purge(keys)
        await self.flush()

    async def flush(self) -> None:
        """Wait until everything that has been submitted is in the tiers."""
        await self._wait_for_queue()
        for tier in self._tiers:
            await tier.flush()

    def close(self) -> None:
        self._copier.shutdown(wait=False)
        for tier in self._tiers:
            tier.close()

    async def _wait_for_queue(self) -> None:
        reached = asyncio.Event()
        self._queue.put_nowait(reached)
        await reached.wait()

    def _count_queued(self, blocks: int) -> None:
        storage = self._storage
        self._queued_hidden_blocks += blocks
        keeps_up = self._queued_hidden_blocks * storage.block_bytes("hidden") < MAX_QUEUED_HIDDEN_BYTES
        storage.captures_hidden = storage.hidden_is_smaller and keeps_up

    async def _offload(self, offload: Offload, rows: HiddenRows) -> None:
        keys = offload.keys
        for tier in self._tiers:
            _drop_partial_segment(tier, keys, offload.segments)
        stored = {tier: tier.tree.matched_blocks(keys) for tier in self._tiers}
        for tier, count in stored.items():
            if count > offload.first:
                tier.touch(keys[count - 1], offload.cost)
        # A tier that has lost or refused the earlier blocks gets no later ones.
        least = offload.first
        if self._storage.hidden_is_smaller:
            # Host memory does not get the KV cache of blocks that are on disk. Reading them promotes the smaller form.
            least = max(least, stored[self._tiers[-1]])
        while stored := {tier: count for tier, count in stored.items() if least <= count < len(keys)}:
            start = min(stored.values())
            blocks = range(start, min(start + BLOCKS_AT_ONCE, len(keys)))
            await self._write(list(stored), offload, blocks, rows)
            stored = {tier: tier.tree.matched_blocks(keys) for tier in stored}
            least = blocks.stop
        for state in offload.end_states:
            await self._write_end_state(state, keys[state.block], offload.cost)
        self._count_queued(-len(rows))
        with self._engine.commands() as scheduler:
            scheduler.finish_offload(offload)

    async def _write(self, tiers: list[Tier], offload: Offload, blocks: range, rows: HiddenRows) -> None:
        keys, block_ids = offload.keys, offload.pinned.blocks
        reusable = () if offload.segments else blocks  # Another tier may hold another build of a segment.
        contents = {block: found for block in reusable if (found := self._in_memory(keys[block]))}
        missing = [block for block in blocks if block not in contents]
        copies = self._copier.submit(lambda: {b: self._copy(block_ids[b], rows.get(b, [])) for b in missing})
        contents |= await asyncio.wrap_future(copies)
        for block in blocks:
            form, content = contents[block]
            label = BlockLabel(keys[block], keys[block - 1] if block else NO_PARENT, form)
            # Hidden states take less room for the same work, where they are the smaller form.
            density = self._storage.smallest_block_bytes / len(content) if form == "kv" else 1.0
            for tier in tiers:
                tier.put(label, content, offload.cost * density)

    async def _write_end_state(self, state: PinnedState, parent: bytes, cost: float) -> None:
        label = BlockLabel(state_key(parent, state.form), parent, state.form)
        lacking = []
        for tier in self._tiers:
            if label.key in tier.tree.entries:
                tier.touch(label.key, cost)
            elif parent in tier.tree.entries and not tier.tree.has_state(parent, state.form):
                lacking.append(tier)
        if not lacking:
            return
        if found := self._in_memory(label.key):
            _, content = found
        else:
            pool = self._storage.pools[state.form]
            content = await asyncio.wrap_future(self._copier.submit(pool.read_block, state.pin.blocks[0]))
        for tier in lacking:
            tier.put(label, content, cost)

    def _in_memory(self, key: bytes) -> tuple[StoredForm, BlockBytes] | None:
        return next(((t.tree.entries[key].form, t.contents[key]) for t in self._tiers if key in t.contents), None)

    def _copy(self, block: int, rows: list[Tensor]) -> tuple[StoredForm, BlockBytes]:
        yield_cpu()
        if sum(part.shape[1] for part in rows) == BLOCK_TOKENS:
            with self._engine.model.kernels.copy_stream():  # The steps' stream would make it wait for those in flight.
                return "hidden", torch.cat(rows, dim=1).cpu().flatten().view(torch.uint8).numpy()
        storage = self._storage
        if not storage.kv.bytes_per_token:  # Every layer is windowed or recurrent, so the block only links a chain.
            return "full", np.empty(0, np.uint8)
        return "full" if storage.window_blocks else "kv", storage.kv.read_block(block)


def _drop_partial_segment(tier: Tier, keys: list[bytes], segments: Sequence[Segment]) -> None:
    """Remove what eviction has left of a compacted segment, so that blocks of another build do not complete it."""
    stored = tier.tree.matched_blocks(keys)
    if (usable := usable_blocks(segments, stored)) < stored:
        tier.tree.remove(keys[usable])
