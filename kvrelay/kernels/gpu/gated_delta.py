"""A gated-delta layer: its causal convolution, the delta rule of delta_rule.py, and its gated norm.

The launches depend only on the sizes of the batch's tables, so a CUDA graph can replay them.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.kernels import reference_delta
from kvrelay.kernels.batch import TILE_TOKENS, Batch
from kvrelay.kernels.gpu import delta_rule
from kvrelay.kernels.gpu.delta_rule import DeltaShape, read_recurrence
from kvrelay.kernels.gpu.device import Gpu, await_previous_kernel, only_if
from kvrelay.kernels.gpu.kv_store import padded
from kvrelay.kernels.interface import GatedDeltaSpec

L2_EPS = tl.constexpr(reference_delta.L2_EPS)
# None of these sizes has been tuned on a GPU.
ROWS_PER_PROGRAM, SCANNED_COLUMNS, STEPPED_COLUMNS = 8, 64, 32


class TritonGatedDelta:
    def __init__(self, spec: GatedDeltaSpec, gpu: Gpu) -> None:
        self._spec, self._gpu = spec, gpu
        self._taps = spec.convolution.T.contiguous()

    def __call__(self, projected: Tensor, batch: Batch, slots: Tensor) -> Tensor:
        spec, launch, rows, projected = self._spec, self._gpu.launch, batch.rows, projected.contiguous()
        shape, recurrences = self._shape(projected, slots), batch.recurrences
        mixed = slots.new_empty(rows, shape.channels)
        rates = slots.new_empty(rows, spec.value_heads, 2)
        grid = triton.cdiv(rows, ROWS_PER_PROGRAM), 2 * spec.key_heads + spec.value_heads
        weights, padded_dim = (
            (self._taps, spec.decay_rate, spec.step_bias),
            max(shape.padded_key_dim, shape.padded_value_dim),
        )
        _convolve[grid](
            recurrences,
            batch.recurrence_of_row,
            projected,
            slots,
            *weights,
            mixed,
            rates,
            rows,
            shape,
            ROWS_PER_PROGRAM,
            padded_dim,
            **launch,
        )
        padded_sizes = triton.next_power_of_2(spec.group), triton.next_power_of_2(shape.taps), padded_dim
        _keep_last_inputs[spec.key_heads, len(recurrences)](
            recurrences, projected, slots, shape, *padded_sizes, **launch
        )

        outputs = slots.new_empty(rows, spec.value_heads * spec.value_dim)
        if tiles := len(batch.prefill_tiles):
            chunk = delta_rule.CHUNK.value
            solved = slots.new_empty(rows, spec.value_heads, 2, chunk)
            # TF32 has the range of float32, and more precision than either 16-bit type.
            precision = "ieee" if projected.dtype == torch.float32 else "tf32"
            delta_rule.solve_chunks[spec.value_heads, TILE_TOKENS // chunk, tiles](
                batch.prefill_tiles, mixed, rates, solved, shape, precision, **launch
            )
            columns = min(SCANNED_COLUMNS, shape.padded_value_dim)
            delta_rule.scan_chunks[triton.cdiv(spec.value_dim, columns), spec.value_heads, len(recurrences)](
                recurrences, mixed, rates, solved, slots, outputs, shape, columns, precision, num_stages=2, **launch
            )
        columns = min(STEPPED_COLUMNS, shape.padded_value_dim)
        delta_rule.step_tokens[triton.cdiv(spec.value_dim, columns), spec.value_heads, len(recurrences)](
            recurrences, mixed, rates, slots, outputs, shape, columns, **launch
        )

        y = torch.empty_like(outputs, dtype=projected.dtype)
        _gated_norm[rows, triton.cdiv(spec.value_heads, ROWS_PER_PROGRAM)](
            outputs, projected, spec.norm.weight, spec.norm.eps, y, shape, ROWS_PER_PROGRAM, **launch
        )
        return y

    def _shape(self, projected: Tensor, slots: Tensor) -> DeltaShape:
        spec = self._spec
        assert slots.is_contiguous()
        return DeltaShape(
            key_heads=spec.key_heads,
            value_heads=spec.value_heads,
            key_dim=spec.key_dim,
            value_dim=spec.value_dim,
            taps=len(self._taps),
            padded_key_dim=padded(spec.key_dim),
            padded_value_dim=padded(spec.value_dim),
            channels=len(spec.convolution),
            projected_width=projected.shape[1],
            head_stride=slots.shape[2:].numel(),
        )


@triton.jit
def _last_inputs(slots: tl.tensor, slot: tl.tensor, key_head: tl.tensor, age: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Point to a key head's stored input from `age` tokens before a span's first. It has a query, a key and values."""
    VALUES: tl.constexpr = S.value_heads // S.key_heads * S.value_dim
    state = slots + (slot * S.key_heads + key_head) * S.head_stride
    return state + S.key_dim * VALUES + (S.taps - 1 - age) * (2 * S.key_dim + VALUES)


@triton.jit(do_not_specialize=["rows"])
def _convolve(
    recurrences: tl.tensor,
    recurrence_of_row: tl.tensor,
    projected: tl.tensor,
    slots: tl.tensor,
    taps: tl.tensor,
    decay_rate: tl.tensor,
    step_bias: tl.tensor,
    mixed: tl.tensor,
    rates: tl.tensor,
    rows: tl.tensor,
    S: tl.constexpr,
    ROWS: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """A program takes some rows of one query, key or value head. That of a value head also writes its `rates`."""
    GROUP: tl.constexpr = S.value_heads // S.key_heads
    await_previous_kernel(USE_PDL)
    row, part = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.program_id(1)
    sequence = tl.load(recurrence_of_row + row, row < rows, 0)
    first_row, count, _, slot, has_state = read_recurrence(recurrences + 5 * sequence)
    index, row = row - first_row, row.to(tl.int64)
    live = (row < rows) & (index < count)  # A row of padding lies beyond its sequence.

    value_head, column = part - 2 * S.key_heads, tl.arange(0, PADDED_DIM)[None, :]
    is_value = value_head >= 0
    key_head = tl.where(is_value, value_head // GROUP, part % S.key_heads)
    channel = tl.where(is_value, 2 * S.key_heads * S.key_dim + value_head * S.value_dim, part * S.key_dim) + column
    in_state = tl.where(is_value, 2 * S.key_dim + value_head % GROUP * S.value_dim, part // S.key_heads * S.key_dim)
    exists = column < tl.where(is_value, S.value_dim, S.key_dim)
    total = tl.zeros((ROWS, PADDED_DIM), tl.float32)
    for tap in tl.static_range(tl.constexpr(S.taps)):
        back = S.taps - 1 - tap
        inputs = tl.load(projected + (row - back) * S.projected_width + channel, live & exists & (index >= back), 0.0)
        stored = _last_inputs(slots, slot, key_head, back - index, S) + in_state + column
        inputs = inputs.to(tl.float32) + tl.load(stored, live & exists & (index < back) & has_state, 0.0)
        total += inputs * tl.load(taps + tap * S.channels + channel, exists, 0.0)
    total *= tl.sigmoid(total)

    if is_value:
        betas = projected + (row + 1) * S.projected_width - 2 * S.value_heads + value_head
        step = tl.load(betas + S.value_heads, live, 0.0).to(tl.float32) + tl.load(step_bias + value_head)
        own = rates + 2 * (row * S.value_heads + value_head)
        tl.store(own, -tl.load(decay_rate + value_head) * _softplus(step), live)
        tl.store(own + 1, tl.sigmoid(tl.load(betas, live, 0.0).to(tl.float32)), live)
    else:
        total *= tl.rsqrt(tl.sum(total * total, 1, keep_dims=True) + L2_EPS)
        total *= tl.where(part < S.key_heads, S.key_dim**-0.5, 1.0)
    tl.store(mixed + row * S.channels + channel, total, live & exists)


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    """Heads with a long memory have a very negative `x`. A series keeps the digits that `log(1 + small)` would lose."""
    small = tl.exp(-tl.abs(x))
    series = small * (1 - small * (1 / 2 - small * (1 / 3 - small / 4)))
    return tl.where(x > 0, x, 0.0) + tl.where(small < 1 / 32, series, tl.log(1 + small))


@triton.jit
def _keep_last_inputs(
    recurrences: tl.tensor,
    projected: tl.tensor,
    slots: tl.tensor,
    S: tl.constexpr,
    PADDED_GROUP: tl.constexpr,
    PADDED_TAPS: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """A program stores the inputs of one key head that the convolution needs after a sequence's rows but drafts."""
    VALUES: tl.constexpr = S.value_heads // S.key_heads * S.value_dim
    await_previous_kernel(USE_PDL)
    first_row, _, stored, slot, has_state = read_recurrence(recurrences + 5 * tl.program_id(1))
    if stored == 0:
        return
    key_head, age = tl.program_id(0), 1 + tl.arange(0, PADDED_TAPS)[:, None]
    column = tl.arange(0, 4 * PADDED_GROUP * PADDED_DIM)[None, :]
    of_keys = (column // S.key_dim * S.key_heads + key_head) * S.key_dim + column % S.key_dim
    of_values = 2 * (S.key_heads - 1) * S.key_dim + key_head * VALUES + column
    channel = tl.where(column < 2 * S.key_dim, of_keys, of_values)
    inside = (age < S.taps) & (column < 2 * S.key_dim + VALUES)
    new = tl.load(projected + (first_row + stored - age) * S.projected_width + channel, inside & (age <= stored), 0.0)
    old = tl.load(
        _last_inputs(slots, slot, key_head, age - stored, S) + column, only_if(has_state, inside & (age > stored)), 0.0
    )
    tl.debug_barrier()  # The old inputs move within the slot, so all threads must have read them.
    tl.store(_last_inputs(slots, slot, key_head, age, S) + column, new.to(tl.float32) + old, inside)


@triton.jit
def _gated_norm(
    outputs: tl.tensor,
    projected: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    y: tl.tensor,
    S: tl.constexpr,
    HEADS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    await_previous_kernel(USE_PDL)
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    column = tl.arange(0, S.padded_value_dim)[None, :]
    in_row, inside = head * S.value_dim + column, (head < S.value_heads) & (column < S.value_dim)
    own = row * S.value_heads * S.value_dim + in_row
    result = tl.load(outputs + own, inside, 0.0)
    result *= tl.rsqrt(tl.sum(result * result, 1, keep_dims=True) / S.value_dim + eps)
    result *= tl.load(weight + column, column < S.value_dim, 0.0)
    gate = tl.load(projected + row * S.projected_width + S.channels + in_row, inside, 0.0).to(tl.float32)
    tl.store(y + own, result * gate * tl.sigmoid(gate), inside)
