"""The engine: the loop that passes steps from the scheduler to the executor, and events to their listeners."""

import asyncio
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Protocol, TypeVar

from msgspec.structs import replace as replace_fields

from kvrelay.cache.keys import CacheNamespace, TokenChain, blocks_for
from kvrelay.cache.manager import KVCacheManager
from kvrelay.cache.tiers import Tier
from kvrelay.engine.calibration import calibrate
from kvrelay.engine.events import Ended, Event, Generated, IORequest
from kvrelay.engine.executor import Executor
from kvrelay.engine.graphs import PagedModel
from kvrelay.engine.scheduler import Scheduler, SchedulerConfig
from kvrelay.engine.sequence import Purpose, State
from kvrelay.engine.step import Step
from kvrelay.engine.storage import CacheStorage
from kvrelay.models.model import Model
from kvrelay.protocol.job import Job, JobEvent, Token
from kvrelay.results import Calibration
from kvrelay.routing.chunks import MAX_ADMITTED
from kvrelay.routing.costs import CHUNK_TOKENS, GPU_CHUNK_TOKENS, Compression, ComputeCosts, StateSizes, corrected
from kvrelay.routing.fitting import PriceFit

DEFAULT_SNAPSHOT_SLOTS = 128
KEYS_PURGED_AT_ONCE = 256
SAMPLING_LOGIT_S = 3e-8
"""Sampling with costly options takes about this long for each entry of the vocabulary."""
UNCALIBRATED = ComputeCosts(step_s=1e-6, token_s=1e-6, pair_s=1e-6, stream_s=1e-6, context_s=1e-6, project_s=1e-6)

Result = TypeVar("Result")


class Connector(Protocol):
    """What the engine needs of the KV connector."""

    def handle(self, request: IORequest) -> None: ...

    def on_layer_written(self, job: str, layer: int, tokens: int) -> None: ...

    def receiving_stopwatch(self) -> Callable[[], float]:
        """Return a function that tells how much processor time receiving has taken since this call."""


class Engine:
    """The scheduler runs on the event loop and only the executor runs off it, so the scheduler needs no lock."""

    def __init__(
        self,
        model: Model,
        pool_tokens: int,
        chunk_tokens: int | None = None,
        tpot_s: float | None = None,
        tiers: Iterable[Tier] = (),
        snapshot_slots: int = DEFAULT_SNAPSHOT_SLOTS,
        max_sequences: int = MAX_ADMITTED,
    ) -> None:
        chunk_tokens = chunk_tokens or (CHUNK_TOKENS if model.kernels.device.type == "cpu" else GPU_CHUNK_TOKENS)
        if model.immovable:  # Each step computes the whole sequence, so a chunked prefill would only take longer.
            chunk_tokens, tpot_s = model.spec.max_positions, None
        self.tiers = list(tiers)
        self.storage = storage = CacheStorage(model, blocks_for(pool_tokens), snapshot_slots)
        self.executor = Executor(model, storage)
        self.cache = KVCacheManager(
            storage.blocks,
            hidden_blocks=storage.hidden_blocks,
            hidden_is_smaller=storage.hidden_is_smaller,
            snapshot_slots=storage.snapshot_slots,
            tiers={tier.name: tier.tree for tier in self.tiers},
            prefix_caching=model.immovable is None,
        )
        sizes = StateSizes(
            kv=storage.kv.whole_bytes_per_token,
            hidden=storage.hidden.bytes_per_token,
            value_bytes=storage.kv.states[0].dtype.itemsize,
            compression=Compression(ratio=1.0, byte_s=0.0),
            snapshot=storage.block_bytes("snapshot"),
        )
        config = SchedulerConfig(tpot_s, max_sequences, SAMPLING_LOGIT_S * model.spec.vocab_size)
        costs = UNCALIBRATED._replace(chunk_tokens=chunk_tokens)
        self.scheduler = Scheduler(self.cache, costs, sizes, time.monotonic, config)
        self.connector: Connector | None = None
        self.cost_memory_s = 1.0
        """Every step corrects the scheduler's prices, which forget older steps after about this much work."""
        self._listeners: dict[str, Callable[[JobEvent], None]] = {}
        self._delivering = False
        self._changed = asyncio.Event()
        self._progressed_at = time.monotonic()
        self._fit = PriceFit()
        self._stepping = asyncio.Lock()

    @property
    def model(self) -> Model:
        """The version that was added last. All versions have the same shape."""
        return next(reversed(self.executor.versions.values())).model

    @property
    def calibration(self) -> Calibration:
        """Prices fitted over minutes of work. They include the host's time between steps."""
        costs = self._fit.prices(self.scheduler.costs)
        return Calibration(**costs._asdict(), batch_factors=self._fit.batch_factors(costs))

    @property
    def idle_s(self) -> float:
        """How long the engine has gone without running a step or receiving any KV cache."""
        return 0.0 if self.scheduler.running_step else time.monotonic() - self._progressed_at

    def record_progress(self) -> None:
        self._progressed_at = time.monotonic()

    def calibrate(self) -> None:
        """Measure the first prices. This overwrites blocks, so it must come before any job."""
        [paged], scheduler = self.executor.versions.values(), self.scheduler
        paged.record()
        scheduler.costs = calibrate(self.model, paged, self.storage.kv, scheduler.costs.chunk_tokens)

    @contextmanager
    def commands(self) -> Iterator[Scheduler]:
        """Yield the scheduler to be given commands. Afterwards, deliver its events and wake the loop."""
        yield self.scheduler
        self._deliver_events()
        self._changed.set()

    def submit(self, job: Job, purpose: Purpose, listener: Callable[[JobEvent], None]) -> None:
        fingerprint = replace(self.model.fingerprint, weights=job.version or self.model.fingerprint.weights)
        tokens = TokenChain(CacheNamespace(fingerprint.cache_name, job.tenant), job.prompt)
        with self.commands() as scheduler:
            scheduler.submit(replace_fields(job, version=fingerprint.weights), purpose, tokens)
            self._listeners[job.id] = listener

    def cancel(self, job: str) -> None:
        with self.commands() as scheduler:
            scheduler.cancel(job)

    async def purge(self, keys: list[bytes]) -> None:
        """Forget these blocks and all that descend from them, in every layer group."""
        self.scheduler.stop_sharing(set(keys))
        for count, key in enumerate(keys, 1):
            self.cache.purge(key)
            if count % KEYS_PURGED_AT_ONCE == 0:
                await asyncio.sleep(0)
        self.cache.purge_orphan_snapshots()

    async def between_steps(self, compute: ThreadPoolExecutor, action: Callable[[], Result]) -> Result:
        """Run an action on the compute thread while no step runs. Once it has begun, a cancelled caller waits too."""
        async with self._stepping:
            running = asyncio.get_running_loop().run_in_executor(compute, action)
            try:
                return await asyncio.shield(running)
            finally:
                await asyncio.wait([running])

    async def add_version(self, model: Model, compute: ThreadPoolExecutor) -> None:
        paged = PagedModel(model, self.executor.pages)
        if self.storage.kv.device.type == "cuda":
            await self.between_steps(compute, partial(paged.record, block=self.storage.blocks))
        self.executor.versions[model.fingerprint.weights] = paged

    async def drop_versions(self, is_wanted: Callable[[str], bool]) -> list[str]:
        """Drop and return the versions of the weights that are neither wanted nor in use, but never the last one."""
        # A cancelled job stays in its step, and nothing would ask again once that step has ended.
        while any(s.state is State.DONE and not is_wanted(s.job.version) for s in self.scheduler.sequences):
            async with self._stepping:
                await asyncio.sleep(0)
        versions, dropped = self.executor.versions, []
        in_use = {sequence.job.version for sequence in self.scheduler.sequences}
        for version in list(versions):
            if len(versions) > 1 and not (is_wanted(version) or version in in_use):
                del versions[version]
                dropped.append(version)
        return dropped

    async def run(self, compute: ThreadPoolExecutor) -> None:
        """Run steps for as long as there is work, and wait for commands when there is none."""
        free_since = time.monotonic()
        while True:
            was_held_up = self._stepping.locked()
            async with self._stepping:
                if was_held_up:
                    free_since = time.monotonic()
                self._changed.clear()
                step = self.scheduler.schedule()
                self._deliver_events()
                if step:
                    free_since = await self._run_step(compute, step, free_since)
            if step:
                # The tokens go out first. Once the next step starts, it competes with this thread for the core.
                await asyncio.sleep(0)
            else:
                await self._changed.wait()
                free_since = time.monotonic()

    async def _run_step(self, compute: ThreadPoolExecutor, step: Step, free_since: float) -> float:
        """Return the time at which the compute thread came free again."""
        scheduler, loop = self.scheduler, asyncio.get_running_loop()
        assert scheduler.running_step
        predicted_s = scheduler.running_step.predicted_s
        receiving_s = self.connector.receiving_stopwatch() if self.connector else lambda: 0.0
        result = await loop.run_in_executor(compute, self.executor.execute, step, self._layer_signal(step))
        ended_at = time.monotonic()
        if not self.executor.failed_steps:  # A step that fails early would make the worker look fast.
            # Restore plans charge for receiving by the byte, so a step's price leaves that out. The floor is for
            # links that are busy at once, each of which counts the threads that they share.
            stolen_s = min(receiving_s(), 0.75 * result.seconds)
            scheduler.costs = corrected(scheduler.costs, step.work, result.seconds - stolen_s, self.cost_memory_s)
            self._fit.add(step.work, predicted_s, ended_at - free_since - stolen_s)
            self.record_progress()
        scheduler.update(step, result)
        self._deliver_events()
        return ended_at

    def _layer_signal(self, step: Step) -> Callable[[int], None] | None:
        """Return what the compute thread calls after each layer, if a peer is waiting for the step's KV cache."""
        connector, loop = self.connector, asyncio.get_running_loop()
        watched = [sequence for sequence in step.sequences if sequence.signals_layers]
        if not (watched and connector):
            return None

        def signal(layer: int) -> None:
            for sequence in watched:
                loop.call_soon_threadsafe(connector.on_layer_written, sequence.job, layer, sequence.end)

        return signal

    def _deliver_events(self) -> None:
        """Handling an event may give the scheduler more commands. Their events join the queue of the outer call."""
        if self._delivering:
            return
        self._delivering = True
        try:
            while self.scheduler.events:
                self._deliver(self.scheduler.events.popleft())
        finally:
            self._delivering = False

    def _deliver(self, event: Event) -> None:
        if isinstance(event, Generated):
            stats = event.stats
            for sampled in event.tokens:
                self._listeners[event.job](Token(event.job, sampled, stats))
                stats = None
        elif isinstance(event, JobEvent):
            self._listeners[event.job](event)
        else:
            if isinstance(event, Ended):
                del self._listeners[event.job]
            if self.connector:
                self.connector.handle(event)
