"""The executor, which runs a step on the device: copies, projections, compaction, the forward pass and sampling."""

import logging
import time
from collections.abc import Callable, Sequence
from operator import attrgetter

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from kvrelay.cache.keys import BLOCK_TOKENS
from kvrelay.engine.compacted_contexts import CompactedContexts
from kvrelay.engine.cores import OWN_CORES, Cores
from kvrelay.engine.grammars import JobGrammars
from kvrelay.engine.launched import LaunchedStep
from kvrelay.engine.persistent_batch import BatchEntry, PersistentBatch
from kvrelay.engine.progress import LayerProgress
from kvrelay.engine.sampler import Sampler
from kvrelay.engine.scoring import PromptScorer
from kvrelay.engine.speculation.device_drafter import DeviceDrafter
from kvrelay.engine.step import Draft, ScheduledSequence, StageChunk, Step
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
        self.pages = storage.pages
        self.versions = {model.fingerprint.weights: model}
        self.grammars = JobGrammars()
        self.drafter: DeviceDrafter | None = None
        self._storage = storage
        self._cores = cores
        self._device = storage.kv.device
        self._batch = PersistentBatch(max_sequences, model.spec.vocab_size, self._device, storage.snapshot_slots)
        self._sampler = Sampler(self._batch, self.grammars, self._device)
        self.compacted = CompactedContexts(storage.kv)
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
        storage = self._storage
        window_blocks = [storage.window_blocks] if storage.window_blocks else None
        scratch = Span([storage.blocks], 0, 1, storage.snapshot_slots, window_blocks=window_blocks)
        logits = model.forward([0], [scratch], self.pages, [0])
        self._sampler.sample(model.kernels, logits, [self._batch.scratch], [1])
        torch.get_device_module(self._device).synchronize()

    def _run(self, launched: LaunchedStep, on_layer_written: Callable[[int], None] | None) -> None:
        step, storage = launched.step, self._storage
        self._adjust_cores(launched)
        self.compacted.remove(step.removed)
        entries = self._batch.update(step)
        model, sequences = self.versions[step.version], list(step.sequences)
        storage.copy_blocks([copy for sequence in sequences for copy in sequence.copies_before])
        if apart := [s for s in sequences if s.projections or s.stage or s.compaction]:
            assert isinstance(model, Decoder)  # No other back end has hidden states or compacts.
            if projecting := [sequence for sequence in apart if sequence.projections]:
                self._project(model, projecting, launched)
            for sequence in apart:
                if sequence.stage:
                    self._run_stage(model, sequence, sequence.stage, launched)
                if sequence.compaction:
                    self.compacted.compact(model, sequence, sequence.compaction)
            entries = [entry for entry, s in zip(entries, sequences, strict=True) if s.end > s.start]
            sequences = [sequence for sequence in sequences if sequence.end > sequence.start]
        if not sequences:
            return
        if step.has_drafts:
            self._run_with_drafts(model, launched, entries)
            return
        sampling = [index for index, sequence in enumerate(sequences) if sequence.samples]
        drawing = entries if len(sampling) == len(entries) else [entries[index] for index in sampling]
        positions = [sequences[index].end + entries[index].saved_slots for index in sampling]
        masks = self._sampler.start_masks(drawing, positions)
        logits, hidden = self._forward(model, launched, sequences, entries, sampling, on_layer_written)
        if hidden is not None:
            self._capture(sequences, hidden.split([sequence.end - sequence.start for sequence in sequences], dim=1))
        storage.copy_blocks([copy for sequence in sequences for copy in sequence.copies_after])
        if sampling:
            launched.samples = self._sampler.sample(model.kernels, logits, drawing, positions, masks)

    def _run_with_drafts(self, model: Model, launched: LaunchedStep, entries: list[BatchEntry]) -> None:
        """Each draft token runs as one more decode row of its stream, which gives the logits of a step of its own."""
        streams = launched.step.sequences
        positions = [stream.end + entry.saved_slots for stream, entry in zip(streams, entries, strict=True)]
        masks = self._sampler.start_masks(entries, positions)
        drafts = self._draft_tokens(launched, entries)
        rows, row_entries = [], []
        for stream, entry, draft in zip(streams, entries, drafts, strict=True):
            rows.append(stream)
            rows += [replace(stream, start=at, end=at + 1, tokens=(t,)) for at, t in enumerate(draft, stream.end)]
            row_entries += [entry] * (1 + len(draft))
        logits, hidden = self._forward(model, launched, rows, row_entries, list(range(len(rows))), None)
        verified = self._sampler.verify(model.kernels, logits, entries, positions, masks, drafts)
        launched.verified, launched.verifying_s = verified
        if model.snapshot_states:
            model.accept_drafts([max(len(result.tokens) - 1, 0) for result in launched.verified], self.pages)
            for stream, draft, result in zip(streams, drafts, launched.verified, strict=True):
                if len(result.tokens) > len(draft):
                    self._storage.copy_blocks(stream.copies_after)
        if hidden is not None:
            parts = zip(hidden.split([1 + len(draft) for draft in drafts], dim=1), launched.verified, strict=True)
            self._capture(streams, [part[:, : len(result.tokens)] for part, result in parts])

    def _draft_tokens(self, launched: LaunchedStep, entries: list[BatchEntry]) -> list[Sequence[int]]:
        drafts = [stream.draft or Draft(0) for stream in launched.step.sequences]
        if not (self.drafter and any(draft.catch_up for draft in drafts)):
            return [draft.tokens for draft in drafts]
        began_at = time.monotonic()
        written = self.drafter.draft(drafts, entries, self._batch.sampling)
        torch.get_device_module(self._device).synchronize()
        launched.drafting_s = time.monotonic() - began_at
        return [draft.tokens or tokens for draft, tokens in zip(drafts, written, strict=True)]

    def _capture(self, sequences: Sequence[ScheduledSequence], hidden: Sequence[Tensor]) -> None:
        for sequence, rows in zip(sequences, hidden, strict=True):
            if sequence.offloads:  # A view would keep the whole batch's rows in memory.
                self._storage.capture_hidden(sequence.job, sequence.start, rows if len(hidden) == 1 else rows.clone())

    def _adjust_cores(self, launched: LaunchedStep) -> None:
        launched.core_factors.append(self._cores.adjust())

    def _run_stage(
        self, model: Decoder, sequence: ScheduledSequence, chunk: StageChunk, launched: LaunchedStep
    ) -> None:
        hidden = self._storage.stage_hidden[sequence.job].layers[0].flatten(0, 3)[chunk.start : chunk.end]
        output = model.forward_stage(
            hidden if chunk.first_layer else chunk.tokens,
            _span_of(sequence, chunk.start, chunk.end),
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
                spans.append(_span_of(sequence, projection.start, projection.end))
                store = self._storage.received_hidden[sequence.job].pop(projection.start)
                received.append((store, len(projection.tokens)))
        launched.inputs += received
        inputs = (
            torch.cat([store.layers[layer].flatten(0, 3)[:rows] for store, rows in received])
            for layer in range(len(model.hidden_states))
        )
        model.project(tokens, spans, self.pages, inputs)

    def _forward(
        self,
        model: Model,
        launched: LaunchedStep,
        sequences: list[ScheduledSequence],
        entries: list[BatchEntry],
        sampling: list[int],
        on_layer_written: Callable[[int], None] | None,
    ) -> tuple[Tensor, Tensor | None]:
        """Return the logits, and the layers' inputs as [layer, row, hidden_size] if the tiers want them."""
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

        # Only the row of a draft token has the entry of the row before it.
        spans = [
            self._span_after_prefix(s, entry, launched)
            if entry.first_slot
            else Span(
                entry.block_table,
                s.start,
                s.end,
                entry.snapshot_slot,
                window_blocks=entry.window_table,
                adapter=s.adapter,
                is_draft=entry is before,
            )
            for s, entry, before in zip(sequences, entries, [None, *entries], strict=False)
        ]
        watcher = on_layer if progress or kept or captures or adjusts_cores else None
        scored = None
        if any(map(attrgetter("scoring"), sequences)):
            scorer = PromptScorer(model.kernels, self._batch, sequences)
            scored, launched.scores = scorer.rows, scorer.scores
        logits = model.forward(self._tokens(sequences, entries), spans, self.pages, sampling, watcher, scored)
        if progress:
            progress.catch_up()
        return logits, torch.stack(captured) if captured else None

    def _span_after_prefix(self, sequence: ScheduledSequence, entry: BatchEntry, launched: LaunchedStep) -> Span:
        if sequence.reports_losses:
            launched.segment_losses[sequence.job] = self.compacted.losses(sequence)
        start, end = sequence.start - entry.first_slot, sequence.end - entry.first_slot
        return Span(entry.block_table, start, end, prefix=self.compacted.prefix(sequence), adapter=sequence.adapter)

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


def _span_of(sequence: ScheduledSequence, start: int, end: int) -> Span:
    blocks = sequence.blocks
    return Span(blocks.kv, start, end, window_blocks=blocks.window or None, adapter=sequence.adapter)
