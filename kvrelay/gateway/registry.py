"""A gateway's workers: it attaches to each that the roster lists, and again whenever it loses one."""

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
from kvrelay.protocol.messages import WeightsRelease, WorkerInfo, short_version
from kvrelay.results import ROLES
from kvrelay.routing.prefixes import Level, PrefixIndex
from kvrelay.transport.handshake import HANDSHAKE_S

log = logging.getLogger(__name__)

REATTACH_S = 0.25
RELINK_S = 5.0


class WorkerRegistry:
    def __init__(self, secret: bytes) -> None:
        self.workers: dict[str, WorkerClient] = {}
        """Each worker's latest connection, alive or not."""
        self.prefixes: dict[Level, PrefixIndex] = {level: PrefixIndex() for level in get_args(Level)}
        self.first: WorkerInfo | None = None
        """The worker that all others must match, so that no answer comes from two models."""
        self.release = WeightsRelease(0, "")
        """The latest that any worker has told of."""
        self.problems: dict[object, str] = {}
        """By worker, or by a link's two ends."""
        self._secret = secret
        self._listed: dict[str, WorkerInfo] = {}
        self._unlisted: dict[str, str] = {}
        self._linked: set[tuple[WorkerClient, WorkerClient]] = set()
        self._changed = asyncio.Event()
        self._tasks = {"": asyncio.create_task(self._keep_linked())}

    def set_roster(self, roster: Roster) -> None:
        self._listed, self._unlisted = {info.id: info for info in roster.workers}, roster.missing
        if self.first is None and roster.workers:
            self.first, self.release = roster.workers[0], roster.workers[0].release
        for info in roster.workers:
            self.switch_to(info.release)
        for name in self._listed:
            if name not in self._tasks:
                self._tasks[name] = asyncio.create_task(self._keep_attached(name))

    @property
    def available(self) -> list[WorkerClient]:
        """Those that may be given new requests."""
        return self.serving(self.release.version)

    def serving(self, version: str) -> list[WorkerClient]:
        return [worker for worker in self.workers.values() if worker.available and worker.has(version)]

    def switch_to(self, release: WeightsRelease) -> None:
        if release.supersedes(self.release):
            self.release = release
            self.notify()

    def cache_name(self, version: str = "") -> str:
        """By default, that of the weights that the service started with. It may be called from any thread."""
        if self.first is None:
            raise UnavailableError("no worker has started yet")
        identity = self.first.identity
        return Fingerprint(identity.dtype, identity.config, version or identity.weights).cache_name

    @property
    def names(self) -> list[str]:
        """Of every worker that there is or should be."""
        absent = (name for name in self._unlisted if name.startswith(ROLES) and " " not in name)
        return sorted({*self.workers, *self._listed, *absent})

    def missing(self) -> list[str]:
        """What stands between the cluster and its being whole."""
        absent = dict(self._unlisted)
        for name in self._listed:
            worker = self.workers.get(name)
            if not (worker and worker.healthy):
                absent[name] = self.problems.get(name) or f"{name} is {worker.state if worker else 'joining'}"
            elif not worker.has(self.release.version):
                last_time = f"; last time, {worker.weights_problem}" * bool(worker.weights_problem)
                absent[name] = f"{name} is getting the weights {short_version(self.release.version)}{last_time}"
        for source, receiver in self._unlinked():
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
        """Have `until` check its conditions again."""
        for worker in self.workers.values():
            if worker.weight_versions.release.supersedes(self.release):
                self.release = worker.weight_versions.release
        self._changed.set()
        self._changed.clear()

    async def _keep_attached(self, name: str) -> None:
        while True:
            if (info := self._listed.get(name)) and (worker := await self._attach(info)):
                if name in self.workers:
                    log.warning("%s is back", name)
                self.workers[name] = worker
                self.notify()
                await self.wait_until(lambda: not self.workers[name].alive)
            await asyncio.sleep(REATTACH_S)

    async def _attach(self, info: WorkerInfo) -> WorkerClient | None:
        assert self.first
        try:
            # After an update it gets the present weights before any work, whichever it started with.
            wanted = self.first.identity.without_weights() if self.release.number else self.first.identity
            if difference := wanted.difference(info.identity):
                raise LinkError(f"it and {self.first.id} cannot serve together: {difference}")
            worker = await WorkerClient.attach(info, self._secret, self.prefixes, self.notify)
        except LinkError as error:
            self.problems[info.id] = f"{info.id} on {info.peer.host}: {error}"
            self.notify()
            return None
        self.problems.pop(info.id, None)
        return worker

    def _unlinked(self) -> list[tuple[WorkerClient, WorkerClient]]:
        """Other pairs are linked when first needed. With no prefill worker, one source stands in for them till then."""
        workers = [worker for worker in self.workers.values() if worker.healthy]
        sources = [worker for worker in workers if worker.role == "prefill"] or workers[:1]
        pairs = [(source, receiver) for receiver in workers if receiver not in sources for source in sources]
        return [pair for pair in pairs if pair not in self._linked]

    async def _keep_linked(self) -> None:
        while True:
            await self.wait_until(self._unlinked)
            self._linked = {pair for pair in self._linked if all(worker.alive for worker in pair)}
            failed = False
            for source, receiver in self._unlinked():  # in turn, or they would measure each other's traffic
                if source.healthy and receiver.healthy:
                    failed |= not await self._link(source, receiver)
                    self.notify()
            if failed:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._changed.wait(), RELINK_S)
                await asyncio.sleep(REATTACH_S)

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
