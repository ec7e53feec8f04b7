"""A mixture of experts (MoE) on the compiled CPU kernels. csrc/moe.cpp runs all of it in one call."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from kvrelay.kernels import _vector
from kvrelay.kernels.interface import LinearSpec, MlpSpec, MoEKernelSpec, RouterSpec
from kvrelay.kernels.vector_calls import DTYPES, Target, checked_address, in_float32, norm_fields, optional_address
from kvrelay.kernels.vector_linear import VectorLinear

PackLinear = Callable[[LinearSpec, torch.dtype], VectorLinear]


class VectorMoE:
    def __init__(self, target: Target, spec: MoEKernelSpec, pack_linear: PackLinear) -> None:
        """Each expert is packed before the next is read, so only one is ever in memory twice."""
        router = spec.router
        _check_routing(spec)
        self._target = target
        self._dtype = dtype = DTYPES[target.dtype]
        self.width = router.weight.shape[1]
        self._norm = in_float32(spec.norm)
        self._logits = pack_linear(_logits_layer(router, spec.shared_gate), torch.float32)
        self._choice_bias = None if router.choice_bias is None else router.choice_bias.float().contiguous()

        def pack_expert(expert: MlpSpec) -> tuple[VectorLinear, VectorLinear]:
            _check_expert(expert, self.width)
            return pack_linear(expert.up, dtype), pack_linear(expert.down, dtype)

        self._experts = [pack_expert(expert) for _, expert in zip(spec.held, spec.experts, strict=True)]
        if len(sizes := {up.outputs for up, _ in self._experts}) > 1:
            raise ValueError(f"the routed experts must have one size, and not {sorted(sizes)}")
        self._shared = [pack_expert(spec.shared)] if spec.shared else []
        self._tables = [
            np.frombuffer(b"".join(_vector.expert(up.fields, down.fields) for up, down in experts), np.int64)
            for experts in (self._experts, self._shared)
        ]
        tables = [table.ctypes.data if len(table) else 0 for table in self._tables]
        self.fields = (norm_fields(self._norm), self._router_fields(router), spec.held.start, spec.held.stop, *tables)

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        shape = (x.shape[0], self.width)
        y = torch.empty(shape, dtype=self._dtype)
        added = 0 if residual is None else checked_address(residual, shape, self._dtype)
        tensors = (checked_address(x, shape, self._dtype), added, y.data_ptr())
        _vector.moe(self._target.fields, self.fields, *tensors, shape[0])
        return y

    def _router_fields(self, router: RouterSpec) -> tuple[object, ...]:
        scores = (optional_address(self._choice_bias), len(router.weight), router.scoring == "sigmoid")
        choice = (router.active, router.groups, router.active_groups, router.scores_per_group)
        return (self._logits.fields, *scores, *choice, router.normalized, router.scale)


def _logits_layer(router: RouterSpec, shared_gate: Tensor | None) -> LinearSpec:
    """Return the router's product. The shared expert's gate is one more output of it."""
    if shared_gate is None:
        return LinearSpec(router.weight, router.bias)
    bias = None if router.bias is None else torch.cat((router.bias, router.bias.new_zeros(1)))
    return LinearSpec(torch.cat((router.weight, shared_gate[None])), bias)


def _check_routing(spec: MoEKernelSpec) -> None:
    """The kernels would read outside their memory if the router's numbers did not fit together."""
    router, held = spec.router, spec.held
    experts, width = router.weight.shape
    if held.step != 1 or not 0 <= held.start <= held.stop <= experts:
        raise ValueError(f"{held} is not a run of the router's {experts} experts")
    if not 1 <= router.active <= experts:
        raise ValueError(f"a router cannot pick {router.active} of {experts} experts")
    if router.active_groups < router.groups:
        group_size, left_over = divmod(experts, router.groups)
        if left_over or router.active_groups < 1 or not 1 <= router.scores_per_group <= group_size:
            raise ValueError(
                f"a router cannot divide {experts} experts into {router.groups} groups, and keep "
                f"{router.active_groups} of those by their {router.scores_per_group} highest scores"
            )
    vectors = {"bias": (router.bias, experts), "choice bias": (router.choice_bias, experts)}
    for name, (vector, size) in (vectors | {"norm": (spec.norm.weight, width)}).items():
        if vector is not None and vector.shape != (size,):
            raise ValueError(f"expected a router's {name} of shape ({size},), got {tuple(vector.shape)}")


def _check_expert(expert: MlpSpec, width: int) -> None:
    up, down = expert
    inner = up.weight.shape[0] // 2 if up.gated else up.weight.shape[0]
    if (up.weight.shape[1], *down.weight.shape) != (width, width, inner) or down.gated:
        raise ValueError(
            f"an expert with weights {tuple(up.weight.shape)} and {tuple(down.weight.shape)} does not fit "
            f"a hidden size of {width}"
        )
    if up.float_output or down.float_output:
        raise ValueError("an expert's layers cannot have float outputs")
