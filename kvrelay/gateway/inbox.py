"""The queue that takes one job's events from the workers' connections to the task that runs the job."""

import asyncio
from collections import deque
from collections.abc import Callable
from typing import Generic, TypeVar

from kvrelay.protocol.job import JobEvent, Token

Sender = TypeVar("Sender")

Throttle = Callable[[asyncio.Future[None]], None]
"""A throttle completes the future when its waiter may run."""


class Inbox(Generic[Sender]):
    """Queues one job's events from all of its workers. Only one task may read it."""

    def __init__(self) -> None:
        self.throttle: Throttle | None = None
        """If this is set, it decides when an event wakes the reader. Later events queue up meanwhile."""
        self._events: deque[tuple[Sender, JobEvent]] = deque()
        self._arrival: asyncio.Future[None] | None = None

    def put(self, sender: Sender, event: JobEvent) -> None:
        self._events.append((sender, event))
        if arrival := self._arrival:
            self._arrival = None
            if self.throttle:
                self.throttle(arrival)
            elif not arrival.cancelled():
                arrival.set_result(None)

    async def get(self) -> tuple[Sender, JobEvent]:
        if not self._events:
            self._arrival = asyncio.get_running_loop().create_future()
            await self._arrival
        return self._events.popleft()

    def take_tokens(self, sender: Sender) -> list[Token]:
        """Pop the sender's tokens that are at the front of the queue."""
        events, tokens = self._events, []
        while events and events[0][0] is sender and isinstance(event := events[0][1], Token):
            events.popleft()
            tokens.append(event)
        return tokens
