"""Sets up one rank's links. The leader and the followers do this alike, and so does a worker of a single rank."""

from collections.abc import Callable, Mapping

from kvrelay.cache.keys import PAGED_FORMS, Form
from kvrelay.cache.pages import PageStore
from kvrelay.distributed.followers import Followers
from kvrelay.distributed.links import Links
from kvrelay.distributed.relay import Relay
from kvrelay.models.model import Model
from kvrelay.results import Requirement
from kvrelay.transport.agent import agent_for
from kvrelay.transport.outbound import KVSource, RateLimiter
from kvrelay.transport.runs import register_pool
from kvrelay.transport.ucx import Ucx
from kvrelay.transport.wire import Peer


class RankTransport:
    def __init__(
        self,
        model: Model,
        secret: bytes,
        find_source: Callable[[str], KVSource | None],
        rate_limiter: RateLimiter,
        required: Requirement | None,
        degree: int = 1,
        rank: int = 0,
    ) -> None:
        self.agent = agent_for(model, secret, find_source, rate_limiter, required)
        self.relay = Relay(model, secret)
        self.relay_peer: Peer | None = None
        self._rank, self._degree = rank, degree

    async def start(self, worker: str, host: str, ucx: Ucx | None) -> Peer:
        self._ucx = ucx
        if self._degree > 1:
            self.relay_peer = await self.relay.agent.start(f"rank {self._rank} of {worker}", host, ucx)
        return await self.agent.start(worker, host, ucx)

    def open_links(self, stores: Mapping[Form, PageStore], shares_pool: bool, followers: Followers) -> Links:
        """With `shares_pool`, KV cache goes straight from pool to pool between this rank and others on its host."""
        divided: dict[Form, PageStore] = {form: store for form, store in stores.items() if form != "hidden"}
        for form in PAGED_FORMS:
            if shares_pool:
                self.agent.share_pool(stores[form], form)
                self.relay.agent.share_pool(stores[form], form)
            if self._ucx:
                register_pool(self._ucx, stores[form])
        self.relay.serve(divided)
        links = Links(self.agent, self.relay, divided, followers, self._rank, self._degree)
        if self.relay_peer and followers:
            links.relays = [self.relay_peer, *(follower.relay for follower in followers.loaded)]
        return links

    def close(self) -> None:
        self.agent.close()
        self.relay.agent.close()
