"""A rank other than the first. It has a shard, a pool's pages and links of its own, and decides nothing."""

import asyncio
import logging
import os
import tempfile
from collections.abc import Callable, Coroutine
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from kvrelay.distributed import messages
from kvrelay.distributed.address import RankAddress
from kvrelay.distributed.followers import Followers
from kvrelay.distributed.links import Link, Links
from kvrelay.distributed.messages import FetchHeads, Forward, Project, QueryReply, ShardInfo, StoreEntry, ToFollower
from kvrelay.distributed.offers import MirroredOffer, MirroredOffers
from kvrelay.distributed.process_group import SharedStore, meet
from kvrelay.engine.progress import LayerProgress
from kvrelay.errors import KvrelayError, LinkError, ModelError
from kvrelay.models.decoder import Decoder
from kvrelay.models.tensor_parallel import TensorParallelGroup
from kvrelay.results import Requirement
from kvrelay.transport.agent import TransferAgent, agent_for
from kvrelay.transport.channel import Channel, Listener
from kvrelay.transport.checkpoint_transfer import CheckpointTransfer
from kvrelay.transport.fetcher import Transfer
from kvrelay.transport.outbound import RateLimiter
from kvrelay.transport.ucx import Ucx

log = logging.getLogger(__name__)


class Follower:
    """It serves one leader, and has `ended` once that has gone or a step has failed."""

    _offers: MirroredOffers

    def __init__(
        self,
        worker: str,
        ranks: TensorParallelGroup,
        load: Callable[[], tuple[Decoder, int]],
        compute: Executor,
        secret: bytes,
        link_bytes_per_s: float | None = None,
        required: Requirement | None = None,
    ) -> None:
        """`load` gives its shard, and the tokens that it has room for."""
        self._loop = asyncio.get_running_loop()
        self.ended: asyncio.Future[None] = self._loop.create_future()
        self._worker = worker
        self._ranks = ranks
        self._load = load
        self._compute = compute
        self._loading = ThreadPoolExecutor(1, "loading")
        self._versions: dict[str, Decoder] = {}
        """Once steps have begun, only the compute thread changes it."""
        self._adopting: set[str] = set()
        self._new_port = partial(
            agent_for, secret=secret, rate_limiter=RateLimiter(link_bytes_per_s), required=required
        )
        self._checkpoint_transfer = CheckpointTransfer(secret, RateLimiter(), required)
        self._listener = Listener(self._serve, ToFollower, secret)
        self._leader: Channel[ToFollower] | None = None
        self._port: TransferAgent | None = None
        self._meeting_store = SharedStore(self._publish)
        self._takes: dict[int, tuple[Link, Transfer]] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    async def start(self, host: str, ucx: Ucx | None) -> RankAddress:
        self._host, self._ucx = host, ucx
        await self._checkpoint_transfer.start(self._worker, host, ucx)
        return RankAddress(host, await self._listener.start(host))

    def leave(self) -> None:
        """Have the worker drain and end."""
        self._leader.send(messages.DrainRequest()) if self._leader else self.close()

    def close(self) -> None:
        self._listener.close()
        self._checkpoint_transfer.close()
        self._loading.shutdown(wait=False)
        if self._port:
            self._port.close()
        for task in self._tasks:
            task.cancel()
        if not self.ended.done():
            self.ended.set_result(None)

    async def _serve(self, leader: Channel[ToFollower]) -> None:
        if self._leader is None:
            self._leader = leader
            try:
                while True:
                    self._obey(await leader.receive())
            except LinkError:
                pass  # the leader has gone
            except Exception:
                log.exception("An order failed")
            finally:
                self.close()

    def _obey(self, order: ToFollower) -> None:
        match order:
            case Forward():
                self._step(self._forward, order, self._offers.written_by(order.spans))
            case Project():
                self._step(self._project, order)
            case messages.LoadShard(query):
                self._answer_later(query, self._load_shard(query))
            case messages.LoadVersion(query, version):
                self._adopting.add(version)
                self._answer_later(query, self._load_version(order))
            case messages.UnloadVersion(version):
                self._adopting.discard(version)
                self._step(self._versions.pop, version, None)
            case messages.InitRank(blocks):
                [model] = self._versions.values()
                self._store = model.new_pool(blocks)
                self._offers = MirroredOffers(self._store)
                assert self._port
                self._links = Links(self._port, self._store, Followers(), self._ranks.rank, self._ranks.degree)
                self._step(meet, self._ranks, self._meeting_store, self._store.device, self._host)
            case StoreEntry():
                self._meeting_store.take(order)
            case messages.AddOffer():
                self._offers.hold(order)
            case messages.RemoveOffer(offer):
                self._offers.drop(offer)
            case messages.ReadBlock(query, block):
                self._answer(QueryReply(query, content=self._store.read_block(block).tobytes()))
            case messages.WriteBlock(block, content):
                self._store.write_block(block, np.frombuffer(content, np.uint8).copy())
            case messages.CopyBlock(source, target):
                self._store.copy_block(source, target)
            case messages.OpenLink(query):
                self._answer_later(query, self._dial(order))
            case FetchHeads():
                self._take(order)
            case messages.CancelFetch(query) if query in self._takes:
                link, transfer = self._takes[query]
                link.withdraw(transfer)
                self._on_taken(query, transfer, None)
            case messages.CloseLink(source):
                self._links.hang_up(source)
            case messages.Sync(query):
                self._answer(QueryReply(query))

    async def _load_shard(self, query: int) -> QueryReply:
        model, pool_tokens = await self._loop.run_in_executor(self._compute, self._load)
        self._versions[model.fingerprint.weights] = model
        self._port = self._new_port(model, find_source=lambda name: self._offers.find(name))
        peer, device = await self._port.start(self._worker, self._host, self._ucx), model.kernels.device.type
        return QueryReply(query, loaded=ShardInfo(peer, os.getpid(), self._port.identity, device, pool_tokens))

    async def _load_version(self, order: messages.LoadVersion) -> QueryReply:
        async def load(folder: Path) -> Decoder:
            return await self._loop.run_in_executor(self._loading, [*self._versions.values()][-1].with_weights, folder)

        model = await load(Path(order.folder)) if Path(order.folder).is_dir() else None
        if model is None or model.fingerprint.weights != order.version:
            with tempfile.TemporaryDirectory(prefix="kvrelay-weights-", ignore_cleanup_errors=True) as folder:
                await self._checkpoint_transfer.fetch(order.manifest, Path(folder))
                model = await load(Path(folder))
        if model.fingerprint.weights != order.version:
            raise ModelError("the weights did not arrive as they were sent")
        if order.version in self._adopting:  # or it was retired meanwhile
            self._step(self._versions.update, {order.version: model})
        assert self._port
        self._port.identity = self._port.identity.without_weights()
        return QueryReply(order.query)

    def _step(self, step: Callable[..., object], *arguments: object) -> None:
        """On the compute thread, in order. After a failure the ranks would be out of step, so it is the end."""

        def run() -> None:
            try:
                step(*arguments)
            except Exception:
                if not self.ended.done():
                    log.exception("A step failed")
                    self._loop.call_soon_threadsafe(self.close)

        self._compute.submit(run)

    def _forward(self, order: Forward, offers: list[tuple[MirroredOffer, int]]) -> None:
        def tell(layer: int) -> None:
            for offer, end in offers:
                self._loop.call_soon_threadsafe(offer.note_written, [layer], end)

        progress = LayerProgress(self._store.device, tell)
        watcher = (lambda layer, _: progress.queued(layer)) if offers else None
        self._versions[order.version].forward(order.tokens, order.spans, self._store.layers, order.predict, watcher)
        progress.catch_up()

    def _project(self, order: Project) -> None:
        model = self._versions[order.version]
        shape, kernels = (len(order.tokens), model.spec.hidden_size), model.kernels
        inputs = (torch.empty(shape, dtype=kernels.dtype, device=kernels.device) for _ in model.hidden_states)
        model.project(order.tokens, order.spans, self._store.layers, inputs)

    async def _dial(self, order: messages.OpenLink) -> QueryReply:
        link = await self._links.link_to(order.source)
        link.on_closed = lambda _: self._answer(messages.CloseLink(order.source))
        return QueryReply(order.query)

    def _take(self, take: FetchHeads) -> None:
        link = self._links.by_source.get(take.source)
        if link is None or link.problem:
            self._answer(QueryReply(take.query, link.problem if link else "the link was closed", link_broken=True))
            return
        on_end = partial(self._on_taken, take.query)
        transfer = Transfer(take.offer, "kv", take.start, take.end, self._store, take.blocks, on_end, take.encoding)
        self._takes[take.query] = link, transfer
        link.fetch(transfer)

    def _on_taken(self, query: int, transfer: Transfer, problem: str | None) -> None:
        link, _ = self._takes.pop(query)
        self._answer(QueryReply(query, link.problem or problem, not link.alive, transfer.wire_bytes))

    def _answer_later(self, query: int, work: Coroutine[Any, Any, QueryReply]) -> None:
        async def answer() -> None:
            try:
                self._answer(await work)
            except Exception as error:  # whatever it was, the leader is waiting
                self._answer(
                    QueryReply(query, str(error) if isinstance(error, KvrelayError | LinkError) else repr(error))
                )

        task = asyncio.create_task(answer())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def _publish(self, put: StoreEntry) -> None:
        self._loop.call_soon_threadsafe(self._answer, put)

    def _answer(self, message: messages.FromFollower) -> None:
        assert self._leader
        self._leader.send(message)
