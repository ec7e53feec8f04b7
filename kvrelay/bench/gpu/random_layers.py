"""Builds the specs of single layers with random weights, and their inputs, on torch's default device."""

from collections.abc import Sequence
from dataclasses import is_dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from kvrelay.cache.keys import BLOCK_TOKENS
from kvrelay.kernels.interface import AttentionSpec, GatedDeltaSpec, LatentAttentionSpec, Norm
from kvrelay.kernels.lora import LowRank

Value = TypeVar("Value")


def moved(value: Value, where: torch.device | torch.dtype) -> Value:
    """Return a tensor, or a spec with all of its tensors, on another device or with its 16-bit floats in a dtype."""
    result: Any = value
    if isinstance(value, Tensor):
        if isinstance(where, torch.device) or value.dtype in (torch.float16, torch.bfloat16):
            result = value.to(where)
    elif is_dataclass(value) and not isinstance(value, type):
        result = replace(value, **{name: moved(field, where) for name, field in vars(value).items()})
    elif isinstance(value, dict):
        result = {key: moved(item, where) for key, item in value.items()}
    elif isinstance(value, list | tuple):
        result = getattr(value, "_make", type(value))(moved(item, where) for item in value)
    return result  # type: ignore[no-any-return]


def random_norm(width: int, dtype: torch.dtype, centered: bool) -> Norm:
    bias = torch.randn(width).to(dtype) if centered else None
    return Norm((torch.rand(width) + 0.5).to(dtype), bias, 1e-5, centered)


def exactly_normalized(rows: int, hidden: int, dtype: torch.dtype) -> Tensor:
    """Return rows that an RMSNorm turns into its weights with random signs, so that no dtype rounds them."""
    signs: Tensor = torch.randint(2, (rows, hidden)) * 2 - 1
    return (signs * torch.randint(-2, 3, (rows, 1)).exp2()).to(dtype)


def random_update(inputs: int, outputs: int, rank: int, first_output: int, dtype: torch.dtype) -> LowRank:
    a, b = torch.randn(rank, inputs) / inputs**0.5, torch.randn(outputs, rank) / rank**0.5
    return LowRank(a.to(dtype), b.to(dtype), first_output)


def random_qkv(spec: AttentionSpec, rows: int, dtype: torch.dtype) -> Tensor:
    query_heads = 2 * spec.heads if spec.gated else spec.heads
    return torch.randn(rows, (query_heads + 2 * spec.kv_heads) * spec.head_dim).to(dtype)


def scratch_behind_window(blocks: Sequence[int], start: int, window: int, scratch: int) -> list[int]:
    """Return the block table with `scratch` for each block that is wholly behind the window of position `start`."""
    freed = max(0, start + 1 - window) // BLOCK_TOKENS
    return [scratch] * freed + list(blocks[freed:])


def random_latent(
    heads: int,
    nope_dim: int,
    rope_dim: int,
    latent_dim: int,
    value_dim: int,
    dtype: torch.dtype,
    fp8_cache: bool = False,
) -> LatentAttentionSpec:
    head_dim = nope_dim + rope_dim
    return LatentAttentionSpec(
        attention=AttentionSpec(heads, 1, head_dim, head_dim**-0.5, fp8_cache=fp8_cache),
        rope_dim=rope_dim,
        latent_norm=random_norm(latent_dim, dtype, centered=False),
        keys=(torch.randn(heads, nope_dim, latent_dim) / latent_dim**0.5).to(dtype),
        values=(torch.randn(heads, value_dim, latent_dim) / latent_dim**0.5).to(dtype),
    )


def random_latent_qkv(spec: LatentAttentionSpec, rows: int, dtype: torch.dtype) -> Tensor:
    queries = spec.attention.heads * spec.attention.head_dim
    return torch.randn(rows, queries + spec.latent_dim + spec.rope_dim).to(dtype)


def random_delta(key_heads: int, value_heads: int, key_dim: int, value_dim: int, taps: int = 4) -> GatedDeltaSpec:
    """The heads' decay rates range from a long memory to almost none."""
    return GatedDeltaSpec(
        key_heads=key_heads,
        value_heads=value_heads,
        key_dim=key_dim,
        value_dim=value_dim,
        convolution=torch.randn(2 * key_heads * key_dim + value_heads * value_dim, taps) / taps**0.5,
        decay_rate=torch.logspace(-2, 0.5, value_heads),
        step_bias=torch.randn(value_heads),
        norm=random_norm(value_dim, torch.float32, centered=False),
    )


def random_projected(spec: GatedDeltaSpec, rows: int, dtype: torch.dtype) -> Tensor:
    return torch.randn(rows, len(spec.convolution) + spec.value_heads * (spec.value_dim + 2)).to(dtype)


def random_slots(spec: GatedDeltaSpec, count: int) -> Tensor:
    """Return slots in the shape of a store's pages, so a head's state is followed by padding."""
    return torch.randn(count, spec.key_heads, 1, BLOCK_TOKENS, -(-spec.state_size // BLOCK_TOKENS))
