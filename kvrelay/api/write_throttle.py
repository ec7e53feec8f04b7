"""Lets streams deliver their tokens one after another, so that on a busy gateway those which wait are joined."""

import asyncio


class GrpcWriteThrottle:
    """One passes for every two turns of the event loop, which takes microseconds, and none waits for a client.

    gRPC signals each finished write with a byte on a socket, and reads one such byte a turn. Writing any faster
    fills that socket. New calls then starve, and gRPC cancels those that have waited 30 s.
    """

    def __init__(self, outer: "GrpcWriteThrottle | None" = None) -> None:
        """The streams of one request share an inner turnstile, and together hold one place in the `outer` queue."""
        self._lock = asyncio.Lock()
        self._outer = outer

    async def enter(self) -> None:
        async with self._lock:
            await (self._outer.enter() if self._outer else asyncio.sleep(0))
