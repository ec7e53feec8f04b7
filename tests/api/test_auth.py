"""Keys, tenants and TLS."""

import asyncio
import contextlib
import json
import logging
import shutil
import socket
import ssl
import subprocess

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from kvrelay import AsyncClient, AuthenticationError, InvalidRequestError, PermissionDeniedError, UnavailableError
from kvrelay.api.auth import Authenticator
from kvrelay.api.http import connections as http_connections
from kvrelay.api.http.app import http_app
from kvrelay.api.listeners import check_listening
from kvrelay.errors import SetupError
from kvrelay.settings import Settings
from kvrelay.v1 import kvrelay_pb2
from tests.support import tiny
from tests.support.clusters import GREEDY, SPLIT, local_cluster
from tests.support.http import exchange, fetch

KEYS = {"api_key": ["red:old-key", "red:new-key", "blue:blue-key"], "operator_key": ["root-key"]}
CALLS = [
    f"/{service.full_name}/{method.name}"
    for service in kvrelay_pb2.DESCRIPTOR.services_by_name.values()
    for method in service.methods
]
REFLECTION = "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"
Code = grpc.StatusCode


@pytest.fixture
async def cluster(tiny_folder):
    async with local_cluster(tiny_folder, **KEYS) as cluster:
        yield cluster


async def outcome(address, method, key):
    async with grpc.aio.insecure_channel(address) as channel:
        call = channel.unary_stream(method)(b"", metadata=[("authorization", f"Bearer {key}")] if key else None)
        with contextlib.suppress(grpc.RpcError):
            await call.read()
        return await call.code()


@pytest.mark.parametrize("key", [None, "wrong", "red", "red:new-key"])
async def test_every_call_and_route_but_health_and_the_dashboards_files_refuses_a_missing_or_wrong_key(cluster, key):
    for method in [*CALLS, REFLECTION]:
        assert await outcome(cluster.address, method, key) is Code.UNAUTHENTICATED, method
    paths = http_app(cluster.service).openapi()["paths"]
    assert len(paths) >= 7
    for path, method in [(path, method.upper()) for path, methods in paths.items() for method in methods]:
        body = b" " * (4 << 20) if method in ("POST", "PATCH") else None
        status, headers, text = await exchange(cluster.url + path.replace("{name}", "main.js"), body, key, method)
        assert status == (200 if path in ("/health", "/", "/dashboard/page/{name}") else 401), path
        if status == 401:
            error = json.loads(text)["error"]
            assert headers["www-authenticate"] == "Bearer"
            is_anthropic = path.startswith("/v1/messages")
            assert error["type"] == "authentication_error" if is_anthropic else error["code"] == "invalid_api_key"
    async with grpc.aio.insecure_channel(cluster.address) as channel:
        health = await health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
    assert health.status == health_pb2.HealthCheckResponse.SERVING


async def test_a_tenant_may_ask_and_look_and_only_an_operator_may_act(cluster):
    denied = {
        method.rpartition("/")[2]
        for method in CALLS
        if "Generate" not in method and await outcome(cluster.address, method, "blue-key") is Code.PERMISSION_DENIED
    }
    assert denied == {"TestLinks", "Diagnose", "Drain", "SetRole", "UpdateWeights", "LoadLora", "UnloadLora", "Stop"}
    async with AsyncClient(cluster.address, api_key="blue-key") as tenant:
        assert (await tenant.generate("hi", max_tokens=2, **GREEDY)).usage.completion_tokens == 2
        with pytest.raises(PermissionDeniedError, match="--operator-key"):
            await tenant.drain("decode-0")
    async with AsyncClient(cluster.address, api_key="root-key") as operator:
        assert (await operator.drain("decode-0")).state == "drained"
    with pytest.raises(AuthenticationError, match="needs an API key"):
        await cluster.client.status()


@pytest.mark.parametrize(
    ("settings", "is_operator"),
    [
        ({}, True),
        ({"operator_key": "k"}, False),
        ({"host": "0.0.0.0", "allow_anonymous": True, "allow_plaintext": True}, False),
        ({"api_key": "k", "allow_anonymous": True}, False),
    ],
)
def test_a_caller_without_a_key_is_an_operator_only_on_loopback_with_no_keys_at_all(settings, is_operator):
    assert Authenticator(Settings(model="m", **settings)).identify(None).is_operator == is_operator


async def test_a_tenants_cache_is_its_own_and_survives_a_new_key(cluster):
    prompt, cached = tiny.prompt(65, "private"), []
    for key in ("old-key", "blue-key", "new-key"):
        async with AsyncClient(cluster.address, api_key=key) as client:
            cached.append((await client.generate(prompt, max_tokens=2, **SPLIT)).usage.cached_tokens)
    body = json.dumps({"prompt": prompt, "max_tokens": 2}).encode()
    for key in ("root-key", "blue-key"):
        usage = (await fetch(f"{cluster.url}/v1/completions", body, key))[1]["usage"]
        cached.append(usage["prompt_tokens_details"]["cached_tokens"])
    assert cached == [0, 0, 64, 0, 64]


async def test_logs_carry_the_request_id_and_no_prompt_or_key(cluster, caplog):
    caplog.set_level(logging.DEBUG)
    async with AsyncClient(cluster.address, api_key="new-key") as client:
        answer = await client.generate("my diary", max_tokens=2, stop="my diary")
        with pytest.raises(InvalidRequestError):
            await client.generate("my diary", max_tokens=10**6)
    await fetch(f"{cluster.url}/v1/completions", b'{"prompt": "my diary"}', "stolen-key")
    assert f"Request {answer.report.request_id} of red finished" in caplog.text
    assert "diary" not in caplog.text and "-key" not in caplog.text


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    if not shutil.which("openssl"):
        pytest.skip("it needs openssl")
    folder = tmp_path_factory.mktemp("tls")
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*command.split(), "-keyout", "key.pem", "-out", "cert.pem"], cwd=folder, check=True)
    return {"tls_cert": folder / "cert.pem", "tls_key": folder / "key.pem"}


async def test_both_protocols_run_over_tls_and_nothing_else(tiny_folder, certificate):
    trusted = certificate["tls_cert"]
    async with local_cluster(tiny_folder, client_options={"tls_ca": trusted}, **certificate) as cluster:
        assert (await cluster.client.generate("hi", max_tokens=2, **GREEDY)).usage.completion_tokens == 2
        context = ssl.create_default_context(cafile=trusted)
        assert (await fetch(f"{cluster.url}/v1/completions", b'{"prompt": "hi"}', context=context))[0] == 200
        for options in ({}, {"tls": True}):
            async with AsyncClient(cluster.address, **options) as client:
                with pytest.raises(UnavailableError):
                    await client.status()
        with pytest.raises(OSError):
            await fetch(f"{cluster.url.replace('https', 'http')}/health")


async def test_deadlines_over_tls_outlive_a_client_that_ignores_its_timeout(
    tiny_folder, certificate, monkeypatch, caplog
):
    monkeypatch.setattr(http_connections, "HEADERS_S", 0.5)
    monkeypatch.setattr(http_connections, "CHECK_EVERY_S", 0.02)
    context = ssl.create_default_context(cafile=certificate["tls_cert"])

    def stall_twice(port):
        with contextlib.ExitStack() as kept_open:
            for _ in range(2):
                plain = socket.create_connection(("127.0.0.1", port), timeout=20)
                client = kept_open.enter_context(context.wrap_socket(plain, server_hostname="127.0.0.1"))
                client.sendall(b"GET /hea")
                assert client.recv(100).startswith(b"HTTP/1.1 408")

    async with local_cluster(tiny_folder, prefill=0, **certificate) as cluster:
        await asyncio.to_thread(stall_twice, int(cluster.url.rpartition(":")[2]))
    assert "deadlines" not in caplog.text


def test_a_certificate_that_cannot_be_used_is_named(certificate, tmp_path):
    for files in ({"tls_cert": certificate["tls_cert"]}, certificate | {"tls_key": tmp_path / "absent.pem"}):
        with pytest.raises(SetupError, match=r"cert\.pem.* must hold a PEM certificate and its key"):
            check_listening(Settings(model="m", **files))
    with pytest.raises(InvalidRequestError, match="holds no PEM certificate"):
        AsyncClient(tls_ca=certificate["tls_key"])


async def test_only_an_operator_sees_other_tenants_usage(cluster):
    async with AsyncClient(cluster.address, api_key="blue-key") as client:
        await client.generate([1], max_tokens=1)
    for key, sees in (("new-key", False), ("blue-key", True), ("root-key", True)):
        assert ('tenant="blue"' in (await exchange(f"{cluster.url}/metrics", key=key))[2]) == sees


async def test_grpc_health_shows_at_once_that_the_server_is_stopping(cluster):
    async with grpc.aio.insecure_channel(cluster.address) as channel:
        watch, states = (
            health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest()),
            health_pb2.HealthCheckResponse,
        )
        assert (await watch.read()).status == states.SERVING
        await cluster.service.close()
        assert (await watch.read()).status == states.NOT_SERVING
