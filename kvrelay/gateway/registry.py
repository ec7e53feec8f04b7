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
from kvrelay.protocol.messages import Release, WorkerInfo, public_name
from kvrelay.results import ROLES
from kvrelay.routing.prefixes import Level, PrefixIndex
from kvrelay.transport.handshake import HANDSHAKE_S

log = logging.getLogger(__name__)

REATTACH_S = 0.25
RELINK_S = 5.0


class WorkerRegistry:
    def __init__(self, secret: bytes) -> None:
        self.members: dict[str, WorkerClient] = {}
        """Each worker's latest connection, alive or not."""
        self.prefixes: dict[Level, PrefixIndex] = {level: PrefixIndex() for level in get_args(Level)}
        self.first: WorkerInfo | None = None
        """The worker that all others must match, so that no answer comes from two models."""
        self.release = Release(0, "")
        """The latest that any worker has told of."""
        self.problems: dict[object, str] = {}
        """By worker, or by a link's two ends."""
        self._secret = secret
        self._listed: dict[str, WorkerInfo] = {}
        self._unlisted: dict[str, str] = {}
        self._linked: set[tuple[WorkerClient, WorkerClient]] = set()
        self._changed = asyncio.Event()
        self._tasks = {"": asyncio.create_task(self._keep_linked())}

    def follow(self, roster: Roster) -> None:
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
        return [member for member in self.members.values() if member.available and member.has(version)]

    def switch_to(self, release: Release) -> None:
        if release.supersedes(self.release):
            self.release = release
            self.announce()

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
        return sorted({*self.members, *self._listed, *absent})

    def missing(self) -> list[str]:
        """What stands between the cluster and its being whole."""
        absent = dict(self._unlisted)
        for name in self._listed:
            member = self.members.get(name)
            if not (member and member.healthy):
                absent[name] = self.problems.get(name) or f"{name} is {member.state if member else 'joining'}"
            elif not member.has(self.release.version):
                last_time = f"; last time, {member.weights_problem}" * bool(member.weights_problem)
                absent[name] = f"{name} is getting the weights {public_name(self.release.version)}{last_time}"
        for source, receiver in self._unlinked():
            link = f"the link from {source.id} to {receiver.id}"
            absent[link] = self.problems.get((source.id, receiver.id)) or f"{link} is being measured"
        return list(absent.values())

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self.changed()

    async def changed(self) -> None:
        await self._changed.wait()

    def close(self) -> None:
        for task in self._tasks.values():
            task.cancel()
        for member in self.members.values():
            member.close()

    def announce(self) -> None:
        """Have `until` check its conditions again."""
        for member in self.members.values():
            if member.weight_versions.release.supersedes(self.release):
                self.release = member.weight_versions.release
        self._changed.set()
        self._changed.clear()

    async def _keep_attached(self, name: str) -> None:
        while True:
            if (info := self._listed.get(name)) and (member := await self._attach(info)):
                if name in self.members:
                    log.warning("%s is back", name)
                self.members[name] = member
                self.announce()
                await self.until(lambda: not self.members[name].alive)
            await asyncio.sleep(REATTACH_S)

    async def _attach(self, info: WorkerInfo) -> WorkerClient | None:
        assert self.first
        try:
            # After an update it gets the present weights before any work, whichever it started with.
            wanted = self.first.identity.without_weights() if self.release.number else self.first.identity
            if difference := wanted.difference(info.identity):
                raise LinkError(f"it and {self.first.id} cannot serve together: {difference}")
            member = await WorkerClient.attach(info, self._secret, self.prefixes, self.announce)
        except LinkError as error:
            self.problems[info.id] = f"{info.id} on {info.peer.host}: {error}"
            self.announce()
            return None
        self.problems.pop(info.id, None)
        return member

    def _unlinked(self) -> list[tuple[WorkerClient, WorkerClient]]:
        """Other pairs are linked when first needed. With no prefill worker, one source stands in for them till then."""
        members = [member for member in self.members.values() if member.healthy]
        sources = [member for member in members if member.role == "prefill"] or members[:1]
        pairs = [(source, receiver) for receiver in members if receiver not in sources for source in sources]
        return [pair for pair in pairs if pair not in self._linked]

    async def _keep_linked(self) -> None:
        while True:
            await self.until(self._unlinked)
            self._linked = {pair for pair in self._linked if all(member.alive for member in pair)}
            failed = False
            for source, receiver in self._unlinked():  # in turn, or they would measure each other's traffic
                if source.healthy and receiver.healthy:
                    failed |= not await self._link(source, receiver)
                    self.announce()
            if failed:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._changed.wait(), RELINK_S)
                await asyncio.sleep(REATTACH_S)

    async def _link(self, source: WorkerClient, receiver: WorkerClient) -> bool:
        ends = (source.id, receiver.id)
        try:
            await receiver.do(partial(messages.LinkTo, source=source.info.peer), 3 * HANDSHAKE_S)
        except UnavailableError as error:
            self.problems[ends] = f"the link from {source.id} to {error}"
            return False
        self.problems.pop(ends, None)
        self._linked.add((source, receiver))
        return True
