"""Monitors one Ray actor without blocking on it."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterable
from typing import Any, Generic, TypeVar

import ray

from kvrelay.errors import KvrelayError

Report = TypeVar("Report")

log = logging.getLogger(__name__)

REPORT_TIMEOUT_S = 60.0
"""An actor that has not answered for this long is killed, so that Ray restarts it."""
START_TIMEOUT_S = 7200.0
"""The limit for an actor that is starting, which may have to download a large model."""
RETRY_S = 20.0


class ActorMonitor(Generic[Report]):
    """Keeps one call to the actor in flight. Every method that it calls must return a Report, as `report` does."""

    def __init__(self, name: str, find_or_create: Callable[[], Any]) -> None:
        self.name = name
        self.report: Report | None = None
        self.last_report: Report | None = None
        """Unlike `report`, this is kept while the actor restarts."""
        self.problem: str | None = None
        """Why the actor's last call failed. The monitor's owner clears this once the actor is healthy."""
        self.pending_call: Any = None
        self._find_or_create = find_or_create
        self.actor = find_or_create()
        self._called_at = self._retry_at = 0.0
        self._deadline_s: float | None = None

    def submit(self, method: str, *arguments: object) -> None:
        self.pending_call = getattr(self.actor, method).remote(*arguments)
        self._called_at = time.monotonic()
        self._deadline_s = START_TIMEOUT_S

    def poll(self) -> None:
        if self.pending_call is None and time.monotonic() >= self._retry_at:
            self.submit("report")
            # An actor that has not reported yet is waiting for a node. Status shows that, and a restart cannot help.
            self._deadline_s = None if self.report is None else REPORT_TIMEOUT_S

    def collect(self) -> None:
        if self.pending_call is None:
            return
        try:
            self.report = self.last_report = ray.get(self.pending_call, timeout=0)
            self.pending_call = None
        except ray.exceptions.GetTimeoutError:
            if self._deadline_s and time.monotonic() > self._called_at + self._deadline_s:
                self._restart_for(f"it did not answer for {self._deadline_s:g} s")
        except ray.exceptions.RayTaskError as error:
            self._restart_for(str(error.cause) if isinstance(error.cause, KvrelayError) else repr(error.cause))
            self._retry_at = time.monotonic() + RETRY_S
        except ray.exceptions.RayError as error:
            self.report = self.pending_call = None
            self.problem = self.problem or f"its process ended ({type(error).__name__})"
            # Ray ends an actor whose first handle is dropped, so keep that handle while Ray restarts it.
            if (found := self._find_or_create()) != self.actor:
                self.actor = found

    def restart(self) -> None:
        self.report = self.pending_call = None
        ray.kill(self.actor, no_restart=False)

    def _restart_for(self, problem: str) -> None:
        log.info("Restarting %s: %s", self.name, problem)
        self.problem = problem
        self.restart()


def kill_all(actors: Iterable[Any]) -> None:
    """Kill the actors so that Ray does not restart them, and wait until they are dead."""
    probes = []
    for actor in actors:
        ray.kill(actor)
        probes.append(actor.report.remote())
    for probe in probes:
        with contextlib.suppress(ray.exceptions.RayError):
            ray.get(probe, timeout=10)
