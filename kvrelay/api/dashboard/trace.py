"""What the dashboard keeps of one request: times and counts, and none of its text or tokens."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from kvrelay.gateway.attempt_stats import AttemptStats
from kvrelay.gateway.timeline import Bar

Outcome = Literal["finished", "cancelled", "timeout", "failed"]


class RequestedSampling(NamedTuple):
    """Each field is exported as the span attribute `gen_ai.request.NAME`."""

    max_tokens: int
    temperature: float
    top_p: float
    n: int


@dataclass(eq=False)
class Trace:
    id: str
    tenant: str
    arrived_at: float
    prompt_tokens: int
    choices: int
    trace_headers: Mapping[str, str] = field(default_factory=dict)
    """The caller's W3C trace context."""
    adapter: str | None = None
    sampling: RequestedSampling | None = None
    attempts: list[AttemptStats] = field(default_factory=list)
    """The attempts of the first choice, which is also the one that the report describes."""
    output_tokens: int = 0
    ttft_s: float | None = None
    outcome: Outcome | None = None
    problem: str | None = None
    ended_at: float | None = None
    encoded_json: bytes | None = None
    """The cached JSON, set when the request is first viewed after it has ended."""

    @property
    def age_s(self) -> float:
        return (self.ended_at or time.monotonic()) - self.arrived_at

    @property
    def tpot_s(self) -> float | None:
        """The first choice's TPOT, which includes any time lost in moving to other workers."""
        answering = [stats for stats in self.attempts if stats.output_tokens]
        gaps = sum(stats.output_tokens for stats in answering) - 1
        return (answering[-1].last_token_at - answering[0].first_token_at) / gaps if gaps > 0 else None

    def bars(self, now: float) -> list[tuple[int, Bar]]:
        """Return the timeline from the request's arrival until `now`, with the index of each bar's attempt.

        Time before an attempt (tokenizing, or waiting for a worker or a prefix) is queueing.
        If the request is waiting for an attempt, the last bar has the index that this attempt will have.
        """
        bars: list[tuple[int, Bar]] = []
        unplaced_since: float | None = self.arrived_at
        for number, stats in enumerate(self.attempts):
            queue, *rest = stats.timeline.bars(now, stats.last_token_at)
            for bar in (queue._replace(began_at=unplaced_since or queue.began_at), *rest):
                began_at = max(bar.began_at, self.arrived_at)
                ended_at = max(min(bar.ended_at, now), self.arrived_at)
                if began_at <= ended_at:
                    bars.append((number, bar._replace(began_at=began_at, ended_at=ended_at)))
            unplaced_since = stats.timeline.ended_at if stats.interruption else None
        if unplaced_since and unplaced_since <= now:
            bars.append((len(self.attempts), Bar("queue", "", unplaced_since, now)))
        return bars
