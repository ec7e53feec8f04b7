"""A simulated gateway. It shows the router the same view of the cluster as gateway/router.py does."""

from dataclasses import dataclass, field
from typing import get_args

from kvrelay.planner.simulator.clock import Action, Clock
from kvrelay.planner.simulator.cluster import Cluster
from kvrelay.planner.simulator.executor import Latencies
from kvrelay.planner.simulator.network import Network
from kvrelay.planner.simulator.traffic import Arrival, Traffic
from kvrelay.planner.simulator.worker import SimulatedWorker
from kvrelay.results import Role, Route
from kvrelay.routing.load_tracker import AnswerLengths, LinkLoad
from kvrelay.routing.prefixes import Level, PrefixIndex, worth_following
from kvrelay.routing.routes import Placement, cannot_meet_ttft_slo, place
from kvrelay.routing.views import ClusterView, LinkView, RoutingRequest, TierHit


@dataclass(eq=False)
class InflightPrefix:
    """The prompt of a request that has yet to get its first token."""

    keys: list[bytes]
    cached_blocks: int
    waiters: list[Action] = field(default_factory=list)


class SimulatedGateway:
    def __init__(self, clock: Clock, cluster: Cluster, traffic: Traffic, latencies: Latencies) -> None:
        self.clock = clock
        self.cluster = cluster
        self.lengths = AnswerLengths()
        self.inflight: list[InflightPrefix] = []
        self.block_tokens = traffic.block_tokens
        self._longest_answer = max(arrival.output_tokens for arrival in traffic.arrivals)
        levels: list[Level] = ["pool", *cluster.worker.tiers]
        self._indexes = {level: PrefixIndex(self.block_tokens) for level in levels}
        counts = zip(get_args(Role), (cluster.prefill, cluster.workers - cluster.prefill), strict=True)
        self.workers = {
            name: SimulatedWorker(name, role, clock, cluster, self.block_tokens, self._indexes, latencies)
            for role, count in counts
            for name in (f"{role}-{number}" for number in range(count))
        }
        self.network = Network(list(self.workers), cluster.worker)

    def max_tokens(self, arrival: Arrival) -> int:
        """A request that does not know its answer's length allows the longest of the trace, if the pool does."""
        if self.cluster.knows_lengths:
            return arrival.output_tokens
        return min(self._longest_answer, self.cluster.worker.pool_tokens - arrival.prompt_tokens)

    def cached_blocks(self, keys: list[bytes]) -> int:
        """Return the most blocks of a prompt that any pool has."""
        return self._indexes["pool"].longest(keys)

    def inflight_prefix_of(self, keys: list[bytes], cached: int) -> InflightPrefix | None:
        return next((one for one in self.inflight if worth_following(keys, cached, one.keys, one.cached_blocks)), None)

    def add_inflight(self, keys: list[bytes], cached: int) -> InflightPrefix:
        prefix = InflightPrefix(keys, cached)
        if cached < len(keys):
            self.inflight.append(prefix)
        return prefix

    def remove_inflight(self, prefix: InflightPrefix) -> None:
        if prefix.cached_blocks < len(prefix.keys):
            self.inflight.remove(prefix)
        for wake in prefix.waiters:
            wake()

    def place(self, arrival: Arrival) -> tuple[Placement, bool]:
        """Return the best placement, and whether the prompt yields to later ones."""
        cached = self._resumable_tokens("pool", arrival.keys)
        request = RoutingRequest(
            prompt_tokens=arrival.prompt_tokens,
            output_tokens=arrival.output_tokens if self.cluster.knows_lengths else self.lengths.expected,
            cached_tokens=cached,
            tier_hits=self._tier_hits(arrival.keys),
            route=self._forced_route(arrival, cached),
            restore_method=self.cluster.restore_method,
        )
        options = place(request, self._view(arrival, yields=False))
        yields = cannot_meet_ttft_slo(options, self.cluster.slos)
        return (place(request, self._view(arrival, yields)) if yields else options)[0], yields

    def _resumable_tokens(self, level: Level, keys: list[bytes]) -> dict[str, int]:
        return self._indexes[level].resumable_tokens(keys, self.cluster.worker.sizes.resume_rule)

    def _forced_route(self, arrival: Arrival, cached: dict[str, int]) -> Route | None:
        match self.cluster.policy:
            case "always-transfer":
                return "remote"
            case "threshold":
                held = max((tokens for name, tokens in cached.items() if name.startswith("decode")), default=0)
                return "remote" if arrival.prompt_tokens - held > self.cluster.threshold_tokens else "local"
        return None

    def _tier_hits(self, keys: list[bytes]) -> dict[str, TierHit]:
        best: dict[str, TierHit] = {}
        for tier, prices in self.cluster.worker.tiers.items():
            for name, tokens in self._resumable_tokens(tier, keys).items():
                if name not in best or tokens > best[name].tokens:
                    best[name] = TierHit(tier, tokens, prices.costs)
        return best

    def _view(self, arrival: Arrival, yields: bool) -> ClusterView:
        views = [worker.view(arrival.keys, yields) for worker in self.workers.values()]
        return ClusterView(views, self._link, self.cluster.worker.sizes, self.cluster.slos)

    def _link(self, source: str, receiver: str) -> LinkView:
        """The server tracks a link's backlog by worker, so its router does not see others on a shared adapter."""
        link_load = LinkLoad(self.workers[source].load_tracker, self.workers[receiver].load_tracker)
        return LinkView(self.network.path(source, receiver).costs, link_load.backlog_s)
