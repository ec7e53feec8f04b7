"""A request as the page gets it. Times are milliseconds since it arrived."""

import time

import msgspec
from msgspec import Raw, Struct

from kvrelay.api.dashboard.trace import Trace
from kvrelay.gateway.attempt_stats import AttemptStats
from kvrelay.gateway.timeline import Bar, Lane
from kvrelay.results import Prediction, Report, Route

LEGS_SHOWN = 8


class BarView(Struct, frozen=True):
    lane: Lane
    worker: str
    start_ms: float
    end_ms: float
    tokens: int
    source: str
    measured: bool


class LegView(Struct, frozen=True):
    """One placement. A request has more if it moved."""

    route: Route
    reason: str
    prefill_worker: str
    decode_worker: str | None
    predicted_ms: Prediction
    predicted_decoding_ms: float
    """When it should have begun to decode."""
    actual_ms: dict[str, float]
    """Those of the prediction's parts that are over."""
    report: Report | None
    """Once the decoding worker has said how it came by the state."""
    interruption: str | None
    ended_ms: float | None


class RequestView(Struct, frozen=True):
    id: str
    tenant: str
    state: str
    problem: str | None
    arrived_unix_s: float
    prompt_tokens: int
    output_tokens: int
    choices: int
    first_token_ms: float | None
    token_ms: float | None
    duration_ms: float
    moves: int
    legs: list[LegView]
    bars: list[BarView]


def encoded(trace: Trace) -> Raw:
    """One that has ended is worked out once, however many look and however often."""
    shown = trace.shown or msgspec.json.encode(_view(trace))
    trace.shown = shown if trace.outcome else None
    return Raw(shown)


def _view(trace: Trace) -> RequestView:
    now, token_s = trace.ended_at or time.monotonic(), trace.token_s
    return RequestView(
        id=trace.id,
        tenant=trace.tenant,
        state=trace.outcome or "running",
        problem=trace.problem,
        arrived_unix_s=time.time() - (time.monotonic() - trace.arrived_at),
        prompt_tokens=trace.prompt_tokens,
        output_tokens=trace.output_tokens,
        choices=trace.choices,
        first_token_ms=None if trace.first_token_s is None else _ms(trace.first_token_s),
        token_ms=None if token_s is None else _ms(token_s),
        duration_ms=_ms(now - trace.arrived_at),
        moves=sum(stats.interruption is not None for stats in trace.attempts),
        legs=[_leg(trace, stats) for stats in trace.attempts[-LEGS_SHOWN:]],
        bars=[
            BarView(bar.lane, bar.worker, start_ms, end_ms, bar.tokens, bar.source, bar.measured)
            for bar in _bars(trace, now)
            if (start_ms := _offset_ms(trace, bar.began_at)) <= (end_ms := _offset_ms(trace, min(bar.ended_at, now)))
        ],
    )


def _bars(trace: Trace, now: float) -> list[Bar]:
    """Time in the gateway before each placement counts as queueing: tokenizing, or waiting for a worker or a prefix."""
    bars: list[list[Bar]] = []
    unplaced_since: float | None = trace.arrived_at
    for stats in trace.attempts:
        queue, *rest = stats.timeline.bars(now, stats.last_token_at)
        bars.append([queue._replace(began_at=unplaced_since or queue.began_at), *rest])
        unplaced_since = stats.timeline.ended_at if stats.interruption else None
    waiting = [Bar("queue", "", unplaced_since, now)] if unplaced_since else []
    return [bar for leg in bars[-LEGS_SHOWN:] for bar in leg] + waiting


def _leg(trace: Trace, stats: AttemptStats) -> LegView:
    placement, timeline = stats.placement, stats.timeline
    report = stats.report() if stats.prefills else None
    actual_ms = {"queue": report.ms.queue, "prefill": report.ms.prefill} if report else {}
    # Between the two workers' first tokens, a report would say that the first one ended the answer.
    if report and (stats.answered or stats.prefills[-1].worker == placement.decode.id):
        actual_ms["restore"] = report.ms.restore
    else:
        report = None
    predicted_s = placement.prefill.queue_s + placement.prefill.compute_s + placement.restore_s
    return LegView(
        route=placement.route,
        reason=report.reason if report else "; ".join(filter(None, (stats.reason, stats.problem))),
        prefill_worker=stats.prefills[0].worker if stats.prefills else placement.prefill.worker.id,
        decode_worker=report.decode_worker if report else placement.decode.id,
        predicted_ms=stats.prediction(),
        predicted_decoding_ms=_offset_ms(trace, timeline.began_at + predicted_s),
        actual_ms=actual_ms,
        report=report,
        interruption=stats.interruption,
        ended_ms=None if timeline.ended_at is None else _offset_ms(trace, timeline.ended_at),
    )


def _offset_ms(trace: Trace, moment: float) -> float:
    return _ms(max(0.0, moment - trace.arrived_at))


def _ms(seconds: float) -> float:
    return round(seconds * 1000, 2)
