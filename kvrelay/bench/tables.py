"""Benchmark results as people read them."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from kvrelay.results import TransferResult
from kvrelay.tables import print_table
from kvrelay.units import format_rate, format_size

if TYPE_CHECKING:
    from kvrelay.bench.restore import RateResult


def print_transfers(results: Sequence[TransferResult]) -> None:
    """Sizes that round up to the same number of blocks get one row."""
    rows = {(r.source, r.target, r.transport, r.layout, r.bytes): r for r in results}.values()
    print_table(
        ("link", "transport", "layout", "size", "ms", "GB/s", "memcpy GB/s"),
        (
            (
                f"{r.source} to {r.target}",
                r.transport,
                r.layout,
                format_size(r.bytes),
                f"{r.seconds * 1000:.2f}",
                f"{r.bytes_per_s / 1e9:.3f}",
                f"{r.memcpy_bytes_per_s / 1e9:.1f}",
            )
            for r in sorted(rows, key=lambda r: (r.source, r.target, r.transport == "tcp", r.layout))
        ),
    )


def format_link_rate(point: "RateResult") -> str:
    return format_rate(point.bytes_per_s) + (" (tie)" if point.tie else "" if point.limited else " (unlimited)")


def print_restores(points: "Sequence[RateResult]") -> None:
    def row(point: "RateResult") -> list[str]:
        times = (*point.seconds.values(), point.bound_s, point.auto_predicted_s)
        *fixed, auto = point.seconds.values()
        tokens = point.auto_tokens
        return [
            format_link_rate(point),
            *(f"{seconds * 1000:,.0f}" for seconds in times),
            f"{auto / min(fixed):.2f}",
            f"{auto / point.bound_s:.2f}",
            f"{tokens.kv}/{tokens.hidden}/{tokens.computed}",
        ]

    times = ("kv ms", "hidden ms", "recompute ms", "auto ms", "bound ms", "predicted ms")
    print_table(("link", *times, "auto/best", "auto/bound", "auto's kv/hidden/computed"), map(row, points))
