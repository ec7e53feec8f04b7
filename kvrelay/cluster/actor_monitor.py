"""Keeps an eye on one Ray actor without ever waiting for it."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterable
from typing import Any, Generic, TypeVar

import ray

from kvrelay.errors import KvrelayError

Report = TypeVar("Report")

log = logging.getLogger(__name__)

FROZEN_S = 60.0
"""An actor that has not answered for this long is killed, so that Ray restarts it."""
STARTING_S = 7200.0
"""The same for an actor that is starting, which may have to download a large model."""
RETRY_S = 20.0


class ActorMonitor(Generic[Report]):
    """One call is out at a time. Each gives a report, and the actor's `report` does nothing else."""

    def __init__(self, name: str, find_or_create: Callable[[], Any]) -> None:
        self.name = name
        self.report: Report | None = None
        self.problem: str | None = None
        """Why its last call failed, until the caller has seen it run well and clears this."""
        self.call: Any = None
        self._find_or_create = find_or_create
        self.actor = find_or_create()
        self._called_at = self._retry_at = 0.0
        self._deadline_s: float | None = None

    def begin(self, method: str, *arguments: object) -> None:
        self.call = getattr(self.actor, method).remote(*arguments)
        self._called_at, self._deadline_s = time.monotonic(), STARTING_S

    def ask(self) -> None:
        if self.call is None and time.monotonic() >= self._retry_at:
            self.begin("report")
            # An actor that has never reported is waiting for a node. The roster says so, and a restart would not help.
            self._deadline_s = None if self.report is None else FROZEN_S

    def collect(self) -> None:
        if self.call is None:
            return
        try:
            self.report, self.call = ray.get(self.call, timeout=0), None
        except ray.exceptions.GetTimeoutError:
            if self._deadline_s and time.monotonic() > self._called_at + self._deadline_s:
                self._give_up(f"it did not answer for {self._deadline_s:g} s")
        except ray.exceptions.RayTaskError as error:
            self._give_up(str(error.cause) if isinstance(error.cause, KvrelayError) else repr(error.cause))
            self._retry_at = time.monotonic() + RETRY_S
        except ray.exceptions.RayError as error:
            self.report, self.call = None, None
            self.problem = self.problem or f"its process ended ({type(error).__name__})"
            # Ray ends an actor whose first handle is dropped, so that one is kept while Ray restarts it.
            if (found := self._find_or_create()) != self.actor:
                self.actor = found

    def restart(self) -> None:
        self.report, self.call = None, None
        ray.kill(self.actor, no_restart=False)

    def _give_up(self, problem: str) -> None:
        log.info("Restarting %s: %s", self.name, problem)
        self.problem = problem
        self.restart()


def kill_all(actors: Iterable[Any]) -> None:
    """For good, and wait until they are dead."""
    deaths = []
    for actor in actors:
        ray.kill(actor)
        deaths.append(actor.report.remote())
    for death in deaths:
        with contextlib.suppress(ray.exceptions.RayError):
            ray.get(death, timeout=10)
