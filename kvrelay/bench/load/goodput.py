"""Searches for the goodput: the highest request rate at which 90% of requests meet the SLOs."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import mean

from kvrelay.bench.load.driver import Driver, Run
from kvrelay.bench.load.latency import RequestResult, Slo
from kvrelay.bench.load.workload import Request, poisson

PRECISION = 1.1
MIN_IN_FLIGHT = 0.02
"""With fewer requests than this in flight on average, they hardly overlap, so a lower rate would not help."""


@dataclass(frozen=True)
class Trial:
    requests_per_s: float
    met: int
    missed: int
    passed: bool
    errors: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Goodput:
    requests_per_s: float
    """This is 0 if even requests that run alone miss the SLOs."""
    at_least: bool
    """This is true if the SLOs held with all requests arriving almost at once. Finding the limit takes more of them."""
    trials: tuple[Trial, ...]


async def find_goodput(
    driver: Driver, requests: Sequence[Request], slo: Slo, per_s: float, seed: int, on_trial: Callable[[Trial], None]
) -> tuple[Goodput, Run]:
    """Double or halve `per_s` until the limit is bracketed, then bisect. Also return the best passing, or last, run."""
    trials: list[Trial] = []
    low, high = 0.0, math.inf
    while high > low * PRECISION:
        trial, run = await _try_rate(driver, requests, slo, per_s, seed)
        trials.append(trial)
        on_trial(trial)
        if trial.passed or not low:
            reported = run
        if trial.passed:
            low = per_s
        else:
            high = per_s
        # Refusals say nothing about an answer's duration, and may have ended the run before any request finished.
        answered = [result.seconds for result in run.results if result.error is None]
        in_flight = per_s * (mean(answered) if answered else slo.second_token_s)
        if (not low and in_flight < MIN_IN_FLIGHT) or (high == math.inf and in_flight > 2 * len(requests)):
            break
        if high == math.inf:
            per_s *= 2
        else:
            per_s = math.sqrt(low * high) if low else per_s / 2
    return Goodput(low, high == math.inf, tuple(trials)), reported


async def _try_rate(
    driver: Driver, requests: Sequence[Request], slo: Slo, per_s: float, seed: int
) -> tuple[Trial, Run]:
    missed = 0
    allowed = len(requests) // 10

    def has_failed(result: RequestResult) -> bool:
        nonlocal missed
        if not slo.met_by(result):
            missed += 1
        return missed > allowed

    run = await driver.replay(poisson(requests, per_s, seed), skip_idle=True, should_stop=has_failed)
    await driver.warm_up()  # This waits for the cancelled requests to drain, and checks that the server is alive.
    return Trial(per_s, len(run.results) - missed, missed, missed <= allowed, run.error_counts), run
