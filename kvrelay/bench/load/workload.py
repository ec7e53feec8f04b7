"""Describes requests by their lengths and arrival times, and generates random prompts for them."""

import random
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np

DEFAULT_VOCAB_SIZE = 30_000
"""Few models have a smaller vocabulary than this."""


@dataclass(frozen=True)
class Request:
    prompt_tokens: int
    output_tokens: int
    at_s: float = 0.0
    block_ids: tuple[int, ...] = ()
    """These identify the prompt's first blocks. Blocks with one id have the same tokens, and the rest is unique."""
    block_tokens: float = 0.0

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.output_tokens


def scaled(requests: Sequence[Request], length_scale: float, time_scale: float) -> list[Request]:
    """Scale lengths and arrival times. Blocks scale with the prompts, so the shared fraction of each is unchanged."""
    return [
        replace(
            request,
            prompt_tokens=max(1, round(request.prompt_tokens * length_scale)),
            output_tokens=max(1, round(request.output_tokens * length_scale)),
            at_s=request.at_s * time_scale,
            block_tokens=request.block_tokens * length_scale,
        )
        for request in requests
    ]


def poisson(requests: Sequence[Request], per_s: float, seed: int) -> list[Request]:
    """Assign Poisson arrivals whose mean rate is exactly `per_s`. A seed gives the same pattern at every rate."""
    draw = random.Random(seed)
    *times, end = accumulate((draw.expovariate(1) for _ in requests), initial=0.0)
    return [replace(request, at_s=at / end * len(times) / per_s) for request, at in zip(requests, times, strict=True)]


class PromptGenerator:
    """Each instance makes different random prompts, so a run never hits the prefix cache of an earlier run."""

    def __init__(self, vocab_size: int) -> None:
        self._ids = (vocab_size // 10, vocab_size)  # The lowest ids are special tokens and bytes.
        self._salt = secrets.randbits(64)

    def make(self, request: Request) -> list[int]:
        tokens: list[int] = []
        for number, block_id in enumerate(request.block_ids, 1):
            end = min(request.prompt_tokens, round(number * request.block_tokens))
            tokens += self._draw(block_id, end - len(tokens))
        return tokens + self._draw(secrets.randbits(64), request.prompt_tokens - len(tokens))

    def _draw(self, block_id: int, count: int) -> list[int]:
        return list(np.random.default_rng([self._salt, block_id % 2**64]).integers(*self._ids, size=count).tolist())
