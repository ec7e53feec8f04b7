"""One request's timeline, and the latency targets that it is held against."""

from dataclasses import dataclass, field
from itertools import pairwise

from kvrelay.bench.load.workload import Request
from kvrelay.results import Report


@dataclass
class RequestResult:
    request: Request
    messages: list[tuple[float, int]] = field(default_factory=list)
    """For each that brought tokens: the seconds since the request was due, and the tokens so far."""
    cached_tokens: int | None = None
    report: Report | None = None
    error: str | None = None

    @property
    def tokens(self) -> int:
        return self.messages[-1][1] if self.messages else 0

    @property
    def first_token_s(self) -> float:
        return self.messages[0][0]

    @property
    def second_token_s(self) -> float:
        """That of the first, if there is no other."""
        return next((seconds for seconds, tokens in self.messages if tokens > 1), self.first_token_s)

    @property
    def seconds(self) -> float:
        return self.messages[-1][0]

    @property
    def token_time_s(self) -> float | None:
        """The mean after the second token's message, so that a hand-off is not counted twice."""
        later = self.tokens - next((tokens for _, tokens in self.messages if tokens > 1), self.tokens)
        return (self.seconds - self.second_token_s) / later if later else None

    def gaps_s(self, after_s: float = 0.0) -> list[float]:
        """Between messages from the second token on, as far as they end later than `after_s`."""
        times = (seconds for seconds, tokens in self.messages if tokens > 1)
        return [later - earlier for earlier, later in pairwise(times) if later > after_s]


@dataclass(frozen=True)
class Slo:
    second_token_s: float
    token_time_s: float
    gap_s: float

    def met_by(self, call: RequestResult) -> bool:
        return (
            call.error is None
            and call.second_token_s <= self.second_token_s
            and (call.token_time_s or 0) <= self.token_time_s
            and max(call.gaps_s(), default=0) <= self.gap_s
        )
