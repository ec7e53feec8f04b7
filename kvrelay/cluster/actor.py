"""The Ray actor around a worker. Ray places and watches it; requests and state go around Ray."""

import logging
import os
from dataclasses import dataclass

import ray
import torch

from kvrelay.cluster.cores import usable_cores
from kvrelay.cluster.loading import Share
from kvrelay.cluster.messages import WorkerInfo
from kvrelay.cluster.process import start_worker
from kvrelay.results import Role
from kvrelay.settings import Settings


@dataclass(frozen=True)
class Site:
    """Where Ray put an actor."""

    node_id: str
    cores: list[int]
    has_cuda: bool


class WorkerActor:
    def __init__(self, name: str, role: Role, environment: dict[str, str]) -> None:
        os.environ.update(environment)
        logging.basicConfig(format=f"{name}: %(message)s")
        self._name = name
        self._role: Role = role

    def site(self) -> Site:
        return Site(ray.get_runtime_context().get_node_id(), usable_cores(), torch.cuda.is_available())

    def start(self, settings: Settings, share: Share) -> WorkerInfo:
        self._worker, info = start_worker(self._name, self._role, settings, share, ray.util.get_node_ip_address())
        return info
