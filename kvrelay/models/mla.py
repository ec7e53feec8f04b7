"""The projections of multi-head latent attention (MLA), around the kernel that attends to the cached latents."""

from torch import Tensor

from kvrelay.cache.pages import LayerState
from kvrelay.kernels.batch import Batch
from kvrelay.kernels.interface import Kernels, LatentAttentionSpec
from kvrelay.models.weights import MLAWeights


class MLAAttention:
    """A row of `qkv`'s result is the query or its latent, then the KV latent."""

    def __init__(self, weights: MLAWeights, kernels: Kernels) -> None:
        spec, latent = weights.attention, weights.latent
        self._width = latent.kv_lora_rank + latent.rope_dim
        self.qkv = kernels.linear(weights.qkv)
        self.kv = self.qkv.last_outputs(self._width)
        self._query = kernels.linear(weights.query) if weights.query else None
        by_head = weights.expansion.view(spec.heads, -1, latent.kv_lora_rank)
        keys, values = (part.contiguous() for part in by_head.split([latent.nope_dim, latent.value_dim], 1))
        self._attention = kernels.latent_attention(
            LatentAttentionSpec(
                attention=spec, rope_dim=latent.rope_dim, latent_norm=weights.latent_norm, keys=keys, values=values
            )
        )
        self.state = LayerState(1, 1, self._width, spec.cache_dtype(kernels.dtype))

    def store(self, qkv: Tensor, batch: Batch, pages: Tensor) -> None:
        self._attention.store(qkv, batch, pages)

    def attend(self, qkv: Tensor, batch: Batch, pages: Tensor) -> Tensor:
        queries = self._query(qkv[:, : -self._width].contiguous()) if self._query else qkv
        return self._attention.attend(queries, batch, pages)
