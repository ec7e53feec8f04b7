"""Attention to compacted prefixes, which is merged into the paged attention's result by log-sum-exp.

Heads have very unequal numbers of keys, and only the device knows them. A program therefore takes one *part*: an equal
share of a layer's entries, whichever heads they belong to. It writes a partial result for each head that it meets.
A token's result for part `p` and KV head `h` goes to its slot `p + h`. No two collide, since neither index ever falls.

`PrefixTables` describes the tables that the kernels read.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.kernels import prefix_tables
from kvrelay.kernels.batch import Batch
from kvrelay.kernels.gpu.attention import LOG2_E, as_operand, gated, merge_partials, merge_sizes, shared_arguments
from kvrelay.kernels.gpu.device import Gpu, await_previous_kernel, pointer_at
from kvrelay.kernels.gpu.fp8 import from_cache
from kvrelay.kernels.gpu.kv_store import MIN_DOT_SIZE, load_with_rope, padded
from kvrelay.kernels.interface import AttentionSpec

PART_ENTRIES = tl.constexpr(prefix_tables.PART_ENTRIES)
# These are the columns of `PrefixTables.tokens` and of `PrefixTables.parts`, each followed by their number.
ROW, FIRST_ENTRIES, PART_COUNT, EARLIER_PARTS, TOKEN_FIELDS = map(tl.constexpr, range(5))
POOL, PAGES, BIASES, FIRST_TOKEN, TOKEN_COUNT, PART, PART_FIELDS = map(tl.constexpr, range(7))
# These sizes have not been tuned on a GPU. With four warps, a head of 128 spills registers.
QUERY_TILE_BYTES = 16 << 10
LAUNCH: dict[str, int] = {"num_warps": 8, "num_stages": 2}


def add_prefixes(
    y: Tensor, lse: Tensor, qkv: Tensor, batch: Batch, pages: Tensor, spec: AttentionSpec, gpu: Gpu
) -> None:
    """Update `y`, the paged attention's result. `lse` is its base-2 log-sum-exp, [rows, heads]."""
    tables, group = batch.prefix_tables, spec.heads // spec.kv_heads
    for prefix in tables.kinds:
        prefix.check_layer(spec.layer, spec.kv_heads)
        if (prefix.pool.dtype, prefix.pool.shape[1:]) != (pages.dtype, pages.shape[2:]):
            raise ValueError(
                f"a compacted prefix has {prefix.pool.dtype} pages of shape {tuple(prefix.pool.shape[1:])}, "
                f"but the KV cache has {pages.dtype} pages of shape {tuple(pages.shape[2:])}"
            )
    tokens = len(tables.tokens)
    slots = tables.token_parts + tokens * spec.kv_heads
    partials = qkv.new_empty(slots, group, spec.head_dim, dtype=torch.float32)
    partial_lse = qkv.new_empty(slots, group, dtype=torch.float32)
    arguments = shared_arguments(qkv, batch, pages, spec, gpu)
    del arguments["blocks"], arguments["WINDOW"]
    queries = max(MIN_DOT_SIZE, min(64, QUERY_TILE_BYTES // (padded(spec.head_dim) * qkv.itemsize)))
    sizes = {"QUERIES": queries, "PADDED_KV_HEADS": triton.next_power_of_2(spec.kv_heads)}
    grid = len(tables.parts), triton.cdiv(tables.largest_tile * group, queries)
    _attend_to_part[grid](tables.parts, tables.tokens, partials, partial_lse, spec.layer, **arguments | sizes | LAUNCH)
    sizes = {name: arguments[name] for name in ("KV_HEADS", "GROUP", "DIM", "PADDED_DIM")} | merge_sizes(group)
    _merge_parts[tokens, spec.kv_heads](tables.tokens, partials, partial_lse, y, lse, spec.layer, **sizes | gpu.launch)


@triton.jit
def _layer_of(token: tl.tensor, layer: tl.tensor, KV_HEADS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return a pointer to the layer's `first_entries` in a token's prefix, and the number of entries in a part."""
    first_entries = pointer_at(token + FIRST_ENTRIES, tl.int32) + layer * KV_HEADS
    entries = tl.load(first_entries + KV_HEADS) - tl.load(first_entries)
    parts = tl.load(token + PART_COUNT).to(tl.int32)
    return first_entries, tl.cdiv(entries, parts * PART_ENTRIES) * PART_ENTRIES


@triton.jit(do_not_specialize=["layer"])
def _attend_to_part(
    parts: tl.tensor,
    tokens: tl.tensor,
    partials: tl.tensor,
    lse: tl.tensor,
    layer: tl.tensor,
    qkv: tl.tensor,
    pages: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    scale: tl.tensor,
    QKV_WIDTH: tl.constexpr,
    KV_HEADS: tl.constexpr,
    PADDED_KV_HEADS: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    PAIRS: tl.constexpr,
    GROUP: tl.constexpr,
    GATED: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """A tile has `GROUP` queries for each token, and a program takes `QUERIES` of them. `pages` gives only a dtype."""
    await_previous_kernel(USE_PDL)
    fields, first_query = parts + PART_FIELDS * tl.program_id(0), tl.program_id(1) * QUERIES
    first_token, tile_tokens = tl.load(fields + FIRST_TOKEN), tl.load(fields + TOKEN_COUNT)
    part = tl.load(fields + PART).to(tl.int32)
    first_entries, part_entries = _layer_of(tokens + TOKEN_FIELDS * first_token, layer, KV_HEADS)
    first = tl.load(first_entries) + part * part_entries
    last = tl.minimum(first + part_entries, tl.load(first_entries + KV_HEADS))
    if (first >= last) | (first_query >= tile_tokens * GROUP):
        return
    pool = tl.multiple_of(pointer_at(fields + POOL, pages.dtype.element_ty), 16)
    entry_pages, biases = pointer_at(fields + PAGES, tl.int32), pointer_at(fields + BIASES, tl.float32)

    query, column = first_query + tl.arange(0, QUERIES), tl.arange(0, PADDED_DIM)[None, :]
    token, live = first_token + query // GROUP, query < tile_tokens * GROUP
    row = tl.load(tokens + TOKEN_FIELDS * token + ROW, live, 0)
    first_slot = tl.load(tokens + TOKEN_FIELDS * token + EARLIER_PARTS, live, 0) + token * KV_HEADS
    heads = tl.arange(0, PADDED_KV_HEADS)
    ends = tl.load(first_entries + 1 + heads, heads < KV_HEADS, last)
    for kv_head in range(tl.sum((ends <= first).to(tl.int32)), tl.sum((ends < last).to(tl.int32)) + 1):
        start = tl.maximum(first, tl.load(first_entries + kv_head)) * BLOCK_TOKENS
        end = tl.minimum(last, tl.load(first_entries + kv_head + 1)) * BLOCK_TOKENS
        if start < end:
            query_heads = qkv + row * QKV_WIDTH + (kv_head * GROUP + query % GROUP) * DIM
            queries = load_with_rope(query_heads, row, live, cos, sin, weight, eps, DIM, PADDED_DIM, PAIRS)
            result, result_lse = _attend_to_keys(
                as_operand(queries, qkv, pages), pool, entry_pages, biases, start, end, scale, BLOCK_TOKENS, DIM, KEYS
            )
            if GATED:
                result = gated(result, query_heads + KV_HEADS * GROUP * DIM, live, DIM)
            own = (first_slot + part + kv_head) * GROUP + query % GROUP
            tl.store(partials + own[:, None] * DIM + column, result, live[:, None] & (column < DIM))
            tl.store(lse + own, result_lse, live)


@triton.jit
def _attend_to_keys(
    queries: tl.tensor,
    pool: tl.tensor,
    entry_pages: tl.tensor,
    biases: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    scale: tl.tensor,
    BLOCK_TOKENS: tl.constexpr,
    DIM: tl.constexpr,
    KEYS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return the attention to the slots `start` to `end - 1` of a prefix's entries, and its base-2 log-sum-exp."""
    column = tl.arange(0, queries.shape[1])[None, :]
    highest = tl.full((queries.shape[0],), -1e30, tl.float32)
    total = tl.zeros_like(highest)
    acc = tl.zeros(queries.shape, tl.float32)
    for first in range(start, end, KEYS):
        key = first + tl.arange(0, KEYS)
        page = tl.load(entry_pages + key // BLOCK_TOKENS, key < end, 0).to(tl.int64)
        slots = pool + ((2 * page * BLOCK_TOKENS + key % BLOCK_TOKENS) * DIM)[:, None] + column
        inside = (key < end)[:, None] & (column < DIM)
        keys = from_cache(tl.load(slots, inside, 0.0), queries.dtype)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * scale
        scores += tl.load(biases + key, key < end, -float("inf"))[None, :] * LOG2_E
        new_highest = tl.maximum(highest, tl.max(scores, 1))
        weights, rescale = tl.exp2(scores - new_highest[:, None]), tl.exp2(highest - new_highest)
        values = from_cache(tl.load(slots + BLOCK_TOKENS * DIM, inside, 0.0), queries.dtype)
        acc = tl.dot(weights.to(values.dtype), values, acc * rescale[:, None], input_precision="ieee")
        highest, total = new_highest, total * rescale + tl.sum(weights, 1)
    total = tl.maximum(total, 1e-30)  # Every bias may have been -inf.
    return acc / total[:, None], highest + tl.log2(total)


@triton.jit(do_not_specialize=["layer"])
def _merge_parts(
    tokens: tl.tensor,
    partials: tl.tensor,
    partial_lse: tl.tensor,
    y: tl.tensor,
    lse: tl.tensor,
    layer: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    MERGED: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """A program merges one token's partial results for one KV head into `y`."""
    await_previous_kernel(USE_PDL)
    index, kv_head = tl.program_id(0), tl.program_id(1)
    token = tokens + TOKEN_FIELDS * index
    first_entries, part_entries = _layer_of(token, layer, KV_HEADS)
    start = tl.load(first_entries + kv_head) - tl.load(first_entries)
    end = tl.load(first_entries + kv_head + 1) - tl.load(first_entries)
    if start == end:
        return
    first_part = start // part_entries
    parts = tl.cdiv(end, part_entries) - first_part
    first = (tl.load(token + EARLIER_PARTS) + index * KV_HEADS + first_part + kv_head) * GROUP
    result, result_lse = merge_partials(
        partials + first * DIM, partial_lse + first, parts, GROUP, GROUP, HEADS, DIM, PADDED_DIM, MERGED
    )

    lane, column = tl.arange(0, HEADS), tl.arange(0, PADDED_DIM)[None, :]
    head = (tl.load(token + ROW) * KV_HEADS + kv_head) * GROUP + lane
    outputs, inside = y + head[:, None] * DIM + column, (lane < GROUP)[:, None] & (column < DIM)
    paged_lse = tl.load(lse + head, lane < GROUP, 0.0)
    highest = tl.maximum(paged_lse, result_lse)
    paged_weight, weight = tl.exp2(paged_lse - highest)[:, None], tl.exp2(result_lse - highest)[:, None]
    merged = tl.load(outputs, inside, 0.0).to(tl.float32) * paged_weight + result * weight
    tl.store(outputs, merged / (paged_weight + weight), inside)
