"""KV links between workers of any two tensor-parallel degrees. Each rank fetches its heads from their holders."""

import asyncio
import math
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple
from weakref import WeakValueDictionary

from kvrelay.cache.keys import Form
from kvrelay.cache.pages import PageStore
from kvrelay.distributed.followers import Followers
from kvrelay.distributed.messages import CancelFetch, CloseLink, FetchHeads, OpenLink, QueryReply
from kvrelay.errors import LinkError
from kvrelay.routing.costs import LinkCosts
from kvrelay.transport.agent import TransferAgent
from kvrelay.transport.fetcher import KVFetcher, Transfer
from kvrelay.transport.handshake import HANDSHAKE_S
from kvrelay.transport.inbound import InboundLink
from kvrelay.transport.wire import ALL_HEADS, HeadSlice, Peer


class RankSlice(NamedTuple):
    """Some KV heads that one rank fetches, located in the source rank's KV cache and in the receiving rank's."""

    source_rank: int
    in_source: HeadSlice
    in_receiver: HeadSlice


def slices_for(rank: int, degree: int, source_degree: int, heads: int) -> Iterator[RankSlice]:
    """Yield the slices that `rank` fetches. They are cut so that none spans two ranks at either end."""
    shards, source_shards = min(degree, heads), min(source_degree, heads)  # Surplus ranks hold replicas.
    replicas = source_degree // source_shards
    per_shard = math.lcm(shards, source_shards) // shards
    per_source_shard = math.lcm(shards, source_shards) // source_shards
    first = rank * shards // degree * per_shard
    for index in range(per_shard):
        source_shard, offset = divmod(first + index, per_source_shard)
        source_rank = source_shard * replicas + rank % replicas
        yield RankSlice(source_rank, HeadSlice(offset, per_source_shard), HeadSlice(index, per_shard))


def shares(rank: int, degree: int, source_degree: int, heads: int) -> tuple[float, float]:
    """Return the fractions of the KV heads that cross this rank's first link, and the busier of that link's ends."""
    taken = [list(slices_for(other, degree, source_degree, heads)) for other in range(degree)]
    own = taken[rank]
    count = math.lcm(min(degree, heads), min(source_degree, heads))
    sent = [sum(part.source_rank == own[0].source_rank for part in slices) for slices in taken]
    return sent[rank] / count, max(sum(sent), len(own)) / count


@dataclass
class _PendingTransfer:
    """What a transfer still waits for: its parts on this rank's links, and the followers' replies to `query`."""

    parts: dict[Transfer, InboundLink] = field(default_factory=dict)
    query: int | None = None
    overdue_since: float | None = None
    """When the first part or reply arrived. From then on the others count as late, however busy other links are."""


class SlicedLink(KVFetcher):
    """One rank's links to a source worker, used as one link. Its speed is measured on the first of them.

    On the leader, it also starts and awaits the followers' fetches.
    """

    def __init__(
        self,
        source: Peer,
        slices: list[RankSlice],
        links: dict[int, InboundLink],
        followers: Followers,
        shares: tuple[float, float],
    ) -> None:
        self._first = links[slices[0].source_rank]
        super().__init__(self._first.transport, self._first.meter)
        self.fallback = next((link.fallback for link in links.values() if link.fallback), None)
        self.on_closed: Callable[[str], None] = lambda _: None
        self._source = source
        self._slices = slices
        self._links = links
        self._followers = followers
        first_link_share, self._kv_share = shares
        self._contention = self._kv_share / first_link_share
        self._pending: dict[Transfer, _PendingTransfer] = {}
        self._followers_bytes = 0
        self._replied_at = 0.0
        for link in links.values():
            link.on_closed = self.close

    @property
    def costs(self) -> LinkCosts:
        return self.meter.costs._replace(kv_share=self._kv_share)

    @property
    def last_arrival_at(self) -> float:
        times = [max(self._replied_at, *(link.last_arrival_at for link in self._links.values()))]
        for pending in self._pending.values():
            if pending.overdue_since:
                late = [link.last_arrival_at for link in pending.parts.values()]
                late += [] if pending.query is None else [self._replied_at]
                times.append(max(pending.overdue_since, min(late)))
        return min(times)

    @property
    def wire_bytes(self) -> int:
        return self._followers_bytes + sum(link.wire_bytes for link in self._links.values())

    def blocks_per_fetch(self, store: PageStore, form: Form) -> int:
        return self._first.blocks_per_fetch(store, form)

    def processor_s(self) -> float:
        return sum(link.processor_s() for link in self._links.values())

    async def refresh(self) -> None:
        await self._first.refresh()

    def fetch(self, transfer: Transfer) -> None:
        """Fetch the KV cache in slices on every rank. Hidden states go whole, from leader to leader."""
        t = transfer
        sliced = t.form == "kv"
        t.number = next(self._numbers)
        t.link_share = self._kv_share if sliced else 1.0
        t.contention = self._contention if sliced else 1.0
        self._transfers[t.number] = t
        pending = self._pending[t] = _PendingTransfer()
        for source_rank, in_source, in_receiver in self._slices if sliced else [RankSlice(0, ALL_HEADS, ALL_HEADS)]:
            blocks = in_receiver.block_indices(t.blocks)
            store = t.store.cut(in_receiver.count)
            part = replace(t, store=store, blocks=blocks, on_end=self._on_part, heads=in_source, parent=t)
            pending.parts[part] = self._links[source_rank]
            self._links[source_rank].fetch(part)
        if sliced and self._followers:
            pending.query = self._followers.new_query()
            query = FetchHeads(pending.query, self._source, t.offer, t.start, t.end, list(t.blocks), t.encoding)
            replies = self._followers.call(query)
            if t.on_write:  # A follower may write the blocks until it replies, and only the leader can pin them.
                t.on_write(asyncio.wrap_future(replies))
            replies.add_done_callback(partial(self._on_replies, t))

    def withdraw(self, transfer: Transfer) -> None:
        self._transfers.pop(transfer.number, None)
        self._cancel_parts(transfer)

    def close(self, reason: str = "the link was closed") -> None:
        if self.alive:
            self.problem = reason
            self.on_closed(reason)
            for transfer in list(self._pending):
                self._finish(transfer, reason)
            self._followers.broadcast(CloseLink(self._source))
            for link in self._links.values():
                link.close(reason)

    def _on_part(self, part: Transfer, problem: str | None) -> None:
        assert part.parent
        del self._pending[part.parent].parts[part]
        self._on_progress(part.parent, problem)

    def _on_replies(self, transfer: Transfer, call: Future[list[QueryReply]]) -> None:
        replies = call.result()
        size = sum(reply.wire_bytes for reply in replies)
        self._followers_bytes += size
        if broken := next((reply.problem for reply in replies if reply.link_broken), None):
            self.close(broken)
        elif transfer in self._pending:
            self._pending[transfer].query = None
            self._replied_at = time.monotonic()
            transfer.wire_bytes += size
            self._on_progress(transfer, next((reply.problem for reply in replies if reply.problem), None))

    def _on_progress(self, transfer: Transfer, problem: str | None) -> None:
        pending = self._pending[transfer]
        pending.overdue_since = pending.overdue_since or time.monotonic()
        if problem or (not pending.parts and pending.query is None):
            self._finish(transfer, problem)

    def _finish(self, transfer: Transfer, problem: str | None) -> None:
        self._cancel_parts(transfer)
        self._end(transfer.number, problem)

    def _cancel_parts(self, transfer: Transfer) -> None:
        pending = self._pending.pop(transfer, _PendingTransfer())
        for part, link in pending.parts.items():
            link.withdraw(part)
        if pending.query is not None:
            self._followers.broadcast(CancelFetch(pending.query))


Link = InboundLink | SlicedLink


class Links:
    """A rank's open links to other workers. Between two single-rank workers, these are the agent's plain links."""

    def __init__(
        self, agent: TransferAgent, store: PageStore, followers: Followers, rank: int = 0, degree: int = 1
    ) -> None:
        self.by_source: dict[Peer, Link] = {}
        self._agent = agent
        self._store = store
        self._followers = followers
        self._rank = rank
        self._degree = degree
        self._connecting: WeakValueDictionary[Peer, asyncio.Lock] = WeakValueDictionary()
        followers.on_link_closed = self.close_link

    async def link_to(self, source: Peer) -> Link:
        """Return the open link to `source`, and connect first if there is none or it has failed."""
        # One deadline covers the wait for the lock, this rank's links, and then the other ranks' links.
        deadline_s = 2 * HANDSHAKE_S
        try:
            async with asyncio.timeout(deadline_s), self._connecting.setdefault(source, asyncio.Lock()):
                self.by_source = {peer: link for peer, link in self.by_source.items() if link.alive}
                if source not in self.by_source:
                    plain = self._degree == 1 and not source.followers
                    link = await (self._agent.link_to(source) if plain else self._connect_slices(source))
                    self.by_source[source] = link
                return self.by_source[source]
        except TimeoutError:
            raise LinkError(f"not every rank was linked to {source.worker} in {deadline_s:g} s") from None

    def close_link(self, source: Peer) -> None:
        if link := self.by_source.get(source):
            link.close("another rank's link was closed")

    async def _connect_slices(self, source: Peer) -> SlicedLink:
        peers = (source, *source.followers)
        heads = self._store.states[0].heads * self._store.slices
        slices = list(slices_for(self._rank, self._degree, len(peers), heads))
        opened = asyncio.wrap_future(self._followers.call(OpenLink(self._followers.new_query(), source)))
        source_ranks = dict.fromkeys(part.source_rank for part in slices)
        links = {source_rank: await self._agent.link_to(peers[source_rank]) for source_rank in source_ranks}
        replies = await opened
        problems = [link.problem for link in links.values()] + [reply.problem for reply in replies]
        if problem := next(filter(None, problems), None):
            raise LinkError(problem)
        return SlicedLink(source, slices, links, self._followers, shares(self._rank, self._degree, len(peers), heads))
