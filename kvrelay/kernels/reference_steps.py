"""The small steps that kernels in plain torch share: norms, RoPE, masks and rounding to the KV cache's dtype."""

import torch
from torch import Tensor
from torch.nn import functional

from kvrelay.kernels.interface import AttentionSpec, Norm


def to_cache(values: Tensor, pages: Tensor) -> Tensor:
    """Round the values to the pages' dtype. FP8 saturates, where torch's own conversion may give NaN."""
    if pages.dtype != torch.float8_e4m3fn:
        return values
    largest = torch.finfo(pages.dtype).max
    return values.clamp(-largest, largest).to(pages.dtype)


def normalize(x: Tensor, norm: Norm | None) -> Tensor:
    if norm is None:
        return x
    if norm.centered:
        return functional.layer_norm(x, x.shape[-1:], norm.weight, norm.bias, norm.eps)
    return functional.rms_norm(x.to(norm.weight.dtype), x.shape[-1:], norm.weight, norm.eps).to(x.dtype)


def rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Apply RoPE to [rows, heads, head_dim]. Element i is paired with element i + pairs, as in GPT-NeoX."""
    pairs = cos.shape[1]
    if not pairs:
        return heads
    cos, sin = cos[:, None], sin[:, None]
    first, second, rest = heads.split([pairs, pairs, heads.shape[-1] - 2 * pairs], dim=-1)
    return torch.cat((first * cos - second * sin, second * cos + first * sin, rest), dim=-1).to(heads.dtype)


def causal_mask(spec: AttentionSpec, start: int, end: int, device: torch.device) -> Tensor | None:
    """Return the causal and sliding-window mask [end - start, end], or None if a single query sees every key."""
    window = spec.window or end
    if end - start == 1 and window >= end:
        return None
    distance = torch.arange(start, end, device=device)[:, None] - torch.arange(end, device=device)
    return (distance >= 0) & (distance < window)
