"""Host memory on huge pages. A decode step reads every weight, and small pages slow that by missing the TLB."""

import contextlib
import math
import mmap
import sys

import torch
from torch import Tensor

SLAB_BYTES = 256 << 20
ALIGNMENT = 4096


class HugePageArena:
    """Hands out zeroed tensors that lie one after another. Memory is taken from the system when first written."""

    def __init__(self) -> None:
        self._spare = torch.empty(0, dtype=torch.uint8)

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size > len(self._spare):
            slab = mmap.mmap(-1, max(size, SLAB_BYTES), flags=mmap.MAP_PRIVATE)
            if sys.platform == "linux":
                with contextlib.suppress(OSError):  # a kernel built without huge pages
                    slab.madvise(mmap.MADV_HUGEPAGE)
            self._spare = torch.frombuffer(slab, dtype=torch.uint8)
        tensor = self._spare[:size].view(dtype).view(shape)
        self._spare = self._spare[size + -size % ALIGNMENT :]
        return tensor
