"""Paged causal attention with an online softmax, as in FlashAttention.

A program takes one KV head, and all query heads that share it, for a tile of tokens, so it reads each page once. A
prefill has enough tiles to fill the device. A decode token's context is instead split among several programs, as in
FlashDecoding, and a second kernel merges their results.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.kernels.batch import Batch
from kvrelay.kernels.gpu.kv_store import MIN_DOT_SIZE, head_arguments, key_offset, load_with_rope, padded
from kvrelay.kernels.interface import AttentionSpec

MAX_SPLITS = 32
PROGRAMS_PER_SM = 4
# These sizes keep a program within the 99 KiB of shared memory that the smallest supported GPUs have.
QUERY_TILE_BYTES, KEY_TILE_BYTES = 32 << 10, 16 << 10


def attend(qkv: Tensor, batch: Batch, pages: Tensor, spec: AttentionSpec, sm_count: int) -> Tensor:
    """The launch depends on the spans' lengths and never on their context lengths, so a CUDA graph can replay it."""
    group = spec.heads // spec.kv_heads
    head_bytes = padded(spec.head_dim) * qkv.itemsize
    y = qkv.new_empty(batch.rows, spec.heads * spec.head_dim)
    common = head_arguments(qkv, batch, pages, spec, spec.query_norm) | {
        "scale": spec.scale * math.log2(math.e),
        "WINDOW": spec.window,
        "GROUP": group,
        "KEYS": max(MIN_DOT_SIZE, min(64, KEY_TILE_BYTES // head_bytes)),
        "num_stages": 2,
    }
    queries = max(padded(group), min(128, QUERY_TILE_BYTES // head_bytes))
    tiles = batch.prefill_tiles(queries // group)
    if len(tiles):
        _attend[len(tiles), spec.kv_heads, 1](tiles, y, None, QUERIES=queries, num_warps=8, **common)
    if count := len(batch.decode_spans):
        splits = min(MAX_SPLITS, triton.cdiv(PROGRAMS_PER_SM * sm_count, count * spec.kv_heads))
        partials = qkv.new_empty(count, spec.heads, splits, spec.head_dim, dtype=torch.float32)
        lse = qkv.new_empty(count, spec.heads, splits, dtype=torch.float32)
        _attend[count, spec.kv_heads, splits](batch.decode_spans, partials, lse, QUERIES=padded(group), **common)
        _merge[count, spec.heads](
            batch.decode_spans, partials, lse, y, splits, spec.head_dim, padded(spec.head_dim), MAX_SPLITS
        )
    return y


@triton.jit
def _attend(
    tiles: tl.tensor,
    y: tl.tensor,
    lse: tl.tensor,
    qkv: tl.tensor,
    pages: tl.tensor,
    blocks: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    scale: tl.tensor,
    QKV_WIDTH: tl.constexpr,
    KV_HEADS: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    PAIRS: tl.constexpr,
    WINDOW: tl.constexpr,
    GROUP: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """If `lse` is given, `y` gets each split's partial result, and `lse` its base-2 log-sum-exp."""
    tile, kv_head, split, splits = tl.program_id(0), tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    first_row, start, end = tl.load(tiles + 4 * tile), tl.load(tiles + 4 * tile + 1), tl.load(tiles + 4 * tile + 2)
    blocks += tl.load(tiles + 4 * tile + 3)

    lane, column = tl.arange(0, QUERIES), tl.arange(0, PADDED_DIM)[None, :]
    position, head = start + lane // GROUP, kv_head * GROUP + lane % GROUP
    row, live = first_row.to(tl.int64) + lane // GROUP, position < end
    query_heads = qkv + row * QKV_WIDTH + head * DIM
    queries = load_with_rope(query_heads, row, live, cos, sin, weight, eps, DIM, PADDED_DIM, PAIRS)
    queries = queries.to(pages.dtype.element_ty)

    oldest = 0 if WINDOW is None else tl.maximum(start + 1 - WINDOW, 0) // KEYS
    tiles_per_split = tl.cdiv(tl.cdiv(end, KEYS) - oldest, splits)
    row_max = tl.full((QUERIES,), -1e30, tl.float32)
    total = tl.zeros((QUERIES,), tl.float32)
    acc = tl.zeros((QUERIES, PADDED_DIM), tl.float32)
    first_tile = oldest + split * tiles_per_split
    for key_tile in range(first_tile, tl.minimum(first_tile + tiles_per_split, tl.cdiv(end, KEYS))):
        key = key_tile * KEYS + tl.arange(0, KEYS)
        block = tl.load(blocks + key // BLOCK_TOKENS, key < end, 0)
        slots = pages + key_offset(block, kv_head, key, KV_HEADS, BLOCK_TOKENS, DIM)[:, None] + column
        written = (key < end)[:, None] & (column < DIM)  # Other slots may hold anything, even NaN.
        scores = tl.dot(queries, tl.trans(tl.load(slots, written, 0.0)), input_precision="ieee") * scale
        seen = key[None, :] <= position[:, None]
        if WINDOW is not None:
            seen &= key[None, :] > position[:, None] - WINDOW
        scores = tl.where(seen, scores, -float("inf"))

        new_max = tl.maximum(row_max, tl.max(scores, 1))
        weights, rescale = tl.exp2(scores - new_max[:, None]), tl.exp2(row_max - new_max)
        values = tl.load(slots + BLOCK_TOKENS * DIM, written, 0.0)
        acc = tl.dot(weights.to(values.dtype), values, acc * rescale[:, None], input_precision="ieee")
        row_max, total = new_max, total * rescale + tl.sum(weights, 1)

    total = tl.maximum(total, 1e-30)  # A split of a short context may have had no keys.
    if lse is None:
        offset = row * KV_HEADS * GROUP + head
    else:
        offset = (tile.to(tl.int64) * KV_HEADS * GROUP + head) * splits + split
        tl.store(lse + offset, row_max + tl.log2(total), live)
    tl.store(y + offset[:, None] * DIM + column, acc / total[:, None], live[:, None] & (column < DIM))


@triton.jit(do_not_specialize=["splits"])
def _merge(
    decode_spans: tl.tensor,
    partials: tl.tensor,
    lse: tl.tensor,
    y: tl.tensor,
    splits: tl.tensor,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
) -> None:
    span, head, heads = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    split, column = tl.arange(0, MAX_SPLITS), tl.arange(0, PADDED_DIM)
    offset = (span * heads + head) * splits + split
    split_lse = tl.load(lse + offset, split < splits, -float("inf"))
    weights = tl.exp2(split_lse - tl.max(split_lse))
    inside = (split < splits)[:, None] & (column < DIM)[None, :]
    acc = tl.sum(weights[:, None] * tl.load(partials + offset[:, None] * DIM + column[None, :], inside, 0.0), 0)
    row = tl.load(decode_spans + 4 * span).to(tl.int64)
    tl.store(y + (row * heads + head) * DIM + column, acc / tl.sum(weights), column < DIM)
