"""Makes compacted prefixes of random keys, for checking and timing the attention kernels."""

from collections.abc import Sequence

import torch
from torch import Tensor

from kvrelay.cache.keys import BLOCK_TOKENS, blocks_for
from kvrelay.kernels.compacted import CompactedPrefix

KEY_COUNT_SPREAD = 2.0
"""With this sigma, a log-normal's median is 0.14 of its mean, as for the heads of SmolLM2 at a ratio of 8."""


def uneven_counts(heads: int, mean: int, most: int) -> list[int]:
    """Return each head's number of keys. They have about this mean, and none is over `most`."""
    counts = (KEY_COUNT_SPREAD * torch.special.ndtri((torch.randperm(heads) + 0.5) / heads)).exp()
    counts /= counts.max()
    while counts.mean() < 0.99 * mean:
        counts = (counts * mean / counts.mean()).clamp(max=most)
    return [round(count) for count in counts.tolist()]


def random_prefix(tokens: int, counts: Sequence[int], pool: Tensor) -> CompactedPrefix:
    """Give each KV head of each layer its count of keys, in scattered pages of [page, key or value, slot, head_dim]."""
    entries = torch.tensor([blocks_for(count) for count in counts])
    first_entries = torch.nn.functional.pad(entries.cumsum(0), (1, 0))
    biases = 2 * torch.randn(int(entries.sum()), BLOCK_TOKENS)
    for first, count in zip(first_entries.tolist(), counts, strict=False):
        biases[first : first + 1, : -count % BLOCK_TOKENS] = -torch.inf
    pages = torch.randperm(len(pool))[: len(biases)]
    return CompactedPrefix(tokens, pool, *(t.to(pool.device) for t in (pages.int(), biases, first_entries.int())))
