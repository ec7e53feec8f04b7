"""Multi-head latent attention (MLA), straight from the paged latents.

cuBLAS applies the key weights to the queries, and the value weights to each head's weighted sum of latents. In between,
all heads attend to the same latents, which serve as both keys and values. The tiles and key ranges are those of
attention.py, so a CUDA graph can replay the launches.

The kernel computes `latents @ queries.T`, because Hopper's tensor cores need 64 rows on the left and only 16 columns on
the right. The sums of 64 queries would not fit in registers.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.kernels.batch import TILE_TOKENS, Batch
from kvrelay.kernels.gpu.attention import as_operand, merge_partials
from kvrelay.kernels.gpu.device import Gpu, await_previous_kernel
from kvrelay.kernels.gpu.fp8 import from_cache, to_fp8_bits
from kvrelay.kernels.gpu.kv_store import load_with_rope, padded
from kvrelay.kernels.interface import LatentAttentionSpec


class Tile(NamedTuple):
    """A program's queries, the keys that it takes at once, and its warps."""

    queries: int
    keys: int
    warps: int


# None of these sizes has been tuned on a GPU. WIDE needs Hopper, and FP8 pages spill registers in it.
WIDE, NARROW, FLOAT32 = Tile(32, 64, 4), Tile(32, 32, 8), Tile(16, 16, 8)
WIDE_SHARED_BYTES = 200 << 10
STAGES, MERGED_AT_ONCE = 3, 16


class TritonLatentAttention:
    def __init__(self, spec: LatentAttentionSpec, gpu: Gpu) -> None:
        if spec.latent_norm.centered or spec.attention.window or spec.attention.sinks is not None:
            raise ValueError("the triton kernels give MLA an RMS norm, and no window or sinks")
        self._spec, self._gpu = spec, gpu
        self._keys, self._values = spec.keys.contiguous(), spec.values.contiguous()
        self._sizes = {
            "LATENT": spec.latent_dim,
            "PADDED_LATENT": padded(spec.latent_dim),
            "ROPE": spec.rope_dim,
            "PADDED_ROPE": padded(spec.rope_dim),
        }
        self._tile = WIDE if gpu.shared_bytes >= WIDE_SHARED_BYTES and not spec.attention.fp8_cache else NARROW
        if spec.keys.dtype == torch.float32:
            self._tile = FLOAT32

    def store(self, qkv: Tensor, batch: Batch, pages: Tensor) -> None:
        norm = self._spec.latent_norm
        _store_latent[(batch.rows,)](
            batch.positions, batch.first_block_of_row, norm.weight, norm.eps, **self._arguments(qkv, batch, pages)
        )

    def attend(self, qkv: Tensor, batch: Batch, pages: Tensor) -> Tensor:
        spec, rows = self._spec.attention, batch.rows
        queries = qkv[:, : spec.heads * spec.head_dim].unflatten(1, (spec.heads, -1))
        absorbed = qkv.new_empty(rows, spec.heads, self._spec.latent_dim)
        torch.bmm(queries[..., : self._keys.shape[1]].transpose(0, 1), self._keys, out=absorbed.transpose(0, 1))
        mixed = self._mix_latents(absorbed, qkv, batch, pages)
        y = qkv.new_empty(rows, spec.heads, self._values.shape[1])
        torch.bmm(mixed.transpose(0, 1), self._values.mT, out=y.transpose(0, 1))
        return y.flatten(1)

    def _mix_latents(self, absorbed: Tensor, qkv: Tensor, batch: Batch, pages: Tensor) -> Tensor:
        """Return each head's weighted sum of latents, which has the shape of `absorbed`: [rows, heads, latent_dim]."""
        spec, mixed = self._spec.attention, torch.empty_like(absorbed)
        common = self._arguments(qkv, batch, pages) | {"absorbed": absorbed, "scale": spec.scale * math.log2(math.e)}
        common |= {"HEADS": spec.heads, "HEAD_DIM": spec.head_dim, "KEYS": self._tile.keys}
        common |= {"num_warps": self._tile.warps, "num_stages": STAGES}
        if tiles := len(batch.prefill_tiles):
            grid = triton.cdiv(TILE_TOKENS * spec.heads, self._tile.queries), tiles
            _attend_to_latents[grid](batch.prefill_tiles, mixed, None, QUERIES=self._tile.queries, **common)
        key_ranges = batch.key_ranges_within(None)
        if ranges := len(key_ranges):
            partials = qkv.new_empty(ranges, *absorbed.shape[1:], dtype=torch.float32)
            lse = qkv.new_empty(ranges, spec.heads, dtype=torch.float32)
            queries = min(self._tile.queries, padded(spec.heads))
            grid = triton.cdiv(spec.heads, queries), ranges
            _attend_to_latents[grid](key_ranges, partials, lse, QUERIES=queries, **common)
            sizes = spec.heads, self._spec.latent_dim, padded(self._spec.latent_dim), MERGED_AT_ONCE
            _merge_ranges[spec.heads, ranges](key_ranges, partials, lse, mixed, *sizes, **self._gpu.launch)
        return mixed

    def _arguments(self, qkv: Tensor, batch: Batch, pages: Tensor) -> dict[str, object]:
        if self._spec.attention.fp8_cache:  # Triton would not prefetch a tile of its own FP8 type that has two uses.
            pages = pages.view(torch.uint8)
        tensors = {"qkv": qkv.contiguous(), "pages": pages, "blocks": batch.blocks, "cos": batch.cos, "sin": batch.sin}
        shape = {"QKV_WIDTH": qkv.shape[1], "BLOCK_TOKENS": pages.shape[3], "PAIRS": batch.cos.shape[1]}
        return {**tensors, **shape, **self._sizes, **self._gpu.launch}


@triton.jit
def _store_latent(
    positions: tl.tensor,
    first_block_of_row: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    qkv: tl.tensor,
    pages: tl.tensor,
    blocks: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    QKV_WIDTH: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    PAIRS: tl.constexpr,
    LATENT: tl.constexpr,
    PADDED_LATENT: tl.constexpr,
    ROPE: tl.constexpr,
    PADDED_ROPE: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    await_previous_kernel(USE_PDL)
    row = tl.program_id(0).to(tl.int64) + tl.arange(0, 1)
    position, ends, live = tl.load(positions + row), qkv + (row + 1) * QKV_WIDTH, row >= 0
    block = tl.load(blocks + tl.load(first_block_of_row + row) + position // BLOCK_TOKENS).to(tl.int64)
    slot = pages + ((block * BLOCK_TOKENS + position % BLOCK_TOKENS) * (LATENT + ROPE))[:, None]
    latent = load_with_rope(ends - ROPE - LATENT, row, live, None, None, weight, eps, LATENT, PADDED_LATENT, 0)
    key = load_with_rope(ends - ROPE, row, live, cos, sin, None, eps, ROPE, PADDED_ROPE, PAIRS)
    latent, key = latent.to(qkv.dtype.element_ty), key.to(qkv.dtype.element_ty)
    if pages.dtype.element_ty == tl.uint8:
        latent, key = to_fp8_bits(latent), to_fp8_bits(key)
    column, rope_column = tl.arange(0, PADDED_LATENT)[None, :], tl.arange(0, PADDED_ROPE)[None, :]
    tl.store(slot + column, latent, column < LATENT)
    tl.store(slot + LATENT + rope_column, key, rope_column < ROPE)


@triton.jit
def _attend_to_latents(
    table: tl.tensor,
    results: tl.tensor,
    lse: tl.tensor,
    absorbed: tl.tensor,
    scale: tl.tensor,
    qkv: tl.tensor,
    pages: tl.tensor,
    blocks: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    QKV_WIDTH: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    PAIRS: tl.constexpr,
    LATENT: tl.constexpr,
    PADDED_LATENT: tl.constexpr,
    ROPE: tl.constexpr,
    PADDED_ROPE: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """An entry of `table` has `HEADS` queries for each of its tokens, and a program takes `QUERIES` of them.

    With `lse`, the entries are key ranges, and each has a row of `results` and of `lse`, its base-2 log-sum-exp.
    Without it they are prefill tiles, and `results` has the batch's rows.
    """
    await_previous_kernel(USE_PDL)
    first_query, index = tl.program_id(0) * QUERIES, tl.program_id(1)
    entry = table + (4 if lse is None else 6) * index
    first_row, start, end = tl.load(entry).to(tl.int64), tl.load(entry + 1), tl.load(entry + 2)
    if start + first_query // HEADS >= end:
        return
    blocks += tl.load(entry + 3)
    end = tl.minimum(end, start + tl.cdiv(first_query + QUERIES, HEADS))
    first_tile, end_tile = 0, tl.cdiv(end, KEYS)
    if lse is not None:
        part, parts = tl.load(entry + 4), tl.load(entry + 5)
        first_tile, end_tile = end_tile * part // parts, end_tile * (part + 1) // parts

    query = first_query + tl.arange(0, QUERIES)
    column, rope_column = tl.arange(0, PADDED_LATENT)[None, :], tl.arange(0, PADDED_ROPE)[None, :]
    row, position = first_row + query // HEADS, start + query // HEADS
    live = position < end
    output = tl.arange(0, PADDED_LATENT)[:, None]
    inside = live[None, :] & (output < LATENT)
    queries = tl.load(absorbed + (first_row * HEADS + query)[None, :] * LATENT + output, inside, 0.0)
    queries = as_operand(queries.to(tl.float32), qkv, pages)
    rope_heads = qkv + row * QKV_WIDTH + (query % HEADS + 1) * HEAD_DIM - ROPE
    rope_queries = load_with_rope(rope_heads, row, live, cos, sin, None, 0.0, ROPE, PADDED_ROPE, PAIRS)
    rope_queries = as_operand(tl.trans(rope_queries), qkv, pages)

    row_max = tl.full((QUERIES,), -1e30, tl.float32)
    total = tl.zeros((QUERIES,), tl.float32)
    acc = tl.zeros((PADDED_LATENT, QUERIES), tl.float32)
    for key_tile in range(first_tile, end_tile):
        key = key_tile * KEYS + tl.arange(0, KEYS)
        block = tl.load(blocks + key // BLOCK_TOKENS, key < end, 0).to(tl.int64)
        slots = pages + ((block * BLOCK_TOKENS + key % BLOCK_TOKENS) * (LATENT + ROPE))[:, None]
        written = (key < end)[:, None]  # Other slots may hold anything, even NaN.
        latents = from_cache(tl.load(slots + column, written & (column < LATENT), 0.0), queries.dtype)
        rope_keys = from_cache(
            tl.load(slots + LATENT + rope_column, written & (rope_column < ROPE), 0.0), queries.dtype
        )
        scores = tl.dot(latents, queries, input_precision="ieee")
        scores = tl.dot(rope_keys, rope_queries, scores, input_precision="ieee")
        scores = tl.where(key[:, None] <= position[None, :], scores * scale, -float("inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 0))
        weights, rescale = tl.exp2(scores - new_max[None, :]), tl.exp2(row_max - new_max)
        acc = tl.dot(tl.trans(latents), weights.to(latents.dtype), acc * rescale[None, :], input_precision="ieee")
        row_max, total = new_max, total * rescale + tl.sum(weights, 0)

    total = tl.maximum(total, 1e-30)  # A range may have had no keys.
    own = (first_row if lse is None else index.to(tl.int64)) * HEADS + query
    tl.store(results + own[None, :] * LATENT + output, acc / total[None, :], inside)
    if lse is not None:
        tl.store(lse + own, row_max + tl.log2(total), live)


@triton.jit
def _merge_ranges(
    ranges: tl.tensor,
    partials: tl.tensor,
    lse: tl.tensor,
    mixed: tl.tensor,
    HEADS: tl.constexpr,
    LATENT: tl.constexpr,
    PADDED_LATENT: tl.constexpr,
    MERGED: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """The programs of a context's first range merge all of its ranges, one head each.

    A long context's partial results take megabytes, which is too much for the program that finishes last to read alone.
    """
    await_previous_kernel(USE_PDL)
    head, index = tl.program_id(0), tl.program_id(1)
    entry = ranges + 6 * index
    parts = tl.load(entry + 5)
    if (parts == 0) | (tl.load(entry + 4) > 0):
        return
    first = index.to(tl.int64) * HEADS + head
    merged, _ = merge_partials(
        partials + first * LATENT, lse + first, parts, HEADS, 1, 1, LATENT, PADDED_LATENT, MERGED
    )
    column = tl.arange(0, PADDED_LATENT)[None, :]
    tl.store(mixed + (tl.load(entry).to(tl.int64) * HEADS + head) * LATENT + column, merged, column < LATENT)
