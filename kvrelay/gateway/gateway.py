"""The objects that a gateway's requests share, and the operator's commands: status, drain, role and link tests."""

import asyncio
import itertools
import secrets
import time
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from kvrelay.errors import SetupError, UnavailableError, invalid
from kvrelay.gateway.directory import Roster
from kvrelay.gateway.inflight_prefixes import InflightPrefixes
from kvrelay.gateway.metrics import Metrics
from kvrelay.gateway.registry import WorkerRegistry
from kvrelay.gateway.router import Router
from kvrelay.gateway.weights.versions import VersionDistributor
from kvrelay.gateway.worker_client import WorkerClient
from kvrelay.models.lora.files import is_adapter
from kvrelay.protocol import messages
from kvrelay.protocol.job import Job
from kvrelay.protocol.messages import StatusReply, WorkerInfo, short_version
from kvrelay.protocol.vocabulary import Vocabulary
from kvrelay.results import LinkStatus, Rank, Role, TransferResult, WorkerStatus
from kvrelay.routing.views import SLOs

QUERY_TIMEOUT_S = 2.0
SPEED_TEST_TIMEOUT_S = 600.0
DRAIN_TIMEOUT_S = 120.0
STALLED_S = 30.0


class Gateway:
    def __init__(self, secret: bytes, slos: SLOs | None = None) -> None:
        self.vocabulary: Vocabulary | None = None
        """Workers compile grammars for this vocabulary. It must be set before any job with a grammar is run."""
        self.registry = WorkerRegistry(secret, lambda: self.vocabulary)
        self.workers = self.registry.workers
        self.router = Router(self.registry, slos or SLOs())
        self.versions = VersionDistributor(self.registry)
        self.metrics = Metrics(self.workers)
        self.inflight_prefixes = InflightPrefixes()
        self.suspect_lock = asyncio.Lock()  # RequestRunner holds this to retry suspect requests one at a time.
        self._started_at: dict[str, float] = {}  # by job id, for the running jobs, oldest first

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
        """Attach to these workers and link each decode worker to each prefill worker, or raise SetupError."""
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
        workers = list(self.workers.values())
        replies = await asyncio.gather(*(worker.query(messages.GetStatus, QUERY_TIMEOUT_S) for worker in workers))
        links = tuple(link for reply in replies if reply for link in reply.links)
        return tuple(map(_worker_status, workers, replies)), links

    async def drain(self, name: str, undo: bool) -> WorkerStatus:
        """Drain a worker, and wait until it is empty. It notifies every gateway, and each moves its own requests."""
        worker = self._worker_named(name)
        if undo:
            return await self._set_state(worker, draining=False)
        is_last = f"{name} is the last one in service; `kvrelay stop` ends the whole service"
        if self.registry.available == [worker]:
            raise invalid("worker", is_last)
        status = await self._set_state(worker, draining=True)
        await self.inspect()  # Another gateway may have just drained the only other worker.
        if not self.registry.available:
            await self._set_state(worker, draining=False)
            raise invalid("worker", is_last)
        try:
            async with asyncio.timeout(DRAIN_TIMEOUT_S):
                # Check twice: a worker is idle for a moment between giving up a request and sending its KV cache.
                for _ in range(2):
                    await asyncio.sleep(0.1)
                    while (status := await self._status(worker)).state == "draining":
                        await asyncio.sleep(0.1)
        except TimeoutError:
            raise UnavailableError(f"{name} still has {status.requests} requests after {DRAIN_TIMEOUT_S:g} s") from None
        return status

    async def set_role(self, name: str, role: Role) -> WorkerStatus:
        return await self._set_state(self._worker_named(name), role=role)

    async def test_links(self, sizes: Sequence[int]) -> AsyncGenerator[TransferResult, None]:
        """Measure each pair of healthy workers in turn, on every transport that it has, fastest first."""
        for source, receiver in itertools.combinations([w for w in self.workers.values() if w.healthy], 2):
            has_ucx = source.info.has_ucx and receiver.info.has_ucx
            for use_ucx in (True, False) if has_ucx else (False,):
                test = secrets.token_hex(8)
                try:
                    opening = partial(
                        messages.OpenSpeedTest,
                        test=test,
                        largest=max(sizes),
                        use_ucx=use_ucx,
                        times_pool=use_ucx == has_ucx,
                    )
                    offered = await source.call(partial(opening, source=None), SPEED_TEST_TIMEOUT_S)
                    await receiver.call(partial(opening, source=offered.peer), SPEED_TEST_TIMEOUT_S)
                    for size in sizes:
                        run = partial(messages.RunSpeedTest, test=test, size=size)
                        for result in (await receiver.call(run, SPEED_TEST_TIMEOUT_S)).results:
                            yield result
                finally:
                    receiver.send(messages.Free(test))
                    source.send(messages.Free(test))

    def _worker_named(self, name: str) -> WorkerClient:
        if name not in self.workers:
            raise invalid("worker", f"{name[:80]!r} is not one of: {', '.join(self.workers)}")
        return self.workers[name]

    async def _set_state(self, worker: WorkerClient, **changes: Any) -> WorkerStatus:
        await worker.call(partial(messages.SetState, **changes), QUERY_TIMEOUT_S)
        return await self._status(worker)

    async def _status(self, worker: WorkerClient) -> WorkerStatus:
        return _worker_status(worker, await worker.query(messages.GetStatus, QUERY_TIMEOUT_S))


def _worker_status(worker: WorkerClient, reply: StatusReply | None) -> WorkerStatus:
    info = worker.info
    state = worker.state
    loaded = worker.weight_versions.loaded
    if worker.alive and reply is None:
        state = "unresponsive"
    elif state == "drained" and reply and reply.requests:
        state = "draining"
    return WorkerStatus(
        id=info.id,
        role=worker.role,
        state=state,
        node=info.peer.host,
        pid=info.pid,
        device=info.device,
        dtype=info.identity.dtype,
        quantization=info.identity.quantization,
        kv_cache_dtype=info.identity.dtype if info.identity.kv_cache_dtype == "auto" else info.identity.kv_cache_dtype,
        drafters=info.drafters,
        kernels=info.kernels,
        backend=info.backend,
        weights_versions=tuple(short_version(version) for version in loaded if not is_adapter(version)),
        adapter_versions=tuple(short_version(version) for version in loaded if is_adapter(version)),
        ranks=(Rank(node=info.peer.host, pid=info.pid), *info.followers),
        cores=info.cores,
        requests=reply.requests if reply else 0,
        blocks_held=reply.blocks_held if reply else 0,
        blocks_cached=reply.blocks_cached if reply else 0,
        blocks_total=info.blocks,
        tiers=tuple(reply.tiers) if reply else (),
        prompts=reply.prompts if reply else 0,
        streams=reply.streams if reply else 0,
        calibration=reply.calibration if reply else None,
    )
