"""Shares one query of the workers' status among all open dashboards. With no dashboard open, none is made."""

import asyncio
from collections.abc import Awaitable, Callable

import msgspec
from msgspec import Raw

from kvrelay.results import ClusterStatus

FRESH_S = 0.8
FRESH_S_A_WORKER = 0.05
"""A large cluster is queried less often, so that watching it costs about the same."""
PATIENCE_S = 0.2
"""A frozen worker delays a query for seconds. After this long the last status is served, so the page keeps updating."""
TOO_OLD_S = 10.0


class SharedStatus:
    def __init__(self, inspect: Callable[[], Awaitable[ClusterStatus]], clock: Callable[[], float]) -> None:
        self._clock = clock
        self._inspect = inspect
        self._inspecting: asyncio.Task[None] | None = None
        self._encoded = Raw(b"null")
        self._stale_at = float("-inf")

    async def encoded(self) -> Raw:
        if (stale_s := self._clock() - self._stale_at) >= 0:
            if self._inspecting is None or self._inspecting.done():
                self._inspecting = asyncio.create_task(self._refresh())
            done, _ = await asyncio.wait([self._inspecting], timeout=PATIENCE_S if stale_s < TOO_OLD_S else None)
            for inspection in done:
                inspection.result()
        return self._encoded

    async def _refresh(self) -> None:
        status = await self._inspect()
        self._encoded = Raw(msgspec.json.encode(status))
        self._stale_at = self._clock() + max(FRESH_S, FRESH_S_A_WORKER * len(status.workers))
