"""The scheduler: continuous batching with chunked prefill, prefix caching, preemption and restores.

There is no prefill phase and no decode phase. In each step, running sequences catch up on the tokens whose KV cache
is missing, which covers a prefill chunk, a decode step and the return from a preemption alike.

With `overlap`, a sequence may be in two steps at once, and the second takes its token from the first on the device.
If the first ends the sequence, the second's result is dropped. What that step wrote is in no sealed block, so no other
sequence ever reads it. A step with drafts overlaps no other, since it may end at any of several positions.

The scheduler does no I/O, holds no tensors, and reads only the clock that it is given. Its inputs are commands and
step results. Its outputs are steps, and the events that it appends to `events`.
"""

from bisect import insort
from collections import defaultdict, deque
from collections.abc import Callable
from functools import partial
from operator import attrgetter, mul
from typing import NamedTuple

from msgspec.structs import replace

from kvrelay.cache.keys import TokenChain
from kvrelay.cache.manager import KVCacheManager
from kvrelay.cache.pool import BlockTable
from kvrelay.engine import events
from kvrelay.engine.admission import (
    Admit,
    AwaitPrefix,
    Blocked,
    awaits_prefill_worker,
    decide_admissions,
    preemption_order,
)
from kvrelay.engine.batching import plan_batch
from kvrelay.engine.keep_warm import WarmPrefixes
from kvrelay.engine.load import RunningStep, prefill_left_s, receiver_load, wait_s
from kvrelay.engine.progressive_restore import CoarseRestoreState
from kvrelay.engine.queue import WaitingQueue
from kvrelay.engine.residuals import Residuals
from kvrelay.engine.restorer import Restorer
from kvrelay.engine.sequence import COMPUTES, RUNNING, Precedence, Purpose, Resumption, Sequence, State, new_sequence
from kvrelay.engine.speculation.speculator import Speculator
from kvrelay.engine.step import CompactionChunk, Draft, ScheduledSequence, SequenceResult, Step, StepResult, step_work
from kvrelay.engine.yielding import YieldingPrompts
from kvrelay.protocol.job import Failed, Job, Offered, Progress, Reserved, Sampled, Settled
from kvrelay.routing.chunks import MAX_ADMITTED
from kvrelay.routing.costs import ComputeCosts, StateSizes


class SchedulerConfig(NamedTuple):
    tpot_s: float | None = None
    """Prefill chunks are kept short enough for the streams to meet this TPOT."""
    max_sequences: int = MAX_ADMITTED
    overlap: bool = False
    """Whether a step is planned while the previous one runs. Recurrent state rules it out, as it has no rollback."""


class Scheduler:
    """Every command may be given while a step is in flight. A command for a job that has ended does nothing."""

    def __init__(
        self,
        cache: KVCacheManager,
        costs: ComputeCosts,
        sizes: StateSizes,
        clock: Callable[[], float],
        config: SchedulerConfig,
    ) -> None:
        self.cache = cache
        self.costs = costs
        self.sizes = sizes
        self.config = config
        self.events: deque[events.Event] = deque()
        self.waiting = WaitingQueue()
        self.admitted: list[Sequence] = []
        """The admitted sequences hold blocks. The oldest is first, and background jobs are after all others.

        A job moves behind a newcomer that outranks it. This order decides who prefills first and is preempted last.
        """
        self.running_step: RunningStep | None = None
        self.speculator = Speculator(clock, config.tpot_s, config.overlap)
        self._clock = clock
        self._emit = self.events.append
        self._restorer = Restorer(cache, lambda: self.sizes, clock, self._emit)
        self._residuals = Residuals(cache, self.admitted, self._emit)
        self._warm = WarmPrefixes(cache, clock)
        self._sequences: dict[str, Sequence] = {}
        """A sequence that has ended stays here until its step in flight has ended too."""
        self._yielding = YieldingPrompts()
        self._planned: deque[Step] = deque()
        self._steps_with_drafts = 0
        self._removed_jobs: list[str] = []
        self._step_count = 0

    @property
    def sequences(self) -> list[Sequence]:
        return list(self._sequences.values())

    @property
    def has_planned_steps(self) -> bool:
        """Whether the last batch has steps for other versions of the weights, which `schedule` has yet to return."""
        return bool(self._planned)

    @property
    def slots(self) -> int:
        """The most sequences that can hold blocks at once."""
        recurrent, limit = self.cache.recurrent, self.config.max_sequences
        return min(limit, recurrent.pool.size - 1) if recurrent else limit

    # Commands

    def submit(self, job: Job, purpose: Purpose, tokens: TokenChain) -> None:
        if job.id in self._sequences:
            raise ValueError(f"job {job.id} has been submitted already")
        sequence = new_sequence(job, purpose, tokens, self.cache, self._clock())
        if sequence.max_blocks > self.cache.pool.size:
            pool_tokens = self.cache.pool.size * self.cache.block_tokens
            self._emit(Failed(job.id, f"it needs {sequence.max_length} tokens of a pool that holds {pool_tokens}"))
            self._emit(events.Ended(job.id))
            return
        self._sequences[job.id] = sequence
        if job.yields and purpose in COMPUTES:
            self._yielding.add(sequence)
        self.waiting.add(sequence)
        self._admit()

    def cancel(self, job: str) -> None:
        if sequence := self._live(job):
            self._end(sequence)
            self._admit()

    def restore(self, offer: Offered) -> None:
        """Start to fill a reservation's blocks from the peer that made this offer."""
        if sequence := self._reservation(offer.job):
            self._restorer.begin_from_peer(sequence, offer)

    def resume(self, job: str, first_token: int | None) -> None:
        """Start to decode a reservation once it is restored. With no first token, its source has failed."""
        if sequence := self._reservation(job):
            now = self._clock()
            sequence.resumption = Resumption(True, first_token, now)
            if sequence.restore and first_token is None:
                sequence.restore.source_failed("the source failed")
            elif sequence.restore:
                sequence.restore.source_finished(now)
            self._continue_if_restored(sequence)

    def settle(self, job: str) -> None:
        """End a reservation once it is restored, and leave its KV cache for another job to find."""
        if sequence := self._reservation(job):
            sequence.resumption = Resumption(False, None, self._clock())
            self._continue_if_restored(sequence)

    def hold_while_idle(self, job: str) -> None:
        """Keep an offer that only a residual reads until another sequence needs blocks."""
        if sequence := self._live(job):
            self._residuals.expendable.add(sequence)

    def on_restore_progress(self, job: str, progress: events.RestoreProgress) -> None:
        sequence = self._live(job)
        if not (sequence and sequence.restore) or sequence.restore.complete:
            return
        load = partial(
            receiver_load, sequence, self.admitted, self.waiting, self.costs, self.running_step, self._clock()
        )
        if self._restorer.on_progress(sequence, progress, load):
            restore = sequence.restore
            if isinstance(restore, CoarseRestoreState) and restore.complete and restore.residual_follows:
                residual = self._residuals.begin(sequence, restore, self.sizes, self._clock())
                self._sequences[residual.job.id] = residual
            self._continue_if_restored(sequence)
        else:
            self._emit(Failed(job, "no blocks could replace those that a stalled transfer holds", retriable=True))
            self.cancel(job)

    def pin(self, blocks: tuple[int, ...]) -> BlockTable:
        """Keep blocks that a transfer writes from any next owner, until `unpin`."""
        return self.cache.pool.pin(blocks)

    def unpin(self, pinned: BlockTable) -> None:
        self.cache.pool.release(pinned)

    def stop_sharing(self, purged: set[bytes]) -> None:
        """Keep the sequences that contain a purged block from putting anything more in the caches."""
        self.speculator.purge()
        for sequence in self._sequences.values():
            if not purged.isdisjoint(sequence.tokens.keys):
                self.cache.stop_sharing(sequence.allocation)

    # Steps

    def schedule(self) -> Step | None:
        """Return the next step, or None if there is nothing to compute until a command or a result comes."""
        if not (self._planned or self._steps_with_drafts):
            self._plan_steps()
        if not self._planned:
            return None
        step = self._planned.popleft()
        predicted_s = sum(map(mul, self.costs, step.work))
        if self.running_step and self.config.overlap:
            self.running_step = self.running_step._replace(queued_s=predicted_s)
        else:
            self.running_step = RunningStep(self._clock(), predicted_s)
        return step

    def update(self, step: Step, result: StepResult) -> None:
        """Apply the result of the oldest step in flight."""
        queued_s = self.running_step.queued_s if self.running_step else None
        self.running_step = None if queued_s is None else RunningStep(self._clock(), queued_s)
        self._steps_with_drafts -= step.has_drafts
        ended = []
        decoding = State.DECODING
        for scheduled, outcome in zip(step.sequences, result.sequences, strict=True):
            sequence = self._sequences[scheduled.job]
            if sequence.scheduled is scheduled:
                sequence.scheduled = None
            if (
                sequence.state is decoding
                and len(outcome.tokens) == 1
                and not (scheduled.sampler_setup or scheduled.draft)
            ):
                goes_on = self._advance_stream(sequence, outcome.tokens)
            else:
                goes_on = self._advance(sequence, scheduled, outcome)
            if not goes_on:
                ended.append(sequence)
        for sequence in ended:
            self._end(sequence)
            self._admit()

    def _plan_steps(self) -> None:
        """Plan one batch. Each version of the weights in it gets a step of its own."""
        ready = self._make_room()
        now = self._clock()
        batch = list(plan_batch(ready, self.admitted, self.cache, self.costs, self.config.tpot_s, now))
        if drafts := self.speculator.plan(batch, self.costs, self.cache.pool.available > len(self.admitted)):
            if self.running_step:  # A draft must follow the token that the step in flight is sampling.
                return
            batch = [(sequence, self._with_draft(sequence, part, drafts.get(sequence))) for sequence, part in batch]
        self._step_count += 1
        by_version: defaultdict[str, list[ScheduledSequence]] = defaultdict(list)
        passing_tokens = 0
        for sequence, scheduled in batch:
            sequence.scheduled, sequence.last_step = scheduled, self._step_count
            by_version[sequence.job.version].append(scheduled)
            if sequence.has_sampler:
                continue
            sequence.has_sampler = scheduled.samples
            if scheduled.compaction and not sequence.compacted:
                for other in self.admitted:  # The executor builds one segment at a time, and drops any other.
                    other.compacted = 0
            if sequence.state in RUNNING and not (sequence.stats.reported or sequence.compacted):
                sequence.stats.record_step(now, scheduled.start)
            if sequence.state is not State.DECODING and sequence.precedence is Precedence.NORMAL:
                passing_tokens += scheduled.end - scheduled.start
        self._yielding.use_up_patience(passing_tokens)
        for version, sequences in by_version.items():
            removed = tuple(self._removed_jobs)
            self._planned.append(Step(version, tuple(sequences), step_work(sequences), removed, bool(drafts)))
            self._steps_with_drafts += bool(drafts)
            self._removed_jobs.clear()

    def _with_draft(self, stream: Sequence, scheduled: ScheduledSequence, draft: Draft | None) -> ScheduledSequence:
        """A draft needs at most one more block, and the speculator was told whether the pool has one for each."""
        if draft is None:
            return scheduled
        if scheduled.end + draft.length > stream.capacity:
            self._grow(stream, draft.length)
        return replace(scheduled, blocks=stream.stream_blocks, draft=draft)

    def _advance_stream(self, sequence: Sequence, tokens: tuple[Sampled, ...]) -> bool:
        """Do what `_advance` does for one later token of a stream. The caches hear of it only if a block is full."""
        [sampled] = tokens
        sequence.tokens.append(sampled.token)
        sequence.computed += 1
        if not sequence.computed % self.cache.block_tokens:
            self.cache.finish_step(sequence.allocation, sequence.computed)
            self._offload(sequence)
        self._emit(events.Generated(sequence.job.id, tokens, None))
        return sampled.finish is None

    def _advance(self, sequence: Sequence, scheduled: ScheduledSequence, outcome: SequenceResult) -> bool:
        """Apply one sequence's result, and return whether the sequence goes on."""
        job, end = sequence.job, scheduled.end
        if sequence.state is State.DONE:
            return False
        if outcome.error is not None:
            if outcome.tokens:
                self._emit(events.Generated(job.id, outcome.tokens, None))
            is_own = outcome.is_grammar_error
            self._emit(Failed(job.id, outcome.error, retriable=not is_own, is_grammar_error=is_own))
            return False
        if sequence.restore:
            sequence.restore.finish_work(self._clock())
            return True
        if scheduled.compaction:
            self._advance_compaction(sequence, scheduled.compaction)
            return True
        if scheduled.scoring:
            self.cache.record_scored(sequence.allocation, end)
            self.events.extend(Progress.with_logprobs(job.id, scheduled.start, outcome.prompt_logprobs))
        if outcome.tokens:
            sequence.tokens.extend([sampled.token for sampled in outcome.tokens])
            end = sequence.tokens.length - 1
        sequence.computed = end
        self.cache.finish_step(sequence.allocation, end)
        self._offload(sequence)
        self._run(sequence)
        if scheduled.draft:
            self.speculator.record(sequence, scheduled.draft, len(outcome.tokens) - 1)
        if not outcome.tokens:
            if job.reports_progress and not scheduled.scoring:
                self._emit(Progress(job.id, end + job.saved_slots))
            return True

        stats = None
        if not sequence.stats.reported:
            stats = sequence.stats.report(self._clock(), outcome.segment_losses)
            self._yielding.remove(sequence)
            if sequence.purpose is Purpose.OFFER:
                sequence.state = State.HOLDING
                self._leave_batch(sequence)
                self._emit(events.ExportComplete(job.id))
            else:
                self.cache.free_hidden(sequence.allocation)
        self._emit(events.Generated(job.id, outcome.tokens, stats, scheduled.draft.length if scheduled.draft else 0))
        return sequence.purpose is Purpose.OFFER or outcome.tokens[-1].finish is None

    def _advance_compaction(self, sequence: Sequence, chunk: CompactionChunk) -> None:
        sequence.compacted = 0 if chunk.is_last else chunk.end
        if chunk.is_last:
            sequence.computed += chunk.segment.blocks * self.cache.block_tokens
            sequence.stats.compacted_tokens += chunk.segment.length
            self.cache.finish_step(sequence.allocation, sequence.computed)
            self._offload(sequence)
            if not sequence.is_compacting:
                self._yielding.remove(sequence)
        if sequence.job.reports_progress:
            self._emit(Progress(sequence.job.id, chunk.tokens_done))

    # Admission and preemption

    def _make_room(self) -> list[Sequence]:
        """Find blocks for the running sequences, and then for waiting ones. Return those that a step can take.

        A sequence in flight cannot be preempted. It is left out of the next step, and preempted once it is in none.
        """
        left_out = self._rewind_refined()
        full = [s for s in self.admitted if s.next_position >= s.capacity]
        for sequence in self._ready(full):
            while sequence.state in RUNNING and not self._grow(sequence):
                if self._end_expendable():
                    continue
                victim = next(preemption_order(self.admitted))  # This may be the sequence itself.
                if victim.scheduled:
                    left_out |= {sequence, victim}
                    break
                self._preempt(victim)
        while (blocked := self._admit()) and not blocked.job.background:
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

    def _rewind_refined(self) -> set[Sequence]:
        """Rewind the sequences whose residual has arrived. Return those that must first leave their step."""
        in_flight = set()
        for sequence in self._residuals.owners_to_rewind():
            if sequence.scheduled:
                in_flight.add(sequence)
            else:
                self._residuals.rewind(sequence)
                self._leave_batch(sequence)
                self._run(sequence)
        return in_flight

    def _end_expendable(self) -> bool:
        """End a sequence that holds blocks for a residual alone, and return whether there was one."""
        if sequence := next((s for s in reversed(self.admitted) if s in self._residuals.expendable), None):
            self._emit(Failed(sequence.job.id, "other requests needed its blocks"))
            self._end(sequence)
        return sequence is not None

    def _ready(self, sequences: list[Sequence]) -> list[Sequence]:
        """Return those that are in no step, or that can follow their step in flight."""
        if self.config.overlap:
            return [
                s
                for s in sequences
                if not s.scheduled or (s.scheduled.end < s.max_length and not (s.restore or s.scheduled.compaction))
            ]
        return [s for s in sequences if not s.scheduled]

    def _grow(self, sequence: Sequence, drafted: int = 0) -> bool:
        """Make room for all of a sequence's tokens, for one that a step in flight is sampling, and for a draft."""
        self._warm.expire()
        if not self.cache.grow(sequence.allocation, max(sequence.tokens.length, sequence.next_position + 1) + drafted):
            return False
        sequence.stream_blocks = sequence.block_ids
        sequence.capacity = len(sequence.stream_blocks.kv) * self.cache.block_tokens
        return True

    def _preempt(self, victim: Sequence) -> None:
        """Free the victim's blocks. It later recomputes whatever the prefix cache no longer has."""
        self.admitted.remove(victim)
        self._restorer.cancel(victim)
        self._free(victim)
        victim.state = State.WAITING
        victim.computed = victim.compacted = victim.capacity = 0
        victim.stats.loads.clear()
        self._leave_batch(victim)
        self.waiting.put_back(victim)

    def _refuse_waiting_offers(self) -> None:
        """Have their decode workers compute these prompts, so that two workers never wait for each other's blocks.

        A reservation here waits for another worker's prefill. After a role change, that worker's blocks may be
        reserved for the very prompts that wait here.
        """
        for sequence in [sequence for sequence in self.waiting if sequence.purpose is Purpose.OFFER]:
            self._emit(Failed(sequence.job.id, "its blocks are reserved for hand-offs that it receives"))
            self._end(sequence)
        self._admit()

    def _admit(self) -> Sequence | None:
        """Carry out the admission rule, and return the sequence that blocks the queue if there is one."""
        if not self.waiting:
            return None
        limits = self.costs.chunk_tokens, self.config.max_sequences + len(self._residuals.fetching)
        for decision in decide_admissions(self.waiting, self.admitted, self.cache, *limits):
            match decision:
                case Admit():
                    self._allocate(decision)
                case AwaitPrefix(sequence, prefix):
                    sequence.awaited = prefix
                case Blocked(sequence):
                    return self._admit() if self._residuals.expendable and self._end_expendable() else sequence
        return None

    def _allocate(self, decision: Admit) -> None:
        sequence = decision.sequence
        reuse_ends = sequence.job.fork.next_block, self._warm.marked_blocks(sequence.job)
        self._warm.expire()
        self.cache.allocate(sequence.allocation, decision.hit, decision.blocks, reuse_ends)
        self._warm.record_use(sequence)
        self.waiting.admit(sequence)
        insort(self.admitted, sequence, key=attrgetter("job.background"))
        if self.waiting.has_priorities:
            # The outranked jobs move back. If the newcomer moved up instead, it would pass other tenants' jobs.
            self.admitted.sort(key=lambda other: (other.job.background, sequence.job.outranks(other.job)))
        sequence.state, sequence.awaited = State.HOLDING, None
        sequence.computed = len(decision.hit) * self.cache.block_tokens
        sequence.stats.record_admission(sequence.computed)
        if not (decision.loads_from_tier and self._restorer.begin_from_tier(sequence)):
            self._start(sequence)

    def _start(self, sequence: Sequence) -> None:
        """Set a sequence going, now that it has its blocks and whatever the tiers held of it."""
        job, cache, allocation = sequence.job, self.cache, sequence.allocation
        written, forked = sequence.computed, 0
        if not sequence.stats.started:
            cache.allocate_hidden(allocation, written)
            if sequence.purpose in COMPUTES and written == job.fork.block * cache.block_tokens:
                forked = cache.fork(allocation, job.fork.block, job.fork.tokens)
        sequence.computed += forked
        sequence.stats.record_start(self._clock(), sequence.computed, forked)
        if sequence.purpose in COMPUTES:
            self._run(sequence)

        if sequence.purpose is Purpose.RECEIVE:
            if copies := cache.take_copies(allocation):
                self._emit(events.CopyBlocks(copies))
            self._emit(Reserved(job.id, written))
            if job.stage:
                self._restorer.open_stage(sequence, job.stage)
        elif sequence.purpose is Purpose.LEND:
            self._emit(events.Export(job.id, sequence.block_ids, written, written, allocation.hidden_end))
            self._emit(events.ExportComplete(job.id))
            self._emit(Offered(job.id, written, written, allocation.hidden_end, 0.0))
        elif sequence.purpose is Purpose.OFFER:
            length = sequence.tokens.length
            ready_in_s = wait_s(sequence, self.admitted, self.costs, self.running_step, self._clock())
            ready_in_s += prefill_left_s(sequence, self.costs, sequence.computed)
            self._emit(events.Export(job.id, sequence.block_ids, written, length, allocation.hidden_end))
            self._emit(Offered(job.id, length, sequence.computed, allocation.hidden_end, ready_in_s))

    def _run(self, sequence: Sequence) -> None:
        sequence.state = State.DECODING if sequence.tokens.length - sequence.computed == 1 else State.PREFILLING
        if sequence.is_compacting:
            self._yielding.add(sequence)

    def _end(self, sequence: Sequence) -> None:
        """End a sequence in any state. If it is in a step, its blocks are freed when that step's result is in."""
        if sequence.state is not State.DONE:
            if sequence.state is State.WAITING:
                self.waiting.cancel(sequence)
            else:
                self.admitted.remove(sequence)
            sequence.state = State.DONE
            self.waiting.forget(sequence)
            self._restorer.cancel(sequence)
            self._leave_batch(sequence)
            self._emit(events.Ended(sequence.job.id))
        if sequence.scheduled is None:
            self._free(sequence)
            del self._sequences[sequence.job.id]

    def _leave_batch(self, sequence: Sequence) -> None:
        sequence.has_sampler = False
        if sequence.last_step:
            self._removed_jobs.append(sequence.job.id)

    def _free(self, sequence: Sequence) -> None:
        self.speculator.release(sequence)
        self._residuals.release(sequence)
        self._warm.record_use(sequence)
        self.cache.free(sequence.allocation)
        self._emit(events.Freed(sequence.job.id))

    def _offload(self, sequence: Sequence) -> None:
        if self.cache.tiers and (new := self.cache.pin_for_offload(sequence.allocation)):
            first, pinned = new
            cost = self.costs.relative_cost(sequence.tokens.length, sequence.job.segments)
            keys = sequence.tokens.keys[: len(pinned.blocks)]
            self._emit(events.Offload(sequence.job.id, keys, first, pinned, cost, sequence.job.segments))

    def _live(self, job: str) -> Sequence | None:
        sequence = self._sequences.get(job)
        return sequence if sequence and sequence.state is not State.DONE else None

    def _reservation(self, job: str) -> Sequence | None:
        sequence = self._sequences.get(job)
        is_reserved = sequence and sequence.purpose is Purpose.RECEIVE and sequence.state is State.HOLDING
        return sequence if is_reserved else None

    def _continue_if_restored(self, sequence: Sequence) -> None:
        restore, resumption = sequence.restore, sequence.resumption
        if restore and not restore.complete:
            return
        if restore and restore.source.is_tier:
            self._accept_restored(sequence)
            if not self._restorer.begin_from_tier(sequence):
                self._start(sequence)
        elif resumption and resumption.decodes:
            if resumption.first_token is not None:
                sequence.tokens.extend([resumption.first_token])
            self._accept_restored(sequence)
            sequence.purpose, sequence.resumption = Purpose.GENERATE, None
            sequence.stats.record_resume(self._clock(), resumption.asked_at)
            self._run(sequence)
        elif resumption:
            self._accept_restored(sequence)
            self._emit(Settled(sequence.job.id, sequence.stats.activities.take(self._clock())))
            self._end(sequence)
        self._admit()  # Waiting sequences may share the prefix that has just been restored.

    def _accept_restored(self, sequence: Sequence) -> None:
        if self._restorer.accept(sequence):
            self._offload(sequence)
