"""One linear layer of every expert, as one grouped product over the pairs that routing.py has sorted.

As in quantized_linear.py, the kernel computes `weight @ x.T`, so that an expert with few rows wastes little of a tile.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from kvrelay.kernels.gpu.device import Gpu, await_previous_kernel
from kvrelay.kernels.gpu.norm_activation import activated, activated_fragments
from kvrelay.kernels.gpu.packed_weight import (
    FRAGMENT_OUTPUTS,
    OUTPUT_MULTIPLE,
    STEP_COLUMNS,
    PackedWeight,
    as_words,
    gates_in_fragments,
    load_tile,
)
from kvrelay.kernels.gpu.quantized_linear import Tile
from kvrelay.kernels.gpu.routing import SortedPairs
from kvrelay.kernels.interface import Activation, LinearSpec

WIDE_TILE_COLUMNS = 64
"""A wide tile of an unquantized weight takes this many columns at a time, so that more stages fit in shared memory."""


class ExpertLayer(NamedTuple):
    """One expert's layer. Its outputs are padded to OUTPUT_MULTIPLE, and ordered by `gates_in_fragments` if gated."""

    weight: Tensor | PackedWeight
    bias: Tensor | None
    activation: Activation
    gated: bool
    outputs: int

    @classmethod
    def of(cls, spec: LinearSpec, dtype: torch.dtype, device: torch.device) -> "ExpertLayer":
        weight, bias = spec.weight, spec.bias
        outputs = weight.shape[0] // (2 if spec.gated else 1)
        if spec.gated:
            order = gates_in_fragments(outputs, device)
            weight, bias = weight[order], None if bias is None else bias[order]
        spare = -weight.shape[0] % OUTPUT_MULTIPLE
        padded = (
            functional.pad(weight, (0, 0, 0, spare)) if isinstance(weight, Tensor) else PackedWeight.of(weight, dtype)
        )
        bias = None if bias is None else functional.pad(bias, (0, spare))
        return cls(padded, bias, spec.activation, spec.gated, outputs)


@dataclass(frozen=True)
class GroupedLinear:
    stacked: ExpertLayer
    """Its weight and bias have every expert's outputs in turn. An `input_order` has a row for each expert."""
    padded_outputs: int
    gpu: Gpu
    _compiled: set[Tile] = field(default_factory=set, init=False)

    @classmethod
    def of(cls, layers: Sequence[ExpertLayer], gpu: Gpu) -> "GroupedLinear":
        first = layers[0]
        if len({_format(layer.weight) for layer in layers}) > 1:
            raise ValueError("the triton kernels need all experts of a layer to be quantized in one format")
        bias = None if first.bias is None else torch.cat([layer.bias for layer in layers if layer.bias is not None])
        weight: Tensor | PackedWeight
        if isinstance(first.weight, Tensor):
            weight = torch.cat([layer.weight for layer in layers if isinstance(layer.weight, Tensor)])
            return cls(first._replace(weight=weight, bias=bias), len(first.weight), gpu)
        weight = _stack_packed([layer.weight for layer in layers if isinstance(layer.weight, PackedWeight)])
        return cls(first._replace(weight=weight, bias=bias), len(first.weight.row_scales), gpu)

    def __call__(self, x: Tensor, pairs_per_row: int, pairs: SortedPairs, tile: Tile, tiles: Sequence[Tile]) -> Tensor:
        """Return a row for each pair, of which only the sorted ones are written. The first call compiles `tiles`."""
        y = x.new_empty(len(x) * pairs_per_row, self.stacked.outputs)
        for other in set(tiles) - self._compiled:  # A launch of no programs only compiles.
            self._launch(x, pairs_per_row, pairs, y, other, 0)
            self._compiled.add(other)
        self._launch(x, pairs_per_row, pairs, y, tile, len(pairs.tiles))
        return y

    def _launch(self, x: Tensor, pairs_per_row: int, pairs: SortedPairs, y: Tensor, tile: Tile, count: int) -> None:
        weight, inputs = self.stacked.weight, x.shape[1]
        if isinstance(weight, Tensor):
            step = STEP_COLUMNS if tile.outputs < OUTPUT_MULTIPLE else WIDE_TILE_COLUMNS
            stage_bytes = step * (tile.rows + tile.outputs) * x.itemsize
            tensors, kind, group, columns = [weight, None, None, None, None], "unquantized", 0, inputs
        else:
            step = STEP_COLUMNS
            stage_bytes = step * (tile.rows * x.itemsize + tile.outputs * 9 // 8)
            order = weight.input_order
            tensors = [weight.words, weight.row_scales, as_words(weight.group_scales), as_words(weight.zeros), order]
            kind, group, columns = weight.kind, weight.group, inputs if order is None else order.shape[1]
        _grouped_linear[(count * self.padded_outputs // tile.outputs,)](
            x,
            pairs.members,
            pairs.tiles,
            *tensors,
            self.stacked.bias,
            y,
            KIND=kind,
            GROUP=group,
            ACTIVATION=self.stacked.activation,
            GATED=self.stacked.gated,
            PAIRS_PER_ROW=pairs_per_row,
            INPUTS=inputs,
            COLUMNS=columns,
            OUTPUTS=self.stacked.outputs,
            PADDED_OUTPUTS=self.padded_outputs,
            TILE_ROWS=tile.rows,
            TILE_OUTPUTS=tile.outputs,
            STEP=step,
            num_warps=tile.outputs // FRAGMENT_OUTPUTS,
            num_stages=min(tile.stages, max(2, self.gpu.shared_bytes // stage_bytes)),
            **self.gpu.launch,
        )


def _format(weight: Tensor | PackedWeight) -> tuple[str, bool, bool] | None:
    return None if isinstance(weight, Tensor) else (weight.kind, weight.group_scales is None, weight.zeros is None)


def _stack_packed(weights: Sequence[PackedWeight]) -> PackedWeight:
    """With GPTQ's activation order, a rank's experts may differ in columns and group size. Padding has the input -1."""

    def joined(parts: Sequence[Tensor]) -> Tensor:
        whole = parts[0].new_zeros(len(parts), len(parts[0]), max(part.shape[1] for part in parts), *parts[0].shape[2:])
        for own, part in zip(whole, parts, strict=True):
            own[:, : part.shape[1]] = part
        return whole.flatten(0, 1)

    first, input_order = weights[0], None
    if any(weight.input_order is not None for weight in weights):
        in_order = torch.arange(first.inputs, dtype=torch.int32, device=first.words.device)
        orders = [in_order if weight.input_order is None else weight.input_order for weight in weights]
        input_order = joined([order[None] + 1 for order in orders]) - 1
    group = min(weight.group for weight in weights)  # Each is a power of two.
    scales = [w.group_scales.repeat_interleave(w.group // group, 1) for w in weights if w.group_scales is not None]
    zeros = [w.zeros.repeat_interleave(w.group // group, 1) for w in weights if w.zeros is not None]
    return replace(
        first,
        group=group,
        words=joined([weight.words for weight in weights]),
        row_scales=torch.cat([weight.row_scales for weight in weights]),
        group_scales=joined(scales) if scales else None,
        zeros=joined(zeros) if zeros else None,
        input_order=input_order,
    )


@triton.jit
def _grouped_linear(
    x: tl.tensor,
    members: tl.tensor,
    tiles: tl.tensor,
    weight: tl.tensor,
    row_scales: tl.tensor,
    group_scales: tl.tensor,
    zeros: tl.tensor,
    input_order: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    KIND: tl.constexpr,
    GROUP: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    PAIRS_PER_ROW: tl.constexpr,
    INPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    PADDED_OUTPUTS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    STEP: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """The tiles of padding come last, and one expert's programs are adjacent, so that they share L2."""
    STEPS: tl.constexpr = (COLUMNS + STEP - 1) // STEP
    OUTPUT_TILES: tl.constexpr = PADDED_OUTPUTS // TILE_OUTPUTS
    await_previous_kernel(USE_PDL)
    entry, output_tile = tiles + 3 * (tl.program_id(0) // OUTPUT_TILES), tl.program_id(0) % OUTPUT_TILES
    count = tl.load(entry + 2)
    if count == 0:
        return
    expert, lane = tl.load(entry), tl.arange(0, TILE_ROWS)[None, :]
    live = lane < count
    pair = tl.load(members + tl.load(entry + 1) + lane, live, 0).to(tl.int64)
    x += pair // PAIRS_PER_ROW * INPUTS
    first_output = expert * PADDED_OUTPUTS + output_tile * TILE_OUTPUTS
    output = first_output + tl.arange(0, TILE_OUTPUTS)[:, None]

    acc = tl.zeros((TILE_OUTPUTS, TILE_ROWS), tl.float32)
    for step in range(STEPS):
        column = step * STEP + tl.arange(0, STEP)
        exists = tl.full((STEP,), True, tl.int1) if COLUMNS % STEP == 0 else column < COLUMNS
        if input_order is None:
            inputs = tl.load(x + column[:, None], live & exists[:, None], 0.0)
        else:
            source = tl.load(input_order + expert * COLUMNS + column, exists, -1)[:, None]
            inputs = tl.load(x + source, live & (source >= 0), 0.0)
        if KIND == "unquantized":
            weights = tl.load(weight + output.to(tl.int64) * COLUMNS + column[None, :], exists[None, :], 0.0)
        else:
            # fmt: off
            weights = load_tile(
                weight, group_scales, zeros, first_output // 16, step,
                KIND, inputs.dtype, GROUP, STEPS, TILE_OUTPUTS // 16, STEP,
            )
            # fmt: on
        acc = tl.dot(weights, inputs, acc, input_precision="ieee")

    if row_scales is not None:
        acc *= tl.load(row_scales + output)
    if bias is not None:
        acc += tl.load(bias + output).to(tl.float32)
    result = activated_fragments(acc, ACTIVATION) if GATED else activated(acc, ACTIVATION)
    written = output_tile * result.shape[0] + tl.arange(0, result.shape[0])[:, None]
    tl.store(y + pair * OUTPUTS + written, result, live & (written < OUTPUTS))
