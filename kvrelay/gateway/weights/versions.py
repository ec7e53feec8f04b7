"""A gateway's side of the versions: it tells the workers which it needs, and brings them to any that lacks one."""

import asyncio
import logging
import random
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from kvrelay.errors import UnavailableError
from kvrelay.gateway.registry import WorkerRegistry
from kvrelay.gateway.worker_client import WorkerClient
from kvrelay.protocol import messages
from kvrelay.protocol.messages import KeepVersions, WeightTransferStats, short_version

log = logging.getLogger(__name__)

PATIENCE_S = 3600.0
"""For one worker to fetch or load weights, which includes waiting for the requests of an older version to end."""
TRIES = 3
RETRY_S = 1.0
LONGEST_RETRY_S = 60.0
ERASING_S = 10.0


class Versions:
    def __init__(self, registry: WorkerRegistry) -> None:
        self._registry = registry
        self._holds: Counter[str] = Counter()
        self._told: dict[str, tuple[WorkerClient, KeepVersions]] = {}
        self._lending: set[WorkerClient] = set()
        self._catching_up: dict[WorkerClient, asyncio.Task[None]] = {}
        self._following = asyncio.create_task(self._follow())

    @contextmanager
    def pinned(self, version: str | None = None) -> Iterator[str]:
        """Workers keep that version, or else the present one, until the block ends."""
        version = version or self._registry.release.version
        self._holds[version] += 1
        self._tell_if_other(version)
        try:
            yield version
        finally:
            self._holds[version] -= 1
            if not self._holds[version]:
                del self._holds[version]
                self._tell_if_other(version)

    def tell(self) -> None:
        release = self._registry.release
        keep = KeepVersions(release, sorted({release.version, *self._holds}))
        for name, worker in self._registry.workers.items():
            if self._told.get(name) != (worker, keep):
                self._told[name] = worker, keep
                worker.send(keep)

    async def bring(self, worker: WorkerClient, version: str) -> WeightTransferStats | None:
        """Have it load a version that is held. If the files had to travel, this says how."""
        for _ in range(TRIES - 1):
            try:
                return await self._bring_once(worker, version)
            except UnavailableError:
                if not worker.healthy:
                    raise
                await asyncio.sleep(RETRY_S)  # its source may have been lost
        return await self._bring_once(worker, version)

    async def erase(self) -> None:
        """Have the workers save the update that is in force and delete their other files, as the service ends."""
        workers = list(self._registry.workers.values())
        await asyncio.gather(*(worker.query(messages.EraseWeights, ERASING_S) for worker in workers))

    def close(self) -> None:
        for task in (self._following, *self._catching_up.values()):
            task.cancel()

    def _tell_if_other(self, version: str) -> None:
        if version != self._registry.release.version:
            self.tell()

    async def _bring_once(self, worker: WorkerClient, version: str) -> WeightTransferStats | None:
        carried = None if version in worker.weight_versions.stored else await self._fetch(worker, version)
        await worker.call(partial(messages.LoadWeights, version=version), PATIENCE_S)
        return carried

    async def _fetch(self, worker: WorkerClient, version: str) -> WeightTransferStats | None:
        """A worker lends to one other at a time, and each that has the files lends too, so they double each round."""
        while not (free := [holder for holder in self._holders(version) if holder not in self._lending]):
            await self._registry.changed()
        self._lending.add(source := random.choice(free))  # so that one with bad files is not asked for ever
        try:
            lent = await source.call(partial(messages.LendWeights, version=version), PATIENCE_S)
            assert lent.manifest
            return (await worker.call(partial(messages.FetchWeights, manifest=lent.manifest), PATIENCE_S)).transfer
        finally:
            self._lending.remove(source)
            self._registry.notify()

    def _holders(self, version: str) -> list[WorkerClient]:
        holders = [m for m in self._registry.workers.values() if m.healthy and version in m.weight_versions.stored]
        if not holders:
            raise UnavailableError(f"no worker that is up has the files of version {short_version(version)}")
        return holders

    async def _follow(self) -> None:
        while True:
            self.tell()
            for worker in self._registry.workers.values():
                if worker not in self._catching_up and self._lacking(worker):
                    self._catching_up[worker] = asyncio.create_task(self._catch_up(worker))
            await self._registry.changed()

    def _lacking(self, worker: WorkerClient) -> str | None:
        """An older version is wanted only if its requests have nowhere else to go."""
        stranded = (version for version in self._holds if not self._registry.serving(version))
        wanted = (self._registry.release.version, *stranded) if worker.healthy else ()
        return next((version for version in wanted if not worker.has(version)), None)

    async def _catch_up(self, worker: WorkerClient) -> None:
        registry, retry_s = self._registry, RETRY_S
        try:
            while version := self._lacking(worker):
                try:
                    await self._bring_once(worker, version)
                except UnavailableError as error:
                    log.warning("%s did not get the weights %s: %s", worker.id, short_version(version), error)
                    worker.weights_problem = str(error)
                    await asyncio.sleep(retry_s)
                    retry_s = min(2 * retry_s, LONGEST_RETRY_S)
            worker.weights_problem = None
        finally:
            del self._catching_up[worker]
            registry.notify()
