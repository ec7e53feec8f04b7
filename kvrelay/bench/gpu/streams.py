"""Measures TPOT of sampled requests through the gRPC API, starting once all of them have finished prefill."""

import asyncio
import random
import time
from contextlib import aclosing
from dataclasses import dataclass
from statistics import median
from typing import NamedTuple

from kvrelay import AsyncClient
from kvrelay.bench.gpu.floor import MemoryFloor
from kvrelay.bench.gpu.stage import Report

TEMPERATURE = 1.0
IDLE_POLL_S = 0.1


class Load(NamedTuple):
    stream_counts: tuple[int, ...]
    vocab_size: int
    prompt_tokens: int
    answer_tokens: int
    timed_tokens: int
    must_overlap: bool
    """Whether the stage fails if a stream ends before the last one begins. With a tiny model that can always happen."""


@dataclass
class _StreamTiming:
    last_token_at: float
    tokens: int = 0
    timed_from: float = 0.0
    untimed_tokens: int = 0

    @property
    def timed_tokens(self) -> int:
        return self.tokens - self.untimed_tokens


def time_streams(address: str, load: Load, floor: MemoryFloor, report: Report) -> None:
    async def run() -> None:
        async with AsyncClient(address) as client:
            for count in load.stream_counts:
                streams = await _run_streams(client, load, count)
                tpot_s = median((stream.last_token_at - stream.timed_from) / stream.timed_tokens for stream in streams)
                context_tokens = sum(load.prompt_tokens + (s.untimed_tokens + s.tokens) / 2 for s in streams)
                overlapping = sum(stream.untimed_tokens > 0 for stream in streams)
                report(
                    f"{count} streams",
                    ok=overlapping == count or not load.must_overlap,
                    streams=count,
                    overlapping_streams=overlapping,
                    temperature=TEMPERATURE,
                    mean_context_tokens=round(context_tokens / count),
                    tpot_ms=1000 * tpot_s,
                    tokens_per_s=count / tpot_s,
                    memory_floor_ms=1000 * floor.step_s(context_tokens),
                    times_the_floor=tpot_s / floor.step_s(context_tokens),
                )
                while any(worker.requests for worker in (await client.status()).workers):
                    await asyncio.sleep(IDLE_POLL_S)

    asyncio.run(run())


async def _run_streams(client: AsyncClient, load: Load, count: int) -> list[_StreamTiming]:
    """Timing begins when every stream has its first token. All are cancelled once each has had its timed tokens."""
    rng = random.Random(count)
    started_at = time.monotonic()
    streams = [_StreamTiming(last_token_at=started_at, timed_from=started_at) for _ in range(count)]
    not_begun, unfinished = set(range(count)), set(range(count))

    async def read(index: int) -> None:
        stream = streams[index]
        prompt = rng.choices(range(load.vocab_size), k=load.prompt_tokens)
        chunks = client.stream(
            prompt, max_tokens=load.answer_tokens, temperature=TEMPERATURE, seed=index, ignore_eos=True
        )
        async with aclosing(chunks):
            async for chunk in chunks:
                if not chunk.token_ids:
                    continue
                stream.last_token_at = time.monotonic()
                stream.tokens += len(chunk.token_ids)
                if not_begun:
                    not_begun.discard(index)
                    if not not_begun:
                        begin_timing()
                elif stream.timed_tokens >= load.timed_tokens:
                    unfinished.discard(index)
                if not unfinished:
                    return
        unfinished.discard(index)

    def begin_timing() -> None:
        for stream in streams:
            if stream.tokens < load.answer_tokens:
                stream.timed_from, stream.untimed_tokens = stream.last_token_at, stream.tokens

    await asyncio.gather(*map(read, range(count)))
    return streams
