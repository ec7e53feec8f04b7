"""A simulated worker's steps. It follows the engine's batcher, and takes as long as the cost model says."""

from bisect import insort
from functools import partial
from heapq import heappop, heappush
from math import ceil, sqrt
from operator import attrgetter

from kvrelay.planner.simulator.clock import Action, Clock
from kvrelay.planner.simulator.cluster import Cluster
from kvrelay.planner.simulator.memory import Memory
from kvrelay.planner.simulator.task import Task
from kvrelay.routing.chunks import chunk_within, streams_go_first

ORDER = attrgetter("order")
Gaps = list[tuple[float, int]]
"""Seconds between tokens from an answer's second on, each with how many tokens came so."""


class Stepper:
    """Steps that only decode are taken as one run, whose length has a closed form, until something cuts it short."""

    def __init__(self, clock: Clock, cluster: Cluster, memory: Memory, gaps: Gaps, on_stepped: Action) -> None:
        self.line: list[Task] = []
        """Those that have a prompt to compute or state to restore, oldest first."""
        self.stolen_s = 0.0
        """What receiving has taken from the processor since a step began."""
        self._clock = clock
        self._cluster = cluster
        self._costs = cluster.worker.compute
        self._memory = memory
        self._gaps = gaps
        self._on_stepped = on_stepped

        self._streams: list[tuple[int, int, Task]] = []  # a heap, by the step with which each ends
        self._joining: list[Task] = []
        self._just_joined: list[Task] = []
        self._steps = self._context_tokens = self._generated = 0

        self._work: list[tuple[Task, int]] = []
        self._run_steps = 0
        self._began_at = self._ends_at = self._first_step_s = self._growth_s = 0.0
        self._plans = 0
        """Counts them, so that the end of one which was cut short is ignored."""

    @property
    def streams(self) -> int:
        return len(self._streams)

    @property
    def answer_tokens(self) -> int:
        """Those of its present streams."""
        if self._run_steps < 2:
            return self._generated
        share = (self._clock.now - self._began_at) / (self._ends_at - self._began_at)
        return self._generated + int(share * self._run_steps) * len(self._streams)

    def add(self, task: Task) -> None:
        insort(self.line, task, key=ORDER)
        self.wake()

    def join(self, task: Task) -> None:
        self._joining.append(task)
        self.wake()

    def wake(self) -> None:
        """Have a new step planned as soon as the running one ends."""
        if not self._run_steps:
            self._schedule(0, self._clock.now)
            self._run_steps = -1
        elif self._run_steps > 1:
            middle_s, elapsed_s = self._first_step_s - self._growth_s / 2, self._clock.now - self._began_at
            begun = max(1, ceil(2 * elapsed_s / (middle_s + sqrt(middle_s**2 + 2 * self._growth_s * elapsed_s))))
            if begun < self._run_steps:
                self._run(begun)

    def wait_s(self, task: Task) -> float:
        """How long until a step could take up this task's work."""
        step_s = self._ends_at - self._clock.now if self._work else 0.0
        for other in self._in_turn():
            if other is task:
                break
            if not other.restorer:
                step_s += self._costs.prefill_s(other.promised, other.prompt_tokens)
        return step_s

    def _in_turn(self) -> list[Task]:
        return sorted(self.line, key=lambda task: task.patience > 0) if len(self.line) > 1 else self.line

    def _begin(self) -> None:
        for task in self._joining:
            heappush(self._streams, (self._steps + task.steps, task.order, task))
            self._context_tokens += task.prompt_tokens + 1
        self._just_joined, self._joining = self._joining, []

        costs, streams = self._costs, len(self._streams)
        tokens, pairs, projected = self._choose_work() if self.line else (0, 0, 0)
        if not (streams or self._work):
            self._run_steps, self.stolen_s = 0, 0.0
            return
        step_s = costs.decode_s(streams, self._context_tokens) if streams or tokens else 0.0
        step_s += tokens * costs.token_s + pairs * costs.pair_s + projected * costs.project_s + self.stolen_s
        self._began_at, self._first_step_s, self._growth_s = self._clock.now, step_s, streams * costs.context_s
        alone = self._work or self._just_joined or self.stolen_s
        self.stolen_s = 0.0
        self._run(1 if alone else self._streams[0][0] - self._steps)
        for task, end in self._work:
            if not task.restorer:
                task.promised, task.promised_at = end, self._ends_at
                task.on_step()

    def _choose_work(self) -> tuple[int, float, int]:
        """An allowance shared oldest first. A prompt that ends in the step shares it only with others that end."""
        in_turn, one_ends = self._in_turn(), False
        budget = self._allowance(next((task for task in in_turn if not task.restorer), None))
        tokens, pairs, projected, passing = 0, 0.0, 0, 0
        for task in in_turn:
            if task.restorer:
                start, end, to_project = task.restorer.take_work(0 if one_ends else budget)
            else:
                start, end, to_project = task.computed, min(task.prompt_tokens, task.computed + budget), 0
                if one_ends and end < task.prompt_tokens:
                    continue
                one_ends = end == task.prompt_tokens
            if end > start or to_project:
                self._work.append((task, end))
                budget -= end - start
                tokens, pairs, projected = tokens + end - start, pairs + (end**2 - start**2) / 2, projected + to_project
                passing += 0 if task.patience else end - start
        for task in in_turn:
            if task.patience:
                task.patience = max(0, task.patience - passing)
        return tokens, pairs, projected

    def _allowance(self, prompt: Task | None) -> int:
        streams, context = len(self._streams), self._context_tokens
        if (
            self._cluster.knows_lengths
            and streams
            and prompt
            and all(order < prompt.order for _, order, _ in self._streams)
        ):
            steps_left, missing = max(self._streams)[0] - self._steps, range(prompt.computed, prompt.prompt_tokens)
            if streams_go_first(self._costs, streams, context, steps_left, missing):
                return 0
        position = prompt.computed if prompt else 0
        return chunk_within(self._cluster.targets.tpot_s, self._costs, streams, context, position)

    def _run(self, steps: int) -> None:
        self._run_steps = steps
        self._ends_at = self._began_at + steps * (self._first_step_s + self._growth_s * (steps - 1) / 2)
        self._schedule(steps, max(self._ends_at, self._clock.now))

    def _schedule(self, steps: int, when: float) -> None:
        self._plans += 1
        self._clock.at(when, partial(self._end, self._plans, steps))

    def _end(self, plan: int, steps: int) -> None:
        if plan != self._plans:
            return
        self._run_steps = -1
        if steps and self._streams:
            self._advance_streams(steps)
        work, self._work = self._work, []
        for task, end in work:
            self._commit(task, end)
        self._on_stepped()
        self._begin()

    def _advance_streams(self, steps: int) -> None:
        streams = self._streams
        if gaps := steps * len(streams) - len(self._just_joined):
            self._gaps.append(((self._ends_at - self._began_at) / steps, gaps))
        self._steps += steps
        self._context_tokens += steps * len(streams)
        self._generated += steps * len(streams)
        for task in self._just_joined:
            if not task.computes:
                task.on_token()
        while streams and streams[0][0] == self._steps:
            task = heappop(streams)[2]
            self._context_tokens -= task.prompt_tokens + 1 + task.steps
            self._generated -= task.steps
            task.on_end()

    def _commit(self, task: Task, end: int) -> None:
        if task.restorer:
            task.restorer.finish_work()
            return
        task.computed = end
        self._memory.seal(task)
        if end == task.prompt_tokens:
            self.line.remove(task)
            self._memory.archive(task)
            task.on_token()
