"""A request that is being answered: runs its choices, and merges their chunks into one stream."""

import asyncio
import logging
import secrets
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass, replace

from msgspec.structs import replace as replace_fields

from kvrelay.api.text import ChoiceText
from kvrelay.api.vocabulary import Vocabulary
from kvrelay.cluster.gateway import Gateway
from kvrelay.cluster.journey import Journey
from kvrelay.engine.job import Job, Sampled, Sampling
from kvrelay.errors import KvrelayError
from kvrelay.results import Choice, Chunk, Codec, Completion, Route, Usage, Way

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Order:
    """A valid request, in tokens."""

    prompts: Sequence[tuple[list[int], Sampling]]
    n: int
    stop: Sequence[str]
    route: Route | None
    way: Way
    codec: Codec


class Answer:
    """Work starts at once and goes on whether or not anyone reads, until the answer ends or is closed."""

    def __init__(
        self, order: Order, gateway: Gateway, vocabulary: Vocabulary, on_close: Callable[["Answer"], None]
    ) -> None:
        self.id = secrets.token_hex(12)
        self.prompt_tokens = sum(len(prompt) for prompt, _ in order.prompts)
        self._order = order
        self._router = gateway.router
        self._vocabulary = vocabulary
        self._chunks: asyncio.Queue[Chunk | KvrelayError] = asyncio.Queue()
        self._unfinished = len(order.prompts) * order.n
        self._generated = 0
        self._first_journeys: list[Journey] = []
        self.finished = asyncio.create_task(self._run())
        self.finished.add_done_callback(lambda _: on_close(self))

    async def __aiter__(self) -> AsyncIterator[Chunk]:
        while True:
            chunk = await self._chunks.get()
            if isinstance(chunk, KvrelayError):
                raise chunk
            yield chunk
            if chunk.report:
                return

    async def whole(self) -> Completion:
        parts: list[list[Chunk]] = [[] for _ in range(len(self._order.prompts) * self._order.n)]
        async for chunk in self:
            parts[chunk.index].append(chunk)
        assert chunk.usage and chunk.report
        return Completion(choices=tuple(map(_joined, parts)), usage=chunk.usage, report=chunk.report)

    def close(self, error: KvrelayError | None = None) -> None:
        """Stop all work. Whoever is still reading gets `error`."""
        if self.finished.cancel():
            self._chunks.put_nowait(error or KvrelayError("the request was cancelled"))

    async def _run(self) -> None:
        try:
            async with asyncio.TaskGroup() as choices:
                for number in range(len(self._order.prompts)):
                    choices.create_task(self._first_choice(number, choices))
        except* KvrelayError as errors:
            self._chunks.put_nowait(errors.exceptions[0])  # type: ignore[arg-type]
        except* Exception as errors:
            log.exception("Request %s failed", self.id)
            self._chunks.put_nowait(KvrelayError(f"internal error: {errors.exceptions[0]!r}"))

    async def _first_choice(self, number: int, choices: asyncio.TaskGroup) -> None:
        job = self._job(number, 0)
        journey = self._router.begin(job, self._order.route)
        self._first_journeys.append(journey)
        for choice in range(1, self._order.n):
            choices.create_task(self._later_choice(number, choice, journey))
        await self._follow(journey, job, number * self._order.n)

    async def _later_choice(self, number: int, choice: int, first: Journey) -> None:
        """Waiting for the first choice means that the prompt is computed, and moved, once."""
        job = self._job(number, choice)
        holder = await asyncio.shield(first.holder)
        journey = self._router.begin_beside(job, holder) if holder else self._router.begin(job, self._order.route)
        await self._follow(journey, job, number * self._order.n + choice)

    def _job(self, number: int, choice: int) -> Job:
        prompt, sampling = self._order.prompts[number]
        return Job(
            f"{self.id}-{number}-{choice}",
            prompt,
            replace_fields(sampling, choice=choice),
            way=self._order.way,
            codec=self._order.codec,
        )

    async def _follow(self, journey: Journey, job: Job, index: int) -> None:
        length = 0

        def deliver(sampled: Sampled) -> bool:
            nonlocal length
            length += 1
            self._generated += 1
            chunk = text.push(sampled)
            if chunk:
                self._publish(chunk)
            return not (chunk and chunk.finish_reason)

        try:
            text = ChoiceText(index, self._vocabulary, job.prompt, self._order.stop)
            await journey.run(deliver)
            self._router.note_length(job, length)
        finally:
            journey.close()

    def _publish(self, chunk: Chunk) -> None:
        self._unfinished -= chunk.finish_reason is not None
        if not self._unfinished:
            usage = Usage(
                prompt_tokens=self.prompt_tokens,
                completion_tokens=self._generated,
                cached_tokens=sum(journey.record.cached_tokens for journey in self._first_journeys),
            )
            chunk = replace(chunk, usage=usage, report=self._first_journeys[0].record.report())
        self._chunks.put_nowait(chunk)


def _joined(chunks: list[Chunk]) -> Choice:
    return Choice(
        index=chunks[0].index,
        text="".join(chunk.text for chunk in chunks),
        token_ids=tuple(token for chunk in chunks for token in chunk.token_ids),
        logprobs=tuple(logprob for chunk in chunks for logprob in chunk.logprobs),
        finish_reason=chunks[-1].finish_reason,
    )
