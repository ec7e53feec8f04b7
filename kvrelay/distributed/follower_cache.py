"""A follower's slices of the worker's pools, and the leader's commands that read or write them outside a step."""

from collections.abc import Callable

import numpy as np

from kvrelay.cache.keys import BLOCK_TOKENS, Form
from kvrelay.cache.pages import PageStore
from kvrelay.distributed import messages
from kvrelay.distributed.fetches import FollowerFetches
from kvrelay.distributed.followers import Followers
from kvrelay.distributed.messages import FromFollower, QueryReply, block_pieces
from kvrelay.distributed.offers import RankOffers
from kvrelay.distributed.transport import RankTransport


class FollowerCache:
    def __init__(
        self,
        pools: dict[Form, PageStore],
        transport: RankTransport,
        shares_pool: bool,
        send: Callable[[FromFollower], None],
    ) -> None:
        self.pools = pools
        self.offers = RankOffers(pools)
        self._links = transport.open_links(pools, shares_pool, Followers())
        self._fetches = FollowerFetches(self._links, transport.relay, pools, send)
        self._send = send
        self._block = bytearray()
        """The pieces that have arrived of the block that is being written."""

    def handle(self, command: messages.CacheCommand) -> None:
        match command:
            case messages.AddOffer():
                self.offers.add(command)
            case messages.RemoveOffer(offer):
                self.offers.remove(offer)
            case messages.ReadBlock(query, form, block):
                for piece in block_pieces(self.pools[form].read_block(block)):
                    self._send(messages.BlockPiece(piece))
                self._send(QueryReply(query))
            case messages.WriteBlock(form, block, piece):
                self._block += piece
                if len(self._block) == self.pools[form].bytes_per_token * BLOCK_TOKENS:
                    self.pools[form].write_block(block, np.frombuffer(self._block, np.uint8))
                    self._block = bytearray()
            case messages.FetchHeads():
                self._fetches.start(command)
            case messages.EndFetch(query):
                self._fetches.end(query)
            case messages.CloseLink(source):
                self._links.close_link(source)

    async def open_link(self, command: messages.OpenLink) -> QueryReply:
        self._links.relays = command.relays
        link = await self._links.link_to(command.source)
        link.on_closed = lambda _: self._send(messages.CloseLink(command.source))
        return QueryReply(command.query)
