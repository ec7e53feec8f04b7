"""Shows the results of one or more servers side by side, as a table or a plot."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from kvrelay.bench.load.goodput import Goodput
from kvrelay.bench.load.metrics import BenchmarkResult, Percentiles, ScenarioMetrics
from kvrelay.tables import print_table
from kvrelay.terminal import show

# Each panel of the plot has a title and shows one field of ScenarioMetrics.
TTFT = ("TTFT, ms (lower is better)", "first_token_ms.p50")
SECOND_TOKEN = ("p90 time to second token, ms (lower is better)", "second_token_ms.p90")
TPOT = ("TPOT, ms (lower is better)", "token_time_ms.p50")
ITL = ("p99 ITL, ms (lower is better)", "gap_ms.p99")
THROUGHPUT = ("tokens/s (higher is better)", "tokens_per_s")
GOODPUT = ("requests/s (higher is better)", "goodput.requests_per_s")
PANELS = {
    "single": (TTFT, TPOT),
    "burst": (THROUGHPUT,),
    "interference": (ITL, TTFT),
    "goodput": (GOODPUT,),
}


def print_benchmarks(benchmarks: Sequence[BenchmarkResult]) -> None:
    for scenario, results in _by_scenario(benchmarks):
        columns = [_cells(metrics) if metrics else {} for metrics in results]
        labels = dict.fromkeys(label for column in columns for label in column)
        rows = [(label, *(column.get(label, "") for column in columns)) for label in labels]
        print_table((scenario, *(benchmark.name for benchmark in benchmarks)), [row for row in rows if any(row[1:])])
        print()
    for benchmark in benchmarks:
        show(f"{benchmark.name} served {benchmark.model}")
        conditions = {"sampling": benchmark.sampling, "client's processor": benchmark.processor}
        for name, value in (
            conditions | {"as stated": benchmark.stated_settings} | benchmark.reported_settings
        ).items():
            if value:
                show(f"  {name}: {value}")


def differences(benchmarks: Sequence[BenchmarkResult]) -> Iterator[str]:
    """Yield each difference between the runs that makes comparing them unfair."""
    if len({benchmark.slo for benchmark in benchmarks}) > 1:
        yield "the SLOs differ"
    if len(samplings := {str(benchmark.sampling) for benchmark in benchmarks}) > 1:
        yield f"the sampling differs: {'; '.join(sorted(samplings))}"
    if len(processors := {str(benchmark.processor) for benchmark in benchmarks if benchmark.processor}) > 1:
        yield f"the processors differ: {'; '.join(sorted(processors))}"
    for scenario, results in _by_scenario(benchmarks):
        if len(workloads := {metrics.workload for metrics in results if metrics}) > 1:
            yield f"{scenario} had different requests: {'; '.join(sorted(workloads))}"


def plot_benchmarks(benchmarks: Sequence[BenchmarkResult], path: Path) -> None:
    from matplotlib.figure import Figure

    panels = [
        (f"{scenario}: {title}", [_nested_field(metrics, field) for metrics in results])
        for scenario, results in _by_scenario(benchmarks)
        for title, field in PANELS.get(scenario, (SECOND_TOKEN, ITL))
    ]
    rows = (len(panels) + 1) // 2
    places = range(len(benchmarks))
    figure = Figure(figsize=(11, rows * (0.9 + 0.3 * len(benchmarks))), layout="constrained")
    for number, (title, values) in enumerate(panels, 1):
        axes = figure.add_subplot(rows, min(2, len(panels)), number)
        bars = axes.barh(places, [value or 0 for value in values], color=[f"C{place}" for place in places])
        axes.bar_label(bars, ["not measured" if value is None else _number(value) for value in values], padding=3)
        axes.set_yticks(places, [benchmark.name for benchmark in benchmarks], parse_math=False)
        axes.set_title(title, loc="left", fontsize=10, parse_math=False)
        axes.set(xticks=[], xmargin=0.2)
        axes.invert_yaxis()
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=110)


def _nested_field(value: Any, field: str) -> Any:
    for name in field.split("."):
        value = value and getattr(value, name)
    return value


def _by_scenario(benchmarks: Sequence[BenchmarkResult]) -> Iterator[tuple[str, list[ScenarioMetrics | None]]]:
    by_name = [{metrics.scenario: metrics for metrics in benchmark.results} for benchmark in benchmarks]
    for scenario in dict.fromkeys(name for results in by_name for name in results):
        yield scenario, [results.get(scenario) for results in by_name]


def _cells(metrics: ScenarioMetrics) -> dict[str, str]:
    routed = sum(metrics.routes.values())

    def cell(name: str) -> str:
        if (value := getattr(metrics, name)) is None:
            return ""
        text = _format_percentiles(value) if isinstance(value, Percentiles) else _number(value)
        label = "p50 " if isinstance(value, Percentiles) else ""
        spread = metrics.spread.get(name)
        return f"{text} ({label}{_number(spread[0])} to {_number(spread[1])})" if spread else text

    return {
        "goodput, requests/s": _format_goodput(metrics.goodput) if metrics.goodput else "",
        "TTFT, ms (p50 / p90 / p99)": cell("first_token_ms"),
        "time to second token, ms": cell("second_token_ms"),
        "TPOT, ms": cell("token_time_ms"),
        "ITL, ms": cell("gap_ms"),
        "longest ITL, ms": cell("longest_gap_ms"),
        "tokens/s": cell("tokens_per_s"),
        "requests/s": cell("requests_per_s"),
        "within the SLOs": f"{metrics.slo_share:.0%} of {metrics.requests}",
        "failed": str(sum(metrics.errors.values()) or ""),
        "prompt tokens cached": "" if metrics.cached_share is None else f"{metrics.cached_share:.0%}",
        "routes": ", ".join(f"{route} {count / routed:.0%}" for route, count in metrics.routes.items() if count),
        "the client's use of a core": f"{metrics.client_cores:.1%}",
    }


def _format_goodput(goodput: Goodput) -> str:
    rate = ("at least " if goodput.at_least else "") + _number(goodput.requests_per_s)
    failed = [trial.requests_per_s for trial in goodput.trials if not trial.passed]
    return f"{rate} ({_number(min(failed))} failed)" if failed else rate


def _format_percentiles(ms: Percentiles) -> str:
    return " / ".join(map(_number, (ms.p50, ms.p90, ms.p99)))


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
