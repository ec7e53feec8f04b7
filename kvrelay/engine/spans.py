"""When a worker was restoring a sequence, kept until an event can tell the gateway."""

import time
from collections import defaultdict
from dataclasses import dataclass

from kvrelay.protocol.job import Activity, TimedActivity

MOST_SPANS = 12
"""For each activity and source. A long restore has thousands of pieces."""
SEAM_S = 0.0005
"""Pieces that are closer than this are one span."""


@dataclass
class _Stretch:
    began_at: float
    ended_at: float
    tokens: int


class SpanLog:
    def __init__(self) -> None:
        self._stretches: defaultdict[tuple[Activity, str], list[_Stretch]] = defaultdict(list)

    def add(self, activity: Activity, began_at: float, tokens: int, transport: str = "") -> None:
        """Something that has just ended. If that makes too many, the two nearest each other are joined."""
        stretches, new = self._stretches[activity, transport], _Stretch(began_at, time.monotonic(), tokens)
        while stretches and new.began_at - stretches[-1].ended_at < SEAM_S:
            new = _joined(stretches.pop(), new)
        stretches.append(new)
        if len(stretches) > MOST_SPANS:
            nearest = min(range(MOST_SPANS), key=lambda i: stretches[i + 1].began_at - stretches[i].ended_at)
            stretches[nearest : nearest + 2] = [_joined(stretches[nearest], stretches[nearest + 1])]

    def take(self) -> tuple[TimedActivity, ...]:
        """Those not yet taken, for an event that is sent now."""
        now, taken, self._stretches = time.monotonic(), self._stretches, defaultdict(list)
        return tuple(
            TimedActivity(activity, now - stretch.began_at, now - stretch.ended_at, stretch.tokens, transport)
            for (activity, transport), stretches in taken.items()
            for stretch in stretches
        )


def _joined(earlier: _Stretch, later: _Stretch) -> _Stretch:
    return _Stretch(min(earlier.began_at, later.began_at), later.ended_at, earlier.tokens + later.tokens)
