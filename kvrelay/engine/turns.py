"""Has tenants take turns in a worker's queue and in its steps."""

from collections import defaultdict
from collections.abc import Iterable
from operator import attrgetter

from kvrelay.engine.sequence import Sequence, State
from kvrelay.routing.chunks import tenant_allowance_s
from kvrelay.routing.costs import ComputeCosts


class TenantTurns:
    """Orders the queue by start-time fair queueing.

    A turn is a virtual time, counted in uncached prompt tokens. Background jobs take turns among themselves.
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


def over_allowance(admitted: list[Sequence], costs: ComputeCosts) -> set[Sequence]:
    """Return the sequences that skip the next step, so that their tenant does not stall another tenant's streams.

    The sequences that were stepped longest ago go first, so all of a tenant's sequences advance at one pace.
    """
    streaming = {sequence.job.tenant for sequence in admitted if sequence.decoding}
    in_the_way = [s for s in admitted if s.state is State.RUNNING and streaming - {s.job.tenant}]
    spent_s, skipping = defaultdict[str, float](float), set[Sequence]()
    for sequence in sorted(in_the_way, key=attrgetter("last_step")):
        if spent_s[sequence.job.tenant] >= tenant_allowance_s(costs):
            skipping.add(sequence)
        # The price of a stream is an average that includes sampling, which some options make far dearer.
        spent_s[sequence.job.tenant] += max(costs.stream_s, sequence.sampling_s) + costs.context_s * sequence.computed
    return skipping


def _queue(sequence: Sequence) -> tuple[str, bool]:
    return sequence.job.tenant, sequence.job.background


def _charge(sequence: Sequence) -> int:
    return len(sequence.job.prompt) - sequence.cached
