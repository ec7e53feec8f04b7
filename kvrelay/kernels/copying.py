"""Gathers scattered KV cache pages into one contiguous host buffer, and scatters them back."""

from array import array
from collections.abc import Sequence

import torch
from torch import Tensor

try:
    from kvrelay.kernels import _vector

    native_copy = _vector.copy if _vector.supported() else None
except ImportError:
    native_copy = None


def check_copy(layers: Sequence[Tensor], blocks: Sequence[int], tokens: int, token_bytes: int, packed: Tensor) -> None:
    """Check a copy's bounds. The compiled copies take raw addresses, so a mistake could touch any memory."""
    count, _, _, block_tokens, _ = layers[0].shape
    in_range = min(blocks) >= 0 and max(blocks) < count and tokens <= len(blocks) * block_tokens
    if not (in_range and packed.is_contiguous() and packed.nbytes == token_bytes * tokens):
        raise ValueError(f"{packed.nbytes} bytes are not {tokens} tokens in blocks {blocks} of {len(layers)} layers")


class PageCopier:
    """A Copier for any device. It uses the compiled copy for host memory, and torch otherwise."""

    def __init__(self, layers: Sequence[Tensor]) -> None:
        self._layers = layers
        self._addresses = array("q", (layer.data_ptr() for layer in layers))
        self._page_bytes = array("q", (layer.stride(0) * layer.itemsize for layer in layers))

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

    def _copy_full(self, chosen: slice, blocks: Sequence[int], packed: Tensor, unpack: bool) -> None:
        page_bytes, tensors = self._page_bytes[chosen], self._layers[chosen]
        if native_copy and tensors[0].is_cpu:
            addresses = self._addresses[chosen]
            block_ids = array("q", blocks)
            sizes = page_bytes.buffer_info()
            native_copy(addresses.buffer_info()[0], *sizes, *block_ids.buffer_info(), packed.data_ptr(), unpack)
            return
        index = torch.tensor(blocks, device=tensors[0].device)
        for layer, part in zip(tensors, packed.split([size * len(blocks) for size in page_bytes]), strict=True):
            pages = part.view(layer.dtype).view(len(blocks), *layer.shape[1:])
            if unpack:
                layer.index_copy_(0, index, pages.to(layer.device))
            else:
                pages.copy_(layer.index_select(0, index))
