"""Sends ended requests' spans to an OpenTelemetry collector, from a thread of its own.

The SDK's BatchSpanProcessor is not used. It would build the spans on the event loop, drop single spans from the
middle of a trace when its queue is full, and wait 30 s for a dead collector at shutdown.
"""

import logging
import socket
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter as GrpcExporter
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter as HttpExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor, SpanExporter, SpanExportResult
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import SpanKind, StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from kvrelay.api.dashboard.trace import Trace
from kvrelay.api.tracing.endpoint import Endpoint
from kvrelay.api.tracing.spans import RequestSpans, Span, request_spans
from kvrelay.errors import SetupError
from kvrelay.version import VERSION

log = logging.getLogger(__name__)

EXPORT_EVERY_S = 0.5
BATCH_REQUESTS = 128
QUEUE_REQUESTS = 4096
"""The spans of this many requests may wait for the collector. Those of further requests are dropped."""
FLUSH_S = 2.0
"""Shutdown waits this long for the collector."""
WARN_EVERY_S = 60.0


class TraceExporter:
    def __init__(self, endpoint: Endpoint, model: str) -> None:
        self._model = model
        self._collector = _connect(endpoint)
        self._batch = InMemorySpanExporter()
        # The provider is not made global, because a program that embeds the server may have its own.
        provider = TracerProvider(resource=_resource(), shutdown_on_exit=False)
        provider.add_span_processor(SimpleSpanProcessor(self._batch))
        self._tracer = provider.get_tracer("kvrelay", VERSION)
        self._waiting: deque[RequestSpans] = deque()
        self._overflowed = 0  # Only the event loop writes this count of requests.
        self._undelivered = 0  # Only the thread writes this one.
        self._dropped_at_last_warning = 0
        self._next_warning_at = 0.0
        self._sdk_messages: deque[str] = deque(maxlen=2)
        self._drop_reason = "the collector was slow or out of reach"
        self._closing = threading.Event()
        self._abandoned = False
        self._thread = threading.Thread(target=self._run, name="trace-exporter", daemon=True)
        self._thread.start()

    def submit(self, trace: Trace) -> None:
        """Queue an ended request's spans. This never waits or raises."""
        if len(self._waiting) >= QUEUE_REQUESTS:
            self._overflowed += 1
            return
        try:
            self._waiting.append(request_spans(trace, self._model))
        except Exception:  # The caller is in the middle of ending the request, which must not fail over its trace.
            log.exception("Request %s has no trace", trace.id)

    def close(self) -> None:
        """Send the spans that are waiting. This blocks for up to FLUSH_S."""
        self._closing.set()
        self._thread.join(FLUSH_S)
        if self._thread.is_alive():
            self._abandoned = True
            log.warning("The last traces were dropped, because the collector did not take them in %g s", FLUSH_S)
        self._collector.shutdown()

    def _run(self) -> None:
        with self._capturing_sdk_log():
            is_last_round = False
            while not is_last_round:
                is_last_round = self._closing.wait(EXPORT_EVERY_S)
                while self._waiting and not self._abandoned:
                    self._export([self._waiting.popleft() for _ in range(min(len(self._waiting), BATCH_REQUESTS))])
                    self._warn_of_drops()

    def _export(self, requests: list[RequestSpans]) -> None:
        try:
            sampled = sum(map(self._record, requests))
            self._sdk_messages.clear()
            if sampled and self._collector.export(self._batch.get_finished_spans()) != SpanExportResult.SUCCESS:
                self._undelivered += sampled
                # The gRPC exporter says nothing when a failure repeats.
                self._drop_reason = " ".join(self._sdk_messages) or self._drop_reason
        except Exception as error:  # The gRPC exporter raises for a header that gRPC does not allow, for one.
            self._undelivered += len(requests)
            self._drop_reason = repr(error)
        finally:
            self._batch.clear()

    def _record(self, request: RequestSpans) -> bool:
        """Add the request's spans to the batch if the sampler takes them, and return whether it did."""
        epoch_ns = time.time_ns() - time.monotonic_ns()

        def unix_ns(moment: float) -> int:
            return epoch_ns + round(moment * 1e9)

        def record(span: Span, parent: Context, kind: SpanKind) -> Context | None:
            live = self._tracer.start_span(span.name, parent, kind, span.attributes, start_time=unix_ns(span.began_at))
            if not live.get_span_context().trace_flags.sampled:
                return None
            for event in span.events:
                live.add_event(event.name, event.attributes, unix_ns(event.at))
            if span.error:
                live.set_status(StatusCode.ERROR, span.error)
            live.end(unix_ns(span.ended_at))
            return set_span_in_context(live, parent)

        caller = TraceContextTextMapPropagator().extract(request.trace_headers)
        server = record(request.server, caller, SpanKind.SERVER)
        if server is None:
            return False
        for phase in request.phases:
            record(phase, server, SpanKind.INTERNAL)
        return True

    def _warn_of_drops(self) -> None:
        dropped = self._overflowed + self._undelivered
        if dropped == self._dropped_at_last_warning or time.monotonic() < self._next_warning_at or self._abandoned:
            return
        self._dropped_at_last_warning = dropped
        self._next_warning_at = time.monotonic() + WARN_EVERY_S
        log.warning("Traces are being dropped (%d so far): %s", dropped, self._drop_reason)

    @contextmanager
    def _capturing_sdk_log(self) -> Iterator[None]:
        """Keep what the SDK logs on this thread out of the log: a line for every retry and every malformed header."""

        def is_from_another_thread(record: logging.LogRecord) -> bool:
            if threading.current_thread() is not self._thread:
                return True
            self._sdk_messages.append(record.getMessage())
            return False

        names = [name for name in list(logging.root.manager.loggerDict) if name.startswith("opentelemetry.")]
        for name in names:
            logging.getLogger(name).addFilter(is_from_another_thread)
        try:
            yield
        finally:
            for name in names:
                logging.getLogger(name).removeFilter(is_from_another_thread)


def _connect(endpoint: Endpoint) -> SpanExporter:
    """Make the SDK's exporter, which reads its headers, certificates and timeout from OpenTelemetry's variables."""
    try:
        if endpoint.protocol == "grpc":
            return GrpcExporter(endpoint.url, insecure=endpoint.url.startswith("http:"))
        return HttpExporter(endpoint.url)
    except Exception as error:
        raise SetupError(f"cannot export traces; check the OTEL_EXPORTER_OTLP variables: {error}") from error


def _resource() -> Resource:
    """OTEL_SERVICE_NAME and OTEL_RESOURCE_ATTRIBUTES override these attributes."""
    defaults = {"service.name": "kvrelay", "service.version": VERSION, "host.name": socket.gethostname()}
    return Resource.create(defaults).merge(OTELResourceDetector().detect())
