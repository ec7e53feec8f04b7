"""A rank's open links to other workers, of any tensor-parallel degree."""

import asyncio
from collections.abc import Mapping, Sequence
from weakref import WeakValueDictionary

from kvrelay.cache.keys import Form
from kvrelay.cache.pages import PageStore
from kvrelay.distributed.followers import Followers
from kvrelay.distributed.messages import OpenLink
from kvrelay.distributed.relay import Relay
from kvrelay.distributed.sliced_link import FetchPlan, SlicedLink
from kvrelay.errors import LinkError
from kvrelay.transport.agent import TransferAgent
from kvrelay.transport.handshake import HANDSHAKE_S
from kvrelay.transport.inbound import InboundLink
from kvrelay.transport.wire import Peer

Link = InboundLink | SlicedLink


class Links:
    """Between two single-rank workers, the links are the agent's plain ones."""

    def __init__(
        self,
        agent: TransferAgent,
        relay: Relay,
        stores: Mapping[Form, PageStore],
        followers: Followers,
        rank: int,
        degree: int,
    ) -> None:
        """`stores` are those whose heads the ranks divide."""
        self.by_source: dict[Peer, Link] = {}
        self.relays: Sequence[Peer] = ()
        """The address of each rank's Relay, in the order of the ranks."""
        self._agent = agent
        self._relay = relay
        self._stores = stores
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
        plan = FetchPlan(self._rank, self._degree, len(peers), self._stores)
        command = OpenLink(self._followers.new_query(), source, list(self.relays))
        opened = asyncio.wrap_future(self._followers.call(command))
        links = {rank: await self._agent.link_to(peers[rank]) for rank in plan.source_ranks}
        relay_links = {rank: await self._relay.agent.link_to(self.relays[rank]) for rank in plan.relaying_ranks}
        replies = await opened
        problems = [link.problem for link in (*links.values(), *relay_links.values())]
        if problem := next(filter(None, problems + [reply.problem for reply in replies]), None):
            raise LinkError(problem)
        for link in relay_links.values():
            link.on_closed = self._close_all
        return SlicedLink(source, plan, links, self._relay, relay_links, self._followers)

    def _close_all(self, reason: str) -> None:
        """A link between replicas serves every source. It is dialled again with the next link to one of them."""
        for link in list(self.by_source.values()):
            link.close(reason)
