"""What the dashboard keeps of one request: times and counts, and none of its text or tokens."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from kvrelay.gateway.attempt_stats import AttemptStats

Outcome = Literal["finished", "cancelled", "timeout", "failed"]


@dataclass(eq=False)
class Trace:
    id: str
    tenant: str
    arrived_at: float
    prompt_tokens: int
    choices: int
    trace_headers: Mapping[str, str] = field(default_factory=dict)
    """The caller's W3C trace context."""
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
