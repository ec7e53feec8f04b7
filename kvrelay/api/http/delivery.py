"""Ties an answer to its HTTP request, so that the answer stops when its caller hangs up."""

import asyncio

from fastapi import Request

from kvrelay.api.answer import Answer
from kvrelay.protobuf import REQUEST_ID_HEADER


class Deliveries:
    def __init__(self) -> None:
        self._watchers: set[asyncio.Task[None]] = set()

    def begin(self, request: Request, answer: Answer) -> dict[str, str]:
        """Take over the duty to close the answer, and return its response's headers."""
        watcher = asyncio.create_task(_close_when_caller_leaves(request, answer))
        self._watchers.add(watcher)
        watcher.add_done_callback(self._watchers.discard)
        return {REQUEST_ID_HEADER: answer.request_id, "cache-control": "no-cache"}


async def _close_when_caller_leaves(request: Request, answer: Answer) -> None:
    """Close the answer on `http.disconnect`. uvicorn also sends that after a complete response, so this always ends."""
    try:
        while (await request.receive())["type"] != "http.disconnect":
            pass
    finally:
        answer.close()
