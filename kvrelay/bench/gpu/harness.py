"""Drives a model and its KV cache directly, as the engine would, with no scheduler or network."""

import random
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from kvrelay.cache.keys import BLOCK_TOKENS, blocks_for
from kvrelay.cache.pages import Pages, PageStore
from kvrelay.engine.progress import LayerProgress
from kvrelay.kernels.batch import Span
from kvrelay.models.decoder import Decoder
from kvrelay.results import RestoreMethod

PIECE_BYTES = 8 << 20
"""The size of one copy, which matches a piece on a fast link."""
RESTORE_METHODS: tuple[RestoreMethod, ...] = ("kv", "hidden", "recompute")

ChunkWatcher = Callable[[Span, int, Tensor], None]
"""A callback that gets a prefill chunk, a layer's index and that layer's input."""


class ModelHarness:
    """Each sequence has its own tokens and scattered blocks. A restore copies the first one's KV cache to the last."""

    def __init__(self, model: Decoder, sequences: int, tokens: int, chunk_tokens: int) -> None:
        rng = random.Random(0)
        count = blocks_for(tokens)
        order = rng.sample(range(sequences * count), sequences * count)
        self.blocks = [order[first : first + count] for first in range(0, len(order), count)]
        self.tokens = [rng.choices(range(model.spec.vocab_size), k=tokens) for _ in range(sequences)]
        self.store = model.new_store(model.states, len(order) + 1)  # Graphs need a scratch block.
        self._model = model
        self._chunk_tokens = chunk_tokens

    def prefill(self, sequence: int, tokens: int, watch: ChunkWatcher | None = None) -> Tensor:
        """Prefill the first `tokens` tokens of a sequence in chunks, and return the next-token logits."""
        for start in range(0, tokens, self._chunk_tokens):
            end = min(start + self._chunk_tokens, tokens)
            span = Span(self.blocks[sequence], start, end)
            predict = [0] if end == tokens else []
            chunk = self.tokens[sequence][start:end]
            logits = self._model.forward(chunk, [span], self.store.layers, predict, watch and partial(watch, span))
        return logits[0]

    def step(self, positions: Mapping[int, range], eager: bool = False) -> Tensor:
        """Run one step and return its logits. `positions` are those that the step computes for each sequence."""
        spans = [Span(self.blocks[sequence], own.start, own.stop) for sequence, own in positions.items()]
        tokens = [self.tokens[sequence][position] for sequence, own in positions.items() for position in own]
        watcher = (lambda *_: None) if eager else None  # A step that is watched replays no graph.
        return self._model.forward(tokens, spans, self.store.layers, range(len(spans)), watcher)

    def decode(self, positions: Mapping[int, int]) -> Tensor:
        return self.step({sequence: range(position, position + 1) for sequence, position in positions.items()})

    def verify(self, sequence: int, positions: range) -> Tensor:
        """Run one step with a span for each of a sequence's positions, as for a draft, and return their logits."""
        spans = [Span(self.blocks[sequence], position, position + 1) for position in positions]
        tokens = self.tokens[sequence][positions.start : positions.stop]
        return self._model.forward(tokens, spans, self.store.layers, range(len(spans)))

    def prepare_restore(self, tokens: int) -> None:
        """Prefill the first sequence and keep its hidden states, so that `restore` can use either."""
        model, device = self._model, self.store.device
        self._sent_hidden = model.new_store(model.hidden_states, blocks_for(tokens))
        self._received_hidden = model.new_store(model.hidden_states, blocks_for(tokens))
        self._buffer = torch.empty(PIECE_BYTES, dtype=torch.uint8, pin_memory=device.type == "cuda")
        self._restore_tokens = tokens
        self.tokens[-1] = self.tokens[0]

        def keep(span: Span, layer: int, hidden: Tensor) -> None:
            if layer:
                self._sent_hidden.layers[layer - 1].flatten(0, 3)[span.start : span.end] = hidden

        self.prefill(0, tokens, keep)
        self.synchronize()

    def hand_off(self) -> None:
        """Prefill the first sequence again, and copy each finished layer to the last while later layers compute."""

        def send(layer: int) -> None:
            self._move(self.store, self.blocks[0], self.store, self.blocks[-1], range(layer, layer + 1))

        def watch(span: Span, layer: int, _: Tensor) -> None:
            if span.end == self._restore_tokens:
                progress.queued(layer)

        progress = LayerProgress(self.store.device, send)
        self.prefill(0, self._restore_tokens, watch)
        progress.catch_up()

    def poison(self, sequence: int) -> None:
        """Fill a sequence's KV cache with NaN, so that any page left unwritten shows in the logits."""
        for layer in self.store.layers:
            layer[self.blocks[sequence]] = torch.nan
        self.synchronize()

    def restore(self, method: str) -> int:
        """Restore the last sequence's KV cache by `method`, and return the bytes copied through the host."""
        tokens, target = self._restore_tokens, self.blocks[-1]
        if method == "recompute":
            self.prefill(-1, tokens)
            return 0
        if method == "kv":
            return self._move(self.store, self.blocks[0], self.store, target)
        in_order = range(blocks_for(tokens))
        moved = self._move(self._sent_hidden, in_order, self._received_hidden, in_order)
        inputs = (layer.flatten(0, 3)[:tokens] for layer in self._received_hidden.layers)
        self._model.project(self.tokens[0][:tokens], [Span(target, 0, tokens)], self.store.layers, inputs)
        return moved

    def synchronize(self) -> None:
        torch.get_device_module(self.store.device).synchronize()

    def _move(
        self,
        source: PageStore,
        source_blocks: Sequence[int],
        target: PageStore,
        target_blocks: Sequence[int],
        layers: range | None = None,
    ) -> int:
        layers = layers or range(len(source.layers))
        blocks_per_piece = PIECE_BYTES // source.bytes_of(layers, BLOCK_TOKENS)
        for first in range(0, blocks_for(self._restore_tokens), blocks_per_piece):
            tokens = min(blocks_per_piece * BLOCK_TOKENS, self._restore_tokens - first * BLOCK_TOKENS)
            source.read(Pages(layers, source_blocks[first : first + blocks_per_piece], tokens), self._buffer)
            target.write(Pages(layers, target_blocks[first : first + blocks_per_piece], tokens), self._buffer)
        return source.bytes_of(layers, self._restore_tokens)
