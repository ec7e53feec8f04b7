"""A gateway's calls to the store of contexts, which gRPC and HTTP share."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

from kvrelay.api.auth import Caller
from kvrelay.api.limits.inputs import InputLimiter
from kvrelay.api.request import ContextOptions
from kvrelay.api.tokenization.tokenizer import Tokenizer
from kvrelay.errors import InvalidRequestError, invalid
from kvrelay.gateway.contexts.content import Version
from kvrelay.gateway.contexts.purger import ContextPurger
from kvrelay.gateway.contexts.rows import Owner
from kvrelay.gateway.contexts.store import ContextStore, Write
from kvrelay.gateway.contexts.store_client import StoreClient
from kvrelay.gateway.directory import Directory
from kvrelay.gateway.gateway import Gateway
from kvrelay.results import Context, ContextUsage
from kvrelay.routing.costs import StateSizes
from kvrelay.settings import Settings

CONTEXTS_PER_TURN = 1000
RENDERED_KEPT = 100_000


class Contexts:
    """A `reference` is a context's id or name, and `weights` is the version of the weights that a call runs on."""

    def __init__(
        self, settings: Settings, tokenizer: Tokenizer, gateway: Gateway, directory: Directory, inputs: InputLimiter
    ) -> None:
        self.store = StoreClient(directory)
        self._quota = settings.context_quota
        self._tokenizer = tokenizer
        self._inputs = inputs
        self._registry = gateway.registry
        self._rendered: set[tuple[str, int]] = set()
        """The store is known to have these versions' tokens under this gateway's chat template."""
        self._change_locks: WeakValueDictionary[tuple[str, str], asyncio.Lock] = WeakValueDictionary()
        self.purger = ContextPurger(self.store, gateway.registry, tokenizer.fingerprint, settings.disk_cache > 0)

    @property
    def has_prefill_worker(self) -> bool:
        return any(worker.role == "prefill" for worker in self._registry.available)

    def check_can_compact(self, field: str) -> None:
        for worker in self._registry.workers.values():
            if reason := worker.info.cannot_compact:
                raise invalid(field, f"this server's model cannot serve a compacted context, because {reason}")

    def change_lock(self, reference: str, tenant: str) -> asyncio.Lock:
        """This gateway's changes to a context take turns, which saves work. Only the store makes them safe."""
        return self._change_locks.setdefault((tenant, reference), asyncio.Lock())

    def write_of(self, version: Version, field: str, tenant: str) -> Write:
        return Write(self._owner(tenant), version, self._quota, field)

    async def check(self, write: Write, name: str = "") -> None:
        await self.store.call(ContextStore.check, write, name)

    async def add(self, write: Write, options: ContextOptions, weights: str) -> Context:
        arguments = (write, options.name, options.ttl_seconds, self.purger.holders(weights), self._sizes)
        context = await self.store.call(ContextStore.add, *arguments)
        self._note_rendered(context.id, context.version)
        return context

    async def change(self, write: Write, previous: int, weights: str) -> Context | None:
        """Store a context's next version, and purge what only the last had. Return None if another came first."""
        holders = self.purger.holders(weights)
        if context := await self.store.call(ContextStore.change, write, previous, holders, self._sizes):
            self._note_rendered(context.id, context.version)
            await self.purger.purge_now(context.id)
        return context

    def abandon(self, write: Write, weights: str) -> None:
        self.purger.abandon(write.owner, write.version, self._registry.cache_name(weights))

    async def read(
        self, reference: str, tenant: str, weights: str, held: contextlib.ExitStack | None, adapter: str = ""
    ) -> Version:
        """Return a context's current version. A request on it passes `held`, and closes that when it has ended."""
        owner, holders = self._owner(tenant), self.purger.holders(weights, adapter)
        version = await self.store.call(ContextStore.read, owner, reference, holders)
        if version.content.compaction and adapter:
            raise invalid("context", "is compacted for the base model, so a LoRA adapter cannot use it")
        if version.content.compaction:
            self.check_can_compact("context")
        version = await self._render_again(version, tenant)
        if held:
            held.enter_context(self.purger.watching(owner, version, holders.model))
        return version

    async def describe(self, caller: Caller, reference: str | None = None) -> list[Context]:
        return await self.store.call(ContextStore.describe, self._managing_owner(caller), reference, self._sizes)

    async def usage(self, caller: Caller) -> list[ContextUsage]:
        return await self.store.call(ContextStore.usage, self._managing_owner(caller), self._quota)

    async def extend(self, reference: str, ttl_s: int, caller: Caller) -> Context:
        owner = self._managing_owner(caller)
        return await self.store.call(ContextStore.extend, owner, reference, ttl_s, self._sizes)

    async def delete(self, reference: str, caller: Caller) -> str:
        """Delete a context, and return its id. Live workers purge its KV cache first, and others as they reconnect."""
        owner, holders = self._managing_owner(caller), self.purger.holders()
        [context] = await self.describe(caller, reference)
        if (context.id, context.version) not in self._rendered and not context.other_tokenizer:
            version = await self.store.call(ContextStore.read, owner, context.id, holders)
            await self._render_again(version, caller.tenant)
        await self.store.call(ContextStore.delete, owner, context.id, holders)
        await self.purger.purge_now(context.id)
        return context.id

    @property
    def _sizes(self) -> StateSizes | None:
        return self._registry.first.sizes if self._registry.first else None

    async def _render_again(self, version: Version, tenant: str) -> Version:
        """Render stored messages with the current chat template, so that the store can charge and purge that prefix.

        The stored tokens may come from another template, or may lack a system message that the template holds back.
        """
        identifier, number, content = version
        if not content.messages or (identifier, number) in self._rendered:
            return version
        limit = self._tokenizer.max_positions
        size = sum(map(_characters, content.messages))
        render = partial(self._tokenizer.conversation_prefix, content.messages, limit, content.created_at)
        with contextlib.suppress(InvalidRequestError):  # The question itself is then refused.
            tokens = await self._inputs.run(tenant, size, render)
            if tokens not in (content.tokens, content.chat_tokens):
                version = version._replace(content=content._replace(chat_tokens=tokens))
                await self.store.call(ContextStore.add_chat_tokens, version)
        self._note_rendered(identifier, number)
        return version

    def _note_rendered(self, identifier: str, number: int) -> None:
        if len(self._rendered) >= RENDERED_KEPT:
            self._rendered.clear()
        self._rendered.add((identifier, number))

    def _owner(self, tenant: str) -> Owner:
        return Owner(tenant, self._tokenizer.fingerprint)

    def _managing_owner(self, caller: Caller) -> Owner:
        """Return the owner for listing, extending and deleting. Only there does an operator reach other tenants."""
        return Owner(caller.tenant, self._tokenizer.fingerprint, caller.is_operator)


def _characters(message: dict[str, Any]) -> int:
    arguments = sum(len(call["arguments"]) for call in message.get("tool_calls", ()))
    return len(message["content"]) + len(message.get("reasoning", "")) + arguments


async def in_parts(contexts: list[Context]) -> AsyncIterator[list[Context]]:
    """Let the event loop run between the parts of a long list, so that converting it pauses no stream."""
    for start in range(0, len(contexts), CONTEXTS_PER_TURN):
        yield contexts[start : start + CONTEXTS_PER_TURN]
        await asyncio.sleep(0)
