"""Keeps a progressive restore's source and receiver at work on its residual, even after the answer has ended.

The receiver fetches the residual as a job of its own, which it ends within a deadline. See engine/residuals.py.
"""

import asyncio
from collections.abc import Callable

from kvrelay.gateway.inbox import Inbox
from kvrelay.gateway.worker_client import Lost, WorkerClient
from kvrelay.protocol import messages
from kvrelay.protocol.job import Failed, Fetched, Job


class Residual:
    """Create this before the receiver is sent Reserve, so that it misses no event."""

    def __init__(
        self, job: Job, source: WorkerClient, receiver: WorkerClient, on_end: Callable[[Fetched], None]
    ) -> None:
        """`on_end` gets the residual's summary once it has arrived or failed, if one followed the coarse form."""
        self._offered, self._job = job, job.residual()
        self._source = source
        self._receiver = receiver
        self._on_end = on_end
        self._inbox = Inbox[WorkerClient]()
        self._waiting: asyncio.Task[None] | None = None
        receiver.listen(self._job, self._inbox)

    def take_over(self, fetched: Fetched) -> None:
        """Take charge of the source's offer, which the coarse restore no longer needs."""
        if fetched.residual_follows and self._source.holds(self._offered):
            self._source.listen(self._offered, self._inbox)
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
            self._on_end(await self._summary())
        finally:
            self._free()

    async def _summary(self) -> Fetched:
        while True:
            worker, event = await self._inbox.get()
            match event:
                case Fetched():  # The receiver has cached the blocks before it reads the next command.
                    return event
                case Failed(reason=reason):
                    return Fetched(event.job, problem=f"{worker.id} gave it up: {reason}")
                case Lost():
                    return Fetched(event.job, problem=event.describe(worker.id))

    def _free(self) -> None:
        self._source.free(self._offered)
        self._receiver.free(self._job)
