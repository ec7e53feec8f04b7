"""Attention for `--pool-form hidden`, which caches each layer's normalized input instead of its keys and values.

Decode uses weight absorption, as MLA does: the key weights are applied to the query, and the value weights to the
weighted sum of the inputs, so neither is applied to each cached token. Only the part of a key that RoPE or a key norm
affects is projected for every token. A prefill chunk has too many queries for that to pay, so it projects all keys and
values.
"""

import math
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from kvrelay.cache.pages import LayerState
from kvrelay.kernels.batch import Batch, Rotary, Span
from kvrelay.kernels.interface import AttentionSpec, Kernels, Linear, LinearSpec
from kvrelay.kernels.reference_steps import causal_mask, normalize, rotate
from kvrelay.models.layers.mixer import LayerCache, Mixer
from kvrelay.models.quantization.layout import fuse, fuse_dense

FP8 = torch.float8_e4m3fn
MAX_ABSORBED_QUERIES = 4


class RopeTable:
    """RoPE's cos and sin for positions from 0. The table grows on demand, and all layers and steps share it."""

    def __init__(self, rotary: Rotary, device: torch.device) -> None:
        self.width = 2 * len(rotary.frequencies)
        self._rotary, self._device = rotary, device
        self._table = Batch([Span((), 0, 1)], rotary, device)

    def rotate(self, keys: Tensor) -> Tensor:
        """Apply RoPE to keys [tokens, heads, at least `width`], whose first token is at position 0."""
        table = self._table  # Another model's thread may replace it meanwhile.
        if len(keys) > table.rows:
            table = self._table = Batch([Span((), 0, 2 * len(keys))], self._rotary, self._device)
        return rotate(keys, table.cos[: len(keys)], table.sin[: len(keys)])


@cache
def rope_table(rotary: Rotary, device: torch.device) -> RopeTable:
    return RopeTable(rotary, device)


class HiddenAttention(Mixer):
    """A projected row holds the queries and then the normalized input."""

    replayable = False

    def __init__(
        self, spec: AttentionSpec, qkv: LinearSpec, out: Linear, kernels: Kernels, rope: RopeTable, fp8: bool
    ) -> None:
        self._spec = spec
        self.out = out
        queries = spec.heads * spec.head_dim
        self._hidden_size = qkv.weight.shape[1]
        self._norm = qkv.norm
        self._rope = rope
        # torch multiplies by the key and value weights, so they are dequantized. The query's stay as they are.
        query_weight = fuse([qkv.weight[:queries]], kernels.device, kernels.dtype)
        kv_weight = fuse_dense([qkv.weight[queries:]], kernels.device, kernels.dtype)
        bias = kv_weight.new_zeros(qkv.weight.shape[0]) if qkv.bias is None else qkv.bias
        self._query = kernels.linear(replace(qkv, weight=query_weight, bias=bias[:queries], norm=None))
        self._keys, self._values = kv_weight.view(2, spec.kv_heads, spec.head_dim, -1)
        self._key_bias, self._value_bias = bias[queries:].view(2, spec.kv_heads, 1, spec.head_dim)

        self._projected_dim = spec.head_dim if spec.key_norm else rope.width
        """The number of leading values in each key whose weights cannot be absorbed into the query."""
        self._project = None
        if self._projected_dim:
            weight = self._keys[:, : self._projected_dim].flatten(0, 1)
            key_bias = self._key_bias[..., : self._projected_dim].flatten()
            self._project = kernels.linear(replace(qkv, weight=weight, bias=key_bias, norm=None))

        self._scale = None
        if fp8 and (norm := qkv.norm):
            # A normalized value is at most sqrt(hidden_size), so one fixed scale per channel suits every token.
            max_bias = 0 if norm.bias is None else norm.bias.abs()
            bound = norm.weight.float().abs() * math.sqrt(self._hidden_size) + max_bias
            self._scale = bound.clamp(min=1e-20) * 1.01 / torch.finfo(FP8).max
            self._fp8_values = torch.arange(256, dtype=torch.uint8).view(FP8).float().nan_to_num().to(kernels.device)
        self.state = LayerState(1, 1, self._hidden_size, torch.uint8 if fp8 else kernels.dtype)

    def write(self, hidden: Tensor, batch: Batch, cache: LayerCache) -> Tensor:
        normed = normalize(hidden, self._norm)
        self._store(normed, batch, cache[0])
        return torch.cat((self._query(normed), normed), dim=1)

    def restore(self, hidden: Tensor, batch: Batch, cache: LayerCache) -> None:
        self._store(normalize(hidden, self._norm), batch, cache[0])

    def _store(self, normed: Tensor, batch: Batch, pages: Tensor) -> None:
        batch.write_rows(pages, normed if self._scale is None else (normed / self._scale).to(FP8).view(torch.uint8))

    def mix(self, projected: Tensor, batch: Batch, cache: LayerCache) -> Tensor:
        spec = self._spec
        outputs = []
        queries = projected[:, : -self._hidden_size].unflatten(1, (spec.heads, spec.head_dim))
        queries = rotate(normalize(queries, spec.query_norm), batch.cos, batch.sin).transpose(0, 1)
        for rows, start, end, stored in batch.read_rows(cache[0]):
            attend = self._attend_absorbed if end - start <= MAX_ABSORBED_QUERIES else self._attend_expanded
            mask = causal_mask(spec, start, end, projected.device)
            attended = attend(queries[:, rows], self._inputs(stored, projected.dtype), mask)
            outputs.append(attended.transpose(0, 1).flatten(1))
        return torch.cat(outputs)

    def _inputs(self, stored: Tensor, dtype: torch.dtype) -> Tensor:
        if self._scale is None:
            return stored
        return self._fp8_values.index_select(0, stored.flatten().int()).view(stored.shape).mul_(self._scale).to(dtype)

    def _attend_absorbed(self, queries: Tensor, inputs: Tensor, mask: Tensor | None) -> Tensor:
        """Attend with queries [heads, rows, head_dim]. Softmax cancels the absorbed key bias, so it is left out."""
        spec, rows, split = self._spec, queries.shape[1], self._projected_dim
        grouped = queries.reshape(spec.kv_heads, -1, spec.head_dim)
        inputs_fp32 = inputs.float()
        scores = inputs_fp32.new_zeros(spec.kv_heads, grouped.shape[1], len(inputs))
        if split < spec.head_dim:
            scores += (grouped[..., split:] @ self._keys[:, split:]).float() @ inputs_fp32.T
        if self._project:
            keys = self._norm_and_rotate(self._project(inputs).unflatten(1, (spec.kv_heads, split)))
            scores += grouped[..., :split].float() @ keys.float().permute(1, 2, 0)
        scores = scores.view(spec.heads, rows, -1) * spec.scale
        weights = (scores if mask is None else scores.masked_fill(~mask, -math.inf)).softmax(-1)
        mixed = (weights @ inputs_fp32).to(queries.dtype).view(spec.kv_heads, -1, self._hidden_size)
        return torch.baddbmm(self._value_bias, mixed, self._values.mT).view(queries.shape)

    def _attend_expanded(self, queries: Tensor, inputs: Tensor, mask: Tensor | None) -> Tensor:
        keys, values = (
            functional.linear(inputs, weight.flatten(0, 1), bias.flatten()).unflatten(1, weight.shape[:2])
            for weight, bias in ((self._keys, self._key_bias), (self._values, self._value_bias))
        )
        keys, values = self._norm_and_rotate(keys).transpose(0, 1), values.transpose(0, 1)
        return functional.scaled_dot_product_attention(
            queries[None], keys[None], values[None], attn_mask=mask, scale=self._spec.scale, enable_gqa=True
        )[0]

    def _norm_and_rotate(self, keys: Tensor) -> Tensor:
        return self._rope.rotate(normalize(keys, self._spec.key_norm))
