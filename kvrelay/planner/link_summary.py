"""The sentences that give a link comparison's verdict."""

from collections.abc import Iterator

from kvrelay.planner.display import OWNERS, format_change
from kvrelay.planner.link_comparison import Difference, LinkComparison
from kvrelay.planner.simulator.search import GOOD_SHARE
from kvrelay.planner.summary import why_slos_are_missed
from kvrelay.units import format_rate


def summarize_links(comparison: LinkComparison) -> Iterator[str]:
    """Yield the verdict, and then the evidence for each slower link."""
    *slower, fastest = comparison.links
    fastest_rate, sufficient = format_rate(fastest.bytes_per_s), comparison.sufficient_bytes_per_s
    if comparison.obstacle == "trace_too_short":
        yield "In simulation, the SLOs held however fast the requests came, so the trace is too short to compare links."
        return
    if sufficient is None:
        yield f"In simulation, no link suffices. At {fastest_rate}, {why_slos_are_missed(fastest.result)}"
        return

    differences = {link.bytes_per_s: link.difference for link in reversed(slower) if link.difference}
    next_slower = next((rate for rate in differences if rate < sufficient), None)
    undecided = next_slower if next_slower and differences[next_slower].suffices is None else None
    owner = f"for each {OWNERS[comparison.link_per]}"
    if sufficient < fastest.bytes_per_s:
        yield f"In simulation, {format_rate(sufficient)} {owner} suffices, and {fastest_rate} is not needed."
    elif undecided:
        yield f"In simulation, it is too close to tell whether {format_rate(undecided)} {owner} suffices."
    else:
        yield f"In simulation, {fastest_rate} {owner} is needed: no slower link of these suffices."

    merit = "SLO attainment" if fastest.result.goodput is None else "goodput"
    for rate, difference in differences.items():
        change = f"changes {merit} by {format_change(difference)}"
        yield f"Against {fastest_rate}, {format_rate(rate)} {change}, {_significance(difference)}."
    if undecided:
        yield "A longer trace has less noise."
    if fastest.result.outcome.slo_share < GOOD_SHARE and fastest.result.goodput is None:
        yield f"At this load, only {fastest.result.merit:.0%} of requests meet the SLOs even at {fastest_rate}."


def _significance(difference: Difference) -> str:
    if difference.within_noise:
        return "which is within the noise"
    if difference.change > 0:
        return "which is beyond the noise, so the router makes worse use of the faster link"
    return "which is beyond the noise, but small" if difference.suffices else "which is beyond the noise"
