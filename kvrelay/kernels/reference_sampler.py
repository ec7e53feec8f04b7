"""The batched sampler in plain torch. sampling.py defines its semantics.

On a GPU every stage runs on every row, because the host would have to wait to learn which rows need it. On a CPU a
stage runs only on the rows that need it.
"""

import numpy as np
import torch
from torch import Tensor

from kvrelay.kernels.sampling import (
    MAX_TOP_LOGPROBS,
    MIX_FIRST,
    MIX_SECOND,
    RESULT,
    RESULT_WORDS,
    SETTINGS,
    LogprobsMode,
    SamplingState,
)

Columns = dict[str, Tensor]
"""Each field of a table of records, as a view of shape [rows, the field's words]."""


def sample(logits: Tensor, slots: Tensor, positions: Tensor, state: SamplingState) -> Tensor:
    slots = slots.long()
    settings = state.settings[slots]
    options = _columns(settings, SETTINGS)
    results = torch.zeros(len(logits), RESULT_WORDS, dtype=torch.int32, device=logits.device)
    result = _columns(results, RESULT)

    scores = logits.clone()
    if (rows := _rows_with(options["has_penalty"])) is not None:
        scores[rows] = _penalized(scores[rows], state.counts[slots[rows]], _select(options, rows))
    if (rows := _rows_with(options["has_bias"])) is not None:
        scores[rows] += state.biases[slots[rows]].where(options["has_bias"][rows] != 0, 0)

    highest, tokens = scores.max(dim=1, keepdim=True)
    if (rows := _rows_with(options["temperature"])) is not None:
        drawing = _select(options, rows)
        tempered = _tempered_and_filtered(scores[rows], highest[rows], drawing)
        ratios = tempered.exp().div_(_noise(drawing["key"], positions[rows, None], scores.shape[1]))
        tokens[rows] = ratios.argmax(dim=1, keepdim=True).where(drawing["temperature"] > 0, tokens[rows])
        scores[rows] = tempered.where(drawing["temperature"] > 0, scores[rows])
    is_valid = highest.isfinite()  # The maximum of a row with a NaN is NaN.
    tokens = tokens.where(is_valid, 0)
    result["token"].copy_(tokens)
    result["is_valid"].copy_(is_valid)

    wants_logprobs = is_valid & (options["logprobs_mode"] != LogprobsMode.NONE)
    if (rows := _rows_with(wants_logprobs)) is not None:
        described = scores[rows].where(options["logprobs_mode"][rows] == LogprobsMode.PROCESSED, logits[rows])
        logprobs = described.log_softmax(dim=1)
        top_tokens = _top_tokens(described)
        width = top_tokens.shape[1]
        is_asked = wants_logprobs[rows] & (torch.arange(width, device=logits.device) < options["top_logprobs"][rows])
        result["logprob"][rows] = logprobs.gather(1, tokens[rows]).where(wants_logprobs[rows], 0)
        result["top_tokens"][rows, :width] = top_tokens.where(is_asked, 0).int()
        result["top_logprobs"][rows, :width] = logprobs.gather(1, top_tokens).where(is_asked, 0)

    state.last_tokens[slots] = result["token"][:, 0]
    if (rows := _rows_with(options["has_penalty"])) is not None:
        state.counts[slots[rows], tokens[rows, 0]] += 2 * (options["has_penalty"][rows, 0] != 0)
    return results


def _columns(table: Tensor, layout: np.dtype[np.void]) -> Columns:
    columns = {}
    for name, (field, offset, *_) in (layout.fields or {}).items():
        words = table[:, offset // 4 : (offset + field.itemsize) // 4]
        columns[name] = words.view(torch.float32) if field.base.kind == "f" else words
    return columns


def _rows_with(column: Tensor) -> Tensor | slice | None:
    """Return an index that covers the rows where `column` is not zero, or None if no row needs covering."""
    if not column.is_cpu:
        return slice(None)
    rows = column[:, 0].nonzero()[:, 0]
    if not len(rows):
        return None
    return slice(None) if len(rows) == len(column) else rows


def _select(columns: Columns, rows: Tensor | slice) -> Columns:
    return {name: column[rows] for name, column in columns.items()}


def _penalized(logits: Tensor, counts: Tensor, options: Columns) -> Tensor:
    counts = counts.where(options["has_penalty"] != 0, 0)
    repetition, in_answer = options["repetition_penalty"], counts >> 1
    scores = torch.where(logits > 0, logits / repetition, logits * repetition).where(counts > 0, logits)
    return scores - (options["presence_penalty"] + options["frequency_penalty"] * in_answer).where(in_answer > 0, 0)


def _tempered_and_filtered(scores: Tensor, highest: Tensor, options: Columns) -> Tensor:
    """Return the logarithm of each token's weight, or -inf if top-k, top-p or min-p drops the token."""
    tempered = (scores - highest) / options["temperature"]
    is_dropped = torch.zeros_like(scores, dtype=torch.bool)
    if (rows := _rows_with(options["min_p"])) is not None:
        is_dropped[rows] = tempered[rows].exp() < options["min_p"][rows]
    if (rows := _rows_with((options["top_k"] > 0) | (options["top_p"] < 1))) is not None:
        is_dropped[rows] |= scores[rows] < _lowest_kept_score(scores[rows], _select(options, rows))
    return tempered.masked_fill_(is_dropped, -torch.inf)


def _lowest_kept_score(scores: Tensor, options: Columns) -> Tensor:
    """Return the lowest score that top-k and then top-p keep in each row, as [rows, 1]."""
    descending = _sorted_descending(scores)
    top_k, top_p = options["top_k"].long(), options["top_p"]
    in_top_k = descending >= descending.gather(1, top_k.where(top_k > 0, scores.shape[1]) - 1)
    weights = ((descending - descending[:, :1]) / options["temperature"]).exp_()
    mass = (weights * in_top_k).cumsum(dim=1)
    in_nucleus = (mass[:, :-1] < top_p * mass[:, -1:]) | (top_p >= 1)
    return descending.gather(1, (in_top_k[:, 1:] & in_nucleus).sum(dim=1, keepdim=True))


def _sorted_descending(scores: Tensor) -> Tensor:
    if not scores.is_cpu:
        return scores.sort(dim=1, descending=True).values
    negated = -scores
    negated.numpy().sort(axis=1)  # NumPy's sort is vectorized and builds no indices, so it is many times faster.
    return negated.neg_()


def _noise(keys: Tensor, positions: Tensor, vocabulary: int) -> Tensor:
    """Return the noise as [rows, vocabulary]. Sums and products of int32 wrap around like those of uint32."""
    tokens = torch.arange(vocabulary, dtype=torch.int32, device=keys.device)
    bits = _mix(_mix(tokens + _mix(keys[:, :1] + positions)) ^ _mix(keys[:, 1:] ^ positions))
    uniform = (bits.long() & 0xFFFFFFFF).float().add_(0.5).mul_(2**-32).clamp_(max=1 - 2**-24)
    return uniform.neg_().log1p_().neg_()


def _mix(x: Tensor) -> Tensor:
    """Hash `x` in place. The masks turn the arithmetic shifts of int32 into logical ones."""
    x ^= (x >> 16) & 0xFFFF
    x *= MIX_FIRST
    x ^= (x >> 15) & 0x1FFFF
    x *= MIX_SECOND - 2**32
    x ^= (x >> 16) & 0xFFFF
    return x


def _top_tokens(logits: Tensor) -> Tensor:
    """Return each row's likeliest tokens. `topk` orders ties freely, so it runs on keys that hold the token id too."""
    bits = (logits + 0.0).view(torch.int32)  # The addition turns -0.0 into 0.0.
    ordered = bits ^ ((bits >> 31) & 0x7FFFFFFF)
    keys = (ordered.long() << 32) - torch.arange(logits.shape[1], device=logits.device)
    return keys.topk(min(MAX_TOP_LOGPROBS, logits.shape[1]), dim=1).indices
