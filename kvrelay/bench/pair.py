"""A prefill worker, a decode worker and a gateway, with a long prompt that only the prefill worker has cached."""

import itertools
import math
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
    """This is the time from the request until the decode worker had both the first token and the whole KV cache."""
    report: Report


class WorkerPair:
    def __init__(self, gateway: Gateway, vocab_size: int, prompt_tokens: int) -> None:
        self._random = random.Random(0)
        self._vocab_size = vocab_size
        self.prompt = self.new_prompt(prompt_tokens)
        self.source, self.receiver = gateway.workers["prefill-0"], gateway.workers["decode-0"]
        self._gateway = gateway
        self._job_ids = itertools.count()

    async def limit_link(self, bytes_per_s: float | None) -> None:
        await self.source.call(partial(messages.Reset, link_bytes_per_s=bytes_per_s, evict=False), 60)

    def new_prompt(self, tokens: int) -> list[int]:
        return self._random.choices(range(self._vocab_size), k=tokens)

    async def restore(self, restore_method: RestoreMethod, codec: Codec = "exact") -> TimedRequest:
        await self.receiver.call(partial(messages.Reset, link_bytes_per_s=None, evict=True), 60)
        return await self.send(self.prompt, 2, "remote", restore_method, codec)

    async def send(
        self,
        prompt: list[int],
        max_tokens: int,
        route: Route | None,
        restore_method: RestoreMethod = "auto",
        codec: Codec = "exact",
    ) -> TimedRequest:
        sampling = Sampling(max_tokens=max_tokens)
        job = Job(str(next(self._job_ids)), prompt, sampling, restore_method=restore_method, codec=codec)
        started = time.monotonic()
        attempt = self._gateway.router.place(job, self._gateway.router.keys(job), route)
        try:
            await attempt.run(lambda _: True)
        finally:
            attempt.close()
        report = attempt.stats.report()
        return TimedRequest(attempt.stats.first_token_at - started + report.ms.restore / 1000, report)


@asynccontextmanager
async def running_pair(
    model: str, tokens: int, hosts: tuple[Host, Host], dtype: str = "auto", spare_tokens: int = 0
) -> AsyncIterator[WorkerPair]:
    folder = locate(model)
    spec = read_spec(folder)
    # A prompt's last block is always computed. With only one token in it, the prefill worker has the least to do.
    length = min(tokens, spec.max_positions - 3) // BLOCK_TOKENS * BLOCK_TOKENS + 1
    if length == 1:
        raise SetupError(f"a prompt of {tokens} tokens has no whole block to restore; use at least {BLOCK_TOKENS}")
    # The pool must also hold the prompt's hidden states, which on some models are larger than its KV cache.
    pool_factor = math.ceil(spec.hidden_size / (2 * spec.kv_heads * spec.head_dim))
    pool_tokens = pool_factor * (length + 4 * BLOCK_TOKENS) + spare_tokens
    async with two_workers(hosts, {"model": str(folder), "dtype": dtype, "pool_tokens": pool_tokens}) as gateway:
        pair = WorkerPair(gateway, spec.vocab_size, length)
        await pair.restore("hidden")
        yield pair


@asynccontextmanager
async def two_workers(
    hosts: tuple[Host, Host],
    settings: Mapping[str, object],
    decode_settings: Mapping[str, object] | None = None,
    one_host: bool = False,
) -> AsyncIterator[Gateway]:
    secret = new_secret()
    with (
        child(hosts[0], secret, "worker", role="prefill", settings=settings, one_host=one_host) as prefill,
        child(
            hosts[1],
            secret,
            "worker",
            role="decode",
            settings={**settings, **(decode_settings or {})},
            one_host=one_host,
        ) as decode,
        closing(Gateway(secret)) as gateway,
    ):
        await gateway.connect([prefill.read(WorkerInfo), decode.read(WorkerInfo)])
        yield gateway
