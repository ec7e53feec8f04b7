"""Sets up one rank's links. The leader and the followers do this alike, and so does a worker of a single rank."""

from collections.abc import Callable, Mapping

from kvrelay.cache.keys import Form
from kvrelay.cache.pages import PageStore
from kvrelay.distributed.followers import Followers
from kvrelay.distributed.links import Links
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
        rank: int = 0,
        degree: int = 1,
    ) -> None:
        self.agent = agent_for(model, secret, find_source, rate_limiter, required)
        self._rank, self._degree = rank, degree

    async def start(self, worker: str, host: str, ucx: Ucx | None) -> Peer:
        self._ucx = ucx
        return await self.agent.start(worker, host, ucx)

    def open_links(self, stores: Mapping[Form, PageStore], shares_pool: bool, followers: Followers) -> Links:
        if shares_pool:
            self.agent.share_pool(stores["kv"])
        if self._ucx:
            register_pool(self._ucx, stores["kv"])
        return Links(self.agent, stores["kv"], followers, self._rank, self._degree)

    def close(self) -> None:
        self.agent.close()
