"""A layer's mixture of experts (MoE).

The ranks each take a slice of every expert's width. With `--enable-expert-parallel`, they take whole experts instead.
Either way every rank routes every row, and the ranks' results are summed as a dense MLP's are.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

import torch
from torch import Tensor

from kvrelay.kernels.interface import Kernels, MlpSpec, MoEKernelSpec, Residual, RouterSpec
from kvrelay.kernels.lora import AdapterRows
from kvrelay.models.layers.mixer import LayerContext
from kvrelay.models.layers.mlp import FeedForward, FeedForwardLayout, MlpLayout
from kvrelay.models.spec import MoESpec
from kvrelay.models.weights import Module, Projection, Weights

EXPERT = MlpLayout(norm=None, up=("gate_proj", "up_proj"), down="down_proj")


@dataclass(frozen=True)
class MoE(FeedForward):
    experts: Residual

    def __call__(self, x: Tensor, residual: Tensor | None, adapters: AdapterRows | None) -> Tensor:
        return self.experts(x, residual)

    def parts(self) -> Residual:
        return self.experts


@dataclass(frozen=True, kw_only=True)
class MoELayout(FeedForwardLayout):
    """A checkpoint may have a module for each expert, or stack them in 3D tensors as transformers does in memory."""

    norm: str = "post_attention_layernorm"
    router: str = "mlp.gate"
    router_bias: str | None = None
    choice_bias: str | None = None
    experts: str = "mlp.experts"
    expert: MlpLayout | None = EXPERT
    """The modules of one expert, or None if the experts are always stacked."""
    interleaved: bool = False
    """Whether a stacked expert's gate and value outputs alternate. Otherwise the gates come first."""
    transposed: bool = False
    """Whether a stacked expert is stored as [inputs, outputs]."""
    shared: str | None = None
    shared_gate: str | None = None

    def lora_projections(self, context: LayerContext) -> Sequence[Projection]:
        return ()

    def load(self, context: LayerContext, weights: Weights, kernels: Kernels) -> FeedForward:
        spec, prefix, ranks = context.spec, context.prefix, context.ranks
        experts = spec.experts
        assert experts
        held, kept = range(experts.count), ranks.aligned_slice(experts.size)
        if context.options.enable_expert_parallel:
            held, kept = ranks.shard_range(experts.count), slice(0, experts.size)
        shared = shared_gate = None
        if self.shared and experts.shared_size:
            size = experts.shared_size
            projections = EXPERT.projections(context, f"{prefix}{self.shared}.", size, ranks.aligned_slice(size))
            shared = MlpSpec(*map(weights.linear, projections))
            if self.shared_gate:
                shared_gate = weights.dense(Module(prefix + self.shared_gate, 1, spec.hidden_size), torch.float32)[0]
        is_stacked = f"{prefix}{self.experts}.down_proj" in weights.checkpoint
        if self.expert and not is_stacked:
            routed = self._separate_experts(context, weights, self.expert, experts, held, kept)
        else:
            routed = self._stacked_experts(context, weights, experts, held, kept)
        kernel_spec = MoEKernelSpec(
            norm=weights.norm(prefix + self.norm, spec.hidden_size),
            router=self._router(context, weights, experts),
            held=held,
            experts=routed,
            shared=shared,
            shared_gate=shared_gate,
        )
        return MoE(kernels.moe(kernel_spec))

    def _router(self, context: LayerContext, weights: Weights, experts: MoESpec) -> RouterSpec:
        def vector(name: str | None) -> Tensor | None:
            return weights.tensor(context.prefix + name, experts.count, dtype=torch.float32) if name else None

        module = Module(context.prefix + self.router, experts.count, context.spec.hidden_size)
        return RouterSpec(
            weight=weights.dense(module, torch.float32),
            bias=vector(self.router_bias),
            choice_bias=vector(self.choice_bias),
            scoring=experts.scoring,
            active=experts.active,
            groups=experts.groups,
            active_groups=experts.active_groups,
            scores_per_group=experts.scores_per_group,
            normalized=experts.normalized,
            scale=experts.scale,
        )

    def _separate_experts(
        self, context: LayerContext, weights: Weights, expert: MlpLayout, experts: MoESpec, held: range, kept: slice
    ) -> Iterator[MlpSpec]:
        def projections(number: int) -> tuple[Projection, Projection]:
            return expert.projections(context, f"{context.prefix}{self.experts}.{number}.", experts.size, kept)

        for number in range(experts.count):
            if number not in held:  # Other ranks' experts are part of the weights' hash too.
                up, down = projections(number)
                for module in (*up.modules, *down.modules):
                    weights.stored(module)
        return (MlpSpec(*map(weights.linear, projections(number))) for number in held)

    def _stacked_experts(
        self, context: LayerContext, weights: Weights, experts: MoESpec, held: range, kept: slice
    ) -> Iterator[MlpSpec]:
        spec, prefix, size = context.spec, f"{context.prefix}{self.experts}.", experts.size
        hidden, biased, transposed = spec.hidden_size, spec.mlp_bias, self.transposed
        parts: list[slice | Tensor] = [kept, slice(size + kept.start, size + kept.stop)]
        if self.interleaved:  # As two parts, the gates and the values would each read the other's bytes too.
            parts = [torch.cat([torch.arange(2 * kept.start + half, 2 * kept.stop, 2) for half in range(2)])]
        gate_up = [
            Module(f"{prefix}gate_up_proj", 2 * size, hidden, biased, part, transposed=transposed) for part in parts
        ]
        down = Module(f"{prefix}down_proj", hidden, size, biased, kept_inputs=kept, transposed=transposed)
        up = Projection(gate_up, activation=spec.activation, gated=True)
        stored = zip(weights.stacked(gate_up[0], experts.count), weights.stacked(down, experts.count), strict=True)
        return (
            MlpSpec(weights.linear(up, [stored_up] * len(parts)), weights.linear(Projection([down]), [stored_down]))
            for stored_up, stored_down in islice(stored, held.start, held.stop)
        )
