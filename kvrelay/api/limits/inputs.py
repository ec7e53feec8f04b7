"""Bounds the memory and the threads that callers' inputs take, from a request's first byte to its tokens."""

import asyncio
import os
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from kvrelay.api.limits.fair_limit import FairLimit, Reservation

Result = TypeVar("Result")

SMALL_BYTES = 64 << 10
"""An input or an answer of up to this size never waits for large ones, and is never refused because of them."""
MAX_HELD_REQUEST_BYTES = 256 << 20
BODY_S = 60.0
"""How long an HTTP body or a gRPC request may take to arrive."""
SMALL_THREADS = 2
LARGE_THREADS = min(8, max(1, (os.cpu_count() or 1) // 4))
"""Parsing holds the GIL, so each further thread lengthens the event loop's wait for it."""
COMPILE_THREADS = 4 * LARGE_THREADS
"""These threads mostly wait for the process that compiles grammars. One tenant may have a quarter of them."""


class InputLimiter:
    """Parses and tokenizes on dedicated threads, so that a slow disk or controller cannot delay that work."""

    def __init__(self) -> None:
        self.bytes = FairLimit(MAX_HELD_REQUEST_BYTES, "bytes of requests that a gateway holds at once")
        self._small = ThreadPoolExecutor(SMALL_THREADS, "small-inputs")
        self._large = ThreadPoolExecutor(LARGE_THREADS, "large-inputs")
        self._compiling = ThreadPoolExecutor(COMPILE_THREADS, "grammars")
        self._turns = defaultdict[tuple[str, bool], asyncio.Semaphore](lambda: asyncio.Semaphore(LARGE_THREADS))

    def hold(self, tenant: str, size: int = 0) -> Reservation:
        return self.bytes.hold(tenant, size, exempt=SMALL_BYTES)

    async def run(self, tenant: str, size: int, work: Callable[[], Result], compiles: bool = False) -> Result:
        """Run `work` off the event loop. Its cost grows with an input of `size` bytes, and it may compile grammars."""
        loop = asyncio.get_running_loop()
        if size <= SMALL_BYTES and not compiles:
            return await loop.run_in_executor(self._small, work)
        # A tenant's large inputs queue behind its own, so another tenant waits for one round of them at most.
        turns = self._turns[tenant, compiles]
        await turns.acquire()
        running = loop.run_in_executor(self._compiling if compiles else self._large, work)
        # Cancelling a request does not stop its thread, so the turn lasts until the work has ended.
        running.add_done_callback(lambda _: turns.release())
        return await asyncio.shield(running)
