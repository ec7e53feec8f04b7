"""One gateway's Prometheus metrics."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import fields
from types import SimpleNamespace
from typing import cast, get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from kvrelay.cache.keys import BLOCK_TOKENS
from kvrelay.errors import STATUSES
from kvrelay.gateway.attempt_stats import AttemptStats
from kvrelay.gateway.token_gaps import TokenGaps
from kvrelay.gateway.worker_client import LossCause, WorkerClient
from kvrelay.protocol.job import Fetched
from kvrelay.results import Route, TierName, TokenSources, Usage

SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.02, 0.035, 0.05, 0.075, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120)
RATIOS = (0.02, 0.05, 0.1, 0.15, 0.25, 0.5, 1, 2, 5)
OUTCOMES = ("finished", "cancelled", *dict.fromkeys(status.outcome for status in STATUSES.values()))


class Metrics:
    def __init__(self, workers: Mapping[str, WorkerClient]) -> None:
        self.registry = registry = CollectorRegistry()
        registry.register(_WorkerCollector(workers))
        ProcessCollector(registry=registry)

        def histogram(name: str, meaning: str, buckets: tuple[float, ...] = SECONDS) -> Histogram:
            return Histogram(f"kvrelay_{name}", meaning, buckets=buckets, registry=registry)

        def counter(name: str, meaning: str, label: str, values: Iterable[str]) -> Counter:
            """Create a counter with every series at 0. Prometheus would otherwise miss a series' first increase."""
            made = Counter(f"kvrelay_{name}", meaning, [label], registry=registry)
            for value in values:
                made.labels(value)
            return made

        self.first_token = histogram("first_token_seconds", "TTFT: from a request's arrival to its first token")
        self.token_gaps = TokenGaps("kvrelay_token_gap_seconds", "ITL: between two tokens of an answer", SECONDS)
        registry.register(self.token_gaps)
        self._queue = histogram("queue_seconds", "Waiting for a worker or a copied prefix")
        self._prefill = histogram("prefill_seconds", "Computing a prompt")
        self._restore = histogram("restore_seconds", "Waiting for KV cache after the prefill has ended")
        self._error = histogram("prediction_error_ratio", "|predicted/actual - 1| of queue+prefill+restore", RATIOS)
        self.in_flight = Gauge("kvrelay_requests_in_flight", "Requests being answered", registry=registry)
        self.ready = Gauge("kvrelay_ready", "1 if every worker, gateway and link is ready", registry=registry)
        self.requests = counter("requests", "Requests, by how they ended", "outcome", OUTCOMES)
        self.recoveries = counter("recoveries", "Answers that moved to another worker", "cause", get_args(LossCause))
        self._routes = counter("routes", "Placements", "route", get_args(Route))
        sources = [field.name for field in fields(TokenSources)]
        self._state_tokens = counter("state_tokens", "Prompt tokens, by the source of their KV cache", "way", sources)
        self._loaded = counter("loaded_tokens", "Loaded from the tiers below the pool", "tier", get_args(TierName))
        self._state_bytes = counter("state_bytes", "Encoded bytes that crossed links", "way", ("kv", "hidden"))
        self._draft_tokens = counter("draft_tokens", "Tokens of speculative decoding", "kind", ("drafted", "accepted"))
        meaning = "Tokens of finished requests. The prompt tokens include the cached ones"
        self._tokens = Counter("kvrelay_tokens", meaning, ["tenant", "kind"], registry=registry)

    def count_transfer(self, fetched: Fetched) -> None:
        self._state_bytes.labels("kv").inc(fetched.wire_bytes - fetched.hidden_bytes)
        self._state_bytes.labels("hidden").inc(fetched.hidden_bytes)

    def count_attempt(self, stats: AttemptStats) -> None:
        self._routes.labels(stats.placement.route).inc()
        self._draft_tokens.labels("drafted").inc(stats.drafted)
        self._draft_tokens.labels("accepted").inc(stats.accepted)
        for fetched in stats.transfers:
            self.count_transfer(fetched)
        if not stats.prefills:
            return
        report = stats.report()
        for source, tokens in vars(report.tokens).items():
            self._state_tokens.labels(source).inc(tokens)
        for tier, tokens in vars(report.loaded).items():
            self._loaded.labels(tier).inc(tokens)
        ms, predicted = report.ms, report.predicted_ms
        self._queue.observe(ms.queue / 1000)
        self._prefill.observe(ms.prefill / 1000)
        if len(stats.prefills) > 1:
            self._restore.observe(ms.restore / 1000)
        if actual_ms := ms.queue + ms.prefill + ms.restore:
            self._error.observe(abs((predicted.queue + predicted.prefill + predicted.restore) / actual_ms - 1))

    def exposition(self, only_tenant: str | None) -> bytes:
        """Return every series, or with `only_tenant` just the token counts of that tenant."""
        if only_tenant is None:
            return generate_latest(self.registry)
        families = list(self._tokens.collect())
        for family in families:
            family.samples = [sample for sample in family.samples if sample.labels["tenant"] == only_tenant]
        return generate_latest(cast(Collector, SimpleNamespace(collect=lambda: families)))

    def count_usage(self, tenant: str, usage: Usage) -> None:
        for kind, tokens in vars(usage).items():
            self._tokens.labels(tenant, kind.removesuffix("_tokens")).inc(tokens)


class _WorkerCollector(Collector):
    def __init__(self, workers: Mapping[str, WorkerClient]) -> None:
        self._workers = workers

    def collect(self) -> Iterator[GaugeMetricFamily]:
        states = GaugeMetricFamily("kvrelay_worker", "1 for each worker", labels=("worker", "role", "state"))
        rates = GaugeMetricFamily("kvrelay_link_bytes_per_second", "Recent link rate", labels=("source", "target"))
        demand = GaugeMetricFamily(
            "kvrelay_kv_cache_demand_ratio",
            "The tokens of a worker's running and waiting requests, over the size of its KV cache",
            labels=("worker", "role"),
        )
        backlog = GaugeMetricFamily(
            "kvrelay_backlog_seconds", "The predicted time of a worker's queued prefills", labels=("worker", "role")
        )
        for worker in self._workers.values():
            states.add_metric((worker.id, worker.role, worker.state), 1)
            if not worker.alive:
                continue
            for source, costs in worker.link_costs.items():
                rates.add_metric((source, worker.id), 1 / costs.byte_s)
            load = worker.view([])
            demand.add_metric((worker.id, worker.role), 1 - load.free_tokens / (worker.info.blocks * BLOCK_TOKENS))
            backlog.add_metric((worker.id, worker.role), load.backlog_s)
        yield from (states, rates, demand, backlog)
