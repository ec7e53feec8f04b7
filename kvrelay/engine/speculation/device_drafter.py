"""Drafters that run on the device, at the start of the step that verifies their tokens."""

import copy
from typing import Protocol

import numpy as np
import torch
from torch.nn import functional

from kvrelay.engine.calibration import calibrate
from kvrelay.engine.persistent_batch import BatchEntry
from kvrelay.engine.step import Draft
from kvrelay.kernels.batch import Span, upload
from kvrelay.kernels.sampling import RESULT, SETTINGS, SamplingState
from kvrelay.models.model import Model
from kvrelay.routing.costs import ComputeCosts

UNUSED_SETTINGS = ("has_penalty", "has_bias", "logprobs_mode")
"""A draft is sampled without these. Penalties and masks depend on tokens that the target has yet to accept."""


class DeviceDrafter(Protocol):
    """The scheduler knows only such a drafter's prices and acceptance, so an EAGLE or MTP head fits here too.

    A head would read the target's hidden states from a `LayerWatcher`, in place of each draft's `catch_up` tokens.
    """

    def calibrate(self, chunk_tokens: int) -> ComputeCosts: ...

    def draft(self, drafts: list[Draft], entries: list[BatchEntry], sampling: SamplingState) -> list[list[int]]:
        """Return `length` tokens for each draft. `sampling` is the target's state, and must not be changed."""


class DraftModel:
    """A small model that samples with the target's settings and noise, so it agrees wherever its logits are close."""

    def __init__(self, model: Model, blocks: int) -> None:
        """`blocks` counts the target's blocks with its scratch block."""
        self._model = model
        self._store = model.new_store(model.states, blocks)

    def calibrate(self, chunk_tokens: int) -> ComputeCosts:
        self._model.capture_graphs(self._store.layers)
        return calibrate(self._model, self._store.layers, self._store, chunk_tokens)

    def draft(self, drafts: list[Draft], entries: list[BatchEntry], sampling: SamplingState) -> list[list[int]]:
        model, device, state = self._model, self._store.device, _plain_copy(sampling)
        drafted: list[list[int]] = [[] for _ in drafts]
        inputs = {i: (draft.catch_up.start, draft.catch_up.tokens) for i, draft in enumerate(drafts) if draft.catch_up}
        while inputs:
            spans = [Span(entries[i].block_table, start, start + len(new)) for i, (start, new) in inputs.items()]
            # Models with one tokenizer may pad their vocabularies to different sizes.
            tokens = [min(token, model.spec.vocab_size - 1) for _, new in inputs.values() for token in new]
            wanted = {i: span for span, i in enumerate(inputs) if drafts[i].length}
            logits = model.forward(tokens, spans, self._store.layers, list(wanted.values()))
            if not wanted:
                break
            logits = functional.pad(logits, (0, state.counts.shape[1] - logits.shape[1]), value=-torch.inf)
            slots, positions = [entries[i].slot for i in wanted], [spans[span].end for span in wanted.values()]
            rows = upload(np.array((slots, positions), np.int32), device)
            results = model.kernels.sample(logits.contiguous(), rows[0], rows[1], state).cpu()
            inputs = {}
            for i, position, token in zip(wanted, positions, results.numpy().view(RESULT)["token"].flat, strict=True):
                drafted[i].append(int(token))
                if len(drafted[i]) < drafts[i].length:
                    inputs[i] = position, (int(token),)
        return drafted


def _plain_copy(sampling: SamplingState) -> SamplingState:
    state = copy.copy(sampling)
    state.settings, state.last_tokens = sampling.settings.clone(), sampling.last_tokens.clone()
    assert SETTINGS.fields
    for name in UNUSED_SETTINGS:
        offset_bytes = SETTINGS.fields[name][1]
        state.settings[:, offset_bytes // state.settings.itemsize] = 0
    return state
