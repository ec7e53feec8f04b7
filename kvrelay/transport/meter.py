"""Measures a link from the payloads that cross it.

A payload's time is the link's latency, plus its bytes' time, plus however long either end waited for a processor.
The waiting cannot be told apart in a small payload, so such a payload only puts bounds on the link's rate.
"""

import time
from collections import deque
from statistics import fmean

from kvrelay.routing.costs import UNMEASURED_LINK, LinkCosts, corrected
from kvrelay.transport.wire import MAX_PIECE_BYTES

COST_MEMORY_S = 0.05
MOST_OVERHEAD_S = 1e-3
WORK_MEMORY = 0.8
CLOCK_DRIFT = 2e-4
"""The most by which two machines' clocks are taken to part, in seconds a second."""
WAKEUPS_A_PAYLOAD = 8
"""A payload wakes threads about this often, and each wake-up may wait as long as an announcement does."""
LEAST_JITTER_S, MOST_JITTER_S = 0.02, 0.2
ANNOUNCEMENTS_KEPT = 32
PAYLOADS_TO_CONFIRM = 3
"""A slow link delays every payload and a stall delays one, so this many small ones in a row must be late."""


class LinkMeter:
    def __init__(self) -> None:
        self.costs = UNMEASURED_LINK
        self.last_arrival_at = time.monotonic()
        self._least_round_trip_s = float("inf")
        self._worked_bytes = self._worked_s = 0.0
        self._clock_offset = float("inf")
        self._offset_taken_at = 0.0
        self._announcement_delays_s = deque([0.0], maxlen=ANNOUNCEMENTS_KEPT)
        self._payloads: deque[tuple[int, float]] = deque(maxlen=PAYLOADS_TO_CONFIRM)
        """The size and time of each recent payload."""

    @property
    def jitter_s(self) -> float:
        """How much of a payload's time may be waiting for a processor, judged by how late announcements come."""
        delays_s = list(self._announcement_delays_s)
        delay_s = max(fmean(delays_s), fmean(delays_s[-PAYLOADS_TO_CONFIRM:]))  # it rises quickly and falls slowly
        return min(max(WAKEUPS_A_PAYLOAD * delay_s, LEAST_JITTER_S), MOST_JITTER_S)

    def record_announcement(self, ready_at: float) -> None:
        """The least that an announcement has ever lagged is the difference between the two clocks."""
        now = time.monotonic()
        self._clock_offset = min(now - ready_at, self._clock_offset + CLOCK_DRIFT * (now - self._offset_taken_at))
        self._offset_taken_at = now
        self._announcement_delays_s.append(now - self._began_at(ready_at))

    def record_round_trip(self, round_trip_s: float) -> None:
        """Only the least is the link's: a probe may also have waited for other payloads, or for a busy processor."""
        self._least_round_trip_s = min(self._least_round_trip_s, round_trip_s)
        self.costs = self.costs._replace(message_s=self._least_round_trip_s)

    def record_arrival(self, size: int, ready_at: float) -> None:
        """Correct the rate. A small payload lowers it only by lateness that waiting does not explain."""
        began_at, self.last_arrival_at = self._began_at(ready_at), time.monotonic()
        if not size:
            return
        took_s, jitter_s, byte_s = self.last_arrival_at - began_at, self.jitter_s, self.costs.byte_s
        # Plans charge by the byte, so little of a payload's time may be put down to anything else.
        overhead_s = min(2 * self.costs.message_s, MOST_OVERHEAD_S)
        self._payloads.append((size, took_s))
        # On a fast link even the largest piece is over within the jitter, and no better evidence will come.
        is_small = size * byte_s < jitter_s and size < MAX_PIECE_BYTES / 2
        if is_small:
            least_byte_s = min((seconds - jitter_s) / count for count, seconds in self._payloads)
            # A payload behind a late one looks quick, so only its whole time since it was ready shows a faster link.
            since_ready_s = self.last_arrival_at - ready_at - self._clock_offset
            took_s = min(since_ready_s, overhead_s + size * max(byte_s, least_byte_s))
        prices = corrected(LinkCosts(overhead_s, byte_s), (1, size, 0), took_s, COST_MEMORY_S)
        self.costs = self.costs._replace(byte_s=prices.byte_s)

    def record_cpu_time(self, size: int, processor_s: float) -> None:
        """Taking a payload in and unpacking it kept the processor from computing for this long."""
        self._worked_bytes = self._worked_bytes * WORK_MEMORY + size
        self._worked_s = self._worked_s * WORK_MEMORY + processor_s
        self.costs = self.costs._replace(receiving_byte_s=self._worked_s / max(self._worked_bytes, 1))

    def _began_at(self, ready_at: float) -> float:
        """The link worked on a payload from when it was ready, or from when the one before had arrived."""
        return max(self.last_arrival_at, ready_at + self._clock_offset)
