"""Sends and receives payloads over UCX, through the ucxx library."""

import asyncio
import ctypes
import logging
import os
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from kvrelay.errors import LinkError, SetupError
from kvrelay.results import Requirement
from kvrelay.transport.interfaces import interface_of
from kvrelay.transport.rdma import INSTALL_ADVICE, adapter_ports, is_rdma, loaded_library, rails_per_transfer

log = logging.getLogger(__name__)

# UCX reads these when it is imported. Anything that the operator has set is left alone.
DEFAULT_ENVIRONMENT = {
    "UCX_MM_ERROR_HANDLING": "y",  # Without it, endpoints that handle errors may not use shared memory.
    # Shared memory uses a ring of large segments that fits in the CPU cache. A segment of 64K breaks UCX.
    "UCX_POSIX_SEG_SIZE": "60K",
    "UCX_POSIX_FIFO_SIZE": "64",
    "UCX_POSIX_FIFO_RELEASE_FACTOR": "0.1",
    "UCX_POSIX_RX_BUFS_GROW": "128",  # This takes 8 MiB of /dev/shm instead of 30. Docker gives a container 64.
    "UCX_KEEPALIVE_INTERVAL": "1s",
    "UCX_TCP_TX_SEG_SIZE": "256K",
    "UCX_TCP_RX_SEG_SIZE": "256K",
    "UCX_DEBUG_SIGNO": "0",  # This keeps UCX from handling SIGHUP.
    "UCX_WARN_UNUSED_ENV_VARS": "n",
}
IDLE_WAKEUP_MS = 50


class Ucx:
    """The process's one UCX worker. Create it on the event loop that will use it."""

    def __init__(self, host: str, required: Requirement | None = None) -> None:
        if not threading.current_thread().daemon:  # ucxx starts a thread that never ends and inherits this flag.
            raise RuntimeError("UCX must start on a daemon thread, or the process could never exit")
        for name, value in DEFAULT_ENVIRONMENT.items():
            os.environ.setdefault(name, value)
        # By default UCX listens on every interface, and may pick one that cannot reach the peer.
        devices = [interface_of(host) or "all", *adapter_ports()]
        self.devices = os.environ.setdefault("UCX_NET_DEVICES", ",".join(devices))
        # System V segments get mode 660, which lets the whole group read the KV cache. POSIX segments get 600.
        # When RDMA is required, workers on one machine must not go around the adapter through shared memory.
        os.environ.setdefault("UCX_TLS", "^sm" if required == "rdma" else "^sysv")
        # Importing ucxx would otherwise set this to 1, however many adapters there are.
        os.environ.setdefault("UCX_MAX_RNDV_RAILS", str(rails_per_transfer()))

        import ucxx

        self._ucxx = ucxx
        ucxx.init(progress_mode="thread", enable_python_future=True)  # Every other mode busy-waits on a core.
        # By default ucxx wakes its progress thread every millisecond, for 4% of a core. Traffic wakes it anyway.
        worker = ucxx.core._get_ctx().worker
        worker.stop_progress_thread()
        earlier = _thread_ids()
        worker.start_progress_thread(polling_mode=False, epoll_timeout=IDLE_WAKEUP_MS)
        self._progress_thread = min(_thread_ids() - earlier)
        self.address = bytes(ucxx.get_worker_address().tobytes())
        self.version = ".".join(map(str, ucxx.get_ucx_version()))
        self.transports: list[str] = sorted(ucxx.get_active_transports())

    @property
    def reaches_gpu(self) -> bool:
        return "cuda_copy" in self.transports

    def register(self, address: int, size: int) -> None:
        """Register memory with the adapters for good, so that no transfer has to wait for a part to be registered."""
        address_and_length = 0b11
        parameters, handle = _MapParameters(address_and_length, address, size), ctypes.c_void_p()
        context = ctypes.c_void_p(self._ucxx.core._get_ctx().context.handle)
        if ctypes.CDLL("libucp.so.0").ucp_mem_map(context, ctypes.byref(parameters), ctypes.byref(handle)):
            log.warning("UCX cannot register the KV cache pool, which slows RDMA. Is `ulimit -l` unlimited?")

    async def pipe(self, address: bytes, tag: int) -> "UcxPipe":
        """Open a pipe. Both ends call this with the same tag, because a UCX listener would bind every interface."""
        errors = self._ucxx.exceptions.UCXError
        try:
            endpoint = await self._ucxx.create_endpoint_from_worker_address(
                self._ucxx.get_ucx_address_from_buffer(address), endpoint_error_handling=True
            )
        except errors as error:
            raise LinkError(f"UCX cannot reach the peer: {error}") from error
        return UcxPipe(endpoint, tag, errors, self._progress_thread, self.reaches_gpu)


def open_ucx(host: str, required: Requirement | None = None) -> Ucx | None:
    """Start UCX, or warn and return None if it is unusable. Raise SetupError if `required` cannot be met."""
    try:
        ucx = Ucx(host, required)
    except Exception as error:  # A module or a library may be missing, or no device may be usable.
        if required:
            raise SetupError(f"--require-transport is {required}, but UCX is not usable: {error!r}") from error
        log.warning("UCX is not usable, so KV cache will travel over TCP, which is slower: %r", error)
        return None
    if required == "rdma" and not any(is_rdma(f"ucx/{transport}") for transport in ucx.transports):
        cause = f"It found no working adapter among {ucx.devices}" if loaded_library("libuct_ib") else INSTALL_ADVICE
        raise SetupError(f"--require-transport is rdma, but UCX has only {', '.join(ucx.transports)}. {cause}")
    return ucx


class UcxPipe:
    def __init__(self, endpoint: Any, tag: int, errors: type[Exception], progress_thread: int, gpu: bool) -> None:
        self._endpoint = endpoint
        self._tag = tag
        self._errors = errors
        self._progress_clock = ~progress_thread << 3 | 6  # This is Linux's id for a thread's CPU clock.
        lanes = _lanes(endpoint.ucp_endpoint)
        self.name = f"ucx/{lanes[0]}"
        # Over TCP, UCX would stage GPU memory through the host one segment at a time, so we stage it whole.
        self.takes_device_memory = gpu and (lanes[0] != "tcp" or "cuda_ipc" in lanes)

    async def send(self, buffer: Tensor) -> None:
        await self._transfer(self._endpoint.send, buffer, self._tag)

    async def receive(self, buffer: Tensor) -> None:
        await self._transfer(self._endpoint.recv, buffer, self._tag)

    async def send_all(self, messages: Sequence[Tensor]) -> None:
        await self._transfer_all(self._endpoint.send, messages)

    async def receive_all(self, messages: Sequence[Tensor]) -> None:
        await self._transfer_all(self._endpoint.recv, messages)

    def close(self) -> None:
        """Abort the endpoint.

        Cancelling a task does not stop the receive that it awaits, and even this may not. Where two workers have
        several links, UCX may carry one's messages on another's endpoint. Such a receive ends only when its sender
        finishes or dies.
        """
        self._endpoint.abort()

    def processor_s(self) -> float:
        try:
            return time.thread_time() + time.clock_gettime(self._progress_clock)
        except OSError:  # Some sandboxes let a thread read only its own clock.
            return time.thread_time()

    async def _transfer_all(self, operation: Any, messages: Sequence[Tensor]) -> None:
        """A pool has no room for a stamp, so each message's size is in its tag. A short one then matches no receive."""
        transfers = [self._transfer(operation, message, self._tag ^ len(message)) for message in messages]
        if error := next(filter(None, await asyncio.gather(*transfers, return_exceptions=True)), None):
            raise error

    async def _transfer(self, operation: Any, buffer: Tensor, tag: int) -> None:
        if self._endpoint.closed:
            raise LinkError("the UCX endpoint is closed")
        try:
            await operation(buffer.numpy() if buffer.is_cpu else buffer, tag=tag, force_tag=True)
        except self._errors as error:
            raise LinkError(f"UCX failed: {error}") from error


def _thread_ids() -> set[int]:
    return {int(thread.name) for thread in Path("/proc/self/task").iterdir()}


class _MapParameters(ctypes.Structure):
    """The start of UCX's `ucp_mem_map_params_t`. UCX reads only the fields that the mask names."""

    _fields_ = (("field_mask", ctypes.c_uint64), ("address", ctypes.c_void_p), ("length", ctypes.c_size_t))


class _Lane(ctypes.Structure):
    _fields_ = (("transport", ctypes.c_char_p), ("device", ctypes.c_char_p))


class _EndpointAttributes(ctypes.Structure):
    """UCX's `ucp_ep_attr_t`, with the fields of its `ucp_transports_t` inlined."""

    _fields_ = (
        ("field_mask", ctypes.c_uint64),
        ("name", ctypes.c_char * 32),
        ("socket_addresses", ctypes.c_uint64 * 32),
        ("lanes", ctypes.POINTER(_Lane)),
        ("lane_count", ctypes.c_uint),
        ("lane_size", ctypes.c_size_t),
        ("user_data", ctypes.c_void_p),
    )


def _lanes(endpoint: int) -> list[str]:
    """Return the transports that UCX chose for an endpoint. ucxx can only list those that are available."""
    want_transports = 1 << 3
    lanes = (_Lane * 16)()
    attributes = _EndpointAttributes(
        field_mask=want_transports, lanes=lanes, lane_count=len(lanes), lane_size=ctypes.sizeof(_Lane)
    )
    status = ctypes.CDLL("libucp.so.0").ucp_ep_query(ctypes.c_void_p(endpoint), ctypes.byref(attributes))
    return [lane.transport.decode() for lane in lanes[: attributes.lane_count] if status == 0] or ["unknown"]
