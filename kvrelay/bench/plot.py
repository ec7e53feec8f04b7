"""Draws a restore sweep."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

from kvrelay.bench.restore import Point

LINES = {
    "kv": ("always K and V", "#0072b2"),
    "hidden": ("always hidden states", "#009e73"),
    "recompute": ("always recompute", "#e69f00"),
    "auto": ("auto", "#000000"),
}


def plot_restores(points: Sequence[Point], title: str, path: Path) -> None:
    figure = Figure(figsize=(7.5, 4.4), layout="constrained")
    axes = figure.subplots()
    megabits = [point.bytes_per_s * 8 / 1e6 for point in points]
    for way, (label, colour) in LINES.items():
        width = 2.2 if way == "auto" else 1.3
        axes.loglog(megabits, [point.seconds[way] for point in points], "o-", ms=4, lw=width, c=colour, label=label)
    axes.loglog(megabits, [point.bound_s for point in points], "--", lw=1.2, c="#d55e00", label="two-resource bound")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}"))
    axes.set(title=title, xlabel="link, Mbit/s", ylabel="seconds until the decode worker has the state")
    axes.grid(alpha=0.25)
    axes.legend(frameon=False, loc="lower left")
    figure.savefig(path, dpi=110)
