"""The ITL histogram. prometheus_client's own takes two locks for each observation, and this one sees every token."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import accumulate

from prometheus_client.core import HistogramMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import INF, floatToGoString


class TokenGaps(Collector):
    """The histogram has no lock, so only the event loop's thread may use it."""

    def __init__(self, name: str, meaning: str, bounds_s: Sequence[float]) -> None:
        self._name = name
        self._meaning = meaning
        self._bounds_s = (*bounds_s, INF)
        self._counts = [0] * len(self._bounds_s)
        self._sum_s = 0.0

    def observe(self, gap_s: float, tokens: int) -> None:
        """Count tokens that are delivered together. The first comes after `gap_s`, and the others after no gap."""
        if tokens:
            self._counts[bisect_left(self._bounds_s, gap_s)] += 1
            self._counts[0] += tokens - 1
            self._sum_s += gap_s

    def collect(self) -> Iterator[HistogramMetricFamily]:
        buckets = list(zip(map(floatToGoString, self._bounds_s), accumulate(self._counts), strict=True))
        yield HistogramMetricFamily(self._name, self._meaning, buckets, self._sum_s)
