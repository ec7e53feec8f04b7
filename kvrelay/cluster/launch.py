"""Places the workers on a running Ray cluster, and starts them."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import ray

from kvrelay.cluster.actor import Site, WorkerActor
from kvrelay.cluster.cores import divide
from kvrelay.cluster.loading import Share
from kvrelay.cluster.messages import WorkerInfo
from kvrelay.errors import KvrelayError, SetupError
from kvrelay.results import Role
from kvrelay.settings import Settings

PLACEMENT_S = 180.0


class Fleet:
    """The workers' actors, which live as long as this object does."""

    def __init__(self, settings: Settings, environment: dict[str, str]) -> None:
        self._settings = settings
        counts: dict[Role, int] = {"prefill": settings.prefill, "decode": settings.decode}
        roles = {f"{role}-{index}": role for role, count in counts.items() for index in range(count)}
        gpus = int(ray.cluster_resources().get("GPU", 0))
        if settings.device == "cuda" and not gpus:
            raise SetupError("device is cuda, but Ray finds no GPU; use --device cpu")
        self._gpu_fraction = 1 / -(-len(roles) // gpus) if gpus and settings.device != "cpu" else 0.0
        # No CPUs are asked of Ray: a machine's cores are divided among however many workers land on it.
        actor: Any = ray.remote(num_cpus=0, num_gpus=self._gpu_fraction, scheduling_strategy="SPREAD")(WorkerActor)
        self._actors = {name: actor.remote(name, role, environment) for name, role in roles.items()}

    def start(self, on_ready: Callable[[WorkerInfo], None]) -> list[WorkerInfo]:
        """Load the model on every worker."""
        sites = {name: actor.site.remote() for name, actor in self._actors.items()}
        shares = self._shares({name: _result(name, site, PLACEMENT_S) for name, site in sites.items()})
        starts = {actor.start.remote(self._settings, shares[name]): name for name, actor in self._actors.items()}
        ready, pending = {}, list(starts)
        while pending:
            [done], pending = ray.wait(pending)
            ready[starts[done]] = _result(starts[done], done)
            on_ready(ready[starts[done]])
        return [ready[name] for name in self._actors]

    def _shares(self, sites: dict[str, Site]) -> dict[str, Share]:
        resources = {node["NodeID"]: node["Resources"] for node in ray.nodes()}
        device: str = self._settings.device
        if device == "auto":
            # Ray also counts GPUs that this torch cannot use, such as Apple's.
            device = "cuda" if self._gpu_fraction and all(site.has_cuda for site in sites.values()) else "cpu"
        neighbours = defaultdict(list)
        for name, site in sites.items():
            neighbours[site.node_id].append(name)
        shares = {}
        for node, names in neighbours.items():
            # Ray's figures allow for a container's limits, which the operating system's do not.
            cores = sites[names[0]].cores[: int(resources[node].get("CPU", 0))]
            memory_bytes = int(resources[node]["memory"]) // len(names)
            for name, own_cores in zip(names, divide(cores, len(names)), strict=True):
                shares[name] = Share(device, own_cores, memory_bytes, self._gpu_fraction)
        return shares


def _result(worker: str, reference: Any, timeout_s: float | None = None) -> Any:
    try:
        return ray.get(reference, timeout=timeout_s)
    except ray.exceptions.GetTimeoutError as error:
        raise SetupError(f"Ray found no place for {worker} in {timeout_s:g} s; are its GPUs taken?") from error
    except ray.exceptions.RayError as error:
        cause = getattr(error, "cause", None)
        raise SetupError(f"{worker} did not start: {cause if isinstance(cause, KvrelayError) else error}") from error
