"""One request's measured latencies, and the SLOs that they are checked against."""

from dataclasses import dataclass, field
from itertools import pairwise

from kvrelay.bench.load.workload import Request
from kvrelay.results import Report


@dataclass
class RequestResult:
    request: Request
    messages: list[tuple[float, int]] = field(default_factory=list)
    """Each message that brought tokens has an entry: the seconds since the request was due, and the tokens so far."""
    cached_tokens: int | None = None
    report: Report | None = None
    error: str | None = None

    @property
    def tokens(self) -> int:
        return self.messages[-1][1] if self.messages else 0

    @property
    def ttft_s(self) -> float:
        return self.messages[0][0]

    @property
    def second_token_s(self) -> float:
        """Return the time to the second token, or the TTFT if the answer has only one."""
        return next((seconds for seconds, tokens in self.messages if tokens > 1), self.ttft_s)

    @property
    def seconds(self) -> float:
        return self.messages[-1][0]

    @property
    def tpot_s(self) -> float | None:
        """Return the mean time of the tokens after the second's message. `second_token_s` covers the hand-off."""
        later = self.tokens - next((tokens for _, tokens in self.messages if tokens > 1), self.tokens)
        return (self.seconds - self.second_token_s) / later if later else None

    def itls_s(self, after_s: float = 0.0) -> list[float]:
        """Return the times between messages from the second token on, leaving out those that end by `after_s`."""
        times = (seconds for seconds, tokens in self.messages if tokens > 1)
        return [later - earlier for earlier, later in pairwise(times) if later > after_s]


@dataclass(frozen=True)
class Slo:
    """These limit the time to the second token, the TPOT and the longest ITL. The names are keys in saved JSON."""

    second_token_s: float
    token_time_s: float
    gap_s: float

    def met_by(self, result: RequestResult) -> bool:
        return (
            result.error is None
            and result.second_token_s <= self.second_token_s
            and (result.tpot_s or 0) <= self.token_time_s
            and max(result.itls_s(), default=0) <= self.gap_s
        )
