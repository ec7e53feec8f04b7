"""What a gateway reports about itself and its requests: status, metrics, health, logs and request ids."""

import asyncio
import dataclasses
import logging
import re

import aiohttp
import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from kvrelay import AsyncClient, DeadlineExceededError, KvrelayError, PermissionDeniedError
from kvrelay.api.http.messages import server_sent
from kvrelay.gateway import gateway
from kvrelay.v1 import kvrelay_pb2 as pb
from kvrelay.v1 import kvrelay_pb2_grpc as rpc
from tests.support.clusters import Brake, eventually, local_cluster, tokens
from tests.support.http import exchange, fetch

KEYS = {"api_key": ["red:red-key", "blue:blue-key"], "operator_key": "root-key", "metrics_key": "scrape-key"}


@pytest.fixture
async def cluster(tiny_folder, caplog):
    caplog.set_level(logging.INFO, "kvrelay.requests")
    async with local_cluster(tiny_folder, max_requests=1, client_options={"api_key": "red-key"}, **KEYS) as cluster:
        yield cluster


async def outcomes(cluster):
    _, _, text = await exchange(f"{cluster.url}/metrics", key="scrape-key")
    return {name: float(count) for name, count in re.findall(r'requests_total\{outcome="(\w+)"\} (\S+)', text)}


async def test_only_an_operator_or_a_metrics_key_sees_the_cluster(cluster):
    await cluster.client.generate([1] * 777, max_tokens=1)
    for key, sees in (("blue-key", False), ("scrape-key", True), ("root-key", True)):
        _, _, metrics = await exchange(f"{cluster.url}/metrics", key=key)
        assert (" 777.0" in metrics) == ("process_cpu" in metrics) == ("first_token" in metrics) == sees
        snapshot = (await fetch(f"{cluster.url}/dashboard/snapshot", key=key))[1]
        assert snapshot["caller"]["sees_cluster"] == bool(snapshot["latencies"]["request"]["overall"]) == sees
        assert bool(snapshot["requests"]) == (key == "root-key")
        async with AsyncClient(cluster.address, api_key=key) as client:
            by_grpc = vars(await client.status())
        for status in (by_grpc, snapshot["cluster"], (await fetch(f"{cluster.url}/v1/cluster", key=key))[1]):
            assert bool(status["workers"]) == bool(status["links"]) == sees
            assert status["ready"] and status["max_model_len"] == 1024 and status["weights_version"]


async def test_a_tenant_sees_only_its_own_requests_in_flight(cluster):
    brake = Brake(cluster.workers["decode-0"])
    request = asyncio.create_task(tokens(cluster.client, "hi", max_tokens=2, route="local"))
    await brake.held()
    seen = [(await fetch(f"{cluster.url}/v1/cluster", key=key))[1] for key in ("red-key", "blue-key")]
    assert [status["requests_in_flight"] for status in seen] == [1, 0]
    brake.release()
    await request


async def test_a_metrics_key_can_only_read(cluster):
    async with AsyncClient(cluster.address, api_key="scrape-key") as client:
        for call in (lambda: client.generate("hi"), client.list_contexts, lambda: client.drain("decode-0")):
            with pytest.raises(PermissionDeniedError, match="--metrics-key"):
                await call()
    for path, body in (("/v1/completions", b'{"prompt": "hi"}'), ("/v1/contexts", None)):
        assert (await fetch(cluster.url + path, body, "scrape-key"))[0] == 403


async def test_counters_start_at_zero_and_each_refusal_is_counted_and_logged_once(cluster, caplog):
    _, _, text = await exchange(f"{cluster.url}/metrics", key="root-key")
    for series in (
        'route="stay"',
        'cause="lost"',
        'tier="disk"',
        'way="hidden"',
        'kind="prompt",tenant="blue"',
    ):
        assert f"{{{series}}} 0.0" in text
    assert set((await outcomes(cluster)).values()) == {0}

    async def refused(key):
        status, headers, _ = await exchange(f"{cluster.url}/v1/completions", b'{"prompt": "hi", "n": 0}', key)
        assert f"Request {headers['x-request-id']} of " in caplog.text
        async with AsyncClient(cluster.address, api_key=key) as client:
            with pytest.raises(KvrelayError):
                await client.generate("hi", n=0)
        return status

    assert [await refused(key) for key in ("red-key", "wrong", "scrape-key")] == [400, 401, 403]
    brake = Brake(cluster.workers["decode-0"])
    request = asyncio.create_task(tokens(cluster.client, "hi", max_tokens=2, route="local"))
    await brake.held()
    assert await refused("red-key") == 429
    brake.release()
    await request
    expected = {"invalid": 2, "unauthenticated": 2, "forbidden": 2, "overloaded": 2}
    assert {name: count for name, count in (await outcomes(cluster)).items() if count} == expected | {"finished": 1}
    assert all(caplog.text.count(f"refused: {name}") == 2 for name in expected)


async def test_a_callers_request_id_is_kept_if_it_is_safe(cluster, caplog):
    key = {"authorization": "Bearer red-key"}
    async with aiohttp.ClientSession(cluster.url, headers=key) as session:
        for sent, kept in (("trace-1", True), ("trace-1", True), ("two words", False), ("x" * 129, False)):
            async with session.post("/v1/completions", json={"prompt": "hi"}, headers={"x-request-id": sent}) as got:
                request_id = got.headers["x-request-id"]
                assert (request_id == sent) == kept and (await got.json())["kvrelay"]["request_id"] == request_id
                assert f"Request {request_id} of red finished" in caplog.text
    async with grpc.aio.insecure_channel(cluster.address) as channel:
        metadata = (*key.items(), ("x-request-id", "trace-2"))
        answer = await rpc.InferenceServiceStub(channel).Generate(
            pb.GenerateRequest(prompt="hi", max_tokens=1), metadata=metadata
        )
    assert answer.report.request_id == "trace-2"


async def test_a_call_that_times_out_has_an_id_and_is_logged_as_a_timeout(cluster, caplog):
    brake = Brake(cluster.workers["decode-0"])
    with pytest.raises(DeadlineExceededError, match=r"\(request \w+\)") as error:
        await cluster.client.generate("hi", route="local", timeout=1)
    brake.release()
    [request_id] = re.findall(r"request (\w+)", str(error.value))
    await eventually(lambda: f"Request {request_id} of red timeout" in caplog.text, "it was logged")
    counts = await outcomes(cluster)
    assert (counts["timeout"], counts["cancelled"]) == (1, 0)


async def test_an_overlong_prompt_has_openais_code(cluster):
    status, body = await fetch(f"{cluster.url}/v1/completions", b'{"prompt": "%b"}' % (b"a" * 2000), "red-key")
    assert (status, body["error"]["code"]) == (400, "context_length_exceeded")


async def test_an_event_is_one_line_to_every_reader():
    async def events():
        yield {"text": "a\u2028b\u2029c\x85d\x1ce\N{EURO SIGN}"}

    first = (await anext(server_sent(events()))).decode()
    assert first.splitlines() == ['data: {"text":"a\\u2028b\\u2029c\\u0085d\\u001ce\N{EURO SIGN}"}', ""]


async def test_health_reports_a_service_that_has_work_and_makes_no_progress(tiny_folder, monkeypatch):
    states = health_pb2.HealthCheckResponse
    async with local_cluster(tiny_folder, prefill=0) as cluster, grpc.aio.insecure_channel(cluster.address) as channel:
        watch = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest())
        assert (await watch.read()).status == states.SERVING
        monkeypatch.setattr(gateway.Gateway, "stalled", True)
        assert (await watch.read()).status == states.NOT_SERVING
        assert (await fetch(f"{cluster.url}/health"))[0] == 503
        assert "no worker has made progress" in (await cluster.client.status()).missing[0]
        monkeypatch.undo()
        assert (await watch.read()).status == states.SERVING


async def test_a_departed_worker_stops_limiting_the_length_of_requests(tiny_folder):
    async with local_cluster(tiny_folder, prefill=0, decode=2) as cluster:
        worker = cluster.service.gateway.workers["decode-1"]
        worker.info = dataclasses.replace(worker.info, blocks=4)
        assert cluster.service.max_model_len < 500
        cluster.workers["decode-1"].close()
        await eventually(lambda: cluster.service.max_model_len == 1024, "the limit rose")
        assert len(await tokens(cluster.client, [1] * 500, max_tokens=2)) == 2
