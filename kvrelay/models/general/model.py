"""Runs each span through transformers by itself, on a cache that is put together from the pages for that call."""

import copy
import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Self

import torch
import transformers
from torch import Tensor
from torch.nn import functional

from kvrelay.cache.keys import BLOCK_TOKENS, blocks_for
from kvrelay.cache.pages import LayerState
from kvrelay.errors import ModelError
from kvrelay.kernels.batch import Batch, Rotary, Span
from kvrelay.kernels.interface import Kernels
from kvrelay.models.general.cache_layout import CacheLayout, ImmovableError, probe
from kvrelay.models.general.config import GeneralSpec
from kvrelay.models.general.transformers_model import TransformersModel
from kvrelay.models.model import Fingerprint, LayerWatcher, Model
from kvrelay.models.serialization import general_config_hash

log = logging.getLogger(__name__)

SNAPSHOT_LAYER_BYTES = 1 << 20
"""A snapshot is cut into layers of no more than this, since a link sends no less than a layer at once."""
TRIAL_TOKENS = 24
MOST_DRIFT = 0.05
"""Of a recurrent state's norm. Rounding moves it by about 1%, and forgetting earlier tokens by over half."""


class GeneralModel(Model):
    """At start-up it tries its way of moving state. If that changes the logits, the tokens are its only state."""

    backend = "general"
    spec: GeneralSpec
    loads_beside_steps = False  # transformers changes torch's default dtype meanwhile, for every thread

    @torch.inference_mode()
    def __init__(self, folder: Path, spec: GeneralSpec, kernels: Kernels) -> None:
        self.folder, self.spec, self.kernels = folder, spec, kernels
        with torch.inference_mode(False):
            self._network = TransformersModel(folder, spec, kernels)
        self._trial = probe(min(TRIAL_TOKENS, spec.max_positions), spec.vocab_size)
        try:
            whole = self._network.run(self._trial, keep=False)[0]
        except Exception as error:
            raise ModelError(f"transformers cannot run {folder} on tokens alone: {error!r}") from error
        self._takes_chunks = False
        try:
            self._use(CacheLayout(self._network, spec.vocab_size))
            self._check_moving(whole)
        except Exception as error:  # whatever a family's code does with a cache that it did not make
            self.immovable = str(error) if isinstance(error, ImmovableError) else f"moving its cache raised {error!r}"
            self._use(None)
            log.warning("Each token will recompute its whole sequence, since %s", self.immovable)
        self.fingerprint = Fingerprint(
            dtype=str(kernels.dtype).removeprefix("torch."),
            config=general_config_hash(
                transformers.__version__, spec.config.to_dict(), self.states, self.snapshot_states
            ),
            weights=self._network.digest,
        )

    def with_weights(self, folder: Path) -> Self:
        twin = copy.copy(self)
        twin.folder, twin._network = folder, TransformersModel(folder, self.spec, self.kernels, like=self._network)
        twin.fingerprint = replace(self.fingerprint, weights=twin._network.digest)
        return twin

    @torch.inference_mode()
    def forward(
        self,
        tokens: Sequence[int],
        spans: Sequence[Span],
        pages: Sequence[Tensor],
        predict: Sequence[int],
        watcher: LayerWatcher | None = None,
    ) -> Tensor:
        logits, row = [], 0
        for span in spans:
            own, row = tokens[row : row + span.end - span.start], row + span.end - span.start
            advance = self._advance if self._layout else self._recompute
            logits.append(advance(own, span, pages)[: self.spec.vocab_size])
        for layer in range(len(self.states)) if watcher else ():
            assert watcher
            watcher(layer, torch.empty(0))
        return torch.stack(logits)[list(predict)]

    def _use(self, layout: CacheLayout | None) -> None:
        self._layout = layout
        if layout is None:
            self.states, self.snapshot_states = [LayerState(1, 1, 1, torch.int32)], []
            return
        # Blocks also name prefixes and count room, so a model with no rows still has a layer of them, of no width.
        widths = [math.prod(part.row_shape) for part in layout.growing] or [0]
        self.states = [LayerState(1, 1, width, layout.row_dtype or self.kernels.dtype) for width in widths]
        layers = -(-layout.fixed_bytes // SNAPSHOT_LAYER_BYTES)
        width = -(-layout.fixed_bytes // (BLOCK_TOKENS * max(layers, 1)))
        self.snapshot_states = [LayerState(1, 1, width, torch.uint8)] * layers

    def _advance(self, tokens: Sequence[int], span: Span, pages: Sequence[Tensor]) -> Tensor:
        layout = self._layout
        assert layout
        growing, snapshot = pages[: len(layout.growing)], [layer[span.slot] for layer in pages[len(self.states) :]]
        cache = layout.empty()
        if span.start:
            before = self._batch(Span(span.blocks, 0, span.start))
            rows = [state for layer in growing for *_, state in before.read_rows(layer)]
            cache = layout.assemble(span.start, rows, torch.stack(snapshot).flatten() if snapshot else None)
        stride = len(tokens) if self._takes_chunks or not span.start else 1
        for done in range(0, len(tokens), stride):
            logits, cache = self._network.run(tokens[done : done + stride], span.start + done, cache)

        batch = self._batch(span)
        for layer, new in zip(growing, layout.new_rows(cache, span.start, span.end), strict=True):
            batch.write_rows(layer, new)
        if snapshot:
            fixed = layout.fixed(cache, self.kernels.device)
            parts = functional.pad(fixed, (0, len(snapshot) * snapshot[0].numel() - len(fixed))).chunk(len(snapshot))
            for page, part in zip(snapshot, parts, strict=True):
                page.view(-1).copy_(part)
        return logits

    def _recompute(self, tokens: Sequence[int], span: Span, pages: Sequence[Tensor]) -> Tensor:
        batch = self._batch(span)
        batch.write_rows(pages[0], pages[0].new_tensor(tokens)[:, None])
        [(*_, history)] = batch.read_rows(pages[0])
        return self._network.run(history.flatten().tolist(), keep=False)[0]

    def _batch(self, span: Span) -> Batch:
        return Batch([span], Rotary(), self.kernels.device)

    def _check_moving(self, whole: Tensor) -> None:
        """Hold the pages against transformers' own cache. Then see whether it takes up several tokens at once."""
        trial, cache = self._trial, None
        for position, token in enumerate(trial):
            own, cache = self._network.run([token], position, cache)
        noise = float(whole.std()) * (1e-3 if self.kernels.dtype == torch.float32 else 0.05)
        rounding = float((own - whole).abs().max())
        singly, states = self._through_pages(range(len(trial) + 1))
        if not float((singly - own).abs().max()) <= noise:
            raise ImmovableError("it keeps state outside its cache")
        self._takes_chunks = True
        try:
            in_chunks, later = self._through_pages([0, len(trial) // 3, len(trial) - 2, len(trial)])
            # In bfloat16, a state that has been lost may change the next logits by less than rounding does.
            kept = all(a.dist(b) <= MOST_DRIFT * a.square().sum().sqrt() for a, b in zip(states, later, strict=True))
            self._takes_chunks = kept and float((in_chunks - whole).abs().max()) <= noise + 3 * rounding
        except Exception:
            self._takes_chunks = False
        if not self._takes_chunks:
            log.warning("After its first chunk a prompt will go a token at a time, as this model's cache takes no more")

    def _through_pages(self, cuts: Sequence[int]) -> tuple[Tensor, list[Tensor]]:
        """The trial's last logits and its state of a fixed size, with another sequence run between its pieces."""
        count, trial = blocks_for(len(self._trial)), self._trial
        stores = self.new_store(self.states, 2 * count, touch=False), self.new_store(self.snapshot_states, 2, False)
        pages = [layer for store in stores for layer in store.layers]
        for start, end in pairwise(cuts):
            self._advance(trial[::-1][start:end], Span(range(count, 2 * count), start, end, slot=1), pages)
            logits = self._advance(trial[start:end], Span(range(count), start, end, slot=0), pages)
        assert self._layout
        snapshot = [layer[0] for layer in stores[1].layers]
        parts = self._layout.fixed_parts(torch.stack(snapshot).flatten()) if snapshot else []
        return logits, [part.float() for part in parts]
