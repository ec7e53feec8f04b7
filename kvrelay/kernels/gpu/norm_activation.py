"""The norm (RMSNorm or LayerNorm) before a matrix product and the activation after it, each one pass in float32."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.kernels.gpu.device import Gpu, await_previous_kernel
from kvrelay.kernels.interface import SWIGLU_ALPHA, SWIGLU_LIMIT, Activation, Norm

COLUMNS_PER_PROGRAM = 1024
ALPHA, LIMIT = tl.constexpr(SWIGLU_ALPHA), tl.constexpr(SWIGLU_LIMIT)


def normalize(x: Tensor, norm: Norm, gpu: Gpu, residual: Tensor | None = None) -> Tensor:
    rows, width = x.shape
    y = torch.empty_like(x)
    padded = triton.next_power_of_2(width)
    warps = 8 if padded > 2048 else 4
    _normalize[(rows,)](
        x, y, residual, norm.weight, norm.bias, norm.eps, norm.centered, width, padded, num_warps=warps, **gpu.launch
    )
    return y


def activate(x: Tensor, activation: Activation, gated: bool, gpu: Gpu) -> Tensor:
    """When `gated`, the first half of each row is activated, and multiplies the second."""
    rows, width = len(x), x.shape[1] // (2 if gated else 1)
    y = x.new_empty(rows, width)
    _activate[rows, triton.cdiv(width, COLUMNS_PER_PROGRAM)](
        x, y, activation, gated, width, COLUMNS_PER_PROGRAM, **gpu.launch
    )
    return y


@triton.jit
def _normalize(
    x: tl.tensor,
    y: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    eps: tl.tensor,
    CENTERED: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    await_previous_kernel(USE_PDL)
    column = tl.arange(0, PADDED)
    offset, inside = tl.program_id(0).to(tl.int64) * WIDTH + column, column < WIDTH
    row = tl.load(x + offset, inside, 0.0).to(tl.float32)
    if CENTERED:
        row = tl.where(inside, row - tl.sum(row) / WIDTH, 0.0)
    row *= tl.rsqrt(tl.sum(row * row) / WIDTH + eps) * tl.load(weight + column, inside, 0.0).to(tl.float32)
    if bias is not None:
        row += tl.load(bias + column, inside, 0.0).to(tl.float32)
    if residual is not None:
        row += tl.load(residual + offset, inside, 0.0).to(tl.float32)
    tl.store(y + offset, row, inside)


@triton.jit
def _activate(
    x: tl.tensor,
    y: tl.tensor,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    await_previous_kernel(USE_PDL)
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = column < WIDTH
    x += row * (2 * WIDTH if GATED else WIDTH) + column
    value = activated(tl.load(x, inside, 0.0).to(tl.float32), ACTIVATION)
    if GATED:
        value *= gated_factor(tl.load(x + WIDTH, inside, 0.0).to(tl.float32), ACTIVATION)
    tl.store(y + row * WIDTH + column, value, inside)


@triton.jit
def activated(value: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "silu":
        value *= tl.sigmoid(value)
    elif ACTIVATION == "gelu":
        value *= 0.5 + 0.5 * tl.erf(value * 0.707106781)
    elif ACTIVATION == "gelu_tanh":
        value *= tl.sigmoid(1.595769122 * (value + 0.044715 * value * value * value))
    elif ACTIVATION == "relu":
        value = tl.where(value < 0, 0.0, value)
    elif ACTIVATION == "clamped_swiglu":
        value = tl.where(value > LIMIT, LIMIT, value)
        value *= tl.sigmoid(value * ALPHA)
    return value


@triton.jit
def gated_factor(value: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """Return what an activated gate multiplies."""
    if ACTIVATION == "clamped_swiglu":
        value = tl.clamp(value, -LIMIT, LIMIT, tl.PropagateNan.ALL) + 1
    return value


@triton.jit
def activated_fragments(sums: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """Halve [outputs, rows], in which each eight outputs of the gate are followed by the eight that they multiply."""
    OUTPUTS: tl.constexpr = sums.shape[0]
    ROWS: tl.constexpr = sums.shape[1]
    gate, value = tl.split(tl.permute(tl.reshape(sums, OUTPUTS // 16, 2, 8, ROWS), 0, 2, 3, 1))
    return tl.reshape(activated(gate, ACTIVATION) * gated_factor(value, ACTIVATION), OUTPUTS // 2, ROWS)
