"""Converts a request's trace to the page's JSON. Times are in milliseconds since the request arrived."""

import time

import msgspec
from msgspec import Raw, Struct

from kvrelay.api.dashboard.trace import Trace
from kvrelay.gateway.attempt_stats import AttemptStats, to_ms
from kvrelay.gateway.timeline import Bar, Lane
from kvrelay.results import Prediction, Report, Route

ATTEMPTS_SHOWN = 8


class BarView(Struct, frozen=True):
    lane: Lane
    worker: str
    start_ms: float
    end_ms: float
    tokens: int
    source: str
    measured: bool


class AttemptView(Struct, frozen=True):
    """One attempt to run a request. There are several if the request moved to other workers."""

    route: Route
    reason: str
    prefill_workers: tuple[str, ...]
    decode_worker: str | None
    predicted_ms: Prediction
    predicted_decoding_ms: float
    """When the router expected decoding to start."""
    actual_ms: dict[str, float]
    """The measured times of the predicted phases that have ended."""
    report: Report | None
    """This is None until the decode worker has reported where its KV cache came from."""
    interruption: str | None
    ended_ms: float | None


class RequestView(Struct, frozen=True):
    id: str
    tenant: str
    adapter: str | None
    state: str
    problem: str | None
    arrived_unix_s: float
    prompt_tokens: int
    output_tokens: int
    choices: int
    ttft_ms: float | None
    tpot_ms: float | None
    duration_ms: float
    moves: int
    attempts: list[AttemptView]
    bars: list[BarView]


def encoded(trace: Trace) -> Raw:
    """Return the request's JSON, which is cached once the request has ended."""
    encoded_json = trace.encoded_json or msgspec.json.encode(_view(trace))
    trace.encoded_json = encoded_json if trace.outcome else None
    return Raw(encoded_json)


def _view(trace: Trace) -> RequestView:
    now = trace.ended_at or time.monotonic()
    first_shown = len(trace.attempts) - ATTEMPTS_SHOWN
    return RequestView(
        id=trace.id,
        tenant=trace.tenant,
        adapter=trace.adapter,
        state=trace.outcome or "running",
        problem=trace.problem,
        arrived_unix_s=time.time() - (time.monotonic() - trace.arrived_at),
        prompt_tokens=trace.prompt_tokens,
        output_tokens=trace.output_tokens,
        choices=trace.choices,
        ttft_ms=None if trace.ttft_s is None else to_ms(trace.ttft_s),
        tpot_ms=None if trace.tpot_s is None else to_ms(trace.tpot_s),
        duration_ms=to_ms(now - trace.arrived_at),
        moves=sum(stats.interruption is not None for stats in trace.attempts),
        attempts=[_attempt_view(trace, stats) for stats in trace.attempts[-ATTEMPTS_SHOWN:]],
        bars=[_bar_view(trace, bar) for number, bar in trace.bars(now) if number >= first_shown],
    )


def _bar_view(trace: Trace, bar: Bar) -> BarView:
    start_ms = _offset_ms(trace, bar.began_at)
    end_ms = _offset_ms(trace, bar.ended_at)
    return BarView(bar.lane, bar.worker, start_ms, end_ms, bar.tokens, bar.source, bar.measured)


def _attempt_view(trace: Trace, stats: AttemptStats) -> AttemptView:
    placement, timeline = stats.placement, stats.timeline
    report = stats.report() if stats.prefills else None
    actual_ms = {"queue": report.ms.queue, "prefill": report.ms.prefill} if report else {}
    # Until the decode worker's first token, a report would wrongly say that the prefill worker ended the answer.
    if report and (stats.answered or stats.prefills[-1].worker == placement.decode.id):
        actual_ms["restore"] = report.ms.restore
    else:
        report = None
    predicted_s = placement.prefill.queue_s + placement.prefill.compute_s + placement.restore_s
    return AttemptView(
        route=placement.route,
        reason=report.reason if report else "; ".join(filter(None, (stats.reason, stats.problem))),
        prefill_workers=stats.prefill_workers,
        decode_worker=report.decode_worker if report else placement.decode.id,
        predicted_ms=stats.prediction(),
        predicted_decoding_ms=_offset_ms(trace, timeline.began_at + predicted_s),
        actual_ms=actual_ms,
        report=report,
        interruption=stats.interruption,
        ended_ms=None if timeline.ended_at is None else _offset_ms(trace, timeline.ended_at),
    )


def _offset_ms(trace: Trace, moment: float) -> float:
    return to_ms(max(0.0, moment - trace.arrived_at))
