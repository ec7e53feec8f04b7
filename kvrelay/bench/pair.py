"""One worker of each role, a gateway, and a long prompt that is cached on the prefill worker alone."""

import asyncio
import itertools
import random
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass
from functools import partial

from kvrelay.bench.hosts import Host, child
from kvrelay.cache.keys import BLOCK_TOKENS
from kvrelay.errors import SetupError
from kvrelay.gateway.gateway import Gateway
from kvrelay.models.config import read_spec
from kvrelay.models.hub import locate
from kvrelay.protocol import messages
from kvrelay.protocol.job import Job, Sampling
from kvrelay.protocol.messages import WorkerInfo
from kvrelay.results import Codec, Report, RestoreMethod, Route
from kvrelay.transport.handshake import new_secret


@dataclass(frozen=True)
class TimedRequest:
    seconds: float
    """From the request until the decode worker had both the first token and all of the state."""
    report: Report


class WorkerPair:
    def __init__(self, gateway: Gateway, vocab_size: int, prompt_tokens: int) -> None:
        self._random = random.Random(0)
        self._vocab_size = vocab_size
        self.prompt = self.new_prompt(prompt_tokens)
        self.source, self.receiver = gateway.workers["prefill-0"], gateway.workers["decode-0"]
        self._gateway = gateway
        self._numbers = itertools.count()

    async def limit(self, bytes_per_s: float | None) -> None:
        await self.source.call(partial(messages.Reset, link_bytes_per_s=bytes_per_s, evict=False), 60)

    def new_prompt(self, tokens: int) -> list[int]:
        return self._random.choices(range(self._vocab_size), k=tokens)

    async def restore(self, restore_method: RestoreMethod, codec: Codec = "exact") -> TimedRequest:
        await self.receiver.call(partial(messages.Reset, link_bytes_per_s=None, evict=True), 60)
        return await self.send(self.prompt, 2, "remote", restore_method, codec)

    async def send(
        self,
        prompt: list[int],
        tokens: int,
        route: Route | None,
        restore_method: RestoreMethod = "auto",
        codec: Codec = "exact",
    ) -> TimedRequest:
        job = Job(
            str(next(self._numbers)), prompt, Sampling(max_tokens=tokens), restore_method=restore_method, codec=codec
        )
        started, router = time.monotonic(), self._gateway.router
        attempt = router.place(job, router.keys(job), route)
        try:
            await attempt.run(lambda _: True)
        finally:
            attempt.close()
        report = attempt.stats.report()
        return TimedRequest(attempt.stats.first_token_at - started + report.ms.restore / 1000, report)

    @asynccontextmanager
    async def streams(self, count: int) -> AsyncIterator[None]:
        """Keep this many running on the decode worker."""
        running = [asyncio.create_task(self.send(self.new_prompt(8), 3000, "local")) for _ in range(count)]
        await asyncio.sleep(0.5)
        try:
            yield
        finally:
            for stream in running:
                stream.cancel()
            await asyncio.wait(running)


@asynccontextmanager
async def running_pair(
    model: str, tokens: int, hosts: tuple[Host, Host], dtype: str = "auto", spare_tokens: int = 0
) -> AsyncIterator[WorkerPair]:
    folder = locate(model)
    spec = read_spec(folder)
    # One token past a block: a prompt's last block is never reused, and that leaves the source the least to compute.
    length = min(tokens, spec.max_positions - 3) // BLOCK_TOKENS * BLOCK_TOKENS + 1
    if length == 1:
        raise SetupError(f"a prompt of {tokens} tokens has no whole block to restore; use at least {BLOCK_TOKENS}")
    # The pool is large enough that the hidden states fit too, where they are the larger form.
    room = max(1, -(-spec.hidden_size // (2 * spec.kv_heads * spec.head_dim)))
    settings = {"model": str(folder), "dtype": dtype, "pool_tokens": room * (length + 4 * BLOCK_TOKENS) + spare_tokens}
    async with two_workers(hosts, settings) as gateway:
        pair = WorkerPair(gateway, spec.vocab_size, length)
        await pair.restore("hidden")
        yield pair


@asynccontextmanager
async def two_workers(
    hosts: tuple[Host, Host], settings: Mapping[str, object], for_decode: Mapping[str, object] | None = None
) -> AsyncIterator[Gateway]:
    secret = new_secret()
    with (
        child(hosts[0], secret, "worker", role="prefill", settings=settings) as prefill,
        child(hosts[1], secret, "worker", role="decode", settings={**settings, **(for_decode or {})}) as decode,
        closing(Gateway(secret)) as gateway,
    ):
        await gateway.connect([prefill.read(WorkerInfo), decode.read(WorkerInfo)])
        yield gateway
