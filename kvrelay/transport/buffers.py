"""Room for one payload and its stamp, on the host or on a worker's device."""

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
    """Beside a GPU it is pinned, so that the device reaches it directly. Otherwise it takes memory as it is used."""

    def __init__(self, size: int) -> None:
        self.size = size
        if torch.cuda.is_initialized() and size <= MAX_PAYLOAD_BYTES:
            self.bytes = torch.empty(size + STAMP_BYTES, dtype=torch.uint8, pin_memory=True)
        else:
            self.bytes = huge_page_bytes(size + STAMP_BYTES)
        self._array: Bytes = self.bytes.numpy()

    def get(self, start: int, count: int) -> Bytes:
        """The result may be a view."""
        return self._array[start : start + count]

    def put(self, start: int, content: Bytes) -> None:
        self._array[start : start + len(content)] = content


class DeviceBuffer:
    """UCX knows nothing of torch's streams, so each call has finished on the device when it returns."""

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
