"""A mixture of experts (MoE), as a loop over the experts. The grouped products are tested against it."""

import torch
from torch import Tensor
from torch.nn import functional

from kvrelay.kernels.interface import Kernels, MoEKernelSpec, RouterSpec
from kvrelay.kernels.reference_steps import normalize


class ReferenceMoE:
    def __init__(self, spec: MoEKernelSpec, kernels: Kernels) -> None:
        self._norm, self._router, self._shared_gate = spec.norm, spec.router, spec.shared_gate
        self._shared = spec.shared and (kernels.linear(spec.shared.up), kernels.linear(spec.shared.down))
        self._experts = {
            number: (kernels.linear(expert.up), kernels.linear(expert.down))
            for number, expert in zip(spec.held, spec.experts, strict=True)
        }

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        x = normalize(x, self._norm)
        total = torch.zeros_like(x, dtype=torch.float32)
        if self._shared:
            up, down = self._shared
            total += down(up(x))
            if self._shared_gate is not None:
                total *= (x.float() @ self._shared_gate).sigmoid()[:, None]
        chosen, routing_weights = route(x, self._router)
        for number in chosen.unique().tolist():
            if number in self._experts:
                up, down = self._experts[number]
                rows, choices = (chosen == number).nonzero(as_tuple=True)
                total.index_add_(0, rows, down(up(x[rows])) * routing_weights[rows, choices, None])
        return (total if residual is None else total + residual).to(x.dtype)


def route(x: Tensor, router: RouterSpec) -> tuple[Tensor, Tensor]:
    """Return each row's top-k experts and their routing weights, both [rows, active]."""
    logits = functional.linear(x.float(), router.weight, router.bias)
    scores = logits.sigmoid() if router.scoring == "sigmoid" else logits.softmax(1)
    choice_scores = scores if router.choice_bias is None else scores + router.choice_bias
    if router.active_groups < router.groups:
        grouped = choice_scores.unflatten(1, (router.groups, -1))
        group_scores = grouped.topk(router.scores_per_group, 2).values.sum(2)
        left_out = group_scores.topk(router.groups - router.active_groups, 1, largest=False).indices
        choice_scores = grouped.scatter(1, left_out[..., None].expand(-1, -1, grouped.shape[2]), -torch.inf).flatten(1)
    chosen = choice_scores.topk(router.active, 1).indices
    routing_weights = scores.gather(1, chosen)
    if router.normalized:
        routing_weights = routing_weights / (routing_weights.sum(1, keepdim=True) + 1e-20)
    return chosen, routing_weights * router.scale
