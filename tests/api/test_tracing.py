"""OpenTelemetry traces, as a collector on loopback receives them."""

import asyncio
import logging
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
import openai
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as otlp_grpc
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status

from kvrelay import KvrelayError
from kvrelay.api.dashboard.history import History
from kvrelay.api.dashboard.trace import RequestedSampling, Trace
from kvrelay.api.listeners import reserve_ports
from kvrelay.api.tracing.endpoint import PROTOCOL_VARIABLES, parse_endpoint
from kvrelay.api.tracing.exporter import TraceExporter
from kvrelay.errors import SetupError
from kvrelay.settings import Settings
from kvrelay.v1 import kvrelay_pb2, kvrelay_pb2_grpc
from tests.support import tiny
from tests.support.clusters import GREEDY, SPLIT, Brake, eventually, fail_steps, local_cluster

TRACE_ID = "0af7651916cd43dd8448eb211c80319c"
PARENT_ID = "b7ad6b7169203331"
SAMPLED = f"00-{TRACE_ID}-{PARENT_ID}-01"
SECRET = "the launch code is marmalade. " * 4


@dataclass
class Received:
    """A span as it came over the wire, with its attributes and its resource's as dicts."""

    wire: Span
    attributes: dict
    resource: dict

    @property
    def error(self):
        return self.wire.status.message if self.wire.status.code == Status.STATUS_CODE_ERROR else None


def as_dict(attributes):
    def plain(value):
        content = getattr(value, value.WhichOneof("value"))
        return [plain(item) for item in content.values] if value.HasField("array_value") else content

    return {attribute.key: plain(attribute.value) for attribute in attributes}


class Collector(otlp_grpc.TraceServiceServicer):
    """Takes OTLP over gRPC and over HTTP. It answers only while `answering` is set."""

    def __init__(self):
        self.exports = []
        self.headers = {}
        self.http_status = 200
        self.answering = threading.Event()
        self.answering.set()
        self.urls = {}

    def Export(self, request, context):
        self.take(request, context.invocation_metadata())
        return otlp.ExportTraceServiceResponse()

    def take(self, request, headers):
        self.headers = dict(headers)
        self.exports.append(request)
        self.answering.wait(60)

    @property
    def spans(self):
        return [
            Received(span, as_dict(span.attributes), as_dict(group.resource.attributes))
            for export in self.exports
            for group in export.resource_spans
            for scope in group.scope_spans
            for span in scope.spans
        ]

    @property
    def requests(self):
        return [span for span in self.spans if span.wire.name == "llm_request"]

    def phases(self, request):
        return [span for span in self.spans if span.wire.parent_span_id == request.wire.span_id]


@pytest.fixture
def collector(monkeypatch):
    for variable in (*PROTOCOL_VARIABLES, "OTEL_TRACES_SAMPLER", "OTEL_SERVICE_NAME", "OTEL_SDK_DISABLED"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("kvrelay.api.tracing.exporter.EXPORT_EVERY_S", 0.01)
    monkeypatch.setattr("kvrelay.api.tracing.exporter.FLUSH_S", 60)
    monkeypatch.setattr("kvrelay.engine.watchdog.HANG_S", 1e9)
    collector = Collector()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            if self.path == "/v1/traces":
                collector.take(otlp.ExportTraceServiceRequest.FromString(body), self.headers.items())
            self.send_response(collector.http_status if self.path == "/v1/traces" else 404)
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http, ThreadPoolExecutor(2) as pool:
        threading.Thread(target=http.serve_forever, args=(0.01,)).start()
        server = grpc.server(pool)
        otlp_grpc.add_TraceServiceServicer_to_server(collector, server)
        grpc_port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        collector.urls = {"grpc": f"grpc://127.0.0.1:{grpc_port}", "http": f"http://127.0.0.1:{http.server_port}"}
        yield collector
        collector.answering.set()
        server.stop(None).wait()
        http.shutdown()


def exporting_history(url):
    history = History()
    history.exporter = TraceExporter(parse_endpoint(url, {}), "tiny")
    return history


def end_request(history, name="a", outcome="finished", sampling=None, **trace_headers):
    trace = Trace(name, "anonymous", 1.0, 3, 1, trace_headers, sampling=sampling)
    history.begin(trace)
    history.end(trace, outcome)


def lanes(phases):
    return {(span.attributes["kvrelay.attempt"], span.wire.name, span.attributes["kvrelay.worker"]) for span in phases}


def logged(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


async def test_a_hand_off_is_traced_under_the_callers_span_with_no_text(collector, multi_head_folder, monkeypatch):
    monkeypatch.setattr("kvrelay.api.tracing.exporter.EXPORT_EVERY_S", 3600)  # Only the shutdown sends anything.
    async with local_cluster(multi_head_folder, otlp_traces_endpoint=collector.urls["http"]) as cluster:
        headers = {"traceparent": SAMPLED, "tracestate": "shop=7", "x-request-id": "order-12"}
        async with openai.AsyncOpenAI(base_url=f"{cluster.url}/v1", api_key="none", default_headers=headers) as client:
            options = GREEDY | {"kvrelay": {"route": "remote", "restore": "hidden"}}
            answer = await client.completions.create(model="tiny", prompt=SECRET, max_tokens=12, extra_body=options)

    [request] = collector.requests
    server = request.wire
    assert (server.trace_id.hex(), server.parent_span_id.hex(), server.trace_state) == (TRACE_ID, PARENT_ID, "shop=7")
    assert server.kind == Span.SPAN_KIND_SERVER and request.error is None
    assert abs(server.start_time_unix_nano / 1e9 - answer.created) < 300
    assert request.resource["service.name"] == "kvrelay"
    assert request.attributes["gen_ai.request.id"].startswith("order-12-")
    expected = {
        "gen_ai.response.model": "tiny",
        "gen_ai.usage.prompt_tokens": answer.usage.prompt_tokens,
        "gen_ai.usage.completion_tokens": 12,
        "kvrelay.tenant": "anonymous",
        "kvrelay.outcome": "finished",
        "kvrelay.route": "remote",
        "kvrelay.recoveries": 0,
    }
    assert expected.items() <= request.attributes.items()
    e2e_s = request.attributes["gen_ai.latency.e2e"]
    assert e2e_s == pytest.approx((server.end_time_unix_nano - server.start_time_unix_nano) / 1e9)
    for part in ("to_first_token", "in_queue", "in_model_prefill", "in_model_decode", "in_model_inference"):
        assert 0 < request.attributes[f"gen_ai.latency.time_{part}"] < e2e_s

    phases = collector.phases(request)
    assert len(phases) == len(collector.spans) - 1
    assert lanes(phases) == {
        (1, "queue", "prefill-0"),
        (1, "prefill", "prefill-0"),
        (1, "transfer", "decode-0"),
        (1, "projection", "decode-0"),
        (1, "decode", "decode-0"),
    }
    for phase in (span.wire for span in phases):
        assert phase.trace_id == server.trace_id
        assert server.start_time_unix_nano <= phase.start_time_unix_nano <= phase.end_time_unix_nano
        assert phase.end_time_unix_nano <= server.end_time_unix_nano
    transfer = next(span for span in phases if span.wire.name == "transfer")
    assert transfer.attributes["kvrelay.source"].startswith("prefill-0 over ")
    sent = b"".join(export.SerializeToString() for export in collector.exports)
    assert b"marmalade" not in sent and answer.choices[0].text.encode() not in sent


async def test_a_recovery_and_a_failure_are_traced_with_every_attempt(collector, tiny_folder):
    async with local_cluster(tiny_folder, otlp_traces_endpoint=collector.urls["grpc"]) as cluster:
        brake = Brake(cluster.workers["decode-0"], 2)
        answer = asyncio.create_task(cluster.client.generate(tiny.prompt(65, "traced"), max_tokens=10, **SPLIT))
        await brake.held()
        await eventually(lambda: cluster.service.gateway.workers["decode-0"].view([]).streams, "it was decoding")
        cluster.workers["decode-0"].close()
        brake.release()
        await answer
        fail_steps(cluster.workers["prefill-0"], f"it choked on {SECRET}")
        with pytest.raises(KvrelayError, match="marmalade"):
            await cluster.client.generate(SECRET, max_tokens=3, **GREEDY)

    recovered, failed = collector.requests
    assert recovered.error is None and not recovered.wire.parent_span_id
    assert recovered.attributes["kvrelay.worker_losses"] == ["lost"]
    [event] = recovered.wire.events
    assert event.name == "recovery"
    assert as_dict(event.attributes) == {"kvrelay.worker": "decode-0", "kvrelay.cause": "lost"}
    phases = collector.phases(recovered)
    assert {(1, "transfer", "decode-0"), (2, "queue", "prefill-0"), (2, "prefill", "prefill-0")} < lanes(phases)
    decodes = [span for span in phases if span.wire.name == "decode"]
    assert [span.error for span in decodes] == ["decode-0 was lost", None]
    assert sum(span.attributes["kvrelay.tokens"] for span in decodes) == 10

    assert failed.error == failed.attributes["error.type"] == "failed"
    attempts = {attempt for attempt, _, _ in lanes(collector.phases(failed))}
    assert len(attempts) == failed.attributes["kvrelay.recoveries"] + 1 > 1
    assert not any(b"marmalade" in export.SerializeToString() for export in collector.exports)


async def test_grpc_metadata_carries_the_trace_context(collector, tiny_folder):
    async with (
        local_cluster(tiny_folder, prefill=0, otlp_traces_endpoint=collector.urls["grpc"]) as cluster,
        grpc.aio.insecure_channel(cluster.address) as channel,
    ):
        call = kvrelay_pb2.GenerateRequest(prompt="hello", max_tokens=3, ignore_eos=True)
        await kvrelay_pb2_grpc.InferenceServiceStub(channel).Generate(call, metadata=[("traceparent", SAMPLED)])
    [request] = collector.requests
    assert (request.wire.trace_id.hex(), request.wire.parent_span_id.hex()) == (TRACE_ID, PARENT_ID)
    assert lanes(collector.phases(request)) == {(1, lane, "decode-0") for lane in ("queue", "prefill", "decode")}


def test_the_sampled_flag_is_honoured_and_a_malformed_context_starts_a_new_trace(collector, caplog):
    history = exporting_history(collector.urls["http"])
    malformed = ["", "nonsense", f"00-{'0' * 32}-{PARENT_ID}-01", f"ff-{TRACE_ID}-{PARENT_ID}-01", SAMPLED + "é" * 600]
    end_request(history, "unsampled", traceparent=f"00-{TRACE_ID}-{PARENT_ID}-00")
    end_request(history, "bad state", traceparent=SAMPLED, tracestate="=,,no equals sign")
    for traceparent in malformed:
        end_request(history, "malformed", traceparent=traceparent)
    history.exporter.close()

    followed, *fresh = collector.requests
    assert followed.attributes["gen_ai.request.id"] == "bad state" and followed.wire.trace_id.hex() == TRACE_ID
    assert len({request.wire.trace_id.hex() for request in fresh} - {TRACE_ID}) == len(fresh) == len(malformed)
    assert not any(request.wire.parent_span_id for request in fresh)
    assert not logged(caplog)


def test_a_timeout_is_an_error_and_a_cancellation_is_not(collector):
    history = exporting_history(collector.urls["http"])
    for outcome in ("timeout", "cancelled"):
        end_request(history, outcome=outcome, sampling=RequestedSampling(max_tokens=9, temperature=0.5, top_p=1.0, n=2))
    history.exporter.close()
    assert [request.error for request in collector.requests] == ["timeout", None]
    request = collector.requests[0]
    assert [span.wire.name for span in collector.phases(request)] == ["queue"]
    sampling = [request.attributes[f"gen_ai.request.{name}"] for name in ("max_tokens", "temperature", "top_p", "n")]
    assert sampling == [9, 0.5, 1.0, 2]


@pytest.mark.parametrize("protocol", ["grpc", "http"])
def test_opentelemetrys_own_variables_apply(collector, monkeypatch, protocol):
    monkeypatch.setenv("OTEL_SERVICE_NAME", "chat")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "x-team=search")
    monkeypatch.setenv("OTEL_TRACES_SAMPLER", "parentbased_traceidratio")
    monkeypatch.setenv("OTEL_TRACES_SAMPLER_ARG", "0")
    history = exporting_history(collector.urls[protocol])
    end_request(history, "with no parent")
    end_request(history, "with a sampled parent", traceparent=SAMPLED)
    history.exporter.close()
    [request] = collector.requests
    assert request.attributes["gen_ai.request.id"] == "with a sampled parent"
    assert request.resource["service.name"] == "chat" and collector.headers["x-team"] == "search"


@pytest.mark.parametrize("protocol", ["grpc", "http"])
async def test_a_collector_that_hangs_holds_up_neither_requests_nor_the_shutdown(
    collector, tiny_folder, monkeypatch, caplog, protocol
):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_TIMEOUT", "3600")
    monkeypatch.setattr("kvrelay.api.tracing.exporter.FLUSH_S", 0.05)
    collector.answering.clear()
    async with local_cluster(tiny_folder, prefill=0, otlp_traces_endpoint=collector.urls[protocol]) as cluster:
        for _ in range(3):
            assert (await cluster.client.generate("hello", max_tokens=2, **GREEDY)).usage.completion_tokens == 2
            await eventually(lambda: collector.exports, "the collector was holding an export")
    assert len(collector.requests) == 1
    assert [line for line in logged(caplog) if "traces" in line or "export" in line] == [
        "The last traces were dropped, because the collector did not take them in 0.05 s"
    ]


async def test_a_bounded_number_of_requests_wait_for_a_slow_collector(collector, monkeypatch, caplog):
    monkeypatch.setattr("kvrelay.api.tracing.exporter.QUEUE_REQUESTS", 5)
    collector.answering.clear()
    history = exporting_history(collector.urls["http"])
    end_request(history)
    await eventually(lambda: collector.exports, "the collector was holding an export")
    for _ in range(20):
        end_request(history)
    collector.answering.set()
    history.exporter.close()
    assert len(collector.requests) == 6
    [line] = logged(caplog)
    assert line.startswith("Traces are being dropped (15 so far)")


async def test_a_refusing_collector_is_logged_once_and_gets_the_traces_after_it_recovers(collector, caplog):
    collector.http_status = 401
    history = exporting_history(collector.urls["http"])
    for count in range(1, 5):
        end_request(history)
        await eventually(lambda count=count: len(collector.exports) == count, "the export was tried")
    collector.http_status = 200
    end_request(history, "later")
    history.exporter.close()
    assert collector.requests[-1].attributes["gen_ai.request.id"] == "later"
    [line] = logged(caplog)
    assert "dropped" in line and "401" in line


@pytest.mark.parametrize("scheme", ["grpc", "http"])
def test_a_dead_collector_is_logged_once(collector, monkeypatch, caplog, scheme):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_TIMEOUT", "0.2")
    monkeypatch.setattr("kvrelay.api.tracing.exporter.BATCH_REQUESTS", 1)
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        history = exporting_history(f"{scheme}://127.0.0.1:{not_listening.getsockname()[1]}")
        for _ in range(3):
            end_request(history)
        history.exporter.close()
    [line] = logged(caplog)
    assert line.startswith("Traces are being dropped (1 so far)")


@pytest.mark.parametrize(
    ("text", "stated_protocol", "expected"),
    [
        ("grpc://jaeger:4317", "", ("grpc", "http://jaeger:4317")),
        ("grpc://jaeger", "http/protobuf", ("grpc", "http://jaeger:4317")),
        ("grpcs://[::1]:443/", "", ("grpc", "https://[::1]:443")),
        ("http://jaeger:4317", "", ("grpc", "http://jaeger:4317")),
        ("https://otlp.example", "grpc", ("grpc", "https://otlp.example:443")),
        ("http://jaeger:4318", "", ("http/protobuf", "http://jaeger:4318/v1/traces")),
        ("http://jaeger:4317/", "http/protobuf", ("http/protobuf", "http://jaeger:4317/v1/traces")),
        ("https://otlp.example/api/traces?team=1", "", ("http/protobuf", "https://otlp.example/api/traces?team=1")),
    ],
)
def test_the_url_chooses_the_protocol(text, stated_protocol, expected):
    for variable in PROTOCOL_VARIABLES:
        assert parse_endpoint(text, {variable: stated_protocol}) == expected


@pytest.mark.parametrize(
    "text",
    [
        *("jaeger:4317", "ftp://jaeger", "http://", "http://jae ger", "http://[::1", "grpc://jaeger:0"),
        *("grpc://jaeger:70000", "grpc://jaeger:port", "grpc://jaeger/v1/traces", "https://me:hunter2@otlp.example"),
    ],
)
def test_a_bad_url_is_refused_before_anything_starts(text):
    with pytest.raises(SetupError, match=r"^otlp_traces_endpoint: ") as refusal:
        reserve_ports(Settings(model="tiny", grpc_port=0, http_port=0, otlp_traces_endpoint=text))
    assert "hunter2" not in str(refusal.value)


def test_a_protocol_that_is_not_served_is_refused_by_name():
    with pytest.raises(SetupError, match="OTEL_EXPORTER_OTLP_PROTOCOL should be grpc or http/protobuf"):
        parse_endpoint("http://jaeger:4318", {"OTEL_EXPORTER_OTLP_PROTOCOL": "http/json"})


@pytest.mark.slow
def test_a_server_with_no_endpoint_does_not_import_the_sdk(tiny_folder):
    script = """
import asyncio, pathlib, sys
from tests.support.clusters import local_cluster

async def serve():
    async with local_cluster(pathlib.Path(sys.argv[1]), prefill=0) as cluster:
        await cluster.client.generate("hello", max_tokens=2)

asyncio.run(serve())
print([name for name in sys.modules if name.startswith(("opentelemetry.sdk", "opentelemetry.exporter"))])
"""
    assert subprocess.check_output([sys.executable, "-c", script, tiny_folder], text=True).strip() == "[]"
