"""A batch whose tables keep their addresses and sizes from step to step, so that a CUDA graph can read them."""

from itertools import accumulate

import torch
from torch import Tensor

from kvrelay.kernels.batch import KEY_RANGES, Batch, BatchTables, Rotary

ALIGNED_WORDS = 4
"""Triton compiles a kernel again for a pointer that is not aligned to 16 bytes."""


class FixedBatch(Batch):
    """A fixed batch's tables are views of `memory`, which other fixed batches may share. It has no `spans`.

    Rows beyond a step's own are padding. They write to the scratch block, and attend to nothing.
    """

    def __init__(self, rows: int, streams: int, tiles: int, rotary: Rotary, memory: Tensor, scratch_block: int) -> None:
        """The batch holds at most `rows` tokens, at most `streams` single-token spans, and at most `tiles` tiles."""
        self.rows, self.device = rows, memory.device
        self._rotary, self._memory, self._scratch_block = rotary, memory, scratch_block
        sizes = (rows, rows, 4 * tiles, 6 * (streams + KEY_RANGES))
        self._starts = list(accumulate((size + -size % ALIGNED_WORDS for size in sizes), initial=0))
        views = [memory[start : start + size] for start, size in zip(self._starts, sizes, strict=False)]
        self.positions, self.first_block_of_row = views[:2]
        self.prefill_tiles, self.key_ranges = views[2].view(-1, 4), views[3].view(-1, 6)
        self.blocks = memory[self._starts[-1] :]

    def refill(self, tables: BatchTables) -> bool:
        """Copy a step's tables to the device at once, and return whether they fit."""
        tiles, ranges = tables.prefill_tiles(), tables.key_ranges()
        fits_attention = len(tiles) <= self.prefill_tiles.shape[0] and len(ranges) <= self.key_ranges.shape[0]
        if not (fits_attention and tables.rows <= self.rows and len(tables.blocks) < self.blocks.shape[0]):
            return False
        words = self._starts[-1] + len(tables.blocks) + 1
        pinned = torch.empty(words, dtype=torch.int32, pin_memory=self.device.type == "cuda")
        staged = pinned.numpy()
        staged[: self._starts[-1]] = 0
        staged[self._starts[1] : self._starts[2]] = len(tables.blocks)
        staged[-1] = self._scratch_block
        parts = (tables.positions(), tables.first_block_of_row(), tiles, ranges, tables.blocks)
        for start, part in zip(self._starts, parts, strict=True):
            staged[start : start + part.size] = part.ravel()
        self._memory[:words].copy_(pinned, non_blocking=True)
        return True
