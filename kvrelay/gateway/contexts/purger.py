"""A gateway's background work on contexts: it removes expired ones, and has workers purge their KV cache."""

import asyncio
import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial

from kvrelay.errors import UnavailableError
from kvrelay.gateway.contexts.content import Version
from kvrelay.gateway.contexts.holders import IN_MEMORY
from kvrelay.gateway.contexts.rows import Owner
from kvrelay.gateway.contexts.store import PURGES_PER_MESSAGE, ContextStore, Holders, Purge
from kvrelay.gateway.contexts.store_client import StoreClient
from kvrelay.gateway.registry import WorkerRegistry
from kvrelay.gateway.worker_client import WorkerClient
from kvrelay.protocol import messages

SWEEP_EVERY_S = 1.0
PAUSE_S = 0.1
"""The shortest pause between two sweeps. It lets other callers take the database's lock."""
PURGE_TIMEOUT_S = 10.0
RECENTLY_SEEN_S = 3 * SWEEP_EVERY_S


@dataclass
class _Read:
    """A version that requests have read, and the cache names of the weights that they run on."""

    owner: Owner
    version: Version
    models: set[str] = field(default_factory=set)
    running: int = 0
    ended: int = 0


class ContextPurger:
    def __init__(self, store: StoreClient, registry: WorkerRegistry, tokenizer_hash: str, has_disk_cache: bool) -> None:
        self._store = store
        self._registry = registry
        self._tokenizer_hash = tokenizer_hash
        self._has_disk_cache = has_disk_cache
        self._reads: dict[tuple[str, int], _Read] = {}
        self._abandoned: list[_Read] = []
        self._due = asyncio.Event()

    def holders(self, version: str = "", adapter: str = "") -> Holders:
        """Return this service's holders, with the cache name of a version, by default the initial weights.

        Cache keys start from a model's name followed by the adapter's, so the store takes the two as one name.
        """
        present = self._present()
        absent = [name for name in self._registry.names if name not in present] if self._has_disk_cache else []
        former_names = list(self._registry.former_cache_names())
        return Holders(self._registry.cache_name(version) + adapter, list(present), absent, former_names)

    @contextlib.contextmanager
    def watching(self, owner: Owner, version: Version, model: str) -> Iterator[None]:
        """Surround a request on a version. What it caches is purged if the version is removed or replaced meanwhile."""
        read = self._reads.setdefault((version.context, version.number), _Read(owner, version))
        read.models.add(model)
        read.running += 1
        try:
            yield
        finally:
            read.running -= 1
            read.ended += 1
            if not read.running:
                self._due.set()

    def abandon(self, owner: Owner, version: Version, model: str) -> None:
        """Purge what was computed for a version that will not be stored."""
        self._abandoned.append(_Read(owner, version, {model}))
        self._due.set()

    async def purge_now(self, identifier: str) -> None:
        """Return when the workers that are up, in any service on this state folder, have done a context's purges."""
        with contextlib.suppress(UnavailableError, TimeoutError):  # The store remembers what is left to do.
            await self._send_purges(identifier)
            async with asyncio.timeout(PURGE_TIMEOUT_S):
                while await self._others_have_yet_to_purge(identifier):
                    await asyncio.sleep(PAUSE_S)

    async def run(self) -> None:
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(SWEEP_EVERY_S - PAUSE_S):
                    await self._due.wait()
            self._due.clear()
            with contextlib.suppress(UnavailableError):
                if await self._sweep():
                    self._due.set()
            await asyncio.sleep(PAUSE_S)

    async def _sweep(self) -> bool:
        """Do one batch of each kind of work, and return whether there may be more."""
        removed = 0
        with contextlib.suppress(UnavailableError):  # On a full disk this fails, and the purges below make room.
            removed = await self._store.call(ContextStore.remove_expired, self._tokenizer_hash, self.holders())
            await self._purge_what_requests_rewrote()
        return await self._send_purges() >= PURGES_PER_MESSAGE or removed > 0

    async def _purge_what_requests_rewrote(self) -> None:
        """A request that read a version before its removal can reach a worker after the purge, and cache it again.

        So a version is watched until the store has confirmed, after its last request here ended, that it is current.
        """
        while self._abandoned:
            await self._purge_again(self._abandoned[0])
            del self._abandoned[0]
        if not (watched := dict(self._reads)):
            return
        ended = {key: read.ended for key, read in watched.items()}
        for key in await self._store.call(ContextStore.outdated_among, list(watched)):
            await self._purge_again(watched[key])
        for key, read in watched.items():
            if not read.running and read.ended == ended[key]:
                del self._reads[key]

    async def _purge_again(self, read: _Read) -> None:
        await self._store.call(ContextStore.purge_again, read.owner, read.version, list(read.models), self.holders())

    async def _send_purges(self, identifier: str | None = None) -> int:
        """Send this service's workers their pending purges, and return how many were done."""
        present = self._present()
        pending = await self._store.call(ContextStore.pending_purges, list(present), identifier)

        async def send(holder: str) -> list[Purge]:
            purges = [purge for purge in pending if purge.holder == holder]
            keys = [purge.key for purge in purges]
            reply = await present[holder].query(partial(messages.Purge, keys=keys), PURGE_TIMEOUT_S)
            return purges if reply and not reply.problem else []

        results = await asyncio.gather(*map(send, {purge.holder for purge in pending}))
        if done := [purge for purges in results for purge in purges]:
            await self._store.call(ContextStore.finish_purges, done)
        return len(done)

    async def _others_have_yet_to_purge(self, identifier: str) -> bool:
        seen = await self._store.call(ContextStore.holders_seen_within, RECENTLY_SEEN_S)
        others = set(seen).difference(map(_holder_name, self._registry.workers.values()))
        return bool(others and await self._store.call(ContextStore.pending_purges, list(others), identifier))

    def _present(self) -> dict[str, WorkerClient]:
        return {_holder_name(worker): worker for worker in self._registry.workers.values() if worker.alive}


def _holder_name(worker: WorkerClient) -> str:
    """Name a holder. A disk cache outlasts its process and has one owner at a time, so it takes the worker's name."""
    return worker.id if "disk" in worker.tier_costs else f"{IN_MEMORY}{worker.info.peer.boot_id}"
