"""Orders a worker's queue so that tenants take turns, by start-time fair queueing."""

from kvrelay.engine.job import Job


class TenantTurns:
    """A turn is a virtual time, counted in prompt tokens. Background jobs take turns among themselves.

    A tenant's job comes after that tenant's earlier jobs, and never before the job that was admitted last.
    So one tenant's long queue delays another tenant's job by about one prompt.
    """

    def __init__(self) -> None:
        self._now = {False: 0, True: 0}
        self._next: dict[tuple[str, bool], int] = {}

    def take(self, job: Job, uncached_tokens: int) -> int:
        queue = (job.tenant, job.background)
        turn = max(self._now[job.background], self._next.get(queue, 0))
        self._next[queue] = turn + uncached_tokens
        return turn

    def note_admitted(self, job: Job, turn: int) -> None:
        self._now[job.background] = max(self._now[job.background], turn)
