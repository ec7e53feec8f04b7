"""A batch whose tables keep their addresses and sizes from step to step, so that a CUDA graph can read them."""

from collections.abc import Mapping
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from kvrelay.kernels import adapter_tables
from kvrelay.kernels.batch import KEY_RANGES, NO_ADAPTERS, Batch, BatchTables, Rotary, Table, recurrences_of
from kvrelay.kernels.lora import Adapter, AdapterRows

ALIGNED_WORDS = 4
"""Triton compiles a kernel again for a pointer that is not aligned to 16 bytes."""
MOST_ADAPTERS = 32
"""A fixed batch has room for at least this many different adapters."""


class WindowedStore(NamedTuple):
    """What a fixed batch needs to give windowed layers tables of their own."""

    rotary: Rotary
    memory: Tensor
    scratch_block: int
    window: int


class FixedAdapterRows(AdapterRows):
    tiles: Tensor

    def __init__(self, rows: int, device: torch.device) -> None:
        super().__init__({})
        tiles = min(rows, rows // adapter_tables.TILE_ROWS + MOST_ADAPTERS)
        self.tiles = torch.zeros(tiles, adapter_tables.TILE_WORDS, dtype=torch.int64, device=device)

    def changes(self, site: int) -> bool:
        """A graph has launches for every site, since a later step's adapters may change any of them."""
        return True

    def refill(self, rows: Mapping[Adapter, Table]) -> bool:
        table, shrunk = adapter_tables.tile_table(rows, self.tiles.device)
        if len(table) > len(self.tiles):
            return False
        pinned = torch.zeros(self.tiles.shape, dtype=torch.int64, pin_memory=self.tiles.is_cuda)
        pinned.numpy()[: len(table)] = table
        self.tiles.copy_(pinned, non_blocking=True)
        self.rows, self.shrunk = rows, shrunk
        return True

    def release(self) -> None:
        """Let the adapters be freed once the step is queued. Their memory is reused only by work that follows it."""
        self.rows, self.shrunk = {}, None


class FixedBatch(Batch):
    """A fixed batch's tables are views of `memory`, which other fixed batches may share. It has no `spans`.

    Rows beyond a step's own are padding. They write to the scratch block, attend to nothing, and have no adapter.
    Sequences beyond a step's own have no rows.
    """

    adapters: FixedAdapterRows | None
    _windowed: "FixedBatch | None"

    def __init__(
        self,
        rows: int,
        streams: int,
        tiles: int,
        rotary: Rotary,
        memory: Tensor,
        scratch_block: int,
        windowed: WindowedStore | None = None,
        is_recurrent: bool = False,
        has_adapters: bool = False,
    ) -> None:
        """The batch holds at most `rows` tokens, at most `streams` single-token spans, and at most `tiles` tiles."""
        self.rows, self.device = rows, memory.device
        self._rotary, self._memory, self._scratch_block = rotary, memory, scratch_block
        self._is_recurrent = is_recurrent
        sizes = [rows, rows, 4 * tiles, 6 * (streams + KEY_RANGES)]
        if is_recurrent:
            sizes += [5 * (streams + tiles), rows]
        self._sizes = sizes
        self._starts = list(accumulate((size + -size % ALIGNED_WORDS for size in sizes), initial=0))
        views = [memory[start : start + size] for start, size in zip(self._starts, sizes, strict=False)]
        self.positions, self.first_block_of_row = views[:2]
        self.prefill_tiles, self.key_ranges = views[2].view(-1, 4), views[3].view(-1, 6)
        if is_recurrent:
            self.recurrences, self.recurrence_of_row = views[4].view(-1, 5), views[5]
        self.blocks = memory[self._starts[-1] :]
        self.adapters = FixedAdapterRows(rows, self.device) if has_adapters else None
        self._window, self._windowed = None, None
        if windowed:
            self._windowed = FixedBatch(rows, streams, tiles, windowed.rotary, windowed.memory, windowed.scratch_block)
            self._windowed._window, self._windowed.adapters = windowed.window, self.adapters

    def key_ranges_within(self, window: int | None) -> Tensor:
        return self.key_ranges

    def compute_rope(self) -> None:
        super().compute_rope()
        if self._windowed:
            self._windowed.compute_rope()

    def refill(self, tables: BatchTables, adapters: Mapping[str, Adapter] = NO_ADAPTERS) -> bool:
        """Copy a step's tables to the device, and return whether they fit. `adapters` has those that its spans name."""
        if self.adapters and not self.adapters.refill(tables.adapter_rows(adapters)):
            return False
        if self._windowed and not self._windowed._copy(BatchTables([span.windowed for span in tables.source])):
            return False
        return self._copy(tables)

    def _copy(self, tables: BatchTables) -> bool:
        """Copy all of the tables that are in `memory` at once, and return whether they fit."""
        parts = [
            tables.positions(),
            tables.first_block_of_row(),
            tables.prefill_tiles(),
            tables.key_ranges(self._window),
        ]
        if self._is_recurrent:
            parts += [recurrences_of(tables.source), tables.recurrence_of_row()]
        fits = all(part.size <= size for part, size in zip(parts, self._sizes, strict=True))
        if not fits or len(tables.blocks) >= self.blocks.shape[0]:
            return False
        words = self._starts[-1] + len(tables.blocks) + 1
        pinned = torch.empty(words, dtype=torch.int32, pin_memory=self.device.type == "cuda")
        staged = pinned.numpy()
        staged[: self._starts[-1]] = 0
        staged[self._starts[1] : self._starts[2]] = len(tables.blocks)
        staged[-1] = self._scratch_block
        for start, part in zip(self._starts, [*parts, tables.blocks], strict=True):
            staged[start : start + part.size] = part.ravel()
        self._memory[:words].copy_(pinned, non_blocking=True)
        return True
