"""The Ray actor that hosts one rank of a worker. Ray places and restarts it; requests and KV cache bypass Ray."""

import logging
import os
import signal
import threading
import time
from concurrent.futures import Future, wait
from dataclasses import replace
from typing import TYPE_CHECKING

import ray

from kvrelay.cluster.actor_monitor import START_TIMEOUT_S
from kvrelay.cluster.nodes import LoadProgress, NodeInfo
from kvrelay.collector import collector_paused
from kvrelay.distributed.address import RankAddress
from kvrelay.errors import SetupError
from kvrelay.results import Role
from kvrelay.settings import Settings
from kvrelay.worker.cores import usable_cores, usable_processors
from kvrelay.worker.resources import ResourceShare

if TYPE_CHECKING:
    from kvrelay.models.spec import ModelSpec
    from kvrelay.worker.worker import Worker

REPORT_WAIT_S = 0.5
"""While a worker starts, a report waits this long for it, so that the supervisor learns at once when it is up."""
QUIET_LOAD_S = 2.0
"""A load shows no progress until it has taken this long."""


class WorkerActor:
    """Idle until `start` or `follow` is called, also after a restart. Late imports keep torch out of the controller."""

    def __init__(self, name: str, environment: dict[str, str], gpu_fraction: float) -> None:
        os.environ.update(environment)
        logging.basicConfig(format=f"{name}: %(message)s")
        with collector_paused():  # These imports overlap with the server's own, which come before `start`.
            import torch

            import kvrelay.worker.process  # noqa: F401

        self._name = name
        self._starting: Future[Worker] | None = None
        self._progress: LoadProgress | None = None
        self._reading_since: float | None = None
        node_id = ray.get_runtime_context().get_node_id()
        has_cuda = torch.cuda.is_available()
        gpu_id = next(map(str, ray.get_gpu_ids()), None)
        self._node_info = NodeInfo(
            node_id, usable_cores(), gpu_fraction, has_cuda, processors=usable_processors(), gpu_id=gpu_id
        )

    def report(self) -> NodeInfo:
        """Raise the error that has stopped the worker from starting, if there is one."""
        if self._starting is None:
            return self._node_info
        if not wait([self._starting], REPORT_WAIT_S).done:
            if time.monotonic() > self._start_deadline:
                raise SetupError(f"it had not started after {START_TIMEOUT_S:g} s")
            return replace(self._node_info, loading=self._progress)
        from kvrelay.worker.process import drain_and_exit

        worker = self._starting.result()
        signal.signal(signal.SIGTERM, lambda *_: drain_and_exit(worker))  # Only the main thread may do this.
        return replace(self._node_info, info=worker.info)

    def start(
        self,
        role: Role,
        settings: Settings,
        share: ResourceShare,
        gpus: list[str],
        secret: bytes,
        addresses: list[RankAddress],
        spec: "ModelSpec | None",
    ) -> NodeInfo:
        """Start the worker on another thread, so that reports can show its progress."""
        from kvrelay.worker.process import start_worker

        _set_visible_gpus(gpus)
        host = ray.util.get_node_ip_address()
        starting: Future[Worker] = Future()
        self._starting = starting
        self._start_deadline = time.monotonic() + START_TIMEOUT_S

        def run() -> None:
            try:
                worker = start_worker(
                    self._name, role, settings, share, host, secret, addresses, spec, self._on_progress
                )
                starting.set_result(worker)
            except Exception as error:
                starting.set_exception(error)

        threading.Thread(target=run, name="starting", daemon=True).start()
        self._node_info = replace(self._node_info, share=share)
        return self.report()

    def follow(
        self,
        worker: str,
        rank: int,
        degree: int,
        settings: Settings,
        share: ResourceShare,
        gpus: list[str],
        secret: bytes,
        spec: "ModelSpec | None",
    ) -> NodeInfo:
        from kvrelay.models.tensor_parallel import TensorParallelGroup
        from kvrelay.worker.process import start_follower

        _set_visible_gpus(gpus)
        host = ray.util.get_node_ip_address()
        address, request_drain = start_follower(
            worker, TensorParallelGroup(rank, degree), settings, share, host, secret, spec
        )
        signal.signal(signal.SIGTERM, lambda *_: request_drain())
        self._node_info = replace(self._node_info, share=share, address=address)
        return self._node_info

    def _on_progress(self, done: int, total: int) -> None:
        self._reading_since = self._reading_since or time.monotonic()
        if time.monotonic() - self._reading_since > QUIET_LOAD_S:
            self._progress = LoadProgress(done, total)


def _set_visible_gpus(gpus: list[str]) -> None:
    """Call this before anything initializes CUDA. Ray sets the variable only when it creates the actor."""
    if gpus:
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
