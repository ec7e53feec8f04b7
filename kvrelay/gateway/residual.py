"""Keeps a progressive restore's source and receiver at work on its residual, even after the answer has ended.

The receiver fetches the residual as a job of its own, which it ends within a deadline. See engine/residuals.py.
"""

import asyncio

from kvrelay.gateway.attempt_stats import AttemptStats
from kvrelay.gateway.inbox import Inbox
from kvrelay.gateway.worker_client import Lost, WorkerClient
from kvrelay.protocol import messages
from kvrelay.protocol.job import Failed, Fetched, Job


class Residual:
    """This must exist before the receiver is sent Reserve, so that it misses no event."""

    def __init__(self, job: Job, source: WorkerClient, receiver: WorkerClient, stats: AttemptStats) -> None:
        self._offered, self._job = job, job.residual()
        self._source = source
        self._receiver = receiver
        self._stats = stats
        self._inbox = Inbox[WorkerClient]()
        self._waiting: asyncio.Task[None] | None = None
        receiver.assign(self._job, [], self._inbox)

    def take_over(self, fetched: Fetched) -> None:
        """Take charge of the source's offer, which the coarse restore no longer needs."""
        if fetched.residual_follows and self._source.redirect(self._offered, self._inbox):
            self._source.send(messages.HoldWhileIdle(self._offered.id))
            self._waiting = asyncio.create_task(self._wait())
        else:
            self._free()

    def close(self) -> None:
        """Free both workers now, unless the residual is on its way."""
        if self._waiting is None:
            self._free()

    async def _wait(self) -> None:
        try:
            while not self._stats.residual:
                worker, event = await self._inbox.get()
                match event:
                    case Fetched():  # The receiver has cached the blocks before it reads the next command.
                        self._stats.residual = event
                    case Failed(reason=reason):
                        self._stats.residual = Fetched(event.job, problem=f"{worker.id} gave it up: {reason}")
                    case Lost():
                        self._stats.residual = Fetched(event.job, problem=event.describe(worker.id))
        finally:
            self._free()

    def _free(self) -> None:
        self._source.free(self._offered)
        self._receiver.free(self._job)
