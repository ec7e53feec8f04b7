"""Samples the next token from the seed, the choice, the position, the logits and the tokens so far, and nothing else.

There is no random generator whose state would have to follow a sequence from worker to worker. Each position draws
its own noise, and the token with the highest ratio of weight to noise wins, which is a draw from the softmax. Unlike
a look-up in a cumulative sum, that choice seldom changes when logits differ in their last bits.
"""

import math
import time
from array import array
from collections import Counter
from collections.abc import Iterable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvrelay.engine.step import SamplerSetup, ScheduledSequence, SequenceResult
from kvrelay.errors import KvrelayError
from kvrelay.protocol.job import FinishReason, Sampled, Sampling

Scores = NDArray[np.float32]

GREEDY_BELOW = 1e-6
"""Below this temperature, float32 logits have too few digits for a draw to differ from the highest score."""
GROUP = 256


class Sampler:
    """Samples a batch. It keeps a `SequenceSampler` for each job, from the job's first token to its end."""

    def __init__(self) -> None:
        self._samplers: dict[str, SequenceSampler] = {}

    def forget(self, jobs: Iterable[str]) -> None:
        for job in jobs:
            self._samplers.pop(job, None)

    def sample(self, logits: Tensor, sequences: list[ScheduledSequence], on_device: bool) -> list[SequenceResult]:
        """`logits` are [sequence, vocabulary]. With `on_device`, a plain greedy row is not copied to the host."""
        peaks: list[tuple[float, int]] = []
        if on_device:
            values, indices = torch.max(logits, dim=1)
            peaks = list(zip(values.tolist(), indices.tolist(), strict=True))
        results = []
        for row, sequence in enumerate(sequences):
            began_at = time.monotonic()
            if sequence.sampler_setup:
                self._samplers[sequence.job] = SequenceSampler(sequence.sampler_setup)
            sampler = self._samplers[sequence.job]
            try:
                if peaks and sampler.is_plain_greedy and math.isfinite(peaks[row][0]):
                    sampled = sampler.accept(peaks[row][1], sequence.end)
                else:
                    sampled = sampler.sample(logits[row].cpu().numpy(), sequence.end)
            except Exception as error:
                results.append(SequenceResult(error=f"sampling failed: {error}"))
            else:
                results.append(SequenceResult((sampled,), time.monotonic() - began_at))
        return results


class SequenceSampler:
    """Samples one sequence's tokens in order. It keeps its penalties' counts and its logit bias as arrays."""

    def __init__(self, setup: SamplerSetup) -> None:
        self._sampling = sampling = setup.sampling
        self._answer_start = setup.answer_start
        self._biased_tokens = np.array(list(sampling.logit_bias), np.int64)
        self._biases = np.array(list(sampling.logit_bias.values()))
        in_answer = Counter(setup.history[setup.answer_start :])
        self._place_of = {token: place for place, token in enumerate(dict.fromkeys(setup.history))}
        self._seen_tokens = array("q", self._place_of)
        self._answer_counts = array("q", (in_answer.get(token, 0) for token in self._place_of))
        changes_logits = sampling.has_penalty or sampling.logit_bias
        self.is_plain_greedy = sampling.temperature < GREEDY_BELOW and sampling.logprobs is None and not changes_logits

    def sample(self, logits: Scores, position: int) -> Sampled:
        """Return the token at `position`. Logprobs are the model's own, before penalties and temperature."""
        sampling, scores = self._sampling, self._penalized(logits)
        token = int(scores.argmax())
        if not np.isfinite(scores[token]):
            raise KvrelayError(f"the model gave a logit of {scores[token]}; its weights or dtype cannot be used")
        if sampling.temperature >= GREEDY_BELOW:
            token = _draw((scores - scores[token]) / np.float32(sampling.temperature), sampling, position)
        sampled = self.accept(token, position)
        if sampling.logprobs is None:
            return sampled
        logprobs = logits - logits.max()
        logprobs -= np.log(np.exp(logprobs).sum())
        return Sampled(token, sampled.finish, float(logprobs[token]), _likeliest(logprobs, sampling.logprobs))

    def accept(self, token: int, position: int) -> Sampled:
        """Take this token as the one at `position`."""
        if self._sampling.has_penalty:
            if token not in self._place_of:
                self._place_of[token] = len(self._seen_tokens)
                self._seen_tokens.append(token)
                self._answer_counts.append(0)
            self._answer_counts[self._place_of[token]] += 1
        finish: FinishReason | None = None
        if token in self._sampling.stop_tokens:
            finish = "stop"
        elif position + 1 - self._answer_start >= self._sampling.max_tokens:
            finish = "length"
        return Sampled(token, finish)

    def _penalized(self, logits: Scores) -> Scores:
        sampling, scores = self._sampling, logits.copy()
        if sampling.has_penalty:
            seen, counts = np.array(self._seen_tokens), np.array(self._answer_counts)
            before, penalty = logits[seen], sampling.repetition_penalty
            scores[seen] = np.where(before > 0, before / penalty, before * penalty)
            generated = np.flatnonzero(counts)
            scores[seen[generated]] -= sampling.presence_penalty + sampling.frequency_penalty * counts[generated]
        if sampling.logit_bias:
            scores[self._biased_tokens] += self._biases
        return scores


def _draw(scores: Scores, sampling: Sampling, position: int) -> int:
    """Draw a group of tokens and then one token of it, so that little noise is needed. The highest score is 0."""
    groups = np.zeros((-(-len(scores) // GROUP), GROUP), np.float32)
    weights = np.exp(scores, out=groups.reshape(-1)[: len(scores)])
    if (lowest := lowest_kept_score(scores, weights, sampling)) > -np.inf:
        weights *= scores >= lowest
    noise = np.random.default_rng([sampling.seed, sampling.choice, position]).standard_exponential(GROUP + len(groups))
    group = int((groups.sum(1) / noise[GROUP:]).argmax())
    return group * GROUP + int((groups[group] / noise[:GROUP]).argmax())


def lowest_kept_score(scores: Scores, weights: Scores, sampling: Sampling) -> float:
    """Return the lowest score that top-k, then top-p, then min-p keep. Tokens that tie with it stay too."""
    lowest = -np.inf
    if 0 < sampling.top_k < len(scores):
        scores = np.partition(scores, -sampling.top_k)[-sampling.top_k :]
        lowest, weights = scores.min(), np.exp(scores)
    if sampling.top_p < 1:
        total = float(weights.sum())
        # The tokens below this weight add up to less than the mass that top-p drops, so they need no sorting.
        heavy = weights >= min(1.0, (1 - sampling.top_p) * total / len(scores))
        descending = np.sort(scores.compress(heavy))[::-1]
        mass = np.exp(descending).cumsum(dtype=np.float64)
        lowest = descending[np.searchsorted(mass[:-1], sampling.top_p * total)]
    if sampling.min_p > 0:
        lowest = max(lowest, np.log(sampling.min_p))
    return float(lowest)


def _likeliest(logprobs: Scores, count: int) -> tuple[tuple[int, float], ...]:
    if not count:
        return ()
    count = min(count, len(logprobs))
    tokens = np.argpartition(logprobs, -count)[-count:].tolist()
    return tuple(sorted(((token, float(logprobs[token])) for token in tokens), key=lambda pair: -pair[1]))
