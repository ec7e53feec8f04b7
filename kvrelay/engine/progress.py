"""Signals each layer of a step once its KV cache is written. A GPU writes it some time after the launch."""

from collections import deque
from collections.abc import Callable
from typing import Any

import torch

QUEUED_LAYERS = 2
"""This many launched layers keep a GPU busy while the host waits for the layer before them."""


class LayerProgress:
    def __init__(self, device: torch.device, on_written: Callable[[int], None]) -> None:
        self._runtime = torch.get_device_module(device)
        self._ahead = 0 if device.type == "cpu" else QUEUED_LAYERS
        self._on_written = on_written
        self._queued: deque[tuple[int, Any]] = deque()

    def queued(self, layer: int) -> None:
        """Record that the write of this layer's KV cache has been launched."""
        event = self._runtime.Event()
        event.record()
        self._queued.append((layer, event))
        self.catch_up(self._ahead)

    def catch_up(self, ahead: int = 0) -> None:
        """Wait for the launched layers and signal them, except for the last `ahead`."""
        while len(self._queued) > ahead:
            layer, event = self._queued.popleft()
            event.synchronize()
            self._on_written(layer)
