"""A step that the device has been given, and the reading of its results."""

import math
import time
from typing import NamedTuple

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from kvrelay.engine.masks import Masks
from kvrelay.engine.persistent_batch import BatchEntry
from kvrelay.engine.scoring import Scores
from kvrelay.engine.step import SequenceResult, Step, StepResult
from kvrelay.kernels.sampling import RESULT
from kvrelay.protocol.job import FinishReason, Sampled

LOWEST_LOGPROB = -9999.0
"""A prompt token that the model rules out gets this logprob, as in vLLM, since JSON has no infinity."""
NO_TOKEN = SequenceResult()
BAD_LOGITS = SequenceResult(
    error="sampling failed: the model gave a logit that is NaN or infinite; its weights or dtype cannot be used"
)


class Samples(NamedTuple):
    """The sampler's results on the host, with a row for each sequence that samples."""

    results: Tensor
    entries: list[BatchEntry]
    positions: list[int]
    masks: Masks | None = None
    """The masks belong to the entries that have a constraint, in order."""


class LaunchedStep:
    """On a CPU, a step has run by the time that it is launched. On a GPU, it is queued behind the previous one."""

    def __init__(self, step: Step, device: torch.device) -> None:
        self.step = step
        self.samples: Samples | None = None
        self.verified: list[SequenceResult] = []
        """A step with drafts has its results here, and no `samples`."""
        self.drafting_s = self.verifying_s = 0.0
        self.scores: dict[str, list[Scores]] = {}
        """The prompt logprobs of each job that wants them."""
        self.segment_losses: dict[str, tuple[float, ...]] = {}
        self.error: str | None = None
        """The whole step failed, for this reason."""
        self.inputs: list[object] = []
        """The step keeps its received hidden states alive, or the copy stream could reuse their memory too soon."""
        self.core_factors: list[float] = []
        """The cores that the step had at its start and after some layers, as multiples of the worker's own."""
        self._began_at = time.monotonic()
        self._seconds = 0.0
        self._events = [torch.cuda.Event(enable_timing=True, blocking=True) for _ in range(2) if device.type == "cuda"]
        if self._events:
            self._events[0].record()

    @property
    def core_factor(self) -> float:
        """A layer takes longer on fewer cores, so the mean over time is the harmonic one."""
        return len(self.core_factors) / sum(1 / factor for factor in self.core_factors) if self.core_factors else 1.0

    def end_launch(self) -> None:
        self._seconds = time.monotonic() - self._began_at
        if self._events:
            self._events[1].record()

    @property
    def has_ended(self) -> bool:
        return not self._events or bool(self._events[1].query())

    def wait(self) -> None:
        """Block until the step has ended. This raises after a CUDA error, from which no process recovers."""
        if self._events:
            self._events[1].synchronize()

    def result(self) -> StepResult:
        """Return the result of a step that has ended."""
        sequences = self.step.sequences
        seconds = self._events[0].elapsed_time(self._events[1]) / 1000 if self._events else self._seconds
        if self.error is not None:
            return StepResult((SequenceResult(error=self.error),) * len(sequences), seconds)
        results = read_samples(self.samples) if self.samples else self.verified
        if len(results) < len(sequences):
            sampled = iter(results)
            results = [next(sampled) if sequence.samples else NO_TOKEN for sequence in sequences]
        if self.scores:
            pairs = zip(sequences, results, strict=True)
            results = [_with_scores(result, self.scores.get(sequence.job, [])) for sequence, result in pairs]
        if losses := self.segment_losses:
            pairs = zip(sequences, results, strict=True)
            results = [replace(result, segment_losses=losses.get(sequence.job, ())) for sequence, result in pairs]
        return StepResult(tuple(results), seconds, self.drafting_s, self.verifying_s)


def _with_scores(result: SequenceResult, scores: list[Scores]) -> SequenceResult:
    scored: list[Sampled] = []
    for part in scores:
        rows = part.likeliest.numpy().view(RESULT)[:, 0]
        if not rows["is_valid"].all():
            return BAD_LOGITS
        logprobs = np.maximum(rows["logprob"] - part.shortfalls.numpy(), LOWEST_LOGPROB).tolist()
        for target, logprob, row in zip(part.targets, logprobs, rows, strict=True):
            scored.append(Sampled(target, None, logprob, _likeliest(row, part.top_logprobs)))
    return replace(result, prompt_logprobs=tuple(scored))


def _likeliest(row: np.void, count: int) -> tuple[tuple[int, float], ...]:
    """Return a result's top logprobs, without the tokens that are impossible."""
    top = zip(row["top_tokens"][:count].tolist(), row["top_logprobs"][:count].tolist(), strict=True)
    return tuple(pair for pair in top if pair[1] > -math.inf)


def read_samples(samples: Samples) -> list[SequenceResult]:
    rows = samples.results.numpy().view(RESULT)[:, 0]
    results: list[SequenceResult] = []
    ending_tokens = iter(samples.masks.ending_tokens if samples.masks else ())
    for token, entry, position in zip(rows["token"].tolist(), samples.entries, samples.positions, strict=True):
        finish: FinishReason | None = None
        if token in (next(ending_tokens) if entry.constraint else entry.stop_tokens):
            finish = "stop"
        elif position >= entry.last_position:
            finish = "length"
        if entry.top_logprobs is None:
            results.append(SequenceResult((Sampled(token, finish),)))
        else:
            row = rows[len(results)]
            top = _likeliest(row, entry.top_logprobs)
            results.append(SequenceResult((Sampled(token, finish, float(row["logprob"]), top),)))
    for index in np.flatnonzero(rows["is_valid"] == 0):
        results[index] = BAD_LOGITS
    if samples.masks and any(samples.masks.errors):
        constrained = [index for index, entry in enumerate(samples.entries) if entry.constraint]
        for row_index, error in zip(constrained, samples.masks.errors, strict=True):
            if error:
                results[row_index] = SequenceResult(error=error, is_grammar_error=True)
    return results
