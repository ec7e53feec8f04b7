"""Calls the cluster's context store from a gateway's event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Concatenate, ParamSpec

from kvrelay.errors import UnavailableError
from kvrelay.gateway.contexts.schema import DiskFullError
from kvrelay.gateway.contexts.store import ContextStore
from kvrelay.gateway.directory import Directory, Result

P = ParamSpec("P")
STORE_THREADS = 4
STORE_DEADLINE_S = 15.0
FULL_DISK_RETRY_S = 1.5
"""A disk cache on the same disk notices within this time that the disk is full, and evicts."""


class StoreClient:
    """The client has its own threads, so a frozen controller or disk holds up only calls that need the store."""

    def __init__(self, directory: Directory) -> None:
        self._directory = directory
        self._threads = ThreadPoolExecutor(STORE_THREADS, "context store")

    async def call(
        self, method: Callable[Concatenate[ContextStore, P], Result], *args: P.args, **kwargs: P.kwargs
    ) -> Result:
        """Call a store method. The deadline includes the wait for a thread, and a call not yet begun is dropped."""
        call = partial(self._directory.contexts, lambda store: method(store, *args, **kwargs))
        try:
            async with asyncio.timeout(STORE_DEADLINE_S):
                try:
                    return await asyncio.wrap_future(self._threads.submit(call))
                except DiskFullError:
                    await asyncio.sleep(FULL_DISK_RETRY_S)
                    return await asyncio.wrap_future(self._threads.submit(call))
        except TimeoutError:
            raise UnavailableError(f"the store of contexts did not answer in {STORE_DEADLINE_S:g} s") from None
