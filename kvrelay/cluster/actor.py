"""The Ray actor around one rank of a worker. Ray places, watches and restarts it; requests and state go around Ray."""

import logging
import os
import signal
from dataclasses import replace

import ray

from kvrelay.cluster.nodes import NodeInfo
from kvrelay.distributed.address import RankAddress
from kvrelay.results import Role
from kvrelay.settings import Settings
from kvrelay.worker.cores import usable_cores, usable_processors
from kvrelay.worker.resources import ResourceShare


class WorkerActor:
    """It is empty until it is started, after a restart too. Imports come late, to keep torch out of the controller."""

    def __init__(self, name: str, environment: dict[str, str], gpu_fraction: float) -> None:
        os.environ.update(environment)
        logging.basicConfig(format=f"{name}: %(message)s")
        import torch

        self._name = name
        node = ray.get_runtime_context().get_node_id()
        self._site = NodeInfo(
            node, usable_cores(), gpu_fraction, torch.cuda.is_available(), processors=usable_processors()
        )

    def report(self) -> NodeInfo:
        return (
            replace(self._site, info=self._worker.info) if self._site.share and not self._site.address else self._site
        )

    def start(
        self, role: Role, settings: Settings, share: ResourceShare, secret: bytes, addresses: list[RankAddress]
    ) -> NodeInfo:
        from kvrelay.worker.process import leave, start_worker

        self._worker = start_worker(
            self._name, role, settings, share, ray.util.get_node_ip_address(), secret, addresses
        )
        signal.signal(signal.SIGTERM, lambda *_: leave(self._worker))
        self._site = replace(self._site, share=share)
        return self.report()

    def follow(
        self, worker: str, rank: int, degree: int, settings: Settings, share: ResourceShare, secret: bytes
    ) -> NodeInfo:
        from kvrelay.models.tensor_parallel import TensorParallelGroup
        from kvrelay.worker.process import start_follower

        host = ray.util.get_node_ip_address()
        address, leave = start_follower(worker, TensorParallelGroup(rank, degree), settings, share, host, secret)
        signal.signal(signal.SIGTERM, lambda *_: leave())
        self._site = replace(self._site, share=share, address=address)
        return self._site
