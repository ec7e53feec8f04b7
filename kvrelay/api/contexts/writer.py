"""Creates and changes contexts. A version's KV cache is computed first, and one transaction then stores it."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing, closing
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from kvrelay.api.answer import Answer
from kvrelay.api.auth import Caller
from kvrelay.api.contexts.encoder import ContextEncoder
from kvrelay.api.contexts.operations import Contexts
from kvrelay.api.limits.inputs import InputLimiter
from kvrelay.api.request import BYTES_PER_TOKEN, ContextOptions, Options, Prompt, ReplaceOptions, Request
from kvrelay.errors import VersionConflictError
from kvrelay.gateway.contexts.content import Version
from kvrelay.gateway.contexts.rows import new_id
from kvrelay.gateway.contexts.store import Write
from kvrelay.results import Context


class ContextProgress(NamedTuple):
    tokens_done: int
    tokens: int


Steps = AsyncGenerator[ContextProgress | Context, None]
"""A creation or a change yields any number of progress reports, and then the stored context."""


@dataclass(frozen=True)
class ContextWriter:
    """This serves one admitted call. `start` runs a request under that admission, on the version `weights`."""

    contexts: Contexts
    encoder: ContextEncoder
    inputs: InputLimiter
    start: Callable[[Request], Awaitable[Answer]]
    caller: Caller
    weights: str

    async def create(self, prompt: Prompt, options: ContextOptions) -> Steps:
        if options.compact:
            self.contexts.check_can_compact("compact")
        identifier, tenant = new_id(), self.caller.tenant
        encode = partial(self.encoder.first, identifier, prompt, options.compact)
        content = await self.inputs.run(tenant, prompt.size, encode)
        write = self.contexts.write_of(Version(identifier, 0, content), prompt.field, tenant)
        await self.contexts.check(write, options.name)
        store = partial(self.contexts.add, options=options, weights=self.weights)
        # Exact blocks that stay are like those of any prompt, and make a second try quick.
        async with aclosing(self._compute_and_store(write, store, keeps_exact=True)) as steps:
            async for step in steps:
                yield step

    async def change(self, reference: str, prompt: Prompt, options: ReplaceOptions) -> Steps:
        """If another gateway's change is stored first, this one starts again from the version that it left."""
        tenant = self.caller.tenant
        async with self.contexts.change_lock(reference, tenant):
            while True:
                reference, number, old = await self.contexts.read(reference, tenant, self.weights, None)
                if options.expected_version not in (None, number):
                    problem = f"is {options.expected_version}, and the context is at version {number}"
                    raise VersionConflictError(f"expected_version: {problem}", "expected_version")
                size = len(old.tokens) * BYTES_PER_TOKEN + prompt.size
                content = await self.inputs.run(tenant, size, partial(self.encoder.after, old, prompt, options))
                if (content.tokens, content.text, content.messages) == (old.tokens, old.text, old.messages):
                    [unchanged] = await self.contexts.describe(self.caller, reference)
                    if unchanged.version != number:
                        continue
                    yield unchanged
                    return
                write = self.contexts.write_of(Version(reference, 0, content), prompt.field, tenant)
                await self.contexts.check(write)
                store = partial(self.contexts.change, previous=number, weights=self.weights)
                async with aclosing(self._compute_and_store(write, store)) as steps:
                    async for step in steps:
                        yield step
                if isinstance(step, Context):
                    return

    async def _compute_and_store(
        self, write: Write, store: Callable[[Write], Awaitable[Context | None]], keeps_exact: bool = False
    ) -> Steps:
        """Yield progress, and then the context unless `store` returns None.

        The KV cache of a version that is not stored is purged, unless it is exact and `keeps_exact` is set.
        """
        content, stored = write.version.content, None
        recipe, total = content.recipe(content.tokens), len(content.tokens)
        # A change that leaves the segments as they are computes only its tail, and need not wait behind other prompts.
        unbuilt = content.compaction if recipe and content.compaction and content.compaction.loss is None else None
        done: asyncio.Queue[int | None] = asyncio.Queue()
        request = Request(
            [Prompt(write.field, content.tokens)],
            Options(max_tokens=1, route="stay" if recipe and self.contexts.has_prefill_worker else "auto"),
            background=unbuilt is not None,
            on_progress=done.put_nowait,
            recipe=recipe,
        )
        try:
            with closing(await self.start(request)) as answer:
                answer.finished.add_done_callback(lambda _: done.put_nowait(None))
                yield ContextProgress(0, total)
                while (tokens := await done.get()) is not None:
                    yield ContextProgress(tokens, total)
                await answer.whole()
            if unbuilt:
                content = content._replace(compaction=unbuilt.measured(answer.segment_losses))
            if stored := await store(write._replace(version=write.version._replace(content=content))):
                yield stored
        finally:
            if not stored and (recipe or not keeps_exact):
                self.contexts.abandon(write, self.weights)
