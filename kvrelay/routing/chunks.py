"""Limits on admission and chunked prefill, which a worker's scheduler applies and the router predicts."""

from math import sqrt

from kvrelay.cache.keys import BLOCK_TOKENS
from kvrelay.routing.costs import ComputeCosts

MAX_ADMITTED = 256
"""At most this many sequences hold blocks on a worker at once."""
PREFETCHED = 16
"""A worker prefetches KV cache from its lower tiers for this many sequences at the head of its queue."""
PATIENCE = 4
"""A prompt that cannot meet the TTFT SLO lets this many times its own length of later prompts go first."""
LONG_PROMPT_PAUSE_S = 0.05
"""With no TPOT SLO, a chunk may stall streams for this long, or for twice a prompt's first chunk if that is longer."""
TENANT_PAUSE_S = 0.05
"""One tenant's sequences may add this to another tenant's step, or four passes over the weights if that is longer."""


def chunk_within(gap_s: float | None, costs: ComputeCosts, streams: int, context_tokens: int, position: int) -> int:
    """Return the size of the largest prefill chunk at `position` that keeps the streams' ITL within `gap_s`.

    The chunk is at least one block, so that the prompt cannot starve.
    """
    if not streams:
        return costs.chunk_tokens
    if gap_s:
        spare_s = max(0.0, gap_s - costs.decode_s(streams, context_tokens))
    else:
        spare_s = max(LONG_PROMPT_PAUSE_S, 2 * costs.prefill_s(0, costs.chunk_tokens))
    # The time is quadratic in the size, because each token also attends to those before it in the chunk.
    first_s = costs.token_s + costs.pair_s * position
    fits = int(2 * spare_s / (first_s + sqrt(first_s**2 + 2 * costs.pair_s * spare_s)))
    return max(BLOCK_TOKENS, min(fits, costs.chunk_tokens))


def tenant_allowance_s(costs: ComputeCosts) -> float:
    return max(TENANT_PAUSE_S, 4 * costs.step_s)


def streams_go_first(costs: ComputeCosts, streams: int, context_tokens: int, steps_left: int, prompt: range) -> bool:
    """Return whether the streams will end so soon that the prompt should wait rather than slow their steps."""
    return steps_left * costs.decode_s(streams, context_tokens) < costs.prefill_s(prompt.start, prompt.stop) / 2
