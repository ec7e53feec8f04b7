"""The Ray actors of one worker: one for each rank, which are placed together and restart together."""

import contextlib
from dataclasses import replace
from functools import partial
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from kvrelay.cluster.actor import WorkerActor
from kvrelay.cluster.actor_monitor import ActorMonitor
from kvrelay.cluster.nodes import NodeInfo, role_resource
from kvrelay.protocol.messages import WorkerInfo
from kvrelay.results import Role
from kvrelay.settings import Settings
from kvrelay.worker.resources import ResourceShare

TOKEN_CPU = 0.01
"""A placement group's bundle cannot be empty."""


class WorkerGroup:
    def __init__(self, name: str, role: Role, settings: Settings, environment: dict[str, str], gpus: float) -> None:
        """`gpus` are each rank's."""
        self.name = name
        self.role = role
        """The last that it was seen in, and so the one in which it restarts."""
        self._settings = settings
        self._environment = environment
        self._gpus = gpus
        self._resources = {role_resource(role): 1.0} if settings.by_role else {}
        degree = settings.degree(role)
        self._group = self._placement_group(degree) if degree > 1 else None
        names = [name, *(f"{name}-rank-{rank}" for rank in range(1, degree))]
        self.watches: list[ActorMonitor[NodeInfo]] = [
            ActorMonitor(own, partial(self._actor, own, r)) for r, own in enumerate(names)
        ]

    @property
    def info(self) -> WorkerInfo | None:
        return site.info if (site := self.watches[0].report) else None

    @property
    def placed(self) -> bool:
        return all(watch.report for watch in self.watches)

    @property
    def problem(self) -> str | None:
        return next((watch.problem for watch in self.watches if watch.problem), None)

    def collect(self) -> None:
        """The others cannot always tell that a rank is lost, as when its host has lost power."""
        started = list(filter(_has_started, self.watches))
        for watch in self.watches:
            watch.collect()
        if not all(map(_has_started, started)):
            for watch in filter(_has_started, started):
                watch.restart()
        if self.info:
            self.role = self.info.role
            for watch in self.watches:
                watch.problem = None

    def due_to_start(self) -> list[ActorMonitor[NodeInfo]]:
        """Followers first, since the leader is told where they wait."""
        leader, *followers = self.watches
        due = [leader] if all(watch.report and watch.report.address for watch in followers) else followers
        return [watch for watch in due if self.placed and watch.call is None and not _has_started(watch)]

    def start(self, watch: ActorMonitor[NodeInfo], share: ResourceShare, secret: bytes) -> None:
        assert watch.report
        watch.report = replace(watch.report, share=share)
        if rank := self.watches.index(watch):
            watch.begin("follow", self.name, rank, len(self.watches), self._settings, share, secret)
        else:
            addresses = [other.report and other.report.address for other in self.watches[1:]]
            watch.begin("start", self.role, self._settings, share, secret, addresses)

    def _placement_group(self, degree: int) -> PlacementGroup:
        bundle = (self._resources or {"CPU": TOKEN_CPU}) | ({"GPU": self._gpus} if self._gpus else {})
        lifetime = "detached" if self._settings.detach else None
        return _find_group(self.name) or ray.util.placement_group([bundle] * degree, "PACK", self.name, lifetime)

    def _actor(self, name: str, rank: int) -> Any:
        actor: Any = ray.remote(WorkerActor)
        return actor.options(
            name=name,
            get_if_exists=True,
            lifetime="detached" if self._settings.detach else None,
            max_restarts=-1,
            num_cpus=0,  # a machine's cores are divided among however many ranks land on it
            num_gpus=self._gpus,
            resources=self._resources,
            scheduling_strategy=PlacementGroupSchedulingStrategy(self._group, rank) if self._group else "SPREAD",
        ).remote(name, self._environment, self._gpus)


def free_place(worker: str) -> None:
    """Give back what Ray has set aside for the worker's ranks, if anything."""
    if group := _find_group(worker):
        ray.util.remove_placement_group(group)


def _has_started(watch: ActorMonitor[NodeInfo]) -> bool:
    return bool(watch.report and watch.report.share)


def _find_group(name: str) -> PlacementGroup | None:
    with contextlib.suppress(ValueError):
        group: PlacementGroup = ray.util.get_placement_group(name)
        return group
    return None
