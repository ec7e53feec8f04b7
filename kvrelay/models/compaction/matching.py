"""Attention matching for one KV head: which keys matter, and the biases and values that let a few stand for all."""

from typing import NamedTuple

import torch
from torch import Tensor

MASS_RIDGE = 0.01
VALUE_RIDGE = 0.1
WEIGHT_RANGE = (0.05, 20.0)


class Head(NamedTuple):
    """One KV head's exact keys and values [key, head_dim], and its scaled reference queries [query, head_dim]."""

    keys: Tensor
    values: Tensor
    queries: Tensor

    def attention(self) -> Tensor:
        return (self.queries @ self.keys.T).softmax(1)


def score_keys(head: Head) -> Tensor:
    """Return the most attention that any query gives each key."""
    return head.attention().amax(0)


def fit_head(head: Head, kept: Tensor) -> tuple[Tensor, Tensor]:
    """Return the values and the biases with which the keys at `kept` best match the head's attention."""
    attention = head.attention()
    shares, values = attention[:, kept], head.values[kept]
    weights = (1 + _ridge(shares, 1 - shares.sum(1, keepdim=True), MASS_RIDGE)[:, 0]).clamp(*WEIGHT_RANGE)
    shares = shares * weights
    shares /= shares.sum(1, keepdim=True).clamp(min=1e-20)
    return values + _ridge(shares, attention @ head.values - shares @ values, VALUE_RIDGE), weights.log()


def _ridge(inputs: Tensor, targets: Tensor, strength: float) -> Tensor:
    gram = inputs.T @ inputs
    gram.diagonal().add_(strength)
    factor, failed = torch.linalg.cholesky_ex(gram)
    return torch.cholesky_solve(inputs.T @ targets, factor).where(failed == 0, 0)
