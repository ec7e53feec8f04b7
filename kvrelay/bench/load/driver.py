"""The open-loop load generator, which sends each request when it is due and times the response."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field, replace

from kvrelay.bench.load.latency import RequestResult
from kvrelay.bench.load.targets import Target
from kvrelay.bench.load.workload import DEFAULT_VOCAB_SIZE, PromptGenerator, Request
from kvrelay.errors import KvrelayError

WARM_UP = Request(32, 8)
BACKGROUND_REQUEST = Request(32, 2000)
BACKGROUND_STREAMS = 4
STEADY_TOKENS = 8  # A background stream counts as running once it has this many tokens.


@dataclass(frozen=True)
class Run:
    results: list[RequestResult]
    stream_itls_s: list[float] | None = None
    """These are the ITLs of the background streams, if the run had any."""
    stream_errors: list[str] = field(default_factory=list)

    @property
    def seconds(self) -> float:
        """Return the time from the first arrival to the last token."""
        return max((result.request.at_s + result.seconds for result in self.results if result.messages), default=0.0)

    @property
    def errors(self) -> list[str]:
        return [result.error for result in self.results if result.error] + self.stream_errors

    @property
    def error_counts(self) -> dict[str, int]:
        return dict(Counter(self.errors).most_common())


@dataclass(frozen=True)
class Driver:
    target: Target
    vocab_size: int = DEFAULT_VOCAB_SIZE
    timeout_s: float = 600.0
    on_progress: Callable[[int, int], None] = lambda done, total: None

    async def warm_up(self) -> None:
        """Send one request that is not measured. Raise its error, since every other request would fail alike."""
        prompt = PromptGenerator(self.vocab_size).make(WARM_UP)
        result = await self._send(RequestResult(WARM_UP), prompt, time.monotonic())
        if result.error:
            raise KvrelayError(f"a first, short request failed: {result.error}")

    async def replay(
        self,
        requests: Sequence[Request],
        *,
        skip_idle: bool = False,
        should_stop: Callable[[RequestResult], bool] = lambda result: False,
    ) -> Run:
        """Send each request at its arrival time, without waiting for earlier answers.

        With `skip_idle`, the clock jumps to the next arrival whenever no request is in flight. `should_stop` is called
        with each finished request, and ends the run by returning true.
        """
        prompts = PromptGenerator(self.vocab_size)
        began = time.monotonic()
        results: list[RequestResult] = []
        running: set[asyncio.Task[None]] = set()
        idle, ended = asyncio.Event(), asyncio.Event()

        async def send(request: Request, prompt: list[int], due: float) -> None:
            result = await self._send(RequestResult(request), prompt, due)
            results.append(result)
            self.on_progress(len(results), len(requests))
            if should_stop(result) or len(results) == len(requests):
                ended.set()
            if skip_idle and len(results) == len(running):
                idle.set()

        async def arrive() -> None:
            nonlocal began
            for request in requests:
                prompt = prompts.make(request)
                if await _set_within(idle, began + request.at_s - time.monotonic()):
                    began = time.monotonic() - request.at_s
                    idle.clear()
                running.add(tasks.create_task(send(request, prompt, began + request.at_s)))

        async with asyncio.TaskGroup() as tasks:
            arriving = tasks.create_task(arrive())
            await ended.wait()
            for task in (arriving, *running):
                task.cancel()
        return Run(results)

    async def replay_beside_streams(self, requests: Sequence[Request]) -> Run:
        """Start the background streams, and `replay` once they run steadily. A stream that ends is replaced."""
        prompts = PromptGenerator(self.vocab_size)
        opened = time.monotonic()
        streams: list[RequestResult] = []

        async def keep_streaming() -> None:
            while not any(stream.error for stream in streams):
                now = time.monotonic()
                streams.append(stream := RequestResult(replace(BACKGROUND_REQUEST, at_s=now - opened)))
                await self._send(stream, prompts.make(BACKGROUND_REQUEST), now)

        async with asyncio.TaskGroup() as tasks:
            streaming = [tasks.create_task(keep_streaming()) for _ in range(BACKGROUND_STREAMS)]
            while sum(stream.tokens >= STEADY_TOKENS for stream in streams) < BACKGROUND_STREAMS:
                if any(stream.error for stream in streams):
                    break
                await asyncio.sleep(0.05)
            began_s = time.monotonic() - opened
            run = await self.replay(requests)
            ended_s = time.monotonic() - opened
            for task in streaming:
                task.cancel()
        itls = [itl for stream in streams for itl in stream.itls_s(began_s - stream.request.at_s)]
        # A stream that is stalled when the run ends has an ITL that no message has closed yet.
        unfinished = (s for s in streams if 1 < s.tokens < BACKGROUND_REQUEST.output_tokens and not s.error)
        itls += (ended_s - stream.request.at_s - stream.seconds for stream in unfinished)
        return Run(run.results, itls, [stream.error for stream in streams if stream.error])

    async def _send(self, result: RequestResult, prompt: list[int], due: float) -> RequestResult:
        wanted = result.request.output_tokens
        try:
            async with asyncio.timeout(self.timeout_s), aclosing(self.target.stream(prompt, wanted)) as messages:
                async for message in messages:
                    if message.tokens > result.tokens:
                        result.messages.append((time.monotonic() - due, message.tokens))
                    if message.cached_tokens is not None:
                        result.cached_tokens = message.cached_tokens
                    result.report = message.report or result.report
        except KvrelayError as error:
            result.error = str(error)
        except TimeoutError:
            result.error = f"an answer was not complete after {self.timeout_s:g} s; --timeout allows more"
        if result.error is None and result.tokens != wanted:  # Such a time is not comparable between servers.
            needs = "the server must honour ignore_eos, and have room for the whole context"
            result.error = f"an answer had {result.tokens} tokens for {wanted}; {needs}"
        return result


async def _set_within(event: asyncio.Event, seconds: float) -> bool:
    try:
        if seconds > 0:
            await asyncio.wait_for(event.wait(), seconds)
    except TimeoutError:
        return False
    return event.is_set()
