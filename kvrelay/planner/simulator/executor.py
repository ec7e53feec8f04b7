"""A simulated executor, which runs the scheduler's steps by advancing the clock as the cost model says.

Going through the scheduler for every token would be too slow. So the executor holds a stream in flight for as many
steps as its block has room for, and then returns all of those tokens at once. Steps in which only held streams take
part are taken together as one run, whose length has a closed form.
"""

from collections.abc import Callable
from functools import partial
from heapq import heapify, heappop, heappush
from itertools import islice
from math import ceil, sqrt
from typing import NamedTuple

from kvrelay.engine.admission import preemption_order
from kvrelay.engine.scheduler import Scheduler
from kvrelay.engine.step import ScheduledSequence, SequenceResult, Step, StepResult
from kvrelay.planner.simulator.clock import Clock
from kvrelay.protocol.job import Sampled
from kvrelay.routing.costs import batch_class
from kvrelay.routing.work import StepWork

TOKEN, LAST_TOKEN = Sampled(0), Sampled(0, "length")
NO_WORK = StepWork()

Latencies = list[tuple[float, int]]
"""Inter-token latencies from each answer's second token on, each with the number of tokens that had it."""


class Answer(NamedTuple):
    """The positions of an answer's tokens, which the trace knows and the scheduler does not."""

    start: int
    end: int


class _Held(NamedTuple):
    due_step: int
    job: str
    first_step: int
    scheduled: ScheduledSequence
    growth: float
    """Each token adds this much to the context that the stream attends to."""


class SimulatedExecutor:
    def __init__(
        self,
        clock: Clock,
        scheduler: Scheduler,
        batch_factors: tuple[float, ...],
        latencies: Latencies,
        deliver_events: Callable[[], None],
        on_export_step: Callable[[ScheduledSequence, float], None],
    ) -> None:
        """`on_export_step` is told when a step begins on a prompt that a peer is fetching, and when it will end."""
        self.answers: dict[str, Answer] = {}
        self.stolen_s = 0.0
        """Receiving has taken this much processor time, which the next step makes up for."""
        self._clock = clock
        self._scheduler = scheduler
        self._costs = scheduler.costs
        self._batch_factors = batch_factors
        self._factor = 1.0
        self._latencies = latencies
        self._deliver_events = deliver_events
        self._on_export_step = on_export_step

        self._held: list[_Held] = []  # This is a heap.
        self._step = 0
        self._context_tokens = 0
        self._attended_tokens = self._attended_growth = self._unreported_attended = 0.0
        self._prompt_tokens = 0
        self._second_tokens = 0
        self._single_step: list[ScheduledSequence] = []

        self._is_busy = False
        self._woken = False
        self._run_number = 0
        self._run_steps = 0
        self._began_at = self._ends_at = self._first_step_s = self._growth_s = 0.0

    @property
    def answer_tokens(self) -> int:
        """The tokens that the held streams have generated so far."""
        generated = self._context_tokens - self._prompt_tokens
        if self._run_steps < 2:
            return generated
        share = (self._clock.now - self._began_at) / (self._ends_at - self._began_at)
        return generated + int(share * self._run_steps) * len(self._held)

    def wake(self) -> None:
        """Ask the scheduler for a step as soon as the running one ends."""
        self._woken = True
        if not self._is_busy:
            self._is_busy = True
            self.stolen_s = 0.0  # Receiving on an idle worker has delayed no step.
            self._began_at = self._clock.now
            self._run(0)
        elif self._run_steps > 1:
            # Step times grow linearly along a run, so the steps that have begun are the root of a quadratic.
            linear_s, elapsed_s = self._first_step_s - self._growth_s / 2, self._clock.now - self._began_at
            begun = max(1, ceil(2 * elapsed_s / (linear_s + sqrt(linear_s**2 + 2 * self._growth_s * elapsed_s))))
            if begun < self._run_steps:
                self._run(begun)

    def _begin(self) -> None:
        step = self._schedule()
        work = step.work if step else NO_WORK
        costs, streams, context = self._costs, len(self._held) + work.streams, self._attended_tokens + work.context
        for scheduled in step.sequences if step else ():
            if scheduled.samples and scheduled.end - scheduled.start == 1 and not scheduled.sampler_setup:
                self._hold(scheduled)
            else:
                self._single_step.append(scheduled)
        stolen_s, self.stolen_s = self.stolen_s, 0.0
        if not (self._held or self._single_step):
            self._is_busy = False
            if self._woken:
                self.wake()
            return
        self._factor = factor = self._batch_factors[batch_class(int(streams))] if streams else 1.0
        step_s = factor * costs.decode_s(int(streams), context) if streams or work.tokens else 0.0
        step_s += costs.pass_s(streams + work.tokens) - costs.pass_s(streams)
        step_s += work.tokens * costs.token_s + work.pairs * costs.pair_s + work.projected * costs.project_s
        self._began_at, self._first_step_s = self._clock.now, step_s + stolen_s
        self._growth_s = factor * self._attended_growth * costs.context_s
        is_uniform = not (self._single_step or self._second_tokens or stolen_s or self._woken)
        self._run(self._held[0].due_step - self._step if is_uniform else 1)
        for scheduled in self._single_step:
            if scheduled.signals_layers:
                self._on_export_step(scheduled, self._ends_at)

    def _schedule(self) -> Step | None:
        scheduler = self._scheduler
        # A stream in flight cannot be preempted, so those that the scheduler may pick are returned first.
        if (lacking := len(scheduler.admitted) - len(self._held) - scheduler.cache.available) > 0:
            self._return_early({victim.job.id for victim in islice(preemption_order(scheduler.admitted), lacking)})
        # The scheduler's prices follow the last step, as a server's do. They also make up for the held tokens.
        costs, factor = self._costs, self._factor
        unreported_s = self._unreported_attended * costs.context_s / max(1, len(self._held))
        scheduler.costs = costs._replace(
            step_s=factor * costs.step_s,
            stream_s=factor * (costs.stream_s + unreported_s),
            context_s=factor * costs.context_s,
            expert_s=factor * costs.expert_s,
        )
        self._woken = False
        step = scheduler.schedule()
        self._deliver_events()
        return step

    def _hold(self, scheduled: ScheduledSequence) -> None:
        answer = self.answers[scheduled.job]
        capacity = len(scheduled.blocks.kv) * self._scheduler.cache.block_tokens
        steps = min(answer.end - scheduled.end, capacity - scheduled.start)
        sparsity = self._costs.sparsity
        attended = sparsity.context(scheduled.end)
        growth = (sparsity.context(scheduled.end + steps) - attended) / steps
        heappush(self._held, _Held(self._step + steps, scheduled.job, self._step, scheduled, growth))
        self._attended_tokens += attended
        self._attended_growth += growth
        self._context_tokens += scheduled.end
        self._prompt_tokens += answer.start
        if scheduled.start == answer.start:
            self._second_tokens += 1

    def _run(self, steps: int) -> None:
        self._run_steps = steps
        self._run_number += 1
        self._ends_at = self._began_at + steps * (self._first_step_s + self._growth_s * (steps - 1) / 2)
        self._clock.at(max(self._ends_at, self._clock.now), partial(self._end, self._run_number))

    def _end(self, run_number: int) -> None:
        if run_number != self._run_number:  # That run was cut short.
            return
        steps, self._run_steps = self._run_steps, 0
        tokens = steps * len(self._held)
        if tokens > self._second_tokens:
            self._latencies.append(((self._ends_at - self._began_at) / steps, tokens - self._second_tokens))
        self._second_tokens = 0
        self._step += steps
        self._context_tokens += tokens
        self._attended_tokens += steps * self._attended_growth
        self._unreported_attended += steps * self._attended_growth
        done = [(scheduled, 1 if scheduled.samples else 0) for scheduled in self._single_step]
        self._single_step = []
        while self._held and self._held[0].due_step == self._step:
            done.append(self._release(heappop(self._held)))
        self._report(done)
        self._begin()

    def _return_early(self, jobs: set[str]) -> None:
        returned = [self._release(held) for held in self._held if held.job in jobs]
        self._held = [held for held in self._held if held.job not in jobs]
        heapify(self._held)
        self._report(returned)

    def _release(self, held: _Held) -> tuple[ScheduledSequence, int]:
        tokens = self._step - held.first_step
        self._context_tokens -= held.scheduled.end + tokens
        self._attended_tokens -= self._costs.sparsity.context(held.scheduled.end) + tokens * held.growth
        self._attended_growth -= held.growth
        self._unreported_attended -= tokens * held.growth
        self._prompt_tokens -= self.answers[held.job].start
        return held.scheduled, tokens

    def _report(self, done: list[tuple[ScheduledSequence, int]]) -> None:
        """Give the scheduler this many tokens for each of these sequences."""
        if not done:
            return
        results = []
        for scheduled, count in done:
            is_last = count and scheduled.end + count == self.answers[scheduled.job].end
            results.append(SequenceResult((TOKEN,) * (count - 1) + (LAST_TOKEN,) if is_last else (TOKEN,) * count))
        step = Step("", tuple([scheduled for scheduled, _ in done]), NO_WORK, ())
        self._scheduler.update(step, StepResult(tuple(results)))
        self._deliver_events()
