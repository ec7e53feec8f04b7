"""The tables through which a GPU's kernels find LoRA adapters. They hold addresses, so one graph serves any adapters.

Every table is int64. A batch's table has a row for each *tile*, which is up to TILE_ROWS rows with one adapter. It
points to the adapter's table of sites, and each site points to its updates. A row of zeros is padding.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvrelay.kernels.batch import Table, upload
from kvrelay.kernels.lora import Adapter, LowRank

TILE_ROWS = 16
RANK_MULTIPLE = 16
"""Each update's rank is padded with zeros to a multiple of the smallest product that tensor cores take."""
INPUT_PARTS = 8
"""The product with `a` is cut into this many parts along its inputs, so that a few rows still occupy many SMs."""


class TileFields(NamedTuple):
    """The tile's batch rows follow these fields."""

    sites: int
    site_count: int
    shrunk: int
    """The address of float32 [rank, INPUT_PARTS, TILE_ROWS], which holds the rows' products with a site's `a`."""
    row_count: int


class SiteFields(NamedTuple):
    a: int
    """The address of [rank, inputs], which has the `a` of each of the site's updates in turn."""
    rank: int
    updates: int
    update_count: int


class UpdateFields(NamedTuple):
    b: int
    """The address of [outputs, rank]."""
    first_rank: int
    rank: int
    first_output: int
    outputs: int


TILE_WORDS = len(TileFields._fields) + TILE_ROWS


@dataclass(frozen=True, eq=False)
class DeviceAdapter(Adapter):
    """Its `updates` are views of the padded tensors that the tables point to, and so keep them alive."""

    site_table: Tensor
    update_table: Tensor
    rank: int
    """The largest rank of any site."""

    @classmethod
    def of(cls, updates: Mapping[int, tuple[LowRank, ...]], device: torch.device) -> "DeviceAdapter":
        sites = np.zeros((max(updates, default=0) + 1, len(SiteFields._fields)), np.int64)
        update_table = torch.empty(
            sum(map(len, updates.values())), len(UpdateFields._fields), dtype=torch.int64, device=device
        )
        update_rows: list[UpdateFields] = []
        kept = {}
        for site, own in updates.items():
            if own:
                kept[site], fields = _padded(own)
                rank, address = sum(update.rank for update in fields), update_table[len(update_rows)].data_ptr()
                sites[site] = SiteFields(kept[site][0].a.data_ptr(), rank, address, len(fields))
                update_rows += fields
        update_table.copy_(upload(np.array(update_rows, np.int64).reshape(update_table.shape), device))
        return cls(kept, upload(sites, device), update_table, int(sites[:, SiteFields._fields.index("rank")].max()))


def _padded(updates: tuple[LowRank, ...]) -> tuple[tuple[LowRank, ...], list[UpdateFields]]:
    """Copy one site's updates to padded tensors, and return views of those with their rows of the table."""
    ranks = [len(update.a) + -len(update.a) % RANK_MULTIPLE for update in updates]
    joined_a = updates[0].a.new_zeros(sum(ranks), updates[0].a.shape[1])
    views, fields, first_rank = [], [], 0
    for (a, b, first_output), rank in zip(updates, ranks, strict=True):
        own_a = joined_a[first_rank : first_rank + len(a)].copy_(a)
        own_b = b.new_zeros(len(b), rank)[:, : len(a)].copy_(b)
        views.append(LowRank(own_a, own_b, first_output))
        fields.append(UpdateFields(own_b.data_ptr(), first_rank, rank, first_output, len(b)))
        first_rank += rank
    return tuple(views), fields


def tile_table(rows: Mapping[Adapter, Table], device: torch.device) -> tuple[NDArray[np.int64], Tensor]:
    """Return a batch's table, and the memory for its `shrunk` fields, which must outlive the launches that read it."""
    tiles = []
    for adapter, own in rows.items():
        assert isinstance(adapter, DeviceAdapter)
        tiles += [(adapter, own[first : first + TILE_ROWS]) for first in range(0, len(own), TILE_ROWS)]
    rank_floats = INPUT_PARTS * TILE_ROWS
    shrunk = torch.empty(sum(adapter.rank for adapter, _ in tiles) * rank_floats, dtype=torch.float32, device=device)
    table, address = np.zeros((len(tiles), TILE_WORDS), np.int64), shrunk.data_ptr()
    for entry, (adapter, own) in zip(table, tiles, strict=True):
        fields = TileFields(adapter.site_table.data_ptr(), len(adapter.site_table), address, len(own))
        entry[: len(fields)], entry[len(fields) : len(fields) + len(own)] = fields, own
        address += adapter.rank * rank_floats * shrunk.itemsize
    return table, shrunk
