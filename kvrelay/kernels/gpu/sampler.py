"""The batched sampler in one Triton kernel, with a program for each row. sampling.py defines its semantics.

Nothing is sorted. Top-k finds its lowest score by bisection. Top-p checks the winner of a draw, and if it must go,
draws again with the same noise among the higher scores. That ends at the winner among the tokens that top-p keeps.
"""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.kernels import sampling
from kvrelay.kernels.sampling import RESULT, RESULT_WORDS, SETTINGS, LogprobsMode, SamplingState

TOKENS_AT_ONCE = 8192
MIX_FIRST, MIX_SECOND = tl.constexpr(sampling.MIX_FIRST), tl.constexpr(sampling.MIX_SECOND)
INFINITY = tl.constexpr(float("inf"))
RAW, PROCESSED = tl.constexpr(LogprobsMode.RAW.value), tl.constexpr(LogprobsMode.PROCESSED.value)


def _words(layout: np.dtype[np.void], *names: str) -> list[tl.constexpr]:
    """Return the index of each of these fields in a record of 32-bit words."""
    assert layout.fields
    return [tl.constexpr(layout.fields[name][1] // 4) for name in names]


KEY, TEMPERATURE, TOP_K, TOP_P, MIN_P = _words(SETTINGS, "key", "temperature", "top_k", "top_p", "min_p")
REPETITION, PRESENCE, FREQUENCY = _words(SETTINGS, "repetition_penalty", "presence_penalty", "frequency_penalty")
HAS_PENALTY, HAS_BIAS, LOGPROBS_MODE, TOP_COUNT = _words(
    SETTINGS, "has_penalty", "has_bias", "logprobs_mode", "top_logprobs"
)
TOKEN, IS_VALID, LOGPROB, TOP_TOKENS, TOP_LOGPROBS = _words(
    RESULT, "token", "is_valid", "logprob", "top_tokens", "top_logprobs"
)


def sample(logits: Tensor, slots: Tensor, positions: Tensor, state: SamplingState) -> Tensor:
    rows, vocab_size = logits.shape
    results = torch.zeros(rows, RESULT_WORDS, dtype=torch.int32, device=logits.device)
    tables = state.settings, state.counts, state.biases, state.last_tokens
    block = min(TOKENS_AT_ONCE, triton.next_power_of_2(vocab_size))
    sizes = state.settings.shape[1], RESULT_WORDS, vocab_size, block
    _sample[(rows,)](logits, torch.empty_like(logits), slots, positions, results, *tables, *sizes, num_warps=16)
    return results


@triton.jit(do_not_specialize_on_alignment=["slots", "positions"])
def _sample(
    logits: tl.tensor,
    scores: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    results: tl.tensor,
    settings: tl.tensor,
    counts: tl.tensor,
    biases: tl.tensor,
    last_tokens: tl.tensor,
    SETTINGS_WORDS: tl.constexpr,
    RESULT_WORDS: tl.constexpr,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + row).to(tl.int64)
    logits, scores, results = logits + row * VOCAB, scores + row * VOCAB, results + row * RESULT_WORDS
    settings, counts, biases = settings + slot * SETTINGS_WORDS, counts + slot * VOCAB, biases + slot * VOCAB

    highest, token = _write_scores(logits, scores, settings, counts, biases, VOCAB, BLOCK)
    if tl.abs(highest) < INFINITY:
        mode = tl.load(settings + LOGPROBS_MODE)
        tl.debug_barrier()  # The scores must be written before any thread reads them.
        if _setting(settings, TEMPERATURE) > 0:
            lowest = -INFINITY
            if tl.load(settings + TOP_K) > 0:
                lowest = _kth_highest(scores, highest, tl.load(settings + TOP_K), VOCAB, BLOCK)
            token = _draw(scores, highest, lowest, settings, tl.load(positions + row), VOCAB, BLOCK)
            if mode == PROCESSED:
                _temper_and_filter(scores, highest, lowest, token, settings, VOCAB, BLOCK)
        if mode == RAW:
            _write_logprobs(logits, token, results, tl.load(settings + TOP_COUNT), VOCAB, BLOCK)
        if mode == PROCESSED:
            _write_logprobs(scores, token, results, tl.load(settings + TOP_COUNT), VOCAB, BLOCK)
        tl.store(results + TOKEN, token)
        tl.store(results + IS_VALID, 1)
    else:
        token = 0
    tl.store(last_tokens + slot, token)
    if tl.load(settings + HAS_PENALTY) != 0:
        tl.atomic_add(counts + token, 2)


@triton.jit
def _setting(settings: tl.tensor, WORD: tl.constexpr) -> tl.tensor:
    return tl.load(settings + WORD).to(tl.float32, bitcast=True)


@triton.jit
def _first_highest(values: tl.tensor, tokens: tl.tensor, VOCAB: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    highest = tl.max(values)
    return highest, tl.min(tl.where(values == highest, tokens, VOCAB))


@triton.jit
def _write_scores(
    logits: tl.tensor,
    scores: tl.tensor,
    settings: tl.tensor,
    counts: tl.tensor,
    biases: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Apply the penalties and the bias. Return the highest score, in which NaN counts as infinite, and its token."""
    has_penalty, has_bias = tl.load(settings + HAS_PENALTY) != 0, tl.load(settings + HAS_BIAS) != 0
    best, best_token = tl.full((BLOCK,), -INFINITY, tl.float32), tl.zeros((BLOCK,), tl.int32)
    for first in range(0, VOCAB, BLOCK):
        token = first + tl.arange(0, BLOCK)
        score = tl.load(logits + token, token < VOCAB, -INFINITY)
        if has_penalty:
            count, repetition = tl.load(counts + token, token < VOCAB, 0), _setting(settings, REPETITION)
            score = tl.where(count > 0, tl.where(score > 0, tl.div_rn(score, repetition), score * repetition), score)
            penalty = _setting(settings, PRESENCE) + _setting(settings, FREQUENCY) * (count >> 1)
            score -= tl.where(count > 1, penalty, 0.0)
        if has_bias:
            score += tl.load(biases + token, token < VOCAB, 0.0)
        tl.store(scores + token, score, token < VOCAB)
        score = tl.where(score == score, score, INFINITY)
        best, best_token = tl.maximum(best, score), tl.where(score > best, token, best_token)
    highest, first_token = _first_highest(best, best_token, VOCAB)
    return highest, first_token


@triton.jit
def _draw(
    scores: tl.tensor,
    highest: tl.tensor,
    lowest: tl.tensor,
    settings: tl.tensor,
    position: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """`lowest` is the lowest score that top-k keeps."""
    temperature, top_p, min_p = _setting(settings, TEMPERATURE), _setting(settings, TOP_P), _setting(settings, MIN_P)
    first_key = _mix(tl.load(settings + KEY).to(tl.uint32, bitcast=True) + position.to(tl.uint32))
    second_key = _mix((tl.load(settings + KEY + 1) ^ position).to(tl.uint32, bitcast=True))

    winner, rejected = -1, -INFINITY
    while winner < 0:
        best, best_token = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.int32)
        for first in range(0, VOCAB, BLOCK):
            token = first + tl.arange(0, BLOCK)
            score = tl.load(scores + token, token < VOCAB, -INFINITY)
            weight = tl.exp((score - highest) / temperature)
            is_candidate = (score >= lowest) & (score > rejected) & (weight >= min_p)
            ratio = tl.where(is_candidate, weight / _noise(token, first_key, second_key), 0.0)
            best, best_token = tl.maximum(best, ratio), tl.where(ratio > best, token, best_token)
        _, winner = _first_highest(best, best_token, VOCAB)

        own = tl.load(scores + winner)
        if (top_p < 1) & (own < highest):
            total, higher = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
            for first in range(0, VOCAB, BLOCK):
                token = first + tl.arange(0, BLOCK)
                score = tl.load(scores + token, token < VOCAB, -INFINITY)
                weight = tl.where(score >= lowest, tl.exp((score - highest) / temperature), 0.0)
                total, higher = total + weight, higher + tl.where(score > own, weight, 0.0)
            if tl.sum(higher) >= top_p * tl.sum(total):
                winner, rejected = -1, own
    return winner


@triton.jit
def _temper_and_filter(
    scores: tl.tensor,
    highest: tl.tensor,
    lowest: tl.tensor,
    winner: tl.tensor,
    settings: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Replace each score with the logarithm of its weight, or with -inf if the draw did not choose among it."""
    temperature, top_p, min_p = _setting(settings, TEMPERATURE), _setting(settings, TOP_P), _setting(settings, MIN_P)
    if top_p < 1:
        lowest = _lowest_in_nucleus(scores, highest, lowest, tl.load(scores + winner), temperature, top_p, VOCAB, BLOCK)
    tl.debug_barrier()  # Every thread must have read the scores before any overwrites them.
    for first in range(0, VOCAB, BLOCK):
        token = first + tl.arange(0, BLOCK)
        score = tl.load(scores + token, token < VOCAB, -INFINITY)
        tempered = (score - highest) / temperature
        is_kept = (score >= lowest) & (tl.exp(tempered) >= min_p)
        tl.store(scores + token, tl.where(is_kept, tempered, -INFINITY), token < VOCAB)
    tl.debug_barrier()


@triton.jit
def _lowest_in_nucleus(
    scores: tl.tensor,
    highest: tl.tensor,
    lowest: tl.tensor,
    kept: tl.tensor,
    temperature: tl.tensor,
    top_p: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Bisect between the lowest score that top-k keeps and a score that top-p is known to keep."""
    low, high = tl.maximum(lowest, -3e38), kept
    while low < high:
        middle = tl.where(low / 2 + high / 2 > low, low / 2 + high / 2, high)
        total, higher = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
        above, below = tl.full((BLOCK,), INFINITY, tl.float32), tl.full((BLOCK,), -INFINITY, tl.float32)
        for first in range(0, VOCAB, BLOCK):
            token = first + tl.arange(0, BLOCK)
            score = tl.load(scores + token, token < VOCAB, -INFINITY)
            weight = tl.where(score >= lowest, tl.exp((score - highest) / temperature), 0.0)
            total, higher = total + weight, higher + tl.where(score >= middle, weight, 0.0)
            above = tl.where(score >= middle, tl.minimum(above, score), above)
            below = tl.where(score >= middle, below, tl.maximum(below, score))
        if tl.sum(higher) < top_p * tl.sum(total):
            high = tl.max(below)
        else:
            low = tl.min(above)
    return high


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * tl.full((), MIX_FIRST, tl.uint32)
    x = (x ^ (x >> 15)) * tl.full((), MIX_SECOND, tl.uint32)
    return x ^ (x >> 16)


@triton.jit
def _noise(token: tl.tensor, first_key: tl.tensor, second_key: tl.tensor) -> tl.tensor:
    bits = _mix(_mix(token.to(tl.uint32) + first_key) ^ second_key)
    uniform = tl.minimum((bits.to(tl.float32) + 0.5) * 2**-32, 1 - 2**-24)
    # The winners have small noise, where 1 - uniform would lose the digits that this series keeps.
    series = uniform * (1 + uniform * (1 / 2 + uniform * (1 / 3 + uniform * (1 / 4))))
    return tl.where(uniform < 1 / 32, series, -tl.log(1 - uniform))


@triton.jit
def _kth_highest(
    scores: tl.tensor, highest: tl.tensor, k: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """Bisect between two bounds. Each pass moves a bound to the nearest score, so equal scores end the search."""
    low, high = -3e38, highest
    while low < high:
        middle = tl.where(low / 2 + high / 2 > low, low / 2 + high / 2, high)
        count = tl.zeros((BLOCK,), tl.int32)
        above, below = tl.full((BLOCK,), INFINITY, tl.float32), tl.full((BLOCK,), -INFINITY, tl.float32)
        for first in range(0, VOCAB, BLOCK):
            token = first + tl.arange(0, BLOCK)
            score = tl.load(scores + token, token < VOCAB, -INFINITY)
            count += (score >= middle).to(tl.int32)
            above = tl.where(score >= middle, tl.minimum(above, score), above)
            below = tl.where(score >= middle, below, tl.maximum(below, score))
        found = tl.sum(count)
        if found >= k:
            low = tl.min(above)
        if found <= k:
            high = tl.max(below)
    return low


@triton.jit
def _write_logprobs(
    logits: tl.tensor, token: tl.tensor, results: tl.tensor, count: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    highest, top_token = _next_likeliest(logits, INFINITY, -1, VOCAB, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for first in range(0, VOCAB, BLOCK):
        column = first + tl.arange(0, BLOCK)
        total += tl.exp(tl.load(logits + column, column < VOCAB, -INFINITY) - highest)
    log_total = tl.log(tl.sum(total))
    tl.store(results + LOGPROB, (tl.load(logits + token) - highest - log_total).to(tl.int32, bitcast=True))
    logit = highest
    for place in range(count):
        if place > 0:
            logit, top_token = _next_likeliest(logits, logit, top_token, VOCAB, BLOCK)
        tl.store(results + TOP_TOKENS + place, top_token)
        tl.store(results + TOP_LOGPROBS + place, (logit - highest - log_total).to(tl.int32, bitcast=True))


@triton.jit
def _next_likeliest(
    logits: tl.tensor, previous: tl.tensor, previous_token: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    best, best_token = tl.full((BLOCK,), -INFINITY, tl.float32), tl.full((BLOCK,), VOCAB, tl.int32)
    for first in range(0, VOCAB, BLOCK):
        token = first + tl.arange(0, BLOCK)
        logit = tl.load(logits + token, token < VOCAB, -INFINITY)
        comes_later = (token < VOCAB) & ((logit < previous) | ((logit == previous) & (token > previous_token)))
        is_better = comes_later & ((logit > best) | (best_token == VOCAB))
        best, best_token = tl.where(is_better, logit, best), tl.where(is_better, token, best_token)
    highest, first_token = _first_highest(best, best_token, VOCAB)
    return highest, first_token
