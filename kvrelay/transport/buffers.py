"""Buffers that hold one payload and its stamp (see `StampedPipe`), in host or GPU memory."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvrelay.kernels.interface import Kernels
from kvrelay.kernels.memory import huge_page_bytes
from kvrelay.transport.wire import MAX_PAYLOAD_BYTES

Bytes = NDArray[np.uint8]

STAMP_BYTES = 8


class HostBuffer:
    """Host memory. It is pinned if a GPU is in use, for direct copies. Otherwise it is allocated as it is touched."""

    def __init__(self, size: int) -> None:
        self.size = size
        if torch.cuda.is_initialized() and size <= MAX_PAYLOAD_BYTES:
            self.bytes = torch.empty(size + STAMP_BYTES, dtype=torch.uint8, pin_memory=True)
        else:
            self.bytes = huge_page_bytes(size + STAMP_BYTES)
        self._array: Bytes = self.bytes.numpy()

    def get(self, start: int, count: int) -> Bytes:
        """Return a view, not a copy."""
        return self._array[start : start + count]

    def put(self, start: int, content: Bytes) -> None:
        self._array[start : start + len(content)] = content


class DeviceBuffer:
    """GPU memory. UCX does not know about CUDA streams, so each method waits until the GPU has finished its copy."""

    def __init__(self, size: int, kernels: Kernels) -> None:
        self.size = size
        self._copy_stream = kernels.copy_stream
        with self._copy_stream():
            self.bytes: Tensor = torch.zeros(size + STAMP_BYTES, dtype=torch.uint8, device=kernels.device)

    def get(self, start: int, count: int) -> Bytes:
        with self._copy_stream():
            return self.bytes[start : start + count].to("cpu", copy=True).numpy()

    def put(self, start: int, content: Bytes) -> None:
        with self._copy_stream():
            self.bytes[start : start + len(content)].copy_(torch.from_numpy(content))


Buffer = HostBuffer | DeviceBuffer
