"""Says whose network adapter a link's rate describes, and which workers share a host."""

from typing import Literal, NamedTuple

from kvrelay.errors import invalid
from kvrelay.planner.hardware import Link
from kvrelay.units import format_rate

LinkOwner = Literal["worker", "gpu", "host"]

DEFAULT_DEVICES_PER_HOST = 8


class Topology(NamedTuple):
    link_per: LinkOwner = "worker"
    adapters: int = 1
    """A worker's transfers are spread evenly over this many adapters."""
    workers_per_host: int = 1

    def worker_link(self, adapter: Link) -> Link:
        """Return the link that a worker has while no other worker uses its adapters."""
        if self.adapters == 1:
            return adapter
        name = f"{self.adapters} adapters of {format_rate(adapter.bytes_per_s)}"
        return Link(name, self.adapters * adapter.bytes_per_s, adapter.source)

    def describe(self, local_link: Link) -> tuple[str, ...]:
        if self.link_per == "worker":
            return ()
        owner = "Each GPU has its own adapter" if self.link_per == "gpu" else "A host's GPUs share one adapter"
        if self.workers_per_host == 1:
            return (f"{owner}, and a worker has {self.adapters} to itself.",)
        return (f"{owner}. A host's {self.workers_per_host} workers reach each other over {local_link.name}.",)


def topology_of(link_per: LinkOwner, devices_per_worker: int, devices_per_host: int | None) -> Topology:
    if link_per == "worker":
        return Topology()
    per_host = devices_per_host or DEFAULT_DEVICES_PER_HOST
    if per_host % devices_per_worker and devices_per_worker % per_host:
        problem = f"{per_host} should be a multiple or a divisor of a worker's {devices_per_worker} devices"
        raise invalid("--devices-per-host", problem)
    adapters = devices_per_worker if link_per == "gpu" else max(1, devices_per_worker // per_host)
    return Topology(link_per, adapters, max(1, per_host // devices_per_worker))
