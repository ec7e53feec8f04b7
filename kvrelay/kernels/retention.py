"""Power retention (arXiv 2507.04239) of degree 2, in plain torch for every kernel set.

Key j weighs (q_i . k_j)^2 for query i, times the gates of the tokens after j, and the weights are divided by their sum.
That square is a dot product of two feature vectors, so older tokens can be summed into a state of fixed size.
Recent tokens stay in pages, and an output adds the two parts' numerators and denominators.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from kvrelay.kernels.batch import Batch, recurrences_of, upload
from kvrelay.kernels.interface import AttentionSpec
from kvrelay.kernels.reference_steps import normalize, rotate

TILE_TOKENS = 128
"""Queries attend, and keys are folded, this many at a time, which bounds the memory of their scores and features."""


def page_width(head_dim: int) -> int:
    """Return the values that a KV head keeps for a recent token: its key, its value, and its gate's logit."""
    return 2 * head_dim + 1


def state_size(head_dim: int) -> int:
    """Return the float32 values of a KV head's state. Each feature has a sum of values, and then a sum of weights."""
    return head_dim * (head_dim + 1) // 2 * (head_dim + 1)


class PowerRetention:
    def __init__(self, spec: AttentionSpec, folded: Callable[[int], int], device: torch.device) -> None:
        """`folded` gives the tokens that are in the state once so many are computed. They are whole blocks."""
        self._spec = spec
        self._folded = folded
        self._pairs = torch.triu_indices(spec.head_dim, spec.head_dim, device=device)
        # A pair of different elements appears twice in the square of a dot product.
        self._multiplicity = 2.0 - (self._pairs[0] == self._pairs[1]).float()

    def store(self, projected: Tensor, batch: Batch, pages: Tensor) -> None:
        """A row of `projected` has the queries, the keys, the values, and a gate's logit for each KV head."""
        spec, block_tokens = self._spec, pages.shape[3]
        kv = projected[:, spec.heads * spec.head_dim : -spec.kv_heads]
        keys, values = kv.unflatten(1, (2, spec.kv_heads, spec.head_dim)).unbind(1)
        keys = rotate(normalize(keys, spec.key_norm), batch.cos, batch.sin)
        rows = torch.cat((keys, values, projected[:, -spec.kv_heads :, None]), dim=2)
        blocks = batch.blocks[batch.first_block_of_row + batch.positions // block_tokens]
        pages[blocks, :, 0, batch.positions % block_tokens] = rows

    def attend(self, projected: Tensor, batch: Batch, pages: Tensor, slots: Tensor) -> Tensor:
        """Return [rows, heads * head_dim], and fold the tokens that are due. `slots` is [slot, KV head, ...]."""
        spec = self._spec
        queries = projected[:, : spec.heads * spec.head_dim].unflatten(1, (spec.heads, spec.head_dim))
        queries = rotate(normalize(queries, spec.query_norm), batch.cos, batch.sin).float()
        queries = queries.unflatten(1, (spec.kv_heads, -1)).permute(1, 2, 0, 3)
        outputs = []
        for blocks, (row, count, _, slot, start) in _sequences(batch):
            folded = self._folded(start)
            recent = _read(pages, blocks, folded, start + count)
            state = self._state_in(slots[slot]) if folded else None
            for done in range(0, count, TILE_TOKENS):
                tile = queries[:, :, row + done : row + min(done + TILE_TOKENS, count)]
                outputs.append(self._outputs(tile, recent[:, : start + done + tile.shape[2] - folded], state))
        self.fold(batch, pages, slots)
        return torch.cat(outputs, dim=2).permute(2, 0, 1, 3).flatten(1).to(projected.dtype)

    def fold(self, batch: Batch, pages: Tensor, slots: Tensor) -> None:
        """Add to each sequence's state the tokens that are due once its rows, apart from drafts, are computed."""
        for blocks, (_, _, stored, slot, start) in _sequences(batch):
            folded, due = self._folded(start), self._folded(start + stored)
            for first in range(folded, due, TILE_TOKENS):
                state = self._state_in(slots[slot])
                if not first:
                    state.zero_()
                tokens = _read(pages, blocks, first, min(first + TILE_TOKENS, due))
                keys, values, key_decays, total_decay = self._unpack(tokens)
                features = self._features(keys) * self._multiplicity
                state.mul_(total_decay.exp()).add_(features.mT @ (values * key_decays.exp()[..., None]))

    def _outputs(self, queries: Tensor, recent: Tensor, state: Tensor | None) -> Tensor:
        """`queries` are [KV head, group, row, head_dim], and belong to the last tokens of `recent`."""
        _, group, rows, _ = queries.shape
        keys, values, key_decays, total_decay = self._unpack(recent)
        query_decays = key_decays[:, -rows:, None]
        is_later = torch.ones(rows, keys.shape[1], dtype=torch.bool, device=keys.device).triu(keys.shape[1] - rows + 1)
        gates = (key_decays[:, None] - query_decays).masked_fill(is_later, -torch.inf).exp()
        queries = queries.flatten(1, 2)
        sums = ((queries @ keys.mT).square() * gates.repeat(1, group, 1)) @ values
        if state is not None:
            sums += (self._features(queries) @ state) * (total_decay - query_decays).exp().repeat(1, group, 1)
        means = sums[..., :-1] / sums[..., -1:].clamp(min=torch.finfo(sums.dtype).tiny)
        return torch.unflatten(means, 1, (group, rows))

    def _unpack(self, tokens: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return the keys, the values with a 1 after each, and the log of the gates after each token and of all gates.

        The logs are summed from the last token, so that float32 is most precise for the tokens that weigh most.
        """
        keys, values, logits = tokens.split([self._spec.head_dim, self._spec.head_dim, 1], dim=2)
        decays = functional.pad(functional.logsigmoid(logits[..., 0]).flip(1).cumsum(1).flip(1), (0, 1))
        return keys, functional.pad(values, (0, 1), value=1.0), decays[:, 1:], decays[:, :1, None]

    def _features(self, vectors: Tensor) -> Tensor:
        return vectors[..., self._pairs[0]] * vectors[..., self._pairs[1]]

    def _state_in(self, slot: Tensor) -> Tensor:
        head_dim = self._spec.head_dim
        return torch.unflatten(slot.flatten(1)[:, : state_size(head_dim)], 1, (-1, head_dim + 1))


def _sequences(batch: Batch) -> Iterator[tuple[Sequence[int], list[int]]]:
    """Yield each sequence's block table, and its row of `recurrences_of`."""
    tables = [span.blocks for span in batch.spans if not span.is_draft]
    return zip(tables, recurrences_of(batch.spans).tolist(), strict=True)


def _read(pages: Tensor, blocks: Sequence[int], start: int, end: int) -> Tensor:
    """Return these tokens as float32 [KV head, token, width]. The first must start a block."""
    block_tokens = pages.shape[3]
    chosen = upload(np.array(blocks[start // block_tokens : -(-end // block_tokens)]), pages.device)
    return pages[chosen, :, 0].transpose(0, 1).flatten(1, 2)[:, : end - start].float()
