"""Computes one step: the model's forward pass, then sampling."""

import logging

import torch

from kvrelay.cache.pages import PageStore
from kvrelay.engine.batcher import Outcome, Work
from kvrelay.engine.sampler import sample
from kvrelay.errors import KvrelayError
from kvrelay.kernels.batch import Span
from kvrelay.models.decoder import Decoder, LayerWatcher

log = logging.getLogger(__name__)


def run_step(model: Decoder, store: PageStore, step: list[Work], watcher: LayerWatcher | None) -> list[Outcome]:
    """Writes pages and changes no sequence, so it can run on a thread of its own. It never raises."""
    tokens = [token for work in step for token in work.sequence.tokens[work.start : work.end]]
    spans = [Span(work.sequence.lease.blocks, work.start, work.end) for work in step]
    sampling = [index for index, work in enumerate(step) if work.samples]
    try:
        logits = model.forward(tokens, spans, store.layers, sampling, watcher).cpu()
    except Exception as error:
        log.exception("A step of %d tokens failed", len(tokens))
        return [KvrelayError(f"the model's forward pass failed: {error}")] * len(step)
    outcomes: list[Outcome] = [None] * len(step)
    for index, row in zip(sampling, logits, strict=True):
        outcomes[index] = _sample(step[index], row)
    return outcomes


def _sample(work: Work, logits: torch.Tensor) -> Outcome:
    sequence = work.sequence
    try:
        return sample(logits.numpy(), sequence.job.sampling, sequence.tokens, len(sequence.job.prompt))
    except Exception as error:
        return KvrelayError(f"sampling failed: {error}")
