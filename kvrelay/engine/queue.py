"""The queue of sequences that wait for blocks, in which tenants take turns."""

from bisect import insort, insort_left
from collections.abc import Iterator
from itertools import pairwise

from kvrelay.cache.segments import compaction_work
from kvrelay.engine.sequence import Sequence


class WaitingQueue:
    """Orders sequences by start-time fair queueing, with background jobs after all others.

    A turn is a virtual time, counted in uncached prompt tokens. Background jobs take turns among themselves.
    A tenant's job comes after that tenant's earlier jobs, and never before the job that was admitted last.
    So one tenant's long queue delays another tenant's job by about one prompt.

    Priorities decide which of a tenant's jobs gets which of that tenant's turns. They earn it no earlier turn.
    """

    def __init__(self) -> None:
        self._waiting: list[Sequence] = []
        self._turns: dict[Sequence, int] = {}
        """An admitted sequence keeps its turn, to which it returns if it is preempted."""
        self._current_turn = {False: 0, True: 0}
        self._next_turn: dict[tuple[str, bool], int] = {}
        self._prioritized: set[Sequence] = set()

    @property
    def has_priorities(self) -> bool:
        """Whether any sequence that is waiting or admitted has a priority other than the default."""
        return bool(self._prioritized)

    def __iter__(self) -> Iterator[Sequence]:
        return iter(self._waiting)

    def __len__(self) -> int:
        return len(self._waiting)

    def add(self, sequence: Sequence) -> None:
        """Queue a new sequence. It takes the turn of the first unstarted job that it outranks, if there is one."""
        job, flow = sequence.job, _flow(sequence)
        if job.priority:
            self._prioritized.add(sequence)
        rivals = self._waiting if self._prioritized else []
        passed = [other for other in rivals if job.outranks(other.job) and not _was_admitted(other)]
        next_turn = self._next_turn.get(flow, 0)
        vacated = self._turns[passed[0]] if passed else next_turn
        self._turns[sequence] = turn = max(self._current_turn[job.background], vacated)
        delay = turn + _charge(sequence) - vacated
        self._next_turn[flow] = next_turn + delay
        if passed:
            moved = set(passed)
            self._waiting = [other for other in self._waiting if other not in moved]
        insort(self._waiting, sequence, key=self._order)
        for other in passed:
            self._turns[other] += delay
            insort(self._waiting, other, key=self._order)
        self._sort_by_priority(flow)

    def admit(self, sequence: Sequence) -> None:
        self._waiting.remove(sequence)
        background = sequence.job.background
        self._current_turn[background] = max(self._current_turn[background], self._turns[sequence])

    def put_back(self, preempted: Sequence) -> None:
        insort_left(self._waiting, preempted, key=self._order)
        self._sort_by_priority(_flow(preempted))

    def cancel(self, sequence: Sequence) -> None:
        """Remove a waiting sequence. If it was never admitted, its tenant's later jobs move up."""
        self._waiting.remove(sequence)
        if _was_admitted(sequence):
            return
        flow, charge, vacated = _flow(sequence), _charge(sequence), self._turns[sequence]
        self._next_turn[flow] -= charge
        for other in self._waiting:
            if self._turns[other] > vacated and _flow(other) == flow:
                self._turns[other] = max(vacated, self._turns[other] - charge)
        self._waiting.sort(key=self._order)

    def forget(self, ended: Sequence) -> None:
        self._turns.pop(ended, None)  # The sequence that fetches a residual was never queued.
        self._prioritized.discard(ended)

    def _sort_by_priority(self, flow: tuple[str, bool]) -> None:
        """Put off each of a tenant's jobs until after those that outrank it. A preempted job's turn may be earlier."""
        if not self._prioritized:
            return
        own = [sequence for sequence in self._waiting if _flow(sequence) == flow]
        own.sort(key=lambda sequence: (sequence.job.priority, self._turns[sequence]))
        for earlier, later in pairwise(own):
            self._turns[later] = max(self._turns[later], self._turns[earlier] + 1)
        self._waiting.sort(key=self._order)

    def _order(self, sequence: Sequence) -> tuple[bool, int]:
        return sequence.job.background, self._turns[sequence]


def _flow(sequence: Sequence) -> tuple[str, bool]:
    return sequence.job.tenant, sequence.job.background


def _was_admitted(sequence: Sequence) -> bool:
    return sequence.stats.resident is not None


def _charge(sequence: Sequence) -> int:
    cached = sequence.stats.cached
    return sequence.allocation.prompt_length - cached + compaction_work(sequence.job.segments, cached)
