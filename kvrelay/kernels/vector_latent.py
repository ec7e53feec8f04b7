"""Multi-head latent attention (MLA) on the compiled CPU kernels."""

from array import array
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from kvrelay.errors import SetupError
from kvrelay.kernels import _vector
from kvrelay.kernels.batch import Batch
from kvrelay.kernels.interface import LatentAttentionSpec, LinearSpec
from kvrelay.kernels.vector_attention import MAX_HEAD_DIM, attention_fields, batch_fields, check_block_tokens
from kvrelay.kernels.vector_calls import Target, checked_address, in_float32
from kvrelay.kernels.vector_linear import VectorLinear


class VectorLatentAttention:
    def __init__(
        self, target: Target, spec: LatentAttentionSpec, dtype: torch.dtype, pack: Callable[[LinearSpec], VectorLinear]
    ) -> None:
        _check(spec)
        self._target = target
        self._dtype = dtype
        self._attention = replace(spec.attention, key_norm=in_float32(spec.latent_norm))
        self._rope_dim = spec.rope_dim
        self._cached_dim = spec.latent_dim + spec.rope_dim
        heads, value_dim, _ = spec.values.shape
        self.outputs = heads * value_dim
        # The key weights are packed twice, because absorption and expansion sum over different axes of them.
        weights = (spec.keys.mT, spec.keys, spec.values)
        self._layers = [pack(LinearSpec(_head_by_head(weight, 2 * target.lanes))) for weight in weights]
        sizes = (spec.rope_dim, spec.latent_dim, value_dim, spec.max_absorbed_queries)
        self.fields = (attention_fields(self._attention), *sizes, *(layer.fields for layer in self._layers))

    def store(self, qkv: Tensor, batch: Batch, pages: Tensor) -> None:
        tensors = self._tensors(qkv, self._cached_dim, batch, pages)
        _vector.store_latent(self._target.fields, self.fields, self.tables_of(batch), *tensors, 0)

    def attend(self, qkv: Tensor, batch: Batch, pages: Tensor) -> Tensor:
        y = torch.empty(batch.rows, self.outputs, dtype=self._dtype)
        tensors = self._tensors(qkv, self._attention.heads * self._attention.head_dim, batch, pages)
        _vector.attend_latent(self._target.fields, self.fields, self.tables_of(batch), *tensors, y.data_ptr())
        return y

    def tables_of(self, batch: Batch) -> tuple[int, ...]:
        """The result is valid while `batch` lives."""
        if batch.prefix_rows:
            raise ValueError("MLA cannot attend to a compacted prefix")
        return batch_fields(batch, self._rope_dim, array("q"))

    def address_of(self, pages: Tensor, block_tokens: int) -> int:
        check_block_tokens(block_tokens, self._target)
        shape = (pages.shape[0], 1, 1, block_tokens, self._cached_dim)
        return checked_address(pages, shape, self._attention.cache_dtype(self._dtype))

    def _tensors(self, qkv: Tensor, columns_read: int, batch: Batch, pages: Tensor) -> tuple[int, int, int, int]:
        width, block_tokens = max(qkv.shape[1], columns_read), pages.shape[3]
        rows = checked_address(qkv, (batch.rows, width), self._dtype)
        return rows, width, self.address_of(pages, block_tokens), block_tokens


def _head_by_head(weight: Tensor, panel_outputs: int) -> Tensor:
    """Turn [heads, outputs, inputs] into one matrix in which each head's outputs start a new panel."""
    return functional.pad(weight, (0, 0, 0, -weight.shape[1] % panel_outputs)).flatten(0, 1)


def _check(spec: LatentAttentionSpec) -> None:
    attention = spec.attention
    if (width := max(attention.head_dim, spec.latent_dim + spec.rope_dim)) > MAX_HEAD_DIM:
        raise SetupError(
            f"the vector kernels take MLA queries and latents of at most {MAX_HEAD_DIM} values, and this model has "
            f"{width}; use --kernels reference"
        )
    for option in ("window", "sinks", "gated", "query_norm", "key_norm"):
        if (value := getattr(attention, option)) is not None and value is not False:
            raise ValueError(f"the vector kernels' MLA does not support `{option}`")
    keys = (attention.heads, attention.head_dim - spec.rope_dim, spec.latent_dim)
    values = (attention.heads, spec.values.shape[1], spec.latent_dim)
    if (spec.keys.shape, spec.values.shape) != (keys, values):
        raise ValueError(
            f"expected MLA weights of shapes {keys} and {values}, got {tuple(spec.keys.shape)} and "
            f"{tuple(spec.values.shape)}"
        )
