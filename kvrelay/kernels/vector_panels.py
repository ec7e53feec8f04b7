"""Packs weights into the panels that the compiled CPU kernels read.

In csrc/, multiply.h describes a panel, and squeeze.h, narrow.h and quantized_panel.h describe its stored formats.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from kvrelay.kernels import _vector
from kvrelay.kernels.quantized import GROUP_MULTIPLE, VALUE_DTYPES, QuantizedWeight, WeightKind
from kvrelay.kernels.vector_calls import DTYPES, Target, optional_address

KINDS = (None, "int8", "int4", "fp8", "mxfp4")
SCALE_DTYPES = (*DTYPES, torch.uint8)
"""A uint8 scale is the exponent of a float32 (E8M0)."""
MXFP4_GROUP = 32
FP8_NAN = 0x7F

Allocator = Callable[[int], Tensor]
"""An allocator returns that many zeroed bytes."""


class Storage(NamedTuple):
    """How a layer's weights are stored. See the struct of this name in csrc/calls.h."""

    kind: WeightKind | None
    columns: int
    group: int = 0
    scale_dtype: torch.dtype = torch.float32
    has_zeros: bool = False
    input_order: Tensor | None = None

    def fields(self, vnni: bool) -> tuple[int, ...]:
        groups = (self.group, SCALE_DTYPES.index(self.scale_dtype), self.has_zeros)
        return (KINDS.index(self.kind), self.columns, *groups, vnni, optional_address(self.input_order))


class Panels(NamedTuple):
    content: Tensor
    offsets: Tensor
    """int64 [panels]: where each panel starts in the bytes of `content`."""
    storage: Storage


def pack(weight: Tensor | QuantizedWeight, gated: bool, target: Target, allocate: Allocator) -> Panels:
    if isinstance(weight, QuantizedWeight):
        return _pack_quantized(weight, gated, target.lanes, allocate)
    return _pack_unquantized(weight, gated, target, allocate)


def in_panel_order(weight: Tensor, gated: bool, lanes: int) -> Tensor:
    """Reshape [outputs, inputs] to [panel, output, inputs], with each gate in the same panel as its value."""
    width = lanes * (1 if gated else 2)
    parts = [
        _padded(part, -len(part) % width, axis=0).unflatten(0, (-1, width)) for part in weight.chunk(2 if gated else 1)
    ]
    return torch.cat(parts, dim=1) if gated else parts[0]


def packed_from(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype that panels are packed from. The packing itself narrows float32 to float16 where it can."""
    return dtype if dtype == torch.bfloat16 else torch.float32


def input_padding(inputs: int, dtype: torch.dtype) -> int:
    """Return the number of zeros that pad a weight row to an even number of 32-bit words."""
    return -inputs % (8 // dtype.itemsize)


def _pack_unquantized(weight: Tensor, gated: bool, target: Target, allocate: Allocator) -> Panels:
    inputs, dtype = weight.shape[1], DTYPES[target.dtype]
    weight = weight.to(dtype).to(packed_from(dtype))
    padded = _padded(weight, input_padding(inputs, weight.dtype), axis=1)
    words = in_panel_order(padded, gated, target.lanes).contiguous().view(torch.int32).transpose(1, 2).contiguous()
    sizes = torch.empty(len(words), dtype=torch.int64)
    panels = (target.fields, words.data_ptr(), len(words), words.shape[1])
    _vector.pack(*panels, 0, sizes.data_ptr())
    content, offsets = allocate(int(sizes.sum())), sizes.cumsum(0) - sizes
    addresses = content.data_ptr() + offsets
    _vector.pack(*panels, addresses.data_ptr(), sizes.data_ptr())
    return Panels(content, offsets, Storage(None, inputs))


def _pack_quantized(weight: QuantizedWeight, gated: bool, lanes: int, allocate: Allocator) -> Panels:
    _check(weight)

    def by_panel(matrix: Tensor) -> Tensor:
        """Turn [outputs, n] into the view [panel, n, output]."""
        return in_panel_order(matrix, gated, lanes).transpose(1, 2)

    per_byte, word = (2, torch.int32) if _has_nibbles(weight) else (1, torch.int16)
    columns = weight.columns + -weight.columns % GROUP_MULTIPLE
    group = columns if weight.group >= weight.columns else weight.group
    values = _padded(weight.values.view(torch.uint8), columns // per_byte - weight.values.shape[1], axis=1)
    words = by_panel(values.contiguous().view(word))
    scales = _stored_scales(weight)
    parts = [by_panel(part) for part in (scales, weight.zeros) if part is not None]
    headers = torch.cat([part.flatten().view(torch.uint8).view(*part.shape[:2], -1) for part in parts], dim=2)

    panel_bytes = headers[0].nbytes + words[0].nbytes
    content = allocate(len(words) * panel_bytes)
    _write_groups(content.view(-1, panel_bytes), headers, words, group // per_byte // word.itemsize)
    order = None if weight.input_order is None else weight.input_order.to(torch.int32).contiguous()
    storage = Storage(weight.kind, weight.columns, group, scales.dtype, weight.zeros is not None, order)
    return Panels(content, torch.arange(len(words)) * panel_bytes, storage)


def _write_groups(panels: Tensor, headers: Tensor, words: Tensor, group_words: int) -> None:
    """Fill [panel, byte] with `headers` [panel, group, byte], each followed by its `words` [panel, word, output]."""
    whole, left = divmod(words.shape[1], group_words)
    header_bytes = headers.shape[2]
    group_bytes = header_bytes + words[0, :group_words].nbytes
    groups = panels[:, : whole * group_bytes].unflatten(1, (whole, group_bytes))
    groups[..., :header_bytes] = headers[:, :whole]
    values = words[:, : whole * group_words].unflatten(1, (whole, group_words))
    groups[..., header_bytes:].view(words.dtype).view(values.shape).copy_(values)
    if left:
        _write_groups(panels[:, whole * group_bytes :], headers[:, whole:], words[:, -left:], left)


def _check(weight: QuantizedWeight) -> None:
    """The kernels would read outside their memory if a weight's parts did not fit together."""
    outputs, columns, order = len(weight.values), weight.columns, weight.input_order
    if weight.group < columns and (weight.group <= 0 or weight.group % GROUP_MULTIPLE):
        raise ValueError(f"a group must be a whole row or a multiple of {GROUP_MULTIPLE} columns, not {weight.group}")
    if weight.kind in ("fp8", "mxfp4") and weight.zeros is not None:
        raise ValueError(f"an {weight.kind} weight cannot have zeros")
    if weight.kind == "mxfp4" and weight.group != MXFP4_GROUP:
        raise ValueError(f"an mxfp4 weight has groups of {MXFP4_GROUP} columns, not {weight.group}")
    by_group = (outputs, -(-columns // weight.group))
    expected = {
        "values": (VALUE_DTYPES[weight.kind], (outputs, (columns + 1) // 2 if _has_nibbles(weight) else columns)),
        "scales": (weight.scales.dtype, by_group),
        "zeros": (torch.int8, by_group),
    }
    for name, (dtype, shape) in expected.items():
        if (part := getattr(weight, name)) is not None and (part.dtype, part.shape) != (dtype, shape):
            raise ValueError(f"expected {name} of {dtype} {shape}, got {part.dtype} {tuple(part.shape)}")
    if order is not None and not 0 <= order.min() <= order.max() < weight.inputs:
        raise ValueError(f"an input order of {order.min()} to {order.max()} is not within {weight.inputs} inputs")


def _stored_scales(weight: QuantizedWeight) -> Tensor:
    """Return the scales in the smallest of `SCALE_DTYPES` that changes none of them. Only MXFP4's may take 8 bits."""
    scales = weight.scales.float()
    if weight.kind == "mxfp4":
        exponents = (scales.view(torch.int32) >> 23).clamp(0, 255)
        if torch.equal((exponents << 23).view(torch.float32).clamp(min=2.0**-127), scales):
            return exponents.to(torch.uint8)
    is_nan = scales.isnan()
    if weight.kind == "fp8":  # The kernels read a NaN value as a number, so its row's scales carry it instead.
        signed, unsigned = weight.values.view(torch.int8), weight.values.view(torch.uint8)
        is_nan |= ((signed.amax(1) == FP8_NAN) | (unsigned.amax(1) == FP8_NAN | 0x80))[:, None]
    # CUDA's NaN has every bit of its fraction set, and the kernels' rounding to bfloat16 would carry it over to zero.
    scales = scales.masked_fill(is_nan, torch.nan)
    return next((scales.to(dtype) for dtype in DTYPES[1:] if torch.equal(scales.to(dtype).float(), scales)), scales)


def _has_nibbles(weight: QuantizedWeight) -> bool:
    return weight.kind in ("int4", "mxfp4")


def _padded(matrix: Tensor, zeros: int, axis: int) -> Tensor:
    return functional.pad(matrix, (0, zeros) if axis else (0, 0, 0, zeros)) if zeros else matrix
