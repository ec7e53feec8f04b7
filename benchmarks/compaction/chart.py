"""Draws each measure against how much smaller the state is, with a row for each model and text."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullLocator, PercentFormatter

from benchmarks.compaction.records import Measure, Method, Quality
from benchmarks.compaction.summary import by_case, by_title, estimate, pooled

COLUMNS: dict[Measure, str] = {
    "KL": "KL divergence, nats\n(lower is better)",
    "quotations": "Quotations continued\n(tokens right)",
    "questions": "Questions answered",
    "strings": "Strings recalled exactly",
}
LINES: dict[Method, tuple[str, str]] = {
    "compacted": ("compacted", "#0072b2"),
    "first and last": ("first and last tokens", "#e69f00"),
}


def draw_chart(records: list[Quality], path: Path) -> None:
    groups = by_title(records)
    most = max(record.whole_bytes / record.state_bytes for record in records)
    figure = Figure(figsize=(10, 0.9 + 1.9 * len(groups)), layout="constrained")
    panels = figure.subplots(len(groups), len(COLUMNS), sharex=True, squeeze=False)
    panels[0][0].set_xlim(1.6, 1.25 * max(most, 16))
    for row, (title, group) in zip(panels, groups.items(), strict=True):
        row[0].set_ylabel(title.replace(", ", "\n").replace(" of ", " of\n"), fontsize=9, parse_math=False)
        for axes, measure in zip(row, COLUMNS, strict=True):
            _draw_panel(axes, group, measure)
    for top, bottom, heading in zip(panels[0], panels[-1], COLUMNS.values(), strict=True):
        top.set_title(heading, fontsize=10)
        bottom.set_xlabel("times smaller")
    figure.legend(*panels[0][-1].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path, dpi=110)


def _draw_panel(axes: Axes, records: list[Quality], measure: Measure) -> None:
    cases = by_case(records)
    axes.set_xscale("log", base=2)
    for method, (label, colour) in LINES.items():
        points = [
            (passages[0].whole_bytes / passages[0].state_bytes, *estimate(scores))
            for (own, _), passages in cases.items()
            if own == method and (scores := pooled(passages, measure))
        ]
        if points:
            ratios, means, errors = zip(*points, strict=True)
            axes.errorbar(ratios, means, errors, fmt="o-", ms=4, capsize=2, c=colour, label=label)
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axes.grid(alpha=0.25)
    if measure == "KL":
        axes.set_yscale("log")
        axes.set_ylim(min(1e-3, axes.get_ylim()[0]), max(1.0, axes.get_ylim()[1]))
        axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        axes.yaxis.set_minor_locator(NullLocator())
        return
    if whole := pooled(cases["whole", 1], measure):
        axes.axhline(estimate(whole).mean, c="#000000", lw=1, ls="--", label="whole KV cache")
    axes.set_ylim(-0.04, 1.04)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
