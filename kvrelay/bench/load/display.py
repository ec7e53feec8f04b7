"""Benchmarks side by side, as a table and as a plot."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from kvrelay.bench.load.goodput import Goodput
from kvrelay.bench.load.metrics import BenchmarkResult, Percentiles, ScenarioMetrics
from kvrelay.tables import print_table
from kvrelay.terminal import show

# A panel's title, and the field of Figures that it shows.
FIRST_TOKEN = ("first token, ms (lower is better)", "first_token_ms.p50")
SECOND_TOKEN = ("p90 second token, ms (lower is better)", "second_token_ms.p90")
TOKEN_TIME = ("ms a token (lower is better)", "token_time_ms.p50")
GAP = ("p99 gap, ms (lower is better)", "gap_ms.p99")
THROUGHPUT = ("tokens/s (higher is better)", "tokens_per_s")
GOODPUT = ("requests/s (higher is better)", "goodput.requests_per_s")
PANELS = {
    "single": (FIRST_TOKEN, TOKEN_TIME),
    "burst": (THROUGHPUT,),
    "interference": (GAP, FIRST_TOKEN),
    "goodput": (GOODPUT,),
}


def print_benchmarks(benchmarks: Sequence[BenchmarkResult]) -> None:
    for scenario, results in _by_scenario(benchmarks):
        columns = [_cells(figures) if figures else {} for figures in results]
        labels = dict.fromkeys(label for column in columns for label in column)
        rows = [(label, *(column.get(label, "") for column in columns)) for label in labels]
        print_table((scenario, *(benchmark.name for benchmark in benchmarks)), [row for row in rows if any(row[1:])])
        print()
    for benchmark in benchmarks:
        show(f"{benchmark.name} served {benchmark.model}")


def differences(benchmarks: Sequence[BenchmarkResult]) -> Iterator[str]:
    """What makes a comparison unfair."""
    if len({benchmark.slo for benchmark in benchmarks}) > 1:
        yield "the latency targets differ"
    for scenario, results in _by_scenario(benchmarks):
        if len(workloads := {figures.workload for figures in results if figures}) > 1:
            yield f"{scenario} had different requests: {'; '.join(sorted(workloads))}"


def plot_benchmarks(benchmarks: Sequence[BenchmarkResult], path: Path) -> None:
    from matplotlib.figure import Figure

    panels = [
        (f"{scenario}: {title}", [_read(figures, field) for figures in results])
        for scenario, results in _by_scenario(benchmarks)
        for title, field in PANELS.get(scenario, (SECOND_TOKEN, GAP))
    ]
    rows, places = (len(panels) + 1) // 2, range(len(benchmarks))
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


def _read(value: Any, field: str) -> Any:
    for name in field.split("."):
        value = value and getattr(value, name)
    return value


def _by_scenario(benchmarks: Sequence[BenchmarkResult]) -> Iterator[tuple[str, list[ScenarioMetrics | None]]]:
    by_name = [{figures.scenario: figures for figures in benchmark.results} for benchmark in benchmarks]
    for scenario in dict.fromkeys(name for results in by_name for name in results):
        yield scenario, [results.get(scenario) for results in by_name]


def _cells(figures: ScenarioMetrics) -> dict[str, str]:
    goodput, routed = figures.goodput, sum(figures.routes.values())

    def cell(name: str) -> str:
        if (value := getattr(figures, name)) is None:
            return ""
        text, of = (_percentiles(value), "p50 ") if isinstance(value, Percentiles) else (_number(value), "")
        spread = figures.spread.get(name)
        return f"{text} ({of}{_number(spread[0])} to {_number(spread[1])})" if spread else text

    return {
        "goodput, requests/s": _goodput(goodput) if goodput else "",
        "first token, ms (p50 / p90 / p99)": cell("first_token_ms"),
        "second token, ms": cell("second_token_ms"),
        "time a token, ms": cell("token_time_ms"),
        "gap, ms": cell("gap_ms"),
        "longest gap, ms": cell("longest_gap_ms"),
        "tokens/s": cell("tokens_per_s"),
        "requests/s": cell("requests_per_s"),
        "within the targets": f"{figures.slo_share:.0%} of {figures.requests}",
        "failed": str(sum(figures.errors.values()) or ""),
        "prompt tokens cached": "" if figures.cached_share is None else f"{figures.cached_share:.0%}",
        "routes": ", ".join(f"{route} {count / routed:.0%}" for route, count in figures.routes.items() if count),
        "the client's use of a core": f"{figures.client_cores:.1%}",
    }


def _goodput(goodput: Goodput) -> str:
    rate = "at least " * goodput.at_least + _number(goodput.requests_per_s)
    failed = [trial.requests_per_s for trial in goodput.trials if not trial.passed]
    return f"{rate} ({_number(min(failed))} failed)" if failed else rate


def _percentiles(ms: Percentiles) -> str:
    return " / ".join(map(_number, (ms.p50, ms.p90, ms.p99)))


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
