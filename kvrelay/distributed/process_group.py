"""Sets up a worker's torch.distributed process group, with NCCL between GPUs and gloo between CPUs."""

import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
from torch import distributed

from kvrelay.distributed.messages import StoreEntry
from kvrelay.models.tensor_parallel import TensorParallelGroup
from kvrelay.transport.interfaces import interface_of

COLLECTIVE_TIMEOUT = timedelta(minutes=10)
"""Ranks may be minutes apart while they compile kernels. The watchdog, not this timeout, detects a hung step."""


class RendezvousStore(distributed.Store):  # type: ignore[name-defined, misc]
    """A key-value store that each rank holds a copy of. Entries reach the others over the worker's own channels.

    torch's TCPStore would listen on every interface, and take entries from anyone.
    """

    def __init__(self, publish: Callable[[StoreEntry], object]) -> None:
        super().__init__()
        self._publish = publish
        self._entries: Any = distributed.HashStore()  # type: ignore[attr-defined]
        self._entries.set_timeout(COLLECTIVE_TIMEOUT)

    def receive(self, entry: StoreEntry) -> None:
        self._entries.set(entry.key, entry.value)

    def set(self, key: str, value: Any) -> None:
        self._entries.set(key, value)
        self._publish(StoreEntry(key, self.get(key)))

    def get(self, key: str) -> bytes:
        return bytes(self._entries.get(key))

    def wait(self, keys: list[str], timeout: timedelta = COLLECTIVE_TIMEOUT) -> None:
        self._entries.wait(keys, timeout)

    def check(self, keys: list[str]) -> bool:
        return bool(self._entries.check(keys))

    def clone(self) -> "RendezvousStore":
        return self


def init_process_group(ranks: TensorParallelGroup, store: RendezvousStore, device: torch.device, host: str) -> None:
    """Set `ranks.process_group`, and block until every rank has joined it."""
    if interface := interface_of(host):  # By default, gloo and NCCL use whatever the host name resolves to.
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
    if device.type == "cuda":
        nccl: Any = distributed.ProcessGroupNCCL
        options = nccl.Options()
        options._timeout = COLLECTIVE_TIMEOUT  # torch's own init_process_group sets this attribute too.
        ranks.process_group = nccl(store, ranks.rank, ranks.degree, options)
    else:
        ranks.process_group = distributed.ProcessGroupGloo(store, ranks.rank, ranks.degree, COLLECTIVE_TIMEOUT)
    ranks.barrier(device)
