"""The projections of a gated-delta layer, around the kernel that runs its recurrence."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from kvrelay.cache.keys import BLOCK_TOKENS
from kvrelay.cache.pages import LayerState
from kvrelay.kernels.batch import Batch
from kvrelay.kernels.interface import GatedDelta, GatedDeltaSpec, Kernels, Linear, Norm
from kvrelay.models.layers.mixer import LayerCache, LayerContext, Mixer, MixerLayout
from kvrelay.models.spec import DeltaSpec
from kvrelay.models.weights import Module, Projection, Weights


class GatedDeltaMixer(Mixer):
    def __init__(self, inputs: Sequence[Linear], spec: GatedDeltaSpec, out: Linear, kernels: Kernels) -> None:
        """The outputs of `inputs`, side by side, are the kernel's input."""
        self._inputs = inputs
        self._rule = kernels.gated_delta(spec)
        self.out = out
        self.snapshot = LayerState(spec.key_heads, 1, -(-spec.state_size // BLOCK_TOKENS), torch.float32)

    def write(self, hidden: Tensor, batch: Batch, cache: LayerCache) -> Tensor:
        parts = [linear(hidden, None, batch.adapters) for linear in self._inputs]
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)

    def mix(self, projected: Tensor, batch: Batch, cache: LayerCache) -> Tensor:
        return self._rule(projected, batch, cache[0])

    def parts(self) -> tuple[GatedDelta, Linear] | None:
        return (self._rule, self._inputs[0]) if len(self._inputs) == 1 else None


@dataclass(frozen=True)
class GatedDeltaLayout(MixerLayout):
    """The ranks divide the key heads. The names are Qwen's: z is the output gate, b the beta, and a the time step."""

    delta: DeltaSpec
    by_key_head: bool
    """Whether there are two input modules that each have all of a key head's outputs together, or four that do not."""

    def lora_projections(self, context: LayerContext) -> Sequence[Projection]:
        """Return the projections of the layer's input, and then the output's."""
        spec, delta = context.spec, self.delta
        group = delta.value_heads // delta.key_heads
        key, value = delta.key_dim, group * delta.value_dim

        def module(name: str, *widths: int, quantizable: bool = True) -> Module:
            outputs, kept = delta.key_heads * sum(widths), self._own_outputs(context, widths, self.by_key_head)
            name = f"{context.prefix}linear_attn.in_proj_{name}"
            return Module(name, outputs, spec.hidden_size, kept_outputs=kept, quantizable=quantizable)

        if self.by_key_head:
            large = [module("qkvz", key, key, value, value)]
            small = [module("ba", group, group, quantizable=False)]
        else:
            large = [module("qkv", key, key, value), module("z", value)]
            small = [module("b", group, quantizable=False), module("a", group, quantizable=False)]
        # The small modules stay in 16 bits, and one product has one format.
        fused = [large, small] if spec.quantization or context.options.quantization else [large + small]
        own_values = context.ranks.shard_slice(delta.key_heads, value)
        out = Module(
            f"{context.prefix}linear_attn.out_proj", spec.hidden_size, delta.key_heads * value, kept_inputs=own_values
        )
        return *(Projection(modules, f"{context.prefix}input_layernorm") for modules in fused), Projection([out])

    def load(self, context: LayerContext, weights: Weights, kernels: Kernels) -> Mixer:
        *inputs, out = (kernels.linear(weights.linear(one)) for one in self.lora_projections(context))
        return GatedDeltaMixer(inputs, self._kernel_spec(context, weights), out, kernels)

    def _kernel_spec(self, context: LayerContext, weights: Weights) -> GatedDeltaSpec:
        delta, ranks = self.delta, context.ranks
        group, key_heads = delta.value_heads // delta.key_heads, len(ranks.shard_range(delta.key_heads))
        widths = (delta.key_dim, delta.key_dim, group * delta.value_dim)
        channels, own_channels = delta.key_heads * sum(widths), self._own_outputs(context, widths, by_key_head=False)
        own_heads = ranks.shard_slice(delta.key_heads, group)

        def tensor(name: str, *shape: int, kept: slice | Tensor) -> Tensor:
            return weights.tensor(f"{context.prefix}linear_attn.{name}", *shape, kept=kept, dtype=torch.float32)

        # Unlike the model's other norms, this one has no offset.
        norm_weight = tensor("norm.weight", delta.value_dim, kept=slice(None))
        return GatedDeltaSpec(
            key_heads=key_heads,
            value_heads=key_heads * group,
            key_dim=delta.key_dim,
            value_dim=delta.value_dim,
            convolution=tensor("conv1d.weight", channels, 1, delta.taps, kept=own_channels).squeeze(1),
            decay_rate=tensor("A_log", delta.value_heads, kept=own_heads).exp(),
            step_bias=tensor("dt_bias", delta.value_heads, kept=own_heads),
            norm=Norm(norm_weight, None, context.spec.norm_eps, centered=False),
        )

    def _own_outputs(self, context: LayerContext, widths: Sequence[int], by_key_head: bool) -> Tensor:
        """Return this rank's outputs of a module, a part at a time. Each part has one of `widths` for each key head."""
        key_heads = self.delta.key_heads
        outputs = torch.arange(key_heads * sum(widths))
        if by_key_head:
            parts = list(outputs.view(key_heads, -1).split(list(widths), dim=1))
        else:
            parts = [part.view(key_heads, -1) for part in outputs.split([key_heads * width for width in widths])]
        return torch.cat([part[context.ranks.shard_slice(key_heads)].flatten() for part in parts])
