"""Paces the streams' writes. On a busy gateway, the tokens that arrive while a stream waits go out as one chunk."""

import asyncio
from collections import deque
from itertools import islice

BURST = 16
"""This many streams write together, which costs less than taking each through the event loop alone."""
ITERATIONS_PER_TURN = 2
"""gRPC signals each finished operation with a byte on a socket, and reads one such byte per iteration of the loop.

If that socket fills, new calls starve, and gRPC cancels those that have waited 30 s. A turn lets a stream write one
chunk, so writes take at most half of the completion signals that the loop reads.
"""


class WriteThrottle:
    """Gives requests their turns round-robin. It waits for iterations of the event loop, never for time or a client."""

    def __init__(self) -> None:
        self._turns: dict[str, deque[asyncio.Future[None]]] = {}
        """The waiting turns of each request. A request has one place in the queue, however many choices it has."""
        self._iterations_to_wait = 0
        self._running = False

    def enqueue(self, request: str, turn: asyncio.Future[None]) -> None:
        """Complete `turn` when the request is next served, unless it has been cancelled by then."""
        self._turns.setdefault(request, deque()).append(turn)
        if not self._running:
            self._running = True
            turn.get_loop().call_soon(self._on_iteration, turn.get_loop())

    async def wait_for_turn(self, request: str) -> None:
        turn = asyncio.get_running_loop().create_future()
        self.enqueue(request, turn)
        await turn

    def _on_iteration(self, loop: asyncio.AbstractEventLoop) -> None:
        if not self._iterations_to_wait:
            if not self._turns:
                self._running = False
                return
            self._iterations_to_wait = self._serve_burst() * ITERATIONS_PER_TURN
        self._iterations_to_wait -= 1
        loop.call_soon(self._on_iteration, loop)

    def _serve_burst(self) -> int:
        """Give one turn to each of the first requests, and return how many requests that was."""
        requests = list(islice(self._turns, BURST))
        for request in requests:
            turns = self._turns.pop(request)
            if not (turn := turns.popleft()).cancelled():
                turn.set_result(None)
            if turns:
                self._turns[request] = turns
        return len(requests)
