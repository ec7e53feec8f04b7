"""Prints the results of `kvrelay bench transfer` and `kvrelay bench restore` as tables."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from kvrelay.results import TransferResult
from kvrelay.tables import print_table
from kvrelay.units import format_rate, format_size

if TYPE_CHECKING:
    from kvrelay.bench.restore import RateResult


def print_transfers(results: Sequence[TransferResult]) -> None:
    """Print one row for each link, layout and size. Paged sizes that round up to the same blocks share a row."""
    rows = {(r.source, r.target, r.transport, r.layout, r.bytes): r for r in results}.values()
    print_table(
        ("link", "transport", "layout", "size", "ms", "GB/s", "share of the limit"),
        (
            (
                f"{r.source} to {r.target}",
                r.transport,
                r.layout,
                format_size(r.bytes),
                f"{r.seconds * 1000:.2f}",
                f"{r.bytes_per_s / 1e9:.3f}",
                _share_of_limit(r),
            )
            for r in sorted(rows, key=lambda r: (r.source, r.target, r.transport == "tcp", r.transport, r.layout))
        ),
    )


def _share_of_limit(result: TransferResult) -> str:
    if link := result.link_bytes_per_s:
        return f"{result.bytes_per_s / link:.0%} of the link's {format_rate(link)}"
    return (
        f"{result.bytes_per_s / result.memcpy_bytes_per_s:.0%} of memcpy's {result.memcpy_bytes_per_s / 1e9:.1f} GB/s"
    )


def format_link_rate(result: "RateResult") -> str:
    if result.tie:
        return f"{format_rate(result.bytes_per_s)} (tie)"
    return format_rate(result.bytes_per_s) + ("" if result.limited else " (unlimited)")


def print_restores(results: "Sequence[RateResult]") -> None:
    def row(result: "RateResult") -> list[str]:
        times = (*result.seconds.values(), result.bound_s, result.auto_predicted_s)
        *fixed, auto = result.seconds.values()
        tokens = result.auto_tokens
        return [
            format_link_rate(result),
            *(f"{seconds * 1000:,.0f}" for seconds in times),
            f"{auto / min(fixed):.2f}",
            f"{auto / result.bound_s:.2f}",
            f"{tokens.kv}/{tokens.hidden}/{tokens.computed}",
        ]

    times = ("kv ms", "hidden ms", "recompute ms", "auto ms", "bound ms", "predicted ms")
    print_table(("link", *times, "auto/best", "auto/bound", "auto's kv/hidden/computed"), map(row, results))
