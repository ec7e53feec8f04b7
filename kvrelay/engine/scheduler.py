"""The scheduler: continuous batching with chunked prefill, prefix caching, preemption and restores.

There is no prefill phase and no decode phase. In each step, running sequences catch up on the tokens whose KV cache
is missing, which covers a prefill chunk, a decode step and the return from a preemption alike.

With `overlap`, a sequence may be in two steps at once, and the second takes its token from the first on the device.
If the first ends the sequence, the second's result is dropped. What that step wrote is in no sealed block, so no other
sequence ever reads it. A step with drafts overlaps no other, since it may end at any of several positions.

The scheduler does no I/O, holds no tensors, and reads only the clock that it is given. Its inputs are commands and
step results. Its outputs are steps, and the events that it appends to `events`.
"""

from collections import defaultdict, deque
from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from kvrelay.cache.keys import Form, TokenChain
from kvrelay.cache.manager import KVCacheManager
from kvrelay.cache.pool import BlockTable
from kvrelay.engine import events
from kvrelay.engine.batching import plan_batch
from kvrelay.engine.lifecycle import Lifecycle, SchedulerConfig
from kvrelay.engine.load import RunningStep, receiver_load
from kvrelay.engine.progressive_restore import CoarseRestoreState
from kvrelay.engine.sequence import COMPUTES, RUNNING, Precedence, Purpose, Resumption, Sequence, State, new_sequence
from kvrelay.engine.speculation.speculator import Speculator
from kvrelay.engine.step import CompactionChunk, Draft, ScheduledSequence, SequenceResult, Step, StepResult, step_work
from kvrelay.protocol.job import Failed, Job, Offered, Progress, Sampled
from kvrelay.routing.costs import ComputeCosts, StateSizes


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
        self.running_step: RunningStep | None = None
        self.speculator = Speculator(clock, config.tpot_s, config.overlap, cache.rule.is_recurrent)
        self._clock = clock
        self._emit = self.events.append
        self._lifecycle = Lifecycle(self, cache, self.speculator, clock, self._emit)
        self.waiting, self.admitted = self._lifecycle.waiting, self._lifecycle.admitted
        self._planned: deque[Step] = deque()
        self._steps_with_drafts = 0
        self._step_count = 0

    @property
    def sequences(self) -> list[Sequence]:
        return list(self._lifecycle.by_job.values())

    @property
    def has_planned_steps(self) -> bool:
        """Whether the last batch has steps for other versions of the weights, which `schedule` has yet to return."""
        return bool(self._planned)

    @property
    def slots(self) -> int:
        """The most sequences that can hold blocks at once."""
        recurrent, limit = self.cache.recurrent, self.config.max_sequences
        return min(limit, recurrent.pool.size - 1) if recurrent and self.cache.rule.has_snapshot(1) else limit

    # Commands

    def submit(self, job: Job, purpose: Purpose, tokens: TokenChain) -> None:
        if job.id in self._lifecycle.by_job:
            raise ValueError(f"job {job.id} has been submitted already")
        sequence = new_sequence(job, purpose, tokens, self.cache, self._clock())
        if sequence.max_blocks > self.cache.pool.size:
            pool_tokens = self.cache.pool.size * self.cache.block_tokens
            self._emit(Failed(job.id, f"it needs {sequence.max_length} tokens of a pool that holds {pool_tokens}"))
            self._emit(events.Ended(job.id))
            return
        self._lifecycle.by_job[job.id] = sequence
        if job.yields and purpose in COMPUTES:
            self._lifecycle.yielding.add(sequence)
        self.waiting.add(sequence)
        self._lifecycle.admit()

    def cancel(self, job: str) -> None:
        if sequence := self._lifecycle.live(job):
            self._lifecycle.end(sequence)
            self._lifecycle.admit()

    def restore(self, offer: Offered) -> None:
        """Start to fill a reservation's blocks from the peer that made this offer."""
        if sequence := self._lifecycle.reservation(offer.job):
            self._lifecycle.restorer.begin_from_peer(sequence, offer)

    def resume(self, job: str, first_token: int | None) -> None:
        """Start to decode a reservation once it is restored. With no first token, its source has failed."""
        if sequence := self._lifecycle.reservation(job):
            now = self._clock()
            sequence.resumption = Resumption(True, first_token, now)
            if sequence.restore and first_token is None:
                sequence.restore.source_failed("the source failed")
            elif sequence.restore:
                sequence.restore.source_finished(now)
            self._lifecycle.continue_if_restored(sequence)

    def settle(self, job: str) -> None:
        """End a reservation once it is restored, and leave its KV cache for another job to find."""
        if sequence := self._lifecycle.reservation(job):
            sequence.resumption = Resumption(False, None, self._clock())
            self._lifecycle.continue_if_restored(sequence)

    def hold_while_idle(self, job: str) -> None:
        """Keep an offer that only a residual reads until another sequence needs blocks."""
        if sequence := self._lifecycle.live(job):
            self._lifecycle.residuals.expendable.add(sequence)

    def on_restore_progress(self, job: str, progress: events.RestoreProgress) -> None:
        sequence = self._lifecycle.live(job)
        if not (sequence and sequence.restore) or sequence.restore.complete:
            return
        load = partial(
            receiver_load, sequence, self.admitted, self.waiting, self.costs, self.running_step, self._clock()
        )
        if self._lifecycle.restorer.on_progress(sequence, progress, load):
            restore = sequence.restore
            if isinstance(restore, CoarseRestoreState) and restore.complete and restore.residual_follows:
                residual = self._lifecycle.residuals.begin(sequence, restore, self.sizes, self._clock())
                self._lifecycle.by_job[residual.job.id] = residual
            self._lifecycle.continue_if_restored(sequence)
        else:
            self._emit(Failed(job, "no blocks could replace those that a stalled transfer holds", retriable=True))
            self.cancel(job)

    def pin(self, blocks: tuple[int, ...], form: Form = "kv") -> BlockTable:
        """Keep blocks that a transfer writes from any next owner, until `unpin`."""
        return self.cache.groups[form].pool.pin(blocks)

    def unpin(self, pinned: BlockTable, form: Form = "kv") -> None:
        self.cache.groups[form].pool.release(pinned)

    def finish_offload(self, offload: events.Offload) -> None:
        self.unpin(offload.pinned)
        for state in offload.end_states:
            self.unpin(state.pin, state.form)

    def stop_sharing(self, purged: set[bytes]) -> None:
        """Keep the sequences that contain a purged block from putting anything more in the caches."""
        self.speculator.purge()
        for sequence in self._lifecycle.by_job.values():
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
        predicted_s = self.costs.work_s(step.work)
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
            sequence = self._lifecycle.by_job[scheduled.job]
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
            self._lifecycle.end(sequence)
            self._lifecycle.admit()

    def _plan_steps(self) -> None:
        """Plan one batch. Each version of the weights in it gets a step of its own."""
        ready = self._lifecycle.make_room()
        now = self._clock()
        batch = list(plan_batch(ready, self.admitted, self.cache, self.costs, self.config.tpot_s, now))
        if drafts := self.speculator.plan(batch, self.costs, self.cache.available > len(self.admitted)):
            if self.running_step:  # A draft must follow the token that the step in flight is sampling.
                return
            batch = [(sequence, self._with_draft(sequence, part, drafts.get(sequence))) for sequence, part in batch]
        if self.cache.recurrent:
            batch = [(sequence, self._with_snapshot(sequence, part)) for sequence, part in batch]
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
        self._lifecycle.yielding.use_up_patience(passing_tokens)
        for version, sequences in by_version.items():
            removed = tuple(self._lifecycle.removed_jobs)
            work = step_work(sequences, self.costs.sparsity)
            self._planned.append(Step(version, tuple(sequences), work, removed, bool(drafts)))
            self._steps_with_drafts += bool(drafts)
            self._lifecycle.removed_jobs.clear()

    def _with_draft(self, stream: Sequence, scheduled: ScheduledSequence, draft: Draft | None) -> ScheduledSequence:
        """A draft needs at most one more block, and the speculator was told whether the pool has one for each."""
        if draft is None:
            return scheduled
        if scheduled.end + draft.length > stream.capacity:
            self._lifecycle.grow(stream, draft.length)
        return replace(scheduled, blocks=stream.stream_blocks, draft=draft)

    def _with_snapshot(self, sequence: Sequence, scheduled: ScheduledSequence) -> ScheduledSequence:
        """A draft goes no further than its block's end, so a snapshot there is of the state after the whole draft."""
        assert self.cache.recurrent
        end = scheduled.end + (scheduled.draft.length if scheduled.draft else 0)
        copy = None if sequence.restore else self.cache.recurrent.plan_snapshot(sequence.allocation, end)
        return replace(scheduled, copies_after=(copy,)) if copy else scheduled

    def _advance_stream(self, sequence: Sequence, tokens: tuple[Sampled, ...]) -> bool:
        """Do what `_advance` does for one later token of a stream. The caches hear of it only if a block is full."""
        [sampled] = tokens
        sequence.tokens.append(sampled.token)
        sequence.computed += 1
        if not sequence.computed % self.cache.block_tokens:
            self._lifecycle.finish_step(sequence)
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
        self._lifecycle.finish_step(sequence)
        self._lifecycle.run(sequence)
        if scheduled.draft:
            self.speculator.record(sequence, scheduled.draft, len(outcome.tokens) - 1)
        if not outcome.tokens:
            if job.reports_progress and not scheduled.scoring:
                self._emit(Progress(job.id, end + job.saved_slots))
            return True

        stats = None
        if not sequence.stats.reported:
            stats = sequence.stats.report(self._clock(), outcome.segment_losses)
            self._lifecycle.yielding.remove(sequence)
            if sequence.purpose is Purpose.OFFER:
                sequence.state = State.HOLDING
                self._lifecycle.leave_batch(sequence)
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
            self._lifecycle.finish_step(sequence)
            if not sequence.is_compacting:
                self._lifecycle.yielding.remove(sequence)
        if sequence.job.reports_progress:
            self._emit(Progress(sequence.job.id, chunk.tokens_done))
