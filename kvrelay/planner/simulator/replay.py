"""Replays a trace on one simulated cluster."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import ceil, inf

import numpy as np

from kvrelay.bench.load.metrics import Percentiles
from kvrelay.planner.simulator.attempt import Attempt
from kvrelay.planner.simulator.clock import Clock
from kvrelay.planner.simulator.cluster import Cluster
from kvrelay.planner.simulator.gateway import Gateway
from kvrelay.planner.simulator.stepper import Gaps
from kvrelay.planner.simulator.traffic import Arrival, Traffic


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """The figures mean what those of `bench serve` do."""

    slo_share: float
    first_token_ms: Percentiles | None
    gap_ms: Percentiles | None
    cached_share: float
    routes: dict[str, int]
    wire_bytes: int
    refused: int
    """For being longer than a worker's pool. They count as missing the targets."""


def replay(traffic: Traffic, cluster: Cluster, time_scale: float = 1.0) -> Outcome:
    return _Replay(traffic, cluster, time_scale, inf).run()


def replay_if_met(traffic: Traffic, cluster: Cluster, time_scale: float, share: float) -> Outcome | None:
    """None as soon as it is plain that fewer than that share of the requests will meet the targets."""
    run = _Replay(traffic, cluster, time_scale, len(traffic.arrivals) - ceil(share * len(traffic.arrivals)))
    outcome = run.run()
    return None if run.lost else outcome


class _Replay:
    def __init__(self, traffic: Traffic, cluster: Cluster, time_scale: float, misses_allowed: float) -> None:
        pool_tokens = cluster.worker.pool_tokens // traffic.page_tokens * traffic.page_tokens
        self._cluster = cluster = replace(cluster, worker=replace(cluster.worker, pool_tokens=pool_tokens))
        self._arrivals = traffic.arrivals
        self._time_scale = time_scale
        self._misses_allowed = misses_allowed
        self._clock = Clock()
        self._gaps: Gaps = []
        self._gateway = Gateway(self._clock, cluster, traffic.page_tokens, self._gaps)
        self._ended: list[Attempt] = []
        self._missed: set[Attempt] = set()
        self._refused = 0

    @property
    def lost(self) -> bool:
        return len(self._missed) + self._refused > self._misses_allowed

    def run(self) -> Outcome:
        self._clock.at(0.0, partial(self._arrive, 0))
        self._clock.run()
        ended, requests = self._ended, len(self._arrivals)
        assert self.lost or len(ended) + self._refused == requests, "the simulated cluster deadlocked"
        carried_bytes = sum(worker.sending.carried_bytes for worker in self._gateway.workers.values())
        return Outcome(
            slo_share=1 - (len(self._missed) + self._refused) / requests,
            first_token_ms=_percentiles([(journey.first_token_s or 0, 1) for journey in ended]),
            gap_ms=_percentiles(self._gaps),
            cached_share=sum(j.cached_tokens for j in ended) / sum(a.prompt_tokens for a in self._arrivals),
            routes=dict(Counter(journey.route for journey in ended).most_common()),
            wire_bytes=round(carried_bytes * self._cluster.worker.kv_copies),
            refused=self._refused,
        )

    def _arrive(self, number: int) -> None:
        if self.lost:
            self._clock.stop()
            return
        self._begin(str(number), self._arrivals[number])
        if number + 1 < len(self._arrivals):
            self._clock.at(self._arrivals[number + 1].at_s * self._time_scale, partial(self._arrive, number + 1))

    def _begin(self, name: str, arrival: Arrival) -> None:
        if arrival.prompt_tokens + arrival.output_tokens > self._cluster.worker.pool_tokens:
            self._refused += 1
            return
        journey = Attempt(name, arrival, self._gateway, self._end)
        if limit_s := self._cluster.targets.ttft_s:
            self._clock.at(self._clock.now + limit_s, partial(self._check_first_token, journey))

    def _check_first_token(self, journey: Attempt) -> None:
        if journey.first_token_s is None:
            self._miss(journey)

    def _end(self, journey: Attempt) -> None:
        self._ended.append(journey)
        if journey.token_time_s > (self._cluster.targets.tpot_s or inf):
            self._miss(journey)

    def _miss(self, journey: Attempt) -> None:
        self._missed.add(journey)
        if self.lost:
            self._clock.stop()


def _percentiles(weighted_s: Sequence[tuple[float, int]]) -> Percentiles | None:
    if not weighted_s:
        return None
    seconds, weights = np.array(weighted_s).T
    return Percentiles(*(1000 * np.percentile(seconds, (50, 90, 99), weights=weights, method="inverted_cdf")).tolist())
