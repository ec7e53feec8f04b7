"""A linear layer with a quantized weight, with its bias, activation, gate and residual in the same kernel.

The kernel computes `weight @ x.T`, because Hopper's tensor cores take only their left operand from registers, where
the weight is unpacked. That also lets a tile have as few as 16 rows of `x`.

The columns are cut into parts that depend only on the weight's shape. Each part is summed from zero, and the parts are
added in order. With few rows each part has a program of its own, and the last to finish adds them. With many rows one
program does them all. So a row's sums have the same order in any batch.
"""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from kvrelay.kernels.gpu import lora
from kvrelay.kernels.gpu.device import Gpu, await_previous_kernel
from kvrelay.kernels.gpu.norm_activation import activated, activated_fragments, normalize
from kvrelay.kernels.gpu.packed_weight import (
    FRAGMENT_OUTPUTS,
    OUTPUT_MULTIPLE,
    STEP_COLUMNS,
    PackedWeight,
    as_words,
    gates_in_fragments,
    load_tile,
)
from kvrelay.kernels.interface import Activation, LinearSpec, Norm
from kvrelay.kernels.lora import AdapterRows
from kvrelay.kernels.quantized import QuantizedWeight


class Tile(NamedTuple):
    """A program's share of the result. It has one warp for each fragment of its outputs."""

    rows: int
    outputs: int
    stages: int


# None of these sizes has been tuned on a GPU.
TILES = (Tile(16, 64, 5), Tile(32, 64, 4), Tile(64, 128, 4), Tile(128, 128, 3))
FLOAT32_TILES = (Tile(16, 64, 2),)
"""float32 uses no tensor cores, and its operands take more registers and shared memory."""
ENOUGH_WARPS = 1024
"""An H100 needs about eight warps for each SM. A smaller launch gives each part of the columns its own programs."""
MAX_PARTS, MIN_PART_STEPS = 8, 4


@dataclass(frozen=True)
class QuantizedLinear:
    weight: PackedWeight
    """If `gated`, a fragment has eight outputs of the gate and then the eight that they multiply."""
    bias: Tensor | None
    """The bias is ordered and padded as the weight's outputs are."""
    norm: Norm | None
    activation: Activation
    gated: bool
    float_output: bool
    outputs: int
    part_steps: int
    """A part has this many times STEP_COLUMNS columns."""
    dtype: torch.dtype
    arrivals: Tensor
    """int32 zeros, which count the finished parts of each tile. The kernel leaves them zero."""
    gpu: Gpu
    site: int | None
    first_output: int = 0
    """`last_outputs` has dropped this many rows of the weight, which adapters still count."""
    _compiled: set[tuple[bool, bool]] = field(default_factory=set, init=False)
    """For the calls that have had every tile compiled: whether they had a residual, and whether they had updates."""

    @classmethod
    def of(cls, spec: LinearSpec, dtype: torch.dtype, arrivals: Tensor, gpu: Gpu) -> "QuantizedLinear":
        weight, bias = spec.weight, spec.bias
        assert isinstance(weight, QuantizedWeight)
        outputs = weight.shape[0] // (2 if spec.gated else 1)
        if spec.gated:
            order = gates_in_fragments(outputs, arrivals.device)
            weight, bias = weight[order], None if bias is None else bias[order]
        packed = PackedWeight.of(weight, dtype)
        bias = None if bias is None else functional.pad(bias, (0, -len(bias) % OUTPUT_MULTIPLE))
        parts = min(MAX_PARTS, triton.cdiv(ENOUGH_WARPS, len(packed.words)))
        part_steps = max(MIN_PART_STEPS, triton.cdiv(packed.columns, parts * STEP_COLUMNS))
        options = spec.norm, spec.activation, spec.gated, spec.float_output
        return cls(packed, bias, *options, outputs, part_steps, dtype, arrivals, gpu, spec.site)

    def __call__(self, x: Tensor, residual: Tensor | None = None, adapters: AdapterRows | None = None) -> Tensor:
        x, residual = x.contiguous(), None if residual is None else residual.contiguous()
        if self.norm:
            x = normalize(x, self.norm, self.gpu)
        if adapters is None or self.site is None or not adapters.changes(self.site):
            return self._product(x, residual, None)
        if not self.gated and self.activation == "none":
            y = self._product(x, residual, None)
            lora.add_updates(y, x, adapters, self.site, self.first_output, self.gpu)
            return y
        updates = x.new_zeros(len(x), 2 * self.outputs if self.gated else self.outputs)
        lora.add_updates(updates, x, adapters, self.site, self.first_output, self.gpu)
        return self._product(x, residual, updates)

    def last_outputs(self, outputs: int) -> "QuantizedLinear":
        """The result keeps this layer's parts, so its outputs have the same bits."""
        first = (self.outputs - outputs) // OUTPUT_MULTIPLE * OUTPUT_MULTIPLE
        bias = None if self.bias is None else self.bias[first:]
        weight, first_output = self.weight.from_output(first), self.first_output + first
        return replace(self, weight=weight, bias=bias, outputs=self.outputs - first, first_output=first_output)

    def weight_rows(self, indices: Tensor) -> Tensor:
        return self.weight.rows(indices).dequantized(self.dtype)

    def _product(self, x: Tensor, residual: Tensor | None, updates: Tensor | None) -> Tensor:
        """`updates` are added before the activation. They have the order of the checkpoint's outputs."""
        if self.weight.input_order is not None:
            x = x.index_select(1, self.weight.input_order)
        y = x.new_empty(len(x), self.outputs, dtype=torch.float32 if self.float_output else x.dtype)
        tiles = FLOAT32_TILES if self.dtype == torch.float32 else TILES
        if (variant := (residual is not None, updates is not None)) not in self._compiled:
            for tile in tiles:  # A launch of no rows only compiles, so that no later batch size waits for that.
                self._launch(x, residual, updates, y, 0, tile)
            self._compiled.add(variant)
        self._launch(x, residual, updates, y, len(x), next((tile for tile in tiles if len(x) <= tile.rows), tiles[-1]))
        return y

    def _launch(
        self, x: Tensor, residual: Tensor | None, updates: Tensor | None, y: Tensor, rows: int, tile: Tile
    ) -> None:
        weight, warps = self.weight, tile.outputs // FRAGMENT_OUTPUTS
        steps = triton.cdiv(weight.columns, STEP_COLUMNS)
        tiles = triton.cdiv(rows, tile.rows) * (len(weight.words) // warps)
        splits = triton.cdiv(steps, self.part_steps) if tiles * warps < ENOUGH_WARPS else 1
        partials = x.new_empty(tiles * splits if splits > 1 else 1, tile.outputs, tile.rows, dtype=torch.float32)
        # A weight takes at most a byte, and an eighth of one for its share of a scale and a zero.
        stage_bytes = STEP_COLUMNS * (tile.rows * x.itemsize + tile.outputs * 9 // 8)
        _quantized_linear[tiles, splits](
            x,
            weight.words,
            weight.row_scales,
            as_words(weight.group_scales),
            as_words(weight.zeros),
            self.bias,
            residual,
            updates,
            y,
            partials,
            self.arrivals,
            rows,
            weight.kind,
            weight.group,
            self.activation,
            self.gated,
            self.outputs,
            weight.columns,
            self.part_steps,
            tile.rows,
            tile.outputs,
            STEP_COLUMNS,
            num_warps=warps,
            num_stages=min(tile.stages, max(2, self.gpu.shared_bytes // stage_bytes)),
            enable_fp_fusion=False,  # The compiler might fuse a product and a sum for some tiles and not for others.
            **self.gpu.launch,
        )


@triton.jit(do_not_specialize=["rows"])
def _quantized_linear(
    x: tl.tensor,
    words: tl.tensor,
    row_scales: tl.tensor,
    group_scales: tl.tensor,
    zeros: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    updates: tl.tensor,
    y: tl.tensor,
    partials: tl.tensor,
    arrivals: tl.tensor,
    rows: tl.tensor,
    KIND: tl.constexpr,
    GROUP: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    OUTPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PART_STEPS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    STEP: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Programs that share weights are adjacent, so that all but one of them find those in L2."""
    STEPS: tl.constexpr = (COLUMNS + STEP - 1) // STEP
    PARTS: tl.constexpr = (STEPS + PART_STEPS - 1) // PART_STEPS
    FRAGMENTS: tl.constexpr = TILE_OUTPUTS // 16
    tile, part, is_split = tl.program_id(0), tl.program_id(1), tl.num_programs(1) > 1
    output_tile, first_row = tile // tl.cdiv(rows, TILE_ROWS), tile % tl.cdiv(rows, TILE_ROWS) * TILE_ROWS
    row, column = tl.arange(0, TILE_ROWS)[None, :], tl.arange(0, STEP)[:, None]
    live = row < rows - first_row
    x += first_row.to(tl.int64) * COLUMNS
    first_step = part * PART_STEPS
    end_step = tl.where(is_split, tl.minimum(first_step + PART_STEPS, STEPS), STEPS)

    acc = tl.zeros((TILE_OUTPUTS, TILE_ROWS), tl.float32)
    total = tl.zeros((TILE_OUTPUTS, TILE_ROWS), tl.float32)
    await_previous_kernel(USE_PDL)
    for step in range(first_step, end_step):
        inside = live if COLUMNS % STEP == 0 else live & (column < COLUMNS - step * STEP)
        inputs = tl.load(x + step * STEP + (row * COLUMNS + column), inside, 0.0)
        weights = load_tile(
            words, group_scales, zeros, output_tile * FRAGMENTS, step, KIND, inputs.dtype, GROUP, STEPS, FRAGMENTS, STEP
        )
        if PARTS > 1:  # noqa: SIM102 (This test is made when the kernel is compiled.)
            if step % PART_STEPS == 0:  # After the product, this would make Triton 3.6 wait for each wgmma.
                total += acc
                acc = tl.zeros_like(acc)
        acc = tl.dot(weights, inputs, acc, input_precision="ieee")
    total += acc

    output = tl.arange(0, TILE_OUTPUTS)[:, None]
    if PARTS > 1:  # noqa: SIM102
        if is_split:
            own = partials + tile * PARTS * TILE_OUTPUTS * TILE_ROWS + output * TILE_ROWS + row
            # The mask is rounded up to whole vectors of four floats.
            stored = row < tl.cdiv(rows - first_row, 4) * 4
            tl.store(own + part * TILE_OUTPUTS * TILE_ROWS, total, stored)
            tl.debug_barrier()  # One thread counts the program's arrival, so all others must have stored by then.
            if tl.atomic_add(arrivals + tile, 1) < PARTS - 1:
                return
            tl.store(arrivals + tile, 0)
            total = tl.zeros_like(total)
            for index in tl.static_range(PARTS):  # Other SMs wrote the parts, so the loads bypass L1.
                total += tl.load(own + index * TILE_OUTPUTS * TILE_ROWS, stored, 0.0, cache_modifier=".cg")

    output += output_tile * TILE_OUTPUTS
    total *= tl.load(row_scales + output)
    if bias is not None:
        total += tl.load(bias + output).to(tl.float32)
    if updates is not None:
        within_half = output // 16 * 8 + output % 8 if GATED else output
        source = within_half + output // 8 % 2 * OUTPUTS if GATED else output
        updates += first_row.to(tl.int64) * (2 * OUTPUTS if GATED else OUTPUTS)
        source += row * (2 * OUTPUTS if GATED else OUTPUTS)
        total += tl.load(updates + source, live & (within_half < OUTPUTS), 0.0).to(tl.float32)
    result = activated_fragments(total, ACTIVATION) if GATED else activated(total, ACTIVATION)
    written = output_tile * result.shape[0] + tl.arange(0, result.shape[0])[:, None]
    offsets, wanted = (first_row.to(tl.int64) + row) * OUTPUTS + written, live & (written < OUTPUTS)
    if residual is not None:
        result += tl.load(residual + offsets, wanted).to(tl.float32)
    tl.store(y + offsets, result, wanted)
