"""A gateway's running and recent requests, and their latencies. Each tenant's are kept apart."""

import time
from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Reversible
from itertools import chain, zip_longest
from operator import attrgetter
from typing import Literal, Protocol, get_args

from kvrelay.api.auth import Caller
from kvrelay.api.dashboard.latency import Latency, LatencyView
from kvrelay.api.dashboard.trace import Outcome, Trace

ENDED_KEPT = 40
"""How many ended requests are kept for each tenant. Tenants come from the settings, so their number is bounded."""
RUNNING_SHOWN = 20
LONGEST_PROBLEM = 500

Measure = Literal["ttft", "tpot", "request"]


class Exporter(Protocol):
    def submit(self, trace: Trace) -> None:
        """Take an ended request, on the event loop."""

    def close(self) -> None:
        """Block briefly, until the requests taken so far have been sent or dropped."""


class _Tenant:
    def __init__(self) -> None:
        self.running: dict[str, Trace] = {}
        self.ended: deque[Trace] = deque(maxlen=ENDED_KEPT)
        self.latencies = _new_latencies()


class History:
    def __init__(self) -> None:
        self.exporter: Exporter | None = None
        self._tenants: defaultdict[str, _Tenant] = defaultdict(_Tenant)
        self._everyones_latencies = _new_latencies()

    def begin(self, trace: Trace) -> None:
        self._tenants[trace.tenant].running[trace.id] = trace

    def note_first_token(self, trace: Trace) -> None:
        trace.ttft_s = trace.age_s
        self._observe(trace, "ttft", trace.ttft_s)

    def end(self, trace: Trace, outcome: Outcome, problem: str | None = None) -> None:
        """Record a request's outcome. Later calls for the same request do nothing."""
        tenant = self._tenants[trace.tenant]
        if not tenant.running.pop(trace.id, None):
            return
        trace.outcome = outcome
        trace.ended_at = time.monotonic()
        trace.problem = problem and problem[:LONGEST_PROBLEM]
        tenant.ended.append(trace)
        if (tpot_s := trace.tpot_s) is not None:
            self._observe(trace, "tpot", tpot_s)
        if outcome == "finished":
            self._observe(trace, "request", trace.age_s)
        if self.exporter:
            self.exporter.submit(trace)

    def running(self, caller: Caller) -> int:
        return sum(len(tenant.running) for tenant in self._seen_by(caller))

    def recent(self, caller: Caller, followed: Collection[str] = ()) -> list[Trace]:
        """Return requests, newest first. Those whose ids are in `followed` are included even if the list is full."""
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
    """Take from the lists round-robin, in whole rounds, so that a busy tenant hides no other from an operator."""
    taken: set[Trace] = set()
    for traces in zip_longest(*map(reversed, lists)):
        taken.update(filter(None, traces))
        if len(taken) >= enough:
            break
    return taken
