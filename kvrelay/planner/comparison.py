"""Simulates each policy at its own best split, and says whether splitting pays."""

import os
import signal
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing import get_context
from typing import get_args

from kvrelay.planner.simulator.cluster import Cluster, Policy
from kvrelay.planner.simulator.search import Result, best_result
from kvrelay.planner.simulator.traffic import Traffic

WORTHWHILE = 1.05
"""A smaller gain is within what the search and the model can tell apart."""
WORTH_PROCESSES = 500
"""Requests."""


@dataclass(frozen=True, kw_only=True)
class Comparison:
    simulated: bool = True
    workers: int
    requests: int
    trace_requests_per_s: float
    reusable_share: float
    """Of the prompts' tokens, by a cache that never forgets."""
    ttft_slo_s: float | None
    tpot_slo_s: float | None
    threshold_tokens: int
    splitting_pays: bool | None
    """None if the trace is too short to find colocated workers' limit, or if the split's lead is within the spread."""
    prefill: int
    decode: int
    """With `prefill`, what is recommended."""
    policies: tuple[Result, ...]

    def of(self, policy: Policy) -> Result | None:
        return next((result for result in self.policies if result.policy == policy), None)


def compare(
    traffic: Traffic, cluster: Cluster, splits: range, time_scale: float | None, on_result: Callable[[Result], None]
) -> Comparison:
    """`splits` are the numbers of prefill workers that a policy which splits may have. There may be none."""
    policies = [policy for policy in get_args(Policy) if splits or policy == "colocated"]
    searches = [
        partial(best_result, traffic, replace(cluster, policy=p), range(1) if p == "colocated" else splits, time_scale)
        for p in policies
    ]
    results: dict[Policy, Result] = {}
    for result in _each(searches, in_parallel=len(traffic.arrivals) >= WORTH_PROCESSES):
        results[result.policy] = result
        on_result(result)
    split, colocated = results.get("kvrelay"), results["colocated"]
    pays = _splitting_pays(split, colocated)
    best = split if split and pays else colocated
    return Comparison(
        workers=cluster.workers,
        requests=len(traffic.arrivals),
        trace_requests_per_s=traffic.per_s,
        reusable_share=traffic.reusable_share,
        ttft_slo_s=cluster.targets.ttft_s,
        tpot_slo_s=cluster.targets.tpot_s,
        threshold_tokens=cluster.threshold_tokens,
        splitting_pays=pays,
        prefill=best.prefill,
        decode=best.decode,
        policies=tuple(results[policy] for policy in policies),
    )


def _splitting_pays(split: Result | None, colocated: Result) -> bool | None:
    if colocated.at_least:
        return None
    if split is None or split.merit <= WORTHWHILE * colocated.merit:
        return False
    return True if split.spread[0] > colocated.spread[1] else None


def _each(searches: list["partial[Result]"], in_parallel: bool) -> Iterator[Result]:
    if not in_parallel:
        yield from (search() for search in searches)
        return
    # An interruption then ends the children at once, and without a word.
    die_quietly = (signal.SIGINT, signal.SIG_DFL)
    processes = min(len(searches), os.cpu_count() or 1)
    with ProcessPoolExecutor(processes, get_context("spawn"), signal.signal, die_quietly) as pool:
        yield from (future.result() for future in as_completed([pool.submit(search) for search in searches]))
