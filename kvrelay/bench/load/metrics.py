"""What a benchmark found, as it is saved and compared."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from statistics import median

import msgspec
import numpy as np

from kvrelay.bench.load.driver import Run
from kvrelay.bench.load.goodput import Goodput
from kvrelay.bench.load.latency import RequestResult, Slo
from kvrelay.errors import InvalidRequestError

VERSION = 1
SPREAD_FIGURES = (
    "first_token_ms",
    "second_token_ms",
    "token_time_ms",
    "gap_ms",
    "longest_gap_ms",
    "tokens_per_s",
    "requests_per_s",
)


@dataclass(frozen=True)
class Percentiles:
    p50: float
    p90: float
    p99: float


@dataclass(frozen=True, kw_only=True)
class ScenarioMetrics:
    """One scenario. Counts are over all of its rounds, and times and rates are the rounds' medians."""

    scenario: str
    workload: str
    """Equal for two results only if they were given the same work."""
    requests: int
    errors: dict[str, int]
    first_token_ms: Percentiles | None
    second_token_ms: Percentiles | None
    token_time_ms: Percentiles | None
    gap_ms: Percentiles | None
    longest_gap_ms: float | None = None
    """A few stalls among many short gaps do not show in p99."""
    tokens_per_s: float
    requests_per_s: float
    slo_share: float
    cached_share: float | None
    routes: dict[str, int]
    client_cores: float
    goodput: Goodput | None = None
    spread: dict[str, tuple[float, float]] = field(default_factory=dict)
    """The lowest and highest round, where there were several: of each rate, and of each time's p50."""


@dataclass(frozen=True, kw_only=True)
class BenchmarkResult:
    version: int = VERSION
    name: str
    model: str
    slo: Slo
    results: tuple[ScenarioMetrics, ...]


def summarise(
    scenario: str, workload: str, rounds: Sequence[Run], slo: Slo, client_cores: float, goodput: Goodput | None = None
) -> ScenarioMetrics:
    by_round = [_figures(scenario, workload, [run], slo, client_cores, goodput) for run in rounds]
    spread = {}
    for name in SPREAD_FIGURES:
        values = [getattr(figures, name) for figures in by_round]
        numbers = [value.p50 if isinstance(value, Percentiles) else value for value in values if value is not None]
        if len(numbers) > 1:
            spread[name] = (min(numbers), max(numbers))
    return replace(_figures(scenario, workload, rounds, slo, client_cores, goodput), spread=spread)


def _figures(
    scenario: str, workload: str, rounds: Sequence[Run], slo: Slo, client_cores: float, goodput: Goodput | None
) -> ScenarioMetrics:
    calls = [call for run in rounds for call in run.calls]
    counted = [call for call in calls if call.cached_tokens is not None]
    gaps_s = [_gaps_s(run) for run in rounds]
    longest = [max(gaps) for gaps in gaps_s if gaps]

    def percentiles(seconds: Callable[[RequestResult], float | None]) -> Percentiles | None:
        return _percentiles([[s for call in _answered(run) if (s := seconds(call)) is not None] for run in rounds])

    def rate(amount: Callable[[RequestResult], int]) -> float:
        return median(sum(map(amount, _answered(run))) / run.seconds if run.seconds else 0.0 for run in rounds)

    return ScenarioMetrics(
        scenario=scenario,
        workload=workload,
        requests=len(calls),
        errors=dict(Counter(error for run in rounds for error in run.errors).most_common()),
        first_token_ms=percentiles(lambda call: call.first_token_s),
        second_token_ms=percentiles(lambda call: call.second_token_s if call.tokens > 1 else None),
        token_time_ms=percentiles(lambda call: call.token_time_s),
        gap_ms=_percentiles(gaps_s),
        longest_gap_ms=1000 * median(longest) if longest else None,
        tokens_per_s=rate(lambda call: call.tokens),
        requests_per_s=rate(lambda call: 1),
        slo_share=sum(map(slo.met_by, calls)) / len(calls),
        cached_share=(
            sum(call.cached_tokens or 0 for call in counted) / sum(call.request.prompt_tokens for call in calls)
            if counted
            else None
        ),
        routes=dict(Counter(call.report.route for call in calls if call.report).most_common()),
        client_cores=client_cores,
        goodput=goodput,
    )


def parse_benchmark(text: str, name: str) -> BenchmarkResult:
    try:
        saved = msgspec.json.decode(text)
        if isinstance(saved, dict) and isinstance(version := saved.get("version"), int) and version > VERSION:
            raise InvalidRequestError(f"{name} has version {version}, from a newer kvrelay; this one reads {VERSION}")
        return msgspec.convert(saved, BenchmarkResult)
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(f"{name} is not the output of `kvrelay bench serve --json`: {error}") from None


def _answered(run: Run) -> list[RequestResult]:
    return [call for call in run.calls if call.error is None]


def _gaps_s(run: Run) -> list[float]:
    if run.stream_gaps_s is not None:
        return run.stream_gaps_s
    return [gap for call in _answered(run) for gap in call.gaps_s()]


def _percentiles(seconds_by_round: Sequence[Sequence[float]]) -> Percentiles | None:
    by_round = [np.percentile(seconds, (50, 90, 99)) for seconds in seconds_by_round if seconds]
    return Percentiles(*(1000 * np.median(by_round, axis=0)).tolist()) if by_round else None
