"""The kernels in plain torch. They run on any device, and every other set is tested against them."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from kvrelay.kernels.batch import Batch, upload
from kvrelay.kernels.compacted import CompactedPrefix
from kvrelay.kernels.interface import (
    SWIGLU_ALPHA,
    SWIGLU_LIMIT,
    Activation,
    AttentionSpec,
    GatedDeltaSpec,
    Kernels,
    LatentAttentionSpec,
    LinearSpec,
    MoEKernelSpec,
    Norm,
)
from kvrelay.kernels.lora import AdapterRows
from kvrelay.kernels.quantized import QuantizedWeight
from kvrelay.kernels.reference_delta import ReferenceGatedDelta
from kvrelay.kernels.reference_experts import ReferenceMoE
from kvrelay.kernels.reference_latent import ReferenceLatentAttention
from kvrelay.kernels.reference_steps import causal_mask, normalize, rotate, to_cache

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
    first_output: int = field(default=0, kw_only=True)
    """`last_outputs` has dropped this many rows of the weight, which adapters still count."""

    def __call__(self, x: Tensor, residual: Tensor | None = None, adapters: AdapterRows | None = None) -> Tensor:
        spec = self.spec
        x = normalize(x, spec.norm)
        y = functional.linear(x, self._dense(spec.weight), spec.bias)
        if adapters and spec.site is not None:
            self._add_updates(y, x, spec.site, adapters)
        if spec.activation == "clamped_swiglu":
            gate, value = y.clamp(max=SWIGLU_LIMIT).chunk(2, dim=-1)
            y = gate * (SWIGLU_ALPHA * gate).sigmoid() * (value.clamp(min=-SWIGLU_LIMIT) + 1)
        elif spec.gated:
            gate, value = y.chunk(2, dim=-1)
            y = ACTIVATIONS[spec.activation](gate) * value
        else:
            y = ACTIVATIONS[spec.activation](y)
        if residual is not None:
            y += residual
        return y.float() if spec.float_output else y

    def last_outputs(self, outputs: int) -> "ReferenceLinear":
        bias = None if self.spec.bias is None else self.spec.bias[-outputs:]
        spec = replace(self.spec, weight=self.spec.weight[-outputs:], bias=bias)
        return replace(self, spec=spec, first_output=self.first_output + self.spec.weight.shape[0] - outputs)

    def weight_rows(self, indices: Tensor) -> Tensor:
        return self._dense(self.spec.weight[indices])

    def _add_updates(self, y: Tensor, x: Tensor, site: int, adapters: AdapterRows) -> None:
        for adapter, table in adapters.rows.items():
            rows = upload(table, x.device)
            for a, b, first_output in adapter.updates.get(site, ()):
                b, first = b[max(0, self.first_output - first_output) :], max(0, first_output - self.first_output)
                y[rows, first : first + len(b)] += x[rows] @ a.T @ b.T

    def _dense(self, weight: Tensor | QuantizedWeight) -> Tensor:
        return weight if isinstance(weight, Tensor) else weight.dequantized(self.dtype)


@dataclass(frozen=True)
class ReferenceNorm:
    norm: Norm

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        y = normalize(x, self.norm)
        return y if residual is None else y + residual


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
            skipped = max(0, start + 1 - (spec.window or end)) // pages.shape[3]
            blocks = batch.blocks[first_block + skipped : first_block + -(-end // pages.shape[3])]
            start, end = start - skipped * pages.shape[3], end - skipped * pages.shape[3]
            keys, values = pages[blocks].to(qkv.dtype).permute(2, 1, 0, 3, 4).flatten(2, 3)[:, None, :, :end]
            own_queries, mask = queries[None, :, row : row + end - start], causal_mask(spec, start, end, qkv.device)
            if spec.sinks is not None:
                keys, values, mask = _with_sinks(spec.sinks, keys, values, mask)
            if span.prefix:
                attended = self._attend_with_prefix(span.prefix, own_queries, keys, values, mask)
            else:
                attended = functional.scaled_dot_product_attention(
                    own_queries, keys, values, attn_mask=mask, scale=spec.scale, enable_gqa=True
                )
            outputs.append(attended[0].transpose(0, 1).flatten(1))
        y = torch.cat(outputs)
        return y * qkv[:, y.shape[1] : 2 * y.shape[1]].sigmoid() if spec.gated else y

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

    def latent_attention(self, spec: LatentAttentionSpec) -> ReferenceLatentAttention:
        return ReferenceLatentAttention(spec)

    def gated_delta(self, spec: GatedDeltaSpec) -> ReferenceGatedDelta:
        return ReferenceGatedDelta(spec)

    def moe(self, spec: MoEKernelSpec) -> ReferenceMoE:
        return ReferenceMoE(spec, self)

    def norm(self, norm: Norm) -> ReferenceNorm:
        return ReferenceNorm(norm)


def _with_sinks(sinks: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """Add a key and a value of zeros, and return them with a mask that gives that key each head's sink as its score."""
    biases = sinks.new_zeros(len(sinks), 1 if mask is None else len(mask), keys.shape[2] + 1)
    if mask is not None:
        biases[..., :-1].masked_fill_(~mask, -torch.inf)
    biases[..., -1] = sinks[:, None]
    return functional.pad(keys, (0, 0, 0, 1)), functional.pad(values, (0, 0, 0, 1)), biases[None].to(keys.dtype)
