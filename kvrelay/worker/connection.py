"""A worker's side of its connection to one gateway."""

import asyncio
import time
from collections.abc import Coroutine
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from msgspec.structs import replace

from kvrelay.cache.keys import BLOCK_TOKENS
from kvrelay.decode_worker.stream import DecodeJob
from kvrelay.distributed.followers import Followers
from kvrelay.distributed.links import Links
from kvrelay.engine.engine import Engine
from kvrelay.engine.load import measure_load
from kvrelay.errors import LinkError
from kvrelay.kv_transfer.loading import TierLoader
from kvrelay.prefill_worker.offer import Offer
from kvrelay.protocol import messages
from kvrelay.protocol.job import JobEvent, Token
from kvrelay.protocol.messages import QueryResult, Reply, StatusReply, ToWorker, WorkerState, WorkerUpdate
from kvrelay.results import LinkStatus, TierStatus
from kvrelay.routing.costs import StateSizes
from kvrelay.routing.prefixes import Level
from kvrelay.routing.views import WorkerLoad
from kvrelay.transport.channel import Channel
from kvrelay.transport.outbound import RateLimiter
from kvrelay.transport.speedtest import SpeedTest
from kvrelay.transport.ucx import Ucx
from kvrelay.transport.wire import Peer
from kvrelay.worker.diagnostics import run_checks
from kvrelay.worker.weights.loader import WeightLoader

NEWS_EVERY_S = 0.1
SILENT_GATEWAY_S = 20.0
KEYS_A_MESSAGE = 16_384
COMMAND_SHARE = 0.25
"""Commands hold the GIL, so a burst of them gets only this share of the time while a step runs."""
COMMAND_BURST_S = 0.04


@dataclass
class WorkerContext:
    """The parts of a worker that its gateways share."""

    peer: Peer
    engine: Engine
    sizes: StateSizes
    loader: TierLoader
    links: Links
    followers: Followers
    pacer: RateLimiter
    ucx: Ucx | None
    secret: bytes
    offers: dict[str, Offer]
    weight_loader: WeightLoader
    state: WorkerState
    connections: set["GatewayConnection"] = field(default_factory=set)

    def change_state(self, **changes: object) -> None:
        if (state := replace(self.state, **changes)) != self.state:
            self.state = state
            for connection in self.connections:
                connection.send_news()


class GatewayConnection:
    """Whatever the gateway started here ends when the connection does."""

    def __init__(self, shop: WorkerContext, channel: Channel[ToWorker]) -> None:
        self.cache_changes: dict[Level, dict[bytes, bool]] = {
            "pool": dict.fromkeys(shop.engine.pool.findable_keys(), True),
            "snapshot": dict.fromkeys(shop.engine.snapshots.pool.findable_keys(), True),
            **{tier.name: dict.fromkeys(tier.tree.entries, True) for tier in shop.engine.offloader.tiers},
        }
        self._shop = shop
        self._channel = channel
        self._streams: dict[str, DecodeJob] = {}
        self._offers: dict[str, Offer] = {}
        self._tests: dict[str, SpeedTest] = {}
        self._openings: dict[str, asyncio.Task[None]] = {}
        self._uploads: set[str] = set()
        self._tasks: set[asyncio.Task[None]] = set()
        self._outbox: list[JobEvent | Reply | WorkerUpdate] = []
        self._news_due_at = 0.0
        self._load = WorkerLoad()
        self._load_due_at = 0.0
        self._commands_paid_at = 0.0

    async def run(self) -> None:
        self._shop.connections.add(self)
        self.send_news()
        try:
            while True:
                async with asyncio.timeout(SILENT_GATEWAY_S):
                    command = await self._channel.receive()
                began_s = time.thread_time()
                self._obey(command)
                await self._leave_time_for_steps(time.thread_time() - began_s)
        finally:
            self._shop.connections.remove(self)
            for task in self._tasks:
                task.cancel()
            for name in [*self._streams, *self._offers, *self._tests, *self._uploads]:
                self._forget(name)
            self._shop.weight_loader.expire_later(self)

    def send_news(self) -> None:
        self._news_due_at = 0.0
        self._flush()

    async def _leave_time_for_steps(self, command_s: float) -> None:
        """Pace commands with a leaky bucket, so that hundreds of new or cancelled jobs do not pause the streams."""
        now = time.monotonic()
        self._commands_paid_at = max(self._commands_paid_at, now) + command_s / COMMAND_SHARE
        if (owed_s := self._commands_paid_at - now) > COMMAND_BURST_S:
            self.send_news()  # the gateway's pings may be queued behind the burst
            await asyncio.sleep(owed_s if self._shop.engine.running_step else 0)
            self._commands_paid_at = 0.0

    def _obey(self, command: ToWorker) -> None:
        shop = self._shop
        match command:
            case messages.Ping():
                self.send_news()
            case messages.Generate(job) | messages.Reserve(job) | messages.Prefill(job) | messages.Lend(job) if (
                job.version and job.version not in shop.engine.runner.versions
            ):
                raise LinkError("the gateway has not heard that those weights are gone")  # it attaches anew
            case messages.Generate(job):
                self._streams[job.id] = DecodeJob(shop.engine, job, self._emit)
                self._streams[job.id].generate()
            case messages.Reserve(job):
                self._streams[job.id] = DecodeJob(shop.engine, job, self._emit)
                self._streams[job.id].reserve()
            case messages.Restore(source, offer):
                self._streams[offer.job].restore(shop.links, source, offer, shop.sizes)
            case messages.Resume(name, first_token):
                self._streams[name].resume(first_token)
            case messages.Settle(name):
                self._streams[name].settle()
            case messages.Prefill(job) | messages.Lend(job):
                computes = isinstance(command, messages.Prefill)
                self._offers[job.id] = Offer(shop.engine, shop.followers, job, computes, self._emit)
                shop.offers[job.id] = self._offers[job.id]
                self._offers[job.id].start()
            case messages.Free(name):
                self._forget(name)
            case messages.GetStatus(query):
                self._emit(self._inspection(query))
            case messages.SetState(query, role, draining):
                now = shop.state
                shop.change_state(role=role or now.role, draining=now.draining if draining is None else draining)
                self._emit(QueryResult(query))
            case messages.RunChecks(query):
                self._emit(QueryResult(query, checks=tuple(run_checks(shop.peer.worker, shop.engine, shop.ucx))))
            case messages.Purge(query, keys):
                self._in_background(query, self._purge(query, keys))
            case messages.Reset(query, link_bytes_per_s, evict):
                shop.pacer.bytes_per_s = link_bytes_per_s
                if evict:
                    shop.engine.pool.evict_idle()
                    shop.engine.hidden.pool.evict_idle()
                self._emit(QueryResult(query))
            case messages.MeasureLink(source):
                self._in_background("", self._refresh(source))
            case messages.OpenLink(query, source):
                self._in_background(query, self._link_to(query, source))
            case messages.OpenSpeedTest(query, test):
                self._openings[test] = self._in_background(query, self._open_test(command))
            case messages.RunSpeedTest(query, test, size):
                self._in_background(query, self._run_test(query, self._tests[test], size))
            case messages.KeepVersions(release, versions):
                shop.weight_loader.retain(self, versions, release)
            case messages.PutWeights(query, upload) | messages.LoadUpload(query, upload):
                self._uploads.add(upload)
                self._openings[upload] = self._in_background(query, shop.weight_loader.handle(command))
            case messages.LendWeights() | messages.FetchWeights() | messages.LoadWeights() | messages.EraseWeights():
                self._in_background(command.query, shop.weight_loader.handle(command))

    def _forget(self, name: str) -> None:
        if name in self._offers:
            del self._shop.offers[name]
        for things in (self._streams, self._offers, self._openings, self._tests):
            if name in things:
                things.pop(name).cancel()
        if name in self._uploads:
            self._uploads.remove(name)
            self._shop.weight_loader.forget_upload(name)

    def _inspection(self, query: str) -> StatusReply:
        shop = self._shop
        links = [
            LinkStatus(
                source=peer.worker,
                target=shop.peer.worker,
                transport=link.transport,
                wire_bytes=link.wire_bytes,
                bytes_per_s=1 / link.meter.costs.byte_s,
                latency_s=link.meter.costs.message_s,
                fallback=link.fallback,
                receiving_byte_s=link.meter.costs.receiving_byte_s,
            )
            for peer, link in shop.links.by_source.items()
            if link.alive
        ]
        tiers = [
            TierStatus(
                name=tier.name,
                tokens=len(tier.tree.entries) * BLOCK_TOKENS,
                bytes=tier.tree.size,
                capacity_bytes=tier.tree.capacity,
                bytes_per_s=1 / shop.loader.costs()[tier.name].byte_s,
                problem=tier.problem,
            )
            for tier in shop.engine.offloader.tiers
        ]
        batcher, pool = shop.engine.batcher, shop.engine.pool
        sequences = batcher.waiting + batcher.admitted
        return StatusReply(
            query=query,
            requests=len(sequences),
            prompts=sum(sequence.has_prompt_left for sequence in sequences),
            streams=len(batcher.streams),
            costs=shop.engine.usual_costs,
            blocks_held=pool.held,
            blocks_cached=pool.idle,
            links=links,
            tiers=tiers,
        )

    async def _purge(self, query: str, keys: list[bytes]) -> QueryResult:
        await self._shop.engine.purge(keys)
        return QueryResult(query)

    async def _refresh(self, source: Peer) -> QueryResult:
        await (await self._shop.links.link_to(source)).refresh()
        return QueryResult("")

    async def _link_to(self, query: str, source: Peer) -> QueryResult:
        await self._shop.links.link_to(source)
        return QueryResult(query)

    async def _open_test(self, command: messages.OpenSpeedTest) -> QueryResult:
        shop = self._shop
        me, ucx = shop.peer, shop.ucx if command.use_ucx else None
        store = shop.engine.store if shop.engine.store.bytes_per_token else shop.engine.snapshots.store
        test = await asyncio.to_thread(SpeedTest, store.states, command.largest, shop.pacer, shop.secret)
        self._tests[command.test] = test
        if command.source is None:
            return QueryResult(command.query, peer=await test.offer(me.worker, me.host, ucx))
        await test.connect(me.worker, me.host, ucx, command.source)
        return QueryResult(command.query)

    async def _run_test(self, query: str, test: SpeedTest, size: int) -> QueryResult:
        return QueryResult(query, results=tuple(await test.measure(size)))

    def _in_background(self, query: str, work: Coroutine[Any, Any, QueryResult]) -> asyncio.Task[None]:
        async def reply() -> None:
            try:
                self._emit(await work)
            except LinkError as error:
                self._emit(QueryResult(query, problem=str(error)))

        task = asyncio.create_task(reply())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def _emit(self, event: JobEvent | Reply) -> None:
        """Events of one turn of the loop, such as a whole step's tokens, go in one message."""
        if not self._outbox:
            asyncio.get_running_loop().call_soon(self._flush)
        self._outbox.append(event)
        if not isinstance(event, Token) or event.stats:
            self._news_due_at = 0.0

    def _flush(self) -> None:
        events, self._outbox = self._outbox, []
        if any(self.cache_changes.values()) or time.monotonic() >= self._news_due_at:
            events.insert(0, self._news())
        if events:
            self._channel.send(events)

    def _news(self) -> WorkerUpdate:
        changes = {
            level: list(islice(keys.items(), KEYS_A_MESSAGE)) for level, keys in self.cache_changes.items() if keys
        }
        for level, told in changes.items():
            for key, _ in told:
                del self.cache_changes[level][key]
        if any(self.cache_changes.values()):
            asyncio.get_running_loop().call_later(NEWS_EVERY_S, self._flush)
        self._news_due_at = time.monotonic() + NEWS_EVERY_S
        if time.monotonic() >= self._load_due_at:  # it costs as much as the queue is long, and news may be frequent
            self._load = measure_load(self._shop.engine, lambda job: job in self._streams or job in self._offers)
            self._load_due_at = time.monotonic() + NEWS_EVERY_S
        return WorkerUpdate(
            self._shop.state,
            self._load,
            self._shop.engine.costs,
            {peer.worker: link.costs for peer, link in self._shop.links.by_source.items() if link.alive},
            self._shop.loader.costs(),
            cached={level: [key for key, findable in told if findable] for level, told in changes.items()},
            evicted={level: [key for key, findable in told if not findable] for level, told in changes.items()},
        )
