"""Samples a step's tokens from its logits, under their grammars' masks, and verifies its drafts."""

import time
from collections.abc import Sequence
from concurrent.futures import Future
from operator import attrgetter

import numpy as np
import torch
from torch import Tensor

from kvrelay.engine.grammars import JobGrammars
from kvrelay.engine.launched import Samples, read_samples
from kvrelay.engine.masks import Masks, MaskThread, PendingToken
from kvrelay.engine.persistent_batch import BatchEntry, PersistentBatch
from kvrelay.engine.step import SequenceResult
from kvrelay.kernels.batch import upload
from kvrelay.kernels.interface import Kernels
from kvrelay.protocol.job import Sampled


class Sampler:
    """Each method takes the entries of the sequences that sample, and the position of the token that each samples."""

    def __init__(self, batch: PersistentBatch, grammars: JobGrammars, device: torch.device) -> None:
        self._batch = batch
        self._device = device
        self._mask_thread = MaskThread(grammars)

    def start_masks(self, entries: list[BatchEntry], positions: list[int]) -> Future[Masks] | None:
        if not any(map(attrgetter("constraint"), entries)):
            return None
        pairs = zip(entries, positions, strict=True)
        return self._mask_thread.submit([(entry.constraint, at) for entry, at in pairs if entry.constraint])

    def sample(
        self,
        kernels: Kernels,
        logits: Tensor,
        entries: list[BatchEntry],
        positions: list[int],
        masks: Future[Masks] | None = None,
    ) -> Samples:
        """Queue the sampling of one token for each entry. This does not wait for the device."""
        if masks:
            self._batch.apply_masks([entry for entry in entries if entry.constraint], masks.result().allowed)
        rows = upload(np.array(([entry.slot for entry in entries], positions), np.int32), self._device)
        results = kernels.sample(logits.contiguous(), rows[0], rows[1], self._batch.sampling)
        results = results.to("cpu", non_blocking=True)
        if not masks:
            return Samples(results, entries, positions)
        copied = self._record_event()
        for row, entry in enumerate(entries):
            if entry.constraint:
                entry.constraint.pending = PendingToken(results, row, copied)
        return Samples(results, entries, positions, masks.result())

    def verify(
        self,
        kernels: Kernels,
        logits: Tensor,
        entries: list[BatchEntry],
        positions: list[int],
        masks: Future[Masks] | None,
        drafts: Sequence[Sequence[int]],
    ) -> tuple[list[SequenceResult], float]:
        """Sample each entry's rows in turn, for as long as the draws equal its draft. This waits for the device.

        `logits` has a row for each entry's last token, followed by one for each token of its draft.
        A draw sees the penalties and the mask that a step of its own would have had, so nothing is ever rolled back.
        Return the results, and the seconds that the rounds after the first took.
        """
        first_rows = np.cumsum([0, *(1 + len(draft) for draft in drafts)])
        tokens: list[tuple[Sampled, ...]] = [()] * len(entries)
        results = [SequenceResult()] * len(entries)
        active, depth = list(range(len(entries))), 0
        round_ends = []
        while active:
            drawing, at = [entries[i] for i in active], [positions[i] + depth for i in active]
            if depth:
                for entry, position in zip(drawing, at, strict=True):
                    self._batch.allow_stops_from(entry, position)
                masks = self.start_masks(drawing, at)
            rows = logits.index_select(0, upload(first_rows[active] + depth, self._device))
            samples = self.sample(kernels, rows, drawing, at, masks)
            if copied := self._record_event():
                copied.synchronize()
            drawn, active = zip(active, read_samples(samples), strict=True), []
            for i, result in drawn:
                tokens[i] += result.tokens
                results[i] = SequenceResult(tokens[i], result.error, is_grammar_error=result.is_grammar_error)
                goes_on = result.tokens and result.tokens[0].finish is None and depth < len(drafts[i])
                if goes_on and result.tokens[0].token == drafts[i][depth]:
                    active.append(i)
            depth += 1
            round_ends.append(time.monotonic())
        return results, round_ends[-1] - round_ends[0]

    def _record_event(self) -> torch.cuda.Event | None:
        if self._device.type != "cuda":
            return None
        event = torch.cuda.Event(blocking=True)
        event.record()
        return event
