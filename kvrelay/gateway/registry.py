"""A gateway's workers. The registry connects to each one in the roster, and reconnects whenever it loses one."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from functools import partial
from typing import get_args

from kvrelay.errors import LinkError, UnavailableError
from kvrelay.gateway.directory import Roster
from kvrelay.gateway.worker_client import WorkerClient
from kvrelay.models.model import Fingerprint
from kvrelay.protocol import messages
from kvrelay.protocol.adapters import NO_ADAPTERS
from kvrelay.protocol.messages import WeightsRelease, WorkerInfo, short_version
from kvrelay.protocol.vocabulary import Vocabulary
from kvrelay.results import ROLES
from kvrelay.routing.prefixes import Level, PrefixIndex
from kvrelay.transport.handshake import HANDSHAKE_S

log = logging.getLogger(__name__)

REATTACH_DELAY_S = 0.25
RELINK_DELAY_S = 5.0


class WorkerRegistry:
    def __init__(self, secret: bytes, vocabulary: Callable[[], Vocabulary | None] = lambda: None) -> None:
        self.workers: dict[str, WorkerClient] = {}
        """The latest connection to each worker, which may be dead, in name order: prefill-0, decode-0, decode-1."""
        self.prefixes: dict[Level, PrefixIndex] = {level: PrefixIndex() for level in get_args(Level)}
        self.first: WorkerInfo | None = None
        """The worker that all others must match, so that no answer comes from two models."""
        self.release = WeightsRelease(0, "")
        """The latest release of the weights that any worker has reported."""
        self.adapters = NO_ADAPTERS
        """The latest release of the adapters' names that any worker has reported."""
        self.problems: dict[object, str] = {}
        """Why a connection failed, by worker id, or by (source id, receiver id) for a link."""
        self._secret = secret
        self._vocabulary = vocabulary
        self._listed: dict[str, WorkerInfo] = {}
        self._missing: dict[str, str] = {}
        self._linked: set[tuple[WorkerClient, WorkerClient]] = set()
        self._changed = asyncio.Event()
        self._tasks = {"": asyncio.create_task(self._keep_linked())}

    def set_roster(self, roster: Roster) -> None:
        self._listed = {info.id: info for info in roster.workers}
        self._missing = roster.missing
        if self.first is None and roster.workers:
            self.first = roster.workers[0]
            self.release = self.first.release
        for info in roster.workers:
            self.switch_to(info.release)
            if info.adapters > self.adapters:
                self.adapters = info.adapters
                self.notify()
        for name in self._listed:
            if name not in self._tasks:
                self._tasks[name] = asyncio.create_task(self._keep_attached(name))

    @property
    def available(self) -> list[WorkerClient]:
        """The workers that may be given new requests."""
        return self.serving(self.release.version)

    @property
    def current_versions(self) -> list[str]:
        """The weights, and then the adapters, that new requests may use."""
        return [self.release.version, *(adapter.version for adapter in self.adapters.adapters)]

    def serving(self, version: str, adapter: str = "") -> list[WorkerClient]:
        return [worker for worker in self.workers.values() if worker.available and worker.has_loaded(version, adapter)]

    def switch_to(self, release: WeightsRelease) -> None:
        if release.supersedes(self.release):
            self.release = release
            self.notify()

    def cache_name(self, version: str = "") -> str:
        """Return the cache name of a version, by default the initial weights. Any thread may call this."""
        if self.first is None:
            raise UnavailableError("no worker has started yet")
        identity = self.first.identity
        return Fingerprint(identity.dtype, identity.config, version or identity.weights).cache_name

    def former_cache_names(self, version: str = "") -> set[str]:
        """Return the cache names under which workers' disks may hold an earlier release's blocks of a version."""
        infos = (worker.info for worker in self.workers.values() if version in ("", worker.info.identity.weights))
        return {name for info in infos for name in info.former_cache_names}

    @property
    def names(self) -> list[str]:
        """The names of all workers, including those that should be up and are not."""
        absent = (name for name in self._missing if name.startswith(ROLES) and " " not in name)
        return sorted({*self.workers, *self._listed, *absent})

    def missing(self) -> list[str]:
        """Return a sentence about each worker, gateway, host or link that is not ready."""
        absent = dict(self._missing)
        for name in self._listed:
            worker = self.workers.get(name)
            if not (worker and worker.healthy):
                absent[name] = self.problems.get(name) or f"{name} is {worker.state if worker else 'joining'}"
            elif lacking := self._lacking(worker):
                last_time = f"; last time, {worker.weights_problem}" if worker.weights_problem else ""
                absent[name] = f"{name} is getting {lacking}{last_time}"
        for source, receiver in self._unlinked_pairs():
            link = f"the link from {source.id} to {receiver.id}"
            absent[link] = self.problems.get((source.id, receiver.id)) or f"{link} is being measured"
        return list(absent.values())

    async def wait_until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self.changed()

    async def changed(self) -> None:
        await self._changed.wait()

    def close(self) -> None:
        for task in self._tasks.values():
            task.cancel()
        for worker in self.workers.values():
            worker.close()

    def notify(self) -> None:
        """Adopt the workers' latest releases, and wake the tasks that are in `changed` or `wait_until`."""
        for worker in self.workers.values():
            if worker.weight_versions.release.supersedes(self.release):
                self.release = worker.weight_versions.release
            self.adapters = max(self.adapters, worker.weight_versions.adapters)
        self._changed.set()
        self._changed.clear()

    def _lacking(self, worker: WorkerClient) -> str | None:
        if not worker.has_loaded(self.release.version):
            return f"the weights {short_version(self.release.version)}"
        adapters = (adapter for adapter in self.adapters.adapters if not worker.has_loaded(adapter.version))
        return next((f"the adapter {adapter.name}" for adapter in adapters), None)

    async def _keep_attached(self, name: str) -> None:
        while True:
            if name in self._listed and (worker := await self._attach(self._listed[name])):
                if name in self.workers:
                    log.warning("%s is back", name)
                self.workers[name] = worker
                for other in sorted(self.workers, key=lambda each: (not each.startswith("prefill"), len(each), each)):
                    self.workers[other] = self.workers.pop(other)  # The router and the metrics share this dict.
                self.notify()
                await self.wait_until(lambda: not self.workers[name].alive)
            await asyncio.sleep(REATTACH_DELAY_S)

    async def _attach(self, info: WorkerInfo) -> WorkerClient | None:
        assert self.first
        try:
            # After an update, a worker's initial weights do not matter: it gets the current ones before any work.
            wanted = self.first.identity.without_weights() if self.release.number else self.first.identity
            if difference := wanted.difference(info.identity):
                raise LinkError(f"it and {self.first.id} cannot serve together: {difference}")
            worker = await WorkerClient.attach(info, self._secret, self.prefixes, self.notify, self._vocabulary)
        except LinkError as error:
            self.problems[info.id] = f"{info.id} on {info.peer.host}: {error}"
            self.notify()
            return None
        self.problems.pop(info.id, None)
        return worker

    def _unlinked_pairs(self) -> list[tuple[WorkerClient, WorkerClient]]:
        """Return the prefill-to-decode pairs that have no link yet. Other pairs are linked when first needed.

        With no prefill worker, the first worker is the source, so that the router has some measured link to go by.
        """
        if any(name not in self.workers and name not in self.problems for name in self._listed):
            return []  # A worker that has yet to answer may be the source.
        workers = [worker for worker in self.workers.values() if worker.healthy]
        sources = [worker for worker in workers if worker.role == "prefill"] or workers[:1]
        pairs = [(source, receiver) for receiver in workers if receiver not in sources for source in sources]
        return [pair for pair in pairs if pair not in self._linked]

    async def _keep_linked(self) -> None:
        while True:
            await self.wait_until(self._unlinked_pairs)
            self._linked = {pair for pair in self._linked if all(worker.alive for worker in pair)}
            failed = False
            for source, receiver in self._unlinked_pairs():  # Links opened at once would skew each other's rates.
                if source.healthy and receiver.healthy:
                    if not await self._link(source, receiver):
                        failed = True
                    self.notify()
            if failed:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._changed.wait(), RELINK_DELAY_S)
                await asyncio.sleep(REATTACH_DELAY_S)

    async def _link(self, source: WorkerClient, receiver: WorkerClient) -> bool:
        ends = (source.id, receiver.id)
        try:
            await receiver.call(partial(messages.OpenLink, source=source.info.peer), 3 * HANDSHAKE_S)
        except UnavailableError as error:
            self.problems[ends] = f"the link from {source.id} to {error}"
            return False
        self.problems.pop(ends, None)
        self._linked.add((source, receiver))
        return True
