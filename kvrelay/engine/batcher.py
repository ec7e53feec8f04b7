"""Decides what each step computes, and owns every sequence's blocks. No tensors live here.

There are no phases. A step lets each running sequence catch up on tokens whose state is missing, which
covers a chunk of a prompt, a decode step and the return from a preemption alike.
"""

from collections import deque
from collections.abc import Callable, Iterable

from kvrelay.cache.keys import BLOCK_TOKENS, blocks_for
from kvrelay.cache.pool import BlockPool
from kvrelay.engine.hidden import HiddenCache
from kvrelay.engine.job import Sampled
from kvrelay.engine.sequence import Purpose, Sequence, State, Work
from kvrelay.errors import KvrelayError

MAX_ADMITTED = 256


Outcome = Sampled | KvrelayError | None


class Batcher:
    """Every method may be called while a step runs, except `plan`."""

    def __init__(self, pool: BlockPool, hidden: HiddenCache, chunk_tokens: int) -> None:
        self.pool = pool
        self.waiting: deque[Sequence] = deque()
        self.admitted: list[Sequence] = []  # oldest first
        self._hidden = hidden
        self._chunk_tokens = chunk_tokens

    def submit(self, sequence: Sequence) -> None:
        if blocks_for(sequence.longest) > self.pool.size:
            sequence.state = State.DONE
            sequence.fail(f"it needs {sequence.longest} tokens of a pool that holds {self.pool.size * BLOCK_TOKENS}")
            return
        sequence.cached = len(self.pool.find(sequence.reusable_keys())) * BLOCK_TOKENS
        self.waiting.append(sequence)
        self._admit()

    @property
    def streams(self) -> list[Sequence]:
        return [sequence for sequence in self.admitted if sequence.decoding]

    def settle(self, sequence: Sequence, restored: int) -> None:
        """A receiving sequence now has the state of its first `restored` tokens."""
        sequence.computed = min(restored, len(sequence.tokens) - 1)
        sequence.restorer = None
        self._seal(sequence)

    def resume(self, sequence: Sequence, restored: int, sampled_elsewhere: Iterable[int]) -> None:
        """Settle a receiving sequence, and start stepping it."""
        sequence.tokens.extend(sampled_elsewhere)
        self.settle(sequence, restored)
        sequence.purpose, sequence.state = Purpose.GENERATE, State.RUNNING
        sequence.lap()

    def release(self, sequence: Sequence) -> None:
        """End a sequence in any state, as often as you like. A running step keeps its blocks until it ends."""
        if sequence.state is State.WAITING:
            self.waiting.remove(sequence)
        elif sequence.state is not State.DONE:
            self.admitted.remove(sequence)
        sequence.state = State.DONE
        if sequence.restorer:
            sequence.restorer.cancel()
        if not sequence.in_step:
            self._give_up_blocks(sequence)
            self._admit()

    def plan(self, allowance: Callable[[], int]) -> list[Work]:
        """The next step: a token for every stream, and an allowance shared by prompts and restores, oldest first.

        The allowance is asked for only once preemption has settled which sequences there are.
        """
        for sequence in list(self.admitted):
            self._make_room(sequence)
        self._admit()
        step, budget = [], allowance()
        for sequence in self.admitted:
            if work := self._work(sequence, budget):
                sequence.in_step = True
                if sequence.state is State.RUNNING and sequence.computed == sequence.resident:
                    sequence.queue_s += sequence.lap()  # it had blocks, but waited for its first step
                step.append(work)
                budget -= 0 if sequence.decoding else work.end - work.start
        return step

    def _work(self, sequence: Sequence, budget: int) -> Work | None:
        if sequence.state is not State.RUNNING:
            return sequence.restorer.take_work(budget) if sequence.restorer else None
        count = 1 if sequence.decoding else min(sequence.missing, budget)
        return (
            Work(sequence, sequence.computed, sequence.computed + count, count == sequence.missing) if count else None
        )

    def commit(self, step: list[Work], outcomes: list[Outcome]) -> None:
        ended = []
        for work, outcome in zip(step, outcomes, strict=True):
            work.sequence.in_step = False
            if not self._advance(work, outcome):
                ended.append(work.sequence)
        for sequence in ended:
            self.release(sequence)

    def _advance(self, work: Work, outcome: Outcome) -> bool:
        """Take in one sequence's result, and say whether it goes on."""
        sequence = work.sequence
        if sequence.state is State.DONE:
            return False
        if isinstance(outcome, KvrelayError):
            sequence.fail(str(outcome))
            return False
        if sequence.restorer:
            sequence.restorer.finish_work()
            return True
        sequence.computed = work.end
        self._seal(sequence)
        if outcome is None:
            return True
        sequence.append(outcome)
        if sequence.purpose is Purpose.OFFER:
            sequence.state = State.HOLDING
            return True
        self._hidden.release(sequence)
        return outcome.finish is None

    def _admit(self) -> None:
        """Give blocks to waiting sequences in order of arrival, until one does not fit."""
        if not self.waiting:
            return
        backlog = sum(s.missing for s in self.admitted if s.state is State.RUNNING and s.missing > 1)
        for sequence in list(self.waiting):
            holds = sequence.purpose in (Purpose.RECEIVE, Purpose.LEND)
            # A prompt takes no blocks before its turn to be computed: by then, more of it may be cached.
            if not holds and backlog >= self._chunk_tokens:
                continue
            if len(self.admitted) >= MAX_ADMITTED or not self._take_blocks(sequence):
                return
            self.waiting.remove(sequence)
            self.admitted.append(sequence)
            sequence.state = State.HOLDING if holds else State.RUNNING
            backlog += 0 if holds else sequence.missing
            if sequence.on_admitted:
                sequence.on_admitted()

    def _take_blocks(self, sequence: Sequence) -> bool:
        keys = self._hidden.usable_keys(sequence)
        count = len(self.pool.find(keys)) if sequence.purpose is Purpose.LEND else blocks_for(len(sequence.tokens))
        lease = self.pool.lease(keys, count, self._headroom(sequence))
        if lease is None:
            return False
        sequence.lease = lease
        sequence.computed = lease.sealed * BLOCK_TOKENS
        if sequence.resident is None:
            sequence.resident = sequence.computed
            self._hidden.attach(sequence)
        sequence.queue_s += sequence.lap()
        return True

    def _give_up_blocks(self, sequence: Sequence) -> None:
        self.pool.release(sequence.lease)
        self._hidden.release(sequence)

    def _headroom(self, newcomer: Sequence) -> int:
        """The blocks that a newcomer must leave for those already admitted to grow into."""
        growing = [other for other in self.admitted if other.purpose in (Purpose.GENERATE, Purpose.RECEIVE)]
        if newcomer.purpose is Purpose.RECEIVE and any(other.purpose is Purpose.RECEIVE for other in growing):
            # Reservations cannot be preempted. Queued behind a busy prefill worker, they would squeeze streams out.
            wanted = sum(blocks_for(other.longest) - len(other.lease.blocks) for other in growing)
            return min(wanted, self.pool.size // 2)
        return len(growing)

    def _make_room(self, sequence: Sequence) -> None:
        """Find a block for the sequence's next token, preempting the youngest, which may be itself."""
        needed = blocks_for(len(sequence.tokens))
        while sequence.state is State.RUNNING and not self.pool.grow(sequence.lease, needed):
            victim = next(other for other in reversed(self.admitted) if other.purpose is Purpose.GENERATE)
            self.admitted.remove(victim)
            self._give_up_blocks(victim)
            victim.state, victim.computed = State.WAITING, 0
            self.waiting.appendleft(victim)

    def _seal(self, sequence: Sequence) -> None:
        lease, full = sequence.lease, sequence.computed // BLOCK_TOKENS
        self._hidden.seal(sequence)
        if full > lease.sealed and not sequence.lossy:
            self.pool.seal(lease, sequence.keys.keys(sequence.tokens, lease.sealed, full))
