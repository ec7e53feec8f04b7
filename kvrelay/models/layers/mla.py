"""The projections of multi-head latent attention (MLA), around the kernel that attends to the cached latents."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from kvrelay.cache.pages import LayerState
from kvrelay.kernels.batch import Batch
from kvrelay.kernels.interface import Attention, AttentionSpec, Kernels, LatentAttentionSpec, Linear
from kvrelay.models.layers.attention import PagedAttention
from kvrelay.models.layers.mixer import LayerContext, Mixer, MixerLayout
from kvrelay.models.spec import MLASpec
from kvrelay.models.weights import Module, Projection, Weights

LATENT_NORM_EPS = 1e-6
"""MLA's two latent RMSNorms use this epsilon, whatever the config's `rms_norm_eps` is."""


@dataclass(frozen=True)
class LowRankQueryAttention(Attention):
    """Latent attention for rows that start with the query's own latent, which `query` expands."""

    query: Linear
    rank: int
    attention: Attention

    def store(self, qkv: Tensor, batch: Batch, pages: Tensor) -> None:
        self.attention.store(qkv, batch, pages)

    def attend(self, qkv: Tensor, batch: Batch, pages: Tensor) -> Tensor:
        queries = self.query(qkv[:, : self.rank].contiguous(), None, batch.adapters)
        return self.attention.attend(queries, batch, pages)


@dataclass(frozen=True)
class MLALayout(MixerLayout):
    """The ranks divide the heads, and each computes the whole latent."""

    latent: MLASpec

    def lora_projections(self, context: LayerContext) -> Sequence[Projection]:
        """Return the projection of the layer's input, that of the query's latent if there is one, and the output's."""
        spec, latent, prefix = context.spec, self.latent, f"{context.prefix}self_attn."
        hidden, rank, key_dim = spec.hidden_size, latent.q_lora_rank, latent.nope_dim + latent.rope_dim
        query = Module(prefix + ("q_b_proj" if rank else "q_proj"), spec.heads * key_dim, rank or hidden)
        query = self._in_halves(query, spec.heads, context.ranks.shard_slice(spec.heads))
        kv = Module(f"{prefix}kv_a_proj_with_mqa", latent.kv_lora_rank + latent.rope_dim, hidden)
        kv = self._in_halves(kv, 1, slice(0, 1))
        own_values = context.ranks.shard_slice(spec.heads, latent.value_dim)
        out = Projection([Module(f"{prefix}o_proj", hidden, spec.heads * latent.value_dim, kept_inputs=own_values)])
        norm = f"{context.prefix}input_layernorm"
        if not rank:
            return Projection([query, kv], norm), out
        first = Projection([Module(f"{prefix}q_a_proj", rank, hidden), kv], norm)
        return first, Projection([query], f"{prefix}q_a_layernorm", LATENT_NORM_EPS), out

    def load(self, context: LayerContext, weights: Weights, kernels: Kernels) -> Mixer:
        latent = self.latent
        qkv, *query, out = (kernels.linear(weights.linear(one)) for one in self.lora_projections(context))
        spec = self._kernel_spec(context, weights)
        attention = kernels.latent_attention(spec)
        if latent.q_lora_rank:
            attention = LowRankQueryAttention(query[0], latent.q_lora_rank, attention)
        state = LayerState(1, 1, latent.kv_lora_rank + latent.rope_dim, spec.attention.cache_dtype(kernels.dtype))
        return PagedAttention(qkv, attention, out, state, spec.attention)

    def _kernel_spec(self, context: LayerContext, weights: Weights) -> LatentAttentionSpec:
        spec, latent, prefix = context.spec, self.latent, f"{context.prefix}self_attn."
        heads, width = len(context.ranks.shard_range(spec.heads)), latent.nope_dim + latent.value_dim
        own = context.ranks.shard_slice(spec.heads, width)
        expansion = weights.dense(Module(f"{prefix}kv_b_proj", spec.heads * width, latent.kv_lora_rank, False, own))
        keys, values = expansion.view(heads, width, -1).split([latent.nope_dim, latent.value_dim], 1)
        scale, fp8_cache = spec.layers[context.index].attention_scale, context.options.kv_cache_dtype == "fp8"
        return LatentAttentionSpec(
            attention=AttentionSpec(heads, 1, latent.nope_dim + latent.rope_dim, scale, fp8_cache=fp8_cache),
            rope_dim=latent.rope_dim,
            latent_norm=weights.norm(f"{prefix}kv_a_layernorm", latent.kv_lora_rank, LATENT_NORM_EPS),
            keys=keys.contiguous(),
            values=values.contiguous(),
        )

    def _in_halves(self, module: Module, heads: int, own_heads: slice) -> Module:
        """Keep some heads, with each one's RoPE outputs in the two halves that the kernels rotate."""
        by_head = torch.arange(module.outputs).view(heads, -1)[own_heads]
        if self.latent.interleaved:
            nope, rope = by_head.tensor_split([-self.latent.rope_dim], dim=1)
            by_head = torch.cat((nope, rope[:, 0::2], rope[:, 1::2]), dim=1)
        return replace(module, kept_outputs=by_head.flatten())
