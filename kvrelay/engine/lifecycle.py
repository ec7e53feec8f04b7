"""The part of the scheduler that moves sequences between states: admission, restores, preemption and ending."""

from bisect import insort
from collections.abc import Callable
from operator import attrgetter
from typing import NamedTuple, Protocol

from kvrelay.cache.manager import KVCacheManager
from kvrelay.cache.offload_pins import pin_for_offload
from kvrelay.engine import events
from kvrelay.engine.admission import (
    Admit,
    AwaitPrefix,
    Blocked,
    awaits_prefill_worker,
    decide_admissions,
    preemption_order,
)
from kvrelay.engine.keep_warm import WarmPrefixes
from kvrelay.engine.load import RunningStep, prefill_left_s, wait_s
from kvrelay.engine.queue import WaitingQueue
from kvrelay.engine.residuals import Residuals
from kvrelay.engine.restorer import Restorer
from kvrelay.engine.sequence import COMPUTES, RUNNING, Purpose, Sequence, State
from kvrelay.engine.speculation.speculator import Speculator
from kvrelay.engine.yielding import YieldingPrompts
from kvrelay.protocol.job import Failed, Offered, Reserved, Settled
from kvrelay.routing.chunks import MAX_ADMITTED
from kvrelay.routing.costs import ComputeCosts, StateSizes


class SchedulerConfig(NamedTuple):
    tpot_s: float | None = None
    """Prefill chunks are kept short enough for the streams to meet this TPOT."""
    max_sequences: int = MAX_ADMITTED
    overlap: bool = False
    """Whether a step is planned while the previous one runs."""


class SchedulerView(Protocol):
    """The scheduler's prices, sizes, settings and running step change as it runs, so the lifecycle keeps no copy."""

    costs: ComputeCosts
    sizes: StateSizes
    config: SchedulerConfig
    running_step: RunningStep | None


class Lifecycle:
    def __init__(
        self,
        scheduler: SchedulerView,
        cache: KVCacheManager,
        speculator: Speculator,
        clock: Callable[[], float],
        emit: Callable[[events.Event], None],
    ) -> None:
        self.by_job: dict[str, Sequence] = {}
        """A sequence that has ended stays here until its step in flight has ended too."""
        self.waiting = WaitingQueue()
        self.admitted: list[Sequence] = []
        """The admitted sequences hold blocks. The oldest is first, and background jobs are after all others.

        A job moves behind a newcomer that outranks it. This order decides who prefills first and is preempted last.
        """
        self.removed_jobs: list[str] = []
        """The next step tells the executor to drop its state of these jobs."""
        self.restorer = Restorer(cache, lambda: scheduler.sizes, clock, emit)
        self.residuals = Residuals(cache, self.admitted, emit)
        self.yielding = YieldingPrompts()
        self._warm = WarmPrefixes(cache, clock)
        self._scheduler = scheduler
        self._cache = cache
        self._speculator = speculator
        self._clock = clock
        self._emit = emit

    def make_room(self) -> list[Sequence]:
        """Find blocks for the running sequences, and then for waiting ones. Return those that a step can take.

        A sequence in flight cannot be preempted. It is left out of the next step, and preempted once it is in none.
        """
        left_out = self._rewind_after_residuals()
        full = [s for s in self.admitted if s.next_position >= s.capacity]
        for sequence in self._ready(full):
            while sequence.state in RUNNING and not self.grow(sequence):
                if self._end_expendable():
                    continue
                victim = self._victim_for(sequence)
                if victim is None or victim.scheduled:
                    left_out |= {sequence, victim or sequence}
                    break
                self._preempt(victim)
        while (blocked := self.admit()) and not blocked.job.background:
            youngest = next(preemption_order(self.admitted), None)
            if youngest is None or not youngest.job.background:
                break
            if youngest.scheduled:
                left_out.update(s for s in preemption_order(self.admitted) if s.job.background)
                break
            self._preempt(youngest)
        if blocked and any(map(awaits_prefill_worker, self.admitted)):
            self._refuse_waiting_offers()
        return self._ready([s for s in self.admitted if s not in left_out] if left_out else self.admitted)

    def _victim_for(self, sequence: Sequence) -> Sequence | None:
        """Return whom to preempt for a sequence that cannot grow. An offer with none waits for pinned window blocks."""
        if self._cache.is_out_of_slots(sequence.allocation, sequence.next_length):
            return sequence  # A slot's owner would lose its state. This one waits at the front of the queue instead.
        return next(preemption_order(self.admitted), None)

    def _rewind_after_residuals(self) -> set[Sequence]:
        """Rewind the sequences whose residual has arrived. Return those that must first leave their step."""
        in_flight = set()
        for sequence in self.residuals.owners_to_rewind():
            if sequence.scheduled:
                in_flight.add(sequence)
            else:
                self.residuals.rewind(sequence)
                self.leave_batch(sequence)
                self.run(sequence)
        return in_flight

    def _end_expendable(self) -> bool:
        """End a sequence that holds blocks for a residual alone, and return whether there was one."""
        if sequence := next((s for s in reversed(self.admitted) if s in self.residuals.expendable), None):
            self._emit(Failed(sequence.job.id, "other requests needed its blocks"))
            self.end(sequence)
        return sequence is not None

    def _ready(self, sequences: list[Sequence]) -> list[Sequence]:
        """Return those that are in no step, or that can follow their step in flight."""
        if self._scheduler.config.overlap:
            return [
                s
                for s in sequences
                if not s.scheduled or (s.scheduled.end < s.max_length and not (s.restore or s.scheduled.compaction))
            ]
        return [s for s in sequences if not s.scheduled]

    def grow(self, sequence: Sequence, drafted: int = 0) -> bool:
        """Make room for all of a sequence's tokens, for one that a step in flight is sampling, and for a draft."""
        self._warm.expire()
        allocation, position = sequence.allocation, sequence.next_position
        if not self._cache.grow(allocation, position, sequence.next_length + drafted):
            return False
        sequence.stream_blocks = sequence.block_ids
        sequence.capacity = self._cache.room_end(allocation, position)
        return True

    def _preempt(self, victim: Sequence) -> None:
        """Free the victim's blocks. It later recomputes whatever the prefix cache no longer has."""
        self.admitted.remove(victim)
        self.restorer.cancel(victim)
        self._free(victim)
        victim.state = State.WAITING
        victim.computed = victim.compacted = victim.capacity = 0
        victim.stats.loads.clear()
        self.leave_batch(victim)
        self.waiting.put_back(victim)

    def _refuse_waiting_offers(self) -> None:
        """Have their decode workers compute these prompts, so that two workers never wait for each other's blocks.

        A reservation here waits for another worker's prefill. After a role change, that worker's blocks may be
        reserved for the very prompts that wait here.
        """
        for sequence in [sequence for sequence in self.waiting if sequence.purpose is Purpose.OFFER]:
            self._emit(Failed(sequence.job.id, "its blocks are reserved for hand-offs that it receives"))
            self.end(sequence)
        self.admit()

    def admit(self) -> Sequence | None:
        """Carry out the admission rule, and return the sequence that blocks the queue if there is one."""
        if not self.waiting:
            return None
        limits = self._scheduler.costs.chunk_tokens, self._scheduler.config.max_sequences + len(self.residuals.fetching)
        for decision in decide_admissions(self.waiting, self.admitted, self._cache, *limits):
            match decision:
                case Admit():
                    self._allocate(decision)
                case AwaitPrefix(sequence, prefix):
                    sequence.awaited = prefix
                    self._cache.expect_reuse(prefix.owner.allocation, prefix.tokens)
                case Blocked(sequence):
                    return self.admit() if self.residuals.expendable and self._end_expendable() else sequence
        return None

    def _allocate(self, decision: Admit) -> None:
        sequence = decision.sequence
        reuse_ends = sequence.job.fork.next_block, self._warm.marked_blocks(sequence.job)
        self._warm.expire()
        self._cache.allocate(sequence.allocation, decision.hit, decision.start, reuse_ends)
        self._warm.record_use(sequence)
        self.waiting.admit(sequence)
        insort(self.admitted, sequence, key=attrgetter("job.background"))
        if self.waiting.has_priorities:
            # The outranked jobs move back. If the newcomer moved up instead, it would pass other tenants' jobs.
            self.admitted.sort(key=lambda other: (other.job.background, sequence.job.outranks(other.job)))
        sequence.state, sequence.awaited = State.HOLDING, None
        sequence.computed = len(decision.hit) * self._cache.block_tokens
        sequence.stats.record_admission(sequence.computed)
        if not (decision.start > len(decision.hit) and self.restorer.begin_from_tier(sequence)):
            self._start(sequence)

    def _start(self, sequence: Sequence) -> None:
        """Set a sequence going, now that it has its blocks and whatever the tiers held of it."""
        job, cache, allocation = sequence.job, self._cache, sequence.allocation
        written, forked = sequence.computed, 0
        if not sequence.stats.started:
            cache.allocate_hidden(allocation, written)
            if sequence.purpose in COMPUTES and written == job.fork.block * cache.block_tokens:
                forked = cache.fork(allocation, job.fork.block, job.fork.tokens)
        sequence.computed += forked
        sequence.stats.record_start(self._clock(), sequence.computed, forked)
        if sequence.purpose in COMPUTES:
            self.run(sequence)

        if sequence.purpose is Purpose.RECEIVE:
            self._emit(Reserved(job.id, written))
            if job.stage:
                self.restorer.open_stage(sequence, job.stage)
        elif sequence.purpose is Purpose.LEND:
            if cache.recurrent:
                cache.recurrent.lend(allocation)
            self._export(sequence, written, written)
            self._emit(events.ExportComplete(job.id))
            self._emit(Offered(job.id, written, written, allocation.hidden_end, 0.0))
        elif sequence.purpose is Purpose.OFFER:
            length, costs = sequence.tokens.length, self._scheduler.costs
            ready_in_s = wait_s(sequence, self.admitted, costs, self._scheduler.running_step, self._clock())
            ready_in_s += prefill_left_s(sequence, costs, sequence.computed)
            self._export(sequence, written, length)
            self._emit(Offered(job.id, length, sequence.computed, allocation.hidden_end, ready_in_s))

    def _export(self, sequence: Sequence, written: int, tokens: int) -> None:
        job, hidden_end = sequence.job.id, sequence.allocation.hidden_end
        window_start = self._cache.rule.window_start(tokens, sequence.tokens.length)
        self._emit(events.Export(job, sequence.block_ids, written, tokens, hidden_end, window_start=window_start))

    def run(self, sequence: Sequence) -> None:
        sequence.state = State.DECODING if sequence.tokens.length - sequence.computed == 1 else State.PREFILLING
        if sequence.is_compacting:
            self.yielding.add(sequence)

    def end(self, sequence: Sequence) -> None:
        """End a sequence in any state. If it is in a step, its blocks are freed when that step's result is in."""
        if sequence.state is not State.DONE:
            if sequence.state is State.WAITING:
                self.waiting.cancel(sequence)
            else:
                self.admitted.remove(sequence)
            sequence.state = State.DONE
            self.waiting.forget(sequence)
            self.restorer.cancel(sequence)
            self.leave_batch(sequence)
            self._emit(events.Ended(sequence.job.id))
        if sequence.scheduled is None:
            if self._cache.rule.has_end_state:
                self._offload(sequence, is_ending=True)
            self._free(sequence)
            del self.by_job[sequence.job.id]

    def leave_batch(self, sequence: Sequence) -> None:
        sequence.has_sampler = False
        if sequence.last_step:
            self.removed_jobs.append(sequence.job.id)

    def _free(self, sequence: Sequence) -> None:
        self._speculator.release(sequence)
        self.residuals.release(sequence)
        self._warm.record_use(sequence)
        self._cache.free(sequence.allocation)
        self._emit(events.Freed(sequence.job.id))

    def finish_step(self, sequence: Sequence) -> None:
        """Cache what a step has computed. The tiers pin a reuse point's window before the sequence can free it."""
        self._cache.finish_step(sequence.allocation, sequence.computed)
        self._offload(sequence)
        self._cache.slide(sequence.allocation, sequence.computed)

    def _offload(self, sequence: Sequence, is_ending: bool = False) -> None:
        if self._cache.tiers and (new := pin_for_offload(self._cache, sequence.allocation, is_ending)):
            job, (first, pinned, end_states) = sequence.job, new
            cost = self._scheduler.costs.relative_cost(sequence.tokens.length, job.segments)
            keys = sequence.tokens.keys[: len(pinned.blocks)]
            self._emit(events.Offload(job.id, keys, first, pinned, cost, job.segments, end_states))

    def live(self, job: str) -> Sequence | None:
        sequence = self.by_job.get(job)
        return sequence if sequence and sequence.state is not State.DONE else None

    def reservation(self, job: str) -> Sequence | None:
        sequence = self.by_job.get(job)
        is_reserved = sequence and sequence.purpose is Purpose.RECEIVE and sequence.state is State.HOLDING
        return sequence if is_reserved else None

    def continue_if_restored(self, sequence: Sequence) -> None:
        restore, resumption = sequence.restore, sequence.resumption
        if restore and not restore.complete:
            return
        if restore and restore.source.is_tier:
            self._accept_restored(sequence)
            if not self.restorer.begin_from_tier(sequence, after=restore):
                self._start(sequence)
        elif resumption and resumption.decodes:
            if resumption.first_token is not None:
                sequence.tokens.extend([resumption.first_token])
            self._accept_restored(sequence)
            sequence.purpose, sequence.resumption = Purpose.GENERATE, None
            sequence.stats.record_resume(self._clock(), resumption.asked_at)
            self.run(sequence)
        elif resumption:
            self._accept_restored(sequence)
            self._emit(Settled(sequence.job.id, sequence.stats.activities.take(self._clock())))
            self.end(sequence)
        self.admit()  # Waiting sequences may share the prefix that has just been restored.

    def _accept_restored(self, sequence: Sequence) -> None:
        if self.restorer.accept(sequence):
            self._offload(sequence)
            self._cache.slide(sequence.allocation, sequence.computed)
