"""Plans a restore: which missing tokens to recompute, to project from hidden states, and to fetch as KV cache."""

from typing import NamedTuple

from kvrelay.cache.keys import BLOCK_TOKENS, Form, blocks_for
from kvrelay.cache.ranges import BlockRanges, split
from kvrelay.results import RestoreMethod
from kvrelay.routing.costs import ComputeCosts

IDLE_PROCESSOR_WEIGHT = 0.08
"""A second of computing costs this much even on an idle worker, because other work may arrive."""
DIVISIONS = 128
"""The search splits a long prompt at no more than this many points. Replanning during the restore refines it."""


class RestoreInputs(NamedTuple):
    """A receiver that lacks the KV cache of `tokens` tokens from position `start`. Each wait is measured from now."""

    start: int
    tokens: int
    compute: ComputeCosts
    kv_token_s: float
    """The link takes this long for one token's KV cache."""
    hidden_token_s: float
    hidden_tokens: int = 0
    """The source can send this many of the tokens as hidden states."""
    link_wait_s: float = 0.0
    processor_wait_s: float = 0.0
    source_wait_s: float = 0.0
    """The source will have computed the last token after this long, so finishing sooner gains nothing."""
    streams: int = 0
    """This many streams and later prompts on the receiver wait for whatever the restore computes."""
    receiving_share: float = 0.0
    """The link takes this share of the receiver's processor while it is busy."""
    unpack_token_s: float = 0.0
    """The processor takes this long for each token that the plan counts as `kv`."""
    snapshot_s: float = 0.0
    """The link takes this long for fixed-size state, which can be sent only once the source has finished."""
    compaction_s: float = 0.0
    """The tokens include compacted segments, which take this long to build. They are then all fetched, or none is."""
    window_tokens: int = 0
    """The last so many tokens each take `window_token_s` more, for their windowed layers. `with_window` sets both."""
    window_token_s: float = 0.0
    lead_in_s: float = 0.0
    """Recomputing any token first takes this long, for the earlier tokens that the windowed layers lack."""

    def with_window(self, tokens: int, token_s: float) -> "RestoreInputs":
        """Return the inputs with windowed layers added, which the link sends only for the last `tokens` tokens."""
        if tokens >= self.tokens:
            return self._replace(kv_token_s=self.kv_token_s + token_s)
        return self._replace(window_tokens=max(tokens, 0), window_token_s=token_s)

    def kv_link_s(self, tokens: int) -> float:
        """Return the link's time for the KV cache of the last so many tokens."""
        return tokens * self.kv_token_s + min(tokens, self.window_tokens) * self.window_token_s

    def as_stored(self, hidden_share: float) -> "RestoreInputs":
        """Return the inputs for a load from a tier that stores `hidden_share` of the blocks as hidden states.

        Each block is stored in one form, so the plan has no choice of form, and its `kv` counts every loaded token.
        """
        token_s = hidden_share * self.hidden_token_s + (1 - hidden_share) * self.kv_token_s
        return self._replace(kv_token_s=token_s, hidden_tokens=0, unpack_token_s=hidden_share * self.compute.project_s)


class RestorePlan(NamedTuple):
    """The tokens restored by each method. The recomputed ones come first, where attention is cheapest."""

    cost_s: float
    """This is `seconds` plus a charge for the computing, which delays the receiver's streams."""
    seconds: float
    recompute: int
    hidden: int
    kv: int
    processor_s: float
    link_s: float


def plan_restore(situation: RestoreInputs, restore_method: RestoreMethod = "auto") -> RestorePlan:
    """Return the cheapest plan, or the plan for the one method that was asked for."""
    tokens = situation.tokens
    if restore_method == "recompute":
        return price_plan(situation, tokens, 0)
    if restore_method != "auto":
        return price_plan(situation, 0, min(tokens, situation.hidden_tokens) if restore_method == "hidden" else 0)

    stride = BLOCK_TOKENS * (1 + tokens // (DIVISIONS * BLOCK_TOKENS))
    compute_weight = situation.streams + IDLE_PROCESSOR_WEIGHT
    fetch_all = _best_with(situation, 0)
    if fetch_all.cost_s < situation.source_wait_s + compute_weight * _recompute_s(situation, min(stride, tokens)):
        return fetch_all  # no plan that recomputes anything can cost this little

    # The cost is convex in the recomputed tokens, except at both ends, where the link or the processor goes unused.
    ends = min(fetch_all, price_plan(situation, tokens, 0))
    most_token_s = situation.kv_token_s + (situation.window_token_s if situation.window_tokens else 0.0)
    if situation.snapshot_s or situation.compaction_s or most_token_s <= compute_weight * situation.compute.token_s:
        return ends
    # Recomputing saves more of the link's time once it reaches the last window, so each side has its own minimum.
    last = -(-tokens // stride) - 1
    behind_window = min(last, (tokens - situation.window_tokens) // stride) if situation.window_tokens else last
    sides = range(1, behind_window + 1), range(behind_window + 1, last + 1)
    return min([ends, *(_least_costly(situation, side, stride) for side in sides if side)])


def _least_costly(situation: RestoreInputs, strides: range, stride: int) -> RestorePlan:
    """Return the best plan that recomputes one of these numbers of strides. The cost must be convex in them."""
    low, high = strides[0], strides[-1]
    while low < high:
        middle = (low + high) // 2
        if _best_with(situation, middle * stride) <= _best_with(situation, (middle + 1) * stride):
            high = middle
        else:
            low = middle + 1
    return _best_with(situation, low * stride)


def assign_blocks(
    plan: RestorePlan, missing: BlockRanges, hidden: BlockRanges, ready_end: int
) -> list[tuple[Form, range]]:
    """Return the runs of blocks that the link should fetch, in the order to start. The rest are recomputed.

    Recomputing works up from the first block. The link works down from the last block that the source has ready
    (below `ready_end`), so that the two meet, and then follows the source up through the rest. It fetches hidden
    states first, for the blocks in `hidden`, so that projecting overlaps receiving.
    """
    runs = split(missing.after_first(blocks_for(plan.recompute)), [ready_end, *hidden.edges])
    ready = [run[::-1] for run in reversed(runs) if run.start < ready_end]
    hidden_left = round(plan.hidden / BLOCK_TOKENS) if plan.kv else len(missing)
    assigned: list[tuple[Form, range]] = []
    for run in ready + [run for run in runs if run.start >= ready_end]:
        count = min(hidden_left, len(run)) if run[0] in hidden else 0
        hidden_left -= count
        assigned += [("hidden", run[:count]), ("kv", run[count:])]
    return [(form, run) for form, run in assigned if run]


def _best_with(s: RestoreInputs, recompute: int) -> RestorePlan:
    """Plan with `recompute` fixed, replacing KV cache with hidden states until the link no longer finishes last."""
    saved_s = s.kv_token_s - s.hidden_token_s
    if not s.hidden_tokens or saved_s <= (s.streams + IDLE_PROCESSOR_WEIGHT) * s.compute.project_s:
        return price_plan(s, recompute, 0)
    loaded = s.tokens - recompute
    link_end_s = s.link_wait_s + loaded * s.kv_token_s
    processor_end_s = s.processor_wait_s + _recompute_s(s, recompute) + s.receiving_share * loaded * s.kv_token_s
    hidden = min(
        (link_end_s - processor_end_s) / ((1 - s.receiving_share) * saved_s + s.compute.project_s),
        (link_end_s - s.source_wait_s) / saved_s,
        s.hidden_tokens - (recompute if s.hidden_tokens < s.tokens else 0),
        loaded,
    )
    return price_plan(s, recompute, max(0, int(hidden)))


def price_plan(s: RestoreInputs, recompute: int, hidden: int) -> RestorePlan:
    """Return the plan that recomputes and projects these many tokens, and fetches the rest as KV cache."""
    kv = s.tokens - recompute - hidden
    processor_s = _recompute_s(s, recompute) + hidden * s.compute.project_s + kv * s.unpack_token_s
    link_s = s.kv_link_s(kv) + hidden * s.hidden_token_s
    processor_end_s = s.processor_wait_s + processor_s + s.receiving_share * link_s
    link_end_s = s.link_wait_s + link_s
    seconds = s.source_wait_s
    if processor_s and processor_end_s > seconds:
        seconds = processor_end_s
    if link_s and link_end_s > seconds:
        seconds = link_end_s
    if s.snapshot_s and kv:
        seconds = max(seconds, s.link_wait_s) + s.snapshot_s
        link_s += s.snapshot_s
    cost_s = seconds + (s.streams + IDLE_PROCESSOR_WEIGHT) * processor_s
    return RestorePlan(cost_s, seconds, recompute, hidden, kv, processor_s, link_s)


def _recompute_s(s: RestoreInputs, tokens: int) -> float:
    """Return `prefill_s` without rounding up to whole steps, which keeps the cost convex."""
    if not tokens:
        return 0.0
    costs = s.compute
    passes_s = max(1, tokens / costs.chunk_tokens) * costs.pass_s(min(tokens, costs.chunk_tokens))
    return s.compaction_s + s.lead_in_s + passes_s + costs.arithmetic_s(s.start, s.start + tokens)
