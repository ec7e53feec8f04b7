"""Arranges, shards and fuses quantized weights without changing any value that they stand for."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

import torch
from torch import Tensor

from kvrelay.kernels.quantized import GROUP_MULTIPLE, QuantizedWeight, WeightKind, pack_nibbles
from kvrelay.models.stored_weight import StoredWeight

Weight = Tensor | QuantizedWeight

DEQUANTIZED_AT_ONCE = 1 << 22


def arrange(
    kind: WeightKind, values: Tensor, scales: Tensor, zeros: Tensor | None, groups: Tensor, inputs: Tensor
) -> QuantizedWeight:
    """Put unpacked `values` [outputs, columns] into the kernels' layout.

    `groups` [columns] has each column's index into `scales` and `zeros`, and `inputs` [columns] has its input.
    Columns are sorted by group. Groups of unequal sizes are split into equal ones, and padded if they must be.
    """
    present, counts = groups.unique(return_counts=True)
    group = math.gcd(*counts[:-1].tolist()) or len(groups)
    if len(present) > 1 and group % GROUP_MULTIPLE:
        group = math.gcd(*(counts + -counts % GROUP_MULTIPLE).tolist())
    pieces = -(-counts // group)
    sizes = torch.cat((pieces[:-1] * group, counts[-1:]))
    owner = torch.repeat_interleave(sizes)
    place = torch.arange(len(owner)) - (sizes.cumsum(0) - sizes)[owner]
    is_padding = place >= counts[owner]
    columns = groups.argsort(stable=True)[(counts.cumsum(0) - counts)[owner] + place * ~is_padding]
    if not _is_identity(columns):
        values = values[:, columns]
        neutral = (8 if kind == "int4" else 0) if zeros is None else zeros[:, present[owner[is_padding]]]
        values.view(torch.int8)[:, is_padding] = neutral
    kept, order = present.repeat_interleave(pieces), inputs[columns]
    return QuantizedWeight(
        kind=kind,
        values=pack_nibbles(values) if kind == "int4" else values,
        scales=scales[:, kept],
        zeros=None if zeros is None else zeros[:, kept],
        group=group,
        inputs=int(order.max()) + 1,
        input_order=None if _is_identity(order) else order.int(),
    )


def loaded(weight: Weight | StoredWeight) -> Weight:
    """Return a weight's values. If they are still in a file, read them."""
    if not isinstance(weight, StoredWeight):
        return weight
    runs, kept = weight.runs()
    first, *others = (weight.read_part(run, weight.inputs) for run in runs)
    if others:
        first = fuse([first, *others], torch.device("cpu"), first.dtype if isinstance(first, Tensor) else torch.float32)
    return first if kept is None else first[kept]


def is_quantized(weight: Weight | StoredWeight) -> bool:
    return weight.is_quantized if isinstance(weight, StoredWeight) else isinstance(weight, QuantizedWeight)


def take_inputs(weight: Weight | StoredWeight, inputs: slice) -> Weight | StoredWeight:
    """Return `weight[:, inputs]`, which may cut through groups."""
    if isinstance(weight, StoredWeight):
        return weight.take_inputs(inputs)
    if isinstance(weight, Tensor):
        return weight[:, inputs]
    if inputs.stop - inputs.start == weight.inputs:
        return weight
    order = torch.arange(weight.inputs) if weight.input_order is None else weight.input_order
    columns = ((order >= inputs.start) & (order < inputs.stop)).nonzero()[:, 0]
    values, groups = weight.unpacked()[:, columns], columns // weight.group
    return arrange(weight.kind, values, weight.scales, weight.zeros, groups, order[columns] - inputs.start)


def fuse(parts: Sequence[Weight | StoredWeight], device: torch.device, dtype: torch.dtype) -> Weight:
    """Concatenate the parts' outputs on `device`. Parts that do not share a layout are dequantized to `dtype`."""
    parts = [loaded(part) if is_quantized(part) else part for part in parts]
    quantized = [part for part in parts if isinstance(part, QuantizedWeight)]
    if len(quantized) < len(parts) or not all(_share_layout(quantized[0], part) for part in quantized):
        return fuse_dense(parts, device, dtype)
    first = quantized[0]
    scales_dtype = reduce(torch.promote_types, (part.scales.dtype for part in quantized))
    zeros = None
    if any(part.zeros is not None for part in quantized):
        zeros = fuse_dense([_explicit_zeros(part) for part in quantized], device, torch.int8)
    return replace(
        first,
        values=fuse_dense([part.values for part in quantized], device, first.values.dtype),
        scales=fuse_dense([part.scales for part in quantized], device, scales_dtype),
        zeros=zeros,
        input_order=None if first.input_order is None else first.input_order.to(device),
    )


def fuse_dense(parts: Sequence[Weight | StoredWeight], device: torch.device, dtype: torch.dtype) -> Tensor:
    """Copy each part straight to its place. `torch.cat` would need a converted copy of each first."""
    rows = [part.shape[0] for part in parts]
    joined = torch.empty(sum(rows), *parts[0].shape[1:], dtype=dtype, device=device)
    for place, part in zip(joined.split(rows), map(loaded, parts), strict=True):
        if isinstance(part, Tensor):
            place.copy_(part)
            continue
        step = max(1, DEQUANTIZED_AT_ONCE // part.inputs)
        for start in range(0, len(place), step):
            place[start : start + step] = part[start : start + step].dequantized(dtype)
    return joined


def _share_layout(first: QuantizedWeight, second: QuantizedWeight) -> bool:
    orders = [None if part.input_order is None else part.input_order.tolist() for part in (first, second)]
    return (first.kind, first.group, orders[0]) == (second.kind, second.group, orders[1])


def _explicit_zeros(weight: QuantizedWeight) -> Tensor:
    if weight.zeros is not None:
        return weight.zeros
    return torch.full(weight.scales.shape, 8 if weight.kind == "int4" else 0, dtype=torch.int8)


def _is_identity(indices: Tensor) -> bool:
    return bool((indices == torch.arange(len(indices))).all())
