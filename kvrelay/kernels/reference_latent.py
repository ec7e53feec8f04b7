"""Multi-head latent attention (MLA). The KV cache holds one latent and one RoPE key per token, shared by all heads.

Decode and short chunks use weight absorption: the key weights are applied to the query, and the value weights to the
weighted sum of the latents. A long prefill chunk instead expands the context's keys and values, which is cheaper.
"""

import torch
from torch import Tensor
from torch.nn import functional

from kvrelay.kernels.batch import Batch
from kvrelay.kernels.interface import LatentAttentionSpec
from kvrelay.kernels.reference_steps import causal_mask, normalize, rotate, to_cache


class ReferenceLatentAttention:
    def __init__(self, spec: LatentAttentionSpec) -> None:
        self._spec, self._mla = spec.attention, spec
        self._keys, self._values = spec.keys, spec.values
        self._value_dim = spec.values.shape[1]

    def store(self, qkv: Tensor, batch: Batch, pages: Tensor) -> None:
        latent, key = qkv[:, -pages.shape[4] :].split([self._mla.latent_dim, self._mla.rope_dim], 1)
        key = rotate(key[:, None], batch.cos, batch.sin)[:, 0]
        batch.write_rows(pages, to_cache(torch.cat((normalize(latent, self._mla.latent_norm), key), dim=1), pages))

    def attend(self, qkv: Tensor, batch: Batch, pages: Tensor) -> Tensor:
        queries = qkv[:, : self._spec.heads * self._spec.head_dim].unflatten(1, (self._spec.heads, -1))
        q_nope, q_rope = queries.split([self._keys.shape[1], self._mla.rope_dim], 2)
        q_nope = q_nope.transpose(0, 1)
        q_rope = rotate(q_rope, batch.cos, batch.sin).transpose(0, 1)
        outputs = []
        for rows, start, end, cached in batch.read_rows(pages):
            attend = self._attend_absorbed if end - start <= self._mla.max_absorbed_queries else self._attend_expanded
            mask = causal_mask(self._spec, start, end, qkv.device)
            attended = attend(q_nope[:, rows], q_rope[:, rows], cached.to(qkv.dtype), mask)
            outputs.append(attended.transpose(0, 1).flatten(1))
        return torch.cat(outputs)

    def _attend_absorbed(self, q_nope: Tensor, q_rope: Tensor, cached: Tensor, mask: Tensor | None) -> Tensor:
        """Return [heads, rows, value_dim]. All heads read the same latents, so they run as rows of a single head."""
        heads, rows, _ = q_nope.shape
        queries = torch.cat((q_nope @ self._keys, q_rope), dim=2).view(1, heads * rows, -1)
        mixed = self._sdpa(queries, cached[None], cached[None], None if mask is None else mask.repeat(heads, 1))
        return torch.bmm(mixed.view(heads, rows, -1)[..., : self._mla.latent_dim], self._values.mT)

    def _attend_expanded(self, q_nope: Tensor, q_rope: Tensor, cached: Tensor, mask: Tensor | None) -> Tensor:
        latents, shared_keys = cached.split([self._mla.latent_dim, self._mla.rope_dim], 1)
        keys = torch.cat((latents @ self._keys.mT, shared_keys.expand(len(q_nope), -1, -1)), dim=2)
        # torch's fused attention, which never materializes the scores, needs values as wide as the keys.
        values = functional.pad(latents @ self._values.mT, (0, max(0, keys.shape[2] - self._value_dim)))
        return self._sdpa(torch.cat((q_nope, q_rope), dim=2), keys, values, mask)[..., : self._value_dim]

    def _sdpa(self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
        scale = self._spec.scale
        return functional.scaled_dot_product_attention(queries[None], keys[None], values[None], mask, scale=scale)[0]
