"""The Ray actors of one worker: one for each rank, which are placed together and restart together."""

import contextlib
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, cast

import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from kvrelay.cluster.actor import WorkerActor
from kvrelay.cluster.actor_monitor import ActorMonitor
from kvrelay.cluster.nodes import LoadProgress, NodeInfo, role_resource, visible_gpus
from kvrelay.protocol.messages import WorkerInfo
from kvrelay.results import Role
from kvrelay.settings import Settings
from kvrelay.worker.resources import ResourceShare

if TYPE_CHECKING:
    from kvrelay.models.spec import ModelSpec

PLACEHOLDER_CPU = 0.01
"""A placement group's bundle cannot be empty."""
CUDA_UNINITIALIZED = {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
"""With this, `torch.cuda.is_available` does not initialize CUDA, so a rank can still change its visible devices."""
RankMonitor = ActorMonitor[NodeInfo]


class WorkerGroup:
    def __init__(self, name: str, role: Role, settings: Settings, environment: dict[str, str], gpus: float) -> None:
        """`gpus` is the number of GPUs for each rank, and may be a fraction."""
        self.name = name
        self.role = role
        """The role that the worker last reported. It restarts in this role."""
        self._settings = settings
        self._gpus = gpus
        self._resources = {role_resource(role): 1.0} if settings.by_role else {}
        degree = settings.degree(role)
        self._environment = environment | CUDA_UNINITIALIZED if degree > 1 else environment
        self._group = self._placement_group(degree) if degree > 1 else None
        names = [name, *(f"{name}-rank-{rank}" for rank in range(1, degree))]
        self.monitors = [RankMonitor(actor, partial(self._actor, actor, rank)) for rank, actor in enumerate(names)]

    @property
    def info(self) -> WorkerInfo | None:
        return report.info if (report := self.monitors[0].report) else None

    @property
    def loading(self) -> LoadProgress | None:
        return report.loading if (report := self.monitors[0].report) else None

    @property
    def placed(self) -> bool:
        return all(monitor.report for monitor in self.monitors)

    @property
    def problem(self) -> str | None:
        return next((monitor.problem for monitor in self.monitors if monitor.problem), None)

    def collect(self) -> None:
        """Read the ranks' reports. If one is lost, restart the others, which may not notice a host that lost power."""
        started = list(filter(_has_started, self.monitors))
        for monitor in self.monitors:
            monitor.collect()
        if not all(map(_has_started, started)):
            for monitor in filter(_has_started, started):
                monitor.restart()
        if self.info:
            self.role = self.info.role
            for monitor in self.monitors:
                monitor.problem = None

    def due_to_start(self) -> list[RankMonitor]:
        """Return the ranks to start now. Followers start first, because the leader needs their addresses."""
        leader, *followers = self.monitors
        due = [leader] if all(monitor.report and monitor.report.address for monitor in followers) else followers
        idle = [monitor for monitor in due if monitor.pending_call is None and not _has_started(monitor)]
        return idle if self.placed else []

    def start(self, monitor: RankMonitor, share: ResourceShare, secret: bytes, spec: "ModelSpec | None") -> None:
        assert monitor.report
        monitor.report = replace(monitor.report, share=share)
        gpus = visible_gpus(monitor.report, [other.report for other in self.monitors if other.report])
        if rank := self.monitors.index(monitor):
            monitor.submit("follow", self.name, rank, len(self.monitors), self._settings, share, gpus, secret, spec)
        else:
            addresses = [other.report and other.report.address for other in self.monitors[1:]]
            monitor.submit("start", self.role, self._settings, share, gpus, secret, addresses, spec)

    def _placement_group(self, degree: int) -> PlacementGroup:
        bundle = (self._resources or {"CPU": PLACEHOLDER_CPU}) | ({"GPU": self._gpus} if self._gpus else {})
        lifetime = "detached" if self._settings.detach else None
        return _find_group(self.name) or ray.util.placement_group([bundle] * degree, "PACK", self.name, lifetime)

    def _actor(self, name: str, rank: int) -> Any:
        actor: Any = ray.remote(WorkerActor)
        return actor.options(
            name=name,
            get_if_exists=True,
            lifetime="detached" if self._settings.detach else None,
            max_restarts=-1,
            num_cpus=0,  # A node's cores are divided among however many ranks land on it.
            num_gpus=self._gpus,
            resources=self._resources,
            scheduling_strategy=PlacementGroupSchedulingStrategy(self._group, rank) if self._group else "SPREAD",
        ).remote(name, self._environment, self._gpus)


def remove_placement_group(worker: str) -> None:
    """Release the resources that Ray has reserved for the worker's ranks, if there are any."""
    if group := _find_group(worker):
        ray.util.remove_placement_group(group)


def _has_started(monitor: RankMonitor) -> bool:
    return bool(monitor.report and monitor.report.share)


def _find_group(name: str) -> PlacementGroup | None:
    with contextlib.suppress(ValueError):
        return cast(PlacementGroup, ray.util.get_placement_group(name))
    return None
