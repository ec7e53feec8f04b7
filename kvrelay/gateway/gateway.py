"""A gateway's hold on the cluster: its members and router, and what an operator can ask of them."""

import asyncio
import itertools
import secrets
import time
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from kvrelay.errors import SetupError, UnavailableError, invalid
from kvrelay.gateway.directory import Roster
from kvrelay.gateway.inflight_prefixes import InflightPrefixes
from kvrelay.gateway.metrics import Metrics
from kvrelay.gateway.registry import WorkerRegistry
from kvrelay.gateway.router import Router
from kvrelay.gateway.weights.versions import Versions
from kvrelay.gateway.worker_client import WorkerClient
from kvrelay.protocol import messages
from kvrelay.protocol.job import Job
from kvrelay.protocol.messages import StatusReply, WorkerInfo, short_version
from kvrelay.results import Calibration, LinkStatus, Rank, Role, TransferResult, WorkerStatus
from kvrelay.routing.views import SLOs

INSPECTION_S = 2.0
SPEED_TEST_S = 600.0
DRAIN_S = 120.0
STALLED_S = 30.0


class Gateway:
    def __init__(self, secret: bytes, targets: SLOs | None = None) -> None:
        self.registry = WorkerRegistry(secret)
        self.workers = self.registry.workers
        self.router = Router(self.registry, targets or SLOs())
        self.versions = Versions(self.registry)
        self.metrics = Metrics(self.workers)
        self.inflight_prefixes = InflightPrefixes()
        self.suspect_lock = asyncio.Lock()
        """Held by the one job at a time that is suspected of killing workers."""
        self._started_at: dict[str, float] = {}  # of the running jobs, oldest first

    @property
    def stalled(self) -> bool:
        """Whether a job has waited for STALLED_S, in which no worker ran a step or received any KV cache."""
        now = time.monotonic()
        oldest_s = now - next(iter(self._started_at.values()), now)
        idle_s = [worker.load_tracker.reported.idle_s for worker in self.workers.values() if worker.healthy]
        return min([oldest_s, *idle_s]) >= STALLED_S

    @contextmanager
    def running(self, job: Job) -> Iterator[None]:
        self._started_at[job.id] = time.monotonic()
        try:
            yield
        finally:
            del self._started_at[job.id]

    async def connect(self, workers: Sequence[WorkerInfo]) -> None:
        """Attach to these workers and link each decode worker to each prefill worker, or say why not."""
        registry = self.registry
        registry.set_roster(Roster(tuple(workers), {}))
        await registry.wait_until(lambda: registry.problems or not registry.missing())
        if registry.problems:
            self.close()
            raise SetupError(next(iter(registry.problems.values())))

    def close(self) -> None:
        self.versions.close()
        self.registry.close()

    async def inspect(self) -> tuple[tuple[WorkerStatus, ...], tuple[LinkStatus, ...]]:
        workers = self.in_order()
        answers = await asyncio.gather(*(worker.query(messages.GetStatus, INSPECTION_S) for worker in workers))
        links = tuple(link for answer in answers if answer for link in answer.links)
        return tuple(map(_worker_status, workers, answers)), links

    async def drain(self, name: str, undo: bool) -> WorkerStatus:
        """The worker tells every gateway, and each moves its own requests. This returns when all have gone."""
        worker = self._named(name)
        last_one = invalid("worker", f"{name} is the last one in service; `kvrelay stop` ends the whole service")
        if not undo and self.registry.available == [worker]:
            raise last_one
        await worker.call(partial(messages.SetState, draining=not undo), INSPECTION_S)
        if not undo:
            await self.inspect()  # another gateway may have just drained the only other one
            if not self.registry.available:
                await worker.call(partial(messages.SetState, draining=False), INSPECTION_S)
                raise last_one
        status = await self._status(worker)
        try:
            async with asyncio.timeout(DRAIN_S):
                # Twice, because it is idle for a moment between giving a request up and lending its state.
                for _ in range(0 if undo else 2):
                    await asyncio.sleep(0.1)
                    while (status := await self._status(worker)).state == "draining":
                        await asyncio.sleep(0.1)
        except TimeoutError:
            raise UnavailableError(f"{name} still has {status.requests} requests after {DRAIN_S:g} s") from None
        return status

    async def set_role(self, name: str, role: Role) -> WorkerStatus:
        worker = self._named(name)
        await worker.call(partial(messages.SetState, role=role), INSPECTION_S)
        return await self._status(worker)

    async def test_links(self, sizes: Sequence[int]) -> AsyncGenerator[TransferResult, None]:
        """Every pair of live workers, one at a time, over UCX where they have it and over TCP."""
        for source, receiver in itertools.combinations([m for m in self.in_order() if m.healthy], 2):
            for use_ucx in (True, False) if source.info.has_ucx and receiver.info.has_ucx else (False,):
                test, largest = secrets.token_hex(8), max(sizes)
                try:
                    opening = partial(messages.OpenSpeedTest, test=test, largest=largest, use_ucx=use_ucx)
                    offered = await source.call(partial(opening, source=None), SPEED_TEST_S)
                    await receiver.call(partial(opening, source=offered.peer), SPEED_TEST_S)
                    for size in sizes:
                        measured = await receiver.call(
                            partial(messages.RunSpeedTest, test=test, size=size), SPEED_TEST_S
                        )
                        for result in measured.results:
                            yield result
                finally:
                    receiver.send(messages.Free(test))
                    source.send(messages.Free(test))

    def in_order(self) -> list[WorkerClient]:
        """As they were named: prefill-0, prefill-1, decode-0."""
        return sorted(self.workers.values(), key=lambda m: (not m.id.startswith("prefill"), len(m.id), m.id))

    def _named(self, name: str) -> WorkerClient:
        if name not in self.workers:
            raise invalid("worker", f"{name[:80]!r} is not one of: {', '.join(m.id for m in self.in_order())}")
        return self.workers[name]

    async def _status(self, worker: WorkerClient) -> WorkerStatus:
        return _worker_status(worker, await worker.query(messages.GetStatus, INSPECTION_S))


def _worker_status(worker: WorkerClient, answer: StatusReply | None) -> WorkerStatus:
    info, state = worker.info, worker.state
    if worker.alive and answer is None:
        state = "unresponsive"
    elif state == "drained" and answer and answer.requests:
        state = "draining"
    return WorkerStatus(
        id=info.id,
        role=worker.role,
        state=state,
        node=info.peer.host,
        pid=info.pid,
        device=info.device,
        dtype=info.identity.dtype,
        kernels=info.kernels,
        backend=info.backend,
        weights_versions=tuple(map(short_version, worker.weight_versions.loaded)),
        ranks=(Rank(node=info.peer.host, pid=info.pid), *info.followers),
        cores=info.cores,
        requests=answer.requests if answer else 0,
        blocks_held=answer.blocks_held if answer else 0,
        blocks_cached=answer.blocks_cached if answer else 0,
        blocks_total=info.blocks,
        tiers=tuple(answer.tiers) if answer else (),
        prompts=answer.prompts if answer else 0,
        streams=answer.streams if answer else 0,
        calibration=Calibration(**answer.costs._asdict()) if answer else None,
    )
