"""A simulated restore, over links that it shares with others."""

from dataclasses import dataclass
from typing import NamedTuple

from kvrelay.planner.simulator.clock import Action, Clock
from kvrelay.planner.simulator.cluster import WorkerPrices
from kvrelay.planner.simulator.stepper import Stepper
from kvrelay.planner.simulator.task import Task
from kvrelay.results import RestoreMethod
from kvrelay.routing.costs import LinkCosts
from kvrelay.routing.restore import RestoreInputs, RestorePlan, plan_restore

PIECES = 8
"""The least that a restore takes its turns on a link in, unless they would be shorter than `PIECE_S`."""
PIECE_S = 0.04


@dataclass(slots=True)
class Port:
    """One direction of a worker's link, or a tier. Pieces cross it in turn."""

    free_at: float = 0.0
    pieces: int = 0
    carried_bytes: float = 0.0


class Source(NamedTuple):
    ports: tuple[Port, ...]
    costs: LinkCosts
    tokens: int
    computing: Task | None = None
    """The task whose steps it follows, if the state is not there yet."""
    ready_at: float = 0.0
    is_tier: bool = False


class Restore:
    """It divides what is left with the scheduler's plan again whenever the link or the processor finishes something."""

    def __init__(
        self,
        clock: Clock,
        prices: WorkerPrices,
        stepper: Stepper,
        task: Task,
        source: Source,
        restore_method: RestoreMethod,
        done: Action,
    ) -> None:
        self._clock = clock
        self._prices = prices
        self._stepper = stepper
        self._task = task
        self._source = source
        self._restore_method = restore_method
        self._done = done
        self._front = task.computed
        self._unclaimed = source.tokens - task.computed
        self._piece_tokens = max(self._unclaimed / PIECES, PIECE_S / (prices.sizes.kv * source.costs.byte_s))
        self._sent = self._to_recompute = self._to_project = self._hidden_coming = 0
        self._arrives_at: float | None = None
        self._working = False
        task.restorer = self
        stepper.add(task)
        if source.computing:
            source.computing.on_step = self._replan
        self._replan()

    def take_work(self, budget: int) -> tuple[int, int, int]:
        start, count, projected = self._front, min(self._to_recompute, budget), self._to_project
        self._front += count
        self._unclaimed -= count
        self._to_recompute -= count
        self._to_project, self._working = 0, bool(count or projected)
        return start, start + count, projected

    def finish_work(self) -> None:
        self._working = False
        self._replan()

    def _replan(self) -> None:
        if self._task.restorer is not self:
            return
        if self._unclaimed:
            plan = plan_restore(self._situation(), self._restore_method)
            self._to_recompute = plan.recompute
            if self._arrives_at is None:
                self._send(plan)
        if self._to_recompute or self._to_project:
            self._stepper.wake()
        elif not (self._unclaimed or self._working) and self._arrives_at is None:
            self._stepper.line.remove(self._task)
            self._task.restorer = None
            self._task.computed = self._task.promised = self._source.tokens
            self._done()

    def _situation(self) -> RestoreInputs:
        source, sizes, compute, now = self._source, self._prices.sizes, self._prices.compute, self._clock.now
        # A real link's meter sees the share of it that this restore gets.
        sharers = max(port.pieces for port in source.ports) + (self._arrives_at is None)
        byte_s = self._byte_s() * sharers
        projecting_s = compute.project_s * (self._to_project + self._hidden_coming)
        situation = RestoreInputs(
            start=self._front,
            tokens=self._unclaimed,
            compute=compute,
            kv_token_s=sizes.kv * byte_s,
            hidden_token_s=sizes.hidden * byte_s,
            hidden_tokens=self._unclaimed * sizes.hidden_is_smaller,
            link_wait_s=(self._arrives_at or now) - now + source.costs.message_s,
            processor_wait_s=self._stepper.wait_s(self._task) + projecting_s,
            source_wait_s=max(0.0, source.ready_at - now),
            streams=self._stepper.streams + self._prompts_behind(),
            receiving_share=source.costs.receiving_share() / sharers,
        )
        return situation.as_stored(sizes.hidden_is_smaller) if source.is_tier else situation

    def _prompts_behind(self) -> int:
        return sum(other.order > self._task.order and not other.restorer for other in self._stepper.line)

    def _byte_s(self) -> float:
        costs = self._source.costs
        ratio = 1.0 if self._source.is_tier else self._prices.sizes.wire_ratio(False, costs, self._stepper.streams)
        return costs.byte_s * ratio

    def _send(self, plan: RestorePlan) -> None:
        source, sizes, loaded = self._source, self._prices.sizes, plan.kv + plan.hidden
        there = source.computing.promised if source.computing else source.tokens
        tokens = min(loaded, there - self._front - plan.recompute - self._sent, int(self._piece_tokens) + 1)
        if tokens <= 0:
            return
        hidden = tokens * sizes.hidden_is_smaller if source.is_tier else tokens * plan.hidden // loaded
        size = (tokens - hidden) * sizes.kv + hidden * sizes.hidden
        self._sent += tokens
        self._unclaimed -= tokens
        self._hidden_coming = hidden
        self._stepper.stolen_s += size * source.costs.receiving_byte_s
        seconds = size * self._byte_s()
        for port in source.ports:
            port.free_at = max(port.free_at, self._clock.now) + seconds
            port.pieces += 1
            port.carried_bytes += seconds / source.costs.byte_s
        self._arrives_at = max(port.free_at for port in source.ports)
        # Layers leave as they are written, so state under way arrives no sooner than its step ends.
        if source.computing and self._front + plan.recompute + self._sent > source.computing.computed:
            self._arrives_at = max(self._arrives_at, source.computing.promised_at)
        self._clock.at(self._arrives_at, self._arrive)

    def _arrive(self) -> None:
        for port in self._source.ports:
            port.pieces -= 1
        self._to_project += self._hidden_coming
        self._arrives_at, self._hidden_coming = None, 0
        self._replan()
