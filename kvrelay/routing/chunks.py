"""What goes into a worker's steps, and how much of a prompt into one that streams are waiting on."""

from math import sqrt

from kvrelay.cache.keys import BLOCK_TOKENS
from kvrelay.routing.costs import ComputeCosts

MAX_ADMITTED = 256
"""The most sequences that hold blocks on a worker at once."""
PREFETCHED = 16
"""How far down a worker's queue state is loaded ahead of its turn."""
PATIENCE = 4
"""A prompt that yields is passed by at most this many times its own length."""
LONG_PROMPT_PAUSE_S = 0.05
"""With no TPOT target, a chunk beside streams may take this long, or twice a prompt's first chunk if that is longer."""
TENANT_PAUSE_S = 0.05
"""One tenant's sequences may add this to another tenant's step, or four passes over the weights if that is longer."""


def chunk_within(gap_s: float | None, costs: ComputeCosts, streams: int, context_tokens: int, position: int) -> int:
    """A whole chunk, or as much as keeps the streams' gap within a target. Never none, or the prompt would starve."""
    if not streams:
        return costs.chunk_tokens
    if gap_s:
        spare_s = max(0.0, gap_s - costs.decode_s(streams, context_tokens))
    else:
        spare_s = max(LONG_PROMPT_PAUSE_S, 2 * costs.prefill_s(0, costs.chunk_tokens))
    # Each token of the chunk also attends to those before it in the chunk.
    first_s = costs.token_s + costs.pair_s * position
    fits = int(2 * spare_s / (first_s + sqrt(first_s**2 + 2 * costs.pair_s * spare_s)))
    return max(BLOCK_TOKENS, min(fits, costs.chunk_tokens))


def tenant_allowance_s(costs: ComputeCosts) -> float:
    return max(TENANT_PAUSE_S, 4 * costs.step_s)


def streams_go_first(costs: ComputeCosts, streams: int, context_tokens: int, steps_left: int, prompt: range) -> bool:
    """Whether the streams are so near their ends that the prompt should wait, rather than slow each of their steps."""
    return steps_left * costs.decode_s(streams, context_tokens) < costs.prefill_s(prompt.start, prompt.stop) / 2
