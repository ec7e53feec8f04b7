"""A simulated worker: the server's scheduler, with a simulated executor and simulated transfers around it."""

from collections.abc import Callable, Mapping
from functools import partial

from kvrelay.engine import events
from kvrelay.engine.lifecycle import SchedulerConfig
from kvrelay.engine.scheduler import Scheduler
from kvrelay.engine.sequence import Purpose
from kvrelay.engine.step import ScheduledSequence
from kvrelay.planner.simulator.cache import TraceTokens, new_cache, write_through
from kvrelay.planner.simulator.clock import Clock
from kvrelay.planner.simulator.cluster import Cluster
from kvrelay.planner.simulator.executor import Answer, Latencies, SimulatedExecutor
from kvrelay.planner.simulator.links import Port, SimulatedReceiver, Source
from kvrelay.planner.simulator.network import Path
from kvrelay.protocol.job import Job, JobEvent, Offered
from kvrelay.results import Role
from kvrelay.routing.load_tracker import LoadTracker
from kvrelay.routing.prefixes import Level, PrefixIndex
from kvrelay.routing.views import WorkerView

Listener = Callable[[JobEvent | events.Generated], None]


class SimulatedWorker:
    def __init__(
        self,
        name: str,
        role: Role,
        clock: Clock,
        cluster: Cluster,
        block_tokens: int,
        indexes: Mapping[Level, PrefixIndex],
        latencies: Latencies,
    ) -> None:
        self.name = name
        self.load_tracker = LoadTracker(clock.read, cluster.worker.pool_tokens, block_tokens)
        self._role: Role = role
        self._clock = clock
        self._prices = prices = cluster.worker
        self._tier_ports = {tier: Port() for tier in prices.tiers}
        self._listeners: dict[str, Listener] = {}
        self._delivering = False
        self._exports: dict[str, Source] = {}
        self._receivers: dict[str, SimulatedReceiver] = {}

        cache = new_cache(name, prices, block_tokens, indexes)
        config = SchedulerConfig(cluster.slos.tpot_s)
        self.scheduler = Scheduler(cache, prices.compute, prices.sizes, clock.read, config)
        self._executor = SimulatedExecutor(
            clock, self.scheduler, prices.batch_factors, latencies, self._deliver_events, self._on_export_step
        )

    def view(self, keys: list[bytes], yields: bool) -> WorkerView:
        self.load_tracker.answer_tokens = self._executor.answer_tokens
        return self.load_tracker.view(self.name, self._role, self._prices.compute, keys, yields)

    def submit(self, job: Job, purpose: Purpose, tokens: TraceTokens, output_tokens: int, listener: Listener) -> None:
        self._listeners[job.id] = listener
        self._executor.answers[job.id] = Answer(tokens.length, tokens.length + output_tokens)
        self.scheduler.submit(job, purpose, tokens)
        self._after_command()

    def restore(self, sender: "SimulatedWorker", offer: Offered, path: Path) -> None:
        self._open_receiver(offer.job, sender._exports[offer.job], path)
        self.scheduler.restore(offer)
        self._after_command()

    def resume(self, job: str, first_token: int) -> None:
        self.scheduler.resume(job, first_token)
        self._after_command()

    def settle(self, job: str) -> None:
        self.scheduler.settle(job)
        self._after_command()

    def free(self, job: str) -> None:
        self.load_tracker.forget(job)
        if job in self._listeners:
            self.scheduler.cancel(job)
            self._after_command()

    def _after_command(self) -> None:
        self._deliver_events()
        idle = [sequence for sequence in self.scheduler.admitted if sequence.scheduled is None]
        if self.scheduler.waiting or any(sequence.has_work for sequence in idle):
            self._executor.wake()

    def _deliver_events(self) -> None:
        queue = self.scheduler.events
        if self._delivering:
            return
        self._delivering = True
        while queue:
            event = queue.popleft()
            if isinstance(event, events.Generated | JobEvent):
                self._listeners[event.job](event)
            else:
                self._handle(event)
        self._delivering = False

    def _handle(self, request: events.IORequest) -> None:
        match request:
            case events.Poll(job, after_s):
                if not after_s:  # A simulated link never stalls, so a report on a timer would show nothing new.
                    self._receivers[job].report()
            case events.Ended(job):
                del self._listeners[job], self._executor.answers[job]
                self._exports.pop(job, None)
            case events.Fetch():
                self._receivers[request.job].start(request)
            case events.Withdraw(fetch):
                self._receivers[fetch.job].withdraw(fetch)
            case events.CloseRestore(job):
                del self._receivers[job]
            case events.Export():
                self._exports[request.job] = Source(request.tokens, request.written, request.written)
            case events.OpenTier(job, tier, keys, _):
                tokens = len(keys) * self.scheduler.cache.block_tokens
                source = Source(tokens, tokens, tokens)
                self._open_receiver(job, source, Path((self._tier_ports[tier],), self._prices.tiers[tier].costs))
            case events.Offload():
                write_through(self.scheduler.cache, self._prices.sizes, request)
                self.scheduler.finish_offload(request)

    def _open_receiver(self, job: str, source: Source, path: Path) -> None:
        on_progress = partial(self._on_restore_progress, job)
        self._receivers[job] = SimulatedReceiver(
            self._clock, source, path.ports, path.costs, self._prices.sizes, on_progress, self._steal_cpu
        )

    def _on_restore_progress(self, job: str, progress: events.RestoreProgress) -> None:
        self.scheduler.on_restore_progress(job, progress)
        self._after_command()

    def _steal_cpu(self, seconds: float) -> None:
        self._executor.stolen_s += seconds

    def _on_export_step(self, scheduled: ScheduledSequence, ends_at: float) -> None:
        source = self._exports[scheduled.job]
        source.written, source.writing, source.writing_until = scheduled.start, scheduled.end, ends_at
        if source.on_step:
            source.on_step()
