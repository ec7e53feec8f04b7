"""Clients that are silent, slow or gone, and the addresses and ports that a gateway listens on."""

import asyncio
import json
import socket
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from urllib.parse import urlsplit

import grpc
import pytest

from kvrelay import AsyncClient, OverloadedError, UnavailableError
from kvrelay.api import listeners, output_buffer
from kvrelay.api.grpc import calls as grpc_calls
from kvrelay.api.grpc import interceptor
from kvrelay.api.grpc import server as grpc_server
from kvrelay.api.http import connections as http_connections
from kvrelay.api.http import messages as http_messages
from kvrelay.client import connection, requests
from kvrelay.errors import SetupError
from kvrelay.settings import Settings
from kvrelay.v1.kvrelay_pb2_grpc import InferenceServiceStub
from tests.support.clusters import GREEDY, Brake, Valve, assert_clean, eventually, local_cluster, tokens
from tests.support.http import fetch

HEALTH = b"GET /health HTTP/1.1\r\nhost: localhost\r\n\r\n"
GENERATE = "/kvrelay.v1.InferenceService/Generate"
needs_ipv6 = pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="it needs IPv6")


def post(body, length=None):
    return b"POST /v1/completions HTTP/1.1\r\nhost: localhost\r\ncontent-length: %d\r\n\r\n%b" % (
        length or len(body),
        body,
    )


def port_of(address):
    return int(address.rpartition(":")[2])


@pytest.fixture(autouse=True)
def _frequent_checks(monkeypatch):
    monkeypatch.setattr(http_connections, "CHECK_EVERY_S", 0.02)


@asynccontextmanager
async def connected(address, sent=b""):
    """A connection with a small window, so that the kernel takes little of what the client does not read."""
    raw = socket.socket()
    raw.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    raw.connect(("127.0.0.1", port_of(address)))
    reader, writer = await asyncio.open_connection(sock=raw)
    writer.write(sent)
    try:
        yield reader, writer
    finally:
        writer.transport.abort()


async def until_closed(reader):
    received = b""
    with suppress(ConnectionError):
        while part := await reader.read(1 << 16):
            received += part
    return received


async def test_silent_connections_and_unfinished_requests_time_out(tiny_folder, monkeypatch):
    monkeypatch.setattr(http_connections, "HEADERS_S", 0.2)
    monkeypatch.setattr(http_messages, "BODY_S", 0.2)
    async with local_cluster(tiny_folder, prefill=0) as cluster:
        for sent, expected in (
            (b"", b""),
            (HEALTH[:-4], b"headers took longer than the limit"),
            (post(b" " * (1 << 20), 2 << 20), b"body took longer than the limit"),
        ):
            async with connected(cluster.url, sent) as (reader, _):
                received = await until_closed(reader)
                assert expected in received and received.startswith(b"HTTP/1.1 408" if expected else b"")
        async with connected(cluster.url, HEALTH) as (reader, writer):
            await reader.readuntil(b'"ok"}')
            writer.write(HEALTH[:5])
            assert b"408" in await until_closed(reader)
        assert cluster.service.inputs.bytes.total == 0


async def test_a_slow_answer_and_an_idle_connection_outlast_the_deadline_for_headers(tiny_folder, monkeypatch):
    monkeypatch.setattr(http_connections, "HEADERS_S", 0.2)
    configs, config = [], listeners.uvicorn.Config
    monkeypatch.setattr(listeners.uvicorn, "Config", lambda *a, **k: configs.append(config(*a, **k)) or configs[0])
    async with local_cluster(tiny_folder, prefill=0) as cluster:
        brake = Brake(cluster.workers["decode-0"])
        async with connected(cluster.url, post(b'{"prompt": "hi"}')) as (reader, writer):
            await asyncio.sleep(0.4)
            brake.release()
            await reader.readuntil(b"usage")
            await asyncio.sleep(0.4)
            writer.write(HEALTH)
            await reader.readuntil(b'"ok"}')
    assert configs[0].timeout_keep_alive > 90


async def test_at_the_limit_an_idle_connection_makes_room_and_a_busy_one_does_not(tiny_folder, monkeypatch):
    monkeypatch.setattr(listeners, "SPARE_CONNECTIONS", 0)
    async with local_cluster(tiny_folder, prefill=0, max_requests=2) as cluster, AsyncExitStack() as stack:
        brake = Brake(cluster.workers["decode-0"])
        idle, _ = await stack.enter_async_context(connected(cluster.url, HEALTH))
        await idle.readuntil(b'"ok"}')
        for count in (1, 2):
            await stack.enter_async_context(connected(cluster.url, post(b'{"prompt": "hi"}')))
            await eventually(lambda count=count: cluster.service.choice_limit.total == count, "the request began")
        assert await until_closed(idle) == b""
        refused, _ = await stack.enter_async_context(connected(cluster.url))
        assert b"limit of 2 HTTP connections" in await until_closed(refused)
        brake.release()


async def test_grpc_limits_its_connections_and_closes_silent_ones(tiny_folder, monkeypatch):
    monkeypatch.setattr(grpc_server, "SPARE_CONNECTIONS", 0)
    options = dict(grpc_server.SERVER_OPTIONS) | {"grpc.server_handshake_timeout_ms": 500}
    monkeypatch.setattr(grpc_server, "SERVER_OPTIONS", list(options.items()))
    async with local_cluster(tiny_folder, prefill=0, max_requests=1) as cluster:
        async with connected(cluster.address) as (silent, _):
            assert await silent.read(1)
            async with connected(cluster.address) as (refused, _):
                assert await until_closed(refused) == b""
            await until_closed(silent)

        async def served():
            with suppress(UnavailableError):
                return await cluster.client.status()

        await eventually(served, "the silent connection's place was free")


async def test_bodies_that_stall_fill_a_bounded_space_and_small_requests_still_pass(tiny_folder):
    async with local_cluster(tiny_folder, prefill=0) as cluster:
        held, stalling = cluster.service.inputs.bytes, post(b" " * (1 << 20), 2 << 20)
        held.limit = 1 << 20
        async with connected(cluster.url, stalling):
            await eventually(lambda: held.total == (1 << 20) - (64 << 10), "the first body arrived")
            async with connected(cluster.url, stalling) as (reader, _):
                assert b" 429 " in await reader.readuntil(b"bytes of requests")
            with pytest.raises(OverloadedError, match="bytes of requests"):
                await cluster.client.generate("a" * (1 << 20))
            assert (await fetch(f"{cluster.url}/v1/completions", b'{"prompt": "hi"}'))[0] == 200
            await assert_clean(cluster.client)
        await eventually(lambda: not held.total, "its bytes were let go")


async def test_a_grpc_request_that_never_arrives_counts_as_large_and_times_out(tiny_folder, monkeypatch):
    monkeypatch.setattr(interceptor, "SLOW_READ_S", 0.05)
    monkeypatch.setattr(interceptor, "BODY_S", 1.0)
    async with local_cluster(tiny_folder, prefill=0) as cluster, grpc.aio.insecure_channel(cluster.address) as channel:
        cluster.service.inputs.bytes.limit = 20 << 20
        calls = [channel.stream_stream(GENERATE)() for _ in range(2)]
        assert {(await call.code()).name for call in calls} == {"DEADLINE_EXCEEDED", "RESOURCE_EXHAUSTED"}
        assert cluster.service.inputs.bytes.total == 0


@pytest.mark.parametrize(
    ("limit", "method"),
    [("MAX_HEALTH_CALLS", "/grpc.health.v1.Health/Watch"), ("MAX_STREAMING_CALLS", f"{GENERATE}Batch")],
)
async def test_calls_that_stay_open_are_limited(tiny_folder, monkeypatch, limit, method):
    monkeypatch.setattr(interceptor, limit, 1)
    async with local_cluster(tiny_folder, prefill=0) as cluster, grpc.aio.insecure_channel(cluster.address) as channel:
        first = channel.stream_stream(method)()
        await first.write(b"")
        await first.read()
        assert "1 of 1" in await channel.stream_stream(method)().details()
        await assert_clean(cluster.client)


async def test_an_unstreamed_answer_that_is_never_read_is_dropped(tiny_folder, monkeypatch):
    monkeypatch.setattr(http_connections, "UNREAD_S", 0.2)
    create_server = socket.create_server

    def with_small_buffer(*arguments, **options):
        listener = create_server(*arguments, **options)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        return listener

    monkeypatch.setattr(socket, "create_server", with_small_buffer)
    body = json.dumps({"prompt": "hi", "n": 16, "max_tokens": 80, "logprobs": 20, "ignore_eos": True}).encode()
    async with local_cluster(tiny_folder, prefill=0) as cluster, connected(cluster.url, post(body)) as (reader, _):
        held = cluster.service.answer_bytes
        await eventually(lambda: held.total, "the answer was held")
        await eventually(lambda: not held.total, "the answer was dropped")
        received = await until_closed(reader)
        assert received.startswith(b"HTTP/1.1 200") and b"usage" not in received


async def test_a_batch_whose_client_stops_reading_lets_go_of_its_answers_and_its_place(tiny_folder, monkeypatch):
    monkeypatch.setattr(interceptor, "MAX_STREAMING_CALLS", 1)
    items = requests.batch_requests(["hi"] * 16, {"max_tokens": 40, "logprobs": 20, "ignore_eos": True})
    small_window = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)]
    async with (
        local_cluster(tiny_folder, prefill=0) as cluster,
        grpc.aio.insecure_channel(cluster.address, small_window) as channel,
    ):
        failed = cluster.service.gateway.metrics.requests.labels("failed")
        with monkeypatch.context() as patch:
            patch.setattr(grpc_calls, "UNREAD_S", 0.2)
            call = InferenceServiceStub(channel).GenerateBatch(items)
            await eventually(lambda: failed.collect()[0].samples[0].value, "the batch was given up")
        held = cluster.service.answer_bytes
        assert held.total <= 40 * 21 * output_buffer.LOGPROB_BYTES
        assert len([result async for result in cluster.client.generate_batch(["hi"], max_tokens=1)]) == 1
        with pytest.raises(grpc.RpcError, match="read nothing"):
            async for _ in call:
                pass
        assert held.total == 0


@pytest.mark.slow
async def test_a_client_may_ping_all_through_a_long_call(tiny_folder):
    pings = [("grpc.keepalive_time_ms", 100), ("grpc.http2.max_pings_without_data", 0)]
    request = requests.generate_request("hi", {"max_tokens": 1}).SerializeToString()
    async with local_cluster(tiny_folder, prefill=0) as cluster:
        brake = Brake(cluster.workers["decode-0"])
        async with grpc.aio.insecure_channel(cluster.address, pings) as channel:
            call = channel.unary_unary(GENERATE)(request)
            await asyncio.sleep(
                7
            )  # gRPC pings once a second at most, and by default a server ends the call at the fourth
            brake.release()
            assert await call


async def test_the_client_notices_a_host_that_vanishes(tiny_folder, monkeypatch):
    options = [
        (name, 200 if "keepalive" in name or "ping_timeout" in name else value)
        for name, value in connection.CHANNEL_OPTIONS
    ]
    monkeypatch.setattr(connection, "CHANNEL_OPTIONS", options)
    valve = Valve()
    async with (
        local_cluster(tiny_folder, prefill=0) as cluster,
        valve.in_front_of(port_of(cluster.address)) as port,
        AsyncClient(f"127.0.0.1:{port}") as client,
    ):
        await client.status()
        valve.allow(0)
        with pytest.raises(UnavailableError):
            await client.generate("hi", max_tokens=1, **GREEDY)


async def test_the_client_uses_no_proxy(tiny_folder, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for name in ("grpc_proxy", "https_proxy", "http_proxy"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{closed.getsockname()[1]}")
        for name in ("no_proxy", "no_grpc_proxy"):
            monkeypatch.delenv(name, raising=False)
        async with local_cluster(tiny_folder, prefill=0) as cluster:
            assert len(await tokens(cluster.client, "hi", max_tokens=2)) == 2


@needs_ipv6
@pytest.mark.parametrize("host", ["::", "0.0.0.0"])
async def test_on_a_wildcard_both_protocols_answer_both_families(tiny_folder, host):
    async with local_cluster(tiny_folder, prefill=0, host=host, api_key="k", allow_plaintext=True) as cluster:
        for loopback in ("127.0.0.1", "[::1]"):
            assert (await fetch(f"http://{loopback}:{urlsplit(cluster.url).port}/health"))[0] == 200
            async with AsyncClient(f"{loopback}:{port_of(cluster.address)}", api_key="k") as client:
                assert (await client.status()).ready


def test_ports_stay_reserved_while_the_model_loads():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        settings = Settings(model="m", grpc_port=0, http_port=probe.getsockname()[1])
    with listeners.reserve_ports(settings):
        with pytest.raises(SetupError, match="--http-port"):
            listeners.reserve_ports(settings)
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", settings.http_port))
    listeners.reserve_ports(settings).close()
