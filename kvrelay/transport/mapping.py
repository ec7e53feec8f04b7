"""Maps the KV cache pool of a worker on the same host, so that a transfer is one copy from pool to pool.

A pool in host memory is mapped as shared memory, and one on a GPU through CUDA IPC.
"""

import ctypes
import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from itertools import accumulate
from typing import Any

import torch

from kvrelay.cache.keys import Form
from kvrelay.cache.pages import PageStore
from kvrelay.errors import LinkError
from kvrelay.kernels.copying import Region
from kvrelay.kernels.shared_memory import SharedMemory
from kvrelay.transport.wire import CUDA_HANDLE_BYTES, CUDA_IPC, SHARED_MEMORY, CudaPool, PoolHandle, SharedPool


def export_pool(pool: PageStore) -> PoolHandle:
    """Return what a peer needs to map the pool. Raise LinkError if it cannot be mapped."""
    layer_bytes = [layer.nbytes for layer in pool.layers]
    if pool.shared:
        return SharedPool(layer_bytes, pool.shared.name, os.getpid(), pool.shared.descriptor)
    if pool.device.type != "cuda":
        raise LinkError("the source's pool is not in shared memory; see its log")
    driver, runtime = _cuda()
    address = pool.layers[0].data_ptr()
    # torch may have cut the pool from a larger allocation, and a handle stands for a whole one.
    base, _ = _call(driver.cuMemGetAddressRange, address)
    [handle] = _call(runtime.cudaIpcGetMemHandle, int(base))
    return CudaPool(layer_bytes, ctypes.string_at(handle.getPtr(), CUDA_HANDLE_BYTES), address - int(base))


class MappedPools:
    """A peer's pools, for reading. Their memory stays allocated until `close`, even if the peer has died."""

    def __init__(self, handles: Mapping[Form, PoolHandle], device: torch.device) -> None:
        """`device` is that of the pools that will be copied to. Raise LinkError if one cannot be mapped."""
        if any(isinstance(handle, CudaPool) != (device.type == "cuda") for handle in handles.values()):
            raise LinkError("one pool is on a GPU, and the other in host memory")
        self.transport = CUDA_IPC if device.type == "cuda" else SHARED_MEMORY
        self.layers: dict[Form, list[Region]] = {}
        self._cuda_bases: dict[bytes, int] = {}
        """Two small pools may lie in one allocation, which CUDA maps only once."""
        with ExitStack() as self._mapping:
            for form, handle in handles.items():
                address = self._map_cuda(handle) if isinstance(handle, CudaPool) else self._map_shared(handle)
                sizes = handle.layer_bytes
                self.layers[form] = list(map(Region, accumulate(sizes, initial=address), sizes))
            self._mapping = self._mapping.pop_all()

    def close(self) -> None:
        self.layers = {}
        self._mapping.close()

    def _map_shared(self, handle: SharedPool) -> int:
        try:
            memory = SharedMemory.open(handle.name, handle.pid, handle.descriptor, "read")
        except OSError as error:
            raise LinkError(f"the source's shared memory cannot be opened: {error}") from error
        if sum(handle.layer_bytes) > len(memory.bytes):
            raise LinkError("the source's shared memory is smaller than its pool")
        self._mapping.callback(lambda: memory)  # The memory is unmapped when this last reference goes.
        return memory.bytes.data_ptr()

    def _map_cuda(self, handle: CudaPool) -> int:
        if handle.handle not in self._cuda_bases:
            _, runtime = _cuda()
            opaque = runtime.cudaIpcMemHandle_t()
            ctypes.memmove(opaque.getPtr(), handle.handle, CUDA_HANDLE_BYTES)
            [base] = _call(runtime.cudaIpcOpenMemHandle, opaque, runtime.cudaIpcMemLazyEnablePeerAccess)
            self._mapping.callback(runtime.cudaIpcCloseMemHandle, base)
            self._cuda_bases[handle.handle] = int(base)
        return self._cuda_bases[handle.handle] + handle.offset


def _cuda() -> tuple[Any, Any]:
    """Return CUDA's driver and runtime interfaces, with the GPU's context current on this thread."""
    try:
        from cuda.bindings import driver, runtime
    except ImportError as error:
        raise LinkError("CUDA IPC needs the package cuda-bindings") from error
    _call(runtime.cudaSetDevice, torch.cuda.current_device())
    return driver, runtime


def _call(function: Callable[..., Any], *arguments: object) -> list[Any]:
    try:
        status, *results = function(*arguments)
    except RuntimeError as error:  # The driver may be missing, or older than the bindings.
        raise LinkError(f"{function.__name__} failed: {error}") from error
    if status.value:
        raise LinkError(f"{function.__name__} failed with {status.name}")
    return list(results)
