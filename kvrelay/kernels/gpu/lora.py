"""Adds each row's LoRA update to a layer's outputs: one kernel shrinks the inputs by `a`, and one expands them by `b`.

The kernels read every address and rank from the tables of adapter_tables.py, so their launches depend on no adapter.
"""

import triton
import triton.language as tl
from torch import Tensor

from kvrelay.kernels import adapter_tables
from kvrelay.kernels.batch import upload
from kvrelay.kernels.gpu.device import Gpu, await_previous_kernel, pointer_at
from kvrelay.kernels.lora import AdapterRows

# These are the columns of TileFields, SiteFields and UpdateFields, each followed by their number.
SITES, SITE_COUNT, SHRUNK, ROW_COUNT, TILE_FIELDS = map(tl.constexpr, range(5))
A, SITE_RANK, UPDATES, UPDATE_COUNT, SITE_FIELDS = map(tl.constexpr, range(5))
B, FIRST_RANK, RANK, FIRST_OUTPUT, OUTPUTS, UPDATE_FIELDS = map(tl.constexpr, range(6))
ROWS, RANKS = tl.constexpr(adapter_tables.TILE_ROWS), tl.constexpr(adapter_tables.RANK_MULTIPLE)
PARTS = tl.constexpr(adapter_tables.INPUT_PARTS)
# None of these sizes has been tuned on a GPU.
RANK_PROGRAMS, INPUTS_AT_ONCE, OUTPUTS_PER_PROGRAM = 3, 128, 256


def add_updates(y: Tensor, x: Tensor, adapters: AdapterRows, site: int, first_output: int, gpu: Gpu) -> None:
    """Add the updates of `x` to `y` in place. Column 0 of `y` is the layer's output `first_output`."""
    if adapters.tiles is None:
        table, adapters.shrunk = adapter_tables.tile_table(adapters.rows, x.device)
        adapters.tiles = upload(table, x.device)
    tiles, width = adapters.tiles, y.shape[1]
    _shrink[len(tiles), adapter_tables.INPUT_PARTS, RANK_PROGRAMS](
        tiles, site, x, x.shape[1], INPUTS_AT_ONCE, **gpu.launch
    )
    _expand[len(tiles), triton.cdiv(width, OUTPUTS_PER_PROGRAM)](
        tiles, site, x, y, first_output, width, OUTPUTS_PER_PROGRAM, **gpu.launch
    )


@triton.jit
def _find_site(tiles: tl.tensor, site: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return this program's tile, its adapter's entry for the site, and the site's rank, which is 0 if it has none."""
    tile = tiles + (TILE_FIELDS + ROWS) * tl.program_id(0)
    entry = pointer_at(tile + SITES, tl.int64) + SITE_FIELDS * site
    return tile, entry, tl.load(entry + SITE_RANK, site < tl.load(tile + SITE_COUNT), 0).to(tl.int32)


@triton.jit
def _aligned_pointer_at(word: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return tl.multiple_of(pointer_at(word, DTYPE), 16)


@triton.jit(do_not_specialize=["site"])
def _shrink(
    tiles: tl.tensor, site: tl.tensor, x: tl.tensor, inputs: tl.tensor, STEP: tl.constexpr, USE_PDL: tl.constexpr
) -> None:
    """A program takes one part of the inputs, and its share of the site's ranks."""
    tile, entry, site_rank = _find_site(tiles, site)
    await_previous_kernel(USE_PDL)
    if tl.program_id(2) * RANKS >= site_rank:
        return
    lane, part = tl.arange(0, ROWS)[None, :], tl.program_id(1)
    row, live = tl.load(tile + TILE_FIELDS + lane), lane < tl.load(tile + ROW_COUNT)
    a, shrunk = _aligned_pointer_at(entry + A, x.dtype.element_ty), _aligned_pointer_at(tile + SHRUNK, tl.float32)
    steps = tl.cdiv(inputs, STEP)
    for first_rank in range(tl.program_id(2) * RANKS, site_rank, tl.num_programs(2) * RANKS):
        rank = first_rank + tl.arange(0, RANKS)[:, None]
        acc = tl.zeros((RANKS, ROWS), tl.float32)
        for step in range(steps * part // PARTS, steps * (part + 1) // PARTS):
            column = step * STEP + tl.arange(0, STEP)
            weights = tl.load(a + rank * inputs + column[None, :], (column < inputs)[None, :], 0.0)
            values = tl.load(x + row * inputs + column[:, None], live & (column < inputs)[:, None], 0.0)
            acc = tl.dot(weights, values, acc, input_precision="ieee")
        tl.store(shrunk + (rank * PARTS + part) * ROWS + lane, acc)


@triton.jit(do_not_specialize=["site", "first_output"])
def _expand(
    tiles: tl.tensor,
    site: tl.tensor,
    x: tl.tensor,
    y: tl.tensor,
    first_output: tl.tensor,
    width: tl.tensor,
    COLUMNS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """A program takes `COLUMNS` columns of `y`, whichever updates they belong to. `x` gives only a dtype."""
    tile, entry, site_rank = _find_site(tiles, site)
    await_previous_kernel(USE_PDL)
    if site_rank == 0:
        return
    lane, first_column = tl.arange(0, ROWS), tl.program_id(1) * COLUMNS
    column = first_column + tl.arange(0, COLUMNS)[:, None]
    shrunk, updates = _aligned_pointer_at(tile + SHRUNK, tl.float32), pointer_at(entry + UPDATES, tl.int64)
    acc = tl.zeros((COLUMNS, ROWS), tl.float32)
    for index in range(tl.load(entry + UPDATE_COUNT).to(tl.int32)):
        update = updates + UPDATE_FIELDS * index
        start = tl.load(update + FIRST_OUTPUT).to(tl.int32) - first_output
        end = start + tl.load(update + OUTPUTS).to(tl.int32)
        b, first_rank = _aligned_pointer_at(update + B, x.dtype.element_ty), tl.load(update + FIRST_RANK).to(tl.int32)
        steps = tl.load(update + RANK).to(tl.int32) // RANKS
        overlaps = (start < first_column + COLUMNS) & (end > first_column)
        for step in range(tl.where(overlaps, steps, 0)):
            rank = step * RANKS + tl.arange(0, RANKS)
            parts = ((first_rank + rank)[:, None] * PARTS + tl.arange(0, PARTS)[None, :]) * ROWS
            values = tl.sum(tl.load(shrunk + parts[:, :, None] + lane[None, None, :]), 1)
            weights = tl.load(
                b + (column - start) * steps * RANKS + rank[None, :], (column >= start) & (column < end), 0.0
            )
            acc = tl.dot(weights, values.to(weights.dtype), acc, input_precision="ieee")
    outputs = y + tl.load(tile + TILE_FIELDS + lane)[None, :] * width + column
    inside = (lane < tl.load(tile + ROW_COUNT))[None, :] & (column < width)
    tl.store(outputs, tl.load(outputs, inside).to(tl.float32) + acc, inside)
