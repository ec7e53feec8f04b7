"""Searches for the number of prefill workers at which a policy does best, and for its goodput there."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from math import ceil, inf, sqrt
from statistics import fmean, median

from kvrelay.planner.simulator.cluster import Cluster, Policy
from kvrelay.planner.simulator.replay import Outcome, replay, replay_if_met
from kvrelay.planner.simulator.traffic import Traffic
from kvrelay.routing.chunks import MAX_ADMITTED

GOOD_SHARE = 0.9
PRECISION = 1.02
RANGE = 200
"""A search ends this many times above or below the rate at which the workers would be fully used."""
REORDERINGS = 4
"""The best split is tried on so many reorderings of the trace too, since a small change moves every later route."""


@dataclass(frozen=True, kw_only=True)
class Result:
    policy: Policy
    prefill: int
    decode: int
    requests_per_s: float
    """`outcome` was simulated at this rate."""
    goodput: float | None
    """The highest rate at which nine requests in ten meet the SLOs, if that was searched for."""
    at_least: bool = False
    """The SLOs held with the requests arriving all but at once."""
    outcome: Outcome
    spread: tuple[float, float]
    """The lowest and highest merit over the trace and its reorderings. The other fields are those of the median."""

    @property
    def merit(self) -> float:
        return self.outcome.slo_share if self.goodput is None else self.goodput


def best_result(traffic: Traffic, cluster: Cluster, splits: range, time_scale: float | None) -> Result:
    """Find the best split, and return its median result over the trace and its reorderings."""
    found = best_split(traffic, cluster, splits, time_scale)
    if found.goodput == 0 or found.at_least:
        return found
    return median_result(on_every_ordering(traffic, cluster, found, time_scale))


def best_split(traffic: Traffic, cluster: Cluster, splits: range, time_scale: float | None) -> Result:
    """`splits` are the numbers of prefill workers to choose from. With `time_scale`, the load is that and no other."""
    prefill_s, decode_s = _work_s(traffic, cluster)
    prefill = min(max(round(cluster.workers * prefill_s / (prefill_s + decode_s)), splits[0]), splits[-1])
    cluster = replace(cluster, prefill=prefill)
    if time_scale is not None:
        return _at_one_load(traffic, cluster, splits, time_scale)

    search = _RateSearch(traffic, full_rate(traffic, cluster))
    search.settle(cluster, 0.75 * full_rate(traffic, cluster), 1.15)
    climb(prefill, splits, lambda count: search.improve(replace(cluster, prefill=count)))
    return search.result(cluster)


def on_every_ordering(
    traffic: Traffic, cluster: Cluster, found: Result, time_scale: float | None, other_splits: Iterable[int] = ()
) -> list[Result]:
    """Return the result on the trace and on each reordering, at the split that `best_split` found.

    If one of `other_splits` has a better median, its results are returned instead.
    """
    orderings = [traffic, *(traffic.reordered(seed) for seed in range(REORDERINGS))]

    def result_on(ordering: Traffic, split: Cluster, first_per_s: float) -> Result:
        if time_scale is not None:
            return _result(split, found.requests_per_s, None, replay(ordering, split, time_scale))
        search = _RateSearch(ordering, full_rate(traffic, split))
        search.settle(split, first_per_s, PRECISION**2)
        return search.result(split)

    own = replace(cluster, prefill=found.prefill)
    best = [found, *(result_on(ordering, own, found.requests_per_s) for ordering in orderings[1:])]
    for prefill in other_splits:
        other, per_s = replace(cluster, prefill=prefill), median(result.requests_per_s for result in best) * PRECISION
        if time_scale is not None or _most_pass(orderings, other, per_s):
            results = [result_on(ordering, other, per_s) for ordering in orderings]
            best = max(best, results, key=lambda each: median_result(each).merit)
    return best


def _most_pass(orderings: Sequence[Traffic], cluster: Cluster, per_s: float) -> bool:
    failures = 0
    for ordering in orderings:
        if not replay_if_met(ordering, cluster, ordering.per_s / per_s, GOOD_SHARE):
            failures += 1
        if failures > len(orderings) / 2:
            return False
    return True


def full_rate(traffic: Traffic, cluster: Cluster) -> float:
    """Estimate the request rate at which the workers would never be idle."""
    return cluster.workers / sum(_work_s(traffic, cluster))


def _at_one_load(traffic: Traffic, cluster: Cluster, splits: range, time_scale: float) -> Result:
    outcomes: dict[int, Outcome] = {}

    def merit(prefill: int) -> tuple[float, float]:
        outcome = outcomes[prefill]
        return outcome.slo_share, -outcome.first_token_ms.p90 if outcome.first_token_ms else -inf

    def improves(prefill: int) -> bool:
        outcomes[prefill] = replay(traffic, replace(cluster, prefill=prefill), time_scale)
        return max(outcomes, key=merit) == prefill

    improves(cluster.prefill)
    best = replace(cluster, prefill=climb(cluster.prefill, splits, improves))
    return _result(best, traffic.per_s / time_scale, None, outcomes[best.prefill])


def median_result(results: Sequence[Result]) -> Result:
    ranked = sorted(results, key=lambda result: result.merit)
    # A search finds a rate that passes, so the true limit may be higher by the search's precision.
    resolution = 1.0 if ranked[0].goodput is None else PRECISION
    return replace(ranked[len(ranked) // 2], spread=(ranked[0].merit, ranked[-1].merit * resolution))


def climb(start: int, splits: range, improves: Callable[[int], bool]) -> int:
    """Find the best split. There may be peaks near the balanced split, at the fewest prefill workers, and at none."""
    tried = {start}
    best = _to_peak(start, splits, improves, tried)
    for fewest in (max(splits[0], 1), 0):
        if fewest in splits and fewest not in tried:
            tried.add(fewest)
            if improves(fewest):
                best = _to_peak(fewest, splits, improves, tried)
    return best


def _to_peak(best: int, splits: range, improves: Callable[[int], bool], tried: set[int]) -> int:
    """Move to any neighbour that is better, in strides that shrink."""
    stride, direction = max(1, round(len(splits) / 16)), 1
    while stride:
        for neighbour in (best + direction * stride, best - direction * stride):
            if neighbour in splits and neighbour not in tried:
                tried.add(neighbour)
                if improves(neighbour):
                    best, direction = neighbour, 1 if neighbour > best else -1
                    break
        else:
            stride //= 2
    return best


class _RateSearch:
    """Keeps the highest rate that any split has passed at."""

    def __init__(self, traffic: Traffic, full_per_s: float) -> None:
        self._traffic = traffic
        self._full_per_s = full_per_s
        self._per_s = 0.0
        self._passed: tuple[Cluster, Outcome] | None = None

    def settle(self, cluster: Cluster, per_s: float, first_factor: float) -> None:
        """Find the cluster's goodput from a first guess, in steps that grow from `first_factor`."""
        factor, failed_per_s = first_factor, inf
        while not self._passes(cluster, per_s):
            if per_s < self._full_per_s / RANGE:
                return
            failed_per_s, per_s, factor = per_s, per_s / factor, factor**2
        self._raise(cluster, failed_per_s, first_factor)

    def improve(self, cluster: Cluster) -> bool:
        if better := self._passes(cluster, self._per_s * PRECISION or self._full_per_s / RANGE):
            self._raise(cluster, inf, PRECISION)
        return better

    def result(self, first_guess: Cluster) -> Result:
        if self._passed:
            cluster, outcome = self._passed
            found = _result(cluster, self._per_s, self._per_s, outcome)
            return replace(found, at_least=self._per_s >= RANGE * self._full_per_s)
        per_s = self._full_per_s / RANGE
        return _result(first_guess, per_s, 0.0, replay(self._traffic, first_guess, self._traffic.per_s / per_s))

    def _raise(self, cluster: Cluster, failed_per_s: float, factor: float) -> None:
        while failed_per_s > self._per_s * PRECISION * 1.001 and self._per_s < RANGE * self._full_per_s:
            per_s = min(self._per_s * factor, sqrt(self._per_s * failed_per_s))
            factor = min(factor**2, 4)
            if not self._passes(cluster, per_s):
                failed_per_s = per_s

    def _passes(self, cluster: Cluster, per_s: float) -> bool:
        if self._per_s >= RANGE * self._full_per_s:
            return False
        if outcome := replay_if_met(self._traffic, cluster, self._traffic.per_s / per_s, GOOD_SHARE):
            self._per_s, self._passed = per_s, (cluster, outcome)
        return outcome is not None


def _work_s(traffic: Traffic, cluster: Cluster) -> tuple[float, float]:
    """Estimate the time that an average request takes of a prefill worker and of a decode worker."""
    costs, arrivals = cluster.worker.compute, traffic.arrivals
    prefill_s = fmean(costs.prefill_s(a.reusable_tokens // 2, a.prompt_tokens) for a in arrivals)
    steps = fmean(a.output_tokens for a in arrivals)
    context = fmean(a.output_tokens * (a.prompt_tokens + a.output_tokens / 2) for a in arrivals) / steps
    stream_s = costs.row_s(context)
    attended, tpot_slo_s = costs.sparsity.context(context), cluster.slos.tpot_s or inf
    in_time = bisect_right(range(1, MAX_ADMITTED + 1), tpot_slo_s, key=lambda n: costs.decode_s(n, n * attended))
    streams = max(1, min(cluster.worker.prompts_held(ceil(context)), in_time))
    return prefill_s, steps * (stream_s + costs.pass_s(streams) / streams)


def _result(cluster: Cluster, per_s: float, goodput: float | None, outcome: Outcome) -> Result:
    merit = outcome.slo_share if goodput is None else goodput
    return Result(
        policy=cluster.policy,
        prefill=cluster.prefill,
        decode=cluster.workers - cluster.prefill,
        requests_per_s=per_s,
        goodput=goodput,
        outcome=outcome,
        spread=(merit, merit),
    )
