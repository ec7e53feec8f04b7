"""Tells the workers which versions of weights and adapters this gateway needs, and has each load any that it lacks."""

import asyncio
import logging
import random
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

from kvrelay.errors import UnavailableError
from kvrelay.gateway.registry import WorkerRegistry
from kvrelay.gateway.worker_client import WorkerClient
from kvrelay.protocol import messages
from kvrelay.protocol.messages import KeepVersions, WeightTransferStats, short_version

log = logging.getLogger(__name__)

WEIGHTS_TIMEOUT_S = 3600.0
"""How long one worker may take to fetch or load weights. That includes waiting for older versions' requests."""
MAX_TRIES = 3
RETRY_S = 1.0
MAX_RETRY_S = 60.0
ERASE_TIMEOUT_S = 10.0


class VersionDistributor:
    def __init__(self, registry: WorkerRegistry) -> None:
        self._registry = registry
        self._pins: Counter[str] = Counter()
        self._last_sent: dict[str, tuple[WorkerClient, KeepVersions]] = {}
        self._lending: set[WorkerClient] = set()
        self._catching_up: dict[WorkerClient, asyncio.Task[None]] = {}
        self._task = asyncio.create_task(self._keep_workers_current())

    @contextmanager
    def pinned(self, version: str | None = None) -> Iterator[str]:
        """Have the workers keep a version, by default the current one, until the `with` block ends."""
        version = version or self._registry.release.version
        self._pins[version] += 1
        self._send_if_not_current(version)
        try:
            yield version
        finally:
            self._pins[version] -= 1
            if not self._pins[version]:
                del self._pins[version]
                self._send_if_not_current(version)

    def send_needed_versions(self) -> None:
        registry = self._registry
        keep = KeepVersions(registry.release, sorted({*registry.current_versions, *self._pins}), registry.adapters)
        for name, worker in registry.workers.items():
            if self._last_sent.get(name) != (worker, keep):
                self._last_sent[name] = worker, keep
                worker.send(keep)

    async def load_on(self, worker: WorkerClient, version: str) -> WeightTransferStats | None:
        """Have a worker load a pinned version. Return the transfer's stats if the worker had to fetch the files."""
        for _ in range(MAX_TRIES - 1):
            try:
                return await self._load_once(worker, version)
            except UnavailableError:
                if not worker.healthy:
                    raise
                await asyncio.sleep(RETRY_S)  # The worker that was sending the files may have been lost.
        return await self._load_once(worker, version)

    async def erase(self) -> None:
        """Have the workers save the current update and delete their other weight files, as the service ends."""
        workers = list(self._registry.workers.values())
        await asyncio.gather(*(worker.query(messages.EraseWeights, ERASE_TIMEOUT_S) for worker in workers))

    def close(self) -> None:
        for task in (self._task, *self._catching_up.values()):
            task.cancel()

    def _send_if_not_current(self, version: str) -> None:
        if version not in self._registry.current_versions:
            self.send_needed_versions()

    async def _load_once(self, worker: WorkerClient, version: str) -> WeightTransferStats | None:
        transfer = None if version in worker.weight_versions.stored else await self._fetch(worker, version)
        await worker.call(partial(messages.LoadWeights, version=version), WEIGHTS_TIMEOUT_S)
        return transfer

    async def _fetch(self, worker: WorkerClient, version: str) -> WeightTransferStats | None:
        """Copy the files from a peer. A source serves one worker at a time, so the copies double each round."""
        while not (idle := [holder for holder in self._holders(version) if holder not in self._lending]):
            await self._registry.changed()
        source = random.choice(idle)  # A fixed choice could ask a worker with damaged files for ever.
        self._lending.add(source)
        try:
            reply = await source.call(partial(messages.LendWeights, version=version), WEIGHTS_TIMEOUT_S)
            assert reply.manifest
            fetched = await worker.call(partial(messages.FetchWeights, manifest=reply.manifest), WEIGHTS_TIMEOUT_S)
            return fetched.transfer
        finally:
            self._lending.remove(source)
            self._registry.notify()

    def _holders(self, version: str) -> list[WorkerClient]:
        holders = [w for w in self._registry.workers.values() if w.healthy and version in w.weight_versions.stored]
        if not holders:
            raise UnavailableError(f"no worker that is up has the files of version {short_version(version)}")
        return holders

    async def _keep_workers_current(self) -> None:
        while True:
            self.send_needed_versions()
            for worker in self._registry.workers.values():
                if worker not in self._catching_up and self._missing_versions(worker):
                    self._catching_up[worker] = asyncio.create_task(self._catch_up(worker))
            await self._registry.changed()

    def _missing_versions(self, worker: WorkerClient) -> list[str]:
        """Return the versions that the worker should load: the current ones, and pinned ones that no worker serves."""
        stranded = (version for version in self._pins if not self._registry.serving(version))
        wanted = dict.fromkeys((*self._registry.current_versions, *stranded)) if worker.healthy else {}
        return [version for version in wanted if not worker.has_loaded(version)]

    async def _catch_up(self, worker: WorkerClient) -> None:
        retry_s = RETRY_S
        failed: set[str] = set()  # A version that cannot be had must not hold up the others.
        try:
            while missing := self._missing_versions(worker):
                if version := next((version for version in missing if version not in failed), None):
                    try:
                        await self._load_once(worker, version)
                    except UnavailableError as error:
                        log.warning("%s did not get the version %s: %s", worker.id, short_version(version), error)
                        worker.weights_problem = str(error)
                        failed.add(version)
                else:
                    await self._wait_to_retry(worker, failed, retry_s)
                    retry_s = min(2 * retry_s, MAX_RETRY_S)
                    failed.clear()
            worker.weights_problem = None
        finally:
            del self._catching_up[worker]
            self._registry.notify()

    async def _wait_to_retry(self, worker: WorkerClient, failed: set[str], retry_s: float) -> None:
        """The wait ends early if the worker comes to lack another version."""
        with suppress(TimeoutError):
            async with asyncio.timeout(retry_s):
                await self._registry.wait_until(lambda: not failed.issuperset(self._missing_versions(worker)))
