"""CUDA graphs of a decoder's layers. A step replays the smallest graph that it fits, in one launch."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from kvrelay.kernels.batch import TILE_TOKENS, Batch, BatchTables, Rotary
from kvrelay.kernels.fixed_batch import FixedBatch
from kvrelay.kernels.interface import Recorder

SPARE_TILES = 8
"""A mixed step's graph has room for about this many prompts."""
TABLE_WORDS = 1 << 20
"""A step's tables take one word for each block, so this covers contexts of 16 million tokens in all."""


class GraphSizes(NamedTuple):
    decode: Sequence[int] = (1, 2, 4, 8, 16, 24, 32, 48, 64, 80, 96, 112, 128, 160, 192, 224, 256)
    """The row counts of the graphs for steps that have one token for each sequence."""
    mixed: Sequence[int] = (32, 64, 128, 192, 256, 320, 384, 448, 512, 640, 768)
    """The row counts of the graphs for steps with prefill chunks. Larger steps are GPU-bound, and run eagerly."""


class _Graph(NamedTuple):
    batch: FixedBatch
    replay: Callable[[], object]


class StepGraphs:
    def __init__(
        self,
        layers: Callable[[Tensor, Batch], Tensor],
        pages: Sequence[Tensor],
        hidden: Tensor,
        rotary: Rotary,
        recorder: Recorder,
        sizes: GraphSizes,
    ) -> None:
        """Capture `layers`, which maps tokens to rows like those of `hidden`. This overwrites the last block.

        `layers` is not kept. It refers to the model, and a reference cycle would keep replaced weights in memory.
        """
        self.pages = pages
        rows, streams = max(*sizes.decode, *sizes.mixed), max(sizes.decode)
        self._tokens = hidden.new_zeros(rows, dtype=torch.int32)
        self._hidden = hidden.new_empty(rows, hidden.shape[1])
        memory = hidden.new_empty(TABLE_WORDS, dtype=torch.int32)

        def capture(rows: int, tiles: int) -> _Graph:
            batch = FixedBatch(rows, min(rows, streams), tiles, rotary, memory, len(pages[0]) - 1)
            batch.refill(BatchTables([]))
            return _Graph(batch, recorder(partial(self._run, layers, batch)))

        # The largest graph is captured first, so that the others fit in its memory.
        self._mixed = [capture(rows, rows // TILE_TOKENS + SPARE_TILES) for rows in reversed(sizes.mixed)][::-1]
        self._decode = [capture(rows, 0) for rows in reversed(sizes.decode)][::-1]

    def replay(self, tokens: Tensor, tables: BatchTables) -> Tensor | None:
        """Return the last layer's output, which is valid until the next call, or None if no graph fits the step."""
        graphs = self._decode if tables.rows == len(tables.spans) else self._mixed
        index = bisect_left(graphs, tables.rows, key=lambda graph: graph.batch.rows)
        if index == len(graphs) or not graphs[index].batch.refill(tables):
            return None
        self._tokens[: tables.rows] = tokens
        graphs[index].replay()
        return self._hidden[: tables.rows]

    def _run(self, layers: Callable[[Tensor, Batch], Tensor], batch: FixedBatch) -> None:
        batch.compute_rope()
        self._hidden[: batch.rows] = layers(self._tokens[: batch.rows], batch)
