"""Random mixtures of experts. Their norm has almost no epsilon, as `exactly_normalized` rows need."""

import torch

from kvrelay.kernels.interface import LinearSpec, MlpSpec, MoEKernelSpec, Norm, RouterSpec
from tests.support.kernels import random_any_weight


def random_expert(hidden, inner, dtype, kind=None, activation="silu", biased=False):
    def layer(inputs, outputs, **fields):
        bias = torch.randn(outputs).to(dtype) if biased else None
        return LinearSpec(random_any_weight(kind, inputs, outputs, dtype), bias, **fields)

    return MlpSpec(layer(hidden, 2 * inner, activation=activation, gated=True), layer(inner, hidden))


def random_moe(dtype, hidden=70, inner=41, experts=6, active=2, **expert_options):
    return MoEKernelSpec(
        norm=Norm((torch.rand(hidden) + 0.5).to(dtype), None, 1e-12, centered=False),
        router=RouterSpec(weight=torch.randn(experts, hidden) / hidden**0.5, active=active),
        held=range(experts),
        experts=[random_expert(hidden, inner, dtype, **expert_options) for _ in range(experts)],
    )
