"""Links between workers of any two degrees. Each rank takes its own heads, straight from the ranks that have them."""

import asyncio
import math
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple
from weakref import WeakValueDictionary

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


class Slice(NamedTuple):
    """Some heads: the source's rank that has them, and which of that rank's they are, and which of the receiver's."""

    holder: int
    theirs: HeadSlice
    ours: HeadSlice


def slices_for(rank: int, degree: int, source_degree: int, heads: int) -> Iterator[Slice]:
    """The heads are cut as finely as it takes for no slice to span two ranks at either end."""
    ours, theirs = min(degree, heads), min(source_degree, heads)
    count, copies = math.lcm(ours, theirs), source_degree // theirs
    first = rank * ours // degree * (count // ours)
    for index in range(count // ours):
        holders, place = divmod(first + index, count // theirs)
        yield Slice(
            holders * copies + rank % copies, HeadSlice(place, count // theirs), HeadSlice(index, count // ours)
        )


def shares(rank: int, degree: int, source_degree: int, heads: int) -> tuple[float, float]:
    """Of the model's heads: those on this rank's first link, and those through the busier of that link's two ends."""
    taken = [list(slices_for(other, degree, source_degree, heads)) for other in range(degree)]
    own, count = taken[rank], math.lcm(min(degree, heads), min(source_degree, heads))
    sent = [sum(part.holder == own[0].holder for part in slices) for slices in taken]
    return sent[rank] / count, max(sum(sent), len(own)) / count


@dataclass
class _Waiting:
    """What a transfer has yet to get: its parts on this rank's links, and the followers' answers."""

    parts: dict[Transfer, InboundLink] = field(default_factory=dict)
    query: int | None = None
    overdue_since: float | None = None
    """When the first of those came. The others are then late, however busy the rest of the link is."""


class SlicedLink(KVFetcher):
    """One rank's links to a source. The leader's stands for its followers' too, and is measured by its first link."""

    def __init__(
        self,
        source: Peer,
        slices: list[Slice],
        links: dict[int, InboundLink],
        followers: Followers,
        shares: tuple[float, float],
    ) -> None:
        self._first = links[slices[0].holder]
        super().__init__(self._first.transport, self._first.meter)
        self.fallback = next((link.fallback for link in links.values() if link.fallback), None)
        self.on_closed: Callable[[str], None] = lambda _: None
        self._source = source
        self._slices = slices
        self._links = links
        self._followers = followers
        self._kv_share, self._crowd = shares[1], shares[1] / shares[0]
        self._waiting: dict[Transfer, _Waiting] = {}
        self._followers_bytes = 0
        self._answered_at = 0.0
        for link in links.values():
            link.on_closed = self.close

    @property
    def costs(self) -> LinkCosts:
        return self.meter.costs._replace(kv_share=self._kv_share)

    @property
    def last_arrival_at(self) -> float:
        times = [max(self._answered_at, *(link.last_arrival_at for link in self._links.values()))]
        for waiting in self._waiting.values():
            if waiting.overdue_since:
                late = [link.last_arrival_at for link in waiting.parts.values()]
                late += [] if waiting.query is None else [self._answered_at]
                times.append(max(waiting.overdue_since, min(late)))
        return min(times)

    @property
    def wire_bytes(self) -> int:
        return self._followers_bytes + sum(link.wire_bytes for link in self._links.values())

    def processor_s(self) -> float:
        return sum(link.processor_s() for link in self._links.values())

    async def refresh(self) -> None:
        await self._first.refresh()

    def fetch(self, transfer: Transfer) -> None:
        """Hidden states go from leader to leader."""
        t, sliced = transfer, transfer.form == "kv"
        t.number, t.link_share = next(self._numbers), self._kv_share if sliced else 1.0
        self._transfers[t.number], t.contention = t, self._crowd if sliced else 1.0
        waiting = self._waiting[t] = _Waiting()
        for holder, theirs, ours in self._slices if sliced else [Slice(0, ALL_HEADS, ALL_HEADS)]:
            store, blocks = t.store.cut(ours.count), ours.block_indices(t.blocks)
            part = replace(t, store=store, blocks=blocks, on_end=self._on_part, heads=theirs, parent=t)
            waiting.parts[part] = self._links[holder]
            self._links[holder].fetch(part)
        if sliced and self._followers:
            waiting.query = self._followers.new_query()
            take = FetchHeads(waiting.query, self._source, t.offer, t.start, t.end, list(t.blocks), t.encoding)
            self._followers.call(take).add_done_callback(partial(self._on_answers, t))

    def withdraw(self, transfer: Transfer) -> None:
        self._transfers.pop(transfer.number, None)
        self._stop_waiting(transfer)

    def close(self, reason: str = "the link was closed") -> None:
        if self.alive:
            self.problem = reason
            self.on_closed(reason)
            for transfer in list(self._waiting):
                self._finish(transfer, reason)
            self._followers.broadcast(CloseLink(self._source))
            for link in self._links.values():
                link.close(reason)

    def _on_part(self, part: Transfer, problem: str | None) -> None:
        assert part.parent
        del self._waiting[part.parent].parts[part]
        self._go_on(part.parent, problem)

    def _on_answers(self, transfer: Transfer, asked: Future[list[QueryReply]]) -> None:
        answers = asked.result()
        self._followers_bytes += (size := sum(answer.wire_bytes for answer in answers))
        if broken := next((answer.problem for answer in answers if answer.link_broken), None):
            self.close(broken)
        elif transfer in self._waiting:
            self._waiting[transfer].query, self._answered_at = None, time.monotonic()
            transfer.wire_bytes += size
            self._go_on(transfer, next((answer.problem for answer in answers if answer.problem), None))

    def _go_on(self, transfer: Transfer, problem: str | None) -> None:
        waiting = self._waiting[transfer]
        waiting.overdue_since = waiting.overdue_since or time.monotonic()
        if problem or not (waiting.parts or waiting.query is not None):
            self._finish(transfer, problem)

    def _finish(self, transfer: Transfer, problem: str | None) -> None:
        self._stop_waiting(transfer)
        self._end(transfer.number, problem)

    def _stop_waiting(self, transfer: Transfer) -> None:
        waiting = self._waiting.pop(transfer, _Waiting())
        for part, link in waiting.parts.items():
            link.withdraw(part)
        if waiting.query is not None:
            self._followers.broadcast(CancelFetch(waiting.query))


Link = InboundLink | SlicedLink


class Links:
    """A rank's standing links to other workers. Between two workers of one rank each, they are the port's own."""

    def __init__(
        self, port: TransferAgent, store: PageStore, followers: Followers, rank: int = 0, degree: int = 1
    ) -> None:
        self.by_source: dict[Peer, Link] = {}
        self._port = port
        self._store = store
        self._followers = followers
        self._rank = rank
        self._degree = degree
        self._dialling: WeakValueDictionary[Peer, asyncio.Lock] = WeakValueDictionary()
        followers.on_hang_up = self.hang_up

    async def link_to(self, source: Peer) -> Link:
        """The standing link, dialled if there is none or it has failed."""
        # One deadline covers the wait for the lock, this rank's links, and then the other ranks' links.
        deadline_s = 2 * HANDSHAKE_S
        try:
            async with asyncio.timeout(deadline_s), self._dialling.setdefault(source, asyncio.Lock()):
                self.by_source = {peer: link for peer, link in self.by_source.items() if link.alive}
                if source not in self.by_source:
                    plain = self._degree == 1 and not source.followers
                    link = await (self._port.link_to(source) if plain else self._dial_slices(source))
                    self.by_source[source] = link
                return self.by_source[source]
        except TimeoutError:
            raise LinkError(f"not every rank was linked to {source.worker} in {deadline_s:g} s") from None

    def hang_up(self, source: Peer) -> None:
        if link := self.by_source.get(source):
            link.close("another rank's link was closed")

    async def _dial_slices(self, source: Peer) -> SlicedLink:
        peers, heads = (source, *source.followers), self._store.states[0].heads * self._store.slices
        slices = list(slices_for(self._rank, self._degree, len(peers), heads))
        dialled = asyncio.wrap_future(self._followers.call(OpenLink(self._followers.new_query(), source)))
        holders = dict.fromkeys(part.holder for part in slices)
        links = {holder: await self._port.link_to(peers[holder]) for holder in holders}
        answers = await dialled
        problems = [link.problem for link in links.values()] + [answer.problem for answer in answers]
        if problem := next(filter(None, problems), None):
            raise LinkError(problem)
        return SlicedLink(source, slices, links, self._followers, shares(self._rank, self._degree, len(peers), heads))
