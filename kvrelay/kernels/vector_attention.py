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

MAX_HEAD_DIM = 576
PREFIX_FIELDS = 7


def attention_fields(spec: AttentionSpec) -> tuple[object, ...]:
    """Return a layer's part of AttentionCall. The spec's tensors must be float32, and must outlive the result."""
    sinks = 0 if spec.sinks is None else checked_address(spec.sinks, (spec.heads,), torch.float32)
    shape = (spec.heads, spec.kv_heads, spec.head_dim, spec.window or 0, spec.fp8_cache, spec.layer, spec.gated)
    return (*shape, sinks, spec.scale, norm_fields(spec.query_norm), norm_fields(spec.key_norm))


def batch_fields(batch: Batch, rotatable: int, prefixes: "array[int]") -> tuple[int, ...]:
    """Return a batch's part of AttentionCall, which is valid while `batch` and `prefixes` live."""
    if (rotated := 2 * batch.cos.shape[1]) > rotatable:
        raise ValueError(f"RoPE cannot rotate {rotated} values in a head of {rotatable}")
    return (*batch.addresses, prefixes.buffer_info()[0], len(prefixes) // PREFIX_FIELDS)


def check_block_tokens(block_tokens: int, target: Target) -> None:
    if block_tokens % target.lanes:
        raise ValueError(f"a page must hold a multiple of {target.lanes} tokens, not {block_tokens}")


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
        self.fields = attention_fields(spec)

    def store(self, qkv: Tensor, batch: Batch, pages: Tensor) -> None:
        tensors = self._tensors(qkv, 2 * self._spec.kv_heads, batch, pages)
        _vector.store(self._target.fields, self.fields, self.tables_of(batch, array("q")), *tensors, 0)

    def attend(self, qkv: Tensor, batch: Batch, pages: Tensor) -> Tensor:
        spec = self._spec
        y = torch.empty(batch.rows, spec.heads * spec.head_dim, dtype=self._dtype)
        tensors = self._tensors(qkv, 2 * spec.heads if spec.gated else spec.heads, batch, pages)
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
        return batch_fields(batch, self._spec.head_dim, prefixes)

    def prefixes_of(self, batch: Batch, block_tokens: int) -> "array[int]":
        """Return the batch's compacted prefixes as an array of `Prefix` in attention_calls.h."""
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
        spec = self._spec
        check_block_tokens(block_tokens, self._target)
        shape = (pages.shape[0], spec.kv_heads, 2, block_tokens, spec.head_dim)
        return checked_address(pages, shape, spec.cache_dtype(self._dtype))
