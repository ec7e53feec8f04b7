"""A follower's fetches of its own KV heads, which the leader starts and cancels."""

import asyncio
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from kvrelay.cache.keys import Form
from kvrelay.cache.pages import PageStore
from kvrelay.distributed.links import Links
from kvrelay.distributed.messages import FetchHeads, QueryReply
from kvrelay.distributed.relay import Relay
from kvrelay.distributed.sliced_link import SlicedLink
from kvrelay.transport.fetcher import Transfer


class _RunningFetch(NamedTuple):
    link: SlicedLink
    transfer: Transfer
    writes: list[asyncio.Future[Any]]
    """The link adds a future for each receive into the pool. A receive may go on after the transfer has ended."""


class FollowerFetches:
    """Each fetch gets one reply, once nothing can write its blocks any more. The leader pins them until then."""

    def __init__(
        self, links: Links, relay: Relay, stores: Mapping[Form, PageStore], reply: Callable[[QueryReply], None]
    ) -> None:
        self._links = links
        self._relay = relay
        self._stores = stores
        self._reply = reply
        self._running: dict[int, _RunningFetch] = {}

    def start(self, command: FetchHeads) -> None:
        link = self._links.by_source.get(command.source)
        if link is None or link.problem:
            self._reply(QueryReply(command.query, link.problem if link else "the link was closed", link_broken=True))
            return
        assert isinstance(link, SlicedLink)
        store, on_end = self._stores[command.form], partial(self._on_end, command.query)
        transfer = Transfer(
            command.offer, command.form, command.start, command.end, store, command.blocks, on_end, command.encoding
        )
        self._running[command.query] = fetch = _RunningFetch(link, transfer, [])
        transfer.on_write = fetch.writes.append
        link.fetch_own_heads(transfer, command.query)

    def end(self, query: int) -> None:
        self._relay.end(query)
        if fetch := self._running.get(query):
            fetch.link.withdraw(fetch.transfer)
            self._on_end(query, fetch.transfer, None)

    def _on_end(self, query: int, transfer: Transfer, problem: str | None) -> None:
        link, _, writes = self._running.pop(query)
        reply = QueryReply(query, link.problem or problem, not link.alive, transfer.wire_bytes)
        asyncio.gather(*writes, return_exceptions=True).add_done_callback(lambda _: self._reply(reply))
