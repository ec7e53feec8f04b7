"""Calls the cluster's context store from a gateway's event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Concatenate

from kvrelay.cluster.context_store import ContextStore
from kvrelay.cluster.messages import Directory, P, Result
from kvrelay.errors import UnavailableError

STORE_THREADS = 4
STORE_DEADLINE_S = 15.0


class StoreClient:
    """It has threads of its own, so a frozen controller or disk holds up only the calls that need the store."""

    def __init__(self, directory: Directory) -> None:
        self._directory = directory
        self._threads = ThreadPoolExecutor(STORE_THREADS, "context store")

    async def call(
        self, method: Callable[Concatenate[ContextStore, P], Result], *args: P.args, **kwargs: P.kwargs
    ) -> Result:
        """The deadline includes the wait for a thread. A call that has not begun by then is never made."""
        running = self._threads.submit(partial(self._directory.contexts, method, *args, **kwargs))
        try:
            return await asyncio.wait_for(asyncio.wrap_future(running), STORE_DEADLINE_S)
        except TimeoutError:
            raise UnavailableError(f"the store of contexts did not answer in {STORE_DEADLINE_S:g} s") from None
