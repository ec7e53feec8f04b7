"""A quantized weight in the order in which tensor cores take it, and the Triton code that unpacks a tile of it.

A warp multiplies a fragment of 16 outputs. Its thread `t` needs outputs `t // 4` and `t // 4 + 8`, and of every eight
columns the two from `2 * (t % 4)`. A thread's values are stored side by side, so it reads 16 bytes at once and
exchanges nothing with other threads. Only the speed depends on this match: the order is undone by ordinary reshapes.

Two adjacent columns are at the same bits of the two halves of a 32-bit word, so one operation unpacks both.
"""

import math
from dataclasses import dataclass, replace

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from kvrelay.kernels.gpu.device import INTERPRETED
from kvrelay.kernels.quantized import VALUE_DTYPES, QuantizedWeight, WeightKind, pack_nibbles

FRAGMENT_OUTPUTS = 16
OUTPUT_MULTIPLE = 128
"""The outputs are padded to a multiple of the widest tile."""
STEP_COLUMNS = 128
"""A kernel unpacks this many columns at a time, and the columns are padded to a multiple of it."""
FOUR_BIT_KINDS = ("int4", "mxfp4")


@dataclass(frozen=True)
class PackedWeight:
    """An entry is `(value - zero) * group scale * row scale`. Every tensor but `input_order` is padded."""

    kind: WeightKind
    words: Tensor
    """int32 [fragments, chunks, 128]. A chunk has four words for each thread of a warp."""
    row_scales: Tensor
    """float32 [outputs]. They apply to the sums, so a group scale is at most 1 and keeps its precision in float16."""
    group_scales: Tensor | None
    """[fragments, groups, 8, 2] in the model's dtype, with outputs i and i + 8 side by side. None for one group."""
    zeros: Tensor | None
    """The zero points have the layout and dtype of `group_scales`."""
    group: int
    """The group size divides STEP_COLUMNS. A checkpoint's larger groups have their scales repeated."""
    inputs: int
    input_order: Tensor | None

    @classmethod
    def of(cls, weight: QuantizedWeight, dtype: torch.dtype) -> "PackedWeight":
        has_groups = weight.group < weight.columns
        group = math.gcd(weight.group, STEP_COLUMNS) if has_groups else STEP_COLUMNS
        spare_outputs, spare_columns = -len(weight.values) % OUTPUT_MULTIPLE, -weight.columns % STEP_COLUMNS
        first_columns = torch.arange(0, weight.columns + spare_columns, group, device=weight.values.device)
        source_groups = first_columns.clamp(max=weight.columns - 1) // weight.group

        def in_pairs(by_group: Tensor) -> Tensor:
            padded = functional.pad(by_group.to(dtype)[:, source_groups], (0, 0, 0, spare_outputs))
            return padded.reshape(-1, 2, 8, len(source_groups)).permute(0, 3, 2, 1).contiguous()

        codes = replace(weight, kind="int4") if weight.kind == "mxfp4" else weight
        values, scales = codes.unpacked().view(torch.uint8), weight.scales.float()
        # A power of two divides the group scales without rounding them.
        row_scales = scales.abs().amax(1).clamp(min=1e-30).log2().ceil().exp2() if has_groups else scales[:, 0]
        group_scales = in_pairs(scales / row_scales[:, None]) if has_groups else None
        if weight.kind == "fp8":  # The kernel would read a NaN as 480.
            row_scales = row_scales.masked_fill((values & 0x7F).amax(1) == 0x7F, torch.nan)
        return cls(
            weight.kind,
            _to_words(functional.pad(values, (0, spare_columns, 0, spare_outputs)), weight.kind),
            functional.pad(row_scales, (0, spare_outputs)).contiguous(),
            group_scales,
            None if weight.zeros is None else in_pairs(weight.zeros),
            group,
            weight.inputs,
            weight.input_order,
        )

    @property
    def columns(self) -> int:
        return self.inputs if self.input_order is None else len(self.input_order)

    def from_output(self, first: int) -> "PackedWeight":
        """Return a view of the outputs from `first`, which is a multiple of OUTPUT_MULTIPLE."""
        fragment = first // FRAGMENT_OUTPUTS
        return replace(
            self,
            words=self.words[fragment:],
            row_scales=self.row_scales[first:],
            group_scales=None if self.group_scales is None else self.group_scales[fragment:],
            zeros=None if self.zeros is None else self.zeros[fragment:],
        )

    def rows(self, outputs: Tensor) -> QuantizedWeight:
        """Return some outputs in the common layout. The host does not wait for the device."""
        fragment, lower, upper = outputs // FRAGMENT_OUTPUTS, outputs % 8, outputs // 8 % 2
        words = self.words.unflatten(2, (8, 4, 2, 2))[fragment, :, lower, :, :, upper]
        values = words.contiguous().view(torch.uint8)
        if self.kind in FOUR_BIT_KINDS:
            values = torch.stack((values & 15, values >> 4), dim=-1)
        values = values.view(*words.shape, 2, _pairs_per_word(self.kind)).permute(0, 1, 3, 5, 2, 4).flatten(1)
        values = pack_nibbles(values) if self.kind in FOUR_BIT_KINDS else values[:, : self.columns]
        scales = self.row_scales[outputs, None].expand(-1, triton.cdiv(self.columns, self.group))
        if self.group_scales is not None:
            scales = scales * self.group_scales[fragment, : scales.shape[1], lower, upper]
        zeros = None if self.zeros is None else self.zeros[fragment, :, lower, upper]
        values = values.view(VALUE_DTYPES[self.kind])
        return QuantizedWeight(self.kind, values, scales, zeros, self.group, self.inputs, self.input_order)


def gates_in_fragments(outputs: int, device: torch.device) -> Tensor:
    """Return the order of a gated weight's rows in which a fragment has eight gates and then what they multiply."""
    gates = torch.arange(outputs + -outputs % 8, device=device).clamp(max=outputs - 1).view(-1, 8)
    return torch.cat((gates, gates + outputs), dim=1).flatten()


def as_words(pairs: Tensor | None) -> Tensor | None:
    """View each pair of scales or zeros as one integer, since Triton prefetches no load of under four bytes."""
    return None if pairs is None else pairs.view(torch.int32 if pairs.itemsize == 2 else torch.int64)


def _pairs_per_word(kind: WeightKind) -> int:
    return 4 if kind in FOUR_BIT_KINDS else 2


def _to_words(values: Tensor, kind: WeightKind) -> Tensor:
    """Reorder uint8 [outputs, columns], with one value in each element, into `PackedWeight.words`."""
    fragments = len(values) // FRAGMENT_OUTPUTS
    # The axes are: fragment, output // 8, thread // 4, chunk, word, pair in the word, thread % 4, half of the word.
    axes = values.reshape(fragments, 2, 8, -1, 2, _pairs_per_word(kind), 4, 2)
    ordered = axes.permute(0, 3, 2, 6, 4, 1, 7, 5).reshape(fragments, -1)
    return (pack_nibbles(ordered) if kind in FOUR_BIT_KINDS else ordered).view(torch.int32).view(fragments, -1, 128)


@triton.jit
def load_tile(
    words: tl.tensor,
    group_scales: tl.tensor,
    zeros: tl.tensor,
    first_fragment: tl.tensor,
    step: tl.tensor,
    KIND: tl.constexpr,
    DTYPE: tl.constexpr,
    GROUP: tl.constexpr,
    STEPS: tl.constexpr,
    FRAGMENTS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """Return [16 * FRAGMENTS, COLUMNS] of `DTYPE`, with everything applied but the row scales."""
    PAIRS: tl.constexpr = 4 if KIND == "int4" or KIND == "mxfp4" else 2
    CHUNKS: tl.constexpr = COLUMNS // (16 * PAIRS)
    index = tl.arange(0, CHUNKS * FRAGMENTS)[:, None]
    words += (first_fragment.to(tl.int64) * STEPS + step) * CHUNKS * 128
    chunk = index % FRAGMENTS * STEPS * CHUNKS + index // FRAGMENTS
    packed = tl.load(words + chunk * 128 + tl.arange(0, 128)[None, :], eviction_policy="evict_first")
    if PAIRS == 4:
        pairs = tl.join(tl.join(packed, packed >> 8), tl.join(packed >> 4, packed >> 12))
    else:
        pairs = tl.join(packed, packed >> 8)

    # At 2 ** 10 in float16 and 2 ** 7 in bfloat16, a float's last bit is worth 1. An integer is ORed into that float.
    BASE: tl.constexpr = 1024.0 if tl.float16 == DTYPE else 128.0
    BASE_BITS: tl.constexpr = 0x64006400 if tl.float16 == DTYPE else 0x43004300
    if KIND == "int4":
        tile = _as_floats(_and_or(pairs, 0x000F000F, BASE_BITS), DTYPE)
    elif KIND == "int8":  # bfloat16 has room for only seven bits, so the sign bit is subtracted as 128.
        signs = _as_floats(_and_or(pairs, 0x00800080, BASE_BITS), DTYPE)
        tile = _fma(signs, -1.0, _as_floats(_and_or(pairs, 0x007F007F, BASE_BITS), DTYPE))
    # A float's fields move to their places in the wider type, and a product makes up for its larger exponent bias.
    elif KIND == "mxfp4":
        magnitudes = (pairs & 0x00070007) << (9 if tl.float16 == DTYPE else 6)
        tile = _as_floats(magnitudes | (pairs & 0x00080008) << 12, DTYPE)
        tile = _fma(tile, 2.0**14 if tl.float16 == DTYPE else 2.0**126, 0.0)
    else:
        magnitudes = (pairs & 0x007F007F) << (7 if tl.float16 == DTYPE else 4)
        tile = _as_floats(magnitudes | (pairs & 0x00800080) << 8, DTYPE)
        tile = _fma(tile, 2.0**8 if tl.float16 == DTYPE else 2.0**120, 0.0)
    tile = tl.permute(tl.reshape(tile, CHUNKS, FRAGMENTS, 8, 4, 2, 2, PAIRS, 2), 1, 5, 2, 0, 4, 6, 3, 7)
    tile = tl.reshape(tile, 16 * FRAGMENTS, COLUMNS)

    if zeros is not None:
        offsets = _load_groups(zeros, first_fragment, step, DTYPE, GROUP, STEPS, FRAGMENTS, COLUMNS)
        tile = _fma(offsets + BASE if KIND == "int4" else offsets, -1.0, tile)
    elif KIND == "int4":
        tile = _fma(tile, 1.0, -BASE - 8)
    if group_scales is not None:
        tile = _fma(
            tile, _load_groups(group_scales, first_fragment, step, DTYPE, GROUP, STEPS, FRAGMENTS, COLUMNS), 0.0
        )
    return tile


@triton.jit
def _and_or(words: tl.tensor, MASK: tl.constexpr, BITS: tl.constexpr) -> tl.tensor:
    """Return `words & MASK | BITS`. From that expression the compiler would make two instructions."""
    if INTERPRETED:
        result = words & MASK | BITS
    else:
        result = tl.inline_asm_elementwise(
            "lop3.b32 $0, $1, $2, $3, 0xEA;", "=r,r,r,r", [words, MASK, BITS], tl.int32, True, 1
        )
    return result


@triton.jit
def _fma(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    """Return `a * b + c` in the dtype of `a`, with one instruction for two 16-bit values."""
    b, c = tl.cast(b, a.dtype), tl.cast(c, a.dtype)
    if INTERPRETED or a.dtype == tl.float32:
        result = a * b + c
    else:
        PTX: tl.constexpr = "fma.rn.f16x2 $0, $1, $2, $3;" if a.dtype == tl.float16 else "fma.rn.bf16x2 $0, $1, $2, $3;"
        result = tl.inline_asm_elementwise(PTX, "=r,r,r,r", [a, b, c], a.dtype, True, 2)
    return result


@triton.jit
def _as_floats(words: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Return the two halves of each word along a new last axis. For float32, they are read as bfloat16."""
    if tl.float32 == DTYPE:
        halves = tl.join(words << 16, words >> 16 << 16)
    else:
        halves = tl.join(words.to(tl.int16), (words >> 16).to(tl.int16))
    return halves.to(DTYPE, bitcast=True)


@triton.jit
def _load_groups(
    pairs: tl.tensor,
    first_fragment: tl.tensor,
    step: tl.tensor,
    DTYPE: tl.constexpr,
    GROUP: tl.constexpr,
    STEPS: tl.constexpr,
    FRAGMENTS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """Return a tile's group scales or zeros, with one for each of its entries."""
    GROUPS: tl.constexpr = COLUMNS // GROUP
    pairs += (first_fragment * STEPS + step) * GROUPS * 8
    loaded = tl.load(pairs + tl.arange(0, FRAGMENTS)[:, None] * STEPS * GROUPS * 8 + tl.arange(0, GROUPS * 8)[None, :])
    if tl.float32 == DTYPE:
        values = tl.join(loaded.to(tl.int32), (loaded >> 32).to(tl.int32)).to(DTYPE, bitcast=True)
    else:
        values = _as_floats(loaded, DTYPE)
    values = tl.reshape(tl.permute(tl.reshape(values, FRAGMENTS, GROUPS, 8, 2), 0, 3, 2, 1), 16 * FRAGMENTS, GROUPS, 1)
    return tl.reshape(tl.broadcast_to(values, 16 * FRAGMENTS, GROUPS, GROUP), 16 * FRAGMENTS, COLUMNS)
