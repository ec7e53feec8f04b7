"""The queue of sequences that wait for blocks, in which tenants take turns."""

from bisect import insort, insort_left
from collections.abc import Iterator

from kvrelay.engine.sequence import Sequence


class WaitingQueue:
    """Orders sequences by start-time fair queueing, with background jobs after all others.

    A turn is a virtual time, counted in uncached prompt tokens. Background jobs take turns among themselves.
    A tenant's job comes after that tenant's earlier jobs, and never before the job that was admitted last.
    So one tenant's long queue delays another tenant's job by about one prompt.
    """

    def __init__(self) -> None:
        self._waiting: list[Sequence] = []
        self._turns: dict[Sequence, int] = {}
        """An admitted sequence keeps its turn, to which it returns if it is preempted."""
        self._current_turn = {False: 0, True: 0}
        self._next_turn: dict[tuple[str, bool], int] = {}

    def __iter__(self) -> Iterator[Sequence]:
        return iter(self._waiting)

    def __len__(self) -> int:
        return len(self._waiting)

    def add(self, sequence: Sequence) -> None:
        flow = _flow(sequence)
        turn = max(self._current_turn[sequence.job.background], self._next_turn.get(flow, 0))
        self._turns[sequence] = turn
        self._next_turn[flow] = turn + _charge(sequence)
        insort(self._waiting, sequence, key=self._order)

    def admit(self, sequence: Sequence) -> None:
        self._waiting.remove(sequence)
        background = sequence.job.background
        self._current_turn[background] = max(self._current_turn[background], self._turns[sequence])

    def put_back(self, preempted: Sequence) -> None:
        insort_left(self._waiting, preempted, key=self._order)

    def cancel(self, sequence: Sequence) -> None:
        """Remove a waiting sequence. If it was never admitted, its tenant's later jobs move up."""
        self._waiting.remove(sequence)
        if sequence.stats.resident is not None:
            return
        flow, charge = _flow(sequence), _charge(sequence)
        self._next_turn[flow] -= charge
        for other in self._waiting:
            if self._turns[other] > self._turns[sequence] and _flow(other) == flow:
                self._turns[other] -= charge
        self._waiting.sort(key=self._order)

    def forget(self, ended: Sequence) -> None:
        del self._turns[ended]

    def _order(self, sequence: Sequence) -> tuple[bool, int]:
        return sequence.job.background, self._turns[sequence]


def _flow(sequence: Sequence) -> tuple[str, bool]:
    return sequence.job.tenant, sequence.job.background


def _charge(sequence: Sequence) -> int:
    return sequence.allocation.prompt_length - sequence.stats.cached
