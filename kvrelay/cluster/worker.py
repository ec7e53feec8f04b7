"""A worker: one engine, serving gateways and peers. It can play either role, and needs no Ray."""

import asyncio
import os
import secrets
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from importlib.metadata import version

import torch

from kvrelay.cluster import messages
from kvrelay.cluster.connection import GatewayConnection, Workshop
from kvrelay.cluster.messages import ToWorker, WorkerInfo
from kvrelay.engine.engine import Engine
from kvrelay.prefill_worker.offer import Offer
from kvrelay.results import Role
from kvrelay.scheduler.costs import StateSizes
from kvrelay.transport.channel import Channel, Listener
from kvrelay.transport.codecs import measure_compression
from kvrelay.transport.outbound import Pacer
from kvrelay.transport.port import HANDSHAKE_S, Port
from kvrelay.transport.ucx import Ucx
from kvrelay.transport.wire import Identity


def use_threads(count: int) -> None:
    """For torch's operations on the calling thread."""
    torch.get_num_threads()  # makes torch set this thread up now; later, that would undo the next line
    torch.set_num_threads(count)


def _become_compute_thread(threads: int) -> None:
    use_threads(threads)
    if sys.platform == "linux":
        # There, this is for one thread. Messages and copies are brief, and should not wait their turn behind a step.
        os.nice(4)


class Worker:
    def __init__(
        self, name: str, role: Role, engine: Engine, cores: tuple[int, ...] = (), link_bytes_per_s: float | None = None
    ) -> None:
        self.name = name
        self.engine = engine
        self.pacer = Pacer(link_bytes_per_s)
        self._connections: set[GatewayConnection] = set()
        self._offers: dict[str, Offer] = {}
        self._role: Role = role
        self._cores = cores
        self._identity = Identity(version=version("kvrelay"), **asdict(engine.model.fingerprint))
        self.port = Port(self._identity, self._offers.get, self.pacer)
        self._listener = Listener(self._serve_gateway, ToWorker)
        self._compute = ThreadPoolExecutor(1, "compute", _become_compute_thread, (max(1, len(cores)),))

    async def start(self, host: str, ucx: Ucx | None) -> WorkerInfo:
        engine = self.engine
        await asyncio.get_running_loop().run_in_executor(self._compute, engine.calibrate)
        hidden_bytes, value_bytes = engine.hidden.store.bytes_per_token, engine.model.kernels.dtype.itemsize
        sizes = StateSizes(engine.store.bytes_per_token, hidden_bytes, value_bytes, measure_compression(engine.store))
        peer = await self.port.start(self.name, host, ucx)
        self._workshop = Workshop(peer, engine, sizes, self.port, self.pacer, ucx, self._offers)
        engine.pool.on_change = self._on_cache_change
        self.stepping = asyncio.create_task(self.engine.run(self._compute))
        kernels = self.engine.model.kernels
        return WorkerInfo(
            role=self._role,
            peer=peer,
            control_port=await self._listener.start(host),
            identity=self._identity,
            pid=os.getpid(),
            device=kernels.device.type,
            kernels=kernels.name,
            cores=self._cores,
            has_ucx=ucx is not None,
            blocks=engine.pool.size,
            cache_name=engine.cache_name,
            costs=engine.costs,
            sizes=sizes,
        )

    def close(self) -> None:
        self._listener.close()
        self.port.close()
        self.stepping.cancel()
        self._compute.shutdown()

    async def _serve_gateway(self, channel: Channel[ToWorker]) -> None:
        async with asyncio.timeout(HANDSHAKE_S):
            first = await channel.receive()
        if isinstance(first, messages.Attach) and secrets.compare_digest(
            first.boot_id.encode(), self._workshop.peer.boot_id.encode()
        ):
            connection = GatewayConnection(self._workshop, channel)
            self._connections.add(connection)
            try:
                await connection.run()
            finally:
                self._connections.remove(connection)

    def _on_cache_change(self, key: bytes, findable: bool) -> None:
        for connection in self._connections:
            connection.cache_changes[key] = findable
