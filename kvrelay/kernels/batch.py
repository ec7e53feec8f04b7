"""The attention metadata of one forward pass: each row's sequence and position, the block tables, and RoPE."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


@dataclass(frozen=True)
class Span:
    """One sequence's rows in a batch, at positions `start` to `end - 1`. `blocks` is its whole block table."""

    blocks: Sequence[int]
    start: int
    end: int
    slot: int = 0
    """The slot that holds the sequence's recurrent state, if the model has any."""


@dataclass(frozen=True)
class Rotary:
    """RoPE's frequency for each rotated pair of values in a head. A model without RoPE has no frequencies."""

    frequencies: tuple[float, ...] = ()
    scale: float = 1.0


class Batch:
    """The rows of a forward pass, which are the spans' tokens in order. `cos` and `sin` are float32 [rows, pairs]."""

    def __init__(self, spans: Sequence[Span], rotary: Rotary, device: torch.device) -> None:
        self.spans = spans
        self.device = device
        positions = np.concatenate([np.arange(span.start, span.end) for span in spans])
        self.rows = len(positions)
        self._prefill_tiles: dict[int, Tensor] = {}
        self.positions = torch.from_numpy(positions).to(device)
        # Checkpoints were trained with the angle rounded to float32, so it is rounded here too.
        angles = np.outer(positions.astype(np.float32), np.array(rotary.frequencies, np.float32)).astype(np.float64)
        self.cos, self.sin = (
            torch.from_numpy((wave(angles) * rotary.scale).astype(np.float32)).to(device) for wave in (np.cos, np.sin)
        )

    @cached_property
    def span_table(self) -> NDArray[np.int32]:
        """A row for each span: its first batch row, `start`, `end`, and the offset of its block table in `blocks`."""
        table = []
        row = block = 0
        for span in self.spans:
            table.append((row, span.start, span.end, block))
            row += span.end - span.start
            block += len(span.blocks)
        return np.array(table, dtype=np.int32)

    @cached_property
    def blocks(self) -> Tensor:
        """The spans' block tables, concatenated, as int32."""
        joined = np.concatenate([np.asarray(span.blocks, dtype=np.int32) for span in self.spans])
        return torch.from_numpy(joined).to(self.device)

    @cached_property
    def first_block_of_row(self) -> Tensor:
        _, start, end, first_block = self.span_table.T
        return torch.from_numpy(np.repeat(first_block, end - start)).to(self.device)

    @cached_property
    def decode_spans(self) -> Tensor:
        """The rows of `span_table` whose spans have a single token."""
        table = self.span_table
        return torch.from_numpy(table[table[:, 2] - table[:, 1] == 1]).to(self.device)

    def prefill_tiles(self, tokens: int) -> Tensor:
        """Split the multi-token spans into tiles of at most `tokens`. Tiles with the longest context come first."""
        if tokens not in self._prefill_tiles:
            tiles = [
                (row + first - start, first, min(first + tokens, end), block)
                for row, start, end, block in self.span_table.tolist()
                for first in (range(start, end, tokens) if end - start > 1 else ())
            ]
            tiles.sort(key=lambda tile: -tile[2])
            self._prefill_tiles[tokens] = torch.tensor(tiles, dtype=torch.int32, device=self.device)
        return self._prefill_tiles[tokens]

    def write_rows(self, pages: Tensor, rows: Tensor) -> None:
        """Write [rows, width] to the batch's slots, in pages that hold one vector per token."""
        blocks = self.blocks[self.first_block_of_row + self.positions // pages.shape[3]]
        pages[blocks, 0, 0, self.positions % pages.shape[3]] = rows

    def read_rows(self, pages: Tensor) -> Iterator[tuple[slice, int, int, Tensor]]:
        """Yield each span's rows, start, end and context [end, width], from pages that hold one vector per token."""
        for row, start, end, first_block in self.span_table.tolist():
            blocks = self.blocks[first_block : first_block + -(-end // pages.shape[3])]
            yield slice(row, row + end - start), start, end, pages.index_select(0, blocks).flatten(0, 3)[:end]

    @cached_property
    def addresses(self) -> tuple[int, ...]:
        """The tables' addresses and sizes, as the compiled kernels take them. They are valid while this batch lives."""
        tables = (self.blocks.data_ptr(), self.cos.data_ptr(), self.sin.data_ptr())
        return (self.span_table.ctypes.data, len(self.spans), *tables, self.cos.shape[1])


class FixedBatch(Batch):
    """A decode batch whose tensors keep their addresses, so that a CUDA graph can read them.

    `refill` updates only those tensors, and not `spans`. Until it is called, every row is position 0 in `block`.
    """

    def __init__(self, rows: int, most_blocks: int, rotary: Rotary, device: torch.device, block: int = 0) -> None:
        super().__init__([Span([block] * most_blocks, 0, 1)] * rows, rotary, device)
        self._rotary = rotary
        self._tensors = _step_tensors(self)

    def refill(self, spans: Sequence[Span]) -> None:
        on_host = Batch(spans, self._rotary, torch.device("cpu"))
        for fixed, fresh in zip(self._tensors, _step_tensors(on_host), strict=True):
            fixed[: len(fresh)].copy_(fresh, non_blocking=True)


def _step_tensors(batch: Batch) -> tuple[Tensor, ...]:
    return batch.positions, batch.cos, batch.sin, batch.blocks, batch.first_block_of_row, batch.decode_spans
