"""Percentiles of the last two minutes, in memory that does not grow with the traffic."""

import math
from bisect import bisect_left
from collections import Counter
from itertools import accumulate

from msgspec import Struct

PERIOD_S = 5
PERIODS = 24
BUCKET_RATIO = 1.02
"""This ratio between histogram buckets keeps a percentile within 1% of a time that was observed."""
SHORTEST_S = 1e-6


class Percentiles(Struct, frozen=True):
    count: int
    p50_ms: float
    p95_ms: float


class LatencyView(Struct, frozen=True):
    overall: Percentiles | None
    periods: list[Percentiles | None]
    """The periods are listed oldest first."""


class Latency:
    def __init__(self) -> None:
        self._periods: dict[int, Counter[int]] = {}

    def observe(self, seconds: float, now: float) -> None:
        period = int(now // PERIOD_S)
        if period not in self._periods:
            self._periods = {number: counts for number, counts in self._periods.items() if number > period - PERIODS}
            self._periods[period] = Counter()
        self._periods[period][round(math.log(max(seconds, SHORTEST_S), BUCKET_RATIO))] += 1

    def view(self, now: float) -> LatencyView:
        last = int(now // PERIOD_S)
        periods = [self._periods.get(number) or Counter() for number in range(last - PERIODS + 1, last + 1)]
        overall = sum(periods, Counter[int]())
        return LatencyView(_percentiles(overall), [_percentiles(counts) for counts in periods])


def _percentiles(counts: Counter[int]) -> Percentiles | None:
    if not counts:
        return None
    buckets = sorted(counts)
    up_to = list(accumulate(map(counts.__getitem__, buckets)))
    p50_s, p95_s = (BUCKET_RATIO ** buckets[bisect_left(up_to, share * up_to[-1])] for share in (0.5, 0.95))
    return Percentiles(up_to[-1], round(p50_s * 1000, 3), round(p95_s * 1000, 3))
