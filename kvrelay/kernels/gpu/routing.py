"""Picks each row's experts, and sorts the picks by expert into the tiles of a grouped product.

A *pair* is one row with one of its experts, and is numbered `row * active + choice`. The launches depend only on the
number of rows, so the host never learns which experts were picked.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.kernels.gpu.device import Gpu, await_previous_kernel
from kvrelay.kernels.interface import RouterSpec

PAIRS_AT_ONCE = 1024


class SortedPairs(NamedTuple):
    members: Tensor
    """int32 [held experts, rows]: each expert's pairs, in rising order. The rest of a row is not written."""
    tiles: Tensor
    """int32 [tiles, 3]: an expert, the tile's offset in `members`, and its number of pairs, which is 0 for padding."""


def route(logits: Tensor, router: RouterSpec, held: range, gpu: Gpu) -> tuple[Tensor, Tensor]:
    """Return each pair's index in `held`, which is -1 for another rank's expert, and its routing weight.

    A row of `logits` may have more columns than there are experts.
    """
    rows, experts = len(logits), len(router.weight)
    chosen = logits.new_empty(rows, router.active, dtype=torch.int32)
    weights = logits.new_empty(rows, router.active)
    groups = router.groups if router.active_groups < router.groups else 1
    _route[(rows,)](
        logits,
        router.choice_bias,
        chosen,
        weights,
        router.scale,
        held.start,
        LOGITS_WIDTH=logits.shape[1],
        HELD=len(held),
        SCORING=router.scoring,
        NORMALIZED=router.normalized,
        ACTIVE=router.active,
        PADDED_ACTIVE=triton.next_power_of_2(router.active),
        GROUPS=groups,
        PADDED_GROUPS=triton.next_power_of_2(groups),
        GROUP_SIZE=experts // groups,
        PADDED_GROUP_SIZE=triton.next_power_of_2(experts // groups),
        ACTIVE_GROUPS=router.active_groups,
        SCORES_PER_GROUP=router.scores_per_group,
        num_warps=1,  # One warp finds a maximum with no barrier.
        **gpu.launch,
    )
    return chosen, weights


def sort_pairs(chosen: Tensor, experts: int, tile_rows: int, arrivals: Tensor, gpu: Gpu) -> SortedPairs:
    """`arrivals` are int32 zeros, the first of which counts the finished programs. The kernel leaves it zero."""
    rows, pairs = len(chosen), chosen.numel()
    members, counts = chosen.new_empty(experts, rows), chosen.new_empty(experts)
    tiles = chosen.new_empty(min(pairs, experts + pairs // tile_rows), 3)
    _sort_pairs[(experts,)](
        chosen,
        members,
        counts,
        tiles,
        arrivals,
        rows,
        pairs,
        len(tiles),
        tile_rows,
        experts,
        triton.next_power_of_2(experts),
        PAIRS_AT_ONCE,
        **gpu.launch,
    )
    return SortedPairs(members, tiles)


@triton.jit
def _first_highest(scores: tl.tensor, index: tl.tensor, AXIS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return the highest score along an axis, and a mask of the first place that has it. No score may be NaN."""
    highest = tl.max(scores, AXIS, keep_dims=True)
    return highest, index == tl.min(tl.where(scores == highest, index, 1 << 30), AXIS, keep_dims=True)


@triton.jit(do_not_specialize=["first_held"])
def _route(
    logits: tl.tensor,
    choice_bias: tl.tensor,
    chosen: tl.tensor,
    weights: tl.tensor,
    scale: tl.tensor,
    first_held: tl.tensor,
    LOGITS_WIDTH: tl.constexpr,
    HELD: tl.constexpr,
    SCORING: tl.constexpr,
    NORMALIZED: tl.constexpr,
    ACTIVE: tl.constexpr,
    PADDED_ACTIVE: tl.constexpr,
    GROUPS: tl.constexpr,
    PADDED_GROUPS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    PADDED_GROUP_SIZE: tl.constexpr,
    ACTIVE_GROUPS: tl.constexpr,
    SCORES_PER_GROUP: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """A program routes one row. A row of NaN, as padding may be, still picks different experts that exist."""
    await_previous_kernel(USE_PDL)
    row = tl.program_id(0)
    group, member = tl.arange(0, PADDED_GROUPS)[:, None], tl.arange(0, PADDED_GROUP_SIZE)[None, :]
    expert, exists = group * GROUP_SIZE + member, (group < GROUPS) & (member < GROUP_SIZE)
    scores = tl.load(logits + row * LOGITS_WIDTH + expert, exists, -float("inf"))
    if SCORING == "sigmoid":
        scores = tl.sigmoid(scores)
    else:
        scores = tl.exp(scores - tl.max(scores))
        scores /= tl.sum(scores)
    ranked = scores if choice_bias is None else scores + tl.load(choice_bias + expert, exists, 0.0)
    ranked = tl.where(exists, tl.where(ranked > -1e30, ranked, -1e30), -float("inf"))

    if GROUPS > 1:
        group_scores, rest = tl.zeros((PADDED_GROUPS, 1), tl.float32), ranked
        for _ in tl.static_range(SCORES_PER_GROUP):
            highest, is_highest = _first_highest(rest, member, 1)
            group_scores, rest = group_scores + highest, tl.where(is_highest, -float("inf"), rest)
        is_active = group < 0
        for _ in tl.static_range(ACTIVE_GROUPS):
            is_active |= _first_highest(tl.where(is_active, -float("inf"), group_scores), group, 0)[1]
        ranked = tl.where(is_active | ~exists, ranked, -2e30)

    SIZE: tl.constexpr = PADDED_GROUPS * PADDED_GROUP_SIZE
    ranked, scores, expert = tl.reshape(ranked, SIZE), tl.reshape(scores, SIZE), tl.reshape(expert, SIZE)
    choice = tl.arange(0, PADDED_ACTIVE)
    own_experts, own_weights = tl.zeros_like(choice), tl.zeros((PADDED_ACTIVE,), tl.float32)
    for index in tl.static_range(ACTIVE):
        is_picked = _first_highest(ranked, tl.arange(0, SIZE), 0)[1]
        own_experts = tl.where(choice == index, tl.sum(tl.where(is_picked, expert, 0)) - first_held, own_experts)
        own_weights = tl.where(choice == index, tl.sum(tl.where(is_picked, scores, 0.0)), own_weights)
        ranked = tl.where(is_picked, -float("inf"), ranked)
    if NORMALIZED:
        own_weights /= tl.sum(own_weights) + 1e-20
    is_held = (own_experts >= 0) & (own_experts < HELD)
    tl.store(chosen + row * ACTIVE + choice, tl.where(is_held, own_experts, -1), choice < ACTIVE)
    tl.store(weights + row * ACTIVE + choice, own_weights * scale, choice < ACTIVE)


@triton.jit(do_not_specialize=["rows", "pairs", "tile_count", "tile_rows"])
def _sort_pairs(
    chosen: tl.tensor,
    members: tl.tensor,
    counts: tl.tensor,
    tiles: tl.tensor,
    arrivals: tl.tensor,
    rows: tl.tensor,
    pairs: tl.tensor,
    tile_count: tl.tensor,
    tile_rows: tl.tensor,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    STEP: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """A program lists one expert's pairs, and the program that finishes last cuts all of the lists into tiles."""
    await_previous_kernel(USE_PDL)
    own, count = tl.program_id(0), 0
    for first in range(0, pairs, STEP):
        pair = first + tl.arange(0, STEP)
        is_own = tl.load(chosen + pair, pair < pairs, -1) == own
        tl.store(members + own * rows + count + tl.cumsum(is_own.to(tl.int32), 0) - 1, pair, is_own)
        count += tl.sum(is_own.to(tl.int32))
    tl.store(counts + own, count)
    tl.debug_barrier()  # One thread counts the program's arrival, so all others must have stored by then.
    if tl.atomic_add(arrivals, 1) < EXPERTS - 1:
        return
    tl.store(arrivals, 0)

    expert = tl.arange(0, PADDED_EXPERTS)
    sizes = tl.load(counts + expert, expert < EXPERTS, 0, cache_modifier=".cg")  # Other SMs wrote these.
    own_tiles = tl.cdiv(sizes, tile_rows)
    first_tile = tl.cumsum(own_tiles, 0) - own_tiles
    for index in range(tl.max(own_tiles)):
        entry, is_used = tiles + 3 * (first_tile + index), index < own_tiles
        tl.store(entry, expert, is_used)
        tl.store(entry + 1, expert * rows + index * tile_rows, is_used)
        tl.store(entry + 2, tl.minimum(sizes - index * tile_rows, tile_rows), is_used)
    for first_spare in range(tl.sum(own_tiles), tile_count, STEP):
        spare = first_spare + tl.arange(0, STEP)
        tl.store(tiles + 3 * spare + 2, 0, spare < tile_count)
