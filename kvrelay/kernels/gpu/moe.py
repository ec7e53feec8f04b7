"""A mixture of experts (MoE): the router, one grouped product each for up and down, and the weighted sum.

Each pair's result has a row of its own, and a row's pairs are added in the router's order, so no sum is atomic.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from kvrelay.kernels.gpu import routing, single_row
from kvrelay.kernels.gpu.device import Gpu, await_previous_kernel, only_if
from kvrelay.kernels.gpu.grouped_linear import ExpertLayer, GroupedLinear
from kvrelay.kernels.gpu.norm_activation import COLUMNS_PER_PROGRAM, normalize
from kvrelay.kernels.gpu.quantized_linear import FLOAT32_TILES, TILES
from kvrelay.kernels.interface import Kernels, LinearSpec, MoEKernelSpec

TILE_ROOM = 2
"""A tile has room for this many times an expert's mean number of rows, so that few experts read their weights twice."""


class TritonMoE:
    def __init__(self, spec: MoEKernelSpec, kernels: Kernels, arrivals: Tensor, gpu: Gpu) -> None:
        self._norm, self._router, self._held = spec.norm, spec.router, spec.held
        self._arrivals, self._gpu = arrivals, gpu
        self._tiles = FLOAT32_TILES if kernels.dtype == torch.float32 else TILES
        self._shared = spec.shared and (kernels.linear(spec.shared.up), kernels.linear(spec.shared.down))
        self._has_shared_gate = spec.shared_gate is not None
        self._logits_weight, self._logits_bias = spec.router.weight.contiguous(), spec.router.bias
        if spec.shared_gate is not None:  # The shared expert's gate is computed as one more logit.
            self._logits_weight = torch.cat((spec.router.weight, spec.shared_gate[None]))
            self._logits_bias = None if spec.router.bias is None else functional.pad(spec.router.bias, (0, 1))
        ups, downs = [], []
        for _, expert in zip(spec.held, spec.experts, strict=True):
            ups.append(ExpertLayer.of(expert.up, kernels.dtype, kernels.device))
            downs.append(ExpertLayer.of(expert.down, kernels.dtype, kernels.device))
        self._up = GroupedLinear.of(ups, gpu)
        del ups  # The stacked weight is a copy.
        self._down = GroupedLinear.of(downs, gpu)

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        x, gpu, active = normalize(x.contiguous(), self._norm, self._gpu), self._gpu, self._router.active
        logits = self._logits(x)
        chosen, weights = routing.route(logits, self._router, self._held, gpu)
        wanted_rows = TILE_ROOM * len(x) * active / len(self._router.weight)
        tile = next((tile for tile in self._tiles if tile.rows >= min(len(x), wanted_rows)), self._tiles[-1])
        pairs = routing.sort_pairs(chosen, len(self._held), tile.rows, self._arrivals, gpu)
        routed = self._down(self._up(x, active, pairs, tile, self._tiles), 1, pairs, tile, self._tiles)
        shared = None
        if self._shared:
            up, down = self._shared
            shared = down(up(x))
        y = torch.empty_like(x)
        _sum_experts[len(x), triton.cdiv(x.shape[1], COLUMNS_PER_PROGRAM)](
            routed,
            chosen,
            weights,
            shared,
            logits if self._has_shared_gate else None,
            None if residual is None else residual.contiguous(),
            y,
            active,
            logits.shape[1],
            x.shape[1],
            COLUMNS_PER_PROGRAM,
            **gpu.launch,
        )
        return y

    def _logits(self, x: Tensor) -> Tensor:
        if len(x) > 1:
            return functional.linear(x.float(), self._logits_weight, self._logits_bias)
        spec = LinearSpec(self._logits_weight, self._logits_bias, float_output=True)
        return single_row.linear(x, spec, None, None, self._gpu)


@triton.jit
def _sum_experts(
    routed: tl.tensor,
    chosen: tl.tensor,
    weights: tl.tensor,
    shared: tl.tensor,
    logits: tl.tensor,
    residual: tl.tensor,
    y: tl.tensor,
    ACTIVE: tl.constexpr,
    LOGITS_WIDTH: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """If there are `logits`, each row's last one gates the shared expert."""
    await_previous_kernel(USE_PDL)
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = column < WIDTH
    total = tl.zeros((COLUMNS,), tl.float32)
    if shared is not None:
        total += tl.load(shared + row * WIDTH + column, inside, 0.0).to(tl.float32)
    if logits is not None:
        total *= tl.sigmoid(tl.load(logits + (row + 1) * LOGITS_WIDTH - 1))
    for choice in tl.static_range(ACTIVE):
        pair = row * ACTIVE + choice
        result = tl.load(routed + pair * WIDTH + column, only_if(tl.load(chosen + pair) >= 0, inside), 0.0)
        total += tl.load(weights + pair) * result.to(tl.float32)
    if residual is not None:
        total += tl.load(residual + row * WIDTH + column, inside, 0.0).to(tl.float32)
    tl.store(y + row * WIDTH + column, total, inside)
