"""One simulated request, from its arrival to its last token. It directs its workers as gateway/attempt.py does."""

from collections.abc import Callable, Generator, Iterator
from functools import partial
from types import NoneType
from typing import Any, NamedTuple

from msgspec.structs import replace

from kvrelay.engine.events import Generated
from kvrelay.engine.sequence import Purpose
from kvrelay.planner.simulator.cache import FullyKeyedTokens, TraceTokens
from kvrelay.planner.simulator.gateway import InflightPrefix, SimulatedGateway
from kvrelay.planner.simulator.traffic import Arrival
from kvrelay.planner.simulator.worker import SimulatedWorker
from kvrelay.protocol.job import Fetched, Job, JobEvent, Offered, Reserved, Sampling, Settled
from kvrelay.results import Route
from kvrelay.routing.load_tracker import LinkLoad
from kvrelay.routing.prediction import PrefixCopy
from kvrelay.routing.routes import Placement

Steps = Iterator[None]
"""A generator that yields whenever the request has to wait for an event."""


class Finished(NamedTuple):
    """The answer's last token has been generated."""


class TimedOut(NamedTuple):
    """The workers of a prefix copy did not both find room in time."""


class PrefixReady(NamedTuple):
    """The request whose prefix this one waited for has its first token."""


class SimulatedAttempt:
    def __init__(
        self, name: str, arrival: Arrival, gateway: SimulatedGateway, on_end: Callable[["SimulatedAttempt"], None]
    ) -> None:
        self.arrival = arrival
        self.route: Route = "local"
        self.cached_tokens = 0
        self.ttft_s: float | None = None
        self.seconds = 0.0
        self._name = name
        self._gateway = gateway
        self._clock = gateway.clock
        self._arrived_at = self._clock.now
        self._on_end = on_end
        self._inbox: dict[tuple[str, type], Any] = {}
        self._steps = self._run()
        next(self._steps, None)

    @property
    def tpot_s(self) -> float:
        """The mean from the first token on, so it includes the wait for a hand-off."""
        return (self.seconds - (self.ttft_s or 0)) / max(1, self.arrival.output_tokens - 1)

    def _run(self) -> Steps:
        gateway, arrival, name = self._gateway, self.arrival, self._name
        prefix = yield from self._await_shared_prefix()
        placement, yields = gateway.place(arrival)
        self.route = placement.route
        job = Job(name, [], Sampling(gateway.max_tokens(arrival)), "", gateway.cluster.restore_method, yields=yields)
        prefill, decode = gateway.workers[placement.prefill.worker.id], gateway.workers[placement.decode.id]
        self._count_as_load(placement, prefill, decode, yields)
        if copy := placement.prefill.copy:
            yield from self._copy_prefix(job, copy, gateway.workers[copy.source], prefill)

        hands_off = prefill is not decode and arrival.output_tokens > 1
        if hands_off:
            yield from self._begin_hand_off(job, prefill, decode)
        else:
            self._submit(prefill, job, Purpose.GENERATE, arrival.prompt_tokens)
        first: Generated = yield from self._expect(name, Generated)
        self.ttft_s = self._clock.now - self._arrived_at
        assert first.stats
        loaded = sum(load.kv + load.hidden for load in first.stats.loads)
        self.cached_tokens = max(self.cached_tokens, first.stats.resident + loaded)
        gateway.remove_inflight(prefix)

        if hands_off:
            decode.resume(name, first.tokens[0].token)
            yield from self._expect(name, Fetched)
            prefill.free(name)
        yield from self._expect(name, Finished)
        self.seconds = self._clock.now - self._arrived_at
        prefill.free(name)
        decode.free(name)
        gateway.lengths.note(arrival.output_tokens)
        self._on_end(self)

    def _await_shared_prefix(self) -> Generator[None, None, InflightPrefix]:
        gateway, keys = self._gateway, self.arrival.keys
        cached = gateway.cached_blocks(keys)
        while cached < len(keys) and (ahead := gateway.inflight_prefix_of(keys, cached)):
            ahead.waiters.append(partial(self._post, self._name, PrefixReady(), 0.0))
            yield from self._expect(self._name, PrefixReady)
            before, cached = cached, gateway.cached_blocks(keys)
            if cached <= before:
                break
        return gateway.add_inflight(keys, cached)

    def _count_as_load(
        self, placement: Placement, prefill: SimulatedWorker, decode: SimulatedWorker, yields: bool
    ) -> None:
        name, tokens, keys = self._name, self.arrival.prompt_tokens, self.arrival.keys
        prefill.load_tracker.assign(name, tokens, keys, computes=True, decodes=prefill is decode)
        prefill.load_tracker.expect(name, placement.prefill.compute_s, yields)
        if decode is not prefill:
            decode.load_tracker.assign(name, tokens, keys, computes=False, decodes=True)
        if plan := placement.hand_off:
            decode.load_tracker.expect(name, plan.processor_s, yields)
            LinkLoad(prefill.load_tracker, decode.load_tracker).add(name, plan.link_s)

    def _copy_prefix(self, job: Job, copy: PrefixCopy, source: SimulatedWorker, receiver: SimulatedWorker) -> Steps:
        prefix = replace(job, id=f"{job.id}-prefix", sampling=Sampling(1))
        keys = self.arrival.keys[: copy.tokens // self._gateway.block_tokens]
        for worker in (source, receiver):
            worker.load_tracker.assign(prefix.id, copy.tokens, keys, computes=False, decodes=False)
        LinkLoad(source.load_tracker, receiver.load_tracker).add(prefix.id, copy.plan.link_s)
        self._post(prefix.id, TimedOut(), copy.reserve_timeout_s)
        self._submit(source, prefix, Purpose.LEND, copy.tokens + 1)
        if offer := (yield from self._expect(prefix.id, Offered, unless=TimedOut)):
            self._submit(receiver, prefix, Purpose.RECEIVE, copy.tokens + 1)
            if (yield from self._expect(prefix.id, Reserved, unless=TimedOut)):
                receiver.restore(source, offer, self._gateway.network.path(source.name, receiver.name))
                receiver.settle(prefix.id)
                yield from self._expect(prefix.id, Fetched)
                source.free(prefix.id)
                yield from self._expect(prefix.id, Settled)
        source.free(prefix.id)
        receiver.free(prefix.id)

    def _begin_hand_off(self, job: Job, prefill: SimulatedWorker, decode: SimulatedWorker) -> Steps:
        link_load = LinkLoad(prefill.load_tracker, decode.load_tracker)
        self._submit(decode, job, Purpose.RECEIVE, self.arrival.prompt_tokens, link_load)
        self.cached_tokens = (yield from self._expect(job.id, Reserved)).resident
        self._submit(prefill, job, Purpose.OFFER, self.arrival.prompt_tokens)
        offer = yield from self._expect(job.id, Offered)
        decode.restore(prefill, offer, self._gateway.network.path(prefill.name, decode.name))

    def _submit(
        self, worker: SimulatedWorker, job: Job, purpose: Purpose, length: int, link_load: LinkLoad | None = None
    ) -> None:
        delay_s = self._gateway.cluster.worker.link.message_s  # An event goes to the gateway and on to a worker.

        def on_event(event: JobEvent | Generated) -> None:
            if not isinstance(event, Generated):
                if link_load and isinstance(event, Fetched):
                    link_load.remove(job.id)
                self._post(job.id, event, delay_s)
                return
            if event.stats:
                worker.load_tracker.begin(job.id)
                if purpose is not Purpose.RECEIVE:
                    self._post(job.id, event, delay_s)
            if event.tokens[-1].finish:
                self._post(job.id, Finished(), delay_s)

        block_tokens = self._gateway.block_tokens
        keys = self.arrival.keys[: length // block_tokens]
        tokens = TraceTokens(length, keys)
        if worker.scheduler.cache.rule.has_end_state:
            tokens = FullyKeyedTokens(length, keys, self._name, block_tokens)
        worker.submit(job, purpose, tokens, self.arrival.output_tokens, on_event)

    def _post(self, job: str, event: object, after_s: float) -> None:
        def receive() -> None:
            self._inbox[job, type(event)] = event
            next(self._steps, None)

        self._clock.at(self._clock.now + after_s, receive)

    def _expect(self, job: str, kind: type, unless: type = NoneType) -> Generator[None, None, Any]:
        """Wait for a job's event of this kind and return it. Return None if an `unless` event comes first."""
        while (job, kind) not in self._inbox:
            if (job, unless) in self._inbox:
                return None
            yield
        return self._inbox.pop((job, kind))
