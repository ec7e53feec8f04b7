"""The attention metadata of one forward pass: each row's sequence and position, the block tables, and RoPE."""

from array import array
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from types import MappingProxyType
from typing import Any

import numpy as np
import torch
from msgspec import Struct
from numpy.typing import NDArray
from torch import Tensor

from kvrelay.kernels.compacted import CompactedPrefix
from kvrelay.kernels.prefix_tables import PrefixTables

TILE_TOKENS = 128
KEY_RANGES = 128
"""The contexts of a step's single-token spans are cut into about this many ranges, which is enough to fill a GPU."""
MIN_RANGE_KEYS = 64

Table = NDArray[np.int32]


class Span(Struct, frozen=True, array_like=True, gc=False):
    """One sequence's rows in a batch, at positions `start` to `end - 1`. `blocks` is its whole block table.

    A block table must not be changed in place, since tensor-parallel followers are sent each one only once.
    """

    blocks: Sequence[int]
    start: int
    end: int
    slot: int = 0
    """The slot that holds the sequence's recurrent state, if the model has any."""
    prefix: CompactedPrefix | None = None
    """The sequence follows this prefix. `blocks`, `start` and `end` then cover only the tokens after it."""


@dataclass(frozen=True)
class Rotary:
    """RoPE's frequency for each rotated pair of values in a head. A model without RoPE has no frequencies."""

    frequencies: tuple[float, ...] = ()
    scale: float = 1.0

    def cos_sin(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Return the cosines and the sines, each as float32 [positions, pairs] on the positions' device."""
        # Checkpoints were trained with the angle rounded to float32, so it is rounded here too.
        angles = torch.outer(positions, _frequencies_on(self.frequencies, positions.device)).double()
        return angles.cos().mul_(self.scale).float(), angles.sin_().mul_(self.scale).float()


@cache
def _frequencies_on(frequencies: tuple[float, ...], device: torch.device) -> Tensor:
    return torch.tensor(frequencies, dtype=torch.float32, device=device)


def upload(values: NDArray[Any], device: torch.device) -> Tensor:
    """Return the values on the device. A copy from pinned memory does not wait for the work that is queued there."""
    tensor = torch.from_numpy(values)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


class BatchTables:
    """The tables that describe a batch's spans, on the host. The rows of a batch are its spans' tokens in order."""

    def __init__(self, spans: Sequence[Span]) -> None:
        blocks = array("i")
        table = np.empty((len(spans), 4), np.int32)
        table[:, 1], table[:, 2] = [span.start for span in spans], [span.end for span in spans]
        offsets = []
        for span in spans:
            offsets.append(len(blocks))
            blocks.extend(span.blocks)
        self._lengths = table[:, 2] - table[:, 1]
        table[:, 0], table[:, 3] = self._lengths.cumsum() - self._lengths, offsets
        self.rows = int(self._lengths.sum())
        self.blocks: Table = np.asarray(blocks)
        """The spans' block tables, concatenated."""
        self.spans: Table = table
        """A row for each span: its first batch row, `start`, `end`, and the offset of its block table in `blocks`."""

    def positions(self) -> Table:
        return np.arange(self.rows, dtype=np.int32) + (self.spans[:, 1] - self.spans[:, 0]).repeat(self._lengths)

    def first_block_of_row(self) -> Table:
        return self.spans[:, 3].repeat(self._lengths)

    def prefill_tiles(self) -> Table:
        """Cut the multi-token spans into tiles, with the columns of `spans`. The longest context comes first."""
        if self.rows == len(self.spans):
            return self.spans[:0]
        tiles = [
            (row + first - start, first, min(first + TILE_TOKENS, end), block)
            for row, start, end, block in self.spans[self._lengths > 1].tolist()
            for first in range(start, end, TILE_TOKENS)
        ]
        tiles.sort(key=lambda tile: -tile[2])
        return np.array(tiles, np.int32).reshape(-1, 4)

    def key_ranges(self) -> Table:
        """Cut the contexts of the single-token spans into ranges of about one length, so that none outlasts the rest.

        A range has the columns of `spans`, then its index among its span's ranges, and then the number of those.
        """
        spans = self.spans if self.rows == len(self.spans) else self.spans[self._lengths == 1]
        keys = max(MIN_RANGE_KEYS, -(-int(spans[:, 2].sum()) // KEY_RANGES))
        counts = -(-spans[:, 2] // keys)
        ranges = np.empty((len(spans), 6), np.int32)
        ranges[:, :4], ranges[:, 4], ranges[:, 5] = spans, counts - counts.cumsum(), counts
        ranges = ranges.repeat(counts, axis=0)
        ranges[:, 4] += np.arange(len(ranges), dtype=np.int32)
        return ranges


def _rows_by_prefix(spans: Sequence[Span], first_rows: Sequence[int]) -> dict[CompactedPrefix, Table]:
    rows: dict[CompactedPrefix, list[int]] = {}
    for span, first_row in zip(spans, first_rows, strict=True):
        if span.prefix:
            rows.setdefault(span.prefix, []).extend(range(first_row, first_row + span.end - span.start))
    return {prefix: np.array(own, np.int32) for prefix, own in rows.items()}


class Batch:
    """A batch's tables on the device. Each is made when a kernel first asks for it."""

    _prefix_tokens: Tensor | None = None
    prefix_rows: Mapping[CompactedPrefix, Table] = MappingProxyType({})
    """The rows that follow each compacted prefix, in rising order. These are on the host."""

    def __init__(self, spans: Sequence[Span], rotary: Rotary, device: torch.device) -> None:
        self.spans = spans
        self.device = device
        self._tables = tables = BatchTables(spans)
        self._rotary = rotary
        self.rows = tables.rows
        self.span_table = tables.spans
        self.blocks = upload(tables.blocks, device)
        self.positions = upload(tables.positions(), device)
        """Each row's place in its span's blocks. `token_positions` also counts a compacted prefix."""
        if any(span.prefix for span in spans):
            self.prefix_rows = _rows_by_prefix(spans, tables.spans[:, 0].tolist())
            skipped = np.zeros(self.rows, np.int32)
            for prefix, rows in self.prefix_rows.items():
                skipped[rows] = prefix.tokens
            self._prefix_tokens = upload(skipped, device)
        self.compute_rope()

    @property
    def token_positions(self) -> Tensor:
        return self.positions if self._prefix_tokens is None else self.positions + self._prefix_tokens

    def compute_rope(self) -> None:
        self.cos, self.sin = self._rotary.cos_sin(self.token_positions)

    @cached_property
    def first_block_of_row(self) -> Tensor:
        return upload(self._tables.first_block_of_row(), self.device)

    @cached_property
    def prefill_tiles(self) -> Tensor:
        return upload(self._tables.prefill_tiles(), self.device)

    @cached_property
    def key_ranges(self) -> Tensor:
        return upload(self._tables.key_ranges(), self.device)

    @cached_property
    def prefix_tables(self) -> PrefixTables:
        return PrefixTables(self.prefix_rows, partial(upload, device=self.device))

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
