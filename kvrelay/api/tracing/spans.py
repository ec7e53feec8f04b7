"""Describes an ended request as spans. Times are on the gateway's monotonic clock.

No error's message goes into a span, since a message may quote a prompt or an answer. The log has it, by request id.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from kvrelay.api.dashboard.trace import Trace
from kvrelay.gateway.attempt_stats import AttemptStats
from kvrelay.gateway.timeline import Bar, Lane
from kvrelay.gateway.worker_client import LOSS_DESCRIPTIONS

Attributes = dict[str, str | bool | int | float | tuple[str, ...]]


@dataclass(frozen=True)
class Event:
    name: str
    at: float
    attributes: Attributes


@dataclass(frozen=True)
class Span:
    name: str
    began_at: float
    ended_at: float
    attributes: Attributes
    error: str | None = None
    events: list[Event] = field(default_factory=list)


@dataclass(frozen=True)
class RequestSpans:
    """This shares nothing mutable with the request, so another thread may read it."""

    trace_headers: Mapping[str, str]
    server: Span
    phases: list[Span]


def request_spans(trace: Trace, model: str) -> RequestSpans:
    assert trace.outcome and trace.ended_at
    phases = [_phase(trace, number, bar) for number, bar in trace.bars(trace.ended_at)]
    recoveries = [_recovery(stats, trace.ended_at) for stats in trace.attempts if stats.interruption]
    attributes = _gen_ai_attributes(trace, model, phases)
    attributes |= {
        "kvrelay.tenant": trace.tenant,
        "kvrelay.outcome": trace.outcome,
        "kvrelay.recoveries": len(recoveries),
    }
    if trace.attempts:
        attributes["kvrelay.route"] = trace.attempts[0].placement.route
    if prefilled := next((stats for stats in trace.attempts if stats.prefills), None):
        attributes["kvrelay.cached_tokens"] = prefilled.cached_tokens
    if losses := tuple(cause for stats in trace.attempts for cause in stats.losses):
        attributes["kvrelay.worker_losses"] = losses
    error = trace.outcome if trace.outcome in ("failed", "timeout") else None
    if error:
        attributes["error.type"] = error
    server = Span("llm_request", trace.arrived_at, trace.ended_at, attributes, error, recoveries)
    return RequestSpans(trace.trace_headers, server, phases)


def _gen_ai_attributes(trace: Trace, model: str, phases: list[Span]) -> Attributes:
    """Return the attributes that vLLM puts on its own `llm_request` span, under its names."""

    def seconds_in(lane: Lane) -> float:
        return _covered_s([span for span in phases if span.name == lane])

    attributes: Attributes = {
        "gen_ai.request.id": trace.id,
        "gen_ai.response.model": trace.adapter or model,
        "gen_ai.usage.prompt_tokens": trace.prompt_tokens,
        "gen_ai.usage.completion_tokens": trace.output_tokens,
        "gen_ai.usage.num_sequences": trace.choices,
        "gen_ai.latency.e2e": trace.age_s,
        "gen_ai.latency.time_in_queue": seconds_in("queue"),
        "gen_ai.latency.time_in_model_prefill": seconds_in("prefill"),
        "gen_ai.latency.time_in_model_decode": seconds_in("decode"),
        "gen_ai.latency.time_in_model_inference": _covered_s([span for span in phases if span.name != "queue"]),
    }
    if trace.ttft_s is not None:
        attributes["gen_ai.latency.time_to_first_token"] = trace.ttft_s
    if trace.sampling:
        attributes |= {f"gen_ai.request.{name}": value for name, value in trace.sampling._asdict().items()}
    return attributes


def _covered_s(spans: list[Span]) -> float:
    """Return the time in which any of the spans ran. A transfer overlaps its prefill, as a pipeline's stages do."""
    total_s = 0.0
    covered_until = float("-inf")
    for span in sorted(spans, key=lambda span: span.began_at):
        total_s += max(0.0, span.ended_at - max(span.began_at, covered_until))
        covered_until = max(covered_until, span.ended_at)
    return total_s


def _phase(trace: Trace, number: int, bar: Bar) -> Span:
    attributes: Attributes = {"kvrelay.attempt": number + 1}
    if number == len(trace.attempts):  # The request ended while it waited for a worker.
        return Span(bar.lane, bar.began_at, bar.ended_at, attributes)
    stats = trace.attempts[number]
    attributes["kvrelay.worker"] = bar.worker or stats.placement.prefill.worker.id
    if tokens := stats.output_tokens if bar.lane == "decode" else bar.tokens:
        attributes["kvrelay.tokens"] = tokens
    if bar.source:
        attributes["kvrelay.source"] = bar.source
    if not bar.measured:
        attributes["kvrelay.measured"] = False
    error = None
    if bar.lane == "decode" and stats.interruption and stats.losses[-1] != "drained":
        error = f"{bar.worker} {LOSS_DESCRIPTIONS[stats.losses[-1]]}"
    return Span(bar.lane, bar.began_at, bar.ended_at, attributes, error)


def _recovery(stats: AttemptStats, request_ended_at: float) -> Event:
    attributes: Attributes = {"kvrelay.worker": stats.placement.decode.id, "kvrelay.cause": stats.losses[-1]}
    return Event("recovery", stats.timeline.ended_at or request_ended_at, attributes)
