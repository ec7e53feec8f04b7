"""Host memory on huge pages. A decode step reads every weight, and TLB misses would slow that on small pages."""

import contextlib
import ctypes
import math
import mmap
import sys
import threading

import torch
from torch import Tensor

HUGE_PAGE_BYTES = 2 << 20
SLAB_BYTES = 256 << 20
ALIGNMENT = 4096


def huge_page_bytes(size: int) -> Tensor:
    """Return `size` zeroed bytes, aligned to a memory page."""
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # Linux may have been built without huge pages.
            memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8)


def release_freed_memory() -> None:
    """Give the heap's free pages back to the system. glibc keeps those that lie between allocations in use."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


class HugePageArena:
    """Allocates zeroed tensors from large slabs. The system commits their memory when it is first written."""

    def __init__(self) -> None:
        self._spare = torch.empty(0, dtype=torch.uint8)
        self._lock = threading.Lock()

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        with self._lock:
            if size > len(self._spare):
                self._spare = huge_page_bytes(max(size, SLAB_BYTES))
            tensor = self._spare[:size].view(dtype).view(shape)
            self._spare = self._spare[size + -size % ALIGNMENT :]
        return tensor
