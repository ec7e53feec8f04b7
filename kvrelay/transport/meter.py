"""Estimates a link's latency and rate from the payloads that cross it.

A payload's time is the link's latency, plus the time for its bytes, plus any time that either end waited for a CPU.
In a small payload that wait hides the bytes' time, so a small payload only puts bounds on the rate.
"""

import time
from collections import deque
from collections.abc import Callable
from statistics import fmean

from kvrelay.routing.costs import UNMEASURED_LINK, LinkCosts, corrected
from kvrelay.transport.wire import MAX_PIECE_BYTES

COST_MEMORY_S = 0.05  # The rate follows about this much of the most recent transfer time.
MAX_OVERHEAD_S = 1e-3
CPU_TIME_DECAY = 0.8  # Earlier CPU times keep this much of their weight at each new payload.
CLOCK_DRIFT = 2e-4
"""The assumed limit on the drift between two machines' clocks, in seconds per second."""
WAKEUPS_PER_PAYLOAD = 8
"""A payload wakes threads about this many times. Each wake-up may be as late as its `Piece` announcement."""
MIN_JITTER_S, MAX_JITTER_S = 0.02, 0.2
ANNOUNCEMENTS_KEPT = 32
PAYLOADS_TO_CONFIRM = 3
"""A slow link delays every payload and a stall only one, so the rate drops after this many late small ones."""


class LinkMeter:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self.costs = UNMEASURED_LINK
        self.last_arrival_at = self._clock()
        self._least_round_trip_s = float("inf")
        self._received_bytes = self._cpu_s = 0.0
        self._clock_offset = float("inf")
        self._offset_taken_at = 0.0
        self._announcement_delays_s = deque([0.0], maxlen=ANNOUNCEMENTS_KEPT)
        self._payloads: deque[tuple[int, float]] = deque(maxlen=PAYLOADS_TO_CONFIRM)  # (bytes, seconds)

    @property
    def jitter_s(self) -> float:
        """The part of a payload's time that may be a wait for a CPU, judged by how late announcements arrive."""
        delays_s = list(self._announcement_delays_s)
        delay_s = max(fmean(delays_s), fmean(delays_s[-PAYLOADS_TO_CONFIRM:]))  # It rises fast and falls slowly.
        return min(max(WAKEUPS_PER_PAYLOAD * delay_s, MIN_JITTER_S), MAX_JITTER_S)

    def record_announcement(self, ready_at: float) -> None:
        """Record that a payload was announced. The smallest lag seen is taken as the offset between the two clocks."""
        now = self._clock()
        self._clock_offset = min(now - ready_at, self._clock_offset + CLOCK_DRIFT * (now - self._offset_taken_at))
        self._offset_taken_at = now
        self._announcement_delays_s.append(now - self._began_at(ready_at))

    def record_round_trip(self, round_trip_s: float) -> None:
        """Keep the shortest round trip as the latency. A longer one also waited for other payloads or for a CPU."""
        self._least_round_trip_s = min(self._least_round_trip_s, round_trip_s)
        self.costs = self.costs._replace(message_s=self._least_round_trip_s)

    def record_arrival(self, size: int, ready_at: float) -> None:
        """Update the rate. A small payload lowers it only by the delay that jitter cannot explain."""
        began_at = self._began_at(ready_at)
        self.last_arrival_at = self._clock()
        if not size:
            return
        took_s = self.last_arrival_at - began_at
        jitter_s = self.jitter_s
        byte_s = self.costs.byte_s
        # Restore plans price a link by the byte, so only a little of a payload's time may count as overhead.
        overhead_s = min(2 * self.costs.message_s, MAX_OVERHEAD_S)
        self._payloads.append((size, took_s))
        # The largest pieces never count as small: on a fast link, even they arrive within the jitter.
        if size * byte_s < jitter_s and size < MAX_PIECE_BYTES / 2:
            least_byte_s = min((seconds - jitter_s) / count for count, seconds in self._payloads)
            # A payload queued behind a late one looks fast, so only its time since it was ready may raise the rate.
            since_ready_s = self.last_arrival_at - ready_at - self._clock_offset
            took_s = min(since_ready_s, overhead_s + size * max(byte_s, least_byte_s))
        prices = corrected(LinkCosts(overhead_s, byte_s), (1, size, 0), took_s, COST_MEMORY_S)
        self.costs = self.costs._replace(byte_s=prices.byte_s)

    def record_cpu_time(self, size: int, processor_s: float) -> None:
        """Record the CPU time that receiving and unpacking a payload took from computing."""
        self._received_bytes = self._received_bytes * CPU_TIME_DECAY + size
        self._cpu_s = self._cpu_s * CPU_TIME_DECAY + processor_s
        self.costs = self.costs._replace(receiving_byte_s=self._cpu_s / max(self._received_bytes, 1))

    def _began_at(self, ready_at: float) -> float:
        """Return when the link started on a payload: once it was ready and the previous one had arrived."""
        return max(self.last_arrival_at, ready_at + self._clock_offset)
