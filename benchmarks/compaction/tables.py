"""Prints the results as tables. A figure after ± is a standard error."""

from statistics import fmean
from typing import get_args

from benchmarks.compaction.facts import is_right
from benchmarks.compaction.records import Cost, Margins, Measure, Quality, Results, Serving
from benchmarks.compaction.summary import by_case, by_title, estimate, pooled, title
from kvrelay.tables import print_table
from kvrelay.units import format_bytes, format_rate, format_seconds

Z_95 = 1.96


def print_results(results: Results) -> None:
    for heading, records in by_title(results.of(Quality)).items():
        print(f"\n{heading}")
        _print_quality(records)
    if costs := results.of(Cost):
        print("\nCompacting")
        _print_costs(costs)
    for serving in results.of(Serving):
        print(f"\nThrough a server: {title(serving.subject)}")
        _print_serving(serving)
    if margins := results.of(Margins):
        print("\nRight answers with and without margin notes")
        _print_margins(margins)


def _print_quality(records: list[Quality]) -> None:
    measures = [measure for measure in get_args(Measure) if pooled(records, measure)]
    rows = []
    for (method, ratio), passages in by_case(records).items():
        first = passages[0]
        step_share = fmean(each.step_s / each.whole_step_s for each in passages)
        rows.append(
            (
                method if method == "whole" else f"{method}, {ratio}x",
                f"{format_bytes(first.state_bytes)} (1/{first.whole_bytes / first.state_bytes:.1f})",
                f"{first.largest_share:.1%}",
                format_seconds(fmean(each.restore_s for each in passages)),
                f"{format_seconds(fmean(each.step_s for each in passages))} ({step_share:.2f}x)",
                *(_format_scores(measure, pooled(passages, measure)) for measure in measures),
            )
        )
    print_table(("state", "bytes", "largest share", "restore from host", "decode step", *measures), rows)


def _format_scores(measure: Measure, scores: list[float]) -> str:
    if not scores:
        return ""
    mean, error = estimate(scores)
    figure = f"{mean:.3f} ± {error:.3f}" if measure == "KL" else f"{mean:.0%} ± {100 * error:.0f}"
    return f"{figure} (n={len(scores)})"


def _print_costs(costs: list[Cost]) -> None:
    rows = [
        (
            title(cost.subject),
            f"{cost.ratio}x",
            format_seconds(cost.prefill_s),
            format_seconds(cost.compact_s),
            f"{cost.compact_s / cost.prefill_s:.2f}",
            format_bytes(cost.peak_bytes),
            format_bytes(cost.whole_bytes),
        )
        for cost in sorted(costs, key=lambda cost: (cost.subject, cost.ratio))
    ]
    print_table(("context", "ratio", "prefill", "compacting", "in prefills", "peak memory", "whole KV cache"), rows)


def _print_serving(serving: Serving) -> None:
    whole = serving.contexts[0]
    rows = []
    for context in serving.contexts:
        sizes = ((context.pool_bytes, whole.pool_bytes), (context.disk_bytes, whole.disk_bytes))
        rows.append(
            (
                f"{context.ratio}x",
                format_seconds(context.create_s),
                *(f"{format_bytes(own)} (1/{of_whole / own:.1f})" for own, of_whole in sizes),
                f"{format_seconds(context.tpot_s)} ({context.tpot_s / whole.tpot_s:.2f}x)",
            )
        )
    print_table(("context", "creating", "in the pool", "on disk", "TPOT"), rows)
    rows = []
    for same in zip(*(context.first_tokens for context in serving.contexts), strict=True):
        link = same[0].link_bytes_per_s
        best_s = min(each.seconds for each in whole.first_tokens if each.link_bytes_per_s == link)
        cells = (f"{format_seconds(t.seconds)} ({best_s / t.seconds:.1f}x), {format_bytes(t.wire_bytes)}" for t in same)
        rows.append((format_rate(link) if link else "unlimited", same[0].setting, *cells))
    print("TTFT (its speed-up over the whole context's best setting on that link), and bytes on the wire")
    print_table(("link", "setting", *(f"{context.ratio}x" for context in serving.contexts)), rows)


def _print_margins(records: list[Margins]) -> None:
    groups = by_title(records)
    for model in sorted({record.subject.model for record in records}):
        groups[f"{model.rpartition('/')[2]}, all"] = [record for record in records if record.subject.model == model]
    rows = []
    for heading, group in groups.items():
        pairs = [(is_right(each.plain, each.expected), is_right(each.with_notes, each.expected)) for each in group]
        changes = [with_notes - plain for plain, with_notes in pairs]
        change, error = estimate(changes)
        right_notes = [[kept for note, kept in each.notes if is_right(note, each.expected)] for each in group]
        rows.append(
            (
                heading,
                str(len(group)),
                *(f"{fmean(column):.0%}" for column in zip(*pairs, strict=True)),
                f"{changes.count(1)} / {changes.count(-1)}",
                f"{100 * change:+.0f} ({100 * (change - Z_95 * error):+.0f} to {100 * (change + Z_95 * error):+.0f})",
                f"{sum(map(bool, right_notes))} / {sum(map(any, right_notes))}",
            )
        )
    heading_row = ("questions", "plain", "with notes", "gained / lost", "points (95% interval)", "right note / kept")
    print_table(("document", *heading_row), rows)
