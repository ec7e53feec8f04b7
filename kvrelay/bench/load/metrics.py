"""The metrics of `kvrelay bench serve`. The dataclasses are its JSON, a stored format, so no field may be renamed."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from statistics import median

import msgspec
import numpy as np

from kvrelay.bench.load.driver import Run
from kvrelay.bench.load.goodput import Goodput
from kvrelay.bench.load.latency import RequestResult, Slo
from kvrelay.bench.load.processor import Processor
from kvrelay.bench.load.sampling import GREEDY, Sampling
from kvrelay.bench.load.server_settings import ServerSettings
from kvrelay.errors import InvalidRequestError

VERSION = 1
SPREAD_METRICS = (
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
    """Counts are summed over the scenario's rounds. Times and rates are the medians of the rounds."""

    scenario: str
    workload: str
    """Two results have the same value here only if they were given the same requests."""
    requests: int
    errors: dict[str, int]
    first_token_ms: Percentiles | None  # TTFT
    second_token_ms: Percentiles | None
    token_time_ms: Percentiles | None  # TPOT
    gap_ms: Percentiles | None  # ITL
    longest_gap_ms: float | None = None
    """The longest ITL shows a few stalls among many short ITLs, which p99 hides."""
    tokens_per_s: float
    requests_per_s: float
    slo_share: float
    cached_share: float | None
    routes: dict[str, int]
    client_cores: float
    goodput: Goodput | None = None
    spread: dict[str, tuple[float, float]] = field(default_factory=dict)
    """With several rounds, this holds the lowest and highest round's value of each rate and of each time's p50."""


@dataclass(frozen=True, kw_only=True)
class BenchmarkResult:
    version: int = VERSION
    name: str
    model: str
    slo: Slo
    sampling: Sampling = GREEDY
    """A file without this field comes from a release that only sent greedy requests."""
    processor: Processor | None = None
    """This is the processor of the machine that ran the command."""
    reported_settings: ServerSettings = field(default_factory=dict)
    stated_settings: str = ""
    """The user wrote this about the server."""
    results: tuple[ScenarioMetrics, ...]


def summarise(
    scenario: str, workload: str, rounds: Sequence[Run], slo: Slo, client_cores: float, goodput: Goodput | None = None
) -> ScenarioMetrics:
    by_round = [_metrics(scenario, workload, [run], slo, client_cores, goodput) for run in rounds]
    spread = {}
    for name in SPREAD_METRICS:
        values = [getattr(metrics, name) for metrics in by_round]
        numbers = [value.p50 if isinstance(value, Percentiles) else value for value in values if value is not None]
        if len(numbers) > 1:
            spread[name] = (min(numbers), max(numbers))
    return replace(_metrics(scenario, workload, rounds, slo, client_cores, goodput), spread=spread)


def _metrics(
    scenario: str, workload: str, rounds: Sequence[Run], slo: Slo, client_cores: float, goodput: Goodput | None
) -> ScenarioMetrics:
    results = [result for run in rounds for result in run.results]
    cached = [result.cached_tokens for result in results if result.cached_tokens is not None]
    itls_s = [_itls_s(run) for run in rounds]
    longest = [max(itls) for itls in itls_s if itls]

    def percentiles(seconds: Callable[[RequestResult], float | None]) -> Percentiles | None:
        by_round = [map(seconds, _answered(run)) for run in rounds]
        return _percentiles([[value for value in values if value is not None] for values in by_round])

    def rate(amount: Callable[[RequestResult], int]) -> float:
        return median(sum(map(amount, _answered(run))) / run.seconds if run.seconds else 0.0 for run in rounds)

    return ScenarioMetrics(
        scenario=scenario,
        workload=workload,
        requests=len(results),
        errors=dict(Counter(error for run in rounds for error in run.errors).most_common()),
        first_token_ms=percentiles(lambda result: result.ttft_s),
        second_token_ms=percentiles(lambda result: result.second_token_s if result.tokens > 1 else None),
        token_time_ms=percentiles(lambda result: result.tpot_s),
        gap_ms=_percentiles(itls_s),
        longest_gap_ms=1000 * median(longest) if longest else None,
        tokens_per_s=rate(lambda result: result.tokens),
        requests_per_s=rate(lambda result: 1),
        slo_share=sum(map(slo.met_by, results)) / len(results),
        cached_share=sum(cached) / sum(result.request.prompt_tokens for result in results) if cached else None,
        routes=dict(Counter(result.report.route for result in results if result.report).most_common()),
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
    return [result for result in run.results if result.error is None]


def _itls_s(run: Run) -> list[float]:
    if run.stream_itls_s is not None:
        return run.stream_itls_s
    return [itl for result in _answered(run) for itl in result.itls_s()]


def _percentiles(seconds_by_round: Sequence[Sequence[float]]) -> Percentiles | None:
    by_round = [np.percentile(seconds, (50, 90, 99)) for seconds in seconds_by_round if seconds]
    return Percentiles(*(1000 * np.median(by_round, axis=0)).tolist()) if by_round else None
