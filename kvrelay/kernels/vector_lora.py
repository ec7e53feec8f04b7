"""LoRA adapters on the compiled CPU kernels. csrc/lora.h describes how their matrices are stored."""

from array import array
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from kvrelay.kernels.lora import Adapter, AdapterRows, LowRank
from kvrelay.kernels.memory import huge_page_bytes
from kvrelay.kernels.vector_calls import Target
from kvrelay.kernels.vector_panels import pack

READ_COLUMNS = 4
ADAPTER_FIELDS = 5


@dataclass(frozen=True, eq=False)
class VectorAdapter(Adapter):
    """A LoRA adapter that is packed for the CPU kernels. `updates` is empty, since it would double the memory."""

    target: Target
    content: Tensor
    table: "array[int]"
    """This is an array of `LowRank` in csrc/calls.h, with addresses in `content`."""
    first_updates: "array[int]"

    @property
    def fields(self) -> tuple[int, int, int]:
        return self.table.buffer_info()[0], self.first_updates.buffer_info()[0], len(self.first_updates) - 1


class AdapterTable(NamedTuple):
    """A batch's adapters as an array of `AdapterRows` in csrc/calls.h. It is valid while they and their rows live."""

    words: "array[int]"

    @property
    def fields(self) -> tuple[int, int]:
        return self.words.buffer_info()[0], len(self.words) // ADAPTER_FIELDS


NO_ADAPTERS = AdapterTable(array("q"))


def adapter_table(adapters: AdapterRows | None, target: Target) -> AdapterTable:
    if adapters is None:
        return NO_ADAPTERS
    words = array("q")
    for adapter, rows in adapters.rows.items():
        if not isinstance(adapter, VectorAdapter) or adapter.target != target:
            raise ValueError("an adapter must come from the same kernels as the layers that it changes")
        if rows.dtype != np.int32 or not rows.flags.c_contiguous:
            raise ValueError(f"an adapter's rows must be contiguous int32, not {rows.dtype} of strides {rows.strides}")
        words.extend((*adapter.fields, rows.ctypes.data, len(rows)))
    return AdapterTable(words)


def pack_adapter(updates: Mapping[int, tuple[LowRank, ...]], target: Target) -> VectorAdapter:
    """Pack every matrix in the order of the sites, in memory of the adapter's own, which is freed with it."""
    by_site = [_in_output_order(site, updates.get(site, ())) for site in range(max(updates, default=-1) + 1)]
    ordered = [update for own in by_site for update in own]
    matrices = [
        _packed(matrix, target)
        for update in ordered
        for matrix in (_a_as_panel(update.a, target.lanes), _b_as_panel(update.b, target.lanes))
    ]
    starts = [0, *accumulate(map(len, matrices))]
    content = huge_page_bytes(max(1, starts[-1]))
    for start, matrix in zip(starts, matrices, strict=False):
        content[start : start + len(matrix)] = matrix
    addresses = [content.data_ptr() + start for start in starts]
    table = array("q")
    for update, a, b in zip(ordered, addresses[0::2], addresses[1::2], strict=False):
        table.extend((a, b, update.a.shape[1], len(update.a), update.first_output, len(update.b)))
    return VectorAdapter({}, target, content, table, array("q", [0, *accumulate(map(len, by_site))]))


def _in_output_order(site: int, updates: tuple[LowRank, ...]) -> list[LowRank]:
    ordered = sorted(updates, key=lambda update: update.first_output)
    for a, b, first_output in ordered:
        if a.dim() != 2 or b.shape[1:] != a.shape[:1] or not (a.numel() and b.numel()) or first_output < 0:
            raise ValueError(
                f"site {site} cannot take an update with A {tuple(a.shape)} and B {tuple(b.shape)} "
                f"at output {first_output}"
            )
    for update, following in pairwise(ordered):
        if update.first_output + len(update.b) > following.first_output:
            raise ValueError(f"two updates of site {site} overlap at output {following.first_output}")
    return ordered


def _a_as_panel(a: Tensor, lanes: int) -> Tensor:
    """Turn [rank, inputs] into [2 * lanes, rank / lanes * inputs / 2]."""
    padded = functional.pad(a, (0, -a.shape[1] % (2 * READ_COLUMNS), 0, -len(a) % lanes))
    return padded.reshape(len(padded) // lanes, lanes, 2, -1).permute(2, 1, 0, 3).reshape(2 * lanes, -1)


def _b_as_panel(b: Tensor, lanes: int) -> Tensor:
    """Turn [outputs, rank] into [2 * lanes, outputs / (2 * lanes) * rank]."""
    padded = functional.pad(b, (0, -b.shape[1] % READ_COLUMNS, 0, -len(b) % (2 * lanes)))
    return torch.unflatten(padded, 0, (-1, 2 * lanes)).transpose(0, 1).flatten(1)


def _packed(panel: Tensor, target: Target) -> Tensor:
    return pack(panel, False, target, lambda size: torch.zeros(size, dtype=torch.uint8)).content
