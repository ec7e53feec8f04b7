"""How a worker's ranks find each other in torch.distributed: NCCL between GPUs, and gloo between CPUs."""

import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
from torch import distributed

from kvrelay.distributed.messages import StoreEntry
from kvrelay.models.tensor_parallel import TensorParallelGroup
from kvrelay.transport.interfaces import interface_of

PATIENCE = timedelta(minutes=10)
"""Ranks may be minutes apart while they compile kernels. It is the watchdog that finds a step which hangs."""


class SharedStore(distributed.Store):  # type: ignore[name-defined, misc]
    """Each rank has a copy, and what it sets goes to the others over the worker's own channels.

    torch's TCPStore would listen on every interface, and take entries from anyone.
    """

    def __init__(self, publish: Callable[[StoreEntry], None]) -> None:
        super().__init__()
        self._publish = publish
        self._entries: Any = distributed.HashStore()  # type: ignore[attr-defined]
        self._entries.set_timeout(PATIENCE)

    def take(self, put: StoreEntry) -> None:
        self._entries.set(put.key, put.value)

    def set(self, key: str, value: Any) -> None:
        self._entries.set(key, value)
        self._publish(StoreEntry(key, self.get(key)))

    def get(self, key: str) -> bytes:
        return bytes(self._entries.get(key))

    def wait(self, keys: list[str], timeout: timedelta = PATIENCE) -> None:
        self._entries.wait(keys, timeout)

    def check(self, keys: list[str]) -> bool:
        return bool(self._entries.check(keys))

    def clone(self) -> "SharedStore":
        return self


def meet(ranks: TensorParallelGroup, store: SharedStore, device: torch.device, host: str) -> None:
    """It blocks until all have come."""
    if interface := interface_of(host):  # or they would take whatever the host's name resolves to
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
    if device.type == "cuda":
        nccl: Any = distributed.ProcessGroupNCCL
        options = nccl.Options()
        options._timeout = PATIENCE  # as init_process_group sets it
        ranks.process_group = nccl(store, ranks.rank, ranks.degree, options)
    else:
        ranks.process_group = distributed.ProcessGroupGloo(store, ranks.rank, ranks.degree, PATIENCE)
    ranks.barrier(device)
