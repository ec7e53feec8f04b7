"""Paces the streams' writes. On a busy gateway, the tokens that arrive while a stream waits go out as one chunk."""

import asyncio


class GrpcWriteThrottle:
    """Lets one stream write for every two iterations of the event loop. It never waits for a client.

    gRPC signals each finished write with a byte on a socket, and reads one such byte per iteration. Writing any faster
    fills that socket. New calls then starve, and gRPC cancels those that have waited 30 s.
    """

    def __init__(self, outer: "GrpcWriteThrottle | None" = None) -> None:
        """A request's choices share an inner throttle, so together they hold one place in the `outer` one's queue."""
        self._lock = asyncio.Lock()
        self._outer = outer

    async def enter(self) -> None:
        async with self._lock:
            await (self._outer.enter() if self._outer else asyncio.sleep(0))
