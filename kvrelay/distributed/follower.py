"""A tensor-parallel rank other than 0. It has its own model shard, KV cache and links, and makes no decisions."""

import asyncio
import logging
import os
from collections.abc import Callable, Coroutine
from concurrent.futures import Executor, Future
from functools import partial
from typing import Any, Protocol

import torch

from kvrelay.distributed import messages
from kvrelay.distributed.address import RankAddress
from kvrelay.distributed.follower_cache import FollowerCache
from kvrelay.distributed.follower_weights import FollowerWeights
from kvrelay.distributed.gathering import Gathering
from kvrelay.distributed.messages import Forward, Project, QueryReply, ShardInfo, ToFollower
from kvrelay.distributed.offers import RankOffer
from kvrelay.distributed.process_group import RendezvousStore, init_process_group
from kvrelay.distributed.spans import SpanDecoder
from kvrelay.distributed.transport import RankTransport
from kvrelay.engine.progress import LayerProgress
from kvrelay.errors import KvrelayError, LinkError
from kvrelay.kernels.batch import Span
from kvrelay.models.decoder import Decoder
from kvrelay.models.lora.files import is_adapter
from kvrelay.models.model import ScoredRows
from kvrelay.models.reading import Reading
from kvrelay.models.tensor_parallel import TensorParallelGroup
from kvrelay.results import Requirement
from kvrelay.transport.channel import Channel, Listener
from kvrelay.transport.checkpoint_transfer import CheckpointTransfer
from kvrelay.transport.outbound import RateLimiter
from kvrelay.transport.ucx import Ucx

log = logging.getLogger(__name__)


class ShardLoader(Protocol):
    def __call__(self, *, reading: Reading) -> tuple[Decoder, int]:
        """Return this rank's shard, and the number of tokens that its KV cache has room for."""


class Follower:
    """Runs one leader's commands. `ended` resolves once the leader has disconnected or a step has failed."""

    cache: FollowerCache

    def __init__(
        self,
        worker: str,
        ranks: TensorParallelGroup,
        load: ShardLoader,
        compute: Executor,
        secret: bytes,
        link_bytes_per_s: float | None = None,
        required: Requirement | None = None,
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self.ended: asyncio.Future[None] = self._loop.create_future()
        self._worker = worker
        self._ranks = ranks
        self._load = load
        self._compute = compute
        self._checkpoint_transfer = CheckpointTransfer(secret, RateLimiter(), required)
        self._weights = FollowerWeights(self._checkpoint_transfer, self._submit)
        self.versions = self._weights.versions
        self.transport: RankTransport | None = None
        self._new_transport = partial(
            RankTransport,
            secret=secret,
            find_source=lambda name: self.cache.offers.find(name),
            rate_limiter=RateLimiter(link_bytes_per_s),
            required=required,
            degree=ranks.degree,
            rank=ranks.rank,
        )
        self._listener = Listener(self._serve, ToFollower, secret)
        self._leader: Channel[ToFollower] | None = None
        self._rendezvous = RendezvousStore(self._send_threadsafe)
        self._gathering = Gathering(ranks.rank, ranks.degree, self._send_threadsafe)
        self._spans = SpanDecoder()
        self._unawaited_write: Future[None] | None = None
        self._write_event: Any = None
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
        self._weights.close()
        self._gathering.abort("the leader has disconnected")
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
                    command = await leader.receive()
                    if self._unawaited_write and isinstance(command, messages.BlockAccess):
                        await self._finish_writes(self._unawaited_write)
                    self._handle(command)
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
                self._submit(partial(self._forward, command, spans, self.cache.offers.written_by(spans)))
            case messages.AcceptDrafts(version, accepted):
                self._submit_write(lambda: self.versions[version].accept_drafts(accepted, self._pages))
            case messages.CopyBlock(form, source, target):
                self._submit_write(partial(self.cache.pools[form].copy_block, source, target))
            case messages.CaptureGraphs(version):
                self._submit(lambda: self.versions[version].capture_graphs(self._pages))
            case Project():
                self._submit(partial(self._project, command))
            case messages.LoadShard(query):
                self._reply_later(query, self._load_shard(query))
            case messages.Contribution():
                self._gathering.receive(command)
            case messages.LoadVersion(query):
                self._reply_later(query, self._load_version(command, self._weights.load(command)))
            case messages.UnloadVersion(version):
                self._weights.unload(version)
            case messages.InitRank():
                self._init_rank(command)
            case messages.StoreEntry():
                self._rendezvous.receive(command)
            case messages.OpenLink(query):
                self._reply_later(query, self.cache.open_link(command))
            case messages.Sync(query):
                self._send(QueryReply(query))
            case _:
                self.cache.handle(command)

    async def _load_shard(self, query: int) -> QueryReply:
        load = partial(self._load, reading=Reading(self._ranks.rank, self._gathering.gather))
        model, pool_tokens = await self._loop.run_in_executor(self._compute, load)
        self.versions[model.fingerprint.weights] = model
        self._device = model.kernels.device
        self.transport = transport = self._new_transport(model)
        peer = await transport.start(self._worker, self._host, self._ucx)
        assert transport.relay_peer
        identity, device = transport.agent.identity, self._device.type
        shard = ShardInfo(peer, transport.relay_peer, os.getpid(), identity, device, pool_tokens, model.replayable)
        return QueryReply(query, loaded=shard)

    async def _load_version(self, command: messages.LoadVersion, loading: Coroutine[Any, Any, None]) -> QueryReply:
        await loading
        assert self.transport
        if not is_adapter(command.version):
            self.transport.agent.identity = self.transport.agent.identity.without_weights()
        return QueryReply(command.query)

    def _init_rank(self, command: messages.InitRank) -> None:
        [model] = self.versions.values()
        pools = model.new_pools(command.blocks)
        for pool in pools.values():
            pool.compile_copies()
        self._pages = model.pool_layout.pages(pools)
        assert self.transport
        self.cache = FollowerCache(pools, self.transport, self._shares_pool, self._send)
        self._submit(partial(init_process_group, self._ranks, self._rendezvous, self._device, self._host))

    def _submit(self, work: Callable[[], object]) -> Future[None]:
        """Queue work on the compute thread. A failure leaves the ranks out of step, so it closes this follower."""

        def run() -> None:
            try:
                work()
            except Exception:
                if not self.ended.done():
                    log.exception("A step failed")
                    self._loop.call_soon_threadsafe(self.close)

        return self._compute.submit(run)

    def _submit_write(self, write: Callable[[], object]) -> None:
        """Queue a write to the pools that no collective follows. The leader takes it as done, and does not wait."""

        def run() -> None:
            write()
            if self._device.type == "cuda":
                self._write_event = torch.cuda.current_stream().record_event()

        self._unawaited_write = self._submit(run)

    async def _finish_writes(self, last_write: Future[None]) -> None:
        await asyncio.wrap_future(last_write)
        if self._write_event:
            await asyncio.to_thread(self._write_event.synchronize)
        self._unawaited_write = None

    def _forward(self, command: Forward, spans: list[Span], offers: list[tuple[RankOffer, int]]) -> None:
        model = self.versions[command.version]

        def on_layer_written(layer: int) -> None:
            for offer, end in offers:
                self._loop.call_soon_threadsafe(offer.note_written, *model.pool_layout.places[layer], end)

        progress = LayerProgress(self._device, on_layer_written)
        watcher = (lambda layer, _: progress.queued(layer) if offers else None) if command.watched else None
        tokens = torch.empty(sum(span.end - span.start for span in spans), dtype=torch.int32, device=self._device)
        scored = ScoredRows(command.scored, lambda *_: None) if command.scored else None
        model.forward(tokens, spans, self._pages, command.predict, watcher, scored)
        progress.catch_up()

    def _project(self, command: Project) -> None:
        model = self.versions[command.version]
        shape = (len(command.tokens), model.spec.hidden_size)
        inputs = (torch.empty(shape, dtype=model.kernels.dtype, device=self._device) for _ in model.hidden_states)
        model.project(command.tokens, command.spans, self._pages, inputs)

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

    def _send_threadsafe(self, message: messages.FromFollower) -> None:
        self._loop.call_soon_threadsafe(self._send, message)

    def _send(self, message: messages.FromFollower) -> None:
        assert self._leader
        self._leader.send(message)
