"""Paged attention on the compiled CPU kernels."""

from array import array
from dataclasses import replace

import torch
from torch import Tensor

from kvrelay.errors import SetupError
from kvrelay.kernels import _vector
from kvrelay.kernels.batch import Batch
from kvrelay.kernels.interface import AttentionSpec
from kvrelay.kernels.vector_calls import Target, checked_address, in_float32, norm_fields

MAX_HEAD_DIM = 512
PREFIX_FIELDS = 7


class VectorAttention:
    def __init__(self, target: Target, spec: AttentionSpec, dtype: torch.dtype) -> None:
        if spec.head_dim % 2 or spec.head_dim > MAX_HEAD_DIM:
            raise SetupError(
                f"the vector kernels need an even head size of at most {MAX_HEAD_DIM}, and this model's is "
                f"{spec.head_dim}; use --kernels reference"
            )
        self._target = target
        self._dtype = dtype
        self._spec = spec = replace(spec, query_norm=in_float32(spec.query_norm), key_norm=in_float32(spec.key_norm))
        shape = (spec.heads, spec.kv_heads, spec.head_dim, spec.window or 0, spec.fp8_cache, spec.layer, spec.scale)
        self.fields = (*shape, norm_fields(spec.query_norm), norm_fields(spec.key_norm))

    def store(self, qkv: Tensor, batch: Batch, pages: Tensor) -> None:
        tensors = self._tensors(qkv, 2 * self._spec.kv_heads, batch, pages)
        _vector.store(self._target.fields, self.fields, self.tables_of(batch, array("q")), *tensors, 0)

    def attend(self, qkv: Tensor, batch: Batch, pages: Tensor) -> Tensor:
        spec = self._spec
        y = torch.empty(batch.rows, spec.heads * spec.head_dim, dtype=self._dtype)
        tensors = self._tensors(qkv, spec.heads, batch, pages)
        prefixes = self.prefixes_of(batch, pages.shape[3])
        _vector.attend(self._target.fields, self.fields, self.tables_of(batch, prefixes), *tensors, y.data_ptr())
        return y

    def _tensors(self, qkv: Tensor, heads_read: int, batch: Batch, pages: Tensor) -> tuple[int, int, int, int]:
        width = max(qkv.shape[1], heads_read * self._spec.head_dim)
        return (
            checked_address(qkv, (batch.rows, width), self._dtype),
            width,
            self.address_of(pages, pages.shape[3]),
            pages.shape[3],
        )

    def tables_of(self, batch: Batch, prefixes: "array[int]") -> tuple[int, ...]:
        """The result is valid while `batch` and `prefixes` live."""
        if (rotated := 2 * batch.cos.shape[1]) > self._spec.head_dim:
            raise ValueError(f"RoPE cannot rotate {rotated} values in a head of {self._spec.head_dim}")
        return (*batch.addresses, prefixes.buffer_info()[0], len(prefixes) // PREFIX_FIELDS)

    def prefixes_of(self, batch: Batch, block_tokens: int) -> "array[int]":
        """Return the batch's compacted prefixes as an array of `Prefix` in calls.h."""
        spec, fields = self._spec, array("q")
        for prefix, rows in batch.prefix_rows.items():
            prefix.check_layer(spec.layer, spec.kv_heads)
            pool_shape, entries = (prefix.pool.shape[0], 2, block_tokens, spec.head_dim), prefix.pages.shape[0]
            tables = (
                checked_address(prefix.pool, pool_shape, spec.cache_dtype(self._dtype)),
                checked_address(prefix.pages, (entries,), torch.int32),
                checked_address(prefix.biases, (entries, block_tokens), torch.float32),
                checked_address(prefix.first_entries, (prefix.first_entries.shape[0],), torch.int32),
            )
            fields.extend((*tables, rows.ctypes.data, entries, len(rows)))
        return fields

    def address_of(self, pages: Tensor, block_tokens: int) -> int:
        spec, lanes = self._spec, self._target.lanes
        if block_tokens % lanes:
            raise ValueError(f"a page must hold a multiple of {lanes} tokens, not {block_tokens}")
        shape = (pages.shape[0], spec.kv_heads, 2, block_tokens, spec.head_dim)
        return checked_address(pages, shape, spec.cache_dtype(self._dtype))
