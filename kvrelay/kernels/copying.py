"""Copies scattered KV cache pages: to and from one contiguous buffer, or straight from another pool."""

import ctypes
from array import array
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

try:
    from kvrelay.kernels import _vector

    native_copy = _vector.copy if _vector.supported() else None
except ImportError:
    native_copy = None


class Region(NamedTuple):
    """The memory of one layer of a pool, which may be another process's."""

    address: int
    size: int


def check_copy(layers: Sequence[Tensor], blocks: Sequence[int], tokens: int, token_bytes: int, packed: Tensor) -> None:
    """Check a copy's bounds. The compiled copies take raw addresses, so a mistake could touch any memory."""
    count, _, _, block_tokens, _ = layers[0].shape
    in_range = min(blocks) >= 0 and max(blocks) < count and tokens <= len(blocks) * block_tokens
    if not (in_range and packed.is_contiguous() and packed.nbytes == token_bytes * tokens):
        raise ValueError(f"{packed.nbytes} bytes are not {tokens} tokens in blocks {blocks} of {len(layers)} layers")


def check_pool_copy(
    source: Sequence[Region], source_blocks: Sequence[int], layers: Sequence[Tensor], blocks: Sequence[int]
) -> None:
    count = min(region.size * len(layer) // layer.nbytes for region, layer in zip(source, layers, strict=True))
    in_range = min(*source_blocks, *blocks) >= 0 and max(source_blocks) < count and max(blocks) < len(layers[0])
    if not (in_range and len(source_blocks) == len(blocks)):
        raise ValueError(f"blocks {source_blocks} of {count} cannot be copied to blocks {blocks} of {len(layers[0])}")


class PageCopier:
    """A Copier for any device. It uses the compiled copy for host memory, and torch otherwise."""

    def __init__(self, layers: Sequence[Tensor]) -> None:
        self._layers = layers
        self._addresses = array("q", (layer.data_ptr() for layer in layers))
        self._page_bytes = array("q", (layer.stride(0) * layer.itemsize for layer in layers))
        self._offsets = array("q", accumulate(self._page_bytes, initial=0))
        self._blocks = min(map(len, layers), default=0)
        self.copies_from_pools = all(layer.is_cpu for layer in layers)

    def copy(self, layers: range, blocks: Sequence[int], tokens: int, packed: Tensor, unpack: bool) -> None:
        chosen = slice(layers.start, layers.stop)
        tensors = self._layers[chosen]
        block_bytes = sum(self._page_bytes[chosen])
        block_tokens = tensors[0].shape[3]
        check_copy(tensors, blocks, tokens, block_bytes // block_tokens, packed)
        full, rest = divmod(tokens, block_tokens)
        offset = full * block_bytes
        if full:
            self._copy_full(chosen, blocks[:full], packed[:offset], unpack)
        if not rest:
            return
        for layer in tensors:
            used = layer[blocks[full], :, :, :rest]
            part = packed[offset : offset + used.nbytes].view(used.dtype).view(used.shape)
            if unpack:
                used.copy_(part)
            else:
                part.copy_(used)
            offset += used.nbytes

    def copy_from_pool(self, source: Sequence[Region], source_blocks: Sequence[int], blocks: Sequence[int]) -> None:
        check_pool_copy(source, source_blocks, self._layers, blocks)
        _copy_pages((region.address for region in source), source_blocks, self._addresses, blocks, self._page_bytes)

    def write_block(self, block: int, content: NDArray[np.uint8]) -> None:
        layers = self._layers
        if not (native_copy and layers[0].is_cpu):
            self.copy(range(len(layers)), [block], layers[0].shape[3], torch.from_numpy(content), unpack=True)
            return
        # This skips the tables that `copy` builds, which take longer than copying a small block.
        if not (0 <= block < self._blocks and content.nbytes == self._offsets[-1] and content.flags.c_contiguous):
            raise ValueError(f"{content.nbytes} bytes are not block {block} of {self._blocks}")
        source, target = array("q", [content.ctypes.data]), array("q", [block])
        _copy_natively(self._offsets, source, self._addresses, target, self._page_bytes, source_in_bytes=True)

    def _copy_full(self, chosen: slice, blocks: Sequence[int], packed: Tensor, unpack: bool) -> None:
        page_bytes, tensors = self._page_bytes[chosen], self._layers[chosen]
        if native_copy and tensors[0].is_cpu and packed.is_cpu:
            starts = accumulate((size * len(blocks) for size in page_bytes), initial=packed.data_ptr())
            if unpack:
                _copy_pages(starts, range(len(blocks)), self._addresses[chosen], blocks, page_bytes)
            else:
                _copy_pages(self._addresses[chosen], blocks, starts, range(len(blocks)), page_bytes)
            return
        index = torch.tensor(blocks, device=tensors[0].device)
        for layer, part in zip(tensors, packed.split([size * len(blocks) for size in page_bytes]), strict=True):
            stored = layer.view(torch.uint8) if layer.itemsize == 1 else layer  # index_copy_ does not take FP8.
            pages = part.view(stored.dtype).view(len(blocks), *layer.shape[1:])
            if unpack:
                stored.index_copy_(0, index, pages.to(layer.device))
            else:
                pages.copy_(stored.index_select(0, index))


def _copy_pages(
    source_layers: Iterable[int],
    source_blocks: Sequence[int],
    layers: Iterable[int],
    blocks: Sequence[int],
    page_bytes: Sequence[int],
) -> None:
    """Copy whole pages in host memory. Each layer is given by its address."""
    if native_copy:
        source = array("q", source_layers), array("q", source_blocks)
        _copy_natively(*source, array("q", layers), array("q", blocks), array("q", page_bytes), source_in_bytes=False)
        return
    for source_layer, layer, size in zip(source_layers, layers, page_bytes, strict=False):
        for source_block, block in zip(source_blocks, blocks, strict=True):
            ctypes.memmove(layer + block * size, source_layer + source_block * size, size)


def _copy_natively(
    source_layers: "array[int]",
    source_blocks: "array[int]",
    layers: "array[int]",
    blocks: "array[int]",
    page_bytes: "array[int]",
    source_in_bytes: bool,
) -> None:
    """With `source_in_bytes`, each source block is a byte offset and not an index."""
    assert native_copy
    tables = (source_layers, source_blocks, layers, blocks, page_bytes)
    from_layers, from_blocks, to_layers, to_blocks, sizes = (table.buffer_info()[0] for table in tables)
    native_copy(from_layers, from_blocks, to_layers, to_blocks, sizes, len(page_bytes), len(blocks), source_in_bytes)
