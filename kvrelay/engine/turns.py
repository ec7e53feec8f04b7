"""Orders a worker's queue so that tenants take turns, by start-time fair queueing."""

from collections.abc import Iterable

from kvrelay.engine.sequence import Sequence


class TenantTurns:
    """A turn is a virtual time, counted in uncached prompt tokens. Background jobs take turns among themselves.

    A tenant's job comes after that tenant's earlier jobs, and never before the job that was admitted last.
    So one tenant's long queue delays another tenant's job by about one prompt.
    """

    def __init__(self) -> None:
        self._now = {False: 0, True: 0}
        self._next: dict[tuple[str, bool], int] = {}

    def assign(self, sequence: Sequence) -> None:
        queue = _queue(sequence)
        sequence.turn = max(self._now[sequence.job.background], self._next.get(queue, 0))
        self._next[queue] = sequence.turn + _charge(sequence)

    def note_admitted(self, sequence: Sequence) -> None:
        background = sequence.job.background
        self._now[background] = max(self._now[background], sequence.turn)

    def refund(self, sequence: Sequence, waiting: Iterable[Sequence]) -> None:
        """Move a tenant's later jobs up, because this one left before it was admitted."""
        queue, charge = _queue(sequence), _charge(sequence)
        self._next[queue] -= charge
        for other in waiting:
            if other.turn > sequence.turn and _queue(other) == queue:
                other.turn -= charge


def _queue(sequence: Sequence) -> tuple[str, bool]:
    return sequence.job.tenant, sequence.job.background


def _charge(sequence: Sequence) -> int:
    return len(sequence.job.prompt) - sequence.cached
