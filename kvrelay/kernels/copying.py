"""Between scattered pages and one host buffer."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

try:
    from kvrelay.kernels import _vector

    copy_runs = _vector.copy
except ImportError:
    copy_runs = None  # type: ignore[assignment]


def copy_pages(layers: Sequence[Tensor], blocks: Sequence[int], packed: Tensor, unpack: bool) -> None:
    """`packed` is the bytes of `layer[blocks]` for each contiguous layer in turn. `unpack` copies from it."""
    page_bytes = np.array([layer.nbytes // len(layer) for layer in layers])
    in_range = min(blocks) >= 0 and max(blocks) < min(map(len, layers))
    if not (in_range and packed.is_contiguous() and packed.nbytes == page_bytes.sum() * len(blocks)):
        raise ValueError(f"{packed.nbytes} bytes are not blocks {blocks} of these {len(layers)} layers")
    if copy_runs is not None and layers[0].is_cpu:
        places = np.array([layer.data_ptr() for layer in layers])[:, None] + np.outer(page_bytes, blocks)
        sizes = np.repeat(page_bytes, len(blocks))
        copy_runs(places.ctypes.data, sizes.ctypes.data, len(sizes), packed.data_ptr(), unpack)
        return
    index = torch.tensor(blocks, device=layers[0].device)
    for layer, part in zip(layers, packed.split((page_bytes * len(blocks)).tolist()), strict=True):
        pages = part.view(layer.dtype).view(len(blocks), *layer.shape[1:])
        if unpack:
            layer.index_copy_(0, index, pages.to(layer.device))
        else:
            pages.copy_(layer.index_select(0, index))
