"""A layer's dense MLP."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from kvrelay.kernels.interface import Kernels, Linear, Residual
from kvrelay.kernels.lora import AdapterRows
from kvrelay.models.layers.mixer import LayerContext
from kvrelay.models.weights import Module, Projection, Weights


class FeedForward(Protocol):
    def __call__(self, x: Tensor, residual: Tensor | None, adapters: AdapterRows | None) -> Tensor:
        """Return this rank's term of the output, plus `residual`."""

    def parts(self) -> tuple[Linear, Linear] | Residual:
        """Return its kernels, as `LayerParts.mlp` has them."""


class FeedForwardLayout(Protocol):
    """The names of the tensors of a dense MLP or of a mixture of experts, without the layer's prefix."""

    def lora_projections(self, context: LayerContext) -> Sequence[Projection]:
        """Return the projections that a LoRA adapter can change."""

    def load(self, context: LayerContext, weights: Weights, kernels: Kernels) -> FeedForward: ...


@dataclass(frozen=True)
class Mlp(FeedForward):
    up: Linear
    down: Linear

    def __call__(self, x: Tensor, residual: Tensor | None, adapters: AdapterRows | None) -> Tensor:
        return self.down(self.up(x, None, adapters), residual, adapters)

    def parts(self) -> tuple[Linear, Linear]:
        return self.up, self.down


@dataclass(frozen=True, kw_only=True)
class MlpLayout(FeedForwardLayout):
    """The defaults are Llama's. The ranks divide the width."""

    norm: str | None = "post_attention_layernorm"
    up: Sequence[str] = ("mlp.gate_proj", "mlp.up_proj")
    down: str = "mlp.down_proj"
    transposed: bool = False

    def lora_projections(self, context: LayerContext) -> Sequence[Projection]:
        size = context.spec.mlp_size
        return self.projections(context, context.prefix, size, context.ranks.shard_slice(size))

    def load(self, context: LayerContext, weights: Weights, kernels: Kernels) -> FeedForward:
        return Mlp(*(kernels.linear(weights.linear(projection)) for projection in self.lora_projections(context)))

    def projections(self, context: LayerContext, prefix: str, size: int, kept: slice) -> tuple[Projection, Projection]:
        """Return the up and down projections of the `kept` part of an MLP that is `size` wide."""
        spec, transposed = context.spec, self.transposed
        hidden, biased = spec.hidden_size, spec.mlp_bias
        up = [Module(prefix + name, size, hidden, biased, kept, transposed=transposed) for name in self.up]
        down = Module(prefix + self.down, hidden, size, biased, kept_inputs=kept, transposed=transposed)
        norm = prefix + self.norm if self.norm else None
        return Projection(up, norm, activation=spec.activation, gated=spec.gated_mlp), Projection([down])
