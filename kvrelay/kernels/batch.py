"""The attention metadata of one forward pass: each row's sequence and position, the block tables, and RoPE."""

from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from types import MappingProxyType
from typing import Any, TypeVar

import numpy as np
import torch
from msgspec import Struct
from numpy.typing import NDArray
from torch import Tensor

from kvrelay.kernels.compacted import CompactedPrefix
from kvrelay.kernels.lora import Adapter, AdapterRows
from kvrelay.kernels.prefix_tables import PrefixTables

TILE_TOKENS = 128
KEY_RANGES = 128
"""The contexts of a step's single-token spans are cut into about this many ranges, which is enough to fill a GPU."""
MIN_RANGE_KEYS = 64

Table = NDArray[np.int32]
Key = TypeVar("Key")
NO_ADAPTERS: Mapping[str, Adapter] = MappingProxyType({})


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
    window_blocks: Sequence[int] | None = None
    """Windowed layers have this block table, if not `blocks`. Its entries behind the window name the scratch block."""
    adapter: str = ""
    """This is the digest of the sequence's LoRA adapter, if it has one."""
    is_draft: bool = False
    """Whether this is one draft token that follows the span before it. It leaves recurrent state unchanged."""

    @property
    def windowed(self) -> "Span":
        """The span as windowed layers see it. It names no adapter, since their batch is given the adapters' rows."""
        return Span(self.window_blocks or self.blocks, self.start, self.end, self.slot, is_draft=self.is_draft)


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
        self.source = spans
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

    def recurrence_of_row(self) -> Table:
        """Return the index of each row's sequence in the table of `recurrences_of`."""
        begins_sequence = np.array([not span.is_draft for span in self.source], np.int32)
        sequences: Table = begins_sequence.cumsum(dtype=np.int32) - 1
        return sequences.repeat(self._lengths)

    def adapter_rows(self, adapters: Mapping[str, Adapter]) -> dict[Adapter, Table]:
        by_digest = _rows_by(lambda span: span.adapter, self.source, self.spans)
        return {adapters[digest]: rows for digest, rows in by_digest.items()}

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

    def key_ranges(self, window: int | None = None) -> Table:
        """Cut the contexts of the single-token spans into ranges of about one length, so that none outlasts the rest.

        A range has the columns of `spans`, then its index among its span's ranges, and then the number of those.
        With a window, only the keys within it count.
        """
        spans = self.spans if self.rows == len(self.spans) else self.spans[self._lengths == 1]
        contexts = spans[:, 2] if window is None else np.minimum(spans[:, 2], window)
        keys = max(MIN_RANGE_KEYS, -(-int(contexts.sum()) // KEY_RANGES))
        counts = -(-contexts // keys)
        ranges = np.empty((len(spans), 6), np.int32)
        ranges[:, :4], ranges[:, 4], ranges[:, 5] = spans, counts - counts.cumsum(), counts
        ranges = ranges.repeat(counts, axis=0)
        ranges[:, 4] += np.arange(len(ranges), dtype=np.int32)
        return ranges


def recurrences_of(spans: Sequence[Span]) -> Table:
    """Return a row for each sequence, with its drafts: its first batch row, rows, rows but drafts, slot and `start`."""
    sequences: list[list[int]] = []
    row = 0
    for span in spans:
        count = span.end - span.start
        if span.is_draft:
            sequences[-1][1] += count
        else:
            sequences.append([row, count, count, span.slot, span.start])
        row += count
    return np.array(sequences, np.int32).reshape(-1, 5)


def _rows_by(key_of: Callable[[Span], Key | None], spans: Sequence[Span], span_table: Table) -> dict[Key, Table]:
    rows: dict[Key, list[int]] = {}
    for span, first_row in zip(spans, span_table[:, 0].tolist(), strict=True):
        if key := key_of(span):
            rows.setdefault(key, []).extend(range(first_row, first_row + span.end - span.start))
    return {key: np.array(own, np.int32) for key, own in rows.items()}


class Batch:
    """A batch's tables on the device. Each is made when a kernel first asks for it."""

    _prefix_tokens: Tensor | None = None
    prefix_rows: Mapping[CompactedPrefix, Table] = MappingProxyType({})
    """The rows that follow each compacted prefix, in rising order. These are on the host."""
    adapters: AdapterRows | None = None

    def __init__(
        self,
        spans: Sequence[Span],
        rotary: Rotary,
        device: torch.device,
        window_rotary: Rotary | None = None,
        adapters: Mapping[str, Adapter] = NO_ADAPTERS,
    ) -> None:
        """`window_rotary` is the RoPE of windowed layers, if it differs. `adapters` has every one that a span names."""
        self.spans = spans
        self.device = device
        self._tables = tables = BatchTables(spans)
        self._rotary, self._window_rotary = rotary, window_rotary
        self.rows = tables.rows
        self.span_table = tables.spans
        self.blocks = upload(tables.blocks, device)
        self.positions = upload(tables.positions(), device)
        """Each row's place in its span's blocks. `token_positions` also counts a compacted prefix."""
        if any(span.prefix for span in spans):
            self.prefix_rows = _rows_by(lambda span: span.prefix, spans, tables.spans)
            skipped = np.zeros(self.rows, np.int32)
            for prefix, rows in self.prefix_rows.items():
                skipped[rows] = prefix.tokens
            self._prefix_tokens = upload(skipped, device)
        if any(span.adapter for span in spans):
            self.adapters = AdapterRows(tables.adapter_rows(adapters))
        self._key_ranges: dict[int | None, Tensor] = {}
        self.compute_rope()

    @property
    def windowed(self) -> "Batch":
        """The same rows as windowed layers see them, with those layers' block tables and RoPE."""
        return self._windowed or self

    @cached_property
    def _windowed(self) -> "Batch | None":
        if self._window_rotary is None and all(span.window_blocks is None for span in self.spans):
            return None
        batch = Batch([span.windowed for span in self.spans], self._window_rotary or self._rotary, self.device)
        batch.adapters = self.adapters
        return batch

    @cached_property
    def recurrences(self) -> Tensor:
        """The table of `recurrences_of`. A sequence that starts at 0 has no state yet, whatever its slot holds."""
        return upload(recurrences_of(self.spans), self.device)

    @cached_property
    def recurrence_of_row(self) -> Tensor:
        return upload(self._tables.recurrence_of_row(), self.device)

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

    def key_ranges_within(self, window: int | None) -> Tensor:
        if window not in self._key_ranges:
            self._key_ranges[window] = upload(self._tables.key_ranges(window), self.device)
        return self._key_ranges[window]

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
