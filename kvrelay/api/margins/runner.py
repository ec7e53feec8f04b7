"""Prefills a document a segment at a time. Each segment's note is decoded while the next segment is prefilled."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Collection
from contextlib import closing

from kvrelay.api.answer import Answer
from kvrelay.api.margins.prompts import Prompts
from kvrelay.api.output_buffer import join_chunks
from kvrelay.api.request import Options, Prompt, Request
from kvrelay.cache.keys import BLOCK_TOKENS
from kvrelay.protocol.job import Fork
from kvrelay.results import Chunk, MarginNote

NOTES_AT_ONCE = 4
"""Prefill pauses while this many notes have yet to be sent."""


class MarginsRunner:
    """Runs each note, verdict and answer as an ordinary request, which is routed, cached and recovered as usual."""

    def __init__(
        self,
        prompts: Prompts,
        options: Options,
        note_tokens: int,
        special_tokens: Collection[int],
        begin: Callable[[Request], Awaitable[Answer]],
    ) -> None:
        self._prompts = prompts
        self._options = options
        self._special_tokens = special_tokens
        self._begin = begin
        routing = options.model_dump(include={"route", "restore", "codec", "cache_salt", "priority"})
        self._for_note = Options(max_tokens=note_tokens, temperature=0.0, **routing)
        either = {prompts.yes: 100.0, prompts.no: 100.0}
        self._for_verdict = Options(
            max_tokens=1, temperature=0.0, repetition_penalty=1.0, logit_bias=either, cache_salt=options.cache_salt
        )

    async def run(self) -> AsyncGenerator[MarginNote | Chunk, None]:
        """Yield each note in order, and then the answer. Closing the generator stops all work."""
        segments = len(self._prompts.ends)
        writing: list[asyncio.Task[MarginNote]] = []
        kept = []
        prefilled = [asyncio.Event() for _ in range(segments)]
        try:
            for segment in range(segments):
                while len(writing) < min(segment + NOTES_AT_ONCE, segments):
                    writing.append(asyncio.create_task(self._write_note(len(writing), prefilled)))
                note = await writing[segment]
                if note.relevant:
                    kept.append(self._without_special(note.token_ids))
                yield note
        finally:
            for task in writing:
                task.cancel()
            await asyncio.gather(*writing, return_exceptions=True)
        prompt = await asyncio.to_thread(self._prompts.for_answer, kept)
        request = Request(
            [Prompt("document", prompt)], self._options, fork=self._fork(segments), templated=self._prompts.templated
        )
        with closing(await self._begin(request)) as answer:
            async for chunk in answer:
                yield chunk

    async def _write_note(self, segment: int, prefilled: list[asyncio.Event]) -> MarginNote:
        prompts = self._prompts
        chunks = []
        if segment:
            await prefilled[segment - 1].wait()
        request = Request([Prompt("document", prompts.for_note(segment))], self._for_note, fork=self._fork(segment))
        with closing(await self._begin(request)) as answer:
            async for chunk in answer:
                prefilled[segment].set()
                chunks.append(chunk)
        whole = join_chunks(chunks)
        assert chunk.usage and chunk.report
        return MarginNote(
            index=segment,
            segment_count=len(prompts.ends),
            tokens_read=prompts.ends[segment],
            document_tokens=len(prompts.document),
            text=whole.text.strip(),
            token_ids=whole.token_ids,
            relevant=bool(whole.text.strip()) and await self._is_relevant(whole.token_ids),
            usage=chunk.usage,
            report=chunk.report,
        )

    async def _is_relevant(self, note: tuple[int, ...]) -> bool:
        prompt = Prompt("question", await asyncio.to_thread(self._prompts.for_verdict, self._without_special(note)))
        with closing(await self._begin(Request([prompt], self._for_verdict))) as verdict:
            return (await verdict.whole()).choices[0].token_ids == (self._prompts.yes,)

    def _without_special(self, note: tuple[int, ...]) -> list[int]:
        return [token for token in note if token not in self._special_tokens]

    def _fork(self, segment: int) -> Fork:
        """Return where a segment's prompt diverges from its neighbours'. The answer counts as one more segment."""
        prompts = self._prompts
        next_block = prompts.parting(segment) // BLOCK_TOKENS if segment < len(prompts.ends) else 0
        if not segment:
            return Fork(next_block=next_block)
        block = prompts.parting(segment - 1) // BLOCK_TOKENS
        earlier = prompts.for_note(segment - 1)[block * BLOCK_TOKENS : (block + 1) * BLOCK_TOKENS]
        return Fork(block, earlier, next_block)
