"""Paged causal attention with an online softmax, as in FlashAttention.

A program takes one KV head and the query heads that share it, so it reads each page once for all of them. A prefill's
program takes a tile of queries. A decode token's context is instead split by key ranges, as in FlashDecoding, and the
program that finishes last merges the results.

The launches depend only on the sizes of the batch's tables, so a CUDA graph can replay them. An entry of zeros in a
table is padding.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.kernels.batch import TILE_TOKENS, Batch
from kvrelay.kernels.gpu.device import Gpu, await_previous_kernel, only_if
from kvrelay.kernels.gpu.fp8 import from_cache
from kvrelay.kernels.gpu.kv_store import MIN_DOT_SIZE, head_arguments, key_offset, load_with_rope, padded
from kvrelay.kernels.interface import AttentionSpec

LOG2_E = tl.constexpr(math.log2(math.e))
# These sizes keep a program within the 99 KiB of shared memory that the smallest supported GPUs have.
QUERY_TILE_BYTES, KEY_TILE_BYTES = 32 << 10, 16 << 10
MERGED_HEADS_AT_ONCE = 64
# The two kernels' warp and stage counts have not been tuned on a GPU.
PREFILL: dict[str, int] = {"num_warps": 8, "num_stages": 2}
DECODE: dict[str, int] = {"num_warps": 4, "num_stages": 3}


def shared_arguments(qkv: Tensor, batch: Batch, pages: Tensor, spec: AttentionSpec, gpu: Gpu) -> dict[str, object]:
    """Return the arguments that the attention kernels have in common."""
    if spec.fp8_cache and not gpu.has_fp8:
        pages = pages.view(torch.uint8)
    return {
        **head_arguments(qkv, batch, pages, spec, spec.query_norm),
        **gpu.launch,
        "scale": spec.scale * math.log2(math.e),
        "WINDOW": spec.window,
        "GROUP": spec.heads // spec.kv_heads,
        "GATED": spec.gated,
        "KEYS": max(MIN_DOT_SIZE, min(64, KEY_TILE_BYTES // (padded(spec.head_dim) * qkv.itemsize))),
    }


def merge_sizes(group: int) -> dict[str, int]:
    heads = triton.next_power_of_2(group)
    return {"HEADS": heads, "MERGED": max(1, MERGED_HEADS_AT_ONCE // heads)}


def attend(
    qkv: Tensor, batch: Batch, pages: Tensor, spec: AttentionSpec, arrivals: Tensor, gpu: Gpu
) -> tuple[Tensor, Tensor]:
    """Return the result, and its base-2 log-sum-exp as [rows, heads].

    `arrivals` are int32 zeros, which count the finished key ranges of each KV head. The kernel leaves them zero.
    """
    group = spec.heads // spec.kv_heads
    head_bytes = padded(spec.head_dim) * qkv.itemsize
    y = qkv.new_empty(batch.rows, spec.heads * spec.head_dim)
    y_lse = qkv.new_empty(batch.rows, spec.heads, dtype=torch.float32)
    common = shared_arguments(qkv, batch, pages, spec, gpu) | {"sinks": spec.sinks}
    if tiles := len(batch.prefill_tiles):
        queries = max(MIN_DOT_SIZE, min(128, QUERY_TILE_BYTES // head_bytes))
        programs_per_tile = triton.cdiv(TILE_TOKENS * group, queries)
        _prefill[spec.kv_heads, programs_per_tile, tiles](
            batch.prefill_tiles, y, y_lse, QUERIES=queries, **common | PREFILL
        )
    key_ranges = batch.key_ranges_within(spec.window)
    if ranges := len(key_ranges):
        if ranges * spec.kv_heads > len(arrivals):
            arrivals = arrivals.new_zeros(ranges * spec.kv_heads)
        partials = qkv.new_empty(ranges, spec.heads, spec.head_dim, dtype=torch.float32)
        lse = qkv.new_empty(ranges, spec.heads, dtype=torch.float32)
        sizes = {"QUERIES": padded(group)} | merge_sizes(group)
        _decode[spec.kv_heads, ranges](key_ranges, y, y_lse, partials, lse, arrivals, **common | sizes | DECODE)
    return y, y_lse


@triton.jit
def as_operand(queries: tl.tensor, qkv: tl.tensor, pages: tl.tensor) -> tl.tensor:
    """Convert queries to the products' type. With FP8 pages float16 replaces bfloat16, as FP8 converts to it faster."""
    if qkv.dtype.element_ty == tl.bfloat16 and pages.dtype.element_ty != tl.bfloat16:
        operand = tl.clamp(queries, -65504.0, 65504.0, tl.PropagateNan.ALL).to(tl.float16)
    else:
        operand = queries.to(qkv.dtype.element_ty)
    return operand


@triton.jit
def gated(results: tl.tensor, gates: tl.tensor, live: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    """Multiply each head's result by the sigmoid of its gates, to which `gates` points."""
    column = tl.arange(0, results.shape[1])[None, :]
    return results * tl.sigmoid(tl.load(gates[:, None] + column, live[:, None] & (column < DIM), 0.0).to(tl.float32))


@triton.jit
def _start_softmax(sinks: tl.tensor, head: tl.tensor, has_sink: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return each query's highest score and its sum of weights before any key."""
    if sinks is None:
        sink = tl.full(head.shape, -float("inf"), tl.float32)
    else:
        sink = tl.load(sinks + head, has_sink, -float("inf")) * LOG2_E
    row_max = tl.maximum(sink, -1e30)
    return row_max, tl.exp2(sink - row_max)


@triton.jit
def _attend_to_tiles(
    acc: tl.tensor,
    row_max: tl.tensor,
    total: tl.tensor,
    queries: tl.tensor,
    position: tl.tensor,
    first_tile: tl.tensor,
    end_tile: tl.tensor,
    oldest: tl.tensor,
    end: tl.tensor,
    pages: tl.tensor,
    blocks: tl.tensor,
    kv_head: tl.tensor,
    scale: tl.tensor,
    KV_HEADS: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    DIM: tl.constexpr,
    WINDOW: tl.constexpr,
    KEYS: tl.constexpr,
    MASKED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Carry the online softmax over some tiles of keys. Unless `MASKED`, every query must see all of their keys.

    Only the keys from `oldest` to `end - 1` are read. Other slots may hold anything, even NaN.
    """
    column = tl.arange(0, queries.shape[1])[None, :]
    for key_tile in range(first_tile, end_tile):
        key = key_tile * KEYS + tl.arange(0, KEYS)
        if MASKED:
            is_read = key < end if WINDOW is None else (key >= oldest) & (key < end)
            block = tl.load(blocks + key // BLOCK_TOKENS, is_read, 0)
            written = is_read[:, None] & (column < DIM)
        else:
            block = tl.load(blocks + key // BLOCK_TOKENS)
            written = column < DIM
        slots = pages + key_offset(block, kv_head, key, KV_HEADS, BLOCK_TOKENS, DIM)[:, None] + column
        keys = from_cache(tl.load(slots, written, 0.0), queries.dtype)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee")
        if MASKED:
            seen = key[None, :] <= position[:, None]
            if WINDOW is not None:
                seen &= key[None, :] > position[:, None] - WINDOW
            scores = tl.where(seen, scores, -float("inf"))

        new_max = tl.maximum(row_max, tl.max(scores, 1) * scale)
        weights, rescale = tl.exp2(scores * scale - new_max[:, None]), tl.exp2(row_max - new_max)
        values = from_cache(tl.load(slots + BLOCK_TOKENS * DIM, written, 0.0), queries.dtype)
        acc = tl.dot(weights.to(values.dtype), values, acc * rescale[:, None], input_precision="ieee")
        row_max, total = new_max, total * rescale + tl.sum(weights, 1)
    return acc, row_max, total


@triton.jit
def _prefill(
    tiles: tl.tensor,
    y: tl.tensor,
    y_lse: tl.tensor,
    qkv: tl.tensor,
    pages: tl.tensor,
    blocks: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    scale: tl.tensor,
    sinks: tl.tensor,
    QKV_WIDTH: tl.constexpr,
    KV_HEADS: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    PAIRS: tl.constexpr,
    WINDOW: tl.constexpr,
    GROUP: tl.constexpr,
    GATED: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """A tile has `GROUP` queries for each of its tokens, and a program takes `QUERIES` of them."""
    await_previous_kernel(USE_PDL)
    kv_head, first_query, tile = tl.program_id(0), tl.program_id(1) * QUERIES, tiles + 4 * tl.program_id(2)
    first_row, start, end = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2)
    first_position = start + first_query // GROUP
    if first_position >= end:
        return
    blocks += tl.load(tile + 3)
    end = tl.minimum(end, start + tl.cdiv(first_query + QUERIES, GROUP))

    query, column = first_query + tl.arange(0, QUERIES), tl.arange(0, PADDED_DIM)[None, :]
    position, head = start + query // GROUP, kv_head * GROUP + query % GROUP
    row, live = first_row.to(tl.int64) + query // GROUP, position < end
    query_heads = qkv + row * QKV_WIDTH + head * DIM
    queries = load_with_rope(query_heads, row, live, cos, sin, weight, eps, DIM, PADDED_DIM, PAIRS)
    queries = as_operand(queries, qkv, pages)

    row_max, total = _start_softmax(sinks, head, live)
    acc = tl.zeros((QUERIES, PADDED_DIM), tl.float32)
    oldest = 0 if WINDOW is None else tl.maximum(first_position + 1 - WINDOW, 0)
    # fmt: off
    if WINDOW is None:
        first_masked = first_position // KEYS
        acc, row_max, total = _attend_to_tiles(
            acc, row_max, total, queries, position, 0, first_masked, oldest, end,
            pages, blocks, kv_head, scale, KV_HEADS, BLOCK_TOKENS, DIM, WINDOW, KEYS, False,
        )
    else:
        first_masked = oldest // KEYS
    acc, row_max, total = _attend_to_tiles(
        acc, row_max, total, queries, position, first_masked, tl.cdiv(end, KEYS), oldest, end,
        pages, blocks, kv_head, scale, KV_HEADS, BLOCK_TOKENS, DIM, WINDOW, KEYS, True,
    )
    # fmt: on
    own, total = row * KV_HEADS * GROUP + head, tl.maximum(total, 1e-30)
    acc /= total[:, None]
    if GATED:
        acc = gated(acc, query_heads + KV_HEADS * GROUP * DIM, live, DIM)
    tl.store(y + own[:, None] * DIM + column, acc, live[:, None] & (column < DIM))
    tl.store(y_lse + own, row_max + tl.log2(total), live)


@triton.jit
def _decode(
    ranges: tl.tensor,
    y: tl.tensor,
    y_lse: tl.tensor,
    partials: tl.tensor,
    lse: tl.tensor,
    arrivals: tl.tensor,
    qkv: tl.tensor,
    pages: tl.tensor,
    blocks: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    scale: tl.tensor,
    sinks: tl.tensor,
    QKV_WIDTH: tl.constexpr,
    KV_HEADS: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    PAIRS: tl.constexpr,
    WINDOW: tl.constexpr,
    GROUP: tl.constexpr,
    GATED: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    HEADS: tl.constexpr,
    MERGED: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """A context with several ranges has each one's result in `partials`, and its base-2 log-sum-exp in `lse`."""
    await_previous_kernel(USE_PDL)
    kv_head, index = tl.program_id(0), tl.program_id(1)
    entry = ranges + 6 * index
    row, end, first_block = tl.load(entry).to(tl.int64), tl.load(entry + 2), tl.load(entry + 3)
    part, parts = tl.load(entry + 4), tl.load(entry + 5)
    if parts == 0:
        return

    lane = tl.arange(0, QUERIES)
    head, live, same = kv_head * GROUP + lane, lane < GROUP, tl.zeros((QUERIES,), tl.int32)
    query_heads = qkv + row * QKV_WIDTH + head * DIM
    queries = load_with_rope(query_heads, row + same, live, cos, sin, weight, eps, DIM, PADDED_DIM, PAIRS)
    queries = as_operand(queries, qkv, pages)

    oldest = 0 if WINDOW is None else tl.maximum(end - WINDOW, 0)
    oldest_tile = oldest // KEYS
    tiles = tl.cdiv(end, KEYS) - oldest_tile
    row_max, total = _start_softmax(sinks, head, only_if(part == 0, live))
    acc = tl.zeros((QUERIES, PADDED_DIM), tl.float32)
    first_tile, end_tile = oldest_tile + tiles * part // parts, oldest_tile + tiles * (part + 1) // parts
    # fmt: off
    acc, row_max, total = _attend_to_tiles(
        acc, row_max, total, queries, end - 1 + same, first_tile, end_tile, oldest, end,
        pages, blocks + first_block, kv_head, scale, KV_HEADS, BLOCK_TOKENS, DIM, WINDOW, KEYS, True,
    )
    # fmt: on
    total = tl.maximum(total, 1e-30)  # A range of a short window may have had no keys.
    acc /= total[:, None]
    if GATED:  # The merge is a weighted mean, so each range's result may be gated before it.
        acc = gated(acc, query_heads + KV_HEADS * GROUP * DIM, live, DIM)
    first_head = (row * KV_HEADS + kv_head) * GROUP
    y, y_lse = y + first_head * DIM, y_lse + first_head
    if parts == 1:
        _store_heads(y, y_lse, acc, row_max + tl.log2(total), GROUP, DIM)
    else:
        own = (index * KV_HEADS + kv_head) * GROUP
        _store_heads(partials + own * DIM, lse + own, acc, row_max + tl.log2(total), GROUP, DIM)
        first = (index - part) * KV_HEADS + kv_head
        tl.debug_barrier()  # One thread counts the program's arrival, so all others must have stored by then.
        if tl.atomic_add(arrivals + first, 1) == parts - 1:
            tl.store(arrivals + first, 0)
            partials, lse = partials + first * GROUP * DIM, lse + first * GROUP
            merged, merged_lse = merge_partials(
                partials, lse, parts, KV_HEADS * GROUP, GROUP, HEADS, DIM, PADDED_DIM, MERGED
            )
            _store_heads(y, y_lse, merged, merged_lse, GROUP, DIM)


@triton.jit
def _store_heads(
    to: tl.tensor, to_lse: tl.tensor, results: tl.tensor, lse: tl.tensor, GROUP: tl.constexpr, DIM: tl.constexpr
) -> None:
    """Store the first `GROUP` heads' results and log-sum-exps."""
    head, column = tl.arange(0, results.shape[0]), tl.arange(0, results.shape[1])[None, :]
    tl.store(to + head[:, None] * DIM + column, results, (head < GROUP)[:, None] & (column < DIM))
    tl.store(to_lse + head, lse, head < GROUP)


@triton.jit
def merge_partials(
    partials: tl.tensor,
    lse: tl.tensor,
    parts: tl.tensor,
    STRIDE: tl.constexpr,
    GROUP: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    MERGED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Merge one KV head's partial results, which lie `STRIDE` heads apart. Return the result and its log-sum-exp.

    It takes `MERGED` at a time. Other SMs wrote them, so the loads bypass L1.
    """
    head, column = tl.arange(0, HEADS), tl.arange(0, PADDED_DIM)
    highest = tl.full((HEADS,), -1e30, tl.float32)
    total = tl.zeros((HEADS,), tl.float32)
    acc = tl.zeros((HEADS, PADDED_DIM), tl.float32)
    for first in range(0, parts, MERGED):
        part = first + tl.arange(0, MERGED)[:, None]
        offset, live = part * STRIDE + head[None, :], (part < parts) & (head < GROUP)[None, :]
        part_lse = tl.load(lse + offset, live, -1e30, cache_modifier=".cg")
        inside = live[:, :, None] & (column < DIM)[None, None, :]
        results = tl.load(partials + offset[:, :, None] * DIM + column[None, None, :], inside, 0, cache_modifier=".cg")
        new_highest = tl.maximum(highest, tl.max(part_lse, 0))
        weights, rescale = tl.exp2(part_lse - new_highest[None, :]), tl.exp2(highest - new_highest)
        acc = acc * rescale[:, None] + tl.sum(weights[:, :, None] * results, 0)
        highest, total = new_highest, total * rescale + tl.sum(weights, 0)
    return acc / total[:, None], highest + tl.log2(total)
