"""The leader's end of its channels to the other ranks."""

import asyncio
import itertools
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path

from msgspec.structs import replace

from kvrelay.distributed import messages
from kvrelay.distributed.address import RankAddress
from kvrelay.distributed.gathering import Gathering
from kvrelay.distributed.messages import AnyQuery, FromFollower, QueryReply, ShardInfo, ToFollower
from kvrelay.distributed.process_group import RendezvousStore
from kvrelay.errors import LinkError, SetupError
from kvrelay.models.hub import weight_files
from kvrelay.models.lora.files import is_adapter
from kvrelay.models.reading import copy_id
from kvrelay.transport.channel import Channel, connect
from kvrelay.transport.interfaces import public_address
from kvrelay.transport.wire import CheckpointManifest, Peer

REPLY_TIMEOUT_S = 60.0
"""The deadline for a query that a follower answers straight from its event loop."""


class Followers:
    """Sends commands to ranks 1 and up, from any thread. With no followers, every method does nothing."""

    def __init__(self, channels: Sequence[Channel[FromFollower]] = (), host: str = "") -> None:
        self.leader_host = host
        self.store = RendezvousStore(self.broadcast)
        self.gathering = Gathering(0, 1 + len(channels), self.broadcast)
        self.loaded: list[ShardInfo] = []
        self.lost: str | None = None
        self.on_drain_request: Callable[[], None] = lambda: self.close("a rank was told to stop")
        self.on_link_closed: Callable[[Peer], None] = lambda _: None
        self._channels = channels
        self._queries = itertools.count()
        self._pending: dict[int, tuple[Future[list[QueryReply]], dict[int, QueryReply]]] = {}
        self._block_pieces: list[list[bytes]] = [[] for _ in channels]
        self._readers = [asyncio.create_task(self._read(index)) for index in range(len(channels))]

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

    def broadcast(self, message: ToFollower) -> None:
        if self:
            self._on_loop(lambda: self._send(message))

    def send_each(self, by_rank: Sequence[Sequence[ToFollower]]) -> None:
        """Send each follower its own messages, with no others between them."""

        def send() -> None:
            for channel, own in zip(self._channels, by_rank, strict=True):
                for message in own:
                    channel.send(message)

        self._on_loop(send)

    def call(self, query: AnyQuery, deadline_s: float | None = None) -> Future[list[QueryReply]]:
        """Send a query to every follower, and return a future of their replies in rank order.

        The future is resolved on the event loop. If a follower is lost, every reply carries that problem. A follower
        that misses `deadline_s` counts as lost, which ends the worker.
        """
        replies: Future[list[QueryReply]] = Future()
        replies.set_running_or_notify_cancel()  # A caller that stops waiting cannot cancel it now.

        def send() -> None:
            self._pending[query.query] = replies, {}
            self._send(query)
            if self.lost:
                self.close(self.lost)
            elif deadline_s:
                reason = f"a rank did not answer in {deadline_s:g} s"
                timer = asyncio.get_running_loop().call_later(deadline_s, self.close, reason)
                replies.add_done_callback(lambda _: timer.cancel())

        if self:
            self._on_loop(send)
        else:
            replies.set_result([])
        return replies

    def load(self) -> Callable[[], list[ShardInfo]]:
        """Start loading the followers' shards, and return a function that blocks until they are loaded."""
        replies = self.call(messages.LoadShard(self.new_query()))

        def wait() -> list[ShardInfo]:
            for rank, reply in enumerate(replies.result(), 1):
                if reply.loaded is None:
                    raise SetupError(f"rank {rank} did not load: {reply.problem}")
                self.loaded.append(reply.loaded)
            return self.loaded

        return wait

    async def load_version(self, version: str, folder: Path, manifest: CheckpointManifest) -> None:
        """Load weights or an adapter that the leader has just read from `folder`, and published as `manifest`."""
        files = "" if is_adapter(version) else await asyncio.to_thread(lambda: copy_id(weight_files(folder)))
        query = messages.LoadVersion(self.new_query(), version, str(folder), manifest, files)
        for rank, reply in enumerate(await asyncio.wrap_future(self.call(query)), 1):
            if reply.problem:
                raise SetupError(f"rank {rank} did not load them: {reply.problem}")

    def close(self, reason: str = "the worker has stopped") -> None:
        """Close the channels, which makes each follower exit, and fail the pending queries."""
        self.lost = self.lost or reason
        self.gathering.abort(self.lost)
        for channel, reader in zip(self._channels, self._readers, strict=True):
            reader.cancel()
            channel.close()
        while self._pending:
            query, (replies, _) = self._pending.popitem()
            replies.set_result([QueryReply(query, self.lost, link_broken=True)] * len(self))

    def _on_loop(self, action: Callable[[], None]) -> None:
        """Queue the action even when called on the loop, so that messages are sent in the order of the calls."""
        self._readers[0].get_loop().call_soon_threadsafe(action)

    def _send(self, message: ToFollower) -> None:
        for channel in self._channels:
            channel.send(message)

    async def _read(self, index: int) -> None:
        try:
            while True:
                self._handle(index, await self._channels[index].receive())
        except Exception as error:  # The worker cannot continue without this rank, whatever the cause.
            self.close(f"rank {index + 1} is lost: {error}")

    def _handle(self, index: int, message: FromFollower) -> None:
        match message:
            case messages.StoreEntry():
                self.store.receive(message)
                self._send(message)
            case messages.Contribution():
                self.gathering.receive(message)
                self._send(message)
            case messages.BlockPiece(content):
                self._block_pieces[index].append(content)
            case QueryReply(query, problem):
                if problem and not self.loaded:  # The other ranks may be waiting for this one's part of the hashing.
                    self.gathering.abort(f"rank {index + 1} did not load: {problem}")
                replies, received = self._pending[query]
                received[index] = replace(message, content=b"".join(self._block_pieces[index]))
                self._block_pieces[index].clear()
                if len(received) == len(self):
                    del self._pending[query]
                    replies.set_result([received[index] for index in range(len(self))])
            case messages.CloseLink(source):
                self.on_link_closed(source)
            case messages.DrainRequest():
                self.on_drain_request()
