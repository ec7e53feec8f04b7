"""Sends requests when they are due, and times what comes back."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field, replace

from kvrelay.bench.load.latency import RequestResult
from kvrelay.bench.load.targets import Target
from kvrelay.bench.load.workload import VOCABULARY, Prompts, Request
from kvrelay.errors import KvrelayError

WARM_UP = Request(32, 8)
STREAM = Request(32, 2000)
STREAMS = 4
STEADY_TOKENS = 8


@dataclass(frozen=True)
class Run:
    calls: list[RequestResult]
    stream_gaps_s: list[float] | None = None
    """Those of streams that ran beside the calls."""
    stream_errors: list[str] = field(default_factory=list)

    @property
    def seconds(self) -> float:
        """From the first arrival to the last token."""
        return max((call.request.at_s + call.seconds for call in self.calls if call.messages), default=0.0)

    @property
    def errors(self) -> list[str]:
        return [call.error for call in self.calls if call.error] + self.stream_errors

    @property
    def error_counts(self) -> dict[str, int]:
        return dict(Counter(self.errors).most_common())


@dataclass(frozen=True)
class Driver:
    target: Target
    vocabulary: int = VOCABULARY
    timeout_s: float = 600.0
    on_progress: Callable[[int, int], None] = lambda done, total: None

    async def warm_up(self) -> None:
        """One request that is not measured. It raises what every other would have failed with."""
        call = await self._send(RequestResult(WARM_UP), Prompts(self.vocabulary).make(WARM_UP), time.monotonic())
        if call.error:
            raise KvrelayError(f"a first, short request failed: {call.error}")

    async def replay(
        self,
        requests: Sequence[Request],
        *,
        skip_idle: bool = False,
        enough: Callable[[RequestResult], bool] = lambda call: False,
    ) -> Run:
        """Never waits for an answer before sending the next request.

        `skip_idle` moves the clock on to the next arrival whenever nothing is in flight. `enough` is shown each
        finished call, and ends the run by returning true.
        """
        prompts, began = Prompts(self.vocabulary), time.monotonic()
        calls: list[RequestResult] = []
        running: set[asyncio.Task[None]] = set()
        idle, ended = asyncio.Event(), asyncio.Event()

        async def send(request: Request, prompt: list[int], due: float) -> None:
            calls.append(call := await self._send(RequestResult(request), prompt, due))
            self.on_progress(len(calls), len(requests))
            if enough(call) or len(calls) == len(requests):
                ended.set()
            if skip_idle and len(calls) == len(running):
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
        return Run(calls)

    async def beside_streams(self, requests: Sequence[Request]) -> Run:
        """`replay`, begun once some long answers are streaming steadily. One that ends is replaced."""
        prompts, opened = Prompts(self.vocabulary), time.monotonic()
        streams: list[RequestResult] = []

        async def keep_streaming() -> None:
            while not any(stream.error for stream in streams):
                now = time.monotonic()
                streams.append(stream := RequestResult(replace(STREAM, at_s=now - opened)))
                await self._send(stream, prompts.make(STREAM), now)

        async with asyncio.TaskGroup() as tasks:
            streaming = [tasks.create_task(keep_streaming()) for _ in range(STREAMS)]
            while sum(s.tokens >= STEADY_TOKENS for s in streams) < STREAMS and not any(s.error for s in streams):
                await asyncio.sleep(0.05)
            began_s = time.monotonic() - opened
            run = await self.replay(requests)
            ended_s = time.monotonic() - opened
            for task in streaming:
                task.cancel()
        gaps = [gap for stream in streams for gap in stream.gaps_s(began_s - stream.request.at_s)]
        # A stream that is stalled at the end has a gap that no message has closed yet.
        unfinished = (s for s in streams if 1 < s.tokens < STREAM.output_tokens and not s.error)
        gaps += (ended_s - stream.request.at_s - stream.seconds for stream in unfinished)
        return Run(run.calls, gaps, [stream.error for stream in streams if stream.error])

    async def _send(self, call: RequestResult, prompt: list[int], due: float) -> RequestResult:
        wanted = call.request.output_tokens
        try:
            async with asyncio.timeout(self.timeout_s), aclosing(self.target.stream(prompt, wanted)) as messages:
                async for message in messages:
                    if message.tokens > call.tokens:
                        call.messages.append((time.monotonic() - due, message.tokens))
                    if message.cached_tokens is not None:
                        call.cached_tokens = message.cached_tokens
                    call.report = message.report or call.report
        except KvrelayError as error:
            call.error = str(error)
        except TimeoutError:
            call.error = f"an answer was not complete after {self.timeout_s:g} s; --timeout allows more"
        if call.error is None and call.tokens != wanted:  # its time could not be compared with another server's
            needs = "the server must honour ignore_eos, and have room for the whole context"
            call.error = f"an answer had {call.tokens} tokens for {wanted}; {needs}"
        return call


async def _set_within(event: asyncio.Event, seconds: float) -> bool:
    try:
        if seconds > 0:
            await asyncio.wait_for(event.wait(), seconds)
    except TimeoutError:
        return False
    return event.is_set()
