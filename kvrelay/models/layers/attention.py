"""Attention over paged keys and values, with grouped queries, and optionally a window, norms, gates or sinks."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from kvrelay.cache.pages import LayerState
from kvrelay.cache.windows import SlidingWindow
from kvrelay.kernels.batch import Batch, Rotary
from kvrelay.kernels.interface import Attention, AttentionSpec, Kernels, Linear, LinearSpec
from kvrelay.models.layers.hidden_attention import HiddenAttention, rope_table
from kvrelay.models.layers.mixer import LayerCache, LayerContext, Mixer, MixerLayout
from kvrelay.models.weights import Module, Projection, Weights


class PagedAttention(Mixer):
    def __init__(self, qkv: Linear, attention: Attention, out: Linear, state: LayerState, spec: AttentionSpec) -> None:
        """A row of `qkv`'s result ends with the values that a token's `state` is made from."""
        self._qkv = qkv
        self._kv = qkv.last_outputs(state.heads * state.parts * state.width)
        self._attention = attention
        self.out = out
        self.state = state
        self.spec = spec

    def write(self, hidden: Tensor, batch: Batch, cache: LayerCache) -> Tensor:
        qkv = self._qkv(hidden, None, batch.adapters)
        self._attention.store(qkv, batch, cache[0])
        return qkv

    def mix(self, projected: Tensor, batch: Batch, cache: LayerCache) -> Tensor:
        return self._attention.attend(projected, batch, cache[0])

    def restore(self, hidden: Tensor, batch: Batch, cache: LayerCache) -> None:
        self._attention.store(self._kv(hidden, None, batch.adapters), batch, cache[0])

    def parts(self) -> tuple[Attention, Linear]:
        return self._attention, self._qkv


@dataclass(frozen=True, kw_only=True)
class AttentionLayout(MixerLayout):
    """The defaults are Llama's. The ranks divide the heads."""

    norm: str = "input_layernorm"
    qkv: tuple[str, str, str] | str = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    qkv_order: Literal["by part", "by head"] = "by part"
    """A single `qkv` module has all queries, then keys and then values, or has those of each head together."""
    out: str = "self_attn.o_proj"
    query_norm: str = "self_attn.q_norm"
    key_norm: str = "self_attn.k_norm"
    sinks: str = "self_attn.sinks"
    transposed: bool = False

    def lora_projections(self, context: LayerContext) -> Sequence[Projection]:
        out = self.out_projection(context)
        # A pool of hidden states folds the key and value weights into attention itself, which takes no adapter.
        return (self.qkv_projection(context), out) if context.options.pool_form == "kv" else (out,)

    def load(self, context: LayerContext, weights: Weights, kernels: Kernels) -> Mixer:
        spec, form = self.kernel_spec(context, weights), context.options.pool_form
        rotary = context.spec.rotary or Rotary()
        qkv = weights.linear(self.qkv_projection(context))
        out = kernels.linear(weights.linear(self.out_projection(context)))
        if form != "kv":
            return HiddenAttention(spec, qkv, out, kernels, rope_table(rotary, kernels.device), form == "hidden-fp8")
        if spec.fp8_cache:
            qkv = _without_key_bias(qkv, spec, 2 * len(rotary.frequencies))
        state = LayerState(spec.kv_heads, 2, spec.head_dim, spec.cache_dtype(kernels.dtype))
        mixer = PagedAttention(kernels.linear(qkv), kernels.attention(spec), out, state, spec)
        if spec.window and spec.window < context.spec.max_positions:
            mixer.window = SlidingWindow(spec.window)
        return mixer

    def kernel_spec(self, context: LayerContext, weights: Weights) -> AttentionSpec:
        spec, ranks, prefix = context.spec, context.ranks, context.prefix
        layer = spec.layers[context.index]
        query_norm = key_norm = sinks = None
        if spec.query_key_norm:
            query_norm = weights.norm(prefix + self.query_norm, spec.head_dim)
            key_norm = weights.norm(prefix + self.key_norm, spec.head_dim)
        if spec.attention_sinks:
            own_heads = ranks.shard_slice(spec.heads)
            sinks = weights.tensor(prefix + self.sinks, spec.heads, kept=own_heads, dtype=torch.float32)
        return AttentionSpec(
            heads=len(ranks.shard_range(spec.heads)),
            kv_heads=len(ranks.shard_range(spec.kv_heads)),
            head_dim=spec.head_dim,
            scale=layer.attention_scale,
            window=layer.window,
            query_norm=query_norm,
            key_norm=key_norm,
            fp8_cache=context.options.kv_cache_dtype == "fp8",
            layer=context.index,
            sinks=sinks,
            gated=spec.gated_attention,
        )

    def qkv_projection(self, context: LayerContext) -> Projection:
        """Its outputs are this rank's queries, any gates, keys and values."""
        spec, ranks = context.spec, context.ranks
        queries, keys = (heads * spec.head_dim for heads in (spec.heads, spec.kv_heads))
        own_queries, own_keys = (ranks.shard_slice(heads, spec.head_dim) for heads in (spec.heads, spec.kv_heads))

        def module(name: str, outputs: int, kept: slice | Tensor) -> Module:
            name = context.prefix + name
            return Module(name, outputs, spec.hidden_size, spec.qkv_bias, kept, transposed=self.transposed)

        if isinstance(self.qkv, str):
            outputs = torch.arange(queries + 2 * keys)
            if self.qkv_order == "by head":
                outputs = outputs.view(spec.heads, 3, -1).transpose(0, 1).flatten()
            query, key, value = outputs.split([queries, keys, keys])
            modules = [module(self.qkv, len(outputs), torch.cat((query[own_queries], key[own_keys], value[own_keys])))]
        else:
            modules = [module(self.qkv[0], queries, own_queries), *(module(n, keys, own_keys) for n in self.qkv[1:])]
        if spec.gated_attention:  # The query module has each head's query and then its gates.
            by_head = torch.arange(2 * queries).view(spec.heads, 2, -1)[ranks.shard_slice(spec.heads)]
            modules[0] = replace(modules[0], outputs=2 * queries, kept_outputs=by_head.transpose(0, 1).flatten())
        return Projection(modules, context.prefix + self.norm)

    def out_projection(self, context: LayerContext) -> Projection:
        spec = context.spec
        module = Module(
            context.prefix + self.out,
            spec.hidden_size,
            spec.heads * spec.head_dim,
            spec.out_bias,
            kept_inputs=context.ranks.shard_slice(spec.heads, spec.head_dim),
            transposed=self.transposed,
        )
        return Projection([module])


def _without_key_bias(qkv: LinearSpec, spec: AttentionSpec, rotated: int) -> LinearSpec:
    """Return the QKV projection with no bias on the part of each key after its first `rotated` values.

    That bias adds the same to all of a query's scores, so softmax cancels it, unless a sink takes part. Pythia's is far
    larger than the rest of its keys, and would use up FP8's precision.
    """
    if qkv.bias is None or spec.key_norm or spec.sinks is not None:
        return qkv
    bias = qkv.bias.clone()
    bias.view(-1, spec.head_dim)[-2 * spec.kv_heads : -spec.kv_heads, rotated:] = 0
    return replace(qkv, bias=bias)
