"""What both protocols serve: checks a request against the model and the cluster, then starts its answer."""

import asyncio
import secrets
from collections.abc import AsyncGenerator
from contextlib import aclosing

from kvrelay.api.answer import Answer, Order
from kvrelay.api.request import Request, check_choices, check_test_sizes
from kvrelay.api.vocabulary import Vocabulary
from kvrelay.cache.keys import BLOCK_TOKENS
from kvrelay.cluster.gateway import Gateway
from kvrelay.engine.job import Sampling
from kvrelay.errors import UnavailableError, invalid
from kvrelay.results import ClusterStatus, TransferResult


class Service:
    def __init__(self, name: str, vocabulary: Vocabulary, gateway: Gateway, max_model_len: int | None) -> None:
        self.name = name
        self.gateway = gateway
        self.max_model_len = min(max_model_len or vocabulary.max_positions, gateway.pool_tokens)
        self._vocabulary = vocabulary
        self._answers: set[Answer] = set()
        self._closed = False
        self._testing_links = asyncio.Lock()

    @property
    def serving(self) -> bool:
        return self.gateway.serving and not self._closed

    async def answer(self, request: Request) -> Answer:
        """The caller must close the answer. Nothing invalid gets past here to a worker."""
        order = await asyncio.to_thread(self._order, request)
        if not self.serving:
            raise UnavailableError("the server is shutting down" if self._closed else "no worker is running")
        answer = Answer(order, self.gateway, self._vocabulary, on_close=self._answers.discard)
        self._answers.add(answer)
        return answer

    async def status(self) -> ClusterStatus:
        workers, links = await self.gateway.inspect()
        return ClusterStatus(
            model=self.name,
            max_model_len=self.max_model_len,
            block_tokens=BLOCK_TOKENS,
            requests_in_flight=len(self._answers),
            workers=workers,
            links=links,
        )

    async def test_links(self, sizes: list[int]) -> AsyncGenerator[TransferResult, None]:
        check_test_sizes(sizes)
        if sum(member.alive for member in self.gateway.members.values()) < 2:
            raise UnavailableError("a link test needs two workers")
        if self._testing_links.locked():
            raise UnavailableError("a link test is already running")
        async with self._testing_links, aclosing(self.gateway.test_links(sizes)) as results:
            async for result in results:
                yield result

    async def close(self, grace_s: float) -> None:
        """Take no more requests, and end those that are still running after `grace_s`."""
        self._closed = True
        if self._answers:
            await asyncio.wait([answer.finished for answer in self._answers], timeout=grace_s)
        for answer in self._answers:
            answer.close(UnavailableError("the server is shutting down"))

    def _order(self, request: Request) -> Order:
        options = request.options
        check_choices(len(request.prompts), options.n)
        if options.route in ("remote", "stay") and not self.gateway.has_prefill_workers:
            raise invalid("route", f"{options.route} needs a prefill worker, and this server runs with --prefill 0")
        self._vocabulary.check_tokens("stop_token_ids", options.stop_token_ids)
        self._vocabulary.check_tokens("logit_bias", list(options.logit_bias))
        prompts = [self._vocabulary.encode(prompt, self.max_model_len) for prompt in request.prompts]
        return Order(
            prompts=[(prompt, self._sampling(request, len(prompt))) for prompt in prompts],
            n=options.n,
            stop=options.stop,
            way=options.restore,
            codec=options.codec,
            route=None if options.route == "auto" else options.route,
        )

    def _sampling(self, request: Request, prompt_tokens: int) -> Sampling:
        options, room = request.options, self.max_model_len - prompt_tokens
        if options.max_tokens and options.max_tokens > room:
            raise invalid(
                "max_tokens",
                f"{options.max_tokens} after a prompt of {prompt_tokens} tokens exceeds the limit of "
                f"{self.max_model_len} for both together; at most {room} fit",
            )
        end_tokens = frozenset() if options.ignore_eos else self._vocabulary.end_tokens
        return Sampling(
            max_tokens=options.max_tokens or min(room, request.default_max_tokens or room),
            seed=secrets.randbits(64) if options.seed is None else options.seed % 2**64,
            temperature=options.temperature,
            top_k=options.top_k,
            top_p=options.top_p,
            min_p=options.min_p,
            repetition_penalty=options.repetition_penalty,
            presence_penalty=options.presence_penalty,
            frequency_penalty=options.frequency_penalty,
            logit_bias=options.logit_bias,
            stop_tokens=end_tokens.union(options.stop_token_ids, self._vocabulary.special_among(options.stop)),
            logprobs=options.logprobs,
        )
