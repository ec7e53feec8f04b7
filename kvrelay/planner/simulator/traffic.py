"""A trace's requests, with cache keys in place of tokens."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import NamedTuple

from kvrelay.bench.load.workload import Request
from kvrelay.cache.keys import BLOCK_TOKENS

BLOCKS_PER_PROMPT = 16
REORDER_PLACES = 32
KEY_END = b"\0"
"""`state_key` changes a key's last byte, so that byte must not be what tells two blocks apart."""


class Arrival(NamedTuple):
    at_s: float
    prompt_tokens: int
    output_tokens: int
    keys: list[bytes]
    """These are the keys of the prompt's first blocks, short of its last token. No other prompt shares the rest."""
    reusable_tokens: int
    """Earlier requests had this much of the prompt."""


@dataclass(frozen=True)
class Traffic:
    """The simulator's blocks may be larger than the server's, since a trace tells of sharing no more finely."""

    arrivals: list[Arrival]
    block_tokens: int

    @property
    def per_s(self) -> float:
        """The arrival rate, which is 0 if all requests come at once."""
        span_s = self.arrivals[-1].at_s
        return (len(self.arrivals) - 1) / span_s if span_s else 0.0

    @property
    def reusable_share(self) -> float:
        return sum(a.reusable_tokens for a in self.arrivals) / sum(a.prompt_tokens for a in self.arrivals)

    def reordered(self, seed: int) -> "Traffic":
        """Return equally likely traffic: the same arrival times, with neighbouring requests in another order."""
        draw = random.Random(seed)
        order = sorted(range(len(self.arrivals)), key=lambda place: place + draw.uniform(0, REORDER_PLACES))
        moved = (self.arrivals[place]._replace(at_s=at.at_s) for place, at in zip(order, self.arrivals, strict=True))
        return replace(self, arrivals=list(moved))


def paged(requests: Sequence[Request]) -> Traffic:
    named = max(request.block_tokens if request.block_ids else 0 for request in requests)
    # A scaled trace's blocks may end inside the pool's, and then only the pool's own size loses no sharing.
    coarse = (named if named % BLOCK_TOKENS == 0 else 0) if named else _small_beside(requests)
    block_tokens = max(BLOCK_TOKENS, int(coarse) // BLOCK_TOKENS * BLOCK_TOKENS)
    known: dict[tuple[bytes, tuple[int, ...]], bytes] = {}
    arrivals = []
    for request in requests:
        keys, key, earlier = [], b"", len(known)
        for start in range(0, request.prompt_tokens - block_tokens, block_tokens):
            first, last = (
                int((place + 0.5) / (request.block_tokens or 1)) for place in (start, start + block_tokens - 1)
            )
            if last >= len(request.block_ids):
                break
            key = known.setdefault((key, request.block_ids[first : last + 1]), len(known).to_bytes(5) + KEY_END)
            keys.append(key)
        reusable = (len(keys) - (len(known) - earlier)) * block_tokens
        arrivals.append(Arrival(request.at_s, request.prompt_tokens, request.output_tokens, keys, reusable))
    return Traffic(arrivals, block_tokens)


def _small_beside(requests: Sequence[Request]) -> float:
    return fmean(request.prompt_tokens for request in requests) / BLOCKS_PER_PROMPT
