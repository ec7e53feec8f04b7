"""The sending end of a link: answers each fetch with pages from the pool."""

import asyncio
from collections.abc import AsyncIterator, Callable
from typing import Protocol

from kvrelay.cache.pages import Pages, PageStore
from kvrelay.transport.channel import Channel, LinkError
from kvrelay.transport.pipe import Staging
from kvrelay.transport.wire import Abandoned, Fetch, FromReceiver, Piece, Withdraw


class Source(Protocol):
    """State that a peer may fetch."""

    @property
    def held(self) -> bool:
        """Whether its blocks are still its own. Once false, it stays so."""

    def pieces(self, start: int) -> AsyncIterator[tuple[int, Pages]]:
        """Pages, each with its first token, as they become ready. It ends early if the blocks are let go."""


class OutboundLink:
    """Transfers take turns on the link, a piece at a time."""

    def __init__(
        self,
        channel: Channel[FromReceiver],
        staging: Staging,
        store: PageStore,
        find_source: Callable[[str], Source | None],
    ) -> None:
        self._channel = channel
        self._staging = staging
        self._store = store
        self._find_source = find_source
        self._turn = asyncio.Lock()
        self._wanted: set[str] = set()

    async def run(self) -> None:
        """Serve until the link fails."""
        try:
            async with asyncio.TaskGroup() as transfers:
                while True:
                    match await self._channel.receive():
                        case Fetch(name, start):
                            self._wanted.add(name)
                            transfers.create_task(self._serve(name, start))
                        case Withdraw(name):
                            # Not a cancellation, which could cut a payload in two.
                            self._wanted.discard(name)
                        case unexpected:
                            raise LinkError(f"the peer sent {unexpected} on an open link")
        except* LinkError:
            pass  # the receiver notices too, and recomputes

    async def _serve(self, name: str, start: int) -> None:
        if source := self._find_source(name):
            async for first_token, pages in source.pieces(start):
                async with self._turn:
                    if name not in self._wanted or not source.held:
                        break
                    await self._send(name, first_token, pages)
        async with self._turn:
            if name in self._wanted and not (source and source.held):
                self._channel.send(Abandoned(name, "the source no longer holds the state"))
        self._wanted.discard(name)

    async def _send(self, name: str, start: int, pages: Pages) -> None:
        size = self._store.bytes_of(pages.layers, pages.tokens)
        self._store.read(pages, self._staging.buffer)
        self._channel.send(Piece(name, pages.layers.start, pages.layers.stop, start, start + pages.tokens, size))
        await self._staging.send(size)
