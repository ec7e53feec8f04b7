"""The executor, which runs a step on the device: block copies, projections, the forward pass and sampling."""

import logging
from collections.abc import Callable
from concurrent.futures import Future
from operator import attrgetter

import numpy as np
import torch
from torch import Tensor

from kvrelay.cache.keys import BLOCK_TOKENS
from kvrelay.engine.cores import OWN_CORES, Cores
from kvrelay.engine.grammars import JobGrammars
from kvrelay.engine.launched import LaunchedStep, Samples
from kvrelay.engine.masks import Masks, MaskThread, PendingToken
from kvrelay.engine.persistent_batch import BatchEntry, PersistentBatch
from kvrelay.engine.progress import LayerProgress
from kvrelay.engine.scoring import PromptScorer
from kvrelay.engine.step import ScheduledSequence, StageChunk, Step
from kvrelay.engine.storage import CacheStorage
from kvrelay.errors import RanksError
from kvrelay.kernels.batch import Span, upload
from kvrelay.models.decoder import Decoder
from kvrelay.models.model import Model
from kvrelay.routing.chunks import MAX_ADMITTED

log = logging.getLogger(__name__)

MAX_FAILED_STEPS = 16
"""A worker is restarted after this many failed steps in a row. One bad request fails at most eight."""


class Executor:
    """An executor knows only what the steps say, so it can run on a thread of its own, or replay a recording."""

    def __init__(
        self, model: Model, storage: CacheStorage, max_sequences: int = MAX_ADMITTED, cores: Cores = OWN_CORES
    ) -> None:
        self.pages = storage.kv.layers + storage.snapshots.layers
        self.versions = {model.fingerprint.weights: model}
        self.grammars = JobGrammars()
        self._storage = storage
        self._cores = cores
        self._device = storage.kv.device
        self._batch = PersistentBatch(max_sequences, model.spec.vocab_size, self._device)
        self._mask_thread = MaskThread(self.grammars)
        self._failed_steps = 0
        self._failed_jobs: list[str] = []

    def launch(self, step: Step, on_layer_written: Callable[[int], None] | None = None) -> LaunchedStep:
        """A failed step gives each of its sequences an error. This raises only if the worker must be restarted."""
        launched = LaunchedStep(step, self._device)
        # A step that was planned on top of a failed one says nothing more about the worker, however it ends.
        failed_jobs, self._failed_jobs = self._failed_jobs, []
        is_evidence = not (failed_jobs and any(sequence.job in failed_jobs for sequence in step.sequences))
        try:
            self._run(launched, on_layer_written)
        except RanksError:
            raise
        except Exception as error:
            jobs = [sequence.job for sequence in step.sequences]
            log.exception("A step failed, for requests %s", ", ".join(jobs))
            if is_evidence:
                self._failed_steps += 1
                self._failed_jobs = jobs
            if self._failed_steps >= MAX_FAILED_STEPS:
                raise
            self.check_device(step.version)
            launched.error = f"the model's forward pass failed: {error}"
        else:
            if is_evidence:
                self._failed_steps = 0
        launched.end_launch()
        return launched

    def check_device(self, version: str) -> None:
        """Run a dummy step in the scratch block. If that raises, as after a CUDA error, every step would."""
        model = self.versions[version]
        scratch = Span([self._storage.blocks], 0, 1, self._storage.snapshot_slots)
        logits = model.forward([0], [scratch], self.pages, [0])
        self._sample(model, logits, [self._batch.scratch], [1])
        torch.get_device_module(self._device).synchronize()

    def _run(self, launched: LaunchedStep, on_layer_written: Callable[[int], None] | None) -> None:
        step, storage = launched.step, self._storage
        self._adjust_cores(launched)
        entries = self._batch.update(step)
        model, sequences = self.versions[step.version], list(step.sequences)
        storage.copy_blocks([copy for sequence in sequences for copy in sequence.copies_before])
        if restoring := [sequence for sequence in sequences if sequence.projections or sequence.stage]:
            assert isinstance(model, Decoder)  # No other back end has hidden states.
            if projecting := [sequence for sequence in restoring if sequence.projections]:
                self._project(model, projecting, launched)
            for sequence in restoring:
                if sequence.stage:
                    self._run_stage(model, sequence, sequence.stage, launched)
            entries = [entry for entry, s in zip(entries, sequences, strict=True) if s.end > s.start]
            sequences = [sequence for sequence in sequences if sequence.end > sequence.start]
        if not sequences:
            return
        sampling = [index for index, sequence in enumerate(sequences) if sequence.samples]
        masks = self._start_masks(sequences, entries)
        logits = self._forward(model, launched, sequences, entries, sampling, on_layer_written)
        storage.copy_blocks([copy for sequence in sequences for copy in sequence.copies_after])
        if len(sampling) < len(sequences):
            sequences, entries = [sequences[index] for index in sampling], [entries[index] for index in sampling]
        positions = [sequence.end for sequence in sequences]
        if masks:
            launched.samples = self._sample_with_masks(model, logits, entries, positions, masks.result())
        elif sampling:
            launched.samples = self._sample(model, logits, entries, positions)

    def _start_masks(self, sequences: list[ScheduledSequence], entries: list[BatchEntry]) -> Future[Masks] | None:
        if not any(map(attrgetter("constraint"), entries)):
            return None
        pairs = zip(sequences, entries, strict=True)
        wanted = [(entry.constraint, s.end) for s, entry in pairs if entry.constraint and s.samples]
        return self._mask_thread.submit(wanted) if wanted else None

    def _sample_with_masks(
        self, model: Model, logits: Tensor, entries: list[BatchEntry], positions: list[int], masks: Masks
    ) -> Samples:
        self._batch.apply_masks([entry for entry in entries if entry.constraint], masks.allowed)
        samples = self._sample(model, logits, entries, positions)
        copied = torch.cuda.Event(blocking=True) if self._device.type == "cuda" else None
        if copied:
            copied.record()
        for row, entry in enumerate(entries):
            if entry.constraint:
                entry.constraint.pending = PendingToken(samples.results, row, copied)
        return samples._replace(masks=masks)

    def _sample(self, model: Model, logits: Tensor, entries: list[BatchEntry], positions: list[int]) -> Samples:
        rows = upload(np.array(([entry.slot for entry in entries], positions), np.int32), self._device)
        results = model.kernels.sample(logits.contiguous(), rows[0], rows[1], self._batch.sampling)
        return Samples(results.to("cpu", non_blocking=True), entries, positions)

    def _adjust_cores(self, launched: LaunchedStep) -> None:
        launched.core_factors.append(self._cores.adjust())

    def _run_stage(
        self, model: Decoder, sequence: ScheduledSequence, chunk: StageChunk, launched: LaunchedStep
    ) -> None:
        hidden = self._storage.stage_hidden[sequence.job].layers[0].flatten(0, 3)[chunk.start : chunk.end]
        output = model.forward_stage(
            hidden if chunk.first_layer else chunk.tokens,
            Span(sequence.blocks.kv, chunk.start, chunk.end),
            self.pages,
            range(chunk.first_layer, chunk.end_layer),
            lambda *_: self._adjust_cores(launched),
        )
        if len(output):
            hidden.copy_(output)

    def _project(self, model: Decoder, sequences: list[ScheduledSequence], launched: LaunchedStep) -> None:
        tokens: list[int] = []
        spans, received = [], []
        for sequence in sequences:
            for projection in sequence.projections:
                tokens += projection.tokens
                spans.append(Span(sequence.blocks.kv, projection.start, projection.end))
                store = self._storage.received_hidden[sequence.job].pop(projection.start)
                received.append((store, len(projection.tokens)))
        launched.inputs += received
        inputs = (
            torch.cat([store.layers[layer].flatten(0, 3)[:rows] for store, rows in received])
            for layer in range(len(model.hidden_states))
        )
        model.project(tokens, spans, self._storage.kv.layers, inputs)

    def _forward(
        self,
        model: Model,
        launched: LaunchedStep,
        sequences: list[ScheduledSequence],
        entries: list[BatchEntry],
        sampling: list[int],
        on_layer_written: Callable[[int], None] | None,
    ) -> Tensor:
        storage = self._storage
        kept = self._hidden_to_keep(sequences)
        captures = storage.captures_hidden and any(sequence.offloads for sequence in sequences)
        captured: list[Tensor] = []
        progress = LayerProgress(self._device, on_layer_written) if on_layer_written else None
        # A prefill chunk takes long, so it borrows and returns cores after each layer.
        adjusts_cores = self._cores is not OWN_CORES and launched.step.work.tokens > 0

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
            if adjusts_cores:
                self._adjust_cores(launched)

        pairs = zip(sequences, entries, strict=True)
        spans = [Span(entry.block_table, s.start, s.end, entry.snapshot_slot) for s, entry in pairs]
        watcher = on_layer if progress or kept or captures or adjusts_cores else None
        scored = None
        if any(map(attrgetter("scoring"), sequences)):
            scorer = PromptScorer(model.kernels, self._batch, sequences)
            scored, launched.scores = scorer.rows, scorer.scores
        logits = model.forward(self._tokens(sequences, entries), spans, self.pages, sampling, watcher, scored)
        if progress:
            progress.catch_up()
        if captured:
            parts = torch.stack(captured).split([sequence.end - sequence.start for sequence in sequences], dim=1)
            for sequence, rows in zip(sequences, parts, strict=True):
                if sequence.offloads:  # A view would keep the whole batch's rows in memory.
                    storage.capture_hidden(sequence.job, sequence.start, rows if len(parts) == 1 else rows.clone())
        return logits

    def _tokens(self, sequences: list[ScheduledSequence], entries: list[BatchEntry]) -> list[int] | Tensor:
        """Return the step's tokens. The sampler has left on the device those that the host has not seen yet."""
        if not any(map(attrgetter("tokens"), sequences)):
            every_slot = np.array([entry.slot for entry in entries], np.int32)
            return self._batch.sampling.last_tokens.index_select(0, upload(every_slot, self._device))
        tokens: list[int] = []
        rows, slots = [], []
        for sequence, entry in zip(sequences, entries, strict=True):
            if not sequence.tokens:
                rows.append(len(tokens))
                slots.append(entry.slot)
            tokens += sequence.tokens or (0,)
        if not rows:
            return tokens
        joined = upload(np.array(tokens + rows + slots, np.int32), self._device)
        ids, (unseen_rows, unseen_slots) = joined[: len(tokens)], joined[len(tokens) :].chunk(2)
        ids[unseen_rows] = self._batch.sampling.last_tokens[unseen_slots]
        return ids

    def _hidden_to_keep(self, sequences: list[ScheduledSequence]) -> tuple[Tensor, Tensor] | None:
        """Return the batch's rows that go to the hidden-state store, and the slot of each."""
        if not any(map(attrgetter("hidden_end"), sequences)):
            return None
        rows, slots, first_row = [], [], 0
        for sequence in sequences:
            for position in range(sequence.start, min(sequence.end, sequence.hidden_end)):
                block, offset = divmod(position, BLOCK_TOKENS)
                rows.append(first_row + position - sequence.start)
                slots.append(sequence.blocks.hidden[block] * BLOCK_TOKENS + offset)
            first_row += sequence.end - sequence.start
        if not rows:
            return None
        return upload(np.array(rows), self._device), upload(np.array(slots), self._storage.hidden.device)
