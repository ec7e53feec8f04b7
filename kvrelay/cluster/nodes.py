"""Describes the node on which Ray has placed a rank, and assigns the rank its part of that node."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kvrelay.distributed.address import RankAddress
from kvrelay.protocol.messages import WorkerInfo
from kvrelay.results import ROLES, Role
from kvrelay.units import format_size
from kvrelay.worker.cores import split_cores
from kvrelay.worker.resources import ResourceShare

Resources = Mapping[str, float]
"""A node's resources as Ray counts them. Unlike the operating system's figures, they allow for a container's limits."""
PERCENT_STEP = 5


def role_resource(role: Role) -> str:
    """Return the name of the role's Ray resource. A node that has N of it runs N ranks of the role."""
    return f"kvrelay_{role}"


def rank_slots(resources: Resources) -> int:
    return int(sum(resources.get(role_resource(role), 0) for role in ROLES))


class LoadProgress(NamedTuple):
    """The bytes of the checkpoint that a worker's leader has passed. Each rank reads its own share of them."""

    done: int
    total: int

    def __str__(self) -> str:
        # Coarse steps keep a log short, since a line is written only when this text changes.
        return f"{self.done * 100 // self.total // PERCENT_STEP * PERCENT_STEP}% of {format_size(self.total)}"


@dataclass(frozen=True)
class NodeInfo:
    node_id: str
    cores: list[int]
    gpu_fraction: float
    has_cuda: bool
    share: ResourceShare | None = None
    info: WorkerInfo | None = None
    """Set on a leader once its worker has started. `share` is set on any rank that has been told to start."""
    address: RankAddress | None = None
    """Set on a follower once it listens for its leader."""
    processors: int = 0
    """The number of logical processors, which is above that of `cores` where a core runs two threads."""
    gpu_id: str | None = None
    """The GPU that Ray gave the rank, as CUDA_VISIBLE_DEVICES names it."""
    loading: LoadProgress | None = None
    """Set on a leader that has been reading its weights for a while, until its worker has started."""


def visible_gpus(rank: NodeInfo, ranks: Sequence[NodeInfo]) -> list[str]:
    """Return the GPUs of a worker's ranks on this rank's node, with its own first.

    Ray shows an actor only its own GPU, and NCCL is reported to hang on NVSwitch hosts when it cannot see its peers'.
    Each thread has its own current device, which starts as the first. With this order no thread has to set it.
    """
    on_node = (other.gpu_id for other in (rank, *ranks) if other.node_id == rank.node_id)
    return list(dict.fromkeys(filter(None, on_node)))


def assign_resources(
    node: NodeInfo, resources: Resources, neighbours: Sequence[NodeInfo], device: str
) -> ResourceShare:
    """Return an equal part of the node, on cores that no neighbour has if there are any.

    A node with fewer CPUs than processors is under a quota. It shares its host with containers that it cannot see,
    which would all pick the same cores, so its ranks are not pinned.
    """
    ranks = max(rank_slots(resources), len(neighbours) + 1)
    taken = {core for neighbour in neighbours if neighbour.share for core in neighbour.share.cores}
    cpus = int(resources.get("CPU", 0))
    groups = split_cores(node.cores[:cpus], ranks)
    if device == "auto":
        # Ray also counts GPUs that this torch cannot use, such as Apple's.
        device = "cuda" if node.gpu_fraction and node.has_cuda else "cpu"
    memory_bytes = int(resources["memory"]) // ranks
    cores = min(groups, key=lambda group: len(taken.intersection(group)))
    pinned = cpus >= max(node.processors, len(node.cores))
    return ResourceShare(device, cores, memory_bytes, node.gpu_fraction, pinned, has_neighbours=ranks > 1)
