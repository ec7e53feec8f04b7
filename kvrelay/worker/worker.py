"""A worker: one engine that serves gateways and peers. It can take either role, and needs no Ray."""

import asyncio
import dataclasses
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch
from msgspec.structs import replace

from kvrelay.distributed.followers import Followers
from kvrelay.distributed.transport import RankTransport
from kvrelay.engine.engine import Engine
from kvrelay.engine.watchdog import TICK_S, Watchdog
from kvrelay.errors import RanksError
from kvrelay.kernels.threads import use_threads
from kvrelay.kv_transfer.connector import KVConnector
from kvrelay.kv_transfer.disk_upgrade import DiskUpgrade
from kvrelay.protocol import messages
from kvrelay.protocol.messages import ToWorker, WorkerInfo, WorkerState
from kvrelay.results import Rank, Requirement, Role
from kvrelay.transport.channel import Channel, Listener
from kvrelay.transport.checkpoint_transfer import CheckpointTransfer
from kvrelay.transport.codecs import measure_compression
from kvrelay.transport.handshake import HANDSHAKE_S
from kvrelay.transport.outbound import RateLimiter
from kvrelay.transport.ucx import Ucx
from kvrelay.worker.connection import GatewayConnection
from kvrelay.worker.context import WorkerContext
from kvrelay.worker.weights.loader import WeightLoader
from kvrelay.worker.weights.store import CheckpointStore

DRAIN_POLL_S = 0.25
RESTART_AFTER_STUCK_S = 60.0


def compute_thread(threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, "compute", _become_compute_thread, (threads,))


def _become_compute_thread(threads: int) -> None:
    use_threads(threads)
    if sys.platform == "linux":
        # On Linux this lowers one thread's priority, so that brief messages and copies do not wait behind a step.
        os.nice(4)


class Worker:
    def __init__(
        self,
        name: str,
        role: Role,
        engine: Engine,
        secret: bytes,
        state_folder: Path,
        cores: tuple[int, ...] = (),
        link_bytes_per_s: float | None = None,
        required: Requirement | None = None,
        followers: Followers | None = None,
        spare_bytes: Callable[[], int] | None = None,
        threads: int | None = None,
    ) -> None:
        """`spare_bytes` tells how much memory new weights may take.

        Steps run on `threads` threads, or by default on one for each of `cores`.
        """
        threads = threads or max(1, len(cores))
        self.name = name
        self.engine = engine
        self.compute = compute_thread(threads)
        self.rate_limiter = RateLimiter(link_bytes_per_s)
        self._first_role: Role = role
        self._secret = secret
        self._cores = cores
        self.followers = followers or Followers()
        self.connector = KVConnector(engine, self.followers)
        self.disk_upgrade = DiskUpgrade(engine)
        self._transport = RankTransport(
            engine.model, secret, self.connector.senders.get, self.rate_limiter, required, 1 + len(self.followers)
        )
        self.agent = self._transport.agent
        self._listener = Listener(self._serve_gateway, ToWorker, secret)
        self._identity = self.agent.identity
        self._checkpoint_transfer = CheckpointTransfer(secret, self.rate_limiter, required)
        self.weight_loader = WeightLoader(
            engine,
            CheckpointStore(state_folder, secret, name, engine.model.fingerprint.weights, engine.model.folder),
            self._checkpoint_transfer,
            self.followers,
            self.compute,
            compute_thread(threads),
            spare_bytes,
        )

    async def start(self, host: str, ucx: Ucx | None, shares_pool: bool = False) -> None:
        """With `shares_pool`, KV cache goes straight from pool to pool between this worker and others on its host."""
        engine, followers, loop = self.engine, self.followers, asyncio.get_running_loop()
        await self.disk_upgrade.find_former_names()
        await loop.run_in_executor(self.compute, engine.calibrate)
        # Calibrating has left real KV cache in the first blocks.
        compression = measure_compression(engine.storage.largest_pool, "lossless")
        coarse = measure_compression(engine.storage.largest_pool, "coarse")
        engine.scheduler.sizes = dataclasses.replace(engine.scheduler.sizes, compression=compression, coarse=coarse)
        watchdog = Watchdog(engine.scheduler, await loop.run_in_executor(self.compute, threading.current_thread))
        await self._checkpoint_transfer.start(self.name, host, ucx)
        peer = await self._transport.start(self.name, host, ucx)
        self.context = context = WorkerContext(
            peer=replace(peer, followers=tuple(follower.peer for follower in followers.loaded)),
            engine=engine,
            connector=self.connector,
            disk_upgrade=self.disk_upgrade,
            links=self._transport.open_links(engine.storage.stores, shares_pool, followers),
            rate_limiter=self.rate_limiter,
            ucx=ucx,
            shares_pool=shares_pool,
            secret=self._secret,
            weight_loader=self.weight_loader,
            state=WorkerState(self._first_role, self.weight_loader.weight_versions),
        )
        self.weight_loader.on_change = self._on_weights_change
        self._on_weights_change()
        engine.cache.watch(partial(context.on_cache_change, "pool"))
        for tier in engine.tiers:
            tier.on_change = partial(context.on_cache_change, tier.name)
        self.stepping = asyncio.create_task(self._run_engine())
        self.watching = asyncio.create_task(self._watch(watchdog))
        for task in (self.stepping, self.watching):
            task.add_done_callback(lambda _: self._close_connections())
        on_gpu = engine.storage.kv.device.type == "cuda"
        self._processor = str(torch.cuda.get_device_properties().uuid) if on_gpu else host
        self._control_port = await self._listener.start(host)

    @property
    def info(self) -> WorkerInfo:
        engine, context = self.engine, self.context
        return WorkerInfo(
            role=context.state.role,
            peer=context.peer,
            control_port=self._control_port,
            identity=self._identity,
            pid=os.getpid(),
            device=engine.model.kernels.device.type,
            kernels=engine.model.kernels.name,
            cores=self._cores,
            has_ucx=context.ucx is not None,
            blocks=engine.cache.pool.size,
            release=context.state.weight_versions.release,
            costs=engine.scheduler.costs,
            sizes=engine.scheduler.sizes,
            backend=engine.model.backend,
            immovable=engine.model.immovable,
            followers=tuple(Rank(node=other.peer.host, pid=other.pid) for other in self.followers.loaded),
            processor=self._processor,
            saved_update=self.weight_loader.saved_update,
            saved_adapters=self.weight_loader.saved_adapters,
            adapters=context.state.weight_versions.adapters,
            drafters=tuple(drafter.name for drafter in engine.scheduler.speculator.drafters),
            cannot_compact=engine.model.cannot_compact,
            former_cache_names=tuple(self.disk_upgrade.former_names),
        )

    async def drain(self) -> None:
        """Have the gateways move their requests, and wait until none of them needs this worker's KV cache."""
        self.context.change_state(draining=True)
        await asyncio.sleep(DRAIN_POLL_S)
        while self.engine.scheduler.admitted or self.engine.scheduler.waiting:
            await asyncio.sleep(DRAIN_POLL_S)
        await self.connector.offloader.flush()

    def close(self) -> None:
        self._close_connections()
        self.stepping.cancel()
        self.watching.cancel()
        self.compute.shutdown(wait=False)
        self.disk_upgrade.close()
        self.connector.offloader.close()

    def _close_connections(self) -> None:
        self._listener.close()
        self._transport.close()
        self.weight_loader.close()
        self.followers.close()

    async def _run_engine(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.connector.offloader.run())
            await self.engine.run(self.compute)

    async def _watch(self, watchdog: Watchdog) -> None:
        """Return or raise when only a restart will help: a rank is lost, or a step has been stuck for long."""
        stuck_s = 0.0
        while stuck_s < RESTART_AFTER_STUCK_S:
            if self.followers.lost:
                raise RanksError(self.followers.lost)
            await asyncio.sleep(TICK_S)
            stuck_s = stuck_s + TICK_S if watchdog.tick() else 0.0
            self.context.change_state(stuck=stuck_s > 0)

    async def _serve_gateway(self, channel: Channel[ToWorker]) -> None:
        async with asyncio.timeout(HANDSHAKE_S):
            first = await channel.receive()
        if first == messages.Attach(self.context.peer.boot_id):
            await GatewayConnection(self.context, channel).run()

    def _on_weights_change(self) -> None:
        versions = self.weight_loader.weight_versions
        # After an update, every job names its own weights, so links no longer compare them.
        if versions.release.number or tuple(self.engine.executor.versions) != (self._identity.weights,):
            self.agent.identity = self._identity.without_weights()
        self.context.change_state(weight_versions=versions)
