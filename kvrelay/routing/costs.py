"""The cost model. Every time is a sum of measured prices, each multiplied by an amount of work."""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import mul
from typing import NamedTuple, TypeVar

CHUNK_TOKENS = 256
"""The most prompt tokens in one step on a CPU."""
GPU_CHUNK_TOKENS = 2048
"""A GPU takes as long to read the weights as to compute some hundreds of tokens."""
PIECE_S = 0.04
"""The link time of one piece: long enough to amortize a message's overhead, short enough to notice a change of rate."""


class StepWork(NamedTuple):
    """The amounts that ComputeCosts puts prices on, in its order."""

    steps: float = 0
    tokens: float = 0
    pairs: float = 0
    streams: float = 0
    context: float = 0
    projected: float = 0


class ComputeCosts(NamedTuple):
    step_s: float
    """One pass over the weights."""
    token_s: float
    """A prompt token's linear layers."""
    pair_s: float
    """A prompt token's attention to one earlier token."""
    stream_s: float
    """One more stream in a decode step."""
    context_s: float
    """A stream's attention to one earlier token."""
    project_s: float
    """Rebuilding one token's keys and values from hidden states, in every layer."""
    chunk_tokens: int = CHUNK_TOKENS
    """The most prompt tokens in one step. It is the one field that is no price."""

    def prefill_s(self, start: int, end: int) -> float:
        """Computing these positions with nothing else to do."""
        tokens = end - start
        return -(-tokens // self.chunk_tokens) * self.step_s + tokens * (self.token_s + self.pair_s * (start + end) / 2)

    def relative_cost(self, tokens: int) -> float:
        """Of a prompt's average token, beside its first."""
        return 1 + self.pair_s / self.token_s * tokens / 2

    def decode_s(self, streams: int, context_tokens: int) -> float:
        """One step for `streams` whose contexts add up to `context_tokens`."""
        return self.step_s + streams * self.stream_s + context_tokens * self.context_s


class LinkCosts(NamedTuple):
    message_s: float
    byte_s: float
    receiving_byte_s: float = 0.0
    """What each byte takes from the receiver's computing."""
    kv_share: float = 1.0
    """The part of K and V that the busiest rank sends or receives. It passes 1 where one rank sends several copies."""

    def receiving_share(self) -> float:
        return min(1.0, self.receiving_byte_s / self.byte_s)


UNMEASURED_LINK = LinkCosts(message_s=1e-3, byte_s=1e-9)


class Compression(NamedTuple):
    """What the lossless encoding makes of a model's state: its size, and both ends' time for a byte of it."""

    ratio: float
    byte_s: float

    def pays(self, link: LinkCosts, streams: int) -> bool:
        """Its time counts twice: as a wait, and as time that projecting and recomputing could have had."""
        return link.byte_s * (1 - self.ratio) > self.byte_s * (2 + streams / 2)


@dataclass(frozen=True)
class StateSizes:
    """Bytes a token, in all layers together."""

    kv: int
    hidden: int
    """Without the first layer's, which is the token's embedding."""
    value_bytes: int
    compression: Compression
    snapshot: int = 0
    """The bytes of a sequence's state that does not grow. Where there is any, state moves whole or not at all."""

    @property
    def hidden_is_smaller(self) -> bool:
        return 0 < self.hidden < self.kv

    def wire_ratio(self, lossy: bool, link: LinkCosts, streams: int) -> float:
        if lossy and self.value_bytes > 1:
            return (1 + 2 / 64) / self.value_bytes  # a byte a value, and a 2-byte scale for each 64
        return self.compression.ratio if self.compression.pays(link, streams) else 1.0


Costs = TypeVar("Costs", ComputeCosts, LinkCosts)


def corrected(costs: Costs, amounts: Sequence[float], took_s: float, memory_s: float) -> Costs:
    """The prices after one more measurement.

    Each price takes the blame for the error in proportion to its part in the prediction. A measurement counts
    for more the longer it is, so the model forgets after about `memory_s` of work. One freak, such as a
    paused process, moves a price by a bounded factor.
    """
    parts = list(map(mul, costs, amounts))
    predicted_s = sum(parts)
    error = min(took_s / predicted_s, 10) - 1
    weight = min(0.6, (took_s + predicted_s) / 2 / memory_s)
    prices = [price * (1 + weight * error * part / predicted_s) for price, part in zip(costs, parts, strict=False)]
    return type(costs)(*prices, *costs[len(prices) :])
