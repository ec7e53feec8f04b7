"""The operations on named contexts, which gRPC and HTTP share."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from functools import partial
from typing import Any, NamedTuple

from kvrelay.api.auth import Caller
from kvrelay.api.limits.inputs import InputLimiter
from kvrelay.api.request import ContextOptions
from kvrelay.api.tokenization.tokenizer import Tokenizer
from kvrelay.errors import InvalidRequestError
from kvrelay.gateway.contexts.purger import ContextPurger
from kvrelay.gateway.contexts.store import Content, ContextStore, Owner
from kvrelay.gateway.contexts.store_client import StoreClient
from kvrelay.gateway.directory import Directory
from kvrelay.gateway.gateway import Gateway
from kvrelay.results import Context, ContextUsage
from kvrelay.settings import Settings

CONTEXTS_PER_TURN = 1000
RENDERED_KEPT = 100_000


class ContextProgress(NamedTuple):
    tokens_done: int
    tokens: int


class Contexts:
    def __init__(
        self, settings: Settings, tokenizer: Tokenizer, gateway: Gateway, directory: Directory, inputs: InputLimiter
    ) -> None:
        self.store = StoreClient(directory)
        self._quota = settings.context_quota
        self._tokenizer = tokenizer
        self._inputs = inputs
        self._rendered: set[str] = set()
        """The ids of contexts whose tokens under this gateway's chat template are known to be in the store."""
        self.purger = ContextPurger(self.store, gateway.registry, tokenizer.fingerprint, settings.disk_cache > 0)

    async def check_quota(self, content: Content, field: str, tenant: str) -> None:
        """Refuse a new context that is over the quota, before its KV cache is computed."""
        await self.store.call(ContextStore.check_quota, self._owner(tenant), content, self._quota, field)

    async def add(self, content: Content, options: ContextOptions, field: str, tenant: str, version: str) -> Context:
        """Store a context. `version` names the weights that computed its KV cache."""
        described = (self._owner(tenant), options.name, content, options.ttl_seconds)
        context = await self.store.call(ContextStore.add, *described, self._quota, field, self.purger.holders(version))
        self._note_rendered(context.id)
        return context

    async def read(self, identifier: str, tenant: str, version: str) -> Content:
        """Return the content for a request, which must be counted by `purger.count_request` until it ends."""
        owner, holders = self._owner(tenant), self.purger.holders(version)
        content = await self.store.call(ContextStore.read, owner, identifier, holders)
        content = await self._render_again(identifier, content, tenant)
        self.purger.note_read(owner, identifier, content, holders.model)
        return content

    async def describe(self, caller: Caller, identifier: str | None = None) -> list[Context]:
        return await self.store.call(ContextStore.describe, self._managing_owner(caller), identifier)

    async def usage(self, caller: Caller) -> list[ContextUsage]:
        return await self.store.call(ContextStore.usage, self._managing_owner(caller), self._quota)

    async def extend(self, identifier: str, ttl_s: int, caller: Caller) -> Context:
        return await self.store.call(ContextStore.extend, self._managing_owner(caller), identifier, ttl_s)

    async def delete(self, identifier: str, caller: Caller) -> None:
        """Delete a context. Live workers purge its KV cache before this returns, and others when they reconnect."""
        owner, holders = self._managing_owner(caller), self.purger.holders()
        if identifier not in self._rendered:
            with contextlib.suppress(InvalidRequestError):  # A context of another tokenizer cannot be read.
                content = await self.store.call(ContextStore.read, owner, identifier, holders)
                await self._render_again(identifier, content, caller.tenant)
        await self.store.call(ContextStore.delete, owner, identifier, holders)
        await self.purger.purge_now(identifier)

    async def _render_again(self, identifier: str, content: Content, tenant: str) -> Content:
        """Render stored messages with the current chat template, so that the store can charge and purge that prefix.

        The stored tokens may come from another template, or may lack a system message that the template holds back.
        """
        if not content.messages or identifier in self._rendered:
            return content
        limit = self._tokenizer.max_positions
        size = sum(map(_characters, content.messages))
        render = partial(self._tokenizer.conversation_prefix, content.messages, limit, content.created_at)
        with contextlib.suppress(InvalidRequestError):  # The question itself is then refused.
            tokens = await self._inputs.run(tenant, size, render)
            if tokens not in (content.tokens, content.chat_tokens):
                content = content._replace(chat_tokens=tokens)
                await self.store.call(ContextStore.add_chat_tokens, identifier, tokens)
        self._note_rendered(identifier)
        return content

    def _note_rendered(self, identifier: str) -> None:
        if len(self._rendered) >= RENDERED_KEPT:
            self._rendered.clear()
        self._rendered.add(identifier)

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
