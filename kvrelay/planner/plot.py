"""Draws a plan."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from kvrelay.bench.plot import draw_restore_methods
from kvrelay.planner.comparison import Comparison
from kvrelay.planner.display import OWNERS, format_merit, policy_name
from kvrelay.planner.estimate import Estimate, link_times
from kvrelay.planner.hardware import Link
from kvrelay.planner.link_comparison import LinkComparison
from kvrelay.planner.simulator.search import Result
from kvrelay.planner.worker_profile import WorkerProfile
from kvrelay.units import format_rate


def plot_plan(
    model: str, profile: WorkerProfile, estimate: Estimate, comparison: Comparison | LinkComparison | None, path: Path
) -> None:
    figure = Figure(figsize=(7.5, 7 if comparison else 4.4), layout="constrained")
    panels = figure.subplots(2, height_ratios=(2, 1)) if comparison else [figure.subplots()]
    _draw_estimate(panels[0], model, profile, estimate)
    if isinstance(comparison, LinkComparison):
        _draw_links(panels[1], comparison)
    elif comparison:
        _draw_comparison(panels[1], comparison)
    figure.savefig(path, dpi=110)


def _draw_estimate(axes: Axes, model: str, profile: WorkerProfile, estimate: Estimate) -> None:
    break_even = estimate.break_even_bytes_per_s
    own = [link.bytes_per_s for link in profile.links]
    rates = np.geomspace(min(break_even / 30, own[0] / 2), max(break_even * 30, own[-1] * 2), 120).tolist()
    points = [link_times(profile.prices, estimate.prompt_tokens, Link("", rate, "")) for rate in rates]
    draw_restore_methods(axes, [8 * rate / 1e9 for rate in rates], [point.seconds for point in points], marker="")
    for rate, label, style in ((break_even, "break-even", "--"), *((rate, "your link", ":") for rate in own)):
        axes.axvline(8 * rate / 1e9, c="#666666", lw=1, ls=style, label=f"{label}, {format_rate(rate)}")
    axes.set(xlabel="link, Gbit/s", ylabel="seconds until a worker has the KV cache")
    axes.set_title(f"Restoring {estimate.prompt_tokens:,} tokens of {model} (estimated)", parse_math=False)
    axes.legend(loc="upper right", framealpha=0.9, edgecolor="none")


def _draw_comparison(axes: Axes, comparison: Comparison) -> None:
    results = comparison.policies
    names = [policy_name(result, comparison) for result in results]
    _draw_bars(axes, names, results, [result.policy == "kvrelay" for result in results])


def _draw_links(axes: Axes, comparison: LinkComparison) -> None:
    links = comparison.links
    names = [f"{format_rate(link.bytes_per_s)} per {OWNERS[comparison.link_per]}" for link in links]
    chosen = [link.bytes_per_s == comparison.sufficient_bytes_per_s for link in links]
    _draw_bars(axes, names, [link.result for link in links], chosen)


def _draw_bars(axes: Axes, names: list[str], results: Sequence[Result], highlighted: list[bool]) -> None:
    searched = results[0].goodput is not None
    bars = axes.barh(
        [f"{name}, {result.prefill} + {result.decode}" for name, result in zip(names, results, strict=True)],
        [result.merit for result in results],
        xerr=[[r.merit - r.spread[0] for r in results], [r.spread[1] - r.merit for r in results]],
        ecolor="#d55e00",
        color=["#000000" if is_highlighted else "#999999" for is_highlighted in highlighted],
    )
    axes.bar_label(bars, [format_merit(result) for result in results], padding=3)
    figure = "Goodput, requests/s" if searched else "Requests within the SLOs"
    axes.set(title=f"{figure}, by prefill + decode workers (simulated)", xticks=[], xmargin=0.45)
    axes.invert_yaxis()
    axes.spines[["top", "right", "bottom"]].set_visible(False)
