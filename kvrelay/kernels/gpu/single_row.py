"""A linear layer for one row, with its RMSNorm, activation, gate and residual in the same kernel.

Such a product only streams the weights. It takes microseconds, so separate kernels around it would add a fifth to it.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.kernels.gpu.device import Gpu, await_previous_kernel
from kvrelay.kernels.gpu.norm_activation import activated, gated_factor
from kvrelay.kernels.interface import LinearSpec, Norm

OUTPUTS_PER_PROGRAM, INPUTS_AT_ONCE, WARPS = 4, 1024, 4


def linear(x: Tensor, spec: LinearSpec, rms_norm: Norm | None, residual: Tensor | None, gpu: Gpu) -> Tensor:
    """This applies `rms_norm`, and not `spec.norm`."""
    outputs, inputs = spec.weight.shape[0] // (2 if spec.gated else 1), x.shape[1]
    y = x.new_empty(1, outputs, dtype=torch.float32 if spec.float_output else x.dtype)
    _single_row[(triton.cdiv(outputs, OUTPUTS_PER_PROGRAM),)](
        x,
        spec.weight,
        spec.bias,
        residual,
        y,
        rms_norm.weight if rms_norm else None,
        rms_norm.eps if rms_norm else 0.0,
        spec.activation,
        spec.gated,
        outputs,
        inputs,
        OUTPUTS_PER_PROGRAM,
        min(INPUTS_AT_ONCE, triton.next_power_of_2(inputs)),
        num_warps=WARPS,
        **gpu.launch,
    )
    return y


@triton.jit
def _single_row(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    y: tl.tensor,
    norm_weight: tl.tensor,
    eps: tl.tensor,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    output = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    weight_rows = tl.minimum(output, OUTPUTS - 1).to(tl.int64)[:, None]
    acc, gated_acc = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    squares = tl.zeros((1, COLUMNS), tl.float32)
    await_previous_kernel(USE_PDL)
    for first in range(0, INPUTS, COLUMNS):
        column = first + tl.arange(0, COLUMNS)[None, :]
        inside = column < INPUTS
        values = tl.load(x + column, inside, 0.0).to(tl.float32)
        if norm_weight is not None:
            squares += values * values
            values *= tl.load(norm_weight + column, inside, 0.0).to(tl.float32)
        weights = weight + weight_rows * INPUTS + column
        acc += tl.load(weights, inside, 0.0, eviction_policy="evict_first").to(tl.float32) * values
        if GATED:
            weights = weight + (weight_rows + OUTPUTS) * INPUTS + column
            gated_acc += tl.load(weights, inside, 0.0, eviction_policy="evict_first").to(tl.float32) * values

    live = output < OUTPUTS
    inverse_rms = 1.0 if norm_weight is None else tl.rsqrt(tl.sum(squares) / INPUTS + eps)
    result = tl.sum(acc, 1) * inverse_rms
    if bias is not None:
        result += tl.load(bias + output, live).to(tl.float32)
    result = activated(result, ACTIVATION)
    if GATED:
        gated = tl.sum(gated_acc, 1) * inverse_rms
        if bias is not None:
            gated += tl.load(bias + OUTPUTS + output, live).to(tl.float32)
        result *= gated_factor(gated, ACTIVATION)
    if residual is not None:
        result += tl.load(residual + output, live).to(tl.float32)
    tl.store(y + output, result, live)
