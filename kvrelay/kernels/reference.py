"""The kernels in plain torch. They run on any device, and every other set is tested against them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from kvrelay.kernels.batch import Batch
from kvrelay.kernels.compacted import CompactedPrefix
from kvrelay.kernels.interface import Activation, AttentionSpec, Kernels, LinearSpec, Norm
from kvrelay.kernels.quantized import QuantizedWeight

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
}


@dataclass(frozen=True)
class ReferenceLinear:
    """A quantized weight stays packed, and is dequantized for each call."""

    spec: LinearSpec
    dtype: torch.dtype

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        spec = self.spec
        y = functional.linear(normalize(x, spec.norm), self._dense(spec.weight), spec.bias)
        if spec.gated:
            gate, value = y.chunk(2, dim=-1)
            y = ACTIVATIONS[spec.activation](gate) * value
        else:
            y = ACTIVATIONS[spec.activation](y)
        if residual is not None:
            y += residual
        return y.float() if spec.float_output else y

    def last_outputs(self, outputs: int) -> "ReferenceLinear":
        bias = None if self.spec.bias is None else self.spec.bias[-outputs:]
        return replace(self, spec=replace(self.spec, weight=self.spec.weight[-outputs:], bias=bias))

    def weight_rows(self, indices: Tensor) -> Tensor:
        return self._dense(self.spec.weight[indices])

    def _dense(self, weight: Tensor | QuantizedWeight) -> Tensor:
        return weight if isinstance(weight, Tensor) else weight.dequantized(self.dtype)


@dataclass(frozen=True)
class ReferenceAttention:
    spec: AttentionSpec

    def store(self, qkv: Tensor, batch: Batch, pages: Tensor) -> None:
        spec, block_tokens = self.spec, pages.shape[3]
        kv = qkv[:, -2 * spec.kv_heads * spec.head_dim :]
        keys, values = kv.unflatten(1, (2, spec.kv_heads, spec.head_dim)).unbind(1)
        keys = rotate(normalize(keys, spec.key_norm), batch.cos, batch.sin)
        blocks = batch.blocks[batch.first_block_of_row + batch.positions // block_tokens]
        pages[blocks, :, :, batch.positions % block_tokens] = to_cache(torch.stack((keys, values), 2), pages)

    def attend(self, qkv: Tensor, batch: Batch, pages: Tensor) -> Tensor:
        spec = self.spec
        queries = qkv[:, : spec.heads * spec.head_dim].unflatten(1, (spec.heads, spec.head_dim))
        queries = rotate(normalize(queries, spec.query_norm), batch.cos, batch.sin).transpose(0, 1)
        outputs = []
        for span, (row, start, end, first_block) in zip(batch.spans, batch.span_table.tolist(), strict=True):
            blocks = batch.blocks[first_block : first_block + -(-end // pages.shape[3])]
            keys, values = pages[blocks].to(qkv.dtype).permute(2, 1, 0, 3, 4).flatten(2, 3)[:, None, :, :end]
            own_queries, mask = queries[None, :, row : row + end - start], causal_mask(spec, start, end, qkv.device)
            if span.prefix:
                attended = self._attend_with_prefix(span.prefix, own_queries, keys, values, mask)
            else:
                attended = functional.scaled_dot_product_attention(
                    own_queries, keys, values, attn_mask=mask, scale=spec.scale, enable_gqa=True
                )
            outputs.append(attended[0].transpose(0, 1).flatten(1))
        return torch.cat(outputs)

    def _attend_with_prefix(
        self, prefix: CompactedPrefix, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None
    ) -> Tensor:
        """Take one softmax over the prefix's keys and the span's own. Tensors are [1, heads, tokens, head_dim]."""
        spec = self.spec
        prefix.check_layer(spec.layer, spec.kv_heads)
        bounds = prefix.first_entries[spec.layer * spec.kv_heads :][: spec.kv_heads + 1].tolist()
        own_biases = torch.zeros(queries.shape[2], keys.shape[2], device=keys.device)
        if mask is not None:
            own_biases.masked_fill_(~mask, -torch.inf)
        outputs = []
        for head, head_queries in enumerate(queries.float().chunk(spec.kv_heads, dim=1)):
            entries = slice(bounds[head], bounds[head + 1])
            prefix_keys, prefix_values = prefix.pool[prefix.pages[entries]].float().transpose(0, 1).flatten(1, 2)
            prefix_biases = prefix.biases[entries].flatten().expand(len(own_biases), -1)
            attended = functional.scaled_dot_product_attention(
                head_queries,
                torch.cat((prefix_keys, keys[0, head].float()))[None, None],
                torch.cat((prefix_values, values[0, head].float()))[None, None],
                attn_mask=torch.cat((prefix_biases, own_biases), dim=1),
                scale=spec.scale,
                enable_gqa=True,
            )
            outputs.append(attended)
        return torch.cat(outputs, dim=1).to(queries.dtype)


class ReferenceKernels(Kernels):
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.name = "reference"
        self.device = device
        self.dtype = dtype

    def linear(self, spec: LinearSpec) -> ReferenceLinear:
        weight = spec.weight
        kept = self.keep(weight) if isinstance(weight, Tensor) else replace(weight, values=self.keep(weight.values))
        return ReferenceLinear(replace(spec, weight=kept), self.dtype)

    def attention(self, spec: AttentionSpec) -> ReferenceAttention:
        return ReferenceAttention(spec)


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
    return functional.rms_norm(x, x.shape[-1:], norm.weight, norm.eps)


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
