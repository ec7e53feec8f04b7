"""The leader's end of its channels to the other ranks."""

import asyncio
import itertools
from collections.abc import Callable, Sequence
from concurrent.futures import Future

from kvrelay.distributed.address import RankAddress
from kvrelay.distributed.messages import (
    AnyQuery,
    CloseLink,
    DrainRequest,
    FromFollower,
    LoadShard,
    QueryReply,
    ShardInfo,
    StoreEntry,
    ToFollower,
)
from kvrelay.distributed.process_group import SharedStore
from kvrelay.errors import LinkError, SetupError
from kvrelay.transport.channel import Channel, connect
from kvrelay.transport.interfaces import public_address
from kvrelay.transport.wire import Peer

ANSWER_S = 60.0
"""The deadline for a query that a follower answers straight from its event loop."""


class Followers:
    """With none, it is a worker of one process, and every call does nothing. Orders may be given from any thread."""

    def __init__(self, channels: Sequence[Channel[FromFollower]] = (), host: str = "") -> None:
        self.host = host
        """The leader's."""
        self.store = SharedStore(self.broadcast)
        self.loaded: list[ShardInfo] = []
        self.lost: str | None = None
        self.on_leaving: Callable[[], None] = lambda: self.close("a rank was told to stop")
        self.on_hang_up: Callable[[Peer], None] = lambda _: None
        self._channels = channels
        self._queries = itertools.count()
        self._asked: dict[int, tuple[Future[list[QueryReply]], dict[int, QueryReply]]] = {}
        self._readers = [asyncio.create_task(self._read(place)) for place in range(len(channels))]

    @classmethod
    async def connect(cls, addresses: Sequence[RankAddress], host: str, secret: bytes) -> "Followers":
        if public := public_address(host, *(address.host for address in addresses)):
            raise SetupError(
                f"its ranks are on several hosts, collectives are not encrypted, and {public} is a public address; "
                "start Ray on private addresses, or fit each worker on one host"
            )
        try:
            return cls([await connect(address.host, address.port, FromFollower, secret) for address in addresses], host)
        except LinkError as error:
            raise SetupError(f"a rank cannot be reached: {error}") from error

    def __len__(self) -> int:
        return len(self._channels)

    def new_query(self) -> int:
        return next(self._queries)

    def broadcast(self, order: ToFollower) -> None:
        self.send_each([order] * len(self))

    def send_each(self, orders: Sequence[ToFollower]) -> None:
        if self:
            self._on_loop(lambda: self._send(orders))

    def call(self, query: AnyQuery, deadline_s: float | None = None) -> Future[list[QueryReply]]:
        """Return their answers by rank. It is resolved on the event loop, with problems if a follower is lost.

        A follower that misses `deadline_s` counts as lost, which ends the worker.
        """
        answers: Future[list[QueryReply]] = Future()
        answers.set_running_or_notify_cancel()  # so that a caller who stops waiting cannot cancel it

        def send() -> None:
            self._asked[query.query] = answers, {}
            self._send([query] * len(self))
            if self.lost:
                self.close(self.lost)
            elif deadline_s:
                reason = f"a rank did not answer in {deadline_s:g} s"
                timer = asyncio.get_running_loop().call_later(deadline_s, self.close, reason)
                answers.add_done_callback(lambda _: timer.cancel())

        self._on_loop(send) if self else answers.set_result([])
        return answers

    def load(self) -> Callable[[], list[ShardInfo]]:
        """Have them load their shards. The result waits for that, so it is not for the event loop."""
        answers = self.call(LoadShard(self.new_query()))

        def wait() -> list[ShardInfo]:
            for rank, answer in enumerate(answers.result(), 1):
                if answer.loaded is None:
                    raise SetupError(f"rank {rank} did not load: {answer.problem}")
                self.loaded.append(answer.loaded)
            return self.loaded

        return wait

    def close(self, reason: str = "the worker has stopped") -> None:
        """Without its leader, a follower ends."""
        self.lost = self.lost or reason
        for channel, reader in zip(self._channels, self._readers, strict=True):
            reader.cancel()
            channel.close()
        while self._asked:
            query, (answers, _) = self._asked.popitem()
            answers.set_result([QueryReply(query, self.lost, link_broken=True)] * len(self))

    def _on_loop(self, action: Callable[[], None]) -> None:
        """Even from the loop itself, so that orders go out in the order in which they were given."""
        self._readers[0].get_loop().call_soon_threadsafe(action)

    def _send(self, orders: Sequence[ToFollower]) -> None:
        for channel, order in zip(self._channels, orders, strict=True):
            channel.send(order)

    async def _read(self, place: int) -> None:
        try:
            while True:
                self._take(place, await self._channels[place].receive())
        except Exception as error:  # whatever it was, the worker cannot go on
            self.close(f"rank {place + 1} is lost: {error}")

    def _take(self, place: int, message: FromFollower) -> None:
        match message:
            case StoreEntry():
                self.store.take(message)
                self._send([message] * len(self))
            case QueryReply(query):
                answers, so_far = self._asked[query]
                so_far[place] = message
                if len(so_far) == len(self):
                    del self._asked[query]
                    answers.set_result([so_far[place] for place in range(len(self))])
            case CloseLink(source):
                self.on_hang_up(source)
            case DrainRequest():
                self.on_leaving()
