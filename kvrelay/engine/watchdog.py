"""Tells a step that has hung from one that is merely slow."""

import sys
import threading
import time

import psutil

from kvrelay.engine.scheduler import Scheduler

TICK_S = 0.5
HANG_S = 3.5
"""A step gets this long, or ten times its prediction, not counting the time that it waits for a processor."""


class Watchdog:
    def __init__(self, scheduler: Scheduler, compute: threading.Thread) -> None:
        self._scheduler = scheduler
        self._compute = compute
        self._step: object = None
        self._elapsed_s = self._used_s = 0.0

    def tick(self) -> bool:
        """Return whether the running step has hung. Time is counted in ticks, so a paused process is not blamed."""
        step, before_s = self._scheduler.running_step, self._used_s
        if step is None:
            return False
        self._used_s, runnable = self._thread_use()
        if step is not self._step:
            self._step, self._elapsed_s = step, 0.0
        else:
            self._elapsed_s += min(self._used_s - before_s, TICK_S) if runnable else TICK_S
        return self._elapsed_s >= max(HANG_S, 10 * step.predicted_s)

    def _thread_use(self) -> tuple[float, bool]:
        """Return the compute thread's processor time, and whether it is runnable."""
        if sys.platform != "linux" or self._compute.ident is None:
            return 0.0, False
        runnable = psutil.Process(self._compute.native_id).status() == psutil.STATUS_RUNNING
        return time.clock_gettime(time.pthread_getcpuclockid(self._compute.ident)), runnable
