"""A model in one or more versions, its pool and its batcher, stepped for as long as there is work."""

import asyncio
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from operator import mul
from typing import NamedTuple, TypeVar

from kvrelay.cache.keys import KeyChain, blocks_for
from kvrelay.cache.pool import BlockPool
from kvrelay.cache.tiers import Tier
from kvrelay.engine.calibration import calibrate
from kvrelay.engine.executor import Executor, amounts, by_version
from kvrelay.engine.forking import take_over
from kvrelay.engine.graphs import PagedModel
from kvrelay.engine.hidden import HiddenCache
from kvrelay.engine.scheduler import Scheduler
from kvrelay.engine.sequence import Purpose, Sequence, State, Work
from kvrelay.engine.snapshots import USUAL_SLOTS, Snapshots
from kvrelay.engine.turns import over_allowance
from kvrelay.kernels.batch import Span
from kvrelay.kv_transfer.offloader import Offloader
from kvrelay.models.model import Model
from kvrelay.protocol.job import Job, JobEvent
from kvrelay.routing.chunks import chunk_within, streams_go_first
from kvrelay.routing.costs import CHUNK_TOKENS, GPU_CHUNK_TOKENS, ComputeCosts, corrected
from kvrelay.routing.fitting import PriceFit

COST_MEMORY_S = 1.0
PURGED_AT_ONCE = 256
FIRST_GUESS_LOGIT_S = 3e-8
"""Sampling takes about this long for each entry of the vocabulary, with costly options."""

Result = TypeVar("Result")


class RunningStep(NamedTuple):
    began_at: float
    predicted_s: float


class Engine:
    """All bookkeeping is on the event loop and only arithmetic is off it, so nothing here needs a lock."""

    costs: ComputeCosts
    """Set by `calibrate`, and corrected by every step of `run`."""

    def __init__(
        self,
        model: Model,
        pool_tokens: int,
        chunk_tokens: int | None = None,
        tpot_s: float | None = None,
        tiers: Iterable[Tier] = (),
        snapshot_slots: int = USUAL_SLOTS,
    ) -> None:
        chunk_tokens = chunk_tokens or (CHUNK_TOKENS if model.kernels.device.type == "cpu" else GPU_CHUNK_TOKENS)
        if model.immovable:  # each step computes the whole sequence, so a prompt in chunks would only take longer
            chunk_tokens, tpot_s = model.spec.max_positions, None
        self.pool = BlockPool(blocks_for(pool_tokens))
        self.store = model.new_pool(self.pool.size + 1)  # the last block is scratch
        self.hidden = HiddenCache(model, self.store, self.pool.size)
        self.snapshots = Snapshots(model, self.pool, snapshot_slots)
        forking = partial(take_over, pool=self.pool, store=self.store, hidden=self.hidden)
        self.batcher = Scheduler(self.pool, self.hidden, self.snapshots, chunk_tokens, self._on_sealed, forking)
        self.offloader = Offloader(list(tiers), self.pool, self.store, self.hidden.store)
        scratch = Span([self.pool.size], 0, 1, self.snapshots.pool.size)
        self.runner = Executor(model, self.store, self.snapshots.store, self.hidden, self.offloader, scratch)
        self._chunk_tokens = chunk_tokens
        self._tpot_s = tpot_s
        self._changed = asyncio.Event()
        self.running_step: RunningStep | None = None
        self._progressed_at = time.monotonic()
        self._fit = PriceFit()
        self._turn = asyncio.Lock()
        """Held from planning a step to its end."""

    @property
    def model(self) -> Model:
        """The version that it got last. All have the same shape."""
        return next(reversed(self.runner.versions.values())).model

    def calibrate(self) -> None:
        [paged] = self.runner.versions.values()
        paged.record()
        self.costs = calibrate(self.model, paged, self.store, self._chunk_tokens)

    async def between_steps(self, compute: ThreadPoolExecutor, action: Callable[[], Result]) -> Result:
        """Every stream waits for it. Once it has begun, even a caller that is cancelled does."""
        async with self._turn:
            running = asyncio.get_running_loop().run_in_executor(compute, action)
            try:
                return await asyncio.shield(running)
            finally:
                await asyncio.wait([running])

    async def adopt(self, model: Model, compute: ThreadPoolExecutor) -> None:
        """Serve this version too."""
        paged = PagedModel(model, self.runner.pages)
        if self.store.device.type == "cuda":
            await self.between_steps(compute, partial(paged.record, block=self.pool.size))
        self.runner.versions[model.fingerprint.weights] = paged

    async def retire(self, is_wanted: Callable[[str], bool]) -> list[str]:
        """Drop the versions that are neither wanted nor in use, though never the last, and say which."""
        versions, retired = self.runner.versions, list[str]()
        if len(versions) == 1 or all(map(is_wanted, versions)):
            return retired
        async with self._turn:
            in_use = {sequence.version for sequence in self.batcher.waiting + self.batcher.admitted}
            for version in list(versions):
                if len(versions) > 1 and not (is_wanted(version) or version in in_use):
                    del versions[version]
                    retired.append(version)
            return retired

    @property
    def usual_costs(self) -> ComputeCosts:
        """Over minutes of work, and with the bookkeeping between steps."""
        return self._fit.prices(self.costs)

    def sequence(self, job: Job, purpose: Purpose, emit: Callable[[JobEvent], None]) -> Sequence:
        fingerprint = replace(self.model.fingerprint, weights=job.version or self.model.fingerprint.weights)
        sequence = Sequence(job, purpose, fingerprint.weights, KeyChain(fingerprint.cache_name, job.tenant), emit)
        sequence.private = self.model.immovable is not None
        sequence.sampling_s = FIRST_GUESS_LOGIT_S * self.model.spec.vocab_size
        return sequence

    def submit(self, sequence: Sequence) -> None:
        self.batcher.submit(sequence)
        self.wake()

    def resume(self, sequence: Sequence, restored: int, sampled_elsewhere: Iterable[int]) -> None:
        self.batcher.resume(sequence, restored, sampled_elsewhere)
        self.wake()

    def release(self, sequence: Sequence) -> None:
        self.batcher.release(sequence)
        self.wake()

    def wake(self) -> None:
        self._changed.set()

    def note_progress(self) -> None:
        self._progressed_at = time.monotonic()

    @property
    def idle_s(self) -> float:
        """How long it has gone without running a step or receiving any KV cache."""
        return 0.0 if self.running_step else time.monotonic() - self._progressed_at

    def wait_s(self, sequence: Sequence) -> float:
        """How long until a step could take up this sequence's work: older prompts go first."""
        step, prompts_s = self.running_step, 0.0
        running_s = time.monotonic() - step.began_at if step else 0.0
        for other in self.batcher.in_turn:
            if other is sequence:
                break
            if other.state is State.RUNNING and not other.decoding:
                done_s = running_s if other.in_step else 0.0
                prompts_s += self.costs.prefill_s(other.computed, len(other.tokens)) - done_s
        return max(prompts_s, step.predicted_s - running_s if step else 0.0, 0.0)

    def step(self) -> bool:
        """Run one step on this thread, for use without an event loop. False if there was nothing to do."""
        for part in (parts := by_version(self.batcher.plan(lambda: self._chunk_tokens))):
            self.batcher.commit(part, self.runner.run(part))
        return bool(parts)

    async def purge(self, keys: list[bytes]) -> None:
        """Forget these blocks and all that follow from them, in every tier."""
        doomed = set(keys)
        for sequence in self.batcher.waiting + self.batcher.admitted:
            sequence.private |= not doomed.isdisjoint(sequence.whole_keys())
        for count, key in enumerate(keys, 1):
            self.pool.purge(key)
            self.hidden.pool.purge(key)
            if count % PURGED_AT_ONCE == 0:
                await asyncio.sleep(0)
        self.snapshots.drop_orphans()
        await self.offloader.purge(keys)

    async def run(self, compute: ThreadPoolExecutor) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.offloader.run(self.wake))
            await self._keep_stepping(compute)

    def _on_sealed(self, sequence: Sequence) -> None:
        if self.offloader.tiers:
            self.offloader.note(sequence, self.costs)

    async def _keep_stepping(self, compute: ThreadPoolExecutor) -> None:
        free_since = time.monotonic()
        while True:
            was_held_up = self._turn.locked()
            async with self._turn:
                free_since = time.monotonic() if was_held_up else free_since
                self._changed.clear()
                for part in (parts := by_version(self.batcher.plan(self._budget, self._skipping))):
                    free_since = await self._take_step(compute, part, free_since)
            if parts:
                # The tokens go out first: once the next step starts, it competes with this thread for the core.
                await asyncio.sleep(0)
            else:
                await self._changed.wait()
                free_since = time.monotonic()

    async def _take_step(self, compute: ThreadPoolExecutor, step: list[Work], free_since: float) -> float:
        """When the compute thread came free again."""
        loop, work, stopwatch = asyncio.get_running_loop(), amounts(step), self._stopwatch()
        self.running_step = began_at, predicted_s = RunningStep(time.monotonic(), sum(map(mul, self.costs, work)))
        outcomes = await loop.run_in_executor(compute, self.runner.run, step, _layer_watcher(step))
        self.running_step, took_s = None, stopwatch()
        if not self.runner.failed_steps:  # a step that fails early would make the worker look fast
            self.costs = corrected(self.costs, work, took_s, COST_MEMORY_S)
            self._fit.add(work, predicted_s, began_at - free_since + took_s)
            self.note_progress()
        free_since = time.monotonic()
        self.batcher.commit(step, outcomes)
        return free_since

    def _stopwatch(self) -> Callable[[], float]:
        """Times a step without what receiving takes from it, since plans charge for that by the byte."""
        receivers = {s.restorer.receiver for s in self.batcher.admitted if s.restorer and s.restorer.receiver}
        began_at, before_s = time.monotonic(), sum(receiver.processor_s() for receiver in receivers)

        def read() -> float:
            receiving_s = sum(receiver.processor_s() for receiver in receivers) - before_s
            took_s = time.monotonic() - began_at
            # Links that are busy at once each count the threads that they share.
            return max(took_s - receiving_s, took_s / 4)

        return read

    def _skipping(self) -> set[Sequence]:
        return over_allowance(self.batcher.admitted, self.costs)

    def _budget(self) -> int:
        """The tokens that prompts and restores may add to the next step."""
        admitted, streams = self.batcher.admitted, self.batcher.streams
        context = sum(stream.computed for stream in streams)
        prompt = next((s for s in self.batcher.in_turn if s.state is State.RUNNING and not s.decoding), None)
        # Only for streams older than the prompt, so that newcomers cannot keep it waiting for ever.
        if streams and prompt and admitted.index(streams[-1]) < admitted.index(prompt):
            steps_left = max(stream.longest - stream.computed for stream in streams)
            if streams_go_first(
                self.costs, len(streams), context, steps_left, range(prompt.computed, len(prompt.tokens))
            ):
                return 0
        position = prompt.computed if prompt else 0
        return chunk_within(self._tpot_s, self.costs, len(streams), context, position)


def _layer_watcher(step: list[Work]) -> Callable[[int], None] | None:
    watched = [(work.sequence.on_layer_written, work.end) for work in step if work.sequence.on_layer_written]
    loop = asyncio.get_running_loop()

    def tell(layer: int) -> None:
        for callback, end in watched:
            loop.call_soon_threadsafe(callback, layer, end)

    return tell if watched else None
