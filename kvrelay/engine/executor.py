"""Computes one step: projections, the model's forward pass, then sampling."""

import logging
import math
import time
from collections.abc import Callable

import torch
from torch import Tensor

from kvrelay.cache.keys import BLOCK_TOKENS, blocks_for
from kvrelay.cache.pages import PageStore
from kvrelay.engine.graphs import PagedModel
from kvrelay.engine.hidden import HiddenCache
from kvrelay.engine.progress import LayerProgress
from kvrelay.engine.sampler import finished, is_plain_greedy, sample
from kvrelay.engine.scheduler import Outcome
from kvrelay.engine.sequence import Sequence, Work
from kvrelay.errors import KvrelayError, RanksError
from kvrelay.kernels.batch import Span
from kvrelay.kv_transfer.offloader import Offloader
from kvrelay.models.decoder import Decoder
from kvrelay.models.model import Model
from kvrelay.protocol.job import Sampled
from kvrelay.routing.costs import StepWork

log = logging.getLogger(__name__)

MAX_FAILED_STEPS = 16
"""A worker is restarted after this many failed steps in a row. One bad request fails at most eight."""


class Executor:
    def __init__(
        self,
        model: Model,
        store: PageStore,
        snapshots: PageStore,
        hidden: HiddenCache,
        offloader: Offloader,
        scratch: Span,
    ) -> None:
        """`scratch` is one token in a block and a slot that no sequence is ever given."""
        self.failed_steps = 0
        """This counts the steps that have failed in a row."""
        self._scratch = scratch
        self._offloader = offloader
        self._store = store
        self._hidden = hidden
        self.pages = store.layers + snapshots.layers
        self.versions = {model.fingerprint.weights: PagedModel(model, self.pages)}
        self._runtime = torch.get_device_module(store.device)

    def run(self, step: list[Work], on_layer: Callable[[int], None] | None = None) -> list[Outcome]:
        """Writes only pages and hidden states, so it can run on a thread of its own. The step is of one version.

        A failed step gives each of its sequences an error. It raises only if the worker must be restarted.
        """
        try:
            try:
                self._project(step)
                logits = self._forward([work for work in step if work.end > work.start], on_layer)
                sequences = [work.sequence for work in step if work.samples]
                sampled = iter(sample_all(logits, sequences, on_device=not logits.is_cpu))
            finally:
                self._runtime.synchronize()  # once the step ends, its pages may be sent or given away
        except RanksError:
            raise
        except Exception as error:
            log.exception("A step failed, for requests %s", ", ".join(work.sequence.job.id for work in step))
            self.failed_steps += 1
            if self.failed_steps >= MAX_FAILED_STEPS:
                raise
            self._check_device(step[0].sequence.version)
            return [KvrelayError(f"the model's forward pass failed: {error}")] * len(step)
        self.failed_steps = 0
        return [next(sampled) if work.samples else None for work in step]

    def _check_device(self, version: str) -> None:
        """Compute one token that no request chose. If that raises too, as after a CUDA error, the worker is broken."""
        self.versions[version].forward([0], [self._scratch], [0])
        self._runtime.synchronize()

    def _project(self, step: list[Work]) -> None:
        parts = [(work.sequence, projection) for work in step for projection in work.projections]
        if not parts:
            return
        model = self.versions[step[0].sequence.version].model
        assert isinstance(model, Decoder)  # no other has hidden states
        spans = [Span(sequence.lease.blocks, part.start, part.end) for sequence, part in parts]
        tokens = [token for sequence, part in parts for token in sequence.tokens[part.start : part.end]]
        inputs = (
            torch.cat([part.store.layers[layer].flatten(0, 3)[: part.end - part.start] for _, part in parts])
            for layer in range(len(model.hidden_states))
        )
        model.project(tokens, spans, self._store.layers, inputs)

    def _forward(self, step: list[Work], on_layer: Callable[[int], None] | None) -> Tensor:
        if not step:
            return torch.empty(0)
        places = self._hidden.places(step)
        archived, inputs = [self._offloader.wants_hidden(work.sequence) for work in step], []
        progress = LayerProgress(self._store.device, on_layer) if on_layer else None

        def watch(layer: int, hidden: Tensor) -> None:
            if layer and any(archived):
                inputs.append(hidden)
            if places:
                self._hidden.keep(layer, hidden, *places)
            if progress:
                progress.queued(layer)

        tokens = [token for work in step for token in work.sequence.tokens[work.start : work.end]]
        spans = [Span(w.sequence.lease.blocks, w.start, w.end, *w.sequence.slot.blocks) for w in step]
        sampling = [index for index, work in enumerate(step) if work.samples]
        paged = self.versions[step[0].sequence.version]
        logits = paged.forward(tokens, spans, sampling, watch if progress or places or any(archived) else None)
        if progress:
            progress.catch_up()
        if inputs:
            for work, rows, wanted in zip(
                step, torch.stack(inputs).split([w.end - w.start for w in step], 1), archived, strict=True
            ):
                if wanted:
                    _hand_over(work, rows if len(step) == 1 else rows.clone())
        return logits


def _hand_over(work: Work, rows: Tensor) -> None:
    for block in range(work.start // BLOCK_TOKENS, blocks_for(work.end)):
        start = block * BLOCK_TOKENS - work.start
        work.sequence.hidden_rows.setdefault(block, []).append(rows[:, max(start, 0) : start + BLOCK_TOKENS])


def by_version(step: list[Work]) -> list[list[Work]]:
    parts: dict[str, list[Work]] = {}
    for work in step:
        parts.setdefault(work.sequence.version, []).append(work)
    return list(parts.values())


def amounts(step: list[Work]) -> StepWork:
    """The step as the cost model counts it."""
    streams = [work for work in step if work.end - work.start == 1]
    prompts = [work for work in step if work.end - work.start > 1]
    return StepWork(
        steps=bool(streams or prompts),
        tokens=sum(work.end - work.start for work in prompts),
        pairs=sum(work.end**2 - work.start**2 for work in prompts) / 2,
        streams=len(streams),
        context=sum(work.end for work in streams),
        projected=sum(part.end - part.start for work in step for part in work.projections),
    )


def sample_all(logits: Tensor, sequences: list[Sequence], on_device: bool) -> list[Outcome]:
    """With `on_device`, a row comes to the host only if more than its highest logit is needed."""
    peaks = torch.max(logits, dim=1) if on_device else None
    best = list(zip(peaks.values.tolist(), peaks.indices.tolist(), strict=True)) if peaks else []

    def outcome(row: int, sequence: Sequence) -> Outcome:
        sampling, tokens = sequence.job.sampling, sequence.tokens
        prompt_length = len(sequence.job.prompt) - sequence.job.answered
        began_at = time.monotonic()
        try:
            if best and is_plain_greedy(sampling) and math.isfinite(best[row][0]):
                return Sampled(best[row][1], finished(best[row][1], sampling, len(tokens) + 1 - prompt_length))
            return sample(logits[row].cpu().numpy(), sampling, tokens, prompt_length, sequence.counts)
        except Exception as error:
            return KvrelayError(f"sampling failed: {error}")
        finally:
            sequence.sampling_s = time.monotonic() - began_at

    return [outcome(row, sequence) for row, sequence in enumerate(sequences)]
