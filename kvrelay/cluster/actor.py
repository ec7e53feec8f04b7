"""The Ray actor that hosts one rank of a worker. Ray places and restarts it; requests and KV cache bypass Ray."""

import logging
import os
import signal
from dataclasses import replace
from typing import TYPE_CHECKING

import ray

from kvrelay.cluster.nodes import NodeInfo
from kvrelay.collector import collector_paused
from kvrelay.distributed.address import RankAddress
from kvrelay.results import Role
from kvrelay.settings import Settings
from kvrelay.worker.cores import usable_cores, usable_processors
from kvrelay.worker.resources import ResourceShare

if TYPE_CHECKING:
    from kvrelay.models.spec import ModelSpec


class WorkerActor:
    """Idle until `start` or `follow` is called, also after a restart. Late imports keep torch out of the controller."""

    def __init__(self, name: str, environment: dict[str, str], gpu_fraction: float) -> None:
        os.environ.update(environment)
        logging.basicConfig(format=f"{name}: %(message)s")
        with collector_paused():  # These imports overlap with the server's own, which come before `start`.
            import torch

            import kvrelay.worker.process  # noqa: F401

        self._name = name
        node_id = ray.get_runtime_context().get_node_id()
        has_cuda = torch.cuda.is_available()
        gpu_id = next(map(str, ray.get_gpu_ids()), None)
        self._node_info = NodeInfo(
            node_id, usable_cores(), gpu_fraction, has_cuda, processors=usable_processors(), gpu_id=gpu_id
        )

    def report(self) -> NodeInfo:
        is_started_leader = self._node_info.share and not self._node_info.address
        return replace(self._node_info, info=self._worker.info) if is_started_leader else self._node_info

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
        from kvrelay.worker.process import drain_and_exit, start_worker

        _set_visible_gpus(gpus)
        host = ray.util.get_node_ip_address()
        self._worker = start_worker(self._name, role, settings, share, host, secret, addresses, spec)
        signal.signal(signal.SIGTERM, lambda *_: drain_and_exit(self._worker))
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
    ) -> NodeInfo:
        from kvrelay.models.tensor_parallel import TensorParallelGroup
        from kvrelay.worker.process import start_follower

        _set_visible_gpus(gpus)
        host = ray.util.get_node_ip_address()
        address, request_drain = start_follower(
            worker, TensorParallelGroup(rank, degree), settings, share, host, secret
        )
        signal.signal(signal.SIGTERM, lambda *_: request_drain())
        self._node_info = replace(self._node_info, share=share, address=address)
        return self._node_info


def _set_visible_gpus(gpus: list[str]) -> None:
    """Call this before anything initializes CUDA. Ray sets the variable only when it creates the actor."""
    if gpus:
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
