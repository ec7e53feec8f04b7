"""The feed-forward half of a layer: a dense MLP, or a mixture of experts (MoE)."""

import torch
from torch import Tensor
from torch.nn import functional

from kvrelay.kernels.interface import Kernels
from kvrelay.kernels.lora import AdapterRows
from kvrelay.kernels.reference_steps import normalize
from kvrelay.models.weights import MlpWeights, MoEWeights


class Mlp:
    def __init__(self, weights: MlpWeights, kernels: Kernels) -> None:
        self.up = kernels.linear(weights.up)
        self.down = kernels.linear(weights.down)

    def __call__(self, x: Tensor, residual: Tensor | None = None, adapters: AdapterRows | None = None) -> Tensor:
        return self.down(self.up(x, None, adapters), residual, adapters)


class MoE:
    """Each expert runs once per step on the rows routed to it, so a step reads only the weights of the experts used."""

    def __init__(self, weights: MoEWeights, kernels: Kernels) -> None:
        self._spec = weights.spec
        self._norm = weights.norm
        self._router = weights.router
        self._choice_bias = weights.choice_bias
        self._shared = Mlp(weights.shared, kernels) if weights.shared else None
        self._experts = [Mlp(expert, kernels) for expert in weights.experts]

    def __call__(self, x: Tensor, residual: Tensor | None, adapters: AdapterRows | None = None) -> Tensor:
        x = normalize(x, self._norm)
        chosen, routing_weights = self._route(x)
        order = chosen.flatten().argsort(stable=True)
        counts = chosen.flatten().bincount(minlength=len(self._experts)).tolist()
        rows = (order // self._spec.active).split(counts)
        weights = routing_weights.flatten()[order, None].split(counts)
        shared = self._shared(x, residual) if self._shared else residual
        total = torch.zeros_like(x, dtype=torch.float32) if shared is None else shared.to(torch.float32, copy=True)
        for expert, expert_rows, expert_weights in zip(self._experts, rows, weights, strict=True):
            if len(expert_rows):
                total.index_add_(0, expert_rows, expert(x[expert_rows]) * expert_weights)
        return total.to(x.dtype)

    def _route(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return each row's top-k experts and their routing weights, both [rows, active]."""
        spec = self._spec
        logits = functional.linear(x.float(), self._router)
        scores = logits.sigmoid() if spec.scoring == "sigmoid" else logits.softmax(1)
        choice_scores = scores if self._choice_bias is None else scores + self._choice_bias
        if spec.active_groups < spec.groups:
            grouped = choice_scores.unflatten(1, (spec.groups, -1))
            group_scores = grouped.topk(spec.scores_per_group, 2).values.sum(2)
            left_out = group_scores.topk(spec.groups - spec.active_groups, 1, largest=False).indices
            choice_scores = grouped.scatter(
                1, left_out[..., None].expand(-1, -1, grouped.shape[2]), -torch.inf
            ).flatten(1)
        chosen = choice_scores.topk(spec.active, 1).indices
        routing_weights = scores.gather(1, chosen)
        if spec.normalized:
            routing_weights = routing_weights / (routing_weights.sum(1, keepdim=True) + 1e-20)
        return chosen, routing_weights * spec.scale
