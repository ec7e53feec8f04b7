"""The engine: the loop that passes steps from the scheduler to the executor, and events to their listeners."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import Protocol, TypeVar

from msgspec.structs import replace as replace_fields

from kvrelay.cache.capacity import least_window_blocks
from kvrelay.cache.keys import BLOCK_TOKENS, TokenChain, blocks_for
from kvrelay.cache.manager import KVCacheManager
from kvrelay.cache.tiers import Tier
from kvrelay.engine.calibration import calibrate
from kvrelay.engine.cores import OWN_CORES, Cores
from kvrelay.engine.events import Ended, Freed, Generated, IORequest
from kvrelay.engine.executor import Executor
from kvrelay.engine.launched import LaunchedStep
from kvrelay.engine.lifecycle import SchedulerConfig
from kvrelay.engine.scheduler import Scheduler
from kvrelay.engine.sequence import Purpose
from kvrelay.engine.speculation.device_drafter import DraftModel
from kvrelay.engine.speculation.model_drafter import ModelDrafter
from kvrelay.engine.speculation.suffix import SuffixDrafter
from kvrelay.engine.step import Step
from kvrelay.engine.storage import CacheStorage
from kvrelay.models.model import Model
from kvrelay.protocol.job import Fetched, Job, JobEvent, Token, residual_id
from kvrelay.results import Calibration
from kvrelay.routing.chunks import MAX_ADMITTED, default_chunk_tokens
from kvrelay.routing.costs import NO_COMPRESSION, ComputeCosts, StateSizes, corrected
from kvrelay.routing.fitting import PriceFit

DEFAULT_SNAPSHOT_SLOTS = 128
KEYS_PURGED_AT_ONCE = 256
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
        overlap: bool | None = None,
        cores: Cores = OWN_CORES,
        speculates: bool = False,
        draft_model: Model | None = None,
        window_tokens: int | None = None,
        step_bytes: int = 0,
    ) -> None:
        """By default steps overlap on a GPU. On a CPU, planning would take its time from the running step's cores.

        Windowed layers have a pool of `window_tokens`, or more if a prompt needs it. The default is `pool_tokens`.
        """
        chunk_tokens = chunk_tokens or default_chunk_tokens(model.kernels.device.type, model.active_expert_share)
        if model.immovable:  # Each step computes the whole sequence, so a chunked prefill would only take longer.
            chunk_tokens, tpot_s = model.spec.max_positions, None
        self.cores = cores
        self.step_bytes = step_bytes
        """The largest step needs this much of the memory that is free between steps."""
        self.tiers = list(tiers)
        window = model.window if model.windowed else None
        for tier in self.tiers:
            tier.has_windows = window is not None
        blocks, least = blocks_for(pool_tokens), least_window_blocks(window, chunk_tokens) if window else 0
        window_blocks = min(blocks, max(least, blocks_for(window_tokens or pool_tokens)))
        self.storage = storage = CacheStorage(model, blocks, snapshot_slots, window_blocks)
        self.executor = Executor(model, storage, max_sequences, cores)
        self.cache = KVCacheManager(
            storage.blocks,
            hidden_blocks=storage.hidden_blocks,
            hidden_is_smaller=storage.hidden_is_smaller,
            snapshot_slots=storage.snapshot_slots,
            window=window,
            window_blocks=storage.window_blocks,
            chunk_tokens=chunk_tokens,
            tiers={tier.name: tier.tree for tier in self.tiers},
            prefix_caching=model.immovable is None,
        )
        sizes = StateSizes(
            kv=storage.kv_bytes,
            hidden=storage.hidden.bytes_per_token,
            value_bytes=storage.kv.states[0].dtype.itemsize,
            compression=NO_COMPRESSION,
            snapshot=storage.block_bytes("snapshot"),
            layers=len(model.states) if model.runs_stages else 0,
            hidden_value_bytes=model.kernels.dtype.itemsize,
            windowed=storage.windows.whole_bytes_per_token,
            window=window,
        )
        overlap = model.kernels.device.type != "cpu" if overlap is None else overlap
        config = SchedulerConfig(tpot_s, max_sequences, overlap)
        costs = UNCALIBRATED._replace(chunk_tokens=chunk_tokens)
        self.scheduler = Scheduler(self.cache, costs, sizes, time.monotonic, config)
        if speculates and model.backend == "tuned":
            self.scheduler.speculator.drafters.append(SuffixDrafter())
        if draft_model:
            self.add_draft_model(draft_model)
        self.connector: Connector | None = None
        self.on_job_freed: Callable[[], None] = lambda: None
        self.cost_memory_s = 1.0
        """Every step corrects the scheduler's prices, which forget older steps after about this much work."""
        self._listeners: dict[str, Callable[[JobEvent], None]] = {}
        self._delivering = False
        self._changed = asyncio.Event()
        self._progressed_at = time.monotonic()
        self._fit = PriceFit()
        self._stepping = asyncio.Lock()
        self._pauses = 0

    @property
    def model(self) -> Model:
        """The version that was added last. All versions have the same shape."""
        return next(reversed(self.executor.versions.values()))

    @property
    def calibration(self) -> Calibration:
        """Prices fitted over minutes of work. They include the host's time between steps."""
        return self._fit.calibration(self.scheduler.costs)

    @property
    def idle_s(self) -> float:
        """How long the engine has gone without running a step or receiving any KV cache."""
        return 0.0 if self.scheduler.running_step else time.monotonic() - self._progressed_at

    @property
    def untouched_slot_bytes(self) -> int:
        """The host memory that slots have yet to take. It is not free for anything else."""
        if not (recurrent := self.cache.recurrent):
            return 0
        store = self.storage.snapshots
        untouched = max(0, recurrent.pool.size - max(store.touched_blocks, recurrent.pool.ever_used))
        return untouched * BLOCK_TOKENS * store.bytes_per_token

    def record_progress(self) -> None:
        self._progressed_at = time.monotonic()

    def add_draft_model(self, model: Model) -> None:
        """The executor runs the draft model, and the scheduler prices it. `calibrate` measures those prices."""
        self.executor.drafter = DraftModel(model, self.storage.blocks + 1)
        costs = UNCALIBRATED._replace(chunk_tokens=self.scheduler.costs.chunk_tokens)
        self.scheduler.speculator.drafters.append(ModelDrafter(costs, model.spec.max_positions))

    def calibrate(self) -> None:
        """Measure the first prices. This overwrites blocks, so it must come before any job."""
        model, pages, scheduler = self.model, self.executor.pages, self.scheduler
        model.capture_graphs(pages)
        for pool in self.storage.pools.values():
            if pool.bytes_per_token:
                pool.compile_copies()
        self.executor.check_device(model.fingerprint.weights)
        scheduler.costs = calibrate(model, pages, self.storage.largest_pool, scheduler.costs.chunk_tokens)
        if drafter := self.executor.drafter:
            scheduler.speculator.model_drafter.set_costs(drafter.calibrate(scheduler.costs.chunk_tokens))

    @contextmanager
    def commands(self) -> Iterator[Scheduler]:
        """Yield the scheduler to be given commands. Afterwards, deliver its events and wake the loop."""
        yield self.scheduler
        self._deliver_events()
        self._changed.set()

    def submit(self, job: Job, purpose: Purpose, listener: Callable[[JobEvent], None]) -> None:
        fingerprint = replace(self.model.fingerprint, weights=job.version or self.model.fingerprint.weights)
        tokens = TokenChain(job.cache_namespace(fingerprint.cache_name), job.prompt)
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
        self.cache.purge_orphan_states()

    async def between_steps(self, compute: ThreadPoolExecutor, action: Callable[[], Result]) -> Result:
        """Run an action on the compute thread while no step runs. Once it has begun, a cancelled caller waits too."""
        async with self._paused():
            running = asyncio.get_running_loop().run_in_executor(compute, action)
            try:
                with self.cores.busy():
                    return await asyncio.shield(running)
            finally:
                await asyncio.wait([running])

    async def add_version(self, model: Model, compute: ThreadPoolExecutor) -> None:
        if model.replayable:
            await self.between_steps(compute, partial(model.capture_graphs, self.executor.pages))
        self.executor.versions[model.fingerprint.weights] = model

    def drop_versions(self, is_wanted: Callable[[str], bool]) -> list[str]:
        """Drop and return the versions of the weights that are neither wanted nor in use, but never the last one."""
        versions, dropped = self.executor.versions, []
        in_use = {sequence.job.version for sequence in self.scheduler.sequences}
        for version in list(versions):
            if len(versions) > 1 and not (is_wanted(version) or version in in_use):
                del versions[version]
                self.cache.purge_warm(version)
                dropped.append(version)
        return dropped

    async def run(self, compute: ThreadPoolExecutor) -> None:
        """Run steps for as long as there is work, and wait for commands when there is none."""
        waiter = ThreadPoolExecutor(1, "step-waiter")
        try:
            while True:
                async with self._stepping:
                    with self.cores.busy():
                        await self._run_steps(compute, waiter)
                await self._changed.wait()
        finally:
            waiter.shutdown(wait=False)

    @asynccontextmanager
    async def _paused(self) -> AsyncIterator[None]:
        """Let the steps that are planned or in flight end, and launch no other until the body has run."""
        self._pauses += 1
        try:
            async with self._stepping:
                yield
        finally:
            self._pauses -= 1
            self._changed.set()

    async def _run_steps(self, compute: ThreadPoolExecutor, waiter: ThreadPoolExecutor) -> None:
        """Keep one step in flight, or two if they overlap, until there is no work or a pause is wanted."""
        scheduler, loop = self.scheduler, asyncio.get_running_loop()
        depth = 2 if scheduler.config.overlap else 1
        in_flight: deque[asyncio.Future[LaunchedStep]] = deque()
        free_since = time.monotonic()
        while True:
            self._changed.clear()
            while len(in_flight) < depth and (scheduler.has_planned_steps or not self._pauses):
                step = scheduler.schedule()
                self._deliver_events()
                if step is None:
                    break
                in_flight.append(loop.run_in_executor(compute, self.executor.launch, step, self._layer_signal(step)))
            if not in_flight:
                return
            receiving_s = self.connector.receiving_stopwatch() if self.connector else lambda: 0.0
            launched = await in_flight.popleft()
            if not launched.has_ended:
                await loop.run_in_executor(waiter, launched.wait)
            ended_at = time.monotonic()
            self._finish_step(launched, ended_at - free_since, receiving_s())
            free_since = ended_at
            # The tokens go out first. Once the next step starts, it competes with this thread for the core.
            await asyncio.sleep(0)

    def _finish_step(self, launched: LaunchedStep, elapsed_s: float, receiving_s: float) -> None:
        scheduler, step, result = self.scheduler, launched.step, launched.result()
        if launched.error is None:
            self.record_progress()
        # A step that fails early would make the worker look fast, and compaction's work is only an estimate.
        if launched.error is None and not any(map(attrgetter("compaction"), step.sequences)):
            # Restore plans charge for receiving by the byte, so a step's price leaves that out. The floor is for
            # links that are busy at once, each of which counts the threads that they share.
            speculating_s = result.drafting_s + result.verifying_s
            model_s = result.seconds - speculating_s
            stolen_s = min(receiving_s, 0.75 * model_s)
            work = step.work.on_cores(launched.core_factor)
            predicted_s = scheduler.costs.work_s(work)
            scheduler.costs = corrected(scheduler.costs, work, model_s - stolen_s, self.cost_memory_s)
            self._fit.add(step.work, predicted_s, elapsed_s - speculating_s - stolen_s, launched.core_factor)
            if step.has_drafts:
                scheduler.speculator.correct_costs(step, result, launched.core_factor, self.cost_memory_s)
        scheduler.update(step, result)
        self._deliver_events()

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
            events, listeners = self.scheduler.events, self._listeners
            while events:
                event = events.popleft()
                if not isinstance(event, Generated):
                    self._deliver(event)
                    continue
                job, tokens = event.job, event.tokens
                accepted = len(tokens) - 1 if event.drafted else 0
                listeners[job](Token(job, tokens[0], event.stats, event.drafted, accepted))
                for sampled in tokens[1:]:
                    listeners[job](Token(job, sampled))
        finally:
            self._delivering = False

    def _deliver(self, event: JobEvent | IORequest) -> None:
        if isinstance(event, JobEvent):
            if isinstance(event, Fetched) and event.residual_follows:
                self._listeners[residual_id(event.job)] = self._listeners[event.job]
            self._listeners[event.job](event)
        else:
            if isinstance(event, Ended):
                del self._listeners[event.job]
            elif isinstance(event, Freed):
                self.executor.compacted.compactors.pop(event.job, None)
                self.on_job_freed()
            if self.connector:
                self.connector.handle(event)
