"""Applies the per-head RMSNorm and RoPE, and writes keys and values to the paged KV cache."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.kernels.batch import Batch
from kvrelay.kernels.gpu.device import Gpu, await_previous_kernel
from kvrelay.kernels.gpu.fp8 import to_fp8_bits
from kvrelay.kernels.interface import AttentionSpec, Norm

MIN_DOT_SIZE = 16
"""`tl.dot` needs every side of its matrices to be at least this long."""


def padded(size: int) -> int:
    return max(MIN_DOT_SIZE, int(triton.next_power_of_2(size)))


def head_arguments(
    qkv: Tensor, batch: Batch, pages: Tensor, spec: AttentionSpec, norm: Norm | None
) -> dict[str, object]:
    """Return the arguments that the store and attention kernels have in common."""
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


def store(qkv: Tensor, batch: Batch, pages: Tensor, spec: AttentionSpec, gpu: Gpu) -> None:
    heads = min(8, triton.next_power_of_2(spec.kv_heads))
    _store[batch.rows, triton.cdiv(spec.kv_heads, heads)](
        batch.positions,
        batch.first_block_of_row,
        HEADS_PER_PROGRAM=heads,
        **head_arguments(qkv, batch, pages.view(torch.uint8) if spec.fp8_cache else pages, spec, spec.key_norm),
        **gpu.launch,
    )


@triton.jit
def load_with_rope(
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
    """Load the heads at pointers `heads`, apply the norm and the RoPE of `rows`, and return [heads, PADDED_DIM]."""
    column = tl.arange(0, PADDED_DIM)[None, :]
    head = tl.load(heads[:, None] + column, live[:, None] & (column < DIM), 0.0).to(tl.float32)
    if weight is not None:
        inverse_rms = tl.rsqrt(tl.sum(head * head, 1) / DIM + eps)[:, None]
        head *= inverse_rms * tl.load(weight + column, column < DIM, 0.0).to(tl.float32)
    if PAIRS > 0:
        rotated, opposite = live[:, None] & (column < 2 * PAIRS), (column + PAIRS) % (2 * PAIRS)
        partner = tl.load(heads[:, None] + opposite, rotated, 0.0).to(tl.float32)
        if weight is not None:
            partner *= inverse_rms * tl.load(weight + opposite).to(tl.float32)
        angle = rows[:, None] * PAIRS + column % PAIRS
        partner = tl.where(column < PAIRS, -partner, partner)
        head = head * tl.load(cos + angle, rotated, 1.0) + partner * tl.load(sin + angle, rotated, 0.0)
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
    """Return a key's offset within a layer's pages. Its value is BLOCK_TOKENS * DIM elements further on."""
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
    HEADS_PER_PROGRAM: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    await_previous_kernel(USE_PDL)
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * HEADS_PER_PROGRAM + tl.arange(0, HEADS_PER_PROGRAM)
    live, column = head < KV_HEADS, tl.arange(0, PADDED_DIM)[None, :]
    inside = live[:, None] & (column < DIM)

    keys = qkv + (row + 1) * QKV_WIDTH - (2 * KV_HEADS - head) * DIM
    position = tl.load(positions + row)
    block = tl.load(blocks + tl.load(first_block_of_row + row) + position // BLOCK_TOKENS)
    slots = pages + key_offset(block, head, position, KV_HEADS, BLOCK_TOKENS, DIM)[:, None] + column
    rows = row + tl.zeros_like(head)
    key = load_with_rope(keys, rows, live, cos, sin, weight, eps, DIM, PADDED_DIM, PAIRS).to(qkv.dtype.element_ty)
    value = tl.load(keys[:, None] + KV_HEADS * DIM + column, inside)
    if pages.dtype.element_ty == tl.uint8:
        key, value = to_fp8_bits(key), to_fp8_bits(value)
    tl.store(slots, key, inside)
    tl.store(slots + BLOCK_TOKENS * DIM, value, inside)
