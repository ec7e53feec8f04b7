"""Times a sequence up to its first token, for the request's report and the dashboard's timeline."""

from collections import defaultdict
from typing import NamedTuple

from kvrelay.protocol.job import Activity, Fetched, PrefillStats, TimedActivity

MAX_INTERVALS = 12
"""The log keeps this many for each activity and transport, although a long restore has thousands of fetches."""
MIN_GAP_S = 0.0005
"""Intervals that are closer than this are joined."""


class _Interval(NamedTuple):
    began_at: float
    ended_at: float
    tokens: int

    def joined(self, later: "_Interval") -> "_Interval":
        return _Interval(min(self.began_at, later.began_at), later.ended_at, self.tokens + later.tokens)


class ActivityLog:
    """Keeps what a restore has done until an event can take it to the gateway."""

    def __init__(self) -> None:
        self._intervals: defaultdict[tuple[Activity, str], list[_Interval]] = defaultdict(list)

    def add(self, activity: Activity, began_at: float, now: float, tokens: int, transport: str = "") -> None:
        """Record something that has just ended. If that makes too many intervals, the two nearest are joined."""
        intervals, new = self._intervals[activity, transport], _Interval(began_at, now, tokens)
        while intervals and new.began_at - intervals[-1].ended_at < MIN_GAP_S:
            new = intervals.pop().joined(new)
        intervals.append(new)
        if len(intervals) > MAX_INTERVALS:
            nearest = min(range(MAX_INTERVALS), key=lambda i: intervals[i + 1].began_at - intervals[i].ended_at)
            intervals[nearest : nearest + 2] = [intervals[nearest].joined(intervals[nearest + 1])]

    def take(self, now: float) -> tuple[TimedActivity, ...]:
        """Return the intervals that have not been taken yet, timed back from `now`."""
        taken = [
            TimedActivity(activity, now - interval.began_at, now - interval.ended_at, interval.tokens, transport)
            for (activity, transport), intervals in self._intervals.items()
            for interval in intervals
        ]
        self._intervals.clear()
        return tuple(taken)


class StatsRecorder:
    """Divides the time since a sequence was submitted into queueing, restoring and computing."""

    def __init__(self, now: float, cached: int) -> None:
        self.cached = cached
        """The pool had this many of the prompt's tokens when the sequence was submitted."""
        self.resident: int | None = None
        """The pool had this many when it was first admitted."""
        self.started = False
        self.reported = False
        self.loads: list[Fetched] = []
        self.activities = ActivityLog()
        self.compacted_tokens = 0
        self._first_position = 0
        self._queue_s = 0.0
        self._restore_s = 0.0
        self._lap_began_at = now

    def record_admission(self, computed: int) -> None:
        if self.resident is None:
            self.resident = computed

    def record_start(self, now: float, computed: int, forked: int) -> None:
        """The sequence has its blocks and whatever the tiers held, and `forked` more tokens from a sibling block."""
        if not self.started:
            self.started = True
            self._first_position = computed
            self.resident = (self.resident or 0) + forked
            self.cached += forked
        self._queue_s += self._lap(now)

    def record_step(self, now: float, start: int) -> None:
        if start == self._first_position:  # It had its blocks, but was still waiting for its first step.
            self._queue_s += self._lap(now)

    def record_resume(self, now: float, asked_at: float) -> None:
        self._restore_s = now - asked_at
        self._lap(now)

    def report(self, now: float, segment_losses: tuple[float, ...]) -> PrefillStats:
        self.reported = True
        resident = self.resident or 0
        return PrefillStats(
            resident=resident,
            cached=min(self.cached, resident),
            queue_s=self._queue_s,
            restore_s=self._restore_s,
            compute_s=self._lap(now),
            loads=tuple(self.loads),
            spans=self.activities.take(now),
            compacted_tokens=self.compacted_tokens,
            segment_losses=segment_losses,
        )

    def _lap(self, now: float) -> float:
        began_at, self._lap_began_at = self._lap_began_at, now
        return now - began_at
