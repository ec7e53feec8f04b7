"""Decides what each step computes, and owns every sequence's blocks. No tensors live here.

There are no phases. A step lets each running sequence catch up on tokens whose state is missing, which
covers a chunk of a prompt, a decode step and the return from a preemption alike.
"""

from bisect import insort, insort_left
from collections.abc import Callable, Container, Iterable
from functools import partial
from operator import attrgetter

from kvrelay.cache.keys import BLOCK_TOKENS, blocks_for
from kvrelay.cache.pool import BlockPool
from kvrelay.engine.hidden import HiddenCache
from kvrelay.engine.sequence import Loader, Purpose, Sequence, State, Work
from kvrelay.engine.sharing import starts_waiting, still_waits
from kvrelay.engine.snapshots import Snapshots
from kvrelay.engine.turns import TenantTurns
from kvrelay.errors import KvrelayError
from kvrelay.protocol.job import Progress, Sampled
from kvrelay.routing.chunks import MAX_ADMITTED, PREFETCHED

HOLDERS = (Purpose.RECEIVE, Purpose.LEND)
PRIORITY = attrgetter("job.background")
QUEUE_ORDER = attrgetter("job.background", "turn")


Outcome = Sampled | KvrelayError | None


class Scheduler:
    """Every method may be called while a step runs, except `plan`."""

    def __init__(
        self,
        pool: BlockPool,
        hidden: HiddenCache,
        snapshots: Snapshots,
        chunk_tokens: int,
        on_sealed: Callable[[Sequence], None],
        take_over: Callable[[Sequence], int],
    ) -> None:
        self.pool = pool
        self.waiting: list[Sequence] = []  # in QUEUE_ORDER
        self.admitted: list[Sequence] = []  # oldest first, with background jobs after all others
        self._turns = TenantTurns()
        self._steps = 0
        self.loader: Loader | None = None
        self._on_sealed = on_sealed
        self._take_over = take_over
        self._hidden = hidden
        self._snapshots = snapshots
        self._chunk_tokens = chunk_tokens

    def submit(self, sequence: Sequence) -> None:
        if blocks_for(sequence.longest) > self.pool.size:
            sequence.state = State.DONE
            sequence.fail(f"it needs {sequence.longest} tokens of a pool that holds {self.pool.size * BLOCK_TOKENS}")
            return
        sequence.cached = len(self.pool.find(sequence.reusable_keys())) * BLOCK_TOKENS
        self._turns.assign(sequence)
        insort(self.waiting, sequence, key=QUEUE_ORDER)
        self._admit()

    @property
    def slots(self) -> int:
        """The most sequences that can hold blocks at once."""
        return min(MAX_ADMITTED, self._snapshots.pool.size - 1) if self._snapshots.needed else MAX_ADMITTED

    @property
    def streams(self) -> list[Sequence]:
        return [sequence for sequence in self.admitted if sequence.decoding]

    @property
    def in_turn(self) -> list[Sequence]:
        """The admitted, in the order in which they get a step's allowance."""
        return sorted(self.admitted, key=attrgetter("rank"))

    def held_up_by(self, sequence: Sequence) -> int:
        """How many others wait for whatever is computed for this one: every stream, and the prompts behind it."""
        # With no prompt under way, those that wait do so for blocks, which they get sooner if this one ends sooner.
        computing = any(other.state is State.RUNNING and not other.decoding for other in self.admitted)
        line = self.admitted + self.waiting if computing else []
        behind = line[line.index(sequence) + 1 :] if sequence in line else []
        prompts = [other for other in behind if other.wants_processor and not other.decoding]
        return len(self.streams) + sum(other.job.background <= sequence.job.background for other in prompts)

    def settle(self, sequence: Sequence, restored: int) -> None:
        """A receiving or loading sequence now has the state of its first `restored` tokens."""
        sequence.computed = self._snapshots.restored(sequence, restored)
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
            self._leave_queue(sequence)
        elif sequence.state is not State.DONE:
            self.admitted.remove(sequence)
        sequence.state = State.DONE
        if sequence.restorer:
            sequence.restorer.cancel()
        if not sequence.in_step:
            self._give_up_blocks(sequence)
            self._admit()

    def _leave_queue(self, sequence: Sequence) -> None:
        self.waiting.remove(sequence)
        if sequence.resident is None:  # it was never admitted
            self._turns.refund(sequence, self.waiting)
            self.waiting.sort(key=QUEUE_ORDER)

    def plan(self, allowance: Callable[[], int], skipping: Callable[[], Container[Sequence]] = tuple) -> list[Work]:
        """The next step: a token for every stream, and an allowance shared by prompts and restores, oldest first.

        A prompt that ends in the step shares it only with others that end, since any more would delay its token.
        The allowance, and the sequences that skip the step, are asked for once preemption has settled which there are.
        """
        for sequence in list(self.admitted):
            self._make_room(sequence)
        while (left_out := self._admit()) and not left_out.job.background and self._preempt_background():
            pass
        if left_out and any(sequence.awaits_prefill_worker for sequence in self.admitted):
            self._refuse_waiting_offers()
        step: list[Work] = []
        budget, skipped, one_ends = allowance(), skipping(), False
        self._steps += 1
        for sequence in self.in_turn:
            if sequence not in skipped and (work := self._work(sequence, budget, may_cut=not one_ends)):
                sequence.in_step, sequence.last_step = True, self._steps
                if sequence.state is State.RUNNING and sequence.computed == sequence.starts_at:
                    sequence.queue_s += sequence.lap()  # it had blocks, but waited for its first step
                step.append(work)
                if not sequence.decoding:
                    budget, one_ends = budget - (work.end - work.start), one_ends or work.samples
        self._use_up_patience(step)
        return step

    def _refuse_waiting_offers(self) -> None:
        """Have their decode workers compute them, so that two workers never wait for each other's blocks.

        A reservation here waits for another worker's prefill. After a role change, that worker's blocks may be
        reserved for the very prompts that wait here.
        """
        for sequence in [sequence for sequence in self.waiting if sequence.purpose is Purpose.OFFER]:
            self._leave_queue(sequence)
            sequence.state = State.DONE
            sequence.fail("its blocks are reserved for hand-offs that it receives")
        self._admit()

    def _use_up_patience(self, step: list[Work]) -> None:
        if passing := sum(w.end - w.start for w in step if not (w.sequence.decoding or w.sequence.rank)):
            for sequence in self.admitted + self.waiting:
                sequence.patience = max(0, sequence.patience - passing)

    def _work(self, sequence: Sequence, budget: int, may_cut: bool) -> Work | None:
        if sequence.state is not State.RUNNING:
            return sequence.restorer.take_work(budget if may_cut else 0) if sequence.restorer else None
        count = 1 if sequence.decoding else min(sequence.missing, budget)
        for stop in sequence.stops:
            if sequence.computed < stop < sequence.computed + count:
                count = stop - sequence.computed
        ends = count == sequence.missing
        return (
            Work(sequence, sequence.computed, sequence.computed + count, ends) if count and (ends or may_cut) else None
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
            sequence.fail(str(outcome), in_step=True)
            return False
        if sequence.restorer:
            sequence.restorer.finish_work()
            return True
        sequence.computed = work.end
        self._seal(sequence)
        if outcome is None:
            if sequence.job.reports_progress:
                sequence.emit(Progress(sequence.job.id, sequence.computed))
            return True
        sequence.append(outcome)
        if sequence.purpose is Purpose.OFFER:
            sequence.state = State.HOLDING
            return True
        self._hidden.release(sequence)
        return outcome.finish is None

    def _admit(self) -> Sequence | None:
        """Give blocks to waiting sequences in order, and stop at the first that does not fit."""
        if not self.waiting:
            return None
        backlog = [0, 0, 0]  # by rank, the tokens that go before a newcomer's
        for other in self.admitted:
            _add_backlog(backlog, other)
        passed_blocks = 0  # what the prompts that are passed over will need
        for place, sequence in enumerate(list(self.waiting)):
            if sequence.state is not State.WAITING or still_waits(sequence):
                continue
            # A prompt takes no blocks before its turn to be computed: by then, more of it may be cached.
            early = sequence.purpose not in HOLDERS and backlog[sequence.rank] >= self._chunk_tokens
            stored = self.loader.blocks(sequence) if self.loader and not (early and place >= PREFETCHED) else 0
            if early and not stored:
                passed_blocks += blocks_for(len(sequence.tokens) - sequence.cached)
                continue
            keys = self._snapshots.usable_keys(self._hidden.usable_keys(sequence))
            cached = len(self.pool.find(keys))
            if (early and stored <= cached) or starts_waiting(sequence, cached, self.admitted):
                continue
            spared = self._spared_blocks(sequence, early, passed_blocks)
            if len(self.admitted) < MAX_ADMITTED and self._take_blocks(sequence, keys, max(cached, stored), spared):
                self._enter(sequence, loads=stored > cached)
                _add_backlog(backlog, sequence)
            elif not early:
                return sequence
        return None

    def _spared_blocks(self, newcomer: Sequence, early: bool, passed_blocks: int) -> int:
        """Return how many blocks a newcomer must leave available to the sequences that are ahead of it."""
        headroom = self._headroom(newcomer)
        if early:  # it only loads from a lower tier while it waits for its turn
            return max(headroom, self.pool.size // 2)
        return headroom + passed_blocks if newcomer.purpose is Purpose.RECEIVE else headroom

    def _take_blocks(self, sequence: Sequence, keys: list[bytes], known: int, spared: int) -> bool:
        count = known if sequence.purpose is Purpose.LEND else blocks_for(len(sequence.tokens))
        if not self._snapshots.has_room or self._reserves_too_much(sequence, count - len(self.pool.find(keys))):
            return False
        lease = self.pool.lease(keys, count, spared)
        if lease is None:
            return False
        sequence.lease = lease
        sequence.computed = lease.sealed * BLOCK_TOKENS
        self._snapshots.attach(sequence)
        return True

    def _reserves_too_much(self, newcomer: Sequence, blocks: int) -> bool:
        """Reservations cannot be preempted, so those of background jobs share half of the blocks and slots."""
        if not (newcomer.job.background and newcomer.purpose is Purpose.RECEIVE):
            return False
        leases = [other.lease for other in self.admitted if other.job.background and other.purpose is Purpose.RECEIVE]
        blocks += sum(len(lease.blocks) - lease.sealed for lease in leases)
        slots_used_up = self._snapshots.needed and len(leases) + 1 >= self._snapshots.pool.size // 2
        return bool(leases) and (blocks > self.pool.size // 2 or slots_used_up)

    def _enter(self, sequence: Sequence, loads: bool) -> None:
        self.waiting.remove(sequence)
        self._turns.note_admitted(sequence)
        insort(self.admitted, sequence, key=PRIORITY)
        sequence.state = State.HOLDING
        first_time = sequence.resident is None
        if first_time:
            sequence.resident = sequence.computed
        if self.loader and loads:
            self.loader.load(sequence, partial(self._start, sequence, first_time))
        else:
            self._start(sequence, first_time)

    def _start(self, sequence: Sequence, first_time: bool) -> None:
        if first_time:
            self._hidden.attach(sequence)
            gained = 0 if self._snapshots.needed else self._take_over(sequence)
            sequence.starts_at = sequence.computed = sequence.computed + gained
            sequence.resident, sequence.cached = (sequence.resident or 0) + gained, sequence.cached + gained
        sequence.queue_s += sequence.lap()
        if sequence.purpose not in HOLDERS:
            sequence.state = State.RUNNING
        if sequence.on_ready:
            sequence.on_ready()

    def _give_up_blocks(self, sequence: Sequence) -> None:
        self.pool.release(sequence.lease)
        self._snapshots.release(sequence)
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
            self._preempt(next(other for other in reversed(self.admitted) if other.purpose is Purpose.GENERATE))

    def _preempt_background(self) -> bool:
        victims = [other for other in self.admitted if other.job.background and other.purpose is Purpose.GENERATE]
        if victims:
            self._preempt(victims[-1])
        return bool(victims)

    def _preempt(self, victim: Sequence) -> None:
        if victim.restorer:
            victim.restorer.cancel()
        self.admitted.remove(victim)
        self._give_up_blocks(victim)
        victim.state, victim.computed, victim.restorer, victim.hidden_rows = State.WAITING, 0, None, {}
        victim.loads.clear()
        insort_left(self.waiting, victim, key=QUEUE_ORDER)

    def _seal(self, sequence: Sequence) -> None:
        if sequence.private:
            sequence.hidden_rows = {}
            return
        lease, full = sequence.lease, sequence.computed // BLOCK_TOKENS
        self._hidden.seal(sequence)
        self._snapshots.keep(sequence)
        if full > lease.sealed:
            self.pool.seal(lease, sequence.keys.keys(sequence.tokens, lease.sealed, full))
        self._on_sealed(sequence)


def _add_backlog(backlog: list[int], sequence: Sequence) -> None:
    if sequence.state is State.RUNNING and sequence.missing > 1:
        for rank in range(sequence.rank, len(backlog)):
            backlog[rank] += sequence.missing
