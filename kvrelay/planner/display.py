"""Prints a plan's tables."""

from kvrelay.bench.load.metrics import Percentiles
from kvrelay.planner.comparison import Comparison
from kvrelay.planner.estimate import Estimate
from kvrelay.planner.link_comparison import Difference, LinkComparison, LinkResult
from kvrelay.planner.simulator.search import Result
from kvrelay.planner.topology import LinkOwner
from kvrelay.results import RestoreMethod
from kvrelay.tables import print_table
from kvrelay.units import format_bytes, format_rate, format_seconds

OWNERS: dict[LinkOwner, str] = {"worker": "worker", "gpu": "GPU", "host": "host"}


def print_estimate(estimate: Estimate) -> None:
    sizes = estimate.bytes_per_token
    forms: dict[str, RestoreMethod] = {"KV cache": "kv"}
    if not estimate.snapshot_bytes:
        forms["hidden states"] = "hidden"
    rows = ((name, f"{sizes[form]:,}", f"{sizes[f'{form}_8bit']:,}") for name, form in forms.items())
    print_table(("bytes per token", "exact", "int8 or fp8"), rows)
    print()
    methods: dict[str, RestoreMethod] = {**forms, "recompute": "recompute", "auto": "auto"}
    print_table(
        (f"{estimate.prompt_tokens:,} tokens over", "rate", *methods),
        (
            (
                link.name,
                f"{format_bytes(link.bytes_per_s)}/s",
                *(format_seconds(link.seconds[m]) for m in methods.values()),
            )
            for link in estimate.links
        ),
    )


def print_comparison(comparison: Comparison) -> None:
    searched = comparison.policies[0].goodput is not None
    heading = ("policy (simulated)", "prefill", "decode", "goodput, requests/s" if searched else "requests/s")
    figures = ("within SLOs", "TTFT p50, p90, p99", "ITL p50, p90, p99", "cached", "routes")
    print_table(heading + figures, (_row(result, comparison) for result in comparison.policies))


def print_links(comparison: LinkComparison) -> None:
    fastest = comparison.links[-1]
    merit = "within SLOs" if fastest.result.goodput is None else "goodput, requests/s"
    heading = (f"link per {OWNERS[comparison.link_per]} (simulated)", "prefill", "decode", merit)
    figures = (f"against {format_rate(fastest.bytes_per_s)}", "utilization: mean, busiest", "TTFT p50, p90, p99")
    print_table(heading + figures, map(_link_row, comparison.links))


def policy_name(result: Result, comparison: Comparison) -> str:
    return f"threshold of {comparison.threshold_tokens:,}" if result.policy == "threshold" else result.policy


def format_merit(result: Result) -> str:
    """Format the goodput, or at one load the SLO attainment, with its range over the replays."""
    merit, low, high = (
        f"{value:.1%}" if result.goodput is None else f"{float(f'{value:.3g}'):,.10g}"
        for value in (result.merit, *result.spread)
    )
    return f"at least {merit}" if result.at_least else f"{merit} ({low} to {high})"


def format_change(difference: Difference) -> str:
    low, high = difference.spread
    return f"{difference.change:+.1%} ({low:+.1%} to {high:+.1%})"


def _row(result: Result, comparison: Comparison) -> tuple[str, ...]:
    outcome = result.outcome
    searched = result.goodput is not None
    routed = sum(outcome.routes.values())
    return (
        policy_name(result, comparison),
        str(result.prefill),
        str(result.decode),
        format_merit(result) if searched else f"{result.requests_per_s:,.4g}",
        f"{outcome.slo_share:.1%}" if searched else format_merit(result),
        _percentiles(outcome.first_token_ms),
        _percentiles(outcome.gap_ms),
        f"{outcome.cached_share:.1%}",
        ", ".join(f"{route} {count / routed:.0%}" for route, count in outcome.routes.items()),
    )


def _link_row(link: LinkResult) -> tuple[str, ...]:
    result, difference = link.result, link.difference
    used = result.outcome.link_utilization
    return (
        format_rate(link.bytes_per_s),
        str(result.prefill),
        str(result.decode),
        format_merit(result),
        format_change(difference) if difference else "",
        f"{used.mean:.1%}, {used.busiest:.1%}",
        _percentiles(result.outcome.first_token_ms),
    )


def _percentiles(ms: Percentiles | None) -> str:
    return ", ".join(format_seconds(each / 1000) for each in (ms.p50, ms.p90, ms.p99)) if ms else ""
