"""A tensor-parallel rank other than 0. It has its own model shard, KV cache and links, and makes no decisions."""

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

from kvrelay.cache.keys import Form
from kvrelay.cache.pages import PageStore
from kvrelay.distributed import messages
from kvrelay.distributed.address import RankAddress
from kvrelay.distributed.fetches import FollowerFetches
from kvrelay.distributed.followers import Followers
from kvrelay.distributed.messages import FetchHeads, Forward, Project, QueryReply, ShardInfo, StoreEntry, ToFollower
from kvrelay.distributed.offers import RankOffer, RankOffers
from kvrelay.distributed.process_group import RendezvousStore, init_process_group
from kvrelay.distributed.spans import SpanDecoder
from kvrelay.distributed.transport import RankTransport
from kvrelay.engine.progress import LayerProgress
from kvrelay.errors import KvrelayError, LinkError, ModelError
from kvrelay.kernels.batch import Span
from kvrelay.models.decoder import Decoder
from kvrelay.models.model import ScoredRows
from kvrelay.models.tensor_parallel import TensorParallelGroup
from kvrelay.results import Requirement
from kvrelay.transport.channel import Channel, Listener
from kvrelay.transport.checkpoint_transfer import CheckpointTransfer
from kvrelay.transport.outbound import RateLimiter
from kvrelay.transport.ucx import Ucx

log = logging.getLogger(__name__)


class Follower:
    """Runs one leader's commands. `ended` resolves once the leader has disconnected or a step has failed."""

    offers: RankOffers
    stores: dict[Form, PageStore]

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
        """`load` returns this rank's shard, and the number of tokens that its KV cache has room for."""
        self._loop = asyncio.get_running_loop()
        self.ended: asyncio.Future[None] = self._loop.create_future()
        self._worker = worker
        self._ranks = ranks
        self._load = load
        self._compute = compute
        self._loading = ThreadPoolExecutor(1, "loading")
        self.versions: dict[str, Decoder] = {}
        """The loaded shards, by weights version. Once steps have begun, only the compute thread changes this."""
        self._adopting: set[str] = set()
        self._new_transport = partial(
            RankTransport,
            secret=secret,
            find_source=lambda name: self.offers.find(name),
            rate_limiter=RateLimiter(link_bytes_per_s),
            required=required,
            rank=ranks.rank,
            degree=ranks.degree,
        )
        self._checkpoint_transfer = CheckpointTransfer(secret, RateLimiter(), required)
        self._listener = Listener(self._serve, ToFollower, secret)
        self._leader: Channel[ToFollower] | None = None
        self.transport: RankTransport | None = None
        self._rendezvous = RendezvousStore(lambda entry: self._loop.call_soon_threadsafe(self._send, entry))
        self._spans = SpanDecoder()
        self._tasks: set[asyncio.Task[None]] = set()

    async def start(self, host: str, ucx: Ucx | None, shares_pool: bool = False) -> RankAddress:
        self._host, self._ucx, self._shares_pool = host, ucx, shares_pool
        await self._checkpoint_transfer.start(self._worker, host, ucx)
        return RankAddress(host, await self._listener.start(host))

    def request_drain(self) -> None:
        """Ask the leader to drain the worker and exit. A follower that has no leader yet closes at once."""
        if self._leader:
            self._leader.send(messages.DrainRequest())
        else:
            self.close()

    def close(self) -> None:
        self._listener.close()
        self._checkpoint_transfer.close()
        self._loading.shutdown(wait=False)
        if self.transport:
            self.transport.close()
        for task in self._tasks:
            task.cancel()
        if not self.ended.done():
            self.ended.set_result(None)

    async def _serve(self, leader: Channel[ToFollower]) -> None:
        if self._leader is None:
            self._leader = leader
            try:
                while True:
                    self._handle(await leader.receive())
            except LinkError:
                pass  # The leader has disconnected.
            except Exception:
                log.exception("A command from the leader failed")
            finally:
                self.close()

    def _handle(self, command: ToFollower) -> None:
        match command:
            case Forward():
                spans = self._spans.decode(command.spans)
                self._submit(self._forward, command, spans, self.offers.written_by(spans))
            case messages.AcceptDrafts(version, accepted):
                self._submit(lambda: self.versions[version].accept_drafts(accepted, self._store.layers))
            case messages.CaptureGraphs(version):
                self._submit(lambda: self.versions[version].capture_graphs(self._store.layers))
            case Project():
                self._submit(self._project, command)
            case messages.LoadShard(query):
                self._reply_later(query, self._load_shard(query))
            case messages.LoadVersion(query, version):
                self._adopting.add(version)
                self._reply_later(query, self._load_version(command))
            case messages.UnloadVersion(version):
                self._adopting.discard(version)
                self._submit(self.versions.pop, version, None)
            case messages.InitRank(blocks):
                self._init_rank(blocks)
            case StoreEntry():
                self._rendezvous.receive(command)
            case messages.AddOffer(offer, blocks, ready, tokens):
                self.offers.find(offer).announce({"kv": messages.OfferedForm(blocks, ready, tokens)})
            case messages.RemoveOffer(offer):
                self.offers.remove(offer)
            case messages.ReadBlock(query, block):
                self._send(QueryReply(query, content=self._store.read_block(block).tobytes()))
            case messages.WriteBlock(block, content):
                self._store.write_block(block, np.frombuffer(content, np.uint8).copy())
            case messages.CopyBlock(source, target):
                self._submit(self._store.copy_block, source, target)
            case messages.OpenLink(query):
                self._reply_later(query, self._open_link(command))
            case FetchHeads():
                self._fetches.start(command)
            case messages.EndFetch(query):
                self._fetches.end(query)
            case messages.CloseLink(source):
                self._links.close_link(source)
            case messages.Sync(query):
                self._send(QueryReply(query))

    def _init_rank(self, blocks: int) -> None:
        [model] = self.versions.values()
        self._store = model.new_pool(blocks)
        self._store.compile_copies()
        self.stores = stores = {"kv": self._store}
        self.offers = RankOffers(stores)
        assert self.transport
        self._links = self.transport.open_links(stores, self._shares_pool, Followers())
        self._fetches = FollowerFetches(self._links, self.transport.relay, stores, self._send)
        self._submit(init_process_group, self._ranks, self._rendezvous, self._store.device, self._host)

    async def _load_shard(self, query: int) -> QueryReply:
        model, pool_tokens = await self._loop.run_in_executor(self._compute, self._load)
        self.versions[model.fingerprint.weights] = model
        self.transport = transport = self._new_transport(model)
        peer = await transport.start(self._worker, self._host, self._ucx)
        assert transport.relay_peer
        identity, device = transport.agent.identity, model.kernels.device.type
        shard = ShardInfo(peer, transport.relay_peer, os.getpid(), identity, device, pool_tokens, model.replayable)
        return QueryReply(query, loaded=shard)

    async def _load_version(self, command: messages.LoadVersion) -> QueryReply:
        async def load(folder: Path) -> Decoder:
            return await self._loop.run_in_executor(self._loading, [*self.versions.values()][-1].with_weights, folder)

        model = await load(Path(command.folder)) if Path(command.folder).is_dir() else None
        if model is None or model.fingerprint.weights != command.version:
            with tempfile.TemporaryDirectory(prefix="kvrelay-weights-", ignore_cleanup_errors=True) as folder:
                await self._checkpoint_transfer.fetch(command.manifest, Path(folder))
                model = await load(Path(folder))
        if model.fingerprint.weights != command.version:
            raise ModelError("the weights did not arrive as they were sent")
        if command.version in self._adopting:  # An UnloadVersion may have arrived meanwhile.
            self._submit(self.versions.update, {command.version: model})
        assert self.transport
        self.transport.agent.identity = self.transport.agent.identity.without_weights()
        return QueryReply(command.query)

    def _submit(self, work: Callable[..., object], *arguments: object) -> None:
        """Queue work on the compute thread. A failure leaves the ranks out of step, so it closes this follower."""

        def run() -> None:
            try:
                work(*arguments)
            except Exception:
                if not self.ended.done():
                    log.exception("A step failed")
                    self._loop.call_soon_threadsafe(self.close)

        self._compute.submit(run)

    def _forward(self, command: Forward, spans: list[Span], offers: list[tuple[RankOffer, int]]) -> None:
        def on_layer_written(layer: int) -> None:
            for offer, end in offers:
                self._loop.call_soon_threadsafe(offer.note_written, "kv", layer, end)

        progress = LayerProgress(self._store.device, on_layer_written)
        watcher = (lambda layer, _: progress.queued(layer) if offers else None) if command.watched else None
        tokens = torch.empty(sum(span.end - span.start for span in spans), dtype=torch.int32, device=self._store.device)
        scored = ScoredRows(command.scored, lambda *_: None) if command.scored else None
        self.versions[command.version].forward(tokens, spans, self._store.layers, command.predict, watcher, scored)
        progress.catch_up()

    def _project(self, command: Project) -> None:
        model = self.versions[command.version]
        shape = (len(command.tokens), model.spec.hidden_size)
        kernels = model.kernels
        inputs = (torch.empty(shape, dtype=kernels.dtype, device=kernels.device) for _ in model.hidden_states)
        model.project(command.tokens, command.spans, self._store.layers, inputs)

    async def _open_link(self, command: messages.OpenLink) -> QueryReply:
        self._links.relays = command.relays
        link = await self._links.link_to(command.source)
        link.on_closed = lambda _: self._send(messages.CloseLink(command.source))
        return QueryReply(command.query)

    def _reply_later(self, query: int, work: Coroutine[Any, Any, QueryReply]) -> None:
        async def reply() -> None:
            try:
                self._send(await work)
            except Exception as error:  # The leader is waiting for a reply, whatever the cause.
                problem = str(error) if isinstance(error, KvrelayError | LinkError) else repr(error)
                self._send(QueryReply(query, problem))

        task = asyncio.create_task(reply())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def _send(self, message: messages.FromFollower) -> None:
        assert self._leader
        self._leader.send(message)
