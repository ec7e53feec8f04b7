"""The executor's state for each job, which lasts from step to step. A step rewrites only what has changed."""

from array import array
from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from kvrelay.cache.keys import BLOCK_TOKENS
from kvrelay.cache.segments import saved_slots, slots_of
from kvrelay.engine.masks import Bits, Constraint
from kvrelay.engine.step import BlockIds, SamplerSetup, Step
from kvrelay.kernels.batch import upload
from kvrelay.kernels.sampling import MAX_TOP_LOGPROBS, SETTINGS, LogprobsMode, SamplingState, noise_key
from kvrelay.protocol.job import Sampling

GREEDY_BELOW = 1e-6
"""Below this temperature, float32 logits have too few digits for a draw to differ from the highest score."""
BYTE_BIASES = np.where(np.arange(256)[:, None] >> np.arange(8) & 1, 0, -np.inf).astype(np.float32)
"""For each value of a mask's byte, this has the biases of that byte's eight tokens."""


@dataclass(slots=True)
class BatchEntry:
    slot: int
    """The job's row in the sampler's state."""
    blocks: BlockIds | None = None
    block_table: "array[int]" = field(default_factory=lambda: array("i"))
    """This holds `blocks.kv` after any segments, as the kernels read it. It is replaced, and never changed in place."""
    window_table: "array[int] | None" = None
    """This holds `blocks.window` in the same way, if the model has windowed layers."""
    first_slot: int = 0
    """The job's compacted segments end at this slot."""
    saved_slots: int = 0
    """The sampler counts positions, which are this much greater than a step's slots."""
    snapshot_slot: int = 0
    stop_tokens: frozenset[int] = frozenset()
    last_position: int = 0
    """The answer ends with the token at this position, if not before."""
    top_logprobs: int | None = None
    logit_bias: dict[int, float] = field(default_factory=dict)
    first_stop_position: int = 0
    """The job's biases rule out its stop tokens before this position. It is 0 if they do not."""
    constraint: Constraint | None = None
    bias_on_device: tuple[Tensor, Tensor] | None = None
    """A job with a constraint keeps the tokens and values of `logit_bias` here, since each mask overwrites them."""


class PersistentBatch:
    def __init__(self, slots: int, vocab_size: int, device: torch.device, scratch_slot: int = 0) -> None:
        """A job that has no slot for recurrent state is given `scratch_slot`."""
        self.sampling = SamplingState(slots + 1, vocab_size, device)
        self.scratch = BatchEntry(slots)
        """This entry belongs to no job."""
        self._vocab_size = vocab_size
        self._scratch_slot = scratch_slot
        self._device = device
        self._byte_biases = upload(BYTE_BIASES, device)
        self._entries: dict[str, BatchEntry] = {}
        self._free_slots = list(reversed(range(slots)))

    def update(self, step: Step) -> list[BatchEntry]:
        """Apply a step's changes, and return the entry of each of its sequences."""
        known, entries = self._entries, []
        for job in step.removed:
            if removed := known.pop(job, None):
                self._free_slots.append(removed.slot)
        for sequence in step.sequences:
            entry = known.get(sequence.job)
            if entry is None:
                entry = known[sequence.job] = BatchEntry(self._free_slots.pop())
            # A stream is sent the same object again until its block table grows.
            if sequence.blocks is not entry.blocks:
                entry.blocks = blocks = sequence.blocks
                if blocks.segments:
                    entry.first_slot, entry.saved_slots = slots_of(blocks.segments), saved_slots(blocks.segments)
                entry.block_table = array("i", blocks.kv[entry.first_slot // BLOCK_TOKENS :])
                entry.snapshot_slot = blocks.snapshot[0] if blocks.snapshot else self._scratch_slot
                entry.window_table = array("i", blocks.window) if blocks.window else None
            if setup := sequence.sampler_setup:
                if setup.sampling.grammar is not None:
                    entry.constraint = Constraint(sequence.job, setup.sampling.grammar, setup, self._vocab_size)
                self._set_up_sampling(entry, setup)
            if entry.first_stop_position:
                self.allow_stops_from(entry, sequence.end + entry.saved_slots)
            entries.append(entry)
        return entries

    def allow_stops_from(self, entry: BatchEntry, position: int) -> None:
        """The job is about to sample this position. Stop ruling out its stop tokens if it has `min_tokens` by then."""
        if 0 < entry.first_stop_position <= position:
            entry.first_stop_position = 0
            self._scatter(self.sampling.biases[entry.slot], entry.logit_bias, np.float32)

    def apply_masks(self, entries: list[BatchEntry], allowed: Bits) -> None:
        """Give every token that a job's mask rules out a bias of -inf, which no `logit_bias` can outweigh."""
        biases = self.sampling.biases
        expanded = self._byte_biases.index_select(0, upload(allowed, self._device).flatten().int())
        slots = upload(np.array([entry.slot for entry in entries]), self._device)
        biases.index_copy_(0, slots, expanded.view(len(entries), -1)[:, : self._vocab_size])
        for entry in entries:
            if entry.bias_on_device:
                biases[entry.slot].index_add_(0, *entry.bias_on_device)

    def set_up_scoring(self, top_logprobs: int) -> int:
        """Make the scratch slot sample greedily, with raw logprobs. Return the number of top logprobs that it lists."""
        self._set_up_sampling(self.scratch, SamplerSetup(Sampling(1, logprobs=top_logprobs), 0, ()))
        return self.scratch.top_logprobs or 0

    def _set_up_sampling(self, entry: BatchEntry, setup: SamplerSetup) -> None:
        sampling, state = setup.sampling, self.sampling
        entry.stop_tokens = sampling.stop_tokens
        entry.last_position = setup.answer_start + sampling.max_tokens - 1
        logprobs_mode = LogprobsMode.NONE
        if sampling.logprobs is not None:
            logprobs_mode = LogprobsMode.PROCESSED if sampling.processed_logprobs else LogprobsMode.RAW
            entry.top_logprobs = min(sampling.logprobs, MAX_TOP_LOGPROBS, self._vocab_size)
        has_bias = self._set_up_biases(entry, setup)
        values = {
            "key": noise_key(sampling.seed, sampling.choice),
            "temperature": sampling.temperature if sampling.temperature >= GREEDY_BELOW else 0,
            "top_k": sampling.top_k if 0 < sampling.top_k < self._vocab_size else 0,
            "top_p": sampling.top_p,
            "min_p": sampling.min_p,
            "has_penalty": sampling.has_penalty,
            "repetition_penalty": sampling.repetition_penalty,
            "presence_penalty": sampling.presence_penalty,
            "frequency_penalty": sampling.frequency_penalty,
            "has_bias": has_bias,
            "logprobs_mode": logprobs_mode,
            "top_logprobs": entry.top_logprobs or 0,
        }
        settings = np.array([tuple(values[name] for name in SETTINGS.names or ())], SETTINGS)
        state.settings[entry.slot] = upload(settings.view(np.int32), self._device)
        if sampling.has_penalty:
            counts = dict.fromkeys(setup.history[: setup.answer_start], 1)
            for token, count in Counter(setup.history[setup.answer_start :]).items():
                counts[token] = counts.get(token, 0) + 2 * count
            self._scatter(state.counts[entry.slot], counts, np.int32)

    def _set_up_biases(self, entry: BatchEntry, setup: SamplerSetup) -> bool:
        """Return whether the sampler must read the job's biases."""
        sampling = setup.sampling
        entry.logit_bias = biases = sampling.logit_bias
        if sampling.grammar is not None:
            entry.bias_on_device = self._upload(biases, np.float32) if biases else None
            return True
        if sampling.min_tokens:
            stops = [token for token in sampling.stop_tokens if token < self._vocab_size]
            if 0 < len(stops) < self._vocab_size:
                entry.first_stop_position = setup.answer_start + sampling.min_tokens
                biases = biases | dict.fromkeys(stops, -np.inf)
        if biases:
            self._scatter(self.sampling.biases[entry.slot], biases, np.float32)
        return bool(biases)

    def _scatter(self, row: Tensor, by_token: dict[int, int] | dict[int, float], dtype: type[np.number]) -> None:
        row.zero_().index_copy_(0, *self._upload(by_token, dtype))

    def _upload(self, by_token: dict[int, int] | dict[int, float], dtype: type[np.number]) -> tuple[Tensor, Tensor]:
        tokens, values = np.fromiter(by_token, np.int64), np.fromiter(by_token.values(), dtype)
        return upload(tokens, self._device), upload(values, self._device)
