"""DeepSeek's attention. The pool keeps one latent and one rotated key for each token, which all heads share.

For a few queries, the key weights are applied to the query and the value weights to the weighted sum of the latents,
so nothing is expanded. For a long chunk it is cheaper to expand the context's keys and values, which are then dropped.
"""

import torch
from torch import Tensor
from torch.nn import functional

from kvrelay.cache.pages import LayerState
from kvrelay.kernels.batch import Batch
from kvrelay.kernels.interface import Kernels
from kvrelay.kernels.reference import normalize, rotate, visible
from kvrelay.models.weights import MLAWeights


class MLAAttention:
    """A layer's `qkv`, `kv` and `attention` in one. A row of its `qkv` is the query or its latent, then the state."""

    def __init__(self, weights: MLAWeights, kernels: Kernels) -> None:
        self._spec, self._latent, self._norm = weights.attention, weights.latent, weights.latent_norm
        latent = weights.latent
        self._width = latent.rank + latent.rotated_dim
        self.qkv = kernels.linear(weights.qkv)
        self.kv = self.qkv.ending(self._width)
        self._query = kernels.linear(weights.query) if weights.query else None
        by_head = weights.expansion.view(self._spec.heads, -1, latent.rank)
        self._keys, self._values = (
            part.contiguous() for part in by_head.split([latent.plain_dim, latent.value_dim], 1)
        )
        expanded = latent.plain_dim + latent.value_dim
        self._few_queries = latent.rank * expanded // max(1, 2 * latent.rank - expanded)
        """Up to here, the wider attention takes less arithmetic than expanding would."""
        self.state = LayerState(1, 1, self._width, kernels.dtype)

    def store(self, qkv: Tensor, batch: Batch, pages: Tensor) -> None:
        latent, key = qkv[:, -self._width :].split([self._latent.rank, self._latent.rotated_dim], 1)
        key = rotate(key[:, None], batch.cos, batch.sin)[:, 0]
        batch.write_rows(pages, torch.cat((normalize(latent, self._norm), key), dim=1))

    def attend(self, qkv: Tensor, batch: Batch, pages: Tensor) -> Tensor:
        queries, outputs = qkv[:, : -self._width], []
        queries = self._query(queries.contiguous()) if self._query else queries
        plain, rotated = queries.unflatten(1, (self._spec.heads, -1)).split(
            [self._latent.plain_dim, self._latent.rotated_dim], 2
        )
        plain, rotated = plain.transpose(0, 1), rotate(rotated, batch.cos, batch.sin).transpose(0, 1)
        for rows, start, end, state in batch.read_rows(pages):
            attend = self._folded if end - start <= self._few_queries else self._expanded
            attended = attend(plain[:, rows], rotated[:, rows], state, visible(self._spec, start, end, qkv.device))
            outputs.append(attended.transpose(0, 1).flatten(1))
        return torch.cat(outputs)

    def _folded(self, plain: Tensor, rotated: Tensor, state: Tensor, mask: Tensor | None) -> Tensor:
        """[heads, rows, value_dim]. Every head's queries attend to the same state, so they count as one head's."""
        heads, rows, _ = plain.shape
        queries = torch.cat((plain @ self._keys, rotated), dim=2).view(1, heads * rows, -1)
        mixed = self._attended(queries, state[None], state[None], None if mask is None else mask.repeat(heads, 1))
        return torch.bmm(mixed.view(heads, rows, -1)[..., : self._latent.rank], self._values.mT)

    def _expanded(self, plain: Tensor, rotated: Tensor, state: Tensor, mask: Tensor | None) -> Tensor:
        latents, shared_keys = state.split([self._latent.rank, self._latent.rotated_dim], 1)
        keys = torch.cat((latents @ self._keys.mT, shared_keys.expand(len(plain), -1, -1)), dim=2)
        # torch's fused attention, which keeps no scores, wants values as wide as the keys.
        values = functional.pad(latents @ self._values.mT, (0, max(0, keys.shape[2] - self._latent.value_dim)))
        return self._attended(torch.cat((plain, rotated), dim=2), keys, values, mask)[..., : self._latent.value_dim]

    def _attended(self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
        scale = self._spec.scale
        return functional.scaled_dot_product_attention(queries[None], keys[None], values[None], mask, scale=scale)[0]
