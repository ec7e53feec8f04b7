"""A gateway's part in named contexts: it asks the store, and has workers forget the state of those that have gone."""

import asyncio
import contextlib
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial
from typing import Concatenate, NamedTuple

from kvrelay.api.request import ContextOptions, Message, Prompt
from kvrelay.api.vocabulary import Vocabulary
from kvrelay.cluster import messages
from kvrelay.cluster.context_store import Content, ContextStore, Holders, Owner, Purge
from kvrelay.cluster.gateway import Gateway
from kvrelay.cluster.messages import Directory, P, Result
from kvrelay.errors import UnavailableError
from kvrelay.results import Context
from kvrelay.settings import Settings

SWEEP_EVERY_S = 2.0
PURGE_S = 10.0


class Building(NamedTuple):
    tokens_done: int
    tokens: int


class Contexts:
    def __init__(self, settings: Settings, vocabulary: Vocabulary, gateway: Gateway, directory: Directory) -> None:
        self._quota = settings.context_quota
        self._vocabulary = vocabulary
        self._membership = gateway.membership
        self._directory = directory
        self._uses: Counter[str] = Counter()

    async def check(self, prompt: Prompt, limit: int, tenant: str) -> Content:
        """Everything that can be known before its state is computed."""

        def run() -> Content:
            tokens = self._vocabulary.encode(prompt, limit, closing=False)
            self._directory.contexts(
                ContextStore.check_quota, self._owner(tenant), len(tokens), self._quota, prompt.field
            )
            return Content(
                tokens, [m.model_dump(exclude_none=True) for m in prompt.content if isinstance(m, Message)] or None
            )

        return await asyncio.to_thread(run)

    async def add(self, content: Content, options: ContextOptions, field: str, tenant: str, version: str) -> Context:
        """`version` is of the weights that its state was computed with."""
        described = (self._owner(tenant), options.name, content, options.ttl_seconds)
        return await self._ask(ContextStore.add, *described, self._quota, field, self._update(version))

    async def read(self, identifier: str, tenant: str, version: str) -> Content:
        return await self._ask(ContextStore.read, self._owner(tenant), identifier, self._update(version))

    async def describe(self, tenant: str, identifier: str | None = None) -> list[Context]:
        return await self._ask(ContextStore.describe, self._owner(tenant), identifier)

    async def extend(self, identifier: str, ttl_s: int, tenant: str) -> Context:
        return await self._ask(ContextStore.extend, self._owner(tenant), identifier, ttl_s)

    async def delete(self, identifier: str, tenant: str) -> None:
        """Workers that are up have forgotten its state when this returns, and others will when they are back."""
        await self._ask(ContextStore.delete, self._owner(tenant), identifier, self._holders())
        await self._sweep()

    def count_use(self, identifier: str | None, change: int) -> None:
        if identifier:
            self._uses[identifier] += change
            if not self._uses[identifier]:
                del self._uses[identifier]

    async def keep_sweeping(self) -> None:
        while True:
            await asyncio.sleep(SWEEP_EVERY_S)
            await self._sweep()

    async def _sweep(self) -> None:
        with contextlib.suppress(UnavailableError):  # the store remembers what is left to do
            vocabulary, holders, by_worker = self._vocabulary.fingerprint, self._holders(), defaultdict(list)
            for purge in await self._ask(ContextStore.sweep, vocabulary, holders, []):
                by_worker[purge.worker].append(purge)
            results = await asyncio.gather(*(self._purge(*item) for item in by_worker.items()))
            if done := [purge for purges in results for purge in purges]:
                await self._ask(ContextStore.sweep, vocabulary, holders, done)

    async def _purge(self, worker: str, purges: list[Purge]) -> list[Purge]:
        """Those that are done for good. A request that has yet to reach the worker would write the state again."""
        final = [purge for purge in purges if purge.context not in self._uses]
        member = self._membership.members.get(worker)
        told = member and await member.ask(partial(messages.Purge, keys=[purge.key for purge in purges]), PURGE_S)
        return final if told else []

    async def _ask(
        self, method: Callable[Concatenate[ContextStore, P], Result], *args: P.args, **kwargs: P.kwargs
    ) -> Result:
        return await asyncio.to_thread(lambda: self._directory.contexts(method, *args, **kwargs))

    def _owner(self, tenant: str) -> Owner:
        return Owner(tenant, self._vocabulary.fingerprint)

    def _holders(self) -> Holders:
        return Holders(self._membership.cache_name(), self._membership.names)

    def _update(self, version: str) -> str | None:
        return None if (name := self._membership.cache_name(version)) == self._membership.cache_name() else name
