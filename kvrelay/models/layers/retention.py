"""The projections of a power-retention layer, which are attention's and one more for its gates."""

from collections.abc import Sequence

import torch
from torch import Tensor

from kvrelay.cache.keys import BLOCK_TOKENS
from kvrelay.cache.pages import LayerState
from kvrelay.cache.windows import folded_window
from kvrelay.kernels.batch import Batch
from kvrelay.kernels.interface import AttentionSpec, Kernels, Linear
from kvrelay.kernels.retention import PowerRetention, page_width, state_size
from kvrelay.models.layers.attention import AttentionLayout
from kvrelay.models.layers.mixer import LayerCache, LayerContext, Mixer
from kvrelay.models.weights import Module, Projection, Weights


class RetentionMixer(Mixer):
    replayable = False

    def __init__(
        self, linears: Sequence[Linear], spec: AttentionSpec, switch_over_tokens: int | None, kernels: Kernels
    ) -> None:
        self._qkv, self._gates, self.out = linears
        width, size = page_width(spec.head_dim), state_size(spec.head_dim)
        self.state = LayerState(spec.kv_heads, 1, width, kernels.dtype)
        self.snapshot = LayerState(spec.kv_heads, 1, -(-size // BLOCK_TOKENS), torch.float32)
        self.window = folded_window(size * torch.float32.itemsize, width * kernels.dtype.itemsize, switch_over_tokens)
        self._retention = PowerRetention(spec, self.window.start, kernels.device)

    def write(self, hidden: Tensor, batch: Batch, cache: LayerCache) -> Tensor:
        projected = torch.cat([linear(hidden, None, batch.adapters) for linear in (self._qkv, self._gates)], dim=1)
        self._retention.store(projected, batch, cache[0])
        return projected

    def mix(self, projected: Tensor, batch: Batch, cache: LayerCache) -> Tensor:
        pages, slots = cache
        return self._retention.attend(projected, batch, pages, slots)

    def advance(self, projected: Tensor, batch: Batch, cache: LayerCache) -> None:
        pages, slots = cache
        self._retention.fold(batch, pages, slots)


class RetentionLayout(AttentionLayout):
    def lora_projections(self, context: LayerContext) -> Sequence[Projection]:
        spec, own_heads = context.spec, context.ranks.shard_slice(context.spec.kv_heads)
        name = f"{context.prefix}self_attn.g_proj"
        gates = Module(name, spec.kv_heads, spec.hidden_size, spec.qkv_bias, own_heads, quantizable=False)
        gate_projection = Projection([gates], context.prefix + self.norm)
        return self.qkv_projection(context), gate_projection, self.out_projection(context)

    def load(self, context: LayerContext, weights: Weights, kernels: Kernels) -> Mixer:
        linears = [kernels.linear(weights.linear(projection)) for projection in self.lora_projections(context)]
        return RetentionMixer(linears, self.kernel_spec(context, weights), context.spec.switch_over_tokens, kernels)
