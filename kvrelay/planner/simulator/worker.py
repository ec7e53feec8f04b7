"""A simulated worker: who gets memory when, and what then becomes of them."""

from collections.abc import Mapping
from functools import partial
from itertools import count

from kvrelay.planner.simulator.clock import Action, Clock
from kvrelay.planner.simulator.cluster import Cluster
from kvrelay.planner.simulator.memory import Memory
from kvrelay.planner.simulator.restore import Port, Restore, Source
from kvrelay.planner.simulator.stepper import Gaps, Stepper
from kvrelay.planner.simulator.task import Task
from kvrelay.results import Role
from kvrelay.routing.chunks import MAX_ADMITTED, PREFETCHED
from kvrelay.routing.load_tracker import LoadTracker
from kvrelay.routing.prefixes import Level, PrefixIndex
from kvrelay.routing.views import WorkerView


class Worker:
    def __init__(
        self,
        name: str,
        role: Role,
        clock: Clock,
        cluster: Cluster,
        page_tokens: int,
        indexes: Mapping[Level, PrefixIndex],
        gaps: Gaps,
    ) -> None:
        self.name = name
        self.load_tracker = LoadTracker(clock.read, cluster.worker.pool_tokens, page_tokens)
        self.sending, self.receiving = Port(), Port()
        self._role: Role = role
        self._clock = clock
        self._cluster = cluster
        self._prices = cluster.worker
        self._memory = Memory(name, self._prices, page_tokens, indexes)
        self._stepper = Stepper(clock, cluster, self._memory, gaps, self._admit)
        self._tier_ports = {tier: Port() for tier in self._prices.tiers}
        self._waiting: list[Task] = []
        self._admitted = 0
        self._order = count()

    def view(self, keys: list[bytes], yields: bool) -> WorkerView:
        self.load_tracker.answer_tokens = self._stepper.answer_tokens
        return self.load_tracker.view(self.name, self._role, self._prices.compute, keys, yields)

    def submit(self, task: Task) -> None:
        task.order = next(self._order)
        self._waiting.append(task)
        self._admit()

    def restore(self, task: Task, sender: "Worker", offer: Task, done: Action) -> None:
        """Fill a task with what `offer` has, or is about to compute."""
        ports, costs = (sender.sending, self.receiving), self._prices.link
        if offer.computes:
            ready_s = sender._stepper.wait_s(offer) + self._prices.compute.prefill_s(
                offer.promised, offer.prompt_tokens
            )
            source = Source(ports, costs, offer.prompt_tokens, offer, self._clock.now + ready_s)
        else:
            source = Source(ports, costs, max(offer.computed, task.computed))
        self._restore(task, source, done)

    def decode(self, task: Task, steps: int) -> None:
        task.steps = steps
        self._stepper.join(task)

    def release(self, task: Task) -> None:
        """End a task that is waiting, holding or finished, as often as you like."""
        if task in self._waiting:
            self._waiting.remove(task)
        elif not task.released:
            self._admitted -= 1
            task.released = True
            if not task.restorer:
                self._memory.release(task)
        task.released = True
        self._admit()

    def _admit(self) -> None:
        """In order, up to the first that does not fit. A prompt takes no memory before its turn, except to load."""
        if not self._waiting:
            return
        chunk_tokens, place = self._prices.compute.chunk_tokens, 0
        ahead = [0, 0]  # the tokens that go before a newcomer's, and before those of one that yields
        for other in self._stepper.line:
            _count_ahead(ahead, other)
        while place < len(self._waiting) and self._admitted < MAX_ADMITTED:
            task = self._waiting[place]
            early = task.computes and ahead[task.patience > 0] >= chunk_tokens
            stored = None if early and place >= PREFETCHED else self._memory.stored(task)
            if (not early or stored) and self._memory.take(task, early):
                del self._waiting[place]
                self._admitted += 1
                if stored:
                    tier, tokens = stored
                    source = Source((self._tier_ports[tier],), self._prices.tiers[tier].costs, tokens, is_tier=True)
                    task.cached = tokens
                    self._restore(task, source, partial(self._start, task))
                else:
                    self._start(task)
                _count_ahead(ahead, task)
            elif early:
                place += 1
            else:
                return

    def _restore(self, task: Task, source: Source, done: Action) -> None:
        def settle() -> None:
            self._memory.seal(task)
            if task.released:
                self._memory.release(task)
                self._clock.at(self._clock.now, self._admit)
            else:
                done()

        Restore(self._clock, self._prices, self._stepper, task, source, self._cluster.restore_method, settle)

    def _start(self, task: Task) -> None:
        if task.computes:
            self._stepper.add(task)
        task.on_ready()


def _count_ahead(ahead: list[int], task: Task) -> None:
    if task.computes and not task.restorer:
        ahead[1] += task.prompt_tokens - task.computed
        ahead[0] += 0 if task.patience else task.prompt_tokens - task.computed
