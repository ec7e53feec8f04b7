"""A worker: one engine, serving gateways and peers. It can play either role, and needs no Ray."""

import asyncio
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
from kvrelay.distributed.links import Links
from kvrelay.engine.engine import Engine
from kvrelay.engine.watchdog import TICK_S, Watchdog
from kvrelay.errors import RanksError
from kvrelay.kv_transfer.loading import TierLoader
from kvrelay.prefill_worker.offer import Offer
from kvrelay.protocol import messages
from kvrelay.protocol.messages import ToWorker, WorkerInfo, WorkerState
from kvrelay.results import Rank, Requirement, Role
from kvrelay.routing.costs import StateSizes
from kvrelay.routing.prefixes import Level
from kvrelay.transport.agent import agent_for
from kvrelay.transport.channel import Channel, Listener
from kvrelay.transport.checkpoint_transfer import CheckpointTransfer
from kvrelay.transport.codecs import measure_compression
from kvrelay.transport.handshake import HANDSHAKE_S
from kvrelay.transport.outbound import RateLimiter
from kvrelay.transport.ucx import Ucx
from kvrelay.worker.connection import GatewayConnection, WorkerContext
from kvrelay.worker.weights.loader import WeightLoader
from kvrelay.worker.weights.store import CheckpointStore

DRAIN_POLL_S = 0.25
HOPELESS_S = 60.0


def use_threads(count: int) -> None:
    """For torch's operations on the calling thread."""
    torch.get_num_threads()  # makes torch set this thread up now; later, that would undo the next line
    torch.set_num_threads(count)


def compute_thread(threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, "compute", _become_compute_thread, (threads,))


def _become_compute_thread(threads: int) -> None:
    use_threads(threads)
    if sys.platform == "linux":
        # There, this is for one thread. Messages and copies are brief, and should not wait their turn behind a step.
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
        """`state_folder` is the folder for its files, and `spare_bytes` tells how much memory new weights may take.

        Steps run on `threads` threads, or by default on one for each of `cores`.
        """
        threads = threads or max(1, len(cores))
        self.name = name
        self.engine = engine
        self.pacer = RateLimiter(link_bytes_per_s)
        self._offers: dict[str, Offer] = {}
        self._first_role: Role = role
        self._secret = secret
        self._cores = cores
        self._followers = followers or Followers()
        self.port = agent_for(engine.model, secret, self._offers.get, self.pacer, required)
        self._listener = Listener(self._serve_gateway, ToWorker, secret)
        self._compute = compute_thread(threads)
        self._identity = self.port.identity
        self._checkpoint_transfer = CheckpointTransfer(secret, self.pacer, required)
        shelf = CheckpointStore(state_folder, secret, name, engine.model.fingerprint.weights, engine.model.folder)
        self.weight_loader = WeightLoader(
            engine,
            shelf,
            self._checkpoint_transfer,
            self._followers,
            self._compute,
            compute_thread(threads),
            spare_bytes,
        )

    async def start(self, host: str, ucx: Ucx | None) -> None:
        engine, loop = self.engine, asyncio.get_running_loop()
        await loop.run_in_executor(self._compute, engine.calibrate)
        watchdog = Watchdog(engine, await loop.run_in_executor(self._compute, threading.current_thread))
        hidden_bytes, value_bytes = engine.hidden.store.bytes_per_token, engine.store.states[0].dtype.itemsize
        compression, snapshot_bytes = measure_compression(engine.store), engine.snapshots.size_bytes
        sizes = StateSizes(engine.store.whole_bytes_per_token, hidden_bytes, value_bytes, compression, snapshot_bytes)
        followers, state = self._followers, WorkerState(self._first_role, self.weight_loader.weight_versions)
        await self._checkpoint_transfer.start(self.name, host, ucx)
        peer = replace(await self.port.start(self.name, host, ucx), followers=tuple(f.peer for f in followers.loaded))
        links = Links(self.port, engine.store, followers, degree=1 + len(followers))
        engine.batcher.loader = loader = TierLoader(engine, sizes)
        shared = (links, followers, self.pacer, ucx, self._secret, self._offers, self.weight_loader)
        self._shop = WorkerContext(peer, engine, sizes, loader, *shared, state)
        self.weight_loader.on_change = self._on_stock_change
        self._on_stock_change()
        engine.pool.on_change = partial(self._on_cache_change, "pool")
        engine.snapshots.pool.on_change = partial(self._on_cache_change, "snapshot")
        for tier in engine.offloader.tiers:
            tier.on_change = partial(self._on_cache_change, tier.name)
        self.stepping = asyncio.create_task(engine.run(self._compute))
        self.watching = asyncio.create_task(self._watch(watchdog))
        for task in (self.stepping, self.watching):
            task.add_done_callback(lambda _: self._hang_up())
        self._control_port = await self._listener.start(host)

    @property
    def info(self) -> WorkerInfo:
        engine, shop = self.engine, self._shop
        return WorkerInfo(
            role=shop.state.role,
            peer=shop.peer,
            control_port=self._control_port,
            identity=self._identity,
            pid=os.getpid(),
            device=engine.model.kernels.device.type,
            kernels=engine.model.kernels.name,
            cores=self._cores,
            has_ucx=shop.ucx is not None,
            blocks=engine.pool.size,
            release=shop.state.weight_versions.release,
            costs=engine.costs,
            sizes=shop.sizes,
            backend=engine.model.backend,
            immovable=engine.model.immovable,
            followers=tuple(Rank(node=other.peer.host, pid=other.pid) for other in self._followers.loaded),
            saved_update=self.weight_loader.saved_update,
        )

    async def drain(self) -> None:
        """Have the gateways take their requests elsewhere, and wait until they no longer need this worker's state."""
        self._shop.change_state(draining=True)
        await asyncio.sleep(DRAIN_POLL_S)
        while self.engine.batcher.admitted or self.engine.batcher.waiting:
            await asyncio.sleep(DRAIN_POLL_S)
        await self.engine.offloader.settled()

    def close(self) -> None:
        self._hang_up()
        self.stepping.cancel()
        self.watching.cancel()
        self._compute.shutdown(wait=False)
        self.engine.offloader.close()

    def _hang_up(self) -> None:
        self._listener.close()
        self.port.close()
        self.weight_loader.close()
        self._followers.close()

    async def _watch(self, watchdog: Watchdog) -> None:
        """Ends once a rank is lost, or the engine has been stuck for so long that only a restart will help."""
        stuck_s = 0.0
        while stuck_s < HOPELESS_S:
            if self._followers.lost:
                raise RanksError(self._followers.lost)
            await asyncio.sleep(TICK_S)
            stuck_s = stuck_s + TICK_S if watchdog.tick() else 0.0
            self._shop.change_state(stuck=stuck_s > 0)

    async def _serve_gateway(self, channel: Channel[ToWorker]) -> None:
        async with asyncio.timeout(HANDSHAKE_S):
            first = await channel.receive()
        if first == messages.Attach(self._shop.peer.boot_id):
            await GatewayConnection(self._shop, channel).run()

    def _on_stock_change(self) -> None:
        if (weight_versions := self.weight_loader.weight_versions).release.number or weight_versions.loaded != (
            self._identity.weights,
        ):
            self.port.identity = self._identity.without_weights()
        self._shop.change_state(weight_versions=weight_versions)

    def _on_cache_change(self, level: Level, key: bytes, findable: bool) -> None:
        for connection in self._shop.connections:
            connection.cache_changes[level][key] = findable
