"""When each part of a journey happened, on the gateway's clock."""

import time
from collections.abc import Iterable
from typing import Literal, NamedTuple, get_args

from kvrelay.protocol.job import Activity, Fetched, PrefillStats, TimedActivity
from kvrelay.results import TierName

Lane = Literal["queue", "prefill", Activity, "decode"]


class Bar(NamedTuple):
    lane: Lane
    worker: str
    began_at: float
    ended_at: float
    tokens: int = 0
    source: str = ""
    """Where a transfer came from, in words."""
    measured: bool = True
    """If not, the worker had been given the work for this long, and has not said what it did when."""


class Timeline:
    """A worker tells of its work afterwards. Until then, and for good if it never does, the work is only awaited."""

    def __init__(self) -> None:
        self.began_at = time.monotonic()
        self.ended_at: float | None = None
        self._bars: list[Bar] = []
        self._awaited: dict[Lane, Bar] = {}
        self._peer = ""
        self._decoding: Bar | None = None

    def await_prefill(self, worker: str) -> None:
        self._await("prefill", worker)

    def await_transfer(self, worker: str, peer: str) -> None:
        self._peer = peer
        self._await("transfer", worker, peer)

    def note_fetched(self, worker: str, fetched: Fetched) -> None:
        self.note_restored(worker, fetched.spans)
        for activity in fetched.unfinished:
            self._await(activity, worker)

    def note_restored(self, worker: str, spans: Iterable[TimedActivity]) -> None:
        now = time.monotonic()
        self._awaited = {lane: bar for lane, bar in self._awaited.items() if lane == "prefill" or bar.worker != worker}
        self._bars += (
            Bar(span.activity, worker, now - span.began_ago_s, now - span.ended_ago_s, span.tokens, self._source(span))
            for span in spans
        )

    def note_stats(self, worker: str, stats: PrefillStats, decodes: bool) -> None:
        """A worker's first token has come: the answer's first, or the one after a hand-off."""
        now = time.monotonic()
        self.note_restored(worker, stats.spans)
        decoding_from = now - stats.compute_s
        if self._awaited.pop("prefill", None):
            self._bars.append(Bar("prefill", worker, max(self.began_at, now - stats.compute_s), now))
            decoding_from = now
        if decodes:
            self._decoding = Bar("decode", worker, decoding_from, now)

    def give_up(self) -> None:
        """No word will come of any work that is awaited."""
        self._bars += self._awaited_until(time.monotonic())
        self._awaited = {}

    def end(self) -> None:
        self.give_up()
        self.ended_at = self.ended_at or time.monotonic()

    def bars(self, now: float, last_token_at: float) -> list[Bar]:
        bars = self._bars + self._awaited_until(now)
        queued_until = min((bar.began_at for bar in bars if bar.lane == "prefill"), default=self.ended_at or now)
        bars.insert(0, Bar("queue", "", self.began_at, queued_until))
        if self._decoding:
            bars.append(self._decoding._replace(ended_at=last_token_at if self.ended_at else now))
        return bars

    def _await(self, lane: Lane, worker: str, source: str = "") -> None:
        now = time.monotonic()
        if abandoned := self._awaited.get(lane):
            self._bars.append(abandoned._replace(ended_at=now))
        self._awaited[lane] = Bar(lane, worker, now, now, source=source, measured=False)

    def _awaited_until(self, moment: float) -> list[Bar]:
        return [bar._replace(ended_at=moment) for bar in self._awaited.values()]

    def _source(self, span: TimedActivity) -> str:
        if span.transport in get_args(TierName):
            return f"its {span.transport} cache"
        return f"{self._peer} over {span.transport}" if span.transport else ""
