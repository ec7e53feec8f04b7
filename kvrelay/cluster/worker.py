"""A worker: one engine, serving gateways and peers. It can play either role, and needs no Ray."""

import asyncio
import os
import secrets
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from importlib.metadata import version

import torch

from kvrelay.cluster import messages
from kvrelay.cluster.messages import Inspection, ToWorker, WorkerInfo
from kvrelay.decode_worker.stream import Stream
from kvrelay.engine.engine import Engine
from kvrelay.engine.job import JobEvent
from kvrelay.prefill_worker.offer import Offer
from kvrelay.results import LinkStatus, Role
from kvrelay.transport.channel import Channel, LinkError, Listener
from kvrelay.transport.port import HANDSHAKE_S, Port
from kvrelay.transport.ucx import Ucx
from kvrelay.transport.wire import Identity, Peer


class Worker:
    def __init__(self, name: str, role: Role, engine: Engine, cores: tuple[int, ...] = ()) -> None:
        self.name = name
        self.engine = engine
        self.offers: dict[str, Offer] = {}
        self._role: Role = role
        self._cores = cores
        self._identity = Identity(version=version("kvrelay"), **asdict(engine.model.fingerprint))
        self.port = Port(self._identity, engine.store, self.offers.get)
        self._listener = Listener(self._serve_gateway, ToWorker)
        self._compute = ThreadPoolExecutor(1, "compute", torch.set_num_threads, (max(1, len(cores)),))

    async def start(self, host: str, ucx: Ucx | None) -> WorkerInfo:
        self._peer = await self.port.start(self.name, host, ucx)
        self.stepping = asyncio.create_task(self.engine.run(self._compute))
        kernels = self.engine.model.kernels
        return WorkerInfo(
            role=self._role,
            peer=self._peer,
            control_port=await self._listener.start(host),
            identity=self._identity,
            pid=os.getpid(),
            device=kernels.device.type,
            kernels=kernels.name,
            cores=self._cores,
            blocks=self.engine.pool.size,
        )

    def close(self) -> None:
        self._listener.close()
        self.port.close()
        self.stepping.cancel()
        self._compute.shutdown()

    async def inspect(self, query: str, link_to: list[Peer]) -> Inspection:
        problems = []
        for peer in link_to:
            try:
                await self.port.link_to(peer)
            except LinkError as error:
                problems.append(f"{self.name} cannot link to {peer.worker}: {error}")
        links = [
            LinkStatus(source=peer.worker, target=self.name, transport=link.transport, wire_bytes=link.wire_bytes)
            for peer, link in self.port.links.items()
            if link.alive
        ]
        batcher, pool = self.engine.batcher, self.engine.pool
        requests = len(batcher.waiting) + len(batcher.admitted)
        return Inspection(query, requests, pool.held, pool.idle, links, problems)

    async def _serve_gateway(self, channel: Channel[ToWorker]) -> None:
        async with asyncio.timeout(HANDSHAKE_S):
            first = await channel.receive()
        if isinstance(first, messages.Attach) and secrets.compare_digest(
            first.boot_id.encode(), self._peer.boot_id.encode()
        ):
            await _GatewayConnection(self, channel).run()


class _GatewayConnection:
    """One gateway's jobs on this worker. They end when the connection does."""

    def __init__(self, worker: Worker, channel: Channel[ToWorker]) -> None:
        self._worker = worker
        self._channel = channel
        self._streams: dict[str, Stream] = {}
        self._offered: set[str] = set()
        self._outbox: list[JobEvent | Inspection] = []
        self._inspections: set[asyncio.Task[None]] = set()

    async def run(self) -> None:
        try:
            while True:
                self._obey(await self._channel.receive())
        finally:
            for job in [*self._streams, *self._offered]:
                self._forget(job)

    def _obey(self, command: ToWorker) -> None:
        engine, port = self._worker.engine, self._worker.port
        match command:
            case messages.Generate(job):
                self._streams[job.id] = Stream(engine, port, job, self._emit)
                self._streams[job.id].generate()
            case messages.Reserve(job):
                self._streams[job.id] = Stream(engine, port, job, self._emit)
                self._streams[job.id].reserve()
            case messages.Restore(name, source):
                self._streams[name].restore(source)
            case messages.Resume(name, sampled):
                self._streams[name].resume(sampled)
            case messages.Prefill(job):
                self._offered.add(job.id)
                self._worker.offers[job.id] = Offer(engine, job, self._emit)
                self._worker.offers[job.id].start()
            case messages.Forget(name):
                self._forget(name)
            case messages.Inspect(query, link_to):
                inspection = asyncio.create_task(self._inspect(query, link_to))
                self._inspections.add(inspection)
                inspection.add_done_callback(self._inspections.discard)

    def _forget(self, job: str) -> None:
        if job in self._streams:
            self._streams.pop(job).cancel()
        if job in self._offered:
            self._offered.remove(job)
            self._worker.offers.pop(job).cancel()

    async def _inspect(self, query: str, link_to: list[Peer]) -> None:
        self._emit(await self._worker.inspect(query, link_to))

    def _emit(self, event: JobEvent | Inspection) -> None:
        """Events of one turn of the loop, such as a whole step's tokens, go in one message."""
        if not self._outbox:
            asyncio.get_running_loop().call_soon(self._flush)
        self._outbox.append(event)

    def _flush(self) -> None:
        events, self._outbox = self._outbox, []
        self._channel.send(events)
