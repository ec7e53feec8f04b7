"""Gives query and key heads their norm and position, and writes keys and values to their pages."""

import triton
import triton.language as tl
from torch import Tensor

from kvrelay.kernels.batch import Batch
from kvrelay.kernels.interface import AttentionSpec, Norm

SMALLEST_PRODUCT = 16
"""Triton multiplies no matrices with a shorter side."""


def padded(size: int) -> int:
    return max(SMALLEST_PRODUCT, int(triton.next_power_of_2(size)))


def head_arguments(
    qkv: Tensor, batch: Batch, pages: Tensor, spec: AttentionSpec, norm: Norm | None
) -> dict[str, object]:
    """Those that every kernel which places heads and finds pages takes."""
    pairs = batch.cos.shape[1]
    return {
        "qkv": qkv,
        "pages": pages,
        "blocks": batch.blocks,
        "cos": batch.cos if pairs else None,
        "sin": batch.sin if pairs else None,
        "weight": norm.weight if norm else None,
        "eps": norm.eps if norm else 0.0,
        "QKV_WIDTH": qkv.shape[1],
        "KV_HEADS": spec.kv_heads,
        "BLOCK_TOKENS": pages.shape[3],
        "DIM": spec.head_dim,
        "PADDED_DIM": padded(spec.head_dim),
        "PAIRS": pairs,
    }


def store(qkv: Tensor, batch: Batch, pages: Tensor, spec: AttentionSpec) -> None:
    heads = min(8, triton.next_power_of_2(spec.kv_heads))
    _store[batch.rows, triton.cdiv(spec.kv_heads, heads)](
        batch.positions,
        batch.first_block_of_row,
        HEADS_A_PROGRAM=heads,
        **head_arguments(qkv, batch, pages, spec, spec.key_norm),
    )


@triton.jit
def placed(
    heads: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    PAIRS: tl.constexpr,
) -> tl.tensor:
    """The heads that begin at the pointers `heads`, in the batch's `rows`, as float32 [heads, PADDED_DIM]."""
    column = tl.arange(0, PADDED_DIM)[None, :]
    head = tl.load(heads[:, None] + column, live[:, None] & (column < DIM), 0.0).to(tl.float32)
    if weight is not None:
        shrink = tl.rsqrt(tl.sum(head * head, 1) / DIM + eps)[:, None]
        head *= shrink * tl.load(weight + column, column < DIM, 0.0).to(tl.float32)
    if PAIRS > 0:
        turns, opposite = live[:, None] & (column < 2 * PAIRS), (column + PAIRS) % (2 * PAIRS)
        partner = tl.load(heads[:, None] + opposite, turns, 0.0).to(tl.float32)
        if weight is not None:
            partner *= shrink * tl.load(weight + opposite).to(tl.float32)
        angle = rows[:, None] * PAIRS + column % PAIRS
        partner = tl.where(column < PAIRS, -partner, partner)
        head = head * tl.load(cos + angle, turns, 1.0) + partner * tl.load(sin + angle, turns, 0.0)
    return head


@triton.jit
def key_offset(
    block: tl.tensor,
    kv_head: tl.tensor,
    position: tl.tensor,
    KV_HEADS: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    DIM: tl.constexpr,
) -> tl.tensor:
    """Within a layer's pages. The value lies BLOCK_TOKENS * DIM further on."""
    return ((block.to(tl.int64) * KV_HEADS + kv_head) * 2 * BLOCK_TOKENS + position % BLOCK_TOKENS) * DIM


@triton.jit
def _store(
    positions: tl.tensor,
    first_block_of_row: tl.tensor,
    qkv: tl.tensor,
    pages: tl.tensor,
    blocks: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    QKV_WIDTH: tl.constexpr,
    KV_HEADS: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    PAIRS: tl.constexpr,
    HEADS_A_PROGRAM: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * HEADS_A_PROGRAM + tl.arange(0, HEADS_A_PROGRAM)
    live, column = head < KV_HEADS, tl.arange(0, PADDED_DIM)[None, :]
    inside = live[:, None] & (column < DIM)

    keys = qkv + (row + 1) * QKV_WIDTH - (2 * KV_HEADS - head) * DIM
    position = tl.load(positions + row)
    block = tl.load(blocks + tl.load(first_block_of_row + row) + position // BLOCK_TOKENS)
    slots = pages + key_offset(block, head, position, KV_HEADS, BLOCK_TOKENS, DIM)[:, None] + column
    rows = row + tl.zeros_like(head)
    tl.store(slots, placed(keys, rows, live, cos, sin, weight, eps, DIM, PADDED_DIM, PAIRS), inside)
    tl.store(slots + BLOCK_TOKENS * DIM, tl.load(keys[:, None] + KV_HEADS * DIM + column, inside), inside)
