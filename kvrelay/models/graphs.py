"""CUDA graphs of a decoder's layers. A step replays the smallest graph that it fits, in one launch."""

from bisect import bisect_left
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from kvrelay.kernels.batch import NO_ADAPTERS, TILE_TOKENS, Batch, BatchTables, Rotary
from kvrelay.kernels.fixed_batch import FixedBatch, WindowedStore
from kvrelay.kernels.interface import Recorder
from kvrelay.kernels.lora import Adapter

SPARE_TILES = 8
"""A mixed step's graph has room for about this many prompts."""
TABLE_WORDS = 1 << 20
"""A step's tables take one word for each block, so this covers contexts of 16 million tokens in all."""


class GraphSizes(NamedTuple):
    decode: Sequence[int] = (1, 2, 4, 8, 16, 24, 32, 48, 64, 80, 96, 112, 128, 160, 192, 224, 256)
    """The row counts of the graphs for steps that have one token for each sequence."""
    mixed: Sequence[int] = (32, 64, 128, 192, 256, 320, 384, 448, 512, 640, 768)
    """The row counts of the graphs for steps with prefill chunks. Larger steps are GPU-bound, and run eagerly."""

    def for_adapters(self) -> "GraphSizes":
        """Steps with adapters have graphs of their own. Every other size is left out, to shorten start-up."""
        return GraphSizes(self.decode[::-2][::-1], self.mixed[::-2][::-1])


class WindowedLayers(NamedTuple):
    """The layers that read `Batch.windowed`."""

    indices: Collection[int]
    """These are indices of `pages`."""
    rotary: Rotary
    window: int


class _Graph(NamedTuple):
    batch: FixedBatch
    replay: Callable[[], object]


class _GraphSet(NamedTuple):
    mixed: Sequence[_Graph] = ()
    decode: Sequence[_Graph] = ()

    def smallest_for(self, tables: BatchTables) -> _Graph | None:
        graphs = self.decode if tables.rows == len(tables.spans) else self.mixed
        index = bisect_left(graphs, tables.rows, key=lambda graph: graph.batch.rows)
        return graphs[index] if index < len(graphs) else None


class StepGraphs:
    def __init__(
        self,
        layers: Callable[[Tensor, Batch], Tensor],
        pages: Sequence[Tensor],
        hidden: Tensor,
        rotary: Rotary,
        recorder: Recorder,
        sizes: GraphSizes,
        windowed: WindowedLayers | None = None,
        is_recurrent: bool = False,
        takes_adapters: bool = False,
    ) -> None:
        """Capture `layers`, which maps tokens to rows like those of `hidden`. This overwrites each store's last block.

        `layers` is not kept. It refers to the model, and a reference cycle would keep replaced weights in memory.
        """
        self.pages = pages
        rows, streams = max((*sizes.decode, *sizes.mixed)), max(sizes.decode)
        self._tokens = hidden.new_zeros(rows, dtype=torch.int32)
        self._hidden = hidden.new_empty(rows, hidden.shape[1])
        memory = hidden.new_empty(TABLE_WORDS, dtype=torch.int32)
        store, full_pages = None, pages[0]
        if windowed:
            scratch_block = len(pages[min(windowed.indices)]) - 1
            store = WindowedStore(windowed.rotary, torch.empty_like(memory), scratch_block, windowed.window)
            full_pages = next((own for index, own in enumerate(pages) if index not in windowed.indices), pages[0])

        def capture(rows: int, tiles: int, has_adapters: bool) -> _Graph:
            scratch_block = len(full_pages) - 1
            batch = FixedBatch(
                rows, min(rows, streams), tiles, rotary, memory, scratch_block, store, is_recurrent, has_adapters
            )
            batch.refill(BatchTables([]))
            return _Graph(batch, recorder(partial(self._run, layers, batch)))

        def capture_set(sizes: GraphSizes, has_adapters: bool) -> _GraphSet:
            # The largest graph is captured first, so that the others fit in its memory.
            mixed = [capture(rows, rows // TILE_TOKENS + SPARE_TILES, has_adapters) for rows in reversed(sizes.mixed)]
            decode = [capture(rows, 0, has_adapters) for rows in reversed(sizes.decode)]
            return _GraphSet(mixed[::-1], decode[::-1])

        self._plain = capture_set(sizes, has_adapters=False)
        self._with_adapters = capture_set(sizes.for_adapters(), has_adapters=True) if takes_adapters else _GraphSet()

    def replay(
        self, tokens: Tensor, tables: BatchTables, adapters: Mapping[str, Adapter] = NO_ADAPTERS
    ) -> Tensor | None:
        """Return the last layer's output, which is valid until the next call, or None if no graph fits the step.

        `adapters` has every adapter that a span names.
        """
        graphs = self._with_adapters if any(span.adapter for span in tables.source) else self._plain
        graph = graphs.smallest_for(tables)
        if graph is None:
            return None
        try:
            if not graph.batch.refill(tables, adapters):
                return None
            self._tokens[: tables.rows] = tokens
            graph.replay()
        finally:
            if graph.batch.adapters:
                graph.batch.adapters.release()
        return self._hidden[: tables.rows]

    def _run(self, layers: Callable[[Tensor, Batch], Tensor], batch: FixedBatch) -> None:
        batch.compute_rope()
        self._hidden[: batch.rows] = layers(self._tokens[: batch.rows], batch)
