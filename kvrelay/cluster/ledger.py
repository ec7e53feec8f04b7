"""A gateway's own reckoning of the work that it has given out."""

import time


class Backlog:
    """Predicted seconds of work that one resource does in order."""

    def __init__(self) -> None:
        self._jobs: dict[str, float] = {}
        self._first_began_at = 0.0

    def add(self, job: str, seconds: float) -> None:
        if seconds:
            if not self._jobs:
                self._first_began_at = time.monotonic()
            self._jobs[job] = self._jobs.get(job, 0.0) + seconds

    def remove(self, job: str) -> None:
        if job == next(iter(self._jobs), None):
            self._first_began_at = time.monotonic()
        self._jobs.pop(job, None)

    @property
    def seconds(self) -> float:
        """A job that overruns does not shorten those behind it."""
        if not self._jobs:
            return 0.0
        return sum(self._jobs.values()) - min(time.monotonic() - self._first_began_at, next(iter(self._jobs.values())))
