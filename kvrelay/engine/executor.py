"""The executor, which runs a step on the device: block copies, projections, the forward pass and sampling."""

import logging
import time
from collections.abc import Callable

import torch
from torch import Tensor

from kvrelay.cache.keys import BLOCK_TOKENS
from kvrelay.engine.graphs import PagedModel
from kvrelay.engine.progress import LayerProgress
from kvrelay.engine.sampler import Sampler
from kvrelay.engine.step import ScheduledSequence, SequenceResult, Step, StepResult
from kvrelay.engine.storage import CacheStorage
from kvrelay.errors import RanksError
from kvrelay.kernels.batch import Span
from kvrelay.models.decoder import Decoder
from kvrelay.models.model import Model

log = logging.getLogger(__name__)

MAX_FAILED_STEPS = 16
"""A worker is restarted after this many failed steps in a row. One bad request fails at most eight."""

NO_TOKEN = SequenceResult()


class Executor:
    """An executor knows only what the steps say, so it can run on a thread of its own, or replay a recording."""

    def __init__(self, model: Model, storage: CacheStorage) -> None:
        self.pages = storage.kv.layers + storage.snapshots.layers
        self.versions = {model.fingerprint.weights: PagedModel(model, self.pages)}
        self.failed_steps = 0
        """This counts the steps that have failed in a row."""
        self._storage = storage
        self._sampler = Sampler()
        self._runtime = torch.get_device_module(storage.kv.device)

    def execute(self, step: Step, on_layer_written: Callable[[int], None] | None = None) -> StepResult:
        """A failed step gives each of its sequences an error. This raises only if the worker must be restarted."""
        began_at = time.monotonic()
        self._sampler.forget(step.ended)
        try:
            try:
                results = self._run(step, on_layer_written)
            finally:
                self._runtime.synchronize()  # Once the step ends, its blocks may be sent or given away.
        except RanksError:
            raise
        except Exception as error:
            log.exception("A step failed, for requests %s", ", ".join(sequence.job for sequence in step.sequences))
            self.failed_steps += 1
            if self.failed_steps >= MAX_FAILED_STEPS:
                raise
            self._check_device(step.version)
            results = (SequenceResult(error=f"the model's forward pass failed: {error}"),) * len(step.sequences)
        else:
            self.failed_steps = 0
        return StepResult(results, time.monotonic() - began_at)

    def _run(self, step: Step, on_layer_written: Callable[[int], None] | None) -> tuple[SequenceResult, ...]:
        model, sequences = self.versions[step.version], step.sequences
        self._storage.copy_blocks(copy for sequence in sequences for copy in sequence.copies_before)
        self._project(model.model, [sequence for sequence in sequences if sequence.projections])
        computing = [sequence for sequence in sequences if sequence.tokens]
        if not computing:
            return (NO_TOKEN,) * len(sequences)
        logits = self._forward(model, computing, on_layer_written)
        self._storage.copy_blocks(copy for sequence in sequences for copy in sequence.copies_after)
        sampling = [sequence for sequence in computing if sequence.samples]
        sampled = iter(self._sampler.sample(logits, sampling, on_device=not logits.is_cpu))
        return tuple(next(sampled) if sequence.samples else NO_TOKEN for sequence in sequences)

    def _check_device(self, version: str) -> None:
        """Compute one token that no request chose. If that raises too, as after a CUDA error, the worker is broken."""
        scratch = Span([self._storage.blocks], 0, 1, self._storage.snapshot_slots)
        self.versions[version].forward([0], [scratch], [0])
        self._runtime.synchronize()

    def _project(self, model: Model, sequences: list[ScheduledSequence]) -> None:
        if not sequences:
            return
        assert isinstance(model, Decoder)  # No other back end has hidden states.
        tokens: list[int] = []
        spans, received = [], []
        for sequence in sequences:
            for projection in sequence.projections:
                tokens += projection.tokens
                spans.append(Span(sequence.blocks.kv, projection.start, projection.end))
                store = self._storage.received_hidden[sequence.job].pop(projection.start)
                received.append((store, len(projection.tokens)))
        inputs = (
            torch.cat([store.layers[layer].flatten(0, 3)[:rows] for store, rows in received])
            for layer in range(len(model.hidden_states))
        )
        model.project(tokens, spans, self._storage.kv.layers, inputs)

    def _forward(
        self, model: PagedModel, sequences: list[ScheduledSequence], on_layer_written: Callable[[int], None] | None
    ) -> Tensor:
        storage = self._storage
        kept = self._hidden_to_keep(sequences)
        captures = storage.captures_hidden and any(sequence.offloads for sequence in sequences)
        captured: list[Tensor] = []
        progress = LayerProgress(storage.kv.device, on_layer_written) if on_layer_written else None

        def on_layer(layer: int, hidden: Tensor) -> None:
            # The first layer's input is the token's embedding, so it is neither kept nor sent.
            if layer and captures:
                captured.append(hidden)
            if layer and kept:
                rows, slots = kept
                pages = storage.hidden.layers[layer - 1].flatten(0, 3)
                pages.index_copy_(0, slots, hidden[rows].to(storage.hidden.device))
            if progress:
                progress.queued(layer)

        tokens = [token for sequence in sequences for token in sequence.tokens]
        spans = [Span(s.blocks.kv, s.start, s.end, *s.blocks.snapshot) for s in sequences]
        sampling = [index for index, sequence in enumerate(sequences) if sequence.samples]
        logits = model.forward(tokens, spans, sampling, on_layer if progress or kept or captures else None)
        if progress:
            progress.catch_up()
        if captured:
            parts = torch.stack(captured).split([len(sequence.tokens) for sequence in sequences], dim=1)
            for sequence, rows in zip(sequences, parts, strict=True):
                if sequence.offloads:  # A view would keep the whole batch's rows in memory.
                    storage.capture_hidden(sequence.job, sequence.start, rows if len(parts) == 1 else rows.clone())
        return logits

    def _hidden_to_keep(self, sequences: list[ScheduledSequence]) -> tuple[Tensor, Tensor] | None:
        """Return the batch's rows that go to the hidden-state store, and the slot of each."""
        rows, slots, first_row = [], [], 0
        for sequence in sequences:
            for position in range(sequence.start, min(sequence.end, sequence.hidden_end)):
                block, offset = divmod(position, BLOCK_TOKENS)
                rows.append(first_row + position - sequence.start)
                slots.append(sequence.blocks.hidden[block] * BLOCK_TOKENS + offset)
            first_row += sequence.end - sequence.start
        if not rows:
            return None
        storage = self._storage
        return torch.tensor(rows, device=storage.kv.device), torch.tensor(slots, device=storage.hidden.device)
