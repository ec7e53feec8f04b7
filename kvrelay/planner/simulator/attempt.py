"""One simulated request, from its arrival to its last token."""

from collections.abc import Callable, Generator, Iterator

from kvrelay.planner.simulator.clock import Action
from kvrelay.planner.simulator.gateway import Gateway, Leader
from kvrelay.planner.simulator.task import Task
from kvrelay.planner.simulator.traffic import Arrival
from kvrelay.planner.simulator.worker import Worker
from kvrelay.results import Route
from kvrelay.routing.chunks import PATIENCE
from kvrelay.routing.load_tracker import LinkLoad
from kvrelay.routing.prediction import PrefixCopy
from kvrelay.routing.routes import Placement

Steps = Iterator[None]
"""It yields whenever it has to wait for word from a worker."""


class Attempt:
    def __init__(self, name: str, arrival: Arrival, gateway: Gateway, on_end: Callable[["Attempt"], None]) -> None:
        self.arrival = arrival
        self.route: Route = "local"
        self.cached_tokens = 0
        self.first_token_s: float | None = None
        self.seconds = 0.0
        self._name = name
        self._gateway = gateway
        self._clock = gateway.clock
        self._arrived_at = self._clock.now
        self._on_end = on_end
        self._heard: set[str] = set()
        self._steps = self._travel()
        self._go_on()

    @property
    def token_time_s(self) -> float:
        """The mean from its first token on, so a wait for state counts."""
        return (self.seconds - (self.first_token_s or 0)) / max(1, self.arrival.output_tokens - 1)

    def _go_on(self) -> None:
        next(self._steps, None)

    def _word(self, news: str, after_s: float | None = None) -> Action:
        """For a worker to call. The news then takes a round trip: to the gateway, and on to the next worker."""

        def hear() -> None:
            self._heard.add(news)
            self._go_on()

        delay_s = self._gateway.cluster.worker.link.message_s if after_s is None else after_s
        return lambda: self._clock.at(self._clock.now + delay_s, hear)

    def _until(self, *either: str) -> Steps:
        while self._heard.isdisjoint(either):
            yield

    def _travel(self) -> Steps:
        gateway, arrival = self._gateway, self.arrival
        leader = yield from self._follow_leaders()
        placement, yields = gateway.place(arrival)
        self.route = placement.route
        prefill, decode = gateway.workers[placement.prefill.worker.id], gateway.workers[placement.decode.id]
        self._count_as_load(placement, prefill, decode, yields)
        if copy := placement.prefill.copy:
            yield from self._copy(copy, gateway.workers[copy.source], prefill)

        steps, hands_off = arrival.output_tokens - 1, prefill is not decode and arrival.output_tokens > 1
        whole = arrival.prompt_tokens + steps
        prompt = Task(arrival.keys, arrival.prompt_tokens, arrival.prompt_tokens if hands_off else whole, computes=True)
        prompt.patience = yields * PATIENCE * arrival.prompt_tokens
        stream = Task(arrival.keys, arrival.prompt_tokens, whole, loads=False) if hands_off else prompt
        stream.on_end = self._word("ended")
        tell_of_token = self._word("first token")

        def on_first_token() -> None:
            prefill.load_tracker.begin(self._name)
            if steps and not hands_off:
                decode.decode(stream, steps)
            tell_of_token()

        prompt.on_token = on_first_token
        if hands_off:
            yield from self._begin_hand_off(prompt, stream, prefill, decode)
        else:
            prefill.submit(prompt)
        yield from self._until("first token")
        self.first_token_s = self._clock.now - self._arrived_at
        self.cached_tokens = max(prompt.cached, stream.cached)
        self._dismiss(leader)

        if hands_off:
            yield from self._until("restored")
            self._leave(prefill, prompt)
            decode.decode(stream, steps)
        if steps:
            yield from self._until("ended")
        self.seconds = self._clock.now - self._arrived_at
        self._leave(prefill, prompt)
        self._leave(decode, stream if hands_off else None)
        gateway.lengths.note(arrival.output_tokens)
        self._on_end(self)

    def _follow_leaders(self) -> Generator[None, None, Leader]:
        gateway, keys = self._gateway, self.arrival.keys
        pooled = gateway.pooled(keys)
        while pooled < len(keys) and (ahead := gateway.leader_of(keys, pooled)):
            self._heard.clear()
            ahead.followers.append(self._word("led", after_s=0))
            yield from self._until("led")
            before, pooled = pooled, gateway.pooled(keys)
            if pooled <= before:
                break
        leader = Leader(keys, pooled)
        if pooled < len(keys):
            gateway.leaders.append(leader)
        return leader

    def _dismiss(self, leader: Leader) -> None:
        if leader.pooled < len(leader.keys):
            self._gateway.leaders.remove(leader)
        for tell in leader.followers:
            tell()

    def _count_as_load(self, placement: Placement, prefill: Worker, decode: Worker, yields: bool) -> None:
        name, tokens, keys = self._name, self.arrival.prompt_tokens, self.arrival.keys
        prefill.load_tracker.assign(name, tokens, keys, computes=True, decodes=prefill is decode)
        prefill.load_tracker.expect(name, placement.prefill.compute_s, yields)
        if decode is not prefill:
            decode.load_tracker.assign(name, tokens, keys, computes=False, decodes=True)
        if plan := placement.hand_off:
            decode.load_tracker.expect(name, plan.processor_s, yields)
            LinkLoad(prefill.load_tracker, decode.load_tracker).add(name, plan.link_s)

    def _copy(self, copy: PrefixCopy, source: Worker, receiver: Worker) -> Steps:
        name, keys = f"{self._name}-prefix", self.arrival.keys[: copy.tokens // self._gateway.page_tokens]
        lent = Task(keys, copy.tokens, copy.tokens, on_ready=self._word("lent"))
        room = Task(keys, copy.tokens, copy.tokens, loads=False, on_ready=self._word("room"))
        for worker in (source, receiver):
            worker.load_tracker.assign(name, copy.tokens, keys, computes=False, decodes=False)
        LinkLoad(source.load_tracker, receiver.load_tracker).add(name, copy.plan.link_s)
        self._word("called off", after_s=copy.reserve_timeout_s)()
        source.submit(lent)
        yield from self._until("lent", "called off")
        receiver.submit(room)
        yield from self._until("room", "called off")
        if "called off" not in self._heard:
            receiver.restore(room, source, lent, self._word("copied"))
            yield from self._until("copied")
        for worker, task in ((source, lent), (receiver, room)):
            worker.load_tracker.forget(name)
            worker.release(task)

    def _begin_hand_off(self, prompt: Task, stream: Task, prefill: Worker, decode: Worker) -> Steps:
        stream.on_ready, stream.on_token = self._word("reserved"), lambda: decode.load_tracker.begin(self._name)
        decode.submit(stream)
        yield from self._until("reserved")
        prompt.on_ready = self._word("offered")
        prefill.submit(prompt)
        yield from self._until("offered")
        tell = self._word("restored")

        def on_restored() -> None:
            LinkLoad(prefill.load_tracker, decode.load_tracker).remove(self._name)
            tell()

        decode.restore(stream, prefill, prompt, on_restored)

    def _leave(self, worker: Worker, task: Task | None) -> None:
        worker.load_tracker.forget(self._name)
        if task:
            worker.release(task)
