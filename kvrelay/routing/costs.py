"""The cost model. Every time is a sum of measured prices, each multiplied by an amount of work."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from operator import mul
from typing import NamedTuple, TypeVar

from kvrelay.cache.keys import BLOCK_TOKENS, Encoding, Form
from kvrelay.cache.resume import ResumeRule
from kvrelay.cache.segments import PASSES, Segment, segments_after
from kvrelay.cache.windows import FoldedWindow, Window
from kvrelay.results import Codec
from kvrelay.routing.work import DENSE, Sparsity
from kvrelay.routing.work import StepWork as StepWork

CHUNK_TOKENS = 256
"""A step on a CPU prefills at most this many tokens, unless the model has many experts."""
GPU_CHUNK_TOKENS = 2048
"""Chunks are larger on a GPU, which takes as long to read the weights as to compute some hundreds of tokens."""
BATCH_CLASSES = 9
PIECE_S = 0.04
"""The link time of one piece: long enough to amortize a message's overhead, short enough to notice a change of rate."""
PRICES = len(StepWork._fields)


class ComputeCosts(NamedTuple):
    """A worker's prices: the seconds that each unit of work adds to a step."""

    step_s: float
    """Every step pays this for its pass over the weights."""
    token_s: float
    """Each prompt token pays this for the linear layers."""
    pair_s: float
    """Each prompt token pays this for each earlier token that it attends to."""
    stream_s: float
    """Each stream (a sequence that is decoding) pays this."""
    context_s: float
    """Each stream pays this for each earlier token that it attends to."""
    project_s: float
    """Projecting one token's hidden states to KV cache, in all layers, takes this long."""
    expert_s: float = 0.0
    """Reading all the experts of a MoE takes this long. `step_s` includes the experts of one row."""
    chunk_tokens: int = CHUNK_TOKENS
    """A step prefills at most this many tokens. Neither this nor `sparsity` is a price."""
    sparsity: Sparsity = DENSE

    @property
    def prices(self) -> tuple[float, ...]:
        return self[:7]

    def with_prices(self, prices: Iterable[float]) -> "ComputeCosts":
        return ComputeCosts._make((*prices, *self[PRICES:]))

    def work_s(self, work: StepWork) -> float:
        return sum(map(mul, self.prices, work), 0.0)

    def pass_s(self, rows: float) -> float:
        """Return the time to read the weights that a step of this many rows needs."""
        return self.step_s + self.expert_s * self.sparsity.experts(rows) if self.expert_s else self.step_s

    def passes_s(self, tokens: int, chunk_tokens: int, streams: int = 0) -> float:
        """Return the time to read the weights for a prefill in chunks, each of which shares a step with `streams`."""
        whole, rest = divmod(tokens, chunk_tokens)
        return whole * self.pass_s(streams + chunk_tokens) + (self.pass_s(streams + rest) if rest else 0.0)

    def arithmetic_s(self, start: int, end: int) -> float:
        """Return the time to prefill these positions, without the passes over the weights."""
        return (end - start) * self.token_s + self.sparsity.pairs(start, end) * self.pair_s

    def prefill_s(self, start: int, end: int) -> float:
        """Return the time to prefill these positions on an idle worker."""
        return self.passes_s(end - start, self.chunk_tokens) + self.arithmetic_s(start, end)

    def compaction_s(self, segments: Sequence[Segment], start: int, end: int) -> float:
        """Return the time to build the compacted segments that lie in these slots."""
        seconds = 0.0
        for lacking in segments_after(segments, start):
            if (first := lacking.slots.start) < end:
                seconds += PASSES * self.prefill_s(first, first + lacking.segment.length)
        return seconds

    def relative_cost(self, tokens: int, segments: Sequence[Segment]) -> float:
        """Return the cost of a prompt's average slot, as a multiple of the cost of an ordinary first token."""
        return (self.arithmetic_s(0, tokens) + self.compaction_s(segments, 0, tokens)) / (tokens * self.token_s)

    def row_s(self, position: float) -> float:
        """Return what a stream at this position adds to a step, without the experts that it touches."""
        return self.stream_s + self.sparsity.context(position) * self.context_s

    def decode_s(self, streams: int, attended_tokens: float) -> float:
        """Return the time of one decode step. `attended_tokens` is the sum of `Sparsity.context` over the streams."""
        return self.pass_s(streams) + streams * self.stream_s + attended_tokens * self.context_s


def batch_class(streams: int) -> int:
    """Number the batch sizes 1, 2, 3 to 4, 5 to 8 and so on. The last class has no upper end."""
    return min((streams - 1).bit_length(), BATCH_CLASSES - 1)


class LinkCosts(NamedTuple):
    """The prices of a link or a cache tier: its latency, and its time for each byte."""

    message_s: float
    byte_s: float
    receiving_byte_s: float = 0.0
    """Each byte takes this much of the receiver's processor time."""
    kv_share: float = 1.0
    """The busiest rank sends or receives this share of the KV cache."""

    def receiving_share(self) -> float:
        """Return the share of the receiver's processor that the link takes while it is busy."""
        return min(1.0, self.receiving_byte_s / self.byte_s)


UNMEASURED_LINK = LinkCosts(message_s=1e-3, byte_s=1e-9)


class Compression(NamedTuple):
    """An encoding's size ratio on a model's KV cache, and its time to encode and decode one byte."""

    ratio: float
    byte_s: float

    def pays(self, link: LinkCosts, streams: int) -> bool:
        """Return whether compressing saves more time than it costs.

        The codec's time counts twice: as a wait, and as time taken from projecting and recomputing. The
        receiver's half of it also stalls each of its streams.
        """
        return link.byte_s * (1 - self.ratio) > self.byte_s * (2 + streams / 2)


NO_COMPRESSION = Compression(ratio=1.0, byte_s=0.0)
MAX_HIDDEN_SHARE = 0.8
"""Hidden states need a pool of their own, so they are kept only if they take less than this share of the KV cache."""


def hidden_is_smaller(hidden_bytes: int, kv_bytes: int, kv_value_bytes: int) -> bool:
    """Return whether a worker keeps hidden states, to send and to store in place of its KV cache.

    A worker with an FP8 KV cache never does, because hidden states are about as large even under multi-head attention.
    """
    return kv_value_bytes > 1 and 0 < hidden_bytes < MAX_HIDDEN_SHARE * kv_bytes


@dataclass(frozen=True)
class StateSizes:
    """The bytes of one token's KV cache and of its hidden states, over all layers."""

    kv: int
    hidden: int
    """This leaves out the first layer's hidden state, which is the token's embedding."""
    value_bytes: int
    """One value of the KV cache takes this many bytes."""
    compression: Compression
    snapshot: int = 0
    """A sequence has this many bytes of fixed-size state. If it has any, its state moves whole or not at all."""
    layers: int = 0
    """A prefill can be cut into stages of this many layers in all. It is 0 if the worker cannot run a stage."""
    hidden_value_bytes: int = 2
    """Hidden states are in the model's dtype, even if the KV cache is not."""
    coarse: Compression = NO_COMPRESSION
    """This describes the coarse form of the progressive codec, and `compression` the lossless codec."""
    windowed: int = 0
    """This much of `kv` is in windowed layers, which hold and send only the blocks that reach into `window`."""
    window: Window | None = None
    """Before the first fold of a `FoldedWindow`, a sequence has no `snapshot`."""

    @property
    def resume_rule(self) -> ResumeRule:
        return ResumeRule(self.window if self.windowed else None, bool(self.snapshot))

    def windowed_tokens(self, start: int, end: int) -> int:
        """Return how many of these tokens the windowed layers still hold once `end` tokens are computed.

        The window's first block counts whole.
        """
        if self.window is None:
            return end - start
        return end - max(start, self.window.start(end) // BLOCK_TOKENS * BLOCK_TOKENS)

    def kv_bytes(self, start: int, end: int) -> int:
        """Return the KV cache of these tokens that a sequence of `end` tokens holds."""
        return (self.kv - self.windowed) * (end - start) + self.windowed * self.windowed_tokens(start, end)

    def snapshot_bytes(self, tokens: int) -> int:
        is_empty = isinstance(self.window, FoldedWindow) and tokens < self.window.first_fold
        return 0 if is_empty else self.snapshot

    def state_bytes(self, start: int, end: int) -> int:
        """Return what a restore of these tokens sends, before any codec. From 0, it is all that a sequence holds."""
        return self.kv_bytes(start, end) + self.snapshot_bytes(end) if start < end else 0

    @property
    def hidden_layer(self) -> int:
        return self.hidden // (self.layers - 1)

    @property
    def hidden_is_smaller(self) -> bool:
        return hidden_is_smaller(self.hidden, self.kv, self.value_bytes)

    def tiers_store_hidden(self, tokens: int) -> bool:
        """Return whether the tiers have a prompt of this length as hidden states, which cover windowed layers too."""
        return self.hidden_is_smaller and not self.resume_rule.first_kept_block(tokens)

    def can_quantize(self, form: Form) -> bool:
        """Return whether a lossy codec shrinks this form. Values of one byte would only be rounded again, and grow.

        A page of power retention has an odd width, because of its gate, so each value would need a scale of its own.
        """
        return self._value_bytes(form) > 1 and not isinstance(self.window, FoldedWindow)

    @property
    def residual_ratio(self) -> float:
        """The residual's size as a share of the raw size. It has about a bit a value more than an ideal one."""
        return max(self.compression.ratio - self.coarse.ratio, 0.0) + 1 / (8 * self.value_bytes)

    def encoding(self, form: Form, codec: Codec, link: LinkCosts, streams: int) -> tuple[Encoding, float]:
        """Return the encoding that a codec uses on this link, and the encoded size as a share of the raw size."""
        if codec in ("int8", "fp8") and self.can_quantize(form):
            return codec, (1 + 2 / 64) / self._value_bytes(form)  # a byte a value, and a 2-byte scale for each 64
        ratio = self.compression.ratio if self.compression.pays(link, streams) else 1.0
        may_be_coarse = codec == "progressive" and form == "kv" and self.can_quantize(form) and not self.snapshot
        if may_be_coarse and link.byte_s * (ratio - self.coarse.ratio) > self.coarse.byte_s:
            return "coarse", self.coarse.ratio
        return "lossless" if ratio < 1 else "plain", ratio

    def _value_bytes(self, form: Form) -> int:
        return self.hidden_value_bytes if form == "hidden" else self.value_bytes


Costs = TypeVar("Costs", ComputeCosts, LinkCosts)


def corrected(costs: Costs, amounts: Sequence[float], took_s: float, memory_s: float) -> Costs:
    """Return the prices, corrected by one more measurement.

    The error is divided among the prices in proportion to their parts in the prediction. A longer measurement
    counts for more, so the model forgets after about `memory_s` of work. One outlier, such as a
    paused process, moves a price by a bounded factor.
    """
    parts = list(map(mul, costs, amounts))
    predicted_s = sum(parts)
    error = min(took_s / predicted_s, 10) - 1
    weight = min(0.6, (took_s + predicted_s) / 2 / memory_s)
    prices = [price * (1 + weight * error * part / predicted_s) for price, part in zip(costs, parts, strict=False)]
    return type(costs)(*prices, *costs[len(prices) :])
