"""Where Ray has put each worker, and what it may use of that machine."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from kvrelay.distributed.address import RankAddress
from kvrelay.protocol.messages import WorkerInfo
from kvrelay.results import ROLES, Role
from kvrelay.worker.cores import split_cores
from kvrelay.worker.resources import ResourceShare

Resources = Mapping[str, float]
"""A node's, as Ray counts them. Its figures allow for a container's limits, which the operating system's do not."""


def role_resource(role: Role) -> str:
    """A node that has N of this is meant to run N ranks of the role."""
    return f"kvrelay_{role}"


def places(node: Resources) -> int:
    return int(sum(node.get(role_resource(role), 0) for role in ROLES))


@dataclass(frozen=True)
class NodeInfo:
    node_id: str
    cores: list[int]
    gpu_fraction: float
    has_cuda: bool
    share: ResourceShare | None = None
    info: WorkerInfo | None = None
    """With `share`, once the worker there has started."""
    address: RankAddress | None = None
    """In its place, where the process is a follower."""
    processors: int = 0
    """The number of logical processors, which is above that of `cores` where a core runs two threads."""


def assign_resources(site: NodeInfo, node: Resources, neighbours: Sequence[NodeInfo], device: str) -> ResourceShare:
    """Return an equal part of the node, on cores that no neighbour has if there are any.

    A node with fewer CPUs than processors is under a quota. It shares its host with containers that it cannot see,
    which would all pick the same cores, so its ranks are not pinned.
    """
    workers = max(places(node), len(neighbours) + 1)
    taken = {core for neighbour in neighbours if neighbour.share for core in neighbour.share.cores}
    cpus = int(node.get("CPU", 0))
    parts = split_cores(site.cores[:cpus], workers)
    if device == "auto":
        # Ray also counts GPUs that this torch cannot use, such as Apple's.
        device = "cuda" if site.gpu_fraction and site.has_cuda else "cpu"
    memory_bytes = int(node["memory"]) // workers
    if cpus < max(site.processors, len(site.cores)):
        return ResourceShare(device, (), memory_bytes, site.gpu_fraction, unpinned_threads=max(1, len(parts[-1])))
    cores = min(parts, key=lambda part: len(taken.intersection(part)))
    return ResourceShare(device, cores, memory_bytes, site.gpu_fraction)
