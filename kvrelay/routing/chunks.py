"""Limits on admission and chunked prefill, which a worker's scheduler applies and the router predicts."""

from bisect import bisect_right

from kvrelay.cache.keys import BLOCK_TOKENS
from kvrelay.routing.costs import CHUNK_TOKENS, GPU_CHUNK_TOKENS, ComputeCosts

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
ROWS_PER_EXPERT = 16
"""With fewer rows than this for each expert, a CPU spends most of a chunk's time reading the experts."""
MAX_CPU_CHUNK_TOKENS = 1024


def default_chunk_tokens(device_type: str, active_expert_share: float) -> int:
    if device_type != "cpu":
        return GPU_CHUNK_TOKENS
    tokens = CHUNK_TOKENS
    while tokens * active_expert_share < ROWS_PER_EXPERT and tokens < MAX_CPU_CHUNK_TOKENS:
        tokens *= 2
    return tokens


def chunk_within(gap_s: float | None, costs: ComputeCosts, streams: int, attended_tokens: float, position: int) -> int:
    """Return the size of the largest prefill chunk at `position` that keeps the streams' ITL within `gap_s`.

    The chunk is at least one block, so that the prompt cannot starve.
    """
    if not streams:
        return costs.chunk_tokens
    if gap_s:
        spare_s = max(0.0, gap_s - costs.decode_s(streams, attended_tokens))
    else:
        spare_s = max(LONG_PROMPT_PAUSE_S, 2 * costs.prefill_s(0, costs.chunk_tokens))
    streams_pass_s = costs.pass_s(streams)

    def added_s(tokens: int) -> float:
        return costs.arithmetic_s(position, position + tokens) + costs.pass_s(streams + tokens) - streams_pass_s

    most = costs.chunk_tokens
    fits = most if added_s(most) <= spare_s else bisect_right(range(1, most), spare_s, key=added_s)
    return max(BLOCK_TOKENS, fits)


def tenant_allowance_s(costs: ComputeCosts) -> float:
    return max(TENANT_PAUSE_S, 4 * costs.step_s)


def streams_go_first(costs: ComputeCosts, streams: int, attended_tokens: float, steps_left: int, prompt: range) -> bool:
    """Return whether the streams will end so soon that the prompt should wait rather than slow their steps."""
    return steps_left * costs.decode_s(streams, attended_tokens) < costs.prefill_s(prompt.start, prompt.stop) / 2
