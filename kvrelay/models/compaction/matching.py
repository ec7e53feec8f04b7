"""Attention matching for one KV head: which keys matter, and the biases and values that let a few stand for all.

Every tensor is float32. `keys` and `values` are the exact segment's, as [token, head_dim].
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

MASS_RIDGE = 0.01
VALUE_RIDGE = 0.05
"""The ridges pull each bias towards 0, and each value towards the exact one."""
MASS_RANGE = (0.05, 1000.0)
"""A kept key's attention is multiplied by a factor in this range. Its bias is the factor's logarithm."""
CPU_QUERIES_AT_ONCE = 256


class Queries(NamedTuple):
    """The reference queries of one KV head, which stand for those of later requests."""

    vectors: Tensor
    """[query, head_dim], after RoPE and the attention scale."""
    weights: Tensor
    """[query]: the factor on each query's error."""
    elsewhere: Tensor
    """[query]: the log-sum-exp of each query's scores on keys outside the segment."""


def score_keys(keys: Tensor, values: Tensor, queries: Queries) -> Tensor:
    """Return each key's importance: the L3 norm of the attention that it gets, times how unusual its value is.

    A higher norm favors the keys that quoting needs, and a lower one favors those that new text needs.
    """
    cubes = torch.stack([part.pow_(3).sum(0) for part in _attention(keys, queries)]).sum(0)
    distances: Tensor = (values - values.mean(0)).norm(dim=1) + 1e-6
    return cubes.pow(1 / 3) * distances / distances.mean()


def fit_head(keys: Tensor, values: Tensor, queries: Queries, kept: Tensor) -> tuple[Tensor, Tensor]:
    """Return the values and the biases with which the keys at `kept` best match the attention of all the keys."""
    parts = [(part[:, kept], part.sum(1, keepdim=True), part @ values) for part in _attention(keys, queries)]
    attention, mass, outputs = map(torch.cat, zip(*parts, strict=True))
    missing_mass = mass - attention.sum(1, keepdim=True)
    factors = (1 + _ridge(attention, missing_mass, MASS_RIDGE)[:, 0]).clamp(*MASS_RANGE)
    attention *= factors
    attention *= mass / attention.sum(1, keepdim=True).clamp(min=1e-20)
    return values[kept] + _ridge(attention, outputs - attention @ values[kept], VALUE_RIDGE), factors.log()


def in_parts(rows: Tensor) -> tuple[Tensor, ...]:
    """On a CPU, cut a tensor with a row for each query into parts whose scores stay in a core's cache."""
    return rows.chunk(-(-len(rows) // CPU_QUERIES_AT_ONCE) if rows.is_cpu else 1)


def _attention(keys: Tensor, queries: Queries) -> Iterator[Tensor]:
    """Yield the weighted attention on the keys, as [query, key], for some of the queries at a time."""
    keys = functional.pad(keys, (0, 0, 0, 1))  # The added key stands for all that are outside the segment.
    for vectors, weights, elsewhere in zip(*map(in_parts, queries), strict=True):
        scores = vectors @ keys.T
        scores[:, -1] = elsewhere
        yield scores.softmax(1).mul_(weights[:, None])[:, :-1]


def _ridge(inputs: Tensor, targets: Tensor, strength: float) -> Tensor:
    """Return the ridge regression's coefficients, or zeros if float32 cannot factor its matrix."""
    gram = inputs.T @ inputs
    # The relative term outweighs the rounding errors of nearly equal columns.
    gram.diagonal().mul_(1 + 1e-4).add_(strength)
    factor, failure = torch.linalg.cholesky_ex(gram)
    return torch.cholesky_solve(inputs.T @ targets, factor).where(failure == 0, 0)
