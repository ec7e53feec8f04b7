"""Plots the time of each restore method against the link's rate."""

from collections.abc import Mapping, Sequence

from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter

from kvrelay.results import RestoreMethod

LINES: dict[RestoreMethod, tuple[str, str]] = {
    "kv": ("always KV cache", "#0072b2"),
    "hidden": ("always hidden states", "#009e73"),
    "recompute": ("always recompute", "#e69f00"),
    "auto": ("auto", "#000000"),
}


def draw_restore_methods(
    axes: Axes, rates: Sequence[float], seconds: Sequence[Mapping[RestoreMethod, float]], marker: str
) -> None:
    for method, (label, colour) in LINES.items():
        if method not in seconds[0]:
            continue
        width = 2.2 if method == "auto" else 1.3
        axes.loglog(rates, [each[method] for each in seconds], f"{marker}-", ms=4, lw=width, c=colour, label=label)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}"))
    axes.grid(alpha=0.25)
