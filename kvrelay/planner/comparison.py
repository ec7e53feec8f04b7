"""Simulates each routing policy at its own best prefill-to-decode ratio, and decides whether disaggregation pays."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import get_args

from kvrelay.planner.processes import run_searches
from kvrelay.planner.simulator.cluster import Cluster, Policy
from kvrelay.planner.simulator.search import Result, best_result
from kvrelay.planner.simulator.traffic import Traffic

MIN_GAIN = 1.05
"""Disaggregation must beat colocation by this factor. A smaller gain is within the simulation's error."""


@dataclass(frozen=True, kw_only=True)
class Comparison:
    simulated: bool = True
    workers: int
    requests: int
    trace_requests_per_s: float
    reusable_share: float
    """The share of prompt tokens that an unbounded prefix cache would hit."""
    ttft_slo_s: float | None
    tpot_slo_s: float | None
    threshold_tokens: int
    splitting_pays: bool | None
    """None if the trace is too short to find colocated workers' limit, or if the two results' ranges overlap."""
    prefill: int
    decode: int
    """This and `prefill` are the recommended numbers of workers."""
    policies: tuple[Result, ...]

    def of(self, policy: Policy) -> Result | None:
        return next((result for result in self.policies if result.policy == policy), None)


def compare(
    traffic: Traffic,
    cluster: Cluster,
    prefill_counts: range,
    time_scale: float | None,
    on_result: Callable[[Result], None],
) -> Comparison:
    """Search each policy over `prefill_counts` prefill workers. If that range is empty, only `colocated` runs."""
    policies = [policy for policy in get_args(Policy) if prefill_counts or policy == "colocated"]
    searches = {}
    for policy in policies:
        counts = range(1) if policy == "colocated" else prefill_counts
        searches[policy] = partial(best_result, traffic, replace(cluster, policy=policy), counts, time_scale)
    results: dict[Policy, Result] = {}
    for policy, result in run_searches(searches, len(traffic.arrivals)):
        results[policy] = result
        on_result(result)
    return recommend(traffic, cluster, {policy: results[policy] for policy in policies})


def recommend(traffic: Traffic, cluster: Cluster, results: dict[Policy, Result]) -> Comparison:
    """Recommend colocated workers unless disaggregation is clearly better."""
    disaggregated = results.get("kvrelay")
    colocated = results["colocated"]
    pays = _disaggregation_pays(disaggregated, colocated)
    best = disaggregated if disaggregated and pays else colocated
    return Comparison(
        workers=cluster.workers,
        requests=len(traffic.arrivals),
        trace_requests_per_s=traffic.per_s,
        reusable_share=traffic.reusable_share,
        ttft_slo_s=cluster.slos.ttft_s,
        tpot_slo_s=cluster.slos.tpot_s,
        threshold_tokens=cluster.threshold_tokens,
        splitting_pays=pays,
        prefill=best.prefill,
        decode=best.decode,
        policies=tuple(results.values()),
    )


def _disaggregation_pays(disaggregated: Result | None, colocated: Result) -> bool | None:
    if colocated.at_least:
        return None
    if disaggregated is None or disaggregated.merit <= MIN_GAIN * colocated.merit:
        return False
    return True if disaggregated.spread[0] > colocated.spread[1] else None
