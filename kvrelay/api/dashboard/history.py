"""A gateway's running and recent requests, and their latencies. Each tenant's are kept apart."""

import time
from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Reversible
from itertools import chain, zip_longest
from operator import attrgetter
from typing import Literal, get_args

from kvrelay.api.auth import Caller
from kvrelay.api.dashboard.latency import Latency, LatencyView
from kvrelay.api.dashboard.trace import Outcome, Trace

ENDED_KEPT = 40
"""For each tenant. Tenants come from the settings, so there are only so many."""
RUNNING_SHOWN = 20
LONGEST_PROBLEM = 500

Measure = Literal["first_token", "token", "request"]


class _Tenant:
    def __init__(self) -> None:
        self.running: dict[str, Trace] = {}
        self.ended: deque[Trace] = deque(maxlen=ENDED_KEPT)
        self.latencies = _new_latencies()


class History:
    def __init__(self) -> None:
        self._tenants: defaultdict[str, _Tenant] = defaultdict(_Tenant)
        self._everyones_latencies = _new_latencies()

    def begin(self, trace: Trace) -> None:
        self._tenants[trace.tenant].running[trace.id] = trace

    def note_first_token(self, trace: Trace) -> None:
        trace.first_token_s = trace.age_s
        self._observe(trace, "first_token", trace.first_token_s)

    def end(self, trace: Trace, outcome: Outcome, problem: str | None = None) -> None:
        """Only the first end counts."""
        tenant = self._tenants[trace.tenant]
        if not tenant.running.pop(trace.id, None):
            return
        trace.outcome, trace.ended_at = outcome, time.monotonic()
        trace.problem = problem and problem[:LONGEST_PROBLEM]
        tenant.ended.append(trace)
        if (token_s := trace.token_s) is not None:
            self._observe(trace, "token", token_s)
        if outcome == "finished":
            self._observe(trace, "request", trace.age_s)

    def running(self, caller: Caller) -> int:
        return sum(len(tenant.running) for tenant in self._seen_by(caller))

    def recent(self, caller: Caller, followed: Collection[str] = ()) -> list[Trace]:
        """Newest first. `followed` are the ids of any that should be there even if newer ones fill the list."""
        tenants = self._seen_by(caller)
        traces = _newest_of_each([tenant.running.values() for tenant in tenants], RUNNING_SHOWN)
        traces |= _newest_of_each([tenant.ended for tenant in tenants], ENDED_KEPT)
        for tenant in tenants if followed else ():
            traces.update(trace for trace in chain(tenant.running.values(), tenant.ended) if trace.id in followed)
        return sorted(traces, key=attrgetter("arrived_at"), reverse=True)

    def latencies(self, caller: Caller) -> dict[Measure, LatencyView]:
        latencies = self._everyones_latencies if caller.sees_cluster else self._tenants[caller.tenant].latencies
        return {measure: latency.view(time.monotonic()) for measure, latency in latencies.items()}

    def _seen_by(self, caller: Caller) -> list[_Tenant]:
        return list(self._tenants.values()) if caller.sees_cluster else [self._tenants[caller.tenant]]

    def _observe(self, trace: Trace, measure: Measure, seconds: float) -> None:
        for latencies in (self._tenants[trace.tenant].latencies, self._everyones_latencies):
            latencies[measure].observe(seconds, time.monotonic())


def _new_latencies() -> dict[Measure, Latency]:
    return {measure: Latency() for measure in get_args(Measure)}


def _newest_of_each(lists: Iterable[Reversible[Trace]], enough: int) -> set[Trace]:
    """One from each in turn, in whole rounds, so that a busy tenant crowds no other out of an operator's view."""
    taken: set[Trace] = set()
    for traces in zip_longest(*map(reversed, lists)):
        taken.update(filter(None, traces))
        if len(taken) >= enough:
            break
    return taken
