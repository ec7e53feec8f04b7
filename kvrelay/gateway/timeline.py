"""When each phase of an attempt ran, on the gateway's clock. The dashboard draws the phases as bars in lanes."""

import time
from collections.abc import Iterable
from typing import Literal, NamedTuple, get_args

from kvrelay.protocol.job import Activity, Fetched, PrefillStats, TimedActivity
from kvrelay.results import TierName

Lane = Literal["queue", Activity, "decode"]


class Bar(NamedTuple):
    lane: Lane
    worker: str
    began_at: float
    ended_at: float
    tokens: int = 0
    source: str = ""  # where a transfer came from, in words
    measured: bool = True
    """False if the worker has not reported its times. The bar then spans the time since the work was ordered."""


class Timeline:
    """A worker reports its times after the work is done. Until then the work has a pending, unmeasured bar."""

    def __init__(self) -> None:
        self.began_at = time.monotonic()
        self.ended_at: float | None = None
        self._bars: list[Bar] = []
        self._pending: dict[Lane, Bar] = {}
        self._peer = ""
        self._decoding: Bar | None = None

    def start_prefill(self, worker: str) -> None:
        self._start("prefill", worker)

    def start_transfer(self, worker: str, peer: str) -> None:
        self._peer = peer
        self._start("transfer", worker, peer)

    def record_fetched(self, worker: str, fetched: Fetched) -> None:
        self.record_spans(worker, fetched.spans)
        for activity in fetched.unfinished:
            self._start(activity, worker)

    def record_spans(self, worker: str, spans: Iterable[TimedActivity]) -> None:
        now = time.monotonic()
        self._pending = {lane: bar for lane, bar in self._pending.items() if lane == "prefill" or bar.worker != worker}
        self._bars += (
            Bar(span.activity, worker, now - span.began_ago_s, now - span.ended_ago_s, span.tokens, self._source(span))
            for span in spans
        )

    def record_stage(self, worker: str, source: str, spans: Iterable[TimedActivity], is_last: bool) -> None:
        """Record what a stage of a pipelined prefill did. The last stage's report replaces the pending bar."""
        self._peer = source
        self.record_spans(worker, spans)
        if is_last:
            self._pending.pop("prefill", None)

    def record_first_token(self, worker: str, stats: PrefillStats, decodes: bool) -> None:
        """Record a worker's first token: the answer's first, or the first that it decodes after a hand-off."""
        now = time.monotonic()
        self.record_spans(worker, stats.spans)
        decoding_from = now - stats.compute_s
        if self._pending.pop("prefill", None):
            self._bars.append(Bar("prefill", worker, max(self.began_at, now - stats.compute_s), now))
            decoding_from = now
        if decodes:
            self._decoding = Bar("decode", worker, decoding_from, now)

    def abandon_pending(self) -> None:
        """End the pending bars now, because no worker will report their times."""
        self._bars += self._pending_until(time.monotonic())
        self._pending = {}

    def end(self) -> None:
        self.abandon_pending()
        self.ended_at = self.ended_at or time.monotonic()

    def bars(self, now: float, last_token_at: float) -> list[Bar]:
        bars = self._bars + self._pending_until(now)
        queued_until = min((bar.began_at for bar in bars if bar.lane == "prefill"), default=self.ended_at or now)
        bars.insert(0, Bar("queue", "", self.began_at, queued_until))
        if self._decoding:
            bars.append(self._decoding._replace(ended_at=last_token_at if self.ended_at else now))
        return bars

    def _start(self, lane: Lane, worker: str, source: str = "") -> None:
        now = time.monotonic()
        if abandoned := self._pending.get(lane):
            self._bars.append(abandoned._replace(ended_at=now))
        self._pending[lane] = Bar(lane, worker, now, now, source=source, measured=False)

    def _pending_until(self, moment: float) -> list[Bar]:
        return [bar._replace(ended_at=moment) for bar in self._pending.values()]

    def _source(self, span: TimedActivity) -> str:
        if span.transport in get_args(TierName):
            return f"its {span.transport} cache"
        return f"{self._peer} over {span.transport}" if span.transport else ""
