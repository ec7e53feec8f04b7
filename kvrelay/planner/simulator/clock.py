"""The simulator's clock and its queue of events."""

from collections.abc import Callable
from heapq import heappop, heappush
from itertools import count

Action = Callable[[], object]


class Clock:
    def __init__(self) -> None:
        self.now = 0.0
        self._due: list[tuple[float, int, Action]] = []
        self._order = count()

    def read(self) -> float:
        return self.now

    def at(self, when: float, action: Action) -> None:
        """Actions that are due together run in the order in which they were given."""
        heappush(self._due, (when, next(self._order), action))

    def run(self) -> None:
        while self._due:
            self.now, _, action = heappop(self._due)
            action()

    def stop(self) -> None:
        self._due.clear()
