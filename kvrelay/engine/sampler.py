"""Chooses the next token from the seed, the position, the logits and the tokens so far, and nothing else.

There is no generator whose state would have to follow a sequence from worker to worker: each position
draws its own noise, and the highest weight over its noise wins, which is a draw from the softmax. Unlike one
number looked up in a running sum, that seldom changes when logits differ in their last bits.
"""

from array import array
from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from kvrelay.errors import KvrelayError
from kvrelay.protocol.job import FinishReason, Sampled, Sampling

Scores = NDArray[np.float32]

GREEDY_BELOW = 1e-6
"""Colder than this, float32 logits have too few digits for a draw to differ from the highest score."""
GROUP = 256


class TokenCounts:
    """Counts a sequence's tokens for the penalties. Each step counts only the tokens that are new.

    It also keeps the sequence's logit bias as arrays, since converting thousands of entries at every step is slow.
    """

    def __init__(self, prompt_length: int) -> None:
        self._prompt_length = prompt_length
        self.bias: tuple[NDArray[np.int64], NDArray[np.float64]] | None = None
        self._counted = 0
        self._place_of: dict[int, int] = {}
        self._distinct = array("q")
        self._in_answer = array("q")

    def update(self, tokens: Sequence[int]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Return the distinct tokens, and how often each is in the answer. `tokens` may only grow between calls."""
        for token in dict.fromkeys(tokens[self._counted :]):
            if token not in self._place_of:
                self._place_of[token] = len(self._distinct)
                self._distinct.append(token)
                self._in_answer.append(0)
        for token, count in Counter(tokens[max(self._counted, self._prompt_length) :]).items():
            self._in_answer[self._place_of[token]] += count
        self._counted = len(tokens)
        return np.array(self._distinct), np.array(self._in_answer)


def sample(
    logits: Scores, sampling: Sampling, tokens: Sequence[int], prompt_length: int, counts: TokenCounts | None = None
) -> Sampled:
    """Return the token that follows `tokens`. Logprobs are the model's own, before penalties and temperature."""
    scores = _penalized(logits, sampling, tokens, counts or TokenCounts(prompt_length))
    token = int(scores.argmax())
    if not np.isfinite(scores[token]):
        raise KvrelayError(f"the model gave a logit of {scores[token]}; its weights or dtype cannot be used")
    if sampling.temperature >= GREEDY_BELOW:
        token = _draw((scores - scores[token]) / np.float32(sampling.temperature), sampling, len(tokens))

    finish = finished(token, sampling, len(tokens) + 1 - prompt_length)
    if sampling.logprobs is None:
        return Sampled(token, finish)
    logprobs = logits - logits.max()
    logprobs -= np.log(np.exp(logprobs).sum())
    return Sampled(token, finish, float(logprobs[token]), _likeliest(logprobs, sampling.logprobs))


def is_plain_greedy(sampling: Sampling) -> bool:
    """Whether the highest logit is all that `sample` would need."""
    changes_logits = _has_penalty(sampling) or sampling.logit_bias
    return sampling.temperature < GREEDY_BELOW and sampling.logprobs is None and not changes_logits


def finished(token: int, sampling: Sampling, answer_length: int) -> FinishReason | None:
    """Why the answer ends with this token, if it does."""
    if token in sampling.stop_tokens:
        return "stop"
    return "length" if answer_length >= sampling.max_tokens else None


def _has_penalty(sampling: Sampling) -> bool:
    return bool(sampling.repetition_penalty != 1 or sampling.presence_penalty or sampling.frequency_penalty)


def _penalized(logits: Scores, sampling: Sampling, tokens: Sequence[int], counts: TokenCounts) -> Scores:
    scores = logits.copy()
    if _has_penalty(sampling):
        seen, in_answer = counts.update(tokens)
        before, penalty = logits[seen], sampling.repetition_penalty
        scores[seen] = np.where(before > 0, before / penalty, before * penalty)
        generated = np.flatnonzero(in_answer)
        scores[seen[generated]] -= sampling.presence_penalty + sampling.frequency_penalty * in_answer[generated]
    if sampling.logit_bias:
        counts.bias = counts.bias or (np.array(list(sampling.logit_bias)), np.array(list(sampling.logit_bias.values())))
        biased, amounts = counts.bias
        scores[biased] += amounts
    return scores


def _draw(scores: Scores, sampling: Sampling, position: int) -> int:
    """`scores` peak at 0. A group of tokens is drawn first and then one of them, so little noise is needed."""
    groups = np.zeros((-(-len(scores) // GROUP), GROUP), np.float32)
    weights = np.exp(scores, out=groups.reshape(-1)[: len(scores)])
    if (lowest := _lowest_kept(scores, weights, sampling)) > -np.inf:
        weights *= scores >= lowest
    noise = np.random.default_rng([sampling.seed, sampling.choice, position]).standard_exponential(GROUP + len(groups))
    group = int((groups.sum(1) / noise[GROUP:]).argmax())
    return group * GROUP + int((groups[group] / noise[:GROUP]).argmax())


def _lowest_kept(scores: Scores, weights: Scores, sampling: Sampling) -> float:
    """The cut that top-k, then top-p, then min-p make. Tokens that tie with the last one kept stay too."""
    lowest = -np.inf
    if 0 < sampling.top_k < len(scores):
        scores = np.partition(scores, -sampling.top_k)[-sampling.top_k :]
        lowest, weights = scores.min(), np.exp(scores)
    if sampling.top_p < 1:
        total = float(weights.sum())
        # Those that are lighter than this weigh less together than what is left out, so they need no sorting.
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
