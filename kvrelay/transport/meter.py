"""Measures a link from the payloads that cross it."""

import time

from kvrelay.scheduler.costs import LinkCosts, corrected

COST_MEMORY_S = 0.05
CLOCK_DRIFT = 2e-4
"""The most by which two machines' clocks are taken to part, in seconds a second."""


class Meter:
    def __init__(self) -> None:
        self.costs = LinkCosts(message_s=1e-3, byte_s=1e-9)
        self.round_trip_s = self.costs.message_s
        self.last_arrival = time.monotonic()
        self._clock_offset = float("inf")
        self._offset_taken_at = 0.0

    def announced(self, ready_at: float) -> None:
        """The least that an announcement has ever lagged is the difference between the two clocks."""
        now = time.monotonic()
        self._clock_offset = min(now - ready_at, self._clock_offset + CLOCK_DRIFT * (now - self._offset_taken_at))
        self._offset_taken_at = now

    def arrived(self, size: int, ready_at: float) -> None:
        """The link worked on a payload from when it was ready, or from when the one before had arrived."""
        began = max(self.last_arrival, ready_at + self._clock_offset)
        self.last_arrival = time.monotonic()
        costs = corrected(self.costs, (1, size), self.last_arrival - began, COST_MEMORY_S)
        # Pieces are much of a size, so either price could explain a slow spell. An empty probe settles which.
        self.costs = costs._replace(message_s=min(max(costs.message_s, self.round_trip_s / 2), 2 * self.round_trip_s))
