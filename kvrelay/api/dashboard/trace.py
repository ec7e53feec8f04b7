"""What is remembered of one request: times and counts, and none of its text or tokens."""

import time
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
    attempts: list[AttemptStats] = field(default_factory=list)
    """The journeys of its first choice, which is also the one that its report describes."""
    output_tokens: int = 0
    first_token_s: float | None = None
    outcome: Outcome | None = None
    problem: str | None = None
    ended_at: float | None = None
    shown: bytes | None = None
    """Its JSON, once it has ended and someone has looked."""

    @property
    def age_s(self) -> float:
        return (self.ended_at or time.monotonic()) - self.arrived_at

    @property
    def token_s(self) -> float | None:
        """The mean time between the first choice's tokens, with any moves."""
        answering = [stats for stats in self.attempts if stats.output_tokens]
        gaps = sum(stats.output_tokens for stats in answering) - 1
        return (answering[-1].last_token_at - answering[0].first_token_at) / gaps if gaps > 0 else None
