"""Binds a model to its KV cache. On a GPU, a decode-only step replays a CUDA graph, in one launch."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from kvrelay.cache.keys import blocks_for
from kvrelay.kernels.batch import FixedBatch, Rotary, Span
from kvrelay.models.decoder import Decoder
from kvrelay.models.model import LayerWatcher, Model

STREAM_COUNTS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256)

Action = Callable[[], object]
Recorder = Callable[[Action], Action]
"""A recorder captures an action, and returns a function that repeats its device work on the same memory."""


class Recording(NamedTuple):
    tokens: Tensor
    batch: FixedBatch
    replay: Action


class PagedModel:
    def __init__(self, model: Model, pages: Sequence[Tensor]) -> None:
        self.model = model
        self._pages = pages
        self._recordings: list[Recording] = []

    def record(
        self, recorder: Recorder | None = None, stream_counts: Sequence[int] = STREAM_COUNTS, block: int = 0
    ) -> None:
        """Capture a graph for each batch size, if the model can be replayed. This overwrites `block`."""
        model, device = self.model, self.model.kernels.device
        if not (isinstance(model, Decoder) and model.replayable and (recorder or device.type == "cuda")):
            return
        recorder = recorder or CudaRecorder()
        self._logits = torch.empty(max(stream_counts), model.spec.vocab_size, device=device)
        # The largest graph is captured first, so that the others fit in its memory.
        for count in sorted(stream_counts, reverse=True):
            tokens = torch.zeros(count, dtype=torch.int64, device=device)
            most_blocks = blocks_for(model.spec.max_positions)
            batch = FixedBatch(count, most_blocks, model.spec.rotary or Rotary(), device, block)
            self._recordings.insert(0, Recording(tokens, batch, recorder(partial(self._step, model, tokens, batch))))

    def forward(
        self, tokens: Sequence[int], spans: Sequence[Span], predict: Sequence[int], watcher: LayerWatcher | None = None
    ) -> Tensor:
        """Do what `Model.forward` does. The logits are valid only until the next call."""
        count, index = len(spans), bisect_left(self._recordings, len(spans), key=lambda made: made.batch.rows)
        if watcher or index == len(self._recordings) or not len(tokens) == len(predict) == count:
            return self.model.forward(tokens, spans, self._pages, predict, watcher)
        recording = self._recordings[index]
        # Padding rows repeat the shortest stream, so they write only what it writes anyway.
        cheapest, spare = min(range(count), key=lambda row: spans[row].end), recording.batch.rows - count
        recording.tokens.copy_(torch.tensor([*tokens, *[tokens[cheapest]] * spare]))
        recording.batch.refill([*spans, *[spans[cheapest]] * spare])
        recording.replay()
        return self._logits[:count]

    def _step(self, model: Decoder, tokens: Tensor, batch: FixedBatch) -> None:
        hidden = model.embed(tokens, batch)
        self._logits[: batch.rows] = model.through_layers(hidden, batch, self._pages, range(batch.rows))


class CudaRecorder:
    """Captures CUDA graphs. They share one memory pool, so two of them must never run at once."""

    def __init__(self) -> None:
        self._memory = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()

    def __call__(self, action: Action) -> Action:
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            action()  # A graph cannot capture the compiling of kernels or the set-up of cuBLAS.
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self._memory, self._stream, capture_error_mode="thread_local"):
            action()
        return graph.replay
