"""A model, its pool and its batcher, stepped for as long as there is work."""

import asyncio
from collections.abc import Callable, Iterable
from concurrent.futures import Executor

from torch import Tensor

from kvrelay.cache.keys import KeyChain, blocks_for
from kvrelay.cache.pages import PageStore
from kvrelay.cache.pool import BlockPool
from kvrelay.engine.batcher import CHUNK_TOKENS, Batcher, Work
from kvrelay.engine.job import Job, JobEvent
from kvrelay.engine.runner import run_step
from kvrelay.engine.sequence import Purpose, Sequence
from kvrelay.models.decoder import Decoder, LayerWatcher


class Engine:
    """All bookkeeping is on the event loop and only arithmetic is off it, so nothing here needs a lock."""

    def __init__(self, model: Decoder, pool_tokens: int, chunk_tokens: int = CHUNK_TOKENS) -> None:
        self.model = model
        self.pool = BlockPool(blocks_for(pool_tokens))
        self.store = PageStore(model.states, self.pool.size, model.kernels.device)
        self.batcher = Batcher(self.pool, chunk_tokens)
        self._changed = asyncio.Event()

    def sequence(self, job: Job, purpose: Purpose, emit: Callable[[JobEvent], None]) -> Sequence:
        return Sequence(job, purpose, KeyChain(repr(self.model.fingerprint), job.tenant), emit)

    def submit(self, sequence: Sequence) -> None:
        self.batcher.submit(sequence)
        self._changed.set()

    def resume(self, sequence: Sequence, restored: int, sampled_elsewhere: Iterable[int]) -> None:
        self.batcher.resume(sequence, restored, sampled_elsewhere)
        self._changed.set()

    def release(self, sequence: Sequence) -> None:
        self.batcher.release(sequence)
        self._changed.set()

    def step(self) -> bool:
        """Run one step on this thread, for use without an event loop. False if there was nothing to do."""
        if step := self.batcher.plan():
            self.batcher.commit(step, run_step(self.model, self.store, step, None))
        return bool(step)

    async def run(self, compute: Executor) -> None:
        loop = asyncio.get_running_loop()
        while True:
            self._changed.clear()
            if not (step := self.batcher.plan()):
                await self._changed.wait()
                continue
            outcomes = await loop.run_in_executor(compute, run_step, self.model, self.store, step, _watcher(step))
            self.batcher.commit(step, outcomes)
            # The tokens go out first: once the next step starts, it competes with this thread for the core.
            await asyncio.sleep(0)


def _watcher(step: list[Work]) -> LayerWatcher | None:
    watched = [(work.sequence.on_layer_written, work.end) for work in step if work.sequence.on_layer_written]
    loop = asyncio.get_running_loop()

    def tell(layer: int, _hidden: Tensor) -> None:
        for callback, end in watched:
            loop.call_soon_threadsafe(callback, layer, end)

    return tell if watched else None
