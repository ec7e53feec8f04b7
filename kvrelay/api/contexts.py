"""What callers can do with named contexts, on either protocol."""

import asyncio
from collections.abc import AsyncIterator
from typing import NamedTuple

from kvrelay.api.access import Caller
from kvrelay.api.request import ContextOptions, Prompt
from kvrelay.api.vocabulary import Vocabulary
from kvrelay.cluster.context_purger import ContextPurger
from kvrelay.cluster.context_store import Content, ContextStore, Owner
from kvrelay.cluster.gateway import Gateway
from kvrelay.cluster.messages import Directory
from kvrelay.cluster.store_client import StoreClient
from kvrelay.results import Context, ContextUsage
from kvrelay.settings import Settings

CONTEXTS_PER_TURN = 1000


class Building(NamedTuple):
    tokens_done: int
    tokens: int


class Contexts:
    def __init__(self, settings: Settings, vocabulary: Vocabulary, gateway: Gateway, directory: Directory) -> None:
        self.store = StoreClient(directory)
        self._quota = settings.context_quota
        self._vocabulary = vocabulary
        self._purger = ContextPurger(self.store, gateway.membership, vocabulary.fingerprint, settings.disk_cache > 0)

    async def check(self, prompt: Prompt, limit: int, tenant: str) -> Content:
        """Tokenize a new context, and refuse it before its KV cache is computed if it is over the quota."""
        content = await asyncio.to_thread(self._vocabulary.encode_context, prompt, limit)
        await self.store.call(ContextStore.check_quota, self._owner(tenant), content, self._quota, prompt.field)
        return content

    async def add(self, content: Content, options: ContextOptions, field: str, tenant: str, version: str) -> Context:
        """`version` is of the weights that its state was computed with."""
        described = (self._owner(tenant), options.name, content, options.ttl_seconds)
        return await self.store.call(ContextStore.add, *described, self._quota, field, self._purger.holders(version))

    async def read(self, identifier: str, tenant: str, version: str) -> Content:
        """Return the content for a request, which must be counted by `count_use` until it ends."""
        owner, holders = self._owner(tenant), self._purger.holders(version)
        content = await self.store.call(ContextStore.read, owner, identifier, holders)
        self._purger.note_read(owner, identifier, content, holders.model)
        return content

    async def describe(self, caller: Caller, identifier: str | None = None) -> list[Context]:
        return await self.store.call(ContextStore.describe, self._manager(caller), identifier)

    async def usage(self, caller: Caller) -> list[ContextUsage]:
        return await self.store.call(ContextStore.usage, self._manager(caller), self._quota)

    async def extend(self, identifier: str, ttl_s: int, caller: Caller) -> Context:
        return await self.store.call(ContextStore.extend, self._manager(caller), identifier, ttl_s)

    async def delete(self, identifier: str, caller: Caller) -> None:
        """Workers that are up have forgotten its state when this returns, and others will when they are back."""
        await self.store.call(ContextStore.delete, self._manager(caller), identifier, self._purger.holders())
        await self._purger.purge_now(identifier)

    def count_use(self, identifier: str | None, change: int) -> None:
        if identifier:
            self._purger.count_request(identifier, change)

    async def keep_sweeping(self) -> None:
        await self._purger.run()

    def _owner(self, tenant: str) -> Owner:
        return Owner(tenant, self._vocabulary.fingerprint)

    def _manager(self, caller: Caller) -> Owner:
        """Only listing, extending and deleting reach across tenants. An operator's requests cannot read a tenant's."""
        return Owner(caller.tenant, self._vocabulary.fingerprint, caller.is_operator)


async def in_parts(contexts: list[Context]) -> AsyncIterator[list[Context]]:
    """Let the event loop run between the parts of a long list, so that converting it pauses no stream."""
    for start in range(0, len(contexts), CONTEXTS_PER_TURN):
        yield contexts[start : start + CONTEXTS_PER_TURN]
        await asyncio.sleep(0)
