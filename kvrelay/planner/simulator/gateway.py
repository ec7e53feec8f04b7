"""A simulated gateway. It shows the scheduler the same things as the real one does."""

from dataclasses import dataclass, field
from typing import get_args

from kvrelay.planner.simulator.clock import Action, Clock
from kvrelay.planner.simulator.cluster import Cluster
from kvrelay.planner.simulator.stepper import Gaps
from kvrelay.planner.simulator.traffic import Arrival
from kvrelay.planner.simulator.worker import Worker
from kvrelay.results import Role, Route
from kvrelay.routing.load_tracker import AnswerLengths, LinkLoad
from kvrelay.routing.prefixes import Level, PrefixIndex, worth_following
from kvrelay.routing.routes import Placement, cannot_meet_ttft_slo, place
from kvrelay.routing.views import ClusterView, LinkView, RoutingRequest, TierHit


@dataclass(eq=False)
class Leader:
    """A request that has yet to get its first token."""

    keys: list[bytes]
    pooled: int
    followers: list[Action] = field(default_factory=list)


class Gateway:
    def __init__(self, clock: Clock, cluster: Cluster, page_tokens: int, gaps: Gaps) -> None:
        self.clock = clock
        self.cluster = cluster
        self.lengths = AnswerLengths()
        self.leaders: list[Leader] = []
        self.page_tokens = page_tokens
        levels: list[Level] = ["pool", *cluster.worker.tiers]
        self._indexes = {level: PrefixIndex(page_tokens) for level in levels}
        counts = zip(get_args(Role), (cluster.prefill, cluster.workers - cluster.prefill), strict=True)
        self.workers = {
            name: Worker(name, role, clock, cluster, page_tokens, self._indexes, gaps)
            for role, count in counts
            for name in (f"{role}-{number}" for number in range(count))
        }

    def pooled(self, keys: list[bytes]) -> int:
        """The most pages of a prompt that any pool has."""
        return self._indexes["pool"].longest(keys)

    def leader_of(self, keys: list[bytes], pooled: int) -> Leader | None:
        return next((one for one in self.leaders if worth_following(keys, pooled, one.keys, one.pooled)), None)

    def place(self, arrival: Arrival) -> tuple[Placement, bool]:
        """Also whether the prompt lets others go first."""
        cached = self._indexes["pool"].cached_tokens(arrival.keys)
        demand = RoutingRequest(
            prompt_tokens=arrival.prompt_tokens,
            output_tokens=arrival.output_tokens if self.cluster.knows_lengths else self.lengths.expected,
            cached_tokens=cached,
            tier_hits=self._stored(arrival.keys),
            route=self._forced_route(arrival, cached),
            restore_method=self.cluster.restore_method,
        )
        options = place(demand, self._view(arrival, yields=False))
        yields = cannot_meet_ttft_slo(options, self.cluster.targets)
        return (place(demand, self._view(arrival, yields)) if yields else options)[0], yields

    def _forced_route(self, arrival: Arrival, cached: dict[str, int]) -> Route | None:
        match self.cluster.policy:
            case "always-transfer":
                return "remote"
            case "threshold":
                held = max((tokens for name, tokens in cached.items() if name.startswith("decode")), default=0)
                return "remote" if arrival.prompt_tokens - held > self.cluster.threshold_tokens else "local"
        return None

    def _stored(self, keys: list[bytes]) -> dict[str, TierHit]:
        best: dict[str, TierHit] = {}
        for tier, prices in self.cluster.worker.tiers.items():
            for name, tokens in self._indexes[tier].cached_tokens(keys).items():
                if name not in best or tokens > best[name].tokens:
                    best[name] = TierHit(tier, tokens, prices.costs)
        return best

    def _view(self, arrival: Arrival, yields: bool) -> ClusterView:
        views = [worker.view(arrival.keys, yields) for worker in self.workers.values()]
        return ClusterView(views, self._link, self.cluster.worker.sizes, self.cluster.targets)

    def _link(self, source: str, receiver: str) -> LinkView:
        wire = LinkLoad(self.workers[source].load_tracker, self.workers[receiver].load_tracker)
        return LinkView(self.cluster.worker.link, wire.backlog_s)
