"""Divides missing state among recomputing, hidden states, and keys and values."""

from collections.abc import Sequence
from typing import NamedTuple

from kvrelay.cache.keys import BLOCK_TOKENS
from kvrelay.results import RestoreMethod
from kvrelay.routing.costs import ComputeCosts

IDLE_PROCESSOR_WEIGHT = 0.08
"""Even an idle processor is not spent for next to no gain: work may arrive."""
DIVISIONS = 128
"""A long prompt is divided no more finely than this. Planning again as it is restored settles the rest."""


class RestoreInputs(NamedTuple):
    """A receiver that lacks `tokens` tokens from position `start`. Waits are from now."""

    start: int
    tokens: int
    compute: ComputeCosts
    kv_token_s: float
    """The link's time for one token's keys and values."""
    hidden_token_s: float
    hidden_tokens: int = 0
    """How many of the tokens the source can give as hidden states."""
    link_wait_s: float = 0.0
    processor_wait_s: float = 0.0
    source_wait_s: float = 0.0
    """Until the source has computed the last token. Nothing is gained by finishing sooner."""
    streams: int = 0
    """The receiver's running streams and later prompts, each of which waits for whatever it computes."""
    receiving_share: float = 0.0
    """How much of the processor the link takes while it is busy."""
    unpack_token_s: float = 0.0
    """The processor's time for each token that comes as `kv`."""
    snapshot_s: float = 0.0
    """The link's time for state of a fixed size, which can leave only once the source has finished."""

    def as_stored(self, hidden_share: float) -> "RestoreInputs":
        """From a tier, where each block has one form. The plan's `kv` then counts every token that is loaded."""
        token_s = hidden_share * self.hidden_token_s + (1 - hidden_share) * self.kv_token_s
        return self._replace(kv_token_s=token_s, hidden_tokens=0, unpack_token_s=hidden_share * self.compute.project_s)


class RestorePlan(NamedTuple):
    """Tokens by way. The recomputed ones are the first, where attention is cheapest."""

    cost_s: float
    """The wait, plus the delay to the receiver's streams."""
    seconds: float
    recompute: int
    hidden: int
    kv: int
    processor_s: float
    link_s: float


def plan_restore(situation: RestoreInputs, restore_method: RestoreMethod = "auto") -> RestorePlan:
    """The cheapest plan, or that of the one way which was asked for."""
    tokens = situation.tokens
    if restore_method == "recompute":
        return _priced(situation, tokens, 0)
    if restore_method != "auto":
        return _priced(situation, 0, min(tokens, situation.hidden_tokens) if restore_method == "hidden" else 0)

    # The cost is convex in the recomputed blocks, but for the fixed price of using a resource at all.
    ends = min(_best_with(situation, 0), _priced(situation, tokens, 0))
    if (
        situation.snapshot_s
        or situation.kv_token_s <= (situation.streams + IDLE_PROCESSOR_WEIGHT) * situation.compute.token_s
    ):
        return ends
    stride = BLOCK_TOKENS * (1 + tokens // (DIVISIONS * BLOCK_TOKENS))
    low, high = 1, -(-tokens // stride) - 1
    while low < high:
        middle = (low + high) // 2
        if _best_with(situation, middle * stride) <= _best_with(situation, (middle + 1) * stride):
            high = middle
        else:
            low = middle + 1
    return min(ends, _best_with(situation, low * stride)) if low == high else ends


def assign_blocks(
    plan: RestorePlan, blocks: Sequence[int], hidden_end: int, ready_end: int
) -> dict[int, RestoreMethod]:
    """Give each missing block one way, which brings all of its layers. They are listed in the order to start.

    The processor works up from the front. The link works down from the back of what the source has ready, which
    is blocks below `ready_end`, so that the two meet; then it follows the source up through the rest. It takes
    hidden states first, where the source has them (below `hidden_end`), so that projecting overlaps receiving.
    """
    recomputed = -(-plan.recompute // BLOCK_TOKENS)
    ways: dict[int, RestoreMethod] = dict.fromkeys(blocks[:recomputed], "recompute")
    loaded = blocks[recomputed:]
    hidden_left = round(plan.hidden / BLOCK_TOKENS) if plan.kv else len(loaded)
    for block in [b for b in reversed(loaded) if b < ready_end] + [b for b in loaded if b >= ready_end]:
        as_hidden = hidden_left > 0 and block < hidden_end
        ways[block] = "hidden" if as_hidden else "kv"
        hidden_left -= as_hidden
    return ways


def _best_with(situation: RestoreInputs, recompute: int) -> RestorePlan:
    """Trade keys and values for hidden states until the link is no longer the last to finish."""
    s = situation
    saved_s = s.kv_token_s - s.hidden_token_s
    if not s.hidden_tokens or saved_s <= (s.streams + IDLE_PROCESSOR_WEIGHT) * s.compute.project_s:
        return _priced(s, recompute, 0)
    loaded = s.tokens - recompute
    link_end_s = s.link_wait_s + loaded * s.kv_token_s
    processor_end_s = s.processor_wait_s + _recompute_s(s, recompute) + s.receiving_share * loaded * s.kv_token_s
    hidden = min(
        (link_end_s - processor_end_s) / ((1 - s.receiving_share) * saved_s + s.compute.project_s),
        (link_end_s - s.source_wait_s) / saved_s,
        s.hidden_tokens - (recompute if s.hidden_tokens < s.tokens else 0),
        loaded,
    )
    return _priced(s, recompute, max(0, int(hidden)))


def _priced(s: RestoreInputs, recompute: int, hidden: int) -> RestorePlan:
    kv = s.tokens - recompute - hidden
    processor_s = _recompute_s(s, recompute) + hidden * s.compute.project_s + kv * s.unpack_token_s
    link_s = kv * s.kv_token_s + hidden * s.hidden_token_s
    seconds = max(
        s.source_wait_s,
        s.processor_wait_s + processor_s + s.receiving_share * link_s if processor_s else 0,
        s.link_wait_s + link_s if link_s else 0,
    )
    if s.snapshot_s and kv:
        seconds, link_s = max(seconds, s.link_wait_s) + s.snapshot_s, link_s + s.snapshot_s
    cost_s = seconds + (s.streams + IDLE_PROCESSOR_WEIGHT) * processor_s
    return RestorePlan(cost_s, seconds, recompute, hidden, kv, processor_s, link_s)


def _recompute_s(s: RestoreInputs, tokens: int) -> float:
    """`prefill_s` with its whole steps smoothed out, which keeps the cost convex."""
    if not tokens:
        return 0.0
    step_s, token_s, pair_s, _, _, _, chunk_tokens = s.compute
    return step_s * max(1, tokens / chunk_tokens) + tokens * (token_s + pair_s * (s.start + tokens / 2))
