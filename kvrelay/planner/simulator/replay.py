"""Replays a trace on one simulated cluster."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import ceil, inf

import numpy as np

from kvrelay.bench.load.metrics import Percentiles
from kvrelay.planner.simulator.attempt import SimulatedAttempt
from kvrelay.planner.simulator.clock import Clock
from kvrelay.planner.simulator.cluster import Cluster
from kvrelay.planner.simulator.executor import Latencies
from kvrelay.planner.simulator.gateway import SimulatedGateway
from kvrelay.planner.simulator.network import Utilization
from kvrelay.planner.simulator.traffic import Arrival, Traffic


@dataclass(frozen=True, kw_only=True)
class Outcome:
    slo_share: float
    """This share of the requests met both the TTFT SLO and the TPOT SLO."""
    first_token_ms: Percentiles | None
    gap_ms: Percentiles | None
    cached_share: float
    """This share of the prompts' tokens was not computed, including prefixes that requests waited for."""
    routes: dict[str, int]
    wire_bytes: int
    link_utilization: Utilization
    refused: int
    """These requests were longer than a worker's pool. They count as missing the SLOs."""


def replay(traffic: Traffic, cluster: Cluster, time_scale: float = 1.0) -> Outcome:
    run = _Replay(traffic, cluster, time_scale, inf)
    run.run()
    return run.outcome()


def replay_if_met(traffic: Traffic, cluster: Cluster, time_scale: float, share: float) -> Outcome | None:
    """Replay a trace, but return None as soon as fewer than `share` of the requests can meet the SLOs."""
    run = _Replay(traffic, cluster, time_scale, len(traffic.arrivals) - ceil(share * len(traffic.arrivals)))
    run.run()
    return None if run.has_failed else run.outcome()


class _Replay:
    def __init__(self, traffic: Traffic, cluster: Cluster, time_scale: float, misses_allowed: float) -> None:
        pool_tokens = cluster.worker.pool_tokens // traffic.block_tokens * traffic.block_tokens
        self._cluster = cluster = replace(cluster, worker=replace(cluster.worker, pool_tokens=pool_tokens))
        self._arrivals = traffic.arrivals
        self._time_scale = time_scale
        self._misses_allowed = misses_allowed
        self._clock = Clock()
        self._latencies: Latencies = []
        self._gateway = SimulatedGateway(self._clock, cluster, traffic, self._latencies)
        self._ended: list[SimulatedAttempt] = []
        self._missed: set[SimulatedAttempt] = set()
        self._refused = 0

    @property
    def has_failed(self) -> bool:
        return len(self._missed) + self._refused > self._misses_allowed

    def run(self) -> None:
        self._clock.at(0.0, partial(self._arrive, 0))
        self._clock.run()

    def outcome(self) -> Outcome:
        ended, requests = self._ended, len(self._arrivals)
        assert len(ended) + self._refused == requests, "the simulated cluster deadlocked"
        network = self._gateway.network
        carried_bytes = sum(link.sending.carried_bytes for link in network.links)
        return Outcome(
            slo_share=1 - (len(self._missed) + self._refused) / requests,
            first_token_ms=_percentiles([(attempt.ttft_s or 0, 1) for attempt in ended]),
            gap_ms=_percentiles(self._latencies),
            cached_share=sum(attempt.cached_tokens for attempt in ended) / sum(a.prompt_tokens for a in self._arrivals),
            routes=dict(Counter(attempt.route for attempt in ended).most_common()),
            wire_bytes=round(carried_bytes),
            link_utilization=network.utilization(self._arrivals[-1].at_s * self._time_scale),
            refused=self._refused,
        )

    def _arrive(self, number: int) -> None:
        if self.has_failed:
            self._clock.stop()
            return
        self._begin(str(number), self._arrivals[number])
        if number + 1 < len(self._arrivals):
            self._clock.at(self._arrivals[number + 1].at_s * self._time_scale, partial(self._arrive, number + 1))

    def _begin(self, name: str, arrival: Arrival) -> None:
        if arrival.prompt_tokens + arrival.output_tokens > self._cluster.worker.pool_tokens:
            self._refused += 1
            return
        attempt = SimulatedAttempt(name, arrival, self._gateway, self._end)
        if limit_s := self._cluster.slos.ttft_s:
            self._clock.at(self._clock.now + limit_s, partial(self._check_ttft, attempt))

    def _check_ttft(self, attempt: SimulatedAttempt) -> None:
        if attempt.ttft_s is None:
            self._miss(attempt)

    def _end(self, attempt: SimulatedAttempt) -> None:
        self._ended.append(attempt)
        if attempt.tpot_s > (self._cluster.slos.tpot_s or inf):
            self._miss(attempt)

    def _miss(self, attempt: SimulatedAttempt) -> None:
        self._missed.add(attempt)
        if self.has_failed:
            self._clock.stop()


def _percentiles(weighted_s: Sequence[tuple[float, int]]) -> Percentiles | None:
    if not weighted_s:
        return None
    seconds, weights = np.array(weighted_s).T
    return Percentiles(*(1000 * np.percentile(seconds, (50, 90, 99), weights=weights, method="inverted_cdf")).tolist())
