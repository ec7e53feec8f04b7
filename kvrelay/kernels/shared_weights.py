"""Keeps one copy of the weights for all of a host's workers.

Workers that load the same model prepare the same tensors in the same order. The first to reach a tensor appends it to a
segment of shared memory, and the others compare theirs with it. So a worker uses only bytes that are equal to its own,
and no worker has to wait for another to finish loading.
"""

import contextlib
import hashlib
import logging
import mmap
import os
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from kvrelay.kernels.shared_memory import SharedMemory, host_lock

log = logging.getLogger(__name__)

HEADER_BYTES = mmap.PAGESIZE
"""A segment starts with the offset at which its written tensors end."""
NAMING_BYTES, SAMPLES = 1 << 20, 256
COMPARED_BYTES = 4 << 20


class SharedWeights:
    """A worker passes each weight tensor through this object as it loads a model. It is not thread-safe."""

    def __init__(self, group: str) -> None:
        """The processes that give the same `group` share their weights."""
        self._group = group
        self._segment: SharedMemory | None = None
        self._checkpoint = b""
        self._offset = 0
        self._gave_up = False

    def begin_load(self, folder: Path) -> None:
        """Sample the checkpoint, so that two versions get two segments. One segment would keep both in memory."""
        digest = hashlib.sha256()
        for path in sorted(folder.glob("*.safetensors")):
            with contextlib.suppress(OSError), path.open("rb") as file:  # The load itself reports a bad file.
                for offset in range(0, size := path.stat().st_size, size // SAMPLES + 1):
                    digest.update(os.pread(file.fileno(), mmap.PAGESIZE, offset))
        self._checkpoint = digest.digest()

    def end_load(self) -> None:
        """Put later tensors in a new segment, so that these are freed once no worker has this version."""
        self._segment, self._gave_up = None, False

    def share(self, tensor: Tensor) -> Tensor:
        """Return an equal tensor in shared memory. A write to it changes only this process's copy."""
        if self._gave_up or not tensor.numel():
            return tensor
        content = tensor.reshape(-1).view(torch.uint8)
        tried = []  # A segment that is still open here is not found again.
        try:
            while (shared := self._find_or_append(content)) is None:
                tried.append(self._segment)
                self._segment, self._offset = self._open_segment(content), HEADER_BYTES
        except OSError as error:
            log.warning("This worker keeps its own copy of the weights: %s", error)
            self._gave_up = True
            return tensor
        return shared.view(tensor.dtype).view(tensor.shape)

    def _open_segment(self, first: Tensor) -> SharedMemory:
        """A segment is named after its checkpoint and first tensor. It takes memory only as it fills."""
        digest = hashlib.sha256(self._checkpoint + first[:NAMING_BYTES].numpy().tobytes()).hexdigest()[:16]
        size = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
        return SharedMemory.find_or_create(f"kvrelay-weights-{self._group}-{digest}", size, "copy-on-write")

    def _find_or_append(self, content: Tensor) -> Tensor | None:
        """Return the segment's next tensor, or None if another worker has put a different one there."""
        segment, start, end = self._segment, self._offset, self._offset + len(content)
        if segment is None:
            return None
        with host_lock(segment.name):
            written = int(segment.bytes[:8].view(torch.int64))
            if written <= start:
                segment.commit(start, end)
                segment.write(start, content)
                segment.write(0, torch.tensor([end]).view(torch.uint8))
        shared = segment.bytes[start:end]
        if written > start and not (written >= end and _are_equal(shared, content)):
            return None
        self._offset = end + -end % mmap.PAGESIZE
        return shared


def _are_equal(first: Tensor, second: Tensor) -> bool:
    return all(map(np.array_equal, first.split(COMPARED_BYTES), second.split(COMPARED_BYTES)))
