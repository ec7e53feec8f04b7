"""A model with a pool, driven as an engine drives it."""

import random
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from kvrelay.cache.keys import BLOCK_TOKENS, blocks_for
from kvrelay.cache.pages import Pages, PageStore
from kvrelay.engine.graphs import PagedModel
from kvrelay.engine.progress import LayerProgress
from kvrelay.kernels.batch import Span
from kvrelay.models.decoder import Decoder

PIECE_BYTES = 8 << 20
"""As on a fast link."""
RESTORE_METHODS = ("kv", "hidden", "recompute")

Watcher = Callable[[Span, int, Tensor], None]
"""Told of a chunk, a layer and its input."""


class ModelHarness:
    """Each sequence has tokens and scattered blocks of its own. A restore makes the last a copy of the first."""

    def __init__(self, model: Decoder, sequences: int, tokens: int, chunk_tokens: int) -> None:
        chance, count = random.Random(0), blocks_for(tokens)
        order = chance.sample(range(sequences * count), sequences * count)
        self.blocks = [order[first : first + count] for first in range(0, len(order), count)]
        self.tokens = [chance.choices(range(model.spec.vocab_size), k=tokens) for _ in range(sequences)]
        self.store = model.new_store(model.states, len(order))
        self.paged = PagedModel(model, self.store.layers)
        self._model = model
        self._chunk_tokens = chunk_tokens

    def prefill(self, sequence: int, tokens: int, watch: Watcher | None = None) -> Tensor:
        """The logits that follow."""
        for start in range(0, tokens, self._chunk_tokens):
            end = min(start + self._chunk_tokens, tokens)
            span, predict = Span(self.blocks[sequence], start, end), [0] if end == tokens else []
            logits = self.paged.forward(
                self.tokens[sequence][start:end], [span], predict, watch and partial(watch, span)
            )
        return logits[0]

    def decode(self, positions: Mapping[int, int]) -> Tensor:
        """A step of these sequences, each at its position."""
        spans = [Span(self.blocks[sequence], at, at + 1) for sequence, at in positions.items()]
        tokens = [self.tokens[sequence][at] for sequence, at in positions.items()]
        return self.paged.forward(tokens, spans, range(len(spans)))

    def offer(self, tokens: int) -> None:
        """Make ready what `restore` needs."""
        model, device = self._model, self.store.device
        self._kept, self._received = (model.new_store(model.hidden_states, blocks_for(tokens)) for _ in range(2))
        self._buffer = torch.empty(PIECE_BYTES, dtype=torch.uint8, pin_memory=device.type == "cuda")
        self._offered = tokens
        self.tokens[-1] = self.tokens[0]

        def keep(span: Span, layer: int, hidden: Tensor) -> None:
            if layer:
                self._kept.layers[layer - 1].flatten(0, 3)[span.start : span.end] = hidden

        self.prefill(0, tokens, keep)
        self.wait()

    def hand_off(self) -> None:
        """Compute the offer anew, and move each layer as soon as it is whole, while later ones are computed."""

        def send(layer: int) -> None:
            self._move(self.store, self.blocks[0], self.store, self.blocks[-1], range(layer, layer + 1))

        def watch(span: Span, layer: int, _: Tensor) -> None:
            if span.end == self._offered:
                progress.queued(layer)

        progress = LayerProgress(self.store.device, send)
        self.prefill(0, self._offered, watch)
        progress.catch_up()

    def spoil(self, sequence: int) -> None:
        for layer in self.store.layers:
            layer[self.blocks[sequence]] = torch.nan
        self.wait()

    def restore(self, way: str) -> int:
        """The bytes that went to the host and back."""
        tokens, target = self._offered, self.blocks[-1]
        if way == "recompute":
            self.prefill(-1, tokens)
            return 0
        if way == "kv":
            return self._move(self.store, self.blocks[0], self.store, target)
        in_order = range(blocks_for(tokens))
        moved = self._move(self._kept, in_order, self._received, in_order)
        inputs = (layer.flatten(0, 3)[:tokens] for layer in self._received.layers)
        self._model.project(self.tokens[0][:tokens], [Span(target, 0, tokens)], self.store.layers, inputs)
        return moved

    def wait(self) -> None:
        torch.get_device_module(self.store.device).synchronize()

    def _move(
        self,
        source: PageStore,
        here: Sequence[int],
        target: PageStore,
        there: Sequence[int],
        layers: range | None = None,
    ) -> int:
        layers = layers or range(len(source.layers))
        run = PIECE_BYTES // source.bytes_of(layers, BLOCK_TOKENS)
        for first in range(0, blocks_for(self._offered), run):
            tokens = min(run * BLOCK_TOKENS, self._offered - first * BLOCK_TOKENS)
            source.read(Pages(layers, here[first : first + run], tokens), self._buffer)
            target.write(Pages(layers, there[first : first + run], tokens), self._buffer)
        return source.bytes_of(layers, self._offered)
