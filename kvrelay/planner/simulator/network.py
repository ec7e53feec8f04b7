"""The simulated network: which ports a transfer between two workers crosses, and how busy they were."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import NamedTuple

from kvrelay.planner.simulator.cluster import WorkerPrices
from kvrelay.planner.simulator.links import Port
from kvrelay.routing.costs import LinkCosts


@dataclass(frozen=True)
class Utilization:
    """The share of the time in which an adapter's busier direction carried bytes."""

    mean: float
    busiest: float


@dataclass(frozen=True)
class Duplex:
    sending: Port = field(default_factory=Port)
    receiving: Port = field(default_factory=Port)


class Path(NamedTuple):
    ports: tuple[Port, ...]
    costs: LinkCosts


class Network:
    def __init__(self, workers: Sequence[str], prices: WorkerPrices) -> None:
        """Workers fill the hosts in the order given."""
        self._link = prices.link
        self._host = host = prices.host
        self._numbers = {name: number for number, name in enumerate(workers)}
        self._workers_per_adapter = host.workers if host and host.shares_link else 1
        self._adapters = [Duplex() for _ in workers[:: self._workers_per_adapter]]
        self._local_links = [Duplex() for _ in workers]

    @property
    def links(self) -> list[Duplex]:
        return self._adapters + self._local_links

    def path(self, source: str, receiver: str) -> Path:
        first, second, host = self._numbers[source], self._numbers[receiver], self._host
        if host and first // host.workers == second // host.workers:
            return Path((self._local_links[first].sending, self._local_links[second].receiving), host.local_link)
        first, second = first // self._workers_per_adapter, second // self._workers_per_adapter
        return Path((self._adapters[first].sending, self._adapters[second].receiving), self._link)

    def utilization(self, last_arrival_s: float) -> Utilization:
        """The period ends with the last arrival or transfer, since the links idle while the last answers decode."""
        pairs = [(adapter.sending, adapter.receiving) for adapter in self._adapters]
        period_s = max(last_arrival_s, *(port.free_at for pair in pairs for port in pair))
        busy_s = [max(port.carried_bytes for port in pair) * self._link.byte_s for pair in pairs]
        return Utilization(fmean(busy_s) / period_s, max(busy_s) / period_s) if period_s else Utilization(0.0, 0.0)
