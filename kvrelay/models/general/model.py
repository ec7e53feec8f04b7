"""Runs each span through transformers separately, on a cache object that is rebuilt from the pages for that call."""

import copy
import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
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
from kvrelay.models.families import FAMILIES
from kvrelay.models.general.cache_layout import CacheLayout, ImmovableError, probe_tokens
from kvrelay.models.general.config import GeneralSpec
from kvrelay.models.general.transformers_model import TransformersModel, WantedLogits
from kvrelay.models.model import Fingerprint, LayerWatcher, Model, ScoredRows
from kvrelay.models.serialization import general_config_hash

log = logging.getLogger(__name__)

SNAPSHOT_LAYER_BYTES = 1 << 20
"""A snapshot is split into layers of at most this size, because a link sends at least one whole layer at a time."""
SELF_TEST_TOKENS = 24
MAX_STATE_DRIFT = 0.05
"""The change allowed in recurrent state, relative to its norm. Rounding causes about 1%, and lost history over 50%."""


class GeneralModel(Model):
    """At start-up it tests paging its cache. If that changes the logits, it stores only tokens and recomputes."""

    backend = "general"
    spec: GeneralSpec
    loads_beside_steps = False  # While it loads, transformers changes torch's default dtype for every thread.

    @torch.inference_mode()
    def __init__(self, folder: Path, spec: GeneralSpec, kernels: Kernels) -> None:
        if spec.config.model_type in FAMILIES:
            log.warning("This model runs on the slower general back end, because %s", spec.why)
        self.folder = folder
        self.spec = spec
        self.kernels = kernels
        with torch.inference_mode(False):
            self._model = TransformersModel(folder, spec, kernels)
        self._test_tokens = probe_tokens(min(SELF_TEST_TOKENS, spec.max_positions), spec.vocab_size)
        try:
            unchunked_logits = self._model.run(self._test_tokens, use_cache=False)[0]
        except Exception as error:
            raise ModelError(f"transformers cannot run {folder} on tokens alone: {error!r}") from error
        self._supports_chunked_prefill = False
        try:
            self._set_layout(CacheLayout(self._model, spec.vocab_size))
            self._self_test(unchunked_logits)
        except Exception as error:  # A family's code may raise anything on a cache that it did not create.
            self.immovable = str(error) if isinstance(error, ImmovableError) else f"moving its cache raised {error!r}"
            self._set_layout(None)
            log.warning("Each token will recompute its whole sequence, since %s", self.immovable)
        self.fingerprint = Fingerprint(
            dtype=str(kernels.dtype).removeprefix("torch."),
            config=general_config_hash(
                transformers.__version__, spec.config.to_dict(), self.states, self.snapshot_states
            ),
            weights=self._model.digest,
        )

    def with_weights(self, folder: Path) -> Self:
        updated = copy.copy(self)
        updated.folder = folder
        updated._model = TransformersModel(folder, self.spec, self.kernels, like=self._model)
        updated.fingerprint = replace(self.fingerprint, weights=updated._model.digest)
        return updated

    @torch.inference_mode()
    def forward(
        self,
        tokens: Sequence[int] | Tensor,
        spans: Sequence[Span],
        pages: Sequence[Tensor],
        predict: Sequence[int],
        watcher: LayerWatcher | None = None,
        scored: ScoredRows | None = None,
    ) -> Tensor:
        advance = self._advance if self.layout else self._recompute
        ids = torch.as_tensor(tokens).tolist()
        logits = []
        row = 0
        for index, span in enumerate(spans):
            next_row = row + span.end - span.start
            wanted = None
            if scored and scored.counts[index]:
                positions = range(span.start, span.start + scored.counts[index])
                wanted = WantedLogits(positions, partial(self._pass_on, scored, index, span))
            logits.append(advance(ids[row:next_row], span, pages, wanted)[: self.spec.vocab_size])
            row = next_row
        if watcher:
            for layer in range(len(self.states)):
                watcher(layer, torch.empty(0))
        return torch.stack(logits)[list(predict)]

    def _pass_on(self, scored: ScoredRows, index: int, span: Span, position: int, logits: Tensor) -> None:
        scored.on_logits(index, position - span.start, logits[:, : self.spec.vocab_size])

    def _set_layout(self, layout: CacheLayout | None) -> None:
        self.layout = layout
        if layout is None:
            self.states = [LayerState(1, 1, 1, torch.int32)]  # The pages hold token ids.
            self.snapshot_states = []
            return
        # Prefix caching and admission count blocks, so a model with no KV cache still gets one layer of width 0.
        widths = [math.prod(part.row_shape) for part in layout.per_token] or [0]
        self.states = [LayerState(1, 1, width, layout.row_dtype or self.kernels.dtype) for width in widths]
        layers = -(-layout.fixed_bytes // SNAPSHOT_LAYER_BYTES)
        width = -(-layout.fixed_bytes // (BLOCK_TOKENS * max(layers, 1)))
        self.snapshot_states = [LayerState(1, 1, width, torch.uint8)] * layers

    def _advance(
        self, tokens: Sequence[int], span: Span, pages: Sequence[Tensor], wanted: WantedLogits | None = None
    ) -> Tensor:
        layout = self.layout
        assert layout
        per_token = pages[: len(layout.per_token)]
        snapshot = [layer[span.slot] for layer in pages[len(self.states) :]]
        cache = layout.empty()
        if span.start:
            before = self._batch(Span(span.blocks, 0, span.start))
            rows = [state for layer in per_token for *_, state in before.read_rows(layer)]
            cache = layout.assemble(span.start, rows, torch.stack(snapshot).flatten() if snapshot else None)
        stride = len(tokens) if self._supports_chunked_prefill or not span.start else 1
        for done in range(0, len(tokens), stride):
            logits, cache = self._model.run(tokens[done : done + stride], span.start + done, cache, wanted=wanted)

        batch = self._batch(span)
        for layer, new in zip(per_token, layout.new_rows(cache, span.start, span.end), strict=True):
            batch.write_rows(layer, new)
        if snapshot:
            fixed = layout.fixed(cache, self.kernels.device)
            parts = functional.pad(fixed, (0, len(snapshot) * snapshot[0].numel() - len(fixed))).chunk(len(snapshot))
            for page, part in zip(snapshot, parts, strict=True):
                page.view(-1).copy_(part)
        return logits

    def _recompute(
        self, tokens: Sequence[int], span: Span, pages: Sequence[Tensor], wanted: WantedLogits | None = None
    ) -> Tensor:
        batch = self._batch(span)
        batch.write_rows(pages[0], pages[0].new_tensor(tokens)[:, None])
        [(*_, history)] = batch.read_rows(pages[0])
        return self._model.run(history.flatten().tolist(), use_cache=False, wanted=wanted)[0]

    def _batch(self, span: Span) -> Batch:
        return Batch([span], Rotary(), self.kernels.device)

    def _self_test(self, unchunked_logits: Tensor) -> None:
        """Check that paging gives the logits of transformers' own cache, and test whether chunked prefill does too."""
        count = len(self._test_tokens)
        cache = None
        for position, token in enumerate(self._test_tokens):
            native_logits, cache = self._model.run([token], position, cache)
        tolerance = float(unchunked_logits.std()) * (1e-3 if self.kernels.dtype == torch.float32 else 0.05)
        rounding = float((native_logits - unchunked_logits).abs().max())
        paged_logits, states = self._run_paged(range(count + 1))
        if not float((paged_logits - native_logits).abs().max()) <= tolerance:
            raise ImmovableError("it keeps state outside its cache")
        self._supports_chunked_prefill = True
        try:
            chunked_logits, chunked_states = self._run_paged([0, count // 3, count - 2, count])
            # Compare the states too: in bfloat16, losing one may change the next logits less than rounding does.
            pairs = zip(states, chunked_states, strict=True)
            same_states = all(a.dist(b) <= MAX_STATE_DRIFT * a.square().sum().sqrt() for a, b in pairs)
            error = float((chunked_logits - unchunked_logits).abs().max())
            self._supports_chunked_prefill = same_states and error <= tolerance + 3 * rounding
        except Exception:
            self._supports_chunked_prefill = False
        if not self._supports_chunked_prefill:
            log.warning("After its first chunk a prompt will go a token at a time, as this model's cache takes no more")

    def _run_paged(self, boundaries: Sequence[int]) -> tuple[Tensor, list[Tensor]]:
        """Return the test prompt's last logits and recurrent state, running another sequence between its chunks."""
        tokens = self._test_tokens
        count = blocks_for(len(tokens))
        stores = self.new_store(self.states, 2 * count, touch=False), self.new_store(self.snapshot_states, 2, False)
        pages = [layer for store in stores for layer in store.layers]
        for start, end in pairwise(boundaries):
            self._advance(tokens[::-1][start:end], Span(range(count, 2 * count), start, end, slot=1), pages)
            logits = self._advance(tokens[start:end], Span(range(count), start, end, slot=0), pages)
        assert self.layout
        snapshot = [layer[0] for layer in stores[1].layers]
        parts = self.layout.fixed_parts(torch.stack(snapshot).flatten()) if snapshot else []
        return logits, [part.float() for part in parts]
