"""The highest request rate at which nine requests in ten meet the latency targets."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import mean

from kvrelay.bench.load.driver import Driver, Run
from kvrelay.bench.load.latency import RequestResult, Slo
from kvrelay.bench.load.workload import Request, poisson

PRECISION = 1.1
NEARLY_ALONE = 0.02
"""Requests in flight, on average, below which a lower rate would not help."""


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
    """0 if the targets are missed even by requests that run alone."""
    at_least: bool
    """The targets held with the requests arriving all but at once, so it takes more of them to find the limit."""
    trials: tuple[Trial, ...]


async def find_goodput(
    driver: Driver, requests: Sequence[Request], slo: Slo, per_s: float, seed: int, on_trial: Callable[[Trial], None]
) -> tuple[Goodput, Run]:
    """Doubles or halves `per_s` until the limit is bracketed, then bisects. The run is the best that passed, if any."""
    trials: list[Trial] = []
    low, high = 0.0, math.inf
    while high > low * PRECISION:
        trial, run = await _try_rate(driver, requests, slo, per_s, seed)
        trials.append(trial)
        on_trial(trial)
        if trial.passed or not low:
            shown = run
        low, high = (per_s, high) if trial.passed else (low, per_s)
        # Refusals say nothing of how long an answer takes, and may have ended the run before any came.
        answered = [call.seconds for call in run.calls if call.error is None]
        in_flight = per_s * (mean(answered) if answered else slo.second_token_s)
        if (not low and in_flight < NEARLY_ALONE) or (high == math.inf and in_flight > 2 * len(requests)):
            break
        per_s = per_s * 2 if high == math.inf else math.sqrt(low * high) if low else per_s / 2
    return Goodput(low, high == math.inf, tuple(trials)), shown


async def _try_rate(
    driver: Driver, requests: Sequence[Request], slo: Slo, per_s: float, seed: int
) -> tuple[Trial, Run]:
    missed, allowed = 0, len(requests) // 10

    def lost(call: RequestResult) -> bool:
        nonlocal missed
        missed += not slo.met_by(call)
        return missed > allowed

    run = await driver.replay(poisson(requests, per_s, seed), skip_idle=True, enough=lost)
    await driver.warm_up()  # queues behind whatever the server has not yet dropped, and shows that it still lives
    return Trial(per_s, len(run.calls) - missed, missed, missed <= allowed, run.error_counts), run
