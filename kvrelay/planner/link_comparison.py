"""Simulates the router over links of several rates, and finds the slowest link that suffices."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile
from statistics import median
from typing import Literal

from kvrelay.planner.hardware import Link
from kvrelay.planner.processes import run_searches
from kvrelay.planner.simulator.cluster import Cluster
from kvrelay.planner.simulator.search import PRECISION, Result, best_split, median_result, on_every_ordering
from kvrelay.planner.simulator.traffic import Traffic
from kvrelay.planner.topology import LinkOwner
from kvrelay.planner.worker_profile import WorkerProfile

SMALL_LOSS = 0.05
"""A link suffices if it loses at most this share of the fastest link's merit."""
LARGE_LOSS = 0.15
"""No link is said to suffice while the noise leaves room for a loss above this share."""


@dataclass(frozen=True, kw_only=True)
class Difference:
    """A link's merit less the fastest link's on the same ordering, as a share of the fastest link's median."""

    change: float
    """The median over the orderings."""
    spread: tuple[float, float]
    """The range over the orderings, widened by the search's resolution. That of five holds the true median at 94%."""
    within_noise: bool
    """Whether `spread` includes zero."""
    suffices: bool | None
    """None if the noise is too large to tell."""


@dataclass(frozen=True, kw_only=True)
class LinkResult:
    bytes_per_s: float
    """The rate of one adapter."""
    result: Result
    by_ordering: tuple[float, ...]
    """The merit on the trace and on each of its reorderings, which are the same for every link."""
    difference: Difference | None
    """None for the fastest link, and for every link if the trace cannot compare them."""


@dataclass(frozen=True, kw_only=True)
class LinkComparison:
    simulated: bool = True
    workers: int
    requests: int
    link_per: LinkOwner
    workers_per_host: int
    obstacle: Literal["slos_missed", "trace_too_short"] | None
    """This says why the links cannot be compared, if they cannot."""
    sufficient_bytes_per_s: float | None
    """The rate of the slowest link that is shown to suffice. None if there is an obstacle."""
    links: tuple[LinkResult, ...]
    """The slowest link is first."""


def compare_links(
    traffic: Traffic,
    cluster: Cluster,
    profile: WorkerProfile,
    prefill_counts: range,
    time_scale: float | None,
    on_progress: Callable[[Link, str], None],
) -> LinkComparison:
    """Give each link its best count of `prefill_counts`, where 0 stands for colocated workers."""
    clusters = {link: replace(cluster, worker=profile.prices_over(link)) for link in profile.adapters}
    requests, fastest = len(traffic.arrivals), profile.adapters[-1]
    searches = {link: partial(best_split, traffic, clusters[link], prefill_counts, time_scale) for link in clusters}
    found: dict[Link, Result] = {}
    for link, result in run_searches(searches, requests):
        found[link] = result
        on_progress(link, "searched the ratios")

    # Each link's prefill-to-decode ratio was chosen on one noisy ordering of the trace. So each link also tries the
    # fastest link's ratio, and the fastest tries all of theirs. Otherwise a lucky choice could pass for a faster link.
    repeats = {}
    for link in clusters:
        rivals = clusters if link == fastest else [fastest]
        other_splits = sorted({found[rival].prefill for rival in rivals} - {found[link].prefill})
        repeats[link] = partial(on_every_ordering, traffic, clusters[link], found[link], time_scale, other_splits)
    runs: dict[Link, list[Result]] = {}
    for link, results in run_searches(repeats, requests):
        runs[link] = results
        on_progress(link, "replayed the reorderings")
    return judge_links({link: runs[link] for link in clusters}, cluster.workers, requests, profile)


def judge_links(
    runs: Mapping[Link, Sequence[Result]], workers: int, requests: int, profile: WorkerProfile
) -> LinkComparison:
    """`runs` has each link's result on every ordering, with the slowest link first."""
    *slower, fastest = runs
    merits = {link: tuple(result.merit for result in results) for link, results in runs.items()}
    obstacle = _obstacle(runs[fastest])
    resolution = 1 / requests if runs[fastest][0].goodput is None else PRECISION - 1
    differences = {} if obstacle else {link: difference(merits[link], merits[fastest], resolution) for link in slower}
    # A link that is slower than one that falls short can only seem to suffice by chance.
    eligible = takewhile(lambda link: differences[link].suffices is not False, reversed(differences))
    sufficient = [fastest, *(link for link in eligible if differences[link].suffices)][-1]
    return LinkComparison(
        workers=workers,
        requests=requests,
        link_per=profile.topology.link_per,
        workers_per_host=profile.topology.workers_per_host,
        obstacle=obstacle,
        sufficient_bytes_per_s=None if obstacle else sufficient.bytes_per_s,
        links=tuple(
            LinkResult(
                bytes_per_s=link.bytes_per_s,
                result=median_result(results),
                by_ordering=merits[link],
                difference=differences.get(link),
            )
            for link, results in runs.items()
        ),
    )


def difference(merits: Sequence[float], fastest: Sequence[float], resolution: float) -> Difference:
    changes = [(own - other) / median(fastest) for own, other in zip(merits, fastest, strict=True)]
    change, low, high = median(changes), min(changes) - resolution, max(changes) + resolution
    suffices: bool | None = None
    if change >= -SMALL_LOSS and low >= -LARGE_LOSS:
        suffices = True
    elif change < -SMALL_LOSS and high < 0:
        suffices = False
    return Difference(change=change, spread=(low, high), within_noise=low <= 0 <= high, suffices=suffices)


def _obstacle(fastest: Sequence[Result]) -> Literal["slos_missed", "trace_too_short"] | None:
    if any(result.at_least for result in fastest):
        return "trace_too_short"
    return None if median_result(fastest).merit else "slos_missed"
