"""A layer's second half: one MLP, or a mixture of experts."""

import torch
from torch import Tensor
from torch.nn import functional

from kvrelay.kernels.interface import Kernels
from kvrelay.kernels.reference import normalize
from kvrelay.models.weights import MlpWeights, MoEWeights


class Mlp:
    def __init__(self, weights: MlpWeights, kernels: Kernels) -> None:
        self.up = kernels.linear(weights.up)
        self.down = kernels.linear(weights.down)

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return self.down(self.up(x), residual)


class MoE:
    """Each expert runs once a step, on the rows that chose it, so a step reads only the experts that it uses."""

    def __init__(self, weights: MoEWeights, kernels: Kernels) -> None:
        self._spec, self._norm = weights.spec, weights.norm
        self._router, self._choice_bias = weights.router, weights.choice_bias
        self._shared = Mlp(weights.shared, kernels) if weights.shared else None
        self._experts = [Mlp(expert, kernels) for expert in weights.experts]

    def __call__(self, x: Tensor, residual: Tensor | None) -> Tensor:
        x = normalize(x, self._norm)
        chosen, shares = self._route(x)
        order = chosen.flatten().argsort(stable=True)
        counts = chosen.flatten().bincount(minlength=len(self._experts)).tolist()
        rows, shares = (order // self._spec.active).split(counts), shares.flatten()[order, None]
        shared = self._shared(x, residual) if self._shared else residual
        total = torch.zeros_like(x, dtype=torch.float32) if shared is None else shared.to(torch.float32, copy=True)
        for expert, its_rows, its_shares in zip(self._experts, rows, shares.split(counts), strict=True):
            if len(its_rows):
                total.index_add_(0, its_rows, expert(x[its_rows]) * its_shares)
        return total.to(x.dtype)

    def _route(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's experts, and what their results are multiplied by: both [rows, active]."""
        spec, logits = self._spec, functional.linear(x.float(), self._router)
        scores = logits.sigmoid() if spec.scoring == "sigmoid" else logits.softmax(1)
        merits = scores if self._choice_bias is None else scores + self._choice_bias
        if spec.active_groups < spec.groups:
            grouped = merits.unflatten(1, (spec.groups, -1))
            group_merits = grouped.topk(spec.group_judges, 2).values.sum(2)
            left_out = group_merits.topk(spec.groups - spec.active_groups, 1, largest=False).indices
            merits = grouped.scatter(1, left_out[..., None].expand(-1, -1, grouped.shape[2]), -torch.inf).flatten(1)
        chosen = merits.topk(spec.active, 1).indices
        shares = scores.gather(1, chosen)
        return chosen, (shares / (shares.sum(1, keepdim=True) + 1e-20) if spec.normalized else shares) * spec.scale
