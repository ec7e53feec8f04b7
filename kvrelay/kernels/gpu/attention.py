"""Causal attention that reads the pages where they lie, with a running softmax.

A program takes one key and value head, and every query head that shares it for a tile of tokens, so the pages are read
once for them all. A prompt has tiles enough to fill the device. A single token's context is split among several
programs instead, and a second kernel merges their results.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.kernels.batch import Batch
from kvrelay.kernels.gpu.kv_store import SMALLEST_PRODUCT, head_arguments, key_offset, padded, placed
from kvrelay.kernels.interface import AttentionSpec

MOST_SPLITS = 32
PROGRAMS_A_PROCESSOR = 4
# With these, a program fits the 99 KiB of shared memory that the smallest supported GPUs have.
QUERY_TILE_BYTES, KEY_TILE_BYTES = 32 << 10, 16 << 10


def attend(qkv: Tensor, batch: Batch, pages: Tensor, spec: AttentionSpec, processors: int) -> Tensor:
    """How it is launched depends on the spans' lengths alone, never their contexts', so a graph can replay it."""
    group, head_bytes = spec.heads // spec.kv_heads, padded(spec.head_dim) * qkv.itemsize
    y = qkv.new_empty(batch.rows, spec.heads * spec.head_dim)
    common = head_arguments(qkv, batch, pages, spec, spec.query_norm) | {
        "scale": spec.scale * math.log2(math.e),
        "WINDOW": spec.window,
        "GROUP": group,
        "KEYS": max(SMALLEST_PRODUCT, min(64, KEY_TILE_BYTES // head_bytes)),
        "num_stages": 2,
    }
    queries = max(padded(group), min(128, QUERY_TILE_BYTES // head_bytes))
    if len(tiles := batch.prompt_tiles(queries // group)):
        _attend[len(tiles), spec.kv_heads, 1](tiles, y, None, QUERIES=queries, num_warps=8, **common)
    if count := len(batch.singles):
        splits = min(MOST_SPLITS, triton.cdiv(PROGRAMS_A_PROCESSOR * processors, count * spec.kv_heads))
        parts = qkv.new_empty(count, spec.heads, splits, spec.head_dim, dtype=torch.float32)
        masses = qkv.new_empty(count, spec.heads, splits, dtype=torch.float32)
        _attend[count, spec.kv_heads, splits](batch.singles, parts, masses, QUERIES=padded(group), **common)
        _merge[count, spec.heads](
            batch.singles, parts, masses, y, splits, spec.head_dim, padded(spec.head_dim), MOST_SPLITS
        )
    return y


@triton.jit
def _attend(
    tiles: tl.tensor,
    y: tl.tensor,
    masses: tl.tensor,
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
    """With `masses`, `y` takes each split's result, and `masses` the base-2 logarithm of its softmax's sum."""
    tile, kv_head, split, splits = tl.program_id(0), tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    first_row, start, end = tl.load(tiles + 4 * tile), tl.load(tiles + 4 * tile + 1), tl.load(tiles + 4 * tile + 2)
    blocks += tl.load(tiles + 4 * tile + 3)

    lane, column = tl.arange(0, QUERIES), tl.arange(0, PADDED_DIM)[None, :]
    position, head = start + lane // GROUP, kv_head * GROUP + lane % GROUP
    row, live = first_row.to(tl.int64) + lane // GROUP, position < end
    queries = placed(qkv + row * QKV_WIDTH + head * DIM, row, live, cos, sin, weight, eps, DIM, PADDED_DIM, PAIRS)
    queries = queries.to(pages.dtype.element_ty)

    oldest = 0 if WINDOW is None else tl.maximum(start + 1 - WINDOW, 0) // KEYS
    share = tl.cdiv(tl.cdiv(end, KEYS) - oldest, splits)
    peak = tl.full((QUERIES,), -1e30, tl.float32)
    total = tl.zeros((QUERIES,), tl.float32)
    mixed = tl.zeros((QUERIES, PADDED_DIM), tl.float32)
    for run in range(oldest + split * share, tl.minimum(oldest + (split + 1) * share, tl.cdiv(end, KEYS))):
        key = run * KEYS + tl.arange(0, KEYS)
        block = tl.load(blocks + key // BLOCK_TOKENS, key < end, 0)
        slots = pages + key_offset(block, kv_head, key, KV_HEADS, BLOCK_TOKENS, DIM)[:, None] + column
        written = (key < end)[:, None] & (column < DIM)  # other slots may hold anything, even NaN
        scores = tl.dot(queries, tl.trans(tl.load(slots, written, 0.0)), input_precision="ieee") * scale
        seen = key[None, :] <= position[:, None]
        if WINDOW is not None:
            seen &= key[None, :] > position[:, None] - WINDOW
        scores = tl.where(seen, scores, -float("inf"))

        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, shrink = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        values = tl.load(slots + BLOCK_TOKENS * DIM, written, 0.0)
        mixed = tl.dot(weights.to(values.dtype), values, mixed * shrink[:, None], input_precision="ieee")
        peak, total = new_peak, total * shrink + tl.sum(weights, 1)

    total = tl.maximum(total, 1e-30)  # a split of a short context may have had no keys
    if masses is None:
        place = row * KV_HEADS * GROUP + head
    else:
        place = (tile.to(tl.int64) * KV_HEADS * GROUP + head) * splits + split
        tl.store(masses + place, peak + tl.log2(total), live)
    tl.store(y + place[:, None] * DIM + column, mixed / total[:, None], live[:, None] & (column < DIM))


@triton.jit(do_not_specialize=["splits"])
def _merge(
    singles: tl.tensor,
    parts: tl.tensor,
    masses: tl.tensor,
    y: tl.tensor,
    splits: tl.tensor,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    MOST_SPLITS: tl.constexpr,
) -> None:
    single, head, heads = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    split, column = tl.arange(0, MOST_SPLITS), tl.arange(0, PADDED_DIM)
    place = (single * heads + head) * splits + split
    mass = tl.load(masses + place, split < splits, -float("inf"))
    weights = tl.exp2(mass - tl.max(mass))
    inside = (split < splits)[:, None] & (column < DIM)[None, :]
    mixed = tl.sum(weights[:, None] * tl.load(parts + place[:, None] * DIM + column[None, :], inside, 0.0), 0)
    row = tl.load(singles + 4 * single).to(tl.int64)
    tl.store(y + (row * heads + head) * DIM + column, mixed / tl.sum(weights), column < DIM)
