"""One decoder layer: a token mixer and then an MLP, each of which is added to the residual stream."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from kvrelay.kernels.interface import Kernels, LayerParts, Residual
from kvrelay.kernels.lora import AdapterRows
from kvrelay.models.layers.mixer import LayerContext, Mixer, MixerLayout
from kvrelay.models.layers.mlp import FeedForward, FeedForwardLayout
from kvrelay.models.tensor_parallel import TensorParallelGroup
from kvrelay.models.weights import Projection, Weights


@dataclass(frozen=True)
class DecoderLayer:
    mixer: Mixer
    mlp: FeedForward
    mixer_output_norm: Residual | None
    mlp_output_norm: Residual | None
    parallel_residual: bool
    windowed: bool
    """Whether the mixer is given `Batch.windowed`, for that batch's block tables or its RoPE."""

    def finish(self, hidden: Tensor, mixed: Tensor, adapters: AdapterRows | None, ranks: TensorParallelGroup) -> Tensor:
        """Return the layer's output, given its input and the result of `Mixer.mix`."""
        out, mlp = self.mixer.out, self.mlp
        if self.parallel_residual:
            return ranks.all_reduce(mlp(hidden, out(mixed, ranks.on_leader(hidden), adapters), adapters))
        if self.mixer_output_norm:
            hidden = self.mixer_output_norm(ranks.all_reduce(out(mixed, None, adapters)), hidden)
        else:
            hidden = ranks.all_reduce(out(mixed, ranks.on_leader(hidden), adapters))
        if self.mlp_output_norm:
            return self.mlp_output_norm(ranks.all_reduce(mlp(hidden, None, adapters)), hidden)
        return ranks.all_reduce(mlp(hidden, ranks.on_leader(hidden), adapters))

    def parts(self) -> LayerParts | None:
        """Return the layer as `Kernels.stack` takes it, or None if that cannot describe it."""
        if not (mixer := self.mixer.parts()):
            return None
        norms = (self.mixer_output_norm, self.mlp_output_norm)
        return LayerParts(*mixer, self.mixer.out, self.mlp.parts(), *norms, self.windowed)


@dataclass(frozen=True)
class LayerLayout:
    mixer: MixerLayout
    mlp: FeedForwardLayout
    mixer_output_norm: str | None = None
    """This names a norm of the mixer's output, which is applied before the residual is added."""
    mlp_output_norm: str | None = None

    def lora_projections(self, context: LayerContext) -> Sequence[Projection]:
        return *self.mixer.lora_projections(context), *self.mlp.lora_projections(context)

    def load(self, context: LayerContext, weights: Weights, kernels: Kernels) -> DecoderLayer:
        spec = context.spec

        def norm(name: str | None) -> Residual | None:
            return kernels.norm(weights.norm(context.prefix + name, spec.hidden_size)) if name else None

        mixer = self.mixer.load(context, weights, kernels)
        return DecoderLayer(
            mixer=mixer,
            mlp=self.mlp.load(context, weights, kernels),
            mixer_output_norm=norm(self.mixer_output_norm),
            mlp_output_norm=norm(self.mlp_output_norm),
            parallel_residual=spec.parallel_residual,
            windowed=bool(mixer.window or (spec.window_rotary and spec.layers[context.index].window)),
        )
